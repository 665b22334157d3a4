"""A million parked tasks should cost at most 0.5 KB of memory each, and no CPU while idle."""

import gc
import time
from pathlib import Path

import trio

from benchmarks.drivers import work
from benchmarks.measure import (
    in_new_process,
    memory_kb,
    number,
    parser_of,
    print_table,
    scaled,
    scratch,
    verdict,
)
from harness import open_harness

_IDLE_SECONDS = 2


async def _hold(path: Path, n: int, start: bool) -> list[str]:
    gc.collect()
    before, started = memory_kb(), time.perf_counter()
    async with open_harness(path, work.bench) as h:
        if start:
            await work.park(h, n)
        await h.idle()
        seconds = time.perf_counter() - started
        gc.collect()
        kb = (memory_kb() - before) / n
        cpu_before = time.process_time()
        await trio.sleep(_IDLE_SECONDS)
        cpu = (time.process_time() - cpu_before) / _IDLE_SECONDS
        assert sum(record.status == "waiting" for record in h.live()) == n
    return [number(seconds), f"{kb:.3f}", f"{cpu:.2%}", verdict(kb <= 0.5 and cpu < 0.001)]


def hold(path: Path, n: int, start: bool) -> list[str]:
    return trio.run(_hold, path, n, start)


def main(scale: float) -> None:
    n = scaled(1_000_000, scale)
    with scratch() as folder:
        rows = [
            [case, f"{n:,}", *in_new_process(hold, folder / "journal.db", n, start)]
            for case, start in [("started and parked", True), ("after a restart", False)]
        ]
    print_table(__doc__, ["case", "tasks", "seconds", "KB each", "idle CPU", ""], rows)


if __name__ == "__main__":
    main(**vars(parser_of(__doc__, repeats=None).parse_args()))
