"""What becomes of nested calls when the process ends under them. `c1` is the outer call."""

import re
from contextlib import aclosing

import anyio
import pytest

from harness import Call, Context, Extension, Failed, KeyConflict, Task, phase
from harness.agent import Agent, conversation
from harness.testing import ScriptedModel


async def outcome_of(h, id):
    return await (await h.handle(id)).outcome()


def fate(outcome):
    return outcome.status, outcome.code, outcome.abort_reason


class Outer:
    """The call of the tool `outer`, which the host makes, or a model in a conversation."""

    def __init__(self, agent):
        self.agent = agent
        self.root = "chat#1" if agent else "c1"
        self.id = "chat#1/call-1" if agent else "c1"

    async def start(self, h):
        if self.agent:
            return await (await conversation(h, "chat", self.agent)).submit("go", id="1")
        return await h.start(Call("outer"), id="c1")

    async def outcome(self, h, answered=True):
        """The call's outcome, once the submission around it has ended too."""
        if self.agent:
            answer = await (await self.start(h)).wait()
            assert answer.status == ("done" if answered else "unanswered")
        return await outcome_of(h, self.id)

    async def result(self, h):
        return (await self.outcome(h)).unwrap()

    def ends(self, h):
        ended = [event.task for event in h.journal.events() if event.kind == "ended"]
        return [id for id in ended if id.startswith(self.id)]


@pytest.fixture(params=["by the host", "by a model"])
def c1(request, ext):
    if request.param == "by the host":
        return Outer(None)
    model = ScriptedModel(Call("outer"), "Done.")
    return Outer(ext.add(Agent("agent", model=model, tools=["outer"])))


@pytest.fixture
def jobs(log):
    """An extension with one task, Job, which stays in its phase."""
    jobs = Extension("jobs")

    @jobs.task
    class Job(Task[None]):
        @phase
        async def work(self, ctx):
            await log.stall("phase")

        async def abort(self, ctx, reason):
            log.append(f"handler: {reason}")

    return jobs


@pytest.fixture
def job_two_levels_down(ext):
    @ext.tool(replay="safe")
    async def middle(ctx: Context) -> None:
        await ctx.call(Call("Job"))

    @ext.tool
    async def outer(ctx: Context) -> None:
        await ctx.call(middle())


async def test_calls_in_flight_under_an_unsafe_call_are_abandoned(ending, opened, ext, c1, log):
    @ext.tool(replay="safe")
    async def reporting(ctx: Context) -> int:
        ctx.output("half way")
        await ctx.details({"rows": 5})
        await log.stall("reporting")

    @ext.tool(replay="safe")
    async def held() -> None:
        log.append("held")

    @ext.before_tool
    async def hold(ctx, call):
        if call.name == "held":
            await log.stall_once("hook")

    @ext.tool
    async def outer(ctx: Context) -> None:
        for handle in [ctx.start(reporting()), ctx.start(held())]:
            await handle.result()

    async with ending(ext) as h:
        await c1.start(h)
        await log.reaches("reporting")
        await log.reaches("hook")
        cursor = h.journal.latest()[0].seq

    async with opened(ext) as h:
        seen_ending = []
        async with aclosing(h.watch(after=cursor)) as events:
            while c1.id not in seen_ending:
                if (event := await anext(events)).kind == "ended":
                    seen_ending.append(event.task)
        assert sorted(seen_ending[:-1]) == [f"{c1.id}/1", f"{c1.id}/2"]

        begun, not_begun = await outcome_of(h, f"{c1.id}/1"), await outcome_of(h, f"{c1.id}/2")
        assert fate(begun) == ("aborted", "interrupted", "restart")
        assert (begun.output, begun.details, begun.value) == ("half way", {"rows": 5}, None)
        assert fate(not_begun) == ("aborted", "abandoned", "restart")
        assert (begun.began, not_begun.began) == (True, False)
        assert fate(await c1.outcome(h)) == ("failed", "interrupted", None)
        assert h.live() == []
    assert sorted(log) == ["hook", "reporting"]


