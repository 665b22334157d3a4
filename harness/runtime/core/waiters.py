"""Who waits for whose end: running code, the host, and stored waits that name other work."""

import functools
from collections.abc import Callable, Iterator

from msgspec import Struct

from harness.rules import waits
from harness.rules.records import Record, Wait
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.endings import Endings
from harness.runtime.core.node import Gathering, Node
from harness.runtime.core.table import Table
from harness.runtime.io import slices
from harness.runtime.io.loop import Flag, Loop, protected
from harness.runtime.io.slices import Sliced
from harness.runtime.io.writer import Writer


class Waiter(Struct, eq=False):
    """A task of the event loop that waits for an end. `node` is the work whose code it runs."""

    flag: Flag
    node: Node | None
    woken: Callable[[str], None] | None = None
    record: Record | None = None
    refusal: str = ""


@protected
class Waiters:
    """A stored wait hears of an end in the same commit, and a waiter once that is durable."""

    def __init__(
        self, loop: Loop, writer: Writer, table: Table, agenda: Agenda, endings: Endings
    ) -> None:
        self._loop, self._table, self._agenda, self._endings = loop, table, agenda, endings
        self._writer = writer
        self._waiters: dict[str, dict[Waiter, None]] = {}
        # A dict of one is never changed, so that all the ids of a wait can share it.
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
        if not self._writer.in_one_commit(self._survey(node, gathering)):
            self._writer.after(functools.partial(self._agenda.advance, node))
        return gathering

    def _survey(self, node: Node, gathering: Gathering) -> Sliced:
        count, alone = slices.Count(), {node: None}
        for ids in slices.of([*gathering.pending]):
            if count.is_full(len(ids)):
                yield
            if node.gathering is not gathering:
                return
            records, ended = self._table.records(ids), []
            for id in filter(gathering.pending.__contains__, ids):
                if (record := records.get(id)) is None or record.ended_ms is not None:
                    ended.append((id, record))
                elif len(others := self._joiners.get(id, ())) > 1:
                    self._joiners[id][node] = None
                else:
                    self._joiners[id] = dict.fromkeys((*others, node)) if others else alone
            for id, record in ended:
                self._arrive(gathering, id, record)
        gathering.surveyed = True

    def stop_gathering(self, node: Node) -> None:
        """Stop following the losers of a race."""
        for id in node.gathering.pending if node.gathering else ():
            if node in (joiners := self._joiners.get(id, {})):
                if len(joiners) > 1:
                    del joiners[node]
                else:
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
            self._endings.abort_all([*gathering.pending], reason, False)


def joined(gathering: Gathering) -> waits.Joined | None:
    """The work that ends a wait, if enough has ended."""
    if gathering.wait.policy == "first" and gathering.ended:
        first = min(gathering.ended.values(), key=lambda record: record.end_seq)
        return waits.Joined((first.id,), first.end_seq)
    return None if gathering.pending else waits.Joined(gathering.wait.ids, 0)
