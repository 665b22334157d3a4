"""On asyncio, an author's code runs on the host's loop, and aborts and timeouts reach it."""

import asyncio
import functools
import threading

import anyio
import pytest
import trio

import harness
from harness import Context, Extension, Failed, JournalBusy, JournalError, Retry, aio
from harness.agent import Agent, conversation
from harness.journal import open_reader, open_store
from harness.testing import ScriptedModel

app = Extension("app")


def on_asyncio(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "j.db"


@app.tool(replay="safe")
async def take(ctx: Context) -> str:
    ctx.deps["began"].set()
    return await ctx.deps["queue"].get()


@take.on_abort
async def put_back(ctx, call, reason):
    await asyncio.sleep(0)
    ctx.deps["reason"] = reason


@app.tool(replay="safe")
async def both(ctx: Context) -> list[str]:
    return await asyncio.gather(ctx.call(take(), key="a"), ctx.call(take(), key="b"))


@app.tool(timeout=0.01)
async def dawdle() -> None:
    await asyncio.sleep(3600)


@app.tool
def plod(ctx: Context) -> str:
    ctx.harness.deps["loop"].call_soon_threadsafe(ctx.deps["began"].set)
    ctx.deps["release"].wait(30)
    return "done anyway"


@app.tool(replay="safe")
async def hasty(ctx: Context) -> str:
    try:
        async with asyncio.timeout(0.01):
            return await ctx.call(take())
    except TimeoutError:
        return "a branch that a replay might not take"


@app.tool
async def for_trio() -> None:
    await trio.sleep(0.001)


@app.tool
async def for_asyncio() -> None:
    await asyncio.sleep(0.001)


clerk = app.add(Agent("clerk", model=ScriptedModel(both(), "Both."), tools=[both]))


def deps():
    return {"queue": asyncio.Queue(), "began": asyncio.Event(), "loop": asyncio.get_running_loop()}


@on_asyncio
async def test_a_conversation_uses_the_hosts_queue_across_a_restart(path):
    async with aio.open_harness(path, app, deps=deps()) as h:
        await (await conversation(h, "c", clerk)).submit("go", id="q")
        await h.deps["began"].wait()
    async with aio.open_harness(path, app, deps=deps()) as h:
        for word in ("tea", "tea"):
            h.deps["queue"].put_nowait(word)
        chat = await conversation(h, "c", clerk)
        assert await chat.ask("go", id="q") == "Both."
        assert chat.transcript()[2].text == '["tea","tea"]'
    assert asyncio.all_tasks() == {asyncio.current_task()}


@on_asyncio
async def test_an_abort_and_a_timeout_reach_asyncio_code(path):
    async with aio.open_harness(path, app, deps=deps()) as h:
        handle = await h.start(take())
        await h.deps["began"].wait()
        await handle.abort()
        assert ((await handle.outcome()).status, h.deps["reason"]) == ("aborted", "requested")
        assert (await (await h.start(dawdle())).outcome()).code == "timeout"


@on_asyncio
async def test_a_threads_result_is_kept_through_a_close(path):
    release = threading.Event()
    async with aio.open_harness(path, app, deps=deps() | {"release": release}) as h:
        await h.start(plod(), id="p")
        await h.deps["began"].wait()
        with pytest.raises(JournalBusy):
            async with aio.open_harness(path):
                pass
        asyncio.get_running_loop().call_later(0.01, release.set)
    async with aio.open_harness(path, app) as h:
        assert await h.call(plod(), id="p") == "done anyway"


@on_asyncio
async def test_an_own_deadline_over_a_durable_wait_fails_when_it_strikes(path):
    async with aio.open_harness(path, app, deps=deps()) as h:
        with pytest.raises(Failed, match="timeout="):
            await h.call(hasty())


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
@on_asyncio
async def test_cancelling_the_host_is_a_clean_close(path, library):
    async def host(cancel):
        async with aio.open_harness(path, app, deps=deps()) as h:
            handle = await h.start(take(), id="t")
            await h.deps["began"].wait()
            cancel()
            await handle.result()

    if library == "anyio":
        with anyio.CancelScope() as scope:
            await host(scope.cancel)
    else:
        task = asyncio.create_task(host(lambda: task.cancel()))
        with pytest.raises(asyncio.CancelledError):
            await task
    await asyncio.sleep(0)
    with open_reader(path) as reader:
        assert (reader.record("t").status, reader.left_open()) == ("running", False)


def test_a_loop_that_is_torn_down_fails_no_work(path):
    async def main():
        began = deps()

        async def host():
            async with aio.open_harness(path, app, deps=began) as h:
                await h.call(take(), id="t")

        began["host"] = asyncio.create_task(host())
        await began["began"].wait()

    asyncio.run(main())
    with open_reader(path) as reader:
        assert reader.record("t").status == "running"


@on_asyncio
async def test_a_failed_commit_ends_the_hosts_block(path):
    def fail():
        raise JournalError("the disk is full")

    store = open_store(path)
    with pytest.raises(JournalError, match="the disk is full"):
        async with aio.open_harness(store, app) as h:
            store.commit = fail
            await h.call(for_asyncio())
    assert not asyncio.current_task().cancelling()


@on_asyncio
async def test_trio_code_on_asyncio_names_the_remedy(path):
    with pytest.raises(RuntimeError, match=r"harness\.aio\.open_harness"):
        async with harness.open_harness(path):
            pass
    async with aio.open_harness(path, app) as h:
        with pytest.raises(Failed, match=r"use `harness\.open_harness`"):
            await h.call(for_trio())


async def test_asyncio_code_on_trio_names_the_remedy(path):
    async with harness.open_harness(path, app) as h:
        with pytest.raises(Failed, match=r"use `harness\.aio\.open_harness`"):
            await h.call(for_asyncio())


@app.tool(replay="safe")
async def impatient(ctx: Context) -> None:
    try:
        await asyncio.wait_for(ctx.call(take(), key="take"), 0.01)
    except TimeoutError:
        await ctx.call(for_asyncio())


async def fail_soon():
    await asyncio.sleep(0.001)
    raise ConnectionError


@app.tool(replay="safe", retry=Retry(2, delay=0))
async def grouped(ctx: Context) -> str:
    async with asyncio.TaskGroup() as group:
        group.create_task(fail_soon() if ctx.attempt == 1 else ctx.deps["queue"].put("tea"))
        return await ctx.call(take())


@app.tool(replay="safe")
async def forgiving(ctx: Context) -> str:
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.call(dawdle(), key="a"))
            group.create_task(ctx.call(take(), key="b"))
    except* Failed:
        await ctx.call(for_asyncio())
    return "went on"


@app.tool
async def awaits_what_it_cancelled() -> None:
    (task := asyncio.create_task(asyncio.sleep(3600))).cancel()
    await task


@on_asyncio
async def test_wait_for_cannot_lead_to_a_second_branch(path):
    async with aio.open_harness(path, app, deps=deps()) as h:
        with pytest.raises(Failed, match="timeout="):
            await h.call(impatient())
        assert h.list(name="for_asyncio") == []


@on_asyncio
async def test_failures_in_task_groups_are_retried_or_handled_and_harm_no_other_call(path):
    async with aio.open_harness(path, app, deps=deps()) as h:
        assert await h.call(grouped()) == "tea"
        assert await h.call(forgiving()) == "went on"
        for handle in await h.start_all([awaits_what_it_cancelled() for _ in range(9)]):
            assert (await handle.outcome()).message == "CancelledError"
