"""Deadlines in real time, for code whose event loop runs in virtual time."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.testing import loops


class _Alarms:
    """One thread for all of them, since a sweep sets hundreds and hardly any rings."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Callable[[], None], float] = {}
        self._wake_at: float | None = None  # None while there is no thread.

    def set(self, ring: Callable[[], None], seconds: float) -> None:
        with self._changed:
            self._due[ring] = due = time.monotonic() + seconds
            if self._wake_at is None:
                self._wake_at = -math.inf
                threading.Thread(target=self._run, name="harness patience", daemon=True).start()
            elif due < self._wake_at:
                self._changed.notify()

    def cancel(self, ring: Callable[[], None]) -> None:
        with self._changed:
            self._due.pop(ring, None)

    def _run(self) -> None:
        with self._changed:
            while True:
                now = time.monotonic()
                for ring in [ring for ring, due in self._due.items() if due <= now]:
                    del self._due[ring]
                    ring()
                self._wake_at = min([now + 10, *self._due.values()])
                self._changed.wait(self._wake_at - now)


_alarms = _Alarms()


@contextmanager
def out_of_patience(seconds: float, then: Callable[[], object]) -> Iterator[None]:
    """Have the running loop call `then` if the block takes this much real time."""
    call_soon, left = loops.way_in(), False

    def ring() -> None:
        call_soon(lambda: left or then())

    _alarms.set(ring, seconds)
    try:
        yield
    finally:
        left = True
        _alarms.cancel(ring)
