"""One statement at a time does the commits, and fetches the commands, of all a worker's journals.

This is only a shortcut. Whatever a round doesn't do, for any reason, its store then does alone, on
a thread, where it is tried again and errors are explained. Commits are numbered, so that is safe.
"""

import logging
import operator
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread
import msgspec
import psycopg
from msgspec.structs import astuple

from harness_ext.postgres.commits import Part, spell_nuls
from harness_ext.postgres.database import Database
from harness_ext.postgres.inflow import Inflow
from harness_ext.postgres.leases import Bell, uptime_seconds
from harness_ext.postgres.wire import Wire, text_array

if TYPE_CHECKING:
    from harness_ext.postgres.tenure import Tenure

log = logging.getLogger("harness.worker")
COMMIT_BYTES_MAX = 2**20
"""A larger commit goes alone, so that no other journal waits for it."""
_ROUND_BYTES_MAX = 4 * 2**20
_REST_SECONDS = 1  # After a failure, for which each store is left to itself.
_ROUND = f"SELECT * FROM harness.round({', '.join(f'${n}' for n in range(1, 16))})"
_FORMATS = [int(n in (9, 15)) for n in range(1, 16)]  # Records and large values are in binary.
_RARER = "forgotten", "erased", "dropped", "signals", "consumed", "posted"
_rarer_of = operator.attrgetter(*_RARER)
Done = Callable[[bool], object]


class _Task(msgspec.Struct, gc=False):
    journal: int
    seq: int
    id: str
    depth: int
    name: str
    status: str
    created_ms: int
    dormant_until_ms: int | None


class _Event(msgspec.Struct, gc=False):
    journal: int
    seq: int
    at_ms: int
    task: str
    kind: str
    detail: str
    previous: int
    stream: str | None


class Rounds:
    """Only `include` may be called from another thread than the event loop's."""

    def __init__(self, database: Database, threads: anyio.CapacityLimiter) -> None:
        self._database, self._threads = database, threads
        self._bell, self._thread = Bell(), threading.get_ident()
        self._rings = Inflow(self._bell.descriptor, self._bell.quieten, self._bell.ring)
        self._wire: Wire | None = None
        self._commits: dict[Tenure, tuple[Part, Done]] = {}
        self._wanting: dict[Tenure, None] = {}  # They have commands to drop, or may have new ones.
        self._is_asleep = False

    def commit(self, store: "Tenure", part: Part, done: Done) -> None:
        """Have a commit made. `done` is told whether it surely was."""
        if self._wire is None:
            done(False)
        else:
            self._commits[store] = part, done
            self._wake()

    def include(self, store: "Tenure") -> bool:
        """Have a store's commands dropped and fetched. False if there are no rounds just now."""
        self._wanting[store] = None
        if self._wire is None:
            self._wanting.pop(store, None)
            return False
        self._wake()
        return True

    def _wake(self) -> None:
        if self._is_asleep:
            self._is_asleep = False
            self._rings.wake() if threading.get_ident() == self._thread else self._bell.ring()

    def close(self) -> None:
        """Call this once no store is left."""
        self._rings.close()
        self._bell.close()

    async def run(self, *, task_status: Any = anyio.TASK_STATUS_IGNORED) -> None:
        """Make rounds until this is cancelled."""
        await self._connect()
        task_status.started()
        while True:
            try:
                while self._wire is not None:
                    await self._next_round(self._wire)
            except (psycopg.Error, TimeoutError) as error:
                log.debug("a round failed, so each journal goes on alone for now: %r", error)
                self._database.discard_idle()  # Whatever stopped this has most likely hit them.
            finally:
                self._hang_up()
            await anyio.sleep(_REST_SECONDS)
            await self._connect()

    async def _connect(self) -> None:
        def connect() -> None:
            seconds = self._database.first_silence_seconds
            try:
                wires.append(Wire(self._database.server.conninfo, seconds, _ROUND, _FORMATS))
            except psycopg.Error as error:
                log.debug("no connection for rounds: %r", error)

        wires: list[Wire] = []
        await anyio.to_thread.run_sync(connect, limiter=self._threads, abandon_on_cancel=True)
        self._wire = wires[0] if wires else None

    def _hang_up(self) -> None:
        wire, self._wire = self._wire, None
        if wire is not None:
            wire.close()
        while self._commits:
            self._commits.popitem()[1][1](False)
        while self._wanting:
            self._wanting.popitem()[0].end_round(None)

    async def _next_round(self, wire: Wire) -> None:
        self._is_asleep = True  # First, since another thread may bring news just now.
        if not self._commits and not self._wanting:
            await self._rings.wait()
        self._is_asleep = False
        commits, size = {}, 0
        while self._commits and size < _ROUND_BYTES_MAX:
            store = next(iter(self._commits))
            commits[store] = self._commits.pop(store)
            size += store.staged_bytes
        stores = {*commits}
        while self._wanting:
            if (store := self._wanting.popitem()[0]).mail.is_open:
                stores.add(store)
        if not stores:
            return
        asking = [store for store in stores if store.mail.begin_round()]
        seconds, rows = self._database.server.lease_seconds, None
        sure_until, began = uptime_seconds() + seconds, time.monotonic()
        try:
            for store in commits:
                store.lease.committing_since = began
            rows = await wire.call(_arguments(seconds, commits, stores, asking))
        finally:
            if rows is None:
                self._hang_up()  # First, so that nobody waits for another round.
            stored, mail = set(), defaultdict(list)
            for id, number, *texts in rows or ():
                if number == b"0":
                    stored.add(int(id or 0))
                else:
                    letter = (text if text is None else text.decode() for text in texts)
                    mail[int(id or 0)].append((number and int(number), *letter))
            for store, (_, done) in commits.items():
                done(store.end_commit(store.id in stored, sure_until))
            for store in stores:
                store.end_round(None if rows is None else mail[store.id])


