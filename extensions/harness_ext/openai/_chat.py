"""The Chat Completions protocol."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import attrs

from harness.agent import (
    Image,
    ModelMessage,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from harness_ext._http_model import (
    Json,
    Piece,
    Reply,
    StreamError,
    count,
    sendable,
    text_of,
    url_of,
)

_STOPS: dict[str, Literal["length", "refusal"]] = {"length": "length", "content_filter": "refusal"}
_REASONING_FIELDS = ("reasoning_content", "reasoning")


def body_of(request: Request, origin: str) -> Json:
    """The fields that hold the conversation."""
    messages: list[Json] = []
    if request.instructions.strip():
        messages.append({"role": "system", "content": request.instructions})
    # The chat templates of many open models refuse two turns in a row from one side.
    for spoken, group in groupby(request.messages, lambda each: isinstance(each, ModelMessage)):
        parts: list[Any] = []
        for message in group:
            if not isinstance(message, ToolResult):
                parts += message.parts
                continue
            shown = sendable(message.parts)
            text = "\n\n".join(part.text for part in shown if isinstance(part, Text))
            if images := [part for part in shown if isinstance(part, Image)]:
                text += "\n[The result's pictures are in the next user message.]"
                parts += [Text(f"[Pictures from the call {message.call_id}]"), *images]
            messages.append({"role": "tool", "tool_call_id": message.call_id, "content": text})
        if parts:
            messages.append(_assistant(parts, origin) if spoken else _user(sendable(parts)))
    body: Json = {"messages": messages, "stream_options": {"include_usage": True}}
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.schema},
            }
            for t in request.tools
        ]
    return body


def _user(parts: Sequence[Text | Image]) -> Json:
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) == len(parts):
        return {"role": "user", "content": "\n\n".join(texts)}
    content = [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def _assistant(parts: Sequence[Part], origin: str) -> Json:
    text = "\n\n".join(part.text for part in parts if isinstance(part, Text))
    message: Json = {"role": "assistant", "content": text}
    for part in parts:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": part.arguments}
            call = {"type": "function", "id": part.id, "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif isinstance(part, Reasoning) and part.data and part.data.get("origin") == origin:
            message[part.data["field"]] = part.text
    return message


@attrs.define
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = attrs.field(factory=list)


class ChatReply(Reply):
    """The reply is whole once a chunk has given a `finish_reason`."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._field = self._finish = ""
        self._refused = False

    def take(self, event: Json) -> Iterator[Piece]:
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if field := next(filter(delta.get, _REASONING_FIELDS), None):
                self._field = field
                self._reasoning.append(text_of(delta[field]))
                yield Reasoning(delta[field])
            self._refused |= bool(delta.get("refusal"))
            if text := text_of(delta.get("content") or delta.get("refusal")):
                self._text.append(text)
                yield Text(text)
            for piece in delta.get("tool_calls") or ():
                self._add_to_call(piece)
            self._finish = text_of(choice.get("finish_reason")) or self._finish
        if counts := event.get("usage"):
            yield Usage(
                count(counts, "prompt_tokens"),
                count(counts, "completion_tokens"),
                count(counts, "prompt_tokens_details", "cached_tokens"),
                count(counts, "prompt_tokens_details", "cache_write_tokens"),
                count(counts, "completion_tokens_details", "reasoning_tokens"),
            )
        if self._finish in ("error", "abort"):
            raise StreamError(f"the server gave up on the reply ({self._finish})")

    def _add_to_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        id, name = text_of(piece.get("id")), text_of(function.get("name"))
        call = self._by_index.get(piece.get("index"))
        # Some servers give every call the same index, or none.
        if call is None or (name and id and call.id and id != call.id):
            self._calls.append(call := _Call(id))
            self._by_index[piece.get("index")] = call
        call.id, call.name = call.id or id, call.name or name
        call.arguments.append(text_of(function.get("arguments")))

    def whole(self) -> ModelMessage | None:
        if not self._finish:
            return None
        parts: list[Part] = []
        if self._reasoning:
            data = {"origin": self._origin, "field": self._field}
            parts.append(Reasoning("".join(self._reasoning), data))
        if self._text:
            parts.append(Text("".join(self._text)))
        parts += [ToolCall(call.id, call.name, "".join(call.arguments)) for call in self._calls]
        stop = "refusal" if self._refused else _STOPS.get(self._finish)
        return ModelMessage(tuple(parts), stop or "end")
