"""Refuses a wait that would never end, whether it goes through handles, keys or limits."""

from collections.abc import Iterable, Iterator

from harness.rules import cycles
from harness.rules.failures import failure
from harness.runtime.core.endings import Endings
from harness.runtime.core.gates import THREADS, Gates
from harness.runtime.core.node import Node, Ticket
from harness.runtime.core.table import Table
from harness.runtime.core.waiters import Waiters


class Deadlocks:
    """Is asked whenever work begins to wait for other work, or at a gate."""

    def __init__(self, table: Table, gates: Gates, waiters: Waiters, endings: Endings) -> None:
        self._table, self._gates, self._waiters, self._endings = table, gates, waiters, endings
        gates.on_stall = self.check

    def check(self, node: Node) -> None:
        """End a cycle through some work that has no code to tell, by failing it if need be."""
        why = self.resolve(node, self.ahead(node))
        if why and node.attempt is None and not node.record.stopping:
            self._endings.end(node, failure("error", why))

    def resolve(self, node: Node, awaited: Iterable[Node]) -> str | None:
        """End a cycle that a new wait closes, or say why that wait must be refused."""
        if not cycles.closes_cycle(node, awaited, self.ahead, self._behind):
            return None
        while cycle := cycles.endless_cycle(node, lambda each: list(self.ways(each))):
            tickets = [ticket for each in cycle if (ticket := each.queued)]
            if any(map(self._gets_past, tickets)):
                continue
            if ticket := next((t for t in tickets if t.queued_at.place == THREADS), None):
                self._gates.force(ticket)  # That limit is ours, and no fault of the author's.
                ticket.then()
                continue
            path = " waits for ".join(each.record.id for each in (*cycle, cycle[0]))
            why = f"this wait would never end: {path}. "
            queued = [t.node for t in tickets if t.node.attempt is None]
            if not (queued := [each for each in queued if not each.record.stopping]):
                return why + "Use a signal for one of them"
            # The newest that hasn't begun loses least, and its failure is stored for a rerun.
            victim = max(queued, key=lambda each: (each.record.unbegun, each.record.seq))
            remedy = "Take exclusive keys and limits in one order"
            self._endings.end(victim, failure("blocked", why + remedy))
        return None

    def _gets_past(self, ticket: Ticket) -> bool:
        """Whether a holder above it lends its slot. It may then be queued at its next gate."""
        gate = ticket.queued_at
        return self._gates.try_again(ticket) or ticket.queued_at is not gate

    def ways(self, node: Node) -> Iterator[list[Node]]:
        """The ways in which some work can go on, each with all the work that must first."""
        record, gathering = node.record, node.gathering
        if (ticket := node.queued) and ticket.queued_at and (node.attempt or not record.stopping):
            yield from self._gates.ways_past(ticket)
        elif node.attempt is not None:
            yield [] if node.attempt.cancelled else self._nodes(node.attempt.awaiting)
        elif record.stopping or record.doubt is not None:
            yield self._nodes(node.children or node.helpers or ())
        elif gathering is None or gathering.wait.signals or gathering.wait.until_ms is not None:
            yield []
        elif gathering.wait.policy in ("all", "fail_fast") or gathering.decided:
            yield self._nodes(gathering.pending)
        elif gathering.ended and gathering.wait.policy == "first":
            yield []
        else:
            yield from ([*self._nodes([id])] for id in gathering.pending or [""])

    def _nodes(self, ids: Iterable[str]) -> list[Node]:
        found = map(self._table.nodes.get, ids)
        return [node for node in found if node is not None and node.record.ended_ms is None]

    def ahead(self, node: Node) -> Iterator[Node]:
        """What some work waits for, unless it can plainly go on without."""
        found: list[Node] = []
        for way in self.ways(node):
            if not any(map(may_wait, way)):
                return
            found += way
        yield from found

    def _behind(self, node: Node) -> Iterator[Node]:
        yield from self._waiters.of(node.record.id)
        if (owner := node.owner) and (owner.record.stopping or owner.record.doubt):
            yield owner
        yield from self._gates.queued_behind(node)


def may_wait(node: Node) -> bool:
    """Whether some work may be waiting for other work, or at a gate."""
    if node.attempt is not None:
        return bool(node.attempt.awaiting) or node.queued is not None
    return bool(node.gathering or node.children or node.helpers or node.queued)
