"""Reads an annotation once, as a graph of shapes that the rest of this package works from."""

import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections import abc
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin
from uuid import UUID

import attrs
import msgspec

from harness.define.handle import Handle

Kind = Literal[
    "any",  # Plain JSON data.
    "scalar",  # A `cls` without members.
    "literal",  # One of `values`.
    "items",  # A `cls` with any number of its one member.
    "tuple",
    "dict",  # The members are its keys and its values.
    "record",  # A `cls` with `fields`.
    "union",
    "noted",  # Its one member, under an alias or with `metas` and `text`.
    "pydantic",  # Stored, read and described by pydantic.
    "opaque",  # Known only by trying a value.
]

SCALARS = (types.NoneType, bool, int, float, str, bytes, bytearray, Decimal, UUID)
SCALARS += (datetime, date, time, timedelta)  # type: ignore[assignment]
_SEQUENCES = (list, abc.Sequence, abc.MutableSequence, abc.Collection)
_ITEMS: dict[Any, type] = dict.fromkeys(_SEQUENCES, list) | {frozenset: frozenset}
_ITEMS |= dict.fromkeys((set, abc.Set, abc.MutableSet), set)
_WRAPPERS = (typing.Final, typing.Required, typing.NotRequired)
_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "tz")


@attrs.define(eq=False)
class Field:
    """A field of a record. `key` is its name in JSON."""

    name: str
    key: str
    shape: "Shape"
    required: bool = True
    default: Any = msgspec.NODEFAULT
    factory: Any = msgspec.NODEFAULT

    @property
    def has_default(self) -> bool:
        """Whether `default` is a value."""
        return self.default is not msgspec.NODEFAULT and self.default is not msgspec.UNSET


@attrs.define(eq=False, repr=False)
class Shape:
    """What an annotation says about its values."""

    kind: Kind
    annotation: Any = None
    cls: Any = None
    members: list["Shape"] = attrs.Factory(list)
    fields: list[Field] = attrs.Factory(list)
    values: tuple[Any, ...] = ()
    metas: tuple[msgspec.Meta, ...] = ()
    text: str | None = None
    limited: bool = False
    """Whether reading may refuse a value of the right type."""
    altered: bool = False  # Reading runs a validator, which may change the value.
    recursive: bool = False

    def reach(self) -> Iterator["Shape"]:
        """This shape and every shape inside it, once each."""
        seen, stack = {self}, [self]
        while stack:
            yield (shape := stack.pop())
            inner = (*shape.members, *(field.shape for field in shape.fields))
            stack += [each for each in dict.fromkeys(inner) if each not in seen]
            seen.update(inner)

    @property
    def bare(self) -> "Shape":
        """The shape under any aliases and notes."""
        return self.members[0].bare if self.kind == "noted" else self

    @property
    def name(self) -> str:
        """The type, for messages."""
        return getattr(self.cls, "__qualname__", None) or str(self.annotation)


def shape_of(annotation: Any) -> Shape:
    """The shape of an annotation. Raises TypeError or NameError if it can't be read."""
    return _Reader().read(annotation)


def is_struct(cls: Any) -> bool:
    """Whether `cls` is a class of Structs."""
    return isinstance(cls, msgspec.StructMeta)


def is_typed_dict(cls: Any) -> bool:
    """Whether `cls` is a TypedDict, of `typing` or of `typing_extensions`."""
    return hasattr(cls, "__required_keys__")


def is_field_info(note: Any) -> bool:
    """Whether `note` is what pydantic's `Field(...)` returns."""
    return any(
        _package(cls) == "pydantic" and cls.__name__ == "FieldInfo" for cls in type(note).__mro__
    )


def hints_of_class(annotation: Any) -> dict[str, Any]:
    """The annotations of a class's fields, with the arguments of its generics filled in."""
    cls = get_origin(annotation) or annotation
    hints = typing.get_type_hints(cls, include_extras=True)
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
    for base in reversed(vars(cls).get("__orig_bases__", cls.__bases__)):
        if isinstance(get_origin(base) or base, type):
            inherited = hints_of_class(base)
            own = () if is_typed_dict(cls) else inspect.get_annotations(cls)
            generic = [name for name, hint in hints.items() if _variables(hint) and name not in own]
            hints |= {name: inherited[name] for name in generic if name in inherited}
    return {name: _filled(hint, given) for name, hint in hints.items()}


