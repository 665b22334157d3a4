import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import trio

from harness import open_harness
from harness.journal import open_reader
from harness_ext.process import ledger, processes, run_process
from tests.process import host
from tests.process.host import running

DAEMON = f'{sys.executable} -S -c \'import os; os.setsid(); os.execvp("sleep", ["sleep", "30"])\''
FAMILY = f"""
sleep 30 & echo $! >> pids
{DAEMON} & echo $! >> pids
trap '' TERM; echo $$ >> pids; echo up; exec sleep 30
"""
BARE = "echo $$ > pids; exec env -i /bin/sh -c 'echo up; exec /bin/sleep 30'"


@pytest.fixture
def start_host(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "GRACE_SECONDS", 0.2)
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, host.__file__, tmp_path, *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
            return process

        yield start


def pids(folder):
    return (folder / "pids").read_text().split()


def kill(process, number=signal.SIGKILL):
    process.send_signal(number)
    assert process.wait() == -number


async def recover(folder):
    """What the rerun saw running, and how many processes the recovery stopped."""
    async with open_harness(folder / "j.db", processes, host.ext) as h:
        return await (await h.handle("build")).result(), h.recovery.processes_stopped


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
async def test_a_dead_hosts_descendants_are_gone_before_anything_reruns(
    tmp_path, start_host, number
):
    kill(start_host(FAMILY), number)
    assert [running(pid) for pid in pids(tmp_path)] == [True] * 3
    assert await recover(tmp_path) == ([], 3)
    assert await recover(tmp_path) == ([], 0)


async def test_a_command_is_found_even_if_its_pid_was_never_recorded(tmp_path, start_host):
    assert start_host("echo $$ > p; mv p pids; exec sleep 30", "early").wait() == -signal.SIGKILL
    while not (tmp_path / "pids").exists():
        await trio.sleep(0.01)
    assert await recover(tmp_path) == ([], 1)


async def test_the_children_of_a_command_that_has_exited_since_are_found(tmp_path, start_host):
    kill(start_host("sleep 30 & echo $! > pids; echo $$ > leader; echo up; wait"))
    psutil.Process(int((tmp_path / "leader").read_text())).kill()
    left, _ = await recover(tmp_path)
    assert left == []


async def test_an_old_command_with_no_environment_is_found_by_a_short_read(tmp_path, start_host):
    kill(start_host(BARE, "busy"))
    with open_reader(tmp_path / "j.db") as journal:
        assert json.loads(journal.latest(stream=ledger.STREAM)[0].detail)["span"] < 70
    assert await recover(tmp_path) == ([], 1)


async def test_processes_that_hide_their_environment_are_found(tmp_path, start_host, monkeypatch):
    monkeypatch.setattr(psutil.Process, "environ", lambda process: {})  # As `sleep` does on macOS.
    script = f"""
    sleep 30 & echo $! > pids; {DAEMON} & echo $! >> pids; echo $$ > leader
    until kill -0 -$! 2>/dev/null; do sleep 0.01; done; echo up
    """
    kill(start_host(script + "wait"))
    psutil.Process(int((tmp_path / "leader").read_text())).kill()
    with open_reader(tmp_path / "j.db") as journal:
        mark = json.loads(journal.latest(stream=ledger.STREAM)[0].detail)["mark"]
    assert (await recover(tmp_path))[0] == []
    assert not [*Path(tempfile.gettempdir()).glob(f"{mark}*")]
    async with open_harness(tmp_path / "j.db", processes) as h:
        await h.call(run_process(["sh", "-c", script], cwd=str(tmp_path)))
    assert not any(map(running, pids(tmp_path)))


def test_off_linux_a_process_is_known_through_a_change_of_hostname(monkeypatch):
    monkeypatch.setattr(psutil, "LINUX", False)
    before = ledger.birth_of(os.getpid())
    monkeypatch.setattr(socket, "gethostname", lambda: "at-the-cafe")
    assert ledger.birth_of(os.getpid()) == before != ledger.birth_of(os.getppid())


async def test_a_paused_open_stops_nothing_until_it_is_resumed(tmp_path, start_host):
    kill(start_host(BARE))
    async with open_harness(tmp_path / "j.db", processes, host.ext, paused=True) as h:
        assert running(*pids(tmp_path))
        await h.resume()
        assert not running(*pids(tmp_path))


async def test_opening_a_copy_leaves_the_running_hosts_commands_alone(tmp_path, start_host):
    original = start_host(BARE)
    (tmp_path / "copy").mkdir()
    for name in ("j.db", "j.db-wal"):
        (tmp_path / "copy" / name).write_bytes((tmp_path / name).read_bytes())
    assert await recover(tmp_path / "copy") == (pids(tmp_path), 0)
    kill(original)
    assert await recover(tmp_path) == ([], 1)


@pytest.mark.parametrize("recorded", ["itself", "earlier process", "other machine"])
async def test_a_pid_is_signalled_only_if_it_is_still_the_recorded_process(tmp_path, recorded):
    async with open_harness(tmp_path / "j.db", processes) as h:
        await h.call(run_process(["sleep", "0.05"]))
        entry = json.loads(h.journal.latest(stream=ledger.STREAM)[0].detail)
        (earlier,) = entry["leaders"].values()
        bystander = await trio.lowlevel.open_process(["sleep", "30"], start_new_session=True)
        own = ledger.birth_of(bystander.pid)
        births = {"itself": own, "earlier process": earlier, "other machine": "elsewhere" + own[9:]}
        await h.append(ledger.STREAM, entry | {"leaders": {str(bystander.pid): births[recorded]}})
    try:
        async with open_harness(tmp_path / "j.db", processes):
            assert running(bystander.pid) == (recorded != "itself")
    finally:
        bystander.kill()
        await bystander.wait()
