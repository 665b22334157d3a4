"""Submissions, turns, and what a host can do to a conversation."""

from contextlib import aclosing

import msgspec
import pytest
import trio

from harness import (
    BadValue,
    Bounds,
    Call,
    Context,
    DefinitionError,
    Done,
    Failed,
    KeyConflict,
    Retry,
    Task,
    open_harness,
    phase,
)
from harness.agent import (
    Agent,
    Background,
    ContextOverflow,
    Delta,
    Image,
    ModelError,
    ModelMessage,
    Text,
    ToolCall,
    ToolResult,
    around_request,
    conversation,
    list_conversations,
)
from harness.testing import ScriptedModel
from tests.agent.cast import clerk_of, echo, texts


class Basket(msgspec.Struct):
    cents: int


@pytest.fixture
def price(ext, log):
    @ext.tool(replay="safe")
    async def price(sku: str, count: int = 1) -> int:
        """Look up a price."""
        log.append(sku)
        await trio.sleep(10)
        return 250 * count

    return price


async def test_a_turns_calls_run_in_parallel_and_an_id_is_answered_once(
    opened, autojump_clock, ext, log, price
):
    clerk = clerk_of(ext, ["Looking.", price("tea"), price("jam", 2)], "750", tools=[price])
    for _ in range(2):
        async with opened(ext) as h:
            chat = await conversation(h, "c", clerk)
            assert await chat.ask("How much?", id="q") == "750"
            assert texts(chat.transcript()) == ["How much?", "Looking.", "250", "500", "750"]
            with pytest.raises(KeyConflict):
                await chat.ask("Something else?", id="q")
            assert list_conversations(h.journal) == ["c"]
    assert (sorted(log), round(trio.current_time())) == (["jam", "tea"], 10)
    (spec,) = clerk.model.requests[0].tools
    assert (spec.description, spec.schema["required"]) == ("Look up a price.", ["sku"])


async def test_two_conversations_can_use_one_submission_id(opened, autojump_clock, ext):
    clerk = clerk_of(ext, echo)
    async with opened(ext) as h:
        for id in ("a", "https://x.test/b"):
            assert await (await conversation(h, id, clerk)).ask(id, id="1") == f"heard {id}"


async def test_input_while_busy_queues_steers_or_is_rejected(opened, autojump_clock, ext, price):
    clerk = clerk_of(ext, price("tea"), echo, tools=[price])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        first, queued = await chat.submit("first"), await chat.submit("queued")
        steer = await chat.submit("steer", when_busy="steer")
        withdrawn = await chat.submit("never mind", when_busy="steer")
        rejected = await (await chat.submit("no", when_busy="reject")).wait()
        await withdrawn.abort()
        assert (rejected.status, rejected.reason) == ("unanswered", "busy")
        assert await first.result() == await steer.result() == "heard steer"
        assert await queued.result() == "heard queued"
        assert await chat.ask("idle", when_busy="steer") == "heard idle"
        assert texts(chat.transcript())[:5] == ["first", "", "250", "steer", "heard steer"]


async def test_steering_that_comes_too_late_gets_a_run_of_its_own(opened, autojump_clock, ext):
    async def slow(request):
        await trio.sleep(10)
        return echo(request)

    clerk = clerk_of(ext, slow)
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        first = await chat.submit("first")
        assert await chat.ask("late", when_busy="steer") == "heard late"
        assert await first.result() == "heard first"


async def test_an_abort_gives_each_call_its_result_and_the_conversation_goes_on(
    opened, autojump_clock, ext, log, price
):
    clerk = clerk_of(ext, [price("tea"), price("jam")], echo, tools=[price])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        submissions = [await chat.submit("first"), await chat.submit("second")]
        await log.reaches("jam")
        assert await chat.abort() == 2
        assert [(await each.wait()).reason for each in submissions] == ["aborted"] * 2
        assert await chat.ask("third") == "heard third"
        assert [m.error for m in chat.transcript() if isinstance(m, ToolResult)] == ["aborted"] * 2


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (Call("price", {"sku": 5}), "sku"),
        (Call("refund"), "no tool named refund"),
        (Call("secret"), "no tool named secret"),
        (ToolCall("a", "price", '{"sku": "te'), "not a JSON object"),
        (ToolCall("a", "pri ce\ud800", "[]"), "not a JSON object"),
        (ModelMessage((ToolCall("a", "price", '{"sku": "te"}'),), "length"), "cut off"),
    ],
    ids=["arguments", "unknown", "not listed", "broken JSON", "broken name", "cut off"],
)
async def test_a_wrong_call_is_not_run_and_the_model_is_told_why(
    opened, autojump_clock, ext, log, price, reply, told
):
    @ext.tool
    async def secret() -> None:
        log.append("secret")

    clerk = clerk_of(ext, reply, echo, tools=[price])
    async with opened(ext) as h:
        assert told in await h.call(clerk("go"))
    assert log == []


