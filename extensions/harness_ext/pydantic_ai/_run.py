"""A run of Pydantic AI, and the times in its messages."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest

from harness.agent import Budget
from harness_ext._frameworks.inputs import Given
from harness_ext._frameworks.run import Owner, Run


class AgentRun(Run):
    """`checks` has the operation that validated each call's arguments, and what that was given."""

    def __init__(
        self, owner: Owner, agent: str, budget: Budget | None, given: Given, in_order: bool
    ) -> None:
        super().__init__(owner, agent, budget, given, in_order)
        self.checks: dict[str | None, tuple[Any, Any]] = {}
        self.called: dict[str, str] = {}  # The model's names for tools, by the calls' ids.
        self.turn = 0  # The `run_step` of its last request.
        self.handlers: set[str] = set()  # The names of the waits that decide on deferred calls.
        self._made = datetime.now(UTC)
        self._time: datetime | None = None

    def stamp(self, messages: Sequence[ModelMessage], time: datetime | None = None) -> None:
        """Give the last requests a stored time in place of the clock's, which a rerun can't repeat.

        It is that of their reply. Those that get none have the last reply's, or the run's.
        """
        last = self._time
        self._time = time = time or last or self.began()
        for request in takewhile(lambda each: isinstance(each, ModelRequest), reversed(messages)):
            for each in (request, *request.parts):
                at = getattr(each, "timestamp", None)
                if time and at and at.tzinfo and (at >= self._made or at == last):
                    object.__setattr__(each, "timestamp", time)
