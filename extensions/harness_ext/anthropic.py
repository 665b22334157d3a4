"""Claude, or any server that speaks Anthropic's Messages API."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from typing import Unpack

import msgspec

from harness import DefinitionError
from harness.agent import (
    Content,
    Document,
    Model,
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
    from harness_ext._models import usage
    from harness_ext._models.adapter import encoded
    from harness_ext._models.events import (
        Json,
        Piece,
        Reply,
        arguments_of,
        data_of,
        decoded,
        other_fields,
        said,
        text_of,
    )
    from harness_ext._models.finishes import stop_of
    from harness_ext._models.http import OUTPUT_TOKENS_MAX, HttpModel, ModelOptions, Post
    from harness_ext._models.media import base64_of
    from harness_ext._models.plans import Quirk

__all__ = ["Anthropic"]

_THINKING_TOKENS_MIN = 1024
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

    maker = "anthropic"
    home_url = "https://api.anthropic.com"

    def __init__(self, model: str, *, cache: bool = True, **given: Unpack[ModelOptions]) -> None:
        super().__init__(model, **given)
        self.cache = cache
        self._origin = f"messages {self.host} {self.name}"
        self._thinking_tokens = usage.count(self.options, "thinking", "budget_tokens")
        if self._thinking_tokens >= (self.output_tokens_max or OUTPUT_TOKENS_MAX):
            raise DefinitionError(
                f"`budget_tokens` of {self!r} leaves no room for an answer: raise "
                f"`output_tokens_max` from {self.output_tokens_max}"
            )

    def _protocol_headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def _compose(self, request: Request, quirks: Collection[Quirk]) -> Post:
        tokens_max = request.output_tokens_max or OUTPUT_TOKENS_MAX
        body: Json = {**self.options, "max_tokens": tokens_max}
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
        body["messages"], prefix = self._turns(request, opening, Quirk.NO_REASONING not in quirks)
        if self._thinking_tokens:
            if tokens_max <= _THINKING_TOKENS_MIN or _began_unthinking(body["messages"]):
                del body["thinking"]
            elif self._thinking_tokens >= tokens_max:  # A budget is nearly used up.
                body["thinking"] = {**body["thinking"], "budget_tokens": tokens_max - 1}
        thinks = (body.get("thinking") or {}).get("type", "disabled") != "disabled"
        if (forced := request.force_tool) and not thinks:
            choice = {"type": "any"} if forced is True else {"type": "tool", "name": forced}
            body["tool_choice"] = other_fields(body.get("tool_choice", {}), "type", "name") | choice
        if self.cache and request.turn is not None:  # Nothing ever follows a summary's request.
            # The turn before is marked too, since the API looks only a few blocks back for a hit.
            asked = [turn["content"] for turn in body["messages"] if turn["role"] == "user"]
            for blocks in filter(None, [body.get("system") or body.get("tools"), *asked[-2:]]):
                # No mark may have a shorter life than a later one, such as that in `options`.
                blocks[-1]["cache_control"] = body.get("cache_control") or {"type": "ephemeral"}
        return Post("/v1/messages", body, _Reply(self, {"origin": self._origin, "prefix": prefix}))

    def _turns(self, request: Request, opening: object, thinking: bool) -> tuple[list[Json], str]:
        """The turns, and a digest of all that the next reply follows."""
        turns: list[Json] = []
        prefix = hashlib.sha256(encoded(opening))
        for message in request.messages:
            role = "user"
            if isinstance(message, ModelMessage):
                role = "assistant"
                blocks = list(self._spoken(message, prefix.hexdigest() if thinking else None))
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

    def _spoken(self, message: ModelMessage, prefix: str | None) -> Iterator[Json]:
        for part in said(message):
            if isinstance(part, Text):
                yield {"type": "text", "text": part.text}
            elif isinstance(part, ToolCall):
                call = {"id": part.id, "name": part.name, "input": decoded(part.arguments)}
                own = data_of(part, prefix and self._origin).get("fields", {})
                yield {"type": "tool_use", **call, **own}
            elif prefix and (data := part.data) and self._takes_back(data, message.model, prefix):
                if "redacted" in data:
                    yield {"type": "redacted_thinking", "data": data["redacted"]}
                else:
                    yield {
                        "type": "thinking",
                        "thinking": part.text,
                        "signature": data["signature"],
                    }

    def _takes_back(self, data: Json, model: str, prefix: str) -> bool:
        """Whether the server accepts a thinking block at this place.

        The newer Claude models bind a block to all that preceded it, and refuse it after a
        compaction or a change of tools or instructions. Those that take `budget_tokens` don't, and
        like other makers' models they need their thinking back.
        """
        # Format 1 stored no origin.
        mine = data["origin"] == self._origin if "origin" in data else model == self.name
        if not mine or "prefix" not in data:
            return False
        if not (data.get("signature") or data.get("redacted")):
            return "claude" not in self.name
        another_maker = self.provider is not None and "claude" not in self.name
        return data["prefix"] == prefix or bool(self._thinking_tokens) or another_maker


def _began_unthinking(turns: list[Json]) -> bool:
    """Whether a run of tool calls is under way that began without thinking, and so must go on."""
    index = len(turns) - 1
    while index >= 2 and turns[index]["content"][0]["type"] == "tool_result":
        index -= 2
    return index < len(turns) - 1 and "thinking" not in turns[index + 1]["content"][0]["type"]


def _shown(parts: Sequence[Content]) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, Text):
            blocks.append({"type": "text", "text": part.text})
            continue
        source = {"type": "base64", "media_type": part.media_type, "data": base64_of(part)}
        if isinstance(part, Document):
            title = {"title": part.name[:500]} if part.name else {}
            blocks.append({"type": "document", "source": source, **title})
        else:
            blocks.append({"type": "image", "source": source})
    return blocks


class _Reply(Reply):
    def __init__(self, model: Model, stamp: Json) -> None:
        self._model, self._stamp = model, stamp
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}
        self._counts: Json = {}
        self._served = self._stop = ""

    def events_of(self, whole: Json) -> list[Json]:
        return [
            {"type": "message_start", "message": whole},
            *(
                {"type": "content_block_start", "index": index, "content_block": block}
                for index, block in enumerate(whole["content"])
            ),
            {"type": "message_delta", "delta": whole},
            {"type": "message_stop"},
        ]

    def take(self, event: Json) -> Iterator[Piece]:
        match event["type"]:
            case "message_start":
                self._served = event["message"].get("model")
                yield from self._usage(event["message"].get("usage"))
            case "content_block_start":
                block = event["content_block"]
                self._blocks[event["index"]] = block, {name: [] for name in _DELTAS.values()}
                for name in _DELTAS.values():
                    yield from self._add(event["index"], name, block.get(name))
            case "content_block_delta" if name := _DELTAS.get(event["delta"]["type"], ""):
                yield from self._add(event["index"], name, event["delta"].get(name))
            case "message_delta":
                self._stop = text_of((event.get("delta") or {}).get("stop_reason")) or self._stop
                yield from self._usage(event.get("usage"))
            case "message_stop":
                self.over = ModelMessage(tuple(self._parts()), stop_of(self._stop))

    def _add(self, index: int, name: str, text: str | None) -> Iterator[Piece]:
        if text := text_of(text):
            self._blocks[index][1][name].append(text)
            if name in ("text", "thinking"):
                yield Text(text) if name == "text" else Reasoning(text)

    def _usage(self, counts: Json | None) -> Iterator[Usage]:
        if counts:
            # The last event may have null or 0 for what the first one gave.
            self._counts |= {name: value for name, value in counts.items() if value}
            reply = {"usage": self._counts, "model": self._served}
            if found := usage.reported(self._model, "anthropic", reply):
                yield found

    def _parts(self) -> Iterator[Part]:
        for block, pieces in self._blocks.values():
            text = {name: "".join(each) for name, each in pieces.items()}
            match block["type"]:
                case "text":
                    yield Text(text["text"])
                case "thinking":
                    yield Reasoning(
                        text["thinking"], self._stamp | {"signature": text["signature"]}
                    )
                case "redacted_thinking":
                    yield Reasoning("", self._stamp | {"redacted": block["data"]})
                case "tool_use":
                    arguments = text["partial_json"] or arguments_of(block.get("input") or {})
                    own = other_fields(block, "type", "id", "name", "input")
                    data = {"origin": self._stamp["origin"], "fields": own} if own else None
                    id, name = text_of(block.get("id")), text_of(block.get("name"))
                    yield ToolCall(id, name, arguments, data)
