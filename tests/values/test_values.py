"""A value is kept exactly, or refused with a message that names the field."""

import collections
import dataclasses
import enum
import json
import math
import sqlite3
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import BadValue, DefinitionError
from harness.extend import Codec, schema_of, storable

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
PARIS = datetime(2030, 7, 1, 12, tzinfo=ZoneInfo("Europe/Paris"))


class Colour(enum.Enum):
    RED = "red"


class Size(enum.IntEnum):
    LARGE = 3


class Line(msgspec.Struct):
    sku: str
    price: Decimal


class GiftLine(Line):
    note: str


@attrs.define
class Address:
    street: str
    floor: int | None = None


@attrs.define
class Account:
    _token: str = ""


@dataclasses.dataclass
class Parcel:
    weight: float
    label: Path


class Customer(pydantic.BaseModel):
    name: str
    since: date
    tags: set[str] = set()


@dataclasses.dataclass
class Stock:
    count: int

    def __post_init__(self):
        if self.count < 0:
            raise LookupError("none left")


class Point(NamedTuple):
    x: int
    y: int


class Options(TypedDict):
    depth: int


class Way(enum.Enum):
    CARD = "card"
    WIRE = "wire"


@dataclasses.dataclass
class Card:
    way: Literal[Way.CARD] = Way.CARD


@dataclasses.dataclass
class Wire:
    way: Literal[Way.WIRE] = Way.WIRE
    slip: Path = Path("slip.pdf")


def stored(annotation, value, bytes_max=2**20):
    """What a replay reads, having checked that the first run is given the same."""
    codec = Codec(annotation, "the order")
    data, first = codec.pack(value, bytes_max)
    json.loads(bytes(data))
    replayed = codec.decode(bytes(data))
    assert repr(first) == repr(replayed)
    return replayed


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Line, Line("tea", Decimal("1.10"))),
        (Address, Address("High St", 2)),
        (Parcel, Parcel(0.1, Path("/srv/a b"))),
        (Customer, Customer(name="Zoë", since=date(2020, 2, 29), tags={"new"})),
        (list[Customer], [Customer(name="A", since=date(2020, 1, 1))]),
        (Customer | None, None),
        (Point, Point(1, 2)),
        (Options, {"depth": 1}),
        (Colour, Colour.RED),
        (list[Card | Wire | str], [Wire(), "card", Card()]),
        (list[Literal[Way.CARD] | None], [Way.CARD, None]),
        (Size, Size.LARGE),
        (Literal["a", "b"], "b"),
        (Path, Path("../x")),
        (Path | None, Path("x")),
        (dict[Path, int], {Path("x"): 1}),
        (datetime, datetime(2030, 1, 1, 1, 1, 1, 999999, UTC)),
        (datetime, datetime(2030, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=30)))),
        (datetime, datetime(2030, 1, 1)),
        (timedelta, timedelta(days=-1, microseconds=1)),
        (Decimal, Decimal("0.100")),
        (UUID, UUID(int=7)),
        (bytes, bytes(range(256))),
        (str, "nul \0, emoji \N{PARTY POPPER}, line\r\n"),
        (int, 10**40),
        (float, -0.0),
        (tuple[int, str], (1, "a")),
        (frozenset[int], frozenset({1, 2})),
        (dict[int, str], {2: "b", 1: "a"}),
        (Any, {"b": [1, 2.5, None, True], "a": {}}),
    ],
    ids=lambda each: repr(each)[:30],
)
def test_a_declared_value_comes_back_exactly(annotation, value):
    assert repr(stored(annotation, value)) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value", "named"),
    [
        (Parcel, Parcel(math.nan, Path("a")), r"\$\.weight.* nan"),
        (list[float | None], [1.0, math.inf], r"\$\[1\].* inf"),
        (Any, {"score": -math.inf}, r"score.* -inf"),
        (Line, Line("\ud800", Decimal(1)), r"\$\.sku.* surrogate"),
        (dict[str, int], {"\ud800": 1}, "surrogate"),
        (dict[str, datetime], {"at": PARIS}, r"at.* Europe/Paris"),
        (Account, Account("t"), r"_token"),
        (Line, GiftLine("tea", Decimal(1), "hi"), "GiftLine"),
        (Line, Line("tea", None), r"\$\.price"),
        (set[datetime], {PARIS}, "Europe/Paris"),
        (dict[datetime, int], {PARIS: 1}, "Europe/Paris"),
        (list[datetime], [datetime(2030, 1, 1, fold=1)], r"\$\[0\].* fold"),
        (dict[str, int], collections.Counter("a"), "Counter"),
        (Any, {"by": collections.defaultdict(list)}, "by.* defaultdict"),
        (tuple[int, int], Point(1, 2), "Point"),
        (Options, {"depth": 1, "width": 2}, "width"),
        (list[float], [2**53 + 1], r"\$\[0\].* too large"),
        (Annotated[int, msgspec.Meta(gt=0)], 0, ">= 1"),
        (int, "3", "int.*str"),
        (int, True, "int.*bool"),
        (Any, {"pair": (1, 2)}, r"pair.* tuple"),
        (Any, {"ids": {1}}, r"ids.* set"),
        (Any, {1: "a"}, r"key of `\$\[1\]`"),
        (Any, [b"x"], r"\$\[0\].* bytes"),
        (Any, {"at": date(2030, 1, 1)}, r"at.* date"),
        (Any, {"price": Decimal(1)}, r"price.* Decimal"),
        (Any, {"file": Path("a")}, r"file.* PosixPath"),
        (Any, {"lock": object()}, r"lock.* object"),
        (Any, [collections.deque([1])], r"\$\[0\].* deque"),
    ],
    ids=lambda each: ascii(each)[:20],
)
def test_a_value_that_json_would_change_is_refused_by_its_field(annotation, value, named):
    with pytest.raises(BadValue, match=f"the order.*{named}"):
        stored(annotation, value)


