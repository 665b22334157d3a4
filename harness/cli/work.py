"""Records as the rows and trees that every view is made of."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal

import attrs
import msgspec
from msgspec import Raw, Struct

from harness.agent.entries import stream_of
from harness.cli.text import one_line, with_flags
from harness.define.errors import HarnessError
from harness.journal import Event, Reader, Record
from harness.rules.loading import asked_by
from harness.rules.records import Blocker, Wait

# A long-lived task may have a million finished children, and a view must not slow down with them.
SCAN_RECORDS_MAX = 2000
_PREVIEW_CHARS = 200
_UNFOLDED_MAX = 3
DoubtStage = Literal["reconciling", "held", "ended", "settled"]


class Work(Struct):
    """One task, call or wait. In a tree, `omitted` counts its children that are not listed.

    Of those, `folded` were left out for having completed.
    """

    id: str
    parent: str | None
    kind: str
    name: str
    status: str
    code: str | None
    exception: str | None
    doubt: DoubtStage | None
    blocked_by: Blocker | None
    phase: str | None
    reason: str
    abort_reason: str | None
    attempt: int
    round: int
    priority: int
    background: bool
    retry_of: str | None
    retried_as: str | None
    created_ms: int
    began_ms: int | None
    ended_ms: int | None
    due_ms: int | None
    details: Any
    last_output: str
    mapped: int
    streams: list[str]
    depth: int = 0
    omitted: int = 0
    folded: int = 0


@attrs.frozen
class Subject:
    """What to show: the stored id of some work, a conversation, or with neither, everything."""

    id: str | None = None
    conversation: str | None = None

    def has(self, event: Event) -> bool:
        """Whether an event is about it."""
        if self.conversation is not None:
            return event.stream == stream_of(self.conversation)
        return within(event.task, self.id)


class NoHost:
    """Lets stored handles be decoded where nothing will use one."""


def plain(stored: Raw) -> Any:
    """Stored JSON as plain data."""
    return msgspec.json.decode(stored)


def find(reader: Reader, id: str) -> Record:
    """The record that a person means by `id`."""
    record = reader.resolve(id)
    if record is None:
        raise HarnessError(f"{reader.name} has no work with the id {id!r}: `inspect` lists the ids")
    return record


def stored(reader: Reader, id: str) -> Record:
    """The record with a stored id that was found a moment ago."""
    if (record := reader.record(id)) is None:
        raise HarnessError(f"{id} has just been pruned")
    return record


def within(id: str, top: str | None) -> bool:
    """Whether `id` is `top` or below it. Everything is within None."""
    return top is None or f"{id}/".startswith(f"{top}/")


def work_of(record: Record) -> Work:
    """The row of a record."""
    return Work(
        record.id,
        record.parent,
        record.kind,
        record.name,
        record.status,
        record.ending.code if record.ending else None,
        record.ending.exception if record.ending else None,
        doubt_of(record),
        record.blocked_by,
        record.phase,
        "; ".join(filter(None, (_reason(record), _held_by(record)))),
        record.abort_reason,
        record.attempt,
        record.round,
        record.priority,
        record.background,
        record.retry_of,
        record.retried_as,
        record.created_ms,
        record.began_ms,
        record.ended_ms,
        record.due_ms if record.ended_ms is None else None,
        plain(record.details),
        record.output.rstrip()[-_PREVIEW_CHARS:].replace("\r", "\n").rpartition("\n")[2],
        record.mapped,
        [*dict.fromkeys(stream for _, stream, _ in record.published)],
    )


def doubt_of(record: Record) -> DoubtStage | None:
    """How far it is from being known whether a call had its effect."""
    if not record.in_doubt:
        return "settled" if record.settled else None
    if record.doubt is None:
        return "ended"
    return "reconciling" if record.blocked is None else "held"


def _reason(record: Record) -> str:
    """Why the record has its status."""
    if record.blocked is not None:
        return with_flags(record.blocked)
    if record.ending is not None:
        cleanup = record.cleanup_error and f"its cleanup failed: {record.cleanup_error}"
        effect = "its effect" if record.effect == "certain" else "no effect"
        settled = f"settled since, as having had {effect}" if record.settled else ""
        return "; ".join(filter(None, (settled, record.ending.message, cleanup)))
    if (doubt := record.doubt) is not None:
        tries = doubt.problem and f"; try {doubt.tries} failed with {doubt.problem}"
        if doubt.absent and not tries:
            tries = "; no effect so far, but its request may be on its way, so it looks again"
        return f"in doubt, and being reconciled ({doubt.ending.message}){tries}"
    if record.abort_reason is not None:
        return f"being aborted, with the reason {record.abort_reason}"
    if record.kind == "question":
        return f"for an answer: {one_line(asked_by(record).prompt)}"
    if record.kind == "request":
        return "for its task's reply"
    if record.held:
        return "it won't begin until `harness release`"
    if record.wait is not None and not record.wait.is_pause:
        return _awaited(record.wait)
    if record.wait is not None and record.attempt > 1:
        return f"before attempt {record.attempt}"
    if record.wait is not None and record.has_code and record.began_ms is None:
        return "for its time to start"
    if record.began_ms is None and record.in_hooks:
        return "in its hooks"
    if record.began_ms is None and record.exclusive is not None:
        return f"needs the exclusive key {record.exclusive}"
    return "for a limit, an exclusive key or a runner" if record.status == "pending" else ""


def _held_by(record: Record) -> str:
    """What it keeps other work waiting for."""
    if record.exclusive is None or record.unbegun or record.ended_ms is not None:
        return ""
    return f"it holds the exclusive key {record.exclusive}"


def _awaited(wait: Wait) -> str:
    awaited = [f"for the signal {' or '.join(wait.signals)}"] if wait.signals else []
    if wait.policy == "first":
        more = f" or {len(wait.ids) - 1:,} more" if len(wait.ids) > 1 else ""
        awaited.append(f"for the end of {wait.ids[0]}{more}")
    elif wait.policy:
        awaited.append(f"to join {len(wait.ids):,} ({wait.policy})")
    return ", or ".join(awaited)


def gather(
    reader: Reader, tops: list[Record], known: Iterable[Record], limit: int | None
) -> tuple[dict[str, Record], bool]:
    """The records at and below `tops`, and whether those are all of them.

    With a `limit`, it reads a bounded part of each tree, and adds what is `known` to be in it.
    """
    scan_max = None if limit is None else max(SCAN_RECORDS_MAX, limit)
    records = {top.id: top for top in tops}
    partial = []
    for top in tops:
        below = list(islice(reader.below(top.id), scan_max))
        records.update((record.id, record) for record in below)
        if len(below) == scan_max:
            partial.append(top.id + "/")
    prefixes = tuple(partial)
    for record in known if partial else ():
        missing: Record | None = record if record.id.startswith(prefixes) else None
        while missing is not None and missing.id not in records:
            records[missing.id] = missing
            missing = records.get(missing.parent or "") or reader.record(missing.parent or "")
    return records, not partial


def tree(
    top: Record, records: dict[str, Record], limit: int | None, *, fold: bool = False
) -> Iterator[Work]:
    """`top` and the work below it, each after its parent, with at most `limit` children each.

    Trouble is kept first, then what is under way, then the latest of the rest. With `fold`,
    more than a few completed siblings are only counted, unless there is more to see below them.
    """
    children: dict[str | None, list[Record]] = defaultdict(list)
    urgency: dict[str | None, int] = defaultdict(int)
    prefix = top.id + "/"
    inside = [record for record in records.values() if record.id.startswith(prefix)]
    for record in sorted(inside, key=lambda record: -record.seq):
        children[record.parent].append(record)
        urgency[record.id] = max(urgency[record.id], _urgency(record))
        urgency[record.parent] = max(urgency[record.parent], urgency[record.id])
    stack = [(top, 0)]
    while stack:
        record, depth = stack.pop()
        work, kept = work_of(record), children[record.id]
        notable = [child for child in kept if urgency[child.id]]
        if fold and len(kept) - len(notable) > _UNFOLDED_MAX:
            work.folded, kept = len(kept) - len(notable), notable
        kept = sorted(kept, key=lambda child: -urgency[child.id])[:limit]
        work.depth, work.omitted = depth, len(children[record.id]) - len(kept)
        yield work
        stack += [(child, depth + 1) for child in sorted(kept, key=lambda child: -child.seq)]


def _urgency(record: Record) -> int:
    if record.in_doubt:
        return 4
    if record.kind == "question" and record.ended_ms is None:
        return 3
    levels = {"completed": 0, "pending": 1, "held": 1, "aborted": 1, "waiting": 1, "running": 2}
    return levels.get(record.status, 3)
