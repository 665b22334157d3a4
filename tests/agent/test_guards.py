"""Only what was allowed runs, and what a guard stops stays stopped."""

import attrs
import pytest
import trio

from harness import Approval, Blocked, Call, Context, Extension
from harness.agent import (
    Agent,
    Delta,
    Handoff,
    ModelMessage,
    Retracted,
    Text,
    ToolCall,
    ToolResult,
    Unanswered,
    UserMessage,
    around_request,
    conversation,
)
from harness.testing import ScriptedModel, every_crash
from tests.agent.cast import answer_to, clerk_of, echo, last_seen, texts, watched


@pytest.fixture
def wipe(ext, log):
    @ext.tool
    async def wipe(ctx: Context) -> None:
        log.append(f"wiped for {ctx.metadata.get('user')}")

    return wipe


def errors(chat):
    return [each.error for each in chat.transcript() if isinstance(each, ToolResult)]


@pytest.mark.parametrize("how", ["replaced", "in place", "by a stand-in"])
async def test_a_tool_that_a_hook_hides_does_not_run(opened, ext, log, wipe, how):
    @around_request(ext)
    async def hide(ctx, exchange, send):
        if ctx.metadata["user"] == "guest":
            if how == "in place":
                exchange.request.tools.clear()
            else:
                exchange.request = attrs.evolve(exchange.request, tools=[])
        if how == "by a stand-in" and not exchange.request.turn:
            return ModelMessage((ToolCall("a", "wipe"),))
        return await send()

    clerk = clerk_of(ext, wipe(), echo, tools=[wipe])
    async with opened(ext) as h:
        assert "no tool named wipe" in await h.call(clerk("go"), metadata={"user": "guest"})
        await h.call(clerk("go"), metadata={"user": "admin"})
    assert log == ["wiped for admin"]


async def test_a_tool_that_is_withdrawn_during_the_request_does_not_run(opened, ext, log, wipe):
    async def reply(request):
        await chat.configure(tools=[])
        return wipe()

    clerk = clerk_of(ext, reply, echo, tools=[wipe])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        assert "no tool named wipe" in await chat.ask("go")
    assert log == []


async def test_withdrawing_a_tool_closes_its_approval(opened, ext, log):
    @ext.tool(approval=True)
    async def pay() -> None:
        log.append("paid")

    clerk = clerk_of(ext, pay(), echo, tools=[pay])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        submission = await chat.submit("go")
        await h.idle()
        (question,) = h.questions()
        await chat.configure(tools=[])
        assert "The call was not run" in await submission.result()
        assert await h.answer(question.id, True) == "cancelled"
    assert log == []


@pytest.mark.parametrize("role", ["payer", "viewer", "unknown"])
@pytest.mark.parametrize("answer", [True, Approval(True, arguments={"cents": 2})])
async def test_a_granted_call_runs_only_if_its_tool_is_still_offered(
    opened, ext, log, role, answer
):
    @ext.tool(approval=True)
    async def pay(cents: int) -> None:
        log.append("paid")

    def for_user(ctx):
        return {"payer": [pay], "viewer": []}[roles[ctx.metadata["user"]]]

    roles, clerk = {"ann": "payer"}, clerk_of(ext, pay(1), echo, tools=for_user)
    async with opened(ext) as h:
        run = await h.start(clerk("go"), metadata={"user": "ann"})
        await h.idle()
        (question,) = h.questions()
        roles["ann"] = role
        await h.answer(question.id, answer)
        await run.outcome()
        assert h.record(f"{run.id}/call-1").ending.code == (None if role == "payer" else "blocked")
    assert log == ["paid"] * (role == "payer")


