"""The one thread on which spans are handed to the provider, so that no work waits for that."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("harness.otel")
_GATHER_SECONDS = 0.1  # A read for each commit would cost more than the spans.
_ERRANDS_MAX = 10_000
Errand = Callable[[], bool]
"""Does a little, and says whether there may be more."""


@contextmanager
def harmless() -> Iterator[None]:
    """Log a failure of telemetry, which must never become a failure of the work."""
    try:
        yield
    except Exception:
        log.exception("some telemetry was lost")


class Courier:
    """Runs errands by turns. Its thread lives while there are any, and an exit waits for it."""

    def __init__(self) -> None:
        self._due: dict[Errand, None] = {}
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._thread: threading.Thread | None = None
        self.is_behind = False
        """Set by one who has given up waiting for it, and cleared once it has caught up."""

    def send(self, errand: Errand, *, at_once: bool = False) -> bool:
        """Have an errand begin after this call. False if too many are waiting already."""
        with self._lock:
            if errand not in self._due and len(self._due) >= _ERRANDS_MAX:
                return False
            self._due[errand] = None
            if at_once:
                self._hurry.set()
            if self._thread is None or not self._thread.is_alive():  # None survives a fork.
                self._thread = threading.Thread(target=self._run, name="harness otel", daemon=False)
                self._thread.start()
        return True

    def _run(self) -> None:
        more: dict[Errand, None] = {}
        while True:
            if not more:
                self._hurry.wait(_GATHER_SECONDS)
            with self._lock:
                self._hurry.clear()
                errands, self._due, more = more | self._due, {}, {}
            for errand in errands:
                with harmless():
                    if errand():
                        more[errand] = None
            self.is_behind &= bool(more)
            with self._lock:
                if not more and not self._due:
                    self._thread = None
                    return
