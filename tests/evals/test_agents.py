"""Agents as candidates."""

import asyncio
import functools
import re
from contextlib import asynccontextmanager
from datetime import date
from pathlib import Path

import anyio
import pytest
import trio

from harness import Call, Extension, Tool
from harness.agent import (
    Agent,
    Background,
    Handoff,
    ModelError,
    Price,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    read_conversation,
)
from harness.journal import open_reader
from harness.testing import ScriptedModel
from harness_ext.evals import REPLY, Case, Restart, Spending, Steer, Suite, run_suite
from tests.evals.office import (
    CAPS,
    PRICE,
    SECRET,
    USED,
    create,
    failed,
    finish,
    judge,
    office,
    paid,
    read,
    search,
    shred,
    suite_of,
)


async def test_an_unexpected_effect_is_flagged_and_reads_are_not_scored(tmp_path):
    model = paid([search(), read(1)], finish(), create("Extra"), "Done")
    cell = await judge(tmp_path, Case("c", "Go", calls=[finish]), model)
    assert (cell.verdict, cell.attempts, failed(cell)) == ("fail", 1, ["no unexpected effect"])
    assert 'create(title="Extra")' in cell.message
    assert [call.name for call in cell.calls] == ["finish", "create"]


async def test_an_expected_read_is_scored_and_other_reads_are_not(tmp_path):
    model = paid([search(), read(1), read(2)], "Done")
    cell = await judge(tmp_path, Case("c", "Go", calls=[read(2)]), model)
    assert cell.verdict == "pass"
    assert [(call.name, call.arguments["page"]) for call in cell.calls] == [("read", 2)]
    cell = await judge(tmp_path, Case("c", "Go", calls=[read(3)]), model)
    assert failed(cell) == ["calls read(page=3)"] and "read(page=1), read(page=2)" in cell.message


@pytest.mark.parametrize(
    ("made", "expected", "wrong"),
    [
        ([create("a"), create("a")], {"calls": [create]}, ["no unexpected effect"]),
        ([create("a"), create("b")], {"calls": [create, create("a")]}, []),
        ([create("a"), create("b")], {"allow": [create]}, []),
        ([create("a")], {"calls": ["create", "create"]}, ["calls create"]),
        ([Call("read", {"page": "3"})], {"calls": [read(3, style="plain")]}, []),
        ([Call("create", {}), ToolCall("x", "burn"), create("a")], {"calls": [create]}, []),
        ([Call("create", {})], {"calls": [create]}, ["calls create"]),
    ],
)
async def test_each_expectation_takes_one_call_that_ran(tmp_path, made, expected, wrong):
    assert failed(await judge(tmp_path, Case("c", "Go", **expected), paid(made, "Done"))) == wrong


async def test_a_delegating_agent_wakes_after_a_restart_and_finishes(tmp_path):
    helper = Agent(
        "helper", model=paid(search(), create("Report"), "Written"), tools=[search, create]
    )
    model = paid(Call("helper", {"prompt": "Write it"}), finish(), "Done")

    def woken_by_its_child_and_nothing_left(trace):
        assert trace.deps == ["Report"]
        assert model.requests[1].messages[-1].text == "Written"
        with open_reader(trace.journal) as journal:
            assert not list(journal.records(status="unfinished"))
            assert len(list(journal.records(name="helper"))) == 1

    checks = [woken_by_its_child_and_nothing_left]
    case = Case("c", "Go", Restart(during=search), calls=[create, finish], checks=checks)
    cell = await judge(tmp_path, case, model, staff=[helper])
    assert (cell.verdict, cell.message, cell.spent.tokens) == ("pass", "", 60)


async def test_a_turn_lasts_until_a_background_subagent_has_reported(tmp_path):
    helper = Agent("helper", model=paid(search(), search(), "Written"), tools=[search])

    def clerk(request):
        reported = any("Written" in message.text for message in request.messages)
        return ["All done" if reported else "Waiting", USED]

    model = ScriptedModel([Call("start_helper", {"prompt": "Write it"}), USED], clerk)
    case = Case("c", "Go", text="All done")
    cell = await judge(tmp_path, case, model, staff=[helper, Background(helper)])
    assert (cell.verdict, cell.message) == ("pass", "")


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
def test_a_case_has_turns_a_steer_and_restarts_under_one_budget(tmp_path, run):
    model = paid(search(), "First", create("Once"), "Second", "Third")
    steps = [
        "One",
        Steer("Hurry", during=search),
        Restart(),
        "Two",
        Restart(during=create),
        "Three",
    ]
    case = Case("c", *steps, calls=[create], checks=[lambda trace: trace.deps == ["Once"]])
    cell = run(lambda: judge(tmp_path, case, model))
    assert (cell.message, cell.answers) == ("", ["First", "Second", "Third"])
    assert model.requests[1].messages[-1] == UserMessage((Text("Hurry"),))
    with open_reader(cell.inspect[0]) as journal:
        transcript = read_conversation(journal, cell.inspect[1])
    results = [each.error for each in transcript.messages if isinstance(each, ToolResult)]
    assert results == [None, "interrupted"]
    assert cell.spent.tokens == transcript.spent.tokens == 50


