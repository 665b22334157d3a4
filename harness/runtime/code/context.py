"""The `Context` that running code is given. That protocol says what each method promises."""

import functools
import inspect
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import datetime
from typing import Any

import msgspec

from harness.define.closures import StepTool
from harness.define.context import Caller
from harness.define.errors import DefinitionError, HarnessError, KeyConflict
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.policies import Duration
from harness.define.tool import Tool
from harness.define.values import Packed
from harness.rules import doubt, keys, transitions
from harness.rules.orders import Order, Terms, terms_of
from harness.runtime.code.publishing import Published
from harness.runtime.code.waiting import WaitingContext
from harness.runtime.core.admission import slot_of
from harness.runtime.io.loop import protected
from harness.runtime.io.output import Output


@protected
class RunningContext(WaitingContext):
    """The facts about running code, the work that it starts, and what it reports."""

    _mapped = 0
    _last_stream: object = object()  # Its name has been checked.
    _published: dict[str, Published | None] | None = None  # By earlier runs of this code.
    _earlier: tuple[int, int] | None = None  # The span of `seq` in which they did.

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
        return self.node.restarted or self.node.record.rerun

    @property
    def cancelled(self) -> bool:
        if cancelled := self.is_cancelled:
            self.note_stop()
        return cancelled

    @property
    def deps(self) -> Any:
        return self.services.harness().deps

    @property
    def harness(self) -> Any:
        return self.services.harness()

    @property
    def metadata(self) -> Mapping[str, Any]:
        return msgspec.json.decode(self.node.root.metadata) or {}

    @property
    def idempotency_key(self) -> str:
        record, loop = self.node.record, self.services.loop
        if record.replay == "safe" and self.space == "body" and not self.definition.read_only:
            if 0 <= record.vouched < self.services.restored_seq():
                self.on_loop(self._check_key)
            if not (record.used_key or self.read_key):
                self.read_key = True
                if threading.get_ident() == loop.thread:
                    self._store_key_use()
                else:
                    loop.from_thread(self._store_key_use)
        return record.idempotency_key(self.node.root)

    def _check_key(self) -> None:
        """In a restored backup, refuse a key under which the original may have done other work."""
        id, services = self.node.record.id, self.services
        line = services.table.records([id, *keys.above(id)]).values()
        if not doubt.may_use_key(line, services.restored_seq()):
            raise self.mismatch(KeyConflict(doubt.KEY_IN_DOUBT), False)

    def _store_key_use(self) -> None:
        if not self.over:
            self.services.table.save(self.node, transitions.use_key(self.node.record, True))

    @property
    def caller(self) -> Caller | None:
        parent = self.node.record.parent
        return None if parent is None else Caller(parent, self.node.caller_name)

    @property
    def scratch(self) -> dict[Any, Any]:
        if self.node.scratch is None:
            self.node.scratch = {}
        return self.node.scratch

    @property
    def outcome(self) -> Outcome[Any]:
        if self.space != "abort":
            raise DefinitionError(
                f"{self.id} has no outcome yet: only its abort handler can read it"
            )
        return self.services.handles.read(self.node.record)

    async def call(
        self,
        work: Any,
        *,
        key: str | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
    ) -> Any:
        handles = self.services.handles
        self.check_wait(handles)
        terms = None if timeout is None and priority is None else self._terms(timeout, priority)
        handle = self.start_work(work, self.key(key), terms)
        return handles.read(await handles.end_of(handle, self), handle).unwrap()

    def call_blocking(
        self,
        work: Any,
        *,
        key: str | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
    ) -> Any:
        if threading.get_ident() == self.services.loop.thread:
            raise DefinitionError("`call_blocking` would stall every task: use `await ctx.call`")
        terms, part = self._terms(timeout, priority), self.key(key)
        return self.relay(lambda: self.start_work(work, part, terms).result())

    def start(
        self,
        work: Any,
        *,
        key: str | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
        at: Duration | datetime | None = None,
        background: bool = False,
    ) -> Handle[Any]:
        plain = timeout is None and priority is None and at is None and not background
        terms = None if plain else self._terms(timeout, priority, at, background)
        return self.on_loop(self.start_work, work, self.key(key), terms)

    async def step(
        self,
        name: str,
        fn: Callable[..., Any],
        *,
        key: str | None = None,
        args: Mapping[str, Any] | None = None,
        result: Any = None,
        timeout: Duration | None = None,
        by_model: bool = False,
        **options: Any,
    ) -> Any:
        services, tool = self.services, StepTool(name, fn, args or {}, result, options)  # type: ignore[arg-type]
        self.check_wait(services.handles)
        data, value = tool.input.pack(tool.shown, services.bounds.value_bytes_max)
        order = Order("tool", name, data, 1, tool, value, self.too_deep(), by_model)
        terms = None if timeout is None else self._terms(timeout)
        services.registry.add_limits(tool)
        handle = self.attach(order, self.key(key), terms)
        return services.handles.read(await services.handles.end_of(handle, self), handle).unwrap()

    def _terms(self, *options: Any) -> Terms:
        return terms_of(self.services.now_ms(), *options)

    async def map(
        self,
        works: Iterable[Any],
        *,
        window: int = 100,
        each: Callable[[Outcome[Any]], object] | None = None,
        key: str | Callable[[Any], str] | None = None,
    ) -> list[Any]:
        if not isinstance(window, int) or window < 1:
            raise DefinitionError(f"`window` must be a whole number from 1, not {window!r}")
        handles = self.services.handles
        self.check_wait(handles)
        stem = None if key is None or callable(key) else f"{self.prefix}@map.{self.named(key)}."

        def key_of(n: int, work: Any) -> str:
            if callable(key):
                return self.prefix + self.named(key(work))
            return self.key(None) if stem is None else f"{stem}{n}"

        # The window moves in order, so a replay starts the same works at the same points.
        started = (self.start_work(work, key_of(n, work), None) for n, work in enumerate(works, 1))
        flight, results = deque[Handle[Any]](), []
        try:
            flight += itertools.islice(started, window)
            while flight:
                outcome = await handles.outcome_of(flight.popleft())
                if each is None:
                    results.append(outcome.unwrap())
                elif inspect.isawaitable(handling := each(outcome)):
                    await handling
                self._mapped += 1
                if self.node.mapped is None:
                    self._report_soon()
                self.node.mapped = self._mapped
                flight += itertools.islice(started, 1)
        except Exception:
            # The end of this code would leave these in doubt. More may begin while it waits.
            while not (self.is_cancelled or self.stopped or self.conflict) and (
                ids := [*self._unsafe_calls(handle.id for handle in flight)]
            ):
                for id in ids:
                    await handles.end_of(handles.handle_for(id), self)
                await self.services.loop.pause()  # Their callers go first.
            raise
        return results

    def _unsafe_calls(self, ids: Iterable[str]) -> Iterator[str]:
        """Those in or below some work that are under way, or wait for no person and no time."""
        for node in filter(None, map(self.services.table.nodes.get, ids)):
            tool, record = node.definition, node.record
            if not (isinstance(tool, Tool) and tool.has_effect):
                yield from self._unsafe_calls(node.children or ())
            elif record.ended_ms is None and (
                record.began_ms is not None or not (tool.approval or record.wait)
            ):
                yield record.id

    async def child(self, key: str | int) -> Handle[Any] | None:
        services, part = self.services, key if isinstance(key, int) else self.named(key)
        record = services.table.record(f"{self.id}/{keys.body_space(self.node.record.era)}{part}")
        mine = self.node.record
        taken = isinstance(key, int) and 0 < key <= mine.position
        if record is None and taken and mine.forgot != "nothing":
            raise HarnessError(
                f"{self.id}/{key} has been pruned: give it a `key=`, or keep its handle in a field"
            )
        if record is not None and record.unaccounted and record.redo is None:
            services.starter.reattach(record)
        return None if record is None else Handle(record.id, services.handles)

    def limited(self, arguments: Any) -> AbstractAsyncContextManager[None]:
        if not self.definition.limits or self.node.slot is not None:
            return nullcontext()
        places = slot_of(self.definition, arguments, rates=True)
        return self.services.supervisor.slot(self.node, self, places)

    def output(self, text: str | bytes) -> None:
        node, loop = self.node, self.services.loop
        if self.over:
            return
        if node.output is None:
            node.output = Output(node.record.output, self.services.bounds.output_bytes_max)
        if node.output.write(text):
            if threading.get_ident() == loop.thread:
                self._report_soon()
            else:
                loop.from_thread(self._report_soon)

    def details(self, value: Any) -> Any:
        if threading.get_ident() == self.services.loop.thread:
            return self._details(value)
        return self.relay(lambda: self._details(value))

    async def _details(self, value: Any) -> None:
        if not self.over:
            self.node.details = self.services.pack(value)
            await self.flush()

    def append(self, stream: str, entry: Any, *, live: bool = False, at_once: bool = False) -> None:
        services, node = self.services, self.node
        if threading.get_ident() != services.loop.thread:
            self.on_loop(functools.partial(self.append, stream, entry, live=live, at_once=at_once))
            return
        if is_new := stream is not self._last_stream:
            keys.check_stream(stream, services.bounds.key_chars_max)
        data = (entry.json if type(entry) is Packed else bytes(services.pack(entry))).decode()
        if self.over:
            self.check_active()
        record, self._last_stream = node.record, stream
        if is_new and stream.endswith("/@" + record.id) and stream not in record.streams:
            services.table.save(node, transitions.own_stream(record, stream))
        if live:
            self._publish(stream, data)
        elif at_once:
            services.writer.entry(stream, data, record.id)
        elif self.entries is None:
            self.entries = [(stream, data)]
        else:
            self.entries.append((stream, data))

    def _publish(self, stream: str, entry: str) -> None:
        services, record, code = self.services, self.node.record, self.prefix
        if self._published is None:
            self._published = {}
            if marks := [seq for by, _, seq in record.published if by == code]:
                self._earlier = min(marks), services.writer.seq
        if stream not in self._published:
            # In the commit of the first entry, so that no rerun can miss one.
            noted = transitions.publish(record, stream, code, services.writer.seq)
            if noted is not record:
                services.table.save(self.node, noted)
            journal, span = services.journal, self._earlier
            self._published[stream] = span and Published(journal, stream, record.id, *span)
        if not ((earlier := self._published[stream]) and earlier.take(entry)):
            services.writer.entry(stream, entry, record.id)

    async def flush(self) -> None:
        if not self.over:
            self.services.supervisor.store_report(self.node)
        await self.services.barrier.durable()

    def _report_soon(self) -> None:
        if not self.over:
            self.services.supervisor.report_soon(self.node)
