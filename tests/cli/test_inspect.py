"""`harness inspect`."""

import fcntl
import hashlib
import json
import os
import pty
import re
import shlex
import shutil
import struct
import subprocess
import sys
import termios
from contextlib import closing, suppress
from pathlib import Path

import pytest
import trio

from harness import Context, Extension, connect
from harness.agent import Agent, Model, Text
from harness.blocking import open_harness
from harness.cli import advice, attention, chats, views, work
from tests.cli import shop as app
from tests.cli.conftest import HOSTILE, read_until
from tests.docs.pages import ROOT

VIEWS = [(), ("paying",), ("chat",), ("--if-restarted",), ("--status", "failed")]


def test_the_first_screen_leads_with_what_needs_attention(cli, night):
    screen = cli("inspect", "shop.db")
    attention, rest = screen.split("Unfinished")
    assert "NO RUNNER" in attention
    assert "1 in_doubt, 1 question, 2 failed" in attention
    assert "KeyError: 'address'" in attention and re.search("harness retry .* buggy", attention)
    assert "for the signal Packed" in rest and "| contacting the bank" in rest
    assert "1 will be in doubt at the next start" in rest
    assert rest.endswith("Latest conversations\n  chat\n")


def test_one_task_shows_its_values_traceback_and_history(cli, night):
    view = cli.json("buggy")
    assert (view["work"]["status"], view["work"]["phase"]) == ("failed", "pay")
    assert view["record"]["input"] == {"sku": "tea"}
    assert [work["id"] for work in view["tree"]] == ["buggy", "buggy/1", "buggy/charge"]
    assert view["record"]["history"][-1]["kind"] == "ended"
    assert 'raise KeyError("address")' in cli("inspect", "shop.db", "buggy")
    charge = cli.json("fine/charge")["record"]
    assert (charge["result"], charge["metadata"]) == ("ch_450 from None", {"user": "ann"})


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ("--status interrupted", ["cut-off/charge"]),
        ("--status in_doubt --status waiting --name charge", ["cut-off/charge"]),
        ("--name Ship --newer-than 3600", ["parcel"]),
        ("--status failed --status running --name Checkout", ["paying", "buggy", "cut-off"]),
        ("paying --status completed", ["paying/1"]),
        ("--name Ship --newer-than 1h30m", ["parcel"]),
        ("--name charge --limit 1", ["paying/charge"]),
        ("--older-than 1d", []),
    ],
)
def test_filters(cli, night, filters, ids):
    assert [work["id"] for work in cli.json(*filters.split())["work"]] == ids


def test_a_conversation_shows_its_transcript_and_cost(cli, night):
    chat = cli.json("chat")["conversation"]
    assert [said["role"] for said in chat["transcript"]] == ["user", "call", "result", "model"]
    assert cli.json("asked")["conversation"] == chat
    text = cli("inspect", "shop.db", "--conversation", "chat")
    assert "Tea is $4.50." in text and "2 requests, 3,000 tokens in, 300 out, $0.0135" in text


@pytest.mark.parametrize("code", [(), ("--app", "tests.cli.shop")])
def test_the_preview_of_a_restart_is_what_the_restart_then_does(cli, night, code):
    fates = cli.json("--if-restarted", *code)["decisions"]
    assert "reattach    paying/1" in cli("inspect", "shop.db", "--if-restarted")
    with open_harness("shop.db", app.shop) as h:
        done = {id: (each.action, each.why) for id, each in h.recovery.decisions.items()}
    foretold = {f["work"]["id"]: (f["action"], f["why"]) for f in fates if f["action"] != "wait"}
    assert foretold == done
    assert (done["paying"][0], done["paying/charge"][0]) == ("rerun", "interrupt")


def test_the_preview_of_a_restart_says_that_it_leaves_out_queued_commands(cli, night):
    before = cli.json("--if-restarted")["queued_commands"]
    cli("abort", "shop.db", "paying")
    assert f"change this plan: {before + 1}" in cli("inspect", "shop.db", "--if-restarted")


