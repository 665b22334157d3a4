"""The little that agents need of an event loop, on whichever one is running."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

T = TypeVar("T")


def on_a_loop() -> bool:
    """Whether this is an event loop's thread, and not that of a plain `def` tool."""
    if trio.lowlevel.in_trio_task():
        return True
    import asyncio

    try:
        return asyncio.get_running_loop() is not None
    except RuntimeError:
        return False


def new_event() -> Any:
    """An event with `set` and `wait`."""
    if trio.lowlevel.in_trio_task():
        return trio.Event()
    import asyncio

    return asyncio.Event()


async def stoppable(work: Callable[[Callable[[float], None]], Awaitable[T]]) -> T | None:
    """Await `work(stop_after)`. Gives None if it is cancelled through `stop_after(seconds)`."""
    if trio.lowlevel.in_trio_task():
        with trio.CancelScope() as scope:
            return await work(lambda seconds: setattr(scope, "relative_deadline", seconds))
        return None
    import asyncio

    now = asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(None) as timeout:
            return await work(lambda seconds: timeout.reschedule(now() + seconds))
    except TimeoutError:
        if not timeout.expired():
            raise
        return None
