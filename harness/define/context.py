"""What running code is given."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, Unpack, overload

import attrs
import typing_extensions

from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.policies import Duration
from harness.define.signals import Signal

if TYPE_CHECKING:
    from harness.define.closures import StepOptions
    from harness.define.tool import Work

T = TypeVar("T")
S = TypeVar("S", bound=Signal)
Delivery = Literal["delivered", "unexpected", "kept", "duplicate", "closed", "not_found"]


class Untyped(Any):  # type: ignore[misc]
    """Allows whatever `Any` does. `Any` itself would make mypy lose the type of each tool."""


Deps = typing_extensions.TypeVar("Deps", covariant=True, default=Untyped)


@attrs.frozen
class Caller:
    """The task or call that started a piece of work."""

    id: str
    name: str


class Context(Protocol[Deps]):
    """The durable operations of one phase, tool body, hook or abort handler.

    Each operation has a key: the one given, or else its position among the unkeyed ones. When the
    code runs again, the same key finds the same work, finished or not.
    """

    @property
    def id(self) -> str:
        """The id of this task or call."""

    @property
    def name(self) -> str:
        """The name of this task or tool."""

    @property
    def attempt(self) -> int:
        """1, and one more for each retry. Restarts don't count."""

    @property
    def restarted(self) -> bool:
        """Whether this code may have been cut off by a restart, and so has run in part before."""

    @property
    def cancelled(self) -> bool:
        """Whether an abort, a timeout or a close has asked this code to stop.

        What a `def` tool returns after it has seen this true is not stored.
        """

    @property
    def deps(self) -> Deps:
        """What the host passed as `deps`. It is never stored. `Context[T]` gives it a type."""

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What the host passed as `metadata` when it started the work above."""

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same on every rerun and retry, and unique across journals."""

    @property
    def caller(self) -> Caller | None:
        """Who started this work, or None if the host did."""

    @property
    def scratch(self) -> dict[Any, Any]:
        """A cache that this task's phases share. It is never stored, and may be emptied."""

    @property
    def harness(self) -> Any:
        """The running `Harness`. What is done through it has no key, so a rerun does it again."""

    @property
    def outcome(self) -> Outcome[Any]:
        """In an abort handler: how the work ends, with what `reconcile` has found of its effect."""

    async def call(
        self,
        work: "Work[T]",
        *,
        key: str | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
    ) -> T:
        """Start work and wait for its result. `timeout` is stored, and aborts the work."""

    def call_blocking(
        self,
        work: "Work[T]",
        *,
        key: str | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
    ) -> T:
        """`call`, for the body of a plain `def` tool."""

    def start(
        self,
        work: "Work[T]",
        *,
        key: str | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
        at: Duration | datetime | None = None,
        background: bool = False,
    ) -> Handle[T]:
        """Start work that this task owns or, with `background`, that outlives it.

        It begins no sooner than `at`. Without `priority`, it has this work's.
        """

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., Awaitable[T]],
        *,
        key: str | None = None,
        args: Mapping[str, Any] | None = None,
        result: Any = None,
        timeout: Duration | None = None,
        by_model: bool = False,
        **options: "Unpack[StepOptions]",
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., T],
        *,
        key: str | None = None,
        args: Mapping[str, Any] | None = None,
        result: Any = None,
        timeout: Duration | None = None,
        by_model: bool = False,
        **options: "Unpack[StepOptions]",
    ) -> T: ...
    async def step(self, name: str, fn: Callable[..., Any], **options: Any) -> Any:
        """`call`, for a closure. Like a tool, it begins at most once unless `replay="safe"`.

        `args` are stored, shown, and seen by hooks. `fn` gets those that it has parameters for, and
        `ctx` if it has that one. `result` is its result's type, in place of its annotation.
        """

    async def map(
        self,
        works: Iterable["Work[T]"],
        *,
        window: int = 100,
        each: Callable[[Outcome[T]], object] | None = None,
        key: str | Callable[[Any], str] | None = None,
    ) -> list[T]:
        """Run many works, `window` at a time, with a count of those done for `inspect`.

        Returns their results in order, and raises the first `Failed`. With `each`, every outcome
        goes to that function, in order, and nothing is kept or raised. `key` names the map, or is a
        function that gives each work its own key.
        """

    async def child(self, key: str | int) -> Handle[Any] | None:
        """The work that this task started with a key, or at a position. It starts nothing."""

    async def sleep(self, seconds: Duration | datetime, *, key: str | None = None) -> None:
        """Wait until a time that is stored when it is first asked for."""

    @overload
    async def receive(
        self, signal: type[S], *, timeout: Duration | datetime | None = None, key: str | None = None
    ) -> S: ...
    @overload
    async def receive(
        self,
        signal: UnionType,
        *,
        timeout: Duration | datetime | None = None,
        key: str | None = None,
    ) -> Any: ...
    async def receive(
        self, signal: Any, *, timeout: Duration | datetime | None = None, key: str | None = None
    ) -> Any:
        """Wait for a signal to this task. A timeout raises `Failed` with code `timeout`."""

    async def first(
        self,
        of: Iterable[Handle[Any] | type[Signal] | UnionType],
        *,
        timeout: Duration | datetime | None = None,
        key: str | None = None,
    ) -> Any:
        """As `receive`, for the first of some signals to come or of some work to end.

        Gives the signal or the `Outcome`. The other work goes on, and other signals stay queued.
        """

    async def send(
        self,
        id: str | Handle[Any],
        signal: Signal,
        *,
        key: str | None = None,
        start: "Work[Any] | None" = None,
    ) -> Delivery:
        """Send a signal exactly once, as `Harness.send` does. `key` is this operation's."""

    def reply(self, value: Any, *, to: Signal | None = None) -> None:
        """Answer a signal that this code has received, by default the last.

        `to` is needed while an earlier `Query` is unanswered.
        A phase's reply is stored with its checkpoint, and a tool's at once.
        """

    async def ask(
        self,
        answer: type[T],
        prompt: str,
        *,
        key: str | None = None,
        timeout: Duration | datetime | None = None,
        secret: bool = False,
    ) -> T:
        """Wait for a person's answer. A secret one is never stored, so a restart asks again."""

    async def memo(self, key: str, value: T) -> T:
        """Store `value` unless the key has one, and return the stored one."""

    def output(self, text: str | bytes) -> None:
        """Report text. It is stored soon after, and any thread may call this."""

    def details(self, value: Any) -> Awaitable[None]:
        """Store a progress report in place of the last one, with the output so far.

        A `def` tool calls it without `await`.
        """
        ...

    def append(self, stream: str, entry: Any, *, live: bool = False, at_once: bool = False) -> None:
        """Add an entry to a stream, in the commit that ends this code, and only if it succeeds.

        A `live` one goes into the next commit whatever follows, unless it repeats one from an
        earlier run of this code. `at_once` is as `live`, but a rerun adds it again.
        A stream whose name ends in `/@` and `ctx.id` is this work's own, and is pruned with it.
        """

    async def flush(self) -> None:
        """Wait until all that was started, reported or appended `live` so far is durable."""

    def limited(self, arguments: Any) -> AbstractAsyncContextManager[None]:
        """Take a place under this work's limits for a block, if its definition `limits_itself`."""
