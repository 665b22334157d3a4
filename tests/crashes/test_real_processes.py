"""What only real processes can show."""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import trio

from harness import (
    Context,
    Done,
    Extension,
    JournalBusy,
    JournalError,
    Next,
    Receive,
    Signal,
    Step,
    Task,
    open_harness,
    phase,
)
from harness.journal import open_inbox, open_reader
from tests.crashes.soak import kill_again_and_again

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
processes = multiprocessing.get_context("fork")
work = Extension("work")


class Never(Signal):
    pass


@work.task
class Parked(Task[None]):
    @phase
    async def park(self, ctx: Context) -> Step[None]:
        return Receive(Never, then=self.end)

    @phase
    async def end(self, ctx: Context, never: Never) -> Step[None]:
        return Done()


@work.task
class Count(Task[int]):
    left: int

    @phase
    async def down(self, ctx: Context) -> Step[int]:
        self.left -= 1
        return Next(self.down) if self.left else Done(0)


@work.task
class Meal(Task[None]):
    poisoned: bool

    @phase
    async def eat(self, ctx: Context) -> Step[None]:
        await trio.sleep(0.001 if self.poisoned else 0.01)
        if self.poisoned:
            os.kill(os.getpid(), signal.SIGKILL)
        return Done()


@pytest.mark.parametrize("seed", [0, 1], ids=["trio", "asyncio"])
def test_the_promises_hold_when_a_busy_runner_is_killed_at_random(seed):
    assert kill_again_and_again(seed, kills=5)["bodies"] > 0


@pytest.mark.parametrize("round", range(5))
def test_one_of_eight_processes_that_open_a_new_file_at_once_runs(tmp_path, round):
    path = tmp_path / "new.db"
    start, end, answers = processes.Barrier(9), processes.Event(), processes.SimpleQueue()

    async def run():
        start.wait()
        try:
            async with open_harness(path, work):
                answers.put("runs")
                end.wait(60)
        except Exception as error:
            answers.put("busy" if isinstance(error, JournalBusy) else repr(error))

    def read():
        start.wait()
        refusals = set()
        while not end.is_set():
            try:
                with open_reader(path) as reader:
                    list(reader.records())
            except JournalError as error:
                refusals.add(str(error))
        answers.put(refusals)

    rivals = [processes.Process(target=trio.run, args=(run,)) for _ in range(8)]
    for each in (everyone := [*rivals, processes.Process(target=read)]):
        each.start()
    try:
        assert Counter(answers.get() for _ in rivals) == {"runs": 1, "busy": 7}
    finally:
        end.set()
        for each in everyone:
            each.join()
    assert [r for r in answers.get() if "no journal" not in r and "is empty" not in r] == []


@pytest.mark.parametrize("round", range(3))
def test_eight_clients_that_make_an_inbox_at_once_lose_no_command(tmp_path, round):
    def send(command):
        start.wait()
        with closing(open_inbox(tmp_path / "new.db")) as inbox:
            inbox.put(command)

    start = processes.Barrier(8)
    for each in (clients := [processes.Process(target=send, args=(n,)) for n in "01234567"]):
        each.start()
    for each in clients:
        each.join()
    with closing(open_inbox(tmp_path / "new.db")) as inbox:
        assert sorted(command for _, command in inbox.pending()) == list("01234567")


def test_a_task_that_kills_the_process_is_retired_and_its_neighbours_complete(tmp_path):
    async def dine():
        async with open_harness(tmp_path / "j.db", work, sync="normal") as h:
            for handle in await h.start_all({f"meal-{n}": Meal(n == 25) for n in range(51)}):
                await handle.outcome()

    codes = []
    while 0 not in codes and len(codes) < 20:
        (diner := processes.Process(target=trio.run, args=(dine,))).start()
        diner.join()
        codes.append(diner.exitcode)

    assert codes == [-signal.SIGKILL] * 5 + [0]
    with open_reader(tmp_path / "j.db") as journal:
        assert journal.record("meal-25").ending.code == "restart_limit"
        assert len(list(journal.records(status="completed"))) == 50


async def test_the_wal_stays_small_while_inspect_is_stalled_on_a_pipe(tmp_path):
    path = tmp_path / "j.db"
    async with open_harness(path, work, sync="normal") as h:
        await h.start_all({f"{'long-name-' * 10}{n}": Parked() for n in range(2000)})
        await h.idle()
        command = [
            Path(sys.executable).with_name("harness"),
            "inspect",
            path,
            "--json",
            "--status",
            "waiting",
            "--limit",
            "2000",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as inspect:
            try:
                assert inspect.stdout.read(1)
                await h.call(Count(50_000))
                assert inspect.poll() is None, "its output fitted into the pipe"
                assert Path(f"{path}-wal").stat().st_size < 20 * 2**20
            finally:
                inspect.kill()