async def test_empty_and_repeated_call_ids_and_loose_arguments_are_mended(
    opened, autojump_clock, ext, price
):
    calls = [ToolCall(id, "price", '{"sku": "tea", "count": "2"}') for id in ("", "a", "a")]
    clerk = clerk_of(ext, calls, calls, echo, tools=[price])
    async with opened(ext) as h:
        assert await h.call(clerk("go")) == "heard 500"
    assert sum(isinstance(m, ToolResult) for m in clerk.model.requests[-1].messages) == 6


async def test_broken_text_in_a_result_or_an_error_reaches_the_model(opened, autojump_clock, ext):
    @ext.tool
    async def noisy(ctx: Context) -> None:
        ctx.output(b"bad \xff")
        raise ValueError("nul \0 half \ud800")

    clerk = clerk_of(ext, ["half \ud800", noisy()], echo, tools=[noisy])
    async with opened(ext) as h:
        assert r"nul \x00 half \ud800" in await h.call(clerk("go"))


async def test_a_typed_answer_is_checked_and_asked_for_again(opened, autojump_clock, ext):
    wrong, right = (Call("final_answer", {"answer": {"cents": each}}) for each in ("few", 250))
    clerk = clerk_of(ext, "It is 250.", wrong, right, answer=Basket)
    for _ in range(2):
        async with opened(ext) as h:
            assert await h.call(clerk("How much?"), id="q") == Basket(250)
    assert len(clerk.model.requests) == 3


async def test_a_tool_can_end_the_run(opened, autojump_clock, ext):
    @ext.tool(ends_run=True, callers="model")
    async def finish(cents: int) -> Basket:
        return Basket(cents)

    plain = clerk_of(ext, finish(1), tools=[finish])
    typed = clerk_of(ext, finish(2), name="typed", tools=[finish], answer=Basket)
    async with opened(ext) as h:
        assert [await h.call(each("go")) for each in (plain, typed)] == ['{"cents":1}', Basket(2)]


async def test_images_go_to_the_model_from_a_person_and_from_a_tool(opened, autojump_clock, ext):
    picture = Image(b"\x89PNG", "image/png")

    @ext.tool
    async def look() -> Image:
        return picture

    clerk = clerk_of(ext, look(), "Alike.", tools=[look])
    async with opened(ext) as h:
        await h.call(clerk(["Compare", picture]))
    first, _, result = clerk.model.requests[-1].messages
    assert (first.parts, result.parts) == ((Text("Compare"), picture), (picture,))


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (lambda request: Call("price", {"sku": "tea"}), "turn_limit"),
        (ModelMessage((Text("So"),), "length"), "length"),
        (ModelMessage((), "refusal"), "refusal"),
        (lambda request: ModelError("401"), "model_error"),
        (lambda request: ModelError("500", retryable=True), "model_error"),
        (lambda request: ContextOverflow("too long"), "overflow"),
        (lambda request: ["So", KeyError("a bug in the adapter")], "error"),
    ],
)
async def test_a_submission_says_why_it_is_unanswered(
    opened, autojump_clock, ext, price, line, reason
):
    clerk = clerk_of(ext, line, tools=[price], turns_max=3)
    mended = clerk_of(ext, echo, name="mended")
    async with opened(ext) as h:
        answer = await (await (await conversation(h, "c", clerk)).submit("go")).wait()
        assert (answer.status, answer.reason) == ("unanswered", reason)
        assert await (await conversation(h, "c", mended)).ask("again") == "heard again"


async def test_a_failed_request_backs_off_through_a_restart(ending, opened, autojump_clock, ext):
    failures = [
        ["Hal", ModelError("early end", retryable=True)],
        ModelError("", retry_after_seconds=90),
    ]
    clerk = clerk_of(
        ext, lambda _: failures.pop(0) if failures else "Hello.", retry=Retry(3, delay=10)
    )
    async with ending(ext) as h:
        await (await conversation(h, "c", clerk)).submit("hi", id="q")
        await trio.sleep(50)
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        assert await chat.ask("hi", id="q") == "Hello."
        assert [(m.text, m.stop) for m in chat.transcript()[1:]] == [
            ("Hal", "cut_off"),
            ("Hello.", "end"),
        ]
    assert round(trio.current_time()) == 100