async def test_a_steer_that_meets_the_final_reply_is_still_answered(tmp_path):
    case = Case("c", "One", Steer("No, two", during=REPLY), text="Two")
    assert (await judge(tmp_path, case, paid("One", "Two"))).verdict == "pass"


async def test_a_step_whose_moment_never_comes_fails_the_candidate(tmp_path):
    cell = await judge(tmp_path, Case("c", "Go", Restart(during=create)), paid("No"))
    assert failed(cell) == ["Restart(during='create')"]


@pytest.mark.parametrize(
    ("line", "price", "wrong", "reason"),
    [
        ([search(), Usage(100, 30)], Price(200, 0), ["tokens", "cost", "text 'Yes'"], "exceeded"),
        ([search(), Usage(70, 30)], PRICE, ["text 'Yes'"], "reached"),
        ([Usage(70, 30), Usage(70, 30), "Yes"], PRICE, ["text 'Yes'"], "reached"),
        (["Yes", Usage(70, 30)], PRICE, [], "reached"),
    ],
)
async def test_a_stop_for_budget_is_a_failure_and_final(tmp_path, line, price, wrong, reason):
    model = ScriptedModel(line, "Never asked", price=price)
    cell = await judge(tmp_path, Case("c", "Go", text="Yes"), model, budget=CAPS)
    assert (cell.verdict, cell.attempts, len(model.requests)) == ("fail", 1, 1)
    assert failed(cell) == ["budget stop", *wrong] and f"budget_{reason}" in cell.message
    assert cell.spent == (Spending(130, 2 * 10**7) if "cost" in wrong else Spending(100, 10**7))


@pytest.mark.parametrize("steps", [[Restart(during=REPLY)], [Restart(), "Again", "And again"]])
async def test_a_restart_does_not_refill_the_budget(tmp_path, steps):
    model = ScriptedModel(lambda request: ["Yes", Usage(40, 10)], price=PRICE)
    cell = await judge(tmp_path, Case("c", "Go", *steps), model, budget=CAPS)
    assert (failed(cell), cell.spent.tokens, len(model.requests)) == (["budget stop"], 100, 2)


async def test_missing_usage_is_an_error_unless_the_case_allows_it(tmp_path):
    smoke = Case(
        "smoke", "Say PONG", text=["PONG", re.compile("^Hel+o$")], allow_missing_usage=True
    )
    cell = await judge(tmp_path, smoke, ScriptedModel("Hello"))
    assert (cell.verdict, failed(cell)) == ("fail", ["text 'PONG'"])
    cell = await judge(tmp_path, Case("c", "Go"), ScriptedModel("Hello"))
    assert cell.verdict == "error" and "allow_missing_usage" in cell.message


