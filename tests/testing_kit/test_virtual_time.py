"""Virtual time and the seeded order, on both event loops."""

import asyncio
import concurrent.futures
import threading

import anyio
import pytest

from harness import Extension, HarnessError
from harness.testing import run_virtual, simulate

app = Extension("app")
both_loops = pytest.mark.parametrize("event_loop", ["trio", "asyncio"])
YEAR = 365 * 86400


@app.tool(replay="safe")
async def nap(seconds: float) -> None:
    try:
        await anyio.sleep(seconds)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.sleep(1)


@app.tool(timeout=0.001)
def plod() -> str:
    threading.Event().wait(0.01)
    return "in time"


@both_loops
@pytest.mark.parametrize("mode", ["crash", "close", "power"])
def test_a_decade_passes_across_a_restart(event_loop, mode):
    async def main():
        async with simulate() as simulation:
            h = await simulation.open(app)
            await h.start(nap(10 * YEAR), id="n")
            await anyio.sleep(5)
            await (await simulation.restart(mode)).call(nap(10 * YEAR), id="n")
            return anyio.current_time()

    assert run_virtual(main, event_loop=event_loop) == 10 * YEAR + 7


@both_loops
def test_time_stands_still_for_a_thread(event_loop):
    async def main():
        async with simulate() as simulation:
            return await (await simulation.open(app)).call(plod()), anyio.current_time()

    assert run_virtual(main, event_loop=event_loop) == ("in time", 0)


@both_loops
def test_the_order_of_tasks_follows_the_seed(event_loop):
    async def race():
        async def run(n):
            seen.append(n)

        seen = []
        async with anyio.create_task_group() as group:
            for n in range(8):
                group.start_soon(run, n)
        return seen

    first, again, other = (run_virtual(race, event_loop=event_loop, seed=n) for n in (1, 1, 2))
    assert first == again != other


async def in_a_thread_of_its_own(fn):
    future = concurrent.futures.Future()
    threading.Thread(target=lambda: future.set_result(fn())).start()
    await asyncio.wrap_future(future)


@pytest.mark.parametrize(
    "run", [asyncio.to_thread, anyio.to_thread.run_sync, in_a_thread_of_its_own]
)
def test_time_on_asyncio_waits_for_the_authors_own_threads(run):
    async def main():
        async with asyncio.timeout(60):
            await run(lambda: threading.Event().wait(0.01))
        return anyio.current_time()

    # The second run finds the threads of a pool that the first one started.
    assert [run_virtual(main, event_loop="asyncio") for _ in range(2)] == [0, 0]


def test_asyncios_callbacks_keep_their_order_under_any_seed():
    async def main():
        seen = []
        for n in range(8):
            asyncio.get_running_loop().call_soon(seen.append, n)
        await asyncio.sleep(0)
        return seen

    assert run_virtual(main, event_loop="asyncio", seed=1) == list(range(8))


def test_an_unknown_loop_is_refused():
    with pytest.raises(HarnessError, match="'trio' or 'asyncio', not 'uvloop'"):
        run_virtual(anyio.sleep_forever, event_loop="uvloop")
