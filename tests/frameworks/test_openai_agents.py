"""What is particular to the OpenAI Agents SDK."""

import asyncio
import dataclasses
import datetime

import agents
import httpx2
import mcp
import openai
import pytest
from agents import GuardrailFunctionOutput, RunContextWrapper, function_tool
from agents.mcp import MCPServer
from pydantic import BaseModel

from harness import Approval, DefinitionError, Extension, NoEffect
from harness.testing import every_crash
from harness_ext.openai_agents import Runner, as_tool, options
from tests.frameworks.drivers import OpenAI, Scripted
from tests.frameworks.stories import (
    CHARGE,
    UNKNOWN,
    Shop,
    chat,
    crash_when,
    repeat,
    story,
    twice,
)
from tests.frameworks.till import till


@pytest.mark.parametrize("wrap", [lambda agent: agent, agents.handoff], ids=["agent", "handoff"])
@story
async def test_the_agent_that_is_handed_to_is_durable_too(wrap, sim):
    shop = Shop()
    billing = OpenAI([None, CHARGE, "Charged."], [shop.charge], name="billing")
    triage = OpenAI([[("transfer_to_billing", {})]], name="triage")
    triage.agent.handoffs, billing.agent.handoffs = [wrap(billing.agent)], [triage.agent]
    assert await twice(sim, lambda: triage.run("Go.")) == ["Charged."] * 2
    assert shop.charges == [250] and len(triage.requests + billing.requests) == 3
    assert {name: spent.requests for name, spent in chat(sim.journal).by_agent.items()} == {
        "triage": 1,
        "billing": 2,
    }
    # The copy in the result is as good as the original, outside a harness too.
    billing.script = [CHARGE, repeat]
    assert (await agents.Runner.run(triage.result.last_agent, "Go.")).final_output == "charged 250"


class Verdict(BaseModel):
    reason: str


@pytest.mark.parametrize("stream", [False, True])
@story
async def test_a_guardrail_that_tripped_trips_again_without_running(stream, sim):
    checks = []

    @agents.input_guardrail
    async def on_topic(context, agent, input):
        checks.append(input)
        await asyncio.sleep(1)
        return GuardrailFunctionOutput(Verdict(reason="homework"), len(checks) == 1)

    driver = OpenAI([lambda told: asyncio.sleep(5, "4")], stream=stream)
    driver.agent.input_guardrails = [on_topic]

    async def code():
        with pytest.raises(agents.InputGuardrailTripwireTriggered) as caught:
            await driver.run("2 + 2?")
        return caught.value.guardrail_result.output.output_info

    assert await twice(sim, code) == [Verdict(reason="homework")] * 2 and len(checks) == 1


@story
async def test_guardrails_of_tools_and_of_output_run_once(sim):
    shop, checks = Shop(), []

    @agents.tool_input_guardrail
    def small(data):
        checks.append("tool")
        return agents.ToolGuardrailFunctionOutput.reject_content("Too much.")

    @agents.output_guardrail
    def polite(context, agent, output):
        checks.append(output)
        return GuardrailFunctionOutput(None, False)

    driver = OpenAI([CHARGE, repeat], [function_tool(shop.charge, tool_input_guardrails=[small])])
    driver.agent.output_guardrails = [polite]
    assert await twice(sim, lambda: driver.run("Go.")) == ["Too much."] * 2
    assert checks == ["tool", "Too much."] and not shop.charges


def test_no_crash_adds_to_a_session_twice_or_shows_the_model_an_item_twice():
    driver, app, sessions = OpenAI(["Hello."]), Extension("desk"), []

    @app.tool(replay="safe")
    async def talk() -> None:
        await driver.run("Again.", session=sessions[-1])

    @every_crash(app, event_loop="asyncio", modes=["crash"])
    async def sweep(trial):
        sessions.append(session := agents.SQLiteSession("ada"))
        await session.add_items([{"role": "user", "content": "An old secret."}])
        await trial.run(talk(), id="job")
        assert [item["role"] for item in await session.get_items()] == ["user", "user", "assistant"]
        assert [item["content"] for item in driver.input] == ["An old secret.", "Again."]
        assert "old secret" not in repr(list(trial.journal.below("job")))
        session.close()

    sweep()


@dataclasses.dataclass
class Account:
    shop: Shop
    user: str | None = None
    since: datetime.date | None = None


