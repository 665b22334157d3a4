"""What a host does with an open journal."""

import builtins
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

from msgspec.structs import replace

from harness.define.errors import BadValue, HarnessError
from harness.define.handle import Handle
from harness.define.outcome import Reason
from harness.define.policies import Duration, seconds_of
from harness.define.steps import Signal
from harness.define.tool import Work
from harness.journal import Event, Location, Reader, Record, copy_journal
from harness.rules import keys
from harness.rules.recovery import Recovery
from harness.runtime import admission, inheritance, pruning, starting
from harness.runtime.io.loop import protected
from harness.runtime.lifecycle import Lifecycle
from harness.runtime.mail import Answered, Delivery, Question, question_of
from harness.runtime.scheduler import Scheduler

P = ParamSpec("P")
T = TypeVar("T")
Target = str | Handle[Any]
_ASKER_PATIENCE_MS = 1000


@protected
class Harness:
    """An open journal and its scheduler. What a method returns is durable.

    An `id` is the one that the host gave, a stored one such as `order-1/charge`, or a `Handle`.
    """

    def __init__(self, k: Scheduler, life: Lifecycle, deps: Any) -> None:
        self._k, self._life = k, life
        self.deps = deps
        """What was passed to `open_harness`."""
        self.registry = k.registry
        """The installed extensions, with `install` and `uninstall`."""
        self.bounds = k.bounds
        """The sizes past which input is refused."""
        self.journal: Reader = k.store
        """Read-only queries on what is committed."""

    @property
    def recovery(self) -> Recovery:
        """What the last recovery did or, while paused, what it would do."""
        return self._life.recovery

    @property
    def paused(self) -> bool:
        """Whether it waits for `resume`."""
        return self._k.paused

    def now_ms(self) -> int:
        """The time by the harness's clock, in milliseconds since the epoch."""
        return self._k.now_ms()

    async def call(
        self,
        work: Work[T],
        *,
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
    ) -> T:
        """Start work and wait for its result, or raise `Failed`."""
        (handle,) = self._start([(id, work)], metadata, timeout)
        return (await self._k.waits.outcome_of(handle)).unwrap()  # type: ignore[no-any-return]

    async def start(
        self,
        work: Work[T],
        *,
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
    ) -> Handle[T]:
        """Start work, or find the work that has this id. `timeout` is stored, and aborts it."""
        (handle,) = self._start([(id, work)], metadata, timeout)
        return await self._k.acknowledged(handle)

    async def start_all(
        self,
        works: Iterable[Work[T]] | Mapping[str, Work[T]],
        *,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
    ) -> builtins.list[Handle[T]]:
        """Start many works in one commit: all of them, or none if one is refused."""
        pairs = works.items() if isinstance(works, Mapping) else ((None, work) for work in works)
        return await self._k.acknowledged(self._start(pairs, metadata, timeout))

    def _start(
        self,
        works: Iterable[tuple[str | None, object]],
        metadata: Mapping[str, Any] | None,
        timeout: Duration | None,
    ) -> builtins.list[Handle[Any]]:
        k, bounds = self._k, self.bounds
        k.check_open()
        meta = starting.pack_metadata(metadata, bounds.value_bytes_max)
        timeout = None if timeout is None else seconds_of(timeout, "`timeout`")
        orders = [
            (
                None if id is None else keys.checked(id, "an id", bounds.key_chars_max),
                starting.describe(work, k.registry.definitions, bounds.value_bytes_max, k.waits),
            )
            for id, work in works
        ]
        existing = k.table.records([id for id, _ in orders if id is not None])
        for id, order in orders:
            if id in existing:
                starting.check_same(existing[id], order, k.waits)
            elif refusal := starting.refusal_of(order, id or order.name):
                raise refusal
        return [
            Handle(id, k.waits, order.definition)
            if id is not None and id in existing
            else starting.start_root(k, id, order, meta, timeout)
            for id, order in orders
        ]

    async def handle(self, id: str) -> Handle[Any] | None:
        """The work with this id, or None."""
        k = self._k
        k.check_alive()
        if (record := k.table.resolve(id)) is None:
            return None
        if record.seq > k.writer.durable_seq:
            await k.barrier.durable()
        return Handle(record.id, k.waits)

    async def send(self, id: Target, signal: Signal, *, key: str | None = None) -> Delivery:
        """Queue a signal. One with a `key` that this task was sent before is a `duplicate`."""
        k, bounds = self._k, self.bounds
        k.check_open()
        if not isinstance(signal, Signal):
            raise BadValue(f"a signal is an instance of a subclass of Signal, not {signal!r:.100}")
        value = k.pack(signal)
        key = None if key is None else keys.checked(key, "a key", bounds.key_chars_max)
        name = type(signal).__name__
        return await k.acknowledged(k.mail.send(k.table.resolve(id), name, value, key))

    async def abort(self, id: Target, *, reason: Reason = "requested") -> bool:
        """Abort work and all that it owns. False if there is no such unfinished work."""
        k = self._k
        k.check_open()
        if reason not in get_args(Reason):
            raise BadValue(f"`reason` must be one of {get_args(Reason)}, not {reason!r}")
        return await k.acknowledged(k.request_abort(k.table.resolve(id), reason))

    async def hold(self, id: Target) -> bool:
        """Keep work from beginning until `release`. False if it has begun already."""
        return await self._set_held(id, True)

    async def release(self, id: Target) -> bool:
        """Let held work begin. False if it wasn't held."""
        return await self._set_held(id, False)

    async def _set_held(self, id: Target, held: bool) -> bool:
        k = self._k
        k.check_open()
        record = k.table.resolve(id)
        if record is None or not record.has_code or record.stopping:
            return False
        if record.began_ms is not None or record.in_hooks:
            return False
        if record.held != held:
            node = k.table.node_of(record)
            k.table.save(node, replace(record, held=held), "held", "held" if held else "released")
            admission.give_back(k, node, claim=True)
            k.advance(node)
        return await k.acknowledged(held or record.held)

    def questions(self) -> builtins.list[Question]:
        """The open questions, oldest first."""
        records = [node.record for node in self._k.mail.questions.values()]
        return [question_of(record) for record in records if not record.stopping]

    async def answer(self, question_id: str, value: Any) -> Answered:
        """Answer one question, once. A value that doesn't fit it raises `BadValue`."""
        k = self._k
        k.check_open()
        record = k.table.resolve(question_id)
        node = k.mail.questions.get(record.id) if record else None
        # Just after a restart, let the asker come back and say what type it expects.
        give_up_ms = k.loop.steady_ms() + _ASKER_PATIENCE_MS
        while node and node.codec is None and k.executing and k.loop.steady_ms() < give_up_ms:
            await k.loop.wait(k.calm(), 0.01)
            k.check_open()
        return await k.acknowledged(k.mail.answer(k.table.resolve(question_id), value))

    async def append(self, stream: str, entry: Any) -> None:
        """Add an entry to a stream."""
        k = self._k
        k.check_open()
        k.writer.event("", "entry", k.pack_entry(stream, entry), 0, stream)
        await k.barrier.durable()

    def watch(
        self, after: int | None = None, *, stream: str | None = None
    ) -> AsyncGenerator[Event, None]:
        """Committed events in order, or one stream's entries, until the harness closes.

        It starts after the event whose `seq` is `after`, and by default from now.
        """
        return self._follow(self._k.writer.durable_seq if after is None else after, stream)

    async def _follow(self, cursor: int, stream: str | None) -> AsyncGenerator[Event, None]:
        k = self._k
        while not (k.closed or k.writer.failed):
            page = [
                e for e in k.store.events(cursor, stream=stream) if e.seq <= k.writer.durable_seq
            ]
            await (k.loop.pause() if page else k.writer.next_event(stream).wait())
            for event in page:
                cursor = event.seq
                yield event

    def record(self, id: Target) -> Record | None:
        """The committed record of some work."""
        return self.journal.record(id.id) if isinstance(id, Handle) else self.journal.resolve(id)

    def live(self) -> builtins.list[Record]:
        """The committed records of all unfinished work, oldest first."""
        return [*self.journal.records(status="unfinished")][::-1]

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
        records = self.journal.records(
            status=status, name=name, roots=roots, since_ms=since_ms, until_ms=until_ms
        )
        return [*itertools.islice(records, limit)]

    def next_due_ms(self) -> int | None:
        """When a stored timer or a rate limit next lets work go on."""
        return min(filter(None, (self._k.timers.next_ms(), self._k.gates.next_ms())), default=None)

    async def idle(self) -> None:
        """Wait until all work has ended, or waits for a time, a signal, an answer or code."""
        k = self._k
        while True:
            k.check_alive()
            await k.barrier.durable()
            if k.executing:
                await k.calm().wait()
            elif not k.writer.busy:
                return

    async def drain(self, timeout: Duration) -> bool:
        """Begin no new root work, and let running code finish. False if time ran out first."""
        k = self._k
        k.draining = True
        give_up_ms = k.loop.steady_ms() + round(seconds_of(timeout, "`timeout`") * 1000)
        while True:
            k.check_alive()
            await k.barrier.durable()
            # An unsafe call that waits for other work would be interrupted by the close.
            unsafe = (n.record.replay == "unsafe" for n in k.table.nodes.values())
            if not k.executing and not any(unsafe):
                if not k.writer.busy:
                    return True
            elif (left_ms := give_up_ms - k.loop.steady_ms()) > 0:
                await k.loop.wait(k.calm(), left_ms / 1000)
            else:
                return False

    async def resume(self) -> None:
        """Recover and run a harness that was opened with `paused=True`."""
        self._k.check_alive()
        if self.paused:
            await self._life.resume()

    async def retry(
        self,
        id: Target,
        *,
        new_id: str | None = None,
        repeat_interrupted: bool = False,
        repeat_compensated: bool | None = None,
    ) -> Handle[Any]:
        """Run failed work again as a new run, which reuses what the old one completed."""
        k = self._k
        k.check_open()
        await k.barrier.durable()
        if (record := k.table.resolve(id)) is None:
            raise HarnessError(f"there is no work {id!r} to retry")
        handle = inheritance.retry(k, record, new_id, repeat_interrupted, repeat_compensated)
        return await k.acknowledged(handle)

    async def prune(self, older_than: Duration) -> int:
        """Delete work that ended this long ago and that no live work needs. Gives the count."""
        self._k.check_alive()
        return await pruning.prune(self._k, seconds_of(older_than, "`older_than`"))

    async def backup(self, to: Location) -> None:
        """Copy all that is committed into a new journal, while work goes on."""
        k = self._k
        k.check_alive()
        await k.barrier.durable()
        await k.loop.in_thread(lambda: copy_journal(k.store.reopen, to))

    def apply(
        self,
        fn: Callable[Concatenate["Harness", P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Awaitable[T]:
        """`fn(h, ...)`. A function that goes through this also works on a blocking harness."""
        return fn(self, *args, **kwargs)
