"""Keeps a process's journals its own, and tells it when they have commands."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import attrs
import psycopg

Connection = psycopg.Connection[tuple[Any, ...]]
RETRY_SECONDS = 0.1
RENEWALS_PER_LEASE = 5
# A locked row is skipped, so that one long commit can't cost the other journals their leases.
_RENEW = """
WITH mine AS (SELECT * FROM unnest($1::bigint[], $2::bigint[]) AS mine (id, epoch)),
renewed AS (
    UPDATE harness.journals SET lease_until = now() + $3 * interval '1 s' WHERE id = ANY (ARRAY(
        SELECT id FROM harness.journals j JOIN mine USING (id, epoch) WHERE j.id = ANY ($1)
        FOR UPDATE OF j SKIP LOCKED
    )) RETURNING id
)
SELECT id, id IN (SELECT id FROM renewed),
    epoch IS DISTINCT FROM (SELECT epoch FROM harness.journals WHERE id = mine.id)
    OR (SELECT min(number) FROM harness.commands WHERE journal = mine.id) IS NOT NULL
FROM mine
"""


def uptime_seconds() -> float:
    """A clock that never jumps, and that runs on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Bell:
    """A descriptor that any thread can make readable."""

    def __init__(self) -> None:
        self.descriptor, self._write = os.pipe()
        os.set_blocking(self.descriptor, False)
        os.set_blocking(self._write, False)

    def ring(self) -> None:
        """Make it readable."""
        with suppress(BlockingIOError):
            os.write(self._write, b"!")

    def quieten(self) -> None:
        """Take back the rings so far."""
        with suppress(BlockingIOError):
            os.read(self.descriptor, 2**16)

    def close(self) -> None:
        """Close both ends."""
        os.close(self.descriptor)
        os.close(self._write)


@attrs.define(eq=False)
class Lease:
    """One journal's ownership. Nobody else can have claimed it before `sure_until`."""

    id: int
    epoch: int
    sure_until: float
    """On `uptime_seconds`, counted from before the request, so it ends before the database's."""
    bell: Bell = attrs.field(factory=Bell)


class Keeper:
    """A thread with a connection of its own, so neither a busy loop nor a full pool delays it."""

    def __init__(self, connect: Callable[[], Connection], lease_seconds: float) -> None:
        self._vacancies: list[Bell] = []
        self._connect = connect
        self._lease_seconds = lease_seconds
        self._failed_at = -float("inf")
        self._leases: dict[int, Lease] = {}
        self._lock = threading.Lock()  # Held to ring a bell, so that none is rung once closed.
        self._stopped = threading.Event()
        self._stop = Bell()
        threading.Thread(target=self._run, name="harness leases", daemon=True).start()

    @contextmanager
    def vacancies(self) -> Iterator[Bell]:
        """A bell that rings when a journal that has no owner becomes due."""
        with closing(Bell()) as bell:
            self._vacancies.append(bell)
            try:
                yield bell
            finally:
                with self._lock:
                    self._vacancies.remove(bell)

    def keep(self, lease: Lease) -> None:
        """Renew a lease from now on."""
        with self._lock:
            self._leases[lease.id] = lease

    def drop(self, lease: Lease) -> None:
        """Stop renewing a lease, and close its bell."""
        with self._lock:
            del self._leases[lease.id]
            lease.bell.close()

    def ids(self) -> list[int]:
        """The journals that are kept."""
        with self._lock:
            return list(self._leases)

    def trusts_leases(self) -> bool:
        """False just after an outage, when a lease may have run out through no fault of its own."""
        return time.monotonic() - self._failed_at > self._lease_seconds / 2

    def close(self) -> None:
        """Tell the thread to end. It may be waiting on the network, so this doesn't wait for it."""
        with self._lock:
            self._stopped.set()
            self._stop.ring()

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                with closing(self._connect()) as connection:
                    connection.execute("LISTEN harness")
                    while not self._stopped.is_set():
                        self._renew(connection)
                        self._listen(connection)
            except psycopg.Error:
                self._failed_at = time.monotonic()
                self._stopped.wait(RETRY_SECONDS)
        with self._lock:
            self._stop.close()

    def _renew(self, connection: Connection) -> None:
        with self._lock:
            leases = dict(self._leases)
        if not leases:
            return
        sure_until = uptime_seconds() + self._lease_seconds
        given = (list(leases), [lease.epoch for lease in leases.values()], self._lease_seconds)
        for id, renewed, has_news in connection.execute(_RENEW, given, prepare=False):
            if renewed:
                leases[id].sure_until = sure_until
            if has_news:  # It was taken over, or has a command whose notification was missed.
                self._ring(id)

    def _listen(self, connection: Connection) -> None:
        until = time.monotonic() + self._lease_seconds / RENEWALS_PER_LEASE
        readable = select.poll()
        readable.register(connection.fileno(), select.POLLIN)
        readable.register(self._stop.descriptor, select.POLLIN)
        while not self._stopped.is_set() and (left := until - time.monotonic()) > 0:
            for note in connection.notifies(timeout=0):
                if note.payload.isdecimal():
                    self._ring(int(note.payload))
                else:
                    with self._lock:
                        for bell in self._vacancies:
                            bell.ring()
            readable.poll(left * 1000)

    def _ring(self, id: int) -> None:
        with self._lock:
            if id in self._leases:
                self._leases[id].bell.ring()