@pytest.mark.parametrize("listed_by", ["a list", "a function"])
@pytest.mark.parametrize("allowed", [True, False])
async def test_a_call_reruns_only_if_its_tool_is_still_offered(
    ending, opened, log, allowed, listed_by
):
    def release(offers):
        ext = Extension("app")

        @ext.tool(replay="safe")
        async def sync() -> str:
            await log.stall_once("syncing")
            return "synced"

        def for_user(ctx):
            return [sync] if ctx.metadata["user"] in ctx.deps else []

        tools = for_user if listed_by == "a function" else [sync] * offers
        return ext, clerk_of(ext, sync(), echo, tools=tools)

    ext, clerk = release(True)
    async with ending(ext, deps=["ann"]) as h:
        await h.start(clerk("go"), id="q", metadata={"user": "ann"})
        await log.reaches("syncing")
    ext, clerk = release(allowed)
    async with opened(ext, deps=["ann"] * allowed) as h:
        told = await (await h.handle("q")).result()
    assert len(log) == 1 + allowed
    assert told == "heard synced" if allowed else "effect is unknown" in told


async def test_no_call_of_a_refused_reply_runs_and_its_input_is_set_aside(opened, ext, log, wipe):
    refused = ModelMessage((Text("Wiping."), ToolCall("a", "wipe"), Text("No")), "refusal")
    clerk = clerk_of(ext, refused, echo, tools=[wipe])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        assert (await answer_to(chat, "wipe it all")).reason == "refusal"
        await chat.ask("hello")
    assert (log, last_seen(clerk)) == ([], ["hello"])


@pytest.mark.parametrize(
    ("theirs", "joins"),
    [({"role": 1, "user": "ann"}, True), ({"user": "ann", "role": True}, False), (None, False)],
)
async def test_steering_joins_only_a_run_with_the_same_metadata(
    opened, autojump_clock, ext, log, wipe, theirs, joins
):
    @ext.tool
    async def slow() -> None:
        await trio.sleep(10)

    def reply(request):
        return wipe() if request.messages[-1].text == "wipe it" else "ok"

    clerk = clerk_of(ext, slow(), reply, tools=[slow, wipe])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        await chat.submit("look", id="first", metadata={"user": "ann", "role": 1})
        await chat.ask("wipe it", when_busy="steer", metadata=theirs)
        (call,) = h.list(name="wipe")
    assert (call.root == "c#first") == joins
    assert log == [f"wiped for {theirs and theirs['user']}"]


guarded = Extension("guarded")


@around_request(guarded)
async def guard(ctx, exchange, send):
    for text in texts(exchange.new):
        if text == "HANG":
            await trio.sleep_forever()
        if text == "BUG":
            raise KeyError("in the guard")
        if "FORBIDDEN" in text:
            raise Blocked("off topic")
    return await send()


@guarded.tool(replay="safe")
async def fetch() -> str:
    return "a FORBIDDEN page"


reader = clerk_of(
    guarded, lambda r: fetch() if r.messages[-1].text == "fetch" else "ok", tools=[fetch]
)


@every_crash(guarded, may_fail=[Unanswered])
async def test_blocked_input_and_results_never_reach_the_model(trial):
    async def main(h):
        chat = await conversation(h, "c", reader)
        prompts = ("FORBIDDEN", "fetch", "hello")
        return [(await answer_to(chat, text, id=text)).reason for text in prompts]

    reader.model.requests.clear()
    assert await trial.drive(main) == ["blocked", "blocked", None]
    assert not any("FORBIDDEN" in str(each.messages) for each in reader.model.requests)
    withheld = "[The call completed. Its result is left out, since a guard blocked it.]"
    assert last_seen(reader) == ["fetch", "", withheld, "hello"]


@pytest.mark.parametrize("text", ["HANG", "BUG"])
async def test_input_that_no_guard_passed_is_set_aside(opened, autojump_clock, text):
    async with opened(guarded) as h:
        chat = await conversation(h, "c", reader)
        await chat.submit(text)
        await trio.sleep(1)
        await chat.abort()
        await (await chat.fork("fork")).ask("hello")
        assert texts(chat.transcript()) == [text]
    assert last_seen(reader) == ["hello"]


async def test_a_fork_from_before_input_was_blocked_recovers(opened):
    async with opened(guarded) as h:
        chat = await conversation(h, "c", reader)
        await chat.add("A FORBIDDEN word from the host.")
        await answer_to(chat, "FORBIDDEN")
        assert await chat.ask("hello") == "ok"
        said, _ = (each for each in chat.read().items if isinstance(each.entry, UserMessage))
        fork = await chat.fork("fork", at=said.cursor)
        await fork.compact()
        assert "<user>\nFORBIDDEN" not in last_seen(reader)[0]
        assert [(await answer_to(fork, each)).reason for each in "ab"] == ["blocked", None]
    assert last_seen(reader)[1:] == ["b"]


