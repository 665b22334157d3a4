"""What `inspect` shows, as data. `--json` prints these, and docs/inspect.md describes them.

Each is read inside one snapshot, and nothing here prints.
"""

import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Literal

from msgspec import Raw, Struct

from harness.agent import conversation_of, list_conversations
from harness.cli.chats import Chat, chat_of
from harness.cli.work import NoHost, Work, gather, plain, tree, within, work_of
from harness.define.definition import Definition
from harness.define.errors import HarnessError
from harness.journal import Event, Reader, Record
from harness.rules.loading import asked_by
from harness.rules.records import NULL
from harness.rules.recovery import plan_recovery

Runner = Literal["running", "crashed", "closed"]
Need = Literal["blocked", "question", "interrupted", "cleanup_failed", "failed"]
_NEEDS: tuple[Need, ...] = ("blocked", "question", "interrupted", "cleanup_failed", "failed")
_UNSUCCESSFUL_SCANNED = 500


class View(Struct, tag_field="view", tag=str.lower):
    """What all views of one journal have."""

    journal: str
    runner: Runner
    now_ms: int


class Attention(Struct):
    """Something for a person to look at. A question has its `prompt`, `schema` and `secret`."""

    need: Need
    work: Work
    question: Any = None


class Overview(View):
    """The first screen. The counts include what the lists leave out."""

    attention_counts: dict[Need, int]
    attention: list[Attention]
    unfinished_counts: dict[str, int]
    unfinished: list[Work]
    finished: list[Work]
    conversations: list[str]
    queued_commands: int
    complete: bool


class Listing(View):
    """The newest work that passes the filters."""

    work: list[Work]
    complete: bool


class Facts(Struct):
    """The stored values of one record, and its latest events."""

    input: Any
    state: Any
    metadata: Any
    result: Any
    traceback: str
    output: str
    idempotency_key: str
    history: list[Event]


class Detail(View):
    """All about one piece of work."""

    work: Work
    record: Facts
    signals: list[dict[str, Any]]
    attention: list[Attention]
    tree: list[Work]
    conversation: Chat | None
    complete: bool


class Conversation(View):
    """One conversation."""

    conversation: Chat


class Fate(Struct):
    """What a restart does with one record, and the children that its rerun would find by key."""

    action: str
    why: str
    blocked: str | None
    work: Work
    reattaches: list[Work]


class Restart(View):
    """What a restart would do."""

    crashed: bool
    counts: dict[str, int]
    decisions: list[Fate]


def _heading(reader: Reader) -> tuple[str, Runner, int]:
    now_ms = time.time_ns() // 10**6
    if reader.has_runner():
        return reader.name, "running", now_ms
    return reader.name, "crashed" if reader.left_open() else "closed", now_ms


def _need(record: Record) -> Need | None:
    if record.ended_ms is None:
        if record.kind == "question" and not record.stopping:
            return "question"
        return None if record.blocked is None else "blocked"
    if record.cleanup_error is not None:
        return "cleanup_failed"
    if record.status == "failed" and _is_interrupted(record):
        return "interrupted"
    # An owner sees its child's failure, and either deals with it or fails too.
    unseen = record.owner is None and record.abort_reason in (None, "timeout", "budget")
    return "failed" if unseen and record.status != "completed" else None


def _is_interrupted(record: Record) -> bool:
    return record.ending is not None and record.ending.code == "interrupted"


def _attention(
    records: Iterable[Record], limit: int | None
) -> tuple[dict[Need, int], list[Attention]]:
    needy: dict[Need | None, list[Record]] = {}
    records = list(records)
    # What is left of a run that was retried is shown in the later run.
    retried = {record.id for record in records if record.retried_as}
    for record in records:
        need = _need(record)
        if record.root not in retried or need == "cleanup_failed":
            needy.setdefault(need, []).append(record)
    items = [
        Attention(need, work_of(record), asked_by(record) if need == "question" else None)
        for need in _NEEDS
        for record in sorted(needy.get(need, ()), key=lambda record: -record.seq)[:limit]
    ]
    return {need: len(needy[need]) for need in _NEEDS if need in needy}, items


def _notable(reader: Reader, limit: int | None) -> Iterator[Record]:
    """All unfinished work, and the latest that didn't succeed."""
    yield from reader.records(status="unfinished")
    scanned = None if limit is None else max(limit, _UNSUCCESSFUL_SCANNED)
    # One status a query, since the index has each of them in order.
    for status in ("failed", "aborted", "orphaned"):
        yield from islice(reader.records(status=status), scanned)


