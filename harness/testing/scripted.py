"""A model that follows a script, and is as strict about requests as a real provider."""

from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable
from typing import Any, TypeAlias

import attrs
import msgspec

from harness.agent.model import (
    Emit,
    Model,
    ModelError,
    ModelMessage,
    Part,
    Price,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from harness.define.task import Task, definition_of
from harness.define.tool import Call
from harness.define.values import codec_of

Piece: TypeAlias = (
    str | Part | Usage | Call[Any] | Task[Any] | Exception | Callable[[], Awaitable[object]]
)
Reply: TypeAlias = Piece | Sequence[Piece] | ModelMessage
Line: TypeAlias = Reply | Callable[[Request], Reply | Awaitable[Reply]]


class ScriptedModel(Model):
    """Gives a conversation's first reply from the first line, and so on, so reruns get the same.

    A line is text, work to call, a `Usage` to report, an exception to raise, a list of those, a
    whole `ModelMessage`, or a function from the request to any of these. If the last line is a
    function, it gives all later replies too. In a list, a function of no arguments is awaited,
    which holds the stream at that point. `requests` keeps what was asked.
    """

    def __init__(
        self,
        *lines: Line,
        summary: str = "A summary.",
        name: str = "scripted",
        price: Price | None = None,
        context_tokens: int | None = None,
    ) -> None:
        self.name, self.price, self.context_tokens = name, price, context_tokens
        self.lines, self.summary = lines, summary
        self.requests: list[Request] = []

    async def respond(self, request: Request, emit: Emit) -> ModelMessage:
        self.requests.append(request := attrs.evolve(request, messages=list(request.messages)))
        if flaw := flaw_in(request):
            raise ModelError(f"400 invalid request: {flaw}")
        reply: Any = self._line(request.turn)
        if callable(reply):
            reply = await made if isawaitable(made := reply(request)) else made
        whole = reply if isinstance(reply, ModelMessage) else None
        parts: list[Part] = []
        for piece in (
            whole.parts if whole else reply if isinstance(reply, list | tuple) else [reply]
        ):
            if isinstance(piece, Exception):
                raise piece
            if callable(piece):
                await piece()
                continue
            part = _part_of(piece, f"call-{request.turn}-{len(parts)}")
            if isinstance(part, Text | Reasoning | Usage):
                emit(part)
            if not isinstance(part, Usage):
                parts.append(part)
        return whole or ModelMessage(tuple(parts))

    def _line(self, turn: int | None) -> Line:
        if turn is None:
            return self.summary
        if turn < len(self.lines) or (self.lines and callable(self.lines[-1])):
            return self.lines[min(turn, len(self.lines) - 1)]
        raise ModelError(
            f"the script has {len(self.lines)} lines, and reply {turn + 1} is asked for"
        )


def _part_of(piece: Any, id: str) -> Part | Usage:
    if isinstance(piece, str):
        return Text(piece)
    if isinstance(piece, Task):
        definition = definition_of(piece)
        arguments, _ = definition.input.pack(piece, 2**62)
        return ToolCall(id, definition.name, bytes(arguments).decode())
    if isinstance(piece, Call):
        fields = {k: codec_of(type(v)).pack(v, 2**62)[0] for k, v in piece.args.items()}
        return ToolCall(id, piece.name, msgspec.json.encode(fields).decode())
    if not isinstance(piece, Text | Reasoning | ToolCall | Usage):
        raise TypeError(f"a script can't hold {piece!r}")
    return piece


def flaw_in(request: Request) -> str | None:
    """Why a provider would refuse this request, if one would."""
    messages = request.messages
    if not messages or not isinstance(messages[0], UserMessage):
        return "the first message must be the user's"
    if isinstance(request.force_tool, str) and request.force_tool not in [
        tool.name for tool in request.tools
    ]:
        return f"the forced tool {request.force_tool} isn't among the tools"
    if isinstance(messages[-1], ModelMessage):
        return "the last message must not be the model's"
    seen: set[str] = set()
    owed: list[str] = []
    for number, message in enumerate(messages):
        texts = [part.text for part in message.parts if isinstance(part, Text)]
        if not message.parts or not all(text.strip() for text in texts):
            return f"message {number} is empty, or has a blank text"
        if isinstance(message, ToolResult):
            if not owed or owed.pop(0) != message.call_id:
                return f"message {number} is a result for {message.call_id}, which is not awaited"
        elif owed:
            return f"the call {owed[0]} has no result before message {number}"
        for call in message.calls if isinstance(message, ModelMessage) else ():
            if not call.id or call.id in seen:
                return f"the call id {call.id!r} is empty or repeated"
            try:
                msgspec.json.decode(call.arguments, type=dict)
            except msgspec.DecodeError:
                return f"the arguments of {call.id} are not a JSON object"
            seen.add(call.id)
            owed.append(call.id)
    return f"the call {owed[0]} has no result" if owed else None
