"""The workloads, their sizes and their targets."""

from dataclasses import dataclass

PYTHON_PEERS = ("restate", "dbos", "langgraph")
ALL_PEERS = (*PYTHON_PEERS, "pi-durable")
CLIENTS = ("connect_async", "connect")
SHARE_OF_SQLITE = 0.9  # This also meets the target of `steps`.


@dataclass(frozen=True)
class Workload:
    """One race. `targets` has each of Harness's drivers, with the ratio that it should reach."""

    name: str
    n: int
    targets: dict[str, float | None]
    sync: str = "full"
    peers: tuple[str, ...] = ALL_PEERS
    slow: tuple[str, ...] = ()
    """Peers that are first tried at a tenth of the size. It changes no ratio."""
    figure: str = "per_second"
    """What its table shows: that, "seconds" or "kb_per_task"."""
    wants_lower_p99: bool = False


def _orders(shape: str, n_alone: int, n_together: int, peers: tuple[str, ...]) -> list[Workload]:
    return [
        Workload(f"orders-{shape}-64", n_together, {"harness": 2}, peers=peers, slow=_THREADED),
        Workload(f"orders-{shape}-1", n_alone, {"harness": 2}, peers=peers),
    ]


_THREADED = ("dbos", "langgraph")
_BY_CLIENTS = dict.fromkeys(CLIENTS, 2)
_NESTED = {"harness": 4, "asyncio": None, "default tools": 2}
WORKLOADS = [
    Workload(
        "orders-64", 2000, {"harness": 2, **_BY_CLIENTS}, slow=_THREADED, wants_lower_p99=True
    ),
    Workload("orders-1", 300, {"harness": 3, **_BY_CLIENTS}),
    *_orders("def", 150, 1000, PYTHON_PEERS),
    *_orders("dataclass", 150, 1000, PYTHON_PEERS),
    *_orders("struct", 150, 1000, ("restate", "dbos")),  # LangGraph can't store a Struct.
    *_orders("100kb", 40, 128, ALL_PEERS),
    Workload("steps", 4000, {"harness": 2.4, "sqlite": None}, slow=PYTHON_PEERS),
    Workload("tasks", 2000, {"harness": 12, "asyncio": None}, slow=_THREADED),
    Workload("fanout", 2000, {"harness": 12}, slow=("dbos",)),
    Workload("nested", 1000, _NESTED, slow=("dbos", "pi-durable")),
    Workload("turns", 200, {"harness": 8}),
    Workload("chats", 200, {"harness": 15}, slow=(*_THREADED, "pi-durable")),
    Workload("nested", 1000, {"harness": 10}, "normal", slow=("dbos", "pi-durable")),
    Workload("turns", 200, {"harness": 10}, "normal"),
    Workload("reopen", 200, {"harness": 2}, figure="seconds"),
    Workload("startup", 1, {"harness": 2}, peers=PYTHON_PEERS, figure="seconds"),
    # Restate's memory is that of its storage engine's caches.
    Workload("parked", 2000, {"harness": None}, peers=ALL_PEERS[1:], figure="kb_per_task"),
]


def workload(name: str, sync: str = "full") -> Workload:
    """The race with this name."""
    return next(each for each in WORKLOADS if (each.name, each.sync) == (name, sync))
