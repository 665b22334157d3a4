"""One of a server's tools, as a tool of the harness."""

import base64
import hashlib
import re
from typing import Any

import msgspec

from harness import Context, Retry, Tool
from harness.agent import Image, Text
from harness.extend import Duration, needs_extra
from harness_ext.mcp.connection import Connection, ConnectionLost, ServerUnavailable

with needs_extra("mcp"):
    from mcp import types

Shown = str | list[Text | Image]
_NAME_CHARS_MAX = 64  # What every provider of models accepts.


class ToolError(Exception):
    """The server says that the call failed."""


def local_name(prefix: str, name: str) -> str:
    """A name that a model can call. It depends on no other tool, so a restart finds it again."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name)
    if len(name) <= _NAME_CHARS_MAX:
        return name
    return f"{name[: _NAME_CHARS_MAX - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class RemoteTool(Tool[..., Any]):
    """Its result is structured if the server declares an output schema, and `Shown` if not."""

    def __init__(
        self,
        connection: Connection,
        listed: types.Tool,
        *,
        name: str,
        safe: bool,
        read_only: bool,
        approval: bool,
        timeout: Duration | None,
    ) -> None:
        self.listed, self._connection = listed, connection
        self.result_schema = schema = listed.output_schema or {}
        # Servers wrap what isn't an object in one, as the protocol long required.
        fields = schema.get("properties")
        self._wraps = isinstance(fields, dict) and [*fields] == ["result"]
        if self._wraps and isinstance(inner := schema["properties"]["result"], dict):
            self.result_schema = {"$defs": schema.get("$defs"), **inner}
        # An unsafe call is sent again only if it is known never to have reached the server.
        again = (ServerUnavailable, ConnectionLost) if safe else (ServerUnavailable,)
        super().__init__(
            self._structured if listed.output_schema else self._unstructured,
            name=name,
            description=listed.description or listed.title or "",
            schema=listed.input_schema,
            replay="safe" if safe else "unsafe",
            retry=Retry(4, delay=0.25, factor=4, on=again),
            read_only=read_only,
            approval=approval,
            timeout=timeout,
        )

    async def _send(self, ctx: Context, args: dict[str, Any]) -> types.CallToolResult:
        result = await self._connection.call(ctx, self.listed.name, args)
        if result.is_error:
            parts = map(_part_of, result.content)
            raise ToolError("\n".join(part.text for part in parts if isinstance(part, Text)))
        return result

    async def _unstructured(self, ctx: Context, args: dict[str, Any]) -> Shown:
        return _shown(await self._send(ctx, args))

    async def _structured(self, ctx: Context, args: dict[str, Any]) -> Any:
        result = await self._send(ctx, args)
        if (value := result.structured_content) is None:
            return msgspec.to_builtins(_shown(result))
        if self._wraps and isinstance(value, dict) and [*value] == ["result"]:
            return value["result"]
        return value


def _shown(result: types.CallToolResult) -> Shown:
    if not result.content and result.structured_content is not None:
        return msgspec.json.encode(result.structured_content).decode()
    parts = [_part_of(block) for block in result.content]
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _part_of(block: types.ContentBlock) -> Text | Image:
    match block:
        case types.TextContent():
            return Text(block.text)
        case types.ImageContent():
            return Image(base64.b64decode(block.data), block.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return Text(text)
        case types.EmbeddedResource():
            return Text(f"[binary resource left out: {block.resource.uri}]")
        case types.ResourceLink():
            return Text(f"[resource {block.name}: {block.uri}]")
    return Text(f"[{block.type} left out]")
