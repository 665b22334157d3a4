"""The tool that runs a script."""

from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Literal

from harness import Call, Context, DefinitionError, Extension, Harness, Tool
from harness.agent import Toolbox, name_of
from harness.extend import Definition, Duration, schema_of
from harness_ext.codemode.script import Limits, Script, ScriptResult
from harness_ext.codemode.stubs import function_name, stub_of

_MANUAL = """\
Run a Python script that calls the functions below. Use it to loop over many calls, run them in \
parallel with `asyncio.gather`, and cut large results down to what you need. You get back what it \
prints and the value of its last expression.

`await` each call; that works at the top level. Arguments and results are JSON data, so read a \
field as `result["name"]`. A call that fails raises RuntimeError. Each script starts with no \
variables, and can make {calls_max} calls. It runs in a subset of Python with no files, network or \
packages. It can import asyncio, collections, datetime, itertools, json, math, random, re and time.
"""


class CodeMode(Tool[[str], ScriptResult]):
    """A tool whose argument is a script, which can call `tools` and nothing else.

    `tools` are what an agent can list: tools, task classes, agents, or their names. Add it to an
    extension with `ext.add`. `seconds_max` counts the script's own running, and not its waiting.
    """

    def __init__(
        self,
        tools: Iterable[Any],
        *,
        name: str = "run_python",
        seconds_max: float = 10,
        memory_bytes_max: int = 256 * 2**20,
        calls_max: int = 1000,
        sleep_seconds_max: float = 600,
        timeout: Duration | None = None,
        approval: bool = False,
        callers: Literal["any", "model", "code"] = "any",
    ) -> None:
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise DefinitionError(f"{name} takes a list of tools, not {tools!r}")
        given = {name_of(each, name): each for each in tools}
        self.tools = tuple(given)
        """The names of the tools that a script can call."""
        if len({function_name(each) for each in given}) < len(given):
            raise DefinitionError(f"two tools of {name} have one name in Python: rename one")
        self._limits = Limits(seconds_max, memory_bytes_max, calls_max, sleep_seconds_max)
        self._declared = {key: each for key, each in given.items() if isinstance(each, Tool)}
        self._registry: Any = None
        super().__init__(
            self._run,
            name=name,
            description=_MANUAL.format(calls_max=calls_max),
            replay="safe",
            timeout=timeout,
            approval=approval,
            callers=callers,
        )

    async def _run(self, ctx: Context, code: str) -> ScriptResult:
        toolbox = Toolbox(self.tools, ctx.harness.registry.definitions, None)
        return await Script(ctx, toolbox, self._limits).run(code)

    def __call__(self, code: str) -> Call[ScriptResult]:
        """Describe a run of a script."""
        return super().__call__(code)

    def declare(self, extension: Extension) -> None:
        """Called by `Extension.add`."""
        super().declare(extension)
        extension.lifespan(self._find_registry)

    async def _find_registry(self, h: Harness) -> AsyncIterator[None]:
        self._registry = h.registry
        yield

    @property
    def description(self) -> str:
        """The manual, and the tools as they are installed now: an MCP server's come late."""
        known: Mapping[str, Definition] = self._declared
        if self._registry is not None:
            known = self._registry.definitions
        toolbox = Toolbox([each for each in self.tools if each != self.name], known, None)
        stubs = [stub_of(spec, _result_schema(known[spec.name])) for spec in toolbox.specs]
        return "\n\n".join([self._manual.rstrip(), *stubs])

    @description.setter
    def description(self, text: str) -> None:
        self._manual = text


def _result_schema(definition: Definition) -> dict[str, Any]:
    # An MCP tool has no annotation to go by, and brings its server's schema.
    given = getattr(definition, "result_schema", None)
    return given or schema_of(definition.result.annotation, shown=True)
