"""A runner's beginning and end: recovery, extensions' lifespans, and the close."""

import functools
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from msgspec.structs import replace

from harness.define.errors import JournalError
from harness.rules import transitions
from harness.rules.records import CLOSED, NULL, OPENED, RUNS, Asleep, Ending, Receiving, Record
from harness.rules.recovery import Decision, Recovery, plan_recovery
from harness.runtime import admission, commands
from harness.runtime.io.loop import Flag, Job, protected
from harness.runtime.scheduler import Scheduler

Lifespan = Callable[[Any], AsyncIterator[None]]
# Parked tasks that stay out of memory: the time when each is due, by owner and id.
Dormant = defaultdict[str | None, dict[str, int | None]]
_SHUT_DOWN = Ending("aborted", NULL, "aborted", "the harness shut down, and its asker can't resume")


def _only_waits(record: Record) -> bool:
    parked = record.kind == "task" and isinstance(record.wait, Asleep | Receiving)
    return parked and record.exclusive is None and record.blocked is None


@protected
class Lifecycle:
    """Takes a scheduler from paused to running to closed."""

    def __init__(self, k: Scheduler) -> None:
        self._k = k
        self.recovery = Recovery()
        self.error: BaseException | None = None
        self.stop_host: Callable[[], object] | None = None
        self._lifespans: dict[Lifespan, tuple[Job, Flag, Flag, Flag]] = {}
        self._listener: Job | None = None
        k.loop.on_error = self.halt

    def plan(self) -> tuple[list[Decision], Dormant]:
        """Decide what a recovery would do now, and store nothing."""
        k, dormant, records, owners = self._k, Dormant(dict), [], set()
        decide = functools.partial(
            plan_recovery,
            definitions=k.registry.definitions,
            crashed=k.store.left_open(),
            restart_limit=k.restart_limit,
            host=k.waits,
        )
        signalled = {queued.task for queued in k.store.signals()}
        for record in k.store.records(status="unfinished"):  # Newest first, so owners come last.
            owners.add(owner := record.owner)
            alone = record.id not in owners and record.id not in signalled
            if alone and _only_waits(record) and decide([record])[0].after is record:
                dormant[owner][record.id] = record.due_ms
            else:
                records.append(record)
        decisions = decide(records)
        # Below an owner that is ending or was running, they are part of the decision after all.
        stirred = (each.before.id for each in decisions if each.action != "wait")
        if ids := [id for owner in stirred for id in dormant.pop(owner, ())]:
            decisions = decide([*records, *k.store.records_by_id(ids).values()])
        self.recovery = Recovery()
        for decision in decisions:
            self.recovery.count(decision)
        return decisions, dormant

    async def resume(self) -> None:
        """Record the recovery, ready the extensions, and let work run."""
        k = self._k
        self._recover(*self.plan())
        k.paused = False
        k.writer.event("", "entry", OPENED, 0, RUNS)
        if any(each.lifespans for each in k.registry.extensions.values()):
            await k.barrier.durable()
            await self._enter_lifespans()
        # Ahead of the timers, so that a signal which was sent in time beats its timeout.
        await commands.apply_all(k)
        k.registry.on_change = self._on_new_code
        self._thaw()
        k.suspects.try_next()
        self._listener = k.loop.start(functools.partial(commands.listen, k))
        try:
            await k.barrier.durable()
        finally:
            ready, k.starting_line = k.starting_line or [], None
            for job in ready:
                k.loop.submit(job)

    def _thaw(self) -> None:
        k = self._k
        k.frozen = k.closing
        for node in sorted(k.table.nodes.values(), key=lambda node: node.record.seq):
            k.advance(node)

    def _recover(self, decisions: list[Decision], dormant: Dormant) -> None:
        k, running = self._k, []
        k.mail.restore()
        for decision in decisions:
            before, action = decision.before, decision.action
            node = k.table.node_of(before)
            node.restarted = before.in_hooks or (before.began_ms is not None and not before.wait)
            node.unjudged = action == "block" and before.replay is not None
            if decision.after is not before or action == "rerun":
                k.table.save(
                    node, replace(decision.after), "recovered", f"{action}: {decision.why}"
                )
            if before.exclusive is not None:
                admission.claim(k, node, before.exclusive)
            if before.kind == "question":
                k.mail.show(node)
            elif before.has_code and action not in ("wait", "block"):
                running.append(node)
        for owner, tasks in dormant.items():
            if owner is not None and (above := k.table.nodes.get(owner)):
                above.children = (above.children or {}) | dict.fromkeys(tasks)
            for id, due_ms in tasks.items():
                k.timers.set(id, due_ms)
        k.suspects.round_up(running)

    def _on_new_code(self, changed: set[str]) -> None:
        k = self._k

        async def ready_first() -> None:
            await self._enter_lifespans()
            self._thaw()
            k.on_new_code(changed)
            k.rest()

        lifespans = [fn for each in k.registry.extensions.values() for fn in each.lifespans]
        if all(fn in self._lifespans for fn in lifespans):
            k.on_new_code(changed)
        elif not k.closing:
            k.frozen = True
            k.executing += 1
            k.loop.start(ready_first)

    async def _enter_lifespans(self) -> None:
        loop = self._k.loop
        for extension in list(self._k.registry.extensions.values()):
            for lifespan in extension.lifespans:
                if lifespan not in self._lifespans and not self._k.closing:
                    flags = loop.flag(), loop.flag(), loop.flag()
                    job = loop.start(functools.partial(self._live, lifespan, *flags))
                    self._lifespans[lifespan] = job, *flags
                    await flags[0].wait()

    async def _live(self, lifespan: Lifespan, ready: Flag, stop: Flag, gone: Flag) -> None:
        """Each lifespan has a task of its own, so it can hold a nursery or a task group."""
        try:
            async with asynccontextmanager(lifespan)(self._k.harness):
                ready.set()
                await stop.wait()
        except Exception as error:
            self.halt(error)
        finally:
            ready.set()
            gone.set()

    def halt(self, error: BaseException) -> None:
        """Stop at once, for a failed commit, Ctrl-C or a fault. The host gets `error`."""
        self.error = self.error or error
        self._stop_work()
        if self._k.writer.failed:
            self._release_waiters()
        if self.stop_host is not None:
            self.stop_host()
            self.stop_host = None

    def _stop_work(self) -> None:
        k = self._k
        k.closing = k.frozen = True
        k.registry.on_change = None
        for node in list(k.table.nodes.values()):
            if (run := node.run) is not None:
                run.abort()
                run.cancel()

    def _release_waiters(self) -> None:
        k = self._k
        k.waits.release()
        k.barrier.release()
        k.writer.wake_watchers()
        k.signal_calm()

    async def close(self) -> None:
        """Stop all code, and store that this runner left in good order. It can't be cancelled."""
        k, done = self._k, self._k.loop.flag()
        self.stop_host = None
        self._stop_work()

        async def wind_down() -> None:
            try:
                await self._wind_down()
            finally:
                done.set()

        k.loop.start(wind_down)
        try:
            await k.loop.wait_shielded(done)
        finally:
            k.closed = True
            self._release_waiters()
            await k.loop.close()

    async def _wind_down(self) -> None:
        k = self._k
        if self._listener is not None:
            self._listener.cancel()
        while k.executing:
            await k.calm().wait()
        for job, ready, stop, gone in reversed(self._lifespans.values()):
            if not ready.is_set():
                await k.loop.pause()
                job.cancel()
            stop.set()
            await gone.wait()
        if not k.paused:
            self._cancel_doomed_questions()
            k.writer.event("", "entry", CLOSED, 0, RUNS)
            with suppress(JournalError):  # `halt` has the cause.
                await k.barrier.durable()

    def _cancel_doomed_questions(self) -> None:
        k, records = self._k, {}
        for node in k.table.nodes.values():
            above = node if node.record.kind == "question" and not node.record.stopping else None
            while above is not None:
                records[above.record.id], above = above.record, above.owner
        definitions = k.registry.definitions
        for each in plan_recovery(records.values(), definitions, crashed=False, restart_limit=2):
            if each.action == "expire":
                record = transitions.finish(replace(each.before, ending=_SHUT_DOWN), k.now_ms())
                k.table.save(k.table.nodes[record.id], record, "ended", "aborted")
