"""Errors as real servers word them, and the requests that get past them."""

import json
import re

import pytest

from harness.agent import (
    ContextOverflow,
    InputRejected,
    ModelMessage,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from tests.providers.asking import HELLO, ask, failure, only, stream
from tests.providers.dialects import Compatible
from tests.providers.server import Refuse, Say

pytestmark = only(Compatible)


def no(message, status=400, **more):
    return Refuse(status, {"message": message, **more})


def whole(status, body):
    return Refuse(status, json.dumps(body))


def google(status, message, *details):
    return whole(status, [{"error": {"code": status, "message": message, "details": details}}])


GOOGLE_QUOTA = "You exceeded your current quota, please check your plan and billing details."
ERRORS = {
    "overflow": [
        google(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        whole(400, {"code": "invalid", "error": "This model's maximum prompt length is 8"}),
        whole(400, {"error": "Trying to keep the first 9 tokens when context the overflows. "
                    "However, the model is loaded with context length of only 8 tokens"}),
        no("Please reduce the length of the messages or completion."),
        no("Input is too long for requested model."),
        no("Your request exceeded model token limit: 8"),
        no("invalid params, context window exceeds limit (2013)"),
        no("prompt token count of 9 exceeds the limit of 8"),
        no("Range of input length should be [1, 30720]"),
        no("The input (9 tokens) is longer than the model's context length (8 tokens)."),
        no("the request exceeds the available context size, try increasing it", 500),
        no("Provider returned error", metadata={"raw": "prompt is too long: 9 tokens > 8"}),
        no("Request too large for gpt on tokens per min (TPM): Limit 30000, Requested 90000.", 429),
        no("This model's maximum context length is 8192 tokens. However, you requested 26384 "
           "tokens (10000 in the messages, 16384 in the completion)."),
        stream({"error": {"code": 400, "message": "maximum context length is 8 tokens"}}),
    ],
    "retry": [
        no("Requests per minute limit exceeded", 429, code="request_quota_exceeded"),
        no("Rate limit reached on tokens per min: Limit 30000, Used 29000, Requested 2000.", 429),
        no("Too many tokens, please wait before trying again.", 429),
        google(429, GOOGLE_QUOTA, {"violations": [{"quotaId": "RequestsPerMinute"}]}),
        no("Failed to call a function.", code="tool_use_failed", failed_generation="an image"),
        no("Flex tier capacity exceeded", 498),
        no("the image worker crashed", 500),
        stream({"error": {"code": 502, "message": "Provider disconnected"}}),
        whole(200, {"error": {"code": 503, "message": "Loading model"}})._replace(
            headers={"content-type": "application/json"}
        ),
    ],
    "input": [
        no("messages.0.content.1.image.source.base64.data: Could not process image"),
        no("messages.0.content.0.pdf.source.base64.data: A maximum of 100 PDF pages is allowed"),
        no("The response was filtered due to the content management policy", code="content_filter"),
        no("Your prompt was flagged as violating our usage policy", code="invalid_prompt"),
        no("Content Exists Risk"),
        no("No endpoints found that support image input", 404),
        no("image input is not supported - hint: you may need to provide the mmproj", 500),
    ],
    "final": [
        google(429, GOOGLE_QUOTA, {"violations": [{"quotaId": "RequestsPerDayPerProject"}]}),
        google(400, "API key not valid. Please pass a valid API key."),
        no("Your account is suspended", 429, type="exceeded_current_quota_error"),
        no("Insufficient balance or no resource package.", 429, code="1113"),
        no("Your credit balance is too low to access the API."),
        no("The model `acme-vision` has been decommissioned."),
        no("temperature: range is 0..1"),
        whole(422, {"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs are forbidden"}]}),
        stream({"error": {"code": 402, "message": "Pay first"}}),
    ],
}  # fmt: skip


@pytest.mark.parametrize("expected", ERRORS)
async def test_errors_are_told_apart(provider, expected):
    for step in ERRORS[expected]:
        provider.script[:] = [lambda body, step=step: step]
        error = await failure(provider.model(name="acme-vision"))
        kinds = {ContextOverflow: "overflow", InputRejected: "input"}
        assert kinds.get(type(error), "retry" if error.retryable else "final") == expected, error


async def test_the_servers_words_and_its_pause_reach_the_agent(provider):
    upstream = no("Provider returned error", metadata={"raw": "top_k is unknown"})
    assert "top_k is unknown" in str(await failure(provider.model(upstream)))
    error = await failure(provider.model(google(429, "Slow down", {"retryDelay": "31s"})))
    assert "429: Slow down" in str(error) and error.retry_after_seconds == 31


