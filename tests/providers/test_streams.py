"""The ways in which servers stream a reply, and what they need back."""

import json

from harness import Extension, open_harness
from harness.agent import (
    Agent,
    ContextOverflow,
    ModelMessage,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    conversation,
)
from tests.providers.asking import HELLO, ask, chunks, failure, only, stream
from tests.providers.dialects import Chat, Compatible, Messages, Responses
from tests.providers.server import Raw, Say


def piece(index=0, id=None, name=None, arguments=None, **more):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": id, "function": function, **more}]}


A, B = '{"n": 1}', '{"n": 2}'
TWO_CALLS = {
    "no ids": [piece(0, None, "f", A), piece(0, None, "f", B)],
    "one id": [piece(0, "x", "f", A), piece(0, "x", "f", B)],
    "no index": [piece(None, "a", "f", A), piece(None, "b", "f", B)],
    "heads alone": [piece(name="f"), piece(arguments=A), piece(name="f"), piece(arguments=B)],
    "interleaved": [
        piece(0, "a", "f"),
        piece(1, "b", "f"),
        piece(1, arguments=B),
        piece(0, arguments=A),
    ],
    "by id alone": [piece(None, "a", "f"), piece(None, "b", "f", B), piece(None, "a", None, A)],
    "the name again": [
        piece(0, "a", "f", A[:3]),
        piece(0, "a", "f", A[3:]),
        piece(name="f"),
        piece(1, "b", "f", B),
    ],
    "new ids": [piece(0, "a", "f", A[:3]), piece(0, "z", "", A[3:]), piece(1, "b", "f", B)],
    "a placeholder": [piece(0, "a", "f", "{}"), piece(arguments=A), piece(1, "b", "f", B)],
    "objects": [piece(0, "a", "f", {"n": 1}), piece(1, "b", "f", {"n": 2})],
}


@only(Compatible)
async def test_calls_are_put_together_however_they_are_labelled(provider):
    for way, deltas in TWO_CALLS.items():
        reply = await ask(provider.model(chunks(*deltas)))
        assert [(call.name, call.arguments) for call in reply.calls] == [("f", A), ("f", B)], way


@only(Compatible)
async def test_ordinary_variations_are_read(provider):
    usual = chunks({"content": "Hi"}).data
    whole = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    for step in [
        Raw(usual, "text/plain"),
        Raw(": PROCESSING\n\nevent: ping\ndata: ping\n\ndata: null\n\ndata:\n\n" + usual),
        Raw(usual.replace("\n", "\r\n")),
        Raw(json.dumps(whole), "application/json"),
        stream(
            {"choices": None, "error": None}, {"choices": [{"delta": {"content": "Hi"}}]}, whole
        ),
        chunks({"content": [{"type": "text", "text": "Hi"}]}, finish="STOP"),
        chunks({"content": "Hi", "tool_calls": None, "reasoning": {}}, finish="eos"),
    ]:
        assert await ask(provider.model(step)) == ModelMessage((Text("Hi"),)), step


@only(Messages, Responses)
async def test_a_reply_in_one_piece_is_read(provider):
    content = [{"type": "text", "text": "Hi"}]
    whole = {"content": content, "stop_reason": "end_turn"}
    whole |= {"status": "completed", "output": [{"type": "message", "content": content}]}
    pieces = []
    reply = await ask(provider.model(Raw(json.dumps(whole), "application/json")), pieces.append)
    assert reply.text == "Hi" and pieces == [Text("Hi")]


def ending(dialect, reason):
    if isinstance(dialect, Chat):
        return chunks({"content": "The refund is 1"}, finish=reason)
    if isinstance(dialect, Messages):
        last = {
            "type": "message_delta",
            "delta": {"stop_reason": reason},
            "usage": {"output_tokens": 1},
        }
        return Say("The refund is 1", keep=-2, extra=[last, {"type": "message_stop"}])
    response = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return Say("1", keep=-1, extra=[{"type": "response.completed", "response": response}])


