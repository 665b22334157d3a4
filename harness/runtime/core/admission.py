"""Takes work through its exclusive key and its limits."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from harness.define.definition import Definition
from harness.define.policies import Limit, NoWait
from harness.define.values import storable
from harness.rules import failures
from harness.rules.records import Ending
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.endings import Endings
from harness.runtime.core.gates import EXCLUSIVE, THREADS, Gates
from harness.runtime.core.node import Node, Ticket
from harness.runtime.io.reads import Reads

Places = list[tuple[str, str]]


class Admission:
    """Work first gets its `claim`, which it keeps until it ends, and then a `slot` for its code."""

    def __init__(self, reads: Reads, gates: Gates, agenda: Agenda, endings: Endings) -> None:
        self._reads, self._gates, self._agenda, self._endings = reads, gates, agenda, endings

    def admit(self, node: Node, definition: Definition) -> bool:
        """Whether work may go on now. If not, it has failed, or is advanced again when it may."""
        record, then = node.record, functools.partial(self._agenda.advance, node)
        if (ticket := node.queued) and ticket.refusal:
            self._endings.end(node, failures.failure("blocked", ticket.refusal))
            return False
        try:
            if node.claim is None and record.replay is None:
                places, taken = self._claim_of(node, definition)
                if taken is not None:
                    self._endings.end(node, taken)
                    return False
                if places:
                    node.claim = self._gates.request(node, places, then)
            if node.claim is not None and not node.claim.granted:
                return False
            if node.slot is None and record.wait is None and not definition.limits_itself:
                # A rate counts each attempt of a call, and a task just once.
                rates = definition.kind == "tool" or record.replay is None
                if places := slot_of(definition, node.value, rates=rates):
                    reads = self._reads
                    if reads.remote and reads.put_off(self._gates.wanted_for(places), then):
                        return False
                    node.slot = self._gates.request(node, places, then)
        except Exception as error:  # From the author's `exclusive` or `per`.
            self._endings.end(node, failures.ending_of(error))
        return (node.slot is None or node.slot.granted) and not node.record.stopping

    def admit_lookup(self, node: Node, definition: Definition) -> bool:
        """As `admit`, for a tool's `reconcile`. Nothing here may end a call that is in doubt."""
        if node.slot is None and not definition.limits_itself:
            with suppress(Exception):  # From the author's `per`.
                if places := slot_of(definition, node.value, rates=False):
                    then = functools.partial(self._agenda.advance, node)
                    node.slot = self._gates.request(node, places, then)
        if node.slot is not None and node.slot.refusal:  # Waiting would close a cycle.
            self.free_slot(node)
        return node.slot is None or node.slot.granted

    def admit_handler(self, node: Node, definition: Definition) -> bool | str:
        """As `admit`, for a handler that needs its exclusive key back. A text says why never."""
        if node.claim is None or node.claim.places[-1][0] != EXCLUSIVE:
            self.free_all(node)
            try:
                places, taken = self._claim_of(node, definition)
            except Exception as error:  # From the author's `exclusive` or `per`.
                return failures.describe(error)
            if taken is not None:
                return taken.message
            if not places or places[0][0] != EXCLUSIVE:
                return True
            then = functools.partial(self._agenda.advance, node)
            node.claim = self._gates.request(node, places[:1], then)
        self.free_slot(node)
        return node.claim.refusal or node.claim.granted

    def _claim_of(self, node: Node, definition: Definition) -> tuple[Places, Ending | None]:
        record, key = node.record, node.record.exclusive
        if key is None and definition.exclusive and record.phase is None:
            key = definition.exclusive(node.value)
        places = [*record.holds] or _places(definition, node.value, lambda limit: limit.unfinished)
        if key is None:
            return places, None
        text = storable(str(key))
        holder, above = self._gates.holder(text), node.owner
        while above is not None and above is not holder:
            above = above.owner
        if holder is not None and (above is holder or isinstance(key, NoWait)):
            why = f"the exclusive key {text!r} is held by {holder.record.id}"
            why += ", which owns this work, so the wait would never end" if above else ""
            return [], failures.failure("blocked", why)
        return [(EXCLUSIVE, NoWait(text) if isinstance(key, NoWait) else text), *places], None

    def claimed(self, node: Node) -> tuple[str | None, tuple[tuple[str, str], ...]]:
        """The exclusive key and the other places of its claim, as its record holds them."""
        places = node.claim.places if node.claim else []
        keys = (str(key) for where, key in places if where == EXCLUSIVE)
        return next(keys, None), tuple(place for place in places if place[0] != EXCLUSIVE)

    def restore(self, node: Node) -> None:
        """Give recovered work the claim that it had."""
        record = node.record
        key = [] if record.exclusive is None else [(EXCLUSIVE, record.exclusive)]
        if (key or record.holds) and not record.reopened:
            node.claim = Ticket(node, [*key, *record.holds], lambda: None)
            self._gates.force(node.claim)

    def free_slot(self, node: Node) -> None:
        """Give back what some work holds for its code, or has queued for."""
        if (ticket := node.slot) is not None:
            node.slot = None
            self._gates.give_back(ticket)

    def free_all(self, node: Node) -> None:
        """Give back its claim too."""
        self.free_slot(node)
        if (ticket := node.claim) is not None:
            node.claim = None
            self._gates.give_back(ticket)

    def step_aside(self, node: Node) -> None:
        """Give back all that some work doesn't hold on record, since it can't go on for now."""
        record = node.record
        on_record = (record.exclusive is not None or record.holds) and not record.reopened
        (self.free_slot if on_record else self.free_all)(node)


def slot_of(definition: Definition, value: Any, *, rates: bool) -> Places:
    """The gates before the code of work with these arguments. It runs the author's `per`."""

    def applies(limit: Limit) -> bool:
        return not limit.unfinished and (rates or limit.every is None)

    return [*_places(definition, value, applies), *([THREADS] if definition.in_thread else [])]


def _places(definition: Definition, value: Any, applies: Callable[[Limit], bool]) -> Places:
    return [
        (f"{definition.place}/{number}", storable(str(limit.per(value))) if limit.per else "")
        for number, limit in enumerate(definition.limits)
        if applies(limit)
    ]
