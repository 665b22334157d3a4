"""`decode_whole` refuses stored fields that the type would drop, and nothing else."""

import dataclasses
import re
from typing import Any, TypedDict

import attrs
import msgspec
import pydantic
import pytest

from harness import BadValue
from harness.extend import Codec


class Line(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    unit_cents: int = 0


class Pair(msgspec.Struct, array_like=True):
    left: int


class Sparse(msgspec.Struct, omit_defaults=True):
    line: Line = Line()
    note: Any = None


@dataclasses.dataclass
class Parcel:
    lines: list[Line]


@attrs.define
class Address:
    street: str


class Options(TypedDict):
    depth: int


class Customer(pydantic.BaseModel):
    name: str = pydantic.Field("", validation_alias=pydantic.AliasChoices("name", "fullName"))


class Open(pydantic.BaseModel, extra="allow"):
    customer: Customer | None = None


@pytest.mark.parametrize(
    ("annotation", "data", "path"),
    [
        (Line, b'{"unitCents":0,"tax":1}', "$.tax"),
        (Parcel, b'{"lines":[{"unitCents":0},{"unitCents":0,"tax":null}]}', "$.lines[1].tax"),
        (dict[int, Address], b'{"1":{"street":"a","floor":2}}', "$.1.floor"),
        (frozenset[Line], b'[{"unitCents":1,"tax":1}]', "$[0].tax"),
        (Sparse, b'{"line":{"tax":1}}', "$.line.tax"),
        (Options | None, b'{"depth":1,"width":2}', "$.width"),
        (Pair, b"[1,2]", "$[1]"),
        (Open, b'{"more":1,"customer":{"name":"a","age":3}}', "$.customer.age"),
    ],
)
def test_a_field_that_would_be_dropped_is_named(annotation, data, path):
    codec = Codec(annotation, "the order")
    codec.decode(data)
    with pytest.raises(BadValue, match=f"the order.*`{re.escape(path)}`"):
        codec.decode_whole(data)


@pytest.mark.parametrize(
    ("annotation", "data"),
    [
        (Sparse, b'{"line":{"unitCents":0},"note":null}'),
        (Sparse, b'{"note":{"anything":[{"goes":1}]}}'),
        (Customer, b'{"fullName":"Ann"}'),
        (Open, b'{"more":{"a":1}}'),
        (set[int], b"[3,1,2,1]"),
        (Any, b'{"a": 1.0}'),
    ],
)
def test_known_fields_are_read_however_they_are_written(annotation, data):
    codec = Codec(annotation, "the order")
    assert codec.decode_whole(msgspec.Raw(data)) == codec.decode(data)
