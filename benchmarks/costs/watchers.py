"""Two workloads with watchers attached, until every watcher has seen the last event."""

from functools import partial

import trio

from benchmarks.costs._cases import Case, compare
from benchmarks.drivers import work
from benchmarks.measure import Stopwatch
from harness import Harness


async def watch_ends(h: Harness, ends: int) -> None:
    async for event in h.watch(after=0):
        ends -= event.kind == "ended"
        if not ends:
            break
    assert not ends


async def run(workload, watchers: int, h: Harness, n: int) -> float:
    with Stopwatch() as watch:
        async with trio.open_nursery() as nursery:
            for _ in range(watchers):
                nursery.start_soon(watch_ends, h, n if workload is work.tasks else 1)
            await workload(h, n)
    return watch.seconds


if __name__ == "__main__":
    cases = [
        Case(f"{workload.__name__}, {count} watching", partial(run, workload, count), 2000)
        for workload in (work.steps, work.tasks)
        for count in (0, 1, 10)
    ]
    compare(__doc__, cases, work.bench)
