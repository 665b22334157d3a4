"""Nested calls across a restart, with one more stop at every moment before, in and after it.

Each test has two acts. In the first, bodies stall, so the restart finds them in flight. An extra
stop can end the first act early, so the exact counts are asserted only in the trial without one.
"""

from collections import Counter

import pytest
import trio

from harness import Context, Done, Extension, Failed, Step, Task, phase
from harness.testing import every_crash

calls, jobs = Extension("calls"), Extension("jobs")
ran = Counter()
history = []
stage = {}


async def stall():
    if stage["act"] == 1:
        await trio.sleep_forever()


@calls.tool(replay="safe")
async def report(ctx: Context) -> int:
    ran["report"] += 1
    ctx.output("half-way")
    await ctx.details({"done": 1})
    ran["reported"] += 1
    await stall()
    return ran["report"]


@calls.tool
async def held() -> None:
    ran["held"] += 1


@calls.before_tool
async def hold(ctx, call):
    if call.name == "held":
        await stall()


@calls.tool
async def send(to: str, slowly: bool = False) -> str:
    ran[to] += 1
    if slowly:
        await stall()
    return f"sent to {to}"


@jobs.task
class Job(Task[None]):
    @phase
    async def work(self, ctx: Context) -> Step[None]:
        history.append("phase")
        await trio.sleep_forever()
        return Done()

    async def abort(self, ctx, reason):
        history.append(reason)


@calls.tool(replay="safe")
async def wait_for_job(ctx: Context) -> None:
    await ctx.call(Job())


@calls.tool(replay="safe")
async def leave_job_behind(ctx: Context) -> None:
    ctx.start(Job(), background=True)
    await trio.sleep_forever()


@calls.tool
async def unsafe_outer(ctx: Context) -> object:
    ran["outer"] += 1
    return await stage["body"](ctx)


@calls.tool(replay="safe")
async def safe_outer(ctx: Context) -> object:
    ran["outer"] += 1
    return await stage["body"](ctx)


swept = every_crash(calls, jobs, modes=("crash", "close"))


async def first_act(trial, outer, body):
    ran.clear()
    history.clear()
    stage.update(act=1, body=body)

    async def main(h):
        await h.start(outer(), id="c1")
        await trio.sleep(5)

    await trial.drive(main)
    stage["act"] = 2


async def outcome_of_outer(h):
    return await (await h.handle("c1")).outcome()


def named(trial, name):
    return next(trial.journal.records(name=name), None)


def ending_of(record):
    return record.status, record.ending.code, record.abort_reason


def assert_job_was_abandoned(trial):
    job = named(trial, "Job")
    assert history.count("phase") <= 1
    assert job is None or job.abort_reason == "restart"
    if "phase" in history:
        assert history[0] == "phase" and set(history[1:]) == {"restart"}
    assert trial.stops or history == ["phase", "restart"]
    assert not list(trial.journal.records(status="unfinished"))


async def call_a_tool_that_waits_for_a_job(ctx):
    await ctx.call(wait_for_job())


@swept
async def test_calls_below_an_unsafe_call_are_abandoned(trial):
    async def body(ctx):
        first, _ = ctx.start(report()), ctx.start(held())
        await first.result()

    async def watch_to_the_end(h):
        ended = []
        async for event in h.watch(after=0):
            ended += [event.task] * (event.kind == "ended")
            if "c1" in ended:
                return ended, h.live()

    await first_act(trial, unsafe_outer, body)
    ended, live = await trial.drive(watch_to_the_end)

    assert ran["outer"] <= 1 and ran["report"] <= 1 and ran["held"] == 0
    assert trial.stops or ran["reported"] == 1
    assert ending_of(trial.journal.record("c1")) == ("failed", "interrupted", None)
    assert not live
    if ran["report"]:
        assert ending_of(named(trial, "report")) == ("aborted", "interrupted", "restart")
        assert ending_of(named(trial, "held")) == ("aborted", "abandoned", "restart")
        assert sorted(ended) == ["c1", "c1/1", "c1/2"]
    if ran["reported"]:
        kept = named(trial, "report")
        assert (kept.output, bytes(kept.details)) == ("half-way", b'{"done":1}')
        assert bytes(kept.ending.value) == b"null"


@swept
async def test_a_task_two_levels_below_an_unsafe_call_gets_only_its_handler(trial):
    await first_act(trial, unsafe_outer, call_a_tool_that_waits_for_a_job)
    assert (await trial.drive(outcome_of_outer)).code == "interrupted"
    assert_job_was_abandoned(trial)


@swept
async def test_an_abandoned_task_waits_for_its_code_and_then_cleans_up(trial):
    async def install_late(h):
        handled = len(history)
        await h.idle()
        job = named(trial, "Job")
        if job and job.ended_ms is None:
            ran["blocked"] += 1
            assert (job.status, job.abort_reason) == ("blocked", "restart")
        assert len(history) == handled
        h.registry.install(jobs)
        return await outcome_of_outer(h)

    await first_act(trial, unsafe_outer, call_a_tool_that_waits_for_a_job)
    assert (await trial.drive(install_late, calls)).code == "interrupted"
    assert trial.stops or ran["blocked"]
    assert_job_was_abandoned(trial)


