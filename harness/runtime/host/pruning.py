"""Removes old finished work, and the old history of work that goes on."""

import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from harness.journal import Record
from harness.journal.outlines import Outline
from harness.rules import forgetting, keys
from harness.rules.commands import REPLIES
from harness.rules.forgetting import CLOCK, PRUNED, PRUNED_VALUE, Erasure, Horizon, Scope
from harness.rules.records import FITS, RATES, RUNS
from harness.runtime.host.assembly import Runner
from harness.runtime.host.erasing import Eraser
from harness.runtime.host.needs import Needs, Tree
from harness.runtime.host.pacing import EVENT, GLANCE, RECORD, Pace, cost_of
from harness.runtime.io.loop import Flag, protected

_REPLY_MS_MIN = 86_400_000  # A client may still be waiting to read one.


class Pruned(NamedTuple):
    """What came of a prune."""

    records: int
    young_ms: int | None  # When the first thing happened that was too young, if any did.


@protected
class Pruning:
    """Lets one prune run at a time, beside all other work."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.eraser = Eraser(runner)
        self._foreseen: Flag | None = None
        self._turn: Flag | None = None
        self._kept_out: Flag | None = None

    def under_way(self) -> Flag | None:
        """A flag for the end of a prune or an erasure, if there is one."""
        own = self._foreseen if self._turn is None else self._turn
        return self.eraser.under_way() if own is None else own

    @contextmanager
    def foreseen(self) -> Iterator[None]:
        """A block that may come to a prune, and so counts as one that is under way."""
        self._foreseen = flag = self._runner.loop.flag()
        try:
            yield
        finally:
            self._foreseen = None
            flag.set()

    @asynccontextmanager
    async def kept_out(self) -> AsyncIterator[None]:
        """A block in which nothing is deleted, so that what a plan has read stays true."""
        while (upkeep := self.under_way()) is not None:
            await upkeep.wait()
            self._runner.life.check_alive()
        self._turn = self._kept_out = turn = self._runner.loop.flag()
        try:
            yield
        finally:
            self._turn = self._kept_out = None
            turn.set()

    async def until_let_in(self) -> None:
        """Wait until no plan rests on ended work staying as it is, and none is half stored."""
        while self._kept_out is not None or self._runner.writer.is_half_way:
            flag = self._kept_out
            await (self._runner.barrier.durable() if flag is None else flag.wait())
        self._runner.life.check_alive()

    async def prune(
        self,
        older_than_seconds: float,
        scope: Scope,
        *,
        now_ms: int | None = None,
        breathe: Callable[[], Awaitable[object]] | None = None,
    ) -> Pruned:
        """Delete what is that old, unless it is still needed.

        It awaits `breathe()` between its steps.
        """
        runner = self._runner
        now_ms = runner.now_ms() if now_ms is None else now_ms
        pace = Pace(runner, breathe)
        while self._turn is not None:
            await pace.until(self._turn)
        self._turn = turn = runner.loop.flag()
        try:
            await self.eraser.catch_up()
            await pace.rest()
            cutoff_ms = now_ms - round(older_than_seconds * 1000)
            return await _Prune(runner, self.eraser, pace, scope, now_ms, cutoff_ms).run()
        finally:
            self._turn = None
            turn.set()


class _Prune:
    """Records go first, and then the signals and events that are left with no use."""

    def __init__(
        self, runner: Runner, eraser: Eraser, pace: Pace, scope: Scope, now_ms: int, cutoff_ms: int
    ) -> None:
        self._runner, self._table, self._eraser = runner, runner.table, eraser
        self._pace, self._outlines, self._scope = pace, pace.outlines, scope
        self._now_ms, self._cutoff_ms = now_ms, cutoff_ms
        self._horizon = self._removed = 0

    async def run(self) -> Pruned:
        horizon = await self._find_horizon()
        self._horizon = horizon.seq
        if horizon.seq:
            needs = Needs(self._runner, self._pace, self._scope, horizon.seq)
            with needs.following_changes():
                await needs.survey()
                await self._remove_children(needs)
                await self._remove_roots(needs)
            await self._pace.rest()
            await self._sweep_signals()
            await self._sweep_events()
            if (dropped := self._eraser.commands_dropped) is not None:
                await self._pace.until(dropped)  # Until then they take up room in the inbox.
            while await self._pace.between_commits(self._runner.store.release_space):
                pass
        return Pruned(self._removed, horizon.young_ms)

    async def _find_horizon(self) -> Horizon:
        last_seq, horizon = self._runner.writer.durable_seq, Horizon(self._cutoff_ms)
        async for chunk in self._pace.chunks(self._outlines.events(), GLANCE):
            now_ms = max(self._now_ms, self._runner.now_ms())
            for row in chunk:
                if row.seq > last_seq or horizon.young_ms is not None:
                    return horizon
                horizon.see(row.seq, row.at_ms, row.label, now_ms)
        return horizon

    async def _remove_children(self, needs: Needs) -> None:
        for id in [*needs.children]:
            if (tree := needs.children.get(id)) is None:
                continue
            await self._pace.fetch([id])
            entries = await self._prepare(tree, needs)
            owner = self._table.record(id.rpartition("/")[0]) if id in needs.children else None
            if owner is not None and not owner.stopping and self._is_there(id):
                del needs.children[id]
                self._eraser.mark_owner(owner, tree.loss)
                await self._remove(tree, entries)

    async def _remove_roots(self, needs: Needs) -> None:
        # Newest first, so the fate of a retry is known before that of the run which it follows.
        unneeded = (
            [row for row in page if not row.open and row.id not in needs.roots]
            for page in self._outlines.roots(self._horizon)
        )
        async for root, cost in self._pace.records(unneeded):
            if (tree := await self._old_tree(root, cost, needs)) is not None:
                entries = await self._prepare(tree, needs)
                if root.id not in needs.roots and self._is_there(root.id):
                    await self._remove(tree, entries)

    async def _old_tree(self, root: Record, cost: int, needs: Needs) -> Tree | None:
        # While a later run from format 1 is kept, so is what this one did.
        later = root.retried_as
        await self._pace.fetch([later] if later else ())
        if later and not self._eraser.is_going(later) and self._table.record(later):
            return None

        failed_runs = set[str]()

        def stays(record: Record) -> bool:
            if forgetting.is_failed_run(record):
                failed_runs.add(record.id)
            if forgetting.holds_back(record, failed_runs):
                needs.keep([root.id])
            return root.id in needs.roots or not needs.is_old(record)

        if stays(root):
            return None
        (tree := Tree(root.id, root.seq)).add(root, cost)
        async for record, cost in self._pace.records(self._outlines.below(root.id)):
            if stays(record):
                return None
            tree.add(record, cost)
        return tree

    def _is_there(self, id: str) -> bool:
        return id not in self._table.nodes and not self._eraser.is_going(id)

    async def _prepare(self, tree: Tree, needs: Needs) -> list[int] | None:
        """Make room for a tree, and give its streams' entries, or None if one commit won't do."""
        tree.signal_cost = needs.signal_costs[tree.id]
        cost, entries = tree.cost + tree.signal_cost, list[Outline]()
        for stream in tree.streams:
            if self._pace.fits(cost):
                pages = self._outlines.entries(stream)  # Even the first is too much, if it is full.
                found = await self._pace.read(functools.partial(next, pages, list[Outline]()))
                cost += self._pace.query + sum(cost_of(row, EVENT) for row in found)
                entries += found
        await self._pace.spend(cost if tree.is_one_row else cost + self._pace.query)
        await needs.catch_up()
        return (
            [row.seq for row in entries]
            if self._pace.fits(cost) and tree.lists_all_streams
            else None
        )

    async def _remove(self, tree: Tree, entries: list[int] | None) -> None:
        self._removed += tree.count
        if entries is None:
            await self._pace.until(self._eraser.store(Erasure({tree.id: tree.seq})).deleted)
        else:
            self._eraser.announce(tree.streams)
            (batch := self._pace.deleting()).erased.extend(entries)
            if tree.is_one_row:
                batch.dropped.append(tree.seq)
            else:
                batch.forgotten.append(tree.id)
            self._eraser.going_now(tree.id)

    async def _sweep_signals(self) -> None:
        """Drop the signals that live work has consumed. Of one with a key, the key is kept."""
        pace, store = self._pace, self._runner.store
        async for chunk in pace.chunks(self._outlines.signals(), RECORD):
            old = [row for row in chunk if row.seq <= self._horizon and not row.open]
            requests = {row.seq: keys.request_id(row.id, row.label) for row in old if row.label}
            ids = {*requests.values(), *(row.id for row in old)}
            found = await self._outlines_of(ids)
            keyed = set()
            for row in old:
                if row.id not in found or not found[row.id].open or self._eraser.is_going(row.id):
                    continue
                if (
                    row.label is None
                    or keys.is_random(row.label)
                    or (self._scope.keys and requests[row.seq] not in found)
                ):
                    pace.deleting().dropped.append(row.seq)
                elif row.bytes > len(PRUNED_VALUE):
                    keyed.add(row.seq)
            span = min(keyed, default=0), max(keyed, default=0)
            read = functools.partial(store.signals_between, *span)
            for signal in await pace.read(read) if keyed else ():
                if signal.seq in keyed:
                    (batch := pace.deleting()).dropped.append(signal.seq)
                    batch.signals.append(replace(signal, value=PRUNED_VALUE))
            if chunk[-1].seq >= self._horizon:
                return

    async def _outlines_of(self, ids: set[str]) -> dict[str, Outline]:
        rows = await self._pace.read(lambda: self._outlines.by_id([*ids])) if ids else ()
        return {row.id: row for row in rows}

    async def _sweep_events(self) -> None:
        pace, is_spent = self._pace, await self._pace.read(self._entry_test)
        async for chunk in pace.chunks(self._outlines.events(), GLANCE):
            old = [*itertools.takewhile(lambda row: row.seq <= self._horizon, chunk)]
            tasks = {row.id for row in old if row.label is None or row.label[0] != "@"} - {""}
            await pace.spend(pace.query + len(tasks))
            found = await self._outlines_of(tasks)
            await pace.fetch(row.id for row in old if row.label and row.id in found)
            orphans, swept = list[Outline](), set[str]()
            for row in old:
                work = found.get(row.id)
                if work is None or work.seq > row.seq:
                    orphans.append(row)
                if row.label is not None:
                    goes = is_spent(row, row.label, work is not None and bool(work.open))
                else:  # Finished work that is kept keeps its history.
                    goes = work is None or work.seq > row.seq or bool(work.open)
                if goes:
                    await pace.spend(cost_of(row, EVENT))
                    pace.deleting().erased.append(row.seq)
                    if row.label is not None and row.label[0] != "@":
                        swept.add(row.label)
            self._eraser.announce(swept)
            await self._eraser.unlist(orphans)
            if len(old) < len(chunk):
                return

    def _entry_test(self) -> Callable[[Outline, str, bool], bool]:
        runner, scope = self._runner, self._scope
        # Of these the last entry counts: one tells whether its runner crashed.
        last = {name: each.seq for name, each in runner.store.latest_of([RUNS, FITS]).items()}
        periods_ms = (limit.period_ms for limit, _ in runner.registry.limits.values())
        rates_ms = max(_REPLY_MS_MIN, max(periods_ms, default=0))
        # The rate limits may not be installed, and a reply may guard a queued command.
        paused = runner.life.stage == "paused"

        def is_spent(row: Outline, stream: str, writer_lives: bool) -> bool:
            if stream.startswith((REPLIES, RATES)):
                kept_ms = rates_ms if stream.startswith(RATES) else _REPLY_MS_MIN
                return not paused and row.at_ms < self._now_ms - kept_ms
            if stream in last:
                return row.seq < last[stream]
            if stream in (PRUNED, CLOCK):
                return True
            return scope.has_stream(stream) and not (writer_lives and self._is_reread(row))

        return is_spent

    def _is_reread(self, entry: Outline) -> bool:
        """Whether a rerun of its writer reads an entry back, so as not to publish it again."""
        record = self._table.record(entry.id)
        return record is not None and any(seq <= entry.seq for _, _, seq in record.published)
