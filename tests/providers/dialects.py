"""The three protocols from the server's side, held to the types in the official SDKs."""

import collections.abc
import functools
import json
import types
import typing

import typing_extensions
from anthropic.types import RawMessageStreamEvent, message_create_params
from openai.types import responses
from openai.types.chat import ChatCompletionChunk, completion_create_params
from openai.types.responses import response_create_params
from pydantic import TypeAdapter

from harness.agent import Reasoning, Text
from harness_ext.anthropic import Anthropic
from harness_ext.openai import OpenAI


@functools.cache
def _fields(kind):
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    required = {name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required}
    return typing_extensions.get_type_hints(kind), required


def fits(value, kind) -> bool:
    """Whether JSON has one of an SDK's types for requests, with no unknown field."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints, required = _fields(kind)
        known = isinstance(value, dict) and required <= value.keys() <= hints.keys()
        return known and all(fits(each, hints[name]) for name, each in value.items())
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return isinstance(value, list) and all(fits(each, arguments[0]) for each in value)
    return isinstance(value, int | float if kind is float else origin or kind)


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def check_pairs(steps):
    """`steps` has ("call", id), ("result", id) and ("say", role), in the request's order."""
    owed, seen = [], set()
    for kind, id in steps:
        if kind == "call":
            assert id and id not in seen, f"the call id {id!r} is empty or repeated"
            seen.add(id)
            owed.append(id)
        elif kind == "result":
            assert id in owed, f"no call awaits the result {id}"
            owed.remove(id)
        else:
            assert not owed or id == "assistant", f"{owed} have no result"
    assert not owed and steps[-1] != ("say", "assistant"), "the request ends badly"


class Dialect:
    """Each reply has 100 tokens of input (60 read from a cache, 10 written) and 20 of output."""

    def __init__(self):
        self.issued = {}  # Reasoning that was given out, by its signature.

    def checked(self, events):
        for event in events:
            _adapter(self.event_type).validate_python(event)
        return events


_adapter = functools.cache(lambda get: TypeAdapter(get()))


class Messages(Dialect):
    path, limit = "/v1/messages", "max_tokens"
    event_type = staticmethod(lambda: RawMessageStreamEvent)
    overflow = {"type": "invalid_request_error", "message": "prompt is too long: 9 tokens > 8"}

    def model(self, url, name="m", **options):
        return Anthropic(name, base_url=url, **options)

    def error_event(self, kind):
        return {"type": "error", "error": {"type": kind, "message": "it broke"}}

    def prefix(self, body, turns):
        unmarked = json.dumps([body["model"], body.get("system"), body.get("tools"), turns])
        return unmarked.replace(', "cache_control": {"type": "ephemeral"}', "")

    def check(self, body):
        assert fits(body, message_create_params.MessageCreateParamsStreaming), "bad fields"
        assert json.dumps(body).count('"cache_control"') <= 4
        if thinking := body.get("thinking", {}).get("budget_tokens"):
            assert 1024 <= thinking < body["max_tokens"]
            assert body.get("tool_choice", {"type": "auto"})["type"] == "auto"
        steps = []
        for number, turn in enumerate(body["messages"]):
            assert turn["content"] and turn["role"] == ("user", "assistant")[number % 2]
            assert "thinking" not in turn["content"][-1]["type"]
            for block in turn["content"]:
                assert block.get("text", "x").strip()
                if "thinking" in block["type"]:
                    before = self.prefix(body, body["messages"][:number])
                    issued = self.issued.get(block.get("signature") or block["data"])
                    assert issued[0] == block.get("thinking", ""), "invalid signature"
                    assert thinking or issued[1] == before, "bound to another prefix"
                kind = {"tool_use": "call", "tool_result": "result"}.get(block["type"], "say")
                steps.append((kind, block.get("id", block.get("tool_use_id", turn["role"]))))
        check_pairs(steps)

    def events(self, body, parts, stop):
        usage = {"input_tokens": 30, "output_tokens": 1}
        usage |= {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 10}
        message = {"id": "m", "type": "message", "role": "assistant", "content": [], "model": "m"}
        events = [{"type": "message_start", "message": message | {"usage": usage}}]
        for index, part in enumerate(parts):
            if isinstance(part, Text):
                block = {"type": "text", "text": ""}
                deltas = [{"type": "text_delta", "text": each} for each in halves(part.text)]
            elif isinstance(part, Reasoning):
                signature = f"signed-{len(self.issued)}"
                self.issued[signature] = part.text, self.prefix(body, body["messages"])
                block = {"type": "thinking", "thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": t} for t in halves(part.text)]
                deltas.append({"type": "signature_delta", "signature": signature})
                if not part.text:
                    block, deltas = {"type": "redacted_thinking", "data": signature}, []
            else:
                block = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
                pieces = halves(part.arguments)
                deltas = [{"type": "input_json_delta", "partial_json": each} for each in pieces]
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            events.append({"type": "content_block_stop", "index": index})
        reason = {"end": "end_turn", "length": "max_tokens", "refusal": "refusal"}[stop]
        usage = {"input_tokens": None, "output_tokens": 20}
        usage["output_tokens_details"] = {"thinking_tokens": 5}
        events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage})
        return self.checked([*events, {"type": "message_stop"}])


