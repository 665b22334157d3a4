"""How a run goes on after an error, a deploy, or a change to its session."""

import asyncio
import itertools

import agents
import pytest

from harness import NoEffect
from tests.frameworks.drivers import OpenAI, Pydantic
from tests.frameworks.stories import (
    CHARGE,
    UNKNOWN,
    Shop,
    crash_when,
    never,
    repeat,
    run_with,
    story,
    twice,
)

both = pytest.mark.parametrize("Driver", [Pydantic, OpenAI])


async def blocked(sim, driver):
    h = await sim.open(driver.app())
    await sim.until(lambda: h.record("job").blocked or h.record("job").ended_ms)
    why = h.record("job").blocked
    await sim.stop("close")
    return why


@pytest.mark.parametrize(
    ("error", "own", "told"),
    [
        (ConnectionError, False, UNKNOWN),
        (agents.ModelBehaviorError, False, UNKNOWN),
        (ConnectionError, True, "error 0"),
        (NoEffect, False, "An error occurred while running the tool."),
    ],
)
@story
async def test_an_error_that_the_sdk_words_keeps_its_doubt(error, own, told, sim):
    async def charge(cents: int) -> str:
        raise error("the reply was lost")

    count = itertools.count()
    named = {"failure_error_function": lambda *_: f"error {next(count)}"} if own else {}
    driver = OpenAI([CHARGE, "Done."], [agents.function_tool(charge, **named)])

    async def code():
        await driver.run("Go.")
        return driver.result.to_input_list()[2]["output"]

    first, again = await twice(sim, code)
    (call,) = [each for each in sim.journal.below("job") if each.name == "charge"]
    assert told in first and first == again and "the reply was lost" not in first
    assert (call.status, call.in_doubt) == ("failed", error is not NoEffect)


@both
@pytest.mark.parametrize("streams", [(False, True), (True, False)])
@story
async def test_stored_replies_replay_streamed_or_not(Driver, streams, sim):
    shop, session = Shop(), agents.SQLiteSession("ada")

    def version(stream, last):
        driver = Driver([CHARGE, last], [shop.charge])

        async def streamed(prompt):
            async with driver.agent.run_stream(prompt) as result:
                return await result.get_output()

        if Driver is OpenAI:
            driver.stream, driver.options = stream, {"session": session}
        elif stream:
            driver.run = streamed
        return driver

    old, new = version(streams[0], never), version(streams[1], repeat)
    await crash_when(sim, lambda: len(old.requests) == 2, old)
    h = await sim.open(new.app())
    assert await h.call(new.support(), id="job") == "charged 250" and shop.charges == [250]
    if Driver is OpenAI:
        assert (new.usage.requests, new.usage.total_tokens) == (2, 240)
        assert len(await session.get_items()) == 4
    session.close()


@both
@pytest.mark.parametrize("options", [{}, {"replay": "safe"}, {"needs_approval": True}])
@story
async def test_a_tool_that_is_gone_blocks_the_work_until_it_is_back(Driver, options, sim):
    shop = Shop()
    old = Driver([CHARGE, never], [(shop.charge, options)])
    h = await sim.open(old.app())
    await h.start(old.support(), id="job")
    await sim.until(lambda: h.questions() or len(old.requests) == 2)
    await sim.stop("crash")
    new = Driver([CHARGE, repeat], [shop.look])
    if Driver is Pydantic:
        run = new.agent.run
        new.agent.run = lambda *args, **named: run(*args, retries=0, **named)
    assert "no longer offers charge" in await blocked(sim, new)
    old.script[1] = repeat
    h = await sim.open(old.app())
    for question in h.questions():
        await h.answer(question.id, True)
    assert await h.call(old.support(), id="job") == "charged 250" and shop.charges == [250]


@story
async def test_a_handoff_that_is_gone_blocks_the_work(sim):
    billing, triage = OpenAI([None, never], name="billing"), OpenAI([[("transfer_to_billing", {})]])
    triage.agent.handoffs = [billing.agent]
    await crash_when(sim, lambda: billing.requests, triage)
    billing.agent.name = "sales"
    assert "no longer offers transfer_to_billing" in await blocked(sim, triage)


@story
async def test_a_tool_that_the_model_made_up_fails_a_rerun_too(sim):
    async def code():
        with pytest.raises(agents.ModelBehaviorError, match="charge not found"):
            await OpenAI([CHARGE]).run("Go.")

    assert len(await twice(sim, code)) == 2


@both
@pytest.mark.parametrize("calls", [1, 2])
@story
async def test_a_retry_goes_on_after_a_refused_change(Driver, calls, sim):
    shop, states = Shop(), []

    async def charge(cents: int) -> str:
        states[-1].append(cents)
        await asyncio.sleep(1)
        return await shop.charge(cents)

    async def run(prompt):
        states.append([])
        await run_with(driver, states[-1])
        return str(states[-1])

    driver = Driver([CHARGE * calls, repeat], [(charge, {"on_doubt": "hold"})])
    (host := Driver()).run = run
    h = await sim.open(host.app())
    outcome = await (await h.start(host.support(), id="job")).outcome()
    assert outcome.exception == ("UserError" if Driver is OpenAI else "DefinitionError")
    assert await (await h.retry("job")).result() == "[]" and shop.charges == [250] * calls


@story
async def test_a_cleared_session_blocks_a_run_that_has_more_to_do(sim):
    shop, session = Shop(), agents.SQLiteSession("ada")
    await session.add_items([{"role": "user", "content": "Earlier."}])
    driver = OpenAI([CHARGE, repeat], [(shop.charge, {"needs_approval": True})], session=session)
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(h.questions)
    await sim.stop("crash")
    items = await session.get_items()
    await session.clear_session()
    assert "the session 'ada' no longer has" in await blocked(sim, driver)
    await session.add_items(items)
    h = await sim.open(driver.app())
    await h.answer(h.questions()[0].id, True)
    assert await h.call(driver.support(), id="job") == "charged 250"
    session.close()


@story
async def test_a_cleared_session_does_not_block_a_run_that_has_ended(sim):
    session = agents.SQLiteSession("ada")
    await session.add_items([{"role": "user", "content": "Earlier."}])

    async def code():
        answer = await OpenAI(["Hello."]).run("Hi.", session=session)
        await session.clear_session()
        return answer

    assert await twice(sim, code) == ["Hello."] * 2
    session.close()
