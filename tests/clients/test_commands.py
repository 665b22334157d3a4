"""Commands from other threads and processes."""

import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import apsw
import pytest
import trio

from harness import BadValue, Call, Context, Failed, JournalError, KeyConflict, Signal, connect
from harness.agent import Agent
from harness.blocking import open_harness as open_blocking
from harness.journal import open_inbox, open_reader
from harness.testing import ScriptedModel
from tests.clients import counting
from tests.clients.counting import Count, Tally, app, double


@pytest.fixture
def client(location):
    with connect(location) as client:
        yield client


@pytest.fixture
def runner(location, ext):
    with open_blocking(location, app) as h:
        yield h


def wait_for_question(h):
    h.idle()
    return h.questions()[0].id


def test_a_command_that_is_left_before_any_runner_is_applied_by_the_first(client, location):
    started = client.start(double(4), id="d")
    with pytest.raises(TimeoutError, match="nothing is lost"):
        started.result(0.01)
    with open_blocking(location, app):
        assert started.result() == 8
    assert client.result("d") == 8


def test_a_client_waits_out_a_first_runner_that_died_while_making_the_file(location):
    Path(f"{location}-lock").touch()
    with closing(apsw.Connection(str(location))) as half_made:
        half_made.pragma("auto_vacuum", "incremental")
    with connect(location) as client:
        started = client.start(double(4))
        with open_blocking(location, app):
            assert started.result() == 8


def test_work_is_started_by_name_and_found_again_by_id(client, runner):
    assert client.call(Call("double", {"n": 2}), id="a/b", metadata={"user": "ann"}) == 4
    assert client.call(double(2), id="a/b", metadata={"user": "ann"}) == 4
    assert len(runner.list()) == 1
    with pytest.raises(KeyConflict):
        client.call(double(3), id="a/b", metadata={"user": "ann"})


def test_wrong_arguments_are_refused_and_an_unknown_name_waits_for_its_code(client, runner, ext):
    with pytest.raises(Failed, match=r"invalid_arguments.*int"):
        client.call(Call("double", {"n": "two"}))
    started = client.start(Call("triple", {"n": 2}), id="t")
    started.reply()
    assert runner.record("t").status == "blocked"

    @ext.tool
    async def triple(n: int) -> int:
        return 3 * n

    runner.registry.install(ext)
    assert started.result() == 6


def test_send_and_abort_say_what_came_of_them(client, runner):
    tally = client.start(Tally(), id="t")
    assert client.send("t", Count(1), key="k").reply() == "delivered"
    assert client.send("t", "Count", {"n": 1}, key="k").reply() == "duplicate"
    assert client.send("nobody", Count(1)).reply() == "not_found"
    assert client.abort("t").reply() is True
    with pytest.raises(Failed, match="aborted"):
        tally.result()
    assert client.abort("t").reply() is False


def test_a_question_is_answered_but_a_secret_is_never_stored(client, runner, ext, location):
    @ext.tool(replay="safe")
    async def log_in(ctx: Context) -> int:
        return await ctx.ask(int, "Age?") + len(await ctx.ask(str, "Password?", secret=True))

    runner.registry.install(ext)
    runner.start(log_in())
    age = wait_for_question(runner)
    with pytest.raises(BadValue):
        client.answer(age, "old").reply()
    assert client.answer(age, 40).reply() == "answered"
    with pytest.raises(BadValue, match="secret"):
        client.answer(wait_for_question(runner), "hunter2")
    assert client.answer("mistyped", "hunter2").reply() == "not_found"
    search = ["grep", "-r", "-D", "skip", "hunter2", location.parent]
    assert subprocess.run(search).returncode == 1


def test_a_conversation_takes_submissions(client, runner, ext):
    clerk = ext.add(Agent("clerk", model=ScriptedModel("One.", "Two.")))
    runner.registry.install(ext)
    assert client.submit("chat", clerk, "Hello", id="s1").result() == "One."
    assert client.submit("chat", "clerk", "Hello", id="s1").result() == "One."
    assert client.result("chat#s1") == "One."  # The id that the host's `submit` gives it too.
    assert client.submit("chat", "clerk", "Again", when_busy="steer").result() == "Two."
    with pytest.raises(BadValue, match="when_busy"):
        client.submit("chat", clerk, "Hello", when_busy="later")