@story
async def test_what_a_tool_did_to_the_context_is_there_after_a_restart(sim):
    async def log_in(run: RunContextWrapper[Account]) -> Verdict:
        run.context.shop.looks += 1
        run.context.user, run.context.since = "ada", datetime.date(2027, 1, 4)
        return Verdict(reason="known")

    driver, shop = OpenAI([[("log_in", {})]], [log_in]), Shop()
    driver.agent.tool_use_behavior, driver.agent.output_type = "stop_on_first_tool", Verdict

    async def code():
        return await driver.run("Go.", context=(account := Account(shop))), account

    after = Verdict(reason="known"), Account(shop, "ada", datetime.date(2027, 1, 4))
    assert await twice(sim, code) == [after] * 2 and shop.looks == 1


@pytest.mark.parametrize("resumes", [False, True])
@story
async def test_an_agent_as_a_tool_is_cut_off_or_with_our_as_tool_goes_on(resumes, sim):
    shop = Shop(stuck=True)
    helper = OpenAI([CHARGE, "Not sure."], [shop.charge], name="helper")
    tool = (as_tool if resumes else agents.Agent.as_tool)(helper.agent, "helper", "Charges.")
    driver = OpenAI([[("helper", {"input": "Charge."})], repeat], [tool])
    await crash_when(sim, lambda: shop.charges, driver)
    told = await (await sim.open(driver.app())).call(driver.support(), id="job")
    assert (told == "Not sure." if resumes else UNKNOWN in told) and shop.charges == [250]
    assert driver.usage.requests == (4 if resumes else 2)


@story
async def test_a_subagents_usage_is_stored_with_its_result(sim):
    helper = OpenAI(["Done."], name="helper")
    tool = helper.agent.as_tool("helper", "Helps.")
    driver = OpenAI([[("helper", {"input": "Help."})], repeat], [tool])

    async def code():
        return await driver.run("Go."), driver.usage.total_tokens

    assert await twice(sim, code) == [("Done.", 360)] * 2 and len(helper.requests) == 1


class Till(MCPServer):
    name = "till"
    connect = cleanup = list_prompts = get_prompt = None

    def __init__(self, shop, **named):
        super().__init__(**named)
        self.server = till(shop)

    async def list_tools(self, run_context=None, agent=None):
        async with mcp.Client(self.server) as client:
            return (await client.list_tools()).tools

    async def call_tool(self, tool_name, arguments, meta=None):
        async with mcp.Client(self.server) as client:
            return await client.call_tool(tool_name, arguments)


@story
async def test_calls_to_an_mcp_server_are_stored_approved_and_safe_by_its_hints(sim):
    shop, driver = Shop(), OpenAI([[*CHARGE, ("look", {})], "Done."])
    driver.agent.mcp_servers = [Till(shop, require_approval={"charge": "always"})]
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(lambda: h.questions() and h.record("job/run0.1.1.c0.0-1.look.1").ended_ms)
    h = await sim.restart()
    await h.answer(h.questions()[0].id, True)
    await h.call(driver.support(), id="job")
    effect = {record.name: record.effect for record in sim.journal.below("job")}
    assert (shop.charges, shop.looks) == ([250], 1) and "in stock" in str(driver.requests[-1])
    assert (effect["charge"], effect["look"]) == ("certain", "none")


@story
async def test_a_safe_tools_own_timeout_and_bad_arguments_are_handled_as_before(sim):
    shop = Shop(stuck=True)
    tool = options(function_tool(shop.charge, timeout=5), replay="safe")
    driver = OpenAI([[*CHARGE, ("charge", "{no")], repeat], [tool])
    bare = await driver.run("Go.")
    assert await twice(sim, lambda: driver.run("Go.")) == [bare] * 2
    assert "timed out" in bare and shop.charges == [250] * 2


@pytest.mark.parametrize("found", [True, False])
@story
async def test_an_error_is_reconciled_before_the_sdk_words_it_for_the_model(found, sim):
    async def charge(cents: int) -> str:
        raise ConnectionError("the reply was lost")

    async def find(ctx, call):
        if found:
            return "found"
        raise NoEffect("there is no such charge")

    tool = function_tool(charge, failure_error_function=lambda _, error: type(error).__name__)
    driver = OpenAI([[*CHARGE, ("charge", {})], repeat], [options(tool, reconcile=find)])
    told = f"{'found' if found else 'ConnectionError'} | ModelBehaviorError"
    h = await sim.open(driver.app())
    assert await h.call(driver.support()) == told