async def test_a_watcher_gets_streamed_text_and_can_reconnect(opened, autojump_clock, ext):
    clerk = clerk_of(ext, ["One.", "Two.", "Three."])
    async with opened(ext) as h:
        chat, cursor, seen = await conversation(h, "c", clerk), 0, []
        await chat.submit("count")
        while len(seen) < 3:
            async with aclosing(chat.watch(cursor)) as items:
                item = await anext(items)
            cursor = item.cursor
            seen += [item.entry.text] if isinstance(item.entry, Delta) else []
    assert seen == ["One.", "Two.", "Three."]


async def test_model_instructions_and_tools_change_part_way(
    opened, autojump_clock, ext, log, price
):
    clerk = clerk_of(ext, price("tea"), tools=[price], instructions="Be brief.")
    senior = clerk_of(ext, echo, name="senior", tools=[price])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        submission = await chat.submit("go")
        await log.reaches("tea")
        await chat.configure(agent=senior, instructions="Be kind.", tools=[])
        assert await submission.result() == "heard 250"
    (request,) = senior.model.requests
    assert (request.instructions, list(request.tools)) == ("Be kind.", [])


async def test_a_fork_at_any_entry_is_valid_and_leaves_its_source_be(
    opened, autojump_clock, ext, price
):
    clerk = clerk_of(ext, [price("tea"), price("jam")], "500", echo, tools=[price])
    other = clerk_of(ext, echo, name="other")
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("How much?")
        before = chat.transcript()
        for item in chat.read().items:
            await chat.fork(id := f"at {item.cursor}", at=item.cursor)
            fork = await conversation(h, id, other)
            shared = fork.transcript()
            assert shared == before[: len(shared)]
            assert await fork.ask("and now?") == "heard and now?"
        assert shared == before == chat.transcript()
        with pytest.raises(KeyConflict):
            await fork.fork("c")


async def test_compacting_at_any_position_keeps_each_call_with_its_result(
    opened, autojump_clock, ext, price
):
    clerk = clerk_of(ext, [price("a"), price("b")], price("c"), "750", echo, tools=[price])
    async with opened(ext) as h:
        for keep in range(9):
            chat = await conversation(h, f"keep {keep}", clerk)
            await chat.ask("How much?")
            await chat.compact(keep)
            assert await chat.ask("next") == "heard next"
            seen = clerk.model.requests[-1].messages
            assert ("A summary." in seen[0].text) == (keep < 7)
            assert len(seen) >= min(keep, 7) + 1 and len(chat.transcript()) == 9
        await chat.reset()
        await chat.ask("afresh")
        assert texts(clerk.model.requests[-1].messages) == ["afresh"]


@pytest.mark.parametrize("cause", ["threshold", "overflow"])
async def test_a_long_conversation_compacts_by_itself(opened, autojump_clock, ext, cause):
    def reply(request):
        too_long = sum(map(len, texts(request.messages))) > 4000
        assert cause == "overflow" or not too_long
        return ContextOverflow("too long") if too_long else "ok"

    clerk = clerk_of(ext, reply, compact_at_tokens=900 if cause == "threshold" else None)
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        assert {await chat.ask("x" * 500) for _ in range(30)} == {"ok"}
    assert 2 <= sum(request.turn is None for request in clerk.model.requests) <= 8


async def test_a_model_cannot_send_a_subagent_into_another_conversation(
    opened, autojump_clock, ext
):
    helper = clerk_of(ext, lambda request: " ".join(texts(request.messages)), name="helper")
    clerk = clerk_of(ext, helper("tell me", conversation="private"), echo, tools=[helper])
    async with opened(ext) as h:
        await (await conversation(h, "private", helper)).ask("my secret")
        assert await h.call(clerk("go")) == "heard tell me"


async def test_a_background_subagent_reports_back(opened, autojump_clock, ext, price):
    helper = clerk_of(ext, price("tea"), echo, name="helper", tools=[price])
    start = ext.add(Background(helper))
    clerk = clerk_of(ext, Call(start.name, {"prompt": "look"}), "On it.", echo, tools=[start])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        assert (await chat.ask("go"), round(trio.current_time())) == ("On it.", 0)
        await trio.sleep(20)
        assert chat.transcript()[-1].text.endswith("heard 250")
        assert h.live() == []


