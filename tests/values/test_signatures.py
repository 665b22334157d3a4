"""What can be a tool, how its parameters are described, and what its arguments may be."""

import collections
import dataclasses
import functools
import threading
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import pydantic
import pytest
from pydantic import Field

from harness import BadValue, Call, Context, DefinitionError, Extension, Tool, open_harness


async def forecast(region: str, city: str) -> str:
    """The forecast."""
    return f"{region}/{city}"


def forecast_in_thread(lock: "NotImported", ctx: Context, city: str) -> str:  # noqa: F821
    """The forecast."""
    assert threading.current_thread() is not threading.main_thread() and ctx.id
    return f"eu/{city}"


class Station:
    """A station."""

    async def __call__(self, ctx: Context, city: str) -> str:
        """The forecast."""
        return f"eu/{city}"

    async def method(self, city: str) -> str:
        """The forecast."""
        return f"eu/{city}"


class Almanac:
    """The forecast."""

    def __call__(self, city: str) -> str:
        return f"eu/{city}"


def passing(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def answering(fn):
    return functools.wraps(fn)(lambda city: f"eu/{city}")


class Wrapping:
    def __init__(self, fn):
        functools.update_wrapper(self, fn)

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)


@pytest.mark.parametrize(
    "fn",
    [
        Station(),
        Station().method,
        Almanac(),
        functools.partial(forecast, "eu"),
        functools.partial(forecast, region="eu"),
        functools.update_wrapper(functools.partial(forecast, "eu"), forecast),
        functools.partial(passing(forecast), "eu"),
        functools.partial(forecast_in_thread, threading.Lock()),
        functools.partial(forecast_in_thread, lock=threading.Lock()),
        passing(passing(Station().method)),
        answering(Station().method),
        Wrapping(Station().method),
    ],
)
async def test_any_callable_is_a_tool(fn, tmp_path):
    app = Extension("app")
    tool = app.tool(fn)
    assert (tool.description, list(tool.schema["properties"])) == ("The forecast.", ["city"])
    async with open_harness(tmp_path / "j.db", app) as h:
        assert await h.call(tool(city="Oslo")) == "eu/Oslo"


def test_a_tool_is_named_for_its_function_or_its_class():
    assert Tool(functools.partial(forecast, "eu")).name == "forecast"
    assert Tool(Station()).name == "Station"


def test_a_wrapped_generator_and_a_tool_are_not_tools():
    async def lines():
        yield ""

    with pytest.raises(DefinitionError, match="yields"):
        Tool(passing(lines))
    with pytest.raises(DefinitionError, match="a tool is a function"):
        Tool(Tool(forecast))


def arguments(tool, by_model=False, **given):
    _, value = tool.pack_call(
        Call(tool.name, given, None if by_model else tool, by_model), 2**20, None
    )
    return dict(tool.call_of(value).args)


def test_what_a_partial_binds_is_not_the_callers_to_change():
    with pytest.raises(BadValue, match="region"):
        arguments(Tool(functools.partial(forecast, region="eu")), True, city="a", region="us")


@pytest.mark.parametrize(
    "docstring",
    [
        "Wait.\n\nArgs:\n    span: In seconds.\n    unit: Not this.",
        "Wait.\n\nParameters\n----------\nspan : int\n    In seconds.",
        "Wait.\n\n:param span: In seconds.\n:param gone: No such parameter.",
    ],
)
def test_parameters_are_described_by_the_docstring_and_by_annotated_text(docstring):
    @dataclasses.dataclass
    class Alarm:
        volume: Annotated[int, "From 0 to 9"] = 5

    def wait(span: int, unit: Annotated[Literal["s"], "The unit"], alarm: Alarm | None = None): ...

    wait.__doc__ = docstring
    schema = Tool(wait).schema
    assert schema["properties"]["span"] == {"type": "integer", "description": "In seconds."}
    assert schema["properties"]["unit"] == {
        "type": "string",
        "enum": ["s"],
        "description": "The unit",
    }
    assert schema["$defs"]["Alarm"]["properties"] == {
        "volume": {"type": "integer", "description": "From 0 to 9", "default": 5}
    }


@pytest.mark.filterwarnings("error")
def test_a_field_on_a_parameter_is_enforced_and_described():
    def refund(
        cents: Annotated[int, Field(gt=0, description="How much")],
        source: str = Field(alias="from", min_length=1),
        tries: int = Field(3, le=5),
        notes: list[str] = Field(default_factory=list),  # noqa: B008
    ): ...

    tool = Tool(refund)
    properties = tool.schema["properties"]
    assert properties["cents"] == {
        "type": "integer",
        "exclusiveMinimum": 0,
        "description": "How much",
    }
    assert properties["tries"] == {"type": "integer", "maximum": 5, "default": 3}
    assert tool.schema["required"] == ["cents", "from"]
    expected = {"cents": 1, "source": "a", "tries": 3, "notes": []}
    assert arguments(tool, cents=1, source="a") == expected
    assert arguments(tool, True, cents="1", tries=None, **{"from": "a"}) == expected
    with pytest.raises(BadValue, match=r"greater than 0.*\$\.cents"):
        arguments(tool, cents=0, source="a")


