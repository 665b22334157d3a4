"""`harness.connect` from another process, beside a live runner."""

from functools import partial

import trio

from benchmarks.costs._cases import Case, compare
from benchmarks.drivers.work import Bodies, Child, bench
from benchmarks.measure import Stopwatch, in_new_process
from harness import Harness, connect


def calls(path: str, n: int) -> float:
    with connect(path) as client, Stopwatch() as watch:
        values = [client.call(Child(i)) for i in range(n)]
    assert values == list(range(n))
    return watch.seconds


def starts(path: str, n: int) -> float:
    with connect(path) as client:
        with Stopwatch() as watch:
            started = [client.start(Child(i)) for i in range(n)]
        assert [each.result() for each in started] == list(range(n))
    return watch.seconds


def replies(path: str, n: int) -> float:
    with connect(path) as client:
        with Stopwatch() as watch:
            ids = [client.start(Child(i)).reply().id for i in range(n)]
        assert [client.result(id) for id in ids] == list(range(n))
    return watch.seconds


async def run(function, h: Harness, n: int) -> float:
    seconds = await trio.to_thread.run_sync(in_new_process, function, h.journal.name, n)
    Bodies.expect(n)
    return seconds


if __name__ == "__main__":
    cases = [
        Case("start, until it is durable", partial(run, starts), 1000),
        Case("start, until the runner has applied it", partial(run, replies), 300),
        Case("call, until its result", partial(run, calls), 300),
    ]
    compare(__doc__, cases, bench)
