"""The state of a conversation in memory: its entries, folded.

A run keeps nothing in its own fields. It adds each entry here and to the next commit at once, and
decides what to do from this state alone, so a rerun picks up wherever the stored entries stop.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from harness.agent.budget import Budget
from harness.agent.entries import (
    Began,
    Delta,
    Ended,
    Entry,
    Forked,
    Lost,
    Setback,
    Settings,
    Spend,
    Steering,
    Summary,
    stream_of,
)
from harness.agent.model import (
    Content,
    Document,
    Image,
    Message,
    ModelMessage,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from harness.agent.prices import NANO
from harness.agent.transcript import items_of, merged
from harness.define.context import Context
from harness.define.errors import HarnessError

CHARS_PER_TOKEN = 4
_IMAGE_TOKENS = 1500
_IDLE_BYTES_KEPT = 8 * 2**20
_LOG_BYTES = 4096
_RUNS_BETWEEN_TRIMS = 32
_NO_USAGE = Usage()


def estimate(message: Message) -> int:
    """Roughly how many tokens a message takes."""
    tokens = 4
    for part in message.parts:
        if isinstance(part, Image | Document):
            tokens += _IMAGE_TOKENS
        else:
            text = part.arguments if isinstance(part, ToolCall) else part.text
            tokens += len(text) // CHARS_PER_TOKEN
    return tokens


def note(text: str) -> UserMessage:
    """A message from the harness to the model."""
    return UserMessage((Text(text),), note=True)


def user_message(prompt: str | Sequence[Content]) -> UserMessage:
    """A person's input, without the blank parts that providers refuse."""
    parts = [Text(prompt)] if isinstance(prompt, str) else prompt
    return UserMessage(tuple(p for p in parts if not isinstance(p, Text) or p.text.strip()))


