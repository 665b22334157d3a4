"""Typed values to and from JSON, so that a first run sees what a replay would."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any, get_origin

import msgspec
from msgspec import inspect

from harness.define import exactness
from harness.define.errors import BadValue, DefinitionError
from harness.define.handle import Handle, Host
from harness.define.unread import unread_field

_decoding_for: ContextVar[Host] = ContextVar("decoding_for")


class _Unsupported(TypeError):
    pass


def _to_builtin(value: Any, exact: bool = True) -> Any:
    if isinstance(value, Handle):
        return value.id
    if isinstance(value, PurePath | str):
        return str.__str__(value) if isinstance(value, str) else str(value)
    if hasattr(value, "model_dump"):
        unset = exactness.unset_fields(value) if exact else None
        return value.model_dump(mode="json", by_alias=True, round_trip=True, exclude=unset or None)
    raise _Unsupported(value)


def _from_builtin(annotation: Any, value: Any) -> Any:
    cls = get_origin(annotation) or annotation
    if isinstance(value, cls):
        return value
    if hasattr(cls, "model_validate_json"):
        return cls.model_validate_json(_encode(value))
    if not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    return Handle(value, _decoding_for.get()) if cls is Handle else cls(value)


_encode = msgspec.json.Encoder(enc_hook=_to_builtin).encode


def json_to_read(value: Any) -> str:
    """A value as JSON for a reader who doesn't know its type, and so needs its defaults too."""
    return msgspec.json.encode(value, enc_hook=lambda each: _to_builtin(each, False)).decode()


def _nodes(node: Any, seen: set[int]) -> Iterator[inspect.Type]:
    if isinstance(node, tuple):
        for item in node:
            yield from _nodes(item, seen)
    elif isinstance(node, inspect.Field):
        yield from _nodes(node.type, seen)
    elif isinstance(node, inspect.Type) and id(node) not in seen:
        seen.add(id(node))
        yield node
        yield from _nodes(msgspec.structs.astuple(node), seen)


class Codec:
    """Stores values of one declared type exactly, or refuses them. `subject` is for messages."""

    def __init__(self, annotation: Any, subject: str) -> None:
        self.annotation = annotation
        self.subject = subject
        try:
            self._decode = msgspec.json.Decoder(annotation, dec_hook=_from_builtin).decode
            nodes = list(_nodes(inspect.type_info(annotation), set()))
        except (TypeError, NameError) as error:
            raise DefinitionError(f"{subject} can't be stored as JSON: {error}") from error
        custom = [node.cls for node in nodes if isinstance(node, inspect.CustomType)]
        models = [cls for cls in custom if hasattr(cls, "model_validate_json")]
        for cls in custom:
            if cls not in (Handle, object, *models) and not issubclass(cls, PurePath | str):
                raise DefinitionError(
                    f"{subject} can't be stored as JSON, because of the type {cls.__qualname__}: "
                    "use plain data, or pass live objects through `deps`"
                )
        self._has_handles = Handle in custom
        # `==` overlooks a lost time zone, and fields that a class leaves out of its comparison.
        lenient = inspect.DateTimeType | inspect.TimeType | inspect.DataclassType
        self._equality_suffices = not models and not any(isinstance(n, lenient) for n in nodes)

    def decode(self, data: bytes | msgspec.Raw, host: Host | None = None) -> Any:
        """Read a stored value. Handles inside it belong to `host`."""
        if self._has_handles and host is not None:
            _decoding_for.set(host)
        try:
            return self._decode(data)
        except Exception as error:  # A class's own checks can raise anything.
            raise BadValue(f"{self.subject}: {error}") from None

    def decode_whole(self, data: bytes | msgspec.Raw, host: Host | None = None) -> Any:
        """As `decode`, but refuse JSON with a field that the type doesn't know and would drop."""
        value, data = self.decode(data, host), bytes(data)
        again = _encode(value)
        if again != data and (
            path := unread_field(data, lambda probed: _encode(self.decode(probed, host)), again)
        ):
            raise BadValue(f"{self.subject}: `{path}` is stored, but the type has no such field")
        return value

    def convert(self, value: Any, host: Host | None = None, *, strict: bool = True) -> Any:
        """Turn JSON-like data into the declared type. Without `strict`, "3" passes as 3."""
        if self._has_handles and host is not None:
            _decoding_for.set(host)
        try:
            return msgspec.convert(
                value, self.annotation, strict=strict, str_keys=True, dec_hook=_from_builtin
            )
        except Exception as error:
            raise BadValue(f"{self.subject}: {error}") from None

    def pack(self, value: Any, bytes_max: int, host: Host | None = None) -> tuple[msgspec.Raw, Any]:
        """The JSON of `value`, and the copy that reading that JSON gives."""
        try:
            return self._pack(value, bytes_max, host)
        except RecursionError:
            raise self._refusal("it nests too deeply, or contains itself") from None
        except BadValue:
            raise
        except Exception as error:  # Its own `==`, say.
            raise self._refusal(f"comparing it with its copy raised {error!r}") from None

    def dump(self, value: Any, bytes_max: int, host: Host | None = None) -> msgspec.Raw:
        """The JSON of `value`, checked as by `pack`."""
        return self.pack(value, bytes_max, host)[0]

    def pack_named(
        self,
        named: Mapping[str, Any],
        bytes_max: int,
        host: Host | None,
        *,
        strict: bool,
        typed: bool,
    ) -> tuple[msgspec.Raw, Any]:
        """As `pack`, from the fields by name. `typed` says that they may need no converting."""
        if typed:
            try:
                return self.pack(self.annotation(**named), bytes_max, host)
            except (BadValue, TypeError):
                pass  # Converting may help, and if it doesn't, its error names the argument.
        return self.pack(self.convert(named, host, strict=strict), bytes_max, host)

    def _pack(self, value: Any, bytes_max: int, host: Host | None) -> tuple[msgspec.Raw, Any]:
        try:
            data = _encode(value)
        except _Unsupported as error:
            (culprit,) = error.args
            path = exactness.path_of(value, culprit) or "$"
            raise self._refusal(f"`{path}` is a {type(culprit).__name__}, not plain data") from None
        except (TypeError, ValueError, AttributeError, msgspec.EncodeError) as error:
            raise self._refusal(exactness.flaw(value) or str(error)) from None
        if len(data) > bytes_max:
            raise self._refusal(
                f"it takes {len(data):,} bytes, and `value_bytes_max` is {bytes_max:,}: "
                "keep it in a file and pass the path"
            )
        if len(data) > exactness.NESTING_MAX and exactness.nests_too_deeply(data):
            raise self._refusal(f"it nests more than {exactness.NESTING_MAX} levels deep")
        try:
            copy = self.decode(data, host)
        except BadValue:
            if found := exactness.flaw(value):
                raise self._refusal(found) from None
            raise
        if not (self._equality_suffices and copy == value) and (
            found := exactness.difference(value, copy)
        ):
            raise self._refusal(exactness.flaw(value) or found)
        return msgspec.Raw(data), copy

    def _refusal(self, cause: str) -> BadValue:
        return BadValue(f"{self.subject} can't be stored: {cause}")


def _codec_of(annotation: Any) -> Codec:
    name = "the value" if annotation is Any else getattr(annotation, "__name__", str(annotation))
    return Codec(annotation, name)


codec_of: Callable[[Any], Codec] = functools.lru_cache(maxsize=1024)(_codec_of)
"""The shared codec of a type that belongs to no one definition, such as a signal."""


def storable(text: str) -> str:
    """`text` with lone surrogates and NULs spelled out, since no store holds them as text."""
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return text.replace("\0", "\\x00")
