"""Keeps a script's bytes from a tool that would take their Base64 for text."""

from typing import Any

from harness import BadValue
from harness.extend import needs_extra

with needs_extra("codemode"):
    from pydantic_monty import MontyClassProxy

Schema = dict[str, Any]
_BASE64_FORMATS = ("base64", "base64url", "byte")


def check_bytes(arguments: dict[str, Any], root: Schema) -> None:
    """Raise `BadValue` for bytes anywhere that the tool's schema doesn't ask for Base64."""
    waiting: list[tuple[Any, tuple[Any, ...]]] = [(v, (k,)) for k, v in arguments.items()]
    while waiting:
        value, path = waiting.pop()
        value = value.attributes if isinstance(value, MontyClassProxy) else value
        if isinstance(value, dict):
            if any(isinstance(key, bytes) for key in value):
                raise _refusal("a key of ", path)
            waiting += [(each, (*path, key)) for key, each in value.items()]
        elif isinstance(value, list | tuple | set | frozenset):
            waiting += [(each, (*path, index)) for index, each in enumerate(value)]
        elif isinstance(value, bytes) and not _takes_base64(root, path):
            raise _refusal("", path)


def _refusal(prefix: str, path: tuple[Any, ...]) -> BadValue:
    place = path[0] + "".join(f"[{step!r}]" for step in path[1:])
    return BadValue(f"{prefix}{place} is bytes, which it can't take: for text, use `.decode()`")


def _takes_base64(root: Schema, path: tuple[Any, ...]) -> bool:
    try:
        schemas = _choices([root], root)
        for step in path:
            schemas = _choices([_part(each, step) for each in schemas], root)
    except (AttributeError, TypeError):  # An MCP server's schema can hold anything.
        return False
    return any(
        each.get("contentEncoding") == "base64" or each.get("format") in _BASE64_FORMATS
        for each in schemas
    )


def _part(schema: Schema, step: Any) -> Any:
    if isinstance(step, int) and step in range(len(schema.get("prefixItems", ()))):
        return schema["prefixItems"][step]
    other = schema.get("items") or schema.get("additionalProperties")
    return schema.get("properties", {}).get(step, other)


def _choices(waiting: list[Any], root: Schema) -> list[Schema]:
    """These schemas, and all that they refer to or are made of."""
    named = root.get("$defs") or root.get("definitions", {})
    found: dict[int, Schema] = {}
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(named.get(schema.get("$ref", "").rpartition("/")[2]))
            waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    return [*found.values()]
