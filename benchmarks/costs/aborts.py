"""Aborting parked tasks, until each has ended."""

from functools import partial

from benchmarks.costs._cases import Case, compare
from benchmarks.drivers.work import Bodies, Sleeper, bench
from benchmarks.measure import Stopwatch
from harness import Call, Context, Done, Extension, Harness, Sleep, Step, Task, phase

aborts = Extension("aborts")


@aborts.task
class Tidy(Task[None]):
    @phase
    async def sleep(self, ctx: Context) -> Step[None]:
        return Sleep(3600, then=self.wake)

    @phase
    async def wake(self, ctx: Context) -> Step[None]:
        return Done(None)

    async def abort(self, ctx: Context, reason: str) -> None:
        Bodies.count += 1


@aborts.tool(replay="safe")
async def owner(ctx: Context, task: str, n: int) -> None:
    for handle in [ctx.start(Call(task, {})) for _ in range(n)]:
        await handle.outcome()


async def in_turn(task: type[Task[None]], h: Harness, n: int) -> float:
    handles = await h.start_all([task() for _ in range(n)])
    await h.idle()
    with Stopwatch() as watch:
        for handle in handles:
            await handle.abort()
            assert (await handle.outcome()).status == "aborted"
    Bodies.expect(n)  # Each Sleeper's first phase, or each Tidy's handler.
    return watch.seconds


async def through_owner(task: type[Task[None]], h: Harness, n: int) -> float:
    handle = await h.start(owner(task.__name__, n))
    await h.idle()
    with Stopwatch() as watch:
        await handle.abort()
        await handle.outcome()
    assert [record.status for record in h.journal.below(handle.id)] == ["aborted"] * n
    Bodies.expect(n)
    return watch.seconds


if __name__ == "__main__":
    cases = [
        Case("in turn", partial(in_turn, Sleeper), 1000),
        Case("in turn, with handlers", partial(in_turn, Tidy), 1000),
        Case("through their owner", partial(through_owner, Sleeper), 2000),
        Case("through their owner, with handlers", partial(through_owner, Tidy), 2000),
    ]
    compare(__doc__, cases, bench, aborts)
