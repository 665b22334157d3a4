"""The adapter over Pydantic AI, through the providers' own SDKs to a server on loopback."""

import asyncio
import json
import struct
import zlib

import anyio
import pytest
import trio
from pydantic_ai.models import infer_model
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.providers import infer_provider_class

from harness import DefinitionError, Extension, open_harness
from harness.agent import (
    Agent,
    Budget,
    ContextOverflow,
    Document,
    Image,
    InputRejected,
    ModelMessage,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
    conversation,
    cost_of,
)
from harness_ext.pydantic_ai import PydanticAI
from tests.providers.asking import HELLO, ask, chunks, failure, only, stream
from tests.providers.dialects import Chat, Messages, Responses
from tests.providers.server import Raw, Refuse, Say

KEY = "sk-test-0123456789abcdef"
PRICE = ToolCall("a", "price", '{"sku":"tea"}')


class Unchecked:
    def check(self, body):
        assert body


class DeepSeek(Unchecked, Chat):
    def model(self, url, **options):
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=url + "/v1", api_key=KEY)
        return PydanticAI(OpenAIChatModel("deepseek-reasoner", provider=provider), **options)


class Gpt(Unchecked, Responses):
    def model(self, url, **options):
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=url + "/v1", api_key=KEY)
        return PydanticAI(OpenAIResponsesModel("gpt-5.4", provider=provider), **options)

    def events(self, body, parts, stop):
        events = []
        for event in super().events(body, parts, stop):
            if event["type"] == "response.output_item.done":
                events.append(event | {"type": "response.output_item.added"})
            events.append(event)
        return events


class Claude(Unchecked, Messages):
    def model(self, url, **options):
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        provider = AnthropicProvider(base_url=url, api_key=KEY)
        return PydanticAI(AnthropicModel("claude-haiku-4-5", provider=provider), **options)


class Gemini(Unchecked):
    path = "/v1beta/models/gemini-3-pro-preview:streamGenerateContent"

    def model(self, url, **options):
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        provider = GoogleProvider(base_url=url, api_key=KEY)
        return PydanticAI(GoogleModel("gemini-3-pro-preview", provider=provider), **options)

    def events(self, body, parts, stop):
        return [{"candidates": [{"content": {"parts": [{"text": p.text}]}}]} for p in parts]


class Bedrock(Unchecked):
    path = "/model/us.anthropic.claude-haiku-4-5-20251001-v1%3A0/converse-stream"

    def model(self, url, **options):
        from pydantic_ai.models.bedrock import BedrockConverseModel
        from pydantic_ai.providers.bedrock import BedrockProvider

        provider = BedrockProvider(
            base_url=url, region_name="us-east-1", aws_access_key_id="a", aws_secret_access_key="b"
        )
        name = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
        return PydanticAI(BedrockConverseModel(name, provider=provider), **options)


def gemini_says(*parts, finish="STOP"):
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 15, "thoughtsTokenCount": 5}
    events = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    events[-1]["candidates"][0]["finishReason"] = finish
    return stream(*events[:-1], events[-1] | {"usageMetadata": usage})


def bedrock_says(*events):
    """In the framing of Amazon's event streams."""
    data = b""
    for name, event in events:
        fields = {b":message-type": b"event", b":event-type": name.encode()}
        head = b"".join(
            struct.pack(f">B{len(k)}sBH", len(k), k, 7, len(v)) + v for k, v in fields.items()
        )
        body = json.dumps(event).encode()
        frame = struct.pack(">II", 16 + len(head) + len(body), len(head))
        frame += struct.pack(">I", zlib.crc32(frame)) + head + body
        data += frame + struct.pack(">I", zlib.crc32(frame))
    return Raw(data, "application/vnd.amazon.eventstream")


async def two_lives(path, model):
    """Answer two prompts, with a restart between them. It gives what was spent."""
    shop = Extension("shop")

    @shop.tool
    async def price(sku: str) -> int:
        return 350

    clerk = shop.add(Agent("clerk", model=model, instructions="Sell tea.", tools=[price]))
    for prompt, answer in [("Tea?", "350"), ("Thanks", "Bye")]:
        async with open_harness(path / "shop.db", shop) as h:
            chat = await conversation(h, "c", clerk)
            assert await chat.ask(prompt) == answer
            spent = chat.read().spent
    return spent


@only(DeepSeek, Gpt, Claude)
async def test_reasoning_outlasts_a_restart_and_all_is_counted(provider, tmp_path):
    provider.keeps_alive = True
    model = provider.model(Say(Reasoning("Look."), PRICE), Say("350"), Say("Bye"))
    spent = await two_lives(tmp_path, model)
    sent = json.dumps(provider.bodies[2])
    assert "Look." in sent and "Sell tea." in sent and "<think" not in sent
    assert ("signed-0" in sent) != isinstance(provider.dialect, DeepSeek)
    assert ("cache_control" in sent) == isinstance(provider.dialect, Claude)
    assert (spent.tokens, spent.requests, spent.estimated) == (360, 3, False)


