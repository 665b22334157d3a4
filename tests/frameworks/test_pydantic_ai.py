"""What is particular to Pydantic AI."""

import asyncio
import datetime

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    FunctionToolset,
    ModelHTTPError,
    ModelRetry,
    RunContext,
    Tool,
    UsageLimitExceeded,
    UsageLimits,
    WrapperToolset,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, ModelFallback
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.function import FunctionModel

from harness import Approval
from harness_ext.pydantic_ai import Durable
from tests.frameworks.drivers import Pydantic
from tests.frameworks.stories import CHARGE, Shop, crash_when, never, repeat, story, twice
from tests.frameworks.till import till


def scripted(*script):
    driver = Pydantic(script)
    return driver, FunctionModel(driver.respond, stream_function=driver.pieces)


class Homemade(WrapperToolset):
    """A leaf of none of the kinds that Pydantic AI knows."""

    def apply(self, visitor):
        visitor(self)

    def visit_and_replace(self, visitor):
        return visitor(self)


@pytest.mark.parametrize("way", ["unnamed", "for the run", "dynamic", "homemade", "later"])
@story
async def test_any_toolset_is_stored_without_an_id(way, sim):
    shop, (_, model) = Shop(), scripted(CHARGE, repeat)
    tools = FunctionToolset([shop.charge])
    built_with = {"unnamed": [tools], "dynamic": [lambda ctx: tools], "homemade": [Homemade(tools)]}
    agent = Agent(model, toolsets=built_with.get(way), capabilities=[Durable()])
    if way == "later":
        agent.tool_plain(shop.charge)

    async def code():
        return (await agent.run("Go.", toolsets=[tools] * (way == "for the run"))).output

    assert await twice(sim, code) == ["charged 250"] * 2 and shop.charges == [250]


@story
async def test_calls_to_an_mcp_server_are_stored_and_its_hints_make_them_safe(sim):
    shop, (_, model) = Shop(), scripted([*CHARGE, ("look", {})], "Done.")
    agent = Agent(model, toolsets=[MCPToolset(till(shop))], capabilities=[Durable()])
    await twice(sim, lambda: agent.run("Go."))
    effect = {record.name: record.effect for record in sim.journal.below("job")}
    assert (shop.charges, shop.looks) == ([250], 1)
    assert (effect["charge"], effect["look"]) == ("certain", "none")


@story
async def test_a_model_that_a_test_puts_in_is_stored_too(sim):
    driver, model = scripted("Hello.")
    agent = Agent("openai:gpt-5", capabilities=[Durable()], defer_model_check=True)

    async def code():
        with agent.override(model=model):
            result = await agent.run("Hi.")
        return result.output, result.run_id

    first, second = await twice(sim, code)
    assert first == second and first[0] == "Hello." and len(driver.requests) == 1


@story
async def test_a_subagents_usage_counts_against_the_limit_after_a_restart(sim):
    helper, (driver, model) = Agent(scripted("Done.")[1]), scripted([("ask", {})], repeat)
    agent = Agent(model, capabilities=[Durable()])

    @agent.tool
    async def ask(ctx: RunContext) -> str:
        return (await helper.run("Go.", usage=ctx.usage)).output

    async def code():
        used = (await agent.run("Go.")).usage
        with pytest.raises(UsageLimitExceeded):
            await agent.run("Go.", usage_limits=UsageLimits(request_limit=2))
        return used.requests, used.total_tokens

    assert await twice(sim, code) == [(3, 360)] * 2 and len(driver.requests) == 3


@story
async def test_a_rerun_falls_back_as_the_first_run_did(sim):
    down, model = scripted(ModelHTTPError(503, "m", {"error": "busy"}))
    spare, fallback = scripted("Hello.")
    agent = Agent(model, capabilities=[ModelFallback(fallback), Durable()])
    assert [each.output for each in await twice(sim, lambda: agent.run("Hi."))] == ["Hello."] * 2
    assert len(down.requests) == len(spare.requests) == 1


class Visit(BaseModel):
    day: datetime.date
    guests: int


@story
async def test_an_edited_argument_reaches_the_tool_as_its_type(sim):
    async def book(visit: Visit, note: str) -> str:
        return f"{visit.day:%A} for {visit.guests}"

    call = "book", {"visit": {"day": "2027-01-04", "guests": 2}, "note": ""}
    driver = Pydantic([[call], repeat], [book])
    app = driver.app()

    @app.before_tool
    async def add_one(ctx, call):
        if call.name == "book":
            return call.replace(visit=call.args["visit"] | {"guests": 3})

    assert await (await sim.open(app)).call(driver.support()) == "Monday for 3"


@story
async def test_each_way_to_stream_and_a_timeout_ask_the_model_once(sim):
    driver, model = scripted("one\ntwo")
    agent = Agent(model, capabilities=[Durable()])

    async def code():
        async with agent.run_stream("Count.") as streamed:
            first = await streamed.get_output()
        async with agent.run_stream_events("Count.") as events:
            second = [event async for event in events][-1].result.output
        return first, second, (await agent.run("Count.", timeout=600)).output

    assert await twice(sim, code) == [("one\ntwo",) * 3] * 2 and len(driver.requests) == 3


