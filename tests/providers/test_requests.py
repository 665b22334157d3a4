"""One request at a time, over HTTP."""

import asyncio
import email.utils
import gc
import json
import logging
import socket
import time
import traceback

import pytest
import trio

from harness import DefinitionError
from harness.agent import (
    ContextOverflow,
    ModelError,
    Reasoning,
    Text,
    ToolCall,
    ToolSpec,
    Usage,
)
from harness_ext.anthropic import Anthropic
from harness_ext.openai import OpenAI
from tests.providers.asking import ask, failure, only
from tests.providers.dialects import Chat, Messages, Responses
from tests.providers.server import Refuse, Say

pytestmark = pytest.mark.filterwarnings("error")
KEY = "sk-test-0123456789abcdef"


async def test_a_reply_streams_and_comes_back_whole_with_its_usage(provider):
    calls = [ToolCall("a", "price", '{"sku": "thé"}'), ToolCall("b", "price", '{"sku": ')]
    pieces = []
    reply = await ask(provider.model(Say(Reasoning("Hmm."), "Let me look", *calls)), pieces.append)
    assert (reply.text, reply.calls, reply.stop) == ("Let me look", calls, "end")
    assert reply.parts[0].text == "Hmm."
    words = [piece for piece in pieces if not isinstance(piece, Usage)]
    assert words == [Reasoning("Hm"), Reasoning("m."), Text("Let m"), Text("e look")]
    assert pieces[-1] == Usage(100, 20, 60, 10, 5)


def test_one_model_serves_both_event_loops_in_turn(provider):
    model = provider.model(Say("one"), Say("two"), Say("three"))
    replies = [asyncio.run(ask(model)), trio.run(ask, model), asyncio.run(ask(model))]
    assert [reply.text for reply in replies] == ["one", "two", "three"]


@pytest.mark.parametrize("stop", ["length", "refusal"])
async def test_a_reply_says_why_it_stopped(provider, stop):
    assert (await ask(provider.model(Say("Well", stop=stop)))).stop == stop


async def test_only_failures_that_may_pass_are_retryable_and_the_sdk_never_retries(provider):
    expected = [
        *[(Refuse(status), True) for status in (408, 409, 429, 500, 503, 529)],
        *[(Refuse(status), False) for status in (400, 401, 402, 403, 404, 422)],
        (Refuse(502, "<h1>Bad gateway</h1>"), True),
        (Refuse(429, {"code": "insufficient_quota", "message": "pay"}), False),
        (Refuse(500, headers={"x-should-retry": "false", "retry-after": "1"}), False),
        (Refuse(307, headers={"location": provider.url + "/elsewhere"}), False),
    ]
    for step, retryable in expected:
        error = await failure(provider.model(step))
        assert (error.retryable, str(step.status) in str(error)) == (retryable, True), step
    assert len(provider.bodies) == len(expected)


async def test_retry_after_is_read_in_each_of_its_forms(provider):
    async def pause(headers):
        error = await failure(provider.model(Refuse(429, headers=headers)))
        assert error.retryable
        return error.retry_after_seconds

    assert await pause({"retry-after": "7"}) == 7
    assert await pause({"retry-after": "7", "retry-after-ms": "1500"}) == 1.5
    date = email.utils.formatdate(time.time() + 3600, usegmt=True)
    assert 3400 < await pause({"retry-after": date}) <= 3600
    assert await pause({"retry-after": "-5"}) == 0
    assert await pause({"retry-after": "1e30"}) == 86_400
    for nonsense in ("soon", "nan", "inf"):
        assert await pause({"retry-after": nonsense}) is None


async def test_a_request_that_is_too_long_is_an_overflow(provider):
    for step in (Refuse(400, provider.dialect.overflow), Refuse(413, "Too large")):
        assert isinstance(await failure(provider.model(step)), ContextOverflow)


@pytest.mark.parametrize("then", ["drop", "end"])
async def test_a_stream_that_stops_anywhere_before_its_end_is_a_failed_attempt(provider, then):
    parts = [Text("Paying"), ToolCall("a", "pay", '{"cents": 100}')]
    for keep in range({Messages: 11, Chat: 7, Responses: 5}[type(provider.dialect)]):
        error = await failure(provider.model(Say(*parts, keep=keep, then=then)))
        assert error.retryable, keep
        assert ("connection failed" if then == "drop" else "final event") in str(error)


async def test_an_error_inside_a_stream_is_classed_by_its_kind(provider):
    for kind, retryable in [("overloaded_error", True), ("invalid_request_error", False)]:
        step = Say("Well", keep=2, extra=[provider.dialect.error_event(kind)])
        error = await failure(provider.model(step))
        assert (error.retryable, f"{kind}: it broke" in str(error)) == (retryable, True)


