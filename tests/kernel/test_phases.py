"""Phases and the steps between them: Next, Sleep and Join. Signals have their own module."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import anyio
import pytest

from harness import (
    Context,
    Done,
    Failed,
    Handle,
    Join,
    Next,
    Outcome,
    Receive,
    Signal,
    Sleep,
    Task,
    phase,
)

HOUR = 3600


class Go(Signal):
    pass


async def test_a_phase_reruns_from_its_top_on_the_last_stored_fields(ending, opened, ext, log):
    @ext.task
    class Trip(Task[list[str]]):
        stops: list[str] = []

        @phase
        async def leave(self, ctx):
            log.append("leave")
            self.stops.append("home")
            return Next(self.arrive)

        @phase
        async def arrive(self, ctx):
            self.stops.append(f"restarted: {ctx.restarted}")
            await log.stall_once("arrive")
            return Next(self.rest)

        @phase
        async def rest(self, ctx):
            return Done([*self.stops, f"restarted: {ctx.restarted}", f"attempt {ctx.attempt}"])

    trip = Trip()
    async with ending(ext) as h:
        await h.start(trip, id="t")
        await log.reaches("arrive")
    async with opened(ext) as h:
        stops = await h.call(trip, id="t")
    assert stops == ["home", "restarted: True", "restarted: False", "attempt 1"]
    assert (log, trip.stops) == (["leave", "arrive", "arrive"], [])


async def test_the_next_phase_sees_fields_as_a_replay_would(opened, ext):
    @ext.task
    class Aliased(Task[list[int]]):
        left: list[int] = []
        right: list[int] = []

        @phase
        async def share(self, ctx):
            self.left = self.right = [1]
            return Next(self.change)

        @phase
        async def change(self, ctx):
            self.left.append(2)
            return Done(self.right)

    async with opened(ext) as h:
        assert await h.call(Aliased()) == [1]


async def test_a_field_that_cannot_be_stored_fails_the_task_and_is_named(opened, ext, log):
    @ext.task
    class Average(Task[None]):
        mean: float = 1.0

        @phase
        async def compute(self, ctx):
            self.mean = math.nan
            return Next(self.compute)

        async def abort(self, ctx, reason):
            log.append((reason, self.mean))

    async with opened(ext) as h:
        with pytest.raises(Failed, match=r"fields of Average.*\$\.mean"):
            await h.call(Average())
    assert log == [("failed", 1.0)]


WRONG_STEPS = {
    "no step": (lambda self: None, "Done"),
    "a bare value": (lambda self: 5, "Done"),
    "a result of another type": (lambda self: Done("five"), "result of Wrong"),
    "not a phase": (lambda self: Next(self.helper), "helper"),
    "a phase that needs a signal": (lambda self: Next(self.got), "got"),
    "a phase that takes no signal": (lambda self: Receive(Go, then=self.run), "run"),
    "not a signal": (lambda self: Receive(int, then=self.got), "Signal"),
    "a time with no zone": (lambda self: Sleep(datetime(2030, 1, 1), then=self.run), "zone"),
    "not a duration": (lambda self: Sleep("1h", then=self.run), "1h"),
    "not a handle": (lambda self: Join(["a"], then=self.got), "[Hh]andle"),
    "not a policy": (lambda self: Join([], then=self.got, policy="some"), "fail_fast"),
}


@pytest.mark.parametrize("mistake", WRONG_STEPS)
async def test_a_wrong_step_fails_the_task_with_the_cause(opened, ext, mistake):
    step, named = WRONG_STEPS[mistake]

    @ext.task
    class Wrong(Task[int]):
        @phase
        async def run(self, ctx):
            return step(self)

        @phase
        async def got(self, ctx, go: Go): ...

        async def helper(self, ctx): ...

    async with opened(ext) as h:
        with pytest.raises(Failed, match=named):
            await h.call(Wrong())


@pytest.mark.parametrize("form", ["seconds", "timedelta", "datetime", "ctx.sleep"])
async def test_a_sleep_keeps_its_time_through_a_restart(ending, opened, ext, autojump_clock, form):
    @ext.task
    class Nap(Task[None]):
        @phase
        async def doze(self, ctx):
            if form == "ctx.sleep":
                await ctx.sleep(HOUR)
                return Done()
            now = datetime.fromtimestamp(ctx.harness.now_ms() / 1000, UTC)
            hour = timedelta(hours=1)
            return Sleep({"seconds": HOUR, "timedelta": hour}.get(form, now + hour), then=self.wake)

        @phase
        async def wake(self, ctx):
            return Done()

    async with ending(ext) as h:
        await h.start(Nap(), id="n")
        await h.idle()
        assert h.next_due_ms() == pytest.approx(h.now_ms() + HOUR * 1000, abs=100)
    await anyio.sleep(HOUR / 2)
    async with opened(ext) as h:
        await h.call(Nap(), id="n")
    assert anyio.current_time() == pytest.approx(HOUR, abs=1)


async def test_order_holds_and_each_sleep_fires_once_when_the_wall_clock_jumps(opened, ext, log):
    @ext.task
    class Alarm(Task[None]):
        hours: int

        @phase
        async def set(self, ctx):
            return Sleep(self.hours * HOUR, then=self.ring)

        @phase
        async def ring(self, ctx):
            log.append(self.hours)
            return Done()

    skew = 0
    async with opened(ext, clock=lambda: 2e9 + skew) as h:
        alarms = await h.start_all([Alarm(hours) for hours in (1, 2, 3, 48)])
        await h.idle()
        skew = -24 * HOUR
        await h.call(Alarm(0), id="in the past")
        await h.idle()
        assert log == [0]
        assert h.list(limit=1)[0].id == "in the past"

        # As after a suspend: the wall clock has moved on, and the event loop's has not.
        skew = 24 * HOUR
        for alarm in alarms[:3]:
            await alarm.result()
        assert h.record(alarms[3]).status == "waiting"
        skew = 48 * HOUR
        await alarms[3].result()
        ends = [event.task for event in h.journal.events() if event.kind == "ended"]
    assert sorted(log) == [0, 1, 2, 3, 48]
    assert (ends[0], ends[-1]) == ("in the past", alarms[3].id)


@pytest.fixture
def race(ext, log):
    """A task that joins runners, each given as (seconds, succeeds)."""

    @ext.tool(replay="safe")
    async def runner(ctx: Context, seconds: int, succeeds: bool) -> Decimal:
        await ctx.sleep(seconds)
        if not succeeds:
            raise RuntimeError("fell")
        return Decimal(seconds)

    @runner.on_abort
    async def walk_off(ctx, call, reason):
        await ctx.sleep(100)
        log.append(f"{call.args['seconds']}: {reason}")

    @ext.task
    class Race(Task[list[str]]):
        policy: str
        runners: list[tuple[int, bool]]

        @phase
        async def start(self, ctx):
            handles = [ctx.start(runner(*each)) for each in self.runners]
            return Join(handles, then=self.judge, policy=self.policy)

        @phase
        async def judge(self, ctx, outcomes: Sequence[Outcome[Decimal]]):
            log.append("judged")
            return Done([each.code or repr(each.value) for each in outcomes])

    return Race


@pytest.mark.parametrize(
    ("policy", "runners", "results", "cleaned"),
    [
        ("all", [(3, True), (2, False), (1, True)], ["Decimal('3')", "error", "Decimal('1')"], 1),
        ("any", [(900, True), (1, False), (200, True)], ["aborted", "error", "Decimal('200')"], 2),
        ("any", [(2, False), (1, False)], ["error", "error"], 2),
        (
            "fail_fast",
            [(900, True), (2, False), (1, True)],
            ["aborted", "error", "Decimal('1')"],
            2,
        ),
        ("fail_fast", [(2, True), (1, True)], ["Decimal('2')", "Decimal('1')"], 0),
        ("all", [], [], 0),
        ("any", [], [], 0),
    ],
)
async def test_a_join_gives_outcomes_in_order_once_the_rest_have_been_cleaned_up(
    opened, ext, log, race, autojump_clock, policy, runners, results, cleaned
):
    async with opened(ext) as h:
        assert await h.call(race(policy, runners)) == results
    assert log.index("judged") == cleaned == len(log) - 1
    assert anyio.current_time() < 900


async def test_a_joins_decision_survives_a_restart(ending, opened, ext, log, race, autojump_clock):
    work = race("any", [(60, True), (1, True)])
    async with ending(ext) as h:
        await h.start(work, id="r")
        await anyio.sleep(50)
    await anyio.sleep(HOUR)
    async with opened(ext) as h:
        assert await h.call(work, id="r") == ["aborted", "Decimal('1')"]
    assert log == ["60: leftover", "judged"]


async def test_a_handle_in_a_field_works_after_a_restart(ending, opened, ext, log):
    @ext.tool(replay="safe")
    async def quote() -> Decimal:
        await log.stall_once("quote")
        return Decimal("9.90")

    @ext.task
    class Order(Task[Decimal]):
        pending: Handle[Decimal] | None = None

        @phase
        async def request(self, ctx):
            self.pending = ctx.start(quote())
            return Receive(Go, then=self.collect)

        @phase
        async def collect(self, ctx, go: Go):
            return Done(await self.pending.result())

    async with ending(ext) as h:
        await h.start(Order(), id="o")
        await log.reaches("quote")
    async with opened(ext) as h:
        await h.send("o", Go())
        assert await h.call(Order(), id="o") == Decimal("9.90")


@pytest.mark.parametrize("parked", [True, False])
async def test_two_tasks_that_wait_for_each_other_are_refused(opened, ext, log, parked):
    @ext.task
    class Polite(Task[str]):
        other: str

        @phase
        async def wait(self, ctx):
            other = await ctx.harness.handle(self.other)
            if parked:
                return Join([other], then=self.go)
            return await self.go(ctx, [await other.outcome()])

        @phase
        async def go(self, ctx, outcomes):
            return Done(outcomes[0].message)

    async with opened(ext) as h:
        handles = await h.start_all({"ann": Polite("bob"), "bob": Polite("ann")})
        outcomes = {(o := await each.outcome()).status: o for each in handles}
    assert outcomes["completed"].value == outcomes["failed"].message
    assert all(name in outcomes["failed"].message for name in ("ann", "bob"))


async def test_a_child_that_waits_for_its_owner_is_refused(opened, ext):
    @ext.tool(replay="safe")
    async def child(ctx: Context) -> None:
        await (await ctx.harness.handle(ctx.caller.id)).result()

    @ext.tool(replay="safe")
    async def owner(ctx: Context) -> None:
        await ctx.call(child())

    async with opened(ext) as h:
        with pytest.raises(Failed, match="wait"):
            await h.call(owner())


async def test_a_join_takes_a_generator_and_a_fault_in_a_step_fails_only_its_task(opened, ext):
    @ext.tool
    async def one() -> int:
        return 1

    class Trap:
        def __getattr__(self, name):
            raise KeyError(name)

    @ext.task
    class Sum(Task[int]):
        trapped: bool

        @phase
        async def start(self, ctx):
            return Join((ctx.start(one()) for _ in "ab"), Trap() if self.trapped else self.add)

        @phase
        async def add(self, ctx, outcomes):
            return Done(sum(outcome.value for outcome in outcomes))

    async with opened(ext) as h:
        with pytest.raises(Failed, match="KeyError"):
            await h.call(Sum(True))
        assert await h.call(Sum(False)) == 2
