"""Plain code gets the same verbs, with no `await`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    Context,
    Extension,
    Failed,
    Handle,
    HarnessError,
    JournalBusy,
    JournalError,
    Signal,
    blocking,
)
from harness.agent import Agent, conversation
from harness.journal import open_reader, open_store
from harness.testing import ScriptedModel

app = Extension("app")


class Go(Signal):
    word: str


@app.tool
def double(number: int) -> int:
    return 2 * number


@app.tool(replay="safe")
async def listen(ctx: Context) -> str:
    return (await ctx.receive(Go)).word


@app.tool(replay="safe")
async def follow(other: Handle[str]) -> str:
    return await other.result()


clerk = app.add(Agent("clerk", model=ScriptedModel(double(2), "4", "Bye."), tools=[double]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "j.db"


def test_work_is_started_signalled_and_awaited_across_a_restart(path):
    with blocking.open_harness(path, app) as h:
        h.start(follow(h.start(listen(), id="l")), id="f")
        with pytest.raises(JournalBusy):
            blocking.open_harness(path)
        with pytest.raises(Failed, match="number"):
            h.call(double("x"))
    with pytest.raises(HarnessError, match="closed"):
        h.call(double(1))
    with blocking.open_harness(path, app) as h:
        assert h.recovery.resumed == 2
        assert h.send(h.handle("l"), Go("now")) == "delivered"
        assert h.handle("f").result() == "now"
        assert not h.handle("f").abort()
        assert [record.id for record in h.journal.records(roots=True)] == ["f", "l"]
        assert next(e for e in h.watch(after=0) if e.kind == "ended").task == "l/1"


def test_threads_share_one_harness(path):
    with blocking.open_harness(path, app) as h, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: h.call(double(n)), range(100))) == [*range(0, 200, 2)]
        assert [handle.result() for handle in h.start_all([double(1), double(2)])] == [2, 4]


def test_conversations_work_alike(path):
    with blocking.open_harness(path, app) as h:
        chat = conversation(h, "c", clerk)
        assert chat.ask("Double two.") == "4"
        assert chat.fork("d").submit("Thanks.").wait().value == "Bye."
        assert [item.cursor for item, _ in zip(chat.watch(0), "12", strict=False)] == [
            item.cursor for item in chat.read().items[:2]
        ]


def test_a_failed_commit_is_raised_in_the_caller(path):
    def fail():
        raise JournalError("the disk is full")

    store = open_store(path)
    with pytest.raises(JournalError, match="disk is full"), blocking.open_harness(store, app) as h:
        store.commit = fail
        with pytest.raises(JournalError):
            h.call(double(1))


def test_a_program_that_never_closes_it_still_ends_cleanly(path):
    program = "import sys, harness.blocking as b; h = b.open_harness(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, path], check=True, timeout=60)
    with open_reader(path) as reader:
        assert reader.latest() and not reader.left_open()
