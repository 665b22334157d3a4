"""Schedules, through restarts, deploys and clocks that are wrong."""

import random
from datetime import UTC, datetime, timedelta

import anyio
import msgspec
import pytest

from harness import (
    BadValue,
    Bounds,
    Call,
    Context,
    DefinitionError,
    Extension,
    HarnessError,
    NoEffect,
    Schedule,
    Signal,
)
from harness.rules import schedules
from tests.kernel.conftest import open_harness

MINUTE, HOUR, DAY, YEAR = 60, 3600, 86_400, 365 * 86_400


class Go(Signal):
    pass


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


class Wall:
    """A clock that goes with the event loop's, from where it was last set."""

    def __init__(self):
        self._start, self._since = utc("2030-01-01T00:10").timestamp(), None

    def __call__(self):
        if self._since is None:
            self._since = anyio.current_time()
        return self._start + anyio.current_time() - self._since

    def shift(self, seconds):
        self._start += seconds

    def set(self, text):
        self.shift(utc(text).timestamp() - self())


@pytest.fixture
def wall():
    return Wall()


@pytest.fixture
def app(log):
    """Makes an extension whose schedule `job` logs each time that it fires for."""

    def make(parks=False, **options):
        ext = Extension("app")

        @ext.tool(replay="safe")
        async def job(ctx: Context) -> None:
            log.append(ctx.metadata["scheduled_for"][5:16])
            if parks:
                await ctx.receive(Go)

        if options:
            ext.add(Schedule("job", job(), **options))
        return ext

    return make


def hours(*numbers, day="01-01"):
    return [f"{day}T{n:02}:00" for n in numbers]


def id_at(hour):
    return f"job@2030-01-01T{hour:02}:00:00Z"


async def test_each_firing_is_a_root_named_for_its_time(opened, ext, wall, autojump_clock):
    @ext.tool
    async def report(ctx: Context, local: str) -> list:
        return [local, ctx.metadata]

    options = {"zone": "Asia/Tokyo", "priority": 3, "timeout": 60, "metadata": {"team": "a"}}
    ext.add(Schedule("nightly", lambda at: report(str(at)), cron="30 2 * * *", **options))
    async with opened(ext, clock=wall) as h:
        assert h.next_due_ms() == utc("2030-01-01T17:30").timestamp() * 1000
        await anyio.sleep(2 * DAY)
        second, first = h.list()
        assert (first.id, second.id) == (
            "nightly@2030-01-01T17:30:00Z",
            "nightly@2030-01-02T17:30:00Z",
        )
        assert (first.priority, first.timeout_ms) == (3, 60_000)
        assert await (await h.handle(first.id)).result() == [
            "2030-01-02 02:30:00+09:00",
            {"team": "a", "schedule": "nightly", "scheduled_for": "2030-01-01T17:30:00Z"},
        ]
        await h.idle()
        assert h.live() == [] and await h.drain(1)


@pytest.mark.parametrize(
    ("start", "cron", "seconds", "fired"),
    [
        ("2030-03-30T12:00", "30 2 * * *", 2 * DAY, ["03-31T01:00", "04-01T00:30"]),
        ("2030-10-26T12:00", "30 2 * * *", 2 * DAY, ["10-27T00:30", "10-28T01:30"]),
        ("2030-10-26T23:50", "0 * * * *", 3 * HOUR, hours(0, 1, 2, day="10-27")),
    ],
)
async def test_the_missing_and_the_repeated_hour(
    opened, app, log, wall, autojump_clock, start, cron, seconds, fired
):
    wall.set(start)
    async with opened(app(cron=cron, zone="Europe/Berlin"), clock=wall):
        await anyio.sleep(seconds)
    assert log == fired


@pytest.mark.parametrize("down_at", ["2030-10-27T00:20", "2030-10-27T00:40"])
async def test_a_restart_in_the_repeated_hour_fires_once(
    opened, app, log, wall, autojump_clock, down_at
):
    ext = app(cron="30 2 * * *", zone="Europe/Berlin")
    wall.set("2030-10-27T00:10")
    async with opened(ext, clock=wall):
        await anyio.sleep(utc(down_at).timestamp() - wall())
    wall.set("2030-10-27T01:10")
    async with opened(ext, clock=wall):
        await anyio.sleep(2 * HOUR)
    assert log == ["10-27T00:30"]


