"""Reads a tool's function: what it takes, what it gives, and how to call it."""

import copy
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import msgspec

from harness.define.context import Context
from harness.define.errors import DefinitionError
from harness.define.schema import schema_of
from harness.define.values import Codec


def name_of(fn: Any, given: str | None) -> str:
    """The name of the tool that `fn` makes, if it can make one."""
    if not (inspect.isfunction(fn) or inspect.ismethod(fn)):
        raise DefinitionError(f"a tool is a function, not {fn!r}; a class takes `@ext.task`")
    return fn.__name__ if given is None else given


class Signature:
    """The function of the tool `name`. With a `schema`, it takes `(ctx, args: dict)`."""

    def __init__(self, fn: Callable[..., Any], name: str, schema: dict[str, Any] | None) -> None:
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise DefinitionError(f"{name} yields: return a value, and stream with `ctx.output`")
        self._fn, self._name, self._schema = fn, name, schema
        self.is_async = inspect.iscoroutinefunction(fn)
        self.description = inspect.getdoc(fn) or ""
        hints = hints_of(fn, name)
        parameters = list(inspect.signature(fn).parameters.values())
        first = parameters[0].name if parameters else ""
        self.takes_context = hints.get(first, Context if first == "ctx" else None) is Context
        parameters = parameters[self.takes_context :]
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        arguments: Any = dict[str, Any]
        if schema is None:
            fields = [self._field(each, hints.get(each.name, Any)) for each in parameters]
            arguments = msgspec.defstruct(
                "Arguments", fields, kw_only=True, forbid_unknown_fields=True
            )
        else:
            self._positional, self.takes_context = [], True
        self.input = Codec(arguments, f"the arguments of {name}")
        self.result = Codec(hints.get("return", Any), f"the result of {name}")

    def _field(self, parameter: inspect.Parameter, hint: Any) -> tuple[str, Any, Any]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise DefinitionError(
                f"{self._name} takes `{parameter}`, but arguments are stored by name: "
                "use named ones"
            )
        if hint is Context:
            raise DefinitionError(f"the Context of {self._name} must be its first parameter")
        default = parameter.default
        for part in (hint, default):
            refuse_foreign_constraints(part, f"`{parameter.name}` of {self._name}")
        if default is parameter.empty:
            default = msgspec.NODEFAULT
        elif type(default).__hash__ is None or isinstance(default, PurePath):
            default = msgspec.field(default_factory=functools.partial(copy.deepcopy, default))
        return parameter.name, hint, default

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        if self._schema is not None:
            return self._schema
        schema = schema_of(self.input.annotation)
        schema.pop("title", None)
        return schema

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call in Python, by name."""
        named: dict[str, Any] = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(named) != len(args) + len(kwargs):
            takes = ", ".join(self._positional)
            raise TypeError(f"{self._name}({takes}) got too many arguments, or one of them twice")
        return named

    def named(self, arguments: Any) -> Mapping[str, Any]:
        """Decoded arguments, by name."""
        return arguments if self._schema is not None else msgspec.structs.asdict(arguments)

    def invoke(self, ctx: Context, arguments: Any) -> Any:
        """Call the function with decoded arguments."""
        if self._schema is not None:
            return self._fn(ctx, arguments)
        named = msgspec.structs.asdict(arguments)
        return self._fn(ctx, **named) if self.takes_context else self._fn(**named)


def hints_of(fn: Callable[..., Any], subject: str) -> dict[str, Any]:
    """The evaluated annotations of `fn`."""
    try:
        return typing.get_type_hints(fn, include_extras=True)
    except NameError as error:
        raise DefinitionError(
            f"the annotations of {subject} can't be read ({error}): define or import each type "
            "at the top level of the module, before it is used"
        ) from error


def refuse_foreign_constraints(hint: Any, subject: str) -> None:
    """Outside a pydantic model nothing enforces pydantic's constraints, so they can't be let by."""
    foreign = type(hint).__module__.partition(".")[0] in ("pydantic", "annotated_types")
    if foreign and not isinstance(hint, type) and not hasattr(hint, "model_dump"):
        raise DefinitionError(
            f"{subject} has {type(hint).__name__} from pydantic, which would be ignored here: "
            "write `Annotated[T, msgspec.Meta(gt=0, description=...)]`, or take a model"
        )
    for part in typing.get_args(hint):
        refuse_foreign_constraints(part, subject)
