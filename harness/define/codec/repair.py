"""Mends the arguments that a model wrote, where their JSON Schema leaves only one meaning."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

Schema = dict[str, Any]
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_COMBINING = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_SHAPING = frozenset({"type", "const", "enum", "properties", "items", "prefixItems"})
_NULL = {"type": "null"}
_WORDS = {"True": "true", "False": "false"}


def repair(value: Any, schema: Schema) -> Any:
    """`value` with text read as the JSON that was wanted, and no null that stands for a default.

    Whatever has no such reading is left as it is, for the type or the server to refuse.
    """
    if value is None and schema.get("type") == "object":
        return {}
    return value if _fits(value, schema, schema) else _repair(value, [schema], schema)


def _fits(value: Any, schema: Any, root: Schema) -> bool:
    """Whether there is plainly nothing to mend, as is usual. If in doubt, it says no."""
    if type(schema) is not dict:
        return False
    kind = _TYPES.get(type(value))
    if kind == "integer" or kind == "boolean":
        return True
    if not _COMBINING.isdisjoint(schema):
        if not _SHAPING.isdisjoint(schema) or len(combining := _COMBINING & schema.keys()) > 1:
            return False
        if "$ref" in combining:
            target = _target(schema["$ref"], root)
            return type(target) is dict and "type" in target and _fits(value, target, root)
        choices = schema.get("anyOf")
        if type(choices) is not list or len(choices) != 2 or choices[1] != _NULL:
            return False
        return value is None or _fits(value, choices[0], root)
    if kind is None or schema.get("type") != kind:
        return False
    if kind == "object":
        properties = _mapping(schema, "properties")
        for key, item in value.items():
            if not _fits(item, properties.get(key), root):
                return False
    elif kind == "array":
        items = None if "prefixItems" in schema else schema.get("items")
        for item in value:
            if not _fits(item, items, root):
                return False
    return True


def _repair(value: Any, schemas: list[Any], root: Schema) -> Any:
    """Mend a value that may follow any one of `schemas`."""
    if not isinstance(value, str | float | list | Mapping):
        return value
    options = _options(schemas, root)
    if isinstance(value, str) and not _admitting(value, options):
        try:
            parsed = _whole(msgspec.json.decode(_WORDS.get(value, value)), options)
        except (msgspec.DecodeError, UnicodeError):
            return value
        if not _admitting(parsed, options):
            return value
        value = parsed
    if isinstance(value, list):
        options = _admitting(value, options)
        return [
            _repair(item, [_item_schema(each, index) for each in options], root)
            for index, item in enumerate(value)
        ]
    if isinstance(value, Mapping) and type(value) is dict:
        return _repair_object(value, _admitting(value, options), root)
    return _whole(value, options)


def _repair_object(value: dict[Any, Any], options: list[Schema], root: Schema) -> dict[Any, Any]:
    options = [each for each in options if _has_tags(value, each, root)] or options
    mended = {}
    for key, item in value.items():
        declared = [each for each in options if key in _mapping(each, "properties")]
        schemas = [each["properties"][key] for each in declared] + [
            {} if "patternProperties" in each else each.get("additionalProperties", not declared)
            for each in options
            if key not in _mapping(each, "properties")
        ]
        optional = declared and not any(key in _listed(each, "required") for each in declared)
        if item is None and optional and not _admitting(None, _options(schemas, root)):
            continue
        mended[key] = _repair(item, schemas, root)
    return mended


def _has_tags(value: dict[Any, Any], option: Schema, root: Schema) -> bool:
    """Whether the value has no text that one of the option's constants rules out."""
    for key, schema in _mapping(option, "properties").items():
        if isinstance(tag := value.get(key), str):
            allowed = [_constants(each) for each in _options([schema], root)]
            if allowed and all(each is not None and tag not in each for each in allowed):
                return False
    return True


def _whole(value: Any, options: list[Schema]) -> Any:
    """3.0 as 3, where only an integer will do."""
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value) if not _admitting(value, options) and _admitting(0, options) else value
    return value


def _admitting(value: Any, options: list[Schema]) -> list[Schema]:
    """The options that take this kind of JSON value."""
    kind = _TYPES.get(type(value), "string")
    kinds = {kind, "number"} if kind == "integer" else {kind}
    return [each for each in options if (named := _kinds(each)) is None or kinds & named]


def _kinds(schema: Schema) -> set[Any] | None:
    if isinstance(named := schema.get("type"), str | list):
        return {named} if isinstance(named, str) else set(map(str, named))
    constants = _constants(schema)
    return None if constants is None else {_TYPES.get(type(each)) for each in constants}


def _constants(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else _listed(schema, "enum") or None


def _item_schema(schema: Schema, index: int) -> Any:
    first = _listed(schema, "prefixItems") or _listed(schema, "items")
    return first[index] if index < len(first) else _mapping(schema, "items")


def _options(schemas: list[Any], root: Schema) -> list[Schema]:
    seen: set[int] = set()
    return [option for each in schemas for option in _alternatives(each, root, seen)]


def _alternatives(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    """The plain schemas that one stands for. What can't be followed takes anything."""
    if not isinstance(schema, dict):
        yield from [{}] if schema is not False else []
        return
    if id(schema) in seen:
        return
    seen.add(id(schema))
    parts = [_target(schema["$ref"], root)] if "$ref" in schema else []
    parts += _listed(schema, "allOf")
    choices = _listed(schema, "anyOf") + _listed(schema, "oneOf")
    if schema.get("nullable") is True:  # OpenAPI's spelling, which servers pass on.
        yield {"type": "null"}
    if not parts and not choices:
        yield schema
        return
    groups = [[option for each in choices for option in _alternatives(each, root, seen)]]
    groups += [list(_alternatives(each, root, seen)) for each in parts]
    shared = schema
    for group in groups:
        if len(group) == 1:
            shared = _merged(shared, group[0])
    for option in next((group for group in groups if len(group) > 1), [{}]):
        yield _merged(shared, option)


def _merged(first: Schema, second: Schema) -> Schema:
    return (
        first
        | second
        | {
            "properties": _mapping(first, "properties") | _mapping(second, "properties"),
            "required": _listed(first, "required") + _listed(second, "required"),
        }
    )


def _target(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return {}
    for step in reference.split("/")[1:]:
        root = _mapping(root, step.replace("~1", "/").replace("~0", "~"))
    return root


def _mapping(schema: Schema, key: str) -> Schema:
    return found if isinstance(found := schema.get(key), dict) else {}


def _listed(schema: Schema, key: str) -> list[Any]:
    return found if isinstance(found := schema.get(key), list) else []
