"""One thread that watches a journal for all of a client's waiters, in one snapshot at a time."""

import os
import select
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import attrs
import trio

from harness.define.errors import HarnessError
from harness.journal import Event, NoJournal, Reader
from harness.journal.bell import Ear

# With no word from the runner, it looks again after a tenth of the time since there was news.
_PAUSE_SECONDS_MIN = 0.001
_PAUSE_SECONDS_MAX = 0.02


@attrs.define(eq=False, kw_only=True)
class Waiter:
    """`found` gets what it waits for, or None after the first look past its deadline."""

    deadline: float
    found: Future[Any] = attrs.field(factory=Future)
    looked_at: Event | None = None  # The journal's last event when it was last looked for.


@attrs.define(eq=False)
class ForEntry(Waiter):
    """For the last entry of a stream, or the last event of all, once that is past a cursor."""

    stream: str | None
    after: int = 0


@attrs.define(eq=False)
class ForEnd(Waiter):
    """For the last record of the work that has one of these stored ids."""

    ids: Sequence[str]
    must_exist: bool


class Lookout:
    """Its thread lives while anybody waits. `path` is the journal's, if that is a file."""

    def __init__(self, reader: Callable[[], Reader], path: Path | None) -> None:
        self._reader, self._path = reader, path
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget every other thread, as a forked child must."""
        self._lock = threading.Lock()
        self._waiters: set[Waiter] = set()
        self._nudge: int | None = None  # The pipe that wakes the thread, while there is one.
        self._has_newcomers = False

    def add(self, waiter: Waiter) -> None:
        """Begin to look for something."""
        with self._lock:
            if self._nudge is None:
                nudged, self._nudge = os.pipe()
                trio.lowlevel.start_thread_soon(lambda: self._run(nudged), lambda _: None)
            elif not self._has_newcomers:
                os.write(self._nudge, b"!")
            self._has_newcomers = True
            self._waiters.add(waiter)

    def remove(self, waiter: Waiter) -> None:
        """Stop looking for it."""
        with self._lock:
            self._waiters.discard(waiter)

    def _run(self, nudged: int) -> None:
        with ExitStack() as held:
            held.callback(os.close, nudged)
            ear = held.enter_context(closing(Ear(self._path)))
            news_at = time.monotonic()
            while True:
                with self._lock:
                    waiters, has_newcomers = list(self._waiters), self._has_newcomers
                    self._has_newcomers = False
                    if not waiters and self._nudge is not None:
                        os.close(self._nudge)
                        self._nudge = None
                        return
                ear.listen()  # Ahead of the look, so that no commit falls between the two.
                if self._serve(waiters) or has_newcomers:
                    news_at = time.monotonic()
                if self._waiters:
                    quiet = time.monotonic() - news_at
                    _pause(nudged, ear, min(_PAUSE_SECONDS_MIN + quiet / 10, _PAUSE_SECONDS_MAX))

    def _serve(self, waiters: list[Waiter]) -> bool:
        """Look once, and end the waits that are over. True if there were any."""
        began = time.monotonic()
        found: dict[Waiter, Any] = {}
        try:
            reader = self._reader()
            with suppress(NoJournal):
                last, found = reader.read(lambda: _look(reader, waiters))
                for waiter in waiters:
                    waiter.looked_at = last
        except Exception as error:
            found = dict.fromkeys(waiters, error)
        over = [waiter for waiter in waiters if waiter in found or waiter.deadline <= began]
        with self._lock:
            self._waiters.difference_update(over)
        for waiter in over:
            if isinstance(answer := found.get(waiter), Exception):
                waiter.found.set_exception(answer)
            else:
                waiter.found.set_result(answer)
        return bool(over)


def _pause(nudged: int, ear: Ear, seconds: float) -> None:
    descriptors = select.poll()
    descriptors.register(nudged, select.POLLIN)
    if ear.descriptor is not None:
        descriptors.register(ear.descriptor, select.POLLHUP)
        seconds = _PAUSE_SECONDS_MAX
    if nudged in dict(descriptors.poll(seconds * 1000)):
        os.read(nudged, 2**16)


def _look(reader: Reader, waiters: list[Waiter]) -> tuple[Event | None, dict[Waiter, Any]]:
    """The journal's last event, and what some of the waiters get: a value or an error."""
    last = next(iter(reader.latest()), None)
    due = [waiter for waiter in waiters if waiter.looked_at != last or last is None]
    found = _entries(reader, [each for each in due if isinstance(each, ForEntry)], last)
    found |= _ends(reader, [each for each in due if isinstance(each, ForEnd)])
    if len(found) < len(waiters):
        try:
            reader.check_not_moved()
        except HarnessError as moved:
            found = dict.fromkeys(waiters, moved) | found
    return last, found


def _entries(reader: Reader, waiters: list[ForEntry], last: Event | None) -> dict[Waiter, Any]:
    latest = reader.latest_of([*{each.stream for each in waiters if each.stream is not None}])
    events = {each: last if each.stream is None else latest.get(each.stream) for each in waiters}
    return {each: event for each, event in events.items() if event and event.seq > each.after}


def _ends(reader: Reader, waiters: list[ForEnd]) -> dict[Waiter, Any]:
    ids = {id for waiter in waiters for id in waiter.ids}
    unfinished = reader.unfinished_among([*ids])
    ended = reader.records_by_id([*(ids - unfinished)])
    found: dict[Waiter, Any] = {}
    for waiter in waiters:
        if records := [ended[id] for id in waiter.ids if id in ended]:
            found[waiter] = records[0]
        elif waiter.must_exist and unfinished.isdisjoint(waiter.ids):
            found[waiter] = HarnessError(f"{waiter.ids[0]} has ended, and has been pruned since")
    return found
