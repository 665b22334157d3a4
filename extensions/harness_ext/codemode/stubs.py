"""Tools written out as the Python functions that a script sees."""

import json
import keyword
import re
import textwrap
from typing import Any

from harness.agent import ToolSpec

_NAMES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
# Schemas can refer to themselves, and a few references to references can spell a vast type.
_NODES_MAX = 200


def function_name(tool: str) -> str:
    """What a script calls a tool whose name isn't a Python name."""
    name = re.sub(r"\W|^(?=\d)", "_", tool)
    return name + "_" if keyword.iskeyword(name) else name


def stub_of(spec: ToolSpec, result: dict[str, Any]) -> str:
    """A signature and a docstring, from the JSON Schemas of the arguments and the result."""
    speller, parameters, notes = _Speller(spec.schema), [], [spec.description.strip()]
    for name, schema in spec.schema.get("properties", {}).items():
        parameters.append(f"{name}: {speller.spell(schema)}")
        about = schema if isinstance(schema, dict) else {}
        if name not in spec.schema.get("required", ()):
            parameters[-1] += f" = {about['default']!r}" if "default" in about else " = ..."
        if "description" in about:
            notes.append(f"{name}: {about['description']}")
    text = "\n".join(filter(None, notes))
    return (
        f"async def {function_name(spec.name)}({', '.join(parameters)})"
        f" -> {_Speller(result).spell(result)}:\n"
    ) + textwrap.indent(f'"""{text}"""' if text else "...", "    ")


class _Speller:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._nodes_left = _NODES_MAX

    def spell(self, schema: Any, inside: tuple[str, ...] = ()) -> str:
        self._nodes_left -= 1
        if not isinstance(schema, dict) or self._nodes_left < 0:
            return "Any"
        try:
            return self._spell(schema, inside)
        except (AttributeError, TypeError):  # An MCP server's schema can hold anything.
            return "Any"

    def _spell(self, schema: dict[str, Any], inside: tuple[str, ...]) -> str:
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            named = self._root.get("$defs") or self._root.get("definitions", {})
            return "..." if name in inside else self.spell(named.get(name), (*inside, name))
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            return f"Literal[{', '.join(map(repr, values))}]"
        kind = schema.get("type")
        if isinstance(kind, list):
            return " | ".join(self.spell(schema | {"type": each}, inside) for each in kind)
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            return " | ".join(self.spell(each, inside) for each in choices)
        if kind == "array":
            return f"list[{self.spell(schema.get('items'), inside)}]"
        if fields := schema.get("properties"):
            spelled = (f"{json.dumps(k)}: {self.spell(v, inside)}" for k, v in fields.items())
            return "{" + ", ".join(spelled) + "}"
        if kind == "object":
            return f"dict[str, {self.spell(schema.get('additionalProperties'), inside)}]"
        return _NAMES.get(kind or "", "Any")
