"""A client's way to its journal. All its I/O is here, and none of it is on an event loop."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from harness.client import waiting
from harness.client.lookout import ForReply, Lookout, Sent, Waiter
from harness.client.outbox import Outbox
from harness.journal import Location, NoJournal, Reader, open_reader
from harness.journal.cursors import Origin
from harness.journal.locations import backend_of, path_of
from harness.journal.sqlite_file import check_place
from harness.journal.sqlite_reader import SqliteReader
from harness.rules.commands import Command

T = TypeVar("T")
Mark = tuple[list[int], Origin | None]
_READING_THREADS_MAX = 4
_SERVER_SECONDS_MIN = 1  # Even a caller with no time to spare gives a server this long to answer.
_RUNNER_SECONDS_MAX = 10  # How long a read waits for a live runner to apply its client's commands.
_STEP_SECONDS = 0.25  # How often it asks meanwhile whether that runner is still there.
_CLAIM_SECONDS = 1  # How long a journal on a server may be without a runner, while one is coming.


class Link:
    """With `blocks`, its coroutines wait by blocking their thread, and so need no event loop."""

    def __init__(self, location: Location, *, blocks: bool) -> None:
        self._path = None if backend_of(location) else path_of(location)
        self._location = self._path or location
        self._blocks, self.on_server = blocks, self._path is None
        self._wait = waiting.by_blocking if blocks else waiting.on_event_loop
        self._reader: Reader | None = None
        self._outbox = Outbox(self._location)
        self._lookout = Lookout(self.reader, self._path)
        self._stored_at = 0.0
        self._start_afresh()
        _links.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_READING_THREADS_MAX, "harness client")
        self._marks: set[Future[Any]] = set()
        self._outbox.start_afresh()
        self._lookout.start_afresh()

    def reader(self) -> Reader:
        """The journal's reader, which blocks. This refuses a path that can't be a journal's."""
        if (reader := self._reader) is not None:
            return reader
        if self._path is None:
            reader = open_reader(self._location, missing_ok=True)
        else:
            check_place(self._path)
            reader = SqliteReader(self._path, missing_ok=True, lingers=True)
            reader.poll(lambda reader: True)
        with self._lock:
            if self._reader is None:
                self._reader = reader
            else:
                reader.close()
            return self._reader

    async def close(self) -> None:
        """Let go of the journal, until it is next used. Cancelling this only stops the waiting."""
        if self._blocks:
            self._close()
        else:
            await self._result(self._threads.submit(self._close), math.inf, "")

    def _close(self) -> None:
        self._outbox.close()
        with self._lock:
            reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()

    async def _result(self, future: Future[T], deadline: float, what: str) -> T:
        # A file always answers, and soon. A thread that waits for a server is left behind.
        seconds = None if self._path else waiting.seconds_until(deadline)
        if not future.done():
            await self._wait(future, None if seconds is None else seconds + _SERVER_SECONDS_MIN)
        if not future.done():
            raise TimeoutError(f"no answer from the journal's server in time: {what}")
        return future.result()

    async def run(self, fn: Callable[[], T]) -> T:
        """Call a function that blocks."""
        if self._blocks:
            return fn()
        future = self._threads.submit(fn)
        try:
            return await self._result(future, math.inf, "")
        finally:
            future.cancel()

    async def read(self, query: Callable[[Reader], T], deadline: float = math.inf) -> T | None:
        """Run a query in a snapshot. None if no runner has made the journal yet."""
        return await self.run(lambda: self._read(query, deadline))

    def _read(self, query: Callable[[Reader], T], deadline: float) -> T | None:
        return self.reader().poll(query, waiting.seconds_until(deadline))

    def mark(self) -> Future[Mark]:
        """The last `seq` of each partition now. No later command is stored until that is read."""

        def last_seq() -> Mark:
            found = self._read(lambda it: (it.heads([None])[None], Origin.of(it)), math.inf)
            return found or ([0], None)

        if self._blocks:
            (mark := Future[Mark]()).set_result(last_seq())
            return mark
        self._marks.add(mark := self._threads.submit(last_seq))
        mark.add_done_callback(self._marks.discard)
        return mark

    async def marked(self, mark: Future[Mark]) -> Mark:
        """What `mark` has read."""
        return await self._result(mark, math.inf, "")

    async def put(self, command: Command, deadline: float = math.inf) -> bool:
        """Store a command durably. True if the journal has partitions."""
        for mark in list(self._marks):
            await self._wait(mark, waiting.seconds_until(deadline))
        may_block = self._blocks and self._path is not None
        stored = self._outbox.put(command, deadline, may_block=may_block)
        try:
            divided = await self._result(stored, deadline, "the command may have been stored")
        finally:
            stored.cancel()
        self._stored_at = time.monotonic()
        return divided

    async def find(self, waiter: Waiter) -> Any:
        """What a waiter waits for, or None if its deadline comes first."""
        self._lookout.add(waiter)
        try:
            return await self._result(waiter.found, waiter.deadline, "nothing is lost")
        finally:
            self._lookout.remove(waiter)

    async def has_runner(self, deadline: float = math.inf) -> bool:
        """Whether a live process has the journal open."""
        return bool(await self.read(lambda reader: reader.has_runner(), deadline))

    async def queued(self, holding: str) -> list[str]:
        """Every client's waiting commands whose JSON holds some text, oldest first."""
        with suppress(NoJournal):
            return await self.run(lambda: self.reader().pending_commands(holding))
        return []

    def note_applied(self, uid: str) -> None:
        """Spare the next read a look for a reply that has been seen."""
        self._outbox.lasts.pop(uid, None)

    async def catch_up(self) -> None:
        """Wait until the commands that were stored so far are applied, unless no runner is up."""
        began = time.monotonic()
        for last in [*self._outbox.lasts.values()]:
            if not await self._until_applied(last, began):
                return

    async def _until_applied(self, last: Sent, began: float) -> bool:
        unclaimed_until = 0 if self._path else self._stored_at + _CLAIM_SECONDS
        deadline = began
        while not await self.find(ForReply(command=last, deadline=deadline)):
            if time.monotonic() >= unclaimed_until and not await self.has_runner():
                return False
            if time.monotonic() >= began + _RUNNER_SECONDS_MAX:
                raise TimeoutError(
                    "the runner has not applied this client's commands, so a read wouldn't show "
                    "them: nothing is lost, so read again, or see whether it is paused or stuck"
                )
            deadline = time.monotonic() + _STEP_SECONDS
        self.note_applied(last.uid)
        return True


_links: weakref.WeakSet[Link] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    # A child that inherited a connection would believe that it holds its parent's file locks.
    _forking.locks = []
    for outbox in sorted((link._outbox for link in list(_links) if link._path), key=id):
        outbox.using_inbox.acquire()
        _forking.locks.append(outbox.using_inbox)
        outbox.close()


def _in_parent() -> None:
    for lock in _forking.locks:
        lock.release()


def _in_child() -> None:
    for link in list(_links):
        link._start_afresh()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
