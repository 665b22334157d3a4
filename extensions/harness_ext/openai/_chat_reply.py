"""Replies in the Chat Completions protocol, with the liberties that compatible servers take."""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import attrs

from harness.agent import Model, ModelMessage, Part, Reasoning, Text, ToolCall
from harness_ext._models import usage
from harness_ext._models.events import Json, Piece, Reply, arguments_of, other_fields, text_of
from harness_ext._models.failures import failure_of
from harness_ext._models.finishes import stop_of

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
# Signed or sealed reasoning: OpenRouter's, LiteLLM's, Google's, Copilot's and ByteDance's.
_BLOCK_FIELDS = ("reasoning_details", "thinking_blocks")
_SEALED_FIELDS = ("extra_content", "reasoning_opaque", "encrypted_content")
_UNUSUAL_FIELDS = frozenset({"refusal", *_REASONING_FIELDS, *_BLOCK_FIELDS, *_SEALED_FIELDS})
_CALL_FIELDS = frozenset({"index", "id", "type", "function"})
_FUNCTION_FIELDS = frozenset({"name", "arguments"})
_BLOCK_TEXTS = ("text", "summary", "thinking")


@attrs.define
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = attrs.field(factory=list)
    fields: Json = attrs.field(factory=dict)
    function: Json = attrs.field(factory=dict)

    def is_whole(self) -> bool:
        if not self.arguments or not self.arguments[-1].rstrip().endswith("}"):
            return False
        try:
            json.loads("".join(self.arguments))
        except ValueError:
            return False
        return True

    def goes_on_with(self, id: str, name: str, arguments: str) -> bool:
        """Whether a piece with this call's index is more of it.

        Some servers give all calls one index, and maybe no id. Others repeat the name in each
        piece, or make a new id for each.
        """
        if not name or not self.name:
            return True
        if id and self.id and id != self.id:
            return False
        if name != self.name:
            return not self.arguments and bool(id) and id == self.id
        return not (arguments.lstrip().startswith("{") and self.is_whole())


