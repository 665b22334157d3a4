"""Stores values whose types nobody declared. Reading one imports nothing."""

import functools
import sys
from contextlib import suppress
from math import isfinite
from typing import Any

import msgspec
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from harness.extend import storable

_TYPE = "@type"
_COLLECTIONS = tuple, set, frozenset, dict
_READERS: dict[str, Any] = {each.__name__: each for each in (*_COLLECTIONS, float)}
_READERS["bytes"] = bytes.fromhex
_adapter = functools.lru_cache(maxsize=256)(TypeAdapter[Any])


def name_of(cls: type) -> str:
    """Where a class says that it is defined."""
    return f"{cls.__module__}:{cls.__qualname__}"


def class_named(name: str) -> Any:
    """What is loaded under this name, or None."""
    module, _, path = name.partition(":")
    with suppress(KeyError, AttributeError):
        return functools.reduce(getattr, path.split("."), sys.modules[module])
    return None


def is_same(one: Any, other: Any) -> bool:
    """Whether two values are equal. Some, such as arrays, won't say."""
    with suppress(Exception):
        return bool(one == other)
    return False


def plain(value: Any, *, by_alias: bool = True) -> Any:
    """As JSON data. What has no such form becomes its text."""
    return to_jsonable_python(
        value, by_alias=by_alias, fallback=str, bytes_mode="base64", inf_nan_mode="strings"
    )


def freeze(value: Any) -> Any:
    """`plain`, with each class that JSON lacks noted for `thaw`."""
    if type(value) is str:
        return storable(value)
    if value is None or type(value) in (bool, int) or (type(value) is float and isfinite(value)):
        return value
    if type(value) is list:
        return [freeze(each) for each in value]
    if type(value) is dict and _TYPE not in value and all(type(key) is str for key in value):
        return {storable(key): freeze(each) for key, each in value.items()}
    if type(value) in _COLLECTIONS:
        items = map(list, value.items()) if type(value) is dict else value
        return {_TYPE: type(value).__name__, "value": [freeze(each) for each in items]}
    if type(value) is float:
        return {_TYPE: "float", "value": str(value)}
    if type(value) is bytes:
        return {_TYPE: "bytes", "value": value.hex()}
    if hasattr(value, "__next__"):  # Reading it would use it up.
        return str(value)
    frozen = {_TYPE: name_of(type(value)), "value": plain(value)}
    if not is_same(thaw(frozen), value):  # A model may be written by aliases that it isn't read by.
        by_name = frozen | {"value": plain(value, by_alias=False), "by_name": True}
        return by_name if is_same(thaw(by_name), value) else frozen
    return frozen


def thaw(data: Any) -> Any:
    """The reverse of `freeze`. A class that is gone, or no longer fits, leaves plain data."""
    if isinstance(data, list):
        return [thaw(each) for each in data]
    if not isinstance(data, dict):
        return data
    if _TYPE not in data:
        return {key: thaw(each) for key, each in data.items()}
    with suppress(Exception):
        if data[_TYPE] in _READERS:
            return _READERS[data[_TYPE]](thaw(data["value"]))
        adapter, json = _adapter(class_named(data[_TYPE])), msgspec.json.encode(data["value"])
        return adapter.validate_json(json, by_name=data.get("by_name"))
    return data["value"]
