"""Stores values and exceptions whose types nobody declared. Reading one imports nothing."""

import functools
import sys
from contextlib import suppress
from math import isfinite
from typing import Any

import msgspec
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from harness.extend import looks_secret, redact, storable

_TYPE = "@type"
_adapter = functools.lru_cache(maxsize=256)(TypeAdapter[Any])


def _name_of(value: object) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), sys.modules[module])


def plain(value: Any) -> Any:
    """As JSON data. What has no such form becomes its text."""
    return to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="strings")


def freeze(value: Any) -> Any:
    """`plain`, with each class that JSON lacks noted for `thaw`."""
    if type(value) is str:
        return storable(value)
    if value is None or type(value) in (bool, int) or (type(value) is float and isfinite(value)):
        return value
    if type(value) in (list, tuple):
        return [freeze(each) for each in value]
    if type(value) is dict and _TYPE not in value and all(type(key) is str for key in value):
        return {key: freeze(each) for key, each in value.items()}
    return {_TYPE: _name_of(value), "value": plain(value)}


def thaw(data: Any) -> Any:
    """The reverse of `freeze`. A class that is gone, or no longer fits, leaves plain data."""
    if isinstance(data, list):
        return [thaw(each) for each in data]
    if not isinstance(data, dict):
        return data
    if _TYPE not in data:
        return {key: thaw(each) for key, each in data.items()}
    with suppress(Exception):
        return _adapter(_class_named(data[_TYPE])).validate_json(msgspec.json.encode(data["value"]))
    return data["value"]


def _is_secret(name: str) -> bool:
    return name == "headers" or looks_secret(name, "")


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        named = {storable(str(key)): each for key, each in value.items()}
        return {key: None if _is_secret(key) else _redacted(each) for key, each in named.items()}
    if isinstance(value, list | tuple):
        return [_redacted(each) for each in value]
    if isinstance(value, str):
        return redact(storable(value[:4096]))
    return plain(value) if isinstance(value, int | float) else None


def freeze_error(error: BaseException) -> dict[str, Any]:
    """An exception's class, and what is plain data among its arguments and fields."""
    group = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return {
        _TYPE: _name_of(error),
        "args": _redacted(error.args),
        "fields": _redacted(vars(error)),
        "group": [freeze_error(each) for each in group],
    }


def thaw_error(data: dict[str, Any]) -> Exception | None:
    """The exception again, so that a rerun catches what the first run caught."""
    with suppress(Exception):
        if issubclass(cls := _class_named(data[_TYPE]), Exception):
            if data["group"]:
                return cls(data["args"][0], [*map(thaw_error, data["group"])])  # type: ignore[no-any-return]
            error: Exception = cls.__new__(cls)
            error.args = tuple(data["args"])
            vars(error).update(data["fields"])
            return error
    return None
