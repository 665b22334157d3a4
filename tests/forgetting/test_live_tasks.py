"""What a prune takes from a task that goes on, and what it must leave."""

import itertools
from contextlib import suppress

import pytest

from harness import (
    BadValue,
    Context,
    Done,
    Failed,
    Handle,
    HarnessError,
    Join,
    Next,
    Query,
    Receive,
    Signal,
    Task,
    phase,
)
from harness.runtime.host import pacing
from harness.testing import simulate
from tests.forgetting.traces import ids, traces

DAY = 86_400


class Go(Signal):
    how: str = ""


class Count(Query[int]):
    pass


@pytest.fixture
def app(ext, log):
    @ext.tool
    async def charge(what: str) -> str:
        log.append(what)
        assert what != "doubtful"
        return what

    @ext.task
    class Rounds(Task[str]):
        """Makes one call for each signal."""

        count: int = 0

        @phase
        async def wait(self, ctx):
            return Receive(Go | Count, then=self.round)

        @phase
        async def round(self, ctx, signal: Go | Count):
            self.count += 1
            if isinstance(signal, Count):
                ctx.reply(self.count)
            elif signal.how == "fail":
                assert ctx.restarted
                return Done("mended")
            else:
                key = signal.how if signal.how.startswith("key") else None
                with suppress(Failed):
                    await ctx.call(charge(signal.how), key=key)
            return Next(self.wait)

    ext.charge, ext.Rounds = charge, Rounds
    return ext


async def go(h, *hows, id="t"):
    for how in hows:
        await h.send(id, Go(how))
        await h.idle()


def rows(h):
    return len(ids(h)) + len(h.journal.events(0, 10**6)) + len(h.journal.signals(pending=False))


async def test_a_task_that_loops_does_not_grow_through_its_calls_signals_and_runs(opened, app):
    sizes = []
    for _ in range(4):
        async with opened(app) as h:
            await h.start(app.Rounds(), id="t")
            await go(h, "a", "b", "c")
            await h.request("t", Count())
            await h.idle()
            await h.prune(0)
            sizes.append(rows(h))
    assert len(set(sizes[1:])) == 1
    async with opened(app) as h:
        assert ids(h) == ["t", "t/12"]
        await go(h, "d")
        assert ids(h) == ["t", "t/12", "t/13"]


async def test_only_what_is_old_goes(opened, app, clock):
    async with opened(app, clock=clock) as h:
        await h.start(app.Rounds(), id="t")
        await go(h, "old", "old")
        clock.seconds += 2 * DAY
        await go(h, "young", "young")
        assert await h.prune(DAY) == 2
        assert ids(h) == ["t", "t/3", "t/4"]
        assert {event.at_ms for event in h.journal.history(h.record("t"))} == {h.now_ms()}
        assert [signal.value for signal in h.journal.signals_to("t")] == ['{"how":"young"}'] * 2


async def test_the_calls_of_the_phase_under_way_stay_for_its_rerun(opened, crashing, app, log):
    @app.task
    class Slow(Task[None]):
        @phase
        async def only(self, ctx):
            await ctx.map([app.charge("a"), app.charge("b")])
            await log.stall_once("here")
            return Done(None)

    async with crashing(app) as h:
        await h.start(Slow(), id="t")
        await log.reaches("here")
        assert await h.prune(0, keys=True) == 0
    async with opened(app) as h:
        await (await h.handle("t")).result()
    assert sorted(log) == ["a", "b", "here", "here"]


async def test_what_a_handler_looks_up_or_a_field_holds_stays(opened, app, log):
    async def undo(ctx):
        return [await ctx.child(2), await ctx.child("charge")]

    @app.task
    class Saga(Task[None]):
        child: Handle[str] | None = None
        count: int = 0

        @phase
        async def begin(self, ctx):
            self.child = ctx.start(app.charge("held"))
            await ctx.call(app.charge("second"))
            await ctx.call(app.charge("named"), key="charge")
            return Next(self.loop)

        @phase
        async def loop(self, ctx):
            self.count += 1
            await ctx.call(app.charge("poll"))
            await ctx.memo(f"memo-{self.count}", 1)
            return Next(self.loop) if self.count < 5 else Receive(Go, then=self.end)

        @phase
        async def end(self, ctx, signal: Go):
            return Done(None)

        async def abort(self, ctx, reason):
            log[:] = [await each.result() for each in (self.child, *await undo(ctx))]

    async with opened(app) as h:
        handle = await h.start(Saga(), id="t")
        await h.idle()
    async with opened(paused=True) as h:  # With no code, there's no telling what the handler needs.
        assert await h.prune(0, keys=True) == 0
    async with opened(app) as h:
        assert await h.prune(0) == 5
        assert await h.prune(0, keys=True) == 4
        await h.abort("t")
        await (await h.handle(handle.id)).outcome()
    assert log == ["held", "second", "named"]