class Options(TypedDict):
    depth: int


@dataclasses.dataclass
class Coin:
    cents: int
    shiny: bool = False
    kind: Literal["coin"] = "coin"


@dataclasses.dataclass
class Note:
    cents: str
    kind: Literal["note"] = "note"


class Customer(pydantic.BaseModel, strict=True):
    age: int = Field(30, alias="years")
    ids: list[int] = []


class Webhook(pydantic.BaseModel, extra="ignore"):
    id: int


class Row(msgspec.Struct, rename="camel"):
    unit_cents: float


def taking(annotation):
    def take(it): ...

    take.__annotations__["it"] = annotation
    return Tool(take)


@pytest.mark.parametrize(
    ("annotation", "given", "named"),
    [
        (dict[str, int], collections.Counter("a"), r"\$\.it.*Counter"),
        (list[dict[str, list[int]]], [collections.defaultdict(list)], r"it\[0\].*defaultdict"),
        (float, 2**53 + 1, r"\$\.it.*too large"),
        (list[Row], [{"unitCents": 2**53 + 1}], r"it\[0\]\.unitCents.*too large"),
        (Options, {"depth": 1, "width": 2}, "width"),
        (dict[int, Coin | Note], {"1": {"kind": "coin", "cents": 1, "shiney": True}}, "shiney"),
        (Customer, {"age": 5}, "age"),
        (Coin | Note, {"cents": 1}, r"'coin', 'note'.*\$\.it\.kind"),
        (list[Coin | Note], [{"kind": "note", "cents": 1}], r"str.*\$\.it\[0\]\.cents"),
    ],
)
@pytest.mark.parametrize("by_model", [False, True])
def test_converting_an_argument_never_drops_or_changes_a_part(annotation, given, named, by_model):
    with pytest.raises(BadValue, match=named):
        arguments(taking(annotation), by_model, it=given)


def test_a_model_that_says_to_ignore_other_keys_does():
    assert arguments(taking(Webhook), it={"id": 1, "more": 2}) == {"it": Webhook(id=1)}


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (list[int], '["1", 2.0]', [1, 2]),
        (dict[str, list[bool]], {"a": '["true", "False"]'}, {"a": [True, False]}),
        (Coin | Note, '{"kind": "coin", "cents": "5", "shiny": null}', Coin(5)),
        (Coin | Note, {"kind": "note", "cents": "5"}, Note("5")),
        (list[Customer], ['{"years": "7", "ids": "[1]"}'], [Customer(years=7, ids=[1])]),
        (Customer, {"years": None}, Customer()),
        (tuple[str, int], '["1", "1"]', ("1", 1)),
        (list[str] | str, '["a"]', '["a"]'),
        (str | None, "null", "null"),
        (Any, "[1]", "[1]"),
    ],
)
def test_what_a_model_wrote_is_taken_where_it_has_one_meaning(annotation, given, expected):
    assert repr(arguments(taking(annotation), True, it=given)["it"]) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "given"),
    [(int, None), (int, "1.5"), (float, "nan"), (list[str], "a, b"), (list[str], '{"a": 1}')],
)
def test_what_has_no_such_meaning_is_refused(annotation, given):
    with pytest.raises(BadValue, match=r"\$\.it"):
        arguments(taking(annotation), True, it=given)


def test_null_is_the_default_only_where_it_is_no_value_and_only_from_a_model():
    def read(limit: int = 10, end: int | None = 5): ...

    assert arguments(Tool(read), True, limit=None, end=None) == {"limit": 10, "end": None}
    for given in ({"limit": None}, {"limit": "3"}):
        with pytest.raises(BadValue, match="limit"):
            arguments(Tool(read), **given)


def test_a_tool_with_only_a_schema_gets_mended_arguments_too():
    node = {
        "type": "object",
        "properties": {"size": {"type": ["number", "null"]}, "next": {"$ref": "#/$defs/node"}},
    }
    schema = {
        "type": "object",
        "$defs": {"node": node, "loop": {"$ref": "#/$defs/loop"}},
        "properties": {
            "first": {"allOf": [{"$ref": "#/$defs/node"}]},
            "count": {"type": "integer"},
            "name": {"type": "string"},
            "odd": {"$ref": "#/$defs/loop"},
            "page": {"enum": [1, 2]},
        },
        "required": ["name"],
    }
    tool = Tool(lambda ctx, args: None, name="remote", schema=schema)
    given = {"first": '{"next": {"size": "1.5", "next": null}, "size": null}', "count": None}
    kept = {"name": "7", "odd": "7", "other": "7"}
    assert arguments(tool, True, page="2", **given, **kept) == {
        "first": {"next": {"size": 1.5}, "size": None},
        "page": 2,
        **kept,
    }
    assert arguments(tool, **given) == given


def test_a_positional_only_parameter_is_refused_as_that():
    async def add(a: int, /, b: int) -> int:
        return a + b

    with pytest.raises(DefinitionError, match="`a` of add is positional-only"):
        Extension("app").tool(add)
