"""The run that the SDK's callbacks belong to, and what its tools do to its context."""

import dataclasses
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from harness.agent import Budget
from harness_ext._frameworks.run import Options, Owner, Run
from harness_ext._frameworks.values import freeze, thaw


class AgentRun(Run):
    """`turn` counts its requests, and `agent` follows its handoffs."""

    def __init__(
        self,
        owner: Owner,
        agent: str,
        given: Any = None,
        budget: Budget | None = None,
        requests: Options | None = None,
    ) -> None:
        super().__init__(owner, agent, budget, given)
        self.requests, self.turn = requests, 0
        self.names: dict[str, str] = {}  # Of the tools in the last reply, by the calls' ids.
        self._fields: dict[str, bytes] | None = None
        self._changes = 0
        self._changed_at: dict[str, int] = {}

    def note_context(self, context: Any) -> None:
        """Remember the context as it is, unless a call that is under way may have changed it."""
        if self._fields is None:
            self._fields = _fields_of(context)

    def changes_to(self, context: Any) -> list[Any]:
        """The fields that have changed since the last look, numbered, to store with a result."""
        before, self._fields = self._fields or {}, _fields_of(context)
        now = _mapping_of(context)
        changed = {
            name: frozen
            for name, data in self._fields.items()
            # One that wouldn't come back the same, such as a masked secret, is left out.
            if before.get(name) != data and thaw(frozen := freeze(now[name])) == now[name]
        }
        if not changed:
            return []
        self._changes += 1
        self._changed_at |= dict.fromkeys(changed, self._changes)
        return [self._changes, changed]

    def restore(self, context: Any, changes: list[Any]) -> None:
        """Make stored changes again. Parallel calls may bring them in another order."""
        number, fields = changes
        self._changes = max(self._changes, number)
        for name, data in fields.items():
            if self._changed_at.get(name, 0) < number:
                self._changed_at[name], _mapping_of(context)[name] = number, thaw(data)
                self._fields = (self._fields or {}) | _fields_of({name: thaw(data)})


def _mapping_of(context: Any) -> dict[str, Any]:
    if isinstance(context, BaseModel) or dataclasses.is_dataclass(context):
        return getattr(context, "__dict__", {})
    return context if isinstance(context, dict) else {}


def _fields_of(context: Any) -> dict[str, bytes]:
    """The JSON of each field that is data, and not a client or the like."""
    fields = {}
    for name, value in _mapping_of(context).items():
        with suppress(ValueError):
            if isinstance(name, str) and not hasattr(value, "__next__"):
                fields[name] = to_json(value)
    return fields


running = ContextVar[AgentRun | None]("the run that is in progress", default=None)


def current_run() -> AgentRun | None:
    """None outside a harness. An agent that the SDK runs as a tool gets a run in that call."""
    if (owner := Owner.current()) is None:
        return None
    if (run := running.get()) is not None and run.owner is owner:
        return run
    if AgentRun not in owner.runs:
        requests = run.requests if run else None
        owner.runs[AgentRun] = AgentRun(owner, owner.ctx.name, requests=requests)
    return owner.runs[AgentRun]  # type: ignore[no-any-return]