@pytest.mark.parametrize(
    ("options", "caught_up"), [({}, [6]), ({"catch_up": 0}, []), ({"catch_up": 3}, [4, 5, 6])]
)
async def test_missed_firings(ending, opened, app, log, wall, autojump_clock, options, caught_up):
    ext = app(every=HOUR, **options)
    async with ending(ext, clock=wall):
        await anyio.sleep(HOUR)
    wall.shift(5 * HOUR)
    for _ in range(2):
        async with opened(ext, clock=wall) as h:
            await h.idle()
            assert log == hours(1, *caught_up)


async def test_a_short_restart_misses_nothing_even_with_no_catching_up(
    opened, app, log, wall, autojump_clock
):
    for now in ("2030-01-01T00:59:50", "2030-01-01T01:00:20"):
        wall.set(now)
        async with opened(app(every=HOUR, catch_up=0), clock=wall) as h:
            await h.idle()
    assert log == hours(1)


@pytest.mark.parametrize(
    ("overlap", "before", "after", "skipped"),
    [
        ("skip", [1], [1], 2),
        ("queue", [1], [1, 3], 0),
        ("replace", [1, 2, 3], [1, 2, 3], 0),
        ("allow", [1, 2, 3], [1, 2, 3], 0),
    ],
)
async def test_overlap(opened, app, log, wall, autojump_clock, overlap, before, after, skipped):
    ext = app(parks=True, every=HOUR, overlap=overlap)
    async with opened(ext, clock=wall) as h:
        await anyio.sleep(3 * HOUR)
        assert log == hours(*before)
    async with opened(ext, clock=wall) as h:
        unfinished = [record.id for record in h.live() if record.parent is None]
        assert unfinished == [*map(id_at, [3] if overlap == "replace" else before)]
        await h.send(id_at(1), Go())
        await h.idle()
        assert sorted(set(log)) == hours(*after)
        assert h.schedules()[0].skipped == skipped


async def test_a_catch_up_waits_for_the_firing_that_the_restart_cut_off(
    opened, app, log, wall, autojump_clock
):
    ext = app(parks=True, every=HOUR)
    async with opened(ext, clock=wall) as h:
        await anyio.sleep(HOUR)
    wall.shift(3 * HOUR)
    async with opened(ext, clock=wall) as h:
        await h.idle()
        assert set(log) == {*hours(1)}
        await h.send(id_at(1), Go())
        await h.idle()
        assert set(log) == {*hours(1, 4)}


@pytest.mark.parametrize(
    ("error", "fired"),
    [
        (YEAR, [1, 2, 3, 3, 4, 4, 5]),  # The second 3 and the first 4 are next year's.
        (-YEAR, [1, 2, 3, 4, 4, 5]),  # The first 4 is last year's.
        (-2 * HOUR, [1, 2, 3, 4, 5]),
    ],
)
async def test_a_run_with_a_wrong_clock_neither_stalls_nor_repeats(
    opened, app, log, wall, autojump_clock, error, fired
):
    for shift, seconds in ((0, 3 * HOUR), (error, 55 * MINUTE), (-error, HOUR)):
        wall.shift(shift)
        async with opened(app(every=HOUR), clock=wall) as h:
            await anyio.sleep(seconds)
            await h.prune(0)
    assert log == hours(*fired)


@pytest.mark.parametrize(("error", "fired"), [(YEAR, [1, 2, 3, 4]), (-YEAR, [1, 3, 4])])
async def test_nor_does_a_clock_that_is_wrong_just_as_a_firing_is_due(
    opened, app, log, wall, autojump_clock, error, fired
):
    async with opened(app(every=HOUR), clock=wall) as h:
        for shift, seconds in ((0, 109 * MINUTE), (error, 2 * MINUTE), (-error, 2 * HOUR)):
            wall.shift(shift)
            await anyio.sleep(seconds)
            await h.prune(0)
    assert log == hours(*fired)


async def test_a_clock_that_is_behind_drops_no_queued_firing(opened, app, wall, autojump_clock):
    ext = app(parks=True, every=HOUR, overlap="queue", catch_up=2)
    for shift, seconds in ((0, 2 * HOUR), (-YEAR, 1), (YEAR, 1)):
        wall.shift(shift)
        async with opened(ext, clock=wall):
            await anyio.sleep(seconds)
    async with opened(ext, clock=wall) as h:
        await h.send(id_at(1), Go())
        await h.idle()
        assert [record.id for record in h.list(roots=True)] == [id_at(2), id_at(1)]


