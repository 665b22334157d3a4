"""The quick look at a model's arguments never passes over something that needs mending."""

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.define.codec import repair

LEAVES = st.sampled_from([None, True, 1, 2.0, 2.5, "a", "1", "null", "[1]", '{"a": "1"}'])
KEYS = st.sampled_from("ab")
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=4
)
KINDS = st.sampled_from(["string", "integer", "number", "null", "array", "object"])


@st.composite
def schemas_near(draw, value, definitions):
    """A schema that mostly fits the value, in one of the ways that schemas are spelled."""
    kind = repair._TYPES[type(value)] if draw(st.integers(0, 4)) else draw(KINDS)
    schema = {"type": kind}
    if isinstance(value, dict):
        schema["properties"] = {k: draw(schemas_near(v, definitions)) for k, v in value.items()}
    elif isinstance(value, list) and value:
        schema["items"] = draw(schemas_near(value[0], definitions))
        if not draw(st.integers(0, 4)):
            schema["prefixItems"] = [{"type": draw(KINDS)}]
    definitions[name := str(len(definitions))] = schema
    reference, other = {"$ref": f"#/$defs/{name}"}, {"type": draw(KINDS)}
    optional = {"anyOf": [reference, {"type": "null"}]}
    odd = [reference | other, schema | {"allOf": [other]}, {"anyOf": [other, schema]}]
    return draw(st.sampled_from([schema, reference, optional, *odd]))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(VALUES, st.data())
def test_the_quick_look_agrees_with_the_full_one(value, data):
    schema = data.draw(schemas_near(value, definitions := {})) | {"$defs": definitions}
    if repair._fits(value, schema, schema):
        assert repr(repair._repair(value, [schema], schema)) == repr(value)
