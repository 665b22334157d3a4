"""Reads conversations from a journal, with none of the application's code."""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple, get_args

import attrs
import msgspec

from harness.agent.budget import Budget
from harness.agent.entries import (
    INDEX,
    Added,
    Began,
    Delta,
    Ended,
    Forked,
    Item,
    Recalled,
    Retracted,
    SetAside,
    Setting,
    Settings,
    Shortened,
    Spend,
    State,
    Summary,
    Taken,
    item_of,
    stream_of,
)
from harness.agent.model import Message, ModelMessage, Text, ToolResult, Usage, UserMessage
from harness.agent.prices import NANO
from harness.journal import Reader, Record
from harness.rules import partitions

_MESSAGES = (UserMessage, ModelMessage, ToolResult)
_SHARED_WITH_FORKS = (
    *_MESSAGES,
    Summary,
    SetAside,
    Shortened,
    Added,
    Taken,
    Recalled,
    State,
    Settings,
    Ended,
)


@attrs.define
class Spent:
    """A total. It lacks the cost of `unpriced` requests, and is `estimated` if any usage was."""

    usage: Usage = attrs.field(factory=Usage)
    nanodollars: int = 0
    requests: int = 0
    unpriced: int = 0
    estimated: bool = False

    @property
    def tokens(self) -> int:
        """Input and output together."""
        return self.usage.tokens

    @property
    def usd(self) -> float:
        """The cost in dollars."""
        return self.nanodollars / NANO

    def add(self, line: Spend) -> None:
        """Count one line of the ledger."""
        self.usage += line.usage
        self.nanodollars += line.nanodollars or 0
        self.requests += line.requests
        self.unpriced += line.requests if line.nanodollars is None else 0
        self.estimated |= line.estimated


@attrs.define
class Transcript:
    """A conversation as it is stored. `spent` includes its subagents.

    Of the `Delta` entries, `items` has only those of a reply that is still open. `cursor` is where
    to `watch` from for what follows.
    """

    id: str
    agent: str | None = None
    budget: Budget | None = None
    items: list[Item] = attrs.field(factory=list)
    cursor: int = 0
    spent: Spent = attrs.field(factory=Spent)
    by_agent: dict[str, Spent] = attrs.field(factory=dict)
    by_tool: dict[str, Spent] = attrs.field(factory=dict)

    @property
    def messages(self) -> list[Message]:
        """Every message, whether or not the model still sees it."""
        messages: list[Message] = []
        for item in self.items:
            if isinstance(item.entry, _MESSAGES):
                messages.append(item.entry)
            elif isinstance(item.entry, Added):
                messages += item.entry.messages
        return messages

    @property
    def partial(self) -> Text | None:
        """The text of the reply that is streaming, or that a crash has just cut off."""
        deltas = [item.entry for item in self.items if isinstance(item.entry, Delta)]
        text = "".join(delta.text for delta in deltas if not delta.reasoning)
        return Text(text) if text else None


def items_of(reader: Reader, id: str) -> Iterator[Item]:
    """A conversation's entries, after those that it shares with what it was forked from."""
    lineage = [(id, 2**62)]
    while first := reader.events(0, 1, stream=stream_of(lineage[-1][0])):
        if not isinstance(fork := item_of(first[0]).entry, Forked):
            break
        lineage.append((fork.source, min(fork.at, lineage[-1][1])))
    if not first and len(lineage) == 1:
        return
    for source, at in reversed(lineage[1:]):
        events = reader.entries(stream_of(source))
        for event in takewhile(lambda event, at=at: event.seq <= at, events):  # type: ignore[misc]
            if isinstance((item := item_of(event)).entry, _SHARED_WITH_FORKS):
                yield item
    yield from map(item_of, reader.entries(stream_of(id)))


def read_conversation(reader: Reader, id: str) -> Transcript | None:
    """The conversation with this id, or None if there is none."""
    found, settings, streaming = Transcript(id), Settings(), list[Item]()
    added: set[str] = set()
    for item in items_of(reader, id):
        found.cursor = item.cursor
        if isinstance(item.entry, Added):
            if item.entry.id in added:  # Two hosts' calls with one id can both be stored.
                continue
            added.add(item.entry.id)
        (streaming if isinstance(item.entry, Delta) else found.items).append(item)
        match entry := item.entry:
            case Spend():
                found.spent.add(entry)
                found.by_agent.setdefault(entry.agent, Spent()).add(entry)
                if entry.tool is not None:
                    found.by_tool.setdefault(entry.tool, Spent()).add(entry)
            case Began():
                found.agent, found.budget = entry.agent, entry.budget
            case Settings():
                settings = merged(settings, entry)
            case ModelMessage() | Retracted():
                streaming.clear()
    found.agent, found.budget = settings.agent or found.agent, settings.budget or found.budget
    found.items += streaming
    return found if found.cursor else None


def merged(settings: Settings, change: Settings) -> Settings:
    """The settings after a change."""
    given = {name: new for name in get_args(Setting) if (new := getattr(change, name)) is not None}
    given = dict.fromkeys(change.cleared) | given
    if "agent" in given:
        given["by_model"] = change.by_model
    return msgspec.structs.replace(settings, **given)


def list_conversations(reader: Reader, limit: int = 100) -> list[str]:
    """The ids of the conversations that began last, newest first. A subagent's starts with `@`."""
    ids = [msgspec.json.decode(event.detail) for event in reader.latest(limit, stream=INDEX)]
    return [*dict.fromkeys(reversed(ids))]


class _Address(msgspec.Struct):
    kind: str
    conversation: str | None = None


_decode_address = msgspec.json.Decoder(_Address).decode
RUN_TAG = "agent run"


def conversation_of(record: Record) -> str | None:
    """The id of the conversation that this record is a run of, if it is one."""
    try:
        address = _decode_address(record.input)
    except msgspec.DecodeError:
        return None
    if address.kind != RUN_TAG or (record.kind == "tool" and record.began_ms is not None):
        return None
    return address.conversation or "@" + record.id


def unfinished_runs(reader: Reader, conversation: str) -> list[Record]:
    """One conversation's runs, oldest first. It reads hardly any other parked work."""
    reader = reader.reader_of(partitions.owner_of_conversation(conversation))
    found = [*reader.records(status="unfinished", dormant=False)]
    # A run is dormant only until the time that it was started for.
    for name in reader.dormant_names() if reader.stored_format() > 1 else ():
        samples = reader.records_by_id([id for _, _, id in reader.dormant(name, None, 1)])
        if any(map(conversation_of, samples.values())):
            found += reader.records(status="unfinished", name=name)
    mine = {record.seq: record for record in found if conversation_of(record) == conversation}
    return [mine[seq] for seq in sorted(mine)]


def submissions_among(records: list[Record], conversation: str) -> list[str]:
    """The ids of one conversation's runs, leaving out those that another of them owns."""
    mine = {record.id: record for record in records if conversation_of(record) == conversation}
    return [id for id, run in mine.items() if run.owner not in mine]


class Above(NamedTuple):
    """A run that some work is below, and the name of the tool that leads down to that work."""

    run: Record
    conversation: str
    tool: str


def runs_above(reader: Reader, id: str) -> Iterator[Above]:
    """The runs that started this committed work, at any remove, nearest first."""
    record = reader.record(id) if "/" in id else None
    while record is not None and record.parent and (above := reader.record(record.parent)):
        if conversation := conversation_of(above):
            yield Above(above, conversation, record.name)
        record = above
