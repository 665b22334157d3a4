"""Keeps a process's journals its own, and tells it when they have commands."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import attrs
import psycopg

from harness_ext.postgres.address import Server
from harness_ext.postgres.connection import Connection
from harness_ext.postgres.limits import PostgresLimits

RETRY_SECONDS = 0.1
RENEWALS_PER_LEASE = 5
_STUCK_LEASES = 2  # After so many leases without progress, a lease is no longer renewed.
_POLL_SECONDS = 0.025  # Only behind a pooler, through which no notification comes.
_HAS_COMMANDS = "(SELECT min(number) FROM harness.commands WHERE journal = mine.id) IS NOT NULL"
# A locked row is skipped, so that one long commit can't cost the other journals their leases.
_RENEW = f"""
WITH mine AS (SELECT * FROM unnest({{0}}::bigint[], {{1}}::bigint[]) AS mine (id, epoch)),
renewed AS (
    UPDATE harness.journals SET lease_until = now() + {{2}} * interval '1 s' WHERE id = ANY (ARRAY(
        SELECT id FROM harness.journals j JOIN mine USING (id, epoch)
        WHERE j.id = ANY ({{0}}::bigint[]) FOR UPDATE OF j SKIP LOCKED
    )) RETURNING id
)
SELECT id, id IN (SELECT id FROM renewed),
    epoch IS DISTINCT FROM (SELECT epoch FROM harness.journals WHERE id = mine.id)
    OR {_HAS_COMMANDS}
FROM mine
"""
_POLL = f"SELECT id FROM unnest({{0}}::bigint[]) AS mine (id) WHERE {_HAS_COMMANDS}"
_ANSWERED = "SELECT DISTINCT journal FROM harness.limit_asks WHERE queue IS NULL"
# A statement commits only once its answer is sent, and no timeout of the server's ends a wait to
# send it. So a client that reads no more of a long one would keep its journals and limits locked.
_EVICT = r"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND backend_xid IS NOT NULL
        AND wait_event = 'ClientWrite' AND query ~ 'harness\.(round|exchange)\('
        AND query_start < now() - {0} * interval '1 s'"""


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


class Pulse:
    """When the thread that made this, which runs an event loop, last showed that it isn't stuck."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self.last = time.monotonic()

    def beat(self) -> None:
        """Note progress, if this is that thread."""
        if threading.get_ident() == self._thread:
            self.last = time.monotonic()


@attrs.define(eq=False)
class Lease:
    """One journal's ownership. Nobody else can have claimed it before `sure_until`."""

    id: int
    epoch: int
    sure_until: float
    """On `uptime_seconds`, counted from before the request, so it ends before the database's."""
    bell: Bell = attrs.field(factory=Bell)
    has_news: bool = True
    """Whether it may have commands, or another owner."""
    pulse: Pulse | None = None
    committing_since: float | None = None
    on_news: Callable[[], None] | None = None
    """Called in place of ringing the bell."""
    limits: PostgresLimits | None = None

    def take_news(self) -> bool:
        """Whether the journal is worth a look. If so, look after this call."""
        self.bell.quieten()
        if not self.has_news:
            return False
        self.has_news = False
        return True

    def is_stuck(self, seconds: float) -> bool:
        """Whether its loop or its commit has got nowhere for so long."""
        waits = self.committing_since, self.pulse and self.pulse.last
        return any(since and time.monotonic() - since > seconds for since in waits)


class Keeper:
    """A thread with a connection of its own, so neither a busy loop nor a full pool delays it."""

    def __init__(self, server: Server) -> None:
        self._vacancies: list[Bell] = []
        self._conninfo = server.conninfo
        self._lease_seconds = server.lease_seconds
        self._failed_at = self._evicted_at = -float("inf")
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
        # Short enough that a lease outlasts one stalled renewal.
        silence_seconds = max(0.5, min(5, self._lease_seconds * 2 / RENEWALS_PER_LEASE))
        while not self._stopped.is_set():
            try:
                connection = Connection.open(self._conninfo, writes=True, seconds=silence_seconds)
                with closing(connection):
                    # A pooler would lend the listening session to other clients.
                    if not (pooled := connection.is_pooled):
                        connection.execute("LISTEN harness")
                    while not self._stopped.is_set():
                        self._renew(connection)
                        self._evict(connection)
                        until = time.monotonic() + self._lease_seconds / RENEWALS_PER_LEASE
                        (self._poll if pooled else self._listen)(connection, until)
            except psycopg.Error:
                self._failed_at = time.monotonic()
                self._stopped.wait(RETRY_SECONDS)
        with self._lock:
            self._stop.close()

    def _renew(self, connection: Connection) -> None:
        with self._lock:
            kept = list(self._leases.values())
        stuck_seconds = _STUCK_LEASES * self._lease_seconds
        # Even with none, this shows whether the connection still leads to the primary.
        leases = {lease.id: lease for lease in kept if not lease.is_stuck(stuck_seconds)}
        sure_until = uptime_seconds() + self._lease_seconds
        given = (list(leases), [lease.epoch for lease in leases.values()], self._lease_seconds)
        for id, renewed, has_news in connection.write(_RENEW, *given):
            if renewed:
                leases[id].sure_until = sure_until
            if has_news:  # It was taken over, or has a command whose notification was missed.
                self._ring(id)

    def _evict(self, connection: Connection) -> None:
        if time.monotonic() - self._evicted_at > self._lease_seconds / 2:
            self._evicted_at = time.monotonic()
            with suppress(psycopg.errors.InsufficientPrivilege):
                connection.read(_EVICT, self._lease_seconds)

    def _poll(self, connection: Connection, until: float) -> None:
        while not self._stopped.wait(_POLL_SECONDS) and time.monotonic() < until:
            for (id,) in connection.read(_POLL, ids) if (ids := self.ids()) else ():
                self._ring(id)
            asks = any(it.limits and it.limits.waiting for it in list(self._leases.values()))
            for (id,) in connection.read(_ANSWERED) if asks else ():
                self._tell_of_grant(id)

    def _listen(self, connection: Connection, until: float) -> None:
        readable = select.poll()
        readable.register(connection.fileno(), select.POLLIN)
        readable.register(self._stop.descriptor, select.POLLIN)
        while not self._stopped.is_set() and (left := until - time.monotonic()) > 0:
            for note in connection.notifies(timeout=0):
                if note.payload[:1].isdecimal():
                    for id in filter(str.isdecimal, note.payload.split()):
                        self._ring(int(id))
                elif note.payload[:1] == "g" and note.payload[1:].isdecimal():
                    self._tell_of_grant(int(note.payload[1:]))
                else:
                    with self._lock:
                        for bell in self._vacancies:
                            bell.ring()
            readable.poll(left * 1000)

    def _tell_of_grant(self, id: int) -> None:
        if (lease := self._leases.get(id)) and lease.limits:
            lease.limits.ring()

    def _ring(self, id: int) -> None:
        with self._lock:
            if lease := self._leases.get(id):
                lease.has_news = True
                (lease.on_news or lease.bell.ring)()
