"""Back up a folder, and enter each file's checksum in a ledger. demo.py kills this part-way.

Usage: python demo_backup.py FOLDER VAULT [FILE]. With FILE, reading that file hangs.
"""

import gzip
import hashlib
import sys
from pathlib import Path
from typing import Any

import trio

from harness import Call, Context, Done, Extension, Failed, Step, Task, open_harness, phase

backup = Extension("backup")


@backup.tool(replay="safe")  # Writing the same copy twice does no harm.
async def compress(ctx: Context, file: Path, vault: Path) -> int:
    """Store a compressed copy of a file, and return its size."""
    packed = gzip.compress(await read(ctx, file))
    return (vault / f"{file.name}.gz").write_bytes(packed)


@backup.tool(replay="safe")
async def checksum(ctx: Context, file: Path) -> str:
    """A file's SHA-256."""
    return hashlib.sha256(await read(ctx, file)).hexdigest()


@backup.tool(replay="safe")
async def archive(ctx: Context, files: list[Path], vault: Path) -> int:
    """Compress files one by one, and return their size in all."""
    return sum([await ctx.call(compress(file, vault), key=file.name) for file in files])


@backup.tool  # Unsafe, the default: running it again would append the same lines again.
async def enter(ctx: Context, files: list[Path], ledger: Path) -> None:
    """Append an entry with every file's checksum to a ledger that is never rewritten."""
    append(ledger, "BEGIN")
    for file in files:
        append(ledger, f"{await ctx.call(checksum(file), key=file.name)}  {file.name}")
    append(ledger, "END")


@enter.on_abort
async def void(ctx: Context, call: Call[Any], reason: str) -> None:
    print("handler   marks the half-written ledger entry VOID")
    append(call.args["ledger"], "VOID")


@backup.task
class Backup(Task[int]):
    files: list[Path]
    vault: Path

    @phase
    async def run(self, ctx: Context) -> Step[int]:
        size = ctx.start(archive(self.files, self.vault), key="archive")
        entry = enter(self.files, self.vault / "ledger.txt")
        try:
            await ctx.call(entry, key="enter")
        except Failed as failure:
            if failure.code != "interrupted":
                raise
            # Harness never repeats an unsafe call. Its owner can, once it is safe to.
            print("Backup    is told that `enter` was interrupted, and starts a new entry")
            await ctx.call(entry, key="enter-again")
        return Done(await size.result())


def append(ledger: Path, line: str) -> None:
    with ledger.open("a") as file:
        print(line, file=file)


async def read(ctx: Context, file: Path) -> bytes:
    """Read a file from a disk that is slow enough to watch, and can hang."""
    hangs = file.name == ctx.deps
    print(f"{ctx.name:9} {file.name!r}{' hangs...' if hangs else ''}")
    await (trio.sleep_forever() if hangs else trio.sleep(0.15))
    return await trio.Path(file).read_bytes()


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.resolve().iterdir() if path.is_file())


async def main(folder: str, vault: str, hang_on: str | None = None) -> None:
    async with open_harness(Path(vault, "journal.db"), backup, deps=hang_on) as h:
        for id, decision in h.recovery.decisions.items():
            print(f"recovery  {decision.action} {id!r}: {decision.why}")
        # The same id finds the same work: this one line both starts and resumes it.
        size = await h.call(Backup(files_in(Path(folder)), Path(vault)), id="backup")
        print(f"done      {size:,} bytes in the vault")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
