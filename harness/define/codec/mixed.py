"""Forms for what msgspec can't handle whole: it reads an outline, and members read the rest."""

import dataclasses
import enum
import functools
import operator
import types
from typing import TYPE_CHECKING, Annotated, Any, Literal

import attrs
import msgspec
from msgspec import Raw

from harness.define.codec.forms import SHOWN, Form, Misfit, encode
from harness.define.codec.guards import is_plain
from harness.define.codec.shapes import Shape, is_struct, is_typed_dict, tags_of

if TYPE_CHECKING:
    from harness.define.codec.models import Model

_ABSENT = object()


class Forms:
    """The forms of all the shapes in one annotation."""

    def __init__(self) -> None:
        self._made: dict[Shape, Form] = {}
        self._models: dict[Shape, Model] = {}

    def model(self, shape: Shape) -> "Model":
        """pydantic's view of a shape that is its own."""
        if shape not in self._models:
            from harness.define.codec.models import Model

            self._models[shape] = Model(shape.annotation)
        return self._models[shape]

    def of(self, shape: Shape) -> Form:
        """The form of a shape."""
        if shape not in self._made:
            kind = _KINDS[shape.kind] if any(map(_is_beyond_msgspec, shape.reach())) else Form
            self._made[shape] = kind(shape, self)
        return self._made[shape]

    def tags(self, union: Shape) -> tuple[str, dict[Any, Shape]] | None:
        """The key that tells a union's objects apart, and the member for each value of it."""
        objects = {}
        for member in union.members:
            if member.bare.kind == "pydantic" and hasattr(member.bare.cls, "model_fields"):
                objects[self.model(member.bare).tags] = member
            elif _is_object(member.bare):
                objects[member.bare] = member
        if len(objects) < 2:
            return None
        if (found := tags_of(list(objects))) is None:
            raise TypeError(
                f"JSON can't tell {' and '.join(each.name for each in objects)} apart: give each "
                "a field such as `kind: Literal['card'] = 'card'`, with a value of its own"
            )
        return found[0], {tag: objects[record] for tag, record in found[1].items()}


def is_array(record: Shape) -> bool:
    """Whether a record is written as an array, without its keys."""
    cls = record.cls
    return bool(cls.__struct_config__.array_like) if is_struct(cls) else issubclass(cls, tuple)


def _is_object(shape: Shape) -> bool:
    return shape.kind == "record" and not is_array(shape)


def _is_beyond_msgspec(shape: Shape) -> bool:
    if shape.kind == "union":
        objects = [each.bare.cls for each in shape.members if _is_object(each.bare)]
        return len(objects) > 1 and not all(
            is_struct(cls) and cls.__struct_config__.tag is not None for cls in objects
        )
    if shape.kind == "literal":
        return any(isinstance(each, enum.Enum) for each in shape.values)
    return shape.kind == "pydantic" or (shape.kind == "noted" and shape.recursive)


class _Pydantic(Form):
    @functools.cached_property
    def _model(self) -> "Model":
        return self.forms.model(self.shape)

    def check(self) -> None:
        _ = self._model

    def read(self, data: Any, strict: bool | None) -> Any:
        try:
            if strict is None:
                return self._model.load(bytes(data))
            return self._model.convert(data, encode(data) if is_plain(data) else None, not strict)
        except ValueError as error:
            if found := self._model.complaint(error):
                raise Misfit(*found) from None
            raise

    def write(self, value: Any, way: int) -> Any:
        return Raw(self._model.show(value) if way == SHOWN else self._model.write(value, way))


class _Literal(Form):
    """One with members of an enum, as tags often are."""

    @functools.cached_property
    def _by_json(self) -> dict[Any, Any]:
        return {getattr(each, "value", each): each for each in self.shape.values}

    def outline(self, later: Any) -> Any:
        return Literal[*self._by_json]

    def read(self, data: Any, strict: bool | None) -> Any:
        return self._by_json[self._parse(getattr(data, "value", data), strict)]


class _Noted(Form):
    def outline(self, later: Any) -> Any:
        if not self.shape.limited:
            return later
        inner = dict[str, later] if self.shape.bare.cls is dict else list[later]
        return Annotated[inner, *self.shape.metas]

    def read(self, data: Any, strict: bool | None) -> Any:
        if self.shape.limited:
            self._parse(data, strict)
        return self._members[0].read(data, strict)

    def write(self, value: Any, way: int) -> Any:
        return self._members[0].write(value, way)


