"""LangGraph's driver. Usage: python -m benchmarks.peers.langgraph_peer WORKLOAD N SYNC DIR"""

import gc
import json
import operator
import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, TypedDict

os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"

_import_started = time.perf_counter()
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage  # noqa: E402
from langgraph.channels import DeltaChannel  # noqa: E402
from langgraph.checkpoint.sqlite import SqliteSaver  # noqa: E402
from langgraph.func import entrypoint, task  # noqa: E402
from langgraph.graph import END, START, StateGraph  # noqa: E402
from langgraph.types import Command, Send, interrupt  # noqa: E402

IMPORT_SECONDS = time.perf_counter() - _import_started

SYNC_LEVELS = {"normal": 1, "full": 2}
PAYLOAD = "x" * 200
UNFINISHED = 10
THREADS = 4

Figures = dict[str, float]
Graph = Any  # A compiled graph or an entrypoint.

executed: list[None] = []  # One item per step, child or tool body run by this process.
stall: threading.Barrier | None = None  # When set, second steps meet here and never return.


def append(messages: list[AnyMessage], writes: Sequence[list[AnyMessage]]) -> list[AnyMessage]:
    return messages + [message for write in writes for message in write]


class Count(TypedDict):
    count: int
    steps: int


class Fanout(TypedDict):
    n: int
    total: Annotated[int, operator.add]


class Sale(TypedDict):
    order: Any


class Chat(TypedDict):
    messages: Annotated[list[AnyMessage], DeltaChannel(append)]
    turns: int


def counter(saver: SqliteSaver) -> Graph:
    def increment(state: Count) -> dict[str, int]:
        if stall and state["count"] == 1:
            stall.wait()
            threading.Event().wait()
        executed.append(None)
        return {"count": state["count"] + 1}

    graph = StateGraph(Count).add_node(increment).add_edge(START, "increment")
    graph.add_conditional_edges(
        "increment", lambda s: END if s["count"] == s["steps"] else "increment"
    )
    return graph.compile(checkpointer=saver)


def parent(saver: SqliteSaver) -> Graph:
    def child(i: int) -> dict[str, int]:
        executed.append(None)
        return {"total": i}

    graph = StateGraph(Fanout).add_node(child)
    graph.add_conditional_edges(START, lambda s: [Send("child", i) for i in range(s["n"])])
    return graph.compile(checkpointer=saver)


def outer(saver: SqliteSaver) -> Graph:
    @task
    def echo(i: int) -> int:
        executed.append(None)
        return i

    @entrypoint(checkpointer=saver)
    def run(n: int) -> int:
        return sum(echo(i).result() for i in range(n))

    return run


def chat(saver: SqliteSaver) -> Graph:
    def model(state: Chat) -> dict[str, list[AnyMessage]]:
        i = len(state["messages"]) // 2
        if i == state["turns"]:
            return {"messages": [AIMessage("done")]}
        call = {"id": str(i), "name": "lookup", "args": {"i": i}}
        return {"messages": [AIMessage("", tool_calls=[call])]}

    def lookup(state: Chat) -> dict[str, list[AnyMessage]]:
        executed.append(None)
        reply = state["messages"][-1]
        assert isinstance(reply, AIMessage)
        return {"messages": [ToolMessage(PAYLOAD, tool_call_id=reply.tool_calls[0]["id"])]}

    graph = StateGraph(Chat).add_node(model).add_node(lookup)
    graph.add_edge(START, "model").add_edge("lookup", "model")
    graph.add_conditional_edges(
        "model", lambda s: "lookup" if s["messages"][-1].tool_calls else END
    )
    return graph.compile(checkpointer=saver)


def waiter(saver: SqliteSaver) -> Graph:
    @entrypoint(checkpointer=saver)
    def run(i: int) -> int:
        return i + int(interrupt("waiting"))

    return run


def config(thread: int | str) -> dict[str, Any]:
    return {"configurable": {"thread_id": str(thread)}, "recursion_limit": 10**9}


def invoke(graph: Graph, thread: int | str, value: Any) -> Any:
    return graph.invoke(value, config(thread), durability="sync")


def invoke_all(graph: Graph, values: list[Any], first_thread: int = 0) -> list[Any]:
    threads = range(first_thread, first_thread + len(values))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda thread, value: invoke(graph, thread, value), threads, values))


