"""One run of an author's code: a phase, a tool's body, its hooks or an abort handler."""

import functools
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, cast

import trio
from msgspec.structs import replace

from harness.define.context import Context
from harness.define.definition import Definition
from harness.define.errors import DefinitionError, HarnessError, JournalError
from harness.rules.records import Record, Space
from harness.runtime import admission, failures
from harness.runtime.gates import Rule
from harness.runtime.io.loop import Job, protected
from harness.runtime.table import Node
from harness.runtime.waits import current

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

log = logging.getLogger("harness")
_OWN_DEADLINE = (
    "{} waits for durable work under a deadline of its own, and a replay could take the other "
    "branch: pass `timeout=` to the call or the wait, where it is stored"
)


@protected
class Run(Job):
    """The life of one run. Subclasses give its `code`, and `settle` what came of it."""

    space: ClassVar[Space] = "body"
    unbegun: Record | None = None  # The record as it was, until the code really begins.
    timeout: float | None = None
    reruns = True
    entered = over = timed_out = parked = wait_was_cut = False
    failures_seen = 0
    home: object = None  # The task or thread that runs the code itself.
    relays: list[Job] | None = None  # What its thread is waiting for on the event loop.
    entries: list[tuple[str, str]] | None = None
    lacks_slot: list[Rule] | None = None

    def __init__(self, k: "Scheduler", node: Node, definition: Definition) -> None:
        super().__init__()
        self.awaiting: list[str] = []
        self.k, self.node, self.definition = k, node, definition

    def code(self) -> Awaitable[Any]:
        """Call the author's code."""
        raise NotImplementedError

    def settle(self, result: Any, error: BaseException | None) -> None:
        """Store what the code returned or raised."""
        raise NotImplementedError

    def schedule(self, early: bool) -> None:
        """Run once all that is decided so far is durable or, if `early`, without waiting."""
        k = self.k
        self.node.run = cast("Any", self)
        k.executing += 1
        if early:
            self._submit()
        else:
            k.writer.after(self._submit)

    def _submit(self) -> None:
        if self.k.starting_line is None:
            self.k.loop.submit(self)
        else:
            self.k.starting_line.append(self)

    async def run(self) -> None:
        if self.over:
            return
        k, node = self.k, self.node
        self.entered, self.home = True, k.loop.current_task()
        current.set(cast("Any", self))
        if self.timeout is not None:
            k.timeouts.set(node.record.id, k.loop.steady_ms() + round(self.timeout * 1000))
        result = error = None
        try:
            if node.record.replay == "unsafe":
                k.store.confirm()  # After a freeze, a new owner may have ended it as interrupted.
            result = await (self._observed() if k.registry.wrappers else _exposed(self.code))
        except BaseException as raised:
            error = raised
            teardown = next(filter(k.loop.is_teardown, failures.leaves(raised)), None)
            if teardown is not None and not self.cancelled:
                k.loop.on_error(teardown)
        self.over = True
        if self.timeout is not None:
            k.timeouts.set(node.record.id, None)
        if node.output is not None or node.details is not None:
            k.store_report(node)
        node.run = None
        if self.wait_was_cut and (error is None or isinstance(error, TimeoutError)):
            error = DefinitionError(_OWN_DEADLINE.format(node.record.id))
        try:
            self.settle(result, error)
        except Exception as flaw:  # What the code returned can hold more of its author's code.
            if isinstance(flaw, JournalError):
                k.loop.on_error(flaw)
            elif not self.stopped:
                k.conclude(node, failures.ending_of(flaw))
        self._leave()

    async def _observed(self) -> Any:
        with ExitStack() as stack:
            for wrapper in self.k.registry.wrappers:
                stack.enter_context(_Observer(wrapper, cast(Context, self)))
            return await _exposed(self.code)

    def _leave(self) -> None:
        k, node = self.k, self.node
        if node.slot is not None:
            admission.give_back(k, node, claim=False)
        try:
            k.advance(node)
            if node is k.suspects.on_trial:
                k.suspects.try_next()
        finally:  # Or the close would wait for it, after a failed read.
            if not self.parked:
                k.rest()

    @property
    def stopped(self) -> bool:
        """Whether an abort or a close means that nothing more of this code counts."""
        return self.k.closing or (self.node.record.stopping and self.space != "abort")

    def commit_entries(self) -> None:
        """Add what the code appended to the commit that records its success."""
        for stream, entry in self.entries or ():
            self.k.writer.event(self.node.record.id, "entry", entry, 0, stream)

    def abort(self) -> None:
        """Call off code that has not begun, and take back the record that says it has."""
        if self.entered or self.over:
            return
        k, node, before = self.k, self.node, self.unbegun
        self.over, node.run = True, None
        if before is not None:
            names = "began_ms", "replay", "handler", "phase", "state", "exclusive"
            k.table.save(node, replace(node.record, **{n: getattr(before, n) for n in names}))
        k.rest()

    def cancel(self) -> None:
        if not self.over:
            self._stir()
            super().cancel()
            for relay in self.relays or ():
                relay.cancel()

    def time_out(self) -> None:
        """End this attempt."""
        self.timed_out = True
        self.cancel()

    def check_active(self) -> None:
        """Refuse an operation from code that has ended, or has been told to."""
        if self.over or self.cancelled or self.stopped:
            why = "has ended" if self.over else "is being stopped"
            raise HarnessError(f"this code of {self.node.record.id} {why}, and can start nothing")
        if self.wait_was_cut:
            raise DefinitionError(_OWN_DEADLINE.format(self.node.record.id))

    def check_wait(self, k: "Scheduler") -> bool:
        """Whether a wait counts as this code's. Refuses one that a replay couldn't repeat."""
        if k is not self.k or self.over:
            return False
        if self.reruns and k.loop.under_deadline():
            raise DefinitionError(_OWN_DEADLINE.format(self.node.record.id))
        return True

    def wait_was_cancelled(self, failures_before: int) -> None:
        """Where deadlines can't be seen ahead, note one that struck. The code can't go on."""
        # A task group cancels its other waits when one fails, and a replay does the same.
        own = not self.cancelled and self.failures_seen == failures_before
        self.wait_was_cut |= own and self.reruns and not self.k.loop.sees_deadlines

    def note_progress(self) -> None:
        """Clear the count of crashes in a row."""
        if self.node.record.crashes:
            self.k.table.save(self.node, replace(self.node.record, crashes=0))

    def park(self, id: str) -> None:
        """Begin to wait for other work: give up the slot, and count as having made progress."""
        k, node = self.k, self.node
        self.awaiting.append(id)
        self.note_progress()
        if node.slot is not None and not self.cancelled:
            self.lacks_slot = [rule for rule in node.slot.rules if not rule.period_ms]
            admission.give_back(k, node, claim=False)
        if node is k.suspects.on_trial:
            k.suspects.try_next()
        if k.draining and (other := k.table.nodes.get(id)):
            k.advance(other)
        if not self.parked and not self.cancelled:
            self.parked = True
            k.rest()

    def unpark(self, id: str) -> None:
        """End a wait that `park` began."""
        self.awaiting.remove(id)
        if not self.awaiting and not self.over:
            self._stir()

    def _stir(self) -> None:
        if self.parked:
            self.parked = False
            self.k.executing += 1

    async def regain_slot(self) -> None:
        """After the last wait, queue for the limits again."""
        if self.awaiting or self.over or self.lacks_slot is None:
            return
        k, node, flag = self.k, self.node, self.k.loop.flag()
        rules, self.lacks_slot = self.lacks_slot, None
        then = functools.partial(k.loop.wake, flag)
        node.slot = k.gates.request(node.record.id, node.record.seq, rules, then)
        if not node.slot.granted:
            await flag.wait()


@trio.lowlevel.disable_ki_protection
async def _exposed(code: Callable[[], Awaitable[Any]]) -> Any:
    """Ctrl-C can interrupt an author's code, even if that never waits."""
    return await code()


class _Observer:
    """Runs an `around` wrapper, which can neither fail the code nor swallow its exception."""

    def __init__(self, wrapper: Callable[[Context], AbstractContextManager[None]], ctx: Context):
        self._wrapper, self._ctx = wrapper, ctx
        self._entered = ExitStack()

    def __enter__(self) -> None:
        try:
            self._entered.enter_context(self._wrapper(self._ctx))
        except Exception:
            log.exception("an observer of %s failed", self._ctx.id)

    def __exit__(self, *exception: Any) -> None:
        try:
            self._entered.__exit__(*exception)
        except Exception:
            log.exception("an observer of %s failed", self._ctx.id)
