"""Whatever happens to a parent of many children, no turn of the event loop does much of it."""

import itertools
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import anyio.lowlevel
import pytest

from harness import (
    Context,
    Done,
    Extension,
    HarnessError,
    Join,
    KeyConflict,
    NoEffect,
    Outcome,
    Retry,
    Sleep,
    Step,
    Task,
    phase,
)
from harness.journal import open_store
from harness.runtime.code.handles import Handles
from harness.runtime.core.scheduler import Scheduler
from harness.runtime.core.table import Table
from harness.runtime.core.waiters import Waiters
from harness.runtime.io import loop
from tests.crashes.small_slices import small_slices
from tests.kernel.conftest import open_harness

SLICE = 5
MANY = 250
HOUR = 3600
app = Extension("app")


@app.task
class Child(Task[int]):
    n: int
    seconds: int

    @phase
    async def begin(self, ctx: Context) -> Step[int]:
        return Sleep(self.seconds, then=self.end)

    @phase
    async def end(self, ctx: Context) -> Step[int]:
        return Done(self.n)


@app.task
class Parent(Task[int]):
    seconds: int = HOUR
    policy: str = "all"

    @phase
    async def begin(self, ctx: Context) -> Step[int]:
        handles = []
        for n in range(MANY):
            handles.append(
                ctx.start(Child(n, 1 if self.policy == "any" and not n else self.seconds))
            )
            if not n % SLICE:
                await ctx.flush()
        return Join(handles, then=self.end, policy=self.policy)

    @phase
    async def end(self, ctx: Context, outcomes: list[Outcome[int]]) -> Step[int]:
        return Done(
            sum(each.status == "completed" and each.value == n for n, each in enumerate(outcomes))
        )


@app.tool(replay="safe")
async def mapper(ctx: Context) -> int:
    results = await ctx.map((Child(n, 0) for n in range(MANY)), window=SLICE)
    await ctx.sleep(HOUR)
    return len(results)


class Turns:
    """Counts steps, changes, rows and outcomes between the turns of another task."""

    def __init__(self, patch):
        self.now = self.most = 0
        # A worker lets others run after 2 ms, which by this clock is a few jobs on any machine.
        ticks = itertools.count(step=0.0005)
        clock = SimpleNamespace(perf_counter=ticks.__next__, monotonic=time.monotonic)
        patch.setattr(loop, "time", clock)
        for cls, name in [(Scheduler, "step"), (Table, "save"), (Table, "add"), (Handles, "read")]:
            patch.setattr(cls, name, self.counted(getattr(cls, name)))
        patch.setattr(Waiters, "publish", self.counted(Waiters.publish))

    def counted(self, fn, cost=lambda *given: 1):
        def wrapper(*given):
            self.now += cost(*given)
            self.most = max(self.most, self.now)
            return fn(*given)

        return wrapper

    async def beat(self):
        while True:
            self.now = 0
            await anyio.lowlevel.checkpoint()


@pytest.fixture
def bounded(location, monkeypatch):
    """`async with bounded(hours) as h`: a run, that much later, in which no turn does much."""
    turns = Turns(monkeypatch)
    monkeypatch.setattr("harness.journal.reader._PAGE_ROWS", SLICE)

    @asynccontextmanager
    async def opened(hours=0):
        store = open_store(location)
        store.first_page_rows = SLICE
        store.stage = turns.counted(store.stage, lambda batch: batch.rows)
        records, note = store._records, turns.counted(lambda found: found, len)
        store._records = lambda *query: note(records(*query))
        turns.now = turns.most = 0
        async with anyio.create_task_group() as group:
            group.start_soon(turns.beat)
            async with open_harness(store, app, clock=lambda: hours * HOUR) as h:
                yield h
            group.cancel_scope.cancel()
        assert SLICE <= turns.most < MANY / 2

    with small_slices(items=SLICE, rows=2 * SLICE, batch=10 * SLICE, parked=SLICE):
        yield opened


async def parked(h, work):
    handle = await h.start(work, id="p")
    await h.idle()
    return handle


async def test_children_start_end_and_are_read(bounded):
    async with bounded() as h:
        assert await h.call(Parent(0)) == MANY


async def test_a_restart_finds_them_parked_and_another_finds_them_all_due(bounded):
    async with bounded() as h:
        await parked(h, Parent())
    async with bounded() as h:
        await h.idle()
        assert h.record("p").status == "waiting"
    async with bounded(hours=2) as h:
        assert await (await h.handle("p")).result() == MANY


async def test_an_abort_reaches_them_all_in_one_commit(bounded):
    async with bounded() as h:
        handle = await parked(h, Parent())
        marked = []
        count = "SELECT count(*) FROM events WHERE kind = 'abort'"
        h.on_commit.append(lambda _: marked.extend(h.journal.rows(count)[0]))
        await h.abort(handle)
        assert (await handle.outcome()).status == "aborted"
        assert set(marked) == {MANY + 1}


