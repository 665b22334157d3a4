"""A wait that would never end is refused, and no other wait is."""

import threading
from types import SimpleNamespace

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Call, Context, Done, Handle, HarnessError, Join, Limit, Task, phase
from harness.rules.cycles import Search
from harness.runtime.core import deadlocks, gates

NODES = range(7)
some_nodes = st.lists(st.sampled_from(NODES), max_size=3)
graphs = st.tuples(*[st.lists(some_nodes, min_size=1, max_size=3)] * len(NODES))


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(graphs, some_nodes, st.integers(1, 20))
def test_a_search_finds_just_what_no_order_of_events_would_free(ways, starts, budget):
    free = set()
    for node in [*NODES] * len(NODES):
        if any(map(free.issuperset, ways[node])):
            free.add(node)

    search = Search(starts, ways.__getitem__)
    while not search.go_on(budget):
        pass
    assert set(starts) - free <= search.stuck.keys() <= set(NODES) - free
    cycles = [*search.cycles()]
    assert bool(cycles) == bool(search.stuck)
    members = [node for cycle in cycles for node in cycle]
    assert len(members) == len(search.stuck.keys() & members)
    for cycle in cycles:
        for node, ahead in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            assert any(ahead in way for way in ways[node])


@pytest.fixture
def searches(monkeypatch):
    """Each search that has been begun."""
    begun = []
    monkeypatch.setattr(deadlocks, "Search", lambda *of: begun.append(Search(*of)) or begun[-1])
    return begun


@pytest.fixture
def nap(ext):
    @ext.tool(replay="safe")
    async def nap(seconds: float, fails: bool = False) -> None:
        await anyio.sleep(seconds)
        if fails:
            raise ValueError

    return nap


@pytest.fixture
def joiner(ext):
    @ext.task
    class Joiner(Task[list[str]]):
        others: list[Handle[object]]
        policy: str = "all"

        @phase
        async def join(self, ctx: Context):
            return Join(self.others, self.joined, self.policy)

        @phase
        async def joined(self, ctx: Context, outcomes):
            return Done([each.status for each in outcomes])

    return Joiner


async def test_the_code_that_closes_a_cycle_of_handles_gets_an_error(opened, ext, autojump_clock):
    @ext.tool(replay="safe")
    async def wait_for(other: str, after: float) -> str:
        await anyio.sleep(after)
        try:
            return f"after {await (await h.handle(other)).result()}"
        except HarnessError as error:
            return str(error)

    async with opened(ext) as h:
        a, b = await h.start_all({"a": wait_for("b", 2), "b": wait_for("a", 1)})
        assert "never end: " in await a.result()
        assert await b.result() == f"after {await a.result()}"


async def test_a_cycle_is_found_when_a_join_for_any_loses_its_other_way_out(
    opened, ext, nap, autojump_clock
):
    @ext.tool(replay="safe", exclusive=lambda args: "key")
    async def needs_key() -> None: ...

    @ext.task(exclusive=lambda args: "key")
    class Holder(Task[list[str | None]]):
        @phase
        async def go(self, ctx: Context):
            rivals = [ctx.start(nap(5, fails=True)), ctx.start(needs_key(), background=True)]
            return Join(rivals, self.joined, "any")

        @phase
        async def joined(self, ctx: Context, outcomes):
            return Done([each.code for each in outcomes])

    async with opened(ext) as h:
        assert await h.call(Holder()) == ["error", "blocked"]
        assert round(anyio.current_time()) == 5


async def test_a_gate_that_is_freed_with_another_is_no_part_of_a_cycle(opened, ext, autojump_clock):
    first, wide, last = Limit(1), Limit(2), Limit(1)

    async def body(ctx: Context, after: float = 0, then: str = "") -> str:
        await anyio.sleep(after)
        return await ctx.call(Call(then, {})) if then else "done"

    limits = {"both": [first, wide], "wide": wide, "last": last, "far": [first, last]}
    tools = {name: ext.tool(name=name, replay="safe", limit=limits[name])(body) for name in limits}
    async with opened(ext) as h:
        works = [tools["both"](3), tools["wide"](1, "far"), tools["last"](2, "wide")]
        assert [await each.result() for each in await h.start_all(works)] == ["done"] * 3


async def test_a_cycle_through_limits_on_blocks_is_refused_in_the_newest_block(
    opened, ext, autojump_clock
):
    @ext.tool(replay="safe", limit=Limit(1, per=lambda args: args.account))
    async def pay(ctx: Context, account: str, to: str = "") -> str:
        try:
            async with ctx.limited(SimpleNamespace(account=account)):
                await anyio.sleep(1)
                return await ctx.call(pay(to)) if to else "paid"
        except HarnessError as error:
            return str(error).partition(":")[0]

    pay.limits_itself = True
    async with opened(ext) as h:
        results = [await each.result() for each in await h.start_all([pay(*"AB"), pay(*"BA")])]
    assert sorted(results) == ["paid", "this wait would never end"]


async def test_a_join_that_closes_a_cycle_fails(opened, ext, joiner, autojump_clock):
    @ext.tool(replay="safe")
    async def wait_for(other: str) -> str:
        await anyio.sleep(1)
        return (await (await h.handle(other)).outcome()).message

    async with opened(ext) as h:
        await h.start(joiner([await h.start(wait_for("last"), id="first")]), id="middle", at=2)
        await h.start(wait_for("middle"), id="last")
        await (await h.handle("first")).result()
        assert "never end: " in await (await h.handle("last")).result()
        assert h.record("middle").status == "failed"


