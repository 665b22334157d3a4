"""A job keeps its goal, checklist and counts through restarts, and not its transcript."""

import pytest

from harness import Call, Extension, KeyConflict
from harness.agent import Budget, Usage
from harness.testing import ScriptedModel, every_crash
from harness_ext.codemode import CodeMode
from harness_ext.jobs import Item, Result, Worker, read_job
from harness_ext.jobs.state import Resumed

FINISH = Call("finish", {"summary": "All moved."})


def tick(title, notes=""):
    return Call("update_task", {"title": title, "done": True, "notes": notes})


@pytest.fixture
def hang(ext, log):
    @ext.tool
    async def hang() -> None:
        await log.stall("hanging")

    return hang


async def test_running_jobs_are_listed_and_resumed_oldest_first(ending, opened, ext, log, hang):
    def reply(request):
        goal = request.messages[0].text.split()[1]
        if request.messages[1].text.startswith("[Resumed]"):
            log.append(goal)
            return FINISH
        return FINISH if goal == "quick" else hang()

    mover = ext.add(Worker("mover", model=ScriptedModel(reply), tools=[hang]))
    async with ending(ext) as h:
        # A restart goes by the age of the calls that it cut off, so those begin in order.
        for goal, hanging in ("c", 1), ("quick", 1), ("a", 2), ("b", 3):
            await mover.start(h, goal, goal)
            await log.reaches("hanging", hanging)
        await (await h.handle("quick")).result()
    async with opened(ext) as h:
        assert [job.id for job in mover.running(h.journal)] == ["c", "a", "b"]
        await h.idle()
        assert (log[3:], mover.running(h.journal)) == (["c", "a", "b"], [])


async def test_a_resumed_job_gets_a_digest_and_goes_on_to_its_end(ending, opened, ext, log, hang):
    before = [tick("pack", "12 boxes"), "Thinking about the old van.", ["Loading.", hang()]]
    model = ScriptedModel(*before, tick("load"), tick("drive"), FINISH)
    mover = ext.add(Worker("mover", model=model, instructions="Be careful.", tools=[hang]))
    async with ending(ext) as h:
        await mover.start(h, "j", "Move house", checklist=["pack", "load"], iterations=10)
        await log.reaches("hanging")
    async with opened(ext) as h:
        job = await (await mover.start(h, "j", "Something else", iterations=1)).result()
        assert job == read_job(h.journal, "j")

    request = model.requests[3]
    brief, digest = (message.text for message in request.messages)
    assert request.instructions == "Be careful."
    assert brief == "Goal: Move house\n\nChecklist:\n[x] 1. pack — 12 boxes\n[ ] 2. load"
    assert digest.startswith("[Resumed]") and "resume 1, and 3 of 10 iterations" in digest
    assert "- Loading.; called hang({})\n  hang failed: Error (interrupted)" in digest
    assert "update_task gave: [x] 1. pack — 12 boxes" in digest
    assert (job.id, job.goal, job.iterations_max) == ("j", "Move house", 10)
    assert (job.status, job.message, job.iterations, job.resumes) == ("done", "All moved.", 6, 1)
    assert job.checklist == [
        Item("pack", True, "12 boxes"),
        Item("load", True),
        Item("drive", True),
    ]
    assert job.history.count(Resumed()) == 1


async def test_a_job_that_is_cut_off_after_its_last_resume_ends(ending, opened, ext, log, hang):
    mover = ext.add(Worker("mover", model=ScriptedModel(lambda _: hang()), tools=[hang]))
    for resumes in range(4):
        async with ending(ext) as h:
            await mover.start(h, "j", "Move house")
            await log.reaches("hanging", resumes + 1)
            assert read_job(h.journal, "j").resumes == resumes
    async with opened(ext) as h:
        job = await h.call(mover("Move house"), id="j")
    assert (job.status, job.resumes) == ("interrupted", 3)
    assert "won't be resumed again" in job.message


@pytest.mark.parametrize("reply", ["Just talk.", tick("again")], ids=["text", "calls"])
async def test_a_job_stops_when_its_iterations_are_used(opened, ext, reply):
    model = ScriptedModel(lambda _: reply)
    mover = ext.add(Worker("mover", model=model))
    async with opened(ext) as h:
        job = await h.call(mover("Move house", iterations=4))
    assert (job.status, job.iterations, len(model.requests)) == ("out_of_iterations", 4, 4)


async def test_a_resume_does_not_refill_the_budget(ending, opened, ext, log, hang):
    model = ScriptedModel(lambda _: [hang(), Usage(100)])
    mover = ext.add(Worker("mover", model=model, tools=[hang], budget=Budget(tokens=100)))
    async with ending(ext) as h:
        await mover.start(h, "j", "Move house")
        await log.reaches("hanging")
    async with opened(ext) as h:
        job = await h.call(mover("Move house"), id="j")
    assert (job.status, len(model.requests)) == ("failed", 1) and "budget" in job.message