async def test_a_time_that_fired_a_year_early_does_not_fire_again(
    opened, app, log, wall, autojump_clock
):
    ext = app(cron="0 0 * * *")
    for now, seconds in (("2030-01-01", 1), ("2031-06-02T12:00", 1), ("2030-01-01T01:00", 1)):
        wall.set(now)
        async with opened(ext, clock=wall) as h:
            await anyio.sleep(seconds)
            await h.prune(0)
    wall.set("2031-06-01T12:00")
    async with opened(ext, clock=wall):
        await anyio.sleep(2 * DAY)
    assert log == ["06-02T00:00", "06-01T00:00", "06-03T00:00"]


async def test_a_schedule_that_began_while_the_clock_was_ahead_goes_on(
    opened, app, log, wall, autojump_clock
):
    wall.shift(YEAR)
    async with opened(app(every=HOUR), clock=wall):
        wall.shift(-YEAR)
        await anyio.sleep(3 * HOUR)
    assert log[-2:] == hours(2, 3)


async def test_a_pause_outlasts_a_deploy_that_removes_it_and_the_rollback(
    opened, app, log, wall, autojump_clock
):
    async with opened(app(every=HOUR), clock=wall) as h:
        assert [await h.pause_schedule("job"), await h.pause_schedule("job")] == [True, False]
    for ext, status in ((app(), "undeclared"), (app(cron="0 * * * *"), "paused")):
        async with opened(ext, clock=wall) as h:
            await anyio.sleep(2 * HOUR)
            assert (h.schedules()[0].status, h.next_due_ms()) == (status, None)
    async with opened(ext, clock=wall) as h:
        assert await h.resume_schedule("job")
        await anyio.sleep(HOUR)
    assert log == hours(5)


async def test_removed_code_stops_firing_and_catches_up_when_it_is_back(
    opened, app, log, wall, autojump_clock
):
    async with opened(app(every=HOUR), clock=wall) as h:
        with pytest.raises(HarnessError, match="delete its declaration"):
            await h.remove_schedule("job")
        h.registry.install(app())
        await anyio.sleep(3 * HOUR)
        assert log == [] and h.next_due_ms() > h.now_ms()  # A worker with the code may come.
        with pytest.raises(HarnessError, match="no installed code declares"):
            await h.trigger("job")
        h.registry.install(app(every=HOUR))
        await h.idle()
        assert log == hours(3)
        h.registry.uninstall("app")
        assert [await h.remove_schedule("job"), await h.remove_schedule("job")] == [True, False]
        assert (h.schedules(), h.next_due_ms()) == ([], None)


@pytest.mark.parametrize(("down", "fired"), [(HOUR, ["01-01T02:00"]), (3 * HOUR, hours(3, 4))])
async def test_changed_times_count_from_the_deploy(
    opened, app, log, wall, autojump_clock, down, fired
):
    async with opened(app(cron="0 3 * * *"), clock=wall):
        wall.shift(down)
    async with opened(app(cron="0 * * * *"), clock=wall):
        await anyio.sleep(HOUR)
    assert log == fired


async def test_changed_times_lose_no_firing_that_was_queued_or_missed(
    opened, app, log, wall, autojump_clock
):
    options = {"overlap": "queue", "catch_up": 12}
    async with opened(app(parks=True, cron="0 6 * * *", **options), clock=wall):
        await anyio.sleep(DAY + 7 * HOUR)
        wall.shift(DAY)
    async with opened(app(cron="0 2 * * *", **options), clock=wall) as h:
        await anyio.sleep(DAY)
        assert h.schedules()[0].skipped == 0
    assert log == ["01-01T06:00", "01-01T06:00", "01-02T06:00", "01-03T06:00", "01-04T02:00"]


