"""Virtual time and a seeded order for a running asyncio loop.

asyncio has no switch for either. But each pass of its loop asks the selector to wait, so this
stands in for the selector. It also uses private parts of the loop, such as `_ready`.
"""

import asyncio
import contextvars
import itertools
import math
import random
import selectors
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio.to_thread

from harness.runtime.io.loop import VIRTUAL_THREAD_PATIENCE_SECONDS

# How long a quiet socket, or a thread that may be idle, keeps the clock from jumping.
_ANSWER_PATIENCE_SECONDS = 1
_SPINS_MAX = 100
# Threads of the kit, of `def` tools, of the loop's executor and of anyio, whose work is counted.
_KNOWN_THREADS = ("harness ", "Trio thread", "asyncio_", "AnyIO worker")


class AsyncioClock:
    """Jumps to the next timer whenever all tasks wait or, with `real_time`, never."""

    def __init__(self, loop: Any, seed: int, real_time: bool) -> None:
        self.after_step: list[Callable[[], None]] = []
        self.in_lull: list[Callable[[], object]] = []
        self.on_new_task: list[Callable[[asyncio.Task[Any]], None]] = []
        self.own_descriptors: set[int] = {loop._ssock.fileno()}
        self._loop = loop
        self._selector: selectors.BaseSelector = loop._selector
        self._random = random.Random(seed) if seed else None
        self._real_time = real_time
        self._now = float(math.ceil(loop.time()))
        self._real_began = time.monotonic()
        self._threads_at_work = self._spins = 0
        self._anyio_threads = anyio.to_thread.current_default_thread_limiter()
        self._earlier_threads = set(threading.enumerate())
        self._check = asyncio.Handle(self._after_step, (), loop, contextvars.copy_context())

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Be the loop's clock for the length of a block."""
        loop = self._loop
        run_in_executor, create_task = loop.run_in_executor, loop.create_task

        def noted(*args: Any, **options: Any) -> Any:
            task = create_task(*args, **options)
            for fn in self.on_new_task:
                fn(task)
            return task

        def counted(*args: Any) -> Any:
            future = run_in_executor(*args)
            self._threads_at_work += 1
            future.add_done_callback(lambda _: self.count_threads(-1))
            return future

        loop._selector, loop.time, loop.run_in_executor = self, self.time, counted
        loop.create_task, loop.harness_clock = noted, self
        try:
            yield
        finally:
            del loop.run_in_executor, loop.create_task, loop.harness_clock
            # The loop may go on to other tests, and its time must not go back.
            ahead = self.time() - time.monotonic()
            loop._selector, loop.time = self._selector, lambda: time.monotonic() + ahead

    def time(self) -> float:
        """What `loop.time()` gives."""
        return self._now + (time.monotonic() - self._real_began if self._real_time else 0)

    def count_threads(self, change: int) -> None:
        """Note that a thread began or ended work that a task waits for."""
        self._threads_at_work += change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._selector, name)

    def select(self, timeout: float | None) -> Any:
        """Wait for I/O, as the loop asks, but let no real time pass for a timer."""
        self._arrange_steps()
        if (events := self._selector.select(0)) or (timeout == 0 and not self._only_spins()):
            return events
        if self.in_lull:
            while self.in_lull:
                self._loop.call_soon(self.in_lull.pop(0))
            return []
        due = self._loop._scheduled[0].when() if self._loop._scheduled else math.inf
        if self._real_time or math.isinf(due):
            return self._selector.select(timeout)
        if not (events := self._selector.select(self._patience(due - self._now))):
            self._now = due
            # A timer fires if it is due *before* now plus this, and a float has few digits.
            self._loop._clock_resolution = max(1e-9, 2 * math.ulp(due))
        return events

    def _only_spins(self) -> bool:
        """Whether anyio keeps cancelling a task that waits all the same, as a `TaskGroup` does."""
        names = (getattr(handle._callback, "__name__", "") for handle in self._loop._ready.copy())
        self._spins = self._spins + 1 if "_deliver_cancellation" in names else 0
        return self._spins > 0 and self._spins % _SPINS_MAX == 0

    def _patience(self, seconds_to_timer: float) -> float:
        """The real seconds to wait for the world outside the loop, ahead of a jump."""
        descriptors = set(self._selector.get_map()) - self.own_descriptors
        threads = set(threading.enumerate()) - self._earlier_threads
        may_answer = descriptors or any(
            not thread.name.startswith(_KNOWN_THREADS) for thread in threads
        )
        at_work = self._threads_at_work > 0 or self._anyio_threads.borrowed_tokens
        return max(
            VIRTUAL_THREAD_PATIENCE_SECONDS if at_work else 0,
            min(seconds_to_timer, _ANSWER_PATIENCE_SECONDS) if may_answer else 0,
        )

    def _arrange_steps(self) -> None:
        """Shuffle the tasks that are ready. Other callbacks rely on their order, and keep it."""
        ready = self._loop._ready  # Other threads may be adding to its end.
        arranged: list[asyncio.Handle] = []
        for of_tasks, group in itertools.groupby(
            [ready.popleft() for _ in range(len(ready))], _is_step
        ):
            handles = list(group)
            if of_tasks and self._random:
                self._random.shuffle(handles)
            for handle in handles:
                arranged += (handle, self._check) if of_tasks else (handle,)
        ready.extendleft(reversed(arranged))

    def _after_step(self) -> None:
        for fn in self.after_step:
            fn()


def _is_step(handle: Any) -> bool:
    return isinstance(getattr(handle._callback, "__self__", None), asyncio.Task)