class _Items(Form):
    def outline(self, later: Any) -> Any:
        return list[later]

    def read(self, data: Any, strict: bool | None) -> Any:
        finish, items = self._members[0].finish, enumerate(self._parse(data, strict))
        return self.shape.cls([finish(item, strict, index) for index, item in items])

    def write(self, value: Any, way: int) -> Any:
        if not isinstance(value, list | tuple | set | frozenset):
            return value
        write = self._members[0].write
        return [write(item, way) for item in value]


class _Tuple(Form):
    def outline(self, later: Any) -> Any:
        return tuple[*(each.slot(later) for each in self._members)]  # type: ignore[misc]

    def read(self, data: Any, strict: bool | None) -> Any:
        pairs = enumerate(zip(self._members, self._parse(data, strict), strict=True))
        return tuple(form.finish(item, strict, index) for index, (form, item) in pairs)

    def write(self, value: Any, way: int) -> Any:
        if not isinstance(value, list | tuple) or len(value) != len(self._members):
            return value
        return [form.write(item, way) for form, item in zip(self._members, value, strict=True)]


class _Dict(Form):
    def outline(self, later: Any) -> Any:
        if not self._members[0].is_native:
            raise TypeError(f"the keys of {self.shape.annotation} need a `dict`, or a plainer type")
        return types.GenericAlias(dict, (self.shape.members[0].annotation, later))

    def read(self, data: Any, strict: bool | None) -> Any:
        finish, pairs = self._members[1].finish, self._parse(data, strict).items()
        return {key: finish(item, strict, "[...]") for key, item in pairs}

    def write(self, value: Any, way: int) -> Any:
        if not isinstance(value, dict):
            return value
        write = self._members[1].write
        return {key: write(item, way) for key, item in value.items()}


class _Record(Form):
    def __init__(self, shape: Shape, forms: Forms) -> None:
        super().__init__(shape, forms)
        self._cls, self._is_array = shape.cls, is_array(shape)
        self._is_dict = is_typed_dict(shape.cls)
        self._config = config = shape.cls.__struct_config__ if is_struct(shape.cls) else None
        self._tag = {config.tag_field: config.tag} if config and config.tag_field else {}

    @functools.cached_property
    def _fields(self) -> list[tuple[str, str, Form | None]]:
        pairs = zip(self.shape.fields, self._members, strict=True)
        return [(field.name, field.key, None if form.is_native else form) for field, form in pairs]

    def outline(self, later: Any) -> Any:
        pairs = list(enumerate(zip(self.shape.fields, self._members, strict=True)))
        options = ("tag", "tag_field", "forbid_unknown_fields") if self._config else ()
        return msgspec.defstruct(
            self._cls.__name__,
            [
                (f"f{n}", form.slot(later), msgspec.NODEFAULT if field.required else _ABSENT)
                for n, (field, form) in pairs
            ],
            rename={f"f{n}": field.key for n, (field, _) in pairs},
            kw_only=True,
            array_like=self._is_array,
            **{name: getattr(self._config, name) for name in options},
        )

    def read(self, data: Any, strict: bool | None) -> Any:
        cls = self._cls
        if strict is not None and not self._is_dict and isinstance(data, cls):
            return data
        named = {}
        items = msgspec.structs.astuple(self._parse(data, strict))
        for (name, key, form), item in zip(self._fields, items, strict=True):
            if item is not _ABSENT:
                named[name] = item if form is None else form.finish(item, strict, "." + key)
        if self._config or self._is_dict or self._is_array:
            return cls(**named)
        # As in msgspec, `__init__` is skipped: it may not take every field, or may convert again.
        value = object.__new__(cls)
        for field in self.shape.fields:
            is_made = field.name not in named and field.factory is not msgspec.NODEFAULT
            item = field.factory() if is_made else named.get(field.name, field.default)
            object.__setattr__(value, field.name, item)
        if attrs.has(cls):
            attrs.validate(value)
        after = "__post_init__" if dataclasses.is_dataclass(cls) else "__attrs_post_init__"
        if hasattr(value, after):
            getattr(value, after)()
        return value

    def write(self, value: Any, way: int) -> Any:
        if not isinstance(value, dict if self._is_dict else self._cls):
            return value
        get: Any = dict.get if self._is_dict else getattr
        written = self._tag.copy()
        for name, key, form in self._fields:
            if (item := get(value, name, msgspec.UNSET)) is not msgspec.UNSET:
                written[key] = item if form is None else form.write(item, way)
        return list(written.values()) if self._is_array else written


