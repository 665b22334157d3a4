"""Does to each piece of work what `next_action` says is due."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, assert_never, cast

import attrs
from msgspec import Raw

from harness.define.definition import Definition
from harness.define.errors import BadValue
from harness.define.handle import Host
from harness.define.registry import Registry
from harness.define.tool import Tool
from harness.rules import doubt, loading, transitions
from harness.rules.actions import Action, next_action
from harness.rules.records import NULL, Doubt, Effect, Ending, Record
from harness.runtime.core.accounts import Accounts
from harness.runtime.core.admission import Admission
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.deadlocks import Deadlocks
from harness.runtime.core.endings import Endings
from harness.runtime.core.gates import Gates
from harness.runtime.core.life import Life
from harness.runtime.core.mail import Mail
from harness.runtime.core.node import Node
from harness.runtime.core.parking import Parking
from harness.runtime.core.questions import Questions
from harness.runtime.core.restoration import Restoration
from harness.runtime.core.starter import Starter
from harness.runtime.core.supervisor import Supervisor
from harness.runtime.core.suspects import Suspects
from harness.runtime.core.table import Table
from harness.runtime.core.waiters import Waiters
from harness.runtime.io.loop import protected
from harness.runtime.io.timers import Timers
from harness.runtime.io.writer import Writer


class Code(Protocol):
    """Schedules an author's code for a node that is loaded. `early` is before the next commit."""

    def vet(self, node: Node, early: bool) -> None: ...
    def run(self, node: Node, early: bool, before: Record | None) -> None: ...
    def reconcile(self, node: Node) -> None: ...
    def compensate(self, node: Node) -> None: ...
    def end_call(self, node: Node, ending: Ending, effect: Effect) -> None: ...


