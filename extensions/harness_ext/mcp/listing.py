"""A server's list of tools, without those that would spoil it for the rest."""

import functools
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from harness.extend import needs_extra

with needs_extra("mcp"):
    import anyio.to_thread
    import jsonschema  # type: ignore[import-untyped]
    import pydantic
    from mcp import Client, ConnectionClosedError, MCPError, types

log = logging.getLogger("harness.mcp")
_PAGES_MAX = 1000
_HOLDS_DATA = ("default", "const", "enum", "examples")
_HOLDS_NAMES = ("properties", "patternProperties", "$defs", "definitions")


async def list_tools(client: Client) -> list[types.Tool]:
    """Every page of the list, with each name once."""
    tools, cursor, seen = dict[str, types.Tool](), None, set[str | None]([None])
    for _ in range(_PAGES_MAX):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            # An empty cursor is a cursor, but some servers end with one, and then refuse it.
            no_tools = cursor is None and client.server_capabilities.tools is None
            if isinstance(error, ConnectionClosedError) or not (cursor == "" or no_tools):
                raise
            return [*tools.values()]
        for tool in page.tools:
            tools.setdefault(tool.name, tool)
        if (cursor := page.next_cursor) in seen:  # Others give their last one again and again.
            return [*tools.values()]
        seen.add(cursor)
    raise ValueError(f"its list of tools goes on for more than {_PAGES_MAX} pages")


async def drop_flawed_tools(
    server: str, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
) -> dict[str, Any]:
    """Middleware. The SDK refuses a page for one bad tool, and a model's provider a request."""
    result = await call_next(message)
    if message.method != "tools/list" or not isinstance(result.get("tools"), list):
        return result
    sift = functools.partial(_sound, server, result["tools"])
    return result | {"tools": await anyio.to_thread.run_sync(sift)}


def _sound(server: str, tools: list[Any]) -> list[Any]:
    kept = []
    for tool in tools:
        try:
            parsed = types.Tool.model_validate(tool, by_name=False)
            _check_schema(msgspec.json.encode(parsed.input_schema))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            flaw = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except jsonschema.SchemaError as error:
            flaw = f"its schema is wrong at {error.json_path}: {error.message}"
        except (ValueError, RecursionError) as error:
            flaw = str(error)
        else:
            # Results are not checked against it, so a flaw here needn't cost the tool.
            if parsed.output_schema and parsed.output_schema.get("type") != "object":
                tool = tool | {"outputSchema": {"type": "object"}}
            kept.append(tool | {"inputSchema": {"type": "object"} | parsed.input_schema})
            continue
        name = tool.get("name") if isinstance(tool, dict) else tool
        log.warning("left out the tool %.100r of the MCP server %s: %.300r", name, server, flaw)
    return kept


@functools.lru_cache(maxsize=4096)  # It is slow, and each new connection brings the same ones.
def _check_schema(text: bytes) -> None:
    schema = msgspec.json.decode(text)
    if schema.get("type", "object") != "object":
        raise ValueError("its arguments are not an object")
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("its `$schema` is not text")
    dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # Without formats, since patterns are JavaScript's, and Python can't compile them all.
    dialect.check_schema(schema, format_checker=None)
    for node in _subschemas(schema):
        followed = []
        while isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
            if reference in followed:
                raise ValueError(f"its schema defines {reference} as itself")
            followed.append(reference)
            node = _resolve(schema, reference)


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key not in _HOLDS_DATA:
                named = key in _HOLDS_NAMES and isinstance(value, dict)
                yield from _subschemas([*value.values()] if named else value)


def _resolve(schema: dict[str, Any], reference: str) -> Any:
    start, *path = unquote(reference).split("/")
    node: Any = schema
    try:
        if start != "#":
            return next(n for n in _subschemas(schema) if f"#{n.get('$anchor')}" == reference)
        for part in path:
            key = part.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError, StopIteration):
        raise ValueError(f"its schema refers to {reference}, which is not in it") from None
    return node
