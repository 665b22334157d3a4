"""Compiles, once for each type, a quick test that a value is sure to come back exactly.

A value that passes needs no comparison with its copy. One that doesn't may still be fine, and is
compared. So a guard may refuse too much, and must never accept too much.
"""

import enum
import itertools
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID

import attrs

from harness.define.codec.shapes import Shape, is_struct, is_typed_dict
from harness.define.handle import Handle

# Decoders refuse integers of more than 4,300 characters.
_INT_BITS_MAX = 14_000
_BY_TYPE = (bool, str, bytes, date, timedelta, UUID, type(Path()), PurePosixPath)
_MINUTE = timedelta(minutes=1)


def is_plain(value: Any) -> bool:
    """Whether JSON keeps this value exactly, with no type to read it by."""
    cls = type(value)
    if cls is dict:
        for key, item in value.items():
            if type(key) is not str or not (type(item) is str or is_plain(item)):
                return False
        return True
    if cls is list:
        for item in value:  # noqa: SIM110 - A generator takes twice as long.
            if not (type(item) is str or is_plain(item)):
                return False
        return True
    if cls is int:
        return value.bit_length() < _INT_BITS_MAX  # type: ignore[no-any-return]
    return cls is str or cls is bool or value is None or (cls is float and value - value == 0)


def _has_fixed_offset(value: datetime | time) -> bool:
    zone = value.tzinfo
    if zone is None or zone is UTC:
        return not value.fold
    fixed = type(zone) is timezone or type(zone).__module__.startswith("pydantic_core")
    return fixed and not value.fold and not (zone.utcoffset(None) or _MINUTE) % _MINUTE


def _runs_code(cls: Any) -> bool:
    """Whether reading an instance runs code of its class, or skips some of its fields."""
    if attrs.has(cls):
        fields = attrs.fields(cls)
        hooks = hasattr(cls, "__attrs_pre_init__") or hasattr(cls, "__attrs_post_init__")
        return hooks or any(field.validator or field.name.startswith("_") for field in fields)
    return hasattr(cls, "__post_init__") or (issubclass(cls, tuple) and "_fields" not in vars(cls))


