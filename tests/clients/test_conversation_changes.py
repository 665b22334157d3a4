"""A client changes a conversation as a host does."""

from dataclasses import dataclass

import anyio
import pytest

from harness import BadValue, Call, Context, DefinitionError, KeyConflict, connect, connect_async
from harness.agent import Agent, Budget, change_state, conversation
from harness.blocking import open_harness
from harness.testing import ScriptedModel
from tests.clients.counting import Tally, app


@dataclass
class Basket:
    items: int = 0


def texts(messages):
    return [message.text for message in messages]


async def test_history_settings_and_state_reach_the_model(location, opened, ext):
    @ext.tool
    async def refund() -> None: ...

    model, other = ScriptedModel("One.", "Two.", "Three."), ScriptedModel(*["Four."] * 3)
    clerk = ext.add(Agent("clerk", model=model, instructions="Be brief."))
    boss = ext.add(Agent("boss", model=other))
    async with opened(ext) as h, connect_async(location) as client:
        chat, hosts = client.conversation("c", "clerk"), await conversation(h, "c", clerk)
        await chat.ask("Hello")
        for _ in range(2):
            await chat.add("She has paid.", id="paid")
        await chat.configure(instructions="Be kind.", tools=[refund], budget=Budget(tokens=9999))
        await chat.set_state(Basket(2))
        await chat.ask("Again")
        request = model.requests[-1]
        assert ["paid" in text for text in texts(request.messages)] == [False, False, True, False]
        assert (request.instructions, [tool.name for tool in request.tools]) == (
            "Be kind.",
            ["refund"],
        )
        assert (hosts.state(Basket), hosts.read().budget) == (Basket(2), Budget(tokens=9999))

        fork = await chat.fork("d")
        await chat.configure(instructions=None)
        await chat.reset()
        await chat.ask("Afresh")
        request = model.requests[-1]
        assert (request.instructions, texts(request.messages)) == ("Be brief.", ["Afresh"])

        await fork.configure(agent=boss)
        assert (await fork.ask("And you?"), await fork.state(Basket)) == ("Four.", Basket(2))
        assert texts(other.requests[0].messages)[:2] == ["Hello", "One."]


async def test_a_wrong_change_is_refused_and_stores_nothing(location, opened, ext):
    clerk = ext.add(Agent("clerk", model=ScriptedModel("One.")))
    async with opened(ext), connect_async(location) as client:
        chat = client.conversation("c", clerk)
        await chat.ask("Hello")
        await client.conversation("taken", clerk).add("A note.")
        before = await chat.read()
        for error, words, change in [
            (DefinitionError, "isn't installed", lambda: chat.configure(tools=["refund"])),
            (DefinitionError, "isn't an agent", lambda: chat.configure(agent="nobody")),
            (DefinitionError, "are stored", lambda: chat.configure(instructions=print)),
            (DefinitionError, "deploy", lambda: client.conversation("c", "nobody").add("A note.")),
            (BadValue, "give a message", chat.add),
            (BadValue, "cursor", lambda: chat.fork("d", at=10**9)),
            (KeyConflict, "exists", lambda: chat.fork("taken")),
        ]:
            with pytest.raises(error, match=words):
                await change()
        assert await chat.read() == before


async def test_a_state_waits_for_a_call_that_changes_it_but_no_command_does(location, opened, ext):
    @ext.tool(replay="safe")
    async def buy(ctx: Context) -> None:
        async with change_state(ctx, Basket) as basket:
            basket.items += 1
        await ctx.ask(bool, "Sure?")

    clerk = ext.add(Agent("clerk", model=ScriptedModel(Call("buy"), "Done."), tools=[buy]))
    async with opened(ext) as h, connect_async(location) as client:
        chat = client.conversation("c", clerk)
        await (await chat.submit("Buy tea")).reply()
        await h.idle()
        async with anyio.create_task_group() as group:
            events = h.watch()
            group.start_soon(chat.set_state, Basket(7))
            assert "call-1" in (await anext(events)).detail  # The reply that names the call.
            await events.aclose()
            [question] = await chat.questions()
            assert await (await client.answer(question.id, True)).reply() == "answered"
        assert await chat.state(Basket) == Basket(7)


def test_a_synchronous_client_forks_and_compacts(location, ext):
    model = ScriptedModel("One.", "Two.", summary="She said hello.")
    clerk = ext.add(Agent("clerk", model=model))
    with open_harness(location, ext), connect(location) as client:
        (chat := client.conversation("c", clerk)).ask("Hello")
        (fork := chat.fork("d")).compact()
        assert fork.ask("Again") == "Two."
        assert "She said hello." in texts(model.requests[-1].messages)[0]
        assert texts(chat.transcript()) == ["Hello", "One."]


async def test_submissions_include_a_delayed_one_and_skip_other_parked_work(location, opened, ext):
    clerk = ext.add(Agent("clerk", model=ScriptedModel("One.")))
    async with opened(ext, app) as h, connect_async(location) as client:
        await h.start_all([Tally(), Tally()], at=3600)
        await h.start(clerk("Not mine", conversation="other"), at=60)
        later = [await h.start(clerk("Hello", conversation="c"), at=at) for at in (7200, 3600)]
        chat, hosts = client.conversation("c", clerk), await conversation(h, "c", clerk)
        for submissions in (await chat.submissions(), await hosts.submissions()):
            assert [each.id for each in submissions] == [each.id for each in later]
        assert await chat.abort() == 2
