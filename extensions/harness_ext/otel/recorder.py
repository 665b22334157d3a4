"""Follows one journal, and makes a span of all work that ends in it."""

import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import takewhile

from harness import Harness, JournalError
from harness.extend import needs_extra
from harness.journal import RUNS, Event, NoJournal, Reader, Record, Store
from harness_ext.otel import conventions
from harness_ext.otel.courier import Courier, harmless
from harness_ext.otel.traces import Trace, Traces

with needs_extra("otel"):
    import anyio
    import anyio.to_thread
    from opentelemetry.trace import StatusCode

log = logging.getLogger("harness.otel")
_EVENTS_MAX = 128  # The SDK's default limit for one span.
_ENDINGS_KEPT = 10_000
_EVENTFUL_KEPT = 100_000
_PAUSE_SECONDS = 1.0
_HANDOVER_SECONDS_MAX = 1.0


def is_a_workers(h: Harness) -> bool:
    """Whether a close only lets go of the journal, for this worker or another to take up."""
    return isinstance(h.journal, Store) and h.journal.outlives_close


class Recorder:
    """What the provider hasn't taken yet stays in the journal, and so takes no memory."""

    def __init__(self, h: Harness, traces: Traces, courier: Courier, content: bool) -> None:
        self.traces = traces
        self.endings: deque[Callable[[], object]] = deque(maxlen=_ENDINGS_KEPT)
        """What ends the spans of model requests. A commit follows each."""
        self._registry, self._courier, self._content = h.registry, courier, content
        self._cursor = max((event.seq for event in h.journal.latest()), default=0)
        self._opened_seq = self._cursor
        self._eventful: set[str] = set()
        self._overtaken: set[str] = set()
        self._is_closing, self._done = False, threading.Event()
        self._journal = h.journal.reopen()

    @asynccontextmanager
    async def following(self, h: Harness) -> AsyncIterator[None]:
        """Catch up soon after every commit, and at the end of the block."""

        def on_commit(seconds: float) -> None:
            self._courier.send(self._catch_up)

        h.on_commit.append(on_commit)
        try:
            yield
        finally:
            h.on_commit.remove(on_commit)
            with harmless():
                await self._finish(may_wait=not is_a_workers(h))

    async def _finish(self, *, may_wait: bool) -> None:
        """Nobody runs a worker's journal until its close is over, so the courier goes on alone."""
        courier, self._is_closing = self._courier, True
        if not courier.send(self._catch_up, at_once=True):
            log.warning("the spans of %s are lost: the exporter is stuck", self._journal.name)
            self._journal.close()
        elif may_wait or not courier.is_behind:
            seconds = None if may_wait else _HANDOVER_SECONDS_MAX
            thread = anyio.CapacityLimiter(1)  # Plain `def` tools may have all the usual ones.
            if not await anyio.to_thread.run_sync(self._done.wait, seconds, limiter=thread):
                courier.is_behind = True

    def _catch_up(self) -> bool:
        """Record a page of events, on the courier's thread. True if there may be more."""
        is_last, more = self._is_closing, False
        if self._done.is_set():
            return False
        try:
            while self.endings:
                with harmless():
                    self.endings.popleft()()
            # From this runner's close or another's opening on, the events are not this one's.
            events = self._journal.events(self._cursor)
            if page := [*takewhile(lambda event: event.stream != RUNS, events)]:
                self._record_page(self._journal, page)
                more = True
        except NoJournal:
            pass
        except JournalError as error:
            log.warning("spans are %s: %s", "lost" if is_last else "held up", error)
            if more := not is_last:
                time.sleep(_PAUSE_SECONDS)
        finally:
            if is_last and not more:
                with harmless():
                    self._journal.close()
                self._done.set()
        return more

    def _record_page(self, journal: Reader, page: list[Event]) -> None:
        self._eventful.update(e.task for e in page if e.kind in conventions.MILESTONES)
        ends = {e.task: e.seq for e in reversed(page) if e.kind == "ended"}
        ended = journal.records_by_id([*ends])
        roots = journal.records_by_id([*{r.root for r in ended.values()} - ended.keys()])
        for record in ended.values():
            root = ended.get(record.root) or roots.get(record.root)
            if root is not None and record.kind != "memo":
                with harmless():
                    within = self.traces.of(root)
                    self._record(journal, within, record, ends[record.id], page[-1].seq)
        self._eventful -= ended.keys()
        self._cursor = page[-1].seq
        if len(self._eventful) > _EVENTFUL_KEPT:  # Parked tasks must take no memory.
            self._eventful, self._opened_seq = set(), self._cursor

    def _record(
        self, journal: Reader, within: Trace, record: Record, ended_seq: int, read_seq: int
    ) -> None:
        # Most calls just begin and end, and reading their histories would double the cost.
        eventful = record.round or record.id in self._eventful or record.seq <= self._opened_seq
        history = journal.history(record, _EVENTS_MAX) if eventful else []
        reopenings = [event for event in history if event.kind == "reopened"]
        # Retried so soon that its first end is no longer stored: its first span covers both.
        if reopenings and reopenings[0].seq > ended_seq:
            self._overtaken.add(record.id)
        if record.ended_ms is None or any(e.kind == "ended" and e.seq > read_seq for e in history):
            return
        again = reopenings[-1] if reopenings and record.id not in self._overtaken else None
        self._overtaken.discard(record.id)
        shown = self._content and within.flags.sampled
        definition = self._registry.definitions.get(record.name) if shown else None
        span = self.traces.start(within, record, *conventions.of_work(record, definition), again)
        for event in history[history.index(again) :] if again else history:
            if (about := conventions.of_event(event, self._content)) is not None:
                span.add_event(f"harness.{event.kind}", about, event.at_ms * 10**6)
        if record.ending and record.status != "completed":
            span.set_status(StatusCode.ERROR, record.ending.message if self._content else None)
        span.end(max(record.ended_ms or 0, record.created_ms) * 10**6)
