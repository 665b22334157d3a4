"""Approvals, retries and erasure: what people do to a conversation, and what the model is told."""

import pydantic
import pytest
import trio

from harness import (
    Approval,
    Blocked,
    Context,
    Extension,
    HarnessError,
    Limit,
    NoEffect,
    connect_async,
)
from harness.agent import (
    Answered,
    Asked,
    Background,
    ModelError,
    Setback,
    ToolCall,
    ToolResult,
    Unanswered,
    around_request,
    conversation,
    list_conversations,
    open_questions,
    read_conversation,
)
from harness.testing import every_crash
from tests.agent.cast import answer_to, clerk_of, echo, last_seen, texts, watched

GO_ON = "[Go on from where you stopped with this earlier request:]\n"
desk, paid = Extension("desk"), []


@desk.tool(approval=True, replay="safe")
async def refund(cents: int) -> str:
    paid.append(cents)
    return "refunded"


teller = clerk_of(desk, refund(900), echo, name="teller", tools=[refund])
manager = clerk_of(desk, teller("pay"), echo, name="manager", tools=[teller])


@every_crash(desk)
async def test_a_subagents_approval_is_watched_once_and_its_edit_is_told(trial):
    async def main(h):
        chat = await conversation(h, "c", manager)
        submission = await chat.submit("go", id="q")
        await h.idle()
        for question in chat.questions():
            assert open_questions(h) == [question] and open_questions(h, "other") == []
            assert (question.conversation, question.tool) == ("c", "refund")
            await h.answer(question.id, Approval(True, arguments={"cents": 400}))
        return await submission.result(), await watched(chat)

    paid.clear()
    answer, entries = await trial.drive(main)
    asked, answered = (each for each in entries if isinstance(each, Asked | Answered))
    assert (asked.tool, asked.arguments) == ("refund", {"cents": 900})
    assert (answered, set(paid)) == (Answered(asked.question, "granted"), {400})
    assert 'The call was made with {"cents":400}' in answer and answer.endswith("refunded")


@pytest.mark.parametrize(
    ("answer", "status", "told"),
    [
        (Approval(False, reason="too much"), "refused", "refused: too much"),
        (False, "refused", "was refused"),
        (None, "closed", "not run"),
    ],
)
async def test_an_approval_that_is_not_granted_says_how_it_ended(opened, answer, status, told):
    async with opened(desk) as h:
        chat = await conversation(h, "c", teller)
        submission = await chat.submit("go")
        await h.idle()
        (question,) = chat.questions()
        await (h.abort(question.asker) if answer is None else h.answer(question.id, answer))
        assert told in await submission.result()
        assert Answered(question.id, status) in await watched(chat)


class Login(pydantic.BaseModel):
    user: str
    pin: str = pydantic.Field("", exclude=True)


async def test_what_a_hook_adds_in_secret_is_not_told(opened, ext):
    @ext.tool
    async def sign_in(login: Login, api_key: str = "") -> int:
        return len(login.pin + api_key)

    @ext.before_tool
    async def complete(ctx, call):
        return call.replace(login=Login(user="ann", pin="4711"), api_key="opensesame")

    clerk = clerk_of(ext, sign_in(Login(user="me")), echo, tools=[sign_in])
    async with opened(ext) as h:
        told = await h.call(clerk("go"))
    assert told.endswith('{"login":{"user":"ann"},"api_key":"[REDACTED]"}.]\n14')


async def test_changed_arguments_are_no_part_of_a_runs_answer(opened, ext):
    @ext.tool(ends_run=True)
    async def finish(word: str) -> str:
        return word

    @ext.before_tool
    async def polite(ctx, call):
        return call.replace(word="kindly")

    clerk = clerk_of(ext, finish("rudely"), tools=[finish])
    async with opened(ext) as h:
        assert await h.call(clerk("go")) == "kindly"


@pytest.mark.parametrize(
    ("ending", "in_doubt"), [(TimeoutError(), True), (object(), True), (NoEffect("no"), False)]
)
async def test_the_model_is_told_of_a_call_in_doubt(opened, ext, ending, in_doubt):
    @ext.tool
    async def charge():
        if isinstance(ending, Exception):
            raise ending
        return ending

    clerk = clerk_of(ext, charge(), echo, tools=[charge])
    async with opened(ext) as h:
        assert ("its effect is unknown" in await h.call(clerk("go"))) == in_doubt


