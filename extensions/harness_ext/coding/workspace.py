"""The tools that work in one folder."""

import os
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec

from harness import Call, Context, DefinitionError, Extension, Handle, Harness, Tool
from harness.agent import Document, Image
from harness_ext.coding import files, search
from harness_ext.coding.replacing import draft_of, replace_file
from harness_ext.coding.root import Patience, Refused, inside
from harness_ext.process import stream_process, supervise
from harness_ext.process.child import only_effect

_SHELL_CHARS_MAX = 30_000
_FOREGROUND_SECONDS = 120
_POLL_SECONDS = 0.05
# Linux takes 128 KiB in one argument, and macOS little more in all of them.
_ARGUMENT_BYTES_MAX = 2**15
# It runs only a whole script, which ends in a NUL, since a crash could cut one off in mid-command.
_RUN_INPUT = """read -r -d '' && eval "$REPLY" </dev/null"""
_Tool = Tool[..., str]
Count = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]


class Workspace:
    """File tools that stay inside `root`, and a shell that starts there and is NOT a sandbox.

    Declare it with `ext.add`, and give an agent its `tools`. Commands get the host's secrets named
    in `grant`, and wait for `approval`. `prefix` tells the tools of two workspaces apart.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        grant: Collection[str] = (),
        approval: bool | Callable[[Call[Any]], bool] = False,
        prefix: str = "",
    ) -> None:
        self.root = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise DefinitionError(f"the workspace {self.root} is not a folder: create it first")
        self._grant = grant

        def in_turn(_: object) -> str:
            # One key for all files, since a file can have many names.
            return f"workspace {self.root}"

        self.read: Tool[..., str | Image | Document] = Tool(
            self._read, name=f"{prefix}read", replay="safe", read_only=True
        )
        self.search: _Tool = Tool(
            self._search, name=f"{prefix}search", replay="safe", read_only=True
        )
        self.write: _Tool = Tool(
            self._write, name=f"{prefix}write", replay="safe", exclusive=in_turn
        )
        self.edit: _Tool = Tool(self._edit, name=f"{prefix}edit", exclusive=in_turn)
        self.shell: _Tool = Tool(self._shell, name=f"{prefix}shell", approval=approval)
        self.read_shell: _Tool = Tool(
            self._read_shell, name=f"{prefix}read_shell", replay="safe", read_only=True
        )
        self.stop_shell: _Tool = Tool(self._stop_shell, name=f"{prefix}stop_shell", replay="safe")
        self._background: _Tool = Tool(self._run, name=f"{prefix}background_shell", callers="code")
        self.file_tools: list[Tool[..., Any]] = [self.read, self.search, self.write, self.edit]
        self.tools = [*self.file_tools, self.shell, self.read_shell, self.stop_shell]

    def declare(self, extension: Extension) -> None:
        """Called by `Extension.add`."""
        for tool in (*self.tools, self._background):
            extension.add(tool)
        extension.lifespan(supervise)
        extension.lifespan(self._remove_drafts)

    async def _remove_drafts(self, h: Harness) -> AsyncIterator[None]:
        """Clear away what a crash left of writes and edits, which may never run again."""
        # An abort handler could do this, but each retry would then ask what it had undone.
        names = self.write.name, self.edit.name
        records = await h.read(
            lambda journal: [
                each for name in names for each in journal.records(status="unfinished", name=name)
            ]
        )
        for record in records:
            handle = await h.handle(record.id)
            with suppress(OSError, ValueError, TypeError, KeyError):  # Its path may be nonsense.
                # A hook may have changed the arguments.
                args = msgspec.json.decode(record.state) or msgspec.json.decode(record.input)
                file = Path(os.path.realpath(self.root / args["path"]))
                if handle and self.root in file.parents:
                    await anyio.Path(draft_of(file, handle.idempotency_key)).unlink()
        yield

    def _read(
        self, ctx: Context, path: str, offset: Count = 1, limit: Count = 2000, column: Count = 1
    ) -> str | Image | Document:
        """Read a text file from line `offset`, or look at a picture or a PDF.

        Each line is shown after its number and a tab. `column` goes on in a very long line.
        """
        file = inside(ctx, self.root, path)
        return files.media_in(file) or files.read_lines(file, offset, column, limit, Patience(ctx))

    def _search(
        self,
        ctx: Context,
        pattern: str = "",
        path: str = ".",
        glob: str | None = None,
        limit: Count = 200,
    ) -> str:
        """Find the lines that match a regular expression (RE2) or, without one, list the files.

        `glob`, such as `*.{c,h}`, picks files. Start the pattern with `(?i)` to ignore case.
        """
        start = inside(ctx, self.root, path)
        return search.search(self.root, start, pattern, glob, limit, Patience(ctx))

    def _write(self, ctx: Context, path: str, content: str) -> str:
        """Create a file and its folders, or replace all its text. It keeps its line ends."""
        file = inside(ctx, self.root, path)
        if path.endswith("/"):
            raise Refused(f"{path!r} names a folder: give a file in it, and the folder is made")
        data = files.rewritten(file, content)
        replace_file(file, data, ctx.idempotency_key)
        return f"Wrote {len(data):,} bytes to {path}."

    def _edit(
        self,
        ctx: Context,
        path: str,
        old: Annotated[str, msgspec.Meta(min_length=1)],
        new: str,
        replace_all: bool = False,
    ) -> str:
        """Replace the exact text `old`, which must be in the file once unless `replace_all`."""
        file = inside(ctx, self.root, path)
        data, count = files.edited(file, old, new, replace_all)
        replace_file(file, data, ctx.idempotency_key)
        return f"Replaced {count} {'place' if count == 1 else 'places'} in {path}."

    async def _shell(
        self, ctx: Context, command: str, timeout: Seconds | None = None, background: bool = False
    ) -> str:
        """Run a bash command in the workspace. Whatever it leaves running is then stopped.

        For a server or a long job, set `background`, which returns an id at once. `timeout` is in
        seconds: 120 unless given, or 4 hours in the background.
        """
        if not background:
            return await self._run(ctx, command, timeout or _FOREGROUND_SECONDS)
        return ctx.start(self._background(command, timeout), background=True).id

    async def _run(self, ctx: Context, command: str, timeout: float | None = None) -> str:
        """Run a bash command that `shell` has put in the background."""
        if "\0" in command:
            raise Refused("bash can't take a NUL in a command: write it as \\0, for `printf`")
        is_long = len(command.encode()) > _ARGUMENT_BYTES_MAX
        with only_effect():
            summary = await stream_process(
                ctx,
                ["bash", "-c", _RUN_INPUT if is_long else command],
                stdin=f"{command}\0" if is_long else None,
                cwd=self.root,
                grant=self._grant,
                merge_stderr=True,
                timeout=timeout,
                stdout_chars_max=_SHELL_CHARS_MAX,
            )
        if summary.status == "timeout":
            return _noted(summary.stdout, f"Timed out after {summary.duration_seconds:.1f} s")
        return _noted(summary.stdout, f"Exit code {summary.exit_code}")

    async def _read_shell(self, ctx: Context, id: str, wait: float = 0) -> str:
        """Show a background command's latest output, waiting up to `wait` seconds for its end."""
        handle = await self._command(ctx, id)
        with anyio.move_on_after(wait):
            while (await _record(ctx, id)).ended_ms is None:
                await anyio.sleep(_POLL_SECONDS)
        record = await _record(ctx, id)
        if record.ended_ms is None:
            return _noted(record.output[-_SHELL_CHARS_MAX:], "Still running")
        outcome = await handle.outcome()
        return outcome.value or _noted(
            outcome.output[-_SHELL_CHARS_MAX:], f"Ended ({outcome.code}): {outcome.message}"
        )

    async def _stop_shell(self, ctx: Context, id: str) -> str:
        """Stop a background command and all that it started, and show its latest output."""
        handle = await self._command(ctx, id)
        await handle.abort()
        await handle.outcome()
        return await self._read_shell(ctx, id)

    async def _command(self, ctx: Context, id: str) -> Handle[str]:
        record = await _record(ctx, id)
        if record is None or record.name != self._background.name:
            raise Refused(f"{id!r} is not a background command: use an id that `shell` returned")
        handle: Handle[str] = await ctx.harness.handle(id)
        return handle


async def _record(ctx: Context, id: str) -> Any:
    return await ctx.harness.read(lambda _: ctx.harness.record(id))


def _noted(output: str, note: str) -> str:
    return f"{output.rstrip()}\n[{note}]".lstrip("\n")
