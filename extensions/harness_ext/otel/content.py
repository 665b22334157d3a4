"""What was said, as JSON for a span: with no file's bytes, and of a size that collectors take."""

from collections.abc import Sequence
from typing import Any

import msgspec

from harness import BadValue
from harness.agent import Document, Image, Message, ModelMessage, Text, ToolCall, ToolResult
from harness.extend import Codec

# A collector refuses a whole batch of spans that is over its limit, which is 4 MiB by default.
_TEXT_CHARS_MAX = 16_384
_ATTRIBUTE_CHARS_MAX = 65_536
Json = dict[str, Any]


def of_value(codec: Codec, stored: msgspec.Raw) -> str | None:
    """A stored value, without the fields that its type keeps from outsiders."""
    try:
        return as_json(msgspec.json.decode(codec.show(codec.decode(stored))))
    except BadValue:  # It is of other code, so nothing says which fields those are.
        return None


def of_messages(messages: Sequence[Message]) -> str:
    """The latest messages that fit."""
    kept: list[str] = []
    chars = 0
    for message in reversed(messages):
        chars += len(text := as_json(_message(message)))
        if kept and chars > _ATTRIBUTE_CHARS_MAX:
            break
        kept.append(text)
    return f"[{','.join(reversed(kept))}]"


def as_json(value: Any) -> str:
    """Plain data as JSON, which stays valid when it is cut."""
    text = msgspec.json.encode(_trimmed(value)).decode()
    return text if len(text) <= _ATTRIBUTE_CHARS_MAX else as_json(text)


def cut(text: str) -> str:
    """A text, or its start and how much more there was."""
    more = len(text) - _TEXT_CHARS_MAX
    return f"{text[:_TEXT_CHARS_MAX]}[{more:,} more characters]" if more > 0 else text


def _trimmed(value: Any) -> Any:
    match value:
        case str():
            return cut(value)
        case {"type": "image" | "document" | "audio", "data": str(), **rest}:
            return {"type": value["type"], **_trimmed(rest)}
        case dict():
            return {key: _trimmed(each) for key, each in value.items()}
        case list():
            return [_trimmed(each) for each in value]
    return value


def _message(message: Message) -> Json:
    if isinstance(message, ToolResult):
        part = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        files = [_part(each) for each in message.parts if not isinstance(each, Text)]
        return {"role": "tool", "parts": [part, *files]}
    role = "assistant" if isinstance(message, ModelMessage) else "user"
    return {"role": role, "parts": [_part(part) for part in message.parts]}


def _part(part: Any) -> Json:
    match part:
        case ToolCall():
            try:
                arguments = msgspec.json.decode(part.arguments)
            except (msgspec.DecodeError, RecursionError):
                arguments = part.arguments
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": arguments}
        case Image() | Document():
            return {"type": type(part).__name__.lower(), "mime_type": part.media_type}
    return {"type": "text" if isinstance(part, Text) else "reasoning", "content": part.text}
