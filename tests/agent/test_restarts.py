"""Conversations across restarts: what goes on, what stops, and what the model is told."""

from collections import Counter

import pytest
import trio

from harness import Call, Context, Extension, open_harness
from harness.agent import (
    Agent,
    Background,
    Model,
    ModelMessage,
    Text,
    ToolResult,
    conversation,
    read_conversation,
)
from harness.journal import open_store
from harness.testing import ScriptedModel, every_crash
from tests.agent.cast import echo


def notes(chat):
    return [m.text for m in chat.transcript() if getattr(m, "note", False)]


class Stalling(Model):
    name = "stalling"

    def __init__(self, log):
        self.log = log

    async def respond(self, request, emit):
        emit(Text("Half an answer."))
        await self.log.stall_once("answering")
        return ModelMessage((Text(echo(request)),))


shop, effects = Extension("shop"), Counter()


@shop.tool
async def charge(card: str) -> str:
    effects[card] += 1
    await trio.sleep(1)
    return "charged"


@shop.tool(replay="safe")
async def price(sku: str) -> int:
    await trio.sleep(2)
    return 250


@shop.tool(approval=True)
async def refund() -> None:
    effects["refund"] += 1


helper = shop.add(Agent("helper", model=ScriptedModel(charge("b"), "Paid."), tools=[charge]))
script = ScriptedModel(["So.", charge("a"), price("tea"), helper("pay")], refund(), "Done.", echo)
clerk = shop.add(Agent("clerk", model=script, tools=[charge, price, helper, refund]))


@every_crash(shop, modes=("crash", "close", "power"))
async def test_parallel_calls_a_subagent_and_an_approval_survive_every_crash(trial):
    async def main(h):
        chat = await conversation(h, "c", clerk)
        first, second = await chat.submit("buy", id="1"), await chat.submit("thanks", id="2")
        await trio.sleep(60)
        for question in h.questions():
            await h.answer(question.id, True)
        return await first.result(), await second.result(), chat.transcript()

    effects.clear()
    first, second, transcript = await trial.drive(main)
    results = [message for message in transcript if isinstance(message, ToolResult)]
    assert (first, second) == ("Done.", "heard thanks")
    assert sorted(result.name for result in results) == ["charge", "helper", "price", "refund"]
    assert max(effects.values(), default=0) <= 1 and (trial.stops or len(effects) == 3)
    assert all("effect is unknown" in result.text for result in results if result.error)


async def test_a_partial_answer_survives_as_a_closed_entry(ending, opened, ext, log):
    talker = ext.add(Agent("talker", model=Stalling(log)))
    async with ending(ext) as h:
        chat = await conversation(h, "c", talker)
        await chat.submit("hi", id="q")
        await log.reaches("answering")
    async with opened(ext) as h:
        chat = await conversation(h, "c", talker)
        assert await chat.ask("hi", id="q") == "heard hi"
        stops = [(message.text, message.stop) for message in chat.transcript()[1:]]
    assert stops == [("Half an answer.", "cut_off"), ("heard hi", "end")]


async def test_only_the_unfinished_conversation_is_read(ending, location, ext, log):
    quick = ext.add(Agent("quick", model=ScriptedModel(echo)))
    talker = ext.add(Agent("talker", model=Stalling(log)))
    async with ending(ext) as h:
        await h.start_all([quick("hi", conversation=str(n)) for n in range(1000)])
        await h.idle()
        await h.start(talker("hi", conversation="open"), id="q")
        await log.reaches("answering")
    store, read = open_store(location), []
    rows = store.rows
    store.rows = lambda *query: read.extend(found := rows(*query)) or found
    async with open_harness(store, ext) as h:
        assert await (await h.handle("q")).result() == "heard hi"
    assert 0 < len(read) < 20


@pytest.mark.parametrize("on_restart", ["resume", "stop"])
async def test_new_input_comes_after_one_result_for_each_call(ending, opened, ext, log, on_restart):
    @ext.tool
    async def work(name: str) -> str:
        return name if name == "quick" else await log.stall(name)

    model = ScriptedModel([work("slow"), work("quick"), work("slower")], echo)
    agent = ext.add(Agent("agent", model=model, tools=[work], on_restart=on_restart))
    async with ending(ext) as h:
        await (await conversation(h, "c", agent)).submit("go", id="q")
        await log.reaches("slower")
        await (await h.handle("c#q/call-2")).result()
    async with opened(ext) as h:
        assert await (await conversation(h, "c", agent)).ask("new") == "heard new"
    results = model.requests[-1].messages[2:5]
    assert [result.error for result in results] == ["interrupted", None, "interrupted"]


async def test_a_stopping_agent_ends_its_runs_and_holds_its_queue(ending, opened, ext, log):
    talker = ext.add(Agent("talker", model=Stalling(log)))
    model = ScriptedModel(talker("talk"), echo)
    agent = ext.add(Agent("agent", model=model, tools=[talker], on_restart="stop"))
    async with ending(ext) as h:
        chat = await conversation(h, "c", agent)
        for id in ("run", "a", "b", "c"):
            await chat.submit(id, id=id)
        await chat.submit("steer", id="steer", when_busy="steer")
        await log.reaches("answering")
    async with ending(ext) as h:
        assert h.recovery.inputs_retired == 1
        chat = await conversation(h, "c", agent)
        assert (await (await chat.submit("run", id="run")).wait()).reason == "restart"
        await h.idle()
        for id in ("c#run", "c#run/call-1", "c#steer"):
            assert (h.record(id).status, h.record(id).abort_reason) == ("aborted", "restart")
        partial = read_conversation(h.journal, "@c#run/call-1").messages[-1]
        assert (partial.text, partial.stop) == ("Half an answer.", "cut_off")
    async with opened(ext) as h:
        chat = await conversation(h, "c", agent)
        await h.idle()
        a, b, c = held = await chat.submissions()
        assert [(each.id, each.held) for each in held] == [(f"c#{id}", True) for id in "abc"]
        await b.abort()
        assert await a.release() and await c.release()
        assert (await c.result(), await a.result()) == ("heard c", "heard a")
    assert log == ["answering"]


