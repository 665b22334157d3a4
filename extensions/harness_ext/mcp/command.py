"""`harness mcp`."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

import harness
import harness.aio
from harness import DefinitionError, Extension, Harness, Tool
from harness.cli import load_extensions, load_object, seconds
from harness.extend import needs_extra
from harness_ext.mcp.server import as_server

with needs_extra("mcp"):
    import anyio
    import anyio.to_thread
    from mcp.server.stdio import stdio_server


@click.command(context_settings={"show_default": True})
@click.argument("journal")
@click.argument("modules", metavar="MODULE...", nargs=-1, required=True)
@click.option(
    "--tool",
    "names",
    metavar="NAME",
    multiple=True,
    help="Offer only this tool, task or agent. It can be repeated.",
)
@click.option("--deps", metavar="MODULE:NAME", help="What running code gets as `ctx.deps`.")
@click.option(
    "--grace",
    metavar="TIME",
    default="1.5s",
    callback=seconds,
    help="How long running calls get when the client leaves (1.5s).",
)
@click.option("--asyncio", is_flag=True, help="Run the tools on asyncio, not trio.")
def serve(
    journal: str,
    modules: tuple[str, ...],
    names: tuple[str, ...],
    deps: str | None,
    grace: float,
    asyncio: bool,
) -> None:
    """Offer the tools of each MODULE's extensions to an MCP client, on standard input and output.

    Every call is stored in JOURNAL, and unfinished work goes on at the next start.
    """
    # First, so that nothing which the application prints or reads can touch the protocol.
    wire_in, wire_out = os.dup(0), os.dup(1)
    os.dup2(2, 1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.stdout = sys.stderr
    extensions = load_extensions(modules)
    opener = harness.aio.open_harness if asyncio else harness.open_harness
    opening = opener(journal, *extensions, deps=deps and load_object(deps))

    async def main() -> None:
        leaving = anyio.Event()
        stdin = _Input(wire_in, leaving.set)
        stdout = await anyio.open_file(wire_out, "w", encoding="utf-8")
        async with anyio.create_task_group() as group:

            async def speak(server: Any) -> None:
                async with stdio_server(stdin, stdout) as (read, write):
                    await server.run(read, write, server.create_initialization_options())

            group.start_soon(_on_signal, leaving.set)
            # The harness closes before its handlers are cancelled, so that leaving aborts nothing.
            async with opening as h:
                offered = names or _all_tools(h, extensions)
                group.start_soon(speak, as_server(h, offered, name=extensions[0].name))
                await leaving.wait()
                await h.drain(grace)
            group.cancel_scope.cancel()

    try:
        anyio.run(main, backend="asyncio" if asyncio else "trio")
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _all_tools(h: Harness, extensions: Sequence[Extension]) -> list[str]:
    installed = [h.registry.extensions[each.name].definitions.values() for each in extensions]
    names = [d.name for ds in installed for d in ds if isinstance(d, Tool) and d.callers != "code"]
    if not names:
        raise DefinitionError("there is no tool to offer: name a task or an agent with --tool")
    return names


async def _on_signal(then: Callable[[], object]) -> None:
    hang_up = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL else []
    with anyio.open_signal_receiver(signal.SIGTERM, *hang_up) as signals:
        async for _ in signals:
            then()


class _Input(anyio.AsyncFile[str]):
    """Reports its end in place of passing it on, which would cancel the calls in flight."""

    def __init__(self, descriptor: int, on_end: Callable[[], object]) -> None:
        super().__init__(os.fdopen(descriptor, encoding="utf-8", errors="replace"))
        self._on_end = on_end

    async def readline(self) -> str:
        line = await anyio.to_thread.run_sync(self.wrapped.readline, abandon_on_cancel=True)
        if not line:
            self._on_end()
            await anyio.sleep_forever()
        return line