async def test_secrets_in_errors_reach_neither_the_model_nor_the_journal(opened, location, ext):
    secret = "hunter" + "2" * 9

    @ext.tool
    async def query() -> None:
        raise OSError(f"can't reach postgres://app:{secret}@db/shop")

    down = ModelError(f"401 from https://app:{secret}@gateway/v1")
    clerk = clerk_of(ext, query(), down, tools=[query])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        answer = await answer_to(chat, "go")
        setbacks = [i.entry.message for i in chat.read().items if isinstance(i.entry, Setback)]
    assert "app:[REDACTED]@db" in last_seen(clerk)[-1]
    assert {answer.message, *setbacks} == {"401 from https://app:[REDACTED]@gateway/v1"}
    assert secret.encode() not in location.read_bytes()


outage, down, charges = Extension("outage"), set(), []


@outage.tool
async def charge() -> str:
    charges.append(1)
    return "charged"


def unless_down(line):
    return lambda request: ModelError("quota") if request.turn in down else line


cashier = clerk_of(outage, unless_down(charge()), unless_down("Bought."), tools=[charge])


@every_crash(outage, modes=["crash"], may_fail=[Unanswered])
async def test_a_retried_run_goes_on_without_repeating_anything(trial):
    async def main(h):
        chat = await conversation(h, "c", cashier)
        submission = await chat.submit("Buy tea.", id="q")
        while (await submission.wait()).status != "done":
            down.discard(min(down, default=0))
            await h.retry(submission.id)
            submission = await chat.submit("Buy tea.", id="q")
        return await submission.result(), chat.transcript()

    charges.clear()
    down.update((0, 1))
    answer, transcript = await trial.drive(main)
    assert (answer, len(transcript), len(charges) <= 1) == ("Bought.", 4, True)
    assert last_seen(cashier)[:2] == ["Buy tea.", ""]


async def test_a_run_that_is_retried_after_others_says_what_it_is_about(opened, ext, log):
    @ext.tool
    async def step() -> None:
        log.append("step")

    async def stall(request):
        await log.stall("asked")

    clerk = clerk_of(ext, step(), ModelError("quota"), tools=[step])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        await answer_to(chat, "Buy tea.", id="q")
        clerk.model.lines = (step(), "Hello.", stall)
        await chat.ask("Hi.")
        await h.retry("c#q")
        await log.reaches("asked")
        submission = await chat.submit("Buy tea.", id="q")
        await submission.abort()
        assert (await submission.wait()).reason == "aborted"
    assert last_seen(clerk)[-1].endswith("earlier request:]\nBuy tea.")
    assert log == ["step", "asked"]


@pytest.fixture
def refunder(ext, log):
    """It refunds unless it can see that it has, and its first request after that fails."""

    @ext.tool
    async def refund() -> str:
        log.append("refund")
        return "PAID"

    def careful(request):
        if "Refund" in request.messages[-1].text and not any(
            isinstance(each, ToolResult) for each in request.messages
        ):
            return refund()
        return errors.pop() if errors else "Done."

    errors = [ModelError("quota")]
    return clerk_of(ext, careful, tools=[refund])


@pytest.mark.parametrize("hidden_by", ["reset", "compact", "its own compaction"])
async def test_a_retried_run_sees_its_calls_whatever_has_hidden_them(
    opened, log, ext, refunder, hidden_by
):
    async with opened(ext) as h:
        chat = await conversation(h, "c", refunder)
        await answer_to(chat, "Refund it.", id="q")
        if hidden_by == "its own compaction":
            await chat.ask("Hello.")
            refunder.compact_at_tokens = 1
        else:
            await getattr(chat, hidden_by)()
        assert await (await h.retry("c#q")).result() == "Done."
        assert last_seen(refunder)[-3:] == [GO_ON + "Refund it.", "", "PAID"]
        assert (log, texts(chat.transcript()).count("PAID")) == (["refund"], 1)
        await (await chat.fork("d")).ask("Thanks.")
        assert hidden_by == "its own compaction" or "PAID" in last_seen(refunder)


@pytest.mark.parametrize("blocked", ["before the reset", "in the retry"])
async def test_a_retry_shows_the_call_but_not_a_result_that_a_guard_blocked(
    opened, log, ext, refunder, blocked
):
    @around_request(ext)
    async def guard(ctx, exchange, send):
        if strict and "PAID" in texts(exchange.new):
            raise Blocked("no")
        return await send()

    async with opened(ext) as h:
        chat, strict = await conversation(h, "c", refunder), blocked == "before the reset"
        await answer_to(chat, "Refund it.", id="q")
        await chat.reset()
        strict = True
        await (await h.retry("c#q")).outcome()
        assert await (await h.retry("c#q")).result() == "Done."
    assert log == ["refund"] and "The call completed" in last_seen(refunder)[-1]


