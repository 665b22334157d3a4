"""Unfinished work in memory, and the one way in which its records change."""

from collections import deque
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from msgspec.structs import force_setattr

from harness.define.definition import Definition
from harness.define.handle import Handle
from harness.journal import Store
from harness.rules import keys
from harness.rules.records import EventKind, Record
from harness.runtime.io.writer import Writer

if TYPE_CHECKING:
    from harness.define.values import Codec
    from harness.runtime.context import Running
    from harness.runtime.gates import Ticket
    from harness.runtime.inheritance import Inheritance
    from harness.runtime.output import Output
    from harness.runtime.waits import Gathering

_PARKED_KEPT = 256


class Node:
    """A record, with all that is known of it only in memory. Defaults live on the class."""

    owner: "Node | None" = None
    caller_name = ""
    children: dict[str, None] | None = None  # The unfinished work that it owns...
    helpers: dict[str, None] | None = None  # ...and that its abort handler does.
    keys: set[str] | None = None  # Each named key that it has used, if that is known.
    run: "Running | None" = None
    definition: Definition | None = None
    value: Any = None  # Its fields or arguments, as `definition` reads them.
    vetted: Raw | None = None  # What the hooks made of its arguments: NULL if they are unchanged.
    restarted = False
    unjudged = False  # It was recovered without its code, which may since have become unsafe.
    conflict = False
    claim: "Ticket | None" = None  # For its exclusive key.
    slot: "Ticket | None" = None  # For its limits.
    gathering: "Gathering | None" = None
    handle: Handle[Any] | None = None
    output: "Output | None" = None
    details: Raw | None = None  # A report that is still to be stored.
    scratch: dict[Any, Any] | None = None
    receivers: "dict[Node, None] | None" = None  # Its `ctx.receive`s that code is waiting on.
    codec: "Codec | None" = None  # What a wait's signal or answer must fit.
    secrets: dict[str, Raw] | None = None
    inheritance: "Inheritance | None" = None

    def __init__(self, record: Record, root: Record) -> None:
        self.record = record
        self.root = root


class Table:
    """Has every record that is unfinished or not yet durable, except for some parked tasks."""

    def __init__(self, store: Store, writer: Writer) -> None:
        self._store, self._writer = store, writer
        self.nodes: dict[str, Node] = {}
        self._parked: deque[Node] = deque()
        self._evicting = False

    def record(self, id: str) -> Record | None:
        """The latest record with this stored id, durable or not."""
        node = self.nodes.get(id)
        return self._store.record(id) if node is None else node.record

    def records(self, ids: list[str]) -> dict[str, Record]:
        """The latest records of those of these ids that have one."""
        found = self._store.records_by_id([id for id in ids if id not in self.nodes])
        return found | {id: self.nodes[id].record for id in ids if id in self.nodes}

    def resolve(self, target: str | Handle[Any]) -> Record | None:
        """The record that a host means: by a handle, the id it gave, or a stored id."""
        if isinstance(target, Handle):
            return self.record(target.id)
        given = self.record(keys.checked(target, "an id", 2**31))
        stored = self.record(target) if keys.may_be_stored_form(target) else None
        return keys.either(target, given, stored)

    def live(self, id: str) -> Node | None:
        """The node of unfinished work, read back if it had been let go."""
        record = self.record(id)
        return None if record is None or record.ended_ms is not None else self.node_of(record)

    def node_of(self, record: Record) -> Node:
        """The node of an unfinished record."""
        node = self.nodes.get(record.id)
        if node is None:
            node = self.nodes[record.id] = Node(record, record)
            if (parent := record.parent) is not None:
                above = self.nodes.get(parent)
                node.root = above.root if above else self._store.record(record.root) or record
                node.caller_name = (self.record(parent) or record).name
                if above is not None and not record.background:
                    self._attach(node, above)
        return node

    def add(self, record: Record, parent: Node | None) -> Node:
        """Store a new record, whose `seq` is the writer's next."""
        id = record.id
        self._writer.event(id, "started", record.name, 0)
        self._writer.batch.inserted[id] = record
        node = self.nodes[id] = Node(record, record if parent is None else parent.root)
        node.keys = set()
        if parent is not None:
            node.caller_name = parent.record.name
            if not record.background:
                self._attach(node, parent)
        return node

    def _attach(self, node: Node, owner: Node) -> None:
        node.owner = owner
        if node.record.space == "abort":
            owner.helpers = siblings = owner.helpers or {}
        else:
            owner.children = siblings = owner.children or {}
        siblings[node.record.id] = None

    def save(
        self, node: Node, record: Record, kind: EventKind | None = None, detail: str = ""
    ) -> None:
        """Store a changed record, which no one else has seen yet, and an event that says why."""
        writer, id = self._writer, record.id
        if kind is not None:
            force_setattr(record, "last_event", writer.event(id, kind, detail, record.last_event))
        batch = writer.batch if writer.dirty else writer.touch()
        node.record = (batch.inserted if id in batch.inserted else batch.updated)[id] = record

    def is_new(self, node: Node) -> bool:
        """Whether nothing about it has been written yet."""
        return node.record.id in self._writer.batch.inserted

    def park(self, node: Node) -> None:
        """Note a task that only waits. Once there are many, the oldest are just rows."""
        self._parked.append(node)
        if len(self._parked) > _PARKED_KEPT and not self._evicting:
            self._evicting = True
            self._writer.touch()
            self._writer.after(self._evict)

    def _evict(self) -> None:
        self._evicting = False
        batch = self._writer.batch
        for _ in range(len(self._parked) - _PARKED_KEPT // 2):
            node = self._parked.popleft()
            record = node.record
            if record.id in batch.updated or record.id in batch.inserted:
                self._parked.append(node)
            elif (
                record.wait is not None
                and record.replay != "unsafe"
                and not (node.children or node.claim or node.gathering or record.blocked)
                and self.nodes.get(record.id) is node
            ):
                del self.nodes[record.id]
