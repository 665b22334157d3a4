"""Retries are replays, and timeouts are stored."""

import threading

import anyio
import pytest

from harness import Context, Done, Failed, Next, Retry, Task, phase


def now():
    return round(anyio.current_time())


async def test_back_off_grows_and_is_kept_through_a_restart(
    ending, opened, ext, log, autojump_clock
):
    @ext.tool(replay="safe", retry=Retry(4, delay=10, factor=3))
    async def flaky(ctx: Context) -> None:
        log.append((ctx.attempt, now()))
        raise OSError(f"attempt {ctx.attempt}")

    async with ending(ext) as h:
        await h.start(flaky(), id="f")
        await anyio.sleep(25)
    async with opened(ext) as h:
        with pytest.raises(Failed, match="attempt 4"):
            await h.call(flaky(), id="f")
    assert log == [(1, 0), (2, 10), (3, 40), (4, 130)]


async def test_a_retry_has_the_stored_fields_the_same_keys_and_the_same_children(opened, ext, log):
    @ext.tool
    async def charge() -> None:
        log.append("charged")

    @ext.task
    class Order(Task[tuple[int, int]]):
        count: int = 0

        @phase(retry=Retry(3, delay=0))
        async def pay(self, ctx):
            self.count += 1
            await ctx.call(charge())
            await ctx.call(charge(), key="tip")
            log.append(ctx.idempotency_key)
            if ctx.attempt < 3:
                raise OSError
            return Next(self.ship)

        @phase
        async def ship(self, ctx):
            return Done((self.count, ctx.attempt))

        async def abort(self, ctx, reason):
            log.append("compensated")

    async with opened(ext) as h:
        handle = await h.start(Order())
        assert await handle.result() == (1, 1)
        assert log == ["charged"] * 2 + [handle.idempotency_key] * 3


async def test_a_childs_failure_does_not_retry_its_owner(opened, ext, log):
    @ext.tool
    async def child() -> None:
        raise OSError("declined")

    @ext.tool(replay="safe", retry=Retry(3, delay=0))
    async def owner(ctx: Context) -> None:
        log.append("owner")
        await ctx.call(child())

    async with opened(ext) as h:
        with pytest.raises(Failed, match="declined"):
            await h.call(owner())
    assert log == ["owner"]


async def test_what_an_earlier_attempt_started_is_aborted_as_leftover(opened, ext, log):
    @ext.tool(replay="safe")
    async def spare() -> None:
        await log.stall("spare")

    @ext.tool(replay="safe", retry=Retry(2, delay=0))
    async def owner(ctx: Context) -> None:
        if ctx.attempt == 1:
            ctx.start(spare())
            await log.reaches("spare")
            raise OSError

    async with opened(ext) as h:
        await h.call(owner(), id="o")
        assert (h.record("o/1").status, h.record("o/1").abort_reason) == ("aborted", "leftover")


@pytest.mark.parametrize(("trouble", "runs"), [("refused", 3), ("reset", 1), ("timeout", 1)])
async def test_an_unsafe_tool_is_retried_only_for_what_it_names(
    opened, ext, log, autojump_clock, trouble, runs
):
    @ext.tool(retry=Retry(3, on=ConnectionRefusedError), timeout=5)
    async def charge() -> None:
        log.append("ran")
        if trouble == "timeout":
            await anyio.sleep_forever()
        raise ConnectionRefusedError if trouble == "refused" else ConnectionResetError

    async with opened(ext) as h:
        assert (await (await h.start(charge())).outcome()).status == "failed"
    assert len(log) == runs


@pytest.mark.parametrize("cut_in", ["the pause", "the second attempt"])
async def test_a_restart_interrupts_an_unsafe_retry_only_inside_an_attempt(
    ending, opened, ext, log, autojump_clock, cut_in
):
    @ext.tool(retry=Retry(2, delay=10, on=ConnectionRefusedError))
    async def charge(ctx: Context) -> None:
        log.append(ctx.attempt)
        if ctx.attempt == 1:
            raise ConnectionRefusedError
        await anyio.sleep(10)

    async with ending(ext) as h:
        await h.start(charge(), id="c")
        await anyio.sleep(5 if cut_in == "the pause" else 15)
    async with opened(ext) as h:
        outcome = await (await h.handle("c")).outcome()
    assert outcome.code == (None if cut_in == "the pause" else "interrupted")
    assert log == [1, 2]


async def test_a_timeout_is_for_each_attempt(opened, ext, log, autojump_clock):
    @ext.tool(replay="safe", timeout=10, retry=Retry(3, delay=1, factor=1))
    async def slow() -> None:
        await log.stall(now())

    @slow.on_abort
    async def note(ctx, call, reason):
        log.append(reason)

    async with opened(ext) as h:
        outcome = await (await h.start(slow())).outcome()
    assert (outcome.status, outcome.code, outcome.began) == ("failed", "timeout", True)
    assert (log, now()) == ([0, 11, 22, "timeout"], 32)


async def test_a_callers_timeout_is_stored_and_aborts_the_child(
    ending, opened, ext, log, autojump_clock
):
    @ext.tool(replay="safe")
    async def slow() -> None:
        await anyio.sleep_forever()

    @slow.on_abort
    async def note(ctx, call, reason):
        log.append((reason, now()))

    @ext.tool(replay="safe")
    async def owner(ctx: Context) -> str:
        with pytest.raises(Failed) as caught:
            await ctx.call(slow(), timeout=60)
        return caught.value.code

    async with ending(ext) as h:
        await h.start(owner(), id="o")
        await h.start(slow(), id="root", timeout=90)
        await anyio.sleep(45)
    async with opened(ext) as h:
        assert await h.call(owner(), id="o") == "timeout"
        assert (await (await h.handle("root")).outcome()).code == "timeout"
    assert log == [("timeout", 60), ("timeout", 90)]


@pytest.mark.parametrize("follows", ["retry", "handler"])
async def test_a_retry_and_a_handler_wait_for_a_thread_that_timed_out(
    opened, ext, log, mock_clock, follows
):
    release = threading.Event()

    @ext.tool(replay="safe", timeout=5, retry=Retry(2 if follows == "retry" else 1, delay=0))
    def stuck(ctx: Context) -> None:
        if ctx.attempt == 2:
            return log.append("retry")
        log.append("began")
        release.wait(30)
        log.append(f"left, cancelled: {ctx.cancelled}")
        raise InterruptedError

    @stuck.on_abort
    async def note(ctx, call, reason):
        log.append("handler")

    async with opened(ext) as h:
        handle = await h.start(stuck())
        await log.reaches("began")
        for _ in range(3):
            mock_clock.jump(60)
            await h.append("test", "time for anything that doesn't wait to go ahead")
        release.set()
        outcome = await handle.outcome()
    assert log == ["began", "left, cancelled: True", follows]
    assert outcome.code == (None if follows == "retry" else "timeout")


@pytest.mark.parametrize("result", [float("nan"), "\ud800"], ids=ascii)
async def test_a_body_that_returned_is_not_retried_for_its_result(opened, ext, log, result):
    @ext.tool(retry=Retry(3, delay=0, on=Exception))
    async def charge() -> type(result):
        log.append("charged")
        return result

    async with opened(ext) as h:
        with pytest.raises(Failed, match="can't be stored"):
            await h.call(charge())
    assert log == ["charged"]
