"""No one turn ruins a conversation, and the model is told the truth of each."""

import functools

import msgspec
import pytest
import trio

from harness import Bounds, Call, Context, Extension, Retry
from harness.agent import (
    Agent,
    ContextOverflow,
    Document,
    Image,
    InputRejected,
    ModelError,
    ModelMessage,
    Text,
    ToolCall,
    Unanswered,
    around_request,
    conversation,
)
from harness.testing import ScriptedModel, every_crash
from tests.agent.cast import answer_to, clerk_of, echo, last_seen, texts

CORRUPT = Image(b"corrupt", "image/png")


class Basket(msgspec.Struct):
    cents: int


def strict(error, *lines):
    """A provider that won't take `CORRUPT` or the word poison, and otherwise gives these lines."""

    def reply(request):
        if any(CORRUPT in m.parts or "poison" in m.text for m in request.messages):
            return error("400")
        return lines[request.turn] if request.turn < len(lines) else "ok"

    return reply


picky = Extension("picky")
photographer = clerk_of(picky, strict(InputRejected))


@every_crash(picky, may_fail=[Unanswered])
async def test_rejected_input_is_set_aside_and_later_turns_work(trial):
    async def main(h):
        chat = await conversation(h, "c", photographer)
        prompts = enumerate(["hi", ["look", CORRUPT], "never mind"])
        return [(await answer_to(chat, each, id=str(n))).reason for n, each in prompts]

    assert await trial.drive(main) == [None, "rejected", None]
    assert last_seen(photographer) == ["hi", "ok", "never mind"]


async def test_input_is_kept_through_a_failure_unless_leaving_it_out_helps(opened, ext):
    down = [True]
    clerk = clerk_of(ext, lambda r: ModelError("401") if down else strict(ModelError)(r))
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        assert [(await answer_to(chat, each)).reason for each in "ab"] == ["model_error"] * 2
        down.clear()
        await chat.ask("c")
        assert (await answer_to(chat, "poison")).reason == "model_error"
        await chat.ask("d")
    async with opened(ext) as h:
        asked = len(clerk.model.requests)
        await (await conversation(h, "c", clerk)).ask("e")
    assert last_seen(clerk) == ["a", "b", "c", "ok", "d", "ok", "e"]
    assert len(clerk.model.requests) == asked + 1


@pytest.mark.parametrize(
    ("value", "told"),
    [
        ([Text("A cat."), CORRUPT], "A cat.[A file of the type image/png is left out"),
        ([Text("poison")], "[The call completed. Its result is left out"),
    ],
)
async def test_a_run_goes_on_without_a_rejected_result(opened, ext, value, told):
    @ext.tool
    async def look() -> list[Text | Image]:
        return value

    clerk = clerk_of(ext, strict(InputRejected, look()), tools=[look])
    async with opened(ext) as h:
        assert await h.call(clerk("go")) == "ok"
    assert last_seen(clerk)[-1].startswith(told)


async def test_a_model_that_takes_no_pictures_can_take_over(opened, ext):
    seeing, blind = clerk_of(ext, echo), clerk_of(ext, strict(ModelError), name="blind")
    async with opened(ext) as h:
        chat = await conversation(h, "c", seeing)
        await chat.ask(["look", CORRUPT])
        await chat.configure(agent=blind)
        assert await chat.ask("and?") == "ok"


@pytest.mark.parametrize(
    "summary",
    [ModelMessage((Text("The user first"),), "length"), " ", ModelError("400")],
    ids=["cut off", "empty", "refused"],
)
async def test_only_a_whole_summary_replaces_history(opened, ext, summary):
    model = ScriptedModel(lambda _: "ok", summary=summary)
    clerk = ext.add(Agent("clerk", model=model, compact_at_tokens=200))
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        for text in ("refunded " * 60, "b" * 400):
            assert await chat.ask(text) == "ok"
    assert [each.turn for each in model.requests] == [0, None, None, 1]
    assert last_seen(clerk)[0].startswith("refunded")


