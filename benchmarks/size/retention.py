"""No prune or deletion should delay other work by more than 50 ms."""

import gc
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from benchmarks.measure import (
    Stopwatch,
    in_new_process,
    number,
    parser_of,
    print_table,
    scaled,
    scratch,
    verdict,
)
from harness import (
    Context,
    Done,
    Extension,
    Harness,
    Next,
    Receive,
    Signal,
    Step,
    Task,
    open_harness,
    phase,
)

app = Extension("retention")
_STALL_MS_MAX = 50


class Never(Signal):
    pass


class Unread(Signal):
    about: str


@app.tool(replay="safe")
async def poll(n: int, padding: str = "") -> int:
    return n


@app.tool(replay="safe")
async def fan(ctx: Context, count: int, padding: str = "") -> int:
    return len(await ctx.map((poll(n, padding) for n in range(count)), window=500))


@app.task
class Watch(Task[int]):
    """Each phase makes one call."""

    phases: int
    stays: bool = False
    done: int = 0

    @phase
    async def look(self, ctx: Context) -> Step[int]:
        self.done = await ctx.call(poll(self.done + 1))
        if self.done < self.phases:
            return Next(self.look)
        return Receive(Never, then=self.end) if self.stays else Done(self.done)

    @phase
    async def end(self, ctx: Context, signal: Never | Unread) -> Step[int]:
        return Done(self.done)


async def _one_tree(h: Harness, count: int) -> None:
    await h.call(fan(count))


async def _large_values(h: Harness, count: int) -> None:
    await h.call(fan(max(1, count // 1000), "x" * 500_000))


async def _live_task(h: Harness, count: int) -> None:
    await h.start(Watch(count, stays=True))


async def _beside_signals(h: Harness, count: int) -> None:
    await h.start_all([poll(n) for n in range(count)])
    task = await h.start(Watch(1, stays=True))
    for start in range(0, count, 1000):
        async with trio.open_nursery() as nursery:
            for n in range(start, min(count, start + 1000)):
                nursery.start_soon(h.send, task, Unread(f"number {n}"))


async def _one_old_run(h: Harness, count: int) -> None:
    await h.call(poll(0), id="old")
    await h.start_all([poll(n) for n in range(count // 2)])


_DELETION = "one old run deleted, beside half as many later ones"
_SHAPES = {
    "one tree": _one_tree,
    "a thousandth as many, of 500 kB": _large_values,
    "one live task": _live_task,
    "roots, beside as many pending signals": _beside_signals,
    _DELETION: _one_old_run,
}


class _Steps(trio.abc.Instrument):
    """Notes the most CPU time for which any task has kept the event loop."""

    began = longest = 0.0

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self.began = time.thread_time()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self.longest = max(self.longest, time.thread_time() - self.began)


async def _slowest_commit_ms(h: Harness, during: Callable[[], Awaitable[object]]) -> float:
    longest = 0.0

    async def commit_again_and_again() -> None:
        nonlocal longest
        while True:
            began = time.perf_counter()
            await trio.sleep(0.001)
            await h.append("meanwhile", 0)
            longest = max(longest, time.perf_counter() - began)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(commit_again_and_again)
        await during()
        nursery.cancel_scope.cancel()
    return 1000 * longest


async def _prune(location: Any, shape: str, count: int) -> tuple[float, float, float, float]:
    """Its seconds, its longest step, and the slowest other commit with it and without it."""
    async with open_harness(location, app, sync="normal") as h:
        await _SHAPES[shape](h, count)
        await h.idle()
    async with open_harness(location, app) as h:
        remove = partial(h.delete, "old") if shape == _DELETION else partial(h.prune, 0)
        gc.collect()
        await trio.lowlevel.checkpoint()
        (steps := _Steps()).began = time.thread_time()
        trio.lowlevel.add_instrument(steps)
        with Stopwatch() as watch:
            with_ms = await _slowest_commit_ms(h, remove)
        trio.lowlevel.remove_instrument(steps)
        assert h.record("old") is None if shape == _DELETION else len(h.list()) <= 3
        without_ms = await _slowest_commit_ms(h, lambda: trio.sleep(min(watch.seconds, 2)))
    return watch.seconds, 1000 * steps.longest, with_ms, without_ms


def prune(location: Any, shape: str, count: int) -> tuple[float, float, float, float]:
    return trio.run(_prune, location, shape, count)


def main(scale: float) -> None:
    count, rows = scaled(100_000, scale), []
    with scratch() as folder:
        for n, shape in enumerate(_SHAPES):
            figures = in_new_process(prune, folder / f"{n}.db", shape, count)
            rows.append([shape, *map(number, figures), verdict(figures[2] <= _STALL_MS_MAX)])
    head = ["s", "longest step, CPU ms", "slowest commit, ms", "with no prune", ""]
    print_table(__doc__, [f"pruned, of {count:,} calls", *head], rows)


if __name__ == "__main__":
    main(**vars(parser_of(__doc__, repeats=None).parse_args()))
