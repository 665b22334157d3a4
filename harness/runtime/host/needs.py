"""Finds the finished work that live work can still need, as a collector of garbage would."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from harness.define.mentions import Lookups
from harness.journal import Batch, Record
from harness.rules import forgetting, keys, loading
from harness.rules.forgetting import Scope
from harness.rules.records import Forgot
from harness.runtime.host.assembly import Runner
from harness.runtime.host.pacing import EVENT, GLANCE, Pace, cost_of

_IDS_AT_ONCE = 100
_WAITS_MAX = 2


class Tree(msgspec.Struct, gc=False):  # Or a million would slow each collection of garbage.
    """Finished work with all that it started, which goes whole or not at all."""

    id: str
    seq: int
    count: int = 0
    cost: int = 0
    signal_cost: int = 0
    streams: tuple[str, ...] = ()
    loss: Forgot = "nothing"

    def add(self, record: Record, cost: int) -> None:
        """Count one of its records."""
        self.count += 1
        self.cost += cost
        self.streams += record.streams[: _IDS_AT_ONCE + 1 - len(self.streams)]
        if record.has_code or record.kind == "send":
            self.loss = forgetting.worse(self.loss, forgetting.loss_of(record))

    @property
    def is_one_row(self) -> bool:
        """Whether it is a single record, with no signals."""
        return self.count == 1 and not self.signal_cost

    @property
    def lists_all_streams(self) -> bool:
        """Whether `streams` is whole."""
        return len(self.streams) <= _IDS_AT_ONCE


class _Owner(Struct):
    record: Record
    lookups: Lookups
    latest: Record | None = None  # Its last child, by which a retry tells what it went on from.


class Needs:
    """What live work, pending signals and all that is kept for them name, at any remove."""

    def __init__(self, runner: Runner, pace: Pace, scope: Scope, horizon: int) -> None:
        self._runner, self._pace, self._scope, self._horizon = runner, pace, scope, horizon
        self._store, self._table = runner.store, runner.table
        self._began = self._cursor = runner.writer.durable_seq
        self.roots: set[str] = set()
        """The roots that must stay."""
        self.children: dict[str, Tree] = {}
        """The children of live tasks that nothing needs."""
        self.signal_costs: Counter[str] = Counter()
        """What it takes to delete the signals to some work, and to all below it."""
        self._seen: tuple[int, int] | None = None
        self._unchecked: list[str] = []  # Names that may be those of roots.
        self._untraced: list[str] = []  # Trees that stay, and whose own needs are still unknown.
        # What the pending signals of each finished root name. It matters only if the root stays.
        self._in_signals: dict[str, set[str]] = {}

    @contextmanager
    def following_changes(self) -> Iterator[None]:
        """The block in which it can be used. Enter it at once."""
        writer = self._runner.writer
        committing = writer.committing_batch or Batch()
        writer.changed = self._changed = {*committing.ids}
        try:
            yield
        finally:
            writer.changed = None

    async def survey(self) -> None:
        """Read all live work, the signals, and the failures."""
        pace, named, live = self._pace, dict[str, None](), dict[str, None]()
        async for chunk in pace.chunks(pace.outlines.unfinished(), GLANCE):
            live |= {row.id.partition("/")[0]: None for row in chunk}
        self.roots.update(live)
        roots = [*live]
        pages = (
            pace.outlines.by_id(roots[at : at + _IDS_AT_ONCE])
            for at in range(0, len(roots), _IDS_AT_ONCE)
        )
        async for root, _ in pace.records(pages):
            await self._survey_tree(root, named)
        async for chunk in pace.chunks(pace.outlines.signals(), EVENT):
            for row in chunk:
                if row.open and row.seq > self._horizon:  # It may have come long after the end.
                    named[row.id] = None
                for id in (row.id, *keys.above(row.id)):
                    self.signal_costs[id] += cost_of(row, EVENT)
            if any(row.open for row in chunk):
                read = functools.partial(self._store.signals_between, chunk[0].seq, chunk[-1].seq)
                for signal in await pace.read(read):
                    value = signal.value.encode() * signal.pending
                    names, top = forgetting.names_in(value), signal.task.partition("/")[0]
                    if top in live:
                        named |= dict.fromkeys(names)
                    elif value:
                        self._in_signals.setdefault(top, set()).update(names)
        failed = ([row for row in page if "/" not in row.id] for page in pace.outlines.failed())
        async for root, _ in pace.records(failed):
            if not self.is_old(root):  # It can yet be retried.
                named[root.id] = None
        while named:  # Only now are all the children known that a name could keep.
            await pace.spend(GLANCE)
            self.keep(named.popitem()[:1])

    async def _survey_tree(self, root: Record, named: dict[str, None]) -> None:
        owners: dict[str, _Owner] = {}

        def stays(record: Record) -> None:
            named.update(dict.fromkeys(forgetting.names_of(record)))
            if record.ended_ms is None and record.kind == "task":
                definition = loading.definition_of(record, self._runner.registry.definitions)
                owners[record.id] = _Owner(record, forgetting.lookups_of(record, definition))

        stays(root)
        async for record, cost in self._pace.records(self._pace.outlines.below(root.id)):
            id, old = record.id, self.is_old(record)
            if (owner := owners.get(record.parent or "")) is not None:
                if record.kind != "request" and record.seq > (owner.latest or root).seq:
                    owner.latest = record
                if old and forgetting.may_leave(record, owner.record, owner.lookups, self._scope):
                    self.children[id] = Tree(id, record.seq)
            above = (self.children.get(each) for each in (id, *keys.above(id)))
            tree = next(filter(None, above), None)
            if tree is not None and old and not forgetting.is_open_matter(record):
                tree.add(record, cost)
            else:
                stays(record)  # It names itself, which keeps the tree that it is in.
        named |= {owner.latest.id: None for owner in owners.values() if owner.latest}

    def is_old(self, record: Record) -> bool:
        """Whether it ended, and was last changed, before the horizon."""
        return record.ended_ms is not None and record.last_event <= self._horizon

    def keep(self, names: Iterable[str]) -> None:
        """Keep the work that has any of these ids, if there is some."""
        for name in names:
            if (root := name.partition("/")[0]) not in self.roots:
                self.roots.add(root)
                self._unchecked.append(root)
            elif self.children and root != name:
                for id in (name, *keys.above(name)):
                    if self.children.pop(id, None) is not None:
                        self._untraced.append(id)

    async def catch_up(self) -> None:
        """Follow every name. Until the caller next waits, what isn't needed is then sure."""
        pace, waits_left = self._pace, _WAITS_MAX * self._runner.reads.remote
        while True:
            if waits_left:
                await pace.fetch(self._changed - self._table.nodes.keys())
            self._note_changes()
            ids, self._unchecked[-_IDS_AT_ONCE:] = self._unchecked[-_IDS_AT_ONCE:], []
            # Busy work names more during each wait, so in the end one look-up has to block.
            if waited := bool(ids and waits_left):
                found = await pace.read(functools.partial(pace.outlines.by_id, ids))
                waits_left -= not self._unchecked
            else:
                found = pace.outlines.by_id(ids) if ids else []
            # Work that is younger than this prune has been seen at each of its changes.
            self._untraced += [row.id for row in found if row.seq <= self._began]
            if not (waited or self._unchecked or self._untraced):
                return
            if len(self._unchecked) > 10 * _IDS_AT_ONCE or self._untraced:
                await pace.spend(pace.query + len(ids))
            while self._untraced:
                await self._trace(self._untraced.pop())

    async def _trace(self, id: str) -> None:
        pace = self._pace
        self.keep(sorted(self._in_signals.pop(id, ())))
        for pages in (map(pace.outlines.by_id, [[id]]), pace.outlines.below(id)):
            async for record, _ in pace.records(pages):
                self.keep(forgetting.names_of(record))

    def _note_changes(self) -> None:
        """Keep what work has begun to name since the last look, whether or not that is durable."""
        writer, since = self._runner.writer, self._cursor
        if (state := (writer.seq, writer.durable_seq)) == self._seen:
            return
        changed = {*self._changed, *writer.batch.inserted, *writer.batch.updated}
        changed.update(event.task for event in writer.batch.events)
        self._changed.clear()
        self._cursor = writer.durable_seq
        ids = sorted(changed - {""})  # A set's order would differ from run to run.
        for record in self._table.records(ids).values():
            self.keep(forgetting.names_of(record))
        for id in ids:
            for signal in self._runner.mail.since(id, since):
                self.keep(forgetting.names_in(signal.value.encode()))
        self._seen = state
