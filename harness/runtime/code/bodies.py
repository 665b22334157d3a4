"""Runs phases, tools' bodies and abort handlers, and stores what comes of them."""

import inspect
import threading
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import msgspec

from harness.define import large
from harness.define.errors import BadValue, HarnessError, KeyConflict
from harness.define.policies import Retry, until_ms_of
from harness.define.steps import Done, Join, Next
from harness.define.task import TaskDefinition
from harness.define.tool import Tool
from harness.journal import Wanted
from harness.rules import failures, keys, transitions, waits
from harness.rules.records import Effect, Ending, Record, Space, Wait
from harness.runtime.code.context import RunningContext
from harness.runtime.code.hooks import end_call
from harness.runtime.code.services import Services
from harness.runtime.core.node import Node
from harness.runtime.io import slices


def back_off(services: Services, node: Node, retry: Retry, why: str) -> None:
    """Store the pause before the next attempt."""
    until_ms = until_ms_of(retry.pause_seconds(node.record.attempt), services.now_ms())
    services.table.save(node, transitions.back_off(node.record, until_ms), "retry", why)


class Body(RunningContext):
    """Code that has a result, and may have several attempts."""

    retry: Retry | None = None

    def completion(self, value: Any) -> Ending:
        """The ending for a result."""
        services = self.services
        data = self.definition.result.dump(value, services.bounds.value_bytes_max, services.handles)
        return Ending("completed", data)

    def failure(self, error: BaseException | None) -> Ending:
        """The ending for an error or a timeout."""
        if self.timed_out or error is None:
            return failures.failure("timeout", f"it took more than {self.timeout:g} s")
        return failures.ending_of(error)

    def tries_again(self, error: BaseException | None, ending: Ending) -> bool:
        """Store the pause before another attempt, if there is to be one."""
        retry = self.retry
        if retry is None or self.node.record.attempt >= retry.attempts:
            return False
        if self.timed_out or error is None:
            again = not self.in_unsafe_tool
        else:
            again = failures.deserves_retry(error, retry)
        if again:
            back_off(self.services, self.node, retry, ending.message)
        return again

    def said_no_effect(self, error: BaseException | None) -> Effect | None:
        """The effect of code that has failed, if its error tells."""
        told = error is not None and not self.timed_out
        return "none" if told and error and failures.says_no_effect(error, self.retry) else None


class PhaseBody(Body):
    """One attempt of one phase."""

    definition: TaskDefinition
    _texts: large.Texts  # Its large texts as they were stored, if it has large fields.

    def __init__(self, services: Services, node: Node, definition: TaskDefinition) -> None:
        RunningContext.__init__(self, services, node, definition)
        record = node.record
        phase = self._phase = definition.phases[record.phase or ""]
        self.retry = phase.retry
        self.timeout = phase.timeout
        self.position = record.position
        if record.replay != "safe":
            self.reruns, self.blocks = phase.retry is not None, False
        if record.era:
            self.prefix = keys.body_space(record.era)

    def code(self) -> Awaitable[Any]:
        node, phase, task = self.node, self._phase, self.value
        if node.record.large:
            migrated = node.record.version != self.definition.version
            self._texts = [] if migrated else large.texts_of(task, node.record.large)
        if not phase.receives:
            return phase.fn(task, self)
        record = node.record
        if record.delivered is not None:
            return phase.fn(task, self, self.take_signal(phase.takes(), record, record.delivery))
        ended, node.gathering = node.gathering.ended if node.gathering else {}, None
        return self._after_join(ended, msgspec.json.decode(record.delivery))

    async def _after_join(self, ended: dict[str, Record], ids: list[str]) -> Any:
        services, outcomes = self.services, list[Any]()
        for page in slices.of(ids):
            if outcomes:
                await services.loop.pause()
            unread = [id for id in page if id not in ended]
            if services.reads.remote:
                await services.reads.fetch(Wanted(unread))
            ended |= services.table.records(unread)
            records = [ended.pop(id) if id in ended else services.table.existing(id) for id in page]
            outcomes += map(services.handles.read, records)
        first = self.node.record.joined == "first"
        return await self._phase.fn(self.value, self, outcomes[0] if first else outcomes)

    def settle(self, result: Any, error: BaseException | None) -> None:
        if self.stopped:
            return
        if error is None and not self.timed_out:
            try:
                if type(result) is Next:
                    self._checkpoint(self.definition.phase_name(result.phase, "Next"), None)
                elif isinstance(result, Done):
                    self._end(self.completion(result.value))
                else:
                    self._park(result)
                return
            except HarnessError as refusal:
                error = refusal
        if not self.tries_again(error, ending := self.failure(error)):
            self.services.endings.conclude(self.node, ending, self.said_no_effect(error))

    def _park(self, step: Any) -> None:
        services, record = self.services, self.node.record
        then, wait = waits.wait_of(step, self.definition, record.phase or "", services.now_ms())
        services.handles.elsewhere.partition.check_wait(record.id, wait.ids)
        self._checkpoint(then, wait)
        if len(wait.ids) > slices.ITEMS_MAX and isinstance(step, Join):
            services.writer.in_one_commit(slices.letting_go([*step.handles]))

    def _end(self, ending: Ending) -> None:
        if self.entries or self._replies:
            self.commit_entries()
            self.commit_replies()
        self.services.endings.conclude(self.node, ending)

    def _checkpoint(self, then: str, wait: Wait | None) -> None:
        services, node, definition = self.services, self.node, self.definition
        record, bytes_max = node.record, services.bounds.value_bytes_max
        if record.large:
            given = self._value, self._texts, record.large
            state, apart, task = large.seal(definition.input, *given, bytes_max, services.handles)
        else:
            state, task = definition.input.seal(self._value, bytes_max, services.handles)
            apart = None
            if len(state) >= large.LARGE_BYTES:
                state, apart = large.split(state, {})
        if node.restarted or record.attempt > 1 or record.rerun:
            self._pass_earlier_runs()
        if self.entries:
            self.commit_entries()
        if record.blocked_by == "signal":
            services.table.unblock(node, "signal")
        node.value = task if node.definition is definition else None
        record = node.record if apart is None else transitions.keep_large(node.record, apart)
        version, position = definition.version, self.position
        record = transitions.checkpoint(record, state, version, then, wait, position)
        services.table.save(node, record, "phase" if wait is None else "waiting", then)
        if self._replies:
            self.commit_replies()

    def _pass_earlier_runs(self) -> None:
        """An earlier run of this phase may have got further, and its keys are taken."""
        services, node = self.services, self.node
        while services.table.record(f"{node.record.id}/{self.prefix}{self.position + 1}"):
            self.position += 1
        node.restarted = False
        services.starter.drop_unconfirmed(node)