async def test_a_task_deep_under_an_unsafe_call_runs_only_its_handler(
    ending, opened, ext, c1, jobs, log, job_two_levels_down
):
    async with ending(ext, jobs) as h:
        await c1.start(h)
        await log.reaches("phase")

    async with opened(ext, jobs) as h:
        assert (await c1.outcome(h)).code == "interrupted"
        assert fate(await outcome_of(h, f"{c1.id}/1/1")) == ("aborted", "interrupted", "restart")
    assert log == ["phase", "handler: restart"]


async def test_an_abandoned_task_waits_for_its_code_to_run_its_handler(
    ending, opened, ext, c1, jobs, log, job_two_levels_down
):
    async with ending(ext, jobs) as h:
        await c1.start(h)
        await log.reaches("phase")

    async with opened(ext) as h:
        await h.idle()
        job = h.journal.record(f"{c1.id}/1/1")
        assert (job.status, job.abort_reason, job.ended_ms) == ("blocked", "restart", None)
        assert "Job is not installed" in job.blocked
        assert (log, c1.ends(h)) == (["phase"], [])

        h.registry.install(jobs)
        assert (await c1.outcome(h)).code == "interrupted"
        assert c1.ends(h) == [f"{c1.id}/1/1", f"{c1.id}/1", c1.id]
    assert log == ["phase", "handler: restart"]


async def test_only_force_from_above_orphans_an_abandoned_task_whose_code_is_missing(
    ending, opened, ext, c1, jobs, log, job_two_levels_down
):
    async with ending(ext, jobs) as h:
        await c1.start(h)
        await log.reaches("phase")

    async with opened(ext) as h:
        await h.abort(c1.root)
        await h.idle()
        assert h.record(f"{c1.id}/1/1").status == "blocked"
        await h.abort(c1.root, force=True)
        assert (await c1.outcome(h, answered=False)).code == "interrupted"
        job = await outcome_of(h, f"{c1.id}/1/1")
        assert (job.status, job.code) == ("orphaned", "missing_task")
        assert h.live() == []
    assert log == ["phase"]


async def test_a_paused_open_shows_what_would_be_abandoned_and_marks_nothing(
    ending, opened, ext, c1, jobs, log, job_two_levels_down
):
    async with ending(ext, jobs) as h:
        await c1.start(h)
        await log.reaches("phase")

    for _ in range(2):
        async with opened(ext, jobs, paused=True) as h:
            assert h.paused
            nested = h.journal.record(f"{c1.id}/1")
            assert (nested.status, nested.abort_reason) == ("running", None)
            assert h.journal.record(c1.id).ending is None
            assert h.recovery.decisions[f"{c1.id}/1"].action == "abandon"
    assert log == ["phase"]


async def test_a_safe_call_reattaches_to_nested_calls_that_follow_their_own_policies(
    ending, opened, ext, c1, log
):
    @ext.tool(replay="safe")
    async def safe() -> int:
        await log.stall_once("safe")
        return log.count("safe")

    @ext.tool
    async def unsafe() -> int:
        await log.stall_once("unsafe")
        return 0

    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> tuple[int, str]:
        log.append("outer")
        first, second = ctx.start(safe()), ctx.start(unsafe())
        return (await first.outcome()).value, (await second.outcome()).code

    async with ending(ext) as h:
        await c1.start(h)
        await log.reaches("safe")
        await log.reaches("unsafe")

    async with opened(ext) as h:
        assert await c1.result(h) == (2, "interrupted")
        nested = [(record.id, record.abort_reason) for record in h.journal.below(c1.id)]
        assert nested == [(f"{c1.id}/1", None), (f"{c1.id}/2", None)]
    assert sorted(log) == ["outer", "outer", "safe", "safe", "unsafe"]