@pytest.mark.parametrize(
    ("old", "new", "down"),
    [
        ("UTC", "America/New_York", ("01-31T23:55", "02-01T00:05")),
        ("UTC", "America/New_York", ("01-31T12:00", "01-31T12:05")),
        ("America/New_York", "UTC", ("02-01T02:00", "02-01T02:05")),
        ("UTC", "Asia/Tokyo", ("01-31T12:00", "03-01T00:05")),
    ],
)
async def test_a_change_of_zone_bills_each_month_once(
    opened, log, wall, autojump_clock, old, new, down
):
    def release(zone):
        ext = Extension("app")

        @ext.tool
        async def bill(day: str) -> None:
            log.append(day)

        options = {"cron": "0 0 1 * *", "zone": zone, "overlap": "queue", "catch_up": 12}
        ext.add(Schedule("job", lambda at: bill(f"{at:%m-%d}"), **options))
        return ext

    wall.set(f"2030-{down[0]}")
    async with opened(release(old), clock=wall):
        wall.set(f"2030-{down[1]}")
    async with opened(release(new), clock=wall):
        await anyio.sleep(utc("2030-04-02T00:00").timestamp() - wall())
    assert log == ["02-01", "03-01", "04-01"]


async def test_the_time_of_a_firing_can_be_its_argument(opened, ext, log, wall, autojump_clock):
    @ext.tool
    async def bill(at: datetime) -> None:
        log.append(at.isoformat())

    ext.add(Schedule("job", lambda at: bill(at), cron="30 * * * *", zone="Europe/Berlin"))
    async with opened(ext, clock=wall) as h:
        await h.backfill("job", utc("2029-10-28T00:00"), utc("2029-10-28T02:00"))
        await h.idle()
    assert log == ["2029-10-28T02:30:00+02:00", "2029-10-28T02:30:00+01:00"]


@pytest.mark.parametrize(
    "broken",
    [lambda at: 1 / 0, lambda at: Call("bill", {"hour": "one"}), lambda at: Call("bil")],
    ids=["raises", "arguments", "name"],
)
async def test_a_retry_asks_the_mended_function_for_the_work(opened, wall, autojump_clock, broken):
    def release(work):
        ext = Extension("app")

        @ext.tool
        async def bill(hour: int) -> int:
            return hour

        ext.add(Schedule("job", work, every=HOUR))
        return ext

    async with opened(release(broken), clock=wall) as h:
        await anyio.sleep(HOUR)
        with pytest.raises(HarnessError, match="still gives no work"):
            await h.retry(id_at(1))
    mended = release(lambda at: Call("bill", {"hour": at.hour}))
    async with opened(mended, clock=wall) as h:
        assert await (await h.retry(id_at(1))).result() == 1
    async with opened(mended, clock=wall) as h:
        assert [(each.id, each.status) for each in h.list(name="bill")] == [(id_at(1), "completed")]


async def test_a_drain_leaves_the_next_firing_to_the_next_runner(
    opened, app, log, wall, autojump_clock
):
    async with opened(app(every=HOUR), clock=wall) as h:
        await h.drain(1)
        await anyio.sleep(HOUR)
        assert h.list() == []
    async with opened(app(every=HOUR), clock=wall) as h:
        await h.idle()
    assert log == hours(1)


async def test_a_host_adds_changes_and_removes_a_schedule(
    ending, opened, app, log, wall, autojump_clock
):
    async with ending(app(), clock=wall) as h:
        await h.add_schedule(Schedule("a/b", Call("job"), every=DAY))
        await h.add_schedule(Schedule("a/b", Call("job"), every=timedelta(hours=1)))
    async with opened(app(), clock=wall) as h:
        await anyio.sleep(2 * HOUR)
        assert h.record("a/b@2030-01-01T02:00:00Z").status == "completed"
        assert len([*h.journal.entries("@schedules")]) == 1
        await h.remove_schedule("a/b")
        await anyio.sleep(2 * HOUR)
    async with opened(app(), clock=wall) as h:
        assert (h.schedules(), log) == ([], hours(1, 2))


async def test_an_added_schedule_waits_for_its_missing_code(opened, app, log, wall, autojump_clock):
    async with opened(app(), clock=wall) as h:
        await h.add_schedule(Schedule("job", Call("job"), every=HOUR))
    async with opened(clock=wall) as h:
        await anyio.sleep(3 * HOUR)
        assert [(record.id, record.status) for record in h.list()] == [(id_at(1), "blocked")]
        h.registry.install(app())
        await h.idle()
    assert log == hours(1)


async def test_a_trigger_fires_now_and_keeps_to_the_overlap(opened, app, log, wall, autojump_clock):
    async with opened(app(parks=True, every=HOUR), clock=wall) as h:
        first = await h.trigger("job")
        with pytest.raises(HarnessError, match="is unfinished"):
            await h.trigger("job")
        await h.send(first, Go())
        await first.result()
        second = await h.trigger("job")
        assert (first.id, second.id) == ("job@2030-01-01T00:10:00Z+1", "job@2030-01-01T00:10:00Z+2")
        await anyio.sleep(HOUR)
        await h.send(second, Go())
        await h.idle()
    assert log == ["01-01T00:10", "01-01T00:10", "01-01T01:00"]


