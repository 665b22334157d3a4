"""No answer of the server is passed on until the event loop has had another turn."""

import sys
import threading
import traceback
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from harness import (
    Call,
    Context,
    Done,
    Extension,
    Join,
    Limit,
    Schedule,
    Sleep,
    Task,
    connect_async,
    phase,
)
from harness.agent import conversation
from harness.runtime.core import table
from harness.runtime.io import slices
from harness.testing import ScriptedModel
from harness_ext import jobs
from harness_ext.coding import Workspace
from harness_ext.postgres import memory, recall
from tests.kernel.conftest import Log, open_harness
from tests.postgres.market import Add, Close, Gather, Till, clerk, id_in, market, scripted, working

app, log = Extension("app"), Log()


@pytest.fixture
def heartbeat(relay):
    """`async with heartbeat() as blocked`: the list gets the stack of each read that blocks."""

    @asynccontextmanager
    async def beating():
        beat, blocked, thread = threading.Event(), [], threading.get_ident()

        def hold_back():
            beat.clear()
            # A loop that is only slow is somewhere else, or beats in the end.
            while relay.before_reply is hold_back and not beat.wait(0.05):
                stack = "".join(traceback.format_stack(sys._current_frames()[thread], 22))
                if "postgres/database.py" in stack:
                    blocked.append(stack)
                    return

        async def keep_beating():
            while True:
                beat.set()
                await anyio.sleep(0.001)

        async with anyio.create_task_group() as group:
            group.start_soon(keep_beating)
            usual, relay.before_reply = relay.before_reply, hold_back
            try:
                yield blocked
            finally:
                relay.before_reply = usual
                group.cancel_scope.cancel()

    return beating


@app.tool(replay="safe", limit=Limit(100, every=60, per=lambda args: args.n))
async def double(n: int) -> int:
    log.append(f"double {n}")
    return 2 * n


@app.tool(replay="safe")
async def long_sum(ctx: Context) -> int:
    total = sum([await ctx.start(double(n)).result() for n in range(5)])
    ctx.append("progress", total, live=True)
    await log.stall_once("summed")
    await ctx.send("till", Add(total))
    return total


@app.tool(replay="safe")
async def flaky(ctx: Context) -> int:
    log.append("flaky")
    doubled = await ctx.call(double(9))
    return doubled // (log.count("flaky") - 1)


@app.task
class Nap(Task[int]):
    seconds: float

    @phase
    async def start(self, ctx):
        return Sleep(self.seconds, then=self.wake)

    @phase
    async def wake(self, ctx):
        return Done(1)


@app.task
class Dormitory(Task[int]):
    @phase
    async def start(self, ctx):
        return Join([ctx.start(Nap(10**6)) for _ in range(4)], then=self.end)

    @phase
    async def end(self, ctx, outcomes):
        return Done(len(outcomes))


async def test_the_heartbeat_does_notice_a_read_that_blocks(relay, url, heartbeat):
    async with heartbeat() as blocked, open_harness(relay.through(url), app) as h:
        assert (await h.read(lambda _: h.list()), blocked) == ([], [])
        h.list()
        assert "in list" in blocked[0]


@pytest.mark.parametrize("trees", ["small", "large"])
async def test_a_runner_never_waits_for_the_server_on_its_loop(
    relay, url, heartbeat, monkeypatch, trees
):
    monkeypatch.setattr(table, "_PARKED_KEPT", 0)
    monkeypatch.setattr(slices, "ITEMS_MAX", 2)
    monkeypatch.setattr(slices, "ROWS_MAX", 4)
    monkeypatch.setattr(memory, "_RESTING_BYTES_MAX", 20_000)
    if trees == "large":
        monkeypatch.setattr(recall, "_SMALL", (0, 0))
    url, skew = relay.through(url), []
    log.clear()

    def clock():
        return (datetime.now(UTC) + timedelta(hours=len(skew))).timestamp()

    async with heartbeat() as blocked:
        async with open_harness(url, app, market, clock=clock) as h:
            await h.start_all({f"nap {n}": Nap(1000) for n in range(5)})
            await h.start_all({"sum": long_sum(), "dorm": Dormitory(), "flaky": flaky()})
            await h.start(Gather([await h.start(Till(), id="till")]), id="gather")
            await h.send("till", Add(1), key="first")
            await (await conversation(h, "chat", clerk)).ask("Hello")
            await h.add_schedule(Schedule("hourly", double(7), every=3600))
            await log.reaches("summed")
            await log.reaches("flaky")
        skew.append("an hour")
        async with open_harness(url, app, market, clock=clock) as h, connect_async(url) as client:
            assert await h.call(long_sum(), id="sum") == 20
            assert [await (await h.handle(f"nap {n}")).result() for n in range(5)] == [1] * 5
            await log.reaches("double 7")
            assert await h.send("till", Add(1), key="first") == "duplicate"
            assert await (await client.send("till", Add(2), key="second")).reply() == "delivered"
            assert await (await client.start(double(3), id="six")).result() == 6
            assert await h.request("till", Close()) == 23
            assert await (await h.handle("gather")).result() == [23]
            await (await h.handle("flaky")).outcome()
            assert await (await h.retry("flaky")).result() == 18
            assert await h.abort("dorm")
            chat = await conversation(h, "chat", clerk)
            assert await (await chat.fork("other")).ask("Again") == "Noted."
            assert [e.detail async for e in h.watch(0, stream="progress", until="sum")] == ["20"]
            await h.idle()
            assert await h.delete("sum")
            assert await h.prune(0) > 10
    assert not blocked, blocked[0]


async def test_nor_does_a_worker_whose_code_reaches_into_other_partitions(relay, url, heartbeat):
    async def reach_out(ctx):
        await ctx.send(far, Add(2))
        handle = await ctx.harness.handle(far)
        await ctx.harness.request(far, Close())
        return await handle.result()

    far = id_in(1)
    async with heartbeat() as blocked, working(f"{relay.through(url)}&partitions=4") as client:
        await (await client.start(Till(), id=far)).reply()
        assert await (await client.start(scripted(reach_out), id=id_in(2))).result() == 2
    assert not blocked, blocked[0]


async def test_nor_do_jobs_and_coding_tools(relay, url, heartbeat, tmp_path):
    coder = Extension("coder")
    workspace = coder.add(Workspace(tmp_path))
    model = ScriptedModel(Call("update_task", {"title": "Look"}), Call("finish", {"summary": "Ok"}))
    fixer = coder.add(jobs.Worker("fixer", model=model))
    async with heartbeat() as blocked:
        async with open_harness(relay.through(url), coder) as h:
            job = await (await fixer.start(h, "job", "Mend it")).result()
            command = await h.call(workspace.shell("echo hello", background=True))
            await h.call(workspace.read_shell(command, wait=30))
        async with open_harness(relay.through(url), coder) as h:
            shown = await h.call(workspace.read_shell(command))
    assert (job.status, len(job.checklist), shown) == ("done", 1, "hello\n[Exit code 0]")
    assert not blocked, blocked[0]
