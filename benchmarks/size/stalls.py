"""A parent of 100,000 children should never keep the event loop for more than 50 ms at a time."""

import asyncio
import gc
import itertools
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import anyio.lowlevel
import trio

import harness.aio
from benchmarks.measure import (
    in_new_process,
    number,
    parser_of,
    print_table,
    scaled,
    verdict,
)
from benchmarks.size._journals import add_store_option, journals
from harness import Context, Done, Extension, Harness, Join, Outcome, Sleep, Step, Task, phase

_STALL_MS_MAX = 50
_STARTS_BETWEEN_FLUSHES = 500
_NAP_SECONDS = 3600
app = Extension("stalls")


class Clock:
    """A clock that can be put forward."""

    skipped_seconds = 0.0

    def now(self) -> float:
        return time.time() + self.skipped_seconds


@app.tool
async def double(i: int) -> int:
    return 2 * i


@app.task
class Child(Task[int]):
    i: int
    does: str

    @phase
    async def begin(self, ctx: Context) -> Step[int]:
        if self.does == "sleep":
            return Sleep(_NAP_SECONDS, then=self.end)
        if self.does == "call":
            await ctx.call(double(self.i))
        return await self.end(ctx)

    @phase
    async def end(self, ctx: Context) -> Step[int]:
        return Done(self.i)


@app.task
class Parent(Task[int]):
    n: int
    does: str = "nothing"
    flushes: bool = True

    @phase
    async def begin(self, ctx: Context) -> Step[int]:
        handles = []
        for i in range(self.n):
            handles.append(ctx.start(Child(i, self.does)))
            if self.flushes and not i % _STARTS_BETWEEN_FLUSHES:
                await ctx.flush()
        return Join(handles, then=self.end)

    @phase
    async def end(self, ctx: Context, outcomes: list[Outcome[int]]) -> Step[int]:
        return Done(sum(each.unwrap() for each in outcomes))


@app.tool(replay="safe")
async def mapper(ctx: Context, n: int) -> int:
    total = sum(await ctx.map(Child(i, "nothing") for i in range(n)))
    await ctx.sleep(_NAP_SECONDS)
    return total


class Stage:
    """One journal, and a heartbeat that notes the thread's CPU time between its turns."""

    def __init__(self, opener: Any, location: Path | str, n: int) -> None:
        self._opener, self._location = opener, location
        self.n, self.total, self.clock = n, sum(range(n)), Clock()
        self.rows: list[tuple[str, float, float, float]] = []
        self._collecting = 0.0  # The seconds spent in the garbage collector.

    def open(self) -> Any:
        return self._opener(self._location, app, clock=self.clock.now)

    def _on_collection(self, moment: str, info: object) -> None:
        if threading.current_thread() is threading.main_thread():
            self._collecting += time.thread_time() * (1 if moment == "stop" else -1)

    @asynccontextmanager
    async def timing(self, case: str) -> AsyncIterator[None]:
        turns, over = [(time.thread_time(), self._collecting)], False

        async def beat() -> None:
            while not over:
                await anyio.sleep(0.0005)
                turns.append((time.thread_time(), self._collecting))

        gc.callbacks.append(self._on_collection)
        async with anyio.create_task_group() as group:
            group.start_soon(beat)
            await anyio.lowlevel.checkpoint()
            yield
            over = True
        gc.callbacks.remove(self._on_collection)
        gaps = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(turns)]
        longest, own = max(gap for gap, _ in gaps), max(gap - in_gc for gap, in_gc in gaps)
        self.rows.append((case, turns[-1][0] - turns[0][0], 1000 * longest, 1000 * own))

    async def wake_up(self, h: Harness, id: str) -> None:
        self.clock.skipped_seconds += 2 * _NAP_SECONDS
        assert await (await h.handle(id)).result() == self.total


async def join(stage: Stage) -> None:
    async with stage.open() as h, stage.timing("start, join and read the outcomes"):
        assert await h.call(Parent(stage.n)) == stage.total


async def calls(stage: Stage) -> None:
    async with stage.open() as h, stage.timing("the same, and each child makes a call"):
        assert await h.call(Parent(stage.n, "call")) == stage.total


async def unbroken(stage: Stage) -> None:
    async with stage.open() as h, stage.timing("the same, from a loop that never awaits"):
        assert await h.call(Parent(stage.n, flushes=False)) == stage.total


async def mapped(stage: Stage) -> None:
    async with stage.open() as h, stage.timing("ctx.map"):
        await h.start(mapper(stage.n), id="p")
        await h.idle()
    async with stage.timing("replay ctx.map after a restart"), stage.open() as h:
        await h.idle()
        await stage.wake_up(h, "p")


async def parked(stage: Stage) -> None:
    async with stage.timing("start children that park, and close"), stage.open() as h:
        await h.start(Parent(stage.n, "sleep"), id="p")
        await h.idle()
    async with stage.timing("restart with them parked"), stage.open() as h:
        await h.idle()
    async with stage.open() as h:
        await h.idle()
        async with stage.timing("all their timers are due at once"):
            await stage.wake_up(h, "p")


async def aborted(stage: Stage) -> None:
    async with stage.open() as h:
        handle = await h.start(Parent(stage.n, "sleep"), id="p")
        await h.idle()
        async with stage.timing("abort the parent"):
            await h.abort(handle)
            assert (await handle.outcome()).status == "aborted"
        async with stage.timing("retry it"):
            await h.retry(handle)
            await h.idle()
        await stage.wake_up(h, "p")


async def unfinished(stage: Stage) -> None:
    async with stage.open() as h:
        await h.start(Parent(stage.n, flushes=False), id="p")
        await anext(event async for event in h.watch(0) if event.task == "p/1")
    async with stage.timing("restart with them unfinished, and finish"), stage.open() as h:
        assert h.recovery.resumed > stage.n / 2
        await stage.wake_up(h, "p")


async def roots(stage: Stage) -> None:
    async with stage.open() as h, stage.timing("start_all"):
        await h.start_all(Child(i, "nothing") for i in range(stage.n))
        await h.idle()


STORIES: dict[str, Callable[[Stage], Awaitable[None]]] = {
    each.__name__: each
    for each in (join, calls, unbroken, mapped, parked, aborted, unfinished, roots)
}


def run(story: str, loop: str, location: Path | str, n: int) -> list[list[str]]:
    stage = Stage(harness.open_harness if loop == "trio" else harness.aio.open_harness, location, n)
    trio.run(STORIES[story], stage) if loop == "trio" else asyncio.run(STORIES[story](stage))
    return [
        [case, loop, *map(number, (cpu, stall_ms, own_ms)), verdict(stall_ms <= _STALL_MS_MAX)]
        for case, cpu, stall_ms, own_ms in stage.rows
    ]


def main(scale: float, story: list[str] | None, loop: list[str] | None, postgres: bool) -> None:
    rows = []
    with journals(postgres) as new_journal:
        for name in story or STORIES:
            for each in loop or ("trio", "asyncio"):
                rows += in_new_process(run, name, each, new_journal(), scaled(100_000, scale))
    head = ["case", "loop", "CPU seconds", "longest stall, ms", "without the collector", ""]
    print_table(__doc__, head, rows)


if __name__ == "__main__":
    parser = add_store_option(parser_of(__doc__, repeats=None))
    parser.add_argument("--story", action="append", choices=STORIES, help="run only these")
    parser.add_argument("--loop", action="append", choices=("trio", "asyncio"))
    main(**vars(parser.parse_args()))
