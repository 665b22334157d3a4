"""The `reopen` workload. Run as a program, this is its first half, which dies unfinished."""

import os
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import trio

from benchmarks.drivers.work import Bodies, Counter, bench
from benchmarks.measure import HERE, Stopwatch
from harness import open_harness
from harness.journal import Sync

UNFINISHED = 10
_AT_ONCE = 2000


def crash(path: Path, finished: int) -> None:
    """Have another process finish some tasks, and die with ten more in their second step."""
    command = [sys.executable, "-m", __spec__.name, path, str(finished)]
    subprocess.run(command, cwd=HERE.parent, check=True)


async def finish(path: Path, sync: Sync) -> float:
    """The seconds from opening the journal until those ten have finished."""
    async with AsyncExitStack() as stack:
        with Stopwatch() as watch:
            h = await stack.enter_async_context(open_harness(path, bench, sync=sync))
            values = [await (await h.handle(record.id)).result() for record in h.live()]
    assert values == [3] * UNFINISHED
    Bodies.expect(2 * UNFINISHED)
    return watch.seconds


async def _build(path: str, finished: int) -> None:
    held = 0

    async def hold() -> None:
        nonlocal held
        held += 1
        if held == UNFINISHED:
            os._exit(0)
        await trio.sleep_forever()

    async with open_harness(path, bench, sync="normal", deps=hold) as h:
        for done in range(0, finished, _AT_ONCE):
            handles = await h.start_all([Counter(1) for _ in range(min(_AT_ONCE, finished - done))])
            assert all([await handle.result() == 1 for handle in handles])
        await h.start_all([Counter(3) for _ in range(UNFINISHED)])
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(_build, sys.argv[1], int(sys.argv[2]))