@swept
async def test_force_orphans_an_abandoned_task_whose_code_is_missing(trial):
    async def give_up(h):
        await h.abort("c1", force=True)
        return await outcome_of_outer(h)

    await first_act(trial, unsafe_outer, call_a_tool_that_waits_for_a_job)
    in_flight = named(trial, "Job") and named(trial, "Job").status == "running"
    assert (await trial.drive(give_up, calls)).status != "completed"
    assert trial.stops or in_flight
    if in_flight:
        assert ending_of(named(trial, "Job"))[:2] == ("orphaned", "missing_task")
        assert history == ["phase"]
    assert not list(trial.journal.records(status="unfinished"))


@swept
async def test_a_paused_harness_marks_nothing(trial):
    async def body(ctx):
        await ctx.call(report())

    async def look(h):
        await trio.sleep(5)
        return h.paused, {id: each.action for id, each in h.recovery.decisions.items()}

    await first_act(trial, unsafe_outer, body)
    before = list(trial.journal.records())
    paused, plan = await trial.drive(look, paused=True)

    assert paused and list(trial.journal.records()) == before
    in_flight = named(trial, "report") and named(trial, "report").status == "running"
    assert trial.stops or in_flight
    if in_flight:
        assert plan == {"c1": "interrupt", "c1/1": "abandon"}


@swept
async def test_calls_below_a_safe_call_follow_their_own_policies(trial):
    async def body(ctx):
        safe, unsafe = ctx.start(report()), ctx.start(send("ada", slowly=True))
        return [await safe.result(), (await unsafe.outcome()).code]

    await first_act(trial, safe_outer, body)
    outcome = await trial.drive(outcome_of_outer)

    assert outcome.value == [ran["report"], "interrupted"]
    assert ran["ada"] <= 1 and ran["report"] >= 2
    assert trial.stops or (ran["outer"], ran["report"], ran["ada"]) == (2, 2, 1)
    assert [each.abort_reason for each in trial.journal.below("c1")] == [None, None]


@swept
async def test_a_finished_call_that_the_rerun_skips_leaves_the_live_view_with_its_owner(trial):
    async def body(ctx):
        if stage["act"] == 1:
            await ctx.start(send("ada")).outcome()
            await stall()

    async def finish(h):
        return (await outcome_of_outer(h)).status, h.live()

    await first_act(trial, safe_outer, body)
    assert [each.id for each in trial.journal.below("c1") if each.ended_ms] == ["c1/1"]
    assert await trial.drive(finish) == ("completed", [])
    assert ran["ada"] <= 1


@swept
async def test_a_call_that_the_rerun_forgets_is_aborted_before_its_owner_ends(trial):
    async def body(ctx):
        if stage["act"] == 1:
            await ctx.call(wait_for_job(), key="left")

    await first_act(trial, safe_outer, body)
    assert (await trial.drive(outcome_of_outer)).status == "completed"

    assert ending_of(trial.journal.record("c1/left")) == ("aborted", "aborted", "leftover")
    ended = [event.task for event in trial.journal.events() if event.kind == "ended"]
    assert ended == ["c1/left/1", "c1/left", "c1"]


@pytest.mark.parametrize("second_time", ["ada", "eve"])
@swept
async def test_a_rerun_gets_stored_results_only_for_the_same_calls(trial, second_time):
    async def body(ctx):
        results = []
        for to, key in ("ada" if stage["act"] == 1 else second_time, None), ("bob", "named"):
            try:
                results.append(await ctx.call(send(to), key=key))
            except Failed as failed:
                results.append(failed.code)
        stage.setdefault("first results", results)
        await stall()
        return results

    stage.pop("first results", None)
    await first_act(trial, safe_outer, body)
    if second_time == "ada":
        assert (await trial.drive(outcome_of_outer)).value == stage["first results"]
    else:
        with pytest.raises(AssertionError, match=r"(?s)rerun leaves work blocked.*c1/1 is send"):
            await trial.drive(outcome_of_outer)

    assert ran["ada"] <= 1 and ran["bob"] <= 1 and ran["eve"] == 0
    assert trial.stops or stage["first results"] == ["sent to ada", "sent to bob"]


@swept
async def test_a_task_right_below_an_unsafe_call_gets_only_its_handler(trial):
    async def body(ctx):
        await ctx.call(Job())

    await first_act(trial, unsafe_outer, body)
    assert (await trial.drive(outcome_of_outer)).code == "interrupted"
    assert_job_was_abandoned(trial)


@swept
async def test_background_work_outlives_the_abandoned_call_that_started_it(trial):
    async def body(ctx):
        await ctx.call(leave_job_behind())

    async def look(h):
        outcome = await outcome_of_outer(h)
        await trio.sleep(5)
        return outcome.code, [(each.name, each.status, each.abort_reason) for each in h.live()]

    async def abort_the_job(h):
        job = await h.handle(named(trial, "Job").id)
        await job.abort()
        return await job.outcome()

    await first_act(trial, unsafe_outer, body)
    code, live = await trial.drive(look)

    assert code == "interrupted"
    assert trial.stops or named(trial, "Job")
    if named(trial, "Job"):
        assert named(trial, "leave_job_behind").abort_reason == "restart"
        assert live == [("Job", "running", None)]
        assert (await trial.drive(abort_the_job)).abort_reason == "requested"
