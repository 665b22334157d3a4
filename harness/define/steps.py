"""What a phase returns to say how its task goes on."""

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import attrs
import msgspec

from harness.define.errors import DefinitionError
from harness.define.handle import Handle
from harness.define.policies import Duration

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
JoinPolicy = Literal["all", "any", "fail_fast"]


class Signal(msgspec.Struct):
    """The base of messages to a task. A signal is known by the name of its class."""


def signal_name(cls: object) -> str:
    """The name under which signals of this class are stored."""
    if not (isinstance(cls, type) and issubclass(cls, Signal)):
        raise DefinitionError(f"only a subclass of Signal can be received, not {cls!r}")
    return cls.__name__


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
    """Park until a signal of this type comes, and pass it to `then`.

    After `timeout`, go on to `on_timeout`. Without that phase, the task fails with `timeout`.
    """

    signal: type[Signal]
    then: Callable[[Any, Any], Awaitable[Any]]
    timeout: Duration | None = None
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


Step: TypeAlias = Next | Sleep | Receive | Join | Done[T]
