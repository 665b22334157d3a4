"""Limits, rates and exclusive keys: queues in which the oldest work goes first."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from harness.define.definition import Definition
from harness.define.policies import seconds_of
from harness.define.values import storable
from harness.journal import Store
from harness.rules.records import RATES
from harness.runtime.io.loop import Loop
from harness.runtime.io.timers import Timers
from harness.runtime.io.writer import Writer


class Rule(NamedTuple):
    """At most `most` holders at once or, with a period, that many beginnings in it."""

    name: str
    most: int
    period_ms: int = 0


# A gate and not a pool, so that a call which waits for a thread is not recorded as begun.
_THREADS = Rule("threads", 40)


@attrs.define(eq=False)
class Ticket:
    """One piece of work's request to pass several gates at once."""

    id: str
    seq: int
    rules: list[Rule]
    then: Callable[[], object]
    granted: bool = False
    returned: bool = False


@attrs.define
class _Gate:
    rule: Rule
    holders: set[str] = attrs.field(factory=set)
    beginnings: deque[int] = attrs.field(factory=deque)
    queue: list[tuple[int, int, Ticket]] = attrs.field(factory=list)


def rules_of(definition: Definition, value: Any, *, rates: bool) -> list[Rule]:
    """The limits on work with these arguments. It runs the author's `per` functions."""
    rules = [_THREADS] if definition.in_thread else []
    for number, limit in enumerate(definition.limits):
        key = "" if limit.per is None else storable(str(limit.per(value)))
        name = f"{RATES}{definition.name}/{number}/{key}"
        if limit.every is None:
            rules.append(Rule(name, limit.count))
        elif rates:
            period_ms = max(1, round(seconds_of(limit.every, "`every`") * 1000))
            rules.append(Rule(name, limit.count, period_ms))
    return rules


def exclusive_rule(key: str) -> Rule:
    """The rule for an exclusive key, which all definitions share."""
    return Rule("=" + key, 1)


class Gates:
    """A gate exists while it has a holder, a queue or a recent beginning."""

    def __init__(self, store: Store, writer: Writer, loop: Loop, now_ms: Callable[[], int]) -> None:
        self._store, self._writer, self._now_ms = store, writer, now_ms
        self._gates: dict[str, _Gate] = {}
        self._order = itertools.count()
        self.timers = Timers(loop, now_ms, self._open)

    def request(self, id: str, seq: int, rules: list[Rule], then: Callable[[], object]) -> Ticket:
        """A ticket that is granted now, or else later with a call of `then`."""
        ticket = Ticket(id, seq, rules, then)
        self._try(ticket)
        return ticket

    def give_back(self, ticket: Ticket) -> None:
        """Free what a ticket holds, or take it out of its queue."""
        ticket.returned = True
        held = [self._gates[r.name] for r in ticket.rules if ticket.granted and not r.period_ms]
        for gate in held:
            gate.holders.discard(ticket.id)
        for gate in sorted(held, key=lambda gate: gate.queue[0][0] if gate.queue else 0):
            self._open(gate.rule.name)

    def holder(self, rule: Rule) -> str | None:
        """The id of some work that holds this gate."""
        gate = self._gates.get(rule.name)
        return next(iter(gate.holders), None) if gate else None

    def next_ms(self) -> int | None:
        """When a rate next lets queued work through."""
        queued = (gate for gate in self._gates.values() if gate.queue and gate.beginnings)
        return min((gate.beginnings[0] + gate.rule.period_ms for gate in queued), default=None)

    def _gate(self, rule: Rule) -> _Gate:
        gate = self._gates.get(rule.name)
        if gate is None:
            gate = self._gates[rule.name] = _Gate(rule)
            if rule.period_ms:
                # Beginnings are stored, so that a restart doesn't refill the allowance.
                gate.beginnings += (
                    e.at_ms for e in self._store.latest(rule.most, stream=rule.name)
                )
        gate.rule = rule
        return gate

    def _is_free(self, gate: _Gate) -> bool:
        if not gate.rule.period_ms:
            return len(gate.holders) < gate.rule.most
        while gate.beginnings and gate.beginnings[0] + gate.rule.period_ms <= self._now_ms():
            gate.beginnings.popleft()
        return len(gate.beginnings) < gate.rule.most

    def _try(self, ticket: Ticket) -> None:
        gates = [self._gate(rule) for rule in ticket.rules]
        if shut := next((gate for gate in gates if not self._is_free(gate)), None):
            heapq.heappush(shut.queue, (ticket.seq, next(self._order), ticket))
        else:
            ticket.granted = True
            for gate in gates:
                if gate.rule.period_ms:
                    gate.beginnings.append(self._now_ms())
                    self._writer.event(ticket.id, "entry", "null", 0, gate.rule.name)
                else:
                    gate.holders.add(ticket.id)
        for gate in gates:
            self._tidy(gate)

    def _open(self, name: str) -> None:
        granted = []
        while (gate := self._gates.get(name)) and self._is_free(gate) and gate.queue:
            *_, ticket = heapq.heappop(gate.queue)
            if not ticket.returned:
                self._try(ticket)
                granted += [ticket] if ticket.granted else []
        if gate:
            self._tidy(gate)
        for ticket in granted:
            ticket.then()

    def _tidy(self, gate: _Gate) -> None:
        if gate.beginnings:
            self.timers.set(gate.rule.name, gate.beginnings[0] + gate.rule.period_ms)
        elif not gate.holders and not gate.queue:
            self._gates.pop(gate.rule.name, None)
