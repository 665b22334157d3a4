"""Runs phases, tools' bodies and abort handlers, and stores what comes of them."""

import functools
import threading
from collections.abc import Awaitable
from typing import Any

import msgspec
from msgspec.structs import replace

from harness.define.errors import BadValue, DefinitionError, HarnessError, InDoubt, KeyConflict
from harness.define.handle import Handle
from harness.define.policies import Retry, until_ms_of
from harness.define.steps import Done, Join, Next, Receive, Sleep, signal_name
from harness.define.task import TaskDefinition
from harness.define.tool import Tool
from harness.rules import keys, transitions
from harness.rules.records import Asleep, Ending, Joining, Receiving, Wait
from harness.runtime import failures
from harness.runtime.context import Running
from harness.runtime.hooks import AfterHooks


class _Body(Running):
    """Code that has attempts."""

    retry: Retry | None = None

    def completion(self, value: Any) -> Ending:
        k = self.k
        data, _ = self.definition.result.pack(value, k.bounds.value_bytes_max, k.waits)
        return Ending("completed", data)

    def failed(self, error: BaseException | None) -> Ending | None:
        """The ending for an error or a timeout, or None after storing the pause before a retry."""
        k, node, retry = self.k, self.node, self.retry
        if self.timed_out or error is None:
            ending = transitions.failure("timeout", f"it took more than {self.timeout:g} s")
            again = not self.in_unsafe_tool
        else:
            ending = failures.ending_of(error)
            again = retry is not None and failures.deserves_retry(error, retry)
        if retry is None or not again or node.record.attempt >= retry.attempts:
            return ending
        until_ms = until_ms_of(retry.pause_seconds(node.record.attempt), k.now_ms())
        k.table.save(node, transitions.back_off(node.record, until_ms), "retry", ending.message)
        return None


class PhaseBody(_Body):
    """One attempt of one phase."""

    definition: TaskDefinition

    def schedule(self, early: bool) -> None:
        record = self.node.record
        phase = self._phase = self.definition.phases[record.phase or ""]
        self.retry, self.timeout, self.position = phase.retry, phase.timeout, record.position
        self.reruns = record.replay == "safe" or phase.retry is not None
        Running.schedule(self, early)

    def code(self) -> Awaitable[Any]:
        node, phase = self.node, self._phase
        self._task, node.value = node.value, None
        if not phase.receives:
            return phase.fn(self._task, self)
        record, waits = node.record, self.k.waits
        if record.delivered is None:
            return phase.fn(
                self._task, self, waits.joined(node, msgspec.json.decode(record.delivery))
            )
        return phase.fn(
            self._task, self, phase.signals[record.delivered].decode(record.delivery, waits)
        )

    def settle(self, result: Any, error: BaseException | None) -> None:
        if self.stopped:
            return
        k, node = self.k, self.node
        if error is None and not self.timed_out:
            try:
                self._take(result)
                return
            except HarnessError as refusal:
                error = refusal
        conflicts = (
            [e for e in failures.leaves(error) if isinstance(e, KeyConflict)] if error else []
        )
        if conflicts and node.restarted:
            # The code changed under it. Failing would compensate for work that is sound.
            node.conflict, why = True, failures.describe(conflicts[0])
            k.table.save(node, replace(node.record, blocked=why, crashes=0), "blocked", why)
        elif ending := self.failed(error):
            k.conclude(node, ending)

    def _take(self, step: Any) -> None:
        k, node, definition = self.k, self.node, self.definition
        wait: Wait | None = None
        if type(step) is Next:
            then = definition.phase_name(step.phase, "Next")
        elif isinstance(step, Done):
            ending = self.completion(step.value)
            self.commit_entries()
            k.conclude(node, ending)
            return
        else:
            then, wait = self._wait_of(step)
        state, task = definition.input.pack(self._task, k.bounds.value_bytes_max, k.waits)
        record, position = node.record, self.position
        if node.restarted or record.attempt > 1:
            # An earlier run of this phase may have got further, and its keys are taken.
            while k.table.record(f"{record.id}/{position + 1}") is not None:
                position += 1
            node.restarted = False
        if self.entries:
            self.commit_entries()
        node.value = task if node.definition is definition else None
        record = transitions.checkpoint(record, state, definition.version, then, wait, position)
        k.table.save(node, record, "phase" if wait is None else "waiting", then)

    def _wait_of(self, step: Any) -> tuple[str, Wait]:
        name_of, now_ms = self.definition.phase_name, self.k.now_ms()
        if isinstance(step, Sleep):
            return name_of(step.then, "Sleep"), Asleep(until_ms_of(step.until, now_ms))
        if isinstance(step, Receive):
            name, then = signal_name(step.signal), name_of(step.then, "Receive")
            if name not in self.definition.phases[then].signals:
                raise DefinitionError(f"annotate the third parameter of {then} as {name}")
            late = step.on_timeout and name_of(step.on_timeout, "`on_timeout`")
            until_ms = None if step.timeout is None else until_ms_of(step.timeout, now_ms)
            return then, Receiving(name, until_ms, late or None)
        if not isinstance(step, Join):
            raise DefinitionError(
                f"the phase {self.node.record.phase} of {self.name} returned {step!r:.100}: return "
                "Done(value), Next, Sleep, Receive or Join"
            )
        if not all(isinstance(handle, Handle) for handle in step.handles):
            raise DefinitionError("Join takes a list of handles, as `ctx.start` returns")
        if step.policy not in ("all", "any", "fail_fast"):
            raise DefinitionError("`policy` of Join must be 'all', 'any' or 'fail_fast'")
        ids = [handle.id for handle in step.handles]
        self.k.waits.refuse_cycle(self.node, ids)
        return name_of(step.then, "Join"), Joining(ids, step.policy)


