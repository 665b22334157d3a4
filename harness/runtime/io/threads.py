"""Runs functions on threads, with as few hand-overs as will keep none of them waiting.

A hand-over costs more than most functions do. So a thread runs one after another, and always has
one more thread on its way, which gets to run as soon as this one blocks.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio
from msgspec import Struct


class ThreadCall(Struct, eq=False):
    """A function, what the event loop calls once it is over, and what came of it."""

    fn: Callable[[], Any]
    then: Callable[[], object]
    result: Any = None
    error: BaseException | None = None


class Threads:
    """`from_thread` has the event loop call a function."""

    def __init__(self, from_thread: Callable[[Callable[[], object]], None]) -> None:
        self._from_thread = from_thread
        self._waiting: deque[ThreadCall] = deque()
        self._over: deque[ThreadCall] = deque()
        # Each is held from when someone is called until they have come.
        self._thread_called, self._loop_called = threading.Lock(), threading.Lock()

    def start(self, call: ThreadCall) -> None:
        """Begin a call soon, or raise if the system has no thread for it."""
        self._waiting.append(call)
        try:
            self._call_thread()
        except RuntimeError:
            with suppress(ValueError):  # A thread has taken it after all.
                self._waiting.remove(call)
                raise

    def _call_thread(self) -> None:
        if self._waiting and self._thread_called.acquire(blocking=False):
            try:
                # Not from the loop's executor, whose few threads the host may have filled.
                trio.lowlevel.start_thread_soon(self._work, lambda end: end.unwrap())
            except RuntimeError:
                self._thread_called.release()
                raise

    def _work(self) -> None:
        self._thread_called.release()
        while True:
            try:
                call = self._waiting.popleft()
            except IndexError:
                return
            with suppress(RuntimeError):  # Then the rest wait for this thread.
                self._call_thread()
            try:
                call.result = call.fn()
            except BaseException as error:
                call.error = error
            self._over.append(call)
            if self._loop_called.acquire(blocking=False):
                self._from_thread(self._report)

    def _report(self) -> None:
        self._loop_called.release()
        while self._over:
            self._over.popleft().then()
