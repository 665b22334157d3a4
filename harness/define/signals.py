"""Messages to a task, and which classes of them some code takes."""

from collections.abc import Iterable
from types import UnionType
from typing import Any, Generic, TypeVar, Union, get_args, get_origin

import msgspec

from harness.define.errors import DefinitionError
from harness.define.values import Codec, codec_of

T_co = TypeVar("T_co", covariant=True)
Family = dict[str, type["Signal"]]
"""Classes of signals, by the names under which they are stored."""


class Signal(msgspec.Struct):
    """The base of messages to a task. A signal is known by the name of its class."""


class Query(Signal, Generic[T_co]):
    """A signal whose sender can wait, with `request`, for the `T` that `ctx.reply` is given."""


def members(annotation: Any) -> tuple[Any, ...]:
    """The sides of a union, or else the annotation alone."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def is_signal(cls: object) -> bool:
    """Whether this is a class of signals."""
    return get_origin(cls) is None and isinstance(cls, type) and issubclass(cls, Signal)


def awaited_classes(annotations: Iterable[Any]) -> list[type[Signal]]:
    """The classes of signals that a wait names, alone or in unions."""
    classes = [cls for each in annotations for cls in members(each)]
    for cls in classes:
        if not is_signal(cls):
            raise DefinitionError(f"only a subclass of Signal can be received, not {cls!r}")
    return classes


def family_of(classes: Iterable[type[Signal]]) -> Family:
    """These classes, and their subclasses at any remove."""
    found = list(classes)
    for cls in found:
        found += reversed(cls.__subclasses__())
    return {cls.__name__: cls for cls in reversed(found)}


def reply_codec(cls: type[Signal]) -> Codec:
    """What the reply to a signal of this class must fit. For a plain signal, that is plain data."""
    for base in cls.__mro__:
        for parent in vars(base).get("__orig_bases__", ()):
            if get_origin(parent) is Query and not isinstance(get_args(parent)[0], TypeVar):
                return codec_of(get_args(parent)[0])
    return codec_of(Any)