class ToolBody(_Body):
    """One attempt of one call."""

    definition: Tool[..., Any]

    def schedule(self, early: bool) -> None:
        tool = self.definition
        self.retry, self.timeout = tool.retry, tool.timeout
        if tool.replay == "unsafe":
            self.in_unsafe_tool, self.reruns = True, tool.retry is not None
        Running.schedule(self, early)

    def code(self) -> Awaitable[Any]:
        tool, node = self.definition, self.node
        arguments, node.value = node.value, None
        if not tool.in_thread:
            return tool.invoke(self, arguments)  # type: ignore[no-any-return]
        return self.k.loop.in_thread(functools.partial(self._in_thread, arguments), for_tool=True)

    def _in_thread(self, arguments: Any) -> Any:
        self.k.store.confirm()
        self.home = threading.get_ident()
        return self.definition.invoke(self, arguments)

    def settle(self, result: Any, error: BaseException | None) -> None:
        k, node, tool = self.k, self.node, self.definition
        ending = None
        # A thread can't be stopped, so its result is real. Other code may have been cut short.
        if error is None and (tool.in_thread or not (self.timed_out or self.stopped)):
            try:
                ending = self.completion(result)
            except BadValue as refusal:
                ending = failures.ending_of(refusal)  # No retry: the body has had its effect.
                k.table.save(node, replace(node.record, in_doubt=True))
        if ending is None and (self.stopped or (ending := self.failed(error)) is None):
            return
        if error is not None and any(isinstance(e, InDoubt) for e in failures.leaves(error)):
            k.table.save(node, replace(node.record, in_doubt=True))
        if k.registry.after_hooks and not node.record.unhooked:
            if not k.writer.failed:
                AfterHooks(k, node, tool, ending, self.entries).schedule(early=True)
            return
        if self.entries and ending.status == "completed":
            self.commit_entries()
        k.conclude(node, ending)


class AbortHandler(Running):
    """The compensation of a task or a call."""

    space = "abort"
    prefix = keys.ABORT_SPACE

    def code(self) -> Awaitable[Any]:
        node, definition = self.node, self.definition
        value, node.value = node.value, None
        reason = transitions.reason_below(node.record) or "failed"
        if isinstance(definition, Tool) and definition.handler:
            return definition.handler(self, definition.call_of(value), reason)
        return value.abort(self, reason) if definition.has_handler else self.flush()

    def settle(self, result: Any, error: BaseException | None) -> None:
        k, node = self.k, self.node
        if self.stopped:
            return
        if error is None:
            self.commit_entries()
        why = None if error is None else failures.describe(error)
        record = replace(node.record, handler=False, compensated=True, cleanup_error=why, crashes=0)
        k.table.save(node, record)
        for id in list(node.helpers or ()):
            if (helper := k.table.live(id)) and not helper.record.has_code:
                k.abort(helper, "leftover")