@pytest.mark.parametrize("junk", ["{not json", "[1]"])
async def test_an_event_that_makes_no_sense_is_a_failed_attempt(provider, junk):
    error = await failure(provider.model(Say("Well", keep=2, extra=[junk], then="hang")))
    assert error.retryable and "can't be read" in str(error)


async def test_a_web_page_in_place_of_a_stream_points_at_the_url(provider):
    error = await failure(provider.model(Refuse(200, "<html>Welcome</html>")))
    assert not error.retryable and "check `base_url`" in str(error)


async def test_a_server_that_is_down_or_silent_is_worth_another_try(provider):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        error = await failure(provider.dialect.model(f"http://{address}"))
    assert error.retryable and address in str(error)
    error = await failure(provider.model(Say("Well", keep=2, then="hang"), timeout=0.1))
    assert error.retryable and "silent" in str(error)


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
def test_an_interruption_comes_through_and_hangs_up(provider, run):
    def interrupt(piece):
        raise ValueError("enough")

    model = provider.model(Say("Well", keep=3, then="hang"))

    async def main():
        with pytest.raises(ValueError, match="enough"):
            await ask(model, interrupt)
        gc.collect()

    run(main)
    assert provider.hung_up.wait(30)


async def test_cancelling_hangs_up(provider):
    with trio.CancelScope() as scope:
        await ask(provider.model(Say("Well", keep=3, then="hang")), lambda _: scope.cancel())
    assert scope.cancelled_caught and provider.hung_up.wait(30)


async def test_a_key_that_the_server_echoes_is_in_no_error_or_log(provider, caplog):
    caplog.set_level(logging.DEBUG)
    model = provider.model(Refuse(401, {"message": f"{KEY} is wrong"}), api_key=KEY + "\n")
    error = await failure(model)
    assert KEY in provider.headers[0] and "[REDACTED] is wrong" in str(error)
    assert error.__context__ is None
    assert KEY not in "".join(traceback.format_exception(error)) + repr(model) + caplog.text


async def test_a_key_that_no_header_can_hold_is_not_quoted(provider):
    error = await failure(provider.model(api_key=f"{KEY}\n{KEY}"))
    assert not error.retryable and KEY not in str(error) and not provider.bodies


async def test_the_makers_keys_are_not_sent_to_another_server_unasked(provider, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, KEY)
    error = await failure(provider.model(Refuse(401)))
    assert KEY not in provider.headers[0] and "pass `api_key=`" in str(error)


@only(Messages, Chat)
async def test_the_environment_can_give_both_the_server_and_the_key(provider, monkeypatch):
    adapter, path = (Anthropic, "") if isinstance(provider.dialect, Messages) else (OpenAI, "/v1")
    monkeypatch.setenv(f"{adapter.maker.upper()}_BASE_URL", provider.url + path)
    monkeypatch.setenv(f"{adapter.maker.upper()}_API_KEY", KEY)
    provider.script.append(Say("Hi"))
    await ask(adapter("m"))
    assert KEY in provider.headers[0]


@only(Messages, Responses)
async def test_the_maker_is_not_asked_without_a_key(provider, monkeypatch):
    adapter = Anthropic if isinstance(provider.dialect, Messages) else OpenAI
    monkeypatch.setattr(adapter, "home_url", provider.url)
    error = await failure(adapter("m"))
    assert f"set {adapter.maker.upper()}_API_KEY" in str(error) and not provider.bodies


async def test_a_budget_only_lowers_the_limit_on_output(provider):
    model = provider.model(*[Say("Hi")] * 3, output_tokens_max=500)
    for left in (None, 10**9, 40):
        await ask(model, output_tokens_max=left)
    assert [body[provider.dialect.limit] for body in provider.bodies] == [500, 500, 40]


@only(Messages)
async def test_thinking_shrinks_to_what_a_budget_has_left(provider):
    thinking = {"type": "enabled", "budget_tokens": 4000}
    model = provider.model(*[Say("Hi")] * 3, options={"thinking": thinking})
    for left in (2000, 1024, None):
        await ask(model, output_tokens_max=left)
    sent = [body.get("thinking", {}).get("budget_tokens") for body in provider.bodies]
    assert sent == [1999, None, 4000]


@only(Chat, Responses)
async def test_options_about_tools_are_sent_only_with_tools(provider):
    model = provider.model(Say("Hi"), Say("Hi"), options={"tool_choice": "required", "top_p": 0.5})
    await ask(model, tools=[ToolSpec("price", "", {"type": "object"})])
    await ask(model)
    sent = [(body.get("tool_choice"), body["top_p"]) for body in provider.bodies]
    assert sent == [("required", 0.5), (None, 0.5)]


