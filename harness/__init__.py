"""Tools, tasks and agents that survive restarts."""

from typing import TYPE_CHECKING, Any

from harness.define.context import Context
from harness.define.errors import (
    BadValue,
    Blocked,
    DefinitionError,
    HarnessError,
    JournalBusy,
    JournalError,
    KeyConflict,
    NoEffect,
)
from harness.define.extension import Extension
from harness.define.handle import Handle
from harness.define.outcome import Failed, Outcome
from harness.define.policies import Bounds, Limit, NoWait, Retry
from harness.define.questions import Approval, Question
from harness.define.schedule import Schedule
from harness.define.signals import Query, Signal
from harness.define.steps import Done, First, Join, Next, Receive, Sleep, Step
from harness.define.task import Task, phase
from harness.define.tool import Call, Tool
from harness.rules.records import Event
from harness.runtime.host.harness import Harness
from harness.runtime.host.opening import open_harness
from harness.runtime.host.retaining import Retain

__all__ = [
    "Approval",
    "BadValue",
    "Blocked",
    "Bounds",
    "Call",
    "Context",
    "DefinitionError",
    "Done",
    "Event",
    "Extension",
    "Failed",
    "First",
    "Handle",
    "Harness",
    "HarnessError",
    "Join",
    "JournalBusy",
    "JournalError",
    "KeyConflict",
    "Limit",
    "Next",
    "NoEffect",
    "NoWait",
    "Outcome",
    "Query",
    "Question",
    "Receive",
    "Retain",
    "Retry",
    "Schedule",
    "Signal",
    "Sleep",
    "Step",
    "Task",
    "Tool",
    "connect",
    "connect_async",
    "open_harness",
    "phase",
]

if TYPE_CHECKING:
    from harness.client import connect, connect_async
else:

    def __getattr__(name: str) -> Any:
        if name not in ("connect", "connect_async"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import harness.client  # A runner never needs it.

        return getattr(harness.client, name)
