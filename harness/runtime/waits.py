"""Waiting for other work to end: in running code, in the host, or parked by `Join`."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import attrs

from harness.define.errors import BadValue, HarnessError, KeyConflict
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.rules import transitions
from harness.rules.records import Joining, Record
from harness.runtime.io.loop import Flag, protected
from harness.runtime.table import Node

if TYPE_CHECKING:
    from harness.runtime.context import Running
    from harness.runtime.scheduler import Scheduler

current: ContextVar["Running | None"] = ContextVar("current", default=None)


@attrs.define(eq=False)
class _Waiter:
    flag: Flag
    run: "Running | None"
    record: Record | None = None


@attrs.define
class Gathering:
    """How far a `Join` has come."""

    wait: Joining
    pending: dict[str, None] = attrs.field(factory=dict)
    ended: dict[str, Record] = attrs.field(factory=dict)
    decided: bool = False


@protected
class Waits:
    """It is the `Host` of every handle."""

    def __init__(self, k: "Scheduler") -> None:
        self._k = k
        self._waiters: dict[str, dict[_Waiter, None]] = {}
        self._joiners: dict[str, list[Node]] = {}

    async def outcome_of(self, handle: Handle[Any]) -> Outcome[Any]:
        """What `handle.outcome()` gives."""
        return self.read(await self.end_of(handle), handle)

    async def abort_id(self, id: str) -> bool:
        """What `handle.abort()` gives."""
        self._k.check_open()
        return await self._k.acknowledged(self._k.request_abort(self._k.table.record(id)))

    def idempotency_key_of(self, id: str) -> str:
        """What `handle.idempotency_key` is."""
        record = self._existing(id)
        return record.idempotency_key(self._existing(record.root))

    def read(self, record: Record, handle: Handle[Any] | None = None) -> Outcome[Any]:
        """The outcome of ended work, with its value as today's code declares it."""
        definition = (handle and handle.definition) or self._k.registry.definitions.get(record.name)
        if record.ending and record.ending.code and (run := current.get()):
            run.failures_seen += 1
        try:
            return transitions.outcome_of(record, definition, self)
        except BadValue as error:
            raise KeyConflict(
                f"what {record.id} returned no longer fits {error}: restore its type"
            ) from None

    async def end_of(self, handle: Handle[Any], checked: "Running | None" = None) -> Record:
        """The last record of some work, once that is durable. `checked` has passed `check_wait`."""
        k, id, run = self._k, handle.id, current.get()
        if run is not None and run is not checked and not run.check_wait(k):
            run = None
        if (record := handle.ended) is not None:
            return record  # type: ignore[no-any-return]
        k.check_alive()
        node = k.table.nodes.get(id)
        if node is None and (record := self._existing(id)).ended_ms is not None:
            return record
        if (
            run
            and node
            and (node is run.node or node.gathering or (node.run and node.run.awaiting))
        ):
            self.refuse_cycle(run.node, [id])
        waiter = _Waiter(k.loop.flag(), run)
        self._waiters.setdefault(id, {})[waiter] = None
        if run is not None:
            failures_before = run.failures_seen
            run.park(id)
        try:
            await waiter.flag.wait()
        except BaseException:
            if waiter.record is None:
                del self._waiters[id][waiter]
                if not self._waiters[id]:
                    del self._waiters[id]
                if run is not None:
                    run.unpark(id)
            if run is not None:
                run.wait_was_cancelled(failures_before)
            raise
        if waiter.record is None:
            k.check_alive()
            raise HarnessError(f"the harness was closed while waiting for {id}")
        if run is not None and run.lacks_slot:
            await run.regain_slot()
        return waiter.record

    def publish(self, node: Node) -> None:
        """Tell the waiters of work whose end is now durable."""
        record = node.record
        del self._k.table.nodes[record.id]
        if node.handle is not None:
            node.handle.ended = record
        for waiter in self._waiters.pop(record.id, ()):
            waiter.record = record
            if waiter.run is not None:
                waiter.run.unpark(record.id)
            self._k.loop.wake(waiter.flag)

    def release(self) -> None:
        """At the close, end every wait with an error."""
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.flag.set()

    def is_awaited_by_code(self, id: str) -> bool:
        """Whether running code waits for this work."""
        return any(waiter.run is not None for waiter in self._waiters.get(id, ()))

    def refuse_cycle(self, node: Node, ids: Iterable[str]) -> None:
        """Raise if any of this work is itself waiting, at some remove, for `node`."""
        me, nodes = node.record.id, self._k.table.nodes
        came_from = dict.fromkeys(ids, me)
        stack = list(came_from)
        while stack and me not in came_from:
            if (other := nodes.get(id := stack.pop())) is not None:
                awaited = [*other.run.awaiting] if other.run else []
                if other.gathering and other.gathering.wait.policy != "any":
                    awaited += other.gathering.pending
                stack += (each for each in awaited if each not in came_from)
                came_from |= {each: id for each in awaited if each not in came_from}
        if me in came_from:
            path = [me, came_from[me]]
            while path[-1] != me:
                path.append(came_from[path[-1]])
            cycle = " waits for ".join(reversed(path))
            raise HarnessError(f"this wait would never end: {cycle}. Use a signal for one of them")

    def gather(self, node: Node, wait: Joining) -> Gathering:
        """Begin to follow the work that a parked task has joined."""
        gathering = node.gathering = Gathering(wait, dict.fromkeys(wait.ids))
        ended = []
        for id in gathering.pending:
            record = self._k.table.record(id)
            if record is not None and record.ended_ms is None:
                self._joiners.setdefault(id, []).append(node)
            else:
                ended.append((id, record))
        for id, record in ended:
            self._arrive(gathering, id, record)
        return gathering

    def tell_joiners(self, record: Record) -> None:
        """Pass on the end of some work. What follows from it goes into the same commit."""
        for node in self._joiners.pop(record.id, ()):
            if (gathering := node.gathering) and record.id in gathering.pending:
                self._arrive(gathering, record.id, record)
                if not gathering.pending:
                    self._k.advance(node)

    def _arrive(self, gathering: Gathering, id: str, record: Record | None) -> None:
        del gathering.pending[id]
        if record is None:
            return
        gathering.ended[id] = record
        policy = gathering.wait.policy
        if policy == "all" or gathering.decided:
            return
        if (record.status == "completed") == (policy == "any"):
            gathering.decided = True
            for other in list(gathering.pending):
                if node := self._k.table.live(other):
                    self._k.abort(node, "leftover" if policy == "any" else "failed")

    def joined(self, node: Node, ids: list[str]) -> list[Outcome[Any]]:
        """What the phase after a `Join` is given."""
        ended = node.gathering.ended if node.gathering else {}
        node.gathering = None
        return [self.read(ended.get(id) or self._existing(id)) for id in ids]

    def _existing(self, id: str) -> Record:
        record = self._k.table.record(id)
        if record is None:
            raise HarnessError(f"there is no {id} in this journal: it is another's, or was pruned")
        return record