async def test_history_that_is_too_long_for_one_summary_is_all_read(opened, ext):
    def summary(request):
        text = request.messages[0].text
        facts = [word for word in text.split() if word.startswith("fact")]
        return ContextOverflow("too long") if len(text) > 2000 else " ".join(facts)

    clerk = ext.add(Agent("clerk", model=ScriptedModel(lambda _: "ok", summary=summary)))
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        for n in range(12):
            await chat.ask(f"fact{n} " + "x" * 500)
        await chat.compact()
        await chat.ask("so?")
    assert last_seen(clerk)[0].endswith(" ".join(f"fact{n}" for n in range(12)))


@pytest.mark.parametrize("window", [None, 8000], ids=["unknown window", "known window"])
async def test_results_that_overflow_together_are_cut_to_fit(opened, ext, window):
    @ext.tool
    async def read(chars: int) -> str:
        return "<" + "x" * (chars - 2) + ">"

    def reply(request):
        return ContextOverflow("") if len("".join(texts(request.messages))) > 32_000 else "ok"

    model = ScriptedModel([read(90_000), read(50), read(60_000)], reply, context_tokens=window)
    clerk = ext.add(Agent("clerk", model=model, tools=[read]))
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        assert await chat.ask("Review.") == "ok"
        assert len(chat.transcript()[2].text) == 90_000
    prompt, _, first, small, _ = last_seen(clerk)
    head, gap, tail = first.split("\n")
    assert (prompt, len(small), head[0], tail[-1]) == ("Review.", 50, "<", ">")
    assert gap == f"[{90_000 - len(head) - len(tail):,} characters left out]"
    assert len(head) > 2000 and (window is None or len(model.requests) == 2)


async def test_input_that_can_never_fit_is_set_aside(opened, ext):
    clerk = clerk_of(ext, lambda r: ContextOverflow("") if "x" in str(texts(r.messages)) else "ok")
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        reasons = [(await answer_to(chat, each)).reason for each in ("hi", "x" * 9999, "sorry")]
    assert (reasons, last_seen(clerk)) == ([None, "overflow", None], ["hi", "ok", "sorry"])


async def test_an_uninstalled_tool_leaves_the_offer(opened, ext, caplog):
    plugin = Extension("plugin")

    @plugin.tool
    async def extra() -> None: ...

    clerk = clerk_of(ext, lambda request: str(len(request.tools)), tools=[extra])
    async with opened(ext, plugin) as h:
        chat = await conversation(h, "c", clerk)
        assert await chat.ask("go") == "1"
        h.registry.uninstall(plugin)
        assert await chat.ask("go") == "0"
    assert "isn't offered them: extra" in caplog.text


async def test_the_warning_of_a_misspelt_tool_has_the_likely_name(opened, ext, caplog):
    @ext.tool
    async def price() -> None: ...

    clerk = clerk_of(ext, "ok", tools=["prise"])
    async with opened(ext) as h:
        await h.call(clerk("go"))
    assert "offered them: prise. Is it price?" in caplog.text


async def test_an_empty_reply_is_not_an_answer(opened, ext):
    slow, mute = clerk_of(ext, " ", "Hello."), clerk_of(ext, lambda _: "", name="mute")
    async with opened(ext) as h:
        assert await h.call(slow("hi")) == "Hello."
        assert (await answer_to(await conversation(h, "c", mute), "hi")).reason == "no_answer"
    assert len(mute.model.requests) == 4


@pytest.mark.parametrize("reply", ["Which one?", Call("final_answer", {"answer": 5})])
async def test_a_typed_answer_is_forced_and_given_up_on(opened, ext, reply):
    @ext.tool
    async def step() -> None: ...

    alone = clerk_of(ext, lambda _: reply, answer=Basket)
    equipped = clerk_of(ext, lambda _: reply, answer=Basket, tools=[step], name="equipped")
    async with opened(ext) as h:
        for agent, first in [(alone, "final_answer"), (equipped, False)]:
            chat = await conversation(h, agent.name, agent)
            assert (await answer_to(chat, "hi")).reason == "no_answer"
            assert [r.force_tool for r in agent.model.requests] == [first, *["final_answer"] * 3]