class Guard:
    """`accepts(value)` is the test. `inner` gives the shape of what belongs to pydantic."""

    def __init__(self, shape: Shape, inner: Callable[[Shape], Shape]) -> None:
        self.limited = False
        """Whether an accepted value must still be read, since it may break a constraint."""
        self.altered = False
        """Whether it must also be seen to be unchanged, since a validator has a say."""
        self.unbounded = False
        """Whether an accepted value can nest to any depth."""
        self.models: set[type] = set()
        """The pydantic models that an accepted value can hold..."""
        self.has_aliases = False
        """...and whether a field of one is stored under another name than its own."""
        self._inner = inner
        self._names: dict[str, Any] = {"is_plain": is_plain, "fixed": _has_fixed_offset}
        self._functions: dict[Shape, str] = {}
        self._source: list[str] = []
        self._count = itertools.count()
        self._within: list[Shape] = []
        name = self._function(shape)
        # The source holds no text of the user's, other than the `repr` of fields' names.
        exec(compile("\n".join(self._source), "<guard>", "exec"), self._names)
        self.accepts: Callable[[Any], bool] = self._names[name]

    def _constant(self, value: Any) -> str:
        self._names[name := f"c{next(self._count)}"] = value
        return name

    def _note(self, shape: Shape) -> None:
        self.limited |= shape.limited or shape.altered
        self.altered |= shape.altered

    def _function(self, shape: Shape) -> str:
        if shape in self._functions:
            self.unbounded |= shape in self._within
            return self._functions[shape]
        name = self._functions[shape] = f"f{next(self._count)}"
        self._within.append(shape)
        lines = self._statements(shape, "v", inline=True)
        self._within.pop()
        self._source += [f"def {name}(v):", *(" " + line for line in lines), " return True"]
        return name

    def _statements(self, shape: Shape, v: str, *, inline: bool) -> list[str]:
        """Lines that return False unless the variable `v` is sure to come back."""
        self._note(shape)
        if shape.kind == "pydantic":
            return self._statements(self._inner(shape), v, inline=inline)
        if shape.kind == "noted" and (inline or not shape.recursive):
            return self._statements(shape.members[0], v, inline=inline)
        if shape.kind == "union" and inline:
            return [f"if not ({self._either(shape, v)}): return False"]
        if shape.kind not in ("items", "tuple", "dict", "record") or not inline:
            return [f"if not ({self._test(shape, v)}): return False"]
        cls = dict if is_typed_dict(shape.cls) else shape.cls
        lines = [f"if type({v}) is not {self._constant(cls)}: return False"]
        item, key = f"x{next(self._count)}", f"k{next(self._count)}"
        if shape.kind == "record":
            return lines + self._fields(shape, v, item)
        if shape.kind == "tuple":
            lines.append(f"if len({v}) != {len(shape.members)}: return False")
            for index, member in enumerate(shape.members):
                lines += [f"{item} = {v}[{index}]", *self._statements(member, item, inline=False)]
            return lines
        # The loop over many flat records is the hot one, and so makes no call for each.
        member = shape.members[-1]
        flat = member.kind == "record" and not any(each.recursive for each in member.reach())
        body = self._statements(member, item, inline=flat)
        if shape.kind == "items":
            return [*lines, f"for {item} in {v}:", *(" " + line for line in body)]
        body.append(f"if not ({self._key_test(shape.members[0], key)}): return False")
        return [*lines, f"for {key}, {item} in {v}.items():", *(" " + line for line in body)]

    def _fields(self, shape: Shape, v: str, item: str) -> list[str]:
        cls, count, lines = shape.cls, len(shape.fields), []
        if is_typed_dict(cls):
            known = self._constant(frozenset(field.name for field in shape.fields))
            lines.append(f"if not {known}.issuperset({v}): return False")
            for field in shape.fields:
                body = self._statements(field.shape, item, inline=False)
                lines += [f"if {field.name!r} in {v}:", f" {item} = {v}[{field.name!r}]"]
                lines += [" " + line for line in body] + ["else: return False"] * field.required
            return lines
        if _runs_code(cls) or not all(field.name.isidentifier() for field in shape.fields):
            return ["return False"]
        members = f"d{next(self._count)}"
        is_model = hasattr(cls, "model_fields_set")
        if is_model or (not is_struct(cls) and not issubclass(cls, tuple) and cls.__dictoffset__):
            lines += [f"{members} = {v}.__dict__", f"if len({members}) != {count}: return False"]
        if is_model:
            self.models.add(cls)
            self.has_aliases |= any(field.key != field.name for field in shape.fields)
        if is_model and all(field.required for field in shape.fields):
            lines.append(f"if len({v}.__pydantic_fields_set__) != {count}: return False")
        for field in shape.fields:
            read = f"{members}[{field.name!r}]" if is_model else f"{v}.{field.name}"
            lines += [f"{item} = {read}", *self._statements(field.shape, item, inline=False)]
        return lines

    def _key_test(self, shape: Shape, v: str) -> str:
        for each in shape.reach():
            self._note(each)
        bare = shape.bare
        if bare.kind == "any":
            return f"type({v}) is str"
        return self._test(bare, v) if bare.cls in (str, int, UUID, date) else "False"

    def _test(self, shape: Shape, v: str) -> str:
        """An expression that is true only if `v` is sure to come back."""
        self._note(shape)
        if shape.kind == "opaque":
            return "False"
        if shape.kind == "pydantic":
            return self._test(self._inner(shape), v)
        if shape.kind == "any":
            self.unbounded = True
            return f"is_plain({v})"
        if shape.kind == "noted" and not shape.recursive:
            return self._test(shape.members[0], v)
        if shape.kind == "union" and not shape.recursive:
            return self._either(shape, v)
        if shape.kind == "literal":
            plain = (str, int, bool, type(None))
            pairs = frozenset((type(each), each) for each in shape.values if type(each) in plain)
            hashable = f"type({v}) in {self._constant(plain)}"
            return f"{hashable} and (type({v}), {v}) in {self._constant(pairs)}"
        if shape.kind == "scalar":
            return self._scalar_test(shape.cls, v)
        return f"{self._function(shape)}({v})"

    def _either(self, union: Shape, v: str) -> str:
        return " or ".join(f"({self._test(member, v)})" for member in union.members)

    def _scalar_test(self, cls: Any, v: str) -> str:
        if cls is type(None):
            return f"{v} is None"
        if cls is Handle:  # A handle is its id, whichever host gave it.
            return f"isinstance({v}, {self._constant(Handle)})"
        typed = f"type({v}) is {self._constant(type(Path()) if cls is Path else cls)}"
        if cls in _BY_TYPE or cls is Path:
            return typed
        if issubclass(cls, enum.Enum):
            plain = all(type(each.value) in (str, int) for each in cls)
            own = issubclass(cls, enum.Flag) or "_missing_" in vars(cls)
            return typed if plain and not own else "False"
        more = {
            int: f"{v}.bit_length() < {_INT_BITS_MAX}",
            float: f"{v} - {v} == 0",
            Decimal: f"{v}.is_finite()",
            datetime: f"fixed({v})",
            time: f"fixed({v})",
        }
        return f"{typed} and {more[cls]}" if cls in more else "False"