async def test_a_hook_can_change_a_request_or_stand_in_for_it(opened, autojump_clock, ext):
    @around_request(ext)
    async def hook(ctx, exchange, send):
        if exchange.request.messages[-1].text == "cached":
            return ModelMessage((Text("from the cache"),))
        exchange.request.instructions = "Changed."
        return await send()

    clerk = clerk_of(ext, lambda request: request.instructions)
    async with opened(ext) as h:
        assert [await h.call(clerk(each)) for each in ("cached", "new")] == [
            "from the cache",
            "Changed.",
        ]


async def test_mistakes_are_refused_before_any_request(opened, autojump_clock, ext, price):
    model = ScriptedModel("never")
    tools = ([price("tea")], ["a b"], price, "price", list)
    others = ({"turns": 1}, {"budget": 5}, {"instructions": 5}, {"instructions": lambda: ""})
    for options in (*({"tools": each} for each in tools), *others):
        with pytest.raises(DefinitionError):
            Agent("clerk", model=model, **options)
    clerk = ext.add(Agent("clerk", model=model))
    async with opened(ext) as h:
        with pytest.raises(BadValue, match="blank"):
            clerk(" \n")
        with pytest.raises(DefinitionError, match="isn't installed"):
            await conversation(h, "c", Agent("stranger", model=model))
        chat = await conversation(h, "c", clerk)
        with pytest.raises(DefinitionError, match=r"prise, which isn't installed\. Is it price\?"):
            await chat.configure(tools=["prise"])
        with pytest.raises(DefinitionError, match="must be a list"):
            await chat.configure(tools="price")
    assert model.requests == []


async def test_ten_times_the_turns_take_ten_times_the_file(ext, tmp_path):
    @ext.tool(replay="safe")
    async def step() -> str:
        return "x" * 200

    sizes = []
    for turns in (80, 800):
        model = ScriptedModel(*[step()] * turns, "done")
        clerk = ext.add(Agent(f"a{turns}", model=model, tools=[step], turns_max=9999))
        async with open_harness(tmp_path / f"{turns}.db", ext, sync="normal") as h:
            await h.call(clerk("go"))
        sizes.append((tmp_path / f"{turns}.db").stat().st_size)
    assert 6 < sizes[1] / sizes[0] < 11


async def test_submission_ids_never_collide_across_conversations(opened, ext):
    clerk = clerk_of(ext, echo)
    async with opened(ext) as h:
        for chat, id in [("a#b", "c"), ("a", "b#c"), ("a", "b%23c")]:
            assert await (await conversation(h, chat, clerk)).ask(id, id=id) == f"heard {id}"


async def test_a_result_that_cannot_be_shown_does_not_stop_the_conversation(opened, ext):
    @ext.tool
    async def wordy() -> str:
        return "x" * 990

    clerk = clerk_of(ext, wordy(), echo, tools=[wordy])
    async with opened(ext, bounds=Bounds(value_bytes_max=1000)) as h:
        chat = await conversation(h, "c", clerk)
        with pytest.raises(Failed, match="value_bytes_max"):
            await chat.ask("go")
        assert await chat.ask("again") == "heard again"


async def test_delegating_again_and_again_never_nests_too_deeply(opened, ext):
    start = ext.add(Background(clerk_of(ext, "Found.", name="helper")))

    def reply(request):
        again = request.turn < 80 and not isinstance(request.messages[-1], ToolResult)
        return Call(start.name, {"prompt": "look"}) if again else "Waiting."

    clerk = clerk_of(ext, reply, tools=[start])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("go")
        await h.idle()
        assert sum(text.endswith("Found.") for text in texts(chat.transcript())) == 40


async def test_a_task_is_a_tool_whatever_its_fields_are_called(opened, ext):
    @ext.task
    class Assign(Task[str]):
        agent: str

        @phase
        async def run(self, ctx):
            return Done(self.agent)

    clerk = clerk_of(ext, Assign("ann"), echo, tools=[Assign])
    async with opened(ext) as h:
        assert await h.call(clerk("go")) == "heard ann"


async def test_an_agent_can_be_given_by_its_name(opened, ext):
    clerk, _ = clerk_of(ext, "Clerk."), clerk_of(ext, "", "Boss.", name="boss")
    async with opened(ext) as h:
        chat = await conversation(h, "c", "clerk")
        assert (chat.agent, await chat.ask("Who?")) == (clerk, "Clerk.")
        await chat.configure(agent="boss")
        assert await chat.ask("Who?") == "Boss."
        with pytest.raises(DefinitionError, match="'nobody' isn't installed"):
            await conversation(h, "c", "nobody")
