"""Annotations that hold pydantic's types are stored, read and described by pydantic."""

import dataclasses
import json
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from datetime import date, timedelta
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID, uuid4

import jsonschema
import msgspec
import pydantic
import pytest
from pydantic import AliasPath, BaseModel, Field, SecretStr
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType

from harness import (
    BadValue,
    DefinitionError,
    Done,
    Extension,
    Receive,
    Signal,
    Task,
    open_harness,
    phase,
)
from harness.define.values import json_to_read
from harness.extend import Codec, schema_of

T = TypeVar("T")


class Card(BaseModel):
    kind: Literal["card"] = "card"
    last4: str = "4242"


class Wire(BaseModel):
    kind: Literal["wire"] = "wire"
    iban: str = "X1"


class Coin(msgspec.Struct, tag_field="kind", tag="coin"):
    cents: int


class Found(BaseModel):
    count: int = 0


class Missing(BaseModel):
    reason: str = ""


class Camel(BaseModel, alias_generator=to_camel):
    unit_cents: int


class Receipt(BaseModel):
    charge_id: str = Field(validation_alias="id")
    city: str = Field("", validation_alias=AliasPath("address", "city"))
    total: int = Field(0, serialization_alias="Total")


class Swapped(BaseModel):
    left: int = Field(validation_alias="right")
    right: int = Field(validation_alias="left")


class Line(BaseModel, extra="forbid"):
    cents: int
    cost: int = Field(0, exclude=True)

    @pydantic.computed_field
    @property
    def double(self) -> int:
        return self.cents * 2

    @cached_property
    def label(self):
        return f"{self.cents}c"


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Box(Generic[T]):
    item: T
    spare: list[T] = dataclasses.field(default_factory=list)


class CardBox(Box[Card]):
    pass


class Tree(msgspec.Struct):
    card: Card
    children: list["Tree"] = []


class Thread(BaseModel):
    text: str = ""
    replies: list["Thread"] = []


class Strict(BaseModel, strict=True):
    on: date


class Open(BaseModel, extra="allow"):
    _seen: int = 0


class Locking(BaseModel):
    _lock = pydantic.PrivateAttr(default_factory=threading.Lock)


@pydantic.dataclasses.dataclass
class Weighed:
    grams: int = Field(gt=0, alias="g")
    tare: int = Field(0, exclude=True)


@pydantic.dataclasses.dataclass
class Blob:
    data: bytes


class Login(BaseModel):
    password: SecretStr


class Revealed(Login):
    @pydantic.field_serializer("password")
    def reveal(self, password):
        return password.get_secret_value()


class Live(BaseModel, arbitrary_types_allowed=True):
    process: subprocess.Popen


class Hooked(BaseModel):
    hook: Callable[[], None]


class Twin(BaseModel):
    count: int = 0


class Ignored(msgspec.Struct):
    cents: int = Field(gt=0)


Payment = Annotated[Card | Wire, Field(discriminator="kind")]
Nested = TypeAliasType("Nested", list[Payment])


def stored(annotation, value):
    codec = Codec(annotation, "the order")
    return codec.decode_whole(codec.dump(value, 2**20))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Card | Wire, Wire()),
        (Found | Missing, Missing()),
        (Card | str | int, "card"),
        (Nested, [Wire(), Card()]),
        (list[Card | Wire | Coin | None], [Coin(1), None, Wire()]),
        (dict[pydantic.PositiveInt, str], {1: "a"}),
        (dict[int, Payment], {1: Wire()}),
        (Camel, Camel(unitCents=1)),
        (Receipt, Receipt.model_validate({"id": "ch", "address": {"city": "Oslo"}, "total": 2})),
        (Swapped, Swapped(left=1, right=2)),
        (list[Line], [Line(cents=2, cost=1)]),
        (Page[Card], Page[Card](items=[Card()])),
        (Box[Wire], Box(Wire(), [Wire(iban="X2")])),
        (CardBox, CardBox(Card())),
        (Tree, Tree(Card(), [Tree(Card(last4="1"))])),
        (Thread, Thread(replies=[Thread(text="a")])),
        (Strict, Strict(on=date(2030, 1, 1))),
        (Open, Open(more=[1])),
        (Weighed, Weighed(g=1, tare=2)),
        (Revealed, Revealed(password="hunter2")),
        (pydantic.RootModel[list[Card]], pydantic.RootModel[list[Card]]([Card()])),
        (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
        (pydantic.JsonValue, {"a": [1, None]}),
        (Annotated[bytes, Field(min_length=2)], b"\xff\xfe"),
        (Annotated[list[Card], msgspec.Meta(min_length=1)], [Card()]),
    ],
    ids=lambda each: repr(each)[:30],
)
def test_a_value_comes_back_and_fits_the_schema_for_outsiders(annotation, value):
    read = stored(annotation, value)
    assert (read, repr(read)) == (value, repr(value))
    shown = json.loads(Codec(annotation, "the order").show(value))
    jsonschema.validate(shown, schema_of(annotation, shown=True))