async def test_each_calls_result_or_failure_is_in_the_history_and_the_digest(
    ending, opened, ext, log, hang
):
    @ext.tool
    async def deploy(to: str) -> str:
        if to == "live":
            raise OSError("noise " * 200 + "the disk is full")
        return "v7 is up"

    model = ScriptedModel([deploy("test"), deploy("live")], hang(), FINISH)
    worker = ext.add(Worker("worker", model=model, tools=[deploy, hang]))
    async with ending(ext) as h:
        await worker.start(h, "j", "Ship it")
        await log.reaches("hanging")
    async with opened(ext) as h:
        job = await h.call(worker("Ship it"), id="j")
    results = [(each.name, each.error) for each in job.history if isinstance(each, Result)]
    assert results == [("deploy", None), ("deploy", "error"), ("hang", "interrupted")]
    digest = model.requests[-1].messages[-1].text
    assert "deploy gave: v7 is up\n  deploy failed: Error (error)" in digest
    assert "the disk is full" in digest


async def test_lines_are_changed_by_their_numbers(opened, ext):
    updates = [
        {"index": 2, "notes": "half"},
        {"index": 2, "done": True},
        {"title": "c"},
        {"index": 1, "title": "A"},
        {"index": 0},
        {"index": 4},
        {},
    ]
    model = ScriptedModel(*(Call("update_task", each) for each in updates), FINISH)
    worker = ext.add(Worker("worker", model=model))
    async with opened(ext) as h:
        job = await h.call(worker("Read", checklist=["a", "b"]))
    told = [each.error or each.text for each in job.history if isinstance(each, Result)]
    assert told == ["[ ] 2. b — half", "[x] 2. b — half", "[ ] 3. c", "[ ] 1. A", *["error"] * 3]
    assert job.checklist == [Item("A"), Item("b", True, "half"), Item("c")]


async def test_a_model_sees_a_turns_results_before_it_finishes_and_can_say_it_failed(opened, ext):
    @ext.tool
    async def deploy() -> None:
        raise OSError("no route")

    gave_up = Call("finish", {"status": "failed", "summary": "No route.", "report": "I tried."})
    worker = ext.add(
        Worker("worker", model=ScriptedModel([deploy(), FINISH], gave_up), tools=[deploy])
    )
    async with opened(ext) as h:
        job = await h.call(worker("Ship it"))
    assert (job.status, job.message, job.report) == ("failed", "No route.", "I tried.")


async def test_an_aborted_job_is_resumed_by_a_retry(opened, ext, log, hang):
    worker = ext.add(Worker("worker", model=ScriptedModel(hang(), FINISH), tools=[hang]))
    async with opened(ext) as h:
        handle = await worker.start(h, "j", "Ship it")
        await log.reaches("hanging")
        await handle.abort()
        await handle.outcome()
        assert read_job(h.journal, "j").status == "aborted"
        job = await (await h.retry("j")).result()
    assert (job.status, job.resumes, log) == ("done", 1, ["hanging"])
    assert "hang failed: Error (aborted)" in worker.agent.model.requests[-1].messages[-1].text


async def test_a_jobs_tools_can_depend_on_whom_it_is_for(opened, ext, hang):
    model = ScriptedModel(FINISH)
    worker = ext.add(Worker("worker", model=model, tools=lambda ctx: ctx.metadata["may"]))
    async with opened(ext) as h:
        await (await worker.start(h, "j", "Go", metadata={"may": ["hang"]})).result()
        await worker.start(h, "j", "Go again", metadata={"may": ["hang"]})
        with pytest.raises(KeyConflict, match="other `metadata`"):
            await worker.start(h, "j", "Go", metadata={"may": []})
    assert [tool.name for tool in model.requests[0].tools] == ["finish", "hang", "update_task"]


app = Extension("app")
packer = app.add(Worker("packer", model=ScriptedModel(tick("a"), "Nearly.", lambda _: FINISH)))


@every_crash(app)
async def test_a_job_ends_done_whenever_it_is_cut_off(trial):
    job = (await trial.run(packer("Pack", checklist=["a"]))).unwrap()
    assert (job.status, job.resumes <= 1) == ("done", True)
    assert trial.stops or (job.iterations, job.checklist) == (3, [Item("a", True)])


async def test_an_id_that_was_pruned_starts_afresh(opened, ext):
    model = ScriptedModel(lambda request: Call("finish", {"summary": request.messages[0].text}))
    mover = ext.add(Worker("mover", model=model))
    async with opened(ext) as h:
        for goal in ("Monday", "Tuesday"):
            job = await (await mover.start(h, "daily", goal)).result()
            assert (goal in job.message, job.iterations) == (True, 1)
            await h.prune(0)
    assert [len(request.messages) for request in model.requests] == [2, 2]


async def test_a_script_changes_its_jobs_checklist_and_cannot_end_the_job(opened, ext):
    script = ext.add(CodeMode(["update_task", "finish"]))
    code = "await update_task(1, done=True)\nawait update_task(title='load')"
    model = ScriptedModel(script(code), script("await finish('Early.')"), FINISH)
    mover = ext.add(Worker("mover", model=model, tools=[script]))
    async with opened(ext) as h:
        job = await h.call(mover("Move", checklist=["pack"]))
        outside = await (await h.start(script(code))).outcome()
    assert (job.checklist, job.message) == ([Item("pack", True), Item("load")], "All moved.")
    assert "can't end the job" in model.requests[2].messages[-1].text
    assert "update_task works only inside a job" in outside.message
