"""The Responses protocol, with nothing kept on the server: the journal has the conversation."""

from collections.abc import Iterator, Sequence
from typing import Literal

from harness.agent import (
    Content,
    ModelMessage,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from harness_ext._http_model import (
    Json,
    Piece,
    Reply,
    StreamError,
    count,
    said,
    sendable,
    text_of,
    url_of,
)

_REASONING_FIELDS = ("type", "id", "summary", "content", "encrypted_content")


def body_of(request: Request, origin: str) -> Json:
    """The fields that hold the conversation."""
    items: list[Json] = []
    for message in request.messages:
        if isinstance(message, ModelMessage):
            items += _spoken(message, origin)
        elif isinstance(message, ToolResult):
            shown = _shown(message.parts)
            output = shown[0].get("text", shown) if len(shown) == 1 else shown
            result = {"call_id": message.call_id, "output": output}
            items.append({"type": "function_call_output", **result})
        else:
            items.append({"type": "message", "role": "user", "content": _shown(message.parts)})
    body: Json = {"input": items, "store": False}
    if request.instructions.strip():
        body["instructions"] = request.instructions
    if request.tools:
        # Strict mode would refuse a schema with an optional parameter.
        body["tools"] = [
            {"type": "function", "name": tool.name, "description": tool.description}
            | {"parameters": tool.schema, "strict": False}
            for tool in request.tools
        ]
    return body


def _shown(parts: Sequence[Content]) -> list[Json]:
    return [
        {"type": "input_text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "input_image", "image_url": url_of(part), "detail": "auto"}
        for part in sendable(parts)
    ]


def _spoken(message: ModelMessage, origin: str) -> Iterator[Json]:
    phase: Json = {}
    for part in said(message):
        if isinstance(part, Text):
            yield {"type": "message", "role": "assistant", "content": part.text, **phase}
            phase = {}
        elif isinstance(part, ToolCall):
            call = {"call_id": part.id, "name": part.name, "arguments": part.arguments}
            yield {"type": "function_call", **call}
        elif part.data and part.data.get("origin") == origin:
            if "phase" in part.data:
                phase = {"phase": part.data["phase"]}
            else:
                yield part.data["item"]


class ResponsesReply(Reply):
    """Deltas are only passed on. The reply is made of the finished items."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._items: list[Json] = []

    def take(self, event: Json) -> Iterator[Piece]:
        match event["type"].removeprefix("response."):
            case "output_text.delta" | "refusal.delta":
                yield Text(text_of(event["delta"]))
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                yield Reasoning(text_of(event["delta"]))
            case "output_item.done":
                self._items.append(event["item"])
            case "completed" | "incomplete" | "failed" as status:
                response = event["response"]
                if counts := response.get("usage"):
                    yield Usage(
                        count(counts, "input_tokens"),
                        count(counts, "output_tokens"),
                        count(counts, "input_tokens_details", "cached_tokens"),
                        count(counts, "input_tokens_details", "cache_write_tokens"),
                        count(counts, "output_tokens_details", "reasoning_tokens"),
                    )
                if status == "failed":
                    raise StreamError(response.get("error") or "the response failed")
                self._finish(response, status == "completed")

    def _finish(self, response: Json, completed: bool) -> None:
        # An item that the limit cut off may be in the final event alone.
        output = response.get("output") or []
        items = self._items if len(self._items) >= len(output) else output
        stop: Literal["end", "length", "refusal"] = "end" if completed else "length"
        kinds = [each["type"] for item in items for each in item.get("content") or ()]
        why = (response.get("incomplete_details") or {}).get("reason")
        if "refusal" in kinds or why == "content_filter":
            stop = "refusal"
        self.over = ModelMessage(tuple(p for item in items for p in self._parts(item)), stop)

    def _parts(self, item: Json) -> Iterator[Part]:
        content = item.get("content") or ()
        match item["type"]:
            case "message":
                if item.get("phase"):  # The API wants this label back, and `Text` has no room.
                    yield Reasoning("", {"origin": self._origin, "phase": item["phase"]})
                yield Text("".join(c.get("text") or c.get("refusal") or "" for c in content))
            case "function_call":
                yield ToolCall(
                    text_of(item.get("call_id")),
                    text_of(item.get("name")),
                    text_of(item.get("arguments")),
                )
            case "reasoning":
                text = "\n\n".join(each["text"] for each in item.get("summary") or content)
                kept = {n: item[n] for n in _REASONING_FIELDS if item.get(n) is not None}
                # With only its id, the server would look for an item that it never stored.
                usable = item.get("encrypted_content") or content
                yield Reasoning(text, {"origin": self._origin, "item": kept} if usable else None)