@story
async def test_a_rerun_of_a_streamed_run_gets_the_same_text_and_items(sim):
    driver = OpenAI([CHARGE, "one\ntwo"], [Shop().charge], stream=True)

    async def code():
        await driver.run("Go.")
        raw = [event.data for event in driver.events if event.type == "raw_response_event"]
        text = "".join(each.delta for each in raw if each.type == "response.output_text.delta")
        return text, [e.name for e in driver.events if e.type == "run_item_stream_event"]

    said = "one\ntwo", ["tool_called", "tool_output", "message_output_created"]
    assert await twice(sim, code) == [said] * 2 and len(driver.requests) == 2


@story
async def test_a_model_that_is_named_comes_from_the_runs_provider(sim):
    driver = OpenAI(["Hello."])

    class Mine(agents.ModelProvider):
        def get_model(self, name):
            (model := Scripted(driver)).model = name
            return model

    agent, config = agents.Agent("clerk", model="gpt-5"), agents.RunConfig(model_provider=Mine())
    await twice(sim, lambda: Runner.run(agent, "Hi.", run_config=config))
    # 100 tokens at $1.25 a million, and 20 at $10.
    assert len(driver.requests) == 1 and chat(sim.journal).spent.nanodollars == 325_000


@story
async def test_what_a_restart_would_repeat_is_refused(sim):
    driver = OpenAI(["Hello."])
    driver.agent.tools = [agents.LocalShellTool(lambda request: "")]
    outcome = await (await (await sim.open(driver.app())).start(driver.support())).outcome()
    assert "offer it as a function tool" in outcome.message and not driver.requests
    with pytest.raises(DefinitionError, match="unknown option 'safe'"):
        options(function_tool(Shop().look), safe=True)


@pytest.mark.parametrize(("cents", "asks"), [(9, False), (250, True), ("250", True)])
@story
async def test_a_policy_decides_on_approval_unless_the_arguments_need_converting(cents, asks, sim):
    async def is_large(context, args, call_id):
        return args["cents"] == 250

    shop = Shop()
    driver = OpenAI(
        [[("charge", {"cents": cents})], repeat], [(shop.charge, {"needs_approval": is_large})]
    )
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(lambda: h.questions() or shop.charges)
    assert (bool(h.questions()), shop.charges) == (asks, [] if asks else [9])


@story
async def test_a_reader_that_cancelled_a_stream_gets_to_cancel_it_again(sim):
    driver = OpenAI(["one\ntwo\nthree"])

    async def code():
        result, text = Runner.run_streamed(driver.agent, "Count."), ""
        async for event in result.stream_events():
            text += getattr(getattr(event, "data", None), "delta", "")
            if "two" in text:
                result.cancel()
        await asyncio.sleep(1)
        return text

    assert await twice(sim, code) == ["one\ntwo\n"] * 2 and len(driver.requests) == 1


@story
async def test_a_rerun_takes_the_sdks_own_retry_as_the_first_run_did(sim):
    async def busy_at_first(told):
        response = httpx2.Response(503, request=httpx2.Request("POST", "http://127.0.0.1"))
        busy = openai.InternalServerError("busy", response=response, body=None)
        return busy if len(driver.requests) == 1 else "Hello."

    driver = OpenAI([busy_at_first])
    retry = agents.ModelRetrySettings(1, policy=agents.retry_policies.http_status([503]))
    driver.agent.model_settings = agents.ModelSettings(retry=retry)
    assert await twice(sim, lambda: driver.run("Hi.")) == ["Hello."] * 2
    assert len(driver.requests) == 2 and len(chat(sim.journal).messages) == 2


@story
async def test_an_edited_argument_goes_through_the_tools_guardrails(sim):
    @agents.tool_input_guardrail
    def small(data):
        if "999" in data.context.tool_arguments:
            return agents.ToolGuardrailFunctionOutput.reject_content("Too much.")
        return agents.ToolGuardrailFunctionOutput.allow()

    tool = function_tool(
        (shop := Shop()).charge, needs_approval=True, tool_input_guardrails=[small]
    )
    driver = OpenAI([CHARGE, repeat], [tool])
    h = await sim.open(driver.app())
    job = await h.start(driver.support())
    await sim.until(h.questions)
    await h.answer(h.questions()[0].id, Approval(True, arguments={"cents": 999}))
    assert await job.result() == "Too much." and not shop.charges
