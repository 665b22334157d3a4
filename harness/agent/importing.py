"""Checks the messages that a host adds to a conversation, so that any provider takes them."""

import uuid
from collections.abc import Iterable

from msgspec.structs import replace

from harness.agent.calls import mend
from harness.agent.history import note, user_message
from harness.agent.model import Content, Message, ModelMessage, Part, ToolCall, ToolResult
from harness.define.errors import BadValue


def checked(given: Iterable[object]) -> tuple[Message, ...]:
    """The messages, with text as notes, and call ids that the conversation can't have already."""
    messages: list[Message] = []
    owed: list[tuple[str, ToolCall]] = []  # Each call that lacks a result, by the id that it had.
    for number, each in enumerate(given, 1):
        message = note(each) if isinstance(each, str) else each
        kinds = Part if isinstance(message, ModelMessage) else Content
        if not isinstance(message, Message) or not all(isinstance(p, kinds) for p in message.parts):
            raise BadValue(
                f"message {number} is {each!r:.100}: add text, or a UserMessage, ModelMessage or "
                "ToolResult with a tuple of parts such as `(Text('Hello'),)`"
            )
        if owed and not isinstance(message, ToolResult):
            raise BadValue(f"the call {owed[0][0]!r} needs a result before message {number}")
        if isinstance(message, ModelMessage):
            ids = [call.id for call in message.calls]
            message = _with_new_ids(message, number)
            owed = list(zip(ids, message.calls, strict=True))
        else:
            message = replace(message, parts=user_message(message.parts).parts)
        if isinstance(message, ToolResult):
            if not owed or owed[0][0] != message.call_id:
                raise BadValue(
                    f"message {number} must be the result of the next call that has none"
                )
            message = replace(message, call_id=owed.pop(0)[1].id, task=None)
        if not message.parts:
            raise BadValue(f"message {number} is blank, and no model takes that: leave it out")
        messages.append(message)
    if owed or not messages:
        raise BadValue(
            f"the call {owed[0][0]!r} needs a result" if owed else "give a message to add"
        )
    return tuple(messages)


def _with_new_ids(reply: ModelMessage, number: int) -> ModelMessage:
    parts = tuple(
        replace(part, id=f"call_{uuid.uuid4().hex[:24]}") if isinstance(part, ToolCall) else part
        for part in reply.parts
    )
    mended, arguments = mend(ModelMessage(parts), reply.model, ())
    for flaw in arguments.values():
        if isinstance(flaw, str):
            raise BadValue(f"message {number} has a call, but {flaw}")
    return mended