async def test_a_backfill_goes_in_turn_through_a_restart(
    ending, opened, app, log, wall, autojump_clock
):
    ext, span = app(parks=True, every=HOUR), (utc("2030-01-01T01:00"), utc("2030-01-01T03:00"))
    wall.shift(3 * HOUR)
    async with ending(ext, clock=wall) as h:
        assert await h.backfill("job", *span) == [id_at(1), id_at(2), id_at(3)]
        await anyio.sleep(HOUR)
    async with opened(ext, clock=wall) as h:
        for hour in (1, 4, 2, 3):
            await h.idle()
            assert [record.id for record in h.live() if record.parent is None] == [id_at(hour)]
            await h.send(id_at(hour), Go())
        await h.idle()
        assert await h.backfill("job", *span) == []


async def test_a_backfill_repeats_what_was_pruned_only_when_told_to(
    opened, app, log, wall, autojump_clock
):
    span = utc("2030-01-01T00:00"), utc("2030-01-01T02:00")
    async with opened(app(every=HOUR), clock=wall) as h:
        await anyio.sleep(2 * HOUR)
        key = (await h.handle(id_at(1))).idempotency_key
        await h.prune(0)
        with pytest.raises(BadValue, match="may have fired for 2 of these times"):
            await h.backfill("job", *span)
        await h.backfill("job", *span, repeat_pruned=True)
        await h.idle()
        assert (await h.handle(id_at(1))).idempotency_key == key
    assert log == hours(1, 2, 0, 1, 2)


async def test_a_pause_calls_off_a_backfill(opened, app, log, wall, autojump_clock):
    async with opened(app(parks=True, every=HOUR), clock=wall) as h:
        first, *_ = await h.backfill("job", utc("2029-12-31T20:00"), utc("2030-01-01"))
        await h.pause_schedule("job")
        await h.send(first, Go())
        await anyio.sleep(HOUR)
    assert log == ["12-31T20:00"]


async def test_a_restored_backup_suspects_what_the_original_may_have_fired(
    opened, ext, log, wall, autojump_clock, tmp_path
):
    @ext.tool
    async def bill(ctx: Context) -> None:
        log.append(ctx.idempotency_key)

    @bill.reconcile
    async def find(ctx, call):
        if ctx.idempotency_key not in log:
            raise NoEffect

    @ext.tool
    async def mail() -> None: ...

    ext.add(Schedule("bill", bill(), every=HOUR, catch_up=5))
    ext.add(Schedule("mail", mail(), every=HOUR))
    async with opened(ext, clock=wall) as h:
        await h.backup(tmp_path / "backup.db")
        await anyio.sleep(2 * HOUR)
        await h.backfill("bill", *(long_ago := [utc("2020-01-01T00:00")] * 2))
        await h.idle()
    wall.shift(HOUR)
    async with open_harness(tmp_path / "backup.db", ext, clock=wall, paused=True) as h:
        await h.restore()
        await h.resume()
        await anyio.sleep(HOUR)
        (again,) = await h.backfill("bill", *long_ago)
        await anyio.sleep(60)
        assert h.record(again).status == "completed"
        assert len(log) == len(set(log)) == 5
        assert [record.in_doubt for record in h.list(name="mail")] == [False, True]


