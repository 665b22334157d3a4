"""Tools and their calls, as a server takes them."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from harness.agent import Message, ModelMessage, ToolCall, ToolResult, ToolSpec
from harness_ext._models.plans import LEFT_OUT_AT_REFUSALS
from harness_ext._models.schemas import Json, acceptable

_PARAMETER = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # Anthropic refuses any other name.
_COMMON_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # The only form that Mistral takes.
_PLAIN_DESCRIPTION_CHARS_MAX = 1024  # Azure's limit.


class Offer:
    """The tools of one request. One that was refused is made plain, and then left out."""

    def __init__(self, tools: Sequence[ToolSpec], refusals: Mapping[str, int]) -> None:
        self.specs: list[ToolSpec] = []
        self._aliases: dict[str, dict[str, str]] = {}
        for tool in tools:
            if (refused := refusals.get(tool.name, 0)) < LEFT_OUT_AT_REFUSALS:
                schema = acceptable(_text_of(tool.schema), bool(refused))
                about = tool.description[: _PLAIN_DESCRIPTION_CHARS_MAX if refused else None]
                self.specs.append(ToolSpec(tool.name, about, self._aliased(tool.name, schema)))

    def _aliased(self, tool: str, schema: Json) -> Json:
        aliases: dict[str, str] = {}
        for name in schema["properties"]:
            if not _PARAMETER.fullmatch(name):
                alias = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:54]
                if (
                    not alias.strip("_")
                    or alias in schema["properties"]
                    or alias in aliases.values()
                ):
                    alias += f"_{_digest(name)}"
                aliases[name] = alias
        if not aliases:
            return schema
        self._aliases[tool] = aliases
        properties = {
            aliases.get(name, name): each | {"title": name} if name in aliases else each
            for name, each in schema["properties"].items()
        }
        required = [aliases.get(name, name) for name in schema.get("required", ())]
        return schema | {"properties": properties, "required": required}

    def renamed(self, message: ModelMessage, *, for_server: bool) -> ModelMessage:
        """With the parameters' names that the server was given, or with the tools' own."""
        if not self._aliases:
            return message
        parts = list(message.parts)
        for index, part in enumerate(parts):
            if isinstance(part, ToolCall) and (names := self._aliases.get(part.name)):
                names = names if for_server else {alias: name for name, alias in names.items()}
                with suppress(ValueError, AttributeError, RecursionError):  # The agent reports it.
                    values = {names.get(k, k): v for k, v in json.loads(part.arguments).items()}
                    parts[index] = replace(part, arguments=json.dumps(values))
        return replace(message, parts=tuple(parts))


def with_ids(messages: Sequence[Message], model: str, *, short: bool) -> Iterator[Message]:
    """The messages, with the call ids that this model gave, or else with `short` ones.

    An id in a server's own form, such as Kimi's `functions.price:0`, means something to it. An
    ordinary one was only replaced for being a repeat, which some servers refuse.
    """
    ids: dict[str, str] = {}
    for message in messages:
        if isinstance(message, ModelMessage):
            ids, taken = {}, set()
            for call in message.calls:
                given = call.given_id if message.model == model else ""
                if short and not _SHORT_ID.fullmatch(call.id):
                    ids[call.id] = _digest(call.id)
                elif not short and given and given not in taken and not _COMMON_ID.fullmatch(given):
                    ids[call.id] = given
                    taken.add(given)
            if ids:
                parts = [
                    replace(part, id=ids.get(part.id, part.id))
                    if isinstance(part, ToolCall)
                    else part
                    for part in message.parts
                ]
                message = replace(message, parts=tuple(parts))
        elif isinstance(message, ToolResult) and message.call_id in ids:
            message = replace(message, call_id=ids[message.call_id])
        yield message


def _text_of(schema: Json) -> str:
    try:
        return msgspec.json.encode(schema, enc_hook=str).decode()
    except UnicodeError:  # A lone surrogate.
        return json.dumps(schema, default=str)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
