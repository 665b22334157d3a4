"""The workloads, their sizes and their targets."""

from dataclasses import dataclass

PI_FIRST = ("pi-durable", "langgraph", "dbos")
GRAPH_FIRST = ("langgraph", "dbos", "pi-durable")
DBOS_FIRST = ("dbos", "langgraph", "pi-durable")
BRIDGES = ("aio", "blocking")
SHARE_OF_SQLITE = 0.85  # At sync="full", this also meets the target of `steps`.


@dataclass(frozen=True)
class Workload:
    """A row of the table. `targets` has the ratio to reach at each sync level that is run."""

    name: str
    n: int
    targets: dict[str, float | None]
    # The likely winner goes first, so that the others can be cut short. It changes no figure.
    order: tuple[str, ...] = PI_FIRST
    beside: tuple[str, ...] = ()
    # Whether a run is mostly the timed work, so that a long run proves a peer slow.
    is_rate: bool = True
    repeats_max: int | None = None


WORKLOADS = {
    "steps": Workload("steps", 5000, {"full": 2, "normal": 5}, beside=("sqlite",)),
    "tasks": Workload("tasks", 2000, {"full": 8, "normal": 8}, beside=BRIDGES),
    "fanout": Workload("fanout", 2000, {"full": 4, "normal": 5}),
    "nested": Workload("nested", 1000, {"full": 3, "normal": 8}, GRAPH_FIRST, beside=BRIDGES),
    "turns": Workload("turns", 200, {"full": 4, "normal": 8}, GRAPH_FIRST),
    "turns-long": Workload("turns", 2000, {"full": 4, "normal": 8}, DBOS_FIRST),
    "chats": Workload("chats", 200, {"full": 10, "normal": 10}, GRAPH_FIRST),
    "reopen": Workload("reopen", 500, {"full": 2}, is_rate=False),
    "startup": Workload("startup", 1, {"full": 2}, is_rate=False),
    "parked": Workload("parked", 5000, {"full": None}, is_rate=False, repeats_max=1),
}
