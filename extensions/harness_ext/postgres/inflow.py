"""Waits for one descriptor many times a millisecond. anyio would register it anew for each wait."""

import asyncio
import math
from collections.abc import Callable

import trio


class Inflow:
    """For one task, on trio or asyncio. `take` reads what has come, and `wait` raises its errors.

    `ring` must make the descriptor readable, if `wake` is to be used.
    """

    def __init__(
        self, descriptor: int, take: Callable[[], object], ring: Callable[[], object] = bool
    ) -> None:
        self._descriptor, self._take, self._ring = descriptor, take, ring
        self._loop = None if trio.lowlevel.in_trio_task() else asyncio.get_running_loop()
        self._waiter: asyncio.Future[bool] | None = None
        self._error: Exception | None = None
        if self._loop is not None:
            self._loop.add_reader(descriptor, self._on_readable)

    def _on_readable(self) -> None:
        try:
            self._take()
        except Exception as error:
            self._error = error
            self.close()
        self._end_wait(True)

    def _end_wait(self, is_in_time: bool) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(is_in_time)

    def wake(self) -> None:
        """End the wait that is under way. Call this on the event loop."""
        self._ring() if self._loop is None else self._end_wait(True)

    async def wait(self, seconds: float = math.inf) -> None:
        """Wait until more has been taken, or raise `TimeoutError`."""
        is_in_time = True
        if self._loop is None:
            with trio.move_on_after(seconds) as waiting:
                await trio.lowlevel.wait_readable(self._descriptor)
                self._take()
            is_in_time = not waiting.cancelled_caught
        elif self._error is None:
            self._waiter = self._loop.create_future()
            timer = seconds < math.inf and self._loop.call_later(seconds, self._end_wait, False)
            try:
                is_in_time = await self._waiter
            finally:
                if timer:
                    timer.cancel()
        if self._error is not None:
            raise self._error
        if not is_in_time:
            raise TimeoutError(f"no answer in {seconds:.3g} s")

    def close(self) -> None:
        """Call this before the descriptor is closed, or at once after."""
        if self._loop is not None and self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            self._descriptor = -1