async def test_a_run_ends_early_only_if_every_call_asks_for_it(opened, ext):
    @ext.tool
    async def deploy() -> None:
        raise OSError("the disk is full")

    @ext.tool(ends_run=True)
    async def finish(word: str) -> str:
        return word

    def basket(cents):
        return Call("final_answer", {"answer": {"cents": cents}})

    lines = [finish("fine"), deploy()], [finish("it failed"), finish("badly")]
    plain = clerk_of(ext, *lines, tools=[deploy, finish])
    typed = clerk_of(ext, [basket(1), deploy()], basket(2), name="t", tools=[deploy], answer=Basket)
    async with opened(ext) as h:
        assert [await h.call(each("go")) for each in (plain, typed)] == ["it failed", Basket(2)]
    assert all("the disk is full" in last_seen(each)[-1] for each in (plain, typed))
    assert "give your answer alone" in last_seen(typed)[-2]


@pytest.mark.parametrize("arguments", ["null", "", '"{}"', '"null"', '"{\\"times\\": 1}"'])
async def test_a_tool_that_returns_nothing_shows_its_output(opened, ext, arguments):
    @ext.tool
    async def build(ctx: Context, times: int = 1) -> None:
        ctx.output("3 warnings")

    clerk = clerk_of(ext, ToolCall("a", "build", arguments), echo, tools=[build])
    async with opened(ext) as h:
        assert await h.call(clerk("go")) == "heard 3 warnings"


async def test_documents_go_to_the_model_from_a_person_and_from_a_tool(opened, ext):
    invoice = Document(b"%PDF-1.7", "application/pdf", "invoice.pdf")

    @ext.tool
    async def typed() -> Document:
        return invoice

    @ext.tool
    async def untyped(extra: dict[str, int]):
        return [msgspec.to_builtins(invoice) | extra]

    calls = [typed(), untyped({}), untyped({"pages": 2})]
    clerk = clerk_of(ext, calls, "Alike.", tools=[typed, untyped])
    async with opened(ext) as h:
        await h.call(clerk(invoice))
    first, _, *results, other = clerk.model.requests[-1].messages
    assert {each.parts for each in (first, *results)} == {(invoice,)}
    assert '"pages":2' in other.text


async def test_each_model_is_the_fallback_for_those_before_it(opened, autojump_clock, ext, log):
    @around_request(ext)
    async def note(ctx, exchange, send):
        log.append((exchange.model.name, round(trio.current_time())))
        return await send()

    busy = ModelError("529", retryable=True)
    first = ScriptedModel(lambda _: ["Hal", busy], name="first")
    second = ScriptedModel(lambda _: ModelError("401") if len(log) < 4 else "Hello.", name="second")
    clerk = ext.add(Agent("clerk", model=[first, second], retry=Retry(2, delay=10)))
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        assert await chat.ask("hi") == "Hello."
        assert chat.transcript()[-1].model == "second"
    assert [name for name, _ in log] == ["first", "second"] * 2
    assert log[0][1] == log[1][1] < log[2][1] == log[3][1]


@pytest.mark.parametrize(
    "reply",
    [
        ModelMessage((Text("hi", {"seen": {1, 2}}),)),
        ModelMessage((Text("hi", {"score": float("nan")}),)),
        ModelMessage((Text("hi", {"client": object()}),)),
        ModelMessage((Text("hi", {"deep": functools.reduce(lambda a, _: [a], range(250), 0)}),)),
        ModelMessage((Text("hi"),), "because"),
        ModelMessage((Text("x" * 5000),)),
    ],
    ids=["set", "nan", "object", "deep", "stop", "long"],
)
async def test_a_reply_that_would_not_come_back_is_never_stored(opened, ext, reply):
    clerk = clerk_of(ext, lambda request: reply if len(request.messages) == 1 else "ok")
    async with opened(ext, bounds=Bounds(value_bytes_max=4000)) as h:
        answer = await answer_to(await conversation(h, "c", clerk), "a")
        assert answer.reason == "error" and "BadValue" in answer.message
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        assert await chat.ask("b") == "ok"
        whole = [each for each in chat.transcript() if getattr(each, "stop", "") != "cut_off"]
    assert texts(whole) == ["a", "b", "ok"]


async def test_a_blank_prompt_reaches_no_model_even_by_name(opened, ext):
    helper = clerk_of(ext, "never", name="helper")
    blank = ModelMessage((ToolCall("1", "helper", '{"prompt": " "}'),))
    clerk = clerk_of(ext, blank, echo, tools=[helper])
    async with opened(ext) as h:
        assert "the prompt is blank" in await h.call(clerk("go"))
    assert helper.model.requests == []
