"""The SDK's items as a transcript shows them. Its runs never read these back."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from harness.agent import Message, ModelMessage, Part, Reasoning, ToolCall, Usage, UserMessage
from harness_ext._frameworks.ledger import Exchange, text
from harness_ext._models.usage import count
from harness_ext.openai_agents._run import AgentRun

Json = dict[str, Any]


def _words(content: Any) -> str:
    if not isinstance(content, list):
        return str(content)
    return "\n".join(
        part.get("text") or part.get("refusal") or f"[{part.get('type')}]" for part in content
    )


def _is_new(item: Json) -> bool:
    return item.get("role") == "user" or str(item.get("type")).endswith("_output")


def news(run: AgentRun, items: list[Json]) -> list[Message]:
    """The prompts and results that follow the model's last words."""
    found: list[Message] = []
    for item in reversed([*takewhile(_is_new, reversed(items))]):
        if item.get("role") == "user":
            found.append(UserMessage(text(_words(item["content"]))))
        else:
            name = run.names.get(id := item.get("call_id", "")) or item["type"]
            found.append(run.result(id, name, _words(item.get("output"))))
    return found


def _parts(output: list[Json]) -> Iterator[Part]:
    for item in output:
        if item.get("type") == "message":
            yield from text(_words(item["content"]))
        elif item.get("type") == "reasoning":
            yield Reasoning(text(_words(item.get("summary") or item.get("content") or []))[0].text)
        else:
            id, name = item.get("call_id") or item.get("id"), item.get("name") or item.get("type")
            yield ToolCall(str(id), str(name), item.get("arguments") or "{}")


def close(exchange: Exchange, reply: Json) -> None:
    """Note a reply and its cost."""
    used = reply.get("usage")
    usage = Usage(
        count(used, "input_tokens"),
        count(used, "output_tokens"),
        count(used, "input_tokens_details", "cached_tokens"),
        count(used, "input_tokens_details", "cache_write_tokens"),
        count(used, "output_tokens_details", "reasoning_tokens"),
    )
    exchange.close(ModelMessage(tuple(_parts(reply.get("output", [])))), usage)
