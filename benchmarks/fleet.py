"""Four workers finish 1,000 journals while they are killed and frozen, and the server crashes."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio

from benchmarks.measure import HERE, Figures, Stopwatch, parser_of, print_table, scaled, scratch
from harness import Context, Done, Extension, Receive, Signal, Sleep, Step, Task, connect, phase
from harness.journal import open_reader
from tests.postgres.server import Server, execute

FAULTS = ("kill", "freeze", "restart", "kill", "freeze", "terminate", "restart", "kill", "freeze")
TAKEOVER = "slowest takeover, seconds"
fleet = Extension("fleet")


@fleet.tool
async def charge(ctx: Context, order: str) -> int:
    """Leave a mark outside the database, and take long enough to be cut off."""
    with open(os.environ["FLEET_MARKS"], "a") as marks:
        marks.write(f"{order} {ctx.id} {time.time()}\n")
    await anyio.sleep(0.4)
    return 1


class Packed(Signal):
    parcel: str


@fleet.task
class Order(Task[str]):
    order: str

    @phase
    async def deposit(self, ctx: Context) -> Step[str]:
        await ctx.start(charge(self.order)).outcome()
        return Sleep(0.5, then=self.pack)

    @phase
    async def pack(self, ctx: Context) -> Step[str]:
        return Receive(Packed, then=self.balance)

    @phase
    async def balance(self, ctx: Context, packed: Packed) -> Step[str]:
        await ctx.start(charge(self.order)).outcome()
        return Done(packed.parcel)


def wait_for(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {seconds} s, still waiting for {what}")
        time.sleep(0.03)


class Fleet:
    """The workers of one new database, and what can be done to them."""

    def __init__(self, server: Server, folder: Path, lease: float) -> None:
        self.server, self.folder, self.lease = server, folder, lease
        self.url = f"{server.create_database()}?lease={lease}"
        self.workers: dict[int, subprocess.Popen[bytes]] = {}
        self.takeover_seconds: list[float] = []
        self.taken_over = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            for _ in range(4):
                self.hire()
            yield
        finally:
            for worker in self.workers.values():
                worker.kill()
                worker.wait()

    def hire(self) -> None:
        command = [sys.executable, "-m", "harness", "worker", self.url, "benchmarks.fleet"]
        env = {**os.environ, "FLEET_MARKS": str(self.folder / "marks")}
        with (self.folder / "log").open("a") as log:
            worker = subprocess.Popen(command, cwd=HERE.parent, env=env, stderr=log)
        self.workers[worker.pid] = worker
        wait_for(lambda: f":{worker.pid}:" in (self.folder / "log").read_text(), "a new worker")

    def busiest(self) -> subprocess.Popen[bytes]:
        """Wait until some workers are inside unsafe bodies, and give the one that is in most."""
        sql = """SELECT split_part(owner, ':', 2)::int FROM harness.journals j
            JOIN harness.tasks t ON t.journal = j.id
            WHERE status = 'unfinished' AND t.name = 'charge' AND owner IS NOT NULL
            GROUP BY 1 ORDER BY count(*) DESC"""
        found: list[tuple[int]] = []
        wait_for(lambda: found.extend(execute(self.url, sql)) or found, "an unsafe body")
        return self.workers[found[0][0]]

    def await_takeover(self, worker: subprocess.Popen[bytes], since: float) -> None:
        """Wait until another owner has committed to each of a stopped worker's journals."""
        mark = f"%:{worker.pid}:%"
        held = execute(self.url, "SELECT id FROM harness.journals WHERE owner LIKE %s", (mark,))
        sql = """SELECT 1 FROM harness.journals
            WHERE id = ANY (%s) AND owner IS NOT NULL AND (owner LIKE %s OR commits = 0)"""
        ids = [id for (id,) in held]
        wait_for(lambda: not execute(self.url, sql, (ids, mark)), "a takeover")
        self.takeover_seconds.append(time.monotonic() - since)
        self.taken_over += len(ids)

    def kill(self, how: int = signal.SIGKILL) -> None:
        worker = self.workers.pop(self.busiest().pid)
        worker.send_signal(how)
        since = time.monotonic()
        assert worker.wait() == (0 if how == signal.SIGTERM else -how)
        self.await_takeover(worker, since)
        self.hire()

    def terminate(self) -> None:
        self.kill(signal.SIGTERM)

    def freeze(self) -> None:
        worker = self.busiest()
        worker.send_signal(signal.SIGSTOP)
        self.await_takeover(worker, time.monotonic())
        time.sleep(self.lease / 5)  # The new owners get ahead.
        worker.send_signal(signal.SIGCONT)

    def restart(self) -> None:
        self.busiest()
        self.server.stop()
        time.sleep(self.lease * 1.2)
        self.server.start()


