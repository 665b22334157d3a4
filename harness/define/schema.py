"""JSON Schemas in the shape that model providers and MCP clients accept."""

from typing import Any

import msgspec

_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}


def schema_of(annotation: Any) -> dict[str, Any]:
    """The JSON Schema of a type, with no `$ref` at its root and a `type` on each enum."""
    definitions: dict[str, Any] = {}

    def custom(cls: type) -> dict[str, Any]:
        if not hasattr(cls, "model_json_schema"):
            return {"type": "string"}
        model: dict[str, Any] = cls.model_json_schema()
        definitions.update(model.pop("$defs", {}))
        return model

    schema = msgspec.json.schema(annotation, schema_hook=custom)
    definitions.update(schema.pop("$defs", {}))
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        schema = dict(definitions[name])
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            del definitions[name]
    if definitions:
        schema["$defs"] = definitions
    _type_enums(schema)
    return schema


def _type_enums(node: Any) -> None:
    if isinstance(node, dict):
        if isinstance(values := node.get("enum"), list):
            kinds = {_JSON_TYPES.get(type(value)) for value in values}
            if len(kinds) == 1 and None not in kinds:
                node.setdefault("type", kinds.pop())
        node = [value for key, value in node.items() if key != "default"]
    if isinstance(node, list):
        for item in node:
            _type_enums(item)