def test_new_code_that_would_block_work_fails_the_check(cli, night):
    Path("next_release.py").write_text(Path(app.__file__).read_text().replace("post", "mail"))
    assert "leave 1 blocked" in cli("inspect", "shop.db", "--app", "next_release.py", status=1)


def fingerprint(folder):
    files = [file for file in Path(folder).iterdir() if file.is_file()]
    return {f.name: (hashlib.sha256(f.read_bytes()).digest(), f.stat().st_mtime_ns) for f in files}


@pytest.mark.parametrize("state", ["live", "killed", "closed"])
def test_it_changes_no_file(cli, spawn, night, state):
    runner = spawn("serve", "shop.db", app.__file__)
    read_until(runner.stderr, "serving")
    with connect("shop.db") as client:
        client.outcome("paying")
    if state != "live":
        runner.kill() if state == "killed" else runner.terminate()
        runner.wait()
    before = fingerprint(".")
    for view in VIEWS:
        cli("inspect", "shop.db", *view)
    assert cli.json()["runner"] == {"live": "running", "killed": "crashed"}.get(state, state)
    assert fingerprint(".") == before


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal"], ["", "-wal", "-shm"]])
def test_it_reads_a_copy_in_a_read_only_folder(cli, night, suffixes):
    (copy := Path("copy")).mkdir()
    for suffix in suffixes:
        Path(shutil.copy(f"shop.db{suffix}", copy)).chmod(0o444)
    copy.chmod(0o555)
    before = fingerprint(copy)
    assert "paying/charge" in cli("inspect", "copy/shop.db")
    assert fingerprint(copy) == before
    copy.chmod(0o755)


def test_it_reads_a_journal_whose_runner_died_as_it_began_a_new_wal(cli):
    with open_harness("shop.db", app.shop) as h:
        h.call(app.price("tea"), id="quote")
        header = Path("shop.db-wal").read_bytes()[:32]
    Path("shop.db-wal").write_bytes(header)
    assert cli.json("quote")["record"]["result"] == 450


def test_a_wide_tree_is_cut_short_without_hiding_its_trouble(cli):
    wide = Extension("wide")

    @wide.tool(replay="safe")
    async def fan(ctx: Context) -> None:
        await ctx.map(app.price(str(n)) for n in range(2500))
        await ctx.call(app.refund(1), key="zzz")

    with open_harness("shop.db", app.shop, wide) as h:
        h.start(fan(), id="f")
        h.idle()
    view = cli.json("f", "--limit", "3")
    assert not view["complete"] and len(view["tree"]) == 5
    assert view["attention"][0]["work"]["parent"] == "f/zzz"
    assert len(cli.json("f", "--all")["tree"]) == 2503


