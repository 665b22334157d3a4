"""Runs whichever journals of a database have work, and lets go of those that only wait."""

import logging
import math
import resource
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import anyio
import anyio.to_thread
import msgspec
import trio

import harness
import harness.aio
from harness import BadValue, Bounds, Extension, Harness, JournalError
from harness.extend import Registry, escape
from harness.journal import Record, Sync, decode_command, names_needed
from harness_ext.postgres import schema
from harness_ext.postgres.address import parse
from harness_ext.postgres.claims import claim_due, new_owner
from harness_ext.postgres.database import Database
from harness_ext.postgres.leases import Bell, Pulse
from harness_ext.postgres.store import PostgresStore

T = TypeVar("T")
log = logging.getLogger("harness.worker")
_POLL_SECONDS = 0.25  # Timers and leases run out with no notification.
_PULSE_SECONDS = 0.1
_CLAIMS_AT_ONCE = 10  # Few, so that a burst is shared among the workers.
_TURN_SECONDS_MAX = 10  # How long a journal waits for its last try here before it is passed on.
_DUE_SECONDS_MAX = 1e9  # A later timer is found again then.
_WAKE = """SELECT harness.wake(id)
    FROM harness.parts_of((SELECT id FROM harness.journals WHERE name = {0}))
    WHERE part IN (SELECT harness.slot(schedule) % parts FROM unnest({1}::text[]) schedule)"""


class _Parting(NamedTuple):
    """The arguments of `PostgresStore.release`."""

    due_seconds: float | None = 0
    passed: bool = False


_PASSED_ON = _Parting(passed=True)


