"""Tells from its declarations whether some code reads all the records that other code did."""

import hashlib
from typing import Any

import msgspec

from harness.define.definition import Definition
from harness.define.task import TaskDefinition

Marks = list[str]


def marks_of(definition: Definition | None) -> Marks:
    """A digest for each thing that a record may need of some code. Empty if there is no telling."""
    if definition is None:
        return []
    try:
        schema = _without_prose(definition.input.schema)
    except Exception:  # A type can be storable and have no schema.
        return []
    # To add to these is harmless, while any change to the rest of the schema may not be.
    needs: list[object] = [*schema.pop("properties", {}).items(), *schema.pop("$defs", {}).items()]
    needs.append((definition.kind, definition.replay, definition.version, schema))
    if isinstance(definition, TaskDefinition):
        needs += ["migrate"] if definition.migrate else []
        for name, phase in definition.phases.items():
            needs += [("phase", name, signal) for signal in (None, *phase.takes())]
    return sorted(
        hashlib.sha256(msgspec.json.encode(need, enc_hook=repr)).hexdigest()[:16] for need in needs
    )


def fits(earlier: Marks | None, todays: Marks) -> bool:
    """Whether code with today's marks reads what code with the earlier ones did."""
    return bool(earlier) and set(todays).issuperset(earlier or ())


def _without_prose(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_without_prose, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_prose(each)
        for key, each in schema.items()
        if not (key == "description" and isinstance(each, str))
    }
