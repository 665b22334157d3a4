"""Requests in the Chat Completions protocol."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Any

from harness.agent import (
    Content,
    Document,
    Message,
    ModelMessage,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
)
from harness_ext._models.adapter import BETWEEN_RESULTS_AND_INPUT
from harness_ext._models.events import Json, data_of
from harness_ext._models.media import url_of
from harness_ext._models.plans import Quirk

# What Google documents for a call that none of its models made.
_STAND_IN_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def body_of(request: Request, origin: str | None, quirks: Collection[Quirk]) -> Json:
    """The fields that hold the conversation."""
    opening: list[Json] = []
    history = request.messages
    if request.instructions.strip():
        if Quirk.NO_SYSTEM_ROLE in quirks:
            history = [UserMessage((Text(request.instructions),)), *history]
        else:
            opening = [{"role": "system", "content": request.instructions}]
    body: Json = {"messages": [*opening, *_messages(history, origin, quirks)]}
    if Quirk.NO_EXTRAS not in quirks:
        body["stream_options"] = {"include_usage": True}
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.schema},
            }
            for t in request.tools
        ]
    if forced := request.force_tool:
        named = {"type": "function", "function": {"name": forced}}
        # llama.cpp and LM Studio know only the word, which says the same of a single tool.
        body["tool_choice"] = "required" if forced is True or len(request.tools) == 1 else named
    return body


def _messages(
    history: Sequence[Message], origin: str | None, quirks: Collection[Quirk]
) -> Iterator[Json]:
    # The chat templates of many open models refuse two turns in a row from one side.
    for spoken, group in groupby(history, lambda each: isinstance(each, ModelMessage)):
        parts: list[Any] = []
        after_results = False
        for message in group:
            if not isinstance(message, ToolResult):
                parts += message.parts
                continue
            text = "\n\n".join(part.text for part in message.parts if isinstance(part, Text))
            if files := [part for part in message.parts if not isinstance(part, Text)]:
                text += "\n[The result's files are in the next user message.]"
                parts += [Text(f"[Files from the call {message.call_id}]"), *files]
            yield {"role": "tool", "tool_call_id": message.call_id, "content": text}
            after_results = True
        if parts and after_results:  # Mistral's models take no user turn straight after a result.
            yield _assistant([Text(BETWEEN_RESULTS_AND_INPUT)], origin, quirks)
        if parts:
            yield _assistant(parts, origin, quirks) if spoken else _user(parts)


def _user(parts: Sequence[Content]) -> Json:
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) == len(parts):
        return {"role": "user", "content": "\n\n".join(texts)}
    return {"role": "user", "content": [_shown(part) for part in parts]}


def _shown(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Document):
        return {"type": "file", "file": pdf_fields(part)}
    return {"type": "image_url", "image_url": {"url": url_of(part)}}


def pdf_fields(document: Document) -> Json:
    """A PDF in either protocol. The API wants a name, and goes by its ending."""
    name = (document.name or "document").removesuffix(".pdf") + ".pdf"
    return {"filename": name, "file_data": url_of(document)}


def _assistant(parts: Sequence[Part], origin: str | None, quirks: Collection[Quirk]) -> Json:
    text = "\n\n".join(part.text for part in parts if isinstance(part, Text))
    message: Json = {"role": "assistant", "content": text}
    for part in parts:
        data = data_of(part, origin)
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": part.arguments, **data.get("function", {})}
            call = {"type": "function", "id": part.id, "function": function}
            message.setdefault("tool_calls", []).append(call | data.get("fields", {}))
        elif isinstance(part, Reasoning):
            message |= data.get("fields", {})
            if data.get("field") == "content":  # Mistral's form.
                thought = {"type": "thinking", "thinking": [{"type": "text", "text": part.text}]}
                message["content"] = [thought] + [{"type": "text", "text": text}] * bool(text)
            elif data.get("field"):
                message[data["field"]] = part.text
    if calls := message.get("tool_calls"):
        if Quirk.STAND_IN_SIGNATURES in quirks:
            calls[0].setdefault("extra_content", _STAND_IN_SIGNATURE)
        if Quirk.NO_EMPTY_CONTENT in quirks:
            message["content"] = message["content"] or None
    if Quirk.STAND_IN_REASONING in quirks:
        message.setdefault("reasoning_content", " ")
    return message