class Log:
    """One conversation."""

    def __init__(self, id: str, logs: "Logs") -> None:
        self.id = id
        self.stream = stream_of(id)
        self._logs = logs
        self.messages: list[Message] = []  # What the model sees. Only a summary makes a new list.
        self.message_tokens = 0  # An estimate of those.
        self.size_tokens = 0  # The same, raised to what the provider last reported.
        self.image_bytes = 0
        self.settings = Settings()
        self.tokens = self.nanodollars = self.replies = 0
        self.call_ids: set[str] = set()
        self.lost: dict[str, Lost] = {}
        self.steered: dict[str, str] = {}  # The run that each steering submission has joined.
        self.began: Began | None = None
        self.open: dict[str, ToolCall] = {}  # Calls with no result yet, by their keys.
        self._calls: list[ToolCall] = []
        self.results: dict[str, ToolResult] = {}
        self._reset_run(None)
        self._reset_request()

    def _reset_run(self, run: str | None) -> None:
        self.run = run
        self.steering: list[str] = []
        self.reply: ModelMessage | None = None  # The last one, unless input has come since.
        self.fragment: ModelMessage | None = None
        self.turns = self.errors = self.overflows = 0
        self.overflowed = self.summarized = False

    def _reset_request(self) -> None:
        self.requesting = self.counted = False
        self.streamed: list[Delta] = []
        self.usage = _NO_USAGE
        self.cost = 0

    @property
    def budget(self) -> Budget | None:
        return self.settings.budget or (self.began.budget if self.began else None)

    def left(self) -> Iterator[tuple[str, int]]:
        """What each cap has left, which is negative once it is exceeded."""
        if budget := self.budget:
            if budget.tokens is not None:
                yield "tokens", budget.tokens - self.tokens
            if budget.usd is not None:
                yield "nanodollars", round(budget.usd * NANO) - self.nanodollars

    def add(self, ctx: Context, entry: Entry, *, at_once: bool = True) -> None:
        """Store an entry from running code."""
        ctx.append(self.stream, entry, at_once=at_once)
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

    def apply(self, entry: Entry | Forked, task: str) -> None:
        match entry:
            case Spend():
                self._spend(entry)
            case ModelMessage():
                self._reply(entry)
            case ToolResult():
                self._result(entry)
            case Delta():
                self.requesting = True
                self.streamed.append(entry)
            case UserMessage():
                self.reply = self.fragment = None
                self._show(entry)
            case Began():
                self._reset_run(task)
                self.began = entry
            case Ended():
                if self.fragment is not None:
                    self._show(self.fragment)  # The person saw it, and may refer to it.
                self._reset_run(None)
                self._reset_request()
            case Setback():
                self._reset_request()
                self.errors += entry.kind == "error"
                self.overflows += entry.kind == "overflow"
                self.overflowed |= entry.kind == "overflow"
            case Summary():
                self._summarize(entry)
            case Settings():
                self.settings = merged(self.settings, entry)
            case Steering(taken=False):
                self.steering.append(entry.submission)
            case Steering():
                self.steering.remove(entry.submission)
                self.steered[entry.submission] = task
            case Lost():
                self.lost[entry.task] = entry

    def _show(self, message: Message) -> None:
        self.messages.append(message)
        self.size_tokens += (tokens := estimate(message))
        self.message_tokens += tokens
        if tokens > _IMAGE_TOKENS:
            self.image_bytes += sum(
                len(p.data) for p in message.parts if isinstance(p, Image | Document)
            )

    def _spend(self, line: Spend) -> None:
        self.tokens += line.usage.tokens
        self.nanodollars += line.nanodollars or 0
        if line.tool is None:
            self.requesting = self.counted = True
            self.usage += line.usage
            self.cost += line.nanodollars or 0

    def _reply(self, reply: ModelMessage) -> None:
        if reply.stop == "cut_off":
            self.fragment = reply if reply.text.strip() else None
            self.streamed = []
            return
        self.reply, self.fragment, self._calls, self.results = reply, None, reply.calls, {}
        if self._calls or reply.text:
            self._show(reply)
        self.size_tokens = max(self.size_tokens, self.usage.tokens)
        for number, call in zip(count(len(self.call_ids) + 1), self._calls):
            self.open[f"call-{number}"] = call
            self.call_ids.add(call.id)
        self.replies += 1
        self.turns += 1
        self.errors = self.overflows = 0
        self._reset_request()

    def _result(self, result: ToolResult) -> None:
        self.results[result.call_id] = result
        if len(self.results) == len(self._calls):
            self.open = {}
            for call in self._calls:
                self._show(self.results[call.id])

    def unanswered(self) -> dict[str, ToolCall]:
        """The open calls that still lack a result."""
        return {key: call for key, call in self.open.items() if call.id not in self.results}

    def _summarize(self, summary: Summary) -> None:
        head = [note(summary.text)] if summary.text else []
        self.messages = [*head, *self.messages[summary.replaces :]]
        self.size_tokens = self.message_tokens = sum(map(estimate, self.messages))
        self.overflowed, self.summarized = False, True
        self._reset_request()


class Logs:
    """A harness's conversations in memory: those in use, and those written to lately."""

    def __init__(self) -> None:
        self.loaded: WeakValueDictionary[str, Log] = WeakValueDictionary()
        self.written: dict[str, Log] = {}
        self._older: dict[str, Log] = {}
        self._runs = 0

    def load(self, h: Any, id: str) -> Log:
        log = self.loaded.get(id)
        if log is None:
            log = Log(id, self)
            for item in items_of(h.journal, id):
                log.apply(item.entry, item.task)
            self.loaded[id] = log
        return log

    async def trim(self, ctx: Context) -> None:
        """Let go of idle conversations, but not before the journal has all their entries."""
        self._runs += 1
        if self._runs % _RUNS_BETWEEN_TRIMS:
            return
        logs = self.written.values()
        sizes = (_LOG_BYTES + CHARS_PER_TOKEN * e.message_tokens + e.image_bytes for e in logs)
        if sum(sizes) > _IDLE_BYTES_KEPT:
            dropped, self._older, self.written = self._older, self.written, {}
            await ctx.flush()
            del dropped


_of_harness: WeakKeyDictionary[Any, Logs] = WeakKeyDictionary()


def logs_of(h: Any) -> Logs:
    """The conversations of one harness."""
    logs = _of_harness.get(h)
    if logs is None:
        logs = _of_harness[h] = Logs()
    return logs
