"""Leaves a pydantic model's unset fields out of its JSON, so that it still knows them as unset."""

import enum
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from harness.define.exactness import difference
from harness.define.shapes import SCALARS

_SCALARS = frozenset(SCALARS)
_CONTAINERS = (list, dict, tuple, set, frozenset, typing.Union, types.UnionType)
_KEPT = object()


def leaving_out_unset(value: Any) -> dict[str, Any]:
    """The options of pydantic's serializer that leave out what reading will put back."""
    kept: list[bool] = []
    tree = _unset(value, kept)
    if not tree:
        return {}
    return {"exclude": tree} if kept else {"exclude_unset": True}


def _unset(value: Any, kept: list[bool]) -> dict[Any, Any]:
    """The tree of fields to exclude. `kept` grows if an unset field has to be written."""
    cls: Any = type(value)
    found: dict[Any, Any] = {}
    if cls is list or cls is tuple or cls is dict:
        if all(map(_is_inert, set(map(type, value.values() if cls is dict else value)))):
            return {}
        for key, item in value.items() if cls is dict else enumerate(value):
            if key == "__all__" or type(key) not in (int, str):  # No tree can name such a key.
                kept.append(True)
            elif inner := _unset(item, kept):
                found[key] = inner
    elif _is_inert(cls):
        return {}
    elif not isinstance(value, BaseModel):
        kept.append(True)
    elif cls.__pydantic_root_model__:
        return _unset(value.root, kept)  # type: ignore[attr-defined]
    else:
        defaults, deep = _plan(cls)
        members, given = value.__dict__, value.__pydantic_fields_set__
        for name in defaults.keys() - given:
            default, item = defaults[name], members.get(name)
            if default is not _KEPT and (item is default or not difference(item, default)):
                found[name] = True
            else:
                kept.append(True)
        for name in deep:
            if name not in found and (inner := _unset(members.get(name), kept)):
                found[name] = inner
        if value.__pydantic_extra__:
            kept.append(True)
    return found


@functools.lru_cache(maxsize=4096)
def _plan(cls: type[BaseModel]) -> tuple[dict[str, Any], list[str]]:
    """The default that reading gives each field, and the fields that may hold unset ones."""
    defaults = {}
    for name, field in cls.model_fields.items():
        default = field.default
        if field.default_factory in (list, dict, set):
            default = field.get_default(call_default_factory=True)
        # A factory may give something else next time, and a Literal may be a union's tag.
        is_tag = get_origin(field.annotation) is Literal
        defaults[name] = _KEPT if default is PydanticUndefined or is_tag else default
    return defaults, [
        name for name, f in cls.model_fields.items() if not _holds_none(f.annotation, ())
    ]


def _holds_none(hint: Any, within: tuple[type, ...] = ()) -> bool:
    """Whether no value of this type has a field with a default, at any depth."""
    origin, args = get_origin(hint), [each for each in get_args(hint) if each is not ...]
    if origin is typing.Annotated:
        return _holds_none(args[0], within)
    if origin is not None:
        return origin is Literal or (
            origin in _CONTAINERS and bool(args) and all(_holds_none(each, within) for each in args)
        )
    if not isinstance(hint, type) or not issubclass(hint, BaseModel):
        return isinstance(hint, type) and (hint in _SCALARS or issubclass(hint, enum.Enum))
    return hint in within or all(
        field.is_required() and _holds_none(field.annotation, (*within, hint))
        for field in hint.model_fields.values()
    )


_is_inert: Callable[[Any], bool] = functools.lru_cache(maxsize=4096)(_holds_none)
