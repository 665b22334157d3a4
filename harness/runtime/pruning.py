"""Removes old finished work."""

import re
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import msgspec

from harness.define.policies import seconds_of
from harness.journal import Record, encode_record
from harness.journal.reader import FINAL_STATUSES
from harness.rules.commands import REPLIES
from harness.rules.records import RATES

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

PRUNED = "@pruned"
_OWN_STREAM = "chat/@"  # Followed by a task's id, this names the conversation of that task alone.
_RECORDS_AT_ONCE = 100
_REPLY_MS_MIN = 86_400_000  # A client may still be waiting to read one.
_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')
_going: "WeakKeyDictionary[Scheduler, set[str]]" = WeakKeyDictionary()


def is_going(k: "Scheduler", root: str) -> bool:
    """Whether a tree that the store still has is deleted by a commit that is on its way."""
    return root in _going.get(k, ())


async def prune(
    k: "Scheduler",
    older_than_seconds: float,
    breathe: Callable[[], Awaitable[object]] | None = None,
) -> int:
    """Delete each tree that ended before then, unless it is still needed. Gives the count.

    It goes in short steps, and awaits `breathe()` between them.
    """

    async def step() -> None:
        await k.barrier.durable()
        await k.loop.pause()
        if breathe is not None:
            await breathe()
        k.check_alive()

    cutoff_ms = k.now_ms() - round(older_than_seconds * 1000)
    await k.barrier.durable()
    needs, removed = _Needs(k), 0
    live = k.store.records(status="unfinished")
    while page := list(islice(live, _RECORDS_AT_ONCE)):
        needs.add(record.root for record in page)
        await step()
    needs.add(root for each in k.store.signals() for root in _roots_in(each.value.encode()))
    # Newest first, so the fate of a retry is known before that of the run which it follows.
    roots = k.store.records(status=FINAL_STATUSES, roots=True, until_ms=cutoff_ms + 1)
    while page := list(islice(roots, _RECORDS_AT_ONCE)):
        needs.catch_up()
        for id in [root.id for root in page]:
            tree = [] if id in needs.roots else _removable(k, id, cutoff_ms)
            if tree:
                _forget(k, tree)
                removed += len(tree)
        await step()
    # Also keeps the latest `seq` in use, which a cursor may be at, from being given out again.
    k.writer.event("", "entry", str(removed), 0, PRUNED)
    for seqs in _old_bookkeeping(k, cutoff_ms):
        k.writer.touch().erased += seqs
        await step()
    more = [True]
    while more.pop():
        # Straight after a commit is the one moment at which a busy writer is sure to be free.
        k.writer.touch()
        k.writer.after(lambda: more.append(k.store.release_space()))
        await step()
    return removed


class _Needs:
    """The roots of live work, and those that it names, directly or through others."""

    def __init__(self, k: "Scheduler") -> None:
        self._k, self._cursor = k, k.writer.durable_seq
        self.roots: set[str] = set()

    def add(self, ids: Iterable[str]) -> None:
        store, new = self._k.store, set(ids)
        while new := new - self.roots:
            self.roots |= new
            found = store.records_by_id(list(new)).values()
            new = _roots_named_by(r for root in found for r in (root, *store.below(root.id)))

    def catch_up(self) -> None:
        """Add what work has begun to name since the last look, whether or not that is durable."""
        k, batch = self._k, self._k.writer.batch
        changed: set[str] = set()
        while events := k.store.events(self._cursor):
            changed.update(event.task for event in events)
            self._cursor = events[-1].seq
        changed.update(batch.inserted, batch.updated)
        if k.writer.committing:
            changed.update(
                id for id, n in k.table.nodes.items() if n.record.last_event > self._cursor
            )
        records = k.table.records(list(changed)).values()
        self.add(_roots_named_by(records))
        if records:
            signals = (*k.store.signals(), *batch.signals)
            self.add(root for each in signals for root in _roots_in(each.value.encode()))


def _roots_named_by(records: Iterable[Record]) -> set[str]:
    return {root for record in records for root in _roots_in(encode_record(record))}


def _roots_in(json: bytes) -> Iterator[str]:
    """A stored handle is just an id, so any text may be one."""
    for text in _JSON_STRING.findall(json):
        if "\0" not in (root := msgspec.json.decode(text).partition("/")[0]):
            yield root


def _removable(k: "Scheduler", id: str, cutoff_ms: int) -> list[Record]:
    """The records of a tree, if all of them can go."""
    root = k.store.record(id)
    if root is None or is_going(k, id):  # Another prune was first.
        return []
    # While the later run can be retried, it needs to know what this one did.
    if root.retried_as and not is_going(k, root.retried_as) and k.table.record(root.retried_as):
        return []
    tree = [root, *k.store.below(id)]
    return tree if all(r.ended_ms is not None and r.ended_ms <= cutoff_ms for r in tree) else []


def _forget(k: "Scheduler", tree: list[Record]) -> None:
    batch, going, id = k.writer.touch(), _going.setdefault(k, set()), tree[0].id
    batch.forgotten.append(id)
    going.add(id)
    k.writer.after(lambda: going.discard(id))
    for record in tree:
        batch.erased += [event.seq for event in k.store.history(record, sys.maxsize)]
        if record.kind == "task":
            batch.erased += [event.seq for event in k.store.entries(_OWN_STREAM + record.id)]


def _old_bookkeeping(k: "Scheduler", cutoff_ms: int) -> Iterator[list[int]]:
    if k.paused:
        return  # The rate limits may not be installed, and a reply may guard a queued command.
    limits = [limit for each in k.registry.definitions.values() for limit in each.limits]
    period_ms = 1000 * max((seconds_of(limit.every or 0, "`every`") for limit in limits), default=0)
    for prefix, kept_ms in ((REPLIES, _REPLY_MS_MIN), (RATES, max(period_ms, _REPLY_MS_MIN))):
        before_ms = min(cutoff_ms, k.now_ms() - round(kept_ms))
        while seqs := k.store.old_entries(prefix, before_ms):
            yield seqs