@only(Gemini)
async def test_geminis_signatures_outlast_a_restart(provider, tmp_path):
    call = {"functionCall": {"name": "price", "args": {"sku": "tea"}}, "thoughtSignature": "U0lH"}
    answer = gemini_says({"text": "350"}, {"text": "", "thoughtSignature": "RU5E"})
    model = provider.model(gemini_says(call), answer, gemini_says({"text": "Bye"}))
    spent = await two_lives(tmp_path, model)
    said = [turn["parts"] for turn in provider.bodies[2]["contents"] if turn["role"] == "model"]
    assert said[0][0]["thoughtSignature"] == "U0lH" and "RU5E" in json.dumps(said[1])
    assert spent.usd == pytest.approx(3 * (100 * 2 + 20 * 12) / 1e6)


@only(Gemini)
async def test_geminis_failures_are_told_apart(provider):
    broken = gemini_says({"text": "I"}, finish="MALFORMED_FUNCTION_CALL")
    slow = {"status": "RESOURCE_EXHAUSTED", "message": KEY, "details": [{"retryDelay": "9s"}]}
    model = provider.model(broken, gemini_says({"text": "I"}, finish=None), Refuse(429, slow))
    errors = [await failure(model) for _ in range(3)]
    assert [(e.retryable, e.billed) for e in errors] == [(True, True), (True, True), (True, False)]
    assert errors[2].retry_after_seconds == 9 and "[REDACTED]" in str(errors[2])


@only(Bedrock)
async def test_bedrock_streams_and_boto_never_retries(provider, monkeypatch):
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK", raising=False)
    usage = {"inputTokens": 100, "outputTokens": 20, "totalTokens": 120}
    said = bedrock_says(
        ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Hi"}}),
        ("messageStop", {"stopReason": "end_turn"}),
        ("metadata", {"usage": usage}),
    )
    busy = Refuse(
        429, '{"message": "Too many tokens"}', {"x-amzn-errortype": "ThrottlingException"}
    )
    model, pieces = provider.model(busy, said), []
    error = await failure(model)
    assert error.retryable and "Too many tokens" in str(error) and len(provider.bodies) == 1
    assert (await ask(model, pieces.append)).text == "Hi"
    assert pieces == [Text("Hi"), Usage(100, 20)] and cost_of(model, pieces[-1])


@only(DeepSeek, Gpt, Claude)
async def test_failures_are_told_apart_and_the_sdk_never_retries(provider):
    expected = [
        (Refuse(429, headers={"retry-after": "7"}), True),
        (Refuse(500), True),
        (Refuse(401, {"message": f"{KEY} is wrong"}), False),
        (Say("Paying", PRICE, keep=3), True),
        (Say("Paying", PRICE, keep=3, then="drop"), True),
    ]
    model = provider.model(*[step for step, _ in expected])
    errors = [await failure(model) for _ in expected]
    assert [error.retryable for error in errors] == [retryable for _, retryable in expected]
    assert errors[0].retry_after_seconds == 7 and "[REDACTED] is wrong" in str(errors[2])
    provider.script += [
        Refuse(400, provider.dialect.overflow),
        Refuse(400, {"message": "bad image"}),
    ]
    assert [type(await failure(model)) for _ in range(2)] == [ContextOverflow, InputRejected]


@only(DeepSeek)
async def test_only_a_known_good_finish_is_a_success(provider):
    reasons = ("length", "content_filter", "insufficient_system_resource")
    model = provider.model(*[chunks({"content": "1"}, finish=reason) for reason in reasons])
    assert [(await ask(model)).stop for _ in range(2)] == ["length", "refusal"]
    assert (await failure(model)).retryable


@only(DeepSeek, Claude, Gemini)
@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
@pytest.mark.parametrize("cancels", [False, True])
def test_an_interruption_comes_through_and_hangs_up(provider, run, cancels):
    model = provider.model(Say("Well", keep=3, then="hang"))

    async def main():
        def stop(piece):
            if isinstance(piece, Text) and not cancels:
                raise KeyError("enough")
            if isinstance(piece, Text):
                scope.cancel()

        with anyio.CancelScope() as scope, pytest.raises(KeyError):
            await ask(model, stop)
        assert scope.cancelled_caught == cancels
        assert await anyio.to_thread.run_sync(provider.hung_up.wait, 30)

    run(main)


@only(Gpt)
async def test_the_tier_that_served_a_request_sets_its_price(provider):
    said = Say("Hi")
    last = provider.dialect.events({"model": "m"}, said.parts, "end")[-1]
    last["response"]["service_tier"] = "priority"
    model, pieces = provider.model(Say("Hi", keep=-1, extra=[last])), []
    await ask(model, pieces.append)
    assert cost_of(model, pieces[-1]) == 2 * cost_of(model, Usage(100, 20, 60, 10))


