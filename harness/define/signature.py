"""Reads a tool's function: what it takes, what it gives, and how to call it."""

import contextlib
import copy
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, get_args, get_origin

import msgspec

from harness.define.codec.shapes import is_field_info
from harness.define.context import Context
from harness.define.errors import DefinitionError
from harness.define.values import Codec


def name_of(fn: Any, given: str | None) -> str:
    """The name of the tool that `fn` makes, if it can make one."""
    if isinstance(fn, type) or not callable(fn) or hasattr(fn, "declare"):
        raise DefinitionError(f"a tool is a function, not {fn!r}; a class takes `@ext.task`")
    if given is not None:
        return given
    while not hasattr(fn, "__name__") and isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def _layers(fn: Any) -> Iterator[Any]:
    """`fn`, and in turn what it calls, down to the function that its author wrote."""
    while fn is not None:
        yield fn
        if inspect.ismethod(fn):
            fn = fn.__func__
        elif isinstance(fn, functools.partial):
            fn = fn.func
        else:
            if not inspect.isroutine(fn):
                yield from _layers(type(fn).__call__)
            fn = getattr(fn, "__wrapped__", None)


def _docstring(layers: list[Any]) -> str:
    """The first docstring that is about the call. An object's class comes last."""
    own = [
        each
        for each in layers
        # From Python 3.14 a partial counts as a routine, and its class has a docstring.
        if (inspect.isroutine(each) and not isinstance(each, functools.partial))
        or "__doc__" in getattr(each, "__dict__", ())
    ]
    objects = [each for each in layers if not isinstance(each, functools.partial)]
    texts = (inspect.getdoc(each) for each in (*own, *objects))
    return next((text for text in texts if text and text != type.__call__.__doc__), "")


class _Arguments(Codec):
    """Arguments that are stored by their names, though the schema may offer `aliases`."""

    def __init__(
        self,
        annotation: Any,
        name: str,
        schema: Callable[[], dict[str, Any]],
        aliases: Mapping[str, str],
    ) -> None:
        super().__init__(annotation, f"the arguments of {name}")
        self._offered, self._aliases = schema, aliases

    def _prepared(self, value: Any, strict: bool) -> Any:
        value = value if strict else self._repaired(value, self._offered())
        if not self._aliases or not isinstance(value, Mapping):
            return value
        names = {alias: name for name, alias in self._aliases.items() if name not in value}
        return {names.get(key, key): item for key, item in value.items()}


