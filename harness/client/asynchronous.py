"""What a client can do, each operation written once. The methods of `Harness` say what each means.

A new operation is a method here, a line in `Client`, a command in `rules.commands`, and a case in
the runner's listener.
"""

import builtins
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

import msgspec

from harness.client.link import Link
from harness.client.lookout import Sent
from harness.client.packing import Packing, Target, new_uid, now_ms, own_definition
from harness.client.receipts import AsyncHandle, AsyncReceipt, AsyncStarted, Remote
from harness.client.scheduling import Scheduling
from harness.client.waiting import deadline_of
from harness.client.watching import follow
from harness.define.context import Delivery
from harness.define.errors import BadValue
from harness.define.extension import Extension
from harness.define.handle import Handle
from harness.define.outcome import Outcome, Reason
from harness.define.policies import Bounds, Duration, seconds_of
from harness.define.questions import Question
from harness.define.registry import Registry
from harness.define.signals import Query, Signal, reply_codec
from harness.define.tool import Work
from harness.journal import Event, Location, Reader, Record, browsing, copy_journal, cursors
from harness.rules import commands, forgetting, keys, loading, orders, partitions
from harness.rules.commands import NOT_GIVEN
from harness.runtime.core.questions import Answered

if TYPE_CHECKING:
    from harness.agent import Agent
    from harness.client.conversations import AsyncConversation

T = TypeVar("T")
# Past a call's `timeout`: how often it asks whether a runner is there to end it, and for how long.
_OVERTIME_STEP_SECONDS = 0.25
_OVERTIME_SECONDS_MAX = 10


def connect_async(
    location: Location,
    *extensions: Extension,
    bounds: Bounds = Bounds(),  # noqa: B008
) -> "AsyncClient":
    """A client of a journal for trio or asyncio. The journal's runner may start later.

    It runs none of the `extensions`, and reads results and tasks' fields as their types.
    """
    return AsyncClient(Link(location, blocks=False), extensions, bounds, lambda handle: handle)


