"""Benchmark driver for DBOS. Usage: python -m benchmarks.peers.dbos_peer WORKLOAD N SYNC DIR"""

import asyncio
import gc
import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

_import_started = time.perf_counter()
from dbos import DBOS, SetWorkflowID  # noqa: E402
from sqlalchemy import Engine, event  # noqa: E402

IMPORT_SECONDS = time.perf_counter() - _import_started

SYNC_LEVELS = {"normal": 1, "full": 2}
PAYLOAD = "x" * 200
UNFINISHED = 10
THREADS = 4

Figures = dict[str, float]
Message = dict[str, Any]

executed: list[None] = []  # One item per step, child or tool body run by this process.
stall: threading.Barrier | None = None  # When set, second steps meet here and never return.
connections: list[sqlite3.Connection] = []


@DBOS.step()
def increment(count: int) -> int:
    if stall and count == 1:
        stall.wait()
        threading.Event().wait()
    executed.append(None)
    return count + 1


@DBOS.workflow()
def counter(steps: int) -> int:
    count = 0
    for _ in range(steps):
        count = increment(count)
    return count


@DBOS.workflow()
def child(i: int) -> int:
    executed.append(None)
    return i


@DBOS.workflow()
def parent(n: int) -> int:
    handles = [DBOS.start_workflow(child, i) for i in range(n)]
    return sum(handle.get_result() for handle in handles)


@DBOS.workflow()
def outer(n: int) -> int:
    return sum(child(i) for i in range(n))


@DBOS.step()
def model(messages: list[Message], turns: int) -> Message:
    i = len(messages) // 2
    if i == turns:
        return {"role": "assistant", "content": "done"}
    return {"role": "assistant", "call": {"id": str(i), "name": "lookup", "args": {"i": i}}}


@DBOS.step()
def lookup(call: Message) -> Message:
    executed.append(None)
    return {"role": "tool", "call_id": call["id"], "content": PAYLOAD}


@DBOS.workflow()
def chat(turns: int) -> tuple[str, int]:
    messages: list[Message] = [{"role": "user", "content": "go"}]
    while "call" in (reply := model(messages, turns)):
        messages += [reply, lookup(reply["call"])]
    return reply["content"], sum(message.get("content") == PAYLOAD for message in messages)


@DBOS.workflow()
async def sleeper() -> None:
    await DBOS.sleep_async(3600)


