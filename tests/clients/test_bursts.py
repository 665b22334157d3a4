"""What a client and a runner keep between commands that follow each other closely."""

import os
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from harness import connect
from harness.blocking import open_harness
from harness.client import lookout
from harness.journal import lingering, open_inbox, open_store, sqlite_file
from harness.journal.inbox import SqliteInbox
from harness.rules import commands
from harness.runtime.host import listener
from tests.clients.counting import app, double

RUNNER = """
import sys
from harness.journal import open_store
store = open_store(sys.argv[1])
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def endless_bursts(monkeypatch):
    monkeypatch.setattr(lookout, "_DOUBT_SECONDS", 3600)
    monkeypatch.setattr(lingering, "_SECONDS", 3600)
    monkeypatch.setattr(listener, "_BURST_SECONDS", 3600)


@pytest.fixture
def connections(monkeypatch):
    """The read-only connections that are made from now on."""
    made, make = [], sqlite_file.connect_read_only
    monkeypatch.setattr(
        sqlite_file, "connect_read_only", lambda *given: made.append(make(*given)) or made[-1]
    )
    return made


@pytest.fixture
def runner_elsewhere(location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RUNNER, location], **pipes) as runner:
        runner.stdout.readline()
        yield runner


def test_a_burst_takes_one_connection_and_one_drop(location, connections, monkeypatch):
    drops, drop = [], SqliteInbox.drop
    monkeypatch.setattr(SqliteInbox, "drop", lambda *given: (drops.append(given[1]), drop(*given)))
    with open_harness(location, app), connect(location) as client:
        client.call(double(0))
        connections.clear()
        assert [client.call(double(n)) for n in range(19)] == [*range(0, 38, 2)]
        assert connections == []
    with closing(open_inbox(location)) as inbox:
        assert (drops, inbox.pending()) == ([[*range(1, 21)]], [])


def test_a_command_that_comes_twice_in_a_burst_is_applied_once(location):
    twin = commands.encode_command(commands.Append("uid", "notes", commands.Raw(b"1")))
    with open_harness(location, app) as h, connect(location) as client:
        with closing(open_inbox(location)) as inbox:
            for _ in range(5):
                inbox.put(twin)
        client.append("notes", 2).reply()
        assert [entry.detail for entry in h.journal.entries("notes")] == ["1", "2"]


def test_a_reader_makes_way_for_a_fork_and_a_runner(location, connections, runner_elsewhere):
    with connect(location) as client:
        assert [bool(each) for each in connections] == [True]
        if not (child := os.fork()):
            os._exit(any(connections))
        assert os.waitpid(child, 0)[1] == 0

        assert client.record("d") is None and connections[-1]
        runner_elsewhere.kill(), runner_elsewhere.wait()
        with open_harness(location, app):
            assert client.call(double(2), id="d") == 4


def test_a_reader_turns_to_the_journal_that_is_in_place(location, runner_elsewhere, tmp_path):
    with open_harness(other := tmp_path / "other.db", app) as h:
        h.call(double(2), id="d")
    with connect(location) as client:
        assert client.record("d") is None
        runner_elsewhere.kill(), runner_elsewhere.wait()
        for end in ("-wal", "-shm"):
            os.unlink(f"{location}{end}")
        other.replace(location)
        assert client.result("d", timeout=0) == 4


def test_a_reader_lets_go_unasked(location, connections, monkeypatch):
    closed, close = threading.Event(), lingering.Lingering.close
    with open_harness(location, app):
        monkeypatch.setattr(lingering, "_SECONDS", 0)
        monkeypatch.setattr(lingering.Lingering, "close", lambda self: (close(self), closed.set()))
        with connect(location):
            assert closed.wait(60) and not any(connections)


def test_a_runner_opens_though_commands_never_stop_coming(tmp_path):
    with connect(path := tmp_path / "j.db") as client:
        store, sent = open_store(path), []
        drop = store.drop_commands

        def drop_as_another_comes(numbers):
            drop(numbers)
            if len(sent) < 20:
                sent.append(client.start(double(2)))

        store.drop_commands = drop_as_another_comes
        client.start(double(1), id="first")
        with open_harness(store, app) as h:
            assert h.record("first") and len(sent) == 1