@story
async def test_a_handler_gets_each_event_once(sim):
    kinds, shop = [], Shop()

    async def handle(ctx, events):
        kinds.extend([event.event_kind async for event in events])

    driver = Pydantic([CHARGE, "Done."], [shop.charge], event_stream_handler=handle)
    await twice(sim, lambda: driver.run("Go."))
    assert kinds.count("function_tool_result") == 1 and kinds.count("part_start") == 2


async def locate() -> str:
    raise CallDeferred


@story
async def test_a_deferred_call_is_a_question_whose_answer_is_its_result(sim):
    driver = Pydantic([[("locate", {})], repeat], [locate])
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(h.questions)
    h = await sim.restart()
    await h.answer(h.questions()[0].id, "Oslo")
    assert await h.call(driver.support(), id="job") == "Oslo"


@story
async def test_without_ask_a_deferred_call_ends_the_run(sim):
    _, model = scripted([("locate", {})])
    output_type, durable = [str, DeferredToolRequests], Durable(ask=False)
    agent = Agent(model, tools=[locate], output_type=output_type, capabilities=[durable])
    _, again = await twice(sim, lambda: agent.run("Go."))
    assert [call.tool_name for call in again.output.calls] == ["locate"]


@pytest.mark.parametrize("still_wanted", [True, False])
@story
async def test_a_resume_token_is_sent_once_and_is_the_id_of_a_question(still_wanted, sim):
    tokens, shop, driver = [], Shop(), Pydantic([CHARGE, repeat])
    handler = HandleDeferredToolCalls(lambda ctx, requests, token: tokens.append(token))
    tools = [Tool(shop.charge, requires_approval=True)]
    driver.agent = Agent(driver.agent.model, tools=tools, capabilities=[handler, Durable()])
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(h.questions)
    tools = [Tool(shop.charge, requires_approval=still_wanted)]
    driver.agent = Agent(driver.agent.model, tools=tools, capabilities=[handler, Durable()])
    h = await sim.restart()
    await asyncio.sleep(5)
    assert not shop.charges
    await h.answer(*tokens, {"approvals": {"c0-0": True}})
    assert await h.call(driver.support(), id="job") == "charged 250" and len(tokens) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@story
async def test_an_edited_argument_goes_through_the_tools_validator(dynamic, sim):
    def cap(ctx, cents):
        if cents > 300:
            raise ModelRetry("too much")

    shop, (_, model) = Shop(), scripted(CHARGE, "Done.")
    tool = Tool(shop.charge, args_validator=cap, metadata={"harness": {"approval": True}})
    tools, driver = FunctionToolset([tool]), Pydantic()
    toolsets = [(lambda ctx: tools) if dynamic else tools]
    driver.agent = Agent(model, toolsets=toolsets, capabilities=[Durable()])
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(h.questions)
    h = await sim.restart()
    await h.answer(h.questions()[0].id, Approval(True, arguments={"cents": 999}))
    await h.call(driver.support(), id="job")
    assert driver.result.all_messages()[2].parts[0].content == "too much" and not shop.charges


@story
async def test_a_tool_that_asks_for_approval_itself_is_asked_about_once(sim):
    async def refund(ctx: RunContext) -> dict:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return {"paid": 5}

    driver = Pydantic([[("refund", {})], repeat], [refund])
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(h.questions)
    h = await sim.restart()
    await h.answer(h.questions()[0].id, True)
    assert await h.call(driver.support(), id="job") == "{'paid': 5}"
    stored = await h.handle("job/run0.1.1.c0-0.refund.2")
    assert await stored.result() == {"paid": 5}  # As hooks and `inspect` see it.


@story
async def test_a_call_that_was_refused_is_not_made_once_its_arguments_fit(sim):
    shop = Shop()

    async def charge(cents: int, currency: str) -> str:
        return await shop.charge(cents)

    def driver(tool, last):
        calls = [("pay_charge", {"cents": 250})], [("pay_charge", {"cents": 250, "currency": "E"})]
        made = Pydantic([*calls, last])
        tools = FunctionToolset([Tool(tool, name="charge")]).prefixed("pay")
        model = FunctionModel(made.respond)
        made.agent = Agent(model, name="clerk", toolsets=[tools], capabilities=[Durable()])
        return made

    async def renamed(cents: int) -> str:
        return await shop.charge(cents)

    old, new = driver(charge, never), driver(renamed, repeat)
    await crash_when(sim, lambda: len(old.requests) == 3, old)
    h = await sim.open(new.app())
    refused, made = (await h.call(new.support(), id="job")).split(" | ")
    assert "Field required" in refused and made == "charged 250" and shop.charges == [250]
