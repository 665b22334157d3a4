"""The two ways in which work stops: with a result of its own, or by an abort."""

from harness.define.outcome import Reason
from harness.rules import doubt, transitions
from harness.rules.records import Effect, Ending, Record
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.node import Node
from harness.runtime.core.table import Table
from harness.runtime.io.loop import protected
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
            reason = transitions.reason_below(record) or "leftover"
            for id in list(node.children):
                if child := self._table.live(id):
                    self.abort(child, reason, swept=True)

    def request_abort(self, record: Record | None, reason: Reason = "requested") -> bool:
        """Abort by a record. False if there is no such unfinished work."""
        if record is None or record.ended_ms is not None:
            return False
        self.abort(self._table.node_of(record), reason)
        return True

    def abort(self, node: Node, reason: Reason, *, swept: bool = False) -> None:
        """Mark some work and all that it owns."""
        marked = [node]
        for each in marked:
            attempt = each.attempt
            if attempt is not None and not each.record.stopping:
                attempt.call_off()
            record = transitions.mark(each.record, reason, swept=swept or each is not node)
            if record is not each.record:
                self._table.save(each, record, "abort", reason)
                each.gathering, each.unfit = None, False
                if each.attempt is not None and each.attempt.space in ("body", "hook"):
                    # Durable first: code that saw its cancellation must never be resumed.
                    self._writer.after(each.attempt.cancel)
                marked += filter(None, map(self._table.live, each.children or ()))
        for each in marked:
            self._agenda.advance(each)
