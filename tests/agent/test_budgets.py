"""A budget is hard, covers all below it, and is never refilled."""

import pytest
import trio

from harness import DefinitionError, Extension, HarnessError
from harness.agent import (
    Agent,
    Budget,
    ModelError,
    Price,
    Setback,
    Usage,
    conversation,
    list_conversations,
    read_conversation,
)
from harness.agent.prices import cost_of
from harness.testing import ScriptedModel, every_crash

CAPS = Budget(tokens=100, usd=0.01)
PRICE = Price(input=100, output=100)  # 100 tokens cost a cent.


@pytest.fixture
def clerk_of(ext):
    @ext.tool
    async def step() -> None: ...

    def clerk_of(*first, price=PRICE):
        model = ScriptedModel([step() if p == "call" else p for p in first], "more", price=price)
        return ext.add(Agent("clerk", model=model, tools=[step], budget=CAPS))

    return clerk_of


async def submitted(h, clerk, id="q"):
    chat = await conversation(h, "c", clerk)
    return chat, await (await chat.submit("go", id=id)).wait()


@pytest.mark.parametrize(
    ("usage", "reason"),
    [
        (Usage(100, 30, reasoning_tokens=20), "budget_exceeded"),
        (Usage(60, 40), "budget_reached"),
    ],
)
async def test_no_request_follows_a_turn_that_uses_up_the_budget(
    opened, ext, clerk_of, usage, reason
):
    clerk = clerk_of("call", usage)
    for id in ("first", "after a restart"):
        async with opened(ext) as h:
            chat, answer = await submitted(h, clerk, id)
            assert (answer.status, answer.reason) == ("unanswered", reason)
            spent = chat.read().spent
    assert (spent.tokens, spent.nanodollars) == (usage.tokens, usage.tokens * 100_000)
    (request,) = clerk.model.requests
    assert request.output_tokens_max == 67  # What the input leaves.
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        await chat.set_budget(Budget(tokens=1000))
        assert await chat.ask("go on") == "more"


async def test_dollars_alone_can_stop_a_run(opened, ext, clerk_of):
    clerk = clerk_of("call", Usage(10, 10), price=Price(1000, 1000))
    async with opened(ext) as h:
        _, answer = await submitted(h, clerk)
    assert answer.reason == "budget_exceeded" and "dollars" in answer.message


async def test_a_stream_is_interrupted_at_the_cap_and_usage_counts_once(
    ending, opened, ext, clerk_of
):
    clerk = clerk_of("So.", Usage(60, 40), Usage(60, 40), "And more.")
    for run in (ending, opened):
        async with run(ext) as h:
            chat, answer = await submitted(h, clerk)
            read = chat.read()
        assert (answer.reason, read.spent.tokens, read.spent.requests) == ("budget_reached", 100, 1)
        assert [(m.text, m.stop) for m in read.messages[1:]] == [("So.", "cut_off")]
    assert len(clerk.model.requests) == 1


async def test_a_final_answer_at_the_cap_is_kept_with_the_stop_on_record(opened, ext, clerk_of):
    clerk = clerk_of("The answer.", Usage(60, 40))
    async with opened(ext) as h:
        _, answer = await submitted(h, clerk)
    assert (answer.status, answer.value, answer.reason) == ("done", "The answer.", "budget_reached")


async def test_requests_that_restarts_cut_off_stay_on_record_and_use_up_the_budget(
    ending, ext, log
):
    model = ScriptedModel(lambda request: log.stall("asked"))
    clerk = ext.add(Agent("clerk", model=model, budget=Budget(tokens=120)))
    for life in (1, 2):
        async with ending(ext) as h:
            await (await conversation(h, "c", clerk)).submit("x" * 200, id="q")
            await log.reaches("asked", life)
    async with ending(ext) as h:
        chat = await conversation(h, "c", clerk)
        answer = await (await chat.submit("x" * 200, id="q")).wait()
        read = chat.read()
    assert (answer.reason, log) == ("budget_reached", ["asked"] * 2)
    assert (read.spent.requests, read.spent.estimated) == (2, True)
    assert sum(isinstance(item.entry, Setback) for item in read.items) == 2