class Worker:
    """Runs up to `journals` journals of the database at `url` at once, on trio or asyncio.

    A journal is let go after it was quiet for `linger`, and running bodies get `grace` to finish
    at a `drain`. `deps_for(name)` gives each journal its own `deps`. The rest is as `open_harness`.
    """

    def __init__(
        self,
        url: str,
        *extensions: Extension,
        journals: int = 100,
        linger: float | timedelta = 1,
        grace: float | timedelta = 25,
        deps: Any = None,
        deps_for: Callable[[str], Any] | None = None,
        sync: Sync = "full",
        restart_limit: int = 5,
        bounds: Bounds = Bounds(),  # noqa: B008
        retain: float | timedelta | harness.Retain | None = None,
    ) -> None:
        if min(journals, restart_limit) < 1:
            raise BadValue("`journals` and `restart_limit` must be at least 1")
        linger, grace = _seconds(linger, "linger"), _seconds(grace, "grace")
        if sync not in ("full", "normal"):
            raise BadValue(f"`sync` must be 'full' or 'normal', not {sync!r}")
        if deps is not None and deps_for is not None:
            raise BadValue("give either `deps`, for all journals, or `deps_for`")
        if deps_for is not None and not callable(deps_for):
            raise BadValue("`deps_for` must be a function that takes a journal's name")
        if 0 < (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < 2 * journals + 50:
            raise BadValue(
                f"each of {journals:,} journals needs two open files, and this process may have "
                f"{files:,}: raise `ulimit -n`, or run fewer journals"
            )
        # This refuses a clash now, and not at each journal.
        self._schedules = Registry(extensions).schedules
        self.name = new_owner()
        """What `inspect` shows as the owner of its journals."""
        self._server, self._place = parse(url)
        self._only = self._place.journal if self._place.count else self._place.named
        self._extensions, self._sync = extensions, sync
        self._deps_for = deps_for or (lambda name: deps)
        self._most, self._linger, self._grace = journals, linger, grace
        self._restart_limit, self._bounds = restart_limit, bounds
        self._retain = None if retain is None else harness.Retain.of(retain, bounds)
        self._running: dict[PostgresStore, anyio.CancelScope] = {}
        self._claimed: set[PostgresStore] = set()  # These, and any whose claim is on its way here.
        self._claiming = threading.Lock()
        self._draining = self._has_backlog = False
        self._last_try = anyio.Lock()
        self._threads = anyio.CapacityLimiter(math.inf)  # Plain `def` tools may have all the rest.

    async def run(self) -> None:
        """Work until `drain` is done. Cancelling this hands each journal over with no grace."""
        with closing(Database.shared(self._server)) as database:
            await self._in_thread(self._prepare, database)
            log.info("%s is working on %s", self.name, self._server.name)
            try:
                with database.keeper.vacancies() as vacancies:
                    await self._claim_until_drained(database, vacancies)
            finally:
                # With no `await`, which a cancellation would cut short.
                with self._claiming:
                    self._draining = True
                    reachable = True
                    while self._claimed:
                        reachable = self._claimed.pop().release(tell=reachable)

    def _prepare(self, database: Database) -> None:
        schema.prepare(database, migrate=True)
        if self._place.count:
            schema.create_journal(database, self._place)
        if self._only and self._schedules:  # Or no command might ever come to store them.
            database.write(_WAKE, self._only, [*map(escape, self._schedules)])

    async def _claim_until_drained(self, database: Database, vacancies: Bell) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._show_life, pulse := Pulse())
            while not self._draining:
                vacancies.quieten()
                room = min(self._most - len(self._running), _CLAIMS_AT_ONCE)
                stores = await self._in_thread(self._claim, database, room) if room else []
                self._has_backlog = len(stores) == room
                for store in stores:
                    self._running[store] = anyio.CancelScope()
                    store.lease.pulse = pulse
                    group.start_soon(self._host, store, vacancies)
                if len(stores) < _CLAIMS_AT_ONCE:
                    with anyio.move_on_after(_POLL_SECONDS):
                        await anyio.wait_readable(vacancies.descriptor)

    async def _show_life(self, pulse: Pulse) -> None:
        """The leases are renewed on a thread, but only for as long as this gets its turns."""
        try:
            while self._claimed or not self._draining:
                pulse.beat()
                await anyio.sleep(_PULSE_SECONDS)
        finally:
            # After a cancellation, a close may wait long for a `def` body, and needs its lease.
            for store in self._running:
                store.lease.pulse = None

    def drain(self) -> None:
        """Claim no more, and hand over each journal once its running bodies have finished."""
        self._draining = True
        log.info("%s is draining, with journals running: %d", self.name, len(self._running))
        for staying in self._running.values():
            staying.cancel()

    async def _in_thread(self, fn: Callable[..., T], *arguments: Any) -> T:
        return await anyio.to_thread.run_sync(fn, *arguments, limiter=self._threads)

    def _claim(self, database: Database, room: int) -> list[PostgresStore]:
        try:
            with self._claiming:
                stores = [] if self._draining else claim_due(database, self.name, self._only, room)
                self._claimed.update(stores)
                return stores
        except JournalError as error:
            log.warning("%s", error)
            time.sleep(min(1, self._server.lease_seconds / 2))
            return []

    async def _host(self, store: PostgresStore, vacancies: Bell) -> None:
        """Run one journal. Whatever goes wrong with it, the others go on."""
        store.outlives_close, store.sync = True, self._sync
        opener = harness.open_harness if trio.lowlevel.in_trio_task() else harness.aio.open_harness
        try:
            if not store.is_migrated:
                await self._in_thread(store.migrate)
            async with opener(
                store,
                *self._extensions,
                paused=True,
                deps=self._deps_for(store.journal),
                restart_limit=self._restart_limit,
                bounds=self._bounds,
                retain=self._retain,
            ) as h:
                parting = await self._run_journal(h, store)
        except Exception as error:
            # The others get to try it first, so this worker doesn't spin on it.
            parting = _PASSED_ON
            if isinstance(error, JournalError):
                log.warning("%s", error)
            else:
                log.exception("%s stopped", store.name)
        await self._in_thread(store.release, *parting)
        if len(self._running) == self._most:
            vacancies.ring()
        self._claimed.discard(store)
        del self._running[store]

    async def _run_journal(self, h: Harness, store: PostgresStore) -> _Parting:
        # If nobody took it after this worker passed it on, what can run here had better run.
        if not store.was_passed and await self._in_thread(_lacks_code, h, store):
            log.warning("%s has work whose code isn't here: left for another worker", store.name)
            return _PASSED_ON
        if not self._suspects(each.after for each in h.recovery.decisions.values()):
            if not self._draining:
                await h.resume()
        elif not await self._give_last_try(h, store):
            return _Parting(passed=not self._draining)
        with self._running[store]:
            if not self._draining:
                return await self._until_only_waiting(h, store)
        await h.drain(self._grace)
        return _Parting()

    def _suspects(self, records: Iterable[Record]) -> bool:
        """Whether any of this work is ended by one more crash."""
        last = max(1, self._restart_limit - 1)
        return any(record.crashes >= last and not record.blocked for record in records)

    async def _give_last_try(self, h: Harness, store: PostgresStore) -> bool:
        """Resume a journal with work that may be crashing the process. False if it got no turn."""
        # One at a time, or the innocent in other journals would be ended along with the culprit.
        with anyio.move_on_after(_TURN_SECONDS_MAX) as turn:
            async with self._last_try:
                turn.deadline = math.inf
                if self._draining or turn.cancel_called:
                    return False
                await h.resume()
                while not self._draining and self._suspects(await self._in_thread(_live, store)):
                    await anyio.sleep(0.05)
                return True
        return False

    async def _until_only_waiting(self, h: Harness, store: PostgresStore) -> _Parting:
        while True:
            await h.idle()
            commits = store.commits
            linger = 0 if self._has_backlog else self._linger
            await anyio.sleep(linger)
            live = await self._in_thread(_live, store) if store.commits == commits else None
            # Nothing waits from here to the close, so no body can begin in between.
            await h.idle()
            if live is None or store.commits != commits:
                continue
            # A span and not a time, since the database's clock may differ from this machine's.
            due_ms = h.next_due_ms()
            due = None if due_ms is None else min((due_ms - h.now_ms()) / 1000, _DUE_SECONDS_MAX)
            soon = due is not None and due < max(linger, _POLL_SECONDS)
            # A close gives up its places in the queues of shared limits.
            soon = soon or bool(store.limits and store.limits.waiting and not self._has_backlog)
            if not soon and not any(_needs_this_process(h, record) for record in live):
                if blocked := [record for record in live if record.blocked]:
                    log.warning("%s has blocked work: %r", store.name, blocked[0].blocked)
                return _Parting(due, passed=any(_other_code_may_help(h, it) for it in blocked))
            await anyio.sleep(_POLL_SECONDS)