def overview(reader: Reader, limit: int | None) -> Overview:
    """What needs attention, then the trees of unfinished work, then the latest finished roots."""
    notable = list(_notable(reader, limit))
    unfinished = [record for record in notable if record.ended_ms is None]
    # Oldest first: what is stuck is seldom the newest.
    roots = list(dict.fromkeys(record.root for record in reversed(unfinished)))
    live = [root for id in roots[:limit] if (root := reader.record(id))]
    shown = set(roots)
    ended = list(islice((r for r in reader.records(roots=True) if r.id not in shown), limit))
    records, complete = gather(reader, live, notable, limit)
    return Overview(
        *_heading(reader),
        *_attention(notable, limit),
        dict(Counter(record.status for record in unfinished)),
        [work for root in live for work in tree(root, records, limit)],
        [work_of(root) for root in ended],
        [id for id in list_conversations(reader, limit or sys.maxsize) if not id.startswith("@")],
        len(reader.pending_commands()),
        complete and len(live) == len(roots),
    )


def listing(
    reader: Reader,
    limit: int | None,
    top: str | None,
    statuses: Collection[str],
    **filters: Any,
) -> Listing:
    """Records by status, name and age. As a status, `interrupted` means that code."""
    exact = set(statuses) - {"interrupted"}
    wider = exact | {"failed", "aborted"} if "interrupted" in statuses else exact
    found = (
        work_of(record)
        for record in reader.records(status=wider, **filters)
        if within(record.id, top)
        if record.status in exact or record.status not in wider or _is_interrupted(record)
    )
    rows = list(islice(found, limit))
    return Listing(*_heading(reader), rows, next(found, None) is None)


def facts(reader: Reader, record: Record, root: Record, limit: int | None) -> Facts:
    """What is stored of a record, with five events for each unit of `limit`."""
    return Facts(
        plain(record.input),
        plain(record.state),
        plain(root.metadata),
        plain(record.ending.value if record.ending else NULL),
        record.ending.traceback if record.ending else "",
        record.output,
        record.idempotency_key(root),
        reader.history(record, sys.maxsize if limit is None else 5 * limit),
    )


def detail(reader: Reader, limit: int | None, record: Record, *, with_chat: bool = True) -> Detail:
    """One record's values, its history and the tree below it."""
    records, complete = gather(reader, [record], _notable(reader, limit), limit)
    signals = [
        {"name": signal.name, "key": signal.key, "value": plain(Raw(signal.value))}
        for signal in (reader.signals_to(record.id) if record.ended_ms is None else ())
        if signal.pending
    ]
    return Detail(
        *_heading(reader),
        work_of(record),
        facts(reader, record, reader.record(record.root) or record, limit),
        signals,
        _attention(records.values(), limit)[1],
        list(tree(record, records, limit)),
        chat_of(reader, conversation_of(record), limit) if with_chat else None,
        complete,
    )


def conversation(reader: Reader, limit: int | None, id: str) -> Conversation:
    """A conversation's transcript and cost."""
    if (chat := chat_of(reader, id, limit)) is None:
        raise HarnessError(f"{reader.name} has no conversation {id!r}: `inspect` lists the latest")
    return Conversation(*_heading(reader), chat)


def restart(
    reader: Reader,
    top: str | None,
    definitions: Mapping[str, Definition] | None,
    restart_limit: int,
) -> Restart:
    """The plan that a recovery would make now, by the recovery's own code."""
    crashed = reader.left_open()
    host: Any = NoHost()
    unfinished = reader.records(status="unfinished")
    plan = plan_recovery(
        unfinished, definitions, crashed=crashed, restart_limit=restart_limit, host=host
    )
    fates = [
        Fate(
            decision.action,
            decision.why,
            decision.after.blocked,
            work_of(decision.before),
            _reattached(reader, decision.before) if decision.action == "rerun" else [],
        )
        for decision in plan
        if within(decision.before.id, top)
    ]
    counts = dict(Counter(fate.action for fate in fates))
    return Restart(*_heading(reader), crashed, counts, fates)


def _reattached(reader: Reader, record: Record) -> list[Work]:
    children = [
        child
        for child in reader.below(record.id)
        if child.parent == record.id and child.space == "body" and child.owner_visit == record.visit
    ]
    return [work_of(child) for child in sorted(children, key=lambda child: child.seq)]
