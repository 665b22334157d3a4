"""Workers on one PostgreSQL server: `orders` beside DBOS, small journals, and more workers."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.measure import (
    HERE,
    Figures,
    Stopwatch,
    number,
    parser_of,
    print_table,
    scaled,
    verdict,
)
from benchmarks.orders import STEPS, Shop, warming

# Callers, and how many orders Harness and DBOS get.
ORDERS = {64: (3000, 600), 1: (200, 150)}
PARTITIONS = 1, 32
JOURNALS = 2000
WORKERS = 1, 2, 4
# A tool, its callers, and its calls for one worker. More workers get twice as many.
TOOLS = ("wait", 512, 1500), ("wait_in_pool", 256, 400), ("burn", 32, 150)
# What the primary on paper has.
CORES, WAL_MB_PER_SECOND, CONNECTIONS = 16, 250, 1000
_COUNTS = """SELECT pg_current_wal_lsn() - '0/0', txid_snapshot_xmax(txid_current_snapshot())"""


def cpu_seconds(pid: int) -> float:
    """What a process and its children have used so far."""
    times = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    seconds = sum(map(int, times)) / os.sysconf("SC_CLK_TCK")
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        try:
            seconds += cpu_seconds(int(child))
        except OSError:  # It has just ended.
            continue
    return seconds


class Bench:
    """A database, and the workers on it."""

    def __init__(self, server: Any) -> None:
        self.server, self.url = server, server.create_database()
        self._workers: list[int] = []

    def ask(self, sql: str) -> tuple[Any, ...]:
        from tests.postgres.server import execute

        return next(iter(execute(self.url, sql)), ())

    def wait_until(self, sql: str) -> None:
        import psycopg

        give_up_at = time.monotonic() + 120
        with psycopg.connect(self.url, autocommit=True) as connection:
            while connection.execute(sql).fetchone() != (True,):
                assert time.monotonic() < give_up_at, f"still not true: {sql}"
                time.sleep(0.02)

    @contextmanager
    def worker(self, query: str, *options: str) -> Iterator[None]:
        """`harness worker`, with its default options unless some are given."""
        modules = "benchmarks.drivers.served", "benchmarks.drivers.work"
        command = [
            sys.executable,
            "-m",
            "harness",
            "worker",
            self.url + query,
            *modules,
            "--asyncio",
        ]
        with subprocess.Popen([*command, *options], cwd=HERE.parent, stderr=-1) as worker:
            try:
                assert worker.stderr and b"is working" in worker.stderr.readline()
                self._workers.append(worker.pid)
                yield
            finally:
                worker.kill()
                self._workers.remove(worker.pid)

    @contextmanager
    def costs(self, n: int) -> Iterator[Figures]:
        """What the block costs the server and the workers, for each of `n` things."""

        def totals() -> list[float]:
            workers = sum(map(cpu_seconds, self._workers))
            return [cpu_seconds(self.server.pid), workers, *map(float, self.ask(_COUNTS))]

        before = totals()
        yield (figures := {})
        server, workers, wal, commits = (
            (after - first) / n for first, after in zip(before, totals(), strict=True)
        )
        figures |= {"server_ms": server * 1000, "worker_ms": workers * 1000}
        figures |= {"wal_kb": wal / 1000, "commits": commits}


def orders_on_harness(server: Any, callers: int, n: int, partitions: int) -> Figures:
    from benchmarks.drivers.served import fulfil, shop
    from harness import connect_async

    bench, query = Bench(server), f"?journal=shop&partitions={partitions}"

    async def order_all() -> Figures:
        async with connect_async(bench.url + query, shop) as client:
            timing = Shop(f"orders-{callers}").time_tasks
            return await timing(lambda order: client.call(fulfil(order), id=order.id), n)

    with bench.worker(query), bench.costs(n + len(warming(n))) as costs:
        figures = asyncio.run(order_all())
    return figures | costs


def orders_on_dbos(server: Any, callers: int, n: int) -> Figures:
    from benchmarks.compare.launch import INSTALLED

    bench = Bench(server)
    url = f"postgresql://harness@/{bench.url.rpartition('/')[2]}?host={server.folder}"
    job = ["-m", "benchmarks.postgres", "--dbos", url, str(callers), str(n)]
    command = [INSTALLED / "venv/bin/python", *job]
    with subprocess.Popen(command, cwd=HERE.parent, stdin=-1, stdout=-1) as dbos:
        assert dbos.stdout and dbos.stdout.readline() == b"launched\n"
        with bench.costs(n + len(warming(n))) as costs:
            figures = json.loads(dbos.communicate(b"\n")[0])
    return figures | costs


def serve_as_dbos(url: str, callers: str, n: str) -> None:
    """DBOS at its best: its callers are threads of its own process, and need no client."""
    from dbos import DBOS, SetWorkflowID

    shop = Shop(f"orders-{callers}")

    @DBOS.step()
    def stamp(order: Any, note: str) -> Any:
        return shop.stamp(order, note)

    @DBOS.workflow()
    def fulfil(order: Any) -> Any:
        for note in STEPS:
            order = stamp(order, note)
        return order

    def call(order: Any) -> Any:
        with SetWorkflowID(order.id):
            return fulfil(order)

    quiet = {"enable_otlp": False, "log_level": "ERROR"}
    pool = {"db_engine_kwargs": {"pool_pre_ping": False}, "system_database_url": url}
    DBOS(config={"name": "bench", "application_version": "1", **quiet, **pool})
    DBOS.launch()
    print("launched", flush=True)
    input()
    print(json.dumps(shop.time_threads(call, int(n))), flush=True)
    os._exit(0)  # It leaves threads running.


def small_journals(server: Any, count: int) -> list[Figures]:
    """One worker gets a backlog of new journals, and then of the same ones, woken again."""
    from benchmarks.drivers.work import Counter
    from harness import connect

    def start(journal: int) -> None:
        with connect(f"{bench.url}?journal={journal}") as client:
            client.start(Counter(3))

    bench, runs = Bench(server), []
    with connect(bench.url + "?journal=0") as keeping_connections, ThreadPoolExecutor(4) as pool:
        start(0)
        keeping_connections.live()
        for times in (1, 2):
            list(pool.map(start, range(times == 1, count)))
            # The last ones would otherwise linger, since no others wait for their room.
            with bench.worker("", "--linger", "0s"), Stopwatch() as watch, bench.costs(count) as it:
                bench.wait_until("SELECT max(due_at) IS NULL FROM harness.journals")
            completed = "SELECT count(*) FROM harness.tasks WHERE status = 'completed'"
            assert bench.ask(completed) == (times * count,)
            runs.append({"per_second": count / watch.seconds} | it)
    return runs


def growth(server: Any, scale: float) -> list[list[str]]:
    """Calls a second on one journal with 32 partitions, as workers join it."""
    from benchmarks.drivers import served
    from harness import connect_async

    bench, query = Bench(server), "?journal=shop&partitions=32"

    async def rate(tool: Callable[[int], Any], callers: int, n: int) -> float:
        async def caller() -> None:
            for i in numbers:
                assert await client.call(tool(i)) == i

        async with connect_async(bench.url + query, served.shop) as client:
            numbers = iter(range(n))
            with Stopwatch() as watch:
                await asyncio.gather(*(caller() for _ in range(callers)))
        return n / watch.seconds

    async def until_even(workers: int) -> None:
        held = "SELECT count(*) AS n FROM harness.journals WHERE owner IS NOT NULL GROUP BY owner"
        even = f"SELECT count(*) = {workers} AND max(n) - min(n) <= 1 FROM ({held}) held"
        for _ in range(200):
            await rate(served.wait_async, 128, 256)
            if bench.ask(even) == (True,):
                return
        raise AssertionError("the workers' shares are still uneven")

    rows = []
    with ExitStack() as workers:
        for before, count in zip((0, *WORKERS), WORKERS, strict=False):
            for _ in range(count - before):
                workers.enter_context(bench.worker(query))
            with Stopwatch() as evening:
                asyncio.run(until_even(count))
            rates = [
                asyncio.run(rate(getattr(served, name), callers, scaled(n * min(count, 2), scale)))
                for name, callers, n in TOOLS
            ]
            rows.append([str(count), *map(number, (*rates, evening.seconds))])
    return rows


def medians(runs: list[Figures]) -> Figures:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def print_orders(server: Any, scale: float, repeats: int) -> dict[int, Figures]:
    """It gives Harness's figures with the most partitions, by the number of callers."""
    rows, divided = [], {}
    for callers, (ours, theirs) in ORDERS.items():
        runs = [
            [
                orders_on_dbos(server, callers, scaled(theirs, scale)),
                *(orders_on_harness(server, callers, scaled(ours, scale), n) for n in PARTITIONS),
            ]
            for _ in range(repeats)
        ]
        dbos, *harnesses = (medians([*each]) for each in zip(*runs, strict=True))
        divided[callers] = harnesses[-1]
        names = ["DBOS", *(f"Harness, partitions={count}" for count in PARTITIONS)]
        for name, it in zip(names, (dbos, *harnesses), strict=True):
            ratio = it["per_second"] / dbos["per_second"]
            met = ratio >= 4 if callers > 1 else it["p50_ms"] < dbos["p50_ms"]
            keys = "per_second p50_ms p99_ms caller_cpu_ms worker_ms server_ms commits wal_kb"
            judged = ["", ""] if it is dbos else [f"{ratio:.1f}x", verdict(met)]
            rows.append([name, callers, *(number(it[key]) for key in keys.split()), *judged])
    head = "callers", "a second", "p50 ms", "p99 ms", "caller ms", "worker ms", "server ms"
    print_table(
        f"`orders`, syncing each commit, with the CPU time and WAL of one; medians of {repeats}",
        ["", *head, "commits", "WAL kB", "ratio", "4x, or faster"],
        rows,
    )
    return divided


