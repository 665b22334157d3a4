"""Names and attributes, after the GenAI semantic conventions. `content` adds what was said."""

from collections.abc import Iterable
from typing import Any

import msgspec

from harness.agent import (
    Document,
    Exchange,
    Image,
    Message,
    ModelMessage,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    conversation_of,
)
from harness.journal import Event, Record

Attributes = dict[str, Any]
_FINISHES = {"end": "stop", "refusal": "content_filter"}
MILESTONES = ("phase", "waiting", "retry", "signal", "abort", "held", "blocked", "recovered")
# The others can quote an exception or a value.
_PLAIN_DETAILS = ("phase", "waiting", "abort", "held")


def of_work(record: Record, content: bool) -> tuple[str, Attributes]:
    """The span of ended work."""
    ending = record.ending
    about: Attributes = {
        "harness.task.id": record.id,
        "harness.task.status": record.status,
        "harness.task.attempts": record.attempt,
        "harness.task.abort_reason": record.abort_reason,
        "error.type": ending and ending.code,
    }
    operation, given, returned = str(record.kind), "harness.task.input", "harness.task.result"
    if conversation := record.kind == "task" and conversation_of(record):
        operation = about["gen_ai.operation.name"] = "invoke_agent"
        about |= {"gen_ai.agent.name": record.name, "gen_ai.conversation.id": conversation}
    elif record.kind == "tool":
        operation = about["gen_ai.operation.name"] = "execute_tool"
        given, returned = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"
        about |= {
            "gen_ai.tool.name": record.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": record.id,
        }
    if content and record.has_code:
        # A hook may have changed a call's arguments, perhaps to take something out of them.
        changed = record.kind == "tool" and bytes(record.state) != b"null"
        about[given] = bytes(record.state if changed else record.input).decode()
        if ending and ending.status == "completed":
            about[returned] = bytes(ending.value).decode()
    name = operation if record.name == operation else f"{operation} {record.name}"
    return name, _present(about)


def of_event(event: Event, content: bool) -> Attributes | None:
    """The attributes of an event on its work's span, or None if it isn't worth one."""
    if event.kind not in MILESTONES:
        return None
    if content or event.kind in _PLAIN_DETAILS:
        return {"harness.detail": event.detail}
    return {"harness.detail": event.detail.partition(":")[0]} if event.kind == "recovered" else {}


def of_request(exchange: Exchange) -> Attributes:
    """What is known of a model request before it is sent."""
    about = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": exchange.model.provider or "unknown",
        "gen_ai.request.model": exchange.model.name,
        "gen_ai.request.max_tokens": exchange.request.output_tokens_max,
        "gen_ai.agent.name": exchange.agent,
        "gen_ai.conversation.id": exchange.conversation,
    }
    return _present(about)


def of_reply(exchange: Exchange, reply: ModelMessage | None, content: bool) -> Attributes:
    """What is known once a request has ended, with or without a reply."""
    usage, request, nanodollars = exchange.usage, exchange.request, exchange.nanodollars
    about: Attributes = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "harness.cost.usd": None if nanodollars is None else nanodollars / 1e9,
    }
    if content:
        instructions = [Text(request.instructions)] if request.instructions else []
        about["gen_ai.system_instructions"] = _json(map(_part, instructions))
        about["gen_ai.input.messages"] = _json(map(_message, request.messages))
    if reply is not None:
        finish = _FINISHES.get(reply.stop, reply.stop)
        finish = "tool_call" if finish == "stop" and reply.calls else finish
        about["gen_ai.response.finish_reasons"] = [finish]
        if content:
            about["gen_ai.output.messages"] = _json([_message(reply) | {"finish_reason": finish}])
    return of_request(exchange) | _present(about)


def _present(about: Attributes) -> Attributes:
    return {key: value for key, value in about.items() if value is not None}


def _json(items: Iterable[object]) -> str:
    return msgspec.json.encode(list(items)).decode()


def _message(message: Message) -> Attributes:
    if isinstance(message, ToolResult):
        part = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [part]}
    role = "assistant" if isinstance(message, ModelMessage) else "user"
    return {"role": role, "parts": [_part(part) for part in message.parts]}


def _part(part: Text | Image | Document | Reasoning | ToolCall) -> Attributes:
    match part:
        case ToolCall():
            try:
                arguments = msgspec.json.decode(part.arguments)
            except (msgspec.DecodeError, RecursionError):
                arguments = part.arguments
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": arguments}
        case Image():  # Its bytes would be sent again with every later request.
            return {"type": "image", "mime_type": part.media_type}
        case Document():
            return {"type": "document", "mime_type": part.media_type}
    return {"type": "text" if isinstance(part, Text) else "reasoning", "content": part.text}
