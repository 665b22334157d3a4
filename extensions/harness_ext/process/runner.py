"""Runs one command, streams its output, and ends all that it started."""

import codecs
import copy
import fcntl
import inspect
import logging
import math
import os
import subprocess
import termios
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from io import FileIO
from typing import Any, Literal

import anyio
from anyio.abc import ByteSendStream, Process

from harness import BadValue, Context, HarnessError
from harness.extend import Duration, seconds_of
from harness_ext.process.child import Argv, CannotStart, child
from harness_ext.process.ledger import GRACE_SECONDS, ledger_of
from harness_ext.process.output import BackstopWarning, Excerpt, JsonLines, ProcessEvent, Summary
from harness_ext.process.secrets import Redactor, child_environment

BACKSTOP_SECONDS = 4 * 3600.0
_WARNING_RATIO = 0.75
_LAST_CALLS_SECONDS_MIN = 0.1
_STDERR_CHARS_KEPT = 4096
_CHUNK_BYTES = 2**16
_PIPE_BYTES_MAX = 2**20
_log = logging.getLogger("harness.process")


async def stream_process(
    ctx: Context,
    argv: Argv,
    *,
    stdin: str | bytes | None = None,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    grant: Collection[str] = (),
    json_lines: bool = False,
    merge_stderr: bool = False,
    on_event: Callable[[ProcessEvent], object] | None = None,
    on_meaningful: Callable[[ProcessEvent], object] | None = None,
    on_warning: Callable[[BackstopWarning], object] | None = None,
    timeout: Duration | None = None,
    idle_timeout: Duration | None = None,
    warning_ratio: float | None = None,
    heartbeat: Duration = 15,
    grace: Duration = GRACE_SECONDS,
    stdout_chars_max: int = 2**16,
) -> Summary:
    """Run a command to its end, or to `timeout` (4 hours), and stop all that it started.

    Output is redacted, and goes to `ctx.output` and the callbacks, which may be async. A command
    that fails or runs out of time gives a summary too. One that can't begin raises `CannotStart`.
    """
    try:
        ledger_of(ctx.harness)
        environment, redactor = child_environment(env, grant)
        limits = _Limits(timeout, idle_timeout, warning_ratio, heartbeat)
        grace_seconds = seconds_of(grace, "`grace`")
    except HarnessError as error:
        raise CannotStart(str(error)) from None
    data = stdin.encode() if isinstance(stdin, str) else stdin
    kept = Excerpt(stdout_chars_max // 2, stdout_chars_max - stdout_chars_max // 2)
    with ExitStack() as pipes:
        (out, out_end), (err, err_end) = _pipe(pipes), _pipe(pipes)
        feed = subprocess.DEVNULL if data is None else subprocess.PIPE
        async with child(
            ctx.harness,
            argv,
            cwd=cwd,
            environment=environment,
            streams=(feed, out_end, out_end if merge_stderr else err_end),
            grace_seconds=grace_seconds,
        ) as (process, stop):
            out_end.close()
            err_end.close()
            run = _Run(ctx, redactor, kept, JsonLines() if json_lines else None)
            run.callbacks = {"event": on_event, "meaningful": on_meaningful, "warning": on_warning}
            async with anyio.create_task_group() as watchdog:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(run.pump, out, "text")
                    tasks.start_soon(run.pump, err, "stderr")
                    try:
                        reason = await run.wait(process, data, limits)
                        left = grace_seconds if reason else limits.backstop - run.seconds
                    finally:
                        await stop()
                    run.drain(max(left, _LAST_CALLS_SECONDS_MIN))
                    watchdog.start_soon(run.cut_off_callbacks)
                watchdog.cancel_scope.cancel()
    return run.summary(process.returncode, reason or ("backstop" if run.was_cut_off else None))


def _pipe(stack: ExitStack) -> tuple[FileIO, FileIO]:
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    return stack.enter_context(FileIO(reader)), stack.enter_context(FileIO(writer, "w"))


def _has_unread(pipe: FileIO) -> bool:
    return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))


class _Limits:
    def __init__(
        self, timeout: Duration | None, idle: Duration | None, ratio: float | None, beat: Duration
    ) -> None:
        self.backstop = BACKSTOP_SECONDS if timeout is None else _positive(timeout, "timeout")
        self.idle = math.inf if idle is None else _positive(idle, "idle_timeout")
        self.ratio = ratio if ratio is not None and 0 < ratio < 1 else _WARNING_RATIO
        self.heartbeat = _positive(beat, "heartbeat")


def _positive(duration: Duration, name: str) -> float:
    if seconds := seconds_of(duration, f"`{name}`"):
        return seconds
    raise BadValue(f"`{name}` must be above zero, not {duration!r}")


async def _sleep_until(moment: float) -> None:
    # A child lives in real time, even where a test has made the event loop's clock jump.
    while (left := moment - time.monotonic()) > 0:
        await anyio.sleep(left)


