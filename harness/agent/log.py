"""The state of a conversation in memory: its entries, folded.

A run keeps nothing in its own fields. It adds each entry here and to the next commit at once, and
decides what to do from this state alone, so a rerun picks up wherever the stored entries stop.
"""

from operator import methodcaller
from typing import Any
from weakref import WeakValueDictionary

from harness.agent.budget import Account, Budget
from harness.agent.calls import ANSWER
from harness.agent.entries import (
    Added,
    Began,
    Delta,
    Ended,
    Entry,
    Forked,
    Lost,
    Offer,
    Recalled,
    Retracted,
    Sent,
    SetAside,
    Setback,
    Settings,
    Shortened,
    Spend,
    State,
    Steering,
    Summary,
    Taken,
    item_of,
    packed,
    stream_of,
    stream_of_tool,
)
from harness.agent.history import History
from harness.agent.model import Message, ModelMessage, ToolCall, ToolResult, Usage, UserMessage
from harness.agent.transcript import items_of, merged
from harness.define.context import Context
from harness.define.errors import HarnessError
from harness.journal import Reader
from harness.journal.wanted import ALL, Wanted

_IDLE_BYTES_KEPT = 8 * 2**20
_LOG_BYTES = 4096
_RUNS_BETWEEN_TRIMS = 32
_NO_USAGE = Usage()


