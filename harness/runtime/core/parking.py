"""Ends a stored wait once its time, its signal or its other work has come."""

from collections.abc import Callable

from harness.define.signals import Family
from harness.define.task import TaskDefinition
from harness.journal import Wanted
from harness.rules import doubt, waits
from harness.rules.records import Queued, Wait
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.deadlocks import Deadlocks
from harness.runtime.core.endings import Endings
from harness.runtime.core.gates import Gates
from harness.runtime.core.mail import Mail, Unreadable
from harness.runtime.core.node import Node
from harness.runtime.core.restoration import Restoration
from harness.runtime.core.table import Table
from harness.runtime.core.waiters import Waiters, joined
from harness.runtime.io.reads import Reads
from harness.runtime.io.timers import Timers


class Parking:
    """Parked tasks, pauses and the keyed waits of running code all come through `check`."""

    def __init__(
        self,
        reads: Reads,
        table: Table,
        agenda: Agenda,
        timers: Timers,
        now_ms: Callable[[], int],
        mail: Mail,
        waiters: Waiters,
        gates: Gates,
        deadlocks: Deadlocks,
        endings: Endings,
        restoration: Restoration,
    ) -> None:
        self._table, self._timers, self._now_ms, self._mail = table, timers, now_ms, mail
        self._waiters, self._gates, self._deadlocks = waiters, gates, deadlocks
        self._endings, self._restoration = endings, restoration
        self._reads, self._agenda = reads, agenda
        self._fetched_for: set[str] = set()

    def check(self, node: Node) -> bool:
        """Whether the wait of some work has just ended. If not, it is advanced again when due."""
        record = node.record
        if (wait := record.wait) is None:  # A question or a request, with no timeout.
            return False
        recipient = node if record.has_code else node.owner or node
        signal = ended = None
        if wait.policy is not None:
            if self._reads.remote and node.gathering is None and self._fetches(node, wait):
                return False
            if (gathering := node.gathering) is None:
                gathering = self._waiters.gather(node, wait)
                self._deadlocks.note_wait(node, gathering.pending)
            if not gathering.surveyed:
                return False
            ended = joined(gathering)
        if wait.signals:
            try:
                signal = self._signal_for(node, recipient, wait)
            except Unreadable:  # It came in time, so the wait mustn't run out.
                return False
        if (woken := waits.winner(wait, signal, ended, self._now_ms())) is None:
            self._stay(node, wait)
            return False
        if isinstance(woken, Queued):
            self._mail.consume(recipient, woken)
        if wait.policy == "first":
            self._waiters.stop_gathering(node)
            node.gathering = node.gathering if woken is ended else None
        if self._restoration.is_outwaited(recipient.record, node.record, wait):
            self._vouch(node, recipient)
        record = waits.wake(node.record, wait, woken)
        (self._table.save if record.ending is None else self._endings.stop)(node, record)
        if wait.until_ms is not None:
            self._timers.set(record.id, record.due_ms)
        if node.takes is not None:
            self._mail.stop_listening(node)
        return True

    def _fetches(self, node: Node, wait: Wait) -> bool:
        """Whether the work that a wait names must be fetched first."""
        if (own := node.record.id) in self._fetched_for:  # Once, though it may not all have fitted.
            self._fetched_for.remove(own)
            return False

        def then() -> None:
            self._fetched_for.add(own)
            self._agenda.advance(node)

        return self._reads.put_off(
            Wanted(id for id in wait.ids if id not in self._table.nodes), then
        )

    def _signal_for(self, node: Node, recipient: Node, wait: Wait) -> Queued | None:
        family: Family | None = node.takes
        if isinstance(node.definition, TaskDefinition):
            family = node.definition.phases[node.record.phase or ""].takes(wait.signals)
        if family is not None:
            return self._mail.peek(recipient, family, wait, self._now_ms())
        if self._mail.has(recipient.record.id, wait.signals):
            raise Unreadable  # Its code isn't back yet to say the signal's type.
        return None

    def _stay(self, node: Node, wait: Wait) -> None:
        if wait.until_ms is not None:
            self._timers.set(node.record.id, node.record.due_ms)
        if node.claim is not None:
            self._gates.on_wait(node)
        elif wait.policy is None and node.record.has_code:
            self._table.park(node)

    def _vouch(self, node: Node, sleeper: Node) -> None:
        """The original can't have got past this sleep, unless it had other work under way."""
        if all(id == node.record.id for id in sleeper.children or ()):
            self._table.save(sleeper, doubt.vouch(sleeper.record, self._restoration.seq))
