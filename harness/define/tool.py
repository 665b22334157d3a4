"""Tools: typed functions whose calls are durable."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, Literal, ParamSpec, TypeAlias, TypedDict, TypeVar, Unpack, overload

import attrs

from harness.define.context import Context
from harness.define.definition import Definition, Exclusive, Limits, Replay
from harness.define.errors import DefinitionError
from harness.define.policies import Duration, Retry, seconds_of, timeout_of
from harness.define.signals import Signal, family_of
from harness.define.signature import Signature, name_of
from harness.define.task import Task

T = TypeVar("T")
P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)
Handler = TypeVar("Handler", bound=Callable[[Context, "Call[Any]", str], Awaitable[None] | None])
Find = TypeVar("Find", bound=Callable[[Context, "Call[Any]"], Any])
_RECONCILE_RETRY = Retry(10, delay=1, delay_max=60)


@attrs.define
class Call(Generic[T_co]):
    """A description of a call, by the name of a tool or task. Making one runs nothing.

    `by_model` says that a model wrote the arguments, so that "3" passes for 3. `tool` is set when
    the tool itself made the description, and in hooks.
    """

    name: str
    args: Mapping[str, Any] = attrs.field(factory=dict)
    tool: "Tool[..., Any] | None" = attrs.field(default=None, repr=False, eq=False)
    by_model: bool = attrs.field(default=False, repr=False, eq=False)

    def replace(self, **args: Any) -> "Call[T_co]":
        """A copy with some arguments changed, as a `before_tool` hook returns."""
        return attrs.evolve(self, args={**self.args, **args})


Work: TypeAlias = Call[T] | Task[T]
"""What `call` and `start` take."""


@attrs.frozen
class Reconciler:
    """What `@tool.reconcile` declared."""

    fn: Callable[[Context, Call[Any]], Any]
    after_seconds: float | None
    retry: Retry
    timeout: float | None


class ToolOptions(TypedDict, total=False):
    """The options of `@ext.tool(...)` and `Tool(fn, ...)`."""

    replay: Replay
    on_doubt: Literal["fail", "hold"]
    name: str
    description: str
    retry: Retry | None
    timeout: Duration | None
    limit: Limits
    exclusive: Exclusive
    approval: bool | Callable[[Call[Any]], bool]
    callers: Literal["any", "model", "code"]
    ends_run: bool
    read_only: bool
    schema: dict[str, Any]


class Tool(Definition, Generic[P, T_co]):
    """A checked function with its options. Calling it gives a `Call`; `fn` is the bare function.

    With `schema=`, for a tool known only at run time, `fn` takes `(ctx, args: dict)`.
    """

    kind: Literal["tool"] = "tool"

    def __init__(self, fn: Callable[..., Any], **options: Unpack[ToolOptions]) -> None:
        name = name_of(fn, options.get("name"))
        if unknown := sorted(options.keys() - ToolOptions.__optional_keys__):
            known = ", ".join(ToolOptions.__annotations__)
            raise DefinitionError(f"{name} has the unknown option {unknown[0]!r}: use {known}")
        self._configure(name, fn, Signature(fn, name, options.get("schema")), options)

    def _configure(self, name: str, fn: Any, signature: Signature, options: ToolOptions) -> None:
        replay = options.get("replay", "unsafe")
        super().__init__(name, replay, options.get("limit"), options.get("exclusive"))
        self.fn: Callable[..., Any] = fn
        self.signature = signature
        self.input, self.result = signature.input, signature.result
        self.description = options.get("description", signature.description)
        self.retry = options.get("retry")
        self.timeout = timeout_of(options.get("timeout"), name)
        self.approval = options.get("approval", False)
        self.callers = options.get("callers", "any")
        self.ends_run = options.get("ends_run", False)
        self.read_only = options.get("read_only", False)
        self.in_thread = not signature.is_async
        self.gated |= self.in_thread
        self.handler: Callable[[Context, Call[Any], str], Awaitable[None] | None] | None = None
        self.on_doubt = options.get("on_doubt", "fail")
        self.reconciler: Reconciler | None = None
        self.settles = self.on_doubt == "hold"
        self._check_options()
        self.needs_no_record = replay == "safe" and not signature.takes_context

    def _check_options(self) -> None:
        if self.retry is not None and not isinstance(self.retry, Retry):
            raise DefinitionError(f"`retry` of {self.name} must be a Retry(attempts)")
        if self.retry and self.replay == "unsafe" and not self.retry.on:
            raise DefinitionError(
                f"{self.name} is unsafe, so a retry could repeat its effect: name the exceptions "
                "that mean nothing happened, as in `Retry(3, on=NoEffect)`, or mark it "
                "`replay='safe'`"
            )
        if self.replay == "unsafe" and self.result.may_hold_secret:
            raise DefinitionError(
                f"the result of {self.name} can hold a secret, which would be refused only after "
                "the call's effect: put the secret in a store of your own, and return its name"
            )
        if self.on_doubt not in ("fail", "hold"):
            raise DefinitionError(f"`on_doubt` of {self.name} must be 'fail' or 'hold'")
        if self.settles:
            self._require_unsafe("`on_doubt`")
        if self.callers not in ("any", "model", "code"):
            raise DefinitionError(f"`callers` of {self.name} must be 'any', 'model' or 'code'")
        if inspect.iscoroutinefunction(self.approval):
            raise DefinitionError(f"`approval` of {self.name} must be a plain function of the call")

    def _require_unsafe(self, what: str) -> None:
        if self.replay == "safe":
            raise DefinitionError(
                f"{self.name} is replay-safe, so it is never in doubt: remove {what}, or `replay=`"
            )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Call[T_co]:
        """Describe a call of this tool."""
        return Call(self.name, self.signature.bind(args, kwargs), self)

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        return self.signature.schema

    @property
    def has_handler(self) -> bool:
        """Whether `on_abort` was used."""
        return self.handler is not None

    def on_abort(self, handler: Handler) -> Handler:
        """Add `async def handler(ctx, call, reason)`, for a begun call that doesn't succeed."""
        subject = f"the abort handler of {self.name}"
        check_async(handler, subject, "ctx, call, reason", or_plain=self.in_thread)
        self.handler, self.needs_no_record = handler, False
        return handler

    @overload
    def reconcile(self, find: Find, /) -> Find: ...
    @overload
    def reconcile(
        self, /, *, after: Duration | None = ..., retry: Retry = ..., timeout: Duration | None = ...
    ) -> Callable[[Find], Find]: ...
    def reconcile(
        self,
        find: Any = None,
        /,
        *,
        after: Duration | None = None,
        retry: Retry = _RECONCILE_RETRY,
        timeout: Duration | None = 60,
    ) -> Any:
        """Add `async def find(ctx, call)`, which settles a call that is in doubt.

        It returns the call's result, or raises `NoEffect`, and follows `retry` if it raises
        anything else or takes longer than `timeout`. It runs at once, and if it finds no effect,
        again 30 seconds later, as the request may have been on its way. With `after`, it first
        runs that long after the doubt arose, and its first answer counts.
        """
        subject = f"`reconcile` of {self.name}"
        self._require_unsafe("`reconcile`")
        if not isinstance(retry, Retry):
            raise DefinitionError(f"`retry` of {subject} must be a Retry(attempts)")
        after_seconds = None if after is None else seconds_of(after, f"`after` of {subject}")
        options = after_seconds, retry, timeout_of(timeout, subject)

        def declare(find: Any) -> Any:
            check_async(find, subject, "ctx, call", or_plain=self.in_thread)
            self.reconciler, self.settles = Reconciler(find, *options), True
            return find

        return declare if find is None else declare(find)

    def expects(self, signal: str) -> bool:
        """Whether its body or its handler could receive a signal of this name."""
        listens = self.has_handler or (self.replay == "safe" and self.signature.takes_context)
        return listens and signal in family_of([Signal])

    def call_of(self, arguments: Any) -> Call[Any]:
        """The `Call` that decoded arguments stand for."""
        return Call(self.name, self.signature.named(arguments), self)

    def invoke(self, ctx: Context, arguments: Any) -> Any:
        """Call `fn` with decoded arguments."""
        return self.signature.invoke(ctx, arguments)


def check_async(
    fn: Callable[..., Any], subject: str, parameters: str, *, or_plain: bool = False
) -> None:
    """Refuse `fn` unless it is an `async def` that can be called with these parameters."""
    try:
        inspect.signature(fn).bind(*parameters.split(", "))
        fits = or_plain or inspect.iscoroutinefunction(fn)
    except TypeError:
        fits = False
    if not fits:
        kind = "a function" if or_plain else "an `async def`"
        raise DefinitionError(f"{subject} must be {kind} that takes ({parameters})")
