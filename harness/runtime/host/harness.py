"""What a host does with an open journal."""

import builtins
import itertools
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from contextlib import aclosing
from datetime import datetime
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from msgspec.structs import replace

from harness.define.context import Delivery
from harness.define.extension import Locals
from harness.define.handle import Handle
from harness.define.outcome import Reason
from harness.define.policies import Duration, seconds_of
from harness.define.questions import Question
from harness.define.signals import Query, Signal, reply_codec
from harness.define.tool import Work
from harness.journal import Event, Location, Reader, Record, Wanted, browsing, copy_journal, cursors
from harness.rules import forgetting, keys, loading, orders, retries
from harness.rules.commands import NOT_GIVEN, check_settlement
from harness.rules.recovery import Recovery
from harness.runtime.code.origins import origin_of
from harness.runtime.core.questions import Answered
from harness.runtime.core.sending import message_of
from harness.runtime.host.assembly import Runner
from harness.runtime.host.draining import call_off_drain, drain
from harness.runtime.host.lifecycle import Lifecycle
from harness.runtime.host.operations import NewWork, Operations, Target
from harness.runtime.host.pruning import Pruning
from harness.runtime.host.scheduling import Scheduling
from harness.runtime.host.watching import follow
from harness.runtime.io import slices
from harness.runtime.io.loop import protected

P = ParamSpec("P")
T = TypeVar("T")
_ASKER_PATIENCE_MS = 1000