async def test_code_that_computes_the_positions_it_looks_up_keeps_them_all(opened, app):
    @app.task
    class Undoes(app.Rounds):
        async def abort(self, ctx, reason):
            for position in range(1, self.count + 1):
                await ctx.child(position)

    async with opened(app) as h:
        await h.start(Undoes(), id="t")
        await go(h, "a", "b", "c")
        assert await h.prune(0) == 0


async def test_a_pruned_position_is_never_taken_for_one_that_was_not_started(opened, app):
    @app.task
    class Hides(app.Rounds):
        async def abort(self, ctx, reason):
            look_up = ctx.child
            await look_up(1)

    async with opened(app) as h:
        handle = await h.start(Hides(), id="t")
        await go(h, "a", "b")
        await h.prune(0)
        await handle.abort()
        await handle.outcome()
        assert "t/1 has been pruned" in h.record("t").cleanup_error


async def test_joined_children_stay_until_their_outcomes_are_read(opened, app):
    @app.task
    class Parent(Task[list[str]]):
        @phase
        async def start(self, ctx):
            handles = [ctx.start(app.charge("a")), ctx.start(app.Rounds())]
            return Join(handles, then=self.end)

        @phase
        async def end(self, ctx, outcomes):
            return Done([each.value or each.status for each in outcomes])

    async with opened(app) as h:
        await h.start(Parent(), id="p")
        await h.idle()
        await go(h, "x", "y", "z", id="p/2")
        assert await h.prune(0) == 2
        assert ids(h) == ["p", "p/1", "p/2", "p/2/3"]


async def test_a_nested_task_that_was_pruned_while_paused_goes_on_under_its_owner(opened, app):
    @app.tool(replay="safe")
    async def outer(ctx: Context) -> str:
        return await ctx.call(app.Rounds())

    async with opened(app) as h:
        await h.start(outer(), id="o")
        await h.idle()
        await go(h, "a", "b", "c", id="o/1")
    async with opened(app, paused=True) as h:
        assert await h.prune(0) == 2
        await h.resume()
        await h.abort("o")
        await (await h.handle("o")).outcome()
        assert h.live() == []


async def test_what_a_young_failure_names_stays_for_its_retry(opened, app, clock):
    @app.tool(replay="safe")
    async def follow(ctx: Context, earlier: Handle[str]) -> str:
        assert ctx.restarted
        return await earlier.result()

    async with opened(app, clock=clock) as h:
        earlier = await h.start(app.charge("old"))
        await earlier.result()
        clock.seconds += 2 * DAY
        await (await h.start(follow(earlier), id="f")).outcome()
        assert await h.prune(DAY) == 0
        assert await (await h.retry("f")).result() == "old"


async def test_an_old_signal_keeps_what_it_names_only_if_its_own_work_stays(opened, app, clock):
    async with opened(app, clock=clock) as h:
        await h.call(app.charge("x"), id="named")
        for id, name in {"self": "self", "a": "b", "b": "a", "kept": "named"}.items():
            handle = await h.start(app.Rounds(), id=id)
            await h.send(id, Go("fail"))
            await handle.outcome()
            assert await h.send(id, Go(name)) == "kept"
        await h.start(app.Rounds(), id="live", metadata={"follows": "kept"})
        await h.idle()
        clock.seconds += 2 * DAY
        await h.prune(DAY)
        assert {*ids(h)} == {"named", "kept", "live"}


async def test_keys_are_remembered_and_their_values_are_not(opened, app, location):
    async with opened(app) as h:
        handle = await h.start(app.Rounds(), id="t")
        await h.send("t", Go("a private word"), key="webhook")
        assert await h.request("t", Count(), key="ask") == 2
        await go(h, "key-1", "last")
        await h.prune(0)
        await h.erase()
        assert traces(location, "a private word") == []
        assert await h.send("t", Go(), key="webhook") == "duplicate"
        assert await h.request("t", Count(), key="ask") == 2
        await go(h, "key-1")
        assert "from an earlier phase" in (await handle.outcome()).message


async def test_keys_are_forgotten_on_request(opened, app):
    async with opened(app) as h:
        await h.start(app.Rounds(), id="t")
        await h.send("t", Go("a"), key="webhook")
        assert await h.request("t", Count(), key="ask") == 2
        await go(h, "key-1", "last")
        await h.prune(0, keys=True)
        assert (ids(h), h.journal.signals_to("t")) == (["t", "t/2"], [])
        assert await h.send("t", Go("a"), key="webhook") == "delivered"
        assert await h.request("t", Count(), key="ask") == 6


async def test_a_call_in_doubt_stays_until_it_is_settled(opened, app):
    async with opened(app) as h:
        await h.start(app.Rounds(), id="t")
        await go(h, "doubtful", "b", "c")
        assert await h.prune(0) == 1
        await h.settle("t/1", no_effect=True)
        assert await h.prune(0) == 1


async def test_a_failed_run_with_a_call_in_doubt_stays_until_that_is_settled(opened, app):
    async with opened(app) as h:
        await (await h.start(app.charge("doubtful"), id="c")).outcome()
        assert await h.prune(0) == 0
        await h.settle("c", no_effect=True)
        assert await h.prune(0) == 1


