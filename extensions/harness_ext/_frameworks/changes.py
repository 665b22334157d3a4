"""Notes what steps do to a run's `deps` or `context`, so that a rerun can do it again."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pydantic import BaseModel

from harness import DefinitionError
from harness_ext._frameworks.values import freeze, is_same, thaw

Edit = list[Any]  # A verb, the path to a part of the object, and what the verb needs.
_COLLECTIONS = list, set, dict


class _Seen(NamedTuple):
    """A value as it was: with its `fields` if it has any, or else its `items`."""

    value: Any
    fields: dict[str, "_Seen"] | None = None
    items: list["_Seen"] | None = None


def _is_declared(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


def _fields_of(value: Any, is_top: bool) -> dict[str, Any] | None:
    if isinstance(value, dict):
        return value if all(type(key) is str for key in value) else None
    if isinstance(value, tuple):
        return {str(index): each for index, each in enumerate(value)}
    if isinstance(value, BaseModel):
        return dict(value)
    if _is_declared(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if is_top and hasattr(value, "__dict__"):  # Further down, such an object is taken as a client.
        return {name: each for name, each in vars(value).items() if not name.startswith("_")}
    return None


def _look(value: Any, above: tuple[int, ...] = ()) -> _Seen:
    if type(value) in (str, int, float) or id(value) in above:
        return _Seen(value)
    path = *above, id(value)
    if (fields := _fields_of(value, not above)) is not None:
        return _Seen(value, {name: _look(each, path) for name, each in [*fields.items()]})
    if isinstance(value, _COLLECTIONS):
        items = [*value, *value.values()] if isinstance(value, dict) else [*value]
        return _Seen(value, None, [_look(each, path) for each in items])
    return _Seen(value)


def _is_as_it_was(old: _Seen, new: _Seen) -> bool:
    return next(_differences(old, new, []), None) is None


def _differences(old: _Seen, new: _Seen, path: list[str]) -> Iterator[tuple[Edit, Any]]:
    """Each edit, with the value that it needs."""
    if old.value is not new.value:
        yield ["set", path], new.value
    elif old.fields is not None and new.fields is not None:
        for name in old.fields.keys() - new.fields.keys():
            yield ["delete", [*path, name]], None
        for name, each in new.fields.items():
            if name in old.fields:
                yield from _differences(old.fields[name], each, [*path, name])
            else:
                yield ["set", [*path, name]], each.value
    elif new.items is not None or old.items is not None:
        before, now = old.items or [], new.items or []
        kept = len(before) <= len(now) and all(map(_is_as_it_was, before, now))
        if kept and len(before) == len(now) and not (old.fields or new.fields):
            return
        if kept and isinstance(new.value, list):  # Or a growing list would be stored many times.
            yield ["extend", path, len(before)], new.value[len(before) :]
        else:
            yield ["fill", path], dict(new.value) if isinstance(new.value, dict) else new.value


def _at(value: Any, path: list[str]) -> Any:
    for name in path:
        if isinstance(value, tuple):
            value = value[int(name)]
        else:
            value = value[name] if isinstance(value, dict) else getattr(value, name)
    return value


def _apply(top: Any, edit: Edit) -> None:
    """In place, since other code may hold any part. Doing it twice is as doing it once."""
    verb, path, value = edit[0], edit[1], thaw(edit[-1])
    target = _at(top, path[:-1] if verb in ("set", "delete") else path)
    match verb:
        case "extend":
            target[edit[2] : edit[2] + len(value)] = value
        case "fill":
            target.clear()
            (target.extend if isinstance(target, list) else target.update)(value)
        case "set" if isinstance(target, dict):
            target[path[-1]] = value
        case "set":
            assign = setattr if isinstance(target, BaseModel) else object.__setattr__
            assign(target, path[-1], value)
        case "delete" if isinstance(target, dict):
            del target[path[-1]]
        case "delete":
            delattr(target, path[-1])


class Changes:
    """The changes to `subject`, in numbered lists of edits."""

    def __init__(self) -> None:
        self.subject: Any = None
        self._seen: _Seen | None = None
        self._under_way = 0
        self._known: dict[int, list[Edit]] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step. What changes while none is under way is done by code that runs again."""
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            self._seen = self._seen if self._under_way else None

    def look(self) -> None:
        """Remember the subject as it is, unless another step may have changed it already."""
        if self._seen is None or self._seen.value is not self.subject:
            self._seen = _look(self.subject)

    def take(self) -> list[Any]:
        """What has changed since the last look, if anything has, to store with a step."""
        old, self._seen = self._seen, _look(subject := self.subject)
        if old is None or old.value is not subject:
            return []
        edits = []
        for edit, value in _differences(old, self._seen, []):
            with suppress(ValueError, RecursionError):
                if is_same(thaw(frozen := freeze(value)), value):
                    edits.append([*edit, frozen])
                    continue
            may_be_a_client = not (
                _is_declared(subject) or isinstance(subject, (*_COLLECTIONS, tuple))
            )
            if not may_be_a_client and not any(name.startswith("_") for name in edit[1]):
                edits.append(["refuse", edit[1], None])
        if not edits:
            return []
        self._known[number := max(self._known, default=0) + 1] = edits
        return [[number, edits]]

    def restore(self, step: str, stored: list[Any]) -> None:
        """Make a step's changes again. Parallel steps may bring theirs in another order."""
        for number, edits in stored:
            for verb, path, *_ in edits:
                if verb == "refuse":
                    raise DefinitionError(
                        f"{step} put something in `{'.'.join(['deps', *path])}` (or `context`) "
                        "that can't be stored, so a restart would lose it: store data there, set "
                        "it before the run, or start its name with `_` if it may be lost"
                    )
            if self._known.get(number) == edits:
                continue
            later = [self._known[each] for each in sorted(self._known) if each > number]
            self._known[number] = edits
            for edit in (edit for each in (edits, *later) for edit in each):
                with suppress(
                    LookupError, AttributeError, TypeError
                ):  # Its part is gone, or is yet to come.
                    _apply(self.subject, edit)