def _live(store: PostgresStore) -> list[Record]:
    return [*store.records(status="unfinished", dormant=False)]


def _seconds(duration: float | timedelta, name: str) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise BadValue(f"`{name}` must be seconds from 0, or a timedelta, not {duration!r}")
    return seconds


def _other_code_may_help(h: Harness, blocked: Record) -> bool:
    """A held call waits for a person, unless it began under code that can reconcile it."""
    if blocked.doubt is None or blocked.blocked_by != "doubt":
        return True
    tool: Any = h.registry.definitions.get(blocked.name)
    return not (blocked.doubt.by_hand or (tool and tool.settles))


def _needs_this_process(h: Harness, record: Record) -> bool:
    """Whether a close would interrupt work that is waiting, or stop the clock of its attempt."""
    if record.stopping or record.blocked or record.replay is None:
        return False
    code: Any = h.registry.definitions.get(record.name)
    if record.kind == "task" and code is not None:
        code = code.phases.get(record.phase)
    return record.replay == "unsafe" or getattr(code, "timeout", None) is not None


def _lacks_code(h: Harness, store: PostgresStore) -> bool:
    for _, text in store.commands():
        with suppress(msgspec.DecodeError, BadValue):  # The runner refuses it, and says so.
            names = names_needed(decode_command(text), store.resolve)
            if any(name not in h.registry.definitions for name in names):
                return True
    return bool(h.recovery.blocked)
