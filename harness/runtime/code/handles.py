"""What stands behind every `Handle`: waiting for work to end, and reading what came of it."""

from collections.abc import Awaitable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from harness.define.definition import Definition
from harness.define.errors import BadValue, HarnessError, KeyConflict
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.registry import Registry
from harness.journal import Wanted
from harness.rules import loading, transitions
from harness.rules.records import Record, Space
from harness.runtime.code.elsewhere import Elsewhere
from harness.runtime.core.endings import Endings
from harness.runtime.core.life import Life
from harness.runtime.core.node import Node
from harness.runtime.core.table import Table
from harness.runtime.core.waiters import Waiter, Waiters
from harness.runtime.io import slices
from harness.runtime.io.loop import Loop, protected
from harness.runtime.io.writer import Barrier, Writer

T = TypeVar("T")


class Waiting(Protocol):
    """What a handle tells the code that uses it."""

    node: Node
    space: Space
    to_lose: list[str] | None
    waits_ended: int
    last_failure: tuple[int, str]

    @property
    def is_rerun(self) -> bool: ...
    def check_wait(self, handles: "Handles") -> bool: ...
    def begin_wait(self, id: str) -> None: ...
    def end_wait(self, id: str) -> None: ...
    def wait_ended(self) -> None: ...
    def wait_was_cancelled(self, id: str, ended_before: int) -> None: ...
    async def take_turn(self, end_seq: int, at_hand: bool) -> None: ...
    async def lose(self, id: str) -> None: ...
    def mismatch(self, error: KeyConflict, by_model: bool) -> KeyConflict: ...


current: ContextVar[Waiting | None] = ContextVar("current", default=None)