class AsyncClient(Scheduling):
    """Tasks and event loops can share one, and it can be made before any loop or fork.

    A command returns once it is durable, and only its receipt waits for a runner. A read shows
    this client's earlier commands if a runner is up, and queued starts in any case.
    """

    def __init__(
        self,
        link: Link,
        extensions: Iterable[Extension],
        bounds: Bounds,
        present: Callable[[AsyncHandle[Any]], Handle[Any]],
    ) -> None:
        self.bounds = bounds
        """The sizes past which input is refused."""
        self._link = link
        self._remote = Remote(link, Registry(extensions).definitions, present)
        self._pack = Packing(bounds, self._remote, on_server=link.on_server)

    async def __aenter__(self) -> Self:
        await self._link.run(self._link.reader)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Let go of the journal. A later command or read opens it again."""
        await self._link.close()

    async def _put(
        self,
        command: commands.Command,
        finish: Callable[[Any, float], Awaitable[Any]] | None = None,
    ) -> AsyncReceipt[Any]:
        await self._link.put(command)
        return AsyncReceipt(self._remote, Sent.of(command), finish)

    def _started(self, start: commands.Start, work: Work[T], uid: str) -> AsyncStarted[T]:
        self._remote.note_start(start.id, uid)
        return AsyncStarted(
            keys.escape(start.id), self._remote, own_definition(work), uid, start.metadata
        )

    async def call(
        self,
        work: Work[T],
        *,
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
    ) -> T:
        """Start work and wait for its result, or raise `Failed`.

        `timeout` aborts it. If no runner does that in time, this raises `TimeoutError`.
        """
        start = self._pack.start(work, id, metadata, orders.terms_of(now_ms(), timeout, priority))
        await self._link.put(start, due := deadline_of(timeout))
        started, deadline = self._started(start, work, start.uid), due + _OVERTIME_STEP_SECONDS
        while True:
            try:
                outcome = await started._outcome_by(deadline)
            except TimeoutError:
                is_late = (now := time.monotonic()) > due + _OVERTIME_SECONDS_MAX
                if is_late or not await self._link.has_runner(now):
                    raise
                deadline = now + _OVERTIME_STEP_SECONDS
            else:
                return outcome.unwrap()

    async def start(
        self,
        work: Work[T],
        *,
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
        at: Duration | datetime | None = None,
    ) -> AsyncStarted[T]:
        """Start work, or find the work that has this id. `Call(name, args)` needs no code here.

        `timeout` counts from now, or from `at`, and aborts it.
        """
        terms = orders.terms_of(now_ms(), timeout, priority, at)
        await self._link.put(start := self._pack.start(work, id, metadata, terms))
        return self._started(start, work, start.uid)

    async def start_all(
        self,
        works: Iterable[Work[T]] | Mapping[str, Work[T]],
        *,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
        at: Duration | datetime | None = None,
    ) -> builtins.list[AsyncStarted[T]]:
        """Start many works with one command: all of them, or none if one is refused."""
        pairs = works.items() if isinstance(works, Mapping) else ((None, work) for work in works)
        terms = orders.terms_of(now_ms(), timeout, priority, at)
        starts = [(self._pack.start(work, id, metadata, terms), work) for id, work in pairs]
        command = commands.StartAll(new_uid(), [each for each, _ in starts])
        apart = await self._link.put(command) and commands.is_scattered(command)
        return [self._started(it, work, it.uid if apart else command.uid) for it, work in starts]

    async def submit(
        self,
        conversation: str,
        agent: "Agent[T] | str",
        prompt: Any,
        *,
        when_busy: Literal["queue", "steer", "reject"] = "queue",
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> AsyncStarted[T]:
        """Give a conversation input. `agent` is an `Agent`, or its name if the prompt is text."""
        from harness.agent import describe_submission  # Slow to import, and seldom needed.

        work, id = describe_submission(conversation, agent, prompt, when_busy=when_busy, id=id)
        return await self.start(work, id=id, metadata=metadata)

    def conversation(self, id: str, agent: "Agent[T] | str") -> "AsyncConversation[T]":
        """The conversation with this id, new or not. `agent` answers what is submitted to it."""
        from harness.client.conversations import AsyncConversation

        return AsyncConversation(self, id, agent)

    async def send(
        self,
        id: Target,
        signal: Signal | str,
        fields: Any = None,
        *,
        key: str | None = None,
        start: Work[Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> AsyncReceipt[Delivery]:
        """Send a signal, or one given by the name of its class and its `fields`."""
        return await self._put(self._pack.send(id, signal, fields, key, start, metadata))

    @overload
    async def request(
        self,
        id: Target,
        signal: Query[T],
        *,
        key: str | None = None,
        start: Work[Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> AsyncReceipt[T]: ...
    @overload
    async def request(
        self,
        id: Target,
        signal: Signal | str,
        fields: Any = None,
        *,
        key: str | None = None,
        start: Work[Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> AsyncReceipt[Any]: ...
    async def request(
        self,
        id: Target,
        signal: Signal | str,
        fields: Any = None,
        *,
        key: str | None = None,
        start: Work[Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> AsyncReceipt[Any]:
        """As `send`, but the reply is what the code that receives it gives to `ctx.reply`."""
        remote, send = self._remote, self._pack.send(id, signal, fields, key, start, metadata)
        codec = reply_codec(type(signal) if isinstance(signal, Signal) else Signal)

        async def replied(request_id: str, deadline: float) -> Any:
            record = await remote.end_of(Handle(request_id, remote), deadline)
            return loading.reply_of(record, codec, remote)

        return await self._put(msgspec.structs.replace(send, request=True), replied)

    async def discard(self, id: Target) -> AsyncReceipt[bool]:
        """Drop the signal that blocks some work, or those that it ended without."""
        return await self._put(commands.Discard(**self._pack.about(id)))

    async def abort(
        self, id: Target, *, reason: Reason = "requested", force: bool = False
    ) -> AsyncReceipt[bool]:
        """Abort work and all that it owns. `force` gives up the abort handlers that can't run."""
        commands.check_reason(reason)
        about = self._pack.about(id)
        return await self._put(commands.Abort(**about, reason=reason, force=bool(force)))

    async def hold(self, id: Target) -> AsyncReceipt[bool]:
        """Keep work from beginning until `release`."""
        return await self._put(commands.Hold(**self._pack.about(id), held=True))

    async def release(self, id: Target) -> AsyncReceipt[bool]:
        """Let held work begin."""
        return await self._put(commands.Hold(**self._pack.about(id), held=False))

    async def answer(self, question_id: str, value: Any) -> AsyncReceipt[Answered]:
        """Answer a question. A secret one is refused, since a command is stored."""
        about = self._pack.about(question_id)
        record = await self._link.read(lambda reader: browsing.record(reader, question_id))
        if record is None or record.kind != "question":
            # Not stored either: it may be a secret, meant for a mistyped id.
            return AsyncReceipt(self._remote, Sent(""), None, commands.Reply("not_found"))
        if loading.asked_by(record).secret:
            raise BadValue(
                f"{record.id} asks for a secret, which must never be stored: answer it with "
                "`h.answer`, in the runner's own process"
            )
        packed = self._pack.value(value, type(value))
        return await self._put(commands.Answer(**about, value=packed, sent_ms=now_ms()))

    async def settle(
        self, id: Target, *, result: Any = NOT_GIVEN, no_effect: bool = False
    ) -> AsyncReceipt[None]:
        """Say what became of a call in doubt: that it had this `result`, or `no_effect`."""
        commands.check_settlement(result, no_effect)
        data = self._pack.value(None) if no_effect else self._pack.value(result, type(result))
        about = self._pack.about(id)
        # While the command is queued, the call may be made again, and this says nothing of that.
        record = await self.read(lambda reader: browsing.record(reader, id))
        seen = (record.round, record.repeats) if record else (-1, -1)
        return await self._put(
            commands.Settle(**about, no_effect=bool(no_effect), result=data, seen=seen)
        )

    async def retry(
        self,
        id: Target,
        *,
        repeat_interrupted: bool = False,
        repeat_compensated: bool | None = None,
        ignore_unaccounted: bool = False,
        ignore_restore: bool = False,
    ) -> AsyncReceipt[AsyncHandle[Any]]:
        """Reopen failed work under the same id, at the phase that failed."""

        async def handle(stored_id: str, deadline: float) -> AsyncHandle[Any]:
            return AsyncHandle(stored_id, self._remote, getattr(id, "definition", None))

        command = commands.Retry(
            **self._pack.about(id),
            repeat_interrupted=bool(repeat_interrupted),
            repeat_compensated=None if repeat_compensated is None else bool(repeat_compensated),
            ignore_unaccounted=bool(ignore_unaccounted),
            ignore_restore=bool(ignore_restore),
        )
        receipt = await self._put(command, handle)
        self._remote.retries[receipt._sent] = command.id
        return receipt

    async def append(self, stream: str, entry: Any) -> AsyncReceipt[None]:
        """Add an entry to a stream."""
        keys.check_stream(stream, self.bounds.key_chars_max)
        data = self._pack.value(entry, type(entry))
        return await self._put(commands.Append(new_uid(), stream, data))

    async def prune(
        self, older_than: Duration, *, streams: Collection[str] = (), keys: bool = False
    ) -> AsyncReceipt[int]:
        """Delete work and history of this age that no live work needs."""
        seconds = seconds_of(older_than, "`older_than`")
        scope = forgetting.scope_of(streams, keys, self.bounds.key_chars_max)
        uid = new_uid() + partitions.EVERYWHERE
        return await self._put(commands.Prune(uid, seconds, scope.streams, scope.keys))

    async def delete(self, id: Target) -> AsyncReceipt[bool]:
        """Erase one finished run and all that it wrote. The reply comes once no file holds it."""
        return await self._put(commands.Delete(**self._pack.about(id)))

    async def erase(
        self,
        *,
        work: Collection[Target] = (),
        streams: Collection[str] = (),
        entries: Collection[int] = (),
        authored: bool = False,
    ) -> AsyncReceipt[int]:
        """Erase finished work, whole streams, and entries by `seq`."""
        forgetting.check_erasure(work, streams, entries, self.bounds.key_chars_max)
        deletes = [commands.Delete(**self._pack.about(id)) for id in work]
        uid = new_uid() + partitions.EVERYWHERE
        return await self._put(
            commands.Erase(uid, deletes, (*streams,), (*entries,), bool(authored))
        )

    async def backup(self, to: Location) -> None:
        """Copy all that is committed, with the queued commands, into a new journal."""
        await self._link.run(lambda: copy_journal(self._link.reader().reopen, to))

    async def outcome(self, id: Target, timeout: Duration | None = None) -> Outcome[Any]:
        """Wait for the work with this id to be started and to end.

        If this client has sent its start and the runner refuses that, this raises the refusal.
        """
        self._pack.id(id)
        deadline = deadline_of(timeout)
        if isinstance(id, AsyncHandle):
            return await id._outcome_by(deadline)
        if isinstance(id, str):
            await self._remote.check_start(id, deadline)
        record = await self._remote.end_of(id, deadline, must_exist=False)
        return self._remote.read(record, id if isinstance(id, Handle) else None)

    async def result(self, id: Target, timeout: Duration | None = None) -> Any:
        """The value of `outcome(id)`, or `Failed`."""
        return (await self.outcome(id, timeout)).unwrap()

    async def handle(self, id: str) -> AsyncHandle[Any] | None:
        """The work with this id, or None."""
        self._pack.id(id)
        if (found := await self._remote.look_up(id)) is None:
            return None
        uid, record = found
        if uid:
            return AsyncStarted(record.id, self._remote, None, uid)
        handle, root = AsyncHandle[Any](record.id, self._remote), None
        if record.root != record.id:
            root = await self._link.read(lambda reader: reader.record(record.root))
        handle._key = record.idempotency_key(root or record)
        return handle

    async def record(self, id: Target) -> Record | None:
        """The record of some work. While its start is queued, its `seq` is 0."""
        self._pack.id(id)
        found = await self._remote.look_up(id)
        return found.record if found else None

    async def live(self) -> builtins.list[Record]:
        """The records of all unfinished work, oldest first."""
        return (await self._listed(browsing.Filter("unfinished"), None))[::-1]

    async def list(
        self,
        *,
        status: str | Collection[str] | None = None,
        name: str | None = None,
        roots: bool = False,
        since_ms: int | None = None,
        until_ms: int | None = None,
        limit: int = 100,
    ) -> builtins.list[Record]:
        """Records, newest first. The times are those of their starts."""
        return await self._listed(browsing.Filter(status, name, roots, since_ms, until_ms), limit)

    async def _listed(self, wanted: browsing.Filter, limit: int | None) -> builtins.list[Record]:
        await self._link.catch_up()
        may_come = wanted.admits_status("pending") or wanted.admits_status("waiting")
        coming = await self._remote.coming(wanted.admits, wanted.name or "") if may_come else []
        committed = await self._link.read(lambda reader: wanted.select(reader, limit)) or []
        ids = {record.id for record in committed}
        queued = [each.record for each in coming[::-1] if each.record.id not in ids]
        return (queued + committed)[:limit]

    async def questions(self) -> builtins.list[Question]:
        """The open questions, oldest first."""
        return await self.read(browsing.questions) or []

    async def read(self, query: Callable[[Reader], T]) -> T | None:
        """`query(journal)`, on one moment of the journal. None if no runner has made it yet."""
        await self._link.catch_up()
        return await self._link.read(query)

    def watch(
        self, after: int | None = None, *, stream: str | None = None, until: Target | None = None
    ) -> AsyncGenerator[Event, None]:
        """Committed events in order, or one stream's entries, through any restarts of the runner.

        It starts after the event whose `seq` is `after`, and by default from now. With `until`, it
        stops where that work ends.
        """
        start = self._link.mark() if after is None else cursors.checked(after)
        return follow(self._remote, start, stream, until)
