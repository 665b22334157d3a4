"""Takes work through its exclusive key and then its limits."""

import functools
from typing import TYPE_CHECKING

from harness.define.definition import Definition
from harness.define.policies import NoWait
from harness.define.values import storable
from harness.rules.transitions import failure
from harness.runtime import failures
from harness.runtime.gates import exclusive_rule, rules_of
from harness.runtime.table import Node

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler


class _Taken(Exception):
    pass


def admit(k: "Scheduler", node: Node, definition: Definition) -> bool:
    """Whether work may begin now. If not, it has failed, or is advanced again when it may."""
    record = node.record
    try:
        unclaimed = node.claim is None and record.began_ms is None
        key = definition.exclusive(node.value) if definition.exclusive and unclaimed else None
        if key is not None:
            _refuse_hopeless_wait(k, node, key)
            claim(k, node, storable(str(key)))
        if node.claim is not None and not node.claim.granted:
            return False
        if node.slot is None and (definition.limits or definition.in_thread):
            # A rate counts each attempt of a call, and a task just once.
            rates = definition.kind == "tool" or record.began_ms is None
            rules = rules_of(definition, node.value, rates=rates)
            then = functools.partial(k.advance, node)
            node.slot = k.gates.request(record.id, record.seq, rules, then)
    except Exception as error:
        taken = isinstance(error, _Taken)
        k.conclude(node, failure("blocked", str(error)) if taken else failures.ending_of(error))
        k.advance(node)
        return False
    return node.slot is None or node.slot.granted


def claim(k: "Scheduler", node: Node, key: str) -> None:
    """Take an exclusive key, or queue for it."""
    then = functools.partial(k.advance, node)
    node.claim = k.gates.request(node.record.id, node.record.seq, [exclusive_rule(key)], then)


def _refuse_hopeless_wait(k: "Scheduler", node: Node, key: object) -> None:
    holder = k.gates.holder(exclusive_rule(storable(str(key))))
    if holder is None:
        return
    if isinstance(key, NoWait):
        raise _Taken(f"the exclusive key {str(key)!r} is held by {holder}")
    above = node.owner
    while above is not None:
        if above.record.id == holder:
            raise _Taken(f"the exclusive key {key!r} is held by {holder}, which owns this work")
        above = above.owner


def give_back(k: "Scheduler", node: Node, *, claim: bool) -> None:
    """Free a node's slot and, with `claim`, its exclusive key."""
    tickets = [node.slot, node.claim if claim else None]
    node.slot, node.claim = None, None if claim else node.claim
    for ticket in filter(None, tickets):
        k.gates.give_back(ticket)