async def test_the_first_to_end_has_the_rest_aborted(bounded):
    async with bounded() as h:
        await parked(h, Parent(policy="any"))
    async with bounded(hours=0.5) as h:
        assert await (await h.handle("p")).result() == 1


async def test_a_map_is_replayed(bounded):
    async with bounded() as h:
        await parked(h, mapper())
    async with bounded(hours=2) as h:
        assert await (await h.handle("p")).result() == MANY


async def test_a_restart_finds_them_ready_to_run(bounded, opened):
    async with opened(app, clock=lambda: 0) as h:
        await h.drain(1)
        await h.start_all([Child(n, 0) for n in range(MANY)])
    async with bounded() as h:
        await h.idle()
        assert h.recovery.resumed == MANY
    async with opened(app) as h:
        assert h.live() == []


async def test_nothing_is_accepted_or_deleted_half_way_through_a_recovery(bounded, opened):
    async with bounded() as h:
        await h.call(Child(0, 0), id="old")
        await parked(h, Parent())
    async with opened(app, paused=True, clock=lambda: 0) as h, anyio.create_task_group() as group:
        group.start_soon(h.resume)
        group.start_soon(h.resume)
        for _ in range(10):
            await anyio.lowlevel.checkpoint()
        with pytest.raises(HarnessError, match="paused"):
            await h.abort("p")
        assert await h.delete("old")
        assert not h.paused
        assert [entry.detail for entry in h.journal.entries("@runs")].count('"opened"') == 2


async def test_a_retry_reopens_them_all(bounded):
    async with bounded() as h:
        handle = await parked(h, Parent())
        await h.abort(handle)
        await handle.outcome()
        await h.retry(handle)
        await h.idle()
        rounds = "SELECT count(*) FROM events WHERE kind = 'reopened'"
        assert h.journal.rows(rounds) == [(MANY + 1,)]
    async with bounded(hours=2) as h:
        assert await (await h.handle("p")).result() == MANY


async def test_two_large_retries_at_once_reopen_it_once(bounded, opened):
    async with bounded() as h:
        await h.abort(await parked(h, Parent()))
        await h.idle()
    async with opened(app, clock=lambda: 2 * HOUR) as h:
        await h.drain(1)
        async with anyio.create_task_group() as group:
            group.start_soon(h.retry, "p")
            await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint()
            group.start_soon(h.retry, "p")
        assert h.record("p").round == 1
    async with opened(app, clock=lambda: 2 * HOUR) as h:
        assert await (await h.handle("p")).result() == MANY


async def test_start_all_is_still_all_or_none(bounded):
    async with bounded() as h:
        await h.start(Child(-1, 0), id=f"c{MANY - 1}")
        with pytest.raises(KeyConflict):
            await h.start_all({f"c{n}": Child(n, 0) for n in range(MANY)})
        assert h.record("c0") is None
        commits = []
        count = "SELECT count(*) FROM tasks WHERE id LIKE 'd%'"
        await h.idle()
        h.on_commit.append(lambda _: commits.extend(h.journal.rows(count)[0]))
        handles = await h.start_all({f"d{n}": Child(n, 0) for n in range(MANY)})
        assert [await handle.result() for handle in handles] == [*range(MANY)]
        assert set(commits) == {MANY}


@pytest.mark.parametrize("turns", range(0, 60, 6))
async def test_of_two_starts_that_race_for_an_id_one_is_refused(opened, turns):
    async def attempt(start):
        try:
            await start
        except KeyConflict:
            refused.append(start.__name__)

    refused = []
    with small_slices(items=2):
        async with opened(app) as h:
            async with anyio.create_task_group() as group:
                group.start_soon(attempt, h.start_all({f"c{n}": Child(n, 0) for n in range(30)}))
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
                await attempt(h.start(Child(-1, 0), id="c29"))
            found = await (await h.handle("c29")).result(), len(h.list())
            assert (refused, *found) in [(["start"], 29, 30), (["start_all"], -1, 1)]


async def test_calls_in_doubt_begin_again_without_each_looking_at_all_the_others(opened, ext):
    tried = set()

    class Nodes(dict):
        looked_at = 0

        def items(self):
            self.looked_at += len(self)
            return super().items()

    @ext.tool(retry=Retry(2, delay=0, on=NoEffect))
    async def pay(n: int) -> int:
        if n not in tried:
            tried.add(n)
            raise OSError
        return n

    @pay.reconcile(after=0)
    async def find(ctx, call):
        raise NoEffect

    async with opened(ext) as h:
        h._runner.table.nodes = nodes = Nodes()
        handles = await h.start_all(map(pay, range(50)))
        assert [await each.result() for each in handles] == [*range(50)]
        assert nodes.looked_at <= 10 * len(handles)