def test_a_value_that_contains_itself_or_nests_too_deeply_is_refused():
    loop = []
    loop.append(loop)
    deep = []
    for _ in range(500):
        deep = [deep]
    for value in (loop, deep):
        with pytest.raises(BadValue, match="nests"):
            stored(Any, value)


def test_a_value_that_its_own_class_would_not_read_back_is_refused():
    stock = Stock(0)
    stock.count -= 1
    with pytest.raises(BadValue, match=r"the order.*none left"):
        stored(Stock, stock)


def test_brackets_in_text_are_not_nesting():
    text = '\\"[{' * 1000
    assert stored(Any, [text, "\\", text]) == [text, "\\", text]


def test_the_size_bound_is_exact_and_named():
    assert stored(str, "x" * 98, bytes_max=100) == "x" * 98
    with pytest.raises(BadValue, match=r"101 bytes.*value_bytes_max.*100"):
        stored(str, "x" * 99, bytes_max=100)


@pytest.mark.parametrize("annotation", [sqlite3.Connection, list[sqlite3.Connection]])
def test_a_type_that_can_never_be_stored_is_refused_before_there_is_a_value(annotation):
    with pytest.raises(DefinitionError, match=r"Connection.*deps"):
        Codec(annotation, "the order")


@pytest.mark.parametrize(
    ("annotation", "named"),
    [
        (Parcel | Stock, "Parcel and Stock.*Literal"),
        (set[Line], "Line.*list"),
        (dict[tuple[int, int], str], "keys"),
        (dict[bool, str], "keys"),
        (collections.Counter[str], "Counter"),
        (attrs.make_class("Secret", ["_token"]), r"Secret\._token"),
    ],
)
def test_a_type_whose_values_would_never_come_back_is_refused_too(annotation, named):
    with pytest.raises(DefinitionError, match=named):
        Codec(annotation, "the order")


def test_a_schema_has_tags_and_defaults_as_json():
    assert schema_of(Wire)["properties"] == {
        "way": {"type": "string", "enum": ["wire"], "default": "wire"},
        "slip": {"type": "string", "default": "slip.pdf"},
    }
    assert [each["required"] for each in schema_of(Card | Wire)["anyOf"]] == [["way"], ["way"]]


def test_a_value_may_become_an_equal_one_of_its_declared_type():
    assert (
        repr(stored(tuple[float, int, set[int]], (3, Size.LARGE, frozenset([1]))))
        == "(3.0, 3, {1})"
    )


any_text = st.text(st.characters(exclude_categories=()) | st.sampled_from("\0\ud800\udcff"))
scalars = st.none() | st.booleans() | st.integers() | st.text()
plain_data = st.recursive(
    scalars | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)
any_data = st.recursive(
    scalars | st.floats() | any_text | st.binary() | st.dates() | st.decimals() | st.uuids(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.frozensets(scalars, max_size=2)
        | st.dictionaries(scalars, inner, max_size=3)
    ),
    max_leaves=4,
)


@seeded
@given(plain_data)
def test_plain_data_is_always_kept(value):
    assert repr(stored(Any, value)) == repr(value)


@seeded
@given(any_data)
def test_undeclared_data_is_kept_exactly_or_refused(value):
    try:
        replayed = stored(Any, value)
    except BadValue as error:
        assert "the order" in str(error)
    else:
        assert repr(replayed) == repr(value)


@seeded
@given(any_text)
def test_any_text_can_be_made_storable_and_sound_text_is_left_alone(text):
    made = storable(text)
    assert b"\0" not in made.encode()
    assert storable(made) == made
    if not any(each == "\0" or "\ud800" <= each <= "\udfff" for each in text):
        assert made == text
