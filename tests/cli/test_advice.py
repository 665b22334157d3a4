"""What `inspect` says to do next is right: each story pastes the command that it gives."""

import gzip
import shlex
from pathlib import Path

import pytest

from harness import Context, Extension, Signal
from harness.blocking import open_harness
from tests.cli import billing as app
from tests.cli.billing import billing, charges, faults
from tests.cli.conftest import read_until
from tests.docs.pages import ROOT


@pytest.fixture(autouse=True)
def forget():
    charges.clear()
    faults.clear()


@pytest.fixture
def h():
    with open_harness("shop.db", billing) as opened:
        yield opened


def needs(cli):
    return [(item["need"], item["work"]["id"]) for item in cli.json()["attention"]]


def advised(cli, words, **placeholders):
    """The one command on the first screen that has these words."""
    (line,) = [each for each in cli("inspect", "shop.db").splitlines() if words in each]
    return [placeholders.get(word, word) for word in shlex.split(line.partition(": harness ")[2])]


def fail(h, work, fault, id="o"):
    faults.add(fault)
    h.start(work, id=id)
    h.idle()
    faults.clear()


@pytest.mark.parametrize("id", ["o", "-o; it's"])
@pytest.mark.parametrize(("flag", "times"), [("--result", 1), ("--no-effect", 2)])
def test_a_retry_is_advised_only_once_the_doubt_is_settled(cli, h, id, flag, times):
    fail(h, app.order(), "reply lost", id)
    screen = cli("inspect", "shop.db")
    assert needs(cli) == [("in_doubt", f"{id}/charge"), ("failed", id)]
    assert "harness retry" not in screen and f"before a retry, settle {id}/charge" in screen
    assert h.handle(f"{id}/charge").idempotency_key in screen
    assert f"{id}/charge" in cli(*advised(cli, "before a retry"))
    assert "isn't JSON" in cli(*advised(cli, "--result"), status=1)
    assert "str" in cli(*advised(cli, "--result", JSON="450"), status=1)

    assert cli(*advised(cli, flag, JSON='"ch_450"')) == "settled\n"
    assert needs(cli) == [("failed", id)]
    (call,) = cli.json("--name", "charge")["work"]
    assert (call["doubt"], call["exception"]) == ("settled", "TimeoutError")
    cli(*advised(cli, "harness retry"))
    assert (h.handle(id).result(), charges, needs(cli)) == ("ch_450", [450] * times, [])
    assert "reopened once" in cli("inspect", "shop.db")


def test_a_held_call_goes_on_when_it_is_settled(cli, h):
    fail(h, app.order("held_charge"), "reply lost")
    assert needs(cli) == [("in_doubt", "o/charge")]
    assert cli.json("o/charge")["work"]["doubt"] == "held"
    assert "use `settle`" in cli("release", "shop.db", "o/charge", status=1)
    preview = cli("inspect", "shop.db", "--app", "tests.cli.billing")  # The code isn't at fault.
    assert "harness settle shop.db o/charge --no-effect" in preview
    cli("inspect", "shop.db", "--html", "page.html")
    assert "harness settle shop.db o/charge --no-effect" in Path("page.html").read_text()
    cli(*advised(cli, "--result", JSON='"found"'))
    assert (h.handle("o").result(), charges) == ("found", [450])
    assert "not in doubt" in cli("settle", "shop.db", "o/charge", "--no-effect", status=1)


def test_a_call_that_is_being_reconciled_needs_nobody_yet(cli, h):
    fail(h, app.sought_charge(1), "reply lost")
    assert needs(cli) == [] and cli.json("o")["work"]["doubt"] == "reconciling"
    assert "try 1 failed with ConnectionError" in cli("inspect", "shop.db")
    assert cli.json("--if-restarted")["counts"] == {"settle": 1}


def test_a_root_call_that_took_effect_needs_nothing_more(cli, h):
    fail(h, app.charge(1), "reply lost")
    assert needs(cli) == [("in_doubt", "o")]
    cli(*advised(cli, "--result", JSON='"found"'))
    assert needs(cli) == [] and cli.json("o")["record"]["result"] == "found"