class _Union(Form):
    """Objects are told apart by a tag, and everything else by its kind in JSON."""

    @functools.cached_property
    def _tags(self) -> tuple[str, dict[Any, Shape]] | None:
        return self.forms.tags(self.shape)

    def check(self) -> None:
        super().check()
        for form in self._members:
            form.check()

    @functools.cached_property
    def _roles(self) -> dict[type, Form]:
        """The forms that take over once the outline has seen a dict, a list, or anything else."""
        tagged = self._tags[1].values() if self._tags else ()
        roles: dict[type, Form] = {}
        for form in self._members:
            bare = form.shape.bare
            if form.is_native and form.shape not in tagged:
                continue
            role: type = object
            if bare.cls is dict or _is_object(bare) or hasattr(bare.cls, "model_fields"):
                role = dict
            elif bare.cls is list or bare.kind in ("items", "tuple", "record"):
                role = list
            if roles.setdefault(role, form) is not form and not (
                form.shape in tagged and roles[role].shape in tagged
            ):
                raise TypeError(f"JSON can't tell the members of {self.shape.annotation} apart")
        return roles

    def outline(self, later: Any) -> Any:
        tagged = self._tags[1].values() if self._tags else ()
        members = [
            f.shape.annotation for f in self._members if f.is_native and f.shape not in tagged
        ]
        if object in self._roles:
            if len(self._roles) > 1 or set(members) - {type(None), msgspec.UnsetType}:
                raise TypeError(f"JSON can't tell the members of {self.shape.annotation} apart")
            return Any
        members += [dict[str, later] if role is dict else list[later] for role in self._roles]
        return functools.reduce(operator.or_, members)

    def read(self, data: Any, strict: bool | None) -> Any:
        if (
            strict is not None
            and (form := self._form_of(data))
            and not isinstance(data, dict | list)
        ):
            return form.read(data, strict)
        seen = self._parse(data, strict)
        if self._tags and type(seen) is dict:
            key, members = self._tags
            tag = (
                msgspec.json.decode(seen[key]) if strict is None and key in seen else seen.get(key)
            )
            if isinstance(tag, list | dict) or (tag := getattr(tag, "value", tag)) not in members:
                raise Misfit(f"Expected one of {', '.join(map(repr, members))}", "." + key)
            return self.forms.of(members[tag]).read(data, strict)
        form = self._roles.get(type(seen)) or (None if seen is None else self._roles.get(object))
        return form.read(data, strict) if form else seen

    def _form_of(self, value: Any) -> Form | None:
        """The member that is the value's own class."""
        return self._by_class.get(type(value))

    @functools.cached_property
    def _by_class(self) -> dict[Any, Form]:
        bare = ((form.shape.bare, form) for form in self._members)
        return {shape.cls: form for shape, form in bare if shape.kind in ("record", "pydantic")}

    def write(self, value: Any, way: int) -> Any:
        form = self._form_of(value)
        if self._tags and isinstance(value, dict):
            member = self._tags[1].get(value.get(self._tags[0]))
            form = self.forms.of(member) if member else None
        elif form is None and value is not None:
            is_object = isinstance(value, dict) or hasattr(value, "model_fields_set")
            role = (
                list
                if isinstance(value, list | tuple | set | frozenset)
                else dict
                if is_object
                else object
            )
            form = self._roles.get(role) or self._roles.get(object)
        return form.write(value, way) if form else value


_KINDS: dict[str, type[Form]] = {
    "pydantic": _Pydantic,
    "literal": _Literal,
    "noted": _Noted,
    "items": _Items,
    "tuple": _Tuple,
    "dict": _Dict,
    "record": _Record,
    "union": _Union,
}
