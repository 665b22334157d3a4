"""Over generated types, a sound value always comes back, and no value comes back changed."""

import collections
import contextlib
import dataclasses
import enum
import itertools
import json
import math
import random
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Union
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import jsonschema
import msgspec
import pydantic
import pytest
from typing_extensions import TypedDict

from harness import BadValue, DefinitionError
from harness.extend import Codec, schema_of

NOON = datetime(2030, 7, 1, 12)
PARIS = ZoneInfo("Europe/Paris")


class Colour(enum.Enum):
    RED = "red"


class Batch(list):
    pass


# Each type, with values that must be kept, and values that may only be kept exactly or refused.
KEYS = [
    (str, ["", "é\0", "__all__"], ["\ud800", 1, None]),
    (int, [0, -1, 10**30], [True, "1", 1.5, -(10**4299)]),
    (UUID, [UUID(int=7)], [str(UUID(int=7))]),
    (date, [date(1, 1, 1), date(2030, 2, 28)], [NOON, "2030-01-01"]),
    (
        datetime,
        [NOON, NOON.replace(tzinfo=UTC), NOON.replace(tzinfo=timezone(timedelta(hours=-3.5)))],
        [
            NOON.replace(tzinfo=PARIS),
            NOON.replace(fold=1),
            NOON.replace(tzinfo=timezone(timedelta(seconds=61))),
        ],
    ),
]
LEAVES = [
    *KEYS,
    (bool, [True, False], [1, None]),
    (float, [0.1, -0.0, 1e300, 5e-324], [math.nan, -math.inf, 2**53 + 1, True]),
    (Decimal, [Decimal("1.10"), Decimal("1E+3")], [0.1, "1", Decimal("NaN")]),
    (time, [time(1, 2, 3, 4)], [time(1, fold=1), time(1, tzinfo=PARIS)]),
    (timedelta, [timedelta(days=-1, microseconds=1)], [timedelta.max, 3]),
    (bytes, [b"", b"abcd"], [b"\xff\xfe", "YQ=="]),
    (Path, [Path("a/b")], ["a/b"]),
    (Colour, [Colour.RED], ["red"]),
    (Literal["a", 1], ["a", 1], ["b", True]),
    (int | str | None, [1, "1", None], [True, 0.5]),
    (Annotated[int, pydantic.Field(gt=0)], [1], [0, True]),
    (
        Any,
        [None, 1.0, {"a": [1, "b", True]}],
        [(1,), {1: 2}, [collections.Counter("a")], {"a": math.inf}, NOON, Batch()],
    ),
]