def _array(numbers: Iterable[int]) -> bytes:
    return ("{" + ",".join(map(str, numbers)) + "}").encode()


def _json(rows: list[Any]) -> bytes | None:
    json = msgspec.json.encode(rows) if rows else None
    return spell_nuls(json.decode()).encode() if json and rb"\u0000" in json else json


def _arguments(
    lease_seconds: float,
    commits: dict["Tenure", tuple[Part, Done]],
    stores: set["Tenure"],
    asking: list["Tenure"],
) -> list[bytes | None]:
    plain, rarer, tasks, records, events, large, values = [], [], [], [], [], [], []
    for store, (part, _) in commits.items():
        id = store.id
        if any(others := _rarer_of(part)):
            fence = {"id": id, "epoch": store.lease.epoch, "number": store.commits + 1}
            rarer.append(fence | {name: it for name, it in zip(_RARER, others, strict=True) if it})
        else:
            plain.append(store)
        for row in part.tasks:
            seq, work, depth, name, status, created_ms, record, until_ms = astuple(row)
            tasks.append(_Task(id, seq, work, depth, name, status, created_ms, until_ms))
            records.append(record.encode())
        for each in part.large:
            large.append({"journal": id, "seq": each.seq, "field": each.field})
            values.append(bytes(each.value or b""))
        for event in part.events:
            events.append(_Event(id, *astuple(event)))
    drops = [it.applied(it.mail.being_dropped) for it in stores if it.mail.being_dropped]
    return [
        str(lease_seconds).encode(),
        b"t" if any(store.sync == "full" for store in commits) else b"f",
        _json(drops),
        _array(store.id for store in plain),
        _array(store.lease.epoch for store in plain),
        _array(store.commits + 1 for store in plain),
        _json(rarer),
        _json(tasks),
        text_array(records),
        _json(events),
        _array(store.id for store in asking),
        _array(store.lease.epoch for store in asking),
        _array(number for store in asking for number in [*store.mail.waiting]),
        _json(large),
        text_array(values),
    ]