def test_a_command_that_is_stored_twice_is_applied_once(client, location):
    tally = client.start(Tally(), id="t")
    client.send("t", Count(1))
    with closing(open_inbox(location)) as inbox:
        twin = inbox.pending()[-1][1]
        inbox.put(twin)
        with open_blocking(location, app):
            inbox.put(twin)
            client.send("t", Count(-1))
            assert tally.result() == [1]


def test_no_command_can_stop_the_runner(client, runner, ext, location, caplog):
    class Fussy(Signal):
        def __post_init__(self):
            raise KeyError("a validator with a bug")

    @ext.tool
    async def takes(fussy: Fussy) -> None: ...

    runner.registry.install(ext)
    with closing(open_inbox(location)) as inbox:
        inbox.put('{"type": "from the future"}')
    with pytest.raises(Failed, match="a validator with a bug"):
        client.call(Call("takes", {"fussy": {}}))
    assert client.call(double(1)) == 2
    assert "dropped a command" in caplog.text


def test_a_wrong_path_or_value_is_refused_at_once(client, tmp_path):
    (tmp_path / "notes.txt").write_text("not a journal")
    for path in (tmp_path / "notes.txt", tmp_path / "no" / "j.db"):
        with pytest.raises(JournalError):
            connect(path)
    for id in ("", 5):
        with pytest.raises(BadValue):
            client.abort(id)
    with pytest.raises(Failed, match="invalid_arguments"):
        client.start(Call("double", {"n": float("nan")}))
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_the_inbox_is_as_private_as_its_journal(client, runner, location):
    location.chmod(0o660)
    client.call(double(1))
    assert Path(f"{location}-inbox").stat().st_mode == location.stat().st_mode


@pytest.mark.only_on("trio")
async def test_threads_share_a_client(client, opened):
    async with opened(app) as h:
        async with trio.open_nursery() as nursery:
            for n in range(20):
                nursery.start_soon(trio.to_thread.run_sync, client.call, double(n))
        assert len(h.list(status="completed")) == 20


def test_a_client_that_was_made_before_a_fork_works_on_both_sides(location):
    program = f"""
import os, harness
client = harness.connect({str(location)!r})
client.start(harness.Call("double", {{"n": 0}}))
child = os.fork()
for n in range(20):
    client.start(harness.Call("double", {{"n": n}}))
child and os.wait()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    with open_blocking(location, app) as h:
        assert len(h.list()) == 41


def test_eight_clients_lose_and_repeat_no_command_while_the_runner_is_killed(location):
    kills = int(os.environ.get("KILLS", 3))
    rounds, names = 10 * kills, [f"client-{n}" for n in range(8)]
    program = [sys.executable, counting.__file__, location]
    serve = [sys.executable, "-m", "harness", "serve", location, counting.__file__]
    clients = [
        subprocess.Popen([*program, name, str(rounds)], stdin=subprocess.PIPE, bufsize=0)
        for name in names
    ]
    try:
        for kill in range(kills):
            with subprocess.Popen(
                [*serve, "--restart-limit=999"], stderr=subprocess.PIPE
            ) as runner:
                try:
                    assert b"serving" in runner.stderr.readline()
                    for client in clients:
                        client.stdin.write(b"\n")
                    while count_doubles(location) < 80 * kill + 20:
                        assert runner.poll() is None and not any(c.poll() for c in clients)
                        time.sleep(0.002)
                finally:
                    runner.kill()
        with open_blocking(location, app, restart_limit=999):
            assert [client.wait() for client in clients] == [0] * 8
        assert count_doubles(location) == 8 * rounds
    finally:
        for client in clients:
            client.kill()
            client.communicate()


def count_doubles(location):
    with open_reader(location) as reader:
        return sum(1 for _ in reader.records(name="double"))
