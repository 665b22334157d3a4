"""Claude, or any server that speaks Anthropic's Messages API."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, Unpack

import msgspec

from harness import DefinitionError
from harness.agent import (
    Content,
    ModelMessage,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from harness.extend import needs_extra

with needs_extra("anthropic"):
    import anthropic

    from harness_ext import _http_model as shared
    from harness_ext._http_model import HttpModel, Json, ModelOptions, Piece, Reply, StreamError

__all__ = ["Anthropic"]

_THINKING_TOKENS_MIN = 1024
_STOPS: dict[str, Literal["length", "refusal"]] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
_DELTAS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class Anthropic(HttpModel):
    """A model for an `Agent`. Without `api_key` and `base_url`, it reads `ANTHROPIC_API_KEY`.

    `options` are further fields of each request, such as `thinking`. With `cache`, requests are
    marked for prompt caching.
    """

    sdk: ClassVar[Any] = anthropic
    maker = "anthropic"
    home_url = "https://api.anthropic.com"

    def __init__(self, model: str, *, cache: bool = True, **given: Unpack[ModelOptions]) -> None:
        super().__init__(model, **given)
        self.cache = cache
        if self._thinking_tokens() >= self.output_tokens_max:
            raise DefinitionError(
                f"`budget_tokens` of {self!r} leaves no room for an answer: raise "
                f"`output_tokens_max` from {self.output_tokens_max}"
            )

    def _thinking_tokens(self) -> int:
        return shared.count(self.options, "thinking", "budget_tokens")

    def _client(self, **settings: Any) -> Any:
        return anthropic.AsyncAnthropic(**settings)

    def _prepare(self, request: Request, tokens_max: int) -> tuple[str, Json, Reply]:
        body: Json = {**self.options, "max_tokens": tokens_max}
        if self._thinking_tokens() >= tokens_max:  # A budget is nearly used up.
            body["thinking"] = {**body["thinking"], "budget_tokens": tokens_max - 1}
            if tokens_max <= _THINKING_TOKENS_MIN:
                del body["thinking"]
        if request.tools:
            body["tools"] = [
                {"name": tool.name, "description": tool.description, "input_schema": tool.schema}
                for tool in request.tools
            ]
        else:
            body.pop("tool_choice", None)
        if request.instructions.strip():
            body["system"] = [{"type": "text", "text": request.instructions}]
        opening = [self.name, self.host, body.get("system"), body.get("tools")]
        body["messages"], prefix = _messages(request, opening)
        if self.cache and request.turn is not None:  # Nothing ever follows a summary's request.
            # The turn before is marked too, since the API looks only a few blocks back for a hit.
            asked = [turn["content"] for turn in body["messages"] if turn["role"] == "user"]
            for blocks in filter(None, [body.get("system") or body.get("tools"), *asked[-2:]]):
                blocks[-1]["cache_control"] = {"type": "ephemeral"}
        return "/v1/messages", body, _Reply(prefix)


def _messages(request: Request, opening: object) -> tuple[list[Json], str]:
    """The turns, and a digest of all that the next reply follows.

    A thinking block is bound to what preceded it. After a compaction, or a change of model, tools
    or instructions, it could fail every later request, so it goes back only with the same digest.
    """
    turns: list[Json] = []
    prefix = hashlib.sha256(msgspec.json.encode(opening))
    for message in request.messages:
        role = "user"
        if isinstance(message, ModelMessage):
            role, blocks = "assistant", list(_spoken(message, prefix.hexdigest()))
        elif isinstance(message, ToolResult):
            result = {"tool_use_id": message.call_id, "content": _shown(message.parts)}
            blocks = [{"type": "tool_result", **result, "is_error": message.error is not None}]
        else:
            blocks = _shown(message.parts)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
        prefix.update(msgspec.json.encode(message))
    return turns, prefix.hexdigest()


def _spoken(message: ModelMessage, prefix: str) -> Iterator[Json]:
    for part in shared.said(message):
        if isinstance(part, Text):
            yield {"type": "text", "text": part.text}
        elif isinstance(part, ToolCall):
            arguments = json.loads(part.arguments)
            yield {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
        elif (data := part.data or {}).get("prefix") == prefix:
            if "redacted" in data:
                yield {"type": "redacted_thinking", "data": data["redacted"]}
            elif data["signature"]:
                yield {"type": "thinking", "thinking": part.text, "signature": data["signature"]}


def _shown(parts: Sequence[Content]) -> list[Json]:
    blocks: list[Json] = []
    for part in shared.sendable(parts):
        if isinstance(part, Text):
            blocks.append({"type": "text", "text": part.text})
        else:
            source = {"media_type": part.media_type, "data": shared.base64_of(part)}
            blocks.append({"type": "image", "source": {"type": "base64", **source}})
    return blocks


class _Reply(Reply):
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}
        self._counts: Json = {}
        self._stop = ""

    def take(self, event: Json) -> Iterator[Piece]:
        match event["type"]:
            case "message_start":
                yield from self._usage(event["message"].get("usage"))
            case "content_block_start":
                block = event["content_block"]
                self._blocks[event["index"]] = block, {name: [] for name in _DELTAS.values()}
                for name in _DELTAS.values():
                    yield from self._add(event["index"], name, block.get(name))
            case "content_block_delta" if name := _DELTAS.get(event["delta"]["type"], ""):
                yield from self._add(event["index"], name, event["delta"][name])
            case "message_delta":
                self._stop = event["delta"].get("stop_reason") or self._stop
                yield from self._usage(event.get("usage"))
            case "message_stop":
                if self._stop == "schema_enforcement_failed":
                    raise StreamError("the reply didn't fit its schema")
                self.over = ModelMessage(tuple(self._parts()), _STOPS.get(self._stop, "end"))

    def _add(self, index: int, name: str, text: str | None) -> Iterator[Piece]:
        if text := shared.text_of(text):
            self._blocks[index][1][name].append(text)
            if name in ("text", "thinking"):
                yield Text(text) if name == "text" else Reasoning(text)

    def _usage(self, counts: Json | None) -> Iterator[Usage]:
        if counts:
            self._counts |= {name: value for name, value in counts.items() if value is not None}
            read = shared.count(self._counts, "cache_read_input_tokens")
            written = shared.count(self._counts, "cache_creation_input_tokens")
            yield Usage(
                shared.count(self._counts, "input_tokens") + read + written,
                shared.count(self._counts, "output_tokens"),
                read,
                written,
                shared.count(self._counts, "output_tokens_details", "thinking_tokens"),
            )

    def _parts(self) -> Iterator[Part]:
        for block, pieces in self._blocks.values():
            text = {name: "".join(each) for name, each in pieces.items()}
            match block["type"]:
                case "text":
                    yield Text(text["text"])
                case "thinking":
                    data = {"prefix": self._prefix, "signature": text["signature"]}
                    yield Reasoning(text["thinking"], data)
                case "redacted_thinking":
                    yield Reasoning("", {"prefix": self._prefix, "redacted": block["data"]})
                case "tool_use":
                    arguments = text["partial_json"] or json.dumps(block.get("input", {}))
                    id, name = shared.text_of(block.get("id")), shared.text_of(block.get("name"))
                    yield ToolCall(id, name, arguments)
