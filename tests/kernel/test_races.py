"""Code that races its own keyed waits takes the same branch when it runs again."""

import asyncio

import anyio
import pytest

from harness import Context, Failed, Retry, Signal


class Note(Signal):
    pass


@pytest.fixture
def tools(ext, log):
    @ext.tool(replay="safe")
    async def declined() -> str:
        if "mended" not in log:
            raise PermissionError
        return "paid"

    @ext.tool(replay="safe")
    async def slow(fails: bool = False) -> str:
        await log.reaches("go on")
        if fails:
            raise LookupError
        return "packed"

    return declined, slow


async def test_the_loser_to_a_failure_loses_again(ending, opened, ext, log, tools):
    declined, slow = tools

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> list[str]:
        ended = []

        async def rival(work, key):
            try:
                ended.append(await ctx.call(work, key=key))
            except Failed as failed:
                ended.append(failed.exception)
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(rival, slow(), "slow")
            await anyio.wait_all_tasks_blocked()
            group.start_soon(rival, declined(), "card")
        await ctx.memo("went on", True)
        await log.stall_once("raced")
        return ended

    async with ending(ext) as h:
        await h.start(order(), id="o")
        await log.reaches("raced")
        log.append("go on")
        assert await (await h.handle("o/slow")).result() == "packed"
    async with opened(ext) as h:
        assert await h.call(order(), id="o") == ["PermissionError"]


async def test_the_body_itself_can_lose(ending, opened, ext, log, tools):
    _, slow = tools

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> str:
        async def listen():
            await ctx.receive(Note, key="note")
            group.cancel_scope.cancel()

        result = "called off"
        async with anyio.create_task_group() as group:
            group.start_soon(listen)
            result = await ctx.call(slow(), key="slow")
        await ctx.memo("went on", True)
        await log.stall_once("raced")
        return result

    async with ending(ext) as h:
        await h.send(await h.start(order(), id="o"), Note())
        await log.reaches("raced")
        log.append("go on")
        assert await (await h.handle("o/slow")).result() == "packed"
    async with opened(ext) as h:
        assert await h.call(order(), id="o") == "called off"


@pytest.mark.parametrize("late", ["the body", "another task"])
async def test_a_wait_that_begins_after_the_race_is_over_loses_again(
    ending, opened, ext, log, tools, late
):
    _, slow = tools

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> list[str]:
        packing, ended, won = ctx.start(slow(), key="slow"), [], anyio.Event()

        async def win():
            ended.append(await ctx.memo("winner", "cached"))
            group.cancel_scope.cancel()
            won.set()

        async def lose():
            with anyio.CancelScope(shield=True):
                await won.wait()
            ended.append(await packing.result())

        async with anyio.create_task_group() as group:
            group.start_soon(win if late == "the body" else lose)
            await (lose() if late == "the body" else win())
        await ctx.memo("went on", True)
        await log.stall_once("raced")
        return ended

    async with ending(ext) as h:
        await h.start(order(), id="o")
        await log.reaches("raced")
        log.append("go on")
        assert await (await h.handle("o/slow")).result() == "packed"
    async with opened(ext) as h:
        assert await h.call(order(), id="o") == ["cached"]


async def test_the_body_can_call_off_a_listener(opened, ext, log, tools):
    @ext.tool(replay="safe")
    async def order(ctx: Context) -> str:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: ctx.receive(Note, key="note"))
            result = await ctx.call(tools[1](), key="slow")
            group.cancel_scope.cancel()
        return result

    async with opened(ext) as h:
        log.append("go on")
        assert await h.call(order()) == "packed"


async def test_a_retry_waits_again_for_what_the_mended_failure_cancelled(opened, ext, log, tools):
    declined, slow = tools

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> str:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(lambda: ctx.call(declined(), key="card"))
                return await ctx.call(slow(), key="slow")
        finally:
            await ctx.memo("tidied", True)

    async with opened(ext) as h:
        assert (await (await h.start(order(), id="o")).outcome()).status == "failed"
        log.extend(["mended", "go on"])
        assert await (await h.retry("o")).result() == "packed"


async def test_a_wait_that_a_passing_error_cancelled_is_no_loser(opened, ext, log, tools):
    @ext.tool(replay="safe", retry=Retry(2, delay=0))
    async def order(ctx: Context) -> list[str]:
        ended = []

        async def pack():
            await ctx.memo("box", 1)
            handle = ctx.start(tools[1](), key="slow")
            log.append("packing")
            ended.append(await handle.result())

        async with anyio.create_task_group() as group:
            group.start_soon(pack)
            await log.reaches("packing")
            if ctx.attempt == 1:
                raise ConnectionError
            log.append("go on")
        return ended

    async with opened(ext) as h:
        assert await h.call(order()) == ["packed"]


@pytest.mark.only_on("asyncio")
@pytest.mark.parametrize("goes_on", ["with a wait", "with none"])
async def test_a_loser_that_is_told_late_loses_in_the_next_attempt(opened, ext, log, goes_on):
    @ext.tool(replay="safe", retry=Retry(2, delay=0.001))
    async def order(ctx: Context) -> list[str]:
        note = asyncio.create_task(ctx.receive(Note, key="note"))
        cached = asyncio.create_task(ctx.memo("cached", True))
        done, rest = await asyncio.wait([note, cached], return_when=asyncio.FIRST_COMPLETED)
        log.append(done == {cached})
        for loser in rest:
            loser.cancel()
        if goes_on == "with a wait":
            await ctx.memo("went on", True)
        else:
            await asyncio.wait(rest)
        if len(log) == 1:
            await ctx.harness.send("o", Note())
            raise OSError
        return [type(await ctx.receive(Note, timeout=5)).__name__]

    async with opened(ext) as h:
        assert await h.call(order(), id="o") == ["Note"]
    assert log == [True, True]


@pytest.mark.only_on("asyncio")
async def test_a_signal_that_came_as_its_wait_lost_is_seen_once_after_an_error(opened, ext, log):
    @ext.tool(replay="safe", retry=Retry(2, delay=0.001))
    async def order(ctx: Context) -> Note:
        note = asyncio.create_task(ctx.receive(Note, key="note"))
        await asyncio.create_task(ctx.memo("cached", True))
        if not log:
            log.append("failed")
            note.cancel()
            await ctx.harness.send("o", Note())
            raise OSError
        return await note

    async with opened(ext) as h:
        assert await h.call(order(), id="o") == Note()
        assert h.journal.signals() == []
