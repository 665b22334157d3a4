"""One run of a script.

After a restart the script runs again from its top, and must then make the same calls in the same
order. So all that it can observe is stored or derived: results, the time, the seed of `random`,
and the order in which parallel calls ended.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

import attrs
import msgspec

from harness import BadValue, Call, Context, DefinitionError, Handle
from harness.agent import Toolbox, ToolCall, result_of
from harness.extend import codec_of, needs_extra, storable
from harness_ext.codemode.binary import check_bytes
from harness_ext.codemode.sandbox import open_sandbox
from harness_ext.codemode.stubs import function_name
from harness_ext.codemode.values import to_json

with needs_extra("codemode"):
    import anyio
    import anyio.abc
    import pydantic_monty as monty

_PRINTED_CHARS_MAX = 50_000
_MESSAGE_CHARS_MAX = 3000
_CLOCKS = ("time.time", "datetime.now", "date.today")
_SLEEPS = ("time.sleep", "asyncio.sleep")
_Waiting = monty.FunctionSnapshot | monty.FutureSnapshot
Resume = Callable[[], monty.SyncSnapshot]


class ScriptError(Exception):
    """A script raised, didn't parse, or went past a limit. The message is written for a model."""


class ScriptResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """The value of a script's last expression, as JSON data, and what it printed.

    `unseen_failures` are those of calls that it never awaited, or had stopped waiting for.
    """

    value: Any
    printed: str = ""
    unseen_failures: list[str] = []


def _above_zero(owner: object, field: "attrs.Attribute[Any]", value: object) -> None:
    kinds = int if field.type is int else int | float
    if not isinstance(value, kinds) or not 0 < value < math.inf:
        kind = "whole number" if field.type is int else "number"
        raise DefinitionError(f"`{field.name}` must be a {kind} above zero, not {value!r}")


@attrs.frozen
class Limits:
    """What one script may use."""

    seconds_max: float = attrs.field(validator=_above_zero)
    memory_bytes_max: int = attrs.field(validator=_above_zero)
    calls_max: int = attrs.field(validator=_above_zero)
    sleep_seconds_max: float = attrs.field(validator=_above_zero)


