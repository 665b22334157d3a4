"""Finds what a trip through JSON would change in a value."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any, cast

import attrs
import msgspec

from harness.define.handle import Handle

NESTING_MAX = 200
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_SQUARE = bytes.maketrans(b"{}", b"[]")
_SIMPLE = frozenset((str, int, bool, type(None)))
_CONTAINERS = (dict, list, tuple, set, frozenset)
_DATA = _SIMPLE | {float, bytes, Decimal, datetime, *_CONTAINERS}
_OTHER = "@ would come back with another value"


def nests_too_deeply(data: bytes) -> bool:
    """Decoders recurse, so deep JSON that one stack can read may overflow another."""
    if data.count(b"[") + data.count(b"{") <= NESTING_MAX:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.translate(_SQUARE, _NOT_STRUCTURE).split(b'"')[::2])
    for _ in range(NESTING_MAX):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def parts(value: Any) -> Iterable[tuple[str, Any]]:
    """The members of a container, each with its step in a path."""
    if isinstance(value, list | tuple):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return (("[...]", item) for item in value)
    members = _reader_of(cast(Any, type(value)))
    return ((f".{name}", item) for name, item in members(value).items()) if members else ()


@functools.lru_cache(maxsize=4096)
def _reader_of(cls: Any) -> Callable[[Any], dict[str, Any]] | None:
    """What gives the state of an instance by name, if the class has fields."""
    if issubclass(cls, msgspec.Struct):
        return msgspec.structs.asdict
    if hasattr(cls, "model_fields_set"):
        return _model_state
    if attrs.has(cls):
        names = list(attrs.fields_dict(cls))
    elif dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    else:
        return None

    def state(value: Any) -> dict[str, Any]:
        found = {name: getattr(value, name, None) for name in names}
        # Other attributes count if they are data. A lock that `__post_init__` makes does not.
        for name in getattr(value, "__dict__", found).keys() - found.keys():
            if type(item := getattr(value, name)) in _DATA and not hasattr(cls, name):
                found[name] = item
        return found

    return state


def _model_state(model: Any) -> dict[str, Any]:
    state: dict[str, Any] = model.__dict__
    cls = type(model)
    if len(state) != len(cls.__pydantic_fields__):  # A `cached_property` is not state.
        state = {name: item for name, item in state.items() if not hasattr(cls, name)}
    extra, private = model.__pydantic_extra__, model.__pydantic_private__
    if not (extra or private):
        return state
    state = state | (extra or {})
    for name, item in (private or {}).items():
        # A lock equals no other lock, so such an object is known by its class and attributes.
        by_identity = cast(Any, type(item)).__eq__ is object.__eq__
        state[name] = (type(item), getattr(item, "__dict__", None)) if by_identity else item
    return state


def flaw(value: Any, path: str = "$", bytes_as_text: bool = False) -> str | None:
    """The first member that JSON can't hold, whatever its declared type."""
    if hasattr(cls := type(value), "__pydantic_serializer__"):
        config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
        bytes_as_text = config.get("ser_json_bytes", "utf8") == "utf8"
    if bytes_as_text and isinstance(value, bytes | bytearray):
        try:
            value.decode()
        except UnicodeDecodeError:
            return (
                f"`{path}` is binary, and pydantic writes bytes as UTF-8: set `ser_json_bytes` and "
                "`val_json_bytes` to 'base64' in its model's config"
            )
    if isinstance(value, float) and not math.isfinite(value):
        return f"`{path}` is {value}, which JSON can't hold"
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            return f"`{path}` has a lone surrogate: use bytes for text that isn't valid Unicode"
    for step, item in parts(value):
        if found := flaw(item, path + step, bytes_as_text):
            return found
    return None


def path_of(value: Any, culprit: Any, path: str = "$") -> str | None:
    """Where `culprit` is inside `value`."""
    if value is culprit:
        return path
    for step, item in parts(value):
        if found := path_of(item, culprit, path + step):
            return found
    return None


def difference(given: Any, read: Any) -> str | None:
    """The first way in which `read`, which came back from JSON, is not `given`."""
    if type(given) is type(read) and type(given) in _CONTAINERS and not (given or read):
        return None
    found = _change(given, read)
    return found and found[1].replace("@", f"`${found[0]}`", 1)


def _change(given: Any, read: Any) -> tuple[str, str] | None:
    """A path, and a sentence with `@` in the place of that path."""
    cls: Any = type(given)
    if cls is not type(read) and not _may_become(given, read):
        if cls is int and type(read) is float:
            return "", "@ is an int too large for a float to hold exactly: declare it as an int"
        became = f"@ is a {cls.__name__} and would come back as a {type(read).__name__}"
        return "", became + ": declare its exact type, or convert it first"
    pairs: Iterable[tuple[Any, Any, Any]]
    if cls is list or isinstance(given, tuple):
        if len(given) != len(read):
            return "", _OTHER
        pairs, step = zip(itertools.count(), given, read), "[{}]"
    elif members := _reader_of(cls):
        ours, theirs = members(given), members(read)
        if ours.keys() != theirs.keys():
            return f".{min(ours.keys() ^ theirs.keys())}", "@ is not stored: declare it as a field"
        pairs, step = zip(ours, ours.values(), map(theirs.get, ours), strict=False), ".{}"
    elif isinstance(given, dict | set | frozenset):
        if found := _change_of_keys(given, read):
            return found
        if not isinstance(given, dict):
            return None
        if getattr(given, "default_factory", None) != getattr(read, "default_factory", None):
            return "", "@ would come back with another `default_factory`: use a plain dict"
        pairs, step = zip(given, given.values(), map(read.get, given), strict=False), "[{!r}]"
    elif cls is collections.deque:
        return _change([given.maxlen, *given], [read.maxlen, *read]) and ("", _OTHER)
    else:
        text = _change_of_scalar(given, read)
        return ("", text) if text else None
    for key, item, other in pairs:
        kind = type(item)
        if kind in _SIMPLE and kind is type(other) and item == other:
            continue
        if found := _change(item, other):
            return step.format(key) + found[0], found[1]
    return None


