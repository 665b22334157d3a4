"""Stores and reads the annotations that belong to pydantic. Only they import this module."""

import contextlib
import enum
import functools
import inspect
from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from harness.define.codec.shapes import Field, Shape, tags_of
from harness.define.codec.unset import leaving_out_unset

Node = dict[str, Any]
"""One node of pydantic's core schema."""

_BASE64 = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
_SCALARS: dict[str, type] = {
    **{cls.__name__.lower(): cls for cls in (bool, int, float, str, date, datetime, time, UUID)},
    "decimal": Decimal,
    "none": type(None),
}
_ITEMS = {"list": list, "set": set, "frozenset": frozenset}
_LIMITS = {"gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern"}
_LIMITS |= {"max_digits", "decimal_places", "version", "tz_constraint"}
# The keys of a node, and of a model's configuration, that can't change a well-typed value.
_HARMLESS = {"type", "ref", "metadata", "strict", "allow_inf_nan", "microseconds_precision"}
_HARMLESS |= {"schema", "items_schema", "keys_schema", "values_schema", "variadic_item_index"}
_HARMLESS |= {"default", "default_factory", "default_factory_takes_data", "expected", "choices"}
_HARMLESS |= {"cls", "members", "sub_type", "config", "root_model", "generic_origin", "frozen"}
_HARMLESS |= {"discriminator", "from_attributes", "schema_ref", "definitions"}
_HARMLESS |= {"title", "extra_fields_behavior", "loc_by_alias", "hide_input_in_errors"}
_HARMLESS |= {"validate_by_name", "validate_by_alias", "serialize_by_alias"}
# What can change a value as it is read, but has no say in how it is written.
_ALTERING = {"strip_whitespace", "to_lower", "to_upper"}
_ALTERING |= {f"str_{key}" for key in _ALTERING}
_VALIDATORS = ("function-before", "function-after", "function-wrap")
_NOT_SCHEMAS = ("metadata", "default", "config", "expected", "members")