class ChatReply(Reply):
    """The reply is whole once a chunk has given a `finish_reason`."""

    def __init__(self, model: Model, origin: str) -> None:
        self._model, self._origin = model, origin
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_Call] = []
        self._by_index: dict[Any, _Call] = {}
        self._by_id: dict[str, _Call] = {}
        self._fields: Json = {}
        self._about: Json = {}
        self._field = self._finish = ""
        self._refused = False

    def events_of(self, whole: Json) -> list[Json]:
        for choice in whole["choices"]:
            for index, call in enumerate(choice["message"].get("tool_calls") or ()):
                call["index"] = index
        return [whole]

    def take(self, event: Json) -> Iterator[Piece]:
        for name in ("model", "service_tier"):
            if value := event.get(name):
                self._about[name] = value
        counts = event.get("usage") or (event.get("x_groq") or {}).get("usage")
        error = None
        for choice in event.get("choices") or ():
            # Some servers end a stream of deltas with the whole message once more.
            streamed = self._text or self._calls or self._reasoning
            yield from self._delta(choice.get("delta") or (not streamed and choice.get("message")))
            counts, error = counts or choice.get("usage"), choice.get("error")
            # A later "stop" doesn't make good an earlier end of another kind.
            if self._finish in ("", "stop", "tool_calls"):
                self._finish = text_of(choice.get("finish_reason")) or self._finish
        if counts and (
            found := usage.reported(self._model, "chat", self._about | {"usage": counts})
        ):
            yield found
        if error:
            raise failure_of(error)

    def _delta(self, delta: Any) -> Iterator[Piece]:
        if not delta:
            return
        if not _UNUSUAL_FIELDS.isdisjoint(delta):
            yield from self._unusual(delta)
        if isinstance(content := delta.get("content") or delta.get("refusal"), list):
            yield from self._chunks(content)
        elif content:
            yield self._say(text_of(content))
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)

    def _unusual(self, delta: Json) -> Iterator[Piece]:
        if field := next((n for n in _REASONING_FIELDS if _is_text(delta.get(n))), None):
            yield self._think(field, delta[field])
        self._refused |= bool(delta.get("refusal"))
        self._fields |= {name: delta[name] for name in _SEALED_FIELDS if delta.get(name)}
        for name in _BLOCK_FIELDS:
            for block in delta.get(name) or ():
                self._fields.setdefault(name, []).append(block)

    def _chunks(self, chunks: list[Json]) -> Iterator[Piece]:
        for chunk in chunks:
            thoughts = chunk.get("thinking") or ()
            for thought in [{"text": thoughts}] if isinstance(thoughts, str) else thoughts:
                yield self._think("content", text_of(thought.get("text")))
            if text := text_of(chunk.get("text")):
                yield self._say(text)

    def _say(self, text: str) -> Text:
        self._text.append(text)
        return Text(text)

    def _think(self, field: str, text: str) -> Reasoning:
        self._field = field
        self._reasoning.append(text)
        return Reasoning(text)

    def _add_to_call(self, piece: Json) -> None:
        function, index = piece.get("function") or {}, piece.get("index")
        id, name = text_of(piece.get("id")), text_of(function.get("name"))
        arguments = arguments_of(function.get("arguments"))
        call = self._by_index.get(index)
        if call and name and not (id or arguments) and call.is_whole():
            call = None  # The head of the next call, or the name once more: see `whole`.
        if not name:  # It can't begin a call, whatever its index.
            known = self._by_id.get(id)
            call = (known if index is None else call) or call or known
            if call is None and not id and self._calls:
                call = self._calls[-1]
        if call is None or not call.goes_on_with(id, name, arguments):
            self._calls.append(call := _Call())
        self._by_index[index] = call
        call.id = call.id or id
        call.name += name if name != call.name else ""
        if call.id:
            self._by_id[call.id] = call
        if arguments:
            if call.arguments == ["{}"]:  # A placeholder, from a gateway to Anthropic.
                call.arguments.clear()
            call.arguments.append(arguments)
        if not (_CALL_FIELDS.issuperset(piece) and _FUNCTION_FIELDS.issuperset(function)):
            call.fields |= other_fields(piece, *_CALL_FIELDS)
            call.function |= other_fields(function, *_FUNCTION_FIELDS)

    def whole(self) -> ModelMessage | None:
        if not self._finish:
            return None
        stop = "refusal" if self._refused else stop_of(self._finish)
        parts: list[Part] = []
        fields = {n: _joined(v) if n in _BLOCK_FIELDS else v for n, v in self._fields.items()}
        if self._reasoning or fields:
            parts.append(
                Reasoning("".join(self._reasoning), self._data(field=self._field, fields=fields))
            )
        if self._text:
            parts.append(Text("".join(self._text)))
        for before, call in pairwise([_Call(), *self._calls]):
            if call.name == before.name and not (call.id or call.arguments):
                continue
            data = self._data(fields=call.fields, function=call.function)
            parts.append(ToolCall(call.id, call.name, "".join(call.arguments), data))
        return ModelMessage(tuple(parts), stop)

    def _data(self, **kept: object) -> Json | None:
        return {"origin": self._origin, **found} if (found := other_fields(kept)) else None


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _joined(pieces: list[Any]) -> list[Json]:
    """Blocks of reasoning from their pieces. A signature is of a whole block, and ends it."""
    blocks: list[tuple[Json, dict[str, list[str]]]] = []
    for piece in (each for each in pieces if isinstance(each, dict)):
        last = blocks[-1][0] if blocks else None
        if (
            last is None
            or last.get("signature")
            or "data" in piece
            or any(piece.get(name) != last.get(name) for name in ("type", "index"))
        ):
            blocks.append((dict(piece), {}))
        block, texts = blocks[-1]
        block |= other_fields(piece)
        for name in _BLOCK_TEXTS:
            if _is_text(piece.get(name)):
                texts.setdefault(name, []).append(piece[name])
    return [block | {n: "".join(each) for n, each in texts.items()} for block, texts in blocks]