def on_terminal(*args, columns=80, **env):
    """Start the command on a pseudo-terminal, and give it with all that it then prints."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
    command, env = [sys.executable, "-m", "harness", *args], os.environ | {"TERM": "xterm"} | env
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        try:
            with suppress(OSError):
                while chunk := os.read(ours, 65536):
                    shown += chunk
                    yield shown.decode(errors="replace")
            assert process.wait() == 0, shown
        finally:
            process.kill()
            os.close(ours)


def test_stored_text_stays_text(cli, hostile):
    for view in [(), (HOSTILE,), ("c" + HOSTILE,), ("--status", "failed")]:
        for format in ([], ["--json"]):
            text = cli("inspect", "shop.db", *view, *format)
            assert "[bold red]:smile:" in text and text.replace("\n", "").isprintable()
    *_, shown = on_terminal("inspect", "shop.db", HOSTILE, columns=300)
    assert "\x1b[1m" in shown and not {"\x07", "\x9b", "\u202e"} & set(shown)


def test_a_suggested_command_can_be_pasted(cli, hostile):
    (line,) = [each for each in cli("inspect", "shop.db").splitlines() if "harness answer" in each]
    _, *command, placeholder = shlex.split(line.partition(": ")[2])
    assert "isn't JSON" in cli(*command, placeholder, status=1)
    cli(*command, "true")
    with open_harness("shop.db", app.shop) as h:
        assert h.handle("it's; rm -rf").outcome().status == "completed"


def test_a_narrow_terminal_without_colour_loses_nothing(night):
    *_, shown = on_terminal("inspect", "shop.db", columns=36, NO_COLOR="1")
    assert "\x1b" not in shown and "harness retry shop.db buggy" in shown
    assert all(len(line) <= 36 or ": harness " in line for line in shown.splitlines())
    assert "itseffectmayormaynothavehappened" in "".join(shown.split())


def test_following_on_a_terminal_shows_output_and_progress_until_the_end():
    Path("slow").touch()
    with open_harness("shop.db", app.shop) as h:
        h.start(app.Checkout("tea"), id="o")
        for shown in on_terminal("inspect", "shop.db", "o", "--follow"):
            if "| contacting the bank" in shown and '{"step": 1}' in shown:
                Path("slow").unlink(missing_ok=True)
    assert "completed" in shown.splitlines()[-3]


@pytest.mark.parametrize("id", ["asked", "chat"])
def test_following_on_a_terminal_shows_a_reply_as_it_streams(id):
    class Stalls(Model):
        name = "stalls"

        async def respond(self, request, emit):
            emit(Text("Half of a reply"))
            await trio.sleep_forever()

    ext = Extension("talk")
    clerk = ext.add(Agent("clerk", model=Stalls()))
    with open_harness("shop.db", ext) as h:
        h.start(clerk("Hello", conversation="chat"), id="asked")
        next(iter(h.watch(0, stream="chat/chat")))
        with closing(on_terminal("inspect", "shop.db", id, "--follow")) as screens:
            assert any("Half of a reply" in shown for shown in screens)


@pytest.mark.parametrize("format", [[], ["--json"]])
def test_following_in_a_pipe_prints_each_event(spawn, format):
    with open_harness("shop.db", app.shop) as h:
        h.start(app.Ship(), id="o")
        follower = spawn("inspect", "shop.db", "o", "--follow", *format)
        follower.stdout.readline()
        h.call(app.price("other work"), id="other")
        h.send("o", app.Packed("p"))
        *_, last = lines = follower.stdout.read().splitlines()
    assert follower.wait() == 0 and not any("other" in line for line in lines)
    assert json.loads(last)["kind"] == "ended" if format else last.endswith("o  ended  completed")


def test_following_a_conversation_prints_what_is_said(spawn):
    with open_harness("shop.db", app.shop) as h:
        h.call(app.clerk("What is tea?", conversation="chat"))
        follower = spawn("inspect", "shop.db", "chat", "--follow")
        read_until(follower.stdout, "budget")
        h.start(app.clerk("And jam?", conversation="chat"))
        assert "user" in read_until(follower.stdout, "And jam?")


def test_the_manual_names_every_field_of_the_json():
    manual = (ROOT / "docs/reference/inspect.md").read_text()
    shapes = [each for m in (views, chats, work, attention, advice) for each in vars(m).values()]
    own = [s for s in shapes if isinstance(s, type) and s.__module__.startswith("harness.cli")]
    fields = {field for shape in own for field in getattr(shape, "__struct_fields__", ())}
    assert len(fields) > 50
    assert [field for field in sorted(fields) if f"`{field}`" not in manual] == []


def test_the_overview_folds_completed_siblings(cli):
    ext = Extension("batches")

    @ext.tool(replay="safe")
    async def batch(ctx: Context, size: int, asks: bool = False) -> None:
        for _ in range(size):
            await ctx.call(batch(size - 4))
        if asks:
            await ctx.ask(bool, "Go on?")

    with open_harness("shop.db", ext) as h:
        h.start(batch(6, asks=True), id="top")
        h.idle()
    rows = cli.json()["unfinished"]
    assert [(row["kind"], row["omitted"]) for row in rows] == [("tool", 6), ("question", 0)]
    assert "(6 completed below it)" in cli("inspect", "shop.db")
    assert len(cli.json("--all")["unfinished"]) == len(cli.json("top")["tree"]) == 20
