"""JSON Schemas in the shape that model providers and MCP clients accept."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from harness.define.codec.forms import SHOWN, encode
from harness.define.codec.mixed import Forms, is_array
from harness.define.codec.shapes import Field, Shape, is_struct, shape_of

Schema = dict[str, Any]
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}
_DATA = ("default", "examples", "const", "enum")
_BY_NAME = ("properties", "patternProperties", "$defs")


def schema_of(annotation: Any, *, shown: bool = False) -> Schema:
    """The JSON Schema of a type, with no `$ref` at its root and a `type` on each enum.

    It describes input, or with `shown` what `Codec.show` gives.
    """
    return _Builder(shown).build(shape_of(annotation))


class _Builder:
    """Outlines a type, and has each library fill in all of its own parts at once.

    That lets a library tell apart its classes of one name. Until the end, a definition's name
    starts with its maker's, which keeps those of different makers apart.
    """

    def __init__(self, shown: bool) -> None:
        self._shown, self._forms = shown, Forms()
        self._definitions: dict[str, Schema] = {}
        self._named: dict[Shape, str] = {}
        self._for_msgspec: list[tuple[Any, Schema]] = []
        self._for_pydantic: list[tuple[Shape, Schema]] = []

    def build(self, shape: Shape) -> Schema:
        root = self._outline(shape)
        parts, named = msgspec.json.schema_components(
            [annotation for annotation, _ in self._for_msgspec],
            schema_hook=lambda cls: {"type": "string"} if cls is not object else {"title": "Any"},
            ref_template="msgspec/{name}",
        )
        self._definitions |= {f"msgspec/{name}": each for name, each in named.items()}
        for (_, hole), part in zip(self._for_msgspec, parts, strict=True):
            hole.update(part | hole)
        if self._for_pydantic:
            from harness.define.codec.models import describe

            models = [self._forms.model(each) for each, _ in self._for_pydantic]
            described, named = describe(models, self._shown, "pydantic/{model}")
            self._definitions |= {f"pydantic/{name}": each for name, each in named.items()}
            for (_, hole), part in zip(self._for_pydantic, described, strict=True):
                hole.update(self._inlined(part) | hole)
        return self._finish(self._inlined(root))

    def _inlined(self, schema: Schema) -> Schema:
        rest = {key: each for key, each in schema.items() if key != "$ref"}
        return copy.deepcopy(self._definitions.get(schema.get("$ref", ""), {})) | rest

    def _finish(self, root: Schema) -> Schema:
        """Name the definitions that are used, and put them under `$defs`."""
        names: dict[str, str] = {}
        used: dict[str, Schema] = {}
        waiting = [root]

        def final(reference: str) -> str:
            if reference not in self._definitions:
                return reference
            if reference not in names:
                stem = reference.rpartition("/")[2]
                candidates = (f"{stem}{n}" if n > 1 else stem for n in itertools.count(1))
                names[reference] = name = next(each for each in candidates if each not in used)
                used[name] = self._definitions[reference]
                waiting.append(used[name])
            return f"#/$defs/{names[reference]}"

        while waiting:
            for node in list(_subschemas(waiting.pop())):
                if isinstance(node.get("$ref"), str):
                    node["$ref"] = final(node["$ref"])
                if isinstance(mapping := node.get("discriminator", {}).get("mapping"), dict):
                    mapping.update({k: final(v) for k, v in mapping.items() if isinstance(v, str)})
                kinds = {_JSON_TYPES.get(type(value)) for value in node.get("enum", ())}
                if len(kinds) == 1 and None not in kinds:
                    node.setdefault("type", kinds.pop())
        return root | {"$defs": used} if used else root

    def _outline(self, shape: Shape) -> Schema:
        """A schema with holes, which are filled in place."""
        schema: Schema = {}
        members = shape.members
        if self._suits_msgspec(shape):
            self._for_msgspec.append((shape.annotation, schema))
        elif shape.kind == "pydantic":
            self._for_pydantic.append((shape, schema))
        elif shape.kind == "record" or shape.recursive:
            schema["$ref"] = self._define(shape)
        elif shape.kind == "noted":
            schema = self._noted(shape)
        elif shape.kind == "union":
            schema["anyOf"] = [self._outline(each) for each in members]
            if tags := self._forms.tags(shape):
                for member, option in zip(members, schema["anyOf"], strict=True):
                    if member in tags[1].values() and member.bare.kind == "record":
                        option["required"] = [tags[0]]
        elif shape.kind == "literal":
            schema["enum"] = [getattr(each, "value", each) for each in shape.values]
        elif shape.kind == "dict":
            schema = {"type": "object", "additionalProperties": self._outline(members[1])}
        elif shape.kind == "items":
            schema = {"type": "array", "items": self._outline(members[0])}
        else:
            schema = _array([self._outline(each) for each in members], len(members))
        return schema

    def _suits_msgspec(self, shape: Shape) -> bool:
        """It passes over text in `Annotated`, and fails on a default such as a path."""
        shapes = list(shape.reach())
        defaults = [field.default for each in shapes for field in each.fields if field.has_default]
        try:
            msgspec.to_builtins(defaults)
        except TypeError:
            return False
        return self._forms.of(shape).is_native and not any(each.text for each in shapes)

    def _noted(self, shape: Shape) -> Schema:
        inner = shape.members[0]
        if shape.metas and self._suits_msgspec(inner):
            self._for_msgspec.append((shape.annotation, schema := {}))
        else:
            schema = self._outline(inner)
            if shape.metas:
                like = (dict if shape.bare.cls is dict else list) if shape.limited else Any
                said = msgspec.json.schema(Annotated[like, *shape.metas])
                schema.update({key: each for key, each in said.items() if key != "type"})
        if shape.text:
            schema["description"] = shape.text
        return schema

    def _define(self, shape: Shape) -> str:
        if shape not in self._named:
            name = (shape.cls or shape.annotation).__name__
            reference = self._named[shape] = f"own/{len(self._named)}/{name}"
            is_alias = shape.kind == "noted"
            self._definitions[reference] = self._noted(shape) if is_alias else self._record(shape)
        return self._named[shape]

    def _record(self, shape: Shape) -> Schema:
        cls = shape.cls
        schema: Schema = {"title": cls.__name__}
        # A dataclass without a docstring is given its signature for one.
        if (text := vars(cls).get("__doc__")) and not text.startswith(f"{cls.__name__}("):
            schema["description"] = inspect.cleandoc(text)
        properties = {field.key: self._property(field) for field in shape.fields}
        required = [field.key for field in shape.fields if field.required]
        config = cls.__struct_config__ if is_struct(cls) else None
        if config and config.tag_field:
            properties = {config.tag_field: {"enum": [config.tag]}, **properties}
            required.insert(0, config.tag_field)
        if is_array(shape):
            return schema | _array(list(properties.values()), len(required))
        schema |= {"type": "object", "properties": properties, "required": required}
        if config and config.forbid_unknown_fields:
            schema["additionalProperties"] = False
        return schema

    def _property(self, field: Field) -> Schema:
        schema = self._outline(field.shape)
        is_empty = field.factory in (list, dict, set)
        if is_empty or field.has_default:
            default = field.factory() if is_empty else field.default
            with contextlib.suppress(TypeError):
                written = self._forms.of(field.shape).write(default, SHOWN)
                schema["default"] = msgspec.json.decode(encode(written))
        return schema


def _array(items: list[Schema], least: int) -> Schema:
    return {"type": "array", "prefixItems": items, "minItems": least, "maxItems": len(items)}


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key, each in schema.items():
            if key not in _DATA:
                yield from _subschemas(list(each.values()) if key in _BY_NAME else each)
