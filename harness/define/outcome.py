"""How a piece of work ended."""

from typing import Any, Generic, Literal, TypeVar

import msgspec

from harness.define.errors import HarnessError

T_co = TypeVar("T_co", covariant=True)

FinalStatus = Literal["completed", "failed", "aborted", "orphaned"]
Reason = Literal["requested", "restart", "timeout", "failed", "leftover", "budget"]
Code = Literal[
    "error",
    "invalid_arguments",
    "unknown_tool",
    "blocked",
    "timeout",
    "aborted",
    "interrupted",
    "abandoned",
    "restart_limit",
    "missing_task",
]


class Outcome(msgspec.Struct, Generic[T_co], frozen=True):
    """How work ended.

    `in_doubt` says that it, or a call that it failed with, may or may not have had its effect.
    `exception` is the name of the class that was raised. `arguments` are those that the body got,
    as plain data, if a hook or a person changed them.
    """

    status: FinalStatus
    value: T_co | None = None
    code: Code | None = None
    message: str = ""
    began: bool = False
    abort_reason: Reason | None = None
    cleanup_error: str | None = None
    output: str = ""
    details: Any = None
    traceback: str = ""
    id: str = ""
    in_doubt: bool = False
    exception: str | None = None
    arguments: dict[str, Any] | None = None

    def replace(self, **changes: Any) -> "Outcome[Any]":
        """A copy with some fields changed, as an `after_tool` hook returns."""
        return msgspec.structs.replace(self, **changes)

    def unwrap(self) -> T_co:
        """The value if the work completed. Otherwise raises `Failed`."""
        if self.status != "completed":
            raise Failed(self)
        return self.value  # type: ignore[return-value]


class Failed(HarnessError):
    """Work ended without a result. It has the fields of its `outcome`."""

    def __init__(self, outcome: Outcome[Any]) -> None:
        super().__init__(outcome)
        self.outcome = outcome
        self.id = outcome.id
        self.status = outcome.status
        self.value = outcome.value
        self.code = outcome.code
        self.message = outcome.message
        self.began = outcome.began
        self.abort_reason = outcome.abort_reason
        self.cleanup_error = outcome.cleanup_error
        self.output = outcome.output
        self.details = outcome.details
        self.traceback = outcome.traceback
        self.in_doubt = outcome.in_doubt
        self.exception = outcome.exception
        self.arguments = outcome.arguments
        if outcome.traceback:
            self.add_note(f"The stored traceback of {outcome.id}:\n{outcome.traceback}")

    def __str__(self) -> str:
        return f"{self.id} {self.status} ({self.code}): {self.message}"