def trial(server: Server, folder: Path, count: int, lease: float, faults: Sequence[str]) -> Figures:
    """Feed the journals in, a share before each fault, and count what went wrong."""
    workers = Fleet(server, folder, lease)
    orders = [f"order-{n}" for n in range(count)]

    def feed(share: list[str]) -> None:
        for order in share:
            with connect(f"{workers.url}&journal={order}") as client:
                client.start(Order(order), id="order")
                client.send("order", Packed(f"parcel of {order}"))
            time.sleep(0.01)

    with ExitStack() as stack:
        stack.enter_context(workers.running())
        # While one client is open, the others share its connections and wait out an outage.
        stack.enter_context(connect(f"{workers.url}&journal=spare")).abort("nothing")
        feeder = stack.enter_context(ThreadPoolExecutor(1))
        with Stopwatch() as watch:
            for n, fault in enumerate(faults):
                feeding = feeder.submit(feed, orders[n :: len(faults)])
                time.sleep(0.005 * count / len(faults))  # Half-way through the share.
                getattr(workers, fault)()
                feeding.result()
            unsettled = "SELECT 1 FROM harness.journals WHERE due_at IS NOT NULL"
            wait_for(lambda: not execute(workers.url, unsettled), "the journals to finish", 180)
        assert all(worker.poll() is None for worker in workers.workers.values())
        return audit(workers, orders) | {"seconds": round(watch.seconds, 1)}


def audit(workers: Fleet, orders: list[str]) -> Figures:
    """Compare what each journal says with what the bodies really did."""
    marks = [line.split() for line in (workers.folder / "marks").read_text().splitlines()]
    begun = Counter((order, id) for order, id, _ in marks)
    finished, calls = 0, {}
    for order in orders:
        with open_reader(f"{workers.url}&journal={order}") as reader:
            root = reader.record("order")
            finished += bool(root and root.ending) and (
                bytes(root.ending.value) == f'"parcel of {order}"'.encode()
            )
            calls |= {(order, call.id): call for call in reader.below("order")}
    return {
        "journals": len(orders),
        "lost or unfinished": len(orders) - finished,
        "unsafe bodies begun": len(begun),
        "begun twice": sum(times > 1 for times in begun.values()),
        "begun with no record": sum(
            key not in calls or calls[key].began_ms is None for key in begun
        ),
        "begun after they were ended": sum(
            float(at) * 1000 > calls[order, id].ended_ms for order, id, at in marks
        ),
        "completed but never begun": sum(
            call.status == "completed" and key not in begun for key, call in calls.items()
        ),
        "interrupted": sum(call.ending.code == "interrupted" for call in calls.values()),
        "journals taken over": workers.taken_over,
        TAKEOVER: round(max(workers.takeover_seconds), 1),
    }


def broken_promises(figures: Figures) -> list[str]:
    """The names of the figures that should be zero and aren't."""
    wrong = "lost or unfinished", "begun twice", "begun with no record", "completed but never begun"
    return [name for name in wrong if figures[name]]


def main() -> None:
    count = max(scaled(1000, parser_of(__doc__, repeats=None).parse_args().scale), len(FAULTS))
    with Server(durable=True) as server, scratch() as folder:
        figures = trial(server, folder, count, 5, FAULTS)
    print_table(f"Four workers, through: {', '.join(FAULTS)}", ["", "count"], [*figures.items()])
    broken = broken_promises(figures) + [TAKEOVER] * (figures[TAKEOVER] >= 10)
    sys.exit(f"Broken: {', '.join(broken)}" if broken else 0)


if __name__ == "__main__":
    main()
