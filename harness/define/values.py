"""Typed values to and from JSON, so that a first run sees what a replay would."""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from harness.define.codec import exactness
from harness.define.codec.forms import SHOWN, Unsupported, decoding_for, encode, to_builtin
from harness.define.codec.guards import Guard, is_plain
from harness.define.codec.mixed import Forms
from harness.define.codec.repair import repair
from harness.define.codec.shapes import Shape, is_field_info, is_struct, shape_of
from harness.define.codec.unread import unread_field
from harness.define.errors import BadValue, DefinitionError
from harness.define.handle import Handle, Host
from harness.define.schema import schema_of


class Packed(msgspec.Struct, gc=False):
    """A stream's entry as JSON that is known to come back, and so needs no codec."""

    json: bytes


class Codec:
    """Stores values of one declared type exactly, or refuses them. `subject` is for messages."""

    def __init__(self, annotation: Any, subject: str) -> None:
        self.annotation = annotation
        self.subject = subject
        self._forms = Forms()
        self._guard: Guard | None = None  # Made at first use, once every class is defined.
        try:
            self._shape = shape_of(annotation)
            shapes = list(self._shape.reach())
            self._form = self._forms.of(self._shape)
            for shape in shapes:
                self._check(shape)
            self._form.check()
            self._models = [self._forms.model(each) for each in shapes if each.kind == "pydantic"]
            if obstacle := self._obstacle(self._shape, set()):
                raise TypeError(obstacle)
        except (TypeError, NameError, ImportError) as error:
            raise DefinitionError(f"{subject} can't be stored as JSON: {error}") from error
        self._load = self._form.loader()
        self._encode_sure: Callable[[Any], bytes] = encode if self._form.is_native else self._encode
        self._has_handles = any(shape.cls is Handle for shape in shapes)

    def _check(self, shape: Shape) -> None:
        """Raise TypeError for a part of the type that can't be stored."""
        if shape.kind == "opaque":
            raise TypeError(
                f"it has the type {shape.name}: use plain data, or pass live objects through `deps`"
            )
        if shape.kind == "record" and inspect.isabstract(shape.cls):
            raise TypeError(f"{shape.name} is abstract: declare a union of its subclasses")
        for field in shape.fields:
            if is_field_info(field.default):
                raise TypeError(
                    f"the default of {shape.name}.{field.name} is pydantic's `Field`, which this "
                    f"class would ignore: write `{field.name}: Annotated[T, Field(...)]`"
                )
        first = shape.members[0].bare if shape.members else shape
        if shape.kind == "dict" and (
            first.kind not in ("any", "scalar", "literal", "union")
            or first.cls in (bool, type(None))
        ):
            raise TypeError(
                f"the keys of {shape.annotation} are not like text or numbers: use a list of pairs"
            )
        in_set = shape.kind == "items" and shape.cls in (set, frozenset)
        if in_set and _is_mutable(first.cls):
            raise TypeError(f"a set can't hold {first.name}, which is mutable: use a list")
        if not (form := self._forms.of(shape)).is_native:
            form.check()

    def _obstacle(self, shape: Shape, seen: set[Shape]) -> str | None:
        """Why no value can come back. A part that a value can do without is no obstacle."""
        if shape in seen or shape.kind == "union":
            return None
        seen.add(shape)
        if shape.kind == "pydantic":
            model = self._forms.model(shape)
            return model.obstacle() if model.is_defined else None
        needed = [field for field in shape.fields if field.required]
        if hasattr(shape.cls, "__attrs_attrs__") and self._forms.of(shape).is_native:
            for field in needed:
                if field.name.startswith("_"):
                    return f"{shape.name}.{field.name} is private, and so is not stored: rename it"
        inner = (*shape.members, *(field.shape for field in needed))
        return next(filter(None, (self._obstacle(each, seen) for each in inner)), None)

    @functools.cached_property
    def may_hold_secret(self) -> bool:
        """Whether it has a part, optional or not, whose value pydantic would mask."""
        return any(model.is_defined and model.may_mask() for model in self._models)

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the input that `convert` takes."""
        return schema_of(self.annotation)

    def _make_guard(self) -> Guard:
        guard = Guard(self._shape, lambda shape: self._forms.model(shape).shape)
        if guard.models and not guard.has_aliases:
            from harness.define.codec.unset import encoder_of

            self._encode_sure = encoder_of(guard.models)
        self._guard = guard
        return guard

    def _encode(self, value: Any, way: int = 0) -> bytes:
        return encode(self._form.write(value, way))

    def decode(self, data: Any, host: Host | None = None, strict: bool | None = None) -> Any:
        """Read stored JSON, or with `strict`, JSON-like data. Handles in it belong to `host`."""
        if self._has_handles and host is not None:
            decoding_for.set(host)
        try:
            return self._load(data) if strict is None else self._form.read(data, strict)
        except Exception as error:  # A class's own checks can raise anything.
            raise BadValue(f"{self.subject}: {error}") from None

    def decode_whole(self, data: bytes | Raw, host: Host | None = None) -> Any:
        """As `decode`, but refuse JSON with a field that the type doesn't know and would drop."""
        value, data = self.decode(data, host), bytes(data)
        if (again := self._rewrite(value)) != data:
            known = {key for model in self._models for key in model.written_keys}
            path = unread_field(data, again, lambda d: self._rewrite(self.decode(d, host)), known)
            if path:
                raise BadValue(
                    f"{self.subject}: `{path}` is stored, but the type has no such field"
                )
        return value

    def _rewrite(self, value: Any) -> bytes:
        with contextlib.suppress(Exception):  # An excluded field may hold a live object.
            return self._encode(value)
        try:
            return self._encode(value, 1)
        except Exception as error:
            raise self._refusal(str(error)) from None

    def convert(self, value: Any, host: Host | None = None, *, strict: bool = True) -> Any:
        """Turn JSON-like data into the declared type.

        Without `strict`, it also takes what has only one meaning, such as "3" for 3.
        """
        return self.decode(self._prepared(value, strict), host, strict)

    def _prepared(self, value: Any, strict: bool) -> Any:
        return value if strict else self._repaired(value, self.schema)

    def _repaired(self, value: Any, schema: dict[str, Any]) -> Any:
        try:
            return repair(value, schema)
        except RecursionError:
            raise self._refusal("it nests too deeply, or contains itself") from None

    def pack(self, value: Any, bytes_max: int, host: Host | None = None) -> tuple[Raw, Any]:
        """The JSON of `value`, and the copy that reading that JSON gives."""
        return self.opened(self.seal(value, bytes_max, host), host)

    def opened(self, sealed: tuple[Raw, Any], host: Host | None) -> tuple[Raw, Any]:
        """What `seal` gave, with the copy made."""
        data, read = sealed
        return (data, self.decode(data, host)) if read is data else sealed

    def dump(self, value: Any, bytes_max: int, host: Host | None = None) -> Raw:
        """The JSON of `value`, checked as by `pack`."""
        return self.seal(value, bytes_max, host)[0]

    def in_full(self, value: Any) -> bytes:
        """A value's stored JSON, with the defaults that are left out of that."""
        with contextlib.suppress(Exception):  # An excluded field may hold a live object.
            return encode(self._form.write(value, 2))
        return self.show(value)

    def show(self, value: Any) -> bytes:
        """A value's JSON for outsiders, as `schema_of(..., shown=True)` describes it."""
        return self._encode(value, SHOWN)

    def seal_named(
        self,
        named: Mapping[str, Any],
        bytes_max: int,
        host: Host | None,
        *,
        strict: bool,
        typed: bool,
    ) -> tuple[Raw, Any]:
        """As `seal`, from the fields by name. `typed` says that they may need no converting."""
        if typed:
            try:
                return self.seal(self.annotation(**named), bytes_max, host)
            except (BadValue, TypeError):
                pass  # Converting may help, and if it doesn't, its error names the argument.
        given = self._prepared(named, strict)
        given = dict(given) if isinstance(given, Mapping) else given
        value = self.decode(given, host, strict)
        packed = self.seal(value, bytes_max, host)
        # What a client packed comes out as it went in, which is far quicker to see.
        is_same = is_plain(given) and _is_written_as(given, packed[0])
        if not is_same and (lost := exactness.loss(given, value)):
            raise BadValue(f"{self.subject}: {lost}")
        return packed

    def seal(self, value: Any, bytes_max: int, host: Host | None) -> tuple[Raw, Any]:
        """As `pack`. If reading is sure to give the value, the JSON stands in for the copy."""
        try:
            guard = self._guard or self._make_guard()
            try:
                is_sure = guard.accepts(value)
            except (AttributeError, KeyError):  # A field that was never set.
                is_sure = False
            if is_sure:
                data = self._write(value, self._encode_sure, bytes_max, guard.unbounded)
                if not guard.altered:
                    return data, self.decode(data, host) if guard.limited else data
                # Two values that a guard accepts are the same if their JSON is.
                with contextlib.suppress(BadValue, AttributeError, KeyError, UnicodeError):
                    read = self.decode(data, host)
                    if guard.accepts(read) and Raw(self._encode_sure(read)) == data:
                        return data, read
            refusals = []
            for way in range(3 if self._models else 1):
                try:
                    return self._compare(value, way, bytes_max, host)
                except BadValue as refusal:
                    refusals.append(refusal)
            found = exactness.flaw(value)
        except RecursionError:
            raise self._refusal("it nests too deeply, or contains itself") from None
        except BadValue:
            raise
        except Exception as error:  # Its own `==`, say.
            raise self._refusal(f"checking it raised {type(error).__name__}: {error}") from None
        raise self._refusal(found) if found else refusals[0]

    def runs_no_checks(self, value: Any) -> bool:
        """Whether a value is sure to come back, whatever text its `str` and `bytes` hold."""
        guard = self._guard or self._make_guard()
        with contextlib.suppress(AttributeError, KeyError, RecursionError):
            return not guard.limited and guard.accepts(value)
        return False

    def _compare(self, value: Any, way: int, bytes_max: int, host: Host | None) -> tuple[Raw, Any]:
        data = self._write(value, functools.partial(self._encode, way=way), bytes_max, True)
        read = self.decode(data, host)
        if found := exactness.difference(value, read):
            raise self._refusal(found)
        return data, read

    def _write(
        self, value: Any, to_json: Callable[[Any], bytes], bytes_max: int, may_nest: bool
    ) -> Raw:
        try:
            data = to_json(value)
        except Unsupported as error:
            (culprit,) = error.args
            path = exactness.path_of(value, culprit) or "$"
            raise self._refusal(f"`{path}` is a {type(culprit).__name__}, not plain data") from None
        except RecursionError:
            raise
        except Exception as error:  # A class's own serializer can raise anything.
            raise self._refusal(exactness.flaw(value) or str(error)) from None
        if len(data) > bytes_max:
            raise self._refusal(
                f"it takes {len(data):,} bytes, and `value_bytes_max` is {bytes_max:,}: "
                "keep it in a file and pass the path"
            )
        if may_nest and len(data) > exactness.NESTING_MAX and exactness.nests_too_deeply(data):
            raise self._refusal(f"it nests more than {exactness.NESTING_MAX} levels deep")
        return Raw(data)

    def _refusal(self, cause: str) -> BadValue:
        return BadValue(f"{self.subject} can't be stored: {cause}")