class ToolBody(Body):
    """One attempt of one call."""

    definition: Tool[..., Any]
    _stayed_in_thread = True

    def __init__(self, services: Services, node: Node, tool: Tool[..., Any]) -> None:
        RunningContext.__init__(self, services, node, tool)
        record = node.record
        self.retry, self.timeout, self.on_thread = tool.retry, tool.timeout, tool.in_thread
        if tool.replay == "unsafe":
            self.in_unsafe_tool, self.blocks = True, False
            self.reruns = tool.retry is not None or tool.settles
        elif record.by_model:  # Its model is told, unless that would mean compensating.
            self.blocks = record.handler
        if record.era:
            self.prefix = keys.body_space(record.era)

    def code(self) -> Awaitable[Any]:
        tool = self.definition
        if not tool.in_thread:
            return self._invoke()  # type: ignore[no-any-return]
        if tool.inline:
            return self._in_thread_then_here()
        return self.services.loop.in_thread(self._to_its_end, for_tool=True)

    def cannot_read(self, error: KeyConflict) -> KeyConflict:
        self.blocks = not self.in_unsafe_tool
        return super().cannot_read(error)

    def _to_its_end(self) -> Any:
        """Encode the result on the thread too, so that no live value waits for the event loop."""
        result = self._in_thread()
        try:
            return self.completion(result)
        except BadValue:
            return result  # For `settle` to refuse, as it does any other.

    async def _in_thread_then_here(self) -> Any:
        """A step's `lambda` may only have made a coroutine."""
        in_thread = self.services.loop.in_thread
        (result,) = await in_thread(lambda: [self._in_thread()], for_tool=True)
        if not inspect.isawaitable(result):
            return result
        self._stayed_in_thread, self.home = False, self.services.loop.current_task()
        if self.is_cancelled and inspect.iscoroutine(result):
            return result.close()
        return await result

    def _in_thread(self) -> Any:
        self.services.confirm()
        self.home = threading.get_ident()
        return self._invoke()

    def _invoke(self) -> Any:
        arguments, self._value = self.value, None  # They live no longer than the body needs them.
        return self.definition.invoke(self, arguments)

    def settle(self, result: Any, error: BaseException | None) -> None:
        services, node, tool = self.services, self.node, self.definition
        if self.cut_short and error is None:
            error = HarnessError("it returned after it was told to stop, so it may not be done")
        # An undisturbed thread's result is real. Other code may have been cut short.
        real = tool.in_thread and self._stayed_in_thread
        if error is None and (real or not (self.timed_out or self.stopped)):
            try:
                ending = result if type(result) is Ending else self.completion(result)
            except BadValue as refusal:
                with suppress(Exception):  # It may be all that is known of the effect.
                    refusal.add_note(f"It returned {result!r}")
                self._fail(failures.ending_of(refusal), None)  # No retry: it has had its effect.
            else:
                end_call(services, node, tool, ending, None, self.entries)
        elif not self.stopped and not self.tries_again(error, ending := self.failure(error)):
            self._fail(ending, self.said_no_effect(error))

    def _fail(self, ending: Ending, effect: Effect | None) -> None:
        if self.node.record.settles and effect is None:
            self.services.endings.doubt(self.node, ending)
        else:
            end_call(self.services, self.node, self.definition, ending, effect)


class AbortHandler(RunningContext):
    """The compensation of a task or a call."""

    space: Space = "abort"

    def code(self) -> Awaitable[Any]:
        node, definition = self.node, self.definition
        self.prefix = keys.key_space("abort", node.record.round)
        value = self.value
        reason = transitions.reason_below(node.record) or "failed"
        if isinstance(definition, Tool) and definition.handler:
            return self.run_either(definition.handler, definition.call_of(value), reason)
        return value.abort(self, reason)  # type: ignore[no-any-return]

    @property
    def blocks(self) -> bool:  # type: ignore[override]
        """It waits for other code, until an abort gives up on that."""
        return not self.node.record.forced

    def settle(self, result: Any, error: BaseException | None) -> None:
        services, node = self.services, self.node
        if self.stopped:
            return
        if error is None:
            self.commit_entries()
        why = None if error is None else failures.describe(error)
        undoes = not self.definition.keeps_own_record
        services.table.save(node, transitions.handled(node.record, why, compensated=undoes))
        end_waits_of_cleanup(services, node)


def end_waits_of_cleanup(services: Services, node: Node) -> None:
    """Abort the keyed waits that a handler or a reconciler has left behind."""
    for id in list(node.helpers or ()):
        if (helper := services.table.live(id)) and not helper.record.has_code:
            services.endings.abort(helper, "leftover")
