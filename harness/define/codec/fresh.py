"""Tells the defaults that are made afresh for each value, such as a UUID or the time."""

from typing import Any

from harness.define.codec.exactness import parts


def differs_by_chance(stored: Any, given: Any, again: Any) -> bool:
    """Whether only such defaults set `given` apart from `stored`.

    `again` was made from the same input as `given`, so they differ just in those defaults.
    """
    if stored == given:
        return True
    old, new, other = (dict(parts(each)) for each in (stored, given, again))
    if not new or isinstance(given, set | frozenset):
        return bool(given != again)
    if type(stored) is not type(given) or not old.keys() == new.keys() == other.keys():
        return False
    other |= _made_again(given)
    return all(differs_by_chance(old[step], new[step], other[step]) for step in new)


def _made_again(value: Any) -> dict[str, Any]:
    """New defaults for a pydantic model that was given whole, and so wasn't made twice."""
    if not hasattr(value, "model_fields_set"):
        return {}
    return {
        f".{name}": field.get_default(call_default_factory=True, validated_data=vars(value))
        for name, field in type(value).model_fields.items()
        if field.default_factory is not None and name not in value.model_fields_set
    }