@only(Chat)
async def test_calls_that_share_an_index_are_kept_apart_and_usage_may_be_missing(provider):
    calls = [ToolCall(id, "price", json.dumps({"sku": id})) for id in "ab"]
    pieces = [
        {"index": 0, "id": c.id, "function": {"name": c.name, "arguments": c.arguments}}
        for c in calls
    ]
    chunks = [provider.dialect.chunk({"tool_calls": [piece]}) for piece in pieces]
    step = Say(keep=0, extra=[*chunks, provider.dialect.chunk({}, "tool_calls")])
    assert (await ask(provider.model(step))).calls == calls


@only(Responses)
async def test_a_failed_response_is_still_paid_for(provider):
    response = {"error": {"code": "server_error", "message": "no"}, "usage": {"input_tokens": 9}}
    step, pieces = Say(keep=0, extra=[{"type": "response.failed", "response": response}]), []
    with pytest.raises(ModelError, match="server_error"):
        await ask(provider.model(step), pieces.append)
    assert pieces == [Usage(9)]


def test_defaults_follow_from_the_server():
    assert (OpenAI("m").api, OpenAI("m").provider) == ("responses", "openai")
    local = OpenAI("m", base_url="http://127.0.0.1:1/v1", context_tokens=2000)
    assert (local.api, local.provider, local.output_tokens_max) == ("chat", None, 400)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OpenAI(""), "name of a model"),
        (lambda: OpenAI("m", temperature=0), "go in `options`"),
        (lambda: OpenAI("m", options={"max_tokens": 5}), "output_tokens_max"),
        (lambda: OpenAI("m", base_url="localhost:8080"), "must be a URL"),
        (lambda: OpenAI("m", base_url=""), "must be a URL"),
        (lambda: OpenAI("m", api="completions"), "'responses' or 'chat'"),
        (lambda: Anthropic("m", output_tokens_max=0), "from 1"),
        (lambda: Anthropic("m", timeout=0), "above zero"),
        (lambda: Anthropic("m", options={"thinking": {"budget_tokens": 20_000}}), "no room"),
    ],
)
def test_wrong_options_are_refused_with_the_remedy(make, message):
    with pytest.raises(DefinitionError, match=message):
        make()


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
def test_requests_share_a_connection_which_closes_with_the_loop(provider, run):
    provider.keeps_alive = True
    model = provider.model(Say("one"), Refuse(429, headers={"set-cookie": "who=a"}), Say("two"))

    async def main():
        await ask(model)
        await failure(model)
        await ask(provider.model())

    run(main)
    gc.collect()  # An open socket would warn.
    assert len(provider.clients) == 3 and len(set(provider.clients)) == 1
    assert "who=a" not in provider.headers[2]


@only(Chat)
async def test_only_a_reused_connection_that_dies_is_tried_again_at_once(provider):
    provider.keeps_alive = True
    model = provider.model(None, Say("one"), None, Say("two"))
    assert "connection failed" in str(await failure(model))
    assert [(await ask(model)).text for _ in range(2)] == ["one", "two"]


async def test_nothing_from_the_environment_goes_to_a_base_url(provider, monkeypatch):
    for maker in ("ANTHROPIC", "OPENAI"):
        monkeypatch.setenv(f"{maker}_CUSTOM_HEADERS", "x-gateway: private")
        for name in ("ORG_ID", "PROJECT_ID", "AUTH_TOKEN", "API_KEY"):
            monkeypatch.setenv(f"{maker}_{name}", "private")
    monkeypatch.setenv("HTTP_PROXY", provider.url)  # A proxy is sent the whole URL as the path.
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    await ask(provider.model(Say("Hi"), headers={"X-Mine": "yes"}))
    assert "private" not in provider.headers[0] and "x-mine: yes" in provider.headers[0]
    assert provider.paths == [provider.dialect.path]


@only(Chat)
async def test_the_environments_server_gets_the_environments_headers(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url + "/v1/?api-version=1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "x-gateway: a:b\n")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    provider.script.append(Say("Hi"))
    await ask(OpenAI("m"))
    assert "x-gateway: a:b" in provider.headers[0] and "organization: org-1" in provider.headers[0]
    assert provider.paths == ["/v1/chat/completions?api-version=1"]


async def test_a_call_can_be_forced(provider):
    tools = [ToolSpec(name, "", {}) for name in ("price", "answer")]
    model = provider.model(*[Say("Hi")] * 3)
    for forced in (False, True, "answer"):
        await ask(model, tools=tools, force_tool=forced)
    free, any_tool, named = (body.get("tool_choice") for body in provider.bodies)
    required = {"type": "any"} if provider.dialect.path.endswith("/messages") else "required"
    assert (free, any_tool) == (None, required)
    assert named.get("function", named)["name"] == "answer"


@only(Messages)
async def test_no_call_is_forced_on_a_model_that_thinks(provider):
    model = provider.model(Say("Hi"), options={"thinking": {"type": "adaptive"}})
    await ask(model, tools=[ToolSpec("answer", "", {})], force_tool="answer")
    assert "tool_choice" not in provider.bodies[0]
