"""What `inspect` shows, as data. `--json` prints it, as docs/reference/inspect.md describes.

Each is read inside one snapshot, and nothing here prints.
"""

import functools
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any, Literal

from msgspec import Raw, Struct

from harness.agent import conversation_of, list_conversations
from harness.cli import advice
from harness.cli.advice import Step
from harness.cli.attention import Attention, Need, Survey, is_unexpected
from harness.cli.chats import Chat, chat_of
from harness.cli.schedule_rows import ScheduleFate, ScheduleRow, schedule_fates, schedule_rows
from harness.cli.withdrawals import with_withdrawals
from harness.cli.work import (
    DoubtStage,
    NoHost,
    Work,
    doubt_of,
    gather,
    plain,
    tree,
    within,
    work_of,
)
from harness.define.definition import Definition
from harness.define.errors import BadValue, HarnessError
from harness.define.outcome import FinalStatus
from harness.define.registry import Registry
from harness.journal import Event, Reader, Record
from harness.journal.reader import STATUSES
from harness.rules.doubt import cut_off, is_suspect
from harness.rules.records import RESTORED, Blocker
from harness.rules.recovery import Decision, plan_recovery

Runner = Literal["running", "crashed", "closed"]
_UNSUCCESSFUL: tuple[FinalStatus, ...] = ("failed", "aborted", "orphaned")
UNSUCCESSFUL_SCANNED = 10_000


class Halted(Struct):
    """Why no runner will run a journal."""

    cause: Literal["backup", "moving", "moved"]
    next: Step


class View(Struct, tag_field="view", tag=str.lower):
    """What all views of one journal have."""

    journal: str
    runner: Runner
    now_ms: int
    halted: Halted | None


class Overview(View):
    """The first screen. The counts include what the lists leave out."""

    attention_counts: dict[Need, int]
    attention: list[Attention]
    handled_doubts: int
    scanned_all: bool
    unsafe_in_flight: int
    unfinished_counts: dict[str, int]
    unfinished: list[Work]
    finished: list[Work]
    conversations: list[str]
    queued_commands: int
    complete: bool
    schedule_counts: dict[str, int]
    schedules: list[ScheduleRow]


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
    blocked_by: Blocker | None
    doubt: DoubtStage | Literal["possible"] | None
    next: list[Step]
    work: Work
    reattaches: list[Work]


class Restart(View):
    """What a restart would do."""

    crashed: bool
    counts: dict[str, int]
    decisions: list[Fate]
    schedules: list[ScheduleFate]
    queued_commands: int


def _heading(reader: Reader) -> tuple[str, Runner, int, Halted | None]:
    runner: Runner = "crashed" if reader.left_open() else "closed"
    now_ms = time.time_ns() // 10**6
    return reader.name, "running" if reader.has_runner() else runner, now_ms, _halted(reader)


def _halted(reader: Reader) -> Halted | None:
    journal, move = reader.name, reader.last_move()
    if move is not None and move.state == "left":
        return Halted("moved", Step("use it there", advice.command("inspect", move.to)))
    if move is not None and move.state == "leaving":
        finish = advice.command("copy", journal, move.to)
        return Halted("moving", Step("if that copy was cut off, finish it", finish))
    if reader.awaits_restore():
        when = "once its original has stopped for good"
        return Halted("backup", Step(when, advice.command("restore", journal)))
    return None


def _notable(reader: Reader, limit: int | None) -> Iterator[Record]:
    """All unfinished work, and the latest that didn't succeed."""
    yield from reader.records(status="unfinished")
    # One status a query, since the index has each of them in order.
    for status in _UNSUCCESSFUL:
        records = reader.records(status=status)
        yield from islice(records, limit and UNSUCCESSFUL_SCANNED)
        if (unread := next(records, None)) is not None:
            # Errors that callers handled mustn't crowd out the roots that failed before them.
            roots = reader.records(status=status, roots=True)
            yield from islice((it for it in roots if it.seq <= unread.seq), UNSUCCESSFUL_SCANNED)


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
    survey, statuses = Survey(reader, notable, reader.signals()), Counter(r.status for r in notable)
    schedules = schedule_rows(reader)
    return Overview(
        *_heading(reader),
        survey.counts(),
        survey.items(limit),
        survey.handled,
        not limit or all(statuses[status] < UNSUCCESSFUL_SCANNED for status in _UNSUCCESSFUL),
        sum(each.effect == "possible" and cut_off(each, None) for each in unfinished),
        dict(Counter(record.status for record in unfinished)),
        [work for root in live for work in tree(root, records, limit, fold=limit is not None)],
        [work_of(root) for root in ended],
        [id for id in list_conversations(reader, limit or sys.maxsize) if not id.startswith("@")],
        len(reader.pending_commands()),
        complete and len(live) == len(roots),
        dict(Counter(row.status for row in schedules)),
        schedules[:limit],
    )


