"""The scheduler's `Code`: makes the attempt that a step calls for."""

from typing import Any

from harness.rules.records import Effect, Ending, Record
from harness.runtime.code.bodies import AbortHandler, PhaseBody, ToolBody
from harness.runtime.code.hooks import BeforeHooks, end_call
from harness.runtime.code.services import Services
from harness.runtime.code.settling import Reconciliation
from harness.runtime.core.node import Node


class Dispatch:
    """Each node that it is given has been loaded, with a definition of the right kind."""

    def __init__(self, services: Services) -> None:
        self._services, self._schedule = services, services.supervisor.schedule

    def vet(self, node: Node, early: bool) -> None:
        """Run a call's hooks, and ask for its approval."""
        self._schedule(node, BeforeHooks(self._services, node, _definition(node)), early)

    def run(self, node: Node, early: bool, before: Record | None) -> None:
        """Run a phase or a body. `before` is what its record goes back to if it is called off."""
        kind = ToolBody if node.record.kind == "tool" else PhaseBody
        attempt = kind(self._services, node, node.definition)  # type: ignore[arg-type]
        attempt.before_begin = before
        self._schedule(node, attempt, early)

    def reconcile(self, node: Node) -> None:
        """Run a tool's `reconcile`."""
        self._schedule(node, Reconciliation(self._services, node, _definition(node)), False)

    def compensate(self, node: Node) -> None:
        """Run an abort handler."""
        self._schedule(node, AbortHandler(self._services, node, _definition(node)), False)

    def end_call(self, node: Node, ending: Ending, effect: Effect) -> None:
        """Store how a call ends, after its hooks."""
        end_call(self._services, node, _definition(node), ending, effect)


def _definition(node: Node) -> Any:
    return node.definition
