"""Pydantic AI's messages as a transcript shows them. Its runs never read these back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai import messages as theirs

from harness.agent import Message, ModelMessage, Part, Reasoning, ToolCall, Usage, UserMessage
from harness.extend import storable
from harness_ext._frameworks.ledger import Exchange, Listed, text
from harness_ext._frameworks.run import Run


def words_of(content: str | Sequence[Any] | None) -> str:
    """A prompt, with a placeholder for each file."""
    parts = [content] if isinstance(content, str) else content or ()
    return "\n".join(each if isinstance(each, str) else f"[{each.kind}]" for each in parts)


def news(run: Run, request: theirs.ModelMessage) -> list[Message]:
    """The prompts and results in a request."""
    found: list[Message] = []
    for part in request.parts:
        match part:
            case theirs.UserPromptPart():
                found.append(UserMessage(text(words_of(part.content))))
            case theirs.ToolReturnPart():
                words, failed = (
                    part.model_response_str(wrap_if_error=False),
                    part.outcome != "success",
                )
                found.append(run.result(part.tool_call_id, part.tool_name, words, failed=failed))
            case theirs.RetryPromptPart(tool_name=str(name)):
                found.append(
                    run.result(part.tool_call_id, name, part.model_response(), failed=True)
                )
            case theirs.RetryPromptPart():
                found.append(UserMessage(text(part.model_response()), note=True))
    return found


def _parts(response: theirs.ModelResponse) -> Iterator[Part]:
    for part in response.parts:
        match part:
            case theirs.TextPart():
                yield from text(part.content)
            case theirs.ThinkingPart():
                yield Reasoning(text(part.content)[0].text)
            case theirs.BaseToolCallPart():
                arguments = storable(part.args_as_json_str())
                yield ToolCall(part.tool_call_id, part.tool_name, arguments)


def close(exchange: Exchange, response: theirs.ModelResponse) -> None:
    """Note a reply and its cost."""
    used, name = response.usage, response.model_name
    usage = Usage(
        used.input_tokens,
        used.output_tokens,
        used.cache_read_tokens,
        used.cache_write_tokens,
        used.details.get("reasoning_tokens", 0),
        math.ceil((used.cost or 0) * 10**9),
    )
    reply = ModelMessage(tuple(_parts(response)))
    if response.finish_reason in ("length", "content_filter"):
        reply = ModelMessage(
            reply.parts, "length" if response.finish_reason == "length" else "refusal"
        )
    exchange.close(reply, usage, Listed(name, response.provider_name) if name else None)