class Log:
    """One conversation."""

    def __init__(self, id: str, logs: "Logs", bytes_max: int) -> None:
        self.id = id
        self.stream = stream_of(id)
        self._logs, self._bytes_max = logs, bytes_max
        self.history = History()
        self.settings = Settings()
        self.states = States(self.stream)
        self.account = Account()
        self.offered = Offered()
        self.replies = self.requests = 0
        self.call_ids: set[str] = set()
        self.retracted: set[int] = set()  # The requests whose streamed text is not to be served.
        self.added: dict[str, tuple[Message, ...]] = {}  # By id, and empty once they are taken.
        self.untaken: list[str] = []
        self.lost: dict[str, Lost] = {}
        self.steered: dict[str, str] = {}  # The run that each steering submission has joined.
        self.began: Began | None = None
        self.last_unanswered: str | None = None  # The last run, if it ended without an answer.
        self.open: dict[str, ToolCall] = {}  # Calls with no result yet, by their keys.
        self.calls: list[ToolCall] = []  # Those of the last whole reply.
        self.results: dict[str, ToolResult] = {}
        self._changes = 0
        self._reset_run(None)
        self._reset_request()

    def _reset_run(self, run: str | None) -> None:
        self.run = run
        self.steering: list[str] = []
        self.reply: ModelMessage | None = None  # The last one, unless input has come since.
        self.fragment: ModelMessage | None = None
        self.ending: Ended | None = None  # How the run must end, now that its input is set aside.
        self.turns = self.errors = 0
        self.misses = 0  # Replies in a row that tried to answer, or did nothing.
        self.summaries = 0  # Since the last reply.
        self.failed_summaries = 0
        self.overflow: str | None = None  # What the provider said, until room has been made.

    def _reset_request(self) -> None:
        self.requesting = self.counted = False
        self.sent: Sent | None = None
        self.streamed: list[Delta] = []
        self.usage = _NO_USAGE
        self.cost = 0

    @property
    def revision(self) -> int:
        """Goes up with whatever a function that writes the instructions may depend on."""
        return self._changes + self.states.changes

    @property
    def records_first(self) -> bool:
        return self.began is not None and self.began.records_first

    @property
    def budget(self) -> Budget | None:
        return self.settings.budget or (self.began.budget if self.began else None)

    def add(self, ctx: Context, entry: Entry, *, at_once: bool = True) -> None:
        """Store an entry from running code."""
        ctx.append(self.stream, packed(entry, self._bytes_max), at_once=at_once)
        self.apply(entry, ctx.id)
        self._logs.written[self.id] = self

    async def add_from_host(self, h: Any, entry: Entry) -> None:
        """Store an entry, and wait until it is durable."""
        self._logs.written[self.id] = self
        refused = False
        try:
            await h.append(self.stream, entry)
        except HarnessError:
            refused = True
            raise
        finally:  # A wait that is cancelled doesn't take the entry back.
            if not refused:
                self.apply(entry, "")

    def read(self, reader: Reader, after: int = 0) -> None:
        """Take in the stored entries."""
        for item in items_of(reader, self.id):
            if item.cursor > after:
                self.apply(item.entry, item.task)

    def apply(self, entry: Entry | Forked, task: str) -> None:
        match entry:
            case Spend():
                self._spend(entry)
            case Sent():
                self._sent(entry)
            case ModelMessage():
                self._reply(entry)
            case ToolResult():
                self._result(entry)
            case Delta():
                self.requesting = True
                self.streamed.append(entry)
            case UserMessage():
                self.reply = self.fragment = None
                self.history.show(entry, self.run)
            case Began():
                self._reset_run(task)
                self.began = entry
                self._changes += 1
            case Ended():
                self._ended(entry)
            case Offer():
                self.offered.apply(entry)
            case Retracted():
                self.retracted.add(entry.request)
                self.streamed = []
            case Setback():
                self._reset_request()
                self.errors += entry.kind == "error"
                self.failed_summaries += entry.kind == "no_summary"
                if entry.kind in ("overflow", "no_summary"):
                    self.overflow = entry.message if entry.kind == "overflow" else None
            case Summary() | SetAside() | Shortened():
                self._edit(entry)
            case Added() if entry.id not in self.added:
                self.added[entry.id] = entry.messages
                self.untaken.append(entry.id)
            case Taken():
                for id in entry.ids:
                    self.history.show_from_host(self.added[id])
                    self.added[id] = ()
                self.untaken = [id for id in self.untaken if self.added[id]]
            case Recalled():
                self.history.show(entry.message, self.run)
            case State():
                self.states.apply(entry)
            case Settings():
                self.settings = merged(self.settings, entry)
                self.history.measured = None
                self._changes += 1
            case Steering(taken=False):
                self.steered.pop(entry.submission, None)  # That one was pruned.
                self.steering.append(entry.submission)
            case Steering():
                self.steering.remove(entry.submission)
                self.steered[entry.submission] = task
            case Lost():
                self.lost[entry.task] = entry

    def _sent(self, sent: Sent) -> None:
        self.requests += 1
        self.sent, self.requesting = sent, True
        if not sent.for_summary:
            self.history.unvetted = 0
            self.offered.sent_at = self.revision

    def _spend(self, line: Spend) -> None:
        self.account.add(line)
        if line.tool is None:
            self.requesting = self.counted = True
            self.usage = line.usage if self.usage is _NO_USAGE else self.usage + line.usage
            self.cost += line.nanodollars or 0
            for_summary = self.sent is not None and self.sent.for_summary
            if line.usage.input_tokens and not line.estimated and not for_summary:
                self.history.measured = self.usage.input_tokens - self.history.tokens

    def _reply(self, reply: ModelMessage) -> None:
        if reply.stop == "cut_off":
            self.fragment = reply if reply.text.strip() else None
            self.streamed = []
            return
        self.reply, self.fragment, self.calls, self.results = reply, None, reply.calls, {}
        before = self.history.tokens
        if self.calls or reply.text:
            self.history.show(reply, self.run)
        if reply.stop != "refusal":
            self.history.accept(self.usage.output_tokens - (self.history.tokens - before))
        only_answers = True
        for number, call in enumerate(self.calls, len(self.call_ids) + 1):
            self.open[f"call-{number}"] = call
            self.call_ids.add(call.id)
            only_answers &= call.name == ANSWER
        self.offered.answered_at = self.offered.sent_at
        self.replies += 1
        self.turns += 1
        self.misses = self.misses + 1 if only_answers else 0
        self.errors = self.summaries = 0
        self.overflow = None
        self._reset_request()

    def _result(self, result: ToolResult) -> None:
        self.results[result.call_id] = result
        if len(self.results) == len(self.calls):
            self.open = {}
            for call in self.calls:
                self.history.show(self.results[call.id], self.run)

    def unanswered(self) -> dict[str, ToolCall]:
        """The open calls that still lack a result."""
        return {key: call for key, call in self.open.items() if call.id not in self.results}

    def _edit(self, edit: Summary | SetAside | Shortened) -> None:
        self.history.edit(edit)
        self.overflow = None
        if isinstance(edit, Summary):
            self.summaries += 1
            self._reset_request()
        elif isinstance(edit, SetAside) and edit.ends:
            self.ending, self.fragment = edit.ends, None

    def _ended(self, ended: Ended) -> None:
        if self.fragment is not None:  # The person saw it, and may refer to it.
            self.history.show(self.fragment, self.run)
            self.history.accept()
        self.last_unanswered = self.run if ended.status == "unanswered" else None
        self._reset_run(None)
        self._reset_request()


