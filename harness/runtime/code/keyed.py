"""Gives each operation of running code its key, and finds or starts the record that has it."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from harness.define.errors import DefinitionError, KeyConflict
from harness.define.handle import Handle
from harness.rules import keys, orders
from harness.rules.failures import failure
from harness.rules.orders import Order, Terms
from harness.rules.records import Ending, Record
from harness.runtime.code.attempt import Attempt
from harness.runtime.code.handles import current
from harness.runtime.io.loop import protected

T = TypeVar("T")
_KEYS_REMEMBERED_MAX = 10_000


@protected
class Keyed(Attempt):
    """An attempt that can start work."""

    prefix = ""  # Its key space.
    position = 0
    cut_short = False  # Whether its thread has learnt that it is to stop.

    def note_stop(self) -> None:
        """The running thread is told to stop. It may be a step's, that uses its owner's context."""
        for code in (self, current.get()):
            if isinstance(code, Keyed) and threading.get_ident() != self.services.loop.thread:
                code.cut_short = True

    def named(self, key: str) -> str:
        """A named key as part of an id."""
        return keys.named_key(key, self.services.bounds.key_chars_max)

    def key(self, key: str | None) -> str:
        """The last part of an operation's id."""
        if key is not None:
            return self.prefix + self.named(key)
        loop, thread = self.services.loop, threading.get_ident()
        here = loop.current_task() if thread == loop.thread else thread
        if self.reruns and here != self.home and not self.over:
            raise DefinitionError(
                f"{self.node.record.id} can run again, and its concurrent tasks may then go in "
                "another order: give this operation a `key=`, or use `ctx.start` from the body "
                "itself"
            )
        self.position += 1
        return f"{self.prefix}{self.position}"

    async def run_either(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Call a handler or a reconciler with this context, in a thread if it is a plain `def`."""
        if inspect.iscoroutinefunction(fn):
            return await fn(self, *args)

        def call() -> list[Any]:
            self.home = threading.get_ident()
            return [fn(self, *args)]

        (result,) = await self.services.loop.in_thread(call)
        self.home = self.services.loop.current_task()
        return await result if inspect.isawaitable(result) else result

    def relay(self, fn: Callable[[], Awaitable[T]]) -> T:
        """From the code's thread, await `fn()` on the event loop."""

        async def relayed() -> T:
            current.set(self)
            self.check_active()
            return await fn()

        self.relays = [] if self.relays is None else self.relays
        try:
            return self.services.loop.run_from_thread(relayed, self.relays)
        except BaseException:
            if self.is_cancelled or self.stopped:
                self.note_stop()
            raise

    def on_loop(self, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn` on the event loop, from there or from the code's thread."""
        if threading.get_ident() == self.services.loop.thread:
            return fn(*args)

        async def call() -> T:
            return fn(*args)

        return self.relay(call)

    def start_work(self, work: Any, part: str, terms: Terms | None) -> Handle[Any]:
        """`attach`, for a call or a task."""
        order = self.services.describe(work)
        order.ending = self.too_deep() or order.ending
        return self.attach(order, part, terms)

    def too_deep(self) -> Ending | None:
        """The ending of any work that this starts, if it is nested too deeply."""
        if self.node.record.id.count("/") + 2 <= (depth_max := self.services.bounds.depth_max):
            return None
        why = f"calls are nested more than `depth_max`, {depth_max}, levels deep"
        return failure("invalid_arguments", why)

    def attach(
        self,
        order: Order,
        part: str,
        terms: Terms | None = None,
        if_new: Callable[[], object] | None = None,
    ) -> Handle[Any]:
        """The work with this key, which is started, after `if_new()`, unless it exists."""
        self.check_active()
        services, node = self.services, self.node
        id = f"{node.record.id}/{part}"
        existing = services.table.record(id) if self._may_exist(part) else None
        if existing is not None and self._is_this(existing, order):
            services.starter.reattach(existing, order.definition)
            return Handle(id, services.handles, order.definition)
        if if_new is not None:
            if_new()
        handle = services.starter.child(node, id, order, self.space, terms, existing)
        if node.record.crashes:
            services.supervisor.note_progress(node)
        return handle

    def _may_exist(self, part: str) -> bool:
        node = self.node
        if part.isdigit():
            return node.restarted or node.record.attempt > 1 or node.record.rerun
        if node.keys is None or part in node.keys:
            return True
        node.keys = node.keys or set()
        node.keys.add(part)
        if len(node.keys) > _KEYS_REMEMBERED_MAX:
            node.keys = None
        return False

    def _is_this(self, existing: Record, order: Order) -> bool:
        """Whether a key's record is of this work. False if this may take its place."""
        node = self.node
        stale = self.space == "body" and existing.owner_visit != node.record.visit
        # A wait that format 1 aborted has forgotten its time.
        blank = order.wait is not None and existing.wait is None and existing.redo is not None
        same = orders.is_same(existing, order, self.services.handles)
        if same and not stale and not blank:
            return True
        if existing.redo == "any":
            return False
        if same:
            raise KeyConflict(
                f"{existing.id} is from an earlier phase, or an earlier visit to this one, so its "
                "result may be stale: put a counter in the key, or read it with `ctx.child`"
            )
        error = orders.conflict(existing, order)
        reruns = self.is_rerun and not stale
        raise self.mismatch(error, order.by_model) if reruns else error
