"""Schedules and streams, from clients and the command line."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from harness import Call, Context, Extension, HarnessError, Schedule, Signal, blocking, connect

ext = Extension("reports")


class Go(Signal):
    pass


@ext.tool(replay="safe")
async def report(ctx: Context, team: str = "all") -> str:
    ctx.append("news", f"{team} \x1b[31m", live=True)
    return team


@ext.tool(replay="safe")
async def reports(ctx: Context) -> None:
    ctx.append("news", "first", live=True)
    await ctx.map([report("a"), report("b")])
    await ctx.flush()
    await ctx.receive(Go)
    ctx.append("news", "last", live=True)


ext.add(Schedule("leap", report(), cron="0 0 29 2 *", zone="Europe/Berlin"))


@pytest.fixture
def h():
    with blocking.open_harness("shop.db", ext) as h:
        yield h


def test_the_command_line_has_every_operation(cli, h):
    def schedule(verb, *args, **options):
        return cli("schedule", verb, "shop.db", *args, **options)

    schedule("add", "eu", "report", '{"team": "eu"}', "--cron", "0 0 29 2 *", "--catch-up", "2")
    assert schedule("pause", "eu") == "paused\n"
    assert h.handle(schedule("trigger", "eu").strip()).result() == "eu"
    ids = schedule(
        "backfill", "eu", "--since=2016-01-01T00:00Z", "--until=2020-12-31T00:00Z"
    ).split()
    assert ids == ["eu@2016-02-29T00:00:00Z", "eu@2020-02-29T00:00:00Z"]
    h.idle()
    assert f"paused  eu  0 0 29 2 * in UTC; starts report; last {ids[1]} (completed)" in (
        cli("inspect", "shop.db")
    )
    assert cli.json()["schedules"] == json.loads(schedule("list", "--json"))
    assert schedule("resume", "eu") + schedule("remove", "eu") == "resumed\nremoved\n"
    assert schedule("list").startswith("active  leap  0 0 29 2 * in Europe/Berlin; next at 20")
    for named, *args in (
        ("'0 25 * * *'", "add", "x", "report", "--cron", "0 25 * * *"),
        ("'reprot'", "add", "x", "reprot", "--every", "1h"),
        ("team", "add", "x", "report", '{"team": 1}', "--every", "1h"),
        ("no schedule 'eu'", "remove", "eu"),
        ("no schedule 'eu'", "pause", "eu"),
        ("its offset", "backfill", "leap", "--since", "2016-01-01"),
        ("past time", "backfill", "leap", "--since", "1d", "--until", "2d"),
    ):
        assert named in schedule(*args, status=1)


def test_a_clients_orders_wait_for_a_runner_and_come_before_its_catching_up():
    long_ago = datetime(2001, 1, 1, tzinfo=UTC).timestamp
    blocking.open_harness("shop.db", ext, clock=long_ago).close()
    with connect("shop.db") as client:
        client.pause_schedule("leap")
        client.add_schedule(Schedule("eu", report("eu"), cron="0 0 29 2 *"))
        triggered = client.trigger("eu")
        with pytest.raises(HarnessError, match="a function"):
            client.add_schedule(Schedule("x", lambda at: Call("report"), every=1))
        with blocking.open_harness("shop.db", ext) as h:
            assert triggered.reply().result() == "eu"
            assert [state.status for state in client.schedules()] == ["active", "paused"]
            assert len(h.list()) == 1


def test_a_client_reads_a_stream_from_before_its_writer_starts_to_its_end(cli):
    with connect("shop.db") as client:
        watcher = client.watch(0, stream="news", until=client.start(reports(), id="r"))
        with blocking.open_harness("shop.db", ext) as h:
            assert next(watcher).detail == '"first"'
            h.idle()
            shown = cli("inspect", "shop.db", "r")
            assert "2 done" in shown and '["news"]' in shown
            client.send("r", Go())
            assert [event.task for event in watcher] == ["r/1", "r/2", "r"]
    printed = cli("tail", "shop.db", "news", "--until", "r")
    assert printed == cli("tail", "shop.db", "news") and printed.isascii()
    assert printed.splitlines()[:2] == ['"first"', r'"a \u001b[31m"']
    assert "no work 'x'" in cli("tail", "shop.db", "news", "--until", "x", status=1)


def test_a_run_ends_although_a_schedule_is_installed(cli):
    assert cli("run", "shop.db", f"{__name__}:report", '{"team": "eu"}', "-q") == '"eu"\n'
    assert cli.json()["schedule_counts"] == {"active": 1}


def test_the_preview_of_a_restart_names_the_firing_that_it_then_starts(cli):
    long_ago = datetime(2001, 1, 1, tzinfo=UTC).timestamp
    blocking.open_harness("shop.db", ext, clock=long_ago).close()
    (fate,) = cli.json("--if-restarted")["schedules"]
    shown = cli("inspect", "shop.db", "--if-restarted")
    assert f"fires  {fate['firings'][0]}" in shown and "nothing to do" not in shown
    (dropped,) = cli.json("--app", "tests.cli.shop")["schedules"]
    assert (dropped["schedule"]["status"], dropped["firings"]) == ("undeclared", [])
    assert cli.json("--app", __name__)["schedules"] == [fate]
    with blocking.open_harness("shop.db", ext) as h:
        assert [record.id for record in h.list()] == fate["firings"]
        assert h.schedules()[0].next_ms == fate["schedule"]["next_ms"]


def test_the_page_lists_the_schedules_as_text(cli, h):
    h.add_schedule(Schedule("<script>", report(), cron="0 0 29 2 *"))
    cli("inspect", "shop.db", "--html", "page.html")
    page = Path("page.html").read_text()
    assert "<b>leap</b> 0 0 29 2 * in Europe/Berlin; next at" in page
    assert "<b>&lt;script&gt;</b>" in page
