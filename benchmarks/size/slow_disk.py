"""With every sync slowed by 10 ms, Harness should beat every peer and keep its event loop free."""

import dataclasses
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import trio

from benchmarks.compare import launch
from benchmarks.compare.race import race
from benchmarks.compare.report import report
from benchmarks.compare.workloads import workload as named
from benchmarks.drivers import talk, work
from benchmarks.measure import in_new_process, number, parser_of, print_table, scaled, scratch
from harness import open_harness

SYNC_MS = 10
_PEERS = ("dbos", "langgraph", "pi-durable")  # Restate's server is static, and takes no shim.
_STALL_SIZES = {"steps": 200, "tasks": 2000, "chats": 200}


@contextmanager
def slow_syncs() -> Iterator[None]:
    """Slow the syncs of every process that is started inside."""
    if not shutil.which("cc"):
        sys.exit("slowing the disk needs a C compiler: put `cc` on PATH")
    with scratch() as folder:
        shim, source = folder / "slow_sync.so", Path(__file__).with_name("slow_sync.c")
        build = ["cc", "-shared", "-fPIC", f"-DSYNC_MS={SYNC_MS}", "-o", shim, source]
        subprocess.run(build, check=True)
        os.environ["LD_PRELOAD"] = str(shim)
        try:
            yield
        finally:
            del os.environ["LD_PRELOAD"]


async def _stalls_ms(workload: str, n: int) -> list[float]:
    late = []

    async def tick() -> None:
        while True:
            asked = time.perf_counter()
            try:
                await trio.sleep(0.001)
            finally:
                late.append(max(0, 1000 * (time.perf_counter() - asked) - 1))

    module = talk if workload == "chats" else work
    with scratch() as folder:
        async with (
            open_harness(folder / "journal.db", module.bench) as h,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(tick)
            await getattr(module, workload)(h, n)
            nursery.cancel_scope.cancel()
    return late


def stalls(workload: str, n: int) -> list[str]:
    """How late a 1 ms timer fires beside a workload: its median, and at worst."""
    late = trio.run(_stalls_ms, workload, n)
    return [number(statistics.median(late)), number(max(late))]


def main(scale: float, repeats: int, peers: Collection[str] = _PEERS) -> None:
    launch.install(peers)
    sizes = {workload: scaled(n, scale) for workload, n in _STALL_SIZES.items()}
    fast = {workload: in_new_process(stalls, workload, n) for workload, n in sizes.items()}
    with slow_syncs():
        for driver in ("harness", *peers):
            # Each step needs a sync, so a quicker run means that the shim missed this driver.
            seconds = launch.run(driver, "steps", 20, "full")["seconds"]
            assert seconds >= 20 * SYNC_MS / 1000, f"the syncs of {driver} were not slowed"
        slow = {workload: in_new_process(stalls, workload, n) for workload, n in sizes.items()}
        changes = {"targets": {"harness": 1}, "slow": ("dbos", "langgraph")}
        workloads = [dataclasses.replace(named(name), **changes) for name in ("tasks", "chats")]
        races = [race(each, peers, scale=scale, repeats=repeats) for each in workloads]
    print(f"\n{__doc__}\n\n{report(races)}")
    head = ["workload", "n", "this disk: median", "longest", "slow disk: median", "longest"]
    rows = [[name, f"{n:,}", *fast[name], *slow[name]] for name, n in sizes.items()]
    print_table("Stalls of the event loop, ms:", head, rows)


if __name__ == "__main__":
    parser = parser_of(__doc__, repeats=3)
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=_PEERS)
    main(**vars(parser.parse_args()))
