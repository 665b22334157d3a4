"""Waits for what another thread does: by blocking, or on whichever event loop is running."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import trio

from harness.define.policies import Duration, seconds_of


def deadline_of(timeout: Duration | None) -> float:
    """When a wait that begins now gives up, by `time.monotonic`."""
    return math.inf if timeout is None else time.monotonic() + seconds_of(timeout, "`timeout`")


def seconds_until(deadline: float) -> float | None:
    """The time that is left, or None if there is no limit."""
    return None if deadline == math.inf else max(0, deadline - time.monotonic())


async def by_blocking(future: Future[Any], seconds: float | None) -> None:
    """Wait until a future is done or the time is up. This never yields to an event loop."""
    with suppress(TimeoutError):
        future.exception(seconds)


async def on_event_loop(future: Future[Any], seconds: float | None) -> None:
    """The same, while the other tasks of trio or asyncio go on."""
    if trio.lowlevel.in_trio_task():
        event, token = trio.Event(), trio.lowlevel.current_trio_token()
        future.add_done_callback(lambda _: _tell(token.run_sync_soon, event.set))
        with trio.move_on_after(math.inf if seconds is None else seconds):
            await event.wait()
    else:
        import asyncio  # Slow to import, and a program on trio never needs it.

        done, loop = asyncio.Event(), asyncio.get_running_loop()
        future.add_done_callback(lambda _: _tell(loop.call_soon_threadsafe, done.set))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await done.wait()


def _tell(call_soon: Callable[[Callable[[], None]], object], fn: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The loop has ended, so nobody waits.
        call_soon(fn)
