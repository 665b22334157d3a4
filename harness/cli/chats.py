"""Conversations as data: who said what, and what it cost."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, Literal

import msgspec
from msgspec import Struct

from harness import agent
from harness.agent.budget import Budget
from harness.agent.entries import Item, stream_of_tool
from harness.cli.text import span
from harness.journal import Reader

Role = Literal[
    "user",
    "note",
    "model",
    "reasoning",
    "call",
    "result",
    "summary",
    "problem",
    "handoff",
    "reset",
    "settings",
    "state",
    "question",
]


class Said(Struct):
    """One part of a transcript. `name` is a tool's, and `task` is the work to inspect for more."""

    at_ms: int
    role: Role
    text: str
    task: str
    name: str | None = None
    model: str | None = None


class ModelRequest(Struct):
    """One request. `instructions` and `tools` are None if they are those of the one before."""

    at_ms: int
    task: str
    agent: str
    model: str
    messages: int
    instructions: str | None = None
    tools: list[str] | None = None
    added_by_hooks: list[str] = []
    outcome: str = "open"
    ended_ms: int | None = None
    tokens: int = 0


class Cost(Struct):
    """A total. `usd` leaves out the `unpriced` requests."""

    requests: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    usd: float
    unpriced: int
    estimated: bool


class Chat(Struct):
    """A conversation. `omitted` counts the earlier parts, and `partial` is the reply under way."""

    id: str
    agent: str | None
    budget: Budget | None
    cost: Cost
    by_agent: dict[str, Cost]
    by_tool: dict[str, Cost]
    omitted: int
    transcript: list[Said]
    partial: str
    requests: list[ModelRequest]
    tools: dict[str, dict[str, Any]]


def chat_of(reader: Reader, id: str | None, limit: int | None) -> Chat | None:
    """The conversation with this id, if any, with five parts for each unit of `limit`."""
    found = None if id is None else agent.read_conversation(reader, id)
    if found is None:
        return None
    said = [part for item in found.items for part in parts_of(item)]
    omitted = 0 if limit is None else max(0, len(said) - 5 * limit)
    requests, digests = _requests(found.items, limit)
    stored = (event for each in digests for event in reader.latest(stream=stream_of_tool(each)))
    specs = [msgspec.json.decode(event.detail) for event in stored]
    return Chat(
        found.id,
        found.agent,
        found.budget,
        _cost(found.spent),
        {name: _cost(spent) for name, spent in found.by_agent.items()},
        {name: _cost(spent) for name, spent in found.by_tool.items()},
        omitted,
        said[omitted:],
        found.partial.text if found.partial else "",
        requests,
        {spec.pop("name"): spec for spec in specs},
    )


def _requests(items: list[Item], limit: int | None) -> tuple[list[ModelRequest], list[str]]:
    """The latest requests, and the digest of the last description of each tool that was offered."""
    requests: list[ModelRequest] = []
    offers: list[agent.Offer] = []
    digests: dict[str, str] = {}
    last: ModelRequest | None = None
    for item in items:
        match entry := item.entry:
            case agent.Offer():
                offers.append(entry)
                digests |= entry.tools or {}
            case agent.Sent():
                last = ModelRequest(item.at_ms, item.task, entry.agent, entry.model, entry.messages)
                requests.append(last)
                for offer in offers:
                    last.instructions, last.added_by_hooks = offer.instructions, [*offer.added]
                    last.tools = None if offer.tools is None else [*offer.tools]
                offers = []
            case agent.Spend(tool=None) if last:
                last.tokens += entry.usage.tokens
            case _ if last and (outcome := _outcome(entry)):
                last.outcome, last.ended_ms, last = outcome, item.at_ms, None
    hidden = 0 if limit is None else max(0, len(requests) - limit)
    for earlier, later in pairwise(requests[: hidden + 1]):  # The first one shown must be whole.
        later.instructions = (
            earlier.instructions if later.instructions is None else later.instructions
        )
        later.tools = earlier.tools if later.tools is None else later.tools
    return requests[hidden:], [*digests.values()]


def _outcome(entry: object) -> str | None:
    """What came of the open request, if this entry closes it."""
    match entry:
        case agent.ModelMessage(stop="end"):
            return "reply"
        case agent.ModelMessage() if entry.stop != "cut_off":
            return entry.stop
        case agent.Summary():
            return "summary"
        case agent.Setback():
            return entry.kind
    return None


def request_text(request: ModelRequest) -> str:
    """Who was asked, and what came of it, in a line."""
    messages = f"{request.messages:,} message{'s' * (request.messages != 1)}"
    took = "" if request.ended_ms is None else f" in {span(request.ended_ms - request.at_ms)}"
    asked = f"{request.model} for {request.agent}, {messages}"
    return f"{asked}: {request.outcome}{took}, {request.tokens:,} tokens"


