"""`tasks` and `nested` on Harness and on DBOS, each in a new database of one PostgreSQL server."""

import os
import statistics
import subprocess
import sys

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
    title = f"Per second on PostgreSQL {version}, syncing each commit; medians of {options.repeats}"
    print_table(title, ["workload", "n", "Harness", "DBOS", "ratio", "2x"], rows)


def one(workload: str, n: str, url: str, dbos_threads: str) -> None:
    job, threads = (workload, int(n), url), int(dbos_threads)
    print(run_dbos(*job, threads) if threads else run_harness(*job), flush=True)
    os._exit(0)  # DBOS leaves threads running.


if __name__ == "__main__":
    one(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main()