def test_dollars_need_a_price():
    model = ScriptedModel(name="claude-sonnet-4-5")
    with pytest.raises(DefinitionError, match="price of claude-sonnet-4-5"):
        Agent("clerk", model=model, budget=Budget(usd=1))
    model.provider = "anthropic"
    # $3 a million in, $0.30 from the cache, and $15 out.
    assert (
        cost_of(model, Usage(2000, 100, cache_read_tokens=1000)) == 3_000_000 + 300_000 + 1_500_000
    )


team = Extension("team")


async def work_a_while(request):
    await trio.sleep(1)
    return ["done", Usage(10, 1)]


worker = team.add(Agent("worker", model=ScriptedModel(work_a_while)))
lead_model = ScriptedModel([worker("a"), worker("b"), Usage(100, 0)], ["led", Usage(100, 0)])
lead = team.add(Agent("lead", model=lead_model, tools=[worker]))
boss = team.add(Agent("boss", model=ScriptedModel(lead("go"), "over"), tools=[lead]))


@every_crash(team)
async def test_parallel_subagents_count_once_against_every_budget_above(trial):
    async def main(h):
        chat = await conversation(h, "c", boss)
        assert await chat.ask("go", id="q") == "over"
        return chat.read()

    top = await trial.drive(main)
    all = [read_conversation(trial.journal, id) for id in list_conversations(trial.journal)]
    own = {
        name: sum(t.by_agent[name].tokens for t in all if t.agent == name) for name in top.by_agent
    }
    (middle,) = [each for each in all if each.agent == "lead"]
    assert {name: spent.tokens for name, spent in top.by_agent.items()} == own
    assert top.by_tool["lead"].tokens == middle.spent.tokens == own["lead"] + own["worker"]
    assert own["worker"] >= 22 and (trial.stops or (own["worker"], own["lead"]) == (22, 200))


async def test_a_subagent_stops_at_the_budget_above_it(opened, ext):
    @ext.tool
    async def step() -> None: ...

    helper = ext.add(
        Agent("helper", model=ScriptedModel(lambda _: [step(), Usage(300)]), tools=[step])
    )
    model = ScriptedModel([helper("loop"), Usage(100)], "never")
    clerk = ext.add(Agent("clerk", model=model, tools=[helper], budget=Budget(tokens=1050)))
    async with opened(ext) as h:
        _, answer = await submitted(h, clerk)
    assert (answer.reason, len(helper.model.requests), len(model.requests)) == (
        "budget_reached",
        3,
        1,
    )


@pytest.mark.parametrize("billed", [False, True])
async def test_a_failed_request_is_charged_only_if_its_reply_had_begun(
    opened, ext, clerk_of, billed
):
    (error := ModelError("the stream was dropped")).billed = billed
    clerk = clerk_of(error)
    async with opened(ext) as h:
        chat, _ = await submitted(h, clerk)
        assert (chat.read().spent.tokens > 0) == billed


async def test_an_estimate_counts_the_instructions(ending, opened, ext, log):
    model = ScriptedModel(lambda request: log.stall("asked"))
    options = {"instructions": "x" * 40_000, "budget": Budget(tokens=15_000)}
    clerk = ext.add(Agent("clerk", model=model, **options))
    async with ending(ext) as h:
        await (await conversation(h, "c", clerk)).submit("go", id="q")
        await log.reaches("asked")
    async with opened(ext) as h:
        chat, answer = await submitted(h, clerk)
        assert (answer.reason, chat.read().spent.tokens // 1000) == ("budget_reached", 10)


async def test_a_refused_change_of_budget_has_no_effect(opened, ext):
    clerk = ext.add(Agent("clerk", model=ScriptedModel("hi"), budget=Budget(tokens=0)))
    async with opened(ext, paused=True) as h:
        chat = await conversation(h, "c", clerk)
        with pytest.raises(HarnessError, match="paused"):
            await chat.set_budget(None)
        await h.resume()
        assert (await submitted(h, clerk))[1].reason == "budget_reached"
        await chat.set_budget(None)
        assert await chat.ask("go") == "hi"
