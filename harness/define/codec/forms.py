"""Reads and writes the values of a shape that msgspec handles whole."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, get_origin

import msgspec
from msgspec import Raw

from harness.define.codec.shapes import Shape
from harness.define.handle import Handle, Host

if TYPE_CHECKING:
    from harness.define.codec.mixed import Forms

decoding_for: ContextVar[Host] = ContextVar("decoding_for")
SHOWN = -1
"""The way of writing that is for outsiders. The ways from 0 are for the journal."""


class Unsupported(TypeError):
    """Its argument is an object that JSON has no form for."""


class Misfit(ValueError):
    """Input that its type refuses, at `path`."""

    def __init__(self, text: str, path: str = "") -> None:
        self.text, self.path = text, path

    def __str__(self) -> str:
        return f"{self.text} - at `${self.path}`" if self.path else self.text


def to_builtin(value: Any) -> Any:
    """What stands in JSON for the few classes that msgspec doesn't know."""
    if isinstance(value, Handle):
        return value.id
    if isinstance(value, PurePath | str):
        return str.__str__(value) if isinstance(value, str) else str(value)
    raise Unsupported(value)


def _from_builtin(annotation: Any, value: Any) -> Any:
    cls = get_origin(annotation) or annotation
    if isinstance(value, cls):
        return value
    if not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    return decoding_for.get().handle_for(value) if cls is Handle else cls(value)


encode = msgspec.json.Encoder(enc_hook=to_builtin).encode


class Form:
    """A shape that msgspec handles whole. Its subclasses hand their members to other forms.

    `read` takes JSON if `strict` is None, and otherwise JSON-like data. `write` gives what
    `encode` takes, and leaves alone a value of another type, which its copy will then betray.
    """

    def __init__(self, shape: Shape, forms: "Forms") -> None:
        self.shape, self.forms = shape, forms
        self.is_native = type(self) is Form

    def outline(self, later: Any) -> Any:
        """The type that msgspec reads, with `later` in the place of what it leaves to others."""
        return self.shape.annotation

    def check(self) -> None:
        """Raise TypeError if nothing could be read."""
        _ = self.decode

    @functools.cached_property
    def decode(self) -> Callable[[Any], Any]:
        """Reads JSON as the outline."""
        return msgspec.json.Decoder(self.outline(Raw), dec_hook=_from_builtin).decode

    @functools.cached_property
    def _loose(self) -> Any:
        return self.outline(Any)

    def _parse(self, data: Any, strict: bool | None) -> Any:
        if strict is None:
            return self.decode(data)
        return msgspec.convert(
            data, self._loose, strict=strict, str_keys=True, dec_hook=_from_builtin
        )

    def read(self, data: Any, strict: bool | None) -> Any:
        """The value that `data` stands for."""
        return self._parse(data, strict)

    def loader(self) -> Callable[[Any], Any]:
        """`read` for JSON, by the shortest way."""
        return self.decode if self.is_native else functools.partial(self.read, strict=None)

    def write(self, value: Any, way: int) -> Any:
        """What to encode for `value`."""
        return value

    @functools.cached_property
    def _members(self) -> list["Form"]:
        shapes = self.shape.members or [field.shape for field in self.shape.fields]
        return [self.forms.of(each) for each in shapes]

    def slot(self, later: Any) -> Any:
        """What stands for this form in the outline of another."""
        return self.shape.annotation if self.is_native else later

    def finish(self, item: Any, strict: bool | None, step: str | int) -> Any:
        """Read a member that the outline left for later."""
        if self.is_native:
            return item
        try:
            return self.read(item, strict)
        except msgspec.ValidationError as error:
            text, _, path = str(error).partition(" - at `$")
            misfit = Misfit(text, path.removesuffix("`"))
        except Misfit as error:
            misfit = error
        misfit.path = (f"[{step}]" if isinstance(step, int) else step) + misfit.path
        raise misfit
