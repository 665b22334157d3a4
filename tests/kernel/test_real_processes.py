"""Real processes, killed with SIGKILL or Ctrl-C, and contending for one file."""

import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from harness import JournalError
from harness.journal import open_reader

MORTAL = Path(__file__).with_name("mortal.py")


@pytest.fixture
def spawn(tmp_path):
    with ExitStack() as processes:

        def spawn(story):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([sys.executable, MORTAL, story], cwd=tmp_path, **pipes)
            processes.enter_context(process)
            processes.callback(process.kill)
            return process

        yield spawn


@pytest.fixture
def run(spawn):
    """What a run printed, or the name of the signal that ended it."""

    def run(story):
        process = spawn(story)
        code = process.wait(60)
        return signal.Signals(-code).name if code < 0 else process.stdout.read().strip()

    return run


@pytest.fixture
def effects(tmp_path):
    return lambda: (tmp_path / "effects.txt").read_text().splitlines()


def test_an_unsafe_call_killed_after_its_effect_never_runs_again(run, effects):
    assert [run("unsafe"), run("unsafe")] == ["SIGKILL", "interrupted"]
    assert len(effects()) == 1


def test_a_safe_call_killed_after_its_effect_reruns_with_the_same_key(run, effects):
    assert [run("safe"), run("safe")] == ["SIGKILL", "charged"]
    first, second = effects()
    assert first == second


def test_a_task_killed_while_its_leftovers_are_aborted_completes(run, effects):
    assert [run("hedge"), run("hedge")] == ["SIGKILL", "kept"]
    assert effects() == ["phase", "leftover", "leftover"]


def test_a_task_that_kills_the_process_is_retired_and_its_neighbours_complete(run):
    assert [run("poisoned") for _ in range(4)] == ["SIGKILL"] * 3 + ["restart_limit 50"]


def test_ctrl_c_inside_a_body_closes_the_harness_and_fails_nothing(run, effects, location):
    assert run("keyboard") == "SIGINT"
    with open_reader(location) as reader:
        assert not reader.left_open()
    assert run("keyboard") == "done"
    assert effects() == ["body", "body"]


def test_the_lock_goes_with_its_process_even_if_a_child_lives_on(run):
    assert [run("forks"), run("forks")] == ["SIGKILL", ""]


def test_one_of_eight_processes_runs_a_new_file_and_the_rest_are_told_so(spawn, location):
    processes = [spawn("contends") for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        print(end="!", file=process.stdin, flush=True)
    while sum(process.poll() is None for process in processes) > 1:
        with suppress(JournalError), open_reader(location) as reader:
            assert list(reader.records()) == []
    said = sorted(process.stdout.readline() for process in processes)
    assert said == ["busy\n"] * 7 + ["running\n"]
