"""The two ways in which work stops: with a result of its own, or by an abort."""

from harness.define.outcome import Reason
from harness.rules import doubt, transitions
from harness.rules.records import Effect, Ending, Record
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.node import Node
from harness.runtime.core.table import Table
from harness.runtime.io import slices
from harness.runtime.io.loop import protected
from harness.runtime.io.slices import Sliced
from harness.runtime.io.writer import Writer


@protected
class Endings:
    """Stores either, and passes it down to all that the work owns."""

    def __init__(self, table: Table, agenda: Agenda, writer: Writer) -> None:
        self._table, self._agenda, self._writer = table, agenda, writer

    def conclude(self, node: Node, ending: Ending, effect: Effect | None = None) -> None:
        """Store a result. The next `advance` does the rest."""
        self.stop(node, transitions.conclude(node.record, ending, effect))

    def end(self, node: Node, ending: Ending) -> None:
        """End work that has no code running."""
        self.conclude(node, ending)
        self._agenda.advance(node)

    def doubt(self, node: Node, ending: Ending) -> None:
        """Store that an unsafe body is over, and that its call is still to be settled."""
        self.stop(node, doubt.arise(node.record, ending))

    def stop(self, node: Node, record: Record) -> None:
        """Store a record whose own code is over, and abort what it still owns."""
        if record.doubt is not None:
            self._table.save(node, record, "doubt", record.doubt.ending.message)
        elif (ending := record.ending) is not None and (record.handler or node.children):
            self._table.save(node, record, "result", ending.code or ending.status)
        else:
            self._table.save(node, record)
        if node.children:
            self.abort_all([*node.children], transitions.reason_below(record) or "leftover", True)

    def request_abort(
        self, record: Record | None, reason: Reason = "requested", force: bool = False
    ) -> bool:
        """Abort by a record. False if there is no such unfinished work."""
        if record is None or record.ended_ms is not None:
            return False
        self.abort(self._table.node_of(record), reason, force)
        return True

    def abort(self, node: Node, reason: Reason, force: bool = False) -> None:
        """Mark some work and all that it owns."""
        below = self._mark(node, reason, False, force)
        self._writer.in_one_commit(self._abort([node], below, reason, True, force))

    def abort_all(self, ids: list[str], reason: Reason, swept: bool) -> None:
        """As `abort`, for those of some ids that are unfinished."""
        self._writer.in_one_commit(self._abort([], ids, reason, swept, False))

    def _abort(
        self, marked: list[Node], ids: list[str], reason: Reason, swept: bool, force: bool
    ) -> Sliced:
        """All are marked before any goes on, so that none begins in a slot that another frees."""
        count = slices.Count()
        while ids:
            below: list[str] = []
            for page in slices.of(ids):
                if count.is_full(len(page)):
                    yield
                for node in self._table.all_live(page):
                    marked.append(node)
                    below += self._mark(node, reason, swept, force)
            ids, swept = below, True
        for node in marked:
            if count.is_full():
                yield
            self._agenda.advance(node)

    def _mark(self, node: Node, reason: Reason, swept: bool, force: bool) -> list[str]:
        """Mark one piece of work, and give the ids that the abort goes on to."""
        if node.attempt is not None and not node.record.stopping:
            node.attempt.call_off()
        record = transitions.mark(node.record, reason, swept=swept, force=force)
        if record is node.record:  # A request may give up on code further down.
            return [*(node.children or ())] if force or reason == "requested" else []
        self._table.save(node, record, "abort", reason)
        node.gathering, node.unfit = None, False
        if node.attempt is not None and node.attempt.space in ("body", "hook"):
            # Durable first: code that saw its cancellation must never be resumed.
            self._writer.after(node.attempt.cancel)
        return [*(node.children or ())]
