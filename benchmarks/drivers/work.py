"""The kernel's workloads, as an author would write them. Each checks itself and gives seconds."""

from collections.abc import Sequence

from benchmarks.measure import Stopwatch
from harness import (
    Call,
    Context,
    Done,
    Extension,
    Harness,
    Join,
    Next,
    Outcome,
    Sleep,
    Step,
    Task,
    phase,
)

bench = Extension("bench")


class Bodies:
    """Counts the step, child and tool bodies that this process runs."""

    count = 0

    @classmethod
    def expect(cls, count: int) -> None:
        """Check how many have run since the last check."""
        assert cls.count == count, f"{cls.count} bodies ran, and not {count}"
        cls.count = 0


@bench.task
class Counter(Task[int]):
    steps: int
    count: int = 0

    @phase
    async def step(self, ctx: Context) -> Step[int]:
        if self.count == self.steps:
            return Done(self.count)
        if ctx.deps and self.count == 1:
            await ctx.deps()  # Holds the task here, to leave it unfinished for `reopen`.
        Bodies.count += 1
        self.count += 1
        return Next(self.step)


@bench.task
class Child(Task[int]):
    i: int

    @phase
    async def run(self, ctx: Context) -> Step[int]:
        Bodies.count += 1
        return Done(self.i)


@bench.task
class Parent(Task[int]):
    n: int

    @phase
    async def spawn(self, ctx: Context) -> Step[int]:
        return Join([ctx.start(Child(i)) for i in range(self.n)], then=self.collect)

    @phase
    async def collect(self, ctx: Context, outcomes: Sequence[Outcome[int]]) -> Step[int]:
        return Done(sum(outcome.unwrap() for outcome in outcomes))


@bench.task
class Sleeper(Task[None]):
    @phase
    async def sleep(self, ctx: Context) -> Step[None]:
        Bodies.count += 1
        return Sleep(3600, then=self.wake)

    @phase
    async def wake(self, ctx: Context) -> Step[None]:
        return Done(None)


@bench.tool(replay="safe")
async def echo(i: int) -> int:
    """Return the argument."""
    Bodies.count += 1
    return i


@bench.tool
async def echo_once(i: int) -> int:
    """The same as a default tool, whose start is stored before its body begins."""
    Bodies.count += 1
    return i


@bench.tool(replay="safe")
async def outer(ctx: Context, n: int, safe: bool = True) -> int:
    """Make nested calls one after another, and add up their results."""
    total, tool = 0, echo if safe else echo_once
    for i in range(n):
        total += await ctx.call(tool(i))
    return total


async def _call(h: Harness, work: Task[int] | Call[int], expected: int, bodies: int) -> float:
    with Stopwatch() as watch:
        value = await h.call(work)
    assert value == expected
    Bodies.expect(bodies)
    return watch.seconds


async def steps(h: Harness, n: int) -> float:
    return await _call(h, Counter(n), n, n)


async def fanout(h: Harness, n: int) -> float:
    return await _call(h, Parent(n), sum(range(n)), n)


async def nested(h: Harness, n: int) -> float:
    return await _call(h, outer(n), sum(range(n)), n)


async def nested_default(h: Harness, n: int) -> float:
    return await _call(h, outer(n, safe=False), sum(range(n)), n)


async def tasks(h: Harness, n: int) -> float:
    with Stopwatch() as watch:
        handles = await h.start_all([Counter(3) for _ in range(n)])
        values = [await handle.result() for handle in handles]
    assert values == [3] * n
    Bodies.expect(3 * n)
    return watch.seconds


async def park(h: Harness, n: int) -> float:
    """Start sleepers a hundred at a time: all at once would measure the burst's memory."""
    with Stopwatch() as watch:
        for started in range(0, n, 100):
            await h.start_all([Sleeper() for _ in range(min(100, n - started))])
            await h.idle()
    Bodies.expect(n)
    return watch.seconds
