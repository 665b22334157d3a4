"""Who waits for whose end: running code, the host, and stored waits that name other work."""

from collections.abc import Callable, Iterator

import attrs

from harness.rules import waits
from harness.rules.records import Record, Wait
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.endings import Endings
from harness.runtime.core.node import Gathering, Node
from harness.runtime.core.table import Table
from harness.runtime.io.loop import Flag, Loop, protected


@attrs.define(eq=False)
class Waiter:
    """A task of the event loop that waits for an end. `node` is the work whose code it runs."""

    flag: Flag
    node: Node | None
    woken: Callable[[str], None] | None = None
    record: Record | None = None
    refusal: str = ""


@protected
class Waiters:
    """A stored wait hears of an end in the same commit, and a waiter once that is durable."""

    def __init__(self, loop: Loop, table: Table, agenda: Agenda, endings: Endings) -> None:
        self._loop, self._table, self._agenda, self._endings = loop, table, agenda, endings
        self._waiters: dict[str, dict[Waiter, None]] = {}
        self._joiners: dict[str, dict[Node, None]] = {}

    def add(self, id: str, waiter: Waiter) -> None:
        """Have `publish` wake a waiter."""
        self._waiters.setdefault(id, {})[waiter] = None

    def remove(self, id: str, waiter: Waiter) -> None:
        """Forget a waiter that gave up."""
        del self._waiters[id][waiter]
        if not self._waiters[id]:
            del self._waiters[id]

    def refuse(self, node: Node, id: str, why: str) -> None:
        """End with an error each wait of some code for this work."""
        for waiter in [each for each in self._waiters[id] if each.node is node]:
            self.remove(id, waiter)
            waiter.refusal = why
            self._wake(id, waiter)

    def publish(self, node: Node) -> None:
        """Tell the waiters of work whose end is now durable."""
        record = node.record
        self._table.drop(node)
        if (later := self._table.nodes.get(record.id)) and later.record.ended_ms is None:
            return  # It has been retried since.
        if node.handle is not None and record.ending and record.ending.code is None:
            node.handle.ended = record
        for waiter in self._waiters.pop(record.id, ()):
            waiter.record = record
            self._wake(record.id, waiter)

    def _wake(self, id: str, waiter: Waiter) -> None:
        if waiter.woken is not None:
            waiter.woken(id)
        self._loop.wake(waiter.flag)

    def has(self, id: str) -> bool:
        """Whether any waiter waits for this."""
        return id in self._waiters

    def give_up(self, id: str, why: str) -> None:
        """End the waits for some work with a refusal."""
        for waiter in self._waiters.pop(id, ()):
            waiter.refusal = why
            self._wake(id, waiter)

    def release(self) -> None:
        """At the close, end every wait with no record."""
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.flag.set()

    def of(self, id: str) -> Iterator[Node]:
        """The work that waits for this."""
        yield from (waiter.node for waiter in self._waiters.get(id, ()) if waiter.node)
        yield from (node for node in self._joiners.get(id, ()) if node.gathering)

    def gather(self, node: Node, wait: Wait) -> Gathering:
        """Begin to follow the work that a stored wait names."""
        gathering = node.gathering = Gathering(wait, dict.fromkeys(wait.ids))
        ended = []
        for id in gathering.pending:
            record = self._table.record(id)
            if record is not None and record.ended_ms is None:
                self._joiners.setdefault(id, {})[node] = None
            else:
                ended.append((record.end_seq if record else 0, id, record))
        for _, id, record in sorted(ended) if wait.policy == "first" else ended:
            self._arrive(gathering, id, record)
        return gathering

    def stop_gathering(self, node: Node) -> None:
        """Stop following the losers of a race."""
        for id in node.gathering.pending if node.gathering else ():
            if (joiners := self._joiners.get(id)) is not None:
                joiners.pop(node, None)
                if not joiners:
                    del self._joiners[id]

    def tell_joiners(self, record: Record) -> None:
        """Pass on the end of some work. What follows from it goes into the same commit."""
        for node in self._joiners.pop(record.id, ()):
            if (gathering := node.gathering) and record.id in gathering.pending:
                self._arrive(gathering, record.id, record)
                if not gathering.pending or gathering.wait.policy in ("first", "any"):
                    self._agenda.advance(node)

    def _arrive(self, gathering: Gathering, id: str, record: Record | None) -> None:
        del gathering.pending[id]
        if record is None:
            return
        gathering.ended[id] = record
        if not gathering.decided and (
            reason := waits.dooms_the_rest(gathering.wait.policy, record)
        ):
            gathering.decided = True
            for other in list(gathering.pending):
                if node := self._table.live(other):
                    self._endings.abort(node, reason)


def joined(gathering: Gathering) -> waits.Joined | None:
    """The work that ends a wait, if enough has ended."""
    if gathering.wait.policy == "first":
        for id, record in gathering.ended.items():
            return waits.Joined((id,), record.end_seq)
    return None if gathering.pending else waits.Joined(gathering.wait.ids, 0)
