"""`harness run` and `harness serve`: this process as a journal's runner."""

import hashlib
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TypeVar, cast

import click
import trio

from harness.cli import advice, following, terminal
from harness.cli.arguments import parse_fields, runner_options
from harness.cli.loading import load_extensions, load_object
from harness.cli.text import say, span
from harness.cli.work import NoHost, Subject, within
from harness.define.errors import DefinitionError, HarnessError
from harness.define.extension import Extension
from harness.define.registry import Registry
from harness.define.tool import Call
from harness.journal import Record, open_reader
from harness.rules import loading, orders
from harness.runtime.host.harness import Harness
from harness.runtime.host.opening import open_harness

T = TypeVar("T")
_POLL_SECONDS = 0.02
_CLOSE_SECONDS_MAX = 3
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Runner:
    """Runs a journal on either event loop. One signal drains it, and a second closes it."""

    def __init__(
        self, grace: float, asyncio: bool | None, deps: str | None, **options: Any
    ) -> None:
        self._grace_seconds, self._on_asyncio = grace, asyncio
        self._options: dict[str, Any] = options | {"deps": load_object(deps) if deps else None}
        self.sleep: Callable[[float], Awaitable[None]] = trio.sleep
        self.signals: list[int] = []
        self._last_resort = threading.Timer(_CLOSE_SECONDS_MAX, self._exit)
        self._hurried = threading.Lock()

    def run(
        self, journal: str, extensions: Sequence[Extension], body: Callable[[Harness], Awaitable[T]]
    ) -> T:
        opener = open_harness

        async def main() -> T:
            async with opener(journal, *extensions, **self._options) as h:
                result = await body(h)
                await self._drain(h)
                return result

        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        if self._on_asyncio is None:
            self._on_asyncio = _ran_on_asyncio(journal)
        with self._catching_signals():
            if not self._on_asyncio:
                return trio.run(main)
            import asyncio

            from harness import aio

            opener, self.sleep = aio.open_harness, asyncio.sleep
            return asyncio.run(main())

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        terminals = [each for each in (1, 2) if os.isatty(each)]

        def note(number: int, frame: object) -> None:
            self.signals.append(number)
            if len(self.signals) > 1:  # A third one kills.
                self._hurry()
                for each in _STOP_SIGNALS:
                    signal.signal(each, signal.SIG_DFL)

        def hang_up(number: int, frame: object) -> None:
            # Printing to a terminal that is gone raises, which would fail the code that drains.
            with open(os.devnull, "w") as nowhere:
                for each in terminals:
                    if not os.isatty(each):
                        os.dup2(nowhere.fileno(), each)
            if not self.signals:  # One closed window sends two: the shell's and the kernel's.
                self.signals.append(number)

        before = {number: signal.signal(number, note) for number in _STOP_SIGNALS}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under `nohup`.
            before[signal.SIGHUP] = signal.signal(signal.SIGHUP, hang_up)
        try:
            yield
        finally:
            self._last_resort.cancel()
            for number, handler in before.items():
                signal.signal(number, handler)

    def _hurry(self) -> None:
        """Bound the close, which code that can't be cancelled would hold up for ever."""
        if self._hurried.acquire(blocking=False):
            self._last_resort.start()

    def _exit(self) -> None:
        # The journal has all that was acknowledged, so this is just a crash.
        with suppress(OSError):
            os.write(2, b"exiting without a close, since some code won't stop\n")
        os._exit(128 + self.signals[0] if self.signals else 1)

    async def is_idle(self, h: Harness) -> bool:
        """Whether no code is running, after a short wait for that."""
        if self._on_asyncio:
            import asyncio

            with suppress(TimeoutError):
                await asyncio.wait_for(h.idle(), _POLL_SECONDS)
                return True
        else:
            with trio.move_on_after(_POLL_SECONDS):
                await h.idle()
                return True
        return False

    async def _drain(self, h: Harness) -> None:
        # Closing at once would interrupt each unsafe call that is under way.
        give_up = time.monotonic() + self._grace_seconds
        if await h.drain(0):
            return
        grace = span(1000 * self._grace_seconds)
        with suppress(OSError):  # Whatever read it, such as `tee`, may have had the signal too.
            say(
                f"draining: running code has {grace} to finish, or until another signal", aside=True
            )
        while not await h.drain(_POLL_SECONDS):
            if len(self.signals) > 1 or time.monotonic() >= give_up:
                self._hurry()
                say("stopped with code running: see `harness inspect --if-restarted`", aside=True)
                return


def _ran_on_asyncio(journal: str) -> bool:
    # If it is new or can't be read, opening it makes it or says why not.
    with suppress(HarnessError), open_reader(journal) as reader:
        return reader.loops()[-1:] == ["asyncio"]
    return False


