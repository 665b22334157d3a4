"""Unfinished work in memory, and the one way in which a record is stored."""

import functools
from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any

from msgspec.structs import force_setattr

from harness.define.errors import HarnessError
from harness.define.handle import Handle
from harness.journal import Store
from harness.rules import keys, transitions
from harness.rules.records import Blocker, EventKind, Record
from harness.runtime.core.node import NO_KEYS, Node
from harness.runtime.io.writer import Writer

_PARKED_KEPT = 256


class Table:
    """Has every record that is unfinished or not yet durable, except for some parked tasks."""

    def __init__(self, store: Store, writer: Writer) -> None:
        self._store, self._writer = store, writer
        self.nodes: dict[str, Node] = {}
        self._parked: deque[Node] = deque()
        self._evicting = False
        self.promised: Container[str] = ()
        """The ids that a large start has yet to come to. `keep_promise` starts one early."""
        self.keep_promise: Callable[[str], object] = lambda id: None
        self.on_let_go: Callable[[str], None] = lambda name: None

    def record(self, id: str) -> Record | None:
        """The latest record with this stored id, durable or not."""
        if id in self.promised:
            self.keep_promise(id)
        node = self.nodes.get(id)
        return self._store.record(id) if node is None else node.record

    def existing(self, id: str) -> Record:
        """As `record`, for an id that a handle holds."""
        if (record := self.record(id)) is None:
            raise HarnessError(f"there is no {id} in this journal: it is another's, or was pruned")
        return record

    def records(self, ids: Sequence[str]) -> dict[str, Record]:
        """The latest records of those of these ids that have one."""
        for id in filter(self.promised.__contains__, ids) if self.promised else ():
            self.keep_promise(id)
        found = self._store.records_by_id([id for id in ids if id not in self.nodes])
        return found | {id: self.nodes[id].record for id in ids if id in self.nodes}

    def below(self, id: str) -> list[Record]:
        """The latest records of all that some work started, oldest first."""
        found = {record.id: record for record in self._store.below(id)}
        prefix, batches = id + "/", self._writer.unsaved
        # Only these can be missing from the store. To look at every node would cost the square.
        new = [each for batch in batches for each in batch.inserted if each.startswith(prefix)]
        found |= {each: self.nodes[each].record for each in (*found, *new) if each in self.nodes}
        return sorted(found.values(), key=lambda record: record.seq)

    def resolve(self, target: str | Handle[Any]) -> Record | None:
        """The record that a host means: by a handle, the id it gave, or a stored id."""
        if isinstance(target, Handle):
            return self.record(target.id)
        keys.checked(target, "an id", 2**31)
        return keys.either(target, *map(self.record, keys.meanings(target)))

    def live(self, id: str) -> Node | None:
        """The node of unfinished work, read back if it had been let go."""
        record = self.record(id)
        return None if record is None or record.ended_ms is not None else self.node_of(record)

    def all_live(self, ids: Sequence[str]) -> list[Node]:
        """As `live`, with one query for all."""
        found = self.records(ids)
        records = (found[id] for id in ids if id in found)
        return [self.node_of(record) for record in records if record.ended_ms is None]

    def node_of(self, record: Record) -> Node:
        """The node of an unfinished record."""
        return self.nodes.get(record.id) or self._adopt(record)

    def _adopt(self, record: Record) -> Node:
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
        node.keys = NO_KEYS
        if parent is not None:
            node.caller_name = parent.record.name
            if not record.background:
                self._attach(node, parent)
        return node

    def revive(self, record: Record, detail: str = "") -> Node:
        """Store a record that had ended, and is unfinished again."""
        node = self._adopt(record)
        self.save(node, record, "reopened", detail)
        return node

    def _attach(self, node: Node, owner: Node) -> None:
        node.owner = owner
        if node.record.is_cleanup:
            owner.helpers = siblings = owner.helpers or {}
        else:
            owner.children = siblings = owner.children or {}
        siblings[node.record.id] = None

    def save(
        self, node: Node, record: Record, kind: EventKind | None = None, detail: str = ""
    ) -> None:
        """Store a record that `rules` has just made, and an event that says why."""
        writer, id = self._writer, record.id
        if kind is not None:
            force_setattr(record, "last_event", writer.event(id, kind, detail, record.last_event))
        batch = writer.batch if writer.dirty else writer.touch()
        node.record = (batch.inserted if id in batch.inserted else batch.updated)[id] = record

    def amend(self, record: Record, kind: EventKind | None = None, detail: str = "") -> None:
        """As `save`, for a record that may have ended."""
        if record.ended_ms is None:
            self.save(self.node_of(record), record, kind, detail)
            return
        node = self.nodes[record.id] = Node(record, record)
        self.save(node, record, kind, detail)
        self._writer.after(functools.partial(self.drop, node))

    def drop(self, node: Node) -> None:
        """Forget work whose end is durable, unless it has been changed or reopened since."""
        if self.nodes.get(node.record.id) is node:
            del self.nodes[node.record.id]

    def block(self, node: Node, blocker: Blocker, why: str) -> None:
        """Store what keeps some work from going on, unless that is known."""
        if node.record.blocked != why:
            self.save(node, transitions.block(node.record, blocker, why), "blocked", why)

    def unblock(self, node: Node, blocker: Blocker) -> None:
        """Store that this no longer keeps some work from going on, if it did."""
        if node.record.blocked_by == blocker:
            self.save(node, transitions.unblock(node.record), "blocked", "")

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
            elif record.only_waits and not (node.children or node.helpers or node.attempt):
                self.drop(node)
                node.let_go = True
                self.on_let_go(record.name)