def test_errors_that_a_caller_handled_do_not_hide_one_that_it_did_not(cli, h, monkeypatch):
    fail(h, app.order(), "reply lost")
    fail(h, app.shrug(600), "reply lost", "shrug")
    assert needs(cli) == [("in_doubt", "o/charge"), ("failed", "o")]
    assert cli.json()["handled_doubts"] == 600
    assert cli(*advised(cli, "callers handled"), "--all").count("IN DOUBT") == 601
    assert "harness settle shop.db shrug/7 --no-effect" in cli("inspect", "shop.db", "shrug/7")
    monkeypatch.setattr("harness.cli.views.UNSUCCESSFUL_SCANNED", 100)
    assert needs(cli) == [("failed", "o")] and not cli.json()["scanned_all"]


@pytest.mark.parametrize("tool", ["sought_once", "sought_or_held"])
def test_a_retry_is_offered_where_reconcile_would_look_first(cli, h, tool):
    fail(h, app.order(tool), "reply lost")
    faults.add("search is back")
    cli(*advised(cli, "look again"))
    assert (h.handle("o").result(), charges) == ("found", [450])


def test_starting_over_is_not_offered_while_any_call_is_in_doubt(cli, h):
    faults.add("reply lost")
    fail(h, app.shrug_and_fail(), "bug")
    screen = cli("inspect", "shop.db")
    assert "harness retry" not in screen and "settle o/1/1" in screen


@pytest.mark.parametrize(("flag", "last"), [("--repeat-comp", [450]), ("--reuse-comp", [])])
def test_after_an_abort_handler_both_answers_are_offered(cli, h, flag, last):
    fail(h, app.refunded(), "bug")
    assert "With --repeat-compensated the" in cli("retry", "shop.db", "o", status=1)
    cli(*advised(cli, flag))
    assert (h.handle("o").result(), charges) == ("ch_450", [450, -450, *last])


def test_a_retry_that_is_blocked_by_an_earlier_effect_is_shown_once(cli, h):
    fail(h, app.order(), "bug")
    faults.add("moved")
    cli("retry", "shop.db", "o")
    h.idle()
    assert needs(cli) == [("blocked", "o")] and charges == [450]
    assert "again with --ignore-unaccounted" in cli.json("o")["work"]["reason"]
    assert "o/tip --ignore" not in cli("inspect", "shop.db", "--if-restarted")
    cli(*advised(cli, "only if the new call"))
    assert (h.handle("o").result(), charges) == ("ch_450", [450, 1])


@pytest.mark.parametrize("loop", [[], ["--asyncio"]])
@pytest.mark.parametrize(("change", "status"), [("reordered", 0), ("moved", 1)])
def test_run_waits_through_a_block_only_if_it_may_pass(cli, loop, change, status):
    run = "run", "shop.db", "tests.cli.billing:order", "--id", "o", *loop
    faults.add("bug")
    cli(*run, status=1)
    faults.symmetric_difference_update({"bug", change})
    cli("retry", "shop.db", "o")
    said = cli(*run, status=status)
    assert "--ignore-unaccounted" in said if status else said == '"ch_450"\n'
    assert "blocked" in [event["kind"] for event in cli.json("o")["record"]["history"]]


def test_run_tells_of_a_held_call_and_waits_for_it(cli, spawn):
    with open_harness("shop.db", billing) as h:
        fail(h, app.order("held_charge"), "reply lost")
    target = f"{app.__file__}:order", '{"tool": "held_charge"}'
    running = spawn("run", "shop.db", *target, "--id", "o", "--quiet")
    read_until(running.stderr, "harness settle shop.db o/charge --result")
    cli("settle", "shop.db", "o/charge", "--result", '"found"')
    assert (running.stdout.read(), running.wait()) == ('"found"\n', 0)


def test_run_prints_a_result_as_its_type_shows_it(cli):
    assert cli("run", "shop.db", "tests.cli.billing:card") == '{"lastDigits": "4242"}\n'


def test_a_rerun_that_asks_for_other_work_can_be_given_up(cli):
    with open_harness("shop.db", billing) as h:
        fail(h, app.wait_for_post(), "none")
    faults.add("other call")
    with open_harness("shop.db", billing) as h:
        h.idle()
        assert cli.json()["attention"][0]["work"]["blocked_by"] == "rerun"
        cli(*advised(cli, "give it up"))
        assert (h.handle("o").outcome().status, charges) == ("aborted", [1])


def test_a_handler_whose_code_is_gone_can_be_given_up(cli):
    old = Extension("old")

    @old.tool(replay="safe")
    async def book(ctx: Context) -> None:
        await ctx.sleep(3600)

    @book.on_abort
    async def cancel(ctx, call, reason): ...

    with open_harness("shop.db", old) as h:
        h.start(book(), id="o")
        h.idle()
    with open_harness("shop.db", billing) as h:
        for advice, need in [("but not its", "blocked"), ("give up its", "cleanup_failed")]:
            h.idle()
            cli(*advised(cli, advice))
            h.idle()
            assert needs(cli) == [(need, "o")]


