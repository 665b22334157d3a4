"""Limits, rates and exclusive keys: queues by priority, in which the oldest work goes first.

Work holds a slot until it gives its ticket back. While it waits, it lends the slot to one piece of
the work that it owns or waits for, so recursion can't deadlock. A slot is thus a stack of holds.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterator

from msgspec import Struct, field

from harness.define.policies import Limit
from harness.define.registry import Registry
from harness.journal import Store, Wanted
from harness.rules import keys
from harness.rules.records import RATES
from harness.runtime.core.node import Node, Ticket
from harness.runtime.core.table import Table
from harness.runtime.core.waiters import Waiters
from harness.runtime.io.loop import Loop
from harness.runtime.io.timers import Timers
from harness.runtime.io.writer import Writer

EXCLUSIVE = "="
"""The place of the exclusive keys, which all definitions share and nobody borrows."""
THREADS = ("threads", "")
"""A gate and not a pool, so that a call which waits for a thread is not recorded as begun."""
_THREADS_BUSY_MAX = 40
_THREADS_WAITING_MAX = 120  # Past this, a thread that waits for other work counts as busy.
_NO_LIMIT = 2**62  # For the holders of a limit that has been removed.
Queue = list[tuple[int, int, int, Ticket]]


class _Hold(Struct, eq=False):
    ticket: Ticket
    slot: "_Slot"
    place: tuple[str, str]
    borrowers: Queue = []


class _Slot(Struct, eq=False):
    gate: "_Gate"
    holds: list[_Hold] = []


class _Gate(Struct, eq=False, weakref=True):
    name: str
    place: tuple[str, str]
    most: int
    limit: Limit | None = None
    period_ms: int = 0
    slots: dict[_Slot, None] = {}
    beginnings: deque[int] = field(default_factory=deque)  # By the steady clock.
    queue: Queue = []


class Gates:
    """A gate exists while it has a holder, a queue or a recent beginning.

    `on_change` is told when work joins a queue for slots, or a holder leaves one behind.
    """

    on_change: Callable[[], None]

    def __init__(
        self,
        store: Store,
        writer: Writer,
        loop: Loop,
        now_ms: Callable[[], int],
        registry: Registry,
        table: Table,
        waiters: Waiters,
    ) -> None:
        self._store, self._writer, self._loop, self._now_ms = store, writer, loop, now_ms
        self._registry, self._table, self._waiters = registry, table, waiters
        self._gates: dict[str, _Gate] = {}
        self._order = itertools.count()
        self._opened_ms = loop.steady_ms()
        self._timers = Timers(loop, loop.steady_ms, self._open)
        self._waiting_threads: set[Node] = set()

    def __len__(self) -> int:
        return len(self._gates)

    def request(
        self, node: Node, places: list[tuple[str, str]], then: Callable[[], object]
    ) -> Ticket:
        """A ticket that is granted now, or else later with a call of `then`."""
        for place in places:  # A rate's timer may be late, and a newcomer mustn't gain by that.
            if (gate := self._gate(place)).period_ms and gate.queue:
                self._open(gate.name)
        ticket = Ticket(node, places, then)
        self._try(ticket)
        return ticket

    def force(self, ticket: Ticket) -> None:
        """Grant a ticket whatever the limits say, as for work that held it before a restart."""
        self._grant(ticket, [(place, self._gate(place), None) for place in ticket.places])

    def restore_loans(self) -> None:
        """Loans aren't stored. Where a restart has over-filled a gate, make them again."""
        for gate in (gate for gate in self._gates.values() if len(gate.slots) > gate.most):
            lenders: dict[str, _Slot] = {}
            for slot in sorted(gate.slots, key=lambda slot: slot.holds[0].ticket.node.record.seq):
                hold = slot.holds[0]
                id = hold.ticket.node.record.id
                lender = next((each for each in keys.above(id) if each in lenders), None)
                if lender is not None and len(gate.slots) > gate.most:
                    del gate.slots[slot]
                    hold.slot = lenders.pop(lender)
                    hold.slot.holds.append(hold)
                lenders[id] = hold.slot

    def stop(self, step_aside: Callable[[Node], None]) -> None:
        """At the close, give back what other runners could use. Here there are none."""

    def try_again(self, ticket: Ticket) -> bool:
        """Look at a queued ticket afresh, and tell its work if it is granted."""
        if granted := self._try(ticket):
            ticket.then()
        return granted

    def give_back(self, ticket: Ticket) -> None:
        """Free what a ticket holds, or take it out of its queue."""
        ticket.returned, ticket.queued_at = True, None
        self._waiting_threads.discard(ticket.node)
        holds: list[_Hold] = ticket.holds
        for hold in holds:
            hold.slot.holds.remove(hold)
            if not hold.slot.holds:
                del hold.slot.gate.slots[hold.slot]
        if len(holds) > 1:
            holds.sort(key=lambda hold: hold.slot.gate.queue[0][:2] if hold.slot.gate.queue else ())
        for hold in holds:
            if hold.slot.gate.queue:
                self.on_change()
            if hold.slot.holds:
                self._lend(hold.slot.holds[-1])
            else:
                self._open(hold.slot.gate.name)

    def refuse(self, ticket: Ticket, why: str) -> None:
        """Take a ticket out of its queue, and tell the code that waits with it."""
        ticket.refusal, ticket.queued_at = why, None
        ticket.then()

    def on_wait(self, node: Node, awaited: Node | None = None) -> None:
        """Lend what some work holds, now that it waits."""
        ticket = awaited and awaited.queued
        for hold in self._holds_of(node):
            # It may have joined the queue before this work had the slot, or waited for it.
            if ticket and ticket.queued_at is hold.slot.gate and hold.place[0] != EXCLUSIVE:
                heapq.heappush(hold.borrowers, self._entry(ticket))
            self._lend(hold)
            if hold.place == THREADS:
                self._waiting_threads.add(node)
                self._open(hold.slot.gate.name)

    def on_resume(self, node: Node) -> None:
        """Note that some code has stopped waiting."""
        self._waiting_threads.discard(node)

    def holder(self, key: str) -> Node | None:
        """The work that holds an exclusive key."""
        gate = self._gates.get(f"{EXCLUSIVE}/{key}")
        return next(iter(gate.slots)).holds[0].ticket.node if gate and gate.slots else None

    def ways_past(self, ticket: Ticket) -> Iterator[list[Node]]:
        """For each slot at a queued ticket's gate, the work that must go on before it is free."""
        gate: _Gate = ticket.queued_at
        if gate.period_ms or len(gate.slots) < gate.most:  # One with room is about to be opened.
            yield []
            return
        above = set(self._above(ticket.node))
        for slot in gate.slots:
            holders = [hold.ticket.node for hold in slot.holds]
            lender = max((n for n, node in enumerate(holders) if node in above), default=-1)
            yield holders[lender + 1 :] or holders[-1:]

    def holders_in_the_way(self) -> Iterator[Node]:
        """The work that holds a slot for which there is a queue."""
        for gate in [gate for gate in self._gates.values() if gate.queue]:
            yield from (hold.ticket.node for slot in gate.slots for hold in slot.holds)

    def next_ms(self) -> int | None:
        """When a rate next lets queued work through, by the wall clock."""
        queued = (gate for gate in self._gates.values() if gate.queue and gate.beginnings)
        due_ms = min((gate.beginnings[0] + gate.period_ms for gate in queued), default=None)
        return None if due_ms is None else due_ms - self._loop.steady_ms() + self._now_ms()

    def regroup(self) -> list[Ticket]:
        """Follow a change of the limits. Gives the queued tickets, which are in no queue now."""
        old, self._gates, queued = self._gates, {}, dict[Ticket, None]()
        # Code that has been uninstalled runs on, and counts against a limit that others still have.
        places = {id(limit): where for where, (limit, _) in self._registry.limits.items()}
        for gate in old.values():
            queued |= {ticket: None for *_, ticket in gate.queue if ticket.queued_at is gate}
            where, (first, key) = places.get(id(gate.limit)), gate.place
            if gate.beginnings:
                (new := self._gate((where or first, key))).beginnings = gate.beginnings
                if new.limit is None:  # Its sharers have all gone, and any of them may come back.
                    new.limit, new.most, new.period_ms = gate.limit, gate.most, gate.period_ms
                self._tidy(new)
            for slot in gate.slots:
                slot.gate = self._gate((where or slot.holds[0].place[0], key))
                slot.gate.slots[slot] = None
                slot.gate.limit = slot.gate.limit or gate.limit  # For a sharer that is yet to come.
        for ticket in queued:
            ticket.queued_at = None
        return list(queued)

    def _gate(self, place: tuple[str, str]) -> _Gate:
        where, key = place
        limit, sharing = self._registry.limits.get(where) or (None, [where])
        if (gate := self._gates.get(name := f"{sharing[0]}/{key}")) is None:
            most = {EXCLUSIVE: 1, THREADS[0]: _THREADS_BUSY_MAX}.get(where, _NO_LIMIT)
            gate = self._gates[name] = _Gate(name, place, most)
        if limit is not gate.limit and limit is not None:
            first, gate.limit = gate.limit is None, limit
            gate.most, gate.period_ms = limit.count, limit.period_ms
            if first and gate.period_ms:
                gate.beginnings += self._stored_beginnings(sharing, key, gate.most)
        return gate

    def wanted_for(self, places: list[tuple[str, str]]) -> Wanted:
        """What a `request` for these places would read."""
        wanted = Wanted()
        for where, key in places:
            limit, sharing = self._registry.limits.get(where) or (None, [where])
            if limit and limit.period_ms and f"{sharing[0]}/{key}" not in self._gates:
                wanted.streams |= {f"{RATES}{each}/{key}": limit.count for each in sharing}
        return wanted

    def _stored_beginnings(self, sharing: list[str], key: str, most: int) -> list[int]:
        """Beginnings are stored, so that a restart doesn't refill the allowance."""
        now_ms, steady_ms = self._now_ms(), self._loop.steady_ms()
        streams = (f"{RATES}{where}/{key}" for where in sharing)
        times = (e.at_ms for stream in streams for e in self._store.latest(most, stream=stream))
        # A time ahead of now is from a clock that was wrong. It was before this runner, at least.
        return sorted(steady_ms - (now_ms - t) if t <= now_ms else self._opened_ms for t in times)

    def _is_free(self, gate: _Gate) -> bool:
        if not gate.period_ms:
            spare = len(self._waiting_threads) if gate.place == THREADS else 0
            return len(gate.slots) < gate.most + min(spare, _THREADS_WAITING_MAX)
        while gate.beginnings and gate.beginnings[0] + gate.period_ms <= self._loop.steady_ms():
            gate.beginnings.popleft()
        return len(gate.beginnings) < gate.most

    def _try(self, ticket: Ticket) -> bool:
        ways: list[tuple[tuple[str, str], _Gate, _Slot | None]] = []
        for place in ticket.places:
            gate, slot = self._gate(place), None
            if not self._is_free(gate) and not (ticket.any_thread and place == THREADS):
                lenders = [] if place[0] == EXCLUSIVE else self._lenders(gate, ticket.node)
                if (slot := next((h.slot for h in lenders if self._can_lend(h)), None)) is None:
                    self._enqueue(ticket, gate, lenders)
                    for other in ticket.places:
                        self._tidy(self._gate(other))
                    return False
            ways.append((place, gate, slot))
        self._grant(ticket, ways)
        return True

    def _entry(self, ticket: Ticket) -> tuple[int, int, int, Ticket]:
        return *ticket.node.rank(), next(self._order), ticket

    def _enqueue(self, ticket: Ticket, gate: _Gate, lenders: list[_Hold]) -> None:
        entry = self._entry(ticket)
        if ticket.queued_at is not gate:
            ticket.queued_at = gate
            heapq.heappush(gate.queue, entry)
            if gate.slots:
                self.on_change()
        for hold in lenders:
            heapq.heappush(hold.borrowers, entry)
        self._tidy(gate)

    def _grant(
        self, ticket: Ticket, ways: list[tuple[tuple[str, str], _Gate, _Slot | None]]
    ) -> None:
        ticket.granted, ticket.queued_at = True, None
        for place, gate, borrowed in ways:
            if gate.period_ms:
                gate.beginnings.append(self._loop.steady_ms())
                self._note_beginning(ticket, place, gate)
                self._tidy(gate)
            else:
                gate.slots[slot := borrowed or _Slot(gate)] = None
                slot.holds.append(hold := _Hold(ticket, slot, place))
                ticket.holds.append(hold)

    def _note_beginning(self, ticket: Ticket, place: tuple[str, str], gate: _Gate) -> None:
        period_ms = min(gate.period_ms, _NO_LIMIT)
        self._writer.entry(RATES + "/".join(place), str(period_ms), ticket.node.record.id)

    def _holds_of(self, node: Node) -> list[_Hold]:
        return [hold for ticket in (node.claim, node.slot) if ticket for hold in ticket.holds]

    def _above(self, node: Node) -> Iterator[Node]:
        """The work that owns this or waits for it, at any remove, nearest first."""
        found, seen = [node], {node}
        for each in found:
            for other in (each.owner, *self._waiters.of(each.record.id)):
                if other is not None and other not in seen:
                    seen.add(other)
                    found.append(other)
                    yield other

    def _lenders(self, gate: _Gate, node: Node) -> list[_Hold]:
        holds = (hold for above in self._above(node) for hold in self._holds_of(above))
        return [hold for hold in holds if hold.slot.gate is gate] if gate.slots else []

    def _can_lend(self, hold: _Hold) -> bool:
        """Whether it is the slot's last holder, and waits for something that isn't over."""
        node = hold.ticket.node
        if hold.ticket.returned or hold.slot.holds[-1] is not hold:
            return False
        if node.attempt is None:
            return hold.ticket is node.claim and (
                node.record.wait is not None or bool(node.children or node.helpers)
            )
        awaited = map(self._table.nodes.get, node.attempt.awaiting)
        return any(
            other is None
            or (other.children or other.helpers or other.record.handler or not other.record.ending)
            for other in awaited
        )

    def _lend(self, hold: _Hold) -> None:
        while hold.borrowers and self._can_lend(hold):
            *_, ticket = heapq.heappop(hold.borrowers)
            if ticket.queued_at is not None and self.try_again(ticket):
                return

    def _open(self, name: str) -> None:
        granted: list[Ticket] = []
        self._let_through(name, None, granted)
        for ticket in granted:
            ticket.then()

    def _let_through(
        self, name: str, before: tuple[int, ...] | None, granted: list[Ticket]
    ) -> None:
        """Try what is queued at a gate while that is free, as far as the rank `before`."""
        while (gate := self._gates.get(name)) and self._is_free(gate) and gate.queue:
            if before is not None and gate.queue[0][:3] >= before:
                return  # Its own turn to be opened is still to come.
            *rank, ticket = heapq.heappop(gate.queue)
            if ticket.queued_at is gate:
                ticket.queued_at = None
                # Its other gates may have come free at the same time, with older work at them.
                for place in ticket.places if len(ticket.places) > 1 else ():
                    if (other := self._gate(place)).queue and other is not gate:
                        self._let_through(other.name, tuple(rank), granted)
                granted += [ticket] if not ticket.returned and self._try(ticket) else []
        if gate:
            self._tidy(gate)

    def _tidy(self, gate: _Gate) -> None:
        if gate.beginnings and gate.period_ms:
            has_room = gate.queue and len(gate.beginnings) < gate.most  # So it opens at once.
            self._timers.set(gate.name, gate.beginnings[0] + (0 if has_room else gate.period_ms))
        elif not gate.slots and not gate.queue:
            self._gates.pop(gate.name, None)