class Script:
    """Answers each pause of the sandbox with a durable operation."""

    def __init__(self, ctx: Context, toolbox: Toolbox, limits: Limits) -> None:
        self._ctx, self._toolbox, self._limits = ctx, toolbox, limits
        self._bytes_max: int = ctx.harness.bounds.value_bytes_max
        self._specs = {function_name(spec.name): spec for spec in toolbox.specs}
        self._counts: defaultdict[str, itertools.count[int]] = defaultdict(
            lambda: itertools.count(1)
        )
        self._slept = 0.0
        # A future goes by its key, since the sandbox's numbering may change with its version.
        self._keys: dict[int, str] = {}
        self._noted: list[tuple[str, str, Call[Any]]] = []
        self._noted_bytes = 0
        self._calls: dict[str, tuple[str, Handle[Any]]] = {}
        self._unwatched: dict[str, Callable[[], Awaitable[object]]] = {}
        self._ended: set[str] = set()
        self._seen: set[str] = set()
        self._news = anyio.Event()
        self._printed: list[str] = []
        self._printed_chars = 0
        self._reported_chars = (
            len(ctx.harness.journal.record(ctx.id).output) if ctx.restarted else 0
        )

    async def run(self, code: str) -> ScriptResult:
        """Run the script, and then let the calls that it began finish."""
        value, failure = None, ""
        try:
            async with anyio.create_task_group() as self._watchers:
                value = await self._interpret(code)
                self._watchers.cancel_scope.cancel()
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            if not isinstance(error, monty.MontyError | ScriptError):
                raise error from None
            failure = _explain(error)
        # Ending now would abort them, and leave unsafe ones with an unknown effect.
        tally, unseen = Counter[str](), list[str]()
        for key, (_, handle) in self._calls.items():
            outcome = await handle.outcome()
            tally["in doubt" if outcome.in_doubt else outcome.status] += 1
            if outcome.status != "completed" and key not in self._seen:
                unseen.append(await self._failure(key))
        if failure and tally:
            counts = ", ".join(f"{count} {status}" for status, count in tally.items())
            failure += f"\nIts calls ({counts}) are not undone: a new script would repeat them."
        if failure:
            raise ScriptError(failure)
        if (cut := self._printed_chars - _PRINTED_CHARS_MAX) > 0:
            self._printed.append(f"\n[{cut:,} more characters left out]")
        return ScriptResult(value, storable("".join(self._printed)), unseen)

    async def _interpret(self, code: str) -> Any:
        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": self._limits.seconds_max,
            "max_memory": self._limits.memory_bytes_max,
            # Stops a loop of refused operations, whose time on the host is not counted.
            "max_suspensions": 1000 + 10 * self._limits.calls_max,
        }
        with open_sandbox(limits, seed=self._ctx.idempotency_key) as sandbox:
            resume: Resume = functools.partial(
                sandbox.session.feed_start, code, print_callback=self._print
            )
            while True:
                pause = await sandbox.turn(functools.partial(self._advance, resume))
                if isinstance(pause, monty.MontyComplete):
                    break
                self._start_calls()
                resume = await self._answer(pause)
            try:
                data = await sandbox.turn(lambda: to_json(pause.output, self._bytes_max))
            except BadValue as error:
                raise ScriptError(f"the last expression can't be returned: {error}") from None
        self._start_calls()
        return msgspec.json.decode(data)

    def _advance(self, resume: Resume) -> _Waiting | monty.MontyComplete:
        """On the sandbox's thread: run on, only noting calls, so that a fan-out is one commit."""
        pause = resume()
        while True:
            if isinstance(pause, monty.NameLookupSnapshot):
                name = pause.variable_name
                pause = (
                    pause.resume(value=_function(name)) if name in self._specs else pause.resume()
                )
            elif not isinstance(pause, monty.FunctionSnapshot):
                return pause
            elif pause.is_os_function:
                if pause.function_name in _CLOCKS + _SLEEPS:
                    return pause
                pause = pause.resume_not_handled()
            elif self._noted_bytes > self._bytes_max:
                return pause
            else:
                pause = pause.resume(self._note_call(pause))

    async def _answer(self, pause: _Waiting) -> Resume:
        if isinstance(pause, monty.FutureSnapshot):
            return functools.partial(pause.resume, await self._settle(pause.pending_call_ids))
        if not pause.is_os_function:
            return lambda: pause
        if pause.function_name in _SLEEPS:
            return functools.partial(pause.resume, await self._sleep(pause))
        now = await self._read_clock(pause.function_name, pause.args)
        return functools.partial(pause.resume, {"return_value": now})

    def _key(self, kind: str, what: str) -> str:
        number = next(self._counts[kind])
        if number > self._limits.calls_max:
            raise ScriptError(f"a script can make at most {self._limits.calls_max} {what}")
        return f"{kind}-{number}"

    def _note_call(self, pause: monty.FunctionSnapshot) -> monty.ExternalResult:
        name, args, kwargs = pause.function_name, pause.args, pause.kwargs
        if name in map(function_name, self._toolbox.missing):
            # Not for the script to catch: a rerun that skipped this call would renumber the rest.
            raise ScriptError(f"{name} is granted to scripts, but it is not installed")
        if (spec := self._specs.get(name)) is None:
            return {"exception": NameError(f"name {name!r} is not defined")}
        named = dict(zip(spec.schema.get("properties", ()), args, strict=False)) | kwargs
        if len(named) != len(args) + len(kwargs):
            return {"exception": TypeError(f"{name}() got too many arguments, or one twice")}
        try:
            data = to_json(named, self._bytes_max)
            check_bytes(named, spec.schema)  # Second, since the size bounds its walk.
        except BadValue as error:
            return {"exception": TypeError(f"an argument of {name}() can't be sent: {error}")}
        key = self._keys[pause.call_id] = self._key("call", "calls")
        self._noted.append((key, name, self._toolbox.call_of(spec.name, data.decode())))
        self._noted_bytes += len(data)
        return {"future": ...}

    def _start_calls(self) -> None:
        for key, name, work in self._noted:
            handle = self._ctx.start(work, key=key)
            self._calls[key], self._unwatched[key] = (name, handle), handle.outcome
        self._noted, self._noted_bytes = [], 0

    async def _read_clock(self, name: str, args: tuple[Any, ...]) -> object:
        key = self._key("clock", "readings of the clock")
        seconds = await self._ctx.memo(key, self._ctx.harness.now_ms()) / 1000
        if name == "time.time":
            return seconds
        now = datetime.fromtimestamp(seconds, UTC)
        if name == "date.today":
            return now.date()
        return now.astimezone(args[0]) if args[0] else now.replace(tzinfo=None)

    async def _sleep(self, pause: monty.FunctionSnapshot) -> monty.ExternalResult:
        seconds, seconds_max = max(0, pause.args[0]), self._limits.sleep_seconds_max
        self._slept += seconds
        if self._slept > seconds_max:
            raise ScriptError(f"a script can sleep for at most {seconds_max:g} s in all")
        key = self._key("sleep", "sleeps")
        sleep = functools.partial(self._ctx.sleep, seconds, key=key)
        if pause.function_name == "time.sleep":
            await sleep()
            return {"return_value": None}
        self._keys[pause.call_id], self._unwatched[key] = key, sleep
        return {"future": ...}

    async def _settle(self, pending: list[int]) -> dict[int, monty.ExternalSettledResult]:
        """Wait for some of the futures, and give their results."""
        ids = {self._keys[id]: id for id in sorted(pending)}
        while self._unwatched:
            self._watchers.start_soon(self._watch, *self._unwatched.popitem())
        while self._ended.isdisjoint(ids):
            self._news = anyio.Event()
            await self._news.wait()
        ready = [key for key in ids if key in self._ended]
        if len(ids) > 1:
            # In a rerun more have ended, and waking other branches first would reorder the calls.
            ready = await self._ctx.memo(f"order-{next(self._counts['order'])}", ready)
        self._seen.update(ready)
        return {ids[key]: await self._result(key) for key in ready}

    async def _watch(self, key: str, wait: Callable[[], Awaitable[object]]) -> None:
        await wait()
        self._ended.add(key)
        self._news.set()

    async def _result(self, key: str) -> monty.ExternalSettledResult:
        if key not in self._calls:
            return {"return_value": None}
        handle = self._calls[key][1]
        if (outcome := await handle.outcome()).status != "completed":
            return {"exception": RuntimeError(await self._failure(key))}
        codec = handle.definition.result if handle.definition else codec_of(Any)
        return {"return_value": msgspec.json.decode(codec.show(outcome.value))}

    async def _failure(self, key: str) -> str:
        name, handle = self._calls[key]
        told = result_of(ToolCall(key, name), await handle.outcome(), _MESSAGE_CHARS_MAX)
        return f"{name} failed. {told.text}"

    def _print(self, stream: str, text: str) -> None:
        before = self._printed_chars
        self._printed_chars += len(text)
        if before < _PRINTED_CHARS_MAX:
            self._printed.append(text[: _PRINTED_CHARS_MAX - before])
        # A rerun prints again what was stored before the restart.
        if new := text[max(0, self._reported_chars - before) :]:
            self._ctx.output(new)


def _function(name: str) -> Callable[[], None]:
    """What a script gets for `f = tool`. Calling it pauses the sandbox under this name."""

    def function() -> None: ...

    function.__name__ = name
    return function


def _explain(error: Exception) -> str:
    located = isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError)
    text: str = error.display() if located else str(error)  # type: ignore[attr-defined]
    half = _MESSAGE_CHARS_MAX // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"