@pytest.fixture
def spawn(ext, log):
    """A tool that leaves unsafe work in the background."""

    @ext.tool(callers="code")
    async def command(name: str) -> str:
        return name if name == "quick" else await log.stall(name)

    @ext.tool
    async def spawn(ctx: Context, name: str) -> None:
        ctx.start(command(name), background=True)

    return spawn


async def test_a_resumed_run_is_told_once_of_its_lost_command(ending, opened, ext, log, spawn):
    async def think(request):
        await log.stall_once("thinking")
        return echo(request)

    model = ScriptedModel([spawn("server"), spawn("quick")], think, echo)
    agent = ext.add(Agent("agent", model=model, tools=[spawn]))
    async with ending(ext) as h:
        await (await conversation(h, "c", agent)).submit("go", id="q")
        await log.reaches("thinking")
        await log.reaches("server")
        await (await h.handle("c#q/call-2/1")).result()
    for run in (ending, opened):
        async with run(ext) as h:
            chat = await conversation(h, "c", agent)
            told = await chat.ask("go", id="q")
            assert "c#q/call-1/1 (command)" in told and '{"name":"server"}' in told
            await chat.ask("more")
            assert len(notes(chat)) == 1
            assert h.record("c#q/call-2/1").status == "completed"
    assert log.count("server") == 1


async def test_the_note_goes_to_the_starter_and_names_its_model(ending, opened, ext, log, spawn):
    model = ScriptedModel(spawn("server"), "Started.", name="small")
    first = ext.add(Agent("first", model=model, tools=[spawn]))
    second = ext.add(Agent("second", model=ScriptedModel(echo, name="large")))
    async with ending(ext) as h:
        chat = await conversation(h, "c", first)
        await chat.ask("go")
        await log.reaches("server")
        await chat.configure(agent=second)
        await chat.fork("fork")
    async with ending(ext):
        pass
    async with opened(ext) as h:
        chat, fork = [await conversation(h, id, first) for id in ("c", "fork")]
        await chat.reset()
        await chat.ask("and?"), await fork.ask("and?")
        assert "A restart ended" in second.model.requests[0].messages[0].text
        (note,) = notes(chat)
        assert "small had started" in note and notes(fork) == []


async def test_a_subagent_behind_a_lost_call_ends_and_a_delegated_one_reports(
    ending, opened, ext, log
):
    async def slow(request):
        await log.stall_once(request.messages[0].text)
        return "found it"

    sub = ext.add(Agent("sub", model=ScriptedModel(slow)))
    delegate = ext.add(Background(sub))

    @ext.tool
    async def behind(ctx: Context) -> None:
        await ctx.call(sub("behind"))

    @ext.tool
    async def spawn(ctx: Context) -> None:
        ctx.start(behind(), background=True)

    model = ScriptedModel([spawn(), Call("start_sub", {"prompt": "delegated"})], "Started.", echo)
    agent = ext.add(Agent("agent", model=model, tools=[spawn, delegate], on_restart="stop"))
    async with ending(ext) as h:
        await (await conversation(h, "c", agent)).ask("go", id="q")
        await log.reaches("behind")
        await log.reaches("delegated")
    async with opened(ext) as h:
        await h.idle()
        chat = await conversation(h, "c", agent)
        assert h.record("c#q/call-1/1/1").abort_reason == "restart"
        (note,) = notes(chat)
        assert "(behind)" in note and "found it" in chat.transcript()[-2].text
        assert h.live() == []


@pytest.mark.parametrize(("end", "told"), [("crashing", "expired"), ("opened", "cancelled")])
async def test_a_secret_request_of_a_stopped_run_is_closed(crashing, opened, ext, end, told):
    @ext.tool(replay="safe")
    async def sign_in(ctx: Context) -> int:
        return len(await ctx.ask(str, "Password?", secret=True))

    agent = ext.add(Agent("a", model=ScriptedModel(sign_in()), tools=[sign_in], on_restart="stop"))
    async with (crashing if end == "crashing" else opened)(ext) as h:
        await h.start(agent("go"))
        await h.idle()
        (question,) = h.questions()
    async with opened(ext) as h:
        assert h.questions() == []
        assert await h.answer(question.id, "hunter2") == told


async def test_a_question_left_by_an_ended_run_stays_open_and_is_delivered_once(
    ending, opened, ext
):
    @ext.tool(replay="safe")
    async def wait_for_reply(ctx: Context) -> None:
        reply = await ctx.ask(str, "Which one?")
        await ctx.call(agent(reply, conversation="c"))

    @ext.tool
    async def ask_later(ctx: Context) -> None:
        ctx.start(wait_for_reply(), background=True)

    model = ScriptedModel(ask_later(), "Asked.", echo)
    agent = ext.add(Agent("agent", model=model, tools=[ask_later], on_restart="stop"))
    for _ in range(3):
        async with ending(ext) as h:
            await (await conversation(h, "c", agent)).ask("go", id="q")
            await h.idle()
            (question,) = h.questions()
    async with opened(ext) as h:
        assert [await h.answer(question.id, "tea") for _ in "12"] == ["answered", "duplicate"]
        await h.idle()
        texts = [message.text for message in (await conversation(h, "c", agent)).transcript()]
    assert texts[-3:] == ["Asked.", "tea", "heard tea"]
