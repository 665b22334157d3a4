"""Finds and opens files, inside one folder only."""

import codecs
import io
import os
import re
import time
from pathlib import Path

from harness import BadValue, Context, NoEffect
from harness_ext.process.ledger import is_journal

SCAN_SECONDS_MAX = 20
_WIDE_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_HOME = re.compile(r"(~|\$HOME|\$\{HOME\})(/|$)|~[\w.-]+/")


class Refused(NoEffect, BadValue):
    """A tool can't do what it was asked, and has changed nothing."""


def of_journal(file: str, ctx: Context) -> bool:
    """Whether this is the running journal, or one of the files beside it, such as `-wal`."""
    folder, name = os.path.split(file)
    stems = [name, *(name[: dash.start()] for dash in re.finditer("-", name))]
    return any(is_journal(os.path.join(folder, stem), ctx.harness) for stem in stems)


def inside(ctx: Context, root: Path, path: str) -> Path:
    """Where `path` leads after all links, provided that this is in `root`."""
    if "\0" in path:
        raise Refused(f"{path!r} is not a path: leave out the NUL")
    if _HOME.match(path) or os.path.expanduser(path) != path:
        raise Refused(
            f"{path!r} starts at a home folder, outside the workspace: use a path inside {root}, "
            "with ./ before it if that is really its name"
        )
    real = Path(os.path.realpath(root / path))
    # At a loop of links, `realpath` gives up and leaves the rest of the path unresolved.
    if not real.is_relative_to(root) or real != Path(os.path.realpath(real)):
        raise Refused(f"{path!r} leads outside the workspace: use a path inside {root}")
    if of_journal(str(real), ctx):
        raise Refused(f"{path!r} belongs to the running journal: leave it alone")
    return real


def open_file(file: Path) -> io.BufferedReader:
    """Open a regular file to read it."""
    try:
        if file.is_file():  # Opening a named pipe would wait for ever.
            return open(file, "rb")
        what = "is not a regular file" if file.exists() else "doesn't exist"
    except OSError as error:
        raise Refused(f"{file} can't be read: {error.strerror}") from None
    raise Refused(f"{file} {what}: `search` with no pattern lists the files of a folder")


def open_text(file: Path, errors: str = "strict", newline: str | None = None) -> io.TextIOWrapper:
    """Open a file as UTF-8, or as UTF-16 if it has that byte-order mark. The mark is read too."""
    raw = open_file(file)
    head = raw.peek()
    encoding = _WIDE_ENCODINGS.get(head[:2], "utf-8")
    if "\0" in head.decode(encoding, "replace"):
        raw.close()
        raise Refused(f"{file} is binary, or text that is not UTF-8: look at it with the shell")
    return io.TextIOWrapper(raw, encoding, errors, newline)


class Patience:
    """Ends a scan that takes too long or was aborted, since nothing else can stop its thread."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._until = time.monotonic() + SCAN_SECONDS_MAX

    def check(self) -> None:
        """Raise `TimeoutError` if the scan should end."""
        if self.ctx.cancelled or time.monotonic() > self._until:
            raise TimeoutError(
                f"gave up after {SCAN_SECONDS_MAX} s: ask for less, or use the shell"
            )