def news_of(request: ModelRequest) -> Iterator[tuple[str, str]]:
    """What a request was sent that the one before it wasn't, with labels."""
    if request.instructions is not None:
        yield "instructions", request.instructions or "(none)"
    if request.tools is not None:
        yield "tools", ", ".join(request.tools) or "(none)"
    for text in request.added_by_hooks:
        yield "from a hook", text


def _cost(spent: agent.Spent) -> Cost:
    usage = spent.usage
    return Cost(
        spent.requests,
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
        spent.usd,
        spent.unpriced,
        spent.estimated,
    )


def parts_of(item: Item) -> Iterator[Said]:
    """What one entry of a conversation adds to its transcript."""

    def said(role: Role, text: str, name: str | None = None, task: str | None = None) -> Said:
        model = getattr(item.entry, "model", None) or None
        return Said(item.at_ms, role, text, task or item.task, name, model)

    match entry := item.entry:
        case agent.UserMessage():
            yield said("note" if entry.note else "user", _text_of(entry.parts))
        case agent.ToolResult():
            yield said("result", _text_of(entry.parts), entry.name, entry.task)
        case agent.ModelMessage():
            for kind, group in groupby(entry.parts, type):
                parts: list[Any] = [*group]
                if kind is agent.ToolCall:
                    yield from (said("call", call.arguments, call.name) for call in parts)
                elif text := "".join(part.text for part in parts):
                    yield said("model" if kind is agent.Text else "reasoning", text)
        case agent.Added():
            for message in entry.messages:
                yield from parts_of(msgspec.structs.replace(item, entry=message))
        case agent.Summary(text=""):
            yield said("reset", "the model starts afresh")
        case agent.Summary():
            yield said("summary", entry.text)
        case agent.Settings():
            yield from (said(role, text) for role, text in _changes(entry))
        case agent.State():
            yield said("state", msgspec.json.encode(entry.value).decode(), entry.name)
        case agent.SetAside() if entry.positions:
            what = "the files of " * entry.only_files + _count(entry.positions, "message")
            yield said("problem", f"{entry.why}: the model no longer sees {what}")
        case agent.Shortened():
            what = _count(entry.positions, "result")
            yield said("problem", f"the model sees {entry.chars_max:,} characters each of {what}")
        case agent.Asked():
            yield said("question", entry.prompt, task=entry.question)
        case agent.Answered():
            yield said("question", entry.status, task=entry.question)
        case agent.Retracted():
            yield said("problem", "the text that had streamed is retracted")
        case agent.Setback():
            yield said("problem", f"{entry.kind}: {entry.message}")
        case agent.Ended() if entry.reason is not None:
            yield said("problem", ": ".join(filter(None, (entry.reason, entry.message))))


def _count(positions: tuple[int, ...], noun: str) -> str:
    return f"{len(positions):,} {noun}{'s' * (len(positions) != 1)}"


def _changes(settings: agent.Settings) -> Iterator[tuple[Role, str]]:
    if settings.agent or "agent" in settings.cleared:
        to = settings.agent or "the agent of each submission"
        yield "handoff", f"to {to}, by the {'model' if settings.by_model else 'host'}"
    elif settings.cleared:
        yield "settings", f"{' and '.join(settings.cleared)}: the agent's own again"
    if settings.instructions is not None:
        yield "settings", f"instructions: {settings.instructions}"
    if settings.tools is not None:
        yield "settings", f"tools: {', '.join(settings.tools) or 'none'}"
    if settings.budget is not None:
        yield "settings", f"budget: {_caps(settings.budget)}"


def _caps(budget: Budget) -> str:
    caps = [] if budget.usd is None else [f"${budget.usd:g}"]
    caps += [] if budget.tokens is None else [f"{budget.tokens:,} tokens"]
    return " and ".join(caps) or "none"


def _text_of(parts: tuple[agent.Content, ...]) -> str:
    return "\n".join(
        part.text
        if isinstance(part, agent.Text)
        else f"[{part.media_type}, {len(part.data):,} bytes]"
        for part in parts
    )


def cost_text(cost: Cost) -> str:
    """A total in a few words."""
    cached = f" ({cost.cache_read_tokens:,} cached)" if cost.cache_read_tokens else ""
    price = f"${cost.usd:,.4f}" + (f" plus {cost.unpriced:,} unpriced" if cost.unpriced else "")
    return (
        f"{cost.requests:,} request{'s' * (cost.requests != 1)}, "
        f"{cost.input_tokens:,} tokens in{cached}, {cost.output_tokens:,} out, "
        f"{'no known price' if 0 < cost.unpriced == cost.requests else price}"
        f"{', partly estimated' if cost.estimated else ''}"
    )


def costs(chat: Chat) -> Iterator[tuple[str, str]]:
    """The total, the budget, and each subagent's share, with their labels."""
    yield "cost", cost_text(chat.cost)
    if chat.budget:
        yield "budget", _caps(chat.budget)
    for name, cost in chat.by_agent.items() if len(chat.by_agent) > 1 else ():
        yield "of that", f"{name}: {cost_text(cost)}"
