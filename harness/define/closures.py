"""The tool of one `ctx.step`. It is in no registry: its code comes from its owner's run."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

import msgspec

from harness.define.context import Context
from harness.define.definition import Exclusive, Limits, Replay
from harness.define.errors import DefinitionError, NoEffect
from harness.define.policies import Retry
from harness.define.signature import hints_of
from harness.define.tool import Call, Tool
from harness.define.values import Codec, codec_of


class StepOptions(TypedDict, total=False):
    """The options of `ctx.step` that are a tool's."""

    replay: Replay
    on_doubt: Literal["fail", "hold"]
    reconcile: Callable[[Context, Call[Any]], Any] | None
    retry: Retry | None
    limit: Limits
    exclusive: Exclusive
    approval: bool | Callable[[Call[Any]], bool]
    read_only: bool


class _Closure:
    """Stands where a tool has its `Signature`. It is made for every step, so it reads little."""

    description = ""
    schema: dict[str, Any] = {"type": "object"}

    def __init__(self, fn: Callable[..., Any], name: str, args: Mapping[str, Any], result: Any):
        if not callable(fn):
            if inspect.iscoroutine(fn):
                fn.close()
            raise DefinitionError(f"the step {name} takes a function: write `lambda: ...`")
        self._fn, self._name, self._given = fn, name, dict(args)
        self.shown = {key: _shown(value) for key, value in args.items()}
        self.is_async = inspect.iscoroutinefunction(fn)
        self.input: Codec = codec_of(dict[str, Any])
        self.result: Codec = codec_of(self._hint("return") if result is None else result)
        code = getattr(fn, "__code__", None)
        bare = code and not (
            code.co_argcount or code.co_kwonlyargcount or hasattr(fn, "__wrapped__")
        )
        parameters = {} if bare else inspect.signature(fn).parameters
        self.takes_context = "ctx" in parameters and "ctx" not in args
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        takes_any |= bool(bare and code and code.co_flags & inspect.CO_VARKEYWORDS)
        self._taken = [key for key in args if takes_any or key in parameters]
        for key, each in parameters.items():
            needed = each.default is each.empty and each.kind < each.VAR_POSITIONAL
            if needed and key != "ctx" and key not in args:
                raise DefinitionError(f"the step {name} takes `{key}`: give it in `args=`")

    def _hint(self, name: str) -> Any:
        written = getattr(self._fn, "__annotations__", {}).get(name, Any)
        if isinstance(written, str):
            return hints_of(self._fn, f"the step {self._name}", only=[name])[name]
        return written

    def named(self, arguments: Any) -> Mapping[str, Any]:
        return arguments  # type: ignore[no-any-return]

    def invoke(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        """Call it with the objects that it was given, or with what hooks made of them."""
        given, shown = {key: self._given[key] for key in self._taken}, self.shown
        for key in arguments.keys() | shown.keys() if arguments != shown else ():
            if key in shown and key in arguments and arguments[key] == shown[key]:
                continue
            if key not in given or key not in arguments:
                raise NoEffect(
                    f"a hook or a person changed `{key}`, which the step {self._name} doesn't take "
                    "as a parameter: give its function one of that name"
                )
            given[key] = codec_of(self._hint(key)).convert(arguments[key])
        return self._fn(ctx=ctx, **given) if self.takes_context else self._fn(**given)


def _shown(value: Any) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    return msgspec.json.decode(codec_of(type(value)).show(value))


class StepTool(Tool[..., Any]):
    """A tool whose function is a closure."""

    inline = True

    def __init__(
        self, name: str, fn: Any, args: Mapping[str, Any], result: Any, options: StepOptions
    ) -> None:
        if unknown := sorted(options.keys() - StepOptions.__optional_keys__):
            known = ", ".join(StepOptions.__annotations__)
            raise DefinitionError(f"{name} has the unknown option {unknown[0]!r}: use {known}")
        closure = _Closure(fn, name, args, result)
        self.shown = closure.shown
        self._configure(name, fn, closure, options)  # type: ignore[arg-type]
        if find := options.get("reconcile"):
            self.reconcile(find)

    @property
    def place(self) -> str:
        """Steps of one name share their limits, apart from any tool of that name."""
        return f"@step.{self.name}"