class _Run:
    """The output and the clocks of a command that has begun."""

    def __init__(
        self, ctx: Context, redactor: Redactor, stdout: Excerpt, lines: JsonLines | None
    ) -> None:
        self.callbacks: dict[str, Callable[[Any], object] | None] = {}
        self._ctx, self._redactor, self._stdout, self._lines = ctx, redactor, stdout, lines
        self._stderr = Excerpt(0, _STDERR_CHARS_KEPT)
        self._began = self._heard = time.monotonic()
        self._events = 0
        self._result: Any = None
        self._failed: set[str] = set()
        self._turn = anyio.Lock(fast_acquire=True)
        self._waits: dict[FileIO, anyio.CancelScope] = {}
        self._draining = self.was_cut_off = False
        self._calls: set[anyio.CancelScope] = set()
        self._calls_until = math.inf

    @property
    def seconds(self) -> float:
        """How long ago the command began."""
        return time.monotonic() - self._began

    async def wait(
        self, process: Process, data: bytes | None, limits: _Limits
    ) -> Literal["backstop", "idle"] | None:
        """Wait for the command's exit, or give the limit that came first."""
        backstop = self._began + limits.backstop
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._beat, limits.heartbeat)
            tasks.start_soon(self._warn, limits)
            if process.stdin is not None and data is not None:
                tasks.start_soon(_feed, process.stdin, data)
            while process.returncode is None:
                now = time.monotonic()
                # While a slow callback holds up the pipe, the silence isn't the child's.
                if any(map(_has_unread, self._waits)):
                    self._heard = now
                due = min(backstop, self._heard + limits.idle)
                if due <= now:
                    break
                with anyio.move_on_after(due - now):
                    await process.wait()
            tasks.cancel_scope.cancel()
            reason: Literal["backstop", "idle"] = (
                "backstop" if time.monotonic() >= backstop else "idle"
            )
            exited = process.returncode is not None
        return None if exited else reason

    async def _beat(self, seconds: float) -> None:
        while True:
            await _sleep_until(time.monotonic() + seconds)
            await self._deliver([ProcessEvent("heartbeat")])

    async def _warn(self, limits: _Limits) -> None:
        threshold = limits.backstop * limits.ratio
        await _sleep_until(self._began + threshold)
        now_ms, elapsed = self._ctx.harness.now_ms(), time.monotonic() - self._began
        warning = BackstopWarning(now_ms, limits.ratio, threshold, limits.backstop, elapsed)
        await self._call("warning", warning)

    async def pump(self, pipe: FileIO, kind: Literal["text", "stderr"]) -> None:
        """Pass on all that comes out of one pipe."""
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        redactor = copy.copy(self._redactor)
        # After the end, only a process that is out of reach could go on writing.
        bytes_left, final = _PIPE_BYTES_MAX, False
        while not final:
            if not self._draining:
                with anyio.CancelScope() as self._waits[pipe]:
                    await anyio.wait_readable(pipe)
            data = pipe.read(_CHUNK_BYTES)
            if data is None and not self._draining:
                continue
            bytes_left -= len(data or b"") * self._draining
            final = not data or bytes_left <= 0
            text = redactor.feed(decoder.decode(data or b"", final), final=final)
            self._heard = time.monotonic()
            await self._deliver(self._take(text, kind, final))
            self._heard = time.monotonic()

    def drain(self, seconds: float) -> None:
        """Let the pumps end once the pipes are empty, even if something still holds them open.

        The callbacks have `seconds` for what is left. After that it goes only to the summary.
        """
        self._draining, self._calls_until = True, time.monotonic() + seconds
        for wait in self._waits.values():
            wait.cancel()

    async def cut_off_callbacks(self) -> None:
        """Cancel any that is still waiting when the time given to `drain` is up."""
        await _sleep_until(self._calls_until)
        for call in self._calls:
            self.was_cut_off = True
            call.cancel()

    def _take(
        self, text: str, kind: Literal["text", "stderr"], final: bool
    ) -> Iterable[ProcessEvent]:
        if text:
            self._ctx.output(text)
            (self._stdout if kind == "text" else self._stderr).add(text)
        if kind == "text" and self._lines:
            return self._lines.feed(text, final)
        return [ProcessEvent(kind, text)] if text else []

    async def _deliver(self, events: Iterable[ProcessEvent]) -> None:
        async with self._turn:
            for event in events:
                await self._call("event", event)
                if event.meaningful:
                    if event.kind != "stderr":
                        self._events, self._result = self._events + 1, event.value
                    await self._call("meaningful", event)

    async def _call(self, name: str, argument: object) -> None:
        if (callback := self.callbacks[name]) is None:
            return
        if time.monotonic() >= self._calls_until:
            self.was_cut_off = True
            return
        try:
            if (waiting := callback(argument)) is not None and inspect.isawaitable(waiting):
                with anyio.CancelScope() as call:
                    self._calls.add(call)
                    try:
                        await waiting
                    finally:
                        self._calls.remove(call)
        except Exception:
            # A callback that fails once tends to fail for each of a million lines.
            level = logging.DEBUG if name in self._failed else logging.ERROR
            self._failed.add(name)
            _log.log(level, "`on_%s` of %s raised", name, self._ctx.id, exc_info=True)

    def summary(self, code: int | None, limit: Literal["backstop", "idle"] | None) -> Summary:
        """How it went."""
        return Summary(
            status="timeout" if limit else "success" if code == 0 else "error",
            reason=limit or ("signal" if code and code < 0 else "exit"),
            exit_code=code,
            duration_seconds=round(self.seconds, 3),
            events=self._events,
            stdout=str(self._stdout),
            stderr=str(self._stderr),
            stdout_chars_cut=self._stdout.chars_cut,
            result=self._result,
        )


async def _feed(stdin: ByteSendStream, data: bytes) -> None:
    # A command is free to end without reading its input.
    with suppress(anyio.BrokenResourceError, BrokenPipeError, ConnectionResetError):
        await stdin.send(data)
        await stdin.aclose()