async def test_a_join_of_many_children_and_their_owners_owner_fails(
    opened, ext, nap, autojump_clock
):
    @ext.task
    class Middle(Task[None]):
        @phase
        async def join(self, ctx: Context):
            first, *rest = (ctx.start(nap(1)) for _ in range(4))
            return Join([first, await h.handle("top"), *rest], self.joined)

        @phase
        async def joined(self, ctx: Context, outcomes):
            return Done(None)

    @ext.tool(replay="safe")
    async def top(ctx: Context) -> str:
        return (await ctx.start(Middle()).outcome()).message

    async with opened(ext) as h:
        with anyio.fail_after(60):
            assert "never end: " in await h.call(top(), id="top")


async def test_work_that_queued_before_its_waiter_had_a_slot_borrows_it(
    opened, ext, autojump_clock
):
    @ext.tool(replay="safe", limit=2)
    async def work(seconds: float, other: str = "") -> int:
        await anyio.sleep(seconds)
        if other:
            await (await h.handle(other)).result()
        return round(anyio.current_time())

    async with opened(ext) as h:
        handles = await h.start_all({"slow": work(100), "a": work(1, "b"), "b": work(1)})
        assert [await each.result() for each in handles] == [100, 2, 2]


async def test_a_cycle_through_the_lookup_of_an_aborted_call_is_refused(
    opened, ext, autojump_clock
):
    one = Limit(1)

    @ext.tool(limit=one)
    async def charge() -> str:
        await anyio.sleep_forever()

    @charge.reconcile(after=1)
    async def find(ctx, call) -> str:
        return "paid"

    @ext.tool(replay="safe", exclusive=lambda args: "key")
    async def order(ctx: Context, pays: bool) -> None:
        if pays:
            await ctx.start(charge(), timeout=2).outcome()

    @ext.tool(replay="safe", limit=one)
    async def audit(ctx: Context) -> str:
        return (await ctx.start(order(False)).outcome()).message

    async with opened(ext) as h:
        paying = await h.start(order(True), id="o")
        with anyio.fail_after(60):
            assert "never end: " in await (await h.start(audit(), at=1)).result()
            await paying.result()
        assert h.record("o/1").effect == "certain"


async def test_a_runner_with_a_cycle_is_not_idle(opened, ext):
    @ext.tool(replay="safe", exclusive=lambda args: args.account)
    async def pay(ctx: Context, account: str, to: str = "") -> None:
        if to:
            await ctx.call(pay(to))

    async with opened(ext) as h:
        await h.start_all([pay(str(n), str(n ^ 1)) for n in range(20)])
        await h.idle()
        assert h.live() == []
        assert len(h.list(status="completed", roots=True)) == 10


async def test_waits_for_ones_own_work_cause_no_search(opened, ext, nap, searches, autojump_clock):
    @ext.task
    class Parent(Task[int]):
        @phase
        async def go(self, ctx: Context):
            await ctx.call(nap(1))
            await ctx.first([ctx.start(nap(1)), ctx.start(nap(2))])
            return Join([ctx.start(nap(1)), ctx.start(nap(2), background=True)], self.joined)

        @phase
        async def joined(self, ctx: Context, outcomes):
            return Done(len(outcomes))

    async with opened(ext) as h:
        assert await h.call(Parent()) == 2
    assert searches == []


async def test_a_chain_of_joins_is_searched_a_few_times_only(
    opened, ext, nap, joiner, searches, autojump_clock
):
    async with opened(ext, sync="normal") as h:
        last = await h.start(nap(60))
        for _ in range(300):
            last = await h.start(joiner([last]))
        assert await last.result() == ["completed"]
    assert 300 < sum(search.cost for search in searches) < 10 * 300


async def test_a_cycle_through_the_threads_gets_one_more_and_no_more_of_any_limit(
    opened, ext, monkeypatch
):
    monkeypatch.setattr(gates, "_THREADS_BUSY_MAX", 1)
    monkeypatch.setattr(gates, "_THREADS_WAITING_MAX", 0)
    one, go, done, seen = Limit(1), threading.Event(), anyio.Event(), []

    @ext.tool(exclusive=lambda args: "key", limit=one)
    def first() -> None:
        seen.append(done.is_set())

    @ext.tool(exclusive=lambda args: "key")
    async def second() -> None: ...

    @ext.tool
    def busy(ctx: Context) -> None:
        go.wait()
        ctx.call_blocking(second())

    @ext.tool(limit=one)
    async def holder() -> None:
        go.set()
        while not h.record("busy/1"):
            await anyio.sleep(0.001)
        h._runner.deadlocks.look_now()
        await h.append("turns", 0)
        done.set()

    async with opened(ext) as h:
        handles = await h.start_all({"busy": busy(), "first": first(), "holder": holder()})
        for handle in handles:
            await handle.result()
        events = [(each.task, each.kind) for each in h.journal.events()]
    assert seen == [True]
    assert events.index(("holder", "ended")) < events.index(("first", "began"))