async def test_blocked_input_is_not_summed_up_either(opened, ext):
    clerk = clerk_of(ext, lambda _: "ok", compact_at_tokens=200, name="brief")
    async with opened(ext, guarded) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("x" * 600)
        assert (await answer_to(chat, "FORBIDDEN" * 50)).reason == "blocked"
    assert [each.turn for each in clerk.model.requests] == [0, None]
    assert "FORBIDDEN" not in str(clerk.model.requests)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("act", ["replace", "ask again", "block"])
async def test_text_that_a_hook_stops_is_never_served_afterwards(
    opened, location, ext, stream, act
):
    @around_request(ext)
    async def censor(ctx, exchange, send):
        exchange.stream = stream
        await send()
        if act == "block":
            raise Blocked("a card number")
        return await send() if act == "ask again" else ModelMessage((Text("No."),))

    replies = ["It is 4242.", "No."]
    clerk = clerk_of(ext, lambda _: replies.pop(0))
    for _ in range(2):
        async with opened(ext) as h:
            chat = await conversation(h, "c", clerk)
            await answer_to(chat, "card?", id="q")
            entries = await watched(chat)
            assert "4242" not in f"{entries} {chat.read()}"
            stored = [event.detail for event in h.journal.entries("chat/c")]
        assert [e.text for e in entries if isinstance(e, Delta)] == ["No."] * (act != "block")
        assert any(isinstance(each, Retracted) for each in entries) == stream
        assert ("4242" in str(stored)) == stream


async def test_a_tool_that_is_named_like_the_answer_does_not_run(opened, ext, log):
    @ext.tool
    async def final_answer(answer: int) -> None:
        log.append(answer)

    clerk = clerk_of(ext, final_answer(5), answer=int)
    async with opened(ext) as h:
        assert (await h.call(clerk("go")), log) == (5, [])


async def test_a_handoff_that_was_not_offered_does_not_happen(opened, ext):
    admin = clerk_of(ext, echo, name="admin")
    clerk = ext.add(Agent("clerk", model=ScriptedModel(Call(Handoff(admin).name), echo)))
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("go")
        assert (errors(chat), admin.model.requests) == (["unknown_tool"], [])


async def test_a_hook_that_changes_the_messages_in_place_leaves_the_history_alone(opened, ext):
    @around_request(ext)
    async def remind(ctx, exchange, send):
        exchange.request.messages.append(UserMessage((Text("Be brief."),)))
        return await send()

    model = ScriptedModel(lambda request: " ".join(each.text for each in request.messages))
    clerk = ext.add(Agent("clerk", model=model))
    async with opened(ext) as h:
        chat = await conversation(h, "chat", clerk)
        assert await chat.ask("One.") == "One. Be brief."
        assert await chat.ask("Two.") == "One. One. Be brief. Two. Be brief."


@pytest.mark.parametrize("guards", [True, False])
@pytest.mark.parametrize("by", ["abort", "restart"])
async def test_text_that_is_cut_off_before_a_guard_sees_it_is_not_kept(
    opened, ext, log, by, guards
):
    @around_request(ext, guards=guards)
    async def hook(ctx, exchange, send):
        await send()
        return ModelMessage((Text("I can't say."),))

    clerk = clerk_of(ext, lambda request: ["It is 4242.", lambda: log.stall_once("stalled")])
    async with opened(ext) as h:
        submission = await (await conversation(h, "c", clerk)).submit("My card?")
        await log.reaches("stalled")
        if by == "abort":
            await submission.abort()
            await submission.wait()
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("Well?")
        kept = "It is 4242." in texts(chat.transcript())
        assert (kept, "4242" in repr(await watched(chat))) == (not guards, not guards)
    assert ("It is 4242." in last_seen(clerk)) == (by == "abort" and not guards)