def _may_become(given: Any, read: Any) -> bool:
    """Whether a value of one class may come back as the declared one, if the two are equal."""
    cls, other = type(given), type(read)
    if generic := getattr(other, "__pydantic_generic_metadata__", None):
        ours = getattr(cls, "__pydantic_generic_metadata__", {})
        return (ours.get("origin") or cls) is (generic["origin"] or other)
    if {cls, other} == {set, frozenset} or (other is Handle and isinstance(given, Handle)):
        return True
    scalars = (str, int, float, Decimal, bytes, bytearray, PurePath)
    return isinstance(given, scalars) and bool not in (cls, other) and bool(given == read)


def _change_of_keys(given: Any, read: Any) -> tuple[str, str] | None:
    keys: dict[Any, Any] = {}
    for key in given:
        if type(key) is str and key in read:
            continue
        keys = keys or {each: each for each in read}
        if key in keys:
            found = _change(key, keys[key])
        elif zone := _zone(key):
            found = "", zone
        elif isinstance(given, dict):
            found = "", "the key of @ would not come back: declare it, or the keys' type"
        else:
            found = "", _OTHER
        if found:
            return f"[{key!r}]{found[0]}", found[1]
    return ("", _OTHER) if len(given) != len(read) else None


def _zone(value: Any) -> str | None:
    """What JSON would lose of a time, since it keeps only an offset."""
    if not isinstance(value, datetime | time):
        return None
    if (zone := value.tzinfo) is not None and zone.utcoffset(None) is None:
        return f"@ would lose its zone {zone}: convert it to UTC, and keep the zone's name"
    return "@ would lose its fold: convert it to UTC" if value.fold else None


def _change_of_scalar(given: Any, read: Any) -> str | None:
    if isinstance(given, float) and not math.isfinite(given):
        return f"@ is {given}, which JSON can't hold"
    if isinstance(given, datetime | time):
        same = given == read and given.utcoffset() == read.utcoffset()
        return _zone(given) or (None if same else _OTHER)
    if type(given) is type(read) and (
        isinstance(given, Decimal | float) or cast(Any, type(given)).__eq__ is object.__eq__
    ):
        given, read = repr(given), repr(read)  # `==` ignores digits, and fails for such an object.
    return None if given == read else _OTHER


def loss(given: Any, made: Any, path: str = "$") -> str | None:
    """What converting input to its declared type dropped from it, or changed in it."""
    cls = type(given)
    if given is made or cls is str:
        return None
    if cls is int and type(made) is float and given != made:
        return f"`{path}` is an int too large for a float to hold exactly"
    if isinstance(given, _CONTAINERS) and cls not in _CONTAINERS and cls is not type(made):
        became = type(made).__name__
        return f"`{path}` is a {cls.__name__} and would arrive as a {became}: convert it first"
    pairs: list[tuple[str, Any, Any]] = []
    if isinstance(given, list | tuple) and isinstance(made, list | tuple):
        if len(given) > len(made):
            return f"`{path}` has more items than its type"
        pairs = [(f"[{n}]", *pair) for n, pair in enumerate(zip(given, made, strict=False))]
    elif isinstance(given, Mapping) and (known := _by_key(made, given)) is not None:
        for key, item in given.items():
            if key not in known:
                return f"`{path}` has the unknown field {key!r}"
            pairs.append((f".{key}", item, known[key]))
    return next(filter(None, (loss(a, b, path + step) for step, a, b in pairs)), None)


def _by_key(made: Any, given: Mapping[Any, Any]) -> Mapping[Any, Any] | None:
    """The members of `made` under the keys that input may use, if that can be known."""
    cls: Any = type(made)
    if isinstance(made, dict):
        # Converted keys are in the order of the given ones. A TypedDict's are never converted.
        converted = len(made) == len(given) and made.keys() != given.keys()
        return dict(zip(given, made.values(), strict=True)) if converted else made
    if isinstance(made, msgspec.Struct):
        members = zip(made.__struct_encode_fields__, msgspec.structs.astuple(made), strict=True)
        return {made.__struct_config__.tag_field: None, **dict(members)}
    if (members_of := _reader_of(cls)) is None:
        return None
    known = dict(members_of(made))
    if not hasattr(cls, "__pydantic_fields__"):
        return known
    decorators = cls.__pydantic_decorators__
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    validators = [*decorators.model_validators.values(), *decorators.field_validators.values()]
    if "root" in known or "extra" in config or any(v.info.mode != "after" for v in validators):
        return None  # The model says for itself what becomes of other keys.
    keys = dict.fromkeys(decorators.computed_fields)
    for name, field in cls.__pydantic_fields__.items():
        for alias in getattr(field.validation_alias, "choices", [field.validation_alias]):
            path = getattr(alias, "path", [alias])
            keys[path[0]] = known[name] if len(path) == 1 else None
        if name in getattr(made, "model_fields_set", known):  # Or else an alias was needed.
            keys.setdefault(name, known[name])
    return keys