class Signature:
    """The function of the tool `name`. With a `schema`, it takes `(ctx, args: dict)`."""

    def __init__(self, fn: Callable[..., Any], name: str, schema: dict[str, Any] | None) -> None:
        layers = list(_layers(fn))
        if inspect.isgeneratorfunction(layers[-1]) or inspect.isasyncgenfunction(layers[-1]):
            raise DefinitionError(f"{name} yields: return a value, and stream with `ctx.output`")
        self._fn, self._name, self._schema = fn, name, schema
        # A plain decorator over an async function passes its coroutine on, to be awaited here.
        self.is_async = any(map(inspect.iscoroutinefunction, layers))
        self._may_not_await = self.is_async and not inspect.iscoroutinefunction(fn)
        self.description = _docstring(layers)
        self._aliases: dict[str, str] = {}
        parameters = self._parameters(layers)
        wanted = [each.name for each in parameters]
        hints = hints_of(layers[-1], name, only=[*wanted, "return"])
        first = parameters[0].name if parameters else ""
        self.takes_context = _is_context(hints[first]) if first in hints else first == "ctx"
        by_name = self.takes_context and parameters[0].kind is parameters[0].KEYWORD_ONLY
        self._context_name = first if by_name else None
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
        self.input: Codec = _Arguments(arguments, name, lambda: self.schema, self._aliases)
        result = hints.get("return", Any)
        never = result is typing.NoReturn or result is typing.Never
        self.result = Codec(None if never else result, f"the result of {name}")

    def _parameters(self, layers: list[Any]) -> list[inspect.Parameter]:
        """Those that a caller gives. What a partial has bound is not the caller's to change."""
        bound = {
            key for each in layers if isinstance(each, functools.partial) for key in each.keywords
        }
        fn = self._fn
        if isinstance(fn, functools.partial):  # `update_wrapper` would bring the bound ones back.
            fn = functools.partial(fn.func, *fn.args, **fn.keywords)
        try:
            parameters = inspect.signature(fn).parameters
        except ValueError as error:
            raise DefinitionError(
                f"the parameters of {self._name} can't be read: {error}"
            ) from None
        return [each for name, each in parameters.items() if name not in bound]

    def _field(self, parameter: inspect.Parameter, hint: Any) -> tuple[str, Any, Any]:
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise DefinitionError(
                f"`{parameter.name}` of {self._name} is positional-only, but arguments are stored "
                "by name: remove the `/`, or wrap the function"
            )
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise DefinitionError(
                f"{self._name} takes `{parameter}`, but arguments are stored by name: "
                "use named ones, and `functools.wraps` in a decorator"
            )
        if _is_context(hint):
            raise DefinitionError(f"the Context of {self._name} must be its first parameter")
        default, factory = parameter.default, None
        notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        if any(map(is_field_info, (default, *notes))):
            from harness.define.codec.models import read_parameter

            hint, default, factory, alias = read_parameter(hint, default)
            if alias:
                self._aliases[parameter.name] = alias
        if factory is None and type(default).__hash__ is None:  # Calls must not share it.
            factory = functools.partial(copy.deepcopy, default)
        if factory is not None:
            return parameter.name, hint, msgspec.field(default_factory=factory)
        return parameter.name, hint, msgspec.NODEFAULT if default is parameter.empty else default

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        if self._schema is not None:
            return self._schema
        schema = self.input.schema
        schema.pop("title", None)
        properties, aliases = schema["properties"], self._aliases
        for name, text in _parameter_texts(self.description).items() if properties else ():
            # A model's own docstring says less about this parameter than the function's does.
            if name in properties and not self._is_described(name):
                properties[name]["description"] = text
        schema["properties"] = {aliases.get(name, name): each for name, each in properties.items()}
        schema["required"] = [aliases.get(name, name) for name in schema["required"]]
        return schema

    def _is_described(self, name: str) -> bool:
        hint = self.input.annotation.__annotations__[name]
        notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        return any(isinstance(note, str) or getattr(note, "description", None) for note in notes)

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
        """Call the function with decoded arguments. If `is_async`, the result is to be awaited."""
        return self._awaited(ctx, arguments) if self._may_not_await else self._call(ctx, arguments)

    async def _awaited(self, ctx: Context, arguments: Any) -> Any:
        result = self._call(ctx, arguments)  # A decorator may answer by itself, as a cache does.
        return await result if inspect.isawaitable(result) else result

    def _call(self, ctx: Context, arguments: Any) -> Any:
        if self._schema is not None:
            return self._fn(ctx, arguments)
        named = msgspec.structs.asdict(arguments)
        if self._context_name:
            return self._fn(**{self._context_name: ctx}, **named)
        return self._fn(ctx, **named) if self.takes_context else self._fn(**named)


def _parameter_texts(docstring: str) -> dict[str, str]:
    """What a docstring in Google's, NumPy's, Sphinx's or Epydoc's style says of each parameter."""
    if "\n" in docstring:
        import docstring_parser

        with contextlib.suppress(docstring_parser.ParseError):
            # It cleans the text again, which would dedent a section that starts the docstring.
            described = docstring_parser.parse("\n" + docstring).params
            return {each.arg_name: each.description for each in described if each.description}
    return {}


def hints_of(fn: Callable[..., Any], subject: str, only: list[str] | None = None) -> dict[str, Any]:
    """The evaluated annotations of `fn`, or `only` some, since others may name unknown types."""
    written = getattr(fn, "__annotations__", {})

    def holder() -> None: ...

    holder.__annotations__ = {k: v for k, v in written.items() if only is None or k in only}
    scope = getattr(inspect.unwrap(fn), "__globals__", {})
    generics = {each.__name__: each for each in getattr(fn, "__type_params__", ())}
    try:
        return typing.get_type_hints(holder, scope, generics, include_extras=True)
    except NameError as error:
        raise DefinitionError(
            f"the annotations of {subject} can't be read ({error}): define or import each type "
            "at the top level of the module, before it is used"
        ) from error


def _is_context(hint: object) -> bool:
    return (get_origin(hint) or hint) is Context