async def test_only_a_known_good_finish_is_a_success(provider):
    for reason in ("insufficient_system_resource", "pause_turn", "error", "brand_new"):
        error = await failure(provider.model(ending(provider.dialect, reason)))
        assert error.retryable and error.billed and reason in str(error)
    for reason in ("model_length", "model_context_window_exceeded"):
        error = await failure(provider.model(ending(provider.dialect, reason)))
        assert isinstance(error, ContextOverflow) and error.billed


async def talk(path, model, *prompts, **options):
    """Each prompt in a new process's life."""
    shop = Extension("shop")

    @shop.tool
    async def f(n: int = 0) -> str:
        return "x" * 2000

    clerk = shop.add(Agent("clerk", model=model, tools=[f], **options))
    for prompt in prompts:
        async with open_harness(path / "shop.db", shop) as h:
            await (await conversation(h, "c", clerk)).ask(prompt)


@only(Compatible)
async def test_a_servers_own_ids_and_fields_go_back_to_it_alone(provider, tmp_path):
    signed = {"extra_content": {"google": {"thought_signature": "S\ud800"}}}
    details = [{"type": "reasoning.text", "index": 0, "text": text} for text in ("H", "m", "")]
    details[-1]["signature"] = "T"
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "U"}
    thinking = [{"reasoning_details": [each]} for each in (*details, sealed)]
    called = chunks(*thinking, piece(0, "functions.f:0", "f", A, **signed))
    await talk(tmp_path, provider.model(called, called, Say("1"), Say("2")), "One", "Two")
    await talk(tmp_path, provider.model(Say("3"), name="other"), "Three")
    messages = provider.bodies[3]["messages"]
    for said, result in (messages[1:3], messages[3:5]):
        assert said["reasoning_details"] == [details[-1] | {"text": "Hm"}, sealed]
        (call,) = said["tool_calls"]
        assert call["id"] == result["tool_call_id"] == "functions.f:0"
        assert call["extra_content"] == {"google": {"thought_signature": "S?"}}
    foreign = json.dumps(provider.bodies[4])
    assert not any(word in foreign for word in ("functions.f", "signature", "reasoning"))


@only(Compatible)
async def test_thinking_among_the_content_goes_back_in_that_form(provider):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    model = provider.model(chunks({"content": [thought]}, {"content": "Hi"}), Say("Bye"))
    await ask(model, messages=[*HELLO, await ask(model), *HELLO])
    assert provider.bodies[1]["messages"][2]["content"] == [thought, {"type": "text", "text": "Hi"}]


MANUAL = {"thinking": {"type": "enabled", "budget_tokens": 2000}}


@only(Messages)
async def test_thinking_on_a_budget_outlasts_a_compaction_among_calls(provider, tmp_path):
    def rule(body):
        if not body.get("tools") or len(provider.bodies) > 6:
            return Say("Done")
        return Say(Reasoning("Hm"), ToolCall(f"c{len(provider.bodies)}", "f"))

    await talk(tmp_path, provider.model(rule, options=MANUAL), "Go", compact_at_tokens=1200)
    assert not all(body.get("tools") for body in provider.bodies)
    spoken = [turn for body in provider.bodies for turn in body["messages"][1::2]]
    assert {turn["content"][0]["type"] for turn in spoken} == {"thinking"}
    assert all("thinking" in body for body in provider.bodies)


@only(Messages)
async def test_calls_that_began_without_thinking_go_on_without_it(provider):
    called = [*HELLO, ModelMessage((ToolCall("a", "f"),)), ToolResult((Text("1"),), "a", "f")]
    model = provider.model(Say("1"), Say("2"), options=MANUAL)
    await ask(model, messages=[*called, await ask(model, messages=called), *HELLO])
    assert ["thinking" in body for body in provider.bodies] == [False, True]


@only(Compatible, Responses)
async def test_reasoning_in_the_form_of_format_1_goes_back(provider):
    model = provider.model(Say("Bye"))
    data = {"origin": f"{model.api} {model.host} m"}
    data |= {"field": "reasoning"} if model.api == "chat" else {"phase": "commentary"}
    await ask(model, messages=[*HELLO, ModelMessage((Reasoning("Hm", data), Text("Hi"))), *HELLO])
    expected = '"reasoning": "Hm"' if model.api == "chat" else '"phase": "commentary"'
    assert expected in json.dumps(provider.bodies[0])
