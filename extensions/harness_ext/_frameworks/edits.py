"""Finds what has changed in an object since a snapshot, as data, and makes those changes again.

A part that was there before is stored as its path, and a new one is numbered, so what was one
object is one object in a rerun too.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from datetime import timezone
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from harness_ext._frameworks.values import class_named, freeze, is_same, name_of, thaw

Path = tuple[Any, ...]
_SCALARS = str, int, float, bool, bytes, type(None)
_COLLECTIONS = list, dict, set
_NOT_BY_VALUE: tuple[object, ...] = None, object.__hash__
_PUBLIC_SLOTS = "__pydantic_fields_set__", "__pydantic_extra__"
_SLOTS_OF_A_MODEL = *_PUBLIC_SLOTS, "__pydantic_private__"


class Unstorable(Exception):
    """Its arguments are the path of a change that can't be made again, and why not."""


class _Part(NamedTuple):
    value: Any
    path: Path
    contents: dict[Any, Any] | None


def is_declared(value: Any) -> bool:
    """Whether its class lists its fields."""
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


def contents_of(
    value: Any, *, is_top: bool = False, private: bool = False
) -> dict[Any, Any] | None:
    """What a value holds, by key, index or name. None for one that is taken as a whole."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, set):
        return dict.fromkeys(value)
    if is_declared(value):
        slots = _SLOTS_OF_A_MODEL if isinstance(value, BaseModel) else value.__dataclass_fields__
        names = [*getattr(value, "__dict__", ()), *slots]
    elif is_top and hasattr(value, "__dict__"):  # Further down, such an object is a client.
        names = [*vars(value)]
    else:
        return None
    found = {}
    for name in names:
        counts = private or not name.startswith("_") or name in _PUBLIC_SLOTS
        if counts and not isinstance(getattr(type(value), name, None), cached_property):
            with suppress(AttributeError):
                found[name] = object.__getattribute__(value, name)
    return found


def _edit(target: Any, gone: list[Any], put: dict[Any, Any]) -> None:
    """In place, since other code may hold it."""
    if isinstance(target, set):
        target.difference_update(gone)
        target.update(put)
    elif isinstance(target, list):
        del target[min(gone, default=len(target)) :]
        for index, value in put.items():
            target[index : index + 1] = [value]
    elif isinstance(target, dict):
        for key in gone:
            target.pop(key, None)
        for key, value in put.items():
            target[key] = value
    else:
        for name in gone:
            object.__delattr__(target, name)
        for name, value in put.items():
            object.__setattr__(target, name, value)


def _whole(value: Any, path: Path) -> Any:
    """A value that can't change, if it comes back exactly."""
    with suppress(ValueError):
        if isinstance(value, Hashable) and type(back := thaw(data := freeze(value))) is type(value):
            has_offset = type(getattr(value, "tzinfo", None)) is timezone  # Its class may change.
            if is_same(back, value) and (has_offset or repr(back) == repr(value)):
                return data
    raise Unstorable(
        path,
        f"this {type(value).__name__} can't be stored exactly: store plain data there (a time in "
        "UTC, a `dict` for a `defaultdict`), or set it before the run",
    )


class Snapshot:
    """Every part of `top` as it is now, by its `id`."""

    def __init__(self, top: Any) -> None:
        self.parts: dict[int, _Part] = {}
        queue: list[tuple[Any, Path]] = [(top, ())]
        for value, path in queue:
            if type(value) not in _SCALARS and id(value) not in self.parts:
                contents = contents_of(value, is_top=not path)
                self.parts[id(value)] = _Part(value, path, contents)
                queue += [(each, (*path, key)) for key, each in (contents or {}).items()]

    def edits(self, objection: Callable[[int], str | None]) -> list[Any]:
        """What has changed since. `objection` says why a part mustn't have, if it mustn't."""
        edits, made = [], dict[int, int]()
        for part, key, is_gone, value in self._differences():
            path = *part.path, key
            if why := objection(id(part.value)):
                raise Unstorable(path, why)
            edit = [self._write(part.value, path, made), _whole(key, path)]
            edits.append(edit if is_gone else [*edit, self._write(value, path, made)])
        return edits

    def _differences(self) -> Iterator[tuple[_Part, Any, bool, Any]]:
        for part in self.parts.values():
            if (old := part.contents) is None:
                continue
            new = contents_of(part.value, is_top=not part.path) or {}
            kept = [key for key in old if key in new]
            if isinstance(part.value, dict) and kept != [*new][: len(kept)]:  # Its order is new.
                kept = []
            same = {key for key in kept if old[key] is new[key]}
            yield from ((part, key, True, None) for key in old.keys() - kept)
            yield from ((part, key, False, each) for key, each in new.items() if key not in same)

    def _write(self, value: Any, path: Path, made: dict[int, int]) -> dict[str, Any]:
        cls, part = type(value), self.parts.get(id(value))
        if part is not None and (part.contents is not None or cls.__hash__ in _NOT_BY_VALUE):
            return {"at": [_whole(key, path) for key in part.path]}
        if id(value) in made:
            return {"made": made[id(value)]}
        if cls is tuple:
            return {"tuple": [self._write(each, (*path, n), made) for n, each in enumerate(value)]}
        if not (cls in _COLLECTIONS or is_declared(value)) or class_named(name_of(cls)) is not cls:
            return {"is": _whole(value, path)}
        made[id(value)] = len(made)
        contents = [
            [_whole(key, path), self._write(each, (*path, key), made)]
            for key, each in (contents_of(value, private=True) or {}).items()
        ]
        return {"new": name_of(cls), "with": contents}


def replay(top: Any, edits: list[Any]) -> None:
    """Make the changes again. It raises if today's object or classes don't fit them."""
    made: list[Any] = []

    def read(data: dict[str, Any]) -> Any:
        match data:
            case {"at": path}:
                value = top
                for key in map(thaw, path):
                    is_indexed = isinstance(value, dict | list | tuple)
                    value = value[key] if is_indexed else getattr(value, key)
                return value
            case {"made": number}:
                return made[number]
            case {"tuple": items}:
                return tuple(map(read, items))
            case {"new": name, "with": contents}:
                cls = class_named(name)
                made.append(value := cls() if cls in _COLLECTIONS else object.__new__(cls))
                _edit(value, [], {thaw(key): read(each) for key, each in contents})
                _fill_in_defaults(value)
                return value
        return thaw(data["is"])

    # Paths lead through the object as it was, so all are followed before anything changes.
    for target, key, new in [(read(at), thaw(key), [*map(read, new)]) for at, key, *new in edits]:
        _edit(target, [] if new else [key], {key: new[0]} if new else {})


def _fill_in_defaults(value: Any) -> None:
    """For the fields that its class has gained since it was stored."""
    fields: dict[str, Any] = {}
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
    elif is_declared(value):
        fields = {each.name: each for each in dataclasses.fields(value) if each.init}
    for name, field in fields.items():
        if not hasattr(value, name):
            info = FieldInfo.from_annotated_attribute(object, field)
            if info.is_required():
                raise LookupError(f"the stored {type(value).__name__} has no `{name}`")
            default = info.get_default(call_default_factory=True, validated_data={})
            object.__setattr__(value, name, default)
