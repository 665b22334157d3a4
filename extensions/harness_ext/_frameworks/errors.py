"""Stores an exception, so that a rerun catches what the first run caught. It imports nothing."""

import datetime
import enum
import sys
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any, cast
from uuid import UUID

from pydantic_core import PydanticCustomError, ValidationError

from harness.extend import looks_secret, redact, storable
from harness_ext._frameworks.values import class_named, freeze, name_of, thaw

_CHARS_MAX = 4096
_DEPTH_MAX = 8
_TIMES = datetime.date, datetime.time, datetime.timedelta
_SIMPLE = (int, float, Decimal, UUID, PurePath, enum.Enum, *_TIMES)
_STAND_IN = "_harness_stand_in"


def _is_secret(name: object) -> bool:
    return name == "headers" or looks_secret(str(name), "")


def _redacted(value: Any, depth: int = 0) -> Any:
    """What is plain data in a value, without its secrets."""
    if isinstance(value, _SIMPLE):
        return value
    if isinstance(value, str):
        return redact(storable(value[:_CHARS_MAX]))
    if isinstance(value, bytes):
        return redact(value[:_CHARS_MAX].decode("latin-1")).encode("latin-1", "replace")
    if isinstance(value, dict) and depth < _DEPTH_MAX:
        return {
            _redacted(key): None if _is_secret(key) else _redacted(each, depth + 1)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple) and depth < _DEPTH_MAX:
        items = [_redacted(each, depth + 1) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return None


def _slots(error: BaseException) -> dict[str, Any]:
    """The fields that `vars` lacks, such as `errno`. An unset one of Python's reads as None."""
    return {
        name: value
        for cls in type(error).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
        if (value := getattr(error, name, None)) is not None
    }


def _address(cls: type) -> str:
    """A class's name or, if that doesn't lead to it, the name of a global that holds it."""
    if class_named(name := name_of(cls)) is not cls:
        for module_name, module in [*sys.modules.items()]:
            for variable, value in [*getattr(module, "__dict__", {}).items()]:
                if value is cls:
                    return f"{module_name}:{variable}"
    return name


def _text(error: BaseException) -> str | None:
    with suppress(Exception):
        return redact(storable(str(error)[:_CHARS_MAX]))
    return None


def freeze_error(error: BaseException, depth: int = 0) -> dict[str, Any]:
    """An exception's classes, text and cause, and what is data among its arguments and fields."""
    classes = [c for c in type(error).__mro__ if issubclass(c, Exception)]
    data = {
        "classes": [_address(each) for each in classes if _STAND_IN not in vars(each)],
        "text": _text(error),
        "args": freeze(_redacted(error.args)),
        "fields": freeze(_redacted(vars(error) | _slots(error))),
    }
    if isinstance(error, BaseExceptionGroup):
        data["group"] = [freeze_error(each, depth) for each in error.exceptions]
    if isinstance(error, ValidationError):
        lines = [[each["type"], each["msg"], each["loc"]] for each in error.errors()]
        data["invalid"] = freeze(_redacted([error.title, lines]))
    if isinstance(error.__cause__, Exception) and depth < _DEPTH_MAX:
        data["cause"] = freeze_error(error.__cause__, depth + 1)
    return data


def _below(cls: type[Exception]) -> Iterator[type[Exception]]:
    for each in type.__subclasses__(cls):
        yield each
        yield from _below(each)


def _classes_at(address: str) -> list[type[Exception]]:
    """A class that a function makes has no address of its own, and may have been made twice."""
    if isinstance(cls := class_named(address), type) and issubclass(cls, Exception):
        return [cls]
    return [c for c in _below(Exception) if name_of(c) == address and _STAND_IN not in vars(c)]


def _stand_in(address: str, bases: list[type[Exception]], **members: Any) -> type[Exception]:
    """A class of this name that an `except` for any of the bases catches."""
    module, _, path = address.partition(":")
    last = [c for c in bases if not any(c is not other and c in other.__mro__ for other in bases)]
    members |= {_STAND_IN: True, "__module__": module, "__qualname__": path}
    return type(path.rpartition(".")[2], tuple(dict.fromkeys(last)), members)


def _instance(cls: Any, data: dict[str, Any]) -> Exception:
    """Its constructor isn't called, since nothing says what that takes."""
    error: Any
    if "group" in data:
        members = [*map(thaw_error, data["group"])]
        error = BaseExceptionGroup.__new__(cls, thaw(data["args"])[0], members)
    elif "invalid" in data:
        title, lines = thaw(data["invalid"])
        details = [
            {"type": PydanticCustomError(kind, "{m}", {"m": words}), "loc": at, "input": None}
            for kind, words, at in lines
        ]
        error = cls.from_exception_data(title, details)
    else:
        native = next(each for each in cls.__mro__ if each.__module__ == "builtins")
        error = native.__new__(cls)
        BaseException.__setattr__(error, "args", thaw(data["args"]))
    for name, value in thaw(data["fields"]).items():
        with suppress(AttributeError, TypeError):  # It is read-only, or wasn't data.
            BaseException.__setattr__(error, name, value)
    return cast(Exception, error)


def thaw_error(data: dict[str, Any]) -> Exception:
    """The exception again. If its class is gone, it has one of that name, with the same bases."""
    names, text = data["classes"], data["text"]
    found = [_classes_at(name) for name in names]
    error = Exception(text)
    for skipped in range(len(found)):
        bases = [cls for classes in found[skipped:] for cls in classes]
        with suppress(Exception):
            is_known = not skipped and len(found[0]) == 1
            error = _instance(bases[0] if is_known else _stand_in(names[0], bases), data)
            if text is not None and _text(error) != text:  # It was made from more than data.
                error = _instance(_stand_in(names[0], [type(error)], __str__=lambda _: text), data)
            break
    if "cause" in data:
        BaseException.__setattr__(error, "__cause__", thaw_error(data["cause"]))
    return error
