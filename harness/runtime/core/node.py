"""One piece of unfinished work, with all that is known of it only in memory."""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Raw, Struct

from harness.define.definition import Definition
from harness.define.handle import Handle
from harness.define.signals import Family
from harness.define.values import Codec
from harness.rules.actions import Need
from harness.rules.records import Record, Space, Wait
from harness.runtime.io.output import Output

NO_KEYS: set[str] = set()  # Shared, since a set for each node slows the garbage collector.


class Attempt(Protocol):
    """Some of an author's code that is running, or about to. It is a job of the loop."""

    space: Space
    awaiting: dict[str, int]
    """How many waits it has open for each piece of work, by id."""
    idle: bool
    """Whether it counts as waiting, and not as executing."""
    is_cancelled: bool
    over: bool

    def call_off(self) -> None:
        """Stop it from beginning, if it hasn't."""

    def cancel(self) -> None:
        """Cancel what it is waiting for."""

    def time_out(self) -> None:
        """Cancel it, as an attempt that has failed."""


class Ticket(Struct, eq=False):
    """One piece of work's request to pass several gates at once. `gates` fills in the rest."""

    node: "Node"
    places: list[tuple[str, str]]
    """Which gates, each as the place of a limit and a key."""
    then: Callable[[], object]
    granted: bool = False
    returned: bool = False
    refusal: str = ""
    any_thread: bool = False  # Whether it may exceed the limit on threads, to end a cycle.
    queued_at: Any = None
    holds: list[Any] = []


class Gathering(Struct):
    """How far a wait for other work has come."""

    wait: Wait
    pending: dict[str, None]
    ended: dict[str, Record] = {}
    decided: bool = False
    surveyed: bool = False  # Whether it is known which of the work had already ended.


class Node(Struct, eq=False):
    """A record, and the `Facts` about it."""

    record: Record
    root: Record
    owner: "Node | None" = None
    caller_name: str = ""
    children: dict[str, None] | None = None
    helpers: dict[str, None] | None = None
    attempt: Attempt | None = None
    handle: Handle[Any] | None = None

    # Its code, and what that has read.
    definition: Definition | None = None
    closure: Definition | None = None  # A step's code, once its owner has given that.
    value: Any = None  # It is `Raw` if it is known to fit, and is left for the attempt to read.
    vetted: Raw | None = None  # NULL if the hooks left its arguments unchanged.
    unfit: bool = False
    awaits_code: bool = False
    restarted: bool = False
    keys: set[str] | None = None  # Each named key that it has used, if that is known.
    scratch: dict[Any, Any] | None = None
    secrets: dict[str, Raw] | None = None

    # What it holds, or waits for.
    claim: Ticket | None = None  # Until it ends: its exclusive key, and limits on unfinished work.
    slot: Ticket | None = None  # Until its code returns: its other limits.
    gathering: Gathering | None = None
    takes: Family | None = None  # For a keyed wait that code is listening to: its signals...
    answer: Codec | None = None  # ...or what its answer must fit.
    suspended: bool = False  # It waits while work that may crash the process runs alone.
    let_go: bool = False  # It is parked, and its row stands for it again.
    drain_need: Need = 0

    # Reports that are still to be stored.
    output: Output | None = None
    details: Raw | None = None
    mapped: int | None = None

    def __repr__(self) -> str:
        return f"Node({self.record.id!r})"

    @property
    def needed(self) -> Need:
        """What a drain needs it for, as the work that owns it or waits for it."""
        need, node = self.drain_need, self
        while need < 2:
            if node.record.replay == "unsafe":
                return 2
            need = max(need, node.drain_need, 1 if node.attempt else 0)
            if node.owner is None:
                break
            node = node.owner
        return need

    @property
    def queued(self) -> Ticket | None:
        """Its ticket that waits at a gate, if it has one."""
        if self.claim is not None and not self.claim.granted:
            return self.claim
        return self.slot if self.slot is not None and not self.slot.granted else None

    @property
    def may_want_slot(self) -> bool:
        """Work that is stopping queues only for its `reconcile`, or its handler after a retry."""
        record = self.record
        return not record.stopping or record.doubt is not None or record.awaits_key

    def rank(self) -> tuple[int, int]:
        """Its place in any queue: by priority, and then oldest first."""
        return -self.record.priority, self.record.seq
