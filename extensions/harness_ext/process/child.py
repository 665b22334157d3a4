"""Starts a command so that all its processes can be found, by this host or by the next."""

import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import IO, Any

import anyio
import psutil
from anyio.abc import Process

from harness import Harness, HarnessError, NoEffect
from harness_ext.process.family import Family, Mark
from harness_ext.process.ledger import ledger_of

Argv = Sequence[str | os.PathLike[str]]
Streams = tuple[int | IO[Any] | None, int | IO[Any], int | IO[Any] | None]


class CannotStart(HarnessError):
    """A command never began, so it has had no effect, though its tool may have had others."""


@contextmanager
def only_effect() -> Iterator[None]:
    """Around the command of a tool that does nothing else, and so has no effect without it."""
    try:
        yield
    except CannotStart as error:
        raise NoEffect(f"{type(error).__name__}: {error}") from None


@asynccontextmanager
async def child(
    h: Harness,
    argv: Argv,
    *,
    cwd: str | os.PathLike[str] | None,
    environment: Mapping[str, str],
    streams: Streams,
    grace_seconds: float,
) -> AsyncIterator[tuple[Process, Callable[[], Awaitable[None]]]]:
    """A recorded process, and a function that stops all that came from it, as leaving does."""
    ledger = ledger_of(h)
    mark = Mark(ledger.mark, uuid.uuid4().hex)
    await ledger.prepare()
    strangers, stopped = set(psutil.pids()), False
    with mark.open_file() as descriptors:
        with anyio.CancelScope(shield=True):
            marked = {**environment, mark.name: mark.token}
            process = await _spawn(argv, cwd, marked, streams, descriptors)
        family = Family([process.pid], mark, strangers, ledger.running)

        async def stop() -> None:
            nonlocal stopped
            if not stopped:
                stopped = True
                with anyio.CancelScope(shield=True):
                    await family.stop(grace_seconds)

        try:
            await ledger.add(process.pid)
            yield process, stop
        finally:
            await stop()
            ledger.discard(process.pid)
            # Closing waits for the exit, which never comes if the process can't be killed.
            with anyio.move_on_after(1, shield=True), suppress(PermissionError):
                await process.aclose()


async def _spawn(
    argv: Argv, cwd: Any, env: dict[str, str], streams: Streams, descriptors: Sequence[int]
) -> Process:
    if isinstance(argv, str | bytes | os.PathLike) or not argv:
        raise CannotStart("`argv` is a list of a command and its arguments, such as ['ls', '-l']")
    command = os.fspath(argv[0])
    if cwd is not None and not os.path.isdir(cwd):
        raise CannotStart(f"{command!r} can't run in {os.fspath(cwd)!r}: there is no such folder")
    stdin, stdout, stderr = streams
    try:
        return await anyio.open_process(
            argv, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd, env=env,
            start_new_session=True, pass_fds=descriptors,
        )  # fmt: skip
    except FileNotFoundError:
        raise CannotStart(
            f"the command {command!r} was not found: install it (or its #! interpreter), or give "
            "its path, with each argument as an item of its own"
        ) from None
    except (OSError, ValueError) as error:
        raise CannotStart(f"the command {command!r} can't be run: {error}") from None
