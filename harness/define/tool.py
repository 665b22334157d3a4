"""Tools: typed functions whose calls are durable."""

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from pathlib import PurePath
from typing import Any, Generic, Literal, ParamSpec, TypeAlias, TypedDict, TypeVar, Unpack

import attrs
import msgspec

from harness.define.context import Context
from harness.define.definition import (
    Definition,
    Exclusive,
    Limits,
    Replay,
    hints_of,
    refuse_foreign_constraints,
)
from harness.define.errors import DefinitionError
from harness.define.policies import Duration, Retry, timeout_of
from harness.define.schema import schema_of
from harness.define.task import Task
from harness.define.values import Codec

T = TypeVar("T")
P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)
Handler = TypeVar("Handler", bound=Callable[[Context, "Call[Any]", str], Awaitable[None]])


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


class ToolOptions(TypedDict, total=False):
    """The options of `@ext.tool(...)` and `Tool(fn, ...)`."""

    replay: Replay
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
        if not (inspect.isfunction(fn) or inspect.ismethod(fn)):
            raise DefinitionError(f"a tool is a function, not {fn!r}; a class takes `@ext.task`")
        name = options.get("name", fn.__name__)
        if unknown := sorted(options.keys() - ToolOptions.__optional_keys__):
            known = ", ".join(ToolOptions.__annotations__)
            raise DefinitionError(f"{name} has the unknown option {unknown[0]!r}: use {known}")
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise DefinitionError(f"{name} yields: return a value, and stream with `ctx.output`")
        replay = options.get("replay", "unsafe")
        super().__init__(name, replay, options.get("limit"), options.get("exclusive"))
        self.fn = fn
        self.description = options.get("description", inspect.getdoc(fn) or "")
        self.retry = options.get("retry")
        self.timeout = timeout_of(options.get("timeout"), name)
        self.approval = options.get("approval", False)
        self.callers = options.get("callers", "any")
        self.ends_run = options.get("ends_run", False)
        self.read_only = options.get("read_only", False)
        self.in_thread = not inspect.iscoroutinefunction(fn)
        self.gated |= self.in_thread
        self.handler: Callable[[Context, Call[Any], str], Awaitable[None]] | None = None
        self._schema = options.get("schema")
        self._check_options()
        self._read_signature()
        self.needs_no_record = replay == "safe" and not self.takes_context

    def _check_options(self) -> None:
        if self.retry is not None and not isinstance(self.retry, Retry):
            raise DefinitionError(f"`retry` of {self.name} must be a Retry(attempts)")
        if self.retry and self.replay == "unsafe" and not self.retry.on:
            raise DefinitionError(
                f"{self.name} is unsafe, so a retry could repeat its effect: name the exceptions "
                "that mean nothing happened in `Retry(on=...)`, or mark it `replay='safe'`"
            )
        if self.callers not in ("any", "model", "code"):
            raise DefinitionError(f"`callers` of {self.name} must be 'any', 'model' or 'code'")
        if inspect.iscoroutinefunction(self.approval):
            raise DefinitionError(f"`approval` of {self.name} must be a plain function of the call")

    def _read_signature(self) -> None:
        hints = hints_of(self.fn, self.name)
        parameters = list(inspect.signature(self.fn).parameters.values())
        first = parameters[0].name if parameters else ""
        self.takes_context = hints.get(first, Context if first == "ctx" else None) is Context
        parameters = parameters[self.takes_context :]
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        arguments: Any = dict[str, Any]
        if self._schema is None:
            fields = [self._field(each, hints.get(each.name, Any)) for each in parameters]
            arguments = msgspec.defstruct(
                "Arguments", fields, kw_only=True, forbid_unknown_fields=True
            )
        else:
            self._positional, self.takes_context = [], True
        self.input = Codec(arguments, f"the arguments of {self.name}")
        self.result = Codec(hints.get("return", Any), f"the result of {self.name}")

    def _field(self, parameter: inspect.Parameter, hint: Any) -> tuple[str, Any, Any]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise DefinitionError(
                f"{self.name} takes `{parameter}`, but arguments are stored by name: use named ones"
            )
        if hint is Context:
            raise DefinitionError(f"the Context of {self.name} must be its first parameter")
        default = parameter.default
        for part in (hint, default):
            refuse_foreign_constraints(part, f"`{parameter.name}` of {self.name}")
        if default is parameter.empty:
            default = msgspec.NODEFAULT
        elif type(default).__hash__ is None or isinstance(default, PurePath):
            default = msgspec.field(default_factory=functools.partial(copy.deepcopy, default))
        return parameter.name, hint, default

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Call[T_co]:
        """Describe a call of this tool."""
        named: dict[str, Any] = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(named) != len(args) + len(kwargs):
            takes = ", ".join(self._positional)
            raise TypeError(f"{self.name}({takes}) got too many arguments, or one of them twice")
        return Call(self.name, named, self)

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        if self._schema is not None:
            return self._schema
        schema = schema_of(self.input.annotation)
        schema.pop("title", None)
        return schema

    @property
    def has_handler(self) -> bool:
        """Whether `on_abort` was used."""
        return self.handler is not None

    def on_abort(self, handler: Handler) -> Handler:
        """Add `async def handler(ctx, call, reason)`, for a begun call that doesn't succeed."""
        check_async(handler, f"the abort handler of {self.name}", "ctx, call, reason")
        self.handler, self.needs_no_record = handler, False
        return handler

    def call_of(self, arguments: Any) -> Call[Any]:
        """The `Call` that decoded arguments stand for."""
        named = arguments if self._schema is not None else msgspec.structs.asdict(arguments)
        return Call(self.name, named, self)

    def invoke(self, ctx: Context, arguments: Any) -> Any:
        """Call `fn` with decoded arguments."""
        if self._schema is not None:
            return self.fn(ctx, arguments)
        named = msgspec.structs.asdict(arguments)
        return self.fn(ctx, **named) if self.takes_context else self.fn(**named)


def check_async(fn: Callable[..., Any], subject: str, parameters: str) -> None:
    """Refuse `fn` unless it is an `async def` that can be called with these parameters."""
    try:
        inspect.signature(fn).bind(*parameters.split(", "))
        fits = inspect.iscoroutinefunction(fn)
    except TypeError:
        fits = False
    if not fits:
        raise DefinitionError(f"{subject} must be an `async def` that takes ({parameters})")