def test_a_signal_that_cannot_be_read_can_be_discarded(cli, h):
    class Elsewhere(Signal):
        cents: str

    Elsewhere.__name__ = "Paid"
    h.start(app.Account(), id="a")
    h.send("a", Elsewhere("many"))
    h.idle()
    assert cli(*advised(cli, "harness discard")) == "discarded\n"
    assert needs(cli) == [] and "no signal blocks" in cli("discard", "shop.db", "a", status=1)


def test_a_signal_that_nothing_expects_is_reported(cli, h, spawn):
    h.start(app.Account(), id="a")
    said, aside = spawn("send", "shop.db", "a", "Payed").communicate()
    assert said == "unexpected\n" and "never receives it" in aside
    assert needs(cli) == [("signal", "a")] and cli.json("a")["signals"][0]["unexpected"]


def test_a_signal_can_start_its_task_and_a_request_gets_the_reply(cli):
    open_harness("shop.db").close()
    start = "--start", "Account", "--with", '{"cents": 5}'
    cli("send", "shop.db", "a", "Paid", '{"cents": 2}', *start)
    ask = "request", "shop.db", "a", "Balance", "--key", "k"
    assert "ask again with --key k" in cli(*ask, status=1)
    with open_harness("shop.db", billing):
        assert cli("send", "shop.db", "a", "Paid", '{"cents": 1}', *start) == "delivered\n"
        assert (cli(*ask), cli(*ask[:-2])) == ("7\n", "8\n")


def test_work_can_be_delayed_put_first_limited_and_held(cli, h):
    terms = "--priority", "-3", "--at", "2130-01-31T09:00+01:00", "--timeout", "90"
    assert cli("start", "shop.db", "Account", "--id", "late", *terms) == "late\n"
    record = h.record("late")
    assert (record.priority, record.due_ms, record.timeout_ms) == (-3, 5_051_750_400_000, 90_000)
    assert "for its time to start; priority -3" in cli("inspect", "shop.db")
    assert cli("hold", "shop.db", "late") == "held\n"
    assert "until `harness release`" in cli("inspect", "shop.db")
    assert cli("release", "shop.db", "late") == "released\n"
    h.start(app.Race(), id="race")
    h.idle()
    assert "can't be held" in cli("hold", "shop.db", "race", status=1)
    assert "for the signal Paid, or for the end of race/account" in cli("inspect", "shop.db")


def test_a_backup_says_that_it_waits_and_what_its_restore_would_doubt(cli):
    with open_harness("old.db", billing) as h:
        h.start(app.held_charge(1), id="c", at=3600)
        h.hold("c")
        cli("backup", "old.db", "shop.db")
    assert cli.json()["halted"]["cause"] == "backup"
    assert "harness restore" in cli("serve", "shop.db", "tests.cli.billing", status=1)
    assert "restored" in cli(*advised(cli, "stopped for good"))
    assert cli.json()["halted"] is None and "has been restored" in cli(
        "restore", "shop.db", status=1
    )


def test_the_preview_of_a_restore_says_which_calls_it_would_doubt(cli):
    with open_harness("old.db", billing) as h:
        h.drain(0)
        h.start_all({"c": app.held_charge(1), "safe": app.card()})
        cli("backup", "old.db", "shop.db")
    fates = cli.json("--app", "tests.cli.billing")["decisions"]
    assert [fate["doubt"] for fate in fates] == ["possible", None]
    cli("restore", "shop.db")
    with open_harness("shop.db", billing) as h:
        h.idle()
    assert (needs(cli), charges) == ([("in_doubt", "c")], [])


def test_a_moved_journal_says_where_it_went(cli):
    open_harness("shop.db").close()
    cli("copy", "shop.db", "new.db")
    assert "MOVED" in cli("inspect", "shop.db")
    assert "new.db  no runner" in cli(*advised(cli, "use it there"))


def test_a_retry_of_format_1_is_shown_in_place_of_its_first_run(cli):
    kept = ROOT / "tests/journal_formats/format-1.db.gz"
    Path("shop.db").write_bytes(gzip.decompress(kept.read_bytes()))
    screen = cli("inspect", "shop.db")
    assert "retried as failed+retry" in screen and "retry of failed" in screen
    assert [id for need, id in needs(cli) if need == "failed"] == ["failed+retry"]
