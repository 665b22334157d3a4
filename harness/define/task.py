"""Tasks: durable state, and the phases that move it on."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, get_args, get_origin, overload

import attrs
import msgspec

from harness.define.definition import Definition, Exclusive, Limits, Replay
from harness.define.errors import DefinitionError
from harness.define.mentions import Lookups, lookups_of, may_receive
from harness.define.policies import Duration, Retry, timeout_of
from harness.define.signals import (
    Family,
    Signal,
    family_of,
    is_signal,
    members,
    reply_codec,
)
from harness.define.signature import hints_of
from harness.define.values import Codec, codec_of

if TYPE_CHECKING:
    from harness.define.context import Context

T_co = TypeVar("T_co", covariant=True)
Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])
Migrate = Callable[[dict[str, Any], int], dict[str, Any]]


class Task(msgspec.Struct, Generic[T_co]):
    """Work in phases. Its fields are stored after each phase, and `T` is its result's type."""

    async def abort(self, ctx: "Context", reason: str) -> None:
        """Override this to compensate. It runs when a begun task ends without success."""


@overload
def phase(fn: Method, /) -> Method: ...
@overload
def phase(
    *, retry: Retry | None = None, timeout: Duration | None = None
) -> Callable[[Method], Method]: ...
def phase(fn: Any = None, /, *, retry: Retry | None = None, timeout: Duration | None = None) -> Any:
    """Mark a method of a `Task` as a phase. A task starts at its first one.

    A phase runs again from its top after a restart. `timeout` is for one attempt.
    """

    def mark(fn: Any) -> Any:
        if not inspect.iscoroutinefunction(fn):
            raise DefinitionError(f"the phase {fn.__qualname__} must be an `async def`")
        if retry is not None and not isinstance(retry, Retry):
            raise DefinitionError(f"`retry` of {fn.__qualname__} must be a Retry(attempts)")
        fn.__phase__ = (retry, timeout_of(timeout, fn.__qualname__))
        return fn

    return mark if fn is None else mark(fn)


@attrs.frozen
class Phase:
    """One checked phase. It `receives` a third argument if it follows a wait for something."""

    fn: Callable[..., Awaitable[Any]]
    retry: Retry | None
    timeout: float | None
    receives: bool
    signals: tuple[type[Signal], ...]

    def takes(self, names: Iterable[str] | None = None) -> Family:
        """The signals that it is annotated with, or those among them that a wait names."""
        family = family_of(self.signals)
        return family if names is None else family_of(family[n] for n in names if n in family)


def _check_phase(fn: Any) -> Phase:
    names = list(inspect.signature(fn).parameters)
    if len(names) not in (2, 3):
        raise DefinitionError(
            f"the phase {fn.__qualname__} must take (self, ctx), and after those at most a signal "
            "or the outcomes of a Join"
        )
    hint = hints_of(fn, fn.__qualname__).get(names[2]) if len(names) == 3 else None
    signals = tuple(filter(is_signal, members(hint)))
    for cls in signals:  # So that what can't be stored is refused now.
        codec_of(cls), reply_codec(cls)
    retry, timeout = fn.__phase__
    return Phase(fn, retry, timeout, len(names) == 3, signals)


def _result_type(cls: type) -> Any:
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if isinstance(origin, type) and issubclass(origin, Task):
            found = T_co if origin is Task else _result_type(origin)
            given = dict(zip(getattr(origin, "__parameters__", ()), get_args(base), strict=False))
            return given.get(found, Any) if isinstance(found, TypeVar) else found
    return Any


