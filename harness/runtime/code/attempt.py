"""The life of one attempt of an author's code: a phase, a body, hooks, or any cleanup."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, cast

import trio
from msgspec import Raw

from harness.define.context import Context
from harness.define.definition import Definition
from harness.define.errors import DefinitionError, HarnessError, JournalError, KeyConflict
from harness.rules import doubt, failures, transitions
from harness.rules.records import Record, Space
from harness.runtime.code.handles import Handles, current
from harness.runtime.code.services import Services
from harness.runtime.code.turns import Turns
from harness.runtime.core.node import Node
from harness.runtime.io.loop import Job, protected

log = logging.getLogger("harness")
_OWN_DEADLINE = (
    "{} waits for durable work under a deadline of its own, or cancels a wait before any other has "
    "ended, and a replay could take the other branch: pass `timeout=` to the call or the wait, "
    "where it is stored, or use `ctx.first`"
)


@protected
class Attempt(Job):
    """Subclasses give its `code`, and `settle` what came of it."""

    space: Space = "body"
    before_begin: Record | None = None  # The record as it was, until the code really begins.
    timeout: float | None = None
    on_thread = False  # Then it is there that it must `confirm`.
    reruns = True
    blocks = True  # Whether it can be left blocked, to run again on other code.
    entered = over = timed_out = idle = read_key = False
    home: object = None  # The task or thread that runs the code itself.
    relays: list[Job] | None = None  # What its thread is waiting for on the event loop.
    entries: list[tuple[str, str]] | None = None
    conflict: KeyConflict | None = None  # How it has been found to differ from an earlier run.

    # Its concurrent waits. One that it cancels is the loser of a race, or else can't be replayed.
    waits_ended = 0
    last_failure = 0, ""  # What `waits_ended` was when it read one, and whose that was.
    wait_was_cut = False
    _latecomers: set[object] | None = None  # The tasks that came to a race when it was over.
    to_lose: list[str] | None = None
    # If there are losses that it hasn't gone on from: how many came before, and the `seq` then.
    firm_losses: tuple[int, int] | None = None
    _turns: Turns | None = None

    def __init__(self, services: Services, node: Node, definition: Definition) -> None:
        self.is_cancelled = False
        self.stop_worker = None
        self.awaiting: dict[str, int] = {}
        self.services = services
        self.node = node
        self.definition = definition
        self._began_seq = services.writer.seq
        # The code may change its fields or arguments, so the node must read them afresh.
        self._value, node.value = node.value, None

    @property
    def value(self) -> Any:
        """Its fields or arguments. Read this late, the copy seldom outlives a collection."""
        if type(self._value) is Raw:
            self._value = self.definition.input.decode(self._value, self.services.handles)
        return self._value

    def code(self) -> Awaitable[Any]:
        """Call the author's code."""
        raise NotImplementedError

    def settle(self, result: Any, error: BaseException | None) -> None:
        """Store what the code returned or raised."""
        raise NotImplementedError

    async def run(self) -> None:
        if self.over:
            return
        services, node = self.services, self.node
        self.entered, self.home = True, services.loop.current_task()
        current.set(self)
        if node.record.lost:
            self.to_lose = [id for id, _ in node.record.lost]
        if self.timeout is not None:
            services.supervisor.set_timeout(node, self.timeout)
        result = error = None
        try:
            if node.record.replay == "unsafe" and not self.on_thread:
                services.confirm()  # After a freeze, a new owner may have ended it as interrupted.
            result = await (self._observed() if services.registry.wrappers else _exposed(self.code))
        except BaseException as raised:
            error = raised
            teardown = next(filter(services.loop.is_teardown, failures.leaves(raised)), None)
            if teardown is not None and not self.is_cancelled:
                services.loop.on_error(teardown)
        self.over, self.home, node.attempt = True, None, None
        try:
            self._store(result, error)
        finally:
            services.supervisor.leave(node, self)

    def _store(self, result: Any, error: BaseException | None) -> None:
        services, node = self.services, self.node
        if self.timeout is not None:
            services.supervisor.set_timeout(node, None)
        if node.output is not None or node.details is not None or node.mapped is not None:
            services.supervisor.store_report(node)
        if self.read_key:  # Its thread's word of that may not have come yet.
            void = error is not None and not self.is_rerun and failures.says_no_effect(error)
            services.table.save(node, transitions.use_key(node.record, not void))
        try:
            if error is not None or self.wait_was_cut or self.conflict is not None:
                self._store_trouble(result, error)
            else:
                self.settle(result, None)
        except JournalError as flaw:
            services.loop.on_error(flaw)
        except Exception as flaw:  # What the code returned can hold more of its author's code.
            if not self.stopped:
                services.endings.conclude(node, failures.ending_of(flaw))

    @property
    def is_rerun(self) -> bool:
        """Whether this code has run before, perhaps as an earlier release had it."""
        return self.node.restarted or self.node.record.rerun or self.node.record.attempt > 1

    def _store_trouble(self, result: Any, error: BaseException | None) -> None:
        node = self.node
        if self.wait_was_cut and (error is None or isinstance(error, TimeoutError)):
            error = DefinitionError(_OWN_DEADLINE.format(node.record.id))
        if self._is_blocked(error):
            return
        if error is not None and self.firm_losses is not None and not self.is_cancelled:
            # It was the error that cancelled the other waits, and it may not come again.
            count, seq = self.firm_losses
            lost = node.record.lost[:count]
            self.services.table.save(node, transitions.lose_waits(node.record, lost))
            self.services.mail.undo_put_backs(node, seq)
        self.settle(result, error)

    def _is_blocked(self, error: BaseException | None) -> bool:
        """Block code that no longer fits what is stored. Failing would undo work that is sound."""
        conflict = self.conflict
        if error is not None and not self.stopped and self._awaits_its_loop(error):
            return True
        if conflict is None and error is not None and self.is_rerun:
            conflict = next((e for e in failures.leaves(error) if type(e) is KeyConflict), None)
        if conflict is None or not self.blocks or self.stopped:
            return False
        self._block(failures.describe(conflict))
        return True

    def _awaits_its_loop(self, error: BaseException) -> bool:
        """Block code that was written for the event loop of an earlier runner."""
        services, record, loop = self.services, self.node.record, failures.loop_needed(error)
        if loop in (None, services.loop.name) or loop not in services.journal.loops():
            return False
        if self.space == "body" and record.kind == "tool" and record.replay == "unsafe":
            services.endings.doubt(self.node, doubt.WRONG_LOOP)
        elif not self.blocks and self.space != "reconcile":
            return False
        self._block(failures.why_wrong_loop(loop or ""))
        return True

    def _block(self, why: str) -> None:
        self.node.restarted = True
        self.services.starter.unconfirm_below(self.node)
        self.services.table.block(self.node, "rerun", why)

    def mismatch(self, error: KeyConflict, by_model: bool) -> KeyConflict:
        """Note that this code doesn't fit what an earlier run stored, so that it can't go on.

        A model or a script is told instead, since its next choice is its own to make.
        """
        if self.blocks and not by_model and not self.definition.keeps_own_record:
            self.conflict = self.conflict or error
        return error

    def cannot_read(self, error: KeyConflict) -> KeyConflict:
        """Note that only other code can read some stored value, whoever made this call."""
        if self.blocks:
            self.conflict = self.conflict or error
        return error

    async def _observed(self) -> Any:
        with ExitStack() as stack:
            for wrapper in self.services.registry.wrappers:
                stack.enter_context(_Observer(wrapper, cast(Context, self)))
            return await _exposed(self.code)

    @property
    def stopped(self) -> bool:
        """Whether an abort or a close means that nothing more of this code counts."""
        record, stage = self.node.record, self.services.life.stage
        if record.ending is None and record.abort_reason is None:
            return stage == "closing" or stage == "closed"
        return self.space in ("body", "hook") or self.services.life.is_over

    def commit_entries(self) -> None:
        """Add what the code appended to the commit that records its success."""
        for stream, entry in self.entries or ():
            self.services.writer.entry(stream, entry, self.node.record.id)

    def call_off(self) -> None:
        """Call off code that has not begun, and take back the record that says it has."""
        if self.entered or self.over:
            return
        services, node = self.services, self.node
        self.over, node.attempt = True, None
        if self.before_begin is not None:
            services.table.save(node, transitions.take_back(node.record, self.before_begin))
        services.supervisor.count_down()

    def cancel(self) -> None:
        if not self.over:
            self.services.supervisor.resume(self.node, self)
            if self.is_cancelled and self.awaiting and self.stop_worker is not None:
                self.stop_worker()  # It caught the first one, and asyncio doesn't repeat that.
            super().cancel()
            for relay in self.relays or ():
                relay.cancel()

    def time_out(self) -> None:
        """End this attempt."""
        self.timed_out = True
        self.cancel()

    def check_active(self) -> None:
        """Refuse an operation from code that has ended, or has been told to."""
        if self.over or self.is_cancelled or self.stopped:
            why = "has ended" if self.over else "is being stopped"
            raise HarnessError(f"this code of {self.node.record.id} {why}, and can start nothing")
        if self.wait_was_cut:
            raise DefinitionError(_OWN_DEADLINE.format(self.node.record.id))
        if self.conflict is not None:
            raise self.conflict
        self.firm_losses = None

    def check_wait(self, handles: Handles) -> bool:
        """Whether a wait counts as this code's. Refuses one that a replay couldn't repeat."""
        if handles is not self.services.handles or self.over:
            return False
        if self.reruns and (deadline := self.services.loop.own_deadline()) < math.inf:
            if deadline > -math.inf:
                raise DefinitionError(_OWN_DEADLINE.format(self.node.record.id))
            if self.waits_ended:
                self._latecomers = self._latecomers or set()
                self._latecomers.add(self.services.loop.current_task())
        return True

    def begin_wait(self, id: str) -> None:
        """Begin to wait for other work."""
        self.services.supervisor.begin_wait(self.node, self, id)

    def end_wait(self, id: str) -> None:
        """End a wait that `begin_wait` began."""
        self.services.supervisor.end_wait(self.node, self, id)

    async def take_turn(self, end_seq: int, at_hand: bool) -> None:
        """Let the concurrent waits of a rerun end in the order in which their work did."""
        self._turns = self._turns or Turns(self.services.loop)
        if at_hand and not self._began_seq < end_seq <= self.services.writer.seq:
            await self._turns.replay(end_seq)
        elif at_hand or self._turns.are_given:
            await self._turns.follow(end_seq)

    def wait_ended(self) -> None:
        """Note a wait that has given its result, and so may have won a race."""
        self.waits_ended += 1
        if self.services.loop.current_task() is self.home:
            self.firm_losses = None  # On asyncio, it may have gone on before a loser was told.
        elif self.reruns and not (self.node.record.concurrent or self.is_cancelled or self.over):
            self.services.table.save(self.node, transitions.wait_concurrently(self.node.record))

    def wait_was_cancelled(self, id: str, ended_before: int) -> None:
        """Store the loser of a race, or note a deadline that has struck unseen."""
        if self.is_cancelled or self.over or not self.reruns:
            return
        node, (failed_at, failed) = self.node, self.last_failure
        if failed_at > ended_before and failed.rpartition("/")[0] != node.record.id:
            return  # A stranger can be retried unseen, and then nothing would cancel this again.
        task = self.services.loop.current_task()
        outrun = self.waits_ended > ended_before or task in (self._latecomers or ())
        if outrun or (task is not self.home and node.record.concurrent):
            lost = node.record.lost
            self.firm_losses = self.firm_losses or (len(lost), self.services.writer.seq)
            lost += ((id, failed),)
            self.services.table.save(node, transitions.lose_waits(node.record, lost))
        elif not self.services.loop.sees_deadlines:
            self.wait_was_cut = True

    async def lose(self, id: str) -> None:
        """Wait until cancelled, as the loser of this race was in an earlier run."""
        cast("list[str]", self.to_lose).remove(id)
        await self.services.loop.flag().wait()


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