def print_ceilings(divided: dict[int, Figures]) -> None:
    def row(name: str, rate: Callable[[Figures], float]) -> list[str]:
        return [name, *(f"{float(f'{rate(it):.2g}'):,.0f}" for it in divided.values())]

    workers = CONNECTIONS // 10
    print_table(
        f"On paper, from those costs with {PARTITIONS[-1]} partitions: the orders a second at "
        "which one primary runs out of",
        ["", *(f"batched as by {callers} caller" + "s" * (callers > 1) for callers in divided)],
        [
            row(f"{CORES} such cores", lambda it: CORES * 1000 / it["server_ms"]),
            row(
                f"{WAL_MB_PER_SECOND} MB of WAL a second",
                lambda it: WAL_MB_PER_SECOND * 1000 / it["wal_kb"],
            ),
            row(
                f"{CONNECTIONS:,} connections, for {workers} workers",
                lambda it: workers * 1000 / it["worker_ms"],
            ),
        ],
    )


def main() -> None:
    from benchmarks.compare import launch
    from tests.postgres.server import Server, execute

    parser = parser_of(__doc__, repeats=3)
    parser.add_argument("--only", choices=["orders", "journals", "growth"], help="one table")
    options = parser.parse_args()
    with Server(durable=True) as server:
        [(version,)] = execute(server.url("postgres"), "SHOW server_version")
        print(f"PostgreSQL {version} and all else share {len(os.sched_getaffinity(0))} cores")
        if options.only in (None, "orders"):
            launch.install(["dbos"])
            divided = print_orders(server, options.scale, options.repeats)
            print_ceilings(divided)
        if options.only in (None, "journals"):
            runs = small_journals(server, scaled(JOURNALS, options.scale))
            keys = "per_second", "worker_ms", "server_ms"
            print_table(
                "Journals that one worker claims, runs (a task of 3 steps) and lets go of",
                ["", "a second", "worker ms", "server ms", "500"],
                [
                    [name, *(number(it[key]) for key in keys), verdict(it["per_second"] >= 500)]
                    for name, it in zip(("new", "woken again"), runs, strict=True)
                ],
            )
        if options.only in (None, "growth"):
            print_table(
                "Calls a second of `def` tools, on 32 partitions",
                [
                    "workers",
                    "waiting 200 ms",
                    "waiting 50 ms in a pool of 10",
                    "burning 10 ms",
                    "seconds until even",
                ],
                growth(server, options.scale),
            )


if __name__ == "__main__":
    serve_as_dbos(*sys.argv[2:]) if sys.argv[1:2] == ["--dbos"] else main()
