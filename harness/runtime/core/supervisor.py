"""Keeps track of running code: when it may begin, whether it waits, its time and its reports."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from harness.define.errors import HarnessError
from harness.journal.wanted import ALL, Wanted
from harness.rules import transitions
from harness.runtime.core.admission import Admission, Places
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.deadlocks import Deadlocks
from harness.runtime.core.gates import Gates
from harness.runtime.core.life import Life
from harness.runtime.core.node import Attempt, Node
from harness.runtime.core.suspects import Suspects
from harness.runtime.core.table import Table
from harness.runtime.io.loop import Flag, Job, Loop, protected
from harness.runtime.io.reads import Reads
from harness.runtime.io.timers import Timers
from harness.runtime.io.writer import Barrier, Writer

_REPORT_MS = 100


@protected
class Supervisor:
    """`executing` counts the code that runs or is about to, and isn't waiting for other work."""

    def __init__(
        self,
        loop: Loop,
        life: Life,
        reads: Reads,
        writer: Writer,
        barrier: Barrier,
        table: Table,
        agenda: Agenda,
        gates: Gates,
        admission: Admission,
        deadlocks: Deadlocks,
        suspects: Suspects,
    ) -> None:
        self._loop, self._life, self._writer, self._table = loop, life, writer, table
        self._agenda, self._gates, self._admission = agenda, gates, admission
        self._barrier, self._deadlocks, self._suspects = barrier, deadlocks, suspects
        self._reads = reads
        self.executing = 0
        self._idle: Flag | None = None
        self._ready: list[Job] = []
        self._timeouts = Timers(loop, loop.steady_ms, self._on_timeout)
        self._reports = Timers(loop, loop.steady_ms, self._on_report)

    def next_idle(self) -> Flag:
        """A flag that is set when `executing` next falls to zero."""
        if self._idle is None:
            self._idle = self._loop.flag()
        return self._idle

    def wake_idlers(self) -> None:
        """Have those who wait for `next_idle` look again."""
        if self._idle is not None:
            self._idle.set()
            self._idle = None

    def count_down(self) -> None:
        """Count one piece of code less as executing."""
        self.executing -= 1
        if not self.executing and self._idle is not None:
            self.wake_idlers()

    def schedule(self, node: Node, attempt: Attempt, early: bool) -> None:
        """Run code once all that is decided so far is durable or, if `early`, without waiting."""
        node.attempt = attempt
        job: Job = attempt  # type: ignore[assignment]
        self.executing += 1
        if early:
            self._submit(job)
        elif self._reads.remote:
            self._writer.after(functools.partial(self._fetch_and_submit, node, job))
        else:
            self._writer.after(functools.partial(self._submit, job))

    def _fetch_and_submit(self, node: Node, job: Job) -> None:
        """Code finds what it started and published before, and can't wait to do so."""
        record, submit = node.record, functools.partial(self._submit, job)
        wanted = Wanted([record.id], streams={name: ALL for _, name, _ in record.published})
        if node.restarted or record.attempt > 1 or record.rerun or record.doubt:
            wanted.below.add(record.id)
        if not self._reads.put_off(wanted, submit):
            submit()

    def _submit(self, job: Job) -> None:
        if self._life.stage == "starting":  # No code runs before the host has seen the recovery.
            self._ready.append(job)
        else:
            self._loop.submit(job)

    def later(self, fn: Callable[[], None]) -> None:
        """Call `fn` after the jobs that are ready, and any large commit. It counts as executing."""

        async def call() -> None:
            try:
                if self._writer.is_crowded:
                    await self._barrier.durable()
                fn()
            finally:
                self.count_down()

        self.executing += 1
        self._loop.start(call)

    def let_code_run(self) -> None:
        """Submit what was scheduled while the runner was starting."""
        ready, self._ready = self._ready, []
        for job in ready:
            self._loop.submit(job)

    def set_timeout(self, node: Node, seconds: float | None) -> None:
        """Have the attempt of some work timed out from now, or with None, never."""
        due_ms = None if seconds is None else self._loop.steady_ms() + round(seconds * 1000)
        self._timeouts.set(node.record.id, due_ms)

    def leave(self, node: Node, attempt: Attempt) -> None:
        """Go on from code that is over, and whose result is stored."""
        try:
            if node.slot is not None:
                self._admission.free_slot(node)
            self._agenda.advance(node)
            if node is self._suspects.on_trial:
                self._suspects.try_next()
        finally:  # Or the close would wait for it, after a failed read.
            if not attempt.idle:
                self.count_down()

    def note_progress(self, node: Node) -> None:
        """Clear the count of crashes in a row."""
        if node.record.crashes:
            self._table.save(node, transitions.count_crashes(node.record, 0))

    def begin_wait(self, node: Node, attempt: Attempt, id: str | None) -> None:
        """Note that code waits for some work, or with None at a gate."""
        if id:
            attempt.awaiting[id] = attempt.awaiting.get(id, 0) + 1
            self._deadlocks.note_wait(node, (id,))
        if node.record.crashes:
            self.note_progress(node)
        if node.slot is not None or node.claim is not None:
            self._gates.on_wait(node, self._table.nodes.get(id or ""))
        if node is self._suspects.on_trial:
            self._suspects.try_next()
        if not attempt.idle and not attempt.is_cancelled and (id or node.queued):
            attempt.idle = True
            self.count_down()

    def end_wait(self, node: Node, attempt: Attempt, id: str | None) -> None:
        """End a wait that `begin_wait` began."""
        if id and (left := attempt.awaiting.pop(id) - 1):
            attempt.awaiting[id] = left
        if not attempt.awaiting and not attempt.over:
            self.resume(node, attempt)

    def resume(self, node: Node, attempt: Attempt) -> None:
        """Count code as executing again."""
        if attempt.idle:
            attempt.idle = False
            self.executing += 1
            if node.slot is not None:
                self._gates.on_resume(node)

    @asynccontextmanager
    async def slot(self, node: Node, attempt: Attempt, places: Places) -> AsyncIterator[None]:
        """Hold a slot from inside running code. While it queues, that code counts as waiting."""
        flag = self._loop.flag()

        def granted() -> None:
            self.resume(node, attempt)
            self._loop.wake(flag)

        if self._reads.remote:
            await self._reads.fetch(self._gates.wanted_for(places))
        node.slot = ticket = self._gates.request(node, places, granted)
        try:
            if not ticket.granted:
                self.begin_wait(node, attempt, None)
                await flag.wait()
            if ticket.refusal:
                raise HarnessError(ticket.refusal)
            yield
        finally:
            self.end_wait(node, attempt, None)
            self._admission.free_slot(node)

    def report_soon(self, node: Node) -> None:
        """Have `store_report` called before long."""
        self._reports.set(node.record.id, self._loop.steady_ms() + _REPORT_MS)

    def store_report(self, node: Node) -> None:
        """Store the output and details that running code has reported since the last time."""
        self._reports.set(node.record.id, None)
        if node.output is not None:
            text, shown = node.output.take()
            if text != node.record.output:
                record = transitions.report(node.record, text, node.record.details)
                self._table.save(node, record, "output" if shown else None, shown)
        if node.details is not None:
            record = transitions.report(node.record, node.record.output, node.details)
            self._table.save(node, record, "details")
            node.details = None
        if node.mapped is not None:
            self._table.save(node, transitions.count_mapped(node.record, node.mapped))
            node.mapped = None

    def _on_timeout(self, id: str) -> None:
        if (node := self._table.nodes.get(id)) and node.attempt is not None:
            node.attempt.time_out()

    def _on_report(self, id: str) -> None:
        if (node := self._table.nodes.get(id)) and node.attempt is not None:
            self.store_report(node)