def memory_kb(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


class Bench:
    def __init__(self, n: int, sync: str, folder: Path) -> None:
        self.n, self.sync, self.path = n, sync, folder / "journal.sqlite"

    def open(self, threads: int = THREADS) -> None:
        @event.listens_for(Engine, "connect")
        def configure(connection: sqlite3.Connection, _record: object) -> None:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute(f"PRAGMA synchronous = {self.sync}")
            connections.append(connection)

        DBOS(
            config={
                "name": "bench",
                "application_version": "1",
                "system_database_url": f"sqlite:///{self.path}",
                "sys_db_pool_size": 1,  # More connections only fight over the write lock.
                "db_engine_kwargs": {"pool_pre_ping": False},
                "max_executor_threads": threads,
                "enable_otlp": False,
                "log_level": "ERROR",
            }
        )
        DBOS.launch()

    def scalar(self, sql: str) -> int:
        with closing(sqlite3.connect(self.path)) as connection:
            return int(connection.execute(sql).fetchone()[0])

    def run(
        self, workflow: Callable[[int], Any], copies: int, size: int, expected: Any, bodies: int
    ) -> Figures:
        self.open()
        started = time.perf_counter()
        handles = [DBOS.start_workflow(workflow, size) for _ in range(copies)]
        values = [handle.get_result() for handle in handles]
        seconds = time.perf_counter() - started
        assert values == [expected] * copies and len(executed) == bodies
        assert self.scalar("SELECT count(*) FROM workflow_status WHERE status != 'SUCCESS'") == 0
        return {"seconds": seconds}

    def orders(self, workload: str) -> Figures:
        """On threads, since on asyncio DBOS hands each query to a thread."""
        from benchmarks.orders import STEPS, Shop

        shop = Shop(workload)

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

        self.open()
        return shop.time_threads(call, self.n)

    def build(self) -> Figures:
        """The first half of `reopen`: this process dies with ten workflows in their second step."""
        global stall
        self.open(threads=UNFINISHED + 1)
        assert sum(counter(1) for _ in range(self.n)) == self.n
        stall = threading.Barrier(UNFINISHED + 1)
        for i in range(UNFINISHED):
            with SetWorkflowID(f"unfinished-{i}"):
                DBOS.start_workflow(counter, 3)
        stall.wait()
        os._exit(0)

    def reopen(self) -> Figures:
        build = [sys.executable, __file__, "_build", str(self.n), "normal", str(self.path.parent)]
        subprocess.run(build, check=True)
        started = time.perf_counter()
        self.open()
        # Recovery goes through an internal queue polled once a second; wake it instead of waiting.
        while len(executed) < 2 * UNFINISHED:
            DBOS.wake_queue("_dbos_internal_queue")
            time.sleep(0.005)
        values = [
            DBOS.retrieve_workflow(f"unfinished-{i}").get_result(polling_interval_sec=0.002)
            for i in range(UNFINISHED)
        ]
        seconds = time.perf_counter() - started
        assert values == [3] * UNFINISHED and len(executed) == 2 * UNFINISHED
        return {"seconds": seconds, "per_second": UNFINISHED / seconds}

    async def park(self) -> Figures:
        """Async, because a sleeping sync workflow holds a thread."""
        gc.collect()
        before = memory_kb("VmRSS")
        started = time.perf_counter()
        for _ in range(self.n):
            await DBOS.start_workflow_async(sleeper)
        asleep = "SELECT count(*) FROM operation_outputs WHERE function_name = 'DBOS.sleep'"
        while self.scalar(asleep) < self.n:
            await asyncio.sleep(0.01)
        seconds = time.perf_counter() - started
        gc.collect()
        grown = memory_kb("VmRSS") - before
        assert (
            self.scalar("SELECT count(*) FROM workflow_status WHERE status = 'PENDING'") == self.n
        )
        return {"seconds": seconds, "kb_per_task": grown / self.n}

    def parked(self) -> Figures:
        self.open()
        self.loop = asyncio.new_event_loop()  # Left open: closing it would cancel the sleepers.
        return self.loop.run_until_complete(self.park())

    def startup(self) -> Figures:
        started = time.perf_counter()
        self.open()
        seconds = IMPORT_SECONDS + time.perf_counter() - started
        return {"seconds": seconds, "per_second": 1 / seconds, "import_seconds": IMPORT_SECONDS}


def main(workload: str, size: str, sync: str, folder: str) -> None:
    n, level = int(size), SYNC_LEVELS[sync]
    bench = Bench(n, sync, Path(folder).resolve())
    assert not bench.path.exists(), "DIR already holds a journal"
    bench.path.parent.mkdir(parents=True, exist_ok=True)
    workloads: dict[str, Callable[[], Figures]] = {
        "orders": lambda: bench.orders(workload),
        "steps": lambda: bench.run(counter, 1, n, n, n),
        "tasks": lambda: bench.run(counter, n, 3, 3, 3 * n),
        "fanout": lambda: bench.run(parent, 1, n, sum(range(n)), n),
        "nested": lambda: bench.run(outer, 1, n, sum(range(n)), n),
        "turns": lambda: bench.run(chat, 1, n, ("done", n), n),
        "chats": lambda: bench.run(chat, n, 5, ("done", 5), 5 * n),
        "_build": bench.build,
        "reopen": bench.reopen,
        "parked": bench.parked,
        "startup": bench.startup,
    }
    figures = workloads[workload.partition("-")[0]]()

    assert connections
    for connection in connections:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        assert connection.execute("PRAGMA synchronous").fetchone() == (level,)
    figures = {
        "seconds": figures["seconds"],
        "per_second": n / figures["seconds"],
        "peak_rss_mb": memory_kb("VmHWM") / 1024,
        "db_bytes": bench.scalar("PRAGMA page_count") * bench.scalar("PRAGMA page_size"),
    } | figures
    line = {"peer": "dbos", "workload": workload, "n": n, "sync": sync}
    print(json.dumps(line | {key: round(value, 4) for key, value in figures.items()}), flush=True)
    os._exit(0)  # Don't wait for background threads or sleeping workflows.


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