def _is_written_as(plain: Any, data: Raw) -> bool:
    with contextlib.suppress(UnicodeError):
        return Raw(encode(plain)) == data
    return False


def _is_mutable(cls: Any) -> bool:
    if is_struct(cls) and "__hash__" not in vars(cls):
        return bool(cls.__struct_config__.eq and not cls.__struct_config__.frozen)
    return isinstance(cls, type) and cls.__hash__ is None


def json_to_read(value: Any) -> str:
    """A value as JSON for a reader who doesn't know its type, and so needs its defaults too."""
    if "pydantic.dataclasses" in sys.modules:
        value = _shown_by_pydantic(value)
    return msgspec.json.encode(value, enc_hook=_to_show).decode()


def _shown_by_pydantic(value: Any) -> Any:
    """msgspec would take pydantic's dataclasses for plain ones, and show their excluded fields."""
    if hasattr(value, "__pydantic_serializer__"):
        return _to_show(value)
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_shown_by_pydantic, value))
    if isinstance(value, dict):
        return {key: _shown_by_pydantic(item) for key, item in value.items()}
    if not isinstance(value, Mapping) and (members := list(exactness.parts(value))):
        value = copy.copy(value)
        put: Any = msgspec.structs.force_setattr if is_struct(type(value)) else object.__setattr__
        for step, item in members:
            put(value, step.removeprefix("."), _shown_by_pydantic(item))
    return value


def _to_show(value: Any) -> Any:
    try:
        return to_builtin(value)
    except Unsupported:
        if "pydantic_core" not in sys.modules:
            raise
        return sys.modules["pydantic_core"].to_jsonable_python(value, by_alias=True, fallback=str)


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
