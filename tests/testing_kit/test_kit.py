"""The testing kit finds what it should, and says where."""

import asyncio
import os
import time

import pytest
import trio

from harness import (
    Context,
    Done,
    Extension,
    HarnessError,
    Next,
    Receive,
    Signal,
    Sleep,
    Task,
    phase,
)
from harness.agent import ModelError, ModelMessage, Request, Text, ToolCall, ToolResult, UserMessage
from harness.testing import ScriptedModel, effect, every_crash, run_alone

app, done = Extension("app"), []
both_loops = pytest.mark.parametrize("event_loop", ["trio", "asyncio"])


class Go(Signal):
    word: str


@app.tool(replay="safe")
async def charge(file: str = "") -> int:
    done.append("charge")
    if file:
        with open(file, "a") as effects:
            effects.write("x")
    return 5


@app.tool
async def post() -> None:
    done.append("post")


@app.tool(replay="safe", timeout=1)
def weigh(ctx: Context) -> int:
    return ctx.call_blocking(charge()) + 2


@app.task
class Order(Task[str]):
    paid: int = 0

    @phase
    async def pay(self, ctx):
        self.paid = await ctx.call(charge())
        return Sleep(7 * 86400, then=self.wait)

    @phase
    async def wait(self, ctx):
        return Receive(Go, then=self.ship)

    @phase
    async def ship(self, ctx, go: Go):
        return Done(go.word * self.paid)


@app.task
class Count(Task[int]):
    left: int

    @phase
    async def tick(self, ctx):
        self.left -= 1
        return Next(self.tick) if self.left else Done(0)


async def order(h):
    handle = await h.start(Order(), id="o")
    await h.send("o", Go("a"), key="go")
    return await handle.result()


def failure_of(test, **options):
    with pytest.raises(AssertionError) as caught:
        every_crash(app, **options)(test)()
    return "\n".join([str(caught.value), *caught.value.__notes__])


async def charged_once(trial):
    done.clear()
    await trial.drive(order)
    assert done == ["charge"]


def test_a_failure_names_the_earliest_point_which_can_be_run_alone(monkeypatch):
    report = failure_of(charged_once)
    assert "after `charge` began, before its result was stored" in report
    assert "o  Order  running" in report
    point = report.partition("HARNESS_CRASH_AT=")[2].split()[0]
    monkeypatch.setenv("HARNESS_CRASH_AT", point)
    assert failure_of(charged_once) == report


@pytest.mark.parametrize("twice", [False, True])
@both_loops
def test_each_side_of_each_commit_is_tried(twice, event_loop):
    stops = []

    @every_crash(app, modes=["crash"], twice=twice, event_loop=event_loop)
    async def sweep(trial):
        assert (await trial.run(Count(3))).value == 0
        stops.append(len(trial.stops))

    sweep()
    # The open, the start, three phases and the close.
    assert stops.count(1) >= 2 * 6 and (stops.count(2) > 50) == twice


@both_loops
def test_a_power_cut_loses_what_only_a_full_sync_keeps(event_loop):
    async def posted_once(trial):
        done.clear()
        await trial.run(post())
        assert len(done) <= 1

    every_crash(app, modes=["power"], event_loop=event_loop)(posted_once)()
    every_crash(app, modes=["crash"], event_loop=event_loop, sync="normal")(posted_once)()
    assert "A power cut" in failure_of(
        posted_once, modes=["power"], event_loop=event_loop, sync="normal"
    )


@both_loops
def test_a_real_process_is_killed(tmp_path, event_loop):
    async def charged_once_in_a_file(trial):
        (file := tmp_path / "effects").write_text("")
        await trial.run(charge(str(file)))
        assert file.read_text() == "x"

    before = os.getpid()
    assert "A SIGKILL after `charge` began" in failure_of(
        charged_once_in_a_file, modes=["kill"], event_loop=event_loop
    )
    assert os.getpid() == before


@both_loops
def test_a_dead_process_has_no_effects_as_it_unwinds(event_loop):
    lock, locks = Extension("lock"), []
    acquire, release = effect(lambda: locks.append(1)), effect(lambda: locks.pop())

    @lock.tool
    async def hold(ctx: Context) -> None:
        acquire()
        try:
            await ctx.details("holding")
        finally:
            release()

    @every_crash(lock, event_loop=event_loop)
    async def never_left_locked(trial):
        locks.clear()
        await trial.run(hold())
        assert not locks

    with pytest.raises(AssertionError):
        never_left_locked()


