"""The gates of a partition, whose slots come from a queue that all partitions share.

Work lends and borrows slots as in any journal. Only a slot that can't be borrowed is asked for,
and it is given back when its last holder leaves.
"""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakSet

from msgspec import Struct

from harness.define.policies import Limit, NoWait
from harness.journal import Wanted
from harness.journal.sharing import Ask, Place, SharedLimits, Stall, Stalls
from harness.rules.cycles import Search
from harness.runtime.core.gates import EXCLUSIVE, THREADS, Gates, _Gate, _Hold, _Slot
from harness.runtime.core.node import Node, Ticket
from harness.runtime.io.timers import Timers

_LOOK_MS = 500
_NUMBER_MAX = 2**53  # As good as endless, and any store can add to it.
_COST_PER_MS_OF_REST = 40
_Ways = list[tuple[tuple[str, str], _Gate, _Slot | None]]


class _Asked(Struct, eq=False):
    ticket: Ticket
    ask: Ask
    granted: bool = False

    def place(self, place: tuple[str, str]) -> Place | None:
        """What it has been granted of one gate."""
        mine = (each for each in self.ask.places if (each.name, each.key) == place)
        return next(mine, None) if self.granted else None


class SharedGates(Gates):
    """It also tells the other partitions what waits for them, so that cycles are found."""

    ways: Callable[[Node], Iterable[list[Node]]]
    """The ways in which some work can go on, as far as this partition knows."""
    awaited_elsewhere: Callable[[], set[str]]

    def __init__(self, shared: SharedLimits, *parts: Any) -> None:
        super().__init__(*parts)
        self._shared, self._numbers = shared, itertools.count(1)
        self._asked: dict[Ticket, _Asked] = {}
        self._by_number: dict[int, _Asked] = {}
        self._held: dict[_Slot, Place] = {}
        self._sharers: dict[int, tuple[Limit, set[str]]] = {}
        self._conversations = WeakSet[_Gate]()
        self._alarms = Timers(self._loop, self._loop.steady_ms, self._on_alarm)
        self._look_ms = 0  # The time between two looks for a cycle, while there are any.
        self._running = False
        self._batch: object = None
        self._awaited_here: list[str] = []

    def restore_loans(self) -> None:
        # Other partitions may have filled the rest of a gate, so each loan that can be is made.
        counts = {gate: gate.most for gate in self._gates.values() if gate.place[0] != EXCLUSIVE}
        for gate in counts:
            gate.most = 0
        super().restore_loans()
        for gate, most in counts.items():
            gate.most = most
        for slot in [slot for slot in self._held if slot not in slot.gate.slots]:
            self._shared.free(self._held.pop(slot).number)
        loop, self._running = self._loop, True
        on_news = functools.partial(loop.from_thread, self._poll)
        self._shared.begin(on_news, loop.steady_ms if loop.virtual else None)
        self._poll()

    def stop(self, step_aside: Callable[[Node], None]) -> None:
        for node in list(self._table.nodes.values()):
            step_aside(node)
        self._shared.report(Stalls(), look=False)
        self._running = False

    def force(self, ticket: Ticket) -> None:
        self._note_conversation(ticket)
        super().force(ticket)

    def give_back(self, ticket: Ticket) -> None:
        self._withdraw(ticket)
        for hold in ticket.holds:
            if len(hold.slot.holds) == 1 and (place := self._held.pop(hold.slot, None)):
                self._free(place)
        gate = ticket.queued_at
        super().give_back(ticket)
        if gate is not None:
            self._tidy(gate)

    def next_ms(self) -> int | None:
        return self._now_ms() + 2 * _LOOK_MS if self._asked else None

    def _note_conversation(self, ticket: Ticket) -> None:
        """A conversation lives in one partition, so its key is nobody else's business."""
        definition = self._registry.definitions.get(ticket.node.record.name)
        if definition and definition.keeps_own_record and ticket.places[0][0] == EXCLUSIVE:
            self._conversations.add(self._gate(ticket.places[0]))

    def _is_shared(self, gate: _Gate) -> bool:
        return gate.place != THREADS and gate not in self._conversations

    def _is_free(self, gate: _Gate) -> bool:
        return not self._is_shared(gate) and super()._is_free(gate)

    def wanted_for(self, places: list[tuple[str, str]]) -> Wanted:
        return Wanted()

    def _stored_beginnings(self, sharing: list[str], key: str, most: int) -> list[int]:
        return []

    def _tidy(self, gate: _Gate) -> None:
        while gate.queue and gate.queue[0][-1].queued_at is not gate:
            heapq.heappop(gate.queue)
        if self._gates.get(gate.name) is gate:
            super()._tidy(gate)

    def _try(self, ticket: Ticket) -> bool:
        self._note_conversation(ticket)
        asked, before = self._asked.get(ticket), ticket.queued_at
        ways: _Ways = []
        wanted: list[tuple[str, str]] = []
        closed: list[tuple[_Gate, list[_Hold]]] = []
        for place in ticket.places:
            gate, slot = self._gate(place), None
            if not self._is_free(gate) and not (ticket.any_thread and place == THREADS):
                lenders = self._lenders_to(ticket, place)
                slot = next((hold.slot for hold in lenders if self._can_lend(hold)), None)
                wanted += [place] if slot is None and self._is_shared(gate) else []
                if asked and asked.place(place):
                    slot = None
                elif slot is None:
                    closed.append((gate, lenders))
            ways.append((place, gate, slot))
        if not closed:
            self._grant(ticket, ways)
        else:
            if (first := closed[0][0]) in self._conversations or not wanted:
                self._withdraw(ticket)
            elif first.place != THREADS:
                self._ask(ticket, wanted)
            self._enqueue(ticket, first, [hold for _, lenders in closed for hold in lenders])
        for gate in filter(None, (before, *(gate for _, gate, _ in ways))):
            self._tidy(gate)
        return not closed

    def _lenders_to(self, ticket: Ticket, place: tuple[str, str]) -> list[_Hold]:
        return [] if place[0] == EXCLUSIVE else self._lenders(self._gate(place), ticket.node)

    def _grant(self, ticket: Ticket, ways: _Ways) -> None:
        super()._grant(ticket, [way for way in ways if not way[1].period_ms])
        asked, kept = self._asked.get(ticket), []
        for hold in ticket.holds:
            if hold.slot not in self._held and self._is_shared(hold.slot.gate):
                if (place := asked.place(hold.place) if asked else None) is None:
                    self._shared.hold(place := self._place(hold.place), ticket.node.record.id)
                self._held[hold.slot] = place
                kept.append(place)
        for where, gate, _ in ways:
            if gate.period_ms and asked and (place := asked.place(where)):
                self._note_beginning(ticket, where, gate)  # For a copy of the journal.
                # Its period starts once the code can, however long that commit takes.
                self._writer.after(functools.partial(self._free, place, spent=True))
                kept.append(place)
        self._withdraw(ticket, kept)

    def _place(self, place: tuple[str, str], number: int = 0) -> Place:
        gate, (name, key), sharers = self._gate(place), place, {place[0]}
        if (limit := gate.limit) is not None:
            # Code that has been uninstalled runs on, and still counts.
            _, sharers = self._sharers.setdefault(id(limit), (limit, set()))
            sharers.update((name,), self._registry.limits.get(name, (None, ()))[1])
        number = number or next(self._numbers)
        most, period_ms = min(gate.most, _NUMBER_MAX), min(gate.period_ms, _NUMBER_MAX)
        return Place(number, name, str(key), sorted(sharers), most, period_ms)

    def _ask(self, ticket: Ticket, wanted: list[tuple[str, str]]) -> None:
        if (asked := self._asked.get(ticket)) and len(old := asked.ask.places) == len(wanted):
            pairs = zip(wanted, old, strict=True)
            if not asked.granted and all(self._place(new, p.number) == p for new, p in pairs):
                return
        self._withdraw(ticket)
        record, places = ticket.node.record, [*map(self._place, wanted)]
        rank = -record.priority, record.created_ms, record.seq
        ask = Ask(record.id, rank, places, isinstance(wanted[0][1], NoWait))
        self._asked[ticket] = self._by_number[places[0].number] = _Asked(ticket, ask)
        self._shared.ask(ask)
        self._commit_soon()
        self.look_soon()

    def look_soon(self) -> None:
        """Look for cycles, now that some work waits for what another partition has."""
        if not 0 < self._look_ms <= _LOOK_MS:
            self._look_in(_LOOK_MS)

    def _withdraw(self, ticket: Ticket, kept: Iterable[Place] = ()) -> None:
        if (asked := self._asked.pop(ticket, None)) is not None:
            del self._by_number[asked.ask.places[0].number]
            for place in asked.ask.places:
                if place not in kept:
                    self._free(place)

    def _free(self, place: Place, *, spent: bool = False) -> None:
        self._shared.free(place.number, spent=spent)
        self._commit_soon()

    def _poll(self) -> None:
        self._shared.poll()
        self._commit_soon()

    def _commit_soon(self) -> None:
        if self._running and (batch := self._writer.touch()) is not self._batch:
            self._batch = batch
            self._writer.after(self._take_news)

    def _take_news(self) -> None:
        news = self._shared.news()
        for number, why in news.refused:
            if asked := self._by_number.get(number):
                self._withdraw(asked.ticket)
                self.refuse(asked.ticket, why)
        for number in news.granted:
            if asked := self._by_number.get(number):
                asked.granted = True
                self.try_again(asked.ticket)
        if news.awaited is not None:
            self._awaited_here = news.awaited
        if news.again_ms == 0:
            self._commit_soon()
        elif news.again_ms is not None:
            self._alarms.set("news", self._loop.steady_ms() + news.again_ms)

    def _look_in(self, ms: int) -> None:
        self._look_ms = ms
        self._alarms.set("look", self._loop.steady_ms() + ms if ms else None)

    def _on_alarm(self, which: str) -> None:
        if which == "look":
            cost = self._report_stalls()
            # A test's clock would pass through every one of a day's looks.
            rest_ms = 2 * self._look_ms if self._loop.virtual else _LOOK_MS
            goes_on = self._running and (self._asked or self.awaited_elsewhere())
            self._look_in(rest_ms + cost // _COST_PER_MS_OF_REST if goes_on else 0)
        self._poll()

    def _report_stalls(self) -> int:
        """Say which work can't go on without other partitions. Gives the cost of finding out."""
        holders = {slot: [hold.ticket.node for hold in slot.holds] for slot in self._held}
        awaited = filter(None, map(self._table.nodes.get, self._awaited_here))
        search = Search[Node | str](itertools.chain(awaited, *holders.values()), self._ways_here)
        search.go_on()
        stuck = {node: ways for node, ways in search.stuck.items() if isinstance(node, Node)}
        work, slots = {}, []
        for node, ways in stuck.items():
            asked = self._waiting(node)
            ids = [[*map(_id_of, way)] for way in ways[: -1 if asked else None]]
            work[node.record.id] = Stall(ids, asked.ask if asked else None, not node.record.unbegun)
        for slot, nodes in holders.items():
            if ids_held := [node.record.id for node in nodes if node in stuck]:
                slots.append((self._held[slot], ids_held))
        self._shared.report(Stalls(work, slots), look=True)
        for asked in filter(None, map(self._waiting, stuck)):
            if any(map(self._can_lend, self._lenders_for(asked))):  # It came to wait for this late.
                self.try_again(asked.ticket)
        return search.cost

    def _waiting(self, node: Node) -> _Asked | None:
        asked = self._asked.get(node.queued) if node.queued else None
        return asked if asked and not asked.granted and node.may_want_slot else None

    def _lenders_for(self, asked: _Asked) -> Iterator[_Hold]:
        for place in asked.ask.places:
            yield from self._lenders_to(asked.ticket, (place.name, place.key))

    def _ways_here(self, node: Node | str) -> Iterable[list[Node | str]]:
        """What only another partition can end is a way that leads back to itself."""
        if isinstance(node, str):
            return [[node]]
        if (asked := self._waiting(node)) is not None:
            holds = self._lenders_for(asked)
            stacks = (hold.slot.holds[hold.slot.holds.index(hold) :] for hold in holds)
            loans = ([hold.ticket.node for hold in stack[1:] or stack] for stack in stacks)
            return [[*way] for way in (*loans, [node])]
        attempt = (
            None if node.queued or (node.attempt and node.attempt.is_cancelled) else node.attempt
        )
        away = self.awaited_elsewhere().intersection(attempt.awaiting if attempt else ())
        return ([*way, *sorted(away)] for way in self.ways(node))


def _id_of(node: Node | str) -> str:
    return node if isinstance(node, str) else node.record.id
