"""Group commit: every change since the last commit goes into the next one."""

import functools
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from weakref import WeakValueDictionary

from harness.define.errors import JournalError
from harness.journal import Batch, Event, Store
from harness.rules.records import EventKind
from harness.runtime.io import slices
from harness.runtime.io.loop import Flag, Job, Loop
from harness.runtime.io.slices import Reading

log = logging.getLogger("harness")
# A hop to a thread costs as much as a sync on a fast disk, so only slow commits make it.
_INLINE_SECONDS_MAX = 0.002


class Writer(Job):
    """Changes are stored in the order in which they are made, so a later one implies all before."""

    def __init__(self, store: Store, loop: Loop, now_ms: Callable[[], int]) -> None:
        super().__init__()
        self._store, self._loop, self._now_ms = store, loop, now_ms
        self.batch = Batch()
        self.seq = self.durable_seq = max([store.seq_floor, *(e.seq for e in store.latest())])
        self.deploy_seq = self.seq
        """Work up to this is from before this runner or its last install, so perhaps other code."""
        self.dirty = False
        self.committing = False
        self.committing_batch: Batch | None = None
        self.changed: set[str] | None = None
        """If this is a set, each commit adds its `ids`."""
        self.failed = False
        self.on_commit: list[Callable[[float], object]] = []
        self._after: list[Callable[[], object]] = []
        self._after_this: list[Callable[[], object]] = []
        self._unfinished: deque[Reading] = deque()
        self._watchers: WeakValueDictionary[str | None, Flag] = WeakValueDictionary()
        self._watched = False
        self._seconds = 0.0  # How long the last commit took.

    @property
    def busy(self) -> bool:
        """Whether some change is not yet durable."""
        return self.dirty or self.committing

    @property
    def unsaved(self) -> list[Batch]:
        """The batches that may not be in the store yet."""
        return [*filter(None, [self.committing_batch]), self.batch]

    @property
    def is_crowded(self) -> bool:
        """Whether so much waits to be durable that more had better not be begun."""
        waiting = len(self._after) + len(self._after_this)
        return max(waiting, self.seq - self.durable_seq) > slices.BATCH_MAX

    @property
    def is_half_way(self) -> bool:
        """Whether `in_one_commit` has slices left."""
        return bool(self._unfinished)

    def check(self) -> None:
        """Raise if a commit has failed."""
        if self.failed:
            raise JournalError("the harness has stopped, because a commit failed: open it again")

    def touch(self) -> Batch:
        """The open batch, which is then due for a commit."""
        if not self.dirty:
            self.dirty = True
            if not self.committing:
                self._loop.submit_last(self)
        return self.batch

    def event(
        self, task: str, kind: EventKind, detail: str, previous: int, stream: str | None = None
    ) -> int:
        """Add an event, and give its `seq`."""
        self.seq = seq = self.seq + 1
        batch = self.batch if self.dirty else self.touch()
        batch.events.append(Event(seq, self._now_ms(), task, kind, detail, previous, stream))
        return seq

    def entry(self, stream: str, json: str, task: str = "") -> int:
        """Add an entry to a stream, and give its `seq`."""
        return self.event(task, "entry", json, 0, stream)

    def after(self, fn: Callable[[], object]) -> None:
        """Call `fn` once all changes so far are durable, and never if that fails."""
        if self.dirty:
            self._after.append(fn)
        elif self.committing:
            self._after_this.append(fn)
        else:
            fn()

    def in_one_commit(self, work: Reading) -> bool:
        """Do a slice of some work, and the rest ahead of the next commit. True if it is done."""
        for _ in work:
            self._unfinished.append(work)
            self.touch()
            return False
        return True

    def next_event(self, stream: str | None) -> Flag:
        """A flag that is set by the next commit with an event, or with an entry of `stream`."""
        self._watched = True
        return self._watchers.setdefault(stream, self._loop.flag())

    def wake_watchers(self) -> None:
        """Set every flag of `next_event`."""
        for flag in list(self._watchers.values()):
            self._loop.wake(flag)

    def wake_watchers_of(self, stream: str | None) -> None:
        """Set the flag of `next_event` for one stream."""
        if (flag := self._watchers.pop(stream, None)) is not None:
            self._loop.wake(flag)

    async def run(self) -> None:
        if self.failed or self.is_cancelled:
            return
        try:
            while self._unfinished:
                await self._loop.pause()
                for wanted in self._unfinished[0]:
                    if wanted is not None and self._store.lacks(wanted):
                        await self._loop.in_thread(functools.partial(self._store.fetch, wanted))
                    await self._loop.pause()
                self._unfinished.popleft()
            batch, seq = self.batch, self.seq
            self.batch, self._after_this, self._after = Batch(), self._after, []
            self.dirty, self.committing, self.committing_batch = False, True, batch
            if self.changed is not None:
                self.changed.update(batch.ids)
            if self._store.limits is not None:
                self._store.limits.seal()
            if batch.rows <= slices.ROWS_MAX:
                self._store.stage(batch)
            else:
                for part in batch.parts(slices.ROWS_MAX):
                    await self._loop.pause()
                    self._store.stage(part)
                self._seconds = math.inf
            if (
                self._seconds > _INLINE_SECONDS_MAX or self._store.remote
            ) and not self._loop.virtual:
                began = time.perf_counter()
                if self._store.remote and await self._loop.answer(self._store.share_commit):
                    self._seconds = time.perf_counter() - began
                else:
                    await self._loop.in_thread(self._commit)
            else:
                self._commit()
            self.durable_seq = seq
            # While it counts as committing, later callbacks line up behind these.
            while len(due := self._after_this) > slices.ITEMS_MAX:
                for fn in due[: slices.ITEMS_MAX]:
                    fn()
                del due[: slices.ITEMS_MAX]
                await self._loop.pause()
            self.committing, self.committing_batch, self._after_this = False, None, []
            if self.dirty:
                self._loop.submit_last(self)
            for fn in due:
                fn()
        except BaseException:
            # Its outcome is unknown, or callbacks are lost, so nothing more is called durable.
            self.failed = self.committing = True
            raise
        for observer in self.on_commit:
            try:
                observer(self._seconds)
            except Exception:
                log.exception("an observer of commits failed")
        if batch.events and self._watched:
            for stream in dict.fromkeys((None, *(event.stream for event in batch.events))):
                self.wake_watchers_of(stream)
            self._watched = bool(self._watchers)

    def _commit(self) -> None:
        began = time.perf_counter()
        self._store.commit()
        self._seconds = time.perf_counter() - began


class Barrier:
    """Lets tasks wait for the writer, and frees them if it fails."""

    def __init__(self, writer: Writer, loop: Loop) -> None:
        self._writer, self._loop = writer, loop
        self._flags: dict[Flag, None] = {}

    async def durable(self) -> None:
        """Wait until all changes so far are durable."""
        writer = self._writer
        if not writer.failed and writer.busy:
            self._flags[flag := self._loop.flag()] = None
            writer.after(functools.partial(self._pass, flag))
            await flag.wait()
            if flag not in self._flags:
                return
        writer.check()

    def _pass(self, flag: Flag) -> None:
        del self._flags[flag]
        self._loop.wake(flag)

    def release(self) -> None:
        """After a failure, end every wait with an error."""
        for flag in self._flags:
            flag.set()
