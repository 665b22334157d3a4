"""What a phase returns to say how its task goes on."""

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from types import UnionType
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import attrs

from harness.define.handle import Handle
from harness.define.policies import Duration
from harness.define.signals import Signal

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
JoinPolicy = Literal["all", "any", "fail_fast"]


@attrs.define
class Next:
    """Store the task's fields, and go on to `phase`."""

    phase: Callable[[Any], Awaitable[Any]]


@attrs.define
class Sleep:
    """Park for a duration, or until a `datetime` that has a time zone."""

    until: Duration | datetime
    then: Callable[[Any], Awaitable[Any]]


@attrs.define
class Receive:
    """Park until a signal of this class, or of any in this union, comes, and pass it to `then`.

    After `timeout`, go on to `on_timeout`. Without that phase, the task fails with `timeout`.
    """

    signal: type[Signal] | UnionType
    then: Callable[[Any, Any], Awaitable[Any]]
    timeout: Duration | datetime | None = None
    on_timeout: Callable[[Any], Awaitable[Any]] | None = None


@attrs.define
class First:
    """As `Receive`, for the first of some signals to come or of some work to end.

    `then` gets the signal or the `Outcome`. The other work goes on, and other signals stay queued.
    """

    of: Iterable[Handle[Any] | type[Signal] | UnionType]
    then: Callable[[Any, Any], Awaitable[Any]]
    timeout: Duration | datetime | None = None
    on_timeout: Callable[[Any], Awaitable[Any]] | None = None


@attrs.define
class Join:
    """Park until all the work has ended, and pass its outcomes to `then`, in the same order.

    With `any` the first success aborts the rest, and with `fail_fast` the first failure does.
    """

    handles: Iterable[Handle[Any]]
    then: Callable[[Any, Any], Awaitable[Any]]
    policy: JoinPolicy = "all"

    def __attrs_post_init__(self) -> None:
        self.handles = list(self.handles)  # A generator must run inside the phase.


@attrs.frozen
class Done(Generic[T_co]):
    """End the task with a result."""

    value: T_co = None  # type: ignore[assignment]


Step: TypeAlias = Next | Sleep | Receive | First | Join | Done[T]
