"""Turns any JSON Schema into one that providers take for a tool's arguments.

The result may allow more than the original, which is safe: a tool checks its own arguments.
"""

import functools
import json
import re
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_DEPTH_MAX = 32
_PLAIN_NODES_MAX = 500
_RULE_CHARS_MAX = 1000
_TYPES = {name: name for name in ("string", "number", "integer", "boolean", "array", "object")}
_TYPES |= {"null": "null", "str": "string", "float": "number", "int": "integer"}
_TYPES |= {"bool": "boolean", "list": "array", "dict": "object"}
_UNIONS = ("anyOf", "oneOf", "allOf")
_SINGLE = ("additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
_KEYWORDS_BY_TYPE = {
    (str,): "title description format pattern contentEncoding contentMediaType",
    (int, float): "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    (int,): "minLength maxLength minItems maxItems minProperties maxProperties",
    (bool,): "uniqueItems deprecated",
    (list,): "enum examples",
}
_VALUES = {name: types for types, names in _KEYWORDS_BY_TYPE.items() for name in names.split()}


@functools.lru_cache(maxsize=1024)
def acceptable(text: str, plain: bool) -> Json:
    """A valid draft 2020-12 schema of an object, for a schema's JSON. Don't change the result.

    A `plain` one has no references, unions or constraints, which some servers can't read.
    """
    cleaner = _Cleaner(json.loads(text, parse_constant=lambda _: None))
    schema = _as_object(cleaner.clean(cleaner.root, 0), defs := cleaner.definitions())
    if plain:
        return _Flattener(defs).flatten(schema, ())
    return schema | {"$defs": defs} if defs else schema


class _Cleaner:
    """Keeps the keywords that it knows, where their values are of the right type."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        self._waiting: list[tuple[str, Any]] = []

    def definitions(self) -> Json:
        """All that is referred to, wherever in the schema it stood."""
        found = {}
        while self._waiting:
            name, target = self._waiting.pop()
            found[name] = self.clean(target, 0)
        return found

    def clean(self, node: Any, depth: int) -> Json:
        if isinstance(node, str):
            node = {"type": node}
        if not isinstance(node, dict) or depth > _DEPTH_MAX:
            return {}
        out = {k: v for k, v in node.items() if type(v) in _VALUES.get(k, ()) and v != []}
        out |= {name: node[name] for name in ("default", "const") if name in node}
        out |= _type_of(node) | self._reference(node.get("$ref"))
        _mend_constraints(node, out)
        for name in _SINGLE:
            if isinstance(value := node.get(name), dict | bool):
                out[name] = value if isinstance(value, bool) else self.clean(value, depth + 1)
        for name in _UNIONS:
            if isinstance(value := node.get(name), list) and value:
                out[name] = [self.clean(each, depth + 1) for each in value]
        types = _listed(out.get("type"))
        if "array" in types:
            out |= self._items(node, depth + 1)
        return out | self._properties(node, "object" in types, depth + 1)

    def _reference(self, pointer: Any) -> Json:
        if not isinstance(pointer, str) or not (pointer == "#" or pointer.startswith("#/")):
            return {}
        if pointer not in self._names:
            target, step = self.root, "root"
            try:
                for step in unquote(pointer).split("/")[1:]:
                    key = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                return {}
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", step) or "_"
            while name in self._taken:
                name += f"_{len(self._taken)}"
            self._names[pointer] = name
            self._taken.add(name)
            self._waiting.append((name, target))
        return {"$ref": f"#/$defs/{self._names[pointer]}"}

    def _items(self, node: Json, depth: int) -> Json:
        """OpenAI and Google want one schema as `items`, also of a tuple."""
        items = node.get("items")
        first = items if isinstance(items, list) else node.get("prefixItems")
        if not isinstance(first, list) or not first:
            return {"items": self.clean(items, depth)}
        first = [self.clean(each, depth) for each in first]
        kinds = [*first, self.clean(items, depth)] if isinstance(items, dict) else first
        kinds = list({json.dumps(each): each for each in kinds}.values())
        return {"prefixItems": first, "items": kinds[0] if len(kinds) == 1 else {"anyOf": kinds}}

    def _properties(self, node: Json, is_object: bool, depth: int) -> Json:
        out: Json = {}
        required = [name for name in _listed(node.get("required")) if isinstance(name, str)]
        if isinstance(given := node.get("properties"), dict):
            out["properties"] = {
                k: self.clean(v, depth) for k, v in given.items() if v is not False
            }
            # Draft 3 marked each property.
            required += [
                k for k, v in given.items() if isinstance(v, dict) and v.get("required") is True
            ]
            required = [name for name in required if name in out["properties"]]
        elif is_object:
            out["properties"] = {name: {} for name in required}
        if isinstance(patterns := node.get("patternProperties"), dict) and patterns:
            out["additionalProperties"] = {
                "anyOf": [self.clean(v, depth) for v in patterns.values()]
            }
        return out | {"required": list(dict.fromkeys(required))} if required else out


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _type_of(node: Json) -> Json:
    given = [_TYPES.get(str(name).lower()) for name in _listed(node.get("type"))]
    if not given:
        if "properties" in node:
            given = ["object"]
        elif "items" in node or "prefixItems" in node:
            given = ["array"]
        elif isinstance(values := node.get("enum"), list):
            given = [_TYPES.get(type(value).__name__) for value in values]
    if not given or None in given:
        return {}
    types = list(dict.fromkeys([*given, "null"] if node.get("nullable") is True else given))
    return {"type": types[0] if len(types) == 1 else types}


def _mend_constraints(node: Json, out: Json) -> None:
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(exclusive) is True and bound in out:  # As in draft 4.
            out[exclusive] = out.pop(bound)
    for name in _KEYWORDS_BY_TYPE[int,].split():
        if out.get(name, 0) < 0:
            del out[name]
    if out.get("multipleOf", 1) <= 0:
        del out["multipleOf"]
    try:
        re.compile(out.get("pattern", ""))
    except (re.error, OverflowError, RecursionError, FutureWarning):
        _note(out, f"Matches {out.pop('pattern')}")


def _note(schema: Json, text: str) -> None:
    schema["description"] = f"{schema.get('description', '')}\n{text[:_RULE_CHARS_MAX]}".strip()


def _as_object(schema: Json, defs: Json, seen: set[str] | None = None) -> Json:
    """Providers want properties at the top, and no union there. Its rule is put in words."""
    schema, seen = dict(schema), set() if seen is None else seen
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    always = schema.pop("allOf", [])
    name = schema.pop("$ref", "").removeprefix("#/$defs/")
    if name and name not in seen and len(seen) < _DEPTH_MAX:
        seen.add(name)
        always = [*always, defs[name]]
    for part in [_as_object(each, defs, seen) for each in always]:
        properties = part["properties"] | properties
        required += part.get("required", ())
        if "description" in part:
            _note(schema, part["description"])
    for union in ("anyOf", "oneOf"):
        if choices := [_as_object(each, defs, seen) for each in schema.pop(union, ())]:
            for name in dict.fromkeys(name for each in choices for name in each["properties"]):
                forms = [each["properties"].get(name) for each in choices]
                forms = list({json.dumps(each): each for each in forms if each}.values())
                if not properties.get(name):
                    properties[name] = {"anyOf": forms} if len(forms) > 1 else [*forms, {}][0]
            needs = [each.get("required", []) for each in choices]
            required += [name for name in needs[0] if all(name in each for each in needs)]
            if any(needs):
                _note(schema, f"Give one of these sets of arguments: {json.dumps(needs)}")
    for name in ("enum", "const", "not", "if", "then", "else", "items", "prefixItems"):
        schema.pop(name, None)
    properties |= {name: {} for name in required if name not in properties}
    schema |= {"type": "object", "properties": properties}
    return schema | {"required": list(dict.fromkeys(required))} if required else schema


class _Flattener:
    """Leaves one type for each value, and puts the rest in its description."""

    def __init__(self, defs: Json) -> None:
        self._defs, self._nodes_left = defs, _PLAIN_NODES_MAX

    def flatten(self, node: Json, within: tuple[str, ...]) -> Json:
        self._nodes_left -= 1
        rest = dict(node)
        if name := rest.pop("$ref", "").removeprefix("#/$defs/"):
            if name in within or self._nodes_left < 0 or len(within) > _DEPTH_MAX:
                return {"type": "object", "properties": {}, "description": f"A {name}"}
            return self.flatten(self._defs[name] | rest, (*within, name))
        for union in _UNIONS:
            if choices := [each for each in rest.pop(union, ()) if each.get("type") != "null"]:
                if len(choices) > 1:
                    _note(rest, f"{union}: {json.dumps(choices)}")
                return self.flatten(choices[0] | rest, (*within, ""))
        kind = next((each for each in _listed(rest.pop("type", None)) if each != "null"), "string")
        out: Json = {"type": kind}
        if "description" in rest:
            out["description"] = rest.pop("description")
        if kind == "object":
            given = rest.pop("properties", {})
            out["properties"] = {k: self.flatten(v, (*within, "")) for k, v in given.items()}
            if required := [name for name in rest.pop("required", ()) if name in given]:
                out["required"] = required
        elif kind == "array":
            out["items"] = self.flatten(rest.pop("items", {}), (*within, ""))
        elif kind == "string" and all(isinstance(v, str) and v for v in rest.get("enum", [0])):
            out["enum"] = rest.pop("enum")
        if rules := {k: v for k, v in rest.items() if k != "title" and v is not False}:
            _note(out, json.dumps(rules))
        return out
