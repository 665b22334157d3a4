"""No call runs in an `asyncio.Task` that another has a hold on, whatever the loop."""

import asyncio
import weakref

import anyio
import pytest
import uvloop

from harness import Context, Extension, Failed, JournalError, aio
from harness.journal import open_store

app = Extension("app")


def eager_loop():
    if not hasattr(asyncio, "eager_task_factory"):
        pytest.skip("eager tasks came with Python 3.12")
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


@pytest.fixture(params=[asyncio.new_event_loop, eager_loop, uvloop.new_event_loop])
def hosted(request, tmp_path):
    """Runs `main(h)` on one kind of loop."""

    async def host(main):
        async with aio.open_harness(tmp_path / "j.db", app, deps=[]) as h:
            return await main(h)

    with asyncio.Runner(loop_factory=request.param) as runner:
        yield lambda main: runner.run(host(main))


@app.tool(replay="safe")
async def register(ctx: Context) -> None:
    ctx.deps.append(asyncio.current_task())


@app.tool
async def cancel_the_registered(ctx: Context) -> list[bool]:
    cancelled = [task.cancel() for task in ctx.deps]
    await asyncio.sleep(0)
    return cancelled


HOLDS = {
    "weak reference": lambda task, kept: kept.append(weakref.ref(task)),
    "method": lambda task, kept: kept.append(task.cancel),
    "done callback": lambda task, kept: task.add_done_callback(lambda _: None),
    "cancellation that was taken back": lambda task, kept: (task.cancel(), task.uncancel()),
}


@app.tool(replay="safe")
async def leave_a_hold(ctx: Context, hold: str, waits: bool) -> str:
    task = asyncio.current_task()
    if waits:
        await asyncio.to_thread(int)
    name = task.get_name()
    task.set_name("held")
    HOLDS[hold](task, ctx.deps)
    return name


@app.tool
def square(number: int) -> int:
    return number**2


@app.tool(replay="safe")
async def squares(ctx: Context) -> list[int]:
    return await asyncio.gather(*(ctx.call(square(n), key=str(n)) for n in range(4)))


@app.tool(timeout=0.001)
async def stall() -> None:
    await asyncio.Event().wait()


@app.tool(replay="safe")
async def with_a_deadline(ctx: Context, over_the_call: bool) -> int:
    async with asyncio.timeout(60):
        if over_the_call:
            return await ctx.call(square(3))
    async with asyncio.timeout(None):
        return await ctx.call(square(2))


def test_the_task_of_a_finished_call_is_done_and_cancels_no_other(hosted):
    async def main(h):
        for _ in range(5):
            await h.call(register())
        for handle in await h.start_all([register() for _ in range(95)]):
            await handle.result()
        assert len(set(h.deps)) == 100
        return await h.call(cancel_the_registered())

    assert hosted(main) == [False] * 100


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("hold", HOLDS)
def test_any_kind_of_hold_on_a_task_keeps_other_calls_out_of_it(hosted, hold, waits):
    async def main(h):
        handles = await h.start_all([leave_a_hold(hold, waits) for _ in range(20)])
        return {await handle.result() for handle in handles}

    assert hosted(main) == {"harness worker"}


def test_gathered_calls_threads_and_timeouts_work(hosted):
    async def main(h):
        return await h.call(squares()), (await (await h.start(stall())).outcome()).code

    assert hosted(main) == ([0, 1, 4, 9], "timeout")


def test_a_wait_under_an_asyncio_timeout_is_refused_before_it_starts_anything(hosted):
    async def main(h):
        with pytest.raises(Failed, match="timeout="):
            await h.call(with_a_deadline(True))
        assert h.list(name="square") == []
        return await h.call(with_a_deadline(False))

    assert hosted(main) == 4


@pytest.mark.parametrize("passes", range(12))
def test_a_loop_can_be_torn_down_after_any_pass(tmp_path, passes):
    async def main():
        async def host():
            async with aio.open_harness(tmp_path / "j.db", app, deps=tasks) as h:
                opened.set()
                while True:
                    await h.call(register())

        opened = asyncio.Event()
        tasks.append(asyncio.create_task(host()))
        await opened.wait()
        for _ in range(passes):
            await asyncio.sleep(0)

    tasks = []
    asyncio.run(main())
    assert tasks[0].cancelled()


def test_a_failed_commit_and_a_cancelled_scope_at_once_stay_inside_the_scope(tmp_path):
    async def main():
        def fail(batch):
            asyncio.get_running_loop().call_soon(scope.cancel)
            raise JournalError("the disk is full")

        store = open_store(tmp_path / "j.db")
        with pytest.raises(JournalError, match="disk is full"), anyio.CancelScope() as scope:
            async with aio.open_harness(store, app) as h:
                store.stage = fail
                await h.call(square(2))
        return asyncio.current_task().cancelling()

    assert asyncio.run(main()) == 0
