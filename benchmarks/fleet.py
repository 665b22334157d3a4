"""Four workers finish 1,000 orders through kills, freezes, a bad network and a failover.

Half of the orders share the limits of one journal with 16 partitions, and the rest have a journal
each. Three workers use TLS, and one goes through PgBouncer.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import _fleet_shop as app
from benchmarks.measure import HERE, Figures, Stopwatch, parser_of, print_table, scaled, scratch
from harness import connect
from tests.postgres.relay import Relay
from tests.postgres.server import PASSWORD, Pooler, Server, execute, replicated

FAULTS = (
    *("kill", "freeze", "stall", "restart", "silence", "terminate"),
    *("failover", "kill", "stall", "freeze", "silence"),
)
LEASE_SECONDS = 5
_SHOP = "journal=shop&partitions=16"
_BUSIEST = """SELECT split_part(owner, ':', 2)::int FROM harness.journals j
    JOIN harness.tasks t ON t.journal = j.id AND status = 'unfinished' AND t.name = 'charge'
    WHERE owner IS NOT NULL AND parts > 1 AND record LIKE '%"began_ms"%'
    GROUP BY 1 ORDER BY count(*) DESC"""


def wait_for(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {seconds} s, still waiting for {what}")
        time.sleep(0.05)


class Line(NamedTuple):
    """One process's own network, to both servers."""

    url: str
    relays: list[Relay]


class Fleet:
    """Two servers and four workers, and what can be done to them."""

    def __init__(self, folder: Path, lease: float) -> None:
        self.folder, self.lease = folder, lease
        self.workers: dict[int, tuple[subprocess.Popen[bytes], Line]] = {}
        self.deaths: dict[int, float] = {}
        self.takeover_seconds, self.recovery_seconds = [0.0], [0.0]
        self.taken_over = 0

    @contextmanager
    def running(self, durable: bool) -> Iterator[None]:
        with ExitStack() as self._held:
            servers = self.primary, self.standby = self._held.enter_context(
                replicated(durable=durable)
            )
            tls = f"sslmode=verify-full&sslrootcert={self.primary.folder}/root.crt"
            poolers = [self._held.enter_context(Pooler(server)) for server in servers]
            self.client, *lines = (self._line(servers, tls) for _ in range(4))
            lines.append(self._line(poolers, "sslmode=disable"))
            self._held.callback(self._dismiss)
            for line in lines:
                self._hire(line)
            self._await_workers()
            yield

    def _line(self, ends: Sequence[Server | Pooler], options: str) -> Line:
        relays = [self._held.enter_context(Relay(end, tcp=True)) for end in ends]
        hosts = ",".join(f"127.0.0.1:{relay.port}" for relay in relays)
        base = f"postgresql://harness:{PASSWORD}@{hosts}/postgres"
        return Line(f"{base}?lease={self.lease}&{options}", relays)

    def _hire(self, line: Line) -> None:
        command = [sys.executable, "-m", "harness", "worker", line.url, app.__name__]
        command += ["--asyncio"] * (len(self.workers) % 2)
        env = {**os.environ, "FLEET_MARKS": str(self.folder / "marks")}
        with (self.folder / "log").open("a") as log:
            worker = subprocess.Popen(command, cwd=HERE.parent, env=env, stderr=log)
        self.workers[worker.pid] = worker, line

    def _await_workers(self) -> None:
        log = self.folder / "log"
        wait_for(lambda: all(f":{pid}:" in log.read_text() for pid in self.workers), "new workers")

    def _dismiss(self) -> None:
        for worker, _ in self.workers.values():
            worker.kill()
            worker.wait()

    def query(self, sql: str, *values: object) -> list[tuple]:
        return execute(self.primary.url("postgres"), sql, values or None)

    def _busiest(self) -> tuple[subprocess.Popen[bytes], Line]:
        """The worker that is inside most bodies of the shared limit, or any if none comes to be."""
        until = time.monotonic() + 5
        while time.monotonic() < until:
            for (pid,) in self.query(_BUSIEST):
                if pid in self.workers:
                    return self.workers[pid]
            time.sleep(0.02)
        return next(iter(self.workers.values()))

    def _await_takeover(self, worker: subprocess.Popen[bytes], since: float) -> None:
        """Wait until another owner has committed to each of a stopped worker's journals."""
        mark = f"%:{worker.pid}:%"
        ids = [
            id for (id,) in self.query("SELECT id FROM harness.journals WHERE owner LIKE %s", mark)
        ]
        sql = """SELECT 1 FROM harness.journals
            WHERE id = ANY (%s) AND owner IS NOT NULL AND (owner LIKE %s OR commits = 0)"""
        wait_for(lambda: not self.query(sql, ids, mark), "a takeover")
        self.takeover_seconds.append(time.monotonic() - since)
        self.taken_over += len(ids)

    def _await_recovery(self) -> None:
        """Wait until every journal that has an owner has made a commit, or been let go."""
        since, sql = time.monotonic(), "SELECT id, epoch, commits FROM harness.journals"
        held = set(self.query(f"{sql} WHERE owner IS NOT NULL"))
        wait_for(lambda: held.isdisjoint(self.query(sql)), "the workers to go on")
        self.recovery_seconds.append(time.monotonic() - since)

    def count_absent(self) -> int:
        """How many of the workers don't get through to the server, however long they are given."""
        sql = "SELECT split_part(name, ':', 2)::int FROM harness.workers WHERE seen_until > now()"
        absent, until = set(self.workers), time.monotonic() + 15
        while absent and time.monotonic() < until:
            absent.difference_update(pid for (pid,) in self.query(sql))
            time.sleep(0.05)
        return len(absent)

    def kill(self, how: int = signal.SIGKILL) -> None:
        worker, line = self.workers.pop(self._busiest()[0].pid)
        worker.send_signal(how)
        since = time.monotonic()
        assert worker.wait() == (0 if how == signal.SIGTERM else -how)
        self.deaths[worker.pid] = time.time()
        self._await_takeover(worker, since)
        self._hire(line)
        self._await_workers()

    def terminate(self) -> None:
        self.kill(signal.SIGTERM)

    def freeze(self) -> None:
        worker, _ = self._busiest()
        worker.send_signal(signal.SIGSTOP)
        self._await_takeover(worker, time.monotonic())
        time.sleep(self.lease / 5)  # The new owners get ahead.
        worker.send_signal(signal.SIGCONT)

    def silence(self) -> None:
        """A worker is cut off until it has lost its journals, and then all that it sent arrives."""
        worker, line = self._busiest()
        for relay in line.relays:
            relay.is_silent = True
        self._await_takeover(worker, time.monotonic())
        for relay in line.relays:
            relay.is_silent = False

    def stall(self) -> None:
        """The connections of a worker and of the client stay open, and never pass a byte again."""
        for relay in (*self._busiest()[1].relays, *self.client.relays):
            relay.forget_connections()
        self._await_recovery()

    def restart(self) -> None:
        self._busiest()
        self.primary.stop()
        time.sleep(self.lease * 1.2)
        self.primary.start()
        self._await_recovery()

    def failover(self) -> None:
        self._busiest()
        self.primary.stop()
        self.primary = self.standby
        self.query("SELECT pg_promote()")
        self._await_recovery()


