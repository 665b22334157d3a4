"""Conversations as data: who said what, and what it cost."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from harness import agent
from harness.agent.budget import Budget
from harness.agent.entries import Item
from harness.journal import Reader

Role = Literal["user", "note", "model", "reasoning", "call", "result", "summary", "problem"]


class Said(Struct):
    """One part of a transcript. `name` is a tool's, and `task` is the work to inspect for more."""

    at_ms: int
    role: Role
    text: str
    task: str
    name: str | None = None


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


def chat_of(reader: Reader, id: str | None, limit: int | None) -> Chat | None:
    """The conversation with this id, if any, with five parts for each unit of `limit`."""
    found = None if id is None else agent.read_conversation(reader, id)
    if found is None:
        return None
    said = [part for item in found.items for part in parts_of(item)]
    omitted = 0 if limit is None else max(0, len(said) - 5 * limit)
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
    )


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
        return Said(item.at_ms, role, text, task or item.task, name)

    match entry := item.entry:
        case agent.UserMessage():
            yield said("note" if entry.note else "user", _text_of(entry.parts))
        case agent.ToolResult():
            yield said("result", _text_of(entry.parts), entry.name, entry.task)
        case agent.ModelMessage():
            for part in entry.parts:
                if isinstance(part, agent.ToolCall):
                    yield said("call", part.arguments, part.name)
                elif part.text:
                    yield said("model" if isinstance(part, agent.Text) else "reasoning", part.text)
        case agent.Summary():
            yield said("summary", entry.text)
        case agent.Setback():
            yield said("problem", f"{entry.kind}: {entry.message}")
        case agent.Ended() if entry.reason is not None:
            yield said("problem", ": ".join(filter(None, (entry.reason, entry.message))))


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
    if budget := chat.budget:
        caps = [] if budget.usd is None else [f"${budget.usd:g}"]
        caps += [] if budget.tokens is None else [f"{budget.tokens:,} tokens"]
        yield "budget", " and ".join(caps) or "none"
    for name, cost in chat.by_agent.items() if len(chat.by_agent) > 1 else ():
        yield "of that", f"{name}: {cost_text(cost)}"
