"""Runs whichever journals of a database have work, and lets go of those that only wait."""

import hashlib
import logging
import math
import resource
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Self

import anyio
import trio
from anyio.abc import TaskStatus

import harness
import harness.aio
from harness import BadValue, Bounds, Extension, JournalError
from harness.extend import Registry, escape
from harness.journal import Sync, Wanted
from harness_ext.postgres import schema
from harness_ext.postgres.address import PARTITIONS_MAX, parse
from harness_ext.postgres.balance import TICK_SECONDS, Balance
from harness_ext.postgres.claims import Room, claim_due, new_owner
from harness_ext.postgres.database import Database
from harness_ext.postgres.hosting import PASSED_ON, POLL_SECONDS, House, Parting, Stay
from harness_ext.postgres.leases import Bell, Pulse
from harness_ext.postgres.rounds import Rounds
from harness_ext.postgres.store import release_all
from harness_ext.postgres.tenure import Foresight, Tenure

log = logging.getLogger("harness.worker")
_PULSE_SECONDS = 0.1
_OTHER_FILES = 50
_CLAIMS_AT_ONCE = 32  # Few enough that a burst is shared among the workers.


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
        self._server, self._place = parse(url)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._stays_max = (files - _OTHER_FILES) // 2 if files > 0 else sys.maxsize
        if (needed := max(journals, self._place.count or 1)) > self._stays_max:
            raise BadValue(
                f"each of {needed:,} journals or partitions needs two open files, and this process "
                f"may have {files:,}: raise `ulimit -n`, or run fewer"
            )
        self._registry = Registry(extensions)  # Refuses a clash now, and not at each journal.
        self.name = new_owner()
        """What `inspect` shows as the owner of its journals."""
        self._only = self._place.journal if self._place.count else self._place.named
        self._extensions, self._sync = extensions, sync
        self._deps_for = deps_for or (lambda name: deps)
        self._most, self._bounds = journals, bounds
        self._house = House(linger, grace, restart_limit)
        self._retain = None if retain is None else harness.Retain.of(retain, bounds)
        self._stays: set[Stay] = set()
        self._claimed: set[Tenure] = set()  # Theirs, and any whose claim is on its way here.
        self._claiming = threading.Lock()
        self._foresight = Foresight()
        # Only a runner with this code stores them, and no command may ever come to start one.
        self._unstored_schedules = {*map(escape, self._registry.schedules if self._only else ())}
        self._partings: dict[Tenure, Parting] = {}
        self._releasing = anyio.Lock(fast_acquire=True)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Work in the background for the length of a block, and `drain` at its end."""
        failure = None
        try:
            async with anyio.create_task_group() as group:
                await group.start(self.run)
                try:
                    yield self
                except Exception as error:  # No reason to interrupt anything.
                    failure = error
                self.drain()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if failure is not None:
            raise failure

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Work until `drain` is done. Cancelling this hands each journal over with no grace."""
        house = self._house
        with closing(Database.shared(self._server)) as database:
            await house.in_thread(self._prepare, database)
            log.info("%s is working on %s", self.name, self._server.name)
            task_status.started()
            with closing(Rounds(database, house.threads)) as rounds:
                try:
                    async with anyio.create_task_group() as helpers:
                        await helpers.start(rounds.run)
                        with database.keeper.vacancies() as vacancies:
                            await self._claim_until_drained(database, rounds, vacancies)
                        helpers.cancel_scope.cancel()
                finally:
                    # With no `await`, which a cancellation would cut short.
                    with self._claiming:
                        house.is_draining = True
                        self._release({store: Parting() for store in self._claimed})

    def _prepare(self, database: Database) -> None:
        schema.prepare(database, migrate=True)
        if self._place.count:
            schema.create_journal(database, self._place)

    async def _claim_until_drained(
        self, database: Database, rounds: Rounds, vacancies: Bell
    ) -> None:
        house = self._house
        async with anyio.create_task_group() as group:
            group.start_soon(self._show_life, pulse := Pulse())
            group.start_soon(self._even_out, database)
            while not house.is_draining:
                vacancies.quieten()
                room, stores = self._room(), list[Tenure]()
                if room.most:
                    stores = await house.in_thread(self._claim, database, rounds, room)
                house.has_backlog = len(stores) == room.most or room.wholes is not None
                for store in stores:
                    self._stays.add(stay := Stay(house, store))
                    store.lease.pulse = pulse
                    group.start_soon(self._host, stay, vacancies)
                if len(stores) < _CLAIMS_AT_ONCE:
                    with anyio.move_on_after(POLL_SECONDS):
                        await anyio.wait_readable(vacancies.descriptor)

    def _room(self) -> Room:
        """A journal's partitions count as one, since each may be waiting for the others."""
        most = min(self._stays_max - len(self._stays), _CLAIMS_AT_ONCE)
        if self._only:
            return Room(most)
        if free := self._most - len({stay.store.whole_id for stay in self._stays}):
            return Room(min(most, free))
        divided = {stay.store.whole_id for stay in self._stays if stay.store.partition.of > 1}
        return Room(most if divided else 0, [*divided])

    async def _show_life(self, pulse: Pulse) -> None:
        """The leases are renewed on a thread, but only for as long as this gets its turns."""
        try:
            while self._claimed or not self._house.is_draining:
                pulse.beat()
                await anyio.sleep(_PULSE_SECONDS)
        finally:
            # After a cancellation, a close may wait long for a `def` body, and needs its lease.
            for stay in self._stays:
                stay.store.lease.pulse = None

    async def _even_out(self, database: Database) -> None:
        house, code = self._house, repr((self._only, sorted(self._registry.definitions)))
        kind = hashlib.sha256(code.encode()).hexdigest()[:16]
        balance = Balance(database, self.name, kind)
        while not house.is_draining:
            stays = {s.store.id: s for s in sorted(self._stays, key=lambda s: s.failed_handovers)}
            spare = [id for id, stay in stays.items() if stay.is_spare]
            kept = {id for id, stay in stays.items() if stay.is_kept}
            most = self._most + len(stays) - len({s.store.whole_id for s in stays.values()})
            most = min(PARTITIONS_MAX if self._only else most, self._stays_max)
            with suppress(JournalError):  # The claims say that the server is away.
                if self._unstored_schedules and self._room().most:
                    await house.in_thread(balance.ask_for, self._only, [*self._unstored_schedules])
                for id in await house.in_thread(balance.tick, most, [*stays], spare, kept):
                    stays[id].ask_to_leave()
            with anyio.move_on_after(TICK_SECONDS):
                while not house.is_draining:
                    await anyio.sleep(_PULSE_SECONDS)
        with suppress(JournalError):
            await house.in_thread(balance.leave)

    def drain(self) -> None:
        """Claim no more, and hand over each journal once its running bodies have finished."""
        self._house.is_draining = True
        log.info("%s is draining, with journals running: %d", self.name, len(self._stays))
        for stay in self._stays:
            stay.ask_to_leave()

    def _claim(self, database: Database, rounds: Rounds, room: Room) -> list[Tenure]:
        stores: list[Tenure] = []
        try:
            with self._claiming, database.connection(database.first_silence_seconds) as connection:
                if not self._house.is_draining:
                    make = partial(Tenure, rounds)
                    stores = claim_due(database, connection, self.name, self._only, room, make)
                    self._claimed.update(stores)
                    self._foresight.read_ahead(connection, stores)
            for store in stores:
                if store.is_migrated:
                    store.fetch(Wanted.at_opening())
        except JournalError as error:
            log.warning("%s", error)
            time.sleep(0 if stores else min(1, self._server.lease_seconds / 2))
        return stores

    async def _host(self, stay: Stay, vacancies: Bell) -> None:
        """Run one journal. Whatever goes wrong with it, the others go on."""
        house, store = self._house, stay.store
        store.sync = self._sync
        store.begin()
        opener = harness.open_harness if trio.lowlevel.in_trio_task() else harness.aio.open_harness
        try:
            if not store.is_migrated:
                await house.in_thread(store.migrate)
            async with opener(
                store,
                *self._extensions,
                paused=True,
                deps=self._deps_for(store.journal),
                restart_limit=house.restart_limit,
                bounds=self._bounds,
                retain=self._retain,
            ) as h:
                parting = await stay.run(h)
        except Exception as error:
            # The others get to try it first, so this worker doesn't spin on it.
            parting = PASSED_ON
            if isinstance(error, JournalError):
                log.warning("%s", error)
            else:
                log.exception("%s stopped", store.name)
        finally:
            store.mail.is_open = False
        self._foresight.learn(store)
        if store.commits:
            self._unstored_schedules -= {*filter(store.partition.has, self._unstored_schedules)}
        self._partings[store] = parting
        async with self._releasing:  # All that have ended meanwhile go in one statement.
            if store in self._partings:
                partings, self._partings = self._partings, {}
                await house.in_thread(self._release, partings)
        if len(self._stays) >= self._most:
            vacancies.ring()
        self._stays.remove(stay)

    def _release(self, partings: dict[Tenure, Parting]) -> None:
        release_all([(store, *parting) for store, parting in partings.items()])
        self._claimed.difference_update(partings)


def _seconds(duration: float | timedelta, name: str) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise BadValue(f"`{name}` must be seconds from 0, or a timedelta, not {duration!r}")
    return seconds
