"""Names and attributes, after the GenAI semantic conventions. `content` adds what was said."""

from typing import Any

from harness.agent import Exchange, ModelMessage, Usage, conversation_of
from harness.extend import Definition
from harness.journal import Event, Record
from harness_ext.otel.content import as_json, of_messages, of_value

Attributes = dict[str, Any]
_FINISHES = {"end": "stop", "refusal": "content_filter", "cut_off": "error"}
# Those that the conventions spell otherwise than genai-prices or Pydantic AI.
_PROVIDERS = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gen_ai",
    "google-cloud": "gcp.vertex_ai",
    "google-gla": "gcp.gemini",
    "google-vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "moonshotai": "moonshot_ai",
    "x-ai": "x_ai",
    "xai": "x_ai",
}
TOKENS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read.input_tokens": "cache_read_tokens",
    "cache_write.input_tokens": "cache_write_tokens",
    "reasoning.output_tokens": "reasoning_tokens",
}
MILESTONES = (
    *("phase", "waiting", "retry", "signal", "abort", "held", "blocked", "recovered"),
    *("doubt", "settled", "reopened"),
)
# The others can quote an exception or a value.
_PLAIN_DETAILS = ("phase", "waiting", "abort", "held")


def of_start(record: Record) -> tuple[str, Attributes]:
    """The name of some work's span, and the attributes that are known before it has ended."""
    operation = str(record.kind)
    about: Attributes = {"harness.task.id": record.id}
    if conversation := record.kind == "task" and conversation_of(record):
        operation = about["gen_ai.operation.name"] = "invoke_agent"
        about |= {"gen_ai.agent.name": record.name, "gen_ai.conversation.id": conversation}
    elif record.kind == "tool":
        operation = about["gen_ai.operation.name"] = "execute_tool"
        about |= {
            "gen_ai.tool.name": record.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": record.id,
        }
    return operation if record.name == operation else f"{operation} {record.name}", about


def of_work(record: Record, shown_by: Definition | None) -> tuple[str, Attributes]:
    """The span of ended work. It has content only if there is a definition to read that with."""
    ending, (name, about) = record.ending, of_start(record)
    about |= {
        "harness.task.status": record.status,
        "harness.task.attempts": record.attempt,
        "harness.task.abort_reason": record.abort_reason,
        "harness.task.in_doubt": record.in_doubt or None,
        "error.type": ending and ending.code,
    }
    given, returned = "harness.task.input", "harness.task.result"
    if record.kind == "tool":
        given, returned = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"
    if shown_by is not None and record.has_code:
        # A hook may have changed a call's arguments, perhaps to take something out of them.
        changed = record.kind == "tool" and bytes(record.state) != b"null"
        about[given] = of_value(shown_by.input, record.state if changed else record.input)
        if ending and ending.status == "completed":
            about[returned] = of_value(shown_by.result, ending.value)
    return name, _present(about)


def of_event(event: Event, content: bool) -> Attributes | None:
    """The attributes of an event on its work's span, or None if it isn't worth one."""
    if event.kind not in MILESTONES:
        return None
    if content or event.kind in _PLAIN_DETAILS:
        return {"harness.detail": event.detail}
    return {"harness.detail": event.detail.partition(":")[0]} if event.kind == "recovered" else {}


def of_model(exchange: Exchange) -> Attributes:
    """What a request's span and its metrics share."""
    provider = exchange.model.provider or "unknown"
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": exchange.model.name,
    }


def of_request(exchange: Exchange) -> Attributes:
    """What is known of a model request before it is sent."""
    about = {
        "gen_ai.request.max_tokens": exchange.request.output_tokens_max,
        "gen_ai.agent.name": exchange.agent,
        "gen_ai.conversation.id": exchange.conversation,
    }
    return of_model(exchange) | _present(about)


def tokens_of(usage: Usage) -> dict[str, int]:
    """The counts that aren't zero, by the ends of their names."""
    return {name: count for name, field in TOKENS.items() if (count := getattr(usage, field))}


def of_reply(exchange: Exchange, reply: ModelMessage | None, content: bool) -> Attributes:
    """What is known once a request has ended, with or without a reply."""
    request, nanodollars = exchange.request, exchange.nanodollars
    about: Attributes = {f"gen_ai.usage.{k}": n for k, n in tokens_of(exchange.usage).items()}
    about["harness.cost.usd"] = None if nanodollars is None else nanodollars / 1e9
    if content:
        instructions = [{"type": "text", "content": request.instructions}]
        tools = [{"type": "function", "name": tool.name} for tool in request.tools]
        about["gen_ai.system_instructions"] = (
            as_json(instructions) if request.instructions else None
        )
        about["gen_ai.tool.definitions"] = as_json(tools) if tools else None
        about["gen_ai.input.messages"] = of_messages(request.messages)
    if isinstance(reply, ModelMessage):
        finish = _FINISHES.get(reply.stop, reply.stop)
        finish = "tool_call" if finish == "stop" and reply.calls else finish
        about["gen_ai.response.finish_reasons"] = [finish]
        about["gen_ai.output.messages"] = of_messages([reply]) if content else None
    return of_request(exchange) | _present(about)


def _present(about: Attributes) -> Attributes:
    return {key: value for key, value in about.items() if value is not None}