@protected
@attrs.define(kw_only=True)
class Scheduler:
    """Nothing calls it but the agenda and a change of code. It is the rules' `Conditions`."""

    now_ms: Callable[[], int]
    _life: Life
    _writer: Writer
    _timers: Timers
    _registry: Registry
    _host: Host
    _table: Table
    _agenda: Agenda
    _endings: Endings
    _waiters: Waiters
    _gates: Gates
    _deadlocks: Deadlocks
    _admission: Admission
    _mail: Mail
    _questions: Questions
    _restoration: Restoration
    _parking: Parking
    _accounts: Accounts
    _starter: Starter
    _suspects: Suspects
    _supervisor: Supervisor
    _code: Code

    @property
    def draining(self) -> bool:
        return self._life.stage == "draining"

    @property
    def has_hooks(self) -> bool:
        return bool(self._registry.before_hooks)

    @property
    def restored_seq(self) -> int:
        return self._restoration.seq

    def step(self, node: Node) -> None:
        """Take steps until some work has to wait."""
        if node.let_go:  # While it was on the agenda.
            if current := self._table.live(node.record.id):
                self.step(current)
            return
        if self._deadlocks.watching:
            self._deadlocks.look_soon()
        if node.record.deadline_ms is not None and not (node.record.stopping or node.suspended):
            self._timers.set(node.record.id, node.record.deadline_ms)
        while not node.suspended and self._take(next_action(node.record, node, self), node):
            pass

    def _take(self, action: Action, node: Node) -> bool:
        """Take one step. True if another may follow at once."""
        record = node.record
        match action:
            case "run":
                if not (definition := _loaded(node)).gated or self._admit(node, definition):
                    node.awaits_code = False
                    self._owe_handler(node, definition)
                    self._code.run(node, False, None)
            case "begin":
                return self._begin(node, record, _loaded(node))
            case "finish":
                if record.ending is None or record.ending.code is not None:
                    todays = loading.definition_of(record, self._registry.definitions)
                    if self._owe_handler(node, todays):
                        node.value = None  # A retried call's were those from before its hooks.
                        return True
                self._finish(node)
            case "rest":
                if record.ending is not None or record.abort_reason is not None:
                    self._leave_queues(node)
            case "wait":
                return self._parking.check(node)
            case "load":
                self._load(node, record)
                return True
            case "vet":
                if not record.in_hooks:
                    self._table.save(node, transitions.enter_hooks(record))
                self._code.vet(node, node.owner is not None and self._may_begin_early(node))
            case "compensate":
                if record.awaits_key and not self._claim_for_handler(node):
                    return not node.record.handler
                self._leave_queues(node)
                self._code.compensate(node)
            case "time_out":
                self._endings.abort(node, "timeout")
            case "defer":
                self._admission.step_aside(node)
            case "orphan":
                self._table.save(node, transitions.orphan(record))
                return True
            case "interrupt":
                node.awaits_code = False
                if record.kind == "task":
                    self._endings.abort(node, "restart")
                else:
                    self._endings.stop(node, doubt.interrupt(record, node.definition))
                return True
            case "suspect":
                suspected = doubt.suspect(record, _loaded(node), self.now_ms(), self.restored_seq)
                self._endings.stop(node, transitions.claim(suspected, node.vetted, None, ()))
                return True
            case "doubt":
                self._endings.doubt(node, transitions.final_ending(record))
                return True
            case "delay":
                reconciler = cast("Tool[..., Any]", node.definition).reconciler
                seconds = reconciler.after_seconds if reconciler else 0
                self._table.save(node, doubt.delay(record, _doubt(record), seconds, self.now_ms()))
                return True
            case "reconcile":
                if self._admission.admit_lookup(node, _loaded(node)):
                    self._code.reconcile(node)
            case "hold":
                self._table.block(node, "doubt", doubt.why_held(_doubt(record)))
            case "give_up":
                if record.stopping:
                    self._table.save(node, doubt.close(record, "possible", NULL))
                else:
                    self._code.end_call(node, doubt.unsettled(_doubt(record)), "possible")
                return True
            case _:
                assert_never(action)
        return False

    def _owe_handler(self, node: Node, definition: Definition | None) -> bool:
        if gains := transitions.gains_handler(node.record, definition):
            self._table.save(node, transitions.owe_handler(node.record))
        return gains

    def _claim_for_handler(self, node: Node) -> bool:
        admitted = self._admission.admit_handler(node, _loaded(node))
        if isinstance(admitted, str):
            self._table.save(node, transitions.forgo_handler(node.record, admitted))
        elif admitted:
            key, _ = self._admission.claimed(node)
            self._table.save(node, transitions.claim_for_handler(node.record, key))
        return admitted is True

    def _load(self, node: Node, record: Record) -> None:
        definition = node.closure or loading.definition_of(record, self._registry.definitions)
        node.definition, node.vetted = definition, None
        if record.inline and definition is None:  # Its owner's rerun will bring it.
            node.unfit = True
            return
        try:
            node.value = loading.load(record, definition, self._host)
        except BadValue as error:
            node.unfit = True
            self._table.block(node, "code", str(error))
            self._admission.step_aside(node)
        else:
            self._table.unblock(node, "code")

    def _begin(self, node: Node, record: Record, definition: Definition) -> bool:
        if self._accounts.open and not self._accounts.allow(node, definition.has_effect):
            self._admission.step_aside(node)
            return False
        if definition.gated and not self._admit(node, definition):
            return False
        # It may have run ahead of its record in an earlier life, so nothing may say it hasn't.
        # So that record is never taken back, and what can queue or be vetted never runs ahead.
        harmless = definition.needs_no_record and not definition.gated and node.vetted is None
        before, new = node.record, self._table.is_new(node)
        record = transitions.begin(before, definition, self.now_ms())
        if node.claim is not None or node.vetted is not None:
            record = transitions.claim(record, node.vetted, *self._admission.claimed(node))
        self._table.save(node, record, None if new else "began")
        reopened = not record.reopens or self._starter.reopen_below(node)
        if record.wait is not None:
            return reopened
        early = harmless and new and self._may_begin_early(node)
        self._code.run(node, early, None if harmless else before)
        return False

    def _admit(self, node: Node, definition: Definition) -> bool:
        if type(node.value) is Raw and (definition.limits or definition.exclusive):
            node.value = definition.input.decode(node.value, self._host)  # Keys are made of it.
        return self._admission.admit(node, definition)

    def _may_begin_early(self, node: Node) -> bool:
        # Below rerun code, the record comes first, so that a crash is blamed on the right work.
        return self._table.is_new(node) and not (node.owner and node.owner.restarted)

    def _leave_queues(self, node: Node) -> None:
        if node.attempt is None and (node.slot is not None or node.claim is not None):
            self._admission.step_aside(node)

    def _finish(self, node: Node) -> None:
        record = transitions.finish(node.record, self.now_ms())
        id, ending = record.id, record.ending or transitions.final_ending(record)
        self._table.save(node, record, "ended", ending.code or ending.status)
        self._writer.after(functools.partial(self._waiters.publish, node))
        self._timers.set(id, None)
        self._mail.forget(record)
        if node.claim is not None or node.slot is not None:
            self._admission.free_all(node)
        if record.kind == "question":
            self._questions.ended(record)
        if self._accounts.open:
            self._accounts.forget(id)
            self._accounts.confirm(id)
        if (owner := node.owner) is not None:
            siblings = (owner.helpers if record.is_cleanup else owner.children) or {}
            del siblings[id]
            if record.swept and (record.in_doubt or record.doubt_below):
                self._table.save(owner, doubt.spread(owner.record))
            if not siblings and (owner.record.stopping or owner.record.doubt is not None):
                self._agenda.advance(owner)
        self._waiters.tell_joiners(record)
        if self._life.stage == "draining":
            self._supervisor.wake_idlers()
        if node is self._suspects.on_trial:
            self._suspects.try_next()

    def on_new_code(self, changed: set[str]) -> None:
        """Look again at the work that is blocked or queued, or whose definition was replaced."""
        self._agenda.hold()
        try:
            for ticket in self._gates.regroup():
                if ticket.node.attempt is None:
                    self._admission.step_aside(ticket.node)
                    self._agenda.advance(ticket.node)
                else:
                    self._gates.try_again(ticket)
            for node in list(self._table.nodes.values()):
                record = node.record
                if record.ended_ms is None and (record.blocked or record.name in changed):
                    if record.name in changed:
                        node.definition = node.value = node.vetted = None
                    node.unfit = False
                    self._table.unblock(node, "rerun")
                    self._agenda.advance(node)
        finally:
            self._agenda.release()


def _loaded(node: Node) -> Definition:
    return node.definition  # type: ignore[return-value]


def _doubt(record: Record) -> Doubt:
    return record.doubt  # type: ignore[return-value]