def test_a_generic_model_made_without_its_argument_and_a_cached_property_are_no_change():
    assert stored(Page[int], Page(items=[1])) == Page[int](items=[1])
    line = Line(cents=1)
    assert line.label == stored(Line, line).label


def test_a_private_lock_is_made_anew():
    assert not stored(Locking, Locking())._lock.locked()


def test_a_tag_under_an_alias_is_stored_though_it_was_never_set():
    one, other = (
        pydantic.create_model(tag, kind=(TypeAliasType("Kind", Literal[tag]), tag)) for tag in "ab"
    )
    assert type(stored(one | other, other())) is other


class Versioned(BaseModel):
    cents: int

    @pydantic.model_serializer
    def with_version(self):
        return {"cents": self.cents, "version": 2}


@pytest.mark.parametrize(
    "value",
    [Versioned(cents=1), Receipt(id="ch", total=2), Line(cents=2, cost=1), Camel(unitCents=1)],
)
def test_the_fields_that_a_client_packed_are_taken_as_they_are(value):
    codec = Codec(Box[type(value)], "the box")
    sent = json.loads(bytes(codec.dump(Box(value), 1000)))
    sealed = codec.seal_named(sent, 1000, None, strict=True, typed=False)
    assert codec.opened(sealed, None)[1] == Box(value)


def test_keys_that_could_be_names_or_aliases_are_taken_only_from_a_model():
    codec, keys = Codec(Swapped, "the pair"), {"left": 1, "right": 2}
    assert codec.convert(keys, strict=False).left == 2
    with pytest.raises(BadValue, match="two meanings"):
        codec.convert(keys)


def test_outsiders_see_computed_fields_and_never_excluded_ones():
    box = Box(Line(cents=2, cost=1))
    expected = {"item": {"cents": 2, "double": 4}, "spare": []}
    assert json.loads(Codec(Box[Line], "the box").show(box)) == expected
    assert json.loads(json_to_read(box)) == expected
    weighed = Weighed(g=1, tare=2)
    nested = {"tree": Tree(weighed), "box": Box(weighed)}
    assert json.loads(json_to_read(nested)) == {
        "tree": {"card": {"g": 1}, "children": []},
        "box": {"item": {"g": 1}, "spare": []},
    }
    assert nested["tree"].card is nested["box"].item is weighed


class Patch(BaseModel):
    name: str | None = None
    active: bool = True
    tags: list[str] = []
    token: UUID = Field(default_factory=uuid4)


class Patches(BaseModel):
    by_user: dict[str, list[Patch]]


def test_a_model_still_knows_which_fields_were_set():
    given = Patches(by_user={"ann": [Patch(name=None), Patch(active=True), Patch()]})
    given.by_user["ann"][2].tags.append("changed in place")
    read = stored(Patches, given)
    assert read == given
    assert [each.model_fields_set - {"token"} for each in read.by_user["ann"]] == [
        {"name"},
        {"active"},
        {"tags"},
    ]


class Doubling(BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda cents: cents * 2)]


class GiftCard(Card):
    note: str = ""


def seen_once():
    model = Open()
    model._seen = 1
    return model


