"""Runs whichever journals of a database have work, and lets go of those that only wait."""

import functools
import logging
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import anyio
import anyio.to_thread
import trio

import harness
import harness.aio
from harness import BadValue, Extension, Harness, JournalError
from harness.journal import Start, Sync, decode_command
from harness_ext.postgres.address import parse
from harness_ext.postgres.database import Database
from harness_ext.postgres.leases import Bell
from harness_ext.postgres.store import PostgresStore, claim_due, new_owner

log = logging.getLogger("harness.worker")
_POLL_SECONDS = 0.25  # Timers and leases run out with no notification.
_CLAIMS_AT_ONCE = 10  # Few, so that a burst is shared among the workers.


class Worker:
    """Runs up to `journals` journals of the database at `url` at once, on trio or asyncio.

    `deps_for(name)` gives a journal's `deps`, and `options` go to `open_harness`. A journal is let
    go after `linger` quiet seconds. `grace` is how long running bodies get to finish at a `drain`.
    """

    def __init__(
        self,
        url: str,
        *extensions: Extension,
        journals: int = 100,
        linger: float = 1,
        grace: float = 25,
        deps_for: Callable[[str], Any] = lambda name: None,
        sync: Sync = "full",
        **options: Any,
    ) -> None:
        if journals < 1 or not linger >= 0 or not grace >= 0:
            raise BadValue("`journals` must be at least 1, and `linger` and `grace` at least 0")
        self.name = new_owner()
        """What `inspect` shows as the owner of its journals."""
        self._server, self._only = parse(url)
        self._open = functools.partial(_open_harness, extensions=extensions, **options)
        self._most, self._linger, self._grace = journals, linger, grace
        self._deps_for, self._sync = deps_for, sync
        self._running: dict[PostgresStore, anyio.CancelScope] = {}
        self._draining = False

    async def run(self) -> None:
        """Work until `drain` is done. Cancelling this closes each journal with no grace."""
        with closing(Database.shared(self._server)) as database:
            await anyio.to_thread.run_sync(database.create_schema)
            log.info("%s is working on %s", self.name, self._server.name)
            vacancies = database.keeper.vacancies
            own_thread = anyio.CapacityLimiter(1)  # Plain `def` tools may have all the others.
            async with anyio.create_task_group() as group:
                while not self._draining:
                    vacancies.quieten()
                    room = min(self._most - len(self._running), _CLAIMS_AT_ONCE)
                    stores = await anyio.to_thread.run_sync(
                        self._claim, database, room, limiter=own_thread
                    )
                    for store in stores:
                        self._running[store] = anyio.CancelScope()
                        group.start_soon(self._host, store, vacancies)
                    if len(stores) < _CLAIMS_AT_ONCE:
                        with anyio.move_on_after(_POLL_SECONDS):
                            await anyio.wait_readable(vacancies.descriptor)

    def drain(self) -> None:
        """Claim no more, and hand over each journal once its running bodies have finished."""
        self._draining = True
        for staying in self._running.values():
            staying.cancel()

    def _claim(self, database: Database, room: int) -> list[PostgresStore]:
        try:
            return claim_due(database, self.name, self._only, room) if room else []
        except JournalError as error:
            log.warning("%s", error)
            time.sleep(1)
            return []

    async def _host(self, store: PostgresStore, vacancies: Bell) -> None:
        """Run one journal. Whatever goes wrong with it, the others go on."""
        # Nobody took it after this worker passed it on, so what can run here had better run.
        last_resort = store.passed
        # Should it fail here, others get to try it first, and this worker doesn't spin on it.
        store.passed, store.sync = True, self._sync
        try:
            with store:
                async with self._open(store, deps=self._deps_for(store.journal)) as h:
                    if last_resort or not _lacks_code(h, store):
                        await self._run_journal(h, store)
                    if store.passed:
                        log.warning("%s has work that needs code which isn't here", store.name)
        except JournalError as error:
            log.warning("%s", error)
        except Exception:
            log.exception("%s stopped", store.name)
        finally:
            del self._running[store]
            vacancies.ring()

    async def _run_journal(self, h: Harness, store: PostgresStore) -> None:
        with self._running[store]:
            if not self._draining:
                await h.resume()
                await self._until_only_waiting(h, store)
                store.takes_commands = False
                store.passed = any(record.blocked for record in h.live())
                store.due_seconds = _seconds_to_timer(h)
                return
        store.takes_commands = False
        await h.drain(self._grace)
        store.passed = False

    async def _until_only_waiting(self, h: Harness, store: PostgresStore) -> None:
        while True:
            await h.idle()
            commits = store.commits
            await anyio.sleep(self._linger)
            await h.idle()
            timer = _seconds_to_timer(h)
            if store.commits != commits or (timer is not None and timer < max(self._linger, 0.1)):
                await anyio.sleep(0.01)
            # A close would interrupt unsafe work that is waiting for a child or an answer.
            elif any(record.replay == "unsafe" and not record.stopping for record in h.live()):
                await anyio.sleep(_POLL_SECONDS)
            else:
                return


def _open_harness(store: PostgresStore, extensions: Any, **options: Any) -> Any:
    opener = harness.open_harness if trio.lowlevel.in_trio_task() else harness.aio.open_harness
    return opener(store, *extensions, paused=True, **options)


def _seconds_to_timer(h: Harness) -> float | None:
    """A span and not a time, since the database's clock may differ from this machine's."""
    due_ms = h.next_due_ms()
    return None if due_ms is None else (due_ms - h.now_ms()) / 1000


def _lacks_code(h: Harness, store: PostgresStore) -> bool:
    commands = [decode_command(command) for _, command in store.commands()]
    names = {command.name for command in commands if isinstance(command, Start)}
    return bool(h.recovery.blocked or names - h.registry.definitions.keys())