def trial(
    folder: Path, count: int, lease: float, faults: Sequence[str], *, durable: bool = False
) -> tuple[app.Evidence, Figures]:
    """Feed the orders in, a share around each fault, and gather what came of them."""
    fleet, orders = Fleet(folder, lease), [f"order-{n}" for n in range(count)]
    journals = {order: order if n % 2 else "shop" for n, order in enumerate(orders)}

    def feed(share: list[str]) -> None:
        for order in share:
            with ExitStack() as held:
                client = shop
                if journals[order] != "shop":
                    client = held.enter_context(connect(f"{fleet.client.url}&journal={order}"))
                client.start(app.Order(order), id=order)
                client.send(order, app.Packed(f"parcel of {order}"))

    with (
        fleet.running(durable),
        connect(f"{fleet.client.url}&{_SHOP}") as shop,
        Stopwatch() as watch,
    ):
        threads = ThreadPoolExecutor(2)
        # One client waits through it all, for an order that keeps its key and its slot meanwhile.
        journals["patient"] = "shop"
        patient = threads.submit(shop.start(app.Order("patient"), id="patient").result, 600)
        for n, fault in enumerate(faults):
            share = orders[n * count // len(faults) : (n + 1) * count // len(faults)]
            feed(share[: len(share) // 2])
            feeding = threads.submit(feed, share[len(share) // 2 :])
            getattr(fleet, fault)()
            feeding.result()
        shop.send("patient", app.Packed("parcel of patient"))
        unsettled = "SELECT 1 FROM harness.journals WHERE due_at IS NOT NULL"
        wait_for(lambda: not fleet.query(unsettled), "the journals to finish", 180)
        assert patient.result() == "parcel of patient"
        assert all(worker.poll() is None for worker, _ in fleet.workers.values())
        url = f"{fleet.primary.url('postgres')}?lease={lease}"
        found = app.gather(url, journals, folder / "marks", fleet.deaths)
        left = "SELECT 1 FROM harness.limit_asks UNION ALL SELECT 1 FROM harness.limit_holds"
        figures = {
            "slots never given back": len(fleet.query(f"{left} WHERE until_ms IS NULL")),
            "workers that never came back": fleet.count_absent(),
            "journals taken over": fleet.taken_over,
            "slowest takeover, seconds": round(max(fleet.takeover_seconds), 1),
            "slowest recovery, seconds": round(max(fleet.recovery_seconds), 1),
        }
    return found, figures | {"seconds": round(watch.seconds)}


def main() -> None:
    count = max(scaled(1000, parser_of(__doc__, repeats=None).parse_args().scale), 4 * len(FAULTS))
    with scratch() as folder:
        found, figures = trial(folder, count, LEASE_SECONDS, FAULTS, durable=True)
    most = {
        "slots never given back": 0,
        "workers that never came back": 0,
        "slowest takeover, seconds": 2 * LEASE_SECONDS,
        "slowest recovery, seconds": 3 * LEASE_SECONDS,
    }
    bounded = app.promises(found) | {name: (figures.pop(name), most[name]) for name in most}
    rows = [(name, f"{seen:,}", "") for name, seen in (app.counts(found) | figures).items()]
    rows += [(name, *pair) for name, pair in bounded.items()]
    print_table(f"Four workers, through: {', '.join(FAULTS)}", ["", "seen", "allowed"], rows)
    broken = app.broken(bounded)
    sys.exit(f"Broken: {', '.join(broken)}" if broken else 0)


if __name__ == "__main__":
    main()