@pytest.mark.parametrize(
    ("annotation", "value", "named"),
    [
        (Doubling, Doubling(cents=1), r"\$\.cents.*another value"),
        (list[Card], [GiftCard()], r"\$\[0\].*GiftCard"),
        (Card, {"last4": "1"}, "dict.*Card"),
        (Card, Card().model_copy(update={"last": "1"}), r"\$\.last`"),
        (Open, seen_once(), r"\$\._seen"),
        (Open, Open(pair=(1, 2)), r"\$\.pair.*tuple"),
        (Login | None, Login(password="hunter2"), r"\$\.password"),
        (Box[pydantic.PositiveInt], Box(1, [1, 0]), r"greater than 0.*\$\.spare\[1\]"),
        (Annotated[list[Card], msgspec.Meta(min_length=1)], [], "length >= 1"),
        (Any, {"card": Card()}, "card.*Card"),
    ],
    ids=lambda each: repr(each)[:20],
)
def test_a_value_that_would_change_is_refused_by_its_field(annotation, value, named):
    with pytest.raises(BadValue, match=f"the order.*{named}") as refusal:
        stored(annotation, value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("annotation", "named"),
    [
        (Login, r"Login\.password.*deps"),
        (Box[list[SecretStr]], "secret"),
        (Page[BaseModel], "BaseModel.*abstract"),
        (Live, r"Popen in Live\.process"),
        (Page[Hooked], r"Hooked\.hook"),
        (Found | Twin, "Found and Twin.*Literal"),
        (Found | Coin, "Found and Coin.*Literal"),
        (Ignored, r"Ignored\.cents.*Annotated"),
        (Annotated[list[Coin], Field(min_length=1)], "pydantic can't handle"),
    ],
)
def test_a_type_that_can_never_come_back_is_refused_when_it_is_declared(annotation, named):
    with pytest.raises(DefinitionError, match=named):
        Codec(annotation, "the order")


@pytest.mark.parametrize(
    ("annotation", "data", "value"),
    [
        (Camel, b'{"unitCents":1}', Camel(unitCents=1)),
        (Card, b'{"kind":"card"}', Card()),
        (
            tuple[Found, bytes, timedelta],
            b'[{},"/w==","PT1.5S"]',
            (Found(), b"\xff", timedelta(0, 1.5)),
        ),
        (Blob, b'{"data":"YQ=="}', Blob(b"a")),
        (Box[Found] | None, b'{"item":{"count":1},"spare":[]}', Box(Found(count=1))),
        (Receipt, b'{"charge_id":"ch","Total":0}', Receipt(id="ch")),
    ],
)
def test_values_in_a_journal_of_format_1_are_read(annotation, data, value):
    assert Codec(annotation, "the order").decode_whole(data) == value


def test_classes_of_one_name_are_described_apart():
    def options(kind, base):
        return type("Options", (base,), {"__annotations__": {"size": kind}})

    by_number, by_text = options(int, BaseModel), options(str, BaseModel)
    annotation = tuple[list[by_number], list[by_text], list[options(bool, msgspec.Struct)]]
    schema = jsonschema.Draft202012Validator(schema_of(annotation))
    sizes = [[{"size": 1}], [{"size": "a"}], [{"size": True}]]
    assert schema.is_valid(sizes)
    assert not schema.is_valid([sizes[0], sizes[0], sizes[2]])
    assert not schema.is_valid([sizes[0], sizes[1], sizes[1]])


class Paid(Signal):
    by: Payment


async def test_a_task_and_a_signal_have_pydantic_fields(tmp_path):
    shop = Extension("shop")

    @shop.task
    class Checkout(Task[list[Card | Wire]]):
        tried: list[Card | Wire]
        cents: Annotated[int, Field(gt=0)] = 1

        @phase
        async def wait(self, ctx):
            return Receive(Paid, then=self.finish)

        @phase
        async def finish(self, ctx, paid: Paid):
            return Done([*self.tried, paid.by])

    async with open_harness(tmp_path / "j.db", shop) as h:
        await h.start(Checkout([Card(last4="1")]), id="order")
        await h.idle()
    async with open_harness(tmp_path / "j.db", shop) as h:
        await h.send("order", Paid(Wire()))
        assert await h.call(Checkout([Card(last4="1")]), id="order") == [Card(last4="1"), Wire()]