@only(Claude)
async def test_a_call_is_forced_unless_the_model_forbids_it(provider):
    thinking = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 1024}}
    for settings in ({}, thinking):
        model = provider.model(Say("Hi"), settings=settings, output_tokens_max=3000)
        await ask(model, tools=[ToolSpec("answer", "", {})], force_tool="answer")
    assert [body["tool_choice"]["type"] for body in provider.bodies] == ["any", "auto"]
    assert provider.bodies[0]["max_tokens"] == 3000


@only(Claude)
async def test_files_and_another_adapters_history_are_sent(provider):
    history = [
        UserMessage((Text("Read"), Document(b"%PDF", "application/pdf", "Bill"))),
        ModelMessage((Reasoning("Private.", {"origin": "elsewhere"}), PRICE)),
        ToolResult((Image(b"picture", "image/png"),), "a", "price"),
    ]
    await ask(provider.model(Say("Done")), messages=history)
    sent = json.dumps(provider.bodies[0])
    assert "JVBERg==" in sent and "cGljdHVyZQ==" in sent and "Private." not in sent


@only(DeepSeek)
def test_a_named_model_is_made_late_and_reuses_its_connection_on_each_loop(provider, monkeypatch):
    model = PydanticAI("ollama:qwen3")
    monkeypatch.delenv("OLLAMA_BASE_URL", raising=False)
    error = trio.run(failure, model)
    assert not error.retryable and "OLLAMA_BASE_URL" in str(error)
    monkeypatch.setenv("OLLAMA_BASE_URL", provider.url + "/v1")
    provider.keeps_alive = True
    provider.script.append(lambda body: chunks({"content": "Hi"}))

    async def twice():
        return [(await ask(model)).text for _ in range(2)]

    assert trio.run(twice) == asyncio.run(twice()) == ["Hi", "Hi"]
    assert len(set(provider.clients)) == 2


async def test_a_model_for_tests_needs_no_server():
    async def echo(messages, info):
        yield messages[-1].parts[-1].content

    assert (await ask(PydanticAI(FunctionModel(stream_function=echo)))).text == HELLO[0].text


async def test_an_sdk_that_calls_asyncio_works_on_trio():
    class Mistral(FunctionModel):
        system = "mistral"

    async def words(messages, info):
        yield await asyncio.to_thread(str, "Hi")

    def on_trio(piece):
        seen.append(trio.lowlevel.in_trio_task())

    seen = []
    assert (await ask(PydanticAI(Mistral(stream_function=words)), on_trio)).text == "Hi"
    assert seen and all(seen)


@only(DeepSeek)
async def test_models_made_for_each_request_are_not_all_kept_open(provider, monkeypatch):
    monkeypatch.setattr("harness_ext._models.kept._KEPT_MAX", 1)
    models = [provider.model(Say("Hi")) for _ in range(2)]
    for model in models:
        await ask(model)
    assert [model._made.client.is_closed() for model in models] == [True, False]
    provider.script.append(Say("Again"))
    assert (await ask(models[0])).text == "Again"


def test_a_name_gives_the_price_and_a_wrong_one_is_refused():
    Agent("a", model=PydanticAI("google:gemini-2.5-pro"), budget=Budget(usd=1))
    assert PydanticAI("azure-responses:gpt-5").provider == "azure"
    for name, words in [("gemini", "a name such as"), ("nobody:m", "Unknown provider")]:
        with pytest.raises(DefinitionError, match=words):
            PydanticAI(name)


@pytest.mark.parametrize("maker", ["OpenAI", "Anthropic", "Google"])
def test_the_environments_key_goes_to_no_other_server_unasked(monkeypatch, maker):
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.wrapper import WrapperModel

    def model(**options):
        provider = infer_provider_class(maker.lower())(**options)
        return infer_model(f"{maker.lower()}:some-model", lambda _: provider)

    url, variable = "http://127.0.0.1:1", f"{maker.upper()}_API_KEY"
    monkeypatch.setenv(variable, KEY)
    stray = model(base_url=url)
    for each in (stray, WrapperModel(stray), FallbackModel(model(), stray)):
        with pytest.raises(DefinitionError, match=f"{variable} to 127.0.0.1:1: ") as refusal:
            PydanticAI(each)
        assert KEY not in str(refusal.value)
    assert PydanticAI(stray, share_key=True).host == "127.0.0.1:1"
    assert PydanticAI(model(base_url=url, api_key="own")).host == "127.0.0.1:1"
    assert PydanticAI(model()).provider == maker.lower()
    if maker != "Google":
        monkeypatch.setenv(f"{maker.upper()}_BASE_URL", url)
        assert PydanticAI(model()).host == "127.0.0.1:1"
