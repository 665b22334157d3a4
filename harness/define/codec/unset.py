"""Leaves a pydantic model's unset fields out of its JSON, so that it still knows them as unset."""

import enum
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import msgspec
from pydantic import BaseModel, RootModel
from pydantic_core import PydanticUndefined

from harness.define.codec.exactness import difference
from harness.define.codec.forms import to_builtin
from harness.define.codec.shapes import SCALARS, shape_of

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


def encoder_of(models: set[type]) -> Callable[[Any], bytes]:
    """What gives the same JSON more quickly, for a value with these models that a guard accepts."""
    defaults = {cls: plan[0] if (plan := _plan(cls)) else [] for cls in models}

    def stored_fields(value: Any) -> Any:
        if (own := defaults.get(type(value))) is None:
            return to_builtin(value)
        members = value.__dict__
        if own and len(given := value.__pydantic_fields_set__) < len(members):
            members = members.copy()
            for name, default in own:
                if name not in given and _is_default(members[name], default):
                    del members[name]
        return members

    return msgspec.json.Encoder(enc_hook=stored_fields).encode


def _is_default(item: Any, default: Any) -> bool:
    return item is default or (default is not _KEPT and not difference(item, default))


def _unset(value: Any, kept: list[bool]) -> dict[Any, Any]:
    """The tree of fields to exclude. `kept` grows if an unset field has to be written."""
    cls: Any = type(value)
    found: dict[Any, Any] = {}
    if plan := _plan(cls):
        defaults, deep = plan
        members, given = value.__dict__, value.__pydantic_fields_set__
        for name, default in defaults:
            if name in given:
                continue
            if _is_default(members.get(name), default):
                found[name] = True
            else:
                kept.append(True)
        for name in deep:
            if name not in found and (inner := _unset(members.get(name), kept)):
                found[name] = inner
        if value.__pydantic_extra__:
            kept.append(True)
    elif cls is list or cls is tuple or cls is dict:
        kinds = set(map(type, value.values() if cls is dict else value))
        if kinds <= _SCALARS or all(map(_is_inert, kinds)):
            return found
        for key, item in value.items() if cls is dict else enumerate(value):
            if type(key) is not int and (type(key) is not str or key == "__all__"):
                kept.append(True)  # No tree can name such a key.
            elif type(item) not in _SCALARS and (inner := _unset(item, kept)):
                found[key] = inner
    elif issubclass(cls, RootModel):
        return _unset(value.root, kept)
    elif not _is_inert(cls):
        kept.append(True)
    return found


@functools.lru_cache(maxsize=4096)
def _plan(cls: Any) -> tuple[list[tuple[str, Any]], list[str]] | None:
    """The default that reading gives each field of a model, and the fields that hold others."""
    if not issubclass(cls, BaseModel) or issubclass(cls, RootModel) or _is_inert(cls):
        return None
    defaults = []
    for name, field in cls.model_fields.items():
        default = field.default
        if field.default_factory in (list, dict, set):  # Another may give something else next time.
            default = field.get_default(call_default_factory=True)
        is_kept = default is PydanticUndefined or _may_be_tag(field.annotation)
        defaults.append((name, _KEPT if is_kept else default))
    return defaults, [name for name, f in cls.model_fields.items() if not _holds_none(f.annotation)]


def _may_be_tag(hint: Any) -> bool:
    try:
        return shape_of(hint).bare.kind == "literal"
    except (TypeError, NameError):  # Only pydantic can read it.
        return True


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