class Generator:
    """Makes a type, and a function from the chance of a flaw in each part to a value of it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = (f"Type{n}" for n in itertools.count())

    def leaf(self, choices):
        annotation, sound, flawed = self.random.choice(choices)
        return annotation, lambda risk: self.random.choice(flawed if self.flip(risk) else sound)

    def flip(self, risk):
        return self.random.random() < risk

    def any_type(self, depth, in_model=False):
        if depth == 0 or self.flip(0.15):
            return self.leaf(LEAVES)
        kinds = [self.items, self.keyed, self.pair, self.members, self.tagged, *[self.record] * 4]
        return self.random.choice(kinds)(depth - 1, in_model)

    def some(self, make, risk):
        return [make(risk) for _ in range(self.random.randrange(3))]

    def items(self, depth, in_model):
        inner, make = self.any_type(depth, in_model)
        annotation, cls = self.random.choice([(list[inner], list), (tuple[inner, ...], tuple)])
        return annotation, lambda risk: (Batch if self.flip(risk) else cls)(self.some(make, risk))

    def members(self, depth, in_model):
        inner, make = self.leaf(KEYS)
        return set[inner], lambda risk: set(self.some(make, risk))

    def keyed(self, depth, in_model):
        (key, make_key), (inner, make) = self.leaf(KEYS), self.any_type(depth, in_model)

        def value(risk):
            cls = collections.OrderedDict if self.flip(risk) else dict
            return cls((each, make(risk)) for each in self.some(make_key, risk))

        return dict[key, inner], value

    def pair(self, depth, in_model):
        (left, first), (right, second) = (self.any_type(depth, in_model) for _ in range(2))
        return tuple[left, right], lambda risk: (first(risk), second(risk), *[1] * self.flip(risk))

    def tagged(self, depth, in_model):
        kinds = ["dataclass", "model"] + ["attrs"] * (not in_model)
        (one, first), (other, second) = (
            self.record(depth, in_model, self.random.choice(kinds), tag) for tag in "ab"
        )
        makers = [first, second, lambda risk: None]
        return one | other | None, lambda risk: self.random.choice(makers)(risk)

    def record(self, depth, in_model, kind=None, tag=None):
        kinds = ["dataclass", "model", "model", "dict"]
        kind = kind or self.random.choice(kinds + ["struct", "attrs", "tuple"] * (not in_model))
        in_model |= kind == "model"
        fields = {name: self.any_type(depth, in_model) for name in ("one", "two")}
        if tag:
            fields["kind"] = (Literal[tag], lambda risk: tag)
        name, hints = next(self.names), {key: hint for key, (hint, _) in fields.items()}
        if kind == "model":
            return self.model(name, fields)
        cls = {
            "dataclass": lambda: dataclasses.make_dataclass(name, hints.items()),
            "struct": lambda: msgspec.defstruct(name, hints.items(), rename="upper"),
            "attrs": lambda: attrs.define(type(name, (), {"__annotations__": hints})),
            "tuple": lambda: NamedTuple(name, hints.items()),
            "dict": lambda: TypedDict(name, hints),
        }[kind]()

        def value(risk):
            made = cls(**{key: make(risk) for key, (_, make) in fields.items()})
            if kind in ("dict", "dataclass") and self.flip(risk):
                (made if kind == "dict" else vars(made))["extra"] = 1
            return made

        return cls, value

    def validators(self):
        """Perhaps one that leaves each value as it is."""
        kinds = [pydantic.model_validator(mode="after"), pydantic.field_validator("two")]
        return {"check": self.random.choice(kinds)(lambda value: value)} if self.flip(0.4) else {}

    def model(self, name, fields):
        hint, make_two = fields["two"]
        options = self.random.choice(
            [{}, {}, {"alias": "Two"}, {"validation_alias": "2"}, {"exclude": True}]
        )
        has_default = self.flip(0.5)
        two = pydantic.Field(make_two(0) if has_default else ..., **options)
        declared = {key: (each, ...) for key, (each, _) in fields.items()} | {"two": (hint, two)}
        cls = pydantic.create_model(name, __validators__=self.validators(), **declared)

        def value(risk):
            given = {key: make(risk) for key, (_, make) in fields.items()}
            if has_default and self.flip(0.5):
                del given["two"]
            made = cls.model_construct(**given)
            return made.model_copy(update={"typo": 1}) if self.flip(risk) else made

        return cls, value


def portrait(value):
    """All that a program could notice about a value, other than the order of sets and fields."""
    if isinstance(value, datetime | time):
        return type(value), value.isoformat(), value.fold, isinstance(value.tzinfo, ZoneInfo)
    if isinstance(value, dict):
        inside = {(portrait(key), portrait(item)) for key, item in value.items()}
    elif isinstance(value, set):
        inside = set(map(portrait, value))
    elif isinstance(value, list | tuple):
        inside = set(enumerate(map(portrait, value)))
    elif isinstance(value, msgspec.Struct):
        inside = {portrait(msgspec.structs.astuple(value))}
    elif attrs.has(type(value)):
        inside = {portrait(attrs.astuple(value, recurse=False))}
    elif isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value):
        inside = {portrait(vars(value))}
    else:
        inside = {repr(value)}
    return type(value), frozenset(inside)


def check(seed):
    generator = Generator(seed)
    annotation, make = generator.any_type(3)
    codec = Codec(annotation, "the value")
    described = jsonschema.Draft202012Validator(schema_of(annotation, shown=True))
    for risk in (0, 0, 0, 0.05, 0.05, 0.1, 0.1, 0.2, 0.3, 0.5):
        value = make(risk)
        try:
            data = codec.dump(value, 2**20)
        except BadValue:
            assert risk, f"a sound value of {annotation} was refused"
            with pytest.raises(BadValue):
                codec.pack(value, 2**20)
            continue
        expected = portrait(value)
        assert portrait(codec.decode_whole(data)) == expected, (value, bytes(data))
        assert portrait(codec.pack(value, 2**20)[1]) == expected
        if not risk:
            described.validate(json.loads(codec.show(value)))


def test_a_union_of_any_two_is_refused_or_changes_no_value():
    for (one, ours, _), (other, theirs, _) in itertools.combinations(LEAVES, 2):
        with contextlib.suppress(DefinitionError):
            codec = Codec(Union[one, other], "the value")  # noqa: UP007
            for value in ours + theirs:
                try:
                    data = codec.dump(value, 2**20)
                except BadValue:
                    continue
                assert portrait(codec.decode(data)) == portrait(value), (one, other)


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_a_value_comes_back_exactly_or_is_refused(first):
    for seed in range(first, first + 50):
        check(seed)