async def test_a_finished_call_that_the_rerun_never_makes_leaves_nothing_live(
    ending, opened, ext, c1, log
):
    @ext.tool
    async def inner() -> None:
        log.append("inner")

    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> str:
        if not ctx.restarted:
            await ctx.call(inner())
            await log.stall("outer")
        return "no calls"

    async with ending(ext) as h:
        await c1.start(h)
        await log.reaches("outer")
        assert [(r.id, r.status) for r in h.journal.below(c1.id)] == [(f"{c1.id}/1", "completed")]

    async with opened(ext) as h:
        assert await c1.result(h) == "no calls"
        assert h.live() == list(h.journal.records(status="unfinished")) == []
        assert h.record(f"{c1.id}/1").status == "completed"
    assert log == ["inner", "outer"]


async def test_a_call_in_flight_that_the_rerun_never_makes_ends_before_its_owner(
    ending, opened, ext, c1, log
):
    @ext.tool(replay="safe")
    async def inner() -> None:
        await log.stall("inner")

    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> str:
        if not ctx.restarted:
            await ctx.call(inner(), key="lookup")
        return "no calls"

    async with ending(ext) as h:
        await c1.start(h)
        await log.reaches("inner")

    async with opened(ext) as h:
        assert await c1.result(h) == "no calls"
        assert c1.ends(h) == [f"{c1.id}/lookup", c1.id]
        assert fate(await outcome_of(h, f"{c1.id}/lookup")) == ("aborted", "aborted", "leftover")


@pytest.mark.parametrize("rerun_alike", [True, False])
async def test_a_rerun_gets_stored_results_only_for_the_same_calls(
    ending, opened, ext, c1, log, rerun_alike
):
    @ext.tool
    async def send(to: str) -> str:
        log.append(to)
        return f"sent to {to}"

    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> list[str]:
        first = "ann" if rerun_alike or not ctx.restarted else "eve"
        receipts = [await ctx.call(send(first)), await ctx.call(send("bob"), key="copy")]
        await log.stall_once("outer")
        return receipts

    async with ending(ext) as h:
        await c1.start(h)
        await log.reaches("outer")

    conflict = rf"{KeyConflict.__name__}.*{c1.id}/1.*ann.*eve"
    async with opened(ext) as h:
        if rerun_alike:
            assert await c1.result(h) == ["sent to ann", "sent to bob"]
        elif h.record(c1.id).by_model:
            with pytest.raises(Failed, match=conflict):
                await c1.result(h)
        else:
            await h.idle()
            assert h.record(c1.id).status == "blocked"
            assert re.match(conflict, h.record(c1.id).blocked)
    assert [entry for entry in log if entry != "outer"] == ["ann", "bob"]


async def test_a_task_started_by_an_unsafe_call_runs_only_its_handler(
    ending, opened, ext, c1, jobs, log
):
    @ext.tool
    async def outer(ctx: Context) -> None:
        await ctx.start(Call("Job")).result()

    async with ending(ext, jobs) as h:
        await c1.start(h)
        await log.reaches("phase")

    async with opened(ext, jobs) as h:
        assert (await c1.outcome(h)).code == "interrupted"
    assert log == ["phase", "handler: restart"]


async def test_background_work_outlives_the_abandoned_call_that_started_it(
    ending, opened, ext, c1, jobs, log
):
    @ext.tool(replay="safe")
    async def middle(ctx: Context) -> None:
        ctx.start(Call("Job"), key="job", background=True)
        await anyio.sleep_forever()

    @ext.tool
    async def outer(ctx: Context) -> None:
        await ctx.call(middle())

    async with ending(ext, jobs) as h:
        await c1.start(h)
        await log.reaches("phase")

    async with opened(ext, jobs) as h:
        assert (await c1.outcome(h)).code == "interrupted"
        assert fate(await outcome_of(h, f"{c1.id}/1")) == ("aborted", "interrupted", "restart")
        await log.reaches("phase", times=2)
        assert [(r.id, r.status, r.abort_reason) for r in h.live()] == [
            (f"{c1.id}/1/job", "running", None)
        ]

        assert await h.abort(f"{c1.id}/1/job")
        assert fate(await outcome_of(h, f"{c1.id}/1/job")) == ("aborted", "aborted", "requested")
    assert log == ["phase", "phase", "handler: requested"]