def test_the_order_of_concurrent_tasks_follows_the_seed():
    def order_with(seed):
        seen = []

        @every_crash(app, modes=["crash"], seed=seed)
        async def race(trial):
            async def run(n):
                seen.append(n)

            async with trio.open_nursery() as nursery:
                for n in range(8):
                    nursery.start_soon(run, n)
            await trial.run(post())

        race()
        return seen

    assert order_with(1) == order_with(1) != order_with(2)


@both_loops
def test_a_test_that_hangs_or_runs_nothing_fails(event_loop):
    async def forgets_the_signal(trial):
        await trial.run(Order())

    async def does_nothing(trial): ...

    assert "still waiting" in failure_of(forgets_the_signal, patience=0.3, event_loop=event_loop)
    with pytest.raises(HarnessError, match="ran no work"):
        every_crash(app)(does_nothing)()


@both_loops
def test_threads_and_lulls_are_swept_and_the_points_are_counted(event_loop, capsys):
    stops = []

    @every_crash(app, event_loop=event_loop)
    async def sweep(trial):
        assert (await trial.run(weigh())).value == 7
        assert await trial.drive(order) == "aaaaa"
        stops.extend(trial.stops)

    sweep()
    assert f"tried {len(stops)} points in sweep" in capsys.readouterr().out
    assert any("once all was waiting" in stop for stop in stops)


def test_a_loose_asyncio_task_dies_with_its_process():
    loose, sent = Extension("loose"), []

    async def send():
        await asyncio.sleep(60)
        sent.append(1)

    @loose.tool(replay="safe")
    async def shielded(ctx: Context) -> None:
        await asyncio.shield(asyncio.gather(send(), ctx.details("sending")))

    @every_crash(loose, event_loop="asyncio", modes=["crash"])
    async def sweep(trial):
        sent.clear()
        await trial.run(shielded())
        await asyncio.sleep(3600)
        assert len(sent) == 1 + any("before its result was stored" in at for at in trial.stops)

    sweep()


def test_a_host_whose_task_group_takes_time_to_unwind_can_be_stopped():
    async def child(h):
        try:
            await h.call(charge(), id="c")
        finally:
            await asyncio.sleep(60)

    async def main(h):
        async with asyncio.TaskGroup() as group:
            group.create_task(child(h))
        return h.record("c").status

    @every_crash(app, event_loop="asyncio")
    async def sweep(trial):
        assert await trial.drive(main) == "completed"

    sweep()


def test_run_alone_on_asyncio_skips_time_and_gives_the_loop_back():
    @Extension("slow").tool
    async def slow() -> int:
        await asyncio.sleep(86400)
        return 1

    async def main():
        began = asyncio.get_running_loop().time()
        assert (await run_alone(slow())).outcome.value == 1
        assert asyncio.get_running_loop().time() >= began + 86400
        began = time.monotonic()
        await asyncio.sleep(0.01)
        assert time.monotonic() - began > 0.005

    asyncio.run(main())


async def test_a_simulation_stops_just_when_something_holds(harness_sim):
    done.clear()
    h = await harness_sim.open(app)
    await h.start(Order(), id="o")
    await harness_sim.stop("crash", when=lambda: h.record("o").wait)
    assert await order(await harness_sim.open(app)) == "aaaaa"
    assert done == ["charge"]


async def test_one_phase_or_tool_runs_alone():
    ran = await run_alone(Order(), fakes={charge: lambda file: 2})
    assert (ran.then, ran.task, ran.calls, ran.outcome) == ("wait", Order(2), [charge("")], None)
    assert (await run_alone(Order(3), Go("b"), phase="ship")).outcome.value == "bbb"
    assert (
        "declined"
        in (await run_alone(Order(), fakes={charge: OSError("declined")})).outcome.message
    )
    assert (await run_alone(charge())).outcome.value == 5


USER, CALL = UserMessage((Text("hi"),)), ModelMessage((ToolCall("a", "charge"),))
RESULT = ToolResult((Text("5"),), "a", "charge")


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [CALL, RESULT],
        [USER, CALL, USER],
        [USER, RESULT],
        [USER, CALL, RESULT, RESULT],
        [USER, CALL, RESULT, CALL, RESULT],
        [UserMessage((Text(" "),))],
        [USER, ModelMessage((Text("hello"),))],
    ],
)
async def test_the_scripted_model_refuses_what_a_provider_would(messages):
    with pytest.raises(ModelError, match="invalid request"):
        await ScriptedModel("never").respond(Request("", messages), print)
