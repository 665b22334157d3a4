"""Removes old finished work."""

import re
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import islice

import msgspec

from harness.define.errors import HarnessError
from harness.journal import Batch, Queued, Record, encode_record
from harness.journal.reader import FINAL_STATUSES
from harness.rules.commands import REPLIES
from harness.rules.records import RATES
from harness.runtime.host.assembly import Runner

PRUNED = "@pruned"
_RECORDS_AT_ONCE = 100
_REPLY_MS_MIN = 86_400_000  # A client may still be waiting to read one.
_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')


class Closing(HarnessError):
    """The harness began to close during a prune."""


class Pruning:
    """Deletes in short steps, beside running work."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._store, self._writer = runner, runner.store, runner.writer
        self._going: set[str] = set()
        self._marker: tuple[Batch | None, int] = None, 0

    def is_going(self, root: str) -> bool:
        """Whether a tree that the store still has is deleted by a commit that is on its way."""
        return root in self._going

    async def prune(
        self, older_than_seconds: float, breathe: Callable[[], Awaitable[object]] | None = None
    ) -> int:
        """Delete each tree that ended before then, unless it is still needed. Gives the count.

        It awaits `breathe()` between its steps.
        """
        runner, store = self._runner, self._store

        async def step() -> None:
            await runner.barrier.durable()
            await runner.loop.pause()
            if breathe is not None:
                await breathe()
            self._writer.check()
            if runner.life.is_over:
                raise Closing("the harness was closed during a prune, which lost nothing by it")

        cutoff_ms = runner.now_ms() - round(older_than_seconds * 1000)
        await step()
        needs, removed = _Needs(runner), 0
        live = store.records(status="unfinished")
        while page := list(islice(live, _RECORDS_AT_ONCE)):
            needs.add(record.root for record in page)
            await step()
        needs.add_signals(store.signals())
        # Newest first, so the fate of a retry is known before that of the run which it follows.
        roots = store.records(status=FINAL_STATUSES, roots=True, until_ms=cutoff_ms + 1)
        while page := list(islice(roots, _RECORDS_AT_ONCE)):
            needs.catch_up()
            for id in [root.id for root in page]:
                if tree := [] if id in needs.roots else self._removable(id, cutoff_ms):
                    self._forget(tree)
                    removed += len(tree)
            await step()
        for seqs in self._old_bookkeeping(cutoff_ms):
            self._deleting().erased += seqs
            await step()
        more = [True]
        while more.pop():
            # Straight after a commit is the one moment at which a busy writer is sure to be free.
            self._writer.touch()
            self._writer.after(lambda: more.append(store.release_space()))
            await step()
        return removed

    def _deleting(self) -> Batch:
        """The open batch, with an event that keeps the latest `seq` from being given out again."""
        batch, (marked, seq) = self._writer.touch(), self._marker
        if marked is not batch:
            batch.erased += [seq] if seq else []
            self._marker = batch, self._writer.entry(PRUNED, "null")
        return batch

    def _removable(self, id: str, cutoff_ms: int) -> list[Record]:
        """The records of a tree, if all of them can go."""
        table, root = self._runner.table, self._store.record(id)
        if root is None or self.is_going(id):  # Another prune was first.
            return []
        # While a later run from format 1 is kept, so is what this one did.
        if root.retried_as and not self.is_going(root.retried_as) and table.record(root.retried_as):
            return []
        tree = [root, *self._store.below(id)]
        old = (r.ended_ms is not None and r.ended_ms <= cutoff_ms for r in tree)
        return tree if all(old) and not any(r.id in table.nodes for r in tree) else []

    def _forget(self, tree: list[Record]) -> None:
        batch, id = self._deleting(), tree[0].id
        batch.forgotten.append(id)
        self._going.add(id)
        self._writer.after(lambda: self._going.discard(id))
        for record in tree:
            batch.erased += [event.seq for event in self._store.history(record, sys.maxsize)]
            for stream in record.streams:
                batch.erased += [event.seq for event in self._store.entries(stream)]

    def _old_bookkeeping(self, cutoff_ms: int) -> Iterator[list[int]]:
        runner = self._runner
        if runner.life.stage == "paused":
            return  # The rate limits may not be installed, and a reply may guard a queued command.
        period_ms = max(
            (limit.period_ms for limit, _ in runner.registry.limits.values()), default=0
        )
        for prefix, kept_ms in ((REPLIES, _REPLY_MS_MIN), (RATES, max(period_ms, _REPLY_MS_MIN))):
            before_ms = min(cutoff_ms, runner.now_ms() - kept_ms)
            while seqs := self._store.old_entries(prefix, before_ms):
                yield seqs


class _Needs:
    """The roots of live work, and those that it names, directly or through others."""

    def __init__(self, runner: Runner) -> None:
        self._store, self._writer, self._table = runner.store, runner.writer, runner.table
        self._mail, self._cursor = runner.mail, runner.writer.durable_seq
        self.roots: set[str] = set()

    def add(self, ids: Iterable[str]) -> None:
        store, new = self._store, set(ids)
        while new := new - self.roots:
            self.roots |= new
            found = store.records_by_id(list(new)).values()
            new = _roots_named_by(r for root in found for r in (root, *store.below(root.id)))

    def add_signals(self, signals: Iterable[Queued]) -> None:
        self.add(root for each in signals for root in _roots_in(each.value.encode()))

    def catch_up(self) -> None:
        """Add what work has begun to name since the last look, whether or not that is durable."""
        batch, since, nodes = self._writer.batch, self._cursor, self._table.nodes
        changed: set[str] = set()
        while events := self._store.events(self._cursor):
            changed.update(event.task for event in events)
            self._cursor = events[-1].seq
        changed.update(batch.inserted, batch.updated)
        if self._writer.committing:
            changed.update(id for id, n in nodes.items() if n.record.last_event > self._cursor)
        self.add(_roots_named_by(self._table.records(list(changed)).values()))
        self.add_signals(signal for id in changed for signal in self._mail.since(id, since))


def _roots_named_by(records: Iterable[Record]) -> set[str]:
    return {root for record in records for root in _roots_in(encode_record(record))}


def _roots_in(json: bytes) -> Iterator[str]:
    """A stored handle is just an id, so any text may be one."""
    for text in _JSON_STRING.findall(json):
        if "\0" not in (root := msgspec.json.decode(text).partition("/")[0]):
            yield root
