"""Decides what each piece of work does next. Nothing here waits, so no two decisions interleave."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

from msgspec import Raw
from msgspec.structs import replace

from harness.define.definition import Definition
from harness.define.errors import BadValue, HarnessError
from harness.define.outcome import Reason
from harness.define.policies import Bounds
from harness.define.registry import Registry
from harness.define.tool import Tool
from harness.define.values import codec_of
from harness.journal import Store
from harness.rules import keys, transitions
from harness.rules.records import NULL, Ending, Record
from harness.runtime import admission, parking
from harness.runtime.bodies import AbortHandler, PhaseBody, ToolBody
from harness.runtime.gates import Gates
from harness.runtime.hooks import BeforeHooks
from harness.runtime.io.loop import Flag, Job, Loop, protected
from harness.runtime.io.timers import Timers
from harness.runtime.io.writer import Barrier, Writer
from harness.runtime.mail import Mail
from harness.runtime.suspects import Suspects
from harness.runtime.table import Node, Table
from harness.runtime.waits import Waits

T = TypeVar("T")


@protected
class Scheduler:
    """The parts of one open harness, and the rules that tie them together. They call it `k`."""

    def __init__(
        self,
        store: Store,
        loop: Loop,
        registry: Registry,
        bounds: Bounds,
        restart_limit: int,
        clock: Callable[[], float],
    ) -> None:
        self.store, self.loop, self.registry = store, loop, registry
        self.bounds, self.restart_limit = bounds, restart_limit
        self.now_ms: Callable[[], int] = lambda: round(clock() * 1000)
        self.harness: Any = None
        self.writer = Writer(store, loop, self.now_ms)
        self.barrier = Barrier(self.writer, loop)
        self.table = Table(store, self.writer)
        self.gates = Gates(store, self.writer, loop, self.now_ms)
        self.waits = Waits(self)
        self.mail = Mail(self)
        self.suspects = Suspects(self)
        self.timers = Timers(loop, self.now_ms, self._on_timer)
        self.timeouts = Timers(loop, loop.steady_ms, self._on_timeout)
        self.reports = Timers(loop, loop.steady_ms, self._on_report)
        self.paused = True
        self.frozen = True  # Until recovery is done, and again from the close.
        # No code runs before the host has seen the recovery.
        self.starting_line: list[Job] | None = []
        self.draining = self.closing = self.closed = False
        self.executing = 0  # Code that runs or is about to, and isn't waiting for other work.
        self._calm: Flag | None = None
        self._due: deque[Node] = deque()
        self._advancing = False

    def check_alive(self) -> None:
        """Raise if the journal can no longer be used."""
        self.writer.check()
        if self.closed:
            raise HarnessError("the harness is closed: use it inside its `async with` block")

    def check_open(self) -> None:
        """Raise unless commands are accepted."""
        self.check_alive()
        if self.paused:
            raise HarnessError("the harness is paused: call `await h.resume()` first")

    async def acknowledged(self, answer: T) -> T:
        """`answer`, once all that it rests on is durable."""
        await self.barrier.durable()
        return answer

    def pack(self, value: Any) -> Raw:
        """The JSON of a value that has no declared type but its own class."""
        return codec_of(type(value)).pack(value, self.bounds.value_bytes_max, self.waits)[0]

    def pack_entry(self, stream: str, entry: Any) -> str:
        """An entry as a stream holds it, once the stream's name is known to be sound."""
        keys.check_stream(stream, self.bounds.key_chars_max)
        return bytes(self.pack(entry)).decode()

    def calm(self) -> Flag:
        """A flag that is set when `executing` next falls to zero."""
        if self._calm is None:
            self._calm = self.loop.flag()
        return self._calm

    def rest(self) -> None:
        """Count one piece of code less as executing."""
        self.executing -= 1
        if not self.executing:
            self.signal_calm()

    def signal_calm(self) -> None:
        """Have those who wait for `calm` look again."""
        if self._calm is not None:
            self._calm.set()
            self._calm = None

    def advance(self, node: Node) -> None:
        """Take whatever step is due for some work. Calling it needlessly does no harm."""
        if self.frozen:
            return
        if self._advancing:  # One step leads to others, and a chain of them can be long.
            self._due.append(node)
            return
        self._advancing = True
        try:
            self._step(node)
            while self._due:
                self._step(self._due.popleft())
        finally:
            self._advancing = False

    def _step(self, node: Node) -> None:
        record = node.record
        if record.ended_ms is not None or node in self.suspects.benched:
            return
        if record.stopping:
            if node.run is None:
                self._wind_up(node)
            return
        if record.deadline_ms is not None:
            if record.deadline_ms <= self.now_ms():
                self.abort(node, "timeout")
                return
            self.timers.set(record.id, record.deadline_ms)
        if node.run is not None or node.conflict:
            return
        if not record.has_code:
            parking.check_keyed_wait(self, node)
            return
        definition = self.load(node)
        if definition is None or record.held:
            return
        if node.unjudged and self._judge_late(node, definition):
            return
        if record.wait is not None and not parking.check_parked(self, node, definition):
            return
        if not self.draining or self._serves_running_code(node):
            self._run(node, definition)
        else:
            admission.give_back(self, node, claim=record.began_ms is None)

    def load(self, node: Node) -> Definition | None:
        """Ready a node's `value` and give its definition, or mark it blocked."""
        record = node.record
        definition = self.registry.definitions.get(record.name)
        if node.value is not None and definition is node.definition:
            return definition
        node.definition, node.value, node.vetted, obstacle = definition, None, None, None
        try:
            node.value = transitions.load(record, definition, self.waits)
        except BadValue as error:
            obstacle = str(error)
            admission.give_back(self, node, claim=record.began_ms is None)
        if obstacle != record.blocked:
            self.table.save(node, replace(record, blocked=obstacle), "blocked", obstacle or "")
        return None if obstacle else definition

    def _judge_late(self, node: Node, definition: Definition) -> bool:
        """End work that a restart cut off, if the code that was missing then says it is unsafe."""
        node.unjudged = False
        if not transitions.cut_off(node.record, definition):
            return False
        if definition.kind == "task":
            self.abort(node, "restart")
        else:
            self.conclude(node, transitions.INTERRUPTED)
            self.advance(node)
        return True

    def _serves_running_code(self, node: Node | None) -> bool:
        while node is not None:
            record = node.record
            if node.run or record.replay == "unsafe" or self.waits.is_awaited_by_code(record.id):
                return True
            node = node.owner
        return False

    def _run(self, node: Node, definition: Definition) -> None:
        record = node.record
        is_tool = isinstance(definition, Tool)
        if is_tool and record.began_ms is None and node.vetted is None and self._vet(node):
            return
        if definition.gated and not admission.admit(self, node, definition):
            return
        run = (ToolBody if is_tool else PhaseBody)(self, node, definition)
        early = False
        if record.replay is None:
            # It may have run ahead of its record in an earlier life, so nothing may say it hasn't.
            # So that record is never taken back, and what can queue or be vetted never runs ahead.
            harmless = definition.needs_no_record and not definition.gated and node.vetted is None
            run.unbegun = None if harmless else record
            new = self.table.is_new(node)
            begun = transitions.begin(record, definition, self.now_ms())
            if node.claim is not None or node.vetted not in (None, NULL):
                key = node.claim.rules[0].name[1:] if node.claim else None
                begun = replace(begun, exclusive=key, state=node.vetted or NULL)
            self.table.save(node, begun, None if new else "began")
            early = harmless and self._may_begin_early(node)
        run.schedule(early)

    def _vet(self, node: Node) -> bool:
        """Run a call's hooks and approval, if it has any."""
        record, tool = node.record, cast("Tool[..., Any]", node.definition)
        if not tool.approval and (record.unhooked or not self.registry.before_hooks):
            return False
        if not record.in_hooks:
            self.table.save(node, replace(record, in_hooks=True))
        BeforeHooks(self, node, tool).schedule(
            node.owner is not None and self._may_begin_early(node)
        )
        return True

    def _may_begin_early(self, node: Node) -> bool:
        # Below rerun code, the record comes first, so that a crash is blamed on the right work.
        return self.table.is_new(node) and not (node.owner and node.owner.restarted)

    def conclude(self, node: Node, ending: Ending) -> None:
        """Store a result, and abort what the work still owns. `advance` does the rest."""
        record = transitions.conclude(node.record, ending)
        lingers = record.handler or node.children
        self.table.save(node, record, "result" if lingers else None, ending.code or ending.status)
        for id in list(node.children or ()):
            if child := self.table.live(id):
                self.abort(child, transitions.reason_below(record) or "leftover")

    def request_abort(self, record: Record | None, reason: Reason = "requested") -> bool:
        """Abort for the host. False if there is no such unfinished work."""
        if record is None or record.ended_ms is not None:
            return False
        self.abort(self.table.node_of(record), reason)
        return True

    def abort(self, node: Node, reason: Reason) -> None:
        """Mark some work and all that it owns."""
        marked = [node]
        for each in marked:
            if each.run is not None and not each.record.stopping:
                each.run.abort()
            record = transitions.mark(each.record, reason)
            if record is not each.record:
                self.table.save(each, record, "abort", reason)
                each.gathering, each.conflict = None, False
                if each.run is not None and each.run.space != "abort":
                    # Durable first: code that saw its cancellation must never be resumed.
                    self.writer.after(each.run.cancel)
                marked += filter(None, map(self.table.live, each.children or ()))
        for each in marked:
            self.advance(each)

    def _wind_up(self, node: Node) -> None:
        record = node.record
        if node.slot is not None or (node.claim is not None and not node.claim.granted):
            admission.give_back(self, node, claim=record.began_ms is None)
        if node.children:
            return
        if record.handler or (record.ending is None and self._wants_code_to_end(record)):
            if definition := self.load(node):
                if record.handler:
                    AbortHandler(self, node, definition).schedule(early=False)
                    return
            elif record.forced:
                self.table.save(node, transitions.orphan(node.record, node.record.blocked or ""))
            else:
                return
        if not node.helpers:
            self._finish(node)

    def _wants_code_to_end(self, record: Record) -> bool:
        return transitions.needs_code(record) or (record.forced and record.has_code)

    def _finish(self, node: Node) -> None:
        record = transitions.finish(node.record, self.now_ms())
        id, ending = record.id, record.ending or transitions.INTERRUPTED
        self.table.save(node, record, "ended", ending.code or ending.status)
        self.writer.after(functools.partial(self.waits.publish, node))
        self.timers.set(id, None)
        self.mail.forget(id)
        if node.claim is not None:
            admission.give_back(self, node, claim=True)
        self.waits.tell_joiners(record)
        if (owner := node.owner) is not None:
            siblings = (owner.helpers if record.space == "abort" else owner.children) or {}
            del siblings[id]
            if not siblings and owner.record.stopping:
                self.advance(owner)
        if self.draining:
            self.signal_calm()
        if node is self.suspects.on_trial:
            self.suspects.try_next()

    def store_report(self, node: Node) -> None:
        """Store the output and details that running code has reported since the last time."""
        self.reports.set(node.record.id, None)
        if node.output is not None:
            text, shown = node.output.take()
            if text != node.record.output:
                record = replace(node.record, output=text)
                self.table.save(node, record, "output" if shown else None, shown)
        if node.details is not None:
            self.table.save(node, replace(node.record, details=node.details), "details")
            node.details = None

    def on_new_code(self, changed: set[str]) -> None:
        """Look again at the work that is blocked, or whose definition was replaced."""
        for node in list(self.table.nodes.values()):
            if node.record.blocked is not None or node.record.name in changed:
                node.conflict = False
                self.advance(node)

    def _on_timer(self, id: str) -> None:
        if node := self.table.live(id):
            self.advance(node)

    def _on_timeout(self, id: str) -> None:
        if (node := self.table.nodes.get(id)) and node.run is not None:
            node.run.time_out()

    def _on_report(self, id: str) -> None:
        if (node := self.table.nodes.get(id)) and node.run is not None:
            self.store_report(node)
