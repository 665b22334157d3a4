"""One thread that watches a journal for all of a client's waiters, in one snapshot at a time."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import attrs
import trio

from harness.client.waiting import settle
from harness.define.errors import HarnessError
from harness.journal import NoJournal, Reader
from harness.journal.bell import Ear
from harness.journal.cursors import Origin, is_past
from harness.rules import commands
from harness.rules.commands import Reply, decode_reply, headings, reply_stream

# The least and the most seconds between looks that nothing prompts. Within those, it is a tenth of
# the time since there was news. A runner that chimes does so for all but the rarer waits.
_PAUSES = 0.001, 0.02
_PAUSES_WITH_CHIME = 0.02, 0.1
_SECONDS_FOR_EACH_WAITER = 0.00005
# A server isn't asked about new work until this share of the shortest recent wait has passed.
_RIPE_SHARE, _WAITS_KEPT = 0.8, 16
_RIPE_SECONDS_MAX = 0.01, 0.05  # For a lone waiter, and for many. Each adds a millisecond.
_DOUBT_SECONDS = 1
_ERASURE_SECONDS_MAX = 3600
GONE = Reply(
    "the command is no longer queued, and its reply has been pruned",
    HarnessError.__name__,
)


@attrs.frozen
class Sent:
    """A stored command. From `doubt_at`, a wait for its reply also asks if it is still queued."""

    uid: str
    doubt_at: float = attrs.field(factory=lambda: time.monotonic() + _DOUBT_SECONDS)
    kind: type | None = None

    @classmethod
    def of(cls, command: commands.Command) -> "Sent":
        """For a command that is being sent now."""
        if isinstance(command, commands.Delete | commands.Erase):  # Dropped ahead of its reply.
            return cls(command.uid, time.monotonic() + _ERASURE_SECONDS_MAX)
        return cls(command.uid, kind=type(command))


@attrs.define(eq=False, kw_only=True)
class Waiter:
    """`found` gets what it waits for, or None after the first look past its deadline."""

    deadline: float
    made_at: float = attrs.field(factory=time.monotonic)
    found: Future[Any] = attrs.field(factory=Future)
    looked_at: object = None  # The journal's revision when it was last looked for.
    command: Sent | None = None  # The one whose reply it has yet to see.
    is_dropped: bool = False  # That command has left the inbox.
    began: float | None = None  # Only for a wait whose length says how long the next may be.
    ripe_at: float = 0  # Until then, it isn't looked for.


class ForReply(Waiter):
    """For the `Reply` to `command`, or `GONE`."""


@attrs.define(eq=False)
class ForEntry(Waiter):
    """For the `heads` of a stream, or of all events, once those are past a cursor.

    It also ends once the journal with this `origin` is gone.
    """

    stream: str | None
    after: list[int]
    origin: Origin | None


@attrs.define(eq=False)
class ForEnd(Waiter):
    """For the last record of the work that has one of these stored ids.

    With the `command` that starts it, the `Reply` is given instead if that is a refusal.
    """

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
        self._inbox_due_at = 0.0
        self._waits = deque([0.0], _WAITS_KEPT)

    def add(self, waiter: Waiter) -> None:
        """Begin to look for something."""
        with self._lock:
            if self._path is None and waiter.command and isinstance(waiter, ForEnd):
                waiter.began = time.monotonic()
                alone, most = _RIPE_SECONDS_MAX
                seconds = min(
                    _RIPE_SHARE * min(self._waits), alone + len(self._waiters) / 1000, most
                )
                waiter.ripe_at = min(waiter.began + seconds, waiter.deadline)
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
                now = time.monotonic()
                if not (ripe := [waiter for waiter in waiters if waiter.ripe_at <= now]):
                    news_at = min(waiter.ripe_at for waiter in waiters)
                    _pause(nudged, ear, news_at - now)
                    continue
                if self._serve(ripe) or has_newcomers:
                    news_at = time.monotonic()
                if self._path is None:  # Each look costs a server some time for each waiter.
                    time.sleep(min(_PAUSES[1], (len(waiters) - 1) * _SECONDS_FOR_EACH_WAITER))
                if self._waiters:
                    now, due = time.monotonic(), min(waiter.deadline for waiter in waiters)
                    least, most = _PAUSES if ear.descriptor is None else _PAUSES_WITH_CHIME
                    _pause(
                        nudged,
                        ear,
                        min(least + max(0, now - news_at) / 10, most, max(0, due - now)),
                    )

    def _serve(self, waiters: list[Waiter]) -> bool:
        """Look once, and end the waits that are over. True if there were any."""
        began = time.monotonic()
        found: dict[Waiter, Any] = {}
        try:
            reader = self._reader()
            try:
                found = _look(reader, waiters)
                if dropped := self._dropped(reader, [w for w in waiters if w not in found]):
                    found |= _look(reader, dropped)
            except NoJournal:
                found |= {w: None for w in waiters if isinstance(w, ForEntry) and w.origin}
        except Exception as error:
            found = dict.fromkeys(waiters, error)
        over = [waiter for waiter in waiters if waiter in found or waiter.deadline <= began]
        with self._lock:
            self._waiters.difference_update(over)
            self._waits.extend(began - each.began for each in found if each.began)
        settle((waiter.found, found.get(waiter)) for waiter in over)
        return bool(over)

    def _dropped(self, reader: Reader, waiters: list[Waiter]) -> list[Waiter]:
        """Those whose commands have left the inbox. If they have no reply now, none will come."""
        began = time.monotonic()
        uids = {w: w.command.uid for w in waiters if w.command and w.command.doubt_at <= began}
        if not uids or began < self._inbox_due_at:
            return []
        queued = {heading.uid for _, heading in headings(enumerate(reader.pending_commands()))}
        # A long backlog is read seldom.
        self._inbox_due_at = began + max(_DOUBT_SECONDS, 20 * (time.monotonic() - began))
        dropped = [waiter for waiter, uid in uids.items() if uid not in queued]
        for waiter in dropped:
            waiter.is_dropped, waiter.looked_at = True, None
        return dropped


def _pause(nudged: int, ear: Ear, seconds: float) -> None:
    descriptors = select.poll()
    descriptors.register(nudged, select.POLLIN)
    if ear.descriptor is not None:
        descriptors.register(ear.descriptor, select.POLLHUP)
    if nudged in dict(descriptors.poll(seconds * 1000)):
        os.read(nudged, 2**16)


def _look(reader: Reader, waiters: list[Waiter]) -> dict[Waiter, Any]:
    """What some of the waiters get: a value or an error."""

    def look(reader: Reader) -> tuple[object, dict[Waiter, Reply], dict[Waiter, Any]]:
        last = reader.revision()
        due = [waiter for waiter in waiters if waiter.looked_at != last]
        replies = _replies(reader, due)
        found: dict[Waiter, Any] = {
            waiter: reply
            for waiter, reply in replies.items()
            if isinstance(waiter, ForReply) or (reply.error and reply is not GONE)
        }
        # Until the reply to a start, its id may be that of other work.
        due = [each for each in due if each not in found and (not each.command or each in replies)]
        found |= _entries(reader, [each for each in due if isinstance(each, ForEntry)])
        found |= _ends(reader, [each for each in due if isinstance(each, ForEnd)])
        if len(found) < len(waiters):
            try:
                reader.check_not_moved()
            except HarnessError as moved:
                found = dict.fromkeys(waiters, moved) | found
        return last, replies, found

    if any(isinstance(waiter, ForEntry) for waiter in waiters) or not waiters:
        last, replies, found = reader.read(lambda: look(reader))
    else:
        streams = [reply_stream(waiter.command.uid) for waiter in waiters if waiter.command]
        ids = [id for waiter in waiters if isinstance(waiter, ForEnd) for id in waiter.ids]
        seen = waiters[0].looked_at
        seen = seen if all(waiter.looked_at == seen for waiter in waiters) else None
        wanted = min(each.deadline - each.made_at for each in waiters)
        last, replies, found = reader.glance(streams, ids, seen, look, wanted)
    for waiter in waiters:
        waiter.looked_at = last
    for waiter in replies:
        waiter.command = None
    return found


def _replies(reader: Reader, waiters: list[Waiter]) -> dict[Waiter, Reply]:
    streams = {each: reply_stream(each.command.uid) for each in waiters if each.command}
    entries = reader.latest_of([*set(streams.values())])
    return {
        waiter: decode_reply(entries[stream].detail) if stream in entries else GONE
        for waiter, stream in streams.items()
        if stream in entries or waiter.is_dropped
    }


def _entries(reader: Reader, waiters: list[ForEntry]) -> dict[Waiter, Any]:
    heads = reader.heads([*{each.stream for each in waiters}]) if waiters else {}
    origin = Origin.of(reader) if waiters else None
    return {
        each: heads[each.stream]
        for each in waiters
        if is_past(heads[each.stream], each.after)
        or (each.origin and not each.origin.leads_to(origin))
    }


def _ends(reader: Reader, waiters: list[ForEnd]) -> dict[Waiter, Any]:
    ids = {id for waiter in waiters for id in waiter.ids}
    unfinished = reader.unfinished_among([*ids])
    ended = reader.records_by_id([*(ids - unfinished)])
    found: dict[Waiter, Any] = {}
    for waiter in waiters:
        if records := [ended[id] for id in waiter.ids if id in ended]:
            found[waiter] = records[0]
        elif waiter.must_exist and unfinished.isdisjoint(waiter.ids):
            found[waiter] = HarnessError(
                f"{waiter.ids[0]} has been pruned or deleted since it ended"
            )
    return found