@protected
class Harness(Locals, Scheduling):
    """An open journal and its scheduler. What a method returns is durable.

    An `id` is the one that the host gave, a stored one such as `order-1/charge`, or a `Handle`.
    """

    def __init__(
        self, runner: Runner, do: Operations, pruning: Pruning, lifecycle: Lifecycle, deps: Any
    ) -> None:
        super().__init__()
        self._runner, self._do, self._pruning, self._lifecycle = runner, do, pruning, lifecycle
        self._life, self._durable = runner.life, runner.barrier.durable
        self._remote = runner.store.remote
        self.deps = deps
        """What was passed to `open_harness`."""
        self.registry = runner.registry
        """The installed extensions, with `install` and `uninstall`."""
        self.bounds = runner.bounds
        """The sizes past which input is refused."""
        self.journal: Reader = runner.store
        """Read-only queries on what is committed."""
        self.on_commit = runner.writer.on_commit
        """A list of functions, each of which is told the seconds that every commit took."""
        self.on_forget = pruning.eraser.on_forget
        """A list of functions, each of which is told the name of a stream that is about to go."""

    @property
    def recovery(self) -> Recovery:
        """What the last recovery did or, while paused, what it would do."""
        return self._lifecycle.recovery

    @property
    def paused(self) -> bool:
        """Whether it waits for `resume`."""
        return self._life.stage == "paused"

    def now_ms(self) -> int:
        """The time by the harness's clock, in milliseconds since the epoch."""
        return self._runner.now_ms()

    async def _acknowledged(self, operation: Callable[..., T], *arguments: Any) -> T:
        """What an operation gives, once all that it rests on is durable."""
        self._life.check_open()
        answer = operation(*arguments)
        await self._durable()
        return answer

    async def _about(
        self, targets: Iterable[object], key: str | None = None, *, deep: bool = False
    ) -> None:
        """Have a remote store fetch what an operation on this work will read."""
        self._life.check_alive()
        if self._remote:
            await self._runner.reads.fetch(Wanted.about(targets, key, deep))

    async def _on(
        self, operation: Callable[..., T], id: Target, *more: Any, deep: bool = False
    ) -> T:
        await self._about([id], deep=deep)
        return await self._acknowledged(operation, id, *more)

    async def read(self, query: Callable[[Reader], T]) -> T:
        """`query(h.journal)`, for a function that only reads.

        On PostgreSQL it runs on a thread, so that the event loop doesn't wait for the server.
        """
        return await self._runner.reads.run(lambda: query(self.journal))

    async def call(
        self,
        work: Work[T],
        *,
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
    ) -> T:
        """Start work and wait for its result, or raise `Failed`."""
        if self._remote:
            await self._about([id])
        self._life.check_open()
        (handle,) = self._do.start(self._new([(id, work)], metadata, timeout, priority))
        return (await self._runner.handles.outcome_of(handle)).unwrap()  # type: ignore[no-any-return]

    async def start(
        self,
        work: Work[T],
        *,
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
        at: Duration | datetime | None = None,
    ) -> Handle[T]:
        """Start work, or find the work that has this id.

        It begins no sooner than `at`, and ahead of queued work with a lower `priority`. `timeout`
        is stored, and aborts it.
        """
        works = self._new([(id, work)], metadata, timeout, priority, at)
        if self._remote:
            await self._about([id])
        return (await self._acknowledged(self._do.start, works))[0]

    async def start_all(
        self,
        works: Iterable[Work[T]] | Mapping[str, Work[T]],
        *,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
        at: Duration | datetime | None = None,
    ) -> builtins.list[Handle[T]]:
        """Start many works in one commit: all of them, or none if one is refused."""
        if isinstance(works, Mapping):
            pairs: Iterable[tuple[str | None, object]] = dict(works).items()
        else:  # A copy, since other tasks may run before the last is read.
            pairs = zip(itertools.repeat(None), [*works] if isinstance(works, Sized) else works)
        new, count = builtins.list[NewWork](), slices.Count()
        for work in self._describe(pairs, metadata, timeout, priority, at):
            if count.is_full():
                await self._runner.loop.pause()
            new.append(work)
        if len(new) <= slices.ROWS_MAX:
            await self._about(work.id for work in new)
            return await self._acknowledged(self._do.start, new)
        self._life.check_open()
        return await self._do.start_many(new)

    def _new(self, *arguments: Any) -> builtins.list[NewWork]:
        return [*self._describe(*arguments)]

    def _describe(
        self,
        works: Iterable[tuple[str | None, object]],
        metadata: Mapping[str, Any] | None,
        timeout: Duration | None = None,
        priority: int | None = None,
        at: Duration | datetime | None = None,
    ) -> Iterator[NewWork]:
        runner, meta = self._runner, orders.pack_metadata(metadata, self.bounds.value_bytes_max)
        plain = timeout is None and priority is None and at is None
        terms = None if plain else orders.terms_of(runner.now_ms(), timeout, priority, at)
        for id, work in works:
            order = runner.services.describe(work)
            yield NewWork(id, order, meta, terms, None, *origin_of(id, order.name, order.input))

    async def handle(self, id: str) -> Handle[Any] | None:
        """The work with this id, or None."""
        runner = self._runner
        await self._about([id])
        if (record := runner.table.resolve(id)) is None:
            return None
        if record.seq > runner.writer.durable_seq:
            await self._durable()
        handle: Handle[Any] = Handle(record.id, runner.handles)
        if record.status == "completed" and record.id not in runner.table.nodes:
            handle.ended = record
        return handle

    async def send(
        self,
        id: Target,
        signal: Signal,
        *,
        key: str | None = None,
        start: Work[Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Delivery:
        """Queue a signal. One with a `key` that this task was sent before is a `duplicate`.

        If the id is free, `start` is started under it, with `metadata`, in the same commit.
        """
        message = message_of(signal, key, self.bounds, self._runner.handles)
        new = None if start is None else self._new([(None, start)], metadata)[0]
        if self._remote:
            await self._about([id], message.key)
        return await self._acknowledged(self._do.send, id, message, new)

    @overload
    async def request(
        self,
        id: Target,
        signal: Query[T],
        *,
        key: str | None = None,
        start: Work[Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> T: ...
    @overload
    async def request(
        self,
        id: Target,
        signal: Signal,
        *,
        key: str | None = None,
        start: Work[Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Any: ...
    async def request(
        self,
        id: Target,
        signal: Signal,
        *,
        key: str | None = None,
        start: Work[Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Any:
        """`send`, and wait for what the code that receives it gives to `ctx.reply`.

        The same `key` again gives the same reply. If none comes, this raises `Failed`.
        """
        self._life.check_open()
        handles = self._runner.handles
        message = message_of(signal, key, self.bounds, handles)
        new = None if start is None else self._new([(None, start)], metadata)[0]
        if self._remote:
            message = replace(message, key=message.key or keys.random_key())
            await self._about([id], message.key)
            self._life.check_open()
        record = await handles.end_of(self._do.request(id, message, new))
        return loading.reply_of(record, reply_codec(type(signal)), handles)

    async def discard(self, id: Target) -> bool:
        """Drop the signal that blocks some work, or those that it ended without. False if none."""
        return await self._on(self._do.discard, id)

    async def abort(self, id: Target, *, reason: Reason = "requested", force: bool = False) -> bool:
        """Abort work and all that it owns. False if there is no such unfinished work.

        With `force`, it gives up the abort handlers that the installed code can't run.
        """
        return await self._on(self._do.abort, id, reason, force, deep=True)

    async def hold(self, id: Target) -> bool:
        """Keep work from beginning until `release`. False if it has begun already."""
        return await self._on(self._do.hold, id, True)

    async def release(self, id: Target) -> bool:
        """Let held work begin. False if it wasn't held."""
        return await self._on(self._do.hold, id, False)

    def questions(self) -> builtins.list[Question]:
        """The open questions, oldest first."""
        records = [node.record for node in self._runner.questions.open.values()]
        return [loading.question_of(record) for record in records if not record.stopping]

    async def answer(self, question_id: str, value: Any) -> Answered:
        """Answer one question, once. A value that doesn't fit it raises `BadValue`."""
        runner, loop = self._runner, self._runner.loop
        await self._about([question_id])
        self._life.check_open()
        record = runner.table.resolve(question_id)
        node = runner.questions.open.get(record.id) if record else None
        # Just after a restart, let the asker come back and say what type it expects.
        give_up_ms = loop.steady_ms() + _ASKER_PATIENCE_MS
        while node and node.answer is None and runner.supervisor.executing:
            if loop.steady_ms() >= give_up_ms:
                break
            await loop.wait(runner.supervisor.next_idle(), 0.01)
        return await self._acknowledged(self._do.answer, question_id, value, False)

    async def settle(self, id: Target, *, result: Any = NOT_GIVEN, no_effect: bool = False) -> None:
        """Say what became of a call in doubt: that it had this `result`, or `no_effect`.

        A call that is held goes on from there. For one that has ended, a retry does.
        """
        check_settlement(result, no_effect)
        data = None if no_effect else self._runner.services.pack(result)
        await self._about([id], deep=True)
        await self._pruning.until_let_in()
        await self._acknowledged(self._do.settle, id, data)

    async def retry(
        self,
        id: Target,
        *,
        repeat_interrupted: bool = False,
        repeat_compensated: bool | None = None,
        ignore_unaccounted: bool = False,
        ignore_restore: bool = False,
    ) -> Handle[Any]:
        """Reopen failed work under the same id, at the phase that failed.

        `repeat_interrupted` orders calls in doubt to be made again. `repeat_compensated` says
        whether abort handlers undid the work. `ignore_unaccounted` lets new unsafe calls begin
        although the code hasn't asked for all the earlier ones, and `ignore_restore` although
        the work is from a backup. For a held call, this has its `reconcile` look again.
        """
        await self._about([id], deep=True)
        self._life.check_open()
        told = retries.Consent(
            repeat_interrupted, repeat_compensated, ignore_unaccounted, ignore_restore
        )
        plan = await self._do.prepare_retry(id, told, after_prunes=True)
        return await self._acknowledged(self._do.retry, id, told, plan)

    async def append(self, stream: str, entry: Any) -> None:
        """Add an entry to a stream."""
        await self._acknowledged(self._do.append, stream, self._runner.services.pack(entry))

    def watch(
        self, after: int | None = None, *, stream: str | None = None, until: Target | None = None
    ) -> AsyncGenerator[Event, None]:
        """Committed events in order, or one stream's entries, until the harness closes.

        It starts after the event whose `seq` is `after`, and by default from now. With `until`, it
        stops where that work ends.
        """
        writer = self._runner.writer
        cursor = writer.durable_seq if after is None else cursors.checked(after, writer.seq)
        if self._remote and until is not None:
            return self._watch_once_fetched(cursor, stream, until)
        id = None if until is None else self._do.existing(until).id
        return follow(self._runner, cursor, stream, id)

    async def _watch_once_fetched(
        self, cursor: int, stream: str | None, until: Target
    ) -> AsyncGenerator[Event, None]:
        await self._about([until])
        id = self._do.existing(until).id
        async with aclosing(follow(self._runner, cursor, stream, id)) as events:
            async for event in events:
                yield event

    def record(self, id: Target) -> Record | None:
        """The committed record of some work."""
        return browsing.record(self.journal.whole(), id)

    def live(self) -> builtins.list[Record]:
        """The committed records of all unfinished work, oldest first."""
        return browsing.Filter("unfinished").select(self.journal.whole())[::-1]

    def list(
        self,
        *,
        status: str | Collection[str] | None = None,
        name: str | None = None,
        roots: bool = False,
        since_ms: int | None = None,
        until_ms: int | None = None,
        limit: int = 100,
    ) -> builtins.list[Record]:
        """Committed records, newest first. The times are those of their starts."""
        wanted = browsing.Filter(status, name, roots, since_ms, until_ms)
        return wanted.select(self.journal.whole(), limit)

    def next_due_ms(self) -> int | None:
        """When a stored timer, a rate limit or a schedule next lets work go on."""
        runner = self._runner
        times = runner.dormancy.next_ms(), runner.gates.next_ms(), self._do.schedules.next_ms()
        return min(filter(None, times), default=None)

    async def idle(self) -> None:
        """Wait until all work has ended, or waits for a time, a signal, an answer or code."""
        supervisor = self._runner.supervisor
        await self._runner.loop.pause()  # Or a loop around this would let nothing else run.
        while True:
            self._life.check_alive()
            await self._durable()
            if supervisor.executing:
                await supervisor.next_idle().wait()
            elif self._runner.timers.is_behind or self._runner.dormancy.look_ahead():
                await self._runner.loop.pause()
            elif (upkeep := self._pruning.under_way()) is not None:
                await upkeep.wait()
            elif (fetching := self._runner.reads.pending()) is not None:
                await fetching.wait()
            elif not self._runner.deadlocks.look_now() and not self._runner.writer.busy:
                return

    async def drain(self, timeout: Duration) -> bool:
        """Let running code finish, and begin only what it needs. False if time ran out first.

        No unsafe body begins, unless a running one needs it, so a close then interrupts none.
        """
        return await drain(self._runner, seconds_of(timeout, "`timeout`"))

    async def resume(self) -> None:
        """Recover and run a harness that was opened with `paused=True`, or call off a `drain`."""
        self._life.check_alive()
        if self.paused:
            await self._lifecycle.resume()
        elif self._life.stage == "draining":
            call_off_drain(self._runner)
            self._do.schedules.begin()

    async def restore(self) -> bool:
        """Let a backup run, since its original has stopped for good. False if this is no backup.

        Each unsafe call that the original may have gone on to make will be treated as in doubt.
        """
        self._life.check_alive()
        confirmed = self._runner.restoration.confirm(self.now_ms())
        await self._durable()
        return confirmed

    async def prune(
        self, older_than: Duration, *, streams: Collection[str] = (), keys: bool = False
    ) -> int:
        """Delete work and history of this age that no live work needs. Gives the count of records.

        The old entries of `streams` go too, and with `keys`, the old keys of live tasks.
        """
        self._life.check_alive()
        scope = forgetting.scope_of(streams, keys, self.bounds.key_chars_max)
        return (await self._pruning.prune(seconds_of(older_than, "`older_than`"), scope)).records

    async def delete(self, id: Target) -> bool:
        """Erase one finished run and all that it wrote, from every file. False if there is none."""
        await self._about([id], deep=True)
        await self._pruning.until_let_in()
        eraser = self._pruning.eraser
        await eraser.until_done(ticket := eraser.begin([id], alone=True))
        return ticket.erasure.found

    async def erase(
        self,
        *,
        work: Collection[Target] = (),
        streams: Collection[str] = (),
        entries: Collection[int] = (),
        authored: bool = False,
    ) -> int:
        """Erase finished work, whole streams, and entries by `seq`. Gives the count of records.

        As with `delete`, no cancellation or crash leaves a part, and no file holds it afterwards.
        With `authored`, what the work added to streams goes too.
        """
        # With a wait here, entries that come later than this call would be erased too.
        if self._remote and not streams and isinstance(work, Collection):
            await self._about(work, deep=True)
        await self._pruning.until_let_in()
        eraser = self._pruning.eraser
        return await eraser.until_done(eraser.begin(work, streams, entries, bool(authored)))

    def erased_up_to(self, stream: str) -> int:
        """The `seq` up to which a stream's entries are being erased, though they can be read."""
        return self._pruning.eraser.streams_going.get(stream, 0)

    async def backup(self, to: Location) -> None:
        """Copy all that is committed into a new journal, while work goes on."""
        self._life.check_alive()
        await self._durable()
        await self._runner.loop.in_thread(lambda: copy_journal(self.journal.whole().reopen, to))

    def apply(
        self,
        fn: Callable[Concatenate["Harness", P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Awaitable[T]:
        """`fn(h, ...)`. A function that goes through this also works on a blocking harness."""
        return fn(self, *args, **kwargs)
