"""The commands that run and act."""

import signal
from pathlib import Path

import pytest

from harness.blocking import open_harness
from tests.cli import shop as app
from tests.cli.conftest import read_until

TEA = ("shop.db", "tests.cli.shop:Checkout", '{"sku": "tea"}')
TEA_BY_FILE = ("shop.db", f"{app.__file__}:Checkout", '{"sku": "tea"}')


def charges():
    return len(Path("charges").read_text().split())


@pytest.mark.parametrize("loop", [[], ["--asyncio"]])
def test_run_prints_the_result_and_gives_it_again_without_running(cli, loop):
    for _ in range(2):
        printed = cli("run", *TEA, "--deps", "tests.cli.shop:DEPS", *loop)
        assert printed == '"ch_450 from the bank"\n'
    assert charges() == 1
    cli("run", *TEA, "--id", "another")
    assert charges() == 2


def test_run_takes_tools_and_agents_and_reads_standard_input(cli):
    assert cli("run", "shop.db", "tests.cli.shop:price", "-", input='{"sku": "é"}') == "450\n"
    assert (
        cli("run", "shop.db", "tests.cli.shop:clerk", '{"prompt": "Tea?"}') == '"Tea is $4.50."\n'
    )


def test_run_shows_progress_and_reattaches_after_a_kill(cli, spawn):
    Path("slow").touch()
    first = spawn("run", *TEA_BY_FILE, "--id", "o")
    read_until(first.stderr, "| contacting the bank")
    first.kill()
    first.wait()
    Path("slow").unlink()
    said = cli("run", *TEA, "--id", "o", status=1)
    assert "recovery: 1 resumed, 1 interrupted" in said and "o failed" in said.splitlines()[-1]
    assert charges() == 1


def test_a_retry_with_no_runner_is_applied_by_the_next_run(cli):
    Path("bug").touch()
    assert "KeyError" in cli("run", *TEA, "--id", "o", status=1)
    Path("bug").unlink()
    assert cli("retry", "shop.db", "o") == ""
    assert "commands that wait for a runner: 1" in cli("inspect", "shop.db")
    assert "ch_450" in cli("run", *TEA, "--id", "o")
    assert "Nothing needs attention" in cli("inspect", "shop.db")
    assert "reopened" in cli("inspect", "shop.db", "o")
    assert charges() == 1


def test_run_shows_a_question_which_another_process_answers(cli, spawn):
    running = spawn("run", "shop.db", f"{app.__file__}:refund", '{"cents": 5}', "--id", "r")
    id = read_until(running.stderr, "harness answer").split()[-2]
    assert cli("answer", "shop.db", id, "true") == "answered\n"
    assert (running.stdout.read(), running.wait()) == ("null\n", 0)


def test_ctrl_c_stops_a_run_without_ending_its_work(cli, spawn):
    running = spawn("run", "shop.db", f"{app.__file__}:Ship", "--id", "s")
    read_until(running.stderr, "waiting")
    running.send_signal(signal.SIGINT)
    assert running.wait() == 130
    view = cli.json("s")
    assert (view["runner"], view["work"]["status"]) == ("closed", "waiting")


@pytest.mark.parametrize(("impatient", "status"), [(False, "completed"), (True, "running")])
def test_serve_drains_on_one_signal_and_stops_on_two(cli, spawn, impatient, status):
    Path("slow").touch()
    server = spawn("serve", "shop.db", app.__file__, "--grace", "1h", *["--asyncio"] * impatient)
    read_until(server.stderr, "serving")
    assert cli("start", "shop.db", "charge", '{"cents": 1}', "--id", "c") == "c\n"
    server.terminate()
    read_until(server.stderr, "draining")
    server.terminate() if impatient else Path("slow").unlink()
    assert server.wait() == 0
    view = cli.json("c")
    assert (view["runner"], view["work"]["status"]) == ("closed", status)


def test_commands_reach_a_live_runner(cli, night):
    with open_harness("shop.db", app.shop) as h:
        packed = ("send", "shop.db", "parcel", "Packed")
        assert "parcel" in cli(*packed, "{}", status=1)
        assert cli(*packed, '{"parcel": "p1"}') == "delivered\n"
        assert h.handle("parcel").result() == "p1"
        assert "already ended" in cli("abort", "shop.db", "parcel", status=1)
        assert cli("abort", "shop.db", "refund") == "aborted\n"
        assert cli("retry", "shop.db", "cut-off", "--repeat-interrupted") == "cut-off\n"
        assert "ch_450" in h.handle("cut-off").result()
        assert "stop it first" in cli("copy", "shop.db", "copy.db", status=1)
        assert "copy.db" in cli("backup", "shop.db", "copy.db")
        h.idle()
        count = sum(record.root != "paying" for record in h.list())  # Its charge is in doubt.
        assert cli("prune", "shop.db", "--older-than", "0") == f"removed {count} records\n"
        assert {record.root for record in h.list()} == {"paying"}
    assert "parcel" in cli("inspect", "copy.db")


def test_a_signal_that_the_task_is_not_waiting_for_gets_a_warning(spawn, night):
    assert (
        "parcel is waiting for Packed" in spawn("send", "shop.db", "parcel", "Paked").stderr.read()
    )


def test_a_refused_retry_names_the_options_of_the_command(cli, night):
    with open_harness("shop.db", app.shop) as h:
        Path("slow").touch()
        (handle := h.start(app.charge(1), id="c")).abort()
        handle.outcome()
        assert "with --repeat-interrupted" in cli("retry", "shop.db", "c", status=1)