@contextmanager
def _output_aside() -> Iterator[None]:
    """Send what the application and its children print to standard error, clear of the result."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@click.command()
@click.argument("journal")
@click.argument("modules", metavar="[MODULE]...", nargs=-1)
@runner_options
def serve(journal: str, modules: tuple[str, ...], **options: Any) -> None:
    """Run a journal's work, and clients' commands, until stopped.

    It runs the extensions of each MODULE, and the installed ones. SIGTERM, SIGHUP or Ctrl-C drains
    it.
    """
    extensions, runner = load_extensions(modules, installed=True), _Runner(**options)
    if not extensions:
        raise DefinitionError("there is no code to run: name a MODULE that has an Extension")

    async def body(h: Harness) -> None:
        say(f"serving {h.journal.name} with {', '.join(h.registry.extensions)}", aside=True)
        _tell_recovery(h)
        while not runner.signals:
            await runner.sleep(_POLL_SECONDS)

    runner.run(journal, extensions, body)


@click.command()
@click.argument("journal")
@click.argument("target", metavar="MODULE:NAME")
@click.argument("arguments", metavar="[JSON]", default="{}")
@click.option("--id", help="The id of the work. By default it follows from NAME and JSON.")
@click.option("--app", multiple=True, metavar="MODULE", help="More extensions to install.")
@click.option("--quiet", "-q", is_flag=True, help="Show only what needs a person.")
@runner_options
def run(
    journal: str,
    target: str,
    arguments: str,
    id: str | None,
    app: tuple[str, ...],
    quiet: bool,
    **options: Any,
) -> None:
    """Run a tool, task or agent durably, and print its result.

    The same command again reattaches to the same work, whether or not that has ended.
    """
    fields = parse_fields(arguments)
    with _output_aside():
        call, extensions = _call_of(target, fields, app)
        runner = _Runner(**options)
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    async def body(h: Harness) -> Record:
        after = following.cursor_of(h.journal)
        handle = await h.start(call, id=f"{call.name}-{digest[:12]}" if id is None else id)
        top = h.record(handle)
        while top and top.retried_as:
            top = h.journal.record(top.retried_as)
        if top is None:
            raise HarnessError(f"the retry of {handle.id} has been pruned: use another --id")
        if not quiet:
            _tell_recovery(h)
        if top.ended_ms is not None:
            if not quiet and top.ended_ms < began_ms:
                say(f"{top.id} ended earlier: for a new run, give a new --id", aside=True)
            return top

        with _progress(h, top.id, after, quiet):
            await _until_over(runner, h, top)
        return top

    began_ms = time.time() * 1000
    with _output_aside():
        record = runner.run(journal, extensions, body)
    with open_reader(journal) as reader:  # It may have ended during the drain.
        record = reader.record(record.id) or record
    if record.ended_ms is None and runner.signals:
        say(f"stopped: run the same command again to go on with {record.id}", aside=True)
        raise SystemExit(128 + runner.signals[0])
    if record.ending is None or record.status != "completed":
        why = record.blocked or (record.ending and f"{record.ending.code}: {record.ending.message}")
        look = advice.command("inspect", reader.name, record.id)
        raise HarnessError(f"{record.id} {record.status}: {why} (for what to do next: {look})")
    codec = loading.result_codec(record, Registry(extensions).definitions.get(record.name))
    shown = codec.show(codec.decode(record.ending.value, cast("Any", NoHost())))
    click.echo(json.dumps(json.loads(shown)))  # ASCII, so no control character.


async def _until_over(runner: _Runner, h: Harness, top: Record) -> None:
    """Wait for work to end, or to need other code. A held call waits, as a question does."""
    while not runner.signals:
        record = h.journal.record(top.id) or top
        if record.ended_ms is not None or record.blocked_by in ("code", "rerun", "signal"):
            return
        # A retry is blocked until its code has asked for every earlier effect, which it yet may.
        if record.blocked_by == "effect" and await runner.is_idle(h):
            rest = [each for each in h.live() if within(each.id, top.id)]
            may_go_on = any(each.status == "waiting" or each.doubt for each in rest)
            if not may_go_on and rest and rest[0].blocked_by == "effect":
                return
        await runner.sleep(_POLL_SECONDS)


def _call_of(
    target: str, fields: dict[str, Any], app: tuple[str, ...]
) -> tuple[Call[Any], list[Extension]]:
    """The work to run, which is checked before any journal is made, and the code for it."""
    found = load_object(target)
    extensions = load_extensions([target.rpartition(":")[0], *app], installed=True)
    definitions = Registry(extensions).definitions
    names = [name for name, each in definitions.items() if each.input.annotation is found]
    name = names[0] if names else getattr(found, "name", None)
    if isinstance(found, Extension) or not isinstance(name, str) or name not in definitions:
        raise DefinitionError(
            f"{target} is not a task, tool or agent of its module's extensions, which have: "
            + ", ".join(definitions)
        )
    call: Call[Any] = Call(name, fields)
    if refusal := orders.describe(call, definitions, 2**62, cast("Any", NoHost())).ending:
        raise HarnessError(refusal.message)
    return call, extensions


def _tell_recovery(h: Harness) -> None:
    counts = ("resumed", "interrupted", "abandoned", "blocked", "retired")
    if done := [f"{n:,} {what}" for what in counts if (n := getattr(h.recovery, what))]:
        say(f"recovery: {', '.join(done)}", aside=True)


@contextmanager
def _progress(h: Harness, id: str, after: list[int], quiet: bool) -> Iterator[None]:
    """Show progress from a thread, so that a slow terminal never holds up the work."""
    over, console = threading.Event(), terminal.open_console(stderr=True)
    subject = Subject(id)

    def show() -> None:
        with h.journal.reopen() as reader:
            if console.is_interactive and not quiet:
                following.redraw(console, reader, subject, 20, over.is_set)
            else:
                following.tell_needs(console, reader, id, after[0])
                following.narrate(console, reader, after, subject, over.is_set, quiet=quiet)

    thread = threading.Thread(target=show, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
