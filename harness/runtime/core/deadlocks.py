"""Refuses a wait that would never end, whether it goes through handles, keys or limits.

Waits for what lies below lead ever deeper, so each cycle has some other wait in it: at a gate, or
for a stranger. While there is such a wait, any change leads to a search from all of them. So
nothing depends on knowing which changes can close a cycle.
"""

from collections.abc import Collection, Iterable, Iterator

from harness.rules.cycles import Search
from harness.rules.failures import failure
from harness.runtime.core.endings import Endings
from harness.runtime.core.gates import THREADS, Gates
from harness.runtime.core.life import Life
from harness.runtime.core.node import Node, Ticket
from harness.runtime.core.table import Table
from harness.runtime.core.waiters import Waiters
from harness.runtime.io.loop import Loop, protected
from harness.runtime.io.timers import Timers

# A unit of a search's cost is under a microsecond, so searching takes a few percent of the time.
_COST_AT_ONCE = 2000
_COST_PER_MS_OF_REST = 40


@protected
class Deadlocks:
    """While `watching`, it must be told of each change by `look_soon`."""

    def __init__(
        self, loop: Loop, life: Life, table: Table, gates: Gates, waiters: Waiters, endings: Endings
    ) -> None:
        self._loop, self._life, self._table = loop, life, table
        self._gates, self._waiters, self._endings = gates, waiters, endings
        self.watching = False
        self._changed = False  # Since the last search began.
        self._search: Search[Node] | None = None
        self._outward: dict[Node, None] = {}  # Those that may wait for a stranger, newest last.
        self._timer, self._rested_ms = Timers(loop, loop.steady_ms, self._on_timer), 0
        gates.on_change = self.look_soon

    def note_wait(self, node: Node, ids: Collection[str]) -> None:
        """Take note that some code, or a stored wait, has begun to wait for this work."""
        record = node.record
        own = f"{record.id if record.has_code else record.parent}/"
        # If the first and the last of many are below it, so are all between.
        for id in (min(ids), max(ids)) if len(ids) > 2 else ids:
            if not id.startswith(own):
                self._outward.pop(node, None)
                self._outward[node] = None
                self.watching = True
                break
        if self.watching:
            self.look_soon()

    def look_soon(self) -> None:
        """Have a search begin once the last is over, and has had its rest."""
        if not self._changed:
            self._changed, self.watching = True, False
            self._timer.set("", self._rested_ms)

    def look_now(self) -> bool:
        """Finish a search that is due or under way. False if there is none."""
        if due := self._changed or self._search is not None:
            self._go_on(float("inf"))
        return due

    def _on_timer(self, _: str) -> None:
        self._go_on(_COST_AT_ONCE)

    def _go_on(self, budget: float) -> None:
        if self._life.is_over:
            self._changed, self._search = False, None
            return
        search, spent = self._search, self._search.cost if self._search else 0
        if search is None:
            search = self._search = self._begin()
        rest_ms = 1
        if search.go_on(budget):
            self._search = None
            # The graph may have changed between the parts of a search, but a deadlock stays.
            if any([self._break(cycle[0]) for cycle in search.cycles()]):  # noqa: C419
                self._changed, rest_ms = True, 0
        rest_ms += (search.cost - spent) // _COST_PER_MS_OF_REST
        self._rested_ms = self._loop.steady_ms() + rest_ms
        self._timer.set("", self._rested_ms if self._changed or self._search else None)

    def _begin(self) -> Search[Node]:
        self._outward = {node: None for node in self._outward if _waits_for_work(node)}
        starts = [*self._outward, *self._gates.holders_in_the_way()]
        self._changed, self.watching = False, bool(starts)
        search = Search(starts, self.ways)
        search.cost = len(self._gates) // 16  # For the look at each gate.
        return search

    def _break(self, suspect: Node) -> bool:
        """Let some work go on, or fail it, if this is stuck right now."""
        (search := Search([suspect], self.ways)).go_on()
        if (cycle := next(search.cycles(), None)) is None:
            return False
        tickets = filter(None, map(_ticket_of, sorted(search.stuck, key=Node.rank)))
        if not sum(map(self._gets_past, tickets)):
            self._refuse(cycle)
        return True

    def _gets_past(self, ticket: Ticket) -> bool:
        """Whether a holder above it lends its slot. It may then be queued at its next gate."""
        gate = ticket.queued_at
        return gate is None or self._gates.try_again(ticket) or ticket.queued_at is not gate

    def _refuse(self, cycle: list[Node]) -> None:
        path = " waits for ".join(each.record.id for each in (*cycle, cycle[0]))
        why = f"this wait would never end: {path}. "
        tickets = [*filter(None, map(_ticket_of, cycle))]
        if ticket := next((each for each in tickets if each.queued_at.place == THREADS), None):
            ticket.any_thread = True  # That limit is ours, and no fault of the author's.
            self._gates.try_again(ticket)
        elif tickets:
            # The newest that hasn't begun loses least, and its failure is stored for a rerun.
            ticket = max(tickets, key=_least_to_lose)
            why += "Take exclusive keys and limits in one order"
            if ticket.node.attempt is None:
                self._endings.end(ticket.node, failure("blocked", why))
            else:
                self._gates.refuse(ticket, why)
        else:
            ahead = dict(zip(cycle, [*cycle[1:], cycle[0]], strict=True))
            waiting = {node for node in cycle if node.attempt or not _winds_up(node)}
            node = next(each for each in (*reversed(self._outward), *cycle) if each in waiting)
            why += "Use a signal for one of them"
            if node.attempt is None:
                self._endings.end(node, failure("error", why))
            else:
                self._waiters.refuse(node, ahead[node].record.id, why)

    def ways(self, node: Node) -> Iterator[list[Node]]:
        """The ways in which some work can go on, each with all the work that must first."""
        gathering = node.gathering
        if ticket := _ticket_of(node):
            yield from self._gates.ways_past(ticket)
        elif node.attempt is not None:
            yield [] if node.attempt.is_cancelled else self._nodes(node.attempt.awaiting)
        elif _winds_up(node):
            yield self._nodes(node.children or node.helpers or ())
        elif gathering is None or gathering.wait.signals or gathering.wait.until_ms is not None:
            yield []
        elif gathering.wait.policy in ("all", "fail_fast") or gathering.decided:
            yield self._nodes(gathering.pending)
        elif gathering.ended and gathering.wait.policy == "first":
            yield []
        else:
            yield from (self._nodes([id]) for id in gathering.pending or [""])

    def _nodes(self, ids: Iterable[str]) -> list[Node]:
        found = map(self._table.nodes.get, ids)
        return [node for node in found if node is not None and node.record.ended_ms is None]


def _winds_up(node: Node) -> bool:
    return node.record.stopping or node.record.doubt is not None


def _waits_for_work(node: Node) -> bool:
    waits = node.attempt.awaiting if node.attempt else node.gathering
    return bool(waits) and node.record.ended_ms is None


def _ticket_of(node: Node) -> Ticket | None:
    """Its ticket, if that is in a queue and is what it waits for."""
    ticket = node.queued
    wanted = not node.attempt.is_cancelled if node.attempt else node.may_want_slot
    return ticket if ticket and ticket.queued_at and wanted else None


def _least_to_lose(ticket: Ticket) -> tuple[bool, bool, int]:
    return ticket.node.attempt is None, ticket.node.record.unbegun, ticket.node.record.seq