def test_commands_queue_behind_each_other_while_there_is_no_runner(cli, night):
    cli("start", "shop.db", "Ship", "--id", "new")
    cli("send", "shop.db", "new", "Packed", '{"parcel": "p2"}')
    cli("copy", "shop.db", "moved.db")
    with open_harness("moved.db", app.shop) as h:
        assert h.handle("new").result() == "p2"


def test_prune_needs_no_runner_and_leaves_unfinished_work_as_it_is(cli, night):
    def plan():
        return [(f["work"], f["action"]) for f in cli.json("--if-restarted")["decisions"]]

    before = plan()
    assert cli("prune", "shop.db", "--older-than", "1d") == "removed 0 records\n"
    cli("prune", "shop.db", "--older-than", "0")
    assert plan() == before
    left = [each["id"] for each in cli.json()["finished"]]
    assert (left, cli.json()["runner"]) == (["cut-off"], "crashed")  # It has a call in doubt.


def test_extensions_and_commands_are_found_through_entry_points(cli, monkeypatch):
    (info := Path("plugin-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[harness.extensions]\nshop = tests.cli.shop\n[harness.commands]\nhello = plugin:hello\n"
    )
    Path("plugin.py").write_text(
        "import click, harness\n"
        "hello = click.command('hello')(lambda: print('hello'))\n"
        "ext = harness.Extension('plugin')\n"
        "@ext.tool\n"
        "async def buy(ctx: harness.Context) -> int:\n"
        "    return await ctx.call(harness.Call('price', {'sku': 'tea'}))\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    assert "hello" in cli("--help") and cli("hello") == "hello\n"
    assert cli("run", "shop.db", "plugin:buy") == "450\n"


def test_a_mistake_gives_one_line_and_makes_no_file(cli, night):
    Path("notes.txt").write_text("mine")
    before = sorted(Path().iterdir())
    for command, cause in {
        "inspect nil.db": "no journal at",
        "inspect notes.txt": "not a journal",
        "inspect .": "no journal at",
        "inspect ftp://host/j": "no store takes",
        "inspect shop.db nil": "no work with the id 'nil'",
        "inspect shop.db \udcff": "no work with the id",
        "inspect shop.db -c nil": "no conversation",
        "inspect shop.db --status stuck": "orphaned, unfinished, in_doubt, interrupted",
        "inspect shop.db --older-than 30x": "a duration such as",
        "prune shop.db --older-than 30": "needs a unit",
        "start shop.db Ship --at 2030-01-31T09:00": "with its offset",
        "start shop.db Ship --priority 99999999999": "whole number",
        "send shop.db parcel Packed --with {}": "--start",
        "settle shop.db cut-off/charge": "either --result JSON or --no-effect",
        "settle shop.db cut-off/charge --result 1 --no-effect": "either",
        "settle shop.db cut-off/charge --result ch_1": "isn't JSON",
        "settle shop.db nil --no-effect": "no work",
        "restore shop.db": "not a backup",
        "restore nil.db": "no journal at",
        "inspect shop.db --follow --if-restarted": "only one",
        "inspect shop.db --html notes.txt": "left alone",
        "inspect shop.db --html shop.db": "left alone",
        "inspect shop.db --html no/page.html": "can't write",
        "run new.db tests.cli.shop:price {sku:1}": "isn't JSON",
        "run new.db tests.cli.shop:price [1]": "JSON object",
        'run new.db tests.cli.shop:price {"sku":1}': "sku",
        "run new.db tests.cli.shop:nil": "nothing named",
        "run new.db tests.cli.shop:DEPS": "not a task, tool or agent",
        "run new.db tests.cli.shop": "MODULE:NAME",
        "run no/new.db tests.cli.shop:Ship": "doesn't exist",
        "serve new.db nil": "No module named",
        "serve new.db json": "has no Extension",
        "serve new.db": "no code to run",
        "start nil.db Ship": "no journal at",
        'start shop.db price {"sku":NaN}': "JSON",
        "send shop.db nil Packed": "no work",
        "answer shop.db parcel true": "another kind",
        "abort shop.db nil": "no work",
        "retry shop.db nil": "no work",
        "prune nil.db --older-than 1d": "no journal at",
        "backup shop.db notes.txt": "exists",
        "copy nil.db new.db": "no journal at",
    }.items():
        (line,) = cli(*command.split(), status=1).splitlines()
        assert cause in line, command
    assert sorted(Path().iterdir()) == before


def test_what_a_tool_prints_stays_out_of_the_result(spawn):
    Path("noisy.py").write_text(
        "import os, harness\n"
        "app = harness.Extension('app')\n"
        "print('loading')\n"
        "@app.tool\n"
        "def talk() -> int:\n"
        "    print('talking')\n"
        "    return os.system('echo echoing')\n"
    )
    printed, aside = spawn("run", "j.db", "noisy:talk").communicate()
    assert printed == "0\n" and all(word in aside for word in ("loading", "talking", "echoing"))


def test_a_page_replaces_only_an_earlier_page(cli):
    cli("run", *TEA)
    Path("index.html").write_text(mine := "<!doctype html><p>My own page")
    assert "left alone" in cli("inspect", "shop.db", "--html", "index.html", status=1)
    for _ in range(2):
        cli("inspect", "shop.db", "--html", "page.html")
    assert Path("index.html").read_text() == mine
