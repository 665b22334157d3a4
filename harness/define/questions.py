"""What running code asks of a person, and what they can answer to an approval."""

from typing import Any

import attrs
import msgspec


@attrs.frozen
class Question:
    """An open question. `schema` is the JSON Schema of its answer.

    An approval has the name of the `tool` that it is about, and its `arguments` as plain data.
    """

    id: str
    asker: str
    prompt: str
    schema: dict[str, Any]
    secret: bool
    asked_ms: int
    until_ms: int | None
    tool: str | None = None
    arguments: dict[str, Any] | None = None


class Approval(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An answer to an approval that says more than a bool does.

    The caller is told the `reason` for a refusal. `arguments` replace those of the same names.
    """

    granted: bool
    reason: str = ""
    arguments: dict[str, Any] | None = None