def _variables(hint: Any) -> Any:
    if isinstance(hint, TypeVar):
        return (hint,)
    if generic := getattr(hint, "__pydantic_generic_metadata__", None):
        return generic["parameters"]
    return getattr(hint, "__parameters__", ()) if get_origin(hint) else ()


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    filled = tuple(given.get(each, each) for each in _variables(hint))
    if not (given and filled):
        return hint
    return filled[0] if isinstance(hint, TypeVar) else hint[filled]


def _value_of_alias(alias: Any) -> Any:
    holder = type("Holder", (), {"__annotations__": {"value": alias.__value__}})
    names = {each.__name__: each for each in (alias, *alias.__type_params__)}
    scope = getattr(sys.modules.get(alias.__module__), "__dict__", {})
    return typing.get_type_hints(holder, names, scope, include_extras=True)["value"]


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_pydantic_class(cls: Any) -> bool:
    if not isinstance(cls, type):
        return False
    if hasattr(cls, "__is_pydantic_dataclass__") or hasattr(cls, "__pydantic_validator__"):
        # Format 1 has a dataclass's bytes as base64, which pydantic would misread.
        return not dataclasses.is_dataclass(cls) or "'bytes'" not in str(
            vars(cls).get("__pydantic_core_schema__")
        )
    return hasattr(cls, "__get_pydantic_core_schema__") or _package(cls) == "pydantic_core"


def _is_pydantic_note(note: Any) -> bool:
    """Whether only pydantic can honour this metadata of an `Annotated`."""
    if is_field_info(note):
        return bool(note.metadata or note.discriminator or note.examples or note.json_schema_extra)
    packages = {_package(cls) for cls in type(note).__mro__}
    return hasattr(note, "__get_pydantic_core_schema__") or not packages.isdisjoint(
        ("pydantic", "annotated_types")
    )


def _needs_msgspec(shape: Shape) -> bool:
    if shape.kind == "record":
        return not dataclasses.is_dataclass(shape.cls)
    own = (
        shape.kind == "scalar"
        and shape.cls not in SCALARS
        and not issubclass(shape.cls, enum.Enum | PurePath)
    )
    return own or bool(shape.metas)


class _Reader:
    def __init__(self) -> None:
        self._named: dict[Any, Shape] = {}
        self._open: set[Shape] = set()

    def read(self, annotation: Any) -> Shape:
        annotation = types.NoneType if annotation is None else annotation
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if annotation is Any or annotation is object:
            return Shape("any", annotation)
        if isinstance(annotation, TypeVar):
            return self.read(annotation.__bound__ or Any)
        if hasattr(annotation, "__supertype__"):
            return self.read(annotation.__supertype__)
        if origin in _WRAPPERS or getattr(origin, "_name", None) == "ReadOnly":
            return self.read(args[0] if args else Any)
        if origin is Annotated:
            return self._annotated(annotation, args[0], args[1:])
        if origin is Literal:
            return Shape("literal", annotation, values=args)
        if origin is typing.Union or origin is types.UnionType:
            return self._union(annotation, args)
        if origin is tuple and annotation not in (tuple, typing.Tuple) and ... not in args:  # noqa: UP006
            return Shape("tuple", annotation, tuple, [self.read(each) for each in args])
        if origin is tuple or origin in _ITEMS:
            item = self.read(args[0] if args else Any)
            if origin is list and item.kind == "pydantic":
                return Shape("pydantic", annotation, list)
            return Shape("items", annotation, _ITEMS.get(origin, tuple), [item])
        if origin in (dict, abc.Mapping, abc.MutableMapping):
            key, item = (self.read(each) for each in args or (Any, Any))
            if origin is dict and (
                key.bare.kind == "pydantic" or (key.cls is str and item.kind == "pydantic")
            ):
                return Shape("pydantic", annotation, dict)
            return Shape("dict", annotation, dict, [key, item])
        if _is_pydantic_class(origin) and not is_struct(origin):
            return Shape("pydantic", annotation, origin)
        if origin in SCALARS or origin in (Handle, msgspec.UnsetType, msgspec.Raw):
            return Shape("scalar", annotation, origin)
        if isinstance(origin, type) and issubclass(origin, enum.Enum | PurePath | str):
            return Shape("scalar", annotation, origin)
        return self._by_name(annotation, origin, args)

    def _annotated(self, annotation: Any, inner: Any, notes: tuple[Any, ...]) -> Shape:
        metas = tuple(each for each in notes if isinstance(each, msgspec.Meta))
        limited = any(getattr(meta, name) is not None for meta in metas for name in _LIMITS)
        texts = [
            each if isinstance(each, str) else getattr(each, "description", None)
            for each in notes
            if isinstance(each, str) or is_field_info(each)
        ]
        text = next(filter(None, reversed(texts)), None)
        if not any(map(_is_pydantic_note, notes)):
            member = self.read(inner)
        elif limited:
            raise TypeError(
                f"{annotation} has constraints of msgspec and of pydantic: use one kind"
            )
        else:
            member = Shape("pydantic", annotation, get_origin(inner) or inner)
        return Shape("noted", annotation, None, [member], metas=metas, text=text, limited=limited)

    def _union(self, annotation: Any, args: tuple[Any, ...]) -> Shape:
        union = Shape("union", annotation)
        for member in map(self.read, args):
            nested = member.bare.kind == "union" and not member.limited
            union.members += member.bare.members if nested else [member]
        if any(each.bare.kind == "any" for each in union.members):
            return Shape("any", Any)
        if any(each.bare.kind == "pydantic" for each in union.members) and not any(
            _needs_msgspec(each) or each in self._open for each in union.reach()
        ):
            return Shape("pydantic", annotation)
        return union

    def _by_name(self, annotation: Any, origin: Any, args: tuple[Any, ...]) -> Shape:
        """A record or an alias, either of which may contain itself."""
        if known := self._named.get(annotation):
            known.recursive |= known in self._open
            return known
        shape = self._named[annotation] = Shape("record", annotation, origin)
        self._open.add(shape)
        if type(origin).__name__ == "TypeAliasType":
            given = dict(zip(origin.__type_params__, args, strict=False))
            shape.members = [self.read(_filled(_value_of_alias(origin), given))]
            shape.kind, shape.cls = "noted", None
            if shape.bare.kind == "pydantic":  # Only through the alias can pydantic follow a cycle.
                shape.bare.annotation = annotation
        elif (listed := _fields_of(annotation, origin)) is None:
            shape.kind = "opaque"
        else:
            hints = hints_of_class(annotation)
            for name, key, *rest in listed:
                shape.fields.append(Field(name, key, self.read(hints.get(name, Any)), *rest))
        self._open.remove(shape)
        return shape