class Model:
    """An annotation as pydantic understands it. Making one raises TypeError if it can't."""

    def __init__(self, annotation: Any) -> None:
        try:
            try:
                self.adapter = pydantic.TypeAdapter[Any](annotation, config=_BASE64)
            except pydantic.PydanticUserError as error:
                if error.code != "type-adapter-config-unused":
                    raise
                self.adapter = pydantic.TypeAdapter(annotation)
        except pydantic.PydanticUserError as error:
            raise TypeError(
                f"pydantic can't handle {annotation}: {error.message.partition('. ')[0]}"
            ) from error

    @property
    def is_defined(self) -> bool:
        """False while it refers to a class that has not been defined yet."""
        return self.adapter.rebuild(raise_errors=False) is not False

    @functools.cached_property
    def _root(self) -> Node:
        self.adapter.rebuild()
        return dict(self.adapter.core_schema)

    @functools.cached_property
    def _refs(self) -> dict[str, Node]:
        return {node["ref"]: node for node in _nodes(self._root) if "ref" in node}

    @functools.cached_property
    def _fields(self) -> list[tuple[Node, str, Node]]:
        """Each field at any depth, after its owner and its name."""
        return [(node, *pair) for node in _nodes(self._root) for pair in _fields_of(node).items()]

    @functools.cached_property
    def _reading(self) -> dict[str, bool]:
        """Empty if pydantic reads the aliases that it writes. Otherwise, names are stored."""
        configs = [node["config"] for node in _nodes(self._root) if "config" in node]
        if all(_reads_own_key(name, field) for _, name, field in self._fields) and all(
            config.get("validate_by_alias", True) for config in configs
        ):
            return {}
        clash = any(
            path[0] != name and path[0] in _fields_of(owner)
            for owner, name, field in self._fields
            for path in _paths(name, field)
        )
        return {"by_name": True, "by_alias": not clash}

    @functools.cached_property
    def written_keys(self) -> set[str]:
        """The aliases under which format 1 wrote fields."""
        return {f["serialization_alias"] for _, _, f in self._fields if "serialization_alias" in f}

    @functools.cached_property
    def _whole(self) -> Any:
        """A serializer that keeps excluded fields, which the program itself still needs."""
        if any(
            f.keys() & {"serialization_exclude", "serialization_exclude_if"}
            for *_, f in self._fields
        ):
            with contextlib.suppress(TypeError):  # An older pydantic can't make one.
                make: Any = pydantic_core.SchemaSerializer
                return make(_without_exclusions(self._root), _use_prebuilt=False)
        return self.adapter.serializer

    def write(self, value: Any, way: int) -> bytes:
        """The JSON of a value. A later `way` is for a value that an earlier one doesn't keep.

        The second leaves out excluded fields, and the third writes fields that were never set.
        """
        serializer = self.adapter.serializer if way == 1 else self._whole
        unset = {} if way == 2 else leaving_out_unset(value)
        return serializer.to_json(
            value, by_alias=not self._reading, round_trip=True, warnings=False, **unset
        )

    def show(self, value: Any) -> bytes:
        """The JSON of a value for outsiders, with computed fields and without excluded ones."""
        return self.adapter.dump_json(value, by_alias=True, warnings=False)

    def load(self, data: bytes) -> Any:
        """Read what `write` wrote."""
        return self.adapter.validator.validate_json(data, **self._reading)  # type: ignore[arg-type]

    def convert(self, data: Any, as_json: bytes | None, by_model: bool) -> Any:
        """Read input. A strict model takes dates and the like as text only from JSON."""
        if not self._reading.get("by_alias", True) and as_json is not None and not by_model:
            # This may be input, by alias, or what a client or a migration had stored, by name.
            raise ValueError(
                "one field's alias is another's name, so its keys have two meanings: "
                "use `alias=` in place of `validation_alias=`"
            )
        reading: Any = self._reading and {"by_name": True}
        if as_json is None:
            return self.adapter.validate_python(data, **reading)
        return self.adapter.validate_json(as_json, **reading)

    @staticmethod
    def complaint(error: Exception) -> tuple[str, str] | None:
        """What a validation error says, and the path that it names. It quotes no input."""
        if not isinstance(error, pydantic.ValidationError):
            return None
        found = [
            (each["msg"], "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in each["loc"]))
            for each in error.errors(include_url=False)[:5]
        ]
        if len(found) == 1:
            return found[0]
        return "; ".join(f"{path.lstrip('.')}: {text}" for text, path in found), ""

    @functools.cached_property
    def shape(self) -> Shape:
        """Its values' shape, which is opaque wherever a serializer has a say."""
        return self._shape(self._root, {})

    def _shape(self, node: Node, seen: dict[int, Shape]) -> Shape:
        kind = node["type"]
        if kind in _VALIDATORS and "serialization" not in node and "schema" in node:
            shape = self._shape(node["schema"], seen)
            shape.altered, shape.recursive = True, shape.recursive or "ref" in node
            return shape
        config = node.get("config", {})
        said = {key for key, value in (node | config).items() if value is not False} - _HARMLESS
        if said - _LIMITS - _ALTERING or config.get("extra_fields_behavior") == "allow":
            return Shape("opaque")
        if kind == "definition-ref":
            return self._shape(self._refs[node["schema_ref"]], seen)
        if kind in ("definitions", "default"):
            return self._shape(node["schema"], seen)
        if id(node) in seen:
            return seen[id(node)]
        shape = seen[id(node)] = Shape("opaque", cls=node.get("cls"), limited=bool(said))
        shape.altered = bool(said & _ALTERING)

        def fill(kind: Any, cls: Any, *members: Node | None) -> None:
            shape.kind, shape.cls = kind, cls
            shape.members = [self._shape(each or {"type": "any"}, seen) for each in members]

        if kind in _SCALARS or kind == "enum":
            fill("scalar", _SCALARS.get(kind, shape.cls))
        elif kind == "any":
            fill("any", None)
        elif kind == "literal" and not any(
            isinstance(v, enum.Enum | bytes) for v in node["expected"]
        ):
            shape.kind, shape.values = "literal", tuple(node["expected"])
        elif kind in _ITEMS:
            fill("items", _ITEMS[kind], node.get("items_schema"))
        elif kind == "tuple" and "variadic_item_index" not in node:
            fill("tuple", tuple, *node["items_schema"])
        elif kind == "tuple" and len(node["items_schema"]) == 1:
            fill("items", tuple, *node["items_schema"])
        elif kind == "dict":
            fill("dict", dict, node.get("keys_schema"), node.get("values_schema"))
        elif kind == "nullable":
            fill("union", None, {"type": "none"}, node["schema"])
        elif kind in ("union", "tagged-union"):
            fill("union", None, *_choices(node))
            if callable(node.get("discriminator")) or not _are_distinct(shape.members):
                shape.kind = "opaque"
        elif kind == "model" and node["schema"]["type"] == "model-fields":
            for name, field in node["schema"]["fields"].items():
                inner = self._shape(field["schema"], seen)
                key = name if self._reading else field.get("serialization_alias", name)
                required = field["schema"]["type"] != "default"
                shape.fields.append(Field(name, key, inner, required))
            fields = node["schema"]["fields"].values()
            if not any(key.startswith("serialization_ex") for field in fields for key in field):
                shape.kind = "record"
            # With both names and aliases in use, a field may be read from another's key.
            if len({f.key for f in shape.fields}) < len(shape.fields) or any(
                path[0] != f.key and path[0] in {each.key for each in shape.fields}
                for f in shape.fields
                for path in [[f.name], *_paths(f.name, node["schema"]["fields"][f.name])]
            ):
                shape.kind = "opaque"
        inside = [*shape.members, *(field.shape for field in shape.fields)]
        shape.recursive |= "ref" in node and any(shape in each.reach() for each in inside)
        return shape

    @functools.cached_property
    def tags(self) -> Shape:
        """A model as a record of its `Literal` fields, which is all that a union needs of it."""
        nodes = _nodes(self._refs.get(self._root.get("schema", {}).get("schema_ref"), self._root))
        model = next(node for node in nodes if node["type"] == "model")
        record = Shape("record", cls=model["cls"])
        for name, field in _fields_of(
            next(n for n in _nodes(model) if _fields_of(n) or n["type"] == "model-fields")
        ).items():
            inner = field["schema"].get("schema", field["schema"])
            if inner["type"] == "literal":
                key = name if self._reading else field.get("serialization_alias", name)
                record.fields.append(
                    Field(name, key, Shape("literal", values=tuple(inner["expected"])))
                )
        return record

    def may_mask(self) -> bool:
        """Whether some value would have a secret that is written as stars."""
        return any(map(_is_masked, _nodes(self._root, written_only=True)))

    def obstacle(self) -> str | None:
        """Why no value can come back, if none can."""
        return self._obstacle(self._root, "", set())

    def _obstacle(self, node: Node, where: str, seen: set[int]) -> str | None:
        kind = node["type"]
        if id(node) in seen:
            return None
        seen.add(id(node))
        if _is_masked(node):
            return f"pydantic masks the secret{where}: pass secrets through `deps`"
        if node.get("serialization", {}).get("function"):
            return None
        if kind in ("is-instance", "is-subclass", "callable", "generator"):
            what = node["cls"].__qualname__ if kind == "is-instance" else kind
            return f"JSON can't hold the {what}{where}: use plain data, or pass it through `deps`"
        cls = node.get("cls")
        if kind == "model" and cls and (cls is pydantic.BaseModel or inspect.isabstract(cls)):
            return f"{cls.__qualname__}{where} is abstract: declare a union of its subclasses"
        inner: list[tuple[Node, str]] = []
        if kind == "definition-ref":
            inner = [(self._refs[node["schema_ref"]], where)]
        elif kind in ("model", "dataclass", "typed-dict"):
            owner = getattr(node.get("cls"), "__qualname__", "")
            fields = _fields_of(node.get("schema", node))
            inner = [
                (f["schema"], f" in {owner}.{name}")
                for name, f in fields.items()
                if f.get("required", True)
            ]
        elif kind == "union" and (twins := self._twins(_choices(node))):
            return f"JSON can't tell {twins} apart{where}: give each a `Literal` field as a tag"
        elif kind in ("union", "tagged-union"):
            inner = [(each, where) for each in _choices(node) if each["type"] == "model"]
        elif (
            kind != "default"
            and kind != "nullable"
            and kind not in ("function-before", "function-wrap")
        ):
            keys = ("schema", "lax_schema", "json_schema", "items_schema", "values_schema")
            inner = [(node[key], where) for key in keys if isinstance(node.get(key), dict)]
        return next(filter(None, (self._obstacle(*each, seen) for each in inner)), None)

    def _twins(self, choices: list[Node]) -> str | None:
        """Two models of a union with the same fields, so that the second is never read."""
        known: dict[str, Any] = {}
        for node in choices:
            node = self._refs.get(node.get("schema_ref", ""), node)
            if node["type"] == "model" and node["schema"]["type"] == "model-fields":
                fields = repr((node["schema"]["fields"], node["config"] | {"title": ""}))
                if (first := known.setdefault(fields, node["cls"])) is not node["cls"]:
                    return f"{first.__qualname__} and {node['cls'].__qualname__}"
        return None


class _Describer(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}  # A validator decides what it takes, and a schema can't say.


def describe(
    models: list[Model], shown: bool, template: str
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The JSON Schema of each, and the definitions that they share."""
    mode: Any = "serialization" if shown else "validation"
    for model in models:
        model.adapter.rebuild()
    schemas, shared = pydantic.TypeAdapter.json_schemas(
        [(index, mode, model.adapter) for index, model in enumerate(models)],
        ref_template=template,
        schema_generator=_Describer,
    )
    return [schemas[index, mode] for index in range(len(models))], shared.get("$defs", {})


def read_parameter(hint: Any, default: Any) -> tuple[Any, Any, Any, str | None]:
    """The type, default, default factory and alias of a parameter that has a `Field`."""
    if default is inspect.Parameter.empty:
        field = FieldInfo.from_annotation(hint)
    else:
        field = FieldInfo.from_annotated_attribute(hint, default)
    said = ("description", "title", "examples", "discriminator", "json_schema_extra")
    rest = pydantic.Field(**{name: getattr(field, name) for name in said if getattr(field, name)})
    undefined = field.default is pydantic_core.PydanticUndefined
    return (
        Annotated[field.annotation, *field.metadata, rest],
        inspect.Parameter.empty if undefined else field.default,
        field.default_factory,
        field.validation_alias if isinstance(field.validation_alias, str) else None,
    )


def _is_masked(node: Node) -> bool:
    function = node.get("serialization", {}).get("function")
    own = getattr(function, "__module__", "") == "pydantic.types"
    return own and function.__name__.startswith("_serialize_secret")


def _nodes(schema: Any, *, written_only: bool = False) -> Iterator[Node]:
    if isinstance(schema, dict):
        is_node = isinstance(schema.get("type"), str)
        if is_node:
            yield schema
        if is_node and written_only and "serialization" in schema:
            return  # A serializer has the last word on all that is inside.
        schema = [each for key, each in schema.items() if not (is_node and key in _NOT_SCHEMAS)]
    if isinstance(schema, list | tuple):
        for each in schema:
            yield from _nodes(each, written_only=written_only)


def _without_exclusions(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_exclusions(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    is_node = isinstance(schema.get("type"), str)
    return {
        key: each if is_node and key in _NOT_SCHEMAS else _without_exclusions(each)
        for key, each in schema.items()
        if not (is_node and key.startswith("serialization_exclude"))
    }


def _fields_of(node: Node) -> dict[str, Node]:
    if node["type"] == "dataclass-args":
        return {field["name"]: field for field in node["fields"]}
    return node["fields"] if node["type"] in ("model-fields", "typed-dict") else {}


def _choices(node: Node) -> list[Node]:
    choices = node["choices"].values() if node["type"] == "tagged-union" else node["choices"]
    nodes = (each[0] if isinstance(each, tuple) else each for each in choices)
    return list({id(each): each for each in nodes}.values())


def _paths(name: str, field: Node) -> list[list[Any]]:
    """Where pydantic looks for a field, in order."""
    alias = field.get("validation_alias", name)
    if isinstance(alias, str):
        return [[alias]]
    return alias if isinstance(alias[0], list) else [alias]


def _reads_own_key(name: str, field: Node) -> bool:
    written = field.get("serialization_alias", name)
    # Format 1 has a dataclass's fields by name, whatever their aliases.
    by_name = field["type"] == "dataclass-field"
    return [written] in _paths(name, field) and not (by_name and written != name)


def _are_distinct(members: list[Shape]) -> bool:
    """Whether JSON always shows which member of a union a value is."""
    if all(each.kind == "record" for each in members):
        return tags_of(members) is not None
    plain = [each.cls for each in members if each.kind == "scalar"]
    return len(set(plain)) == len(members) and set(plain) <= {bool, int, float, str}