class Chat(Dialect):
    path, limit = "/v1/chat/completions", "max_tokens"
    event_type = staticmethod(lambda: ChatCompletionChunk)
    overflow = {"code": 400, "type": "exceed_context_size_error", "message": "too much"}

    def model(self, url, name="m", **options):
        return OpenAI(name, base_url=url + "/v1", **options)

    def error_event(self, kind):
        return {"error": {"type": kind, "message": "it broke"}}

    def check(self, body):
        plain, steps = [], []
        for message in body["messages"]:
            assert message["role"] == "tool" or not plain or message["role"] != plain[-1]["role"]
            assert message["role"] != "user" or not plain or plain[-1]["role"] != "tool"
            plain.append(message := dict(message))
            if thought := message.pop("reasoning_content", None):
                assert self.issued.get(thought) == body["model"], "another model's reasoning"
            if message["role"] == "tool":
                steps.append(("result", message["tool_call_id"]))
            else:
                steps.append(("say", message["role"]))
                steps += [("call", call["id"]) for call in message.get("tool_calls", ())]
        kind = completion_create_params.CompletionCreateParamsStreaming
        assert fits(body | {"messages": plain}, kind), "bad fields"
        assert body.get("tools") or not {"tools", "tool_choice"} & body.keys()
        check_pairs(steps)

    def chunk(self, delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        head = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m"}
        return head | {"choices": [choice]}

    def events(self, body, parts, stop):
        deltas = [{"role": "assistant", "content": None}]
        for index, part in enumerate(parts):
            if isinstance(part, Text):
                deltas += [{"content": each} for each in halves(part.text)]
            elif isinstance(part, Reasoning):
                self.issued[part.text] = body["model"]
                deltas += [{"reasoning_content": each} for each in halves(part.text)]
            else:
                pieces = [{"id": part.id, "type": "function", "function": {"name": part.name}}]
                pieces += [{"function": {"arguments": each}} for each in halves(part.arguments)]
                deltas += [{"tool_calls": [{"index": index, **each}]} for each in pieces]
        reason = {"end": "stop", "length": "length", "refusal": "content_filter"}[stop]
        events = [*map(self.chunk, deltas), self.chunk({}, reason)]
        if body.get("stream_options", {}).get("include_usage"):
            usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
            usage["prompt_tokens_details"] = {"cached_tokens": 60, "cache_write_tokens": 10}
            usage["completion_tokens_details"] = {"reasoning_tokens": 5}
            events.append(self.chunk({}) | {"choices": [], "usage": usage})
        return [*self.checked(events), "[DONE]"]


class Compatible(Chat):
    """Another maker's server, with fields of its own. A test gives its rules."""

    def check(self, body):
        assert body["messages"]


class Responses(Dialect):
    path, limit = "/v1/responses", "max_output_tokens"
    event_type = staticmethod(
        lambda: (
            responses.ResponseTextDeltaEvent
            | responses.ResponseReasoningSummaryTextDeltaEvent
            | responses.ResponseOutputItemDoneEvent
            | responses.ResponseCompletedEvent
            | responses.ResponseIncompleteEvent
        )
    )
    overflow = {"type": "invalid_request_error", "code": "context_length_exceeded", "message": "no"}

    def model(self, url, name="m", **options):
        return OpenAI(name, base_url=url + "/v1", api="responses", **options)

    def error_event(self, kind):
        return {"type": "error", "code": kind, "message": "it broke", "sequence_number": 9}

    def check(self, body):
        assert fits(body, response_create_params.ResponseCreateParamsStreaming), "bad fields"
        assert body["store"] is False and body["max_output_tokens"] >= 16
        steps = []
        for item in body["input"]:
            if item["type"] == "reasoning":
                assert self.issued.get(item["encrypted_content"]) == body["model"], "not verified"
            kind = {"function_call": "call", "function_call_output": "result"}.get(item["type"])
            steps.append((kind or "say", item.get("call_id", item.get("role", "assistant"))))
        check_pairs(steps)

    def events(self, body, parts, stop):
        events, items = [], []
        for index, part in enumerate(parts):
            at = {"output_index": index, "sequence_number": len(events)}
            if isinstance(part, Text):
                delta = {"type": "response.output_text.delta", "content_index": 0, "logprobs": []}
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                item = {"type": "message", "role": "assistant", "content": content}
                item |= {"status": "completed", "phase": "commentary"}
            elif isinstance(part, Reasoning):
                self.issued[sealed := f"signed-{len(self.issued)}"] = body["model"]
                delta = {"type": "response.reasoning_summary_text.delta", "summary_index": 0}
                summary = [{"type": "summary_text", "text": part.text}]
                item = {"type": "reasoning", "summary": summary, "encrypted_content": sealed}
            else:
                delta, item = None, {"type": "function_call", "call_id": part.id}
                item |= {"name": part.name, "arguments": part.arguments}
            for text in halves(part.text) if delta else ():
                events.append(at | delta | {"item_id": f"i{index}", "delta": text})
            items.append(item | {"id": f"i{index}"})
            events.append(at | {"type": "response.output_item.done", "item": items[-1]})
        usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
        usage["input_tokens_details"] = {"cached_tokens": 60, "cache_write_tokens": 10}
        usage["output_tokens_details"] = {"reasoning_tokens": 5}
        response = {"id": "r", "object": "response", "created_at": 0, "model": "m", "tools": []}
        response |= {"parallel_tool_calls": True, "tool_choice": "auto"}
        response |= {"output": items, "usage": usage}
        if why := {"length": "max_output_tokens", "refusal": "content_filter"}.get(stop):
            response["incomplete_details"] = {"reason": why}
        response["status"] = "incomplete" if why else "completed"
        last = f"response.{response['status']}"
        return self.checked([*events, {"type": last, "response": response, "sequence_number": 99}])