def _fields_of(annotation: Any, cls: Any) -> list[tuple[Any, ...]] | None:
    """Each field as the arguments of `Field`, less its shape. None if `cls` is no record."""
    found: list[tuple[str, str, Any, Any]]
    missing: Any = msgspec.NODEFAULT
    if not isinstance(cls, type):
        return None
    if is_typed_dict(cls):
        typed: Any = cls
        required = set(typed.__required_keys__)
        # Under postponed annotations, the class itself can't see these marks.
        for name, hint in hints_of_class(annotation).items():
            if get_origin(hint) in (typing.Required, typing.NotRequired):
                (required.add if get_origin(hint) is typing.Required else required.discard)(name)
        return [(name, name, name in required) for name in typed.__annotations__]
    if is_struct(cls):
        fields = msgspec.structs.fields(cls)
        found = [(f.name, f.encode_name, f.default, f.default_factory) for f in fields]
    elif dataclasses.is_dataclass(cls):
        missing = dataclasses.MISSING
        found = [(f.name, f.name, f.default, f.default_factory) for f in dataclasses.fields(cls)]
    elif attrs.has(cls):
        missing = attrs.NOTHING
        found = [
            (f.name, f.name, missing, f.default.factory)
            if hasattr(f.default, "factory")
            else (f.name, f.name, f.default, missing)
            for f in attrs.fields(cls)
        ]
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        defaults = cls._field_defaults  # type: ignore[attr-defined]
        found = [(name, name, defaults.get(name, missing), missing) for name in cls._fields]
    else:
        return None
    return [
        (
            name,
            key,
            all(each is missing for each in both),
            *(msgspec.NODEFAULT if each is missing else each for each in both),
        )
        for name, key, *both in found
    ]


def tags_of(records: list[Shape]) -> tuple[str, dict[Any, Shape]] | None:
    """The key whose value tells these records apart, and the record that each value stands for."""
    offers = []
    for record in records:
        offer = {f.key: f.shape.bare.values for f in record.fields if f.shape.bare.values}
        if is_struct(record.cls) and (config := record.cls.__struct_config__).tag_field:
            offer = {config.tag_field: (config.tag,)}
        offers.append(offer)
    for key in offers[0]:
        if all(key in offer for offer in offers):
            pairs = [
                (getattr(value, "value", value), record)
                for record, offer in zip(records, offers, strict=True)
                for value in offer[key]
            ]
            if len(table := dict(pairs)) == len(pairs):
                return key, table
    return None
