"""Follows one journal, and makes a span of all work that ends in it."""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager

from harness import Context, Harness, JournalError
from harness.extend import needs_extra
from harness.journal import Reader, Record
from harness_ext.otel import conventions
from harness_ext.otel.traces import Trace, Traces

with needs_extra("otel"):
    import anyio
    import anyio.to_thread
    from opentelemetry.sdk.trace import Tracer
    from opentelemetry.trace import StatusCode

log = logging.getLogger("harness.otel")
_ROOTS_KEPT = 10_000
_EVENTS_MAX = 128  # The SDK's default limit for one span.
_GATHER_SECONDS = 0.1  # A hop to the thread for each commit would cost more than the spans.
_ENDINGS_KEPT = 10_000
_EVENTFUL_KEPT = 100_000
_PAUSE_SECONDS = 1.0


@contextmanager
def harmless() -> Iterator[None]:
    """Log a failure of telemetry, which must never become a failure of the work."""
    try:
        yield
    except Exception:
        log.exception("some telemetry was lost")


class Recorder:
    """Spans end on a thread, so a slow exporter holds up no work."""

    def __init__(self, h: Harness, tracer: Tracer, content: bool) -> None:
        self.tracer = tracer
        self.endings: deque[Callable[[], object]] = deque(maxlen=_ENDINGS_KEPT)
        """What ends the spans of model requests. A commit follows each, and wakes `follow`."""
        self._h, self._traces, self._content = h, Traces(tracer), content
        self._cursor = max((event.seq for event in h.journal.latest()), default=0)
        self._opened_seq = self._cursor
        self._eventful: set[str] = set()
        self._overtaken: set[str] = set()
        self._recent: OrderedDict[str, Trace] = OrderedDict()
        self._journal: Reader | None = None
        self._thread = anyio.CapacityLimiter(1)

    def trace_of(self, ctx: Context) -> Trace:
        """The trace of running code."""
        root = ctx.id.partition("/")[0]
        # A root can begin, and start other work, before its record can be read.
        if ctx.id == root:
            found = self._traces.of(ctx.idempotency_key, ctx.name, ctx.metadata)
        elif root in self._recent:
            found = self._recent.pop(root)
        else:
            found = self._traces.of_record(ctx.harness.journal.record(root))
        self._recent[root] = found
        if len(self._recent) > _ROOTS_KEPT:
            self._recent.popitem(last=False)
        return found

    async def follow(self) -> None:
        """Catch up soon after every commit."""
        while True:
            pause_seconds = _PAUSE_SECONDS  # After a failed read, the spans are still there.
            with harmless():
                async with aclosing(self._h.watch(self._cursor)) as events:
                    if await anext(events, None) is None:
                        return
                await anyio.sleep(_GATHER_SECONDS)
                await self.catch_up()
                pause_seconds = 0
            await anyio.sleep(pause_seconds)

    async def catch_up(self) -> None:
        """Record all that is committed."""
        await anyio.to_thread.run_sync(self._read_news, limiter=self._thread)

    def close(self) -> None:
        """Let go of the journal."""
        if self._journal is not None:
            self._journal.close()
            self._journal = None

    def _read_news(self) -> None:
        try:
            self._journal = self._journal or self._h.journal.reopen()
            self._record_news(self._journal)
        except JournalError:
            self.close()  # A connection to a server may have dropped.
            raise

    def _record_news(self, journal: Reader) -> None:
        while True:
            while self.endings:
                with harmless():
                    self.endings.popleft()()
            if not (page := journal.events(self._cursor)):
                return
            self._eventful.update(e.task for e in page if e.kind in conventions.MILESTONES)
            ends = {e.task: e.seq for e in reversed(page) if e.kind == "ended"}
            ended = journal.records_by_id([*ends])
            roots = journal.records_by_id([*{r.root for r in ended.values()} - ended.keys()])
            traces: dict[str, Trace] = {}
            for record in ended.values():
                root = ended.get(record.root) or roots.get(record.root)
                if root is not None and record.kind != "memo":
                    with harmless():
                        if root.id not in traces:
                            traces[root.id] = self._traces.of_record(root)
                        self._record(
                            journal, traces[root.id], record, ends[record.id], page[-1].seq
                        )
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
        definition = self._h.registry.definitions.get(record.name) if shown else None
        span = self._traces.start(within, record, *conventions.of_work(record, definition), again)
        for event in history[history.index(again) :] if again else history:
            if (about := conventions.of_event(event, self._content)) is not None:
                span.add_event(f"harness.{event.kind}", about, event.at_ms * 10**6)
        if record.ending and record.status != "completed":
            span.set_status(StatusCode.ERROR, record.ending.message if self._content else None)
        span.end(max(record.ended_ms or 0, record.created_ms) * 10**6)
