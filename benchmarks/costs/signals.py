"""Signals, from the first `send` until the last one has been consumed."""

from functools import partial

import trio

from benchmarks.costs._cases import Case, compare
from benchmarks.measure import Stopwatch
from harness import Context, Done, Extension, Harness, Receive, Signal, Step, Task, phase

signals = Extension("signals")


class Ping(Signal):
    i: int


@signals.task
class Parked(Task[int]):
    left: int
    total: int = 0

    @phase
    async def listen(self, ctx: Context) -> Step[int]:
        return Receive(Ping, then=self.add)

    @phase
    async def add(self, ctx: Context, ping: Ping) -> Step[int]:
        self.left -= 1
        self.total += ping.i
        return Receive(Ping, then=self.add) if self.left else Done(self.total)


@signals.tool(replay="safe")
async def inline(ctx: Context, left: int) -> int:
    return sum([(await ctx.receive(Ping)).i for _ in range(left)])


async def to_one(receiver, h: Harness, n: int, *, keyed: bool = False) -> float:
    handle = await h.start(receiver(n))
    with Stopwatch() as watch:
        for i in range(n):
            await h.send(handle, Ping(i), key=str(i) if keyed else None)
        total = await handle.result()
    assert total == sum(range(n))
    return watch.seconds


async def to_many(h: Harness, n: int) -> float:
    handles = await h.start_all([Parked(1) for _ in range(n)])
    await h.idle()
    with Stopwatch() as watch:
        async with trio.open_nursery() as nursery:
            for i, handle in enumerate(handles):
                nursery.start_soon(h.send, handle, Ping(i))
        values = [await handle.result() for handle in handles]
    assert values == list(range(n))
    return watch.seconds


if __name__ == "__main__":
    cases = [
        Case("in turn, to a parked task", partial(to_one, Parked), 1000),
        Case("the same, with keys", partial(to_one, Parked, keyed=True), 1000),
        Case("in turn, to ctx.receive", partial(to_one, inline), 1000),
        Case("at once, to as many tasks", to_many, 2000),
    ]
    compare(__doc__, cases, signals)
