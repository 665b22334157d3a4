"""What a command gives, and the handles through which a client follows work."""

import math
import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import attrs
import msgspec

from harness.client import queued
from harness.client.link import Link
from harness.client.lookout import GONE, ForEnd, ForReply, Sent
from harness.client.packing import Target, new_uid
from harness.client.waiting import deadline_of
from harness.define.definition import Definition
from harness.define.errors import BadValue, HarnessError
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.policies import Duration
from harness.define.values import storable
from harness.journal import Reader, Record, browsing
from harness.rules import commands, keys, loading, orders, transitions
from harness.rules.commands import Reply
from harness.rules.old_commands import upgrade_reply
from harness.rules.records import NULL

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_STARTS_KEPT = 10_000


class Remote:
    """A journal as a client sees it. It is the `Host` of that client's handles.

    `present` gives a handle the form that the client's user gets.
    """

    def __init__(
        self,
        link: Link,
        definitions: dict[str, Definition],
        present: Callable[["AsyncHandle[Any]"], Handle[Any]],
    ) -> None:
        self.link, self.definitions, self._present = link, definitions, present
        self.retries: dict[Sent, str] = {}
        """The id that each retry names, until it is known to have been applied."""
        self._starts: OrderedDict[str, Sent] = OrderedDict()  # The latest ones, by id.

    def note_start(self, id: str, uid: str) -> None:
        """Keep a start in mind for `check_start`."""
        self._starts[id] = Sent(uid)
        if len(self._starts) > _STARTS_KEPT:
            self._starts.popitem(last=False)

    async def check_start(self, id: str, deadline: float) -> None:
        """Raise the refusal of this client's start, if that has left no work with this id."""

        async def is_missing() -> bool:
            return not await self.link.read(lambda reader: reader.resolve(id), deadline)

        if (sent := self._starts.get(id)) is not None and await is_missing():
            reply = await self.reply_to(sent, deadline)
            self._starts.pop(id, None)
            if reply.error is not None and reply is not GONE and await is_missing():
                reply.unwrap()

    def handle_for(self, id: str) -> Handle[Any]:
        """The handle that a stored value holds."""
        return self._present(AsyncHandle(id, self))

    async def reply_to(self, sent: Sent, deadline: float) -> Reply:
        """The runner's reply to a command."""
        reply: Reply | None = await self.link.find(ForReply(command=sent, deadline=deadline))
        if reply is None:
            raise _not_yet("no runner has replied")
        self.link.note_applied(sent.uid)
        self.retries.pop(sent, None)
        return upgrade_reply(sent.kind, reply)

    async def end_of(
        self, target: Target, deadline: float, *, must_exist: bool = True, start: Sent | None = None
    ) -> Record:
        """The last record of some work. Without `must_exist`, it may be yet to be started.

        Given the command that is its `start`, this raises the runner's refusal of that.
        """
        if isinstance(target, Handle):
            name, ids = target.id, [target.id]
        else:
            name, ids = target, keys.meanings(target)
        # Until a retry is applied, the journal has the end of the run before it.
        for retry, id in list(self.retries.items()):
            if not {id, keys.escape(id)}.isdisjoint(ids):
                await self.reply_to(retry, deadline)
        found = await self.link.find(ForEnd(ids, must_exist, command=start, deadline=deadline))
        if isinstance(found, Reply):
            found.unwrap()
        if not isinstance(found, Record):
            if not must_exist and start is None:
                raise TimeoutError(
                    f"{name} has not ended yet: wait again or start a runner. If it isn't in the "
                    "journal, its start may have been refused, which the receipt of that tells"
                )
            raise _not_yet(f"{name} has not ended")
        if start is not None:
            self.link.note_applied(start.uid)
        if len(ids) > 1:  # This refuses an id that fits two pieces of work.
            await self.link.read(lambda reader: reader.resolve(name), deadline)
        return found

    async def outcome_of(self, handle: Handle[Any]) -> Outcome[Any]:
        """What `handle.outcome()` gives."""
        return self.read(await self.end_of(handle, math.inf), handle)

    def read(self, record: Record, handle: Handle[Any] | None = None) -> Outcome[Any]:
        """The outcome of work that is over, with its value as this process's code declares it."""
        codec = loading.result_codec(record, self._definition(record, handle))
        ending = record.ending or transitions.final_ending(record)
        try:
            return loading.outcome_of(record, ending, codec, self)
        except BadValue as error:
            raise loading.unfit_result(record, error) from None

    def _definition(self, record: Record, handle: Handle[Any] | None) -> Definition | None:
        return (handle and handle.definition) or loading.definition_of(record, self.definitions)

    async def abort_id(self, id: str) -> bool:
        """What `handle.abort()` gives."""
        await self.link.put(command := commands.Abort(new_uid(), id, exact=True))
        return await AsyncReceipt[bool](self, Sent.of(command)).reply()

    async def state_of(self, handle: Handle[Any]) -> Any:
        """What `handle.state()` gives."""
        if (found := await self.look_up(handle)) is None:
            raise HarnessError(f"there is no work {handle.id}: it was refused, or has been pruned")
        record = found.record
        definition = self._definition(record, handle)
        if found.uid and definition is not None:
            record = msgspec.structs.replace(record, kind=definition.kind)
        if definition is None and (found.uid or record.kind == "task"):
            return msgspec.json.decode(record.input if record.state == NULL else record.whole_state)
        return loading.fields_of(record, definition, self)

    def idempotency_key_of(self, id: str) -> str:
        """A property can't wait, so only `handle(id)` gives a handle that knows its key."""
        raise HarnessError(
            f"the idempotency key of {id} has not been read: once a runner has started the work, "
            "take it from what the client's `handle(id)` gives"
        )

    async def look_up(self, target: Target) -> queued.Queued | None:
        """The record of some work. It has a `uid` only if its start is still queued."""

        def committed(reader: Reader) -> Record | None:
            return browsing.record(reader, target)

        await self.link.catch_up()
        if (record := await self.link.read(committed)) is None:
            ids = {target.id} if isinstance(target, Handle) else {target, keys.escape(target)}
            # The id that the start was given has this, whichever form of it this is.
            plain = max(
                re.split("%.?.?", target.id if isinstance(target, Handle) else target), key=len
            )
            if coming := await self.coming(lambda record: record.id in ids, plain):
                return coming[0]
            record = await self.link.read(committed)  # A runner may have just taken it.
        return None if record is None else queued.Queued("", record)

    async def coming(self, wanted: Callable[[Record], bool], text: str) -> list[queued.Queued]:
        """The wanted work whose start is queued, oldest first. Its command holds `text`."""
        texts = await self.link.queued(msgspec.json.encode(storable(text)).decode()[1:-1])
        if not texts:
            return []
        every = await self.link.run(lambda: queued.starts_in(texts, self.definitions))
        starts = [each for each in every if wanted(each.record)]
        left = await self.link.read(lambda reader: queued.still_to_come(reader, starts))
        firsts: dict[str, queued.Queued] = {}
        for each in starts if left is None else left:
            firsts.setdefault(each.record.id, each)
        return [*firsts.values()]


