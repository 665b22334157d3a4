"""A model's tool calls: checking what it wrote, and telling it what came of them."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from harness.agent.model import (
    Content,
    ModelMessage,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from harness.define.definition import Definition
from harness.define.errors import BadValue
from harness.define.outcome import Outcome
from harness.define.redaction import redact
from harness.define.values import json_to_read, storable

# What every provider accepts.
TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
ANSWER = "final_answer"
_LEFT_OUT = re.compile(r"\n\[([\d,]{1,20}) characters left out\]\n")
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_QUOTED_CHARS_MAX = 500
_UNKNOWN = "The call had begun, so its effect is unknown. Check before you repeat it."
_OUTPUT_CHARS_MAX = 4000
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def clip(text: str, chars_max: int) -> str:
    """`text`, without its middle if it is too long."""
    if len(text) <= chars_max:
        return text
    half = chars_max // 2
    cut = len(text) - 2 * half
    # What is clipped a second time still says how much of the first text is missing.
    earlier = _LEFT_OUT.finditer(text, half, half + cut)
    missing = cut + sum(int("0" + each[1].replace(",", "")) - len(each[0]) for each in earlier)
    return f"{text[:half]}\n[{missing:,} characters left out]\n{text[half + cut :]}"


def mend(
    reply: ModelMessage, model: str, taken: Collection[str]
) -> tuple[ModelMessage, dict[str, dict[str, Any] | str]]:
    """A reply that any provider takes back, and for each call its arguments or what is wrong."""
    parts: list[Part] = []
    arguments: dict[str, dict[str, Any] | str] = {}
    for part in reply.parts:
        if isinstance(part, Text):
            if part.text.strip():
                parts.append(replace(part, text=storable(part.text)))
        elif isinstance(part, Reasoning):
            parts.append(Reasoning(storable(part.text), part.data))
        elif reply.stop != "refusal":  # What a model wrote before it refused is not to be acted on.
            id, number = part.id, len(taken) + len(arguments)
            while id in taken or id in arguments or not _CALL_ID.fullmatch(id):
                id = f"call_{(number := number + 1)}"
            text = _as_object(storable(part.arguments).strip())
            cut_off = reply.stop != "end" and part is reply.parts[-1]
            arguments[id] = found = _arguments(text, cut_off)
            name = part.name if TOOL_NAME.fullmatch(part.name) else "invalid_name"
            text = "{}" if isinstance(found, str) else text
            given_id = "" if id == part.id else storable(part.id)
            parts.append(ToolCall(id, name, text, part.data, given_id))
    return ModelMessage(tuple(parts), reply.stop, model), arguments


def _as_object(text: str) -> str:
    """Models also send nothing or null for no arguments, and their JSON inside a string."""
    if text.startswith('"'):
        with suppress(msgspec.DecodeError):
            text = storable(msgspec.json.decode(text, type=str)).strip()
    return "{}" if text in ("", "null") else text


def _arguments(text: str, cut_off: bool) -> dict[str, Any] | str:
    if cut_off:
        return "your reply was cut off before this call was complete. Make it again, shorter"
    try:
        return _decode_object(text)
    except (msgspec.DecodeError, RecursionError) as error:
        return f"its arguments are not a JSON object ({error}): {clip(text, _QUOTED_CHARS_MAX)}"


def plain_result(call: ToolCall, text: str, error: str | None = None) -> ToolResult:
    """A result in the harness's own words."""
    return ToolResult((Text(text),), call.id, call.name, error)


def refusal(call: ToolCall, code: str, why: str) -> ToolResult:
    """The result of a call that was never started."""
    return plain_result(call, f"Error: the call was not run: {why}", code)


def result_of(
    call: ToolCall, outcome: Outcome[Any], chars_max: int, definition: Definition | None = None
) -> ToolResult:
    """What the model is told of a call that has ended. `definition` is that of its tool."""
    value = outcome.value
    parts: list[Content]
    if outcome.status != "completed":
        parts = [Text(_failure(outcome))]
    elif isinstance(value, str):
        parts = [Text(value)]
    elif isinstance(value, Content):
        parts = [value]
    elif contents := _contents(value):
        parts = contents
    elif value is None:
        parts = [Text(outcome.output)]
    else:
        parts = [Text(json_to_read(value))]
    shown: list[Content] = []
    for part in parts:
        if not isinstance(part, Text):
            shown.append(part)
        elif part.text.strip():
            shown.append(Text(storable(clip(part.text, chars_max))))
    shown = shown or [Text("Done, with no output.")]
    if outcome.arguments is not None:
        given = clip(
            redact(json_to_read(_readable(outcome.arguments, definition))), _OUTPUT_CHARS_MAX
        )
        shown.insert(0, Text(f"[Your arguments were changed. The call was made with {given}.]\n"))
    return ToolResult(tuple(shown), call.id, call.name, outcome.code, outcome.id)


def _readable(arguments: dict[str, Any], definition: Definition | None) -> Any:
    """As their types show them, since what is stored also has the fields that those exclude."""
    try:
        return arguments if definition is None else definition.input.convert(arguments)
    except BadValue:
        return list(arguments)


def _contents(value: Any) -> list[Content]:
    """The parts that a list consists of, if it does. Without a declared type they are dicts."""
    if not isinstance(value, list | tuple):
        return []
    if all(isinstance(each, Content) for each in value):
        return list(value)
    try:
        parts = msgspec.convert(value, list[Content])
    except msgspec.ValidationError:
        return []
    return parts if msgspec.to_builtins(parts) == value else []  # Or other keys would be lost.


def _failure(outcome: Outcome[Any]) -> str:
    lines = [f"Error ({outcome.code}): {outcome.message}"]
    if not (outcome.began or outcome.in_doubt):
        lines.append("The call was not run.")
    elif (outcome.in_doubt or outcome.code != "error") and _UNKNOWN not in outcome.message:
        lines.append(_UNKNOWN)
    if outcome.output:
        lines.append(f"Its output so far:\n{clip(outcome.output, _OUTPUT_CHARS_MAX)}")
    return "\n".join(lines)
