"""Tools' schemas, as MCP servers and type hints make them."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.agent import Text, ToolCall, ToolResult, ToolSpec
from harness_ext._models.schemas import acceptable
from tests.providers.asking import HELLO, ask
from tests.providers.server import Say

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def of(**properties):
    return {"type": "object", "properties": properties}


def cleaned(schema, plain=False):
    return acceptable(json.dumps(schema), plain)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (True, {}),
        ("str", TEXT),
        ({"type": "any", "description": None}, {}),
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"type": "object"}, of()),
        ({"type": "STRING", "nullable": True}, {"type": ["string", "null"]}),
        ({"enum": ["a"]}, {"type": "string", "enum": ["a"]}),
        (
            {"minimum": 0, "exclusiveMinimum": True, "maximum": float("inf")},
            {"exclusiveMinimum": 0},
        ),
        ({"pattern": r"\p{L}"}, {"description": r"Matches \p{L}"}),
        ({"$ref": "#/nowhere", "title": "A"}, {"title": "A"}),
        ({"$ref": "https://example.com/a.json"}, {}),
        (
            {"type": "array", "items": [TEXT, WHOLE]},
            {"type": "array", "prefixItems": [TEXT, WHOLE], "items": {"anyOf": [TEXT, WHOLE]}},
        ),
        (
            {"properties": {"a": {"required": True}}, "required": ["gone"]},
            of(a={}) | {"required": ["a"]},
        ),
    ],
)
def test_a_value_is_described_in_a_way_that_providers_take(given, expected):
    assert cleaned(of(value=given)) == of(value=expected)


def test_a_good_schema_is_unchanged():
    node = of(next={"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}], "default": None})
    schema = of(first={"$ref": "#/$defs/Node"}, type=TEXT | {"maxLength": 3})
    schema |= {"required": ["type"], "additionalProperties": False, "$defs": {"Node": node}}
    assert cleaned(schema) == schema


def test_the_top_is_one_object():
    choices = [of(a=TEXT, kind={"const": 1}), of(b=WHOLE, kind={"const": 2})]
    choices = [each | {"required": list(each["properties"])} for each in choices]
    assert (
        cleaned({"$ref": "#/definitions/Args", "definitions": {"Args": {"oneOf": choices}}}).items()
        >= {
            **of(a=TEXT, kind={"anyOf": [{"const": 1}, {"const": 2}]}, b=WHOLE),
            "required": ["kind"],
            "description": 'Give one of these sets of arguments: [["a", "kind"], ["b", "kind"]]',
        }.items()
    )


def test_references_that_double_at_each_level_stay_small():
    defs = {f"d{n}": of(a=(link := {"$ref": f"#/$defs/d{n + 1}"}), b=link) for n in range(60)}
    for plain in (False, True):
        assert len(json.dumps(cleaned({"$ref": "#/$defs/d0", "$defs": defs}, plain))) < 50_000


KEYS = "type properties items prefixItems required anyOf oneOf allOf not enum $ref $defs a pattern "
KEYS += "minimum exclusiveMinimum minItems additionalProperties patternProperties description"
WORDS = ["object", "array", "null", "a", "(", "#", "#/$defs/a", "#/properties/a", "#/anyOf/0"]
JUNK = st.recursive(
    st.sampled_from([None, True, False, -1, 1.5, *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=5)
    ),
    max_leaves=20,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYS.split()), JUNK, max_size=4), st.booleans())
def test_anything_becomes_a_valid_schema_of_an_object(junk, plain):
    for schema in (cleaned(junk, plain), cleaned(of(a=junk), plain)):
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema["type"] == "object" and "properties" in schema
        assert not schema.keys() & {"anyOf", "oneOf", "allOf", "not", "enum", "$ref"}


async def test_a_parameter_with_a_name_that_is_refused_goes_by_another(provider):
    tools = [ToolSpec("find", "", of(**{"$top": WHOLE}) | {"required": ["$top"]})]
    model = provider.model(Say(ToolCall("a", "find", '{"_top": 5}')), Say("Five"))
    reply = await ask(model, tools=tools)
    assert reply.calls[0].arguments == '{"$top": 5}'
    await ask(model, messages=[*HELLO, reply, ToolResult((Text("5"),), "a", "find")], tools=tools)
    offered = json.dumps(provider.bodies[1].pop("tools"))
    assert '"required": ["_top"]' in offered and '"$top":' not in offered
    assert "$top" not in json.dumps(provider.bodies[1])
