"""Waits for what another thread does: by blocking, or on whichever event loop is running."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import trio

from harness.define.policies import Duration, seconds_of

_CallSoon = Callable[[Callable[[], None]], object]


class _Settling(threading.local):
    wakes: dict[_CallSoon, list[Callable[[], None]]] | None = None


_settling = _Settling()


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
        timer = None if seconds is None else loop.call_later(seconds, done.set)
        try:
            await done.wait()
        finally:
            if timer is not None:
                timer.cancel()


def settle(answers: Iterable[tuple[Future[Any], object]]) -> None:
    """Give futures their results or exceptions, and wake each event loop once for them all."""
    _settling.wakes = wakes = dict[_CallSoon, list[Callable[[], None]]]()
    try:
        for future, answer in answers:
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)
    finally:
        _settling.wakes = None
        for call_soon, fns in wakes.items():
            _tell(call_soon, functools.partial(_call_each, fns))


def _call_each(fns: list[Callable[[], None]]) -> None:
    for fn in fns:
        fn()


def _tell(call_soon: _CallSoon, fn: Callable[[], None]) -> None:
    if _settling.wakes is not None:
        _settling.wakes.setdefault(call_soon, []).append(fn)
        return
    with suppress(RuntimeError):  # The loop has ended, so nobody waits.
        call_soon(fn)
