"""The `Context` that running code is given."""

import functools
import inspect
import itertools
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import force_setattr, replace

from harness.define.context import Caller
from harness.define.errors import BadValue, DefinitionError, KeyConflict
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.policies import Duration, until_ms_of
from harness.define.schema import schema_of
from harness.define.steps import signal_name
from harness.define.values import Codec, codec_of, storable
from harness.rules import keys, transitions
from harness.rules.records import NULL, Asked, Asleep, Ending, Receiving, Record, Wait
from harness.runtime import inheritance, starting
from harness.runtime.io.loop import protected
from harness.runtime.output import Output
from harness.runtime.running import Run
from harness.runtime.starting import Order
from harness.runtime.waits import current

T = TypeVar("T")
_REPORT_MS = 100
_KEYS_REMEMBERED_MAX = 10_000


@protected
class Running(Run):
    """See `Context` for what each method promises."""

    prefix = ""  # The key space.
    position = 0
    in_unsafe_tool = False

    @property
    def id(self) -> str:
        return self.node.record.id

    @property
    def name(self) -> str:
        return self.node.record.name

    @property
    def attempt(self) -> int:
        return self.node.record.attempt

    @property
    def restarted(self) -> bool:
        return self.node.restarted

    @property
    def deps(self) -> Any:
        return self.k.harness.deps

    @property
    def harness(self) -> Any:
        return self.k.harness

    @property
    def metadata(self) -> Mapping[str, Any]:
        return msgspec.json.decode(self.node.root.metadata) or {}

    @property
    def idempotency_key(self) -> str:
        return self.node.record.idempotency_key(self.node.root)

    @property
    def caller(self) -> Caller | None:
        parent = self.node.record.parent
        return None if parent is None else Caller(parent, self.node.caller_name)

    @property
    def scratch(self) -> dict[Any, Any]:
        if self.node.scratch is None:
            self.node.scratch = {}
        return self.node.scratch

    async def call(
        self, work: Any, *, key: str | None = None, timeout: Duration | None = None
    ) -> Any:
        self.check_wait(self.k)
        handle, waits = self._start(work, self._key(key), timeout, False), self.k.waits
        return waits.read(await waits.end_of(handle, self), handle).unwrap()

    def call_blocking(
        self, work: Any, *, key: str | None = None, timeout: Duration | None = None
    ) -> Any:
        if threading.get_ident() == self.k.loop.thread:
            raise DefinitionError("`call_blocking` would stall every task: use `await ctx.call`")
        part = self._key(key)
        return self._relay(lambda: self._start(work, part, timeout, False).result())

    def start(
        self,
        work: Any,
        *,
        key: str | None = None,
        timeout: Duration | None = None,
        background: bool = False,
    ) -> Handle[Any]:
        if threading.get_ident() == self.k.loop.thread:
            return self._start(work, self._key(key), timeout, background)
        return self._on_loop(self._start, work, self._key(key), timeout, background)

    async def map(
        self,
        works: Iterable[Any],
        *,
        window: int = 100,
        each: Callable[[Outcome[Any]], object] | None = None,
        key: str | None = None,
    ) -> list[Any]:
        if not isinstance(window, int) or window < 1:
            raise DefinitionError(f"`window` must be a whole number from 1, not {window!r}")
        self.check_wait(self.k)
        stem = None if key is None else f"{self.prefix}@map.{self._named(key)}."
        # The window moves in order, so a replay starts the same works at the same points.
        started = (
            self._start(work, self._key(None) if stem is None else f"{stem}{n}", None, False)
            for n, work in enumerate(works, 1)
        )
        flight, results, done = deque(itertools.islice(started, window)), [], 0
        while flight:
            outcome = await self.k.waits.outcome_of(flight.popleft())
            if each is None:
                results.append(outcome.unwrap())
            elif inspect.isawaitable(handling := each(outcome)):
                await handling
            done += 1
            if self.node.details is None:
                self._report_soon()
            self.node.details = Raw(b'{"done":%d}' % done)
            flight += itertools.islice(started, 1)
        return results

    async def child(self, key: str | int) -> Handle[Any] | None:
        id = f"{self.id}/{key if isinstance(key, int) else self._named(key)}"
        return None if self.k.table.record(id) is None else Handle(id, self.k.waits)

    async def sleep(self, seconds: Duration | datetime, *, key: str | None = None) -> None:
        self._check_durable_wait("sleep")
        wait = Asleep(until_ms_of(seconds, self.k.now_ms()))
        await self._keyed_wait(Order("sleep", "sleep", NULL), self._key(key), wait)

    async def receive(
        self, signal: type[T], *, timeout: Duration | None = None, key: str | None = None
    ) -> T:
        self._check_durable_wait("receive")
        name, codec = signal_name(signal), codec_of(signal)
        wait = Receiving(name, None if timeout is None else until_ms_of(timeout, self.k.now_ms()))
        value, _ = await self._keyed_wait(Order("receive", name, NULL), self._key(key), wait, codec)
        return codec.decode(value, self.k.waits)  # type: ignore[no-any-return]

    async def ask(
        self,
        answer: type[T],
        prompt: str,
        *,
        key: str | None = None,
        timeout: Duration | None = None,
        secret: bool = False,
    ) -> T:
        self.check_wait(self.k)
        return await self.ask_at(self._key(key), answer, prompt, timeout, secret)

    async def ask_at(
        self, part: str, answer: type[T], prompt: str, timeout: Duration | None, secret: bool
    ) -> T:
        """Ask under a key, and then others while its answer is lost, unfit or not for this."""
        codec, asked = codec_of(answer), Asked(storable(prompt), schema_of(answer), secret)
        order = Order("question", "question", self.k.pack(asked))
        for time in itertools.count(1):
            wait = None if timeout is None else Asleep(until_ms_of(timeout, self.k.now_ms()))
            again = part if time == 1 else f"@again.{time}.{part}"
            if self._asked_otherwise(again, asked):
                continue
            value, id = await self._keyed_wait(order, again, wait, codec)
            if data := (self.node.secrets or {}).get(id) if secret else value:
                try:
                    return codec.decode(data, self.k.waits)  # type: ignore[no-any-return]
                except BadValue:
                    pass
        raise AssertionError("unreachable")

    def _asked_otherwise(self, part: str, asked: Asked) -> bool:
        """Whether an earlier run asked something else here. If that is open, it is closed."""
        record = self.k.table.record(f"{self.id}/{part}")
        if record is None or record.kind != "question":
            return False
        if record.owner_visit != self.node.record.visit and self.space == "body":
            return False
        before = msgspec.json.decode(record.input, type=Asked)
        if (before.prompt, before.secret) != (asked.prompt, asked.secret):
            self.k.request_abort(record, "leftover")
            return True
        return record.abort_reason == "leftover"

    async def memo(self, key: str, value: T) -> T:
        codec, part = codec_of(type(value)), self.prefix + self._named(key)
        order = Order("memo", "memo", NULL, refusal=Ending("completed", self.k.pack(value)))
        record = await self._completed(self._child(order, part))
        try:
            return codec.decode(record.value, self.k.waits)  # type: ignore[no-any-return]
        except BadValue:  # This run's value is of another type, such as None.
            return msgspec.json.decode(record.value)  # type: ignore[no-any-return]

    def output(self, text: str | bytes) -> None:
        node, loop = self.node, self.k.loop
        if self.over:
            return
        if node.output is None:
            node.output = Output(node.record.output, self.k.bounds.output_bytes_max)
        if node.output.write(text):
            if threading.get_ident() == loop.thread:
                self._report_soon()
            else:
                loop.from_thread(self._report_soon)

    async def details(self, value: Any) -> None:
        if not self.over:
            self.node.details = self.k.pack(value)
            await self.flush()

    def append(self, stream: str, entry: Any, *, at_once: bool = False) -> None:
        if threading.get_ident() != self.k.loop.thread:
            self._on_loop(functools.partial(self.append, stream, entry, at_once=at_once))
            return
        data = self.k.pack_entry(stream, entry)
        if self.over:
            self.check_active()
        if at_once:
            self.k.writer.event(self.node.record.id, "entry", data, 0, stream)
        elif self.entries is None:
            self.entries = [(stream, data)]
        else:
            self.entries.append((stream, data))

    async def flush(self) -> None:
        if not self.over:
            self.k.store_report(self.node)
        await self.k.barrier.durable()

    def _report_soon(self) -> None:
        if not self.over:
            self.k.reports.set(self.id, self.k.loop.steady_ms() + _REPORT_MS)

    def _named(self, key: str) -> str:
        return keys.named_key(key, self.k.bounds.key_chars_max)

    def _key(self, key: str | None) -> str:
        """The last part of an operation's id."""
        if key is not None:
            return self.prefix + self._named(key)
        loop, thread = self.k.loop, threading.get_ident()
        here = loop.current_task() if thread == loop.thread else thread
        if self.reruns and here != self.home and not self.over:
            raise DefinitionError(
                f"{self.id} can run again, and its concurrent tasks may then go in another order: "
                "give this operation a `key=`, or use `ctx.start` from the body itself"
            )
        self.position += 1
        return f"{self.prefix}{self.position}"

    def _relay(self, fn: Callable[[], Awaitable[T]]) -> T:
        async def relayed() -> T:
            current.set(self)
            self.check_active()
            return await fn()

        self.relays = [] if self.relays is None else self.relays
        return self.k.loop.run_from_thread(relayed, self.relays)

    def _on_loop(self, fn: Callable[..., T], *args: Any) -> T:
        async def call() -> T:
            return fn(*args)

        return self._relay(call)

    def _start(
        self, work: Any, part: str, timeout: Duration | None, background: bool
    ) -> Handle[Any]:
        k = self.k
        order = starting.describe(work, k.registry.definitions, k.bounds.value_bytes_max, k.waits)
        if self.node.record.id.count("/") + 2 > k.bounds.depth_max:
            why = f"calls are nested more than `depth_max`, {k.bounds.depth_max}, levels deep"
            order.refusal = transitions.failure("invalid_arguments", why)
        return self._child(order, part, timeout, background)

    def _child(
        self,
        order: Order,
        part: str,
        timeout: Duration | None = None,
        background: bool = False,
        wait: Wait | None = None,
    ) -> Handle[Any]:
        """The work with this key, which is started unless it exists."""
        self.check_active()
        k, node = self.k, self.node
        owner = node.record
        id = f"{owner.id}/{part}"
        if self._may_exist(part) and (existing := k.table.record(id)) is not None:
            self._check_reuse(existing, order)
            return Handle(id, k.waits, order.definition)
        inherited = (
            inheritance.claim(k, node, self.space, part, order) if node.root.retry_of else {}
        )
        record = starting.new_record(k, id, order, timeout)
        if owner.visit:
            force_setattr(record, "owner_visit", owner.visit)
        if background or wait or inherited or self.space != "body" or owner.unhooked:
            unhooked = owner.unhooked or self.space == "hook"
            own = {
                "background": background,
                "wait": wait,
                "space": self.space,
                "unhooked": unhooked,
            }
            record = replace(record, **own, **inherited)
        handle = starting.launch(k, record, order, node)
        if inherited:
            inheritance.resend_signals(k, node, record)
        self.note_progress()
        return handle

    def _may_exist(self, part: str) -> bool:
        node = self.node
        if part.isdigit():
            return node.restarted or node.record.attempt > 1
        if node.keys is None or part in node.keys:
            return True
        node.keys.add(part)
        if len(node.keys) > _KEYS_REMEMBERED_MAX:
            node.keys = None
        return False

    def _check_reuse(self, existing: Record, order: Order) -> None:
        starting.check_same(existing, order, self.k.waits)
        if self.space == "body" and existing.owner_visit != self.node.record.visit:
            raise KeyConflict(
                f"{existing.id} is from an earlier phase, or an earlier visit to this one, so its "
                "result may be stale: put a counter in the key, or read it with `ctx.child`"
            )

    def _check_durable_wait(self, name: str) -> None:
        if self.in_unsafe_tool:
            raise DefinitionError(
                f"{self.name} is unsafe, so a restart would end its `ctx.{name}`: declare it with "
                "`replay='safe'`, and move its effect into a tool of its own"
            )
        self.check_wait(self.k)

    async def _keyed_wait(
        self, order: Order, part: str, wait: Wait | None, codec: Codec | None = None
    ) -> tuple[Raw, str]:
        k, handle = self.k, self._child(order, part, wait=wait)
        if codec is None or (node := k.table.live(handle.id)) is None:
            return (await self._completed(handle)).value, handle.id
        receivers = self.node.receivers = self.node.receivers or {}
        node.codec = codec
        if order.kind == "question":
            k.writer.after(functools.partial(k.mail.show, node))
        else:
            receivers[node] = None
        k.advance(node)
        try:
            return (await self._completed(handle)).value, handle.id
        finally:
            if node in receivers:  # No code listens any more, so it mustn't use up a signal.
                del receivers[node]
                node.codec = None

    async def _completed(self, handle: Handle[Any]) -> Ending:
        record = await self.k.waits.end_of(handle)
        if record.status != "completed" or record.ending is None:
            self.k.waits.read(record).unwrap()
        return record.ending or Ending("completed")
