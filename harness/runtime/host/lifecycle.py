"""A runner's beginning and end: recovery, extensions' lifespans, and the close."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import attrs

from harness.define.errors import JournalError
from harness.rules import transitions
from harness.rules.records import CLOSED, LOOPS, NULL, OPENED, RUNS, Ending, Record
from harness.rules.recovery import Recovery, plan_recovery
from harness.runtime.core.node import Attempt
from harness.runtime.host.assembly import Runner
from harness.runtime.host.listener import Listener
from harness.runtime.host.pruning import Pruning
from harness.runtime.host.recovering import Plan
from harness.runtime.host.retaining import Retention
from harness.runtime.host.timekeeper import Timekeeper
from harness.runtime.io import slices
from harness.runtime.io.loop import Flag, Job, protected
from harness.runtime.io.slices import Sliced

_SHUT_DOWN = Ending("aborted", NULL, "aborted", "the harness shut down, and its asker can't resume")


@attrs.define
class _Lifespan:
    ready: Flag
    stop: Flag
    gone: Flag
    job: Job = attrs.field(init=False)


@protected
class Lifecycle:
    """Takes a runner from paused to running to closed."""

    def __init__(
        self,
        runner: Runner,
        listener: Listener,
        pruning: Pruning,
        retention: Retention | None,
        schedules: Timekeeper,
    ) -> None:
        self._pruning, self._retention = pruning, retention
        self._runner, self._listener, self._life = runner, listener, runner.life
        self._schedules = schedules
        self.recovery = Recovery()
        self.error: BaseException | None = None
        self.stop_host: Callable[[], object] | None = None
        self._lifespans: dict[Callable[[Any], AsyncIterator[None]], _Lifespan] = {}
        self._listening: Job | None = None
        self._to_cancel: list[Attempt] = []
        self._recovering, self._opened_seq = False, 0
        runner.loop.on_error = self.halt

    async def preview(self) -> Plan:
        """Decide what a recovery would do now, and store nothing."""
        steps = (plan := Plan(self._runner)).make()
        step, at_hand = functools.partial(next, steps, "done"), self._runner.store.is_read_ahead
        while (step() if at_hand else await self._runner.reads.run(step)) is None:
            await self._runner.loop.pause()
            self._life.check_alive()
        self.recovery = plan.summary
        return plan

    def _record(self, plan: Plan) -> Sliced:
        runner = self._runner
        yield from plan.carry_out()
        self._life.move("starting")
        if runner.store.loops()[-1:] != [runner.loop.name]:
            runner.writer.entry(LOOPS, f'"{runner.loop.name}"')
        self._opened_seq = runner.writer.entry(RUNS, OPENED)
        runner.registry.on_change = runner.dormancy.on_new_code

    async def resume(self) -> None:
        """Record the recovery, ready the extensions, and let work run."""
        runner = self._runner
        async with self._pruning.kept_out():
            if self._recovering:
                return
            runner.restoration.check()
            plan = await self.preview()
            if runner.reads.remote:
                await runner.reads.fetch(plan.wanted())
            self._life.check_alive()
            self._recovering = True
            if not runner.writer.in_one_commit(self._record(plan)):
                await runner.barrier.durable()
            planned_for = plan.definitions
            del plan  # It holds the first form of every record.
        await self._pruning.eraser.catch_up()  # No code may find half of what was deleted.
        self._schedules.load()
        if any(each.lifespans for each in runner.registry.extensions.values()):
            await runner.barrier.durable()
            await self._enter_lifespans()
            self._schedules.on_new_code()
        # Ahead of the timers, so that a signal which was sent in time beats its timeout.
        await self._listener.apply_backlog()
        runner.registry.on_change = self._on_new_code
        if runner.registry.definitions is not planned_for:  # A lifespan has installed some.
            runner.scheduler.on_new_code(set())
        runner.agenda.release()
        self._schedules.begin()
        runner.suspects.try_next()
        self._listening = runner.loop.start(self._listener.listen)
        if self._retention is not None:
            runner.loop.start(functools.partial(self._retention.run, runner, self._pruning))
        try:
            if (fetching := runner.reads.pending()) is not None:  # Of timers, and what is due.
                await fetching.wait()
            await runner.barrier.durable()
        finally:
            self._life.move("running")
            runner.supervisor.let_code_run()

    def _on_new_code(self, changed: set[str]) -> None:
        runner = self._runner

        async def ready_first() -> None:
            try:
                await self._enter_lifespans()
            finally:
                runner.agenda.release()
                runner.supervisor.count_down()

        lifespans = [fn for each in runner.registry.extensions.values() for fn in each.lifespans]
        if not all(fn in self._lifespans for fn in lifespans):
            runner.agenda.hold()
            runner.supervisor.executing += 1
            runner.loop.start(ready_first)
        runner.writer.deploy_seq = runner.writer.seq
        runner.dormancy.on_new_code(changed)
        runner.scheduler.on_new_code(changed)
        self._schedules.on_new_code()

    async def _enter_lifespans(self) -> None:
        loop, registry = self._runner.loop, self._runner.registry
        for fn in [fn for each in registry.extensions.values() for fn in each.lifespans]:
            if self._life.is_over:
                return
            if (lifespan := self._lifespans.get(fn)) is None:
                lifespan = self._lifespans[fn] = _Lifespan(loop.flag(), loop.flag(), loop.flag())
                lifespan.job = loop.start(functools.partial(self._live, fn, lifespan))
            await lifespan.ready.wait()

    async def _live(self, fn: Callable[[Any], AsyncIterator[None]], lifespan: _Lifespan) -> None:
        """Each lifespan has a task of its own, so it can hold a nursery or a task group."""
        readying, task = self._runner.handles.readying, self._runner.loop.current_task()
        readying.add(task)
        try:
            async with asynccontextmanager(fn)(self._runner.harness):
                readying.discard(task)
                lifespan.ready.set()
                await lifespan.stop.wait()
        except Exception as error:
            self.halt(error)
        finally:
            readying.discard(task)
            lifespan.ready.set()
            lifespan.gone.set()

    def halt(self, error: BaseException) -> None:
        """Stop at once, for a failed commit, Ctrl-C or a fault. The host gets `error`."""
        self.error = self.error or error
        self._stop_work()
        if self._runner.writer.failed:
            self._release_waiters()
        if self.stop_host is not None:
            self.stop_host()
            self.stop_host = None

    def _stop_work(self) -> None:
        runner = self._runner
        self._life.move("closing")
        runner.agenda.hold()
        runner.registry.on_change = None
        attempts = [node.attempt for node in runner.table.nodes.values() if node.attempt]
        for attempt in attempts:
            attempt.call_off()
        for attempt in attempts[: slices.ITEMS_MAX]:  # The close cancels the rest.
            attempt.cancel()
        self._to_cancel = attempts[slices.ITEMS_MAX :]

    def _release_waiters(self) -> None:
        runner = self._runner
        runner.waiters.release()
        runner.barrier.release()
        self._pruning.eraser.release()
        runner.writer.wake_watchers()
        runner.supervisor.wake_idlers()

    async def close(self) -> None:
        """Stop all code, and store that this runner left in good order. It can't be cancelled."""
        loop = self._runner.loop
        self.stop_host, done = None, loop.flag()
        self._stop_work()

        async def wind_down() -> None:
            try:
                await self._wind_down()
            finally:
                done.set()

        loop.start(wind_down)
        try:
            await loop.wait_shielded(done)
        finally:
            self._life.move("closed")
            self._release_waiters()
            await loop.close()

    async def _wind_down(self) -> None:
        runner = self._runner
        runner.elsewhere.stop()
        if self._listening is not None:
            self._listening.cancel()
        for attempts in slices.of(self._to_cancel):
            await runner.loop.pause()
            for attempt in attempts:
                attempt.cancel()
        for lifespan in self._lifespans.values():
            if not lifespan.ready.is_set():
                await runner.loop.pause()
                lifespan.job.cancel()
        while runner.supervisor.executing:
            await runner.supervisor.next_idle().wait()
        if self._lifespans:  # One that follows the journal must find all that has happened.
            with suppress(JournalError):
                await runner.barrier.durable()
        for lifespan in reversed(self._lifespans.values()):
            lifespan.stop.set()
            await lifespan.gone.wait()
        if self._recovering and not self._opened_seq:  # The recovery is still being recorded.
            with suppress(JournalError):
                await runner.barrier.durable()
        if self._opened_seq:
            self._cancel_doomed_questions()
            runner.gates.stop(runner.admission.step_aside)
            runner.writer.entry(RUNS, CLOSED)
        with suppress(JournalError):  # `halt` has the cause.
            await runner.barrier.durable()
            await self._listener.drop_applied()

    def _cancel_doomed_questions(self) -> None:
        runner, table = self._runner, self._runner.table
        records: dict[str, Record] = {}
        for node in runner.questions.open.values():
            above = None if node.record.stopping else node
            while above is not None:
                records[above.record.id], above = above.record, above.owner
        definitions = runner.registry.definitions
        for each in plan_recovery(records.values(), definitions, crashed=False, restart_limit=2):
            if each.action == "expire":
                cancelled = transitions.conclude(each.before, _SHUT_DOWN)
                record = transitions.finish(cancelled, runner.now_ms())
                table.save(table.nodes[record.id], record, "ended", "aborted")
                runner.questions.ended(record)