@pytest.mark.parametrize("nested", [False, True])
async def test_so_does_background_work_whose_starter_has_completed(opened, app, nested):
    @app.tool(replay="safe")
    async def invoice(ctx: Context) -> None:
        await ctx.call(app.charge("doubtful"))

    @app.tool(replay="safe")
    async def month(ctx: Context) -> None:
        ctx.start(invoice() if nested else app.charge("doubtful"), background=True)

    async with opened(app) as h:
        await h.call(month(), id="m")
        await h.idle()
        assert await h.prune(0) == 0
        await h.settle("m/1/1" if nested else "m/1", no_effect=True)
        assert await h.prune(0) == 2 + nested


async def test_a_retry_after_a_prune_repeats_nothing(opened, app, log):
    async with opened(app) as h:
        handle = await h.start(app.Rounds(), id="t")
        await go(h, "a", "b", "c")
        await h.prune(0)
        await go(h, "fail")
        assert (await handle.outcome()).status == "failed"
        assert await (await h.retry("t")).result() == "mended"
    assert log == ["a", "b", "c"]


async def test_a_retry_still_asks_what_a_handler_undid_of_pruned_calls(opened, app):
    @app.task
    class Undoes(app.Rounds):
        @phase
        async def wait(self, ctx):
            await ctx.sleep(0)  # So that the last child, which always stays, is not a call.
            return Receive(Go | Count, then=self.round)

        async def abort(self, ctx, reason): ...

    async with opened(app) as h:
        handle = await h.start(Undoes(), id="t")
        await go(h, "a")
        await h.prune(0)
        assert "charge" not in {record.name for record in h.list()}
        await go(h, "fail")
        await handle.outcome()
        with pytest.raises(HarnessError, match="say whether it undid that"):
            await h.retry("t")


async def test_old_entries_go_only_from_the_streams_that_are_named(opened, clock):
    names = "audit", "audits", "feed/a", "feed/b"
    async with opened(clock=clock) as h:
        for age in ("old", "young"):
            for name in names:
                await h.append(name, age)
            clock.seconds += DAY
        await h.prune(1.5 * DAY, streams=["audit", "feed/*"])
        assert [len([*h.journal.entries(name)]) for name in names] == [1, 2, 1, 1]
        for wrong in ("audit", ["@runs"], ["chat/ann"], [""]):
            with pytest.raises(BadValue):
                await h.prune(0, streams=wrong)


async def test_work_done_while_the_clock_was_behind_is_not_old(opened, app, clock):
    async with opened(app, clock=clock) as h:
        clock.seconds -= 365 * DAY
        await h.call(app.charge("young"))
        clock.seconds += 365 * DAY
        await h.append("later", 1)
        assert await h.prune(30 * DAY) == 0
        clock.seconds += 31 * DAY
        assert await h.prune(30 * DAY) == 1


async def test_a_prune_is_in_small_commits_however_large_the_tree(opened, app, monkeypatch):
    @app.tool(replay="safe")
    async def fan(ctx: Context) -> None:
        await ctx.map([app.charge("x" * 3000)] * 100)

    monkeypatch.setattr(pacing, "STEP", 100)
    async with opened(app, sync="normal") as h:
        await h.call(fan())
        counts = []
        h.on_commit.append(lambda _: counts.append(len(ids(h))))
        assert await h.prune(0) == 101
    assert max(a - b for a, b in itertools.pairwise([101, *counts])) <= 10


@pytest.mark.only_on("trio")
@pytest.mark.parametrize("mode", ["crash", "close"])
async def test_a_prune_can_be_cut_off_at_any_commit(app, tmp_path, log, monkeypatch, mode):
    monkeypatch.setattr(pacing, "STEP", 30)
    left = []
    for point in itertools.count(1):
        async with simulate(tmp_path / f"{point}.db") as sim:
            h = await sim.open(app)
            await h.start_all({"t": app.Rounds(), "failed": app.Rounds()})
            await go(h, "a", "b", "c")
            await go(h, "d", "e", "f", "g", "fail", id="failed")
            (last,), moments, life = h.journal.latest(), itertools.count(1), sim.life
            sim.at_moment = lambda _: next(moments) == point and life.stop(mode)  # noqa: B023
            with suppress(HarnessError):
                await h.prune(0)
            sim.at_moment = lambda _: None
            if not life.stopped_by:
                break
            await sim.until(lambda: sim.life is None)  # A close that raised would fail here.
            h = await sim.open(app)
            assert h.journal.latest(stream="@runs")[0].seq > last.seq
            left.append(sum(id.startswith("failed") for id in ids(h)))
            await go(h, "h")
            await h.prune(0)
            assert ids(h) == ["t", "t/4"]
            assert {event.task for event in h.journal.events()} == {"", "t/4"}
    assert point > 10
    assert [count for count, _ in itertools.groupby(left)] == [5, 0]  # It goes at one commit.