def _not_yet(what: str) -> TimeoutError:
    return TimeoutError(f"{what} yet: nothing is lost, so wait again or start a runner")


@attrs.define(slots=False, eq=False)
class AsyncReceipt(Generic[T_co]):
    """A command that is durable. A runner applies it once, now or when one next starts."""

    _remote: Remote = attrs.field(repr=False)
    _sent: Sent
    # From the result in the stored reply, and a deadline, to what the caller gets.
    _finish: Callable[[Any, float], Awaitable[T_co]] | None = attrs.field(default=None, repr=False)
    _reply: Reply | None = attrs.field(default=None, repr=False)

    @property
    def uid(self) -> str:
        """What `harness withdraw` calls the command."""
        return self._sent.uid

    async def reply(self, timeout: Duration | None = None) -> T_co:
        """Wait for what the method of `Harness` gives, or raise what that raises.

        A `TimeoutError` only stops the waiting.
        """
        deadline = deadline_of(timeout)
        self._reply = self._reply or await self._remote.reply_to(self._sent, deadline)
        result: T_co = self._reply.unwrap()
        return result if self._finish is None else await self._finish(result, deadline)


class AsyncHandle(Handle[T_co]):
    """A `Handle` that works through a client. Its waits can have a `timeout`."""

    def __init__(self, id: str, remote: Remote, definition: Definition | None = None) -> None:
        super().__init__(id, remote, definition)
        self._remote = remote
        self._key: str | None = None

    @property
    def idempotency_key(self) -> str:
        return self._key or super().idempotency_key

    async def outcome(self, timeout: Duration | None = None) -> Outcome[T_co]:
        """Wait for the work to end. A `TimeoutError` only stops the waiting."""
        return await self._outcome_by(deadline_of(timeout))

    async def _outcome_by(self, deadline: float) -> Outcome[T_co]:
        return self._remote.read(await self._remote.end_of(self, deadline), self)

    async def result(self, timeout: Duration | None = None) -> T_co:
        """Wait for the work's value, and raise `Failed` if it ends without one."""
        return (await self.outcome(timeout)).unwrap()


class AsyncStarted(AsyncHandle[T_co], AsyncReceipt[AsyncHandle[T_co]]):
    """The receipt for work that is to be started, and its handle."""

    def __init__(
        self,
        id: str,
        remote: Remote,
        definition: Definition | None,
        uid: str,
        metadata: msgspec.Raw | None = None,
    ) -> None:
        async def handle(result: object, deadline: float) -> AsyncHandle[T_co]:
            return AsyncHandle(id, remote, definition)

        AsyncHandle.__init__(self, id, remote, definition)
        AsyncReceipt.__init__(self, remote, Sent(uid), handle)
        self._metadata = metadata

    async def state(self) -> Any:
        await self._check_caller()
        return await super().state()

    async def abort(self) -> bool:
        await self._check_caller()
        return await super().abort()

    async def _check_caller(self) -> None:
        """The id may be another caller's, and no runner may have said so yet."""
        if self._metadata is not None and (found := await self._remote.look_up(self)):
            orders.check_same_caller(found.record, self._metadata)

    async def _outcome_by(self, deadline: float) -> Outcome[T_co]:
        if self._reply is not None and self._reply is not GONE:
            self._reply.unwrap()
        start = self._sent if self._reply is None else None
        return self._remote.read(await self._remote.end_of(self, deadline, start=start), self)
