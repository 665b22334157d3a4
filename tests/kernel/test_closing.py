"""Closing is not aborting; draining lets bodies finish; a failed commit stops everything."""

import signal
import threading

import anyio
import pytest

from harness import (
    Context,
    Done,
    HarnessError,
    JournalBusy,
    JournalError,
    Next,
    Sleep,
    Task,
    phase,
)
from harness.journal import open_reader, open_store
from tests.kernel.conftest import Closing, open_harness


@pytest.fixture
def work(ext, log):
    @ext.tool(replay="safe")
    async def work() -> str:
        try:
            await log.stall_once("began")
        finally:
            log.append("left")
        return "done"

    @work.on_abort
    async def undo(ctx, call, reason):
        log.append("handler")

    return work


async def test_an_exception_leaves_as_itself_and_marks_nothing(opened, location, ext, log, work):
    with pytest.raises(LookupError, match="the host's own"):
        async with opened(ext) as h:
            await h.start(work(), id="w")
            await log.reaches("began")
            raise LookupError("the host's own")
    with open_reader(location) as reader:
        assert (reader.record("w").status, reader.left_open()) == ("running", False)
    assert log == ["began", "left"]
    async with opened(ext) as h:
        assert await h.call(work(), id="w") == "done"


async def test_cancelling_the_host_closes_cleanly(opened, location, ext, log, work):
    with anyio.CancelScope() as scope:
        async with opened(ext) as h:
            handle = await h.start(work(), id="w")
            await log.reaches("began")
            scope.cancel()
            await handle.result()
    with open_reader(location) as reader:
        assert (reader.record("w").status, reader.left_open()) == ("running", False)
    assert log == ["began", "left"]


async def test_an_error_raised_while_being_closed_is_not_a_failure(opened, ext, log):
    @ext.tool(replay="safe")
    async def untidy() -> None:
        try:
            await log.stall_once("began")
        except anyio.get_cancelled_exc_class():
            raise OSError("the connection was closed under it") from None

    async with opened(ext) as h:
        await h.start(untidy(), id="u")
        await log.reaches("began")
    async with opened(ext) as h:
        await h.call(untidy(), id="u")
    assert log == ["began", "began"]


async def test_no_signal_handler_is_installed(opened):
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = [signal.getsignal(number) for number in numbers]
    async with opened():
        assert [signal.getsignal(number) for number in numbers] == before


async def test_a_closed_harness_releases_its_waiters_and_refuses_work(opened, ext, log, work):
    async def wait(handle):
        with pytest.raises(HarnessError, match="closed"):
            await handle.result()

    async with anyio.create_task_group() as nursery:
        async with opened(ext) as h:
            nursery.start_soon(wait, await h.start(work()))
            await log.reaches("began")
        with pytest.raises(HarnessError, match="closed"):
            await h.start(work())


async def test_the_journal_stays_locked_until_a_thread_returns_and_its_result_is_kept(
    opened, location, ext, log
):
    closing = Closing(ext)

    @ext.tool
    def transfer(ctx: Context) -> str:
        log.append("began")
        closing.wait(30)
        threading.Event().wait(0.05)
        with pytest.raises(JournalBusy):
            open_store(location)
        return "sent"

    async with opened(ext) as h:
        await h.start(transfer(), id="t")
        await log.reaches("began")
        await closing.watch(h)
    async with opened(ext) as h:
        assert await h.call(transfer(), id="t") == "sent"


async def test_draining_finishes_running_bodies_and_begins_no_new_root(
    opened, ext, log, autojump_clock
):
    @ext.tool
    async def nested() -> None:
        log.append("nested")

    @ext.tool(limit=1)
    async def send(ctx: Context, name: str) -> None:
        await anyio.sleep(10)
        await ctx.call(nested())
        log.append(name)

    @ext.task
    class Nap(Task[None]):
        @phase
        async def doze(self, ctx):
            return Sleep(3600, then=self.doze)

    async with opened(ext) as h:
        await h.start_all({"a": send("a"), "b": send("b"), "nap": Nap()})
        await anyio.sleep(1)
        assert await h.drain(60)
        assert (log, round(anyio.current_time())) == (["nested", "a"], 10)
    async with opened(ext) as h:
        await h.call(send("b"), id="b")
        assert h.recovery.interrupted == 0


