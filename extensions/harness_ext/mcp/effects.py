"""Whether failed work is known to have done nothing. Safe work may act and not be in doubt."""

from itertools import chain
from typing import Any

from harness import Harness, NoEffect, Outcome
from harness.extend import Record


def had_no_effect(h: Harness, outcome: Outcome[Any]) -> bool:
    """Whether that is known of the work, and of all that it started."""
    if outcome.in_doubt or not outcome.began:
        return not outcome.in_doubt
    if (top := h.record(outcome.id)) is None:
        return False
    tree = chain([top], h.journal.below(top.id))
    return all(_did_nothing(h, each) for each in tree if each.space != "reconcile")


def _did_nothing(h: Harness, record: Record) -> bool:
    if record.forgot != "nothing" or record.kind == "send":
        return False
    if not record.has_code:
        return True
    definition, ending = h.registry.definitions.get(record.name), record.ending
    if definition is None or ending is None:
        return False
    if record.began_ms is None or definition.read_only:
        return True
    if definition.has_effect:
        return record.effect == "none"
    return not ending.causes and ending.exception in _names_of(NoEffect)


def _names_of(cls: type[Exception]) -> set[str]:
    return {cls.__name__}.union(*map(_names_of, cls.__subclasses__()))