def memory_kb(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


class Bench:
    def __init__(self, n: int, sync: str, folder: Path) -> None:
        self.n, self.sync, self.path = n, sync, folder / "journal.sqlite"

    def open(self, define: Callable[[SqliteSaver], Graph]) -> Graph:
        self.saver = SqliteSaver(sqlite3.connect(self.path, check_same_thread=False))
        self.saver.setup()  # Turns WAL mode on.
        self.saver.conn.execute(f"PRAGMA synchronous = {self.sync}")
        return define(self.saver)

    def pragma(self, name: str) -> Any:
        return self.saver.conn.execute(f"PRAGMA {name}").fetchone()[0]

    def run(
        self, define: Callable[[SqliteSaver], Graph], values: list[Any], expected: Any, bodies: int
    ) -> Figures:
        graph = self.open(define)
        started = time.perf_counter()
        results = invoke_all(graph, values)
        seconds = time.perf_counter() - started
        assert results == [expected] * len(values) and len(executed) == bodies
        return {"seconds": seconds}

    def count(self, copies: int, steps: int) -> Figures:
        values = [Count(count=0, steps=steps) for _ in range(copies)]
        return self.run(counter, values, Count(count=steps, steps=steps), copies * steps)

    def chats(self, copies: int, turns: int) -> Figures:
        graph = self.open(chat)
        values = [Chat(messages=[HumanMessage("go")], turns=turns) for _ in range(copies)]
        started = time.perf_counter()
        invoke_all(graph, values)
        seconds = time.perf_counter() - started
        for thread in range(copies):
            stored = graph.get_state(config(thread)).values["messages"]
            assert [message.content for message in stored] == ["go", *["", PAYLOAD] * turns, "done"]
        assert len(executed) == copies * turns
        return {"seconds": seconds}

    def orders(self, workload: str) -> Figures:
        from benchmarks.orders import STEPS, Shop

        shop = Shop(workload)

        def step(note: str) -> Callable[[Sale], Sale]:
            return lambda sale: Sale(order=shop.stamp(sale["order"], note))

        chain = StateGraph(Sale).add_sequence([(note, step(note)) for note in STEPS])
        graph = self.open(chain.add_edge(START, STEPS[0]).compile)
        return shop.time_threads(
            lambda order: invoke(graph, order.id, Sale(order=order))["order"], self.n
        )

    def build(self) -> Figures:
        """The first half of `reopen`: this process dies with ten runs in their second step."""
        global stall
        graph = self.open(counter)
        assert (
            sum(invoke(graph, i, Count(count=0, steps=1))["count"] for i in range(self.n)) == self.n
        )
        stall = threading.Barrier(UNFINISHED + 1)
        for i in range(UNFINISHED):
            threading.Thread(
                target=invoke, args=(graph, self.n + i, Count(count=0, steps=3))
            ).start()
        stall.wait()
        os._exit(0)

    def reopen(self) -> Figures:
        build = [sys.executable, __file__, "_build", str(self.n), "normal", str(self.path.parent)]
        subprocess.run(build, check=True)
        started = time.perf_counter()
        results = invoke_all(self.open(counter), [None] * UNFINISHED, first_thread=self.n)
        seconds = time.perf_counter() - started
        assert results == [Count(count=3, steps=3)] * UNFINISHED and len(executed) == 2 * UNFINISHED
        return {"seconds": seconds, "per_second": UNFINISHED / seconds}

    def parked(self) -> Figures:
        graph = self.open(waiter)
        gc.collect()
        before = memory_kb("VmRSS")
        started = time.perf_counter()
        assert all("__interrupt__" in invoke(graph, i, i) for i in range(self.n))
        seconds = time.perf_counter() - started
        gc.collect()
        grown = memory_kb("VmRSS") - before
        assert invoke(graph, self.n - 1, Command(resume=1)) == self.n
        return {"seconds": seconds, "kb_per_task": grown / self.n}

    def startup(self) -> Figures:
        started = time.perf_counter()
        self.open(counter)
        seconds = IMPORT_SECONDS + time.perf_counter() - started
        return {"seconds": seconds, "per_second": 1 / seconds, "import_seconds": IMPORT_SECONDS}


def main(workload: str, size: str, sync: str, folder: str) -> None:
    n, level = int(size), SYNC_LEVELS[sync]
    bench = Bench(n, sync, Path(folder).resolve())
    assert not bench.path.exists(), "DIR already holds a journal"
    bench.path.parent.mkdir(parents=True, exist_ok=True)
    workloads: dict[str, Callable[[], Figures]] = {
        "orders": lambda: bench.orders(workload),
        "steps": lambda: bench.count(1, n),
        "tasks": lambda: bench.count(n, 3),
        "fanout": lambda: bench.run(parent, [{"n": n}], Fanout(n=n, total=sum(range(n))), n),
        "nested": lambda: bench.run(outer, [n], sum(range(n)), n),
        "turns": lambda: bench.chats(1, n),
        "chats": lambda: bench.chats(n, 5),
        "_build": bench.build,
        "reopen": bench.reopen,
        "parked": bench.parked,
        "startup": bench.startup,
    }
    figures = workloads[workload.partition("-")[0]]()

    assert (bench.pragma("journal_mode"), bench.pragma("synchronous")) == ("wal", level)
    figures = {
        "seconds": figures["seconds"],
        "per_second": n / figures["seconds"],
        "peak_rss_mb": memory_kb("VmHWM") / 1024,
        "db_bytes": bench.pragma("page_count") * bench.pragma("page_size"),
    } | figures
    line = {"peer": "langgraph", "workload": workload, "n": n, "sync": sync}
    print(json.dumps(line | {key: round(value, 4) for key, value in figures.items()}))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
