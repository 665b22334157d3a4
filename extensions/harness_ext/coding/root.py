"""Opens and replaces text files, inside one folder only."""

import codecs
import io
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from harness import BadValue, Context

SCAN_SECONDS_MAX = 20
_WIDE_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def is_journal(file: str, ctx: Context) -> bool:
    """Whether this is the running journal, or one of the files beside it."""
    return f"{file}-".startswith(f"{ctx.harness.journal.name}-")


def inside(ctx: Context, root: Path, path: str) -> Path:
    """Where `path` leads after all links, provided that this is in `root`."""
    real = Path(os.path.realpath(root / path))
    # At a loop of links, `realpath` gives up and leaves the rest of the path unresolved.
    if not real.is_relative_to(root) or real != Path(os.path.realpath(real)):
        raise BadValue(f"{path!r} leads outside the workspace: use a path inside {root}")
    if is_journal(str(real), ctx):
        raise BadValue(f"{path!r} belongs to the running journal: leave it alone")
    return real


def open_text(file: Path, errors: str = "strict", newline: str | None = None) -> io.TextIOWrapper:
    """Open a file as UTF-8, or as UTF-16 if it has that byte-order mark. The mark is read too."""
    if not file.is_file():  # Opening a named pipe would wait for ever.
        what = "is not a regular file" if file.exists() else "doesn't exist"
        raise BadValue(f"{file} {what}: `search` with no pattern lists the files of a folder")
    raw = open(file, "rb")  # noqa: SIM115
    head = raw.peek()
    encoding = _WIDE_ENCODINGS.get(head[:2], "utf-8")
    if "\0" in head.decode(encoding, "replace"):
        raw.close()
        raise BadValue(f"{file} is binary, or text that is not UTF-8: look at it with the shell")
    return io.TextIOWrapper(raw, encoding, errors, newline)


def replace_file(file: Path, data: bytes, key: str) -> None:
    """Give a file new contents, all at once and durably. It keeps its permissions."""
    old = file.stat() if os.path.lexists(file) else None
    if old and not (stat.S_ISREG(old.st_mode) and os.access(file, os.W_OK)):
        raise BadValue(f"{file} is read-only, or is not a regular file: choose another path")
    file.parent.mkdir(parents=True, exist_ok=True)
    # Named for the call, so that a rerun clears away what a crash left.
    draft = file.with_name(f".harness-{key}")
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as stream:
            if old:
                with suppress(PermissionError):
                    os.fchown(stream.fileno(), old.st_uid, old.st_gid)
                os.fchmod(stream.fileno(), stat.S_IMODE(old.st_mode))
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    # The journal is about to say that the file was written, and must be right after a power cut.
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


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
