"""Finds what a trip through JSON would change in a value."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from datetime import datetime, time
from decimal import Decimal
from typing import Any, Literal, cast, get_origin

import attrs
import msgspec

NESTING_MAX = 200
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_SQUARE = bytes.maketrans(b"{}", b"[]")
_MISSING = object()


def nests_too_deeply(data: bytes) -> bool:
    """Decoders recurse, so deep JSON that one stack can read may overflow another."""
    if data.count(b"[") + data.count(b"{") <= NESTING_MAX:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.translate(_SQUARE, _NOT_STRUCTURE).split(b'"')[::2])
    for _ in range(NESTING_MAX):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def parts(value: Any) -> Iterable[tuple[str, Any]] | None:
    """The members of a container, each with its step in a path. None for anything else."""
    if isinstance(value, list | tuple):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, msgspec.Struct):
        names: Iterable[str] = value.__struct_fields__
    elif attrs.has(type(value)):
        names = attrs.fields_dict(type(value))
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif hasattr(value, "__pydantic_private__"):
        names = [*vars(value), *(value.model_extra or ()), *(value.__pydantic_private__ or ())]
    else:
        return None
    return ((f".{name}", getattr(value, name, None)) for name in names)


def flaw(value: Any, path: str = "$") -> str | None:
    """The first member that JSON can't hold, whatever its declared type."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"`{path}` is {value}, which JSON can't hold"
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            return f"`{path}` has a lone surrogate: use bytes for text that isn't valid Unicode"
    for step, item in parts(value) or ():
        if found := flaw(item, path + step):
            return found
    return None


def path_of(value: Any, culprit: Any, path: str = "$") -> str | None:
    """Where `culprit` is inside `value`."""
    if value is culprit:
        return path
    for step, item in parts(value) or ():
        if found := path_of(item, culprit, path + step):
            return found
    return None


def difference(given: Any, read: Any, path: str = "$") -> str | None:
    """The first way in which `read`, which came back from JSON, is not `given`."""
    members = parts(given)
    alike = type(given) is type(read) or (isinstance(given, type(read)) and given == read)
    if members is not None and alike:
        others = dict(parts(read) or ())
        for step, item in members:
            other = others.get(step, _MISSING)
            if other is _MISSING:
                return f"the key of `{path}{step}` would not come back: declare the keys' type"
            if found := difference(item, other, path + step):
                return found
        return None
    zone = given.tzinfo if isinstance(given, datetime | time) else None
    if zone is not None and zone.utcoffset(None) is None:
        return f"`{path}` would lose its zone {zone}: convert it to UTC, and keep the zone's name"
    if alike and (isinstance(given, Decimal) or cast(Any, type(given)).__eq__ is object.__eq__):
        given, read = repr(given), repr(read)  # NaN is not equal to itself, nor such an object.
    if not (isinstance(given, Decimal) and given.is_nan()) and given == read:
        return None
    if alike:
        return f"`{path}` would come back with another value"
    return (
        f"`{path}` is a {type(given).__name__} and would come back as a {type(read).__name__}: "
        "declare its exact type"
    )


def unset_fields(value: Any) -> dict[Any, Any]:
    """What to leave out of a pydantic model's JSON, so that it still knows what was never set."""
    found: dict[Any, Any] = {}
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        found = {key: unset_fields(item) for key, item in items}
    elif hasattr(value, "model_fields_set") and not value.__pydantic_root_model__:
        for name, field in type(value).model_fields.items():
            item = getattr(value, name, None)
            # A factory may give something else next time, and a Literal may be a union's tag.
            plain = field.default_factory in (None, list, dict, set)
            unset = (
                name not in value.model_fields_set and get_origin(field.annotation) is not Literal
            )
            kept = not (unset and plain and item == field.get_default(call_default_factory=True))
            found[name] = unset_fields(item) if kept else True
    return {key: inner for key, inner in found.items() if inner}