@pytest.mark.parametrize(
    ("status", "words", "taken"),
    [
        (400, "'max_tokens' is too large: {n}. This model's maximum context length is 8192 tokens "
              "and your request has 9 input tokens ({n} > 8192 - 9).", 4096),
        (400, "maximum context length is 8192 tokens. However, you requested 9 tokens (6000 in "
              "the messages, {n} in the completion).", 2192),
        (400, "input length and `max_tokens` exceed context limit: 193000 + {n} > 200000", 7000),
        (413, "Request too large on tokens per minute (TPM): Limit 8000, Requested {both}", 4000),
        (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        (400, "max_tokens is too large: {n}. This model supports at most 4,096 tokens.", 4096),
        (400, "maxOutputTokens is {n} but the range is from 1 to 8193 (exclusive).", 8192),
        (422, "max_tokens is too large", 8192),
    ],
)  # fmt: skip
async def test_a_limit_that_the_server_refuses_is_lowered(provider, status, words, taken):
    def rule(body):
        n = body["max_tokens"]
        return Say("Hi") if n <= taken else no(words.format(n=n, both=n + 9), status)

    assert (await ask(provider.model(rule))).text == "Hi"
    assert [body["max_tokens"] for body in provider.bodies] == [16_384, taken]


async def test_a_limit_is_remembered_but_not_the_room_that_one_long_request_left(provider):
    words = "input length and `max_tokens` exceed context limit: 193000 + 16384 > 200000"
    model = provider.model(no(words), Say("1"), no("max_tokens: 16384 > 8192"), Say("2"), Say("3"))
    for _ in range(3):
        await ask(model)
    assert [body["max_tokens"] for body in provider.bodies] == [16_384, 7000, 16_384, 8192, 8192]


CALLED = [
    *HELLO,
    ModelMessage((ToolCall("toolu_01", "price"),), model="another"),
    ToolResult((Text("3"),), "toolu_01", "price"),
]


@pytest.mark.parametrize(
    ("words", "accepts"),
    [
        ("Unsupported parameter: 'max_tokens' is not supported with this model.",
         lambda b: "max_completion_tokens" in b and "max_tokens" not in b),
        ("Unknown field: stream_options", lambda b: "stream_options" not in b),
        ("deepseek-reasoner does not support this tool_choice", lambda b: "tool_choice" not in b),
        ("Tool call id was toolu_01 but must be a-z, A-Z, 0-9, with a length of 9.",
         lambda b: re.fullmatch("[a-zA-Z0-9]{9}", id := b["messages"][3]["tool_call_id"])
         and b["messages"][2]["tool_calls"][0]["id"] == id),
        ("Function call is missing a thought_signature in functionCall parts.",
         lambda b: "thought_signature" in json.dumps(b["messages"][2]["tool_calls"])),
        ("thinking is enabled but reasoning_content is missing in assistant tool call message",
         lambda b: b["messages"][2].get("reasoning_content")),
        ("text content blocks must be non-empty", lambda b: b["messages"][2]["content"] is None),
        ("System role not supported",
         lambda b: b["messages"][0] == {"role": "user", "content": "Be brief.\n\nHello"}),
    ],
)  # fmt: skip
async def test_a_request_is_put_another_way_once(provider, words, accepts):
    model = provider.model(lambda body: Say("Hi") if accepts(body) else no(words))
    for _ in range(2):
        await ask(model, messages=CALLED, tools=[ToolSpec("price", "", {})], force_tool=True)
    assert len(provider.bodies) == 3


async def test_reasoning_that_is_refused_is_left_out_of_that_request_alone(provider):
    model = provider.model(Say(Reasoning("Hm"), "A"), no("Invalid signature"), Say("B"), Say("C"))
    history = [*HELLO, await ask(model), *HELLO]
    for _ in range(2):
        await ask(model, messages=history)
    assert ["Hm" in json.dumps(body) for body in provider.bodies] == [False, True, False, True]


async def test_a_refusal_that_no_other_form_could_help_is_not_repeated(provider):
    await failure(provider.model(no("reasoning_effort and tool_choice are unknown")))
    assert len(provider.bodies) == 1


@pytest.mark.parametrize(
    "words",
    [
        "tools.1.custom.input_schema: JSON schema is invalid",
        "GenerateContentRequest.tools[0].function_declarations[1].parameters: bad field",
        "Invalid schema for function 'odd': not allowed",
    ],
)
async def test_a_tool_that_is_refused_is_made_plain_and_then_left_out(provider, caplog, words):
    schema = {"properties": {"n": {"type": ["integer", "null"], "minimum": 1}}}
    tools = [ToolSpec(name, "", schema) for name in ("good", "odd")]
    model = provider.model(no(words), no(words), Say("Hi"), Say("Hi"))
    for _ in range(2):
        await ask(model, tools=tools)
    sent = [
        [t["function"]["parameters"]["properties"]["n"] for t in b["tools"]]
        for b in provider.bodies
    ]
    full, plain = schema["properties"]["n"], {"type": "integer", "description": '{"minimum": 1}'}
    assert sent == [[full, full], [full, plain], [full], [full]]
    assert caplog.text.count("leaves out the tool odd") == 1


async def test_with_no_tool_named_all_are_made_plain_and_none_is_left_out(provider):
    tools = [ToolSpec("a", "", {"properties": {"n": {"pattern": "x"}}})]
    model = provider.model(lambda body: no("JSON schema conversion failed"))
    assert "conversion failed" in str(await failure(model, tools=tools))
    assert [len(body["tools"]) for body in provider.bodies] == [1, 1]
