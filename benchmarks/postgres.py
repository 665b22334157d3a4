"""`tasks` and `nested` on Harness and on DBOS on one PostgreSQL server, and what a worker costs."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.compare import launch
from benchmarks.measure import HERE, Stopwatch, number, parser_of, print_table, scaled, verdict
from tests.postgres.server import Server, execute

SIZES = {"tasks": 2000, "nested": 1000}
DBOS_THREADS = {"tasks": (2, 4, 16), "nested": (4,)}  # It is credited with the best of these.


def run_harness(workload: str, n: int, url: str) -> float:
    import trio

    from benchmarks.drivers import work
    from harness import open_harness

    async def main() -> float:
        async with open_harness(url, work.bench) as h:
            return await getattr(work, workload)(h, n)

    return trio.run(main)


def run_dbos(workload: str, n: int, url: str, threads: int) -> float:
    from benchmarks.peers.dbos_peer import DBOS, counter, executed, outer

    DBOS(
        config={
            "name": "bench",
            "application_version": "1",
            "system_database_url": url,
            "db_engine_kwargs": {"pool_pre_ping": False},
            "max_executor_threads": threads,
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    workflow, sizes = (counter, [3] * n) if workload == "tasks" else (outer, [n])
    with Stopwatch() as watch:
        handles = [DBOS.start_workflow(workflow, size) for size in sizes]
        values = [handle.get_result() for handle in handles]
    assert values == ([3] * n if workload == "tasks" else [sum(range(n))])
    assert len(executed) == sum(sizes)
    return watch.seconds


def rate(server: Server, workload: str, n: int, dbos_threads: int = 0) -> float:
    """One run in a new process, per second."""
    database = server.create_database().rpartition("/")[2]
    url = f"postgresql://harness@/{database}?host={server.folder}"
    python = launch.INSTALLED / "venv/bin/python" if dbos_threads else sys.executable
    job = ["--one", workload, str(n), url, str(dbos_threads)]
    command = [python, "-m", "benchmarks.postgres", *job]
    return n / float(subprocess.check_output(command, cwd=HERE.parent).split()[-1])


def worker_costs(server: Server, count: int) -> list[list[str]]:
    """How soon one worker wakes a journal, and how fast it gets through a backlog of them."""
    from benchmarks.drivers.work import Counter, echo
    from benchmarks.fleet import wait_for
    from harness import connect

    url = server.create_database()
    clients = [connect(f"{url}?journal={n}") for n in range(count)]
    with Stopwatch() as sending:
        for client in clients:
            client.start(Counter(3))
    command = [sys.executable, "-m", "harness", "worker", url, "benchmarks.drivers.work"]
    with subprocess.Popen(command, cwd=HERE.parent, stderr=subprocess.PIPE) as worker:
        try:
            worker.stderr.readline()  # It says that it has started.
            done = "SELECT count(*) FROM harness.tasks WHERE status = 'completed'"
            with Stopwatch() as backlog:
                wait_for(lambda: time.sleep(0.05) or execute(url, done) == [(count,)], "all", 600)
            held = "SELECT 1 FROM harness.journals WHERE owner IS NOT NULL"
            wait_for(lambda: not execute(url, held), "the worker to let go")
            calls = []
            for client in clients[:50]:
                with Stopwatch() as let_go:
                    client.call(echo(1))
                with Stopwatch() as held_on:
                    client.call(echo(1))
                calls.append((let_go.seconds * 1000, held_on.seconds * 1000))
        finally:
            worker.kill()
    for client in clients:
        client.close()
    cold, warm = map(statistics.median, zip(*calls, strict=True))
    return [
        [
            "first commands to new journals, from one thread, a second",
            number(count / sending.seconds),
        ],
        ["journals claimed, run (3 steps) and let go, a second", number(count / backlog.seconds)],
        ["client.call on a journal that nobody holds, median ms", number(cold)],
        ["client.call on a journal that the worker holds, median ms", number(warm)],
    ]


def main() -> None:
    options = parser_of(__doc__).parse_args()
    launch.install(["dbos"])
    rows = []
    with Server(durable=True) as server:
        [(version,)] = execute(server.url("postgres"), "SHOW server_version")
        for workload, size in SIZES.items():
            n = scaled(size, options.scale)
            runs = [
                [rate(server, workload, n, threads) for threads in (0, *DBOS_THREADS[workload])]
                for _ in range(options.repeats)
            ]
            ours, *theirs = map(statistics.median, zip(*runs, strict=True))
            ratio = ours / max(theirs)
            figures = number(ours), number(max(theirs)), f"{ratio:.1f}x", verdict(ratio >= 2)
            rows.append([workload, f"{n:,}", *figures])
        costs = worker_costs(server, scaled(2000, options.scale))
    title = f"Per second on PostgreSQL {version}, syncing each commit; medians of {options.repeats}"
    print_table(title, ["workload", "n", "Harness", "DBOS", "ratio", "2x"], rows)
    print_table("One worker, with its default options", ["", "figure"], costs)


def one(workload: str, n: str, url: str, dbos_threads: str) -> None:
    job, threads = (workload, int(n), url), int(dbos_threads)
    print(run_dbos(*job, threads) if threads else run_harness(*job), flush=True)
    os._exit(0)  # DBOS leaves threads running.


if __name__ == "__main__":
    one(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main()