async def test_a_function_that_raises_fails_that_firing_alone(
    opened, app, log, wall, autojump_clock
):
    ext = app()
    ext.add(Schedule("job", lambda at: 1 / (at.hour - 1) and Call("job"), every=HOUR))
    async with opened(ext, clock=wall) as h:
        await anyio.sleep(2 * HOUR)
        assert "ZeroDivisionError" in h.record(id_at(1)).ending.message
    assert log == hours(2)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"cron": "61 * * * *"}, r"'61 \* \* \* \*'.*minute"),
        ({"cron": "0 0 31 2 *"}, "day-of-month"),
        ({"cron": "0 0 */31 2 MON#5"}, "no date fits"),
        ({"cron": "0 30 2 * * *"}, "five fields"),
        ({"cron": "@daily"}, "five fields"),
        ({"cron": "* * * * *", "zone": "Europe/Atlantis"}, "Europe/Atlantis"),
        ({"cron": "* * * * *", "zone": "Europe"}, "no time zone"),
        ({"cron": "* * * * *", "zone": ""}, "no time zone"),
        ({"cron": "* * * * *", "zone": 2}, "no time zone"),
        ({"cron": "* * * * *", "every": 1}, "either"),
        ({}, "either"),
        ({"every": 0}, "`every`"),
        ({"every": "1h"}, "`every`"),
        ({"every": DAY, "zone": "Europe/Berlin"}, "no `zone`"),
        ({"every": 1, "overlap": True}, "`overlap`"),
        ({"every": 1, "catch_up": True}, "`catch_up`"),
        ({"every": 1, "priority": "high"}, "`priority`"),
        ({"every": 1, "metadata": {"a": object()}}, "object"),
    ],
)
def test_bad_options_are_named_at_the_declaration(options, named):
    with pytest.raises(DefinitionError, match=f"the schedule 'job': .*{named}"):
        Schedule("job", Call("job"), **options)


def test_what_is_not_work_is_refused_at_the_declaration(ext):
    @ext.tool
    async def report(days: int) -> None: ...

    for work in (report, report.fn, lambda: report(1), "report", report("many")):
        with pytest.raises(DefinitionError, match=r"not work|days"):
            Schedule("job", work, every=1)
    ext.add(Schedule("job", report(1), every=1))
    with pytest.raises(DefinitionError, match="already has a schedule"):
        ext.add(Schedule("job", report(2), every=1))


async def test_bad_orders_change_nothing(opened, app, wall, autojump_clock):
    ext, other, now = app(every=HOUR), Extension("other"), utc("2030-01-01")
    other.add(Schedule("job", Call("job"), every=1))
    big = {"text": "x" * 1000}
    async with opened(ext, clock=wall, bounds=Bounds(value_bytes_max=1000)) as h:
        before = h.schedules()
        for order, named in (
            (h.add_schedule(Schedule("job", Call("job"), every=1)), "declares"),
            (h.add_schedule(Schedule("new", Call("jop"), every=1)), "jop"),
            (h.add_schedule(Schedule("new", lambda at: Call("job"), every=1)), "a function"),
            (
                h.add_schedule(Schedule("new", Call("job"), every=1, metadata=big)),
                "value_bytes_max",
            ),
            (h.pause_schedule("jop"), "no schedule 'jop'"),
            (h.backfill("job", now + timedelta(1), now + timedelta(2)), "past time"),
            (h.backfill("job", now - timedelta(9999), now), "more than 1,000"),
            (h.backfill("job", now.replace(tzinfo=None), now), "no time zone"),
            (h.backfill("job", now.date(), now), "two datetimes"),
        ):
            with pytest.raises(HarnessError, match=named):
                await order
        with pytest.raises(DefinitionError, match="both have a schedule"):
            h.registry.install(other)
        assert h.schedules() == before


@pytest.mark.parametrize("seed", range(20))
def test_however_the_clock_leaps_no_time_fires_twice_and_the_state_stays_small(seed):
    chance, fired = random.Random(seed), []
    times = {"every": HOUR} if seed % 2 else {"cron": "30 1-3 * * *", "zone": "Europe/Berlin"}
    settings = Schedule("job", Call("job"), catch_up=seed % 3, **times).settings
    true_ms = round(utc("2030-10-20").timestamp() * 1000)
    state = schedules.first("job", settings, None, "salt", 0, true_ms)

    def live_until(now_ms):
        nonlocal state
        if schedules.needs_look(state, now_ms):
            state = schedules.look(state, False, now_ms)
        while (at_ms := schedules.next_in_turn(state, now_ms)) is not None:
            state = schedules.fire(state, at_ms, now_ms)
            fired.append(at_ms)

    for _ in range(150):
        for _ in range(chance.choice([1, 1, 4])):
            true_ms = next(settings.timetable.after(true_ms))
        live_until(true_ms)
        assert fired[-1] == true_ms
        if chance.random() < 0.05:
            live_until(true_ms + 1000 * chance.choice([YEAR, -YEAR, -DAY, -1]))
            live_until(true_ms + 1)
    assert len(fired) == len(set(fired))
    assert len(msgspec.json.encode(state)) < 1000