def listing(
    reader: Reader,
    limit: int | None,
    top: str | None,
    statuses: Collection[str],
    **filters: Any,
) -> Listing:
    """Records by status, name and age. `in_doubt` and `interrupted` also count as statuses."""
    choices = (*STATUSES, "unfinished", "in_doubt", "interrupted")
    if unknown := set(statuses).difference(choices):
        raise BadValue(f"{min(unknown)!r} is not a status: use one of {', '.join(choices)}")
    exact = set(statuses) - {"interrupted", "in_doubt"}
    wider = exact if exact == set(statuses) else exact | {"unfinished", *_UNSUCCESSFUL}

    def passes(record: Record) -> bool:
        facts = {
            record.status: True,
            "unfinished": record.ended_ms is None,
            "in_doubt": record.in_doubt,
            "interrupted": record.ending is not None and record.ending.code == "interrupted",
        }
        return not statuses or any(map(facts.get, statuses))

    records = reader.records(status=wider, **filters)
    found = (work_of(each) for each in records if within(each.id, top) and passes(each))
    rows = list(islice(found, limit))
    return Listing(*_heading(reader), rows, next(found, None) is None)


def facts(reader: Reader, record: Record, root: Record, limit: int | None) -> Facts:
    """What is stored of a record, with five events for each unit of `limit`."""
    return Facts(
        plain(record.input),
        plain(record.whole_state),
        plain(root.metadata),
        plain(record.ending.value if record.ending and not record.ending.code else record.found),
        record.ending.traceback if record.ending else "",
        record.output,
        record.idempotency_key(root),
        reader.history(record, sys.maxsize if limit is None else 5 * limit),
    )


def detail(reader: Reader, limit: int | None, record: Record, *, with_chat: bool = True) -> Detail:
    """One record's values, its history and the tree below it."""
    records, complete = gather(reader, [record], _notable(reader, limit), limit)
    queued = [each for each in reader.signals_to(record.id) if each.pending]
    signals = [
        {"name": each.name, "key": each.key, "value": plain(Raw(each.value))}
        | ({"unexpected": True} if is_unexpected(reader, each) else {})
        for each in queued[: limit and 5 * limit]
    ]
    return Detail(
        *_heading(reader),
        work_of(record),
        facts(reader, record, reader.record(record.root) or record, limit),
        signals,
        Survey(reader, records.values(), queued, record.id).items(limit),
        list(tree(record, records, limit)),
        chat_of(reader, conversation_of(record) or "@" + record.id, limit) if with_chat else None,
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
    code: Registry | None,
    restart_limit: int,
) -> Restart:
    """The plan that a recovery would make now, by the recovery's own code."""
    definitions, heading = code.definitions if code else None, _heading(reader)
    crashed = reader.left_open()
    host: Any = NoHost()
    planned = functools.partial(
        plan_recovery,
        definitions=definitions,
        crashed=crashed,
        restart_limit=restart_limit,
        host=host,
    )
    plan = list(planned(reader.records(status="unfinished")))
    if code is not None:
        plan = with_withdrawals(reader, plan, code, planned)
    # Work that is older than this may have gone further in the journal that this is a backup of.
    restored_seq = max((entry.seq for entry in reader.latest(stream=RESTORED)), default=0)
    fates = [
        _fate(reader, decision, definitions, restored_seq)
        for decision in plan
        if within(decision.before.id, top)
    ]
    counts = dict(Counter(fate.action for fate in fates))
    going_on = {each.after.id for each in plan if each.after.handler or not each.after.stopping}
    declared = code.schedules if code else None
    firings = [] if top else schedule_fates(reader, declared, going_on, heading[2])
    return Restart(*heading, crashed, counts, fates, firings, len(reader.pending_commands()))


def _fate(
    reader: Reader,
    decision: Decision,
    definitions: Mapping[str, Definition] | None,
    restored_seq: int,
) -> Fate:
    action, before, after = decision.action, decision.before, decision.after
    definition = definitions.get(after.name) if definitions else None
    doubt: DoubtStage | Literal["possible"] | None = doubt_of(after)
    if doubt == "reconciling" and definition and not getattr(definition, "reconciler", None):
        doubt = "ended" if after.stopping else "held"
    unsafe = definition is None or definition.has_effect
    if action == "start" and after.kind == "tool" and unsafe and is_suspect(after, restored_seq):
        doubt = "possible"
    steps = []
    if after.blocked_by is not None:
        steps = advice.for_block(reader, after, after.blocked_by)
    elif doubt in ("ended", "held"):
        steps = [Step("afterwards, to settle it", advice.command("inspect", reader.name, after.id))]
    reattaches = _reattached(reader, before) if action == "rerun" else []
    blocked = after.blocked, after.blocked_by
    return Fate(action, decision.why, *blocked, doubt, steps, work_of(before), reattaches)


def _reattached(reader: Reader, record: Record) -> list[Work]:
    children = [
        child
        for child in reader.below(record.id)
        if child.parent == record.id and child.space == "body" and child.owner_visit == record.visit
    ]
    return [work_of(child) for child in sorted(children, key=lambda child: child.seq)]
