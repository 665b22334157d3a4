"""Settles a call that is in doubt: by its tool's `reconcile`, or by what a person has found."""

from collections.abc import Awaitable
from typing import Any, cast

from msgspec import Raw

from harness.define.errors import BadValue
from harness.define.policies import until_ms_of
from harness.define.tool import Reconciler, Tool
from harness.rules import doubt, failures, keys, retries, transitions
from harness.rules.records import NULL, Doubt, Ending, Space
from harness.runtime.code.bodies import Body, back_off, end_waits_of_cleanup
from harness.runtime.code.hooks import Entries, end_call
from harness.runtime.code.services import Services
from harness.runtime.core.node import Node

_SHOWN_BYTES_MAX = 300


class Reconciliation(Body):
    """One try of a tool's `reconcile`."""

    space: Space = "reconcile"
    definition: Tool[..., Any]
    blocks = False

    def __init__(self, services: Services, node: Node, tool: Tool[..., Any]) -> None:
        super().__init__(services, node, tool)
        self._reconciler = cast("Reconciler", tool.reconciler)
        self._doubt = cast("Doubt", node.record.doubt)
        self.timeout = self._reconciler.timeout
        # Each try has keys of its own, so that it looks afresh.
        self.prefix = f"{keys.key_space('reconcile', node.record.round)}{self._doubt.tries + 1}."

    def code(self) -> Awaitable[Any]:
        return self.run_either(self._reconciler.fn, self.definition.call_of(self.value))

    def settle(self, result: Any, error: BaseException | None) -> None:
        services, node, tool = self.services, self.node, self.definition
        end_waits_of_cleanup(services, node)
        if self.stopped or node.record.doubt is None:  # A person may have been first.
            return
        if error is None and not self.timed_out:
            try:
                ending = self.completion(result)
            except BadValue as refusal:
                error = refusal
            else:
                if not self._hands_over(ending.value):
                    self._note()
                    took_effect(services, node, ending.value, tool, self.entries)
                return
        if self.said_no_effect(error):
            if self._hands_over(None):
                return
            if doubt.is_too_soon(self._doubt, self._reconciler.after_seconds):
                why = f"reconcile: no effect so far; it looks again in {doubt.IN_FLIGHT_SECONDS} s"
                services.table.save(node, doubt.look_later(node.record, self._doubt), "retry", why)
            else:
                self._note()
                had_no_effect(services, node, tool)
            return
        retry, tries = self._reconciler.retry, self._doubt.failures + 1
        hopeful = not retry.on or error is None or failures.deserves_retry(error, retry)
        until_ms = until_ms_of(retry.pause_seconds(tries), services.now_ms())
        again = hopeful and tries < retry.attempts
        problem = self.failure(error).message
        record = doubt.tried(node.record, self._doubt, problem, until_ms if again else None, again)
        services.table.save(node, record, "retry", f"reconcile: {problem}")

    def _hands_over(self, found: Raw | None) -> bool:
        """After a restore, leave a call to a person if this answer doesn't settle it."""
        record, table = self.node.record, self.services.table
        if not doubt.is_of_restore(self._doubt) or record.parent is None:
            return False
        line = table.records([record.id, *keys.above(record.id)]).values()
        if record.stopping if found is None else doubt.is_known_by_key(line, record.suspected):
            return False
        shown = None if found is None else failures.clip(bytes(found).decode(), _SHOWN_BYTES_MAX)
        table.save(self.node, doubt.hand_over(record, shown))
        return True

    def _note(self) -> None:
        self.services.table.save(self.node, doubt.tried(self.node.record, self._doubt))


def took_effect(
    services: Services,
    node: Node,
    result: Raw,
    tool: Tool[..., Any] | None,
    entries: Entries = None,
) -> None:
    """Go on from a call in doubt that has had its effect. With `tool`, hooks see the result."""
    record = node.record
    if record.stopping and record.handler:  # Its handler is to undo it, so it doesn't complete.
        services.table.save(node, doubt.close(record, "certain", result), "settled", "effect")
        return
    services.table.save(node, transitions.note(record), "settled", "effect")
    if tool is None:
        services.endings.conclude(node, Ending("completed", result))
    else:
        end_call(services, node, tool, Ending("completed", result), None, entries)


def had_no_effect(services: Services, node: Node, tool: Tool[..., Any] | None) -> None:
    """Go on from a call in doubt that has had no effect."""
    record, table = node.record, services.table
    if record.stopping or (pending := record.doubt) is None:
        table.save(node, doubt.close(record, "none", NULL), "settled", "no effect")
        return
    retry = tool.retry if tool else None
    sequel = doubt.sequel(record, pending, retry, services.restart_limit)
    if sequel == "fail":
        table.save(node, transitions.note(record), "settled", "no effect")
        if tool is None or node.attempt is not None:
            services.endings.conclude(node, doubt.without_effect(pending), "none")
        else:
            end_call(services, node, tool, doubt.without_effect(pending), "none")
        return
    marked = retries.plan_repeat(record, table.below(record.id), services.registry.definitions)
    table.save(node, doubt.begin_again(marked[0]), "settled", "no effect")
    services.starter.mark_below(node, marked[1:])
    if sequel == "retry" and retry is not None:
        back_off(services, node, retry, pending.ending.message)