@protected
class Handles:
    """It is the `Host` of every handle."""

    def __init__(
        self,
        loop: Loop,
        life: Life,
        writer: Writer,
        barrier: Barrier,
        registry: Registry,
        table: Table,
        endings: Endings,
        waiters: Waiters,
        elsewhere: Elsewhere,
    ) -> None:
        self._loop, self._life, self._writer, self._barrier = loop, life, writer, barrier
        self._registry, self._table = registry, table
        self._endings, self._waiters, self.elsewhere = endings, waiters, elsewhere
        self.readying: set[object] = set()  # The tasks of lifespans that have yet to yield.
        self._at_hand = slices.Count()  # Of the ends that needed no wait.

    def handle_for(self, id: str) -> Handle[Any]:
        """The handle that a stored value holds."""
        return Handle(id, self)

    async def outcome_of(self, handle: Handle[Any]) -> Outcome[Any]:
        """What `handle.outcome()` gives."""
        return self.read(await self.end_of(handle), handle)

    async def abort_id(self, id: str) -> bool:
        """What `handle.abort()` gives."""
        self._life.check_open()
        if not self.elsewhere.partition.has(id):
            return await self.elsewhere.abort(Handle(id, self))
        if (reads := self.elsewhere.reads).remote:
            await reads.fetch(Wanted(below=[id]))
            self._life.check_open()
        aborted = self._endings.request_abort(record := self._table.record(id))
        if record is not None and not aborted and record.status != "completed":
            self.hear(record)
        await self._barrier.durable()
        return aborted

    async def state_of(self, handle: Handle[Any]) -> Any:
        """What `handle.state()` gives."""
        self._life.check_alive()
        record = await self.elsewhere.find(handle.id) or self._table.existing(handle.id)
        await self._barrier.durable()
        definition = handle.definition or self._definition_of(record)
        return loading.fields_of(record, definition, self)

    def _definition_of(self, record: Record) -> Definition | None:
        return loading.definition_of(record, self._registry.definitions)

    def idempotency_key_of(self, id: str) -> str:
        """What `handle.idempotency_key` is."""
        record = self.elsewhere.existing(id)
        return record.idempotency_key(self.elsewhere.existing(record.root))

    def read(self, record: Record, handle: Handle[Any] | None = None) -> Outcome[Any]:
        """The outcome of work that is over, with its value as today's code declares it."""
        definition = (handle and handle.definition) or self._definition_of(record)
        codec, code = loading.result_codec(record, definition), current.get()
        ending = record.ending or transitions.final_ending(record)
        try:
            if code is None:
                return loading.outcome_of(record, ending, codec, self)
            if ending.code is not None:
                code.last_failure = code.waits_ended, record.id
                self.hear(record)
            whole = record.seq <= self._writer.deploy_seq
            whole = whole or not self.elsewhere.partition.has(record.id)  # Another worker's code.
            return loading.outcome_of(
                record, ending, codec, self, whole=whole, as_it_ended=code.space == "body"
            )
        except BadValue as error:
            unfit = loading.unfit_result(record, error)
            raise (unfit if code is None else code.mismatch(unfit, record.by_model)) from None

    def hear(self, child: Record) -> None:
        """Note on its owner that code has learnt of the failure of some work."""
        owner = self._table.nodes.get(child.owner or "")
        if owner is None or owner.record.stopping or not child.has_code or child.space != "body":
            return
        if child.owner_visit == owner.record.visit and not self._life.is_over:
            heard = transitions.hear(owner.record, child.id)
            if heard is not owner.record:
                self._table.save(owner, heard)

    async def end_of(self, handle: Handle[Any], checked: Waiting | None = None) -> Record:
        """The last record of some work, once that is durable. `checked` has passed `check_wait`."""
        id, code = handle.id, current.get()
        if code is not None and code is not checked and not code.check_wait(self):
            code = None
        if code is not None and code.to_lose and id in code.to_lose:
            await code.lose(id)
        record: Record | None = handle.ended
        at_hand = True
        if record is None:
            self._life.check_alive()
            if id not in self._table.nodes and self.elsewhere.reads.remote:
                record = await self._cancellably(self.elsewhere.find(id), id, code)
                self._life.check_alive()
            node = self._table.nodes.get(id)
            record = record or (self._table.existing(id) if node is None else node.record)
            if not (at_hand := node is None and record.ended_ms is not None):
                record = await self._until_ended(record, code)
        if code is not None and code.node.record.concurrent and code.is_rerun:
            await self._cancellably(code.take_turn(record.end_seq, at_hand), id, code)
        elif at_hand and self._at_hand.is_full():  # As in the replay of a long loop.
            await self._cancellably(self._loop.pause(), id, code)
        if code is not None:
            code.wait_ended()
        return record

    async def _cancellably(self, step: Awaitable[T], id: str, code: Waiting | None) -> T:
        """Take a step of a wait for some work, in which that may lose a race."""
        ended_before = code.waits_ended if code else 0
        try:
            return await step
        except BaseException as error:
            if code is not None and not isinstance(error, Exception):
                code.wait_was_cancelled(id, ended_before)
            raise

    async def _until_ended(self, record: Record, code: Waiting | None) -> Record:
        id, ended_before = record.id, code.waits_ended if code else 0
        if self.readying and record.ended_ms is None and self._loop.current_task() in self.readying:
            raise HarnessError(
                f"no work runs until each lifespan has come to its `yield`, so this one would wait "
                f"for {id} for ever: only start it there"
            )
        if code is not None and self._life.is_over and record.ended_ms is None:
            await (
                self._loop.pause()
            )  # asyncio cancels just once, and the code may have caught that.
            raise HarnessError(f"the harness was closed while waiting for {id}")
        waiter = Waiter(
            self._loop.flag(), code.node if code else None, code.end_wait if code else None
        )
        try:
            if record.ended_ms is not None:
                await self._barrier.durable()
                return record
            self._waiters.add(id, waiter)
            if id not in self._table.nodes and not self.elsewhere.partition.has(id):
                self.elsewhere.follow(id)
            if code is not None:
                code.begin_wait(id)
            await waiter.flag.wait()
        except BaseException as error:
            if record.ended_ms is None and waiter.record is None and not waiter.refusal:
                self._waiters.remove(id, waiter)
                if code is not None:
                    code.end_wait(id)
            if code is not None and not isinstance(error, Exception):
                code.wait_was_cancelled(id, ended_before)
            raise
        if waiter.record is None:
            self._life.check_alive()
            raise HarnessError(waiter.refusal or f"the harness was closed while waiting for {id}")
        return waiter.record