async def test_draining_gives_up_at_its_timeout(opened, ext, log, work, autojump_clock):
    async with opened(ext) as h:
        await h.start(work())
        await log.reaches("began")
        assert not await h.drain(30)
        assert (log, round(anyio.current_time())) == (["began"], 30)


async def test_draining_stops_a_looping_task_between_phases(opened, ext, autojump_clock):
    @ext.task
    class Loop(Task[None]):
        @phase
        async def turn(self, ctx):
            await anyio.sleep(10)
            return Next(self.turn)

    async with opened(ext) as h:
        await h.start(Loop())
        await anyio.sleep(15)
        assert await h.drain(60)
        assert round(anyio.current_time()) == 20


@pytest.mark.parametrize("stored", [False, True])
async def test_a_failed_commit_stops_the_harness_and_begins_nothing_further(
    opened, location, ext, log, stored
):
    store = open_store(location)
    commit = store.commit

    def fail():
        if stored:
            commit()
        raise JournalError("the disk is full")

    @ext.task
    class Order(Task[str]):
        @phase
        async def pay(self, ctx):
            log.append("pay")
            store.commit = fail
            return Next(self.ship)

        @phase
        async def ship(self, ctx):
            log.append("ship")
            return Done("shipped")

    with pytest.raises(JournalError, match="the disk is full"):
        async with open_harness(store, ext) as h:
            await h.start(Order(), id="o")
            await anyio.sleep_forever()
    assert log == ["pay"]
    async with opened(ext) as h:
        assert await h.call(Order(), id="o") == "shipped"
    assert log == (["pay", "ship"] if stored else ["pay", "pay", "ship"])


@pytest.mark.parametrize(
    "option", [{"sync": "off"}, {"restart_limit": 0}], ids=lambda option: next(iter(option))
)
async def test_a_wrong_option_is_refused_before_a_file_is_made(opened, tmp_path, option):
    with pytest.raises(HarnessError, match=next(iter(option))):
        async with opened(**option):
            pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("told_by", ["cancelled", "call_blocking", "its owner's context"])
@pytest.mark.parametrize(
    ("stop", "replay", "expected"),
    [
        ("close", "safe", ("whole", None, False)),
        ("close", "unsafe", (None, "interrupted", True)),
        ("abort", "unsafe", (None, "aborted", True)),
        ("timeout", "safe", (None, "timeout", False)),
    ],
)
async def test_what_a_thread_returns_once_told_to_stop_is_not_its_result(
    opened, ext, log, mock_clock, told_by, stop, replay, expected
):
    @ext.tool(replay="safe")
    async def write() -> None:
        await log.stall("began")

    def load(ctx: Context) -> str:
        if log:
            return "whole"
        if told_by == "call_blocking":
            with pytest.raises(HarnessError):
                ctx.call_blocking(write())
        else:
            log.append("began")
            while not ctx.cancelled:
                threading.Event().wait(0.001)
        return "a part"

    tool = ext.tool(replay=replay, timeout=5)(load)

    @ext.tool(replay="safe", timeout=5)
    async def owner(ctx: Context) -> str:
        return await ctx.step("load", lambda: load(ctx), replay=replay)

    async with opened(ext) as h:
        handle = await h.start(owner() if "owner" in told_by else tool(), id="t")
        await log.reaches("began")
        if stop == "abort":
            await handle.abort()
        elif stop == "timeout":
            mock_clock.jump(6)
        if stop != "close":
            await handle.outcome()
    async with opened(ext) as h:
        outcome = await (await h.handle("t")).outcome()
        if "owner" in told_by:
            step = await (await h.handle("t/1")).outcome()
            assert (step.value, step.in_doubt) == (expected[0], expected[2])
        else:
            assert (outcome.value, outcome.code, outcome.in_doubt) == expected