def test_other_types_never_load_pydantic():
    script = """if True:
        import dataclasses, sys, typing, harness
        one, two = (dataclasses.make_dataclass(t, [("kind", typing.Literal[t])]) for t in "ab")
        def pay(way: typing.Annotated[one | two, "How"]) -> None: ...
        tool = harness.Tool(pay)
        assert tool.input.convert({"way": '{"kind": "b"}'}, strict=False).way == two("b")
        tool.pack_call(tool(one("a")), 100, None)
        assert not {"pydantic", "pydantic_core", "docstring_parser"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


class Account(BaseModel):
    token: SecretStr | None = None


class Revealed(BaseModel):
    token: Annotated[SecretStr, pydantic.PlainSerializer(SecretStr.get_secret_value)] | None


@pytest.mark.parametrize("result", [Account, list[Account], Box[Account] | None, SecretStr | None])
def test_an_optional_secret_in_an_unsafe_result_is_refused_before_any_effect(result):
    async def sign_up() -> result: ...

    with pytest.raises(DefinitionError, match="result of sign_up can hold a secret"):
        Extension("app").tool(sign_up)
    assert Extension("app").tool(replay="safe")(sign_up).name == "sign_up"


async def test_a_secret_that_its_model_reveals_can_be_in_an_unsafe_result(tmp_path):
    app = Extension("app")

    @app.tool
    async def sign_up() -> Revealed:
        return Revealed(token="t-1")

    async with open_harness(tmp_path / "journal.db", app) as h:
        assert (await h.call(sign_up())).token.get_secret_value() == "t-1"


async def test_what_an_unsafe_call_returned_is_kept_as_text_if_it_is_refused(tmp_path):
    class Charge(BaseModel):
        id: Annotated[str, pydantic.AfterValidator(lambda id: f"ch_{id}")]

    app = Extension("app")

    @app.tool
    async def charge() -> Charge:
        return Charge(id="81")

    async with open_harness(tmp_path / "journal.db", app) as h:
        outcome = await (await h.start(charge())).outcome()
    assert outcome.in_doubt and "It returned Charge(id='ch_81')" in outcome.traceback
    assert "ch_81" not in outcome.message


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Annotated[int, pydantic.AfterValidator(lambda n: n + 1)], 1),
        (Annotated[int, pydantic.AfterValidator(bool)], 1),
        (Annotated[list[int], pydantic.AfterValidator(tuple)], [1]),
        (Annotated[str, pydantic.BeforeValidator(str.upper)], "a"),
        (Annotated[str, pydantic.WrapValidator(lambda text, read: read(text) * 2)], "a"),
        (Annotated[str, pydantic.StringConstraints(strip_whitespace=True)], " a"),
        (dict[Annotated[str, pydantic.AfterValidator(str.upper)], int], {"a": 1}),
    ],
)
def test_a_well_typed_value_that_reading_would_alter_is_refused(annotation, value):
    model = pydantic.create_model("Altered", field=(annotation, ...))
    with pytest.raises(BadValue, match=r"`\$\[0\]\.field"):
        Codec(list[model], "the value").dump([model.model_construct(field=value)], 1000)


def test_a_defaultdict_is_kept_only_with_the_factory_of_its_type():
    class Quotas(BaseModel):
        left: defaultdict[str, int]

    codec = Codec(Quotas, "it")
    assert codec.pack(Quotas(left=defaultdict(int, ann=3)), 1000)[1].left["bob"] == 0
    for known in ({}, {"ann": 3}):
        with pytest.raises(BadValue, match=r"`\$.left` would come back with another `default_f"):
            codec.pack(Quotas(left=defaultdict(lambda: 100, known)), 1000)


def test_binary_data_in_a_model_is_refused_by_name_with_a_remedy_that_works():
    class Label(BaseModel):
        pictures: list[bytes]

    class Mended(Label, ser_json_bytes="base64", val_json_bytes="base64"):
        pass

    with pytest.raises(BadValue, match=r"`\$\[0\].pictures\[1\]` is binary.*ser_json_bytes"):
        Codec(list[Label], "it").pack([Label(pictures=[b"text", b"\xff"])], 1000)
    assert Codec(Mended, "it").pack(Mended(pictures=[b"\xff"]), 1000)[1].pictures == [b"\xff"]