class TaskDefinition(Definition):
    """A checked `Task` class with its options."""

    kind: Literal["task"] = "task"

    def __init__(
        self,
        cls: type[Task[Any]],
        *,
        name: str | None = None,
        version: int = 1,
        migrate: Migrate | None = None,
        limit: Limits = None,
        exclusive: Exclusive = None,
        replay: Replay = "safe",
        **unknown: object,
    ) -> None:
        if not (isinstance(cls, type) and issubclass(cls, Task)):
            raise DefinitionError(f"{cls!r} must subclass Task; a function takes `@ext.tool`")
        super().__init__(cls.__name__ if name is None else name, replay, limit, exclusive)
        if not isinstance(version, int) or version < 1:
            raise DefinitionError(f"`version` of {self.name} must be a whole number from 1")
        if unknown:
            raise DefinitionError(
                f"{self.name} has the unknown option {min(unknown)!r}: `retry` and `timeout` go on "
                "`@phase`, and a task takes name, version, migrate, limit, exclusive and replay"
            )
        if migrate is not None and not callable(migrate):
            raise DefinitionError(f"`migrate` of {self.name} takes a function (state, version)")
        for field, default in zip(
            cls.__struct_fields__[::-1], cls.__struct_defaults__[::-1], strict=False
        ):
            if hasattr(default, "__phase__"):
                raise DefinitionError(f"{self.name}.{field} is a field and a phase: rename one")
        inside = {key: each for base in reversed(cls.__mro__) for key, each in vars(base).items()}
        self.phases = {k: _check_phase(fn) for k, fn in inside.items() if hasattr(fn, "__phase__")}
        if not self.phases:
            raise DefinitionError(f"{self.name} has no phase: mark an `async def` with `@phase`")
        self.first = next(iter(self.phases))
        if self.phases[self.first].receives:
            raise DefinitionError(
                f"{self.name} starts at its first phase, {self.first}, which must take (self, ctx)"
            )
        handler = inside["abort"]
        if (
            "abort" in self.phases
            or not inspect.iscoroutinefunction(handler)
            or len(inspect.signature(handler).parameters) != 3
        ):
            raise DefinitionError(
                f"{self.name}.abort is the handler: write `async def abort(self, ctx, reason)`"
            )
        self._names = {phase.fn: name for name, phase in self.phases.items()}
        self._methods = [each for each in inside.values() if inspect.iscoroutinefunction(each)]
        self.cls = cls
        self.version = version
        self.migrate = migrate
        self.description = inspect.cleandoc(cls.__doc__ or "")
        self.input = Codec(cls, f"the fields of {self.name}")
        self.result = Codec(_result_type(cls), f"the result of {self.name}")
        cls.__definition__ = self  # type: ignore[attr-defined]

    @property
    def has_handler(self) -> bool:
        """Whether the class overrides `abort`."""
        return self.cls.abort is not Task.abort

    def expects(self, signal: str) -> bool:
        """Whether a phase is annotated with a signal of this name, or could `ctx.receive` it."""
        if any(signal in phase.takes() for phase in self.phases.values()):
            return True
        return self._receives_in_body and signal in family_of([Signal])

    @functools.cached_property
    def _receives_in_body(self) -> bool:
        return may_receive(self._methods)

    @functools.cached_property
    def lookups(self) -> Lookups:
        """What its code can pass to `ctx.child`."""
        return lookups_of(self._methods)

    def phase_name(self, method: Any, step: str) -> str:
        """The name of the phase that a step leads to, if it can follow such a step."""
        name = self._names.get(getattr(method, "__func__", None))  # type: ignore[arg-type]
        if name is None:
            raise DefinitionError(
                f"{step} leads to {getattr(method, '__name__', method)!r}, which is not a phase "
                f"of {self.name}: pass `self.name` of a method that has `@phase`"
            )
        if self.phases[name].receives != (step in ("Receive", "First", "Join")):
            takes = "(self, ctx, value)" if step in ("Receive", "First", "Join") else "(self, ctx)"
            raise DefinitionError(f"the phase {name} follows {step}, so it must take {takes}")
        return name


def definition_of(task: Task[Any]) -> TaskDefinition:
    """The definition that `@ext.task` made of this task's class."""
    definition: TaskDefinition | None = vars(type(task)).get("__definition__")
    if definition is None:
        raise DefinitionError(f"{type(task).__name__} is not declared: put `@ext.task` above it")
    return definition
