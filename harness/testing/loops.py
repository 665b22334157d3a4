"""What the kit needs of trio and of asyncio, beyond what anyio gives."""

import asyncio
import functools
import math
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import anyio
import trio
import trio.testing

from harness import HarnessError
from harness.testing import settings
from harness.testing.asyncio_clock import AsyncioClock
from harness.testing.settings import EventLoop

T = TypeVar("T")
# trio has no public way to seed its order or to change a running clock. This module has both.
_trio_core: Any = trio._core._run


def run_virtual(
    main: Callable[[], Awaitable[T]],
    *,
    event_loop: EventLoop | None = None,
    seed: int = 0,
    real_time: bool = False,
    clock: trio.abc.Clock | None = None,
    instruments: Sequence[trio.abc.Instrument] = (),
) -> T:
    """Run `main` on a new event loop, in a seeded order, with a clock that jumps when all wait.

    With `real_time` the clock doesn't jump. `clock` and `instruments` go to `trio.run`.
    """
    __tracebackhide__ = True
    if trio.lowlevel.in_trio_run() or asyncio._get_running_loop():
        raise HarnessError(
            "the kit can't start an event loop inside another: call this from a plain `def` "
            "with no async fixtures, or use `simulate()` in the loop that is running"
        )
    if settings.chosen(event_loop) == "trio":
        with _seeded_trio(seed):
            return trio.run(main, clock=clock or _trio_clock(real_time), instruments=instruments)
    if clock or instruments:
        raise HarnessError("`clock` and `instruments` are trio's: leave them out on asyncio")

    async def timed() -> T:
        __tracebackhide__ = True
        with AsyncioClock(loop, seed, real_time).installed():
            return await main()

    loop: Any = asyncio.SelectorEventLoop()
    loop.time = lambda: 0  # Or times would round differently in each run.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(timed())


def running() -> EventLoop:
    """Which event loop this is called from."""
    return "trio" if trio.lowlevel.in_trio_run() else "asyncio"


def virtual_time() -> AbstractContextManager[None]:
    """Give the running loop a virtual clock for a block, unless it has one or can't have one."""
    if running() == "trio":
        has_one = isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock)
        return nullcontext() if has_one else _virtual_trio()
    loop = asyncio.get_running_loop()
    if _asyncio_clock() or not isinstance(loop, asyncio.SelectorEventLoop):
        return nullcontext()
    return AsyncioClock(loop, seed=0, real_time=False).installed()


def _trio_clock(real_time: bool) -> trio.testing.MockClock:
    return trio.testing.MockClock(int(real_time), math.inf if real_time else 0)


def _asyncio_clock() -> AsyncioClock | None:
    return getattr(asyncio.get_running_loop(), "harness_clock", None)


@contextmanager
def _seeded_trio(seed: int) -> Iterator[None]:
    before = _trio_core._ALLOW_DETERMINISTIC_SCHEDULING, _trio_core._r.getstate()
    _trio_core._ALLOW_DETERMINISTIC_SCHEDULING = True
    _trio_core._r.seed(seed)
    try:
        yield
    finally:
        _trio_core._ALLOW_DETERMINISTIC_SCHEDULING = before[0]
        _trio_core._r.setstate(before[1])


@contextmanager
def _virtual_trio() -> Iterator[None]:
    runner, clock = _trio_core.GLOBAL_RUN_CONTEXT.runner, _trio_clock(real_time=False)
    real = runner.clock
    clock.jump(math.ceil(real.current_time()))
    runner.clock = clock
    clock.start_clock()
    try:
        with _seeded_trio(0):
            yield
    finally:
        clock.autojump_threshold = math.inf
        runner.clock = real
        if isinstance(real, _trio_core.SystemClock):  # Its time must not go back.
            ahead = clock.current_time() - real.current_time()
            runner.clock = _trio_core.SystemClock(real.offset + ahead)


def clock_reader() -> Callable[[], float]:
    """A function that gives the running loop's time, on any thread."""
    if running() == "trio":
        return trio.lowlevel.current_clock().current_time
    return asyncio.get_running_loop().time


def way_in() -> Callable[[Callable[[], object]], None]:
    """A function by which any thread has the running loop call something, unless it has ended."""
    soon: Callable[[Callable[[], object]], object] = (
        trio.lowlevel.current_trio_token().run_sync_soon
        if running() == "trio"
        else asyncio.get_running_loop().call_soon_threadsafe
    )

    def call_soon(fn: Callable[[], object]) -> None:
        with suppress(RuntimeError):
            soon(fn)

    return call_soon


class _AfterEachStep(trio.abc.Instrument):
    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._check()


@contextmanager
def after_each_step(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` whenever a task has run. An asyncio loop in real time can't tell."""
    if running() == "trio":
        trio.lowlevel.add_instrument(watcher := _AfterEachStep(check))
        undo = functools.partial(trio.lowlevel.remove_instrument, watcher)
    else:
        checks = clock.after_step if (clock := _asyncio_clock()) else []
        checks.append(check)
        undo = functools.partial(checks.remove, check)
    try:
        yield
    finally:
        undo()


@contextmanager
def ending_strays(belongs: Callable[[], bool]) -> Iterator[None]:
    """At the block's end, cancel the loose asyncio tasks that were made while `belongs()` held."""
    if running() == "trio" or (clock := _asyncio_clock()) is None:
        yield
        return
    made: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
    clock.on_new_task.append(note := lambda task: made.add(task) if belongs() else None)
    try:
        yield
    finally:
        clock.on_new_task.remove(note)
        if left := [task for task in made if not task.done()]:
            # Cancelling a task of an anyio group would cancel that whole group.
            owned = {info.id for info in anyio.get_running_tasks() if info.parent_id}
            for task in left:
                if id(task) not in owned:
                    task.cancel()


async def all_waiting() -> None:
    """Return once every other task waits, ahead of any jump of the clock."""
    if running() == "trio":
        await trio.testing.wait_all_tasks_blocked()
    elif clock := _asyncio_clock():
        clock.in_lull.append((lull := asyncio.Event()).set)
        await lull.wait()
    else:
        raise HarnessError("only a loop in virtual time can tell when all its tasks wait")
