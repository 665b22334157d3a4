"""The Responses protocol, with nothing kept on the server: the journal has the conversation."""

from collections.abc import Iterator

from harness.agent import (
    Content,
    Document,
    Model,
    ModelMessage,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from harness_ext._models import usage
from harness_ext._models.events import (
    Json,
    Piece,
    Reply,
    arguments_of,
    data_of,
    other_fields,
    said,
    text_of,
)
from harness_ext._models.failures import failure_of
from harness_ext._models.finishes import stop_of
from harness_ext._models.media import url_of
from harness_ext.openai._chat import pdf_fields

_REASONING_FIELDS = ("type", "id", "summary", "content", "encrypted_content")


def body_of(request: Request, origin: str | None) -> Json:
    """The fields that hold the conversation."""
    items: list[Json] = []
    for message in request.messages:
        if isinstance(message, ModelMessage):
            items += _spoken(message, origin)
        elif isinstance(message, ToolResult):
            shown = [_shown(part) for part in message.parts]
            output = shown[0].get("text", shown) if len(shown) == 1 else shown
            result = {"call_id": message.call_id, "output": output}
            items.append({"type": "function_call_output", **result})
        else:
            items.append(
                {
                    "type": "message",
                    "role": "user",
                    "content": [_shown(part) for part in message.parts],
                }
            )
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
    if forced := request.force_tool:
        body["tool_choice"] = "required" if forced is True else {"type": "function", "name": forced}
    return body


def _shown(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Document):
        return {"type": "input_file", **pdf_fields(part)}
    return {"type": "input_image", "image_url": url_of(part), "detail": "auto"}


def _spoken(message: ModelMessage, origin: str | None) -> Iterator[Json]:
    phase: Json = {}
    for part in said(message):
        data = data_of(part, origin)
        if "phase" in data:  # Format 1 has it in a part of its own, before the text.
            phase = {"phase": data["phase"]}
        if isinstance(part, Text):
            yield {"type": "message", "role": "assistant", "content": part.text, **phase}
            phase = {}
        elif isinstance(part, ToolCall):
            call = {"call_id": part.id, "name": part.name, "arguments": part.arguments}
            yield {"type": "function_call", **call, **data.get("fields", {})}
        elif "item" in data:
            yield data["item"]


class ResponsesReply(Reply):
    """The reply is made of the finished items, or of the deltas if a server sends no such item."""

    def __init__(self, model: Model, origin: str) -> None:
        self._model, self._origin = model, origin
        self._items: list[Json] = []
        self._text: list[str] = []

    def events_of(self, whole: Json) -> list[Json]:
        texts = [
            {"type": "output_text.delta", "delta": each.get("text")}
            for item in whole["output"]
            if item["type"] == "message"
            for each in item["content"]
        ]
        return [*texts, {"type": "done", "response": whole}]

    def take(self, event: Json) -> Iterator[Piece]:
        match event["type"].removeprefix("response."):
            case "output_text.delta" | "refusal.delta":
                self._text.append(text_of(event["delta"]))
                yield Text(self._text[-1])
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                yield Reasoning(text_of(event["delta"]))
            case "output_item.done":
                self._items.append(event["item"])
            case "completed" | "incomplete" | "failed" | "cancelled" | "done" as ending:
                response = event["response"]
                if found := usage.reported(self._model, "responses", response):
                    yield found
                status = ending
                if ending in ("completed", "done"):
                    status = response.get("status") or ending
                if status == "failed" or response.get("error"):
                    raise failure_of(response.get("error") or "the response failed")
                if status == "incomplete":
                    status = (response.get("incomplete_details") or {}).get("reason") or "length"
                self._finish(response, status)

    def _finish(self, response: Json, reason: str) -> None:
        # An item that the limit cut off may be in the final event alone.
        output = response.get("output") or []
        items = self._items if len(self._items) >= len(output) else output
        kinds = [each["type"] for item in items for each in item.get("content") or ()]
        parts = [part for item in items for part in self._parts(item)]
        if self._text and not any(isinstance(part, Text) for part in parts):
            parts.append(Text("".join(self._text)))
        self.over = ModelMessage(tuple(parts), "refusal" if "refusal" in kinds else stop_of(reason))

    def _parts(self, item: Json) -> Iterator[Part]:
        content, origin = item.get("content") or (), {"origin": self._origin}
        match item["type"]:
            case "message":
                text = "".join(c.get("text") or c.get("refusal") or "" for c in content)
                yield Text(text, origin | {"phase": item["phase"]} if item.get("phase") else None)
            case "function_call":
                # With the item's id, the server would look for reasoning that it never stored.
                own = other_fields(item, "type", "id", "status", "call_id", "name", "arguments")
                id, name = text_of(item.get("call_id")), text_of(item.get("name"))
                data = {**origin, "fields": own} if own else None
                yield ToolCall(id, name, arguments_of(item.get("arguments")), data)
            case "reasoning":
                text = "\n\n".join(each["text"] for each in item.get("summary") or content)
                kept = {n: item[n] for n in _REASONING_FIELDS if item.get(n) is not None}
                # With only its id, the server would look for an item that it never stored.
                usable = item.get("encrypted_content") or content
                yield Reasoning(text, {**origin, "item": kept} if usable else None)