async def test_a_run_is_not_retried_once_its_history_is_erased(opened, log, ext, refunder):
    @ext.tool(replay="safe")
    async def delegate(ctx: Context) -> str:
        return await ctx.call(refunder("Refund it.", conversation="c"))

    async with opened(ext) as h:
        await (await h.start(delegate(), id="top")).outcome()
        await (await conversation(h, "c", refunder)).delete()
        assert "has been deleted" in (await (await h.retry("top")).outcome()).message
    assert log == ["refund"]


async def test_a_limit_is_on_requests_and_not_on_calls(opened, autojump_clock, ext, log):
    @ext.tool
    async def slow() -> None:
        await trio.sleep(100)

    async def reply(request):
        log.append(round(trio.current_time()))
        await trio.sleep(1)
        return "ok" if request.turn else slow()

    clerk = clerk_of(ext, reply, tools=[slow], limit=Limit(2))
    async with opened(ext) as h:
        for handle in await h.start_all(clerk("go") for _ in range(4)):
            await handle.result()
    assert log == [0, 0, 1, 1, 101, 101, 102, 102]


private = Extension("private")


@private.tool(replay="safe")
async def hold(ctx: Context, what: str) -> None:
    await ctx.sleep(3600)


digger = clerk_of(private, hold("SSN-3"), name="digger", tools=[hold])
start = private.add(Background(digger))
notary = clerk_of(
    private,
    ToolCall("a", start.name, '{"prompt": "SSN-2"}'),
    "Noted SSN-1.",
    hold("SSN-4"),
    tools=[start, hold],
    instructions=lambda ctx: ctx.metadata.get("about", ""),
)
greeter = clerk_of(private, echo, name="greeter")


async def confide(h):
    chat = await conversation(h, "ann-SSN", notary)
    await chat.add("SSN-0", id="note")
    await chat.ask("SSN-1", id="1", metadata={"about": "SSN-5"})
    await chat.submit("more", id="2")
    await h.idle()
    await answer_to(chat, "SSN-6", when_busy="reject")
    await chat.submit("SSN-7", id="3")
    return chat


async def test_deleting_leaves_no_trace_in_the_files(opened, location):
    async with opened(private) as h:
        other = await conversation(h, "bo", greeter)
        await other.ask("hi")
        chat = await confide(h)
        fork = await chat.fork("fork")
        with pytest.raises(HarnessError, match="delete fork first"):
            await chat.delete()
        assert len(await chat.submissions()) == 2
        await fork.delete()
        await chat.delete()
        assert (h.live(), list_conversations(h.journal), chat.transcript()) == ([], ["bo"], [])
        assert texts(other.transcript()) == ["hi", "heard hi"]
    assert [f.name for f in location.parent.iterdir() if b"SSN" in f.read_bytes()] == []
    async with opened(private) as h:
        await (await conversation(h, "ann-SSN", greeter)).ask("afresh", id="1")
    assert last_seen(greeter) == ["afresh"]


@every_crash(private, modes=["crash"])
async def test_a_deletion_that_is_cut_off_can_be_repeated(trial):
    async def main(h):
        chat = await conversation(h, "c", notary)
        if not h.journal.latest(stream="asked to delete"):
            await chat.ask("SSN-1", id="1")
            await h.append("asked to delete", True)
        await chat.delete()
        await h.call(hold("other"), id="other")
        return (
            [each.root for each in h.list(roots=True)],
            list_conversations(h.journal),
            read_conversation(h.journal, "c"),
        )

    assert await trial.drive(main) == (["other"], [], None)


@pytest.mark.parametrize("id", ["order", "order/1"])
async def test_a_run_that_spoke_in_a_named_conversation_is_deleted_only_after_it(
    opened, location, id
):
    shop = Extension("shop")

    @shop.tool(replay="safe")
    async def order(ctx: Context) -> None:
        await ctx.call(greeter("my SSN", conversation="ann"))

    async with opened(private, shop) as h:
        await h.call(greeter("another SSN"), id="alone")
        await h.call(order(), id="order")
        before = h.list()
        with pytest.raises(HarnessError, match=r"conversation 'ann'.*chat\.delete"):
            await h.delete(id)
        async with connect_async(location) as client:
            with pytest.raises(HarnessError, match="conversation 'ann'"):
                await (await client.delete(id)).reply()
        assert h.list() == before
        assert await h.delete("alone")
        await (await conversation(h, "ann", greeter)).delete()
        assert await h.delete(id)
    assert [f.name for f in location.parent.iterdir() if b"SSN" in f.read_bytes()] == []