class Offered:
    """What the last request was sent beside the conversation's messages."""

    def __init__(self) -> None:
        self.instructions = self.written = ""
        self.tools: dict[str, str] = {}
        self.described: object = None  # The last tools whose descriptions were seen to be stored.
        self.added: set[str] = set()
        # The log's `revision` at the last request, and at the last one that had a reply.
        self.sent_at = self.answered_at = -1

    def apply(self, offer: Offer) -> None:
        if offer.instructions is not None:
            self.instructions = offer.instructions
            self.written = offer.instructions if offer.written is None else offer.written
        if offer.tools is not None:
            self.tools = offer.tools
        self.added.update(offer.added)


class States:
    """The conversation's state. A change commits with its call, so it is read from the journal."""

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._cursor: int | None = None  # Set while a change may be on its way.
        self.values: dict[str, Any] = {}
        self.changes = 0
        self.holder: Context | None = None  # The code that has changed it, until its work ends.

    def apply(self, state: State) -> None:
        self.values[state.name] = state.value
        self.changes += 1

    def expect_changes(self, reader: Reader) -> None:
        """Call this before a change is stored."""
        if self._cursor is None:
            self._cursor = max((e.seq for e in reader.latest(stream=self._stream)), default=0)

    def catch_up(self, reader: Reader) -> None:
        """Take in the changes that are committed."""
        if self._cursor is not None:
            for event in reader.entries(self._stream, self._cursor):
                self._cursor = event.seq
                if isinstance(entry := item_of(event).entry, State):
                    self.apply(entry)


class Logs:
    """A harness's conversations in memory: those in use, and those written to lately."""

    def __init__(self) -> None:
        self.loaded: WeakValueDictionary[str, Log] = WeakValueDictionary()
        self.written: dict[str, Log] = {}
        self._older: dict[str, Log] = {}
        self._runs = 0
        self.tools_stored: set[str] = set()  # The digests of descriptions that the journal has.

    def load(self, h: Any, id: str) -> Log:
        log = self.loaded.get(id)
        if log is None:
            log = Log(id, self, h.bounds.value_bytes_max)
            log.read(h.journal, after=h.erased_up_to(log.stream))
            self.loaded[id] = log
        return log

    def forget(self, stream: str) -> None:
        """Drop what is known of a stream that is being deleted, as its name can be reused."""
        if (id := stream.removeprefix(stream_of(""))) != stream:
            for logs in (self.loaded, self.written, self._older):
                logs.pop(id, None)
        self.tools_stored.discard(stream.removeprefix(stream_of_tool("")))

    async def fetch(self, h: Any, id: str) -> Log:
        """As `load`, without blocking the event loop on a remote store."""
        if h.journal.remote and id in self.loaded:  # Its state is read from its latest entries.
            await fetch_stream(h, stream_of(id), 1)
        elif h.journal.remote:
            source: str | None = id
            while source is not None:
                await fetch_stream(h, stream_of(source), ALL)
                first = await h.read(methodcaller("events", 0, 1, stream=stream_of(source)))
                fork = item_of(first[0]).entry if first else None
                source = fork.source if isinstance(fork, Forked) else None
        return self.load(h, id)

    async def trim(self, ctx: Context) -> None:
        """Let go of idle conversations, but not before the journal has all their entries."""
        self._runs += 1
        if self._runs % _RUNS_BETWEEN_TRIMS:
            return
        if sum(_LOG_BYTES + log.history.bytes for log in self.written.values()) > _IDLE_BYTES_KEPT:
            dropped, self._older, self.written = self._older, self.written, {}
            await ctx.flush()
            del dropped


async def fetch_stream(h: Any, stream: str, count: int) -> None:
    """See to it that reading a stream's last entries won't block the event loop."""
    if h.journal.lacks(wanted := Wanted(streams={stream: count})):
        await h.read(lambda _: h.journal.fetch(wanted))


def logs_of(h: Any) -> Logs:
    """The conversations of one harness."""
    logs: Logs = h.local(Logs)
    if logs.forget not in h.on_forget:
        h.on_forget.append(logs.forget)
    return logs
