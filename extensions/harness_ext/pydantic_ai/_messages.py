"""Our messages as Pydantic AI's, and its responses as our replies."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from pydantic_ai import messages as theirs

from harness.agent import (
    Content,
    Document,
    Message,
    ModelMessage,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from harness_ext._models.adapter import BETWEEN_RESULTS_AND_INPUT, encoded
from harness_ext._models.events import Json, data_of, other_fields, said

# What Pydantic AI reads of a response when it sends its parts back.
_RESPONSE_FIELDS = (
    "model_name",
    "provider_name",
    "provider_url",
    "provider_response_id",
    "canonical_system",
)
_HELD_BY_US = ("content", "args", "tool_name", "tool_call_id", "part_kind")


def parts_of(response: theirs.ModelResponse, origin: str) -> Iterator[Part]:
    """The parts of a reply. What ours have no field for is in their `data`."""
    (dumped,) = theirs.ModelMessagesTypeAdapter.dump_python([response], mode="json")
    about = {"response": {name: dumped[name] for name in _RESPONSE_FIELDS if dumped.get(name)}}
    for part, fields in zip(response.parts, dumped["parts"], strict=True):
        rest = other_fields(fields, *_HELD_BY_US)
        data = {"origin": origin, "fields": rest, **about}
        if isinstance(part, theirs.ToolCallPart):
            arguments = part.args if isinstance(part.args, str) else part.args_as_json_str()
            yield ToolCall(part.tool_call_id, part.tool_name, arguments, data if rest else None)
        elif isinstance(part, theirs.ThinkingPart):
            yield Reasoning(part.content, data)
        elif isinstance(part, theirs.TextPart) and (part.content.strip() or not rest):
            yield Text(part.content, data if rest else None)
        else:  # Such as a search that the provider ran, or Gemini's signature on no text.
            yield Reasoning("", {"origin": origin, "whole": fields, **about})


def history_of(
    messages: Sequence[Message], origin: str | None, *, apart: bool
) -> list[theirs.ModelMessage]:
    """The conversation. With `apart`, no input comes straight after a call's result."""
    history: list[theirs.ModelMessage] = []
    for spoken, group in groupby(messages, lambda each: isinstance(each, ModelMessage)):
        if spoken:
            history.append(_response([m for m in group if isinstance(m, ModelMessage)], origin))
            continue
        parts: list[theirs.ModelRequestPart] = []
        asked: list[Any] = []
        for message in group:
            if isinstance(message, ToolResult):
                parts.append(_result(message))
            else:
                asked += message.parts
        if parts and asked and apart:
            between = theirs.ModelResponse([theirs.TextPart(BETWEEN_RESULTS_AND_INPUT)])
            history += [theirs.ModelRequest(parts), between]
            parts = []
        if asked:
            parts.append(theirs.UserPromptPart(_content(asked)))
        history.append(theirs.ModelRequest(parts))
    return history


def _result(result: ToolResult) -> theirs.ToolReturnPart:
    return theirs.ToolReturnPart(
        result.name,
        _content(result.parts),
        result.call_id,
        outcome="success" if result.error is None else "failed",
    )


def _content(parts: Sequence[Content]) -> str | list[str | theirs.BinaryContent]:
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) == len(parts):
        return "\n\n".join(texts)
    content: list[str | theirs.BinaryContent] = []
    for part in parts:
        if isinstance(part, Document) and part.name:
            content.append(f"[The document {part.name}]")
        content.append(
            part.text
            if isinstance(part, Text)
            else theirs.BinaryContent(part.data, media_type=part.media_type)
        )
    return content


def _response(replies: Sequence[ModelMessage], origin: str | None) -> theirs.ModelMessage:
    response: Json = {"kind": "response", "parts": []}
    for reply in replies:
        spoken = said(reply)
        last = [part for part in reply.parts[len(spoken) :] if "whole" in data_of(part, origin)]
        for part in (*spoken, *last):
            data = data_of(part, origin)
            response |= data.get("response", {})
            if fields := data.get("whole") or _fields(part, bool(data)):
                response["parts"].append(data.get("fields", {}) | fields)
    return theirs.ModelMessagesTypeAdapter.validate_json(encoded([response]))[0]


def _fields(part: Part, mine: bool) -> Json | None:
    if isinstance(part, ToolCall):
        call = {"tool_name": part.name, "args": part.arguments, "tool_call_id": part.id}
        return {"part_kind": "tool-call", **call}
    if isinstance(part, Text):
        return {"part_kind": "text", "content": part.text}
    # Pydantic AI would show another model's reasoning as text.
    return {"part_kind": "thinking", "content": part.text} if mine else None