async def test_a_failed_shutdown_is_retried_and_its_secret_redacted(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBOX", SECRET)

    @asynccontextmanager
    async def sandbox(case):
        yield
        raise OSError(f"can't stop {SECRET}")

    options = {"setup": sandbox, "credentials": ["SANDBOX"]}
    cell = await judge(tmp_path, Case("c", "Go"), paid("Yes"), **options)
    assert (cell.verdict, cell.attempts, cell.wasted.tokens, failed(cell)) == ("error", 2, 10, [])
    assert cell.message == "shutting down failed: OSError: can't stop [REDACTED]"
    cell = await judge(tmp_path, Case("c", "Go", text="No"), paid("Yes"), **options)
    assert (cell.verdict, cell.attempts) == ("fail", 1) and "[REDACTED]" in cell.message
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_shutdown_is_attempted_after_an_error_and_after_a_cancellation(tmp_path, backend):
    shutdowns = []

    @asynccontextmanager
    async def sandbox(case):
        yield
        await anyio.sleep(0)
        shutdowns.append(case.name)

    async def main():
        broken = ScriptedModel(ModelError("401"))
        await judge(tmp_path, Case("error", "Go"), broken, setup=sandbox, attempts=1)

        async def give_up(request):
            scope.cancel()
            await anyio.sleep_forever()

        with anyio.CancelScope() as scope:
            await judge(tmp_path, Case("cancel", "Go"), ScriptedModel(give_up), setup=sandbox)

    anyio.run(main, backend=backend)
    assert shutdowns == ["error", "cancel"]


async def test_an_outage_of_the_model_is_retried_afresh(tmp_path):
    replies = [ModelError("503", retryable=True), ["Yes", USED]]
    model = ScriptedModel([create("a"), USED], lambda request: replies.pop(0))
    case = Case("c", "Go", calls=[create], checks=[lambda trace: trace.deps == ["a"]])
    cell = await judge(tmp_path, case, model)
    assert (cell.verdict, cell.attempts, cell.spent.tokens, cell.wasted.tokens) == (
        "pass",
        2,
        20,
        10,
    )


async def test_checks_see_typed_answers_and_fail_by_returning_or_raising(tmp_path):
    async def is_seven(trace):
        assert trace.answer == [7]

    def is_eight(trace):
        assert trace.answer == [8], "not eight"

    checks = [is_seven, is_eight, lambda trace: trace.calls, lambda trace: trace.calls[0]]
    model = paid(Call("final_answer", {"answer": [7]}))
    cell = await judge(
        tmp_path, Case("c", "Go", text="[7]", checks=checks), model, answer=list[int]
    )
    assert failed(cell) == ["is_eight", "check 3", "check 4"] and "not eight" in cell.message


async def test_a_judge_that_is_down_does_not_fail_the_candidate(tmp_path):
    def ask_a_judge(trace):
        raise ModelError("529")

    cell = await judge(tmp_path, Case("c", "Go", checks=[ask_a_judge]), paid("Yes"))
    assert (cell.verdict, cell.message) == ("error", "ModelError: 529")


async def test_a_case_answers_approvals_and_fails_on_one_that_it_did_not_expect(tmp_path):
    model = paid(shred(), "Done")
    allowed = await judge(tmp_path, Case("c", "Go", calls=[shred], answer=lambda q: True), model)
    denied = await judge(tmp_path, Case("c", "Go", calls=[shred], answer=lambda q: False), model)
    unasked = await judge(tmp_path, Case("c", "Go", allow=[shred]), model)
    assert allowed.verdict == "pass" and "calls shred" in failed(denied)
    assert failed(unasked) == ["answered"] and "no `answer`" in unasked.message


async def test_a_candidate_that_runs_out_of_time_fails(tmp_path):
    suite = suite_of(Case("c", "Go", timeout=0.1), ScriptedModel(lambda _: trio.sleep_forever()))
    (cell,) = (await run_suite(suite, tmp_path / "evals.db")).cells
    assert (cell.verdict, failed(cell)) == ("fail", ["answered"]) and "timeout" in cell.message


async def test_a_subagents_outage_is_not_the_candidates_failure(tmp_path):
    helper = Agent("helper", model=ScriptedModel(ModelError("503")))
    model = paid(Call("helper", {"prompt": "Write it"}), "I couldn't")
    cell = await judge(tmp_path, Case("c", "Go", text="Written"), model, staff=[helper])
    assert (cell.verdict, cell.message) == ("error", "503")


def test_running_out_of_time_during_an_outage_is_not_the_candidates_failure(tmp_path):
    helper = Agent("helper", model=ScriptedModel(ModelError("429", retry_after_seconds=3600)))
    model = paid(Call("helper", {"prompt": "Write it"}))
    run = functools.partial(judge, tmp_path, Case("c", "Go", timeout=60), model, staff=[helper])
    cell = trio.run(run, clock=trio.testing.MockClock(autojump_threshold=0))
    assert cell.verdict == "error" and "429" in cell.message


async def test_arguments_of_any_storable_type_are_compared(tmp_path):
    async def archive(files: list[Path], on: date) -> None:
        """Archive files."""

    tool = Tool(archive)
    model = paid(Call("archive", {"files": ["a/b"], "on": "2030-01-02"}), "Done")
    case = Case("c", "Go", calls=[tool([Path("a/b")], date(2030, 1, 2))])
    assert (await judge(tmp_path, case, model, staff=[tool])).verdict == "pass"


async def test_a_case_has_metadata_and_a_handoff_is_no_effect(tmp_path):
    def reply(request):
        return [f"{request.instructions}, {request.messages[-1].text}", USED]

    expert = Agent(
        "expert", model=ScriptedModel(reply), instructions=lambda ctx: f"For {ctx.metadata['user']}"
    )
    model = paid(search(), Call("transfer_to_expert"))
    (team := Extension("team")).add(expert)
    clerk = team.add(Agent("clerk", model=model, tools=[search, Handoff(expert)]))
    steps = "Go", Steer("Hurry", during=REPLY), "Again"
    case = Case("c", *steps, metadata={"user": "ann"}, text="For ann, Again")
    suite = Suite(cases=[case], candidates=[clerk], extensions=[office, team])
    (cell,) = (await run_suite(suite, tmp_path / "evals.db")).cells
    assert (cell.verdict, model.requests[1].messages[-1].text) == ("pass", "Hurry")


async def test_a_key_that_is_in_no_variable_is_redacted(tmp_path):
    key = "sk-" + "a1B2" * 8
    cell = await judge(tmp_path, Case("c", "Go"), paid(create(key), f"It is {key}."))
    assert cell.answers == ["It is [REDACTED]."] and key not in str(cell)
