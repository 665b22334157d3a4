"""Finds files, and lines in them. RE2 does all the matching, so no pattern can take for ever."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import re2

from harness_ext.coding.files import BOM, REPLY_CHARS_MAX
from harness_ext.coding.patterns import Patterns, glob_test
from harness_ext.coding.root import Patience, Refused, of_journal, open_text

_PATTERN_CHARS_MAX = 2000
_BLOCK_CHARS = 2**16
_SHOWN_CHARS = 300
Ignores = list[tuple[str, Patterns]]


def search(
    root: Path, start: Path, pattern: str, glob: str | None, limit: int, patience: Patience
) -> str:
    """The matching lines below `start` or, without a pattern, the files."""
    if len(pattern) + len(glob or "") > _PATTERN_CHARS_MAX:
        raise Refused(f"`pattern` and `glob` are over {_PATTERN_CHARS_MAX} characters in all")
    if not start.exists():
        raise Refused(f"{start} doesn't exist: leave `path` out to search the whole workspace")
    find = _compile(pattern)
    wanted = glob_test(re.sub(f"^{re.escape(str(root))}(?=/)", "", glob or "*"))
    found: list[str] = []
    chars = 0
    try:
        for file in _files(root, start, patience):
            name = _printable(os.path.relpath(file, root))
            nearby = _printable(os.path.relpath(file, start))
            if not wanted(name, nearby) or of_journal(file, patience.ctx):
                continue
            for hit in _hits(Path(file), find, patience) if pattern else [""]:
                if len(found) == limit or chars > REPLY_CHARS_MAX:
                    return "\n".join([*found, "[There are more: narrow the search.]"])
                found.append(name + hit)
                chars += len(found[-1])
    except TimeoutError as error:
        found.append(f"[The search {error}.]")
    return "\n".join(found) or "[Nothing found.]"


def _compile(pattern: str) -> Callable[[str], int | None]:
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, 2**20
    try:
        compiled = re2.compile(f"(?m){pattern}", options)
    except re2.error as error:
        raise Refused(
            f"`pattern` is not a valid RE2 expression ({error.args[0].decode(errors='replace')}): "
            "escape special characters, and use no look-around or back-references"
        ) from None
    return lambda text: match.start() if (match := compiled.search(text)) else None


def _hits(file: Path, find: Callable[[str], int | None], patience: Patience) -> Iterator[str]:
    try:
        stream = open_text(file, errors="replace")
    except (Refused, OSError):
        return
    with stream:
        first = 1
        while block := stream.read(_BLOCK_CHARS) + stream.readline(_BLOCK_CHARS):
            patience.check()
            if find(block := block.removeprefix(BOM)) is not None:
                for number, line in enumerate(block.removesuffix("\n").split("\n"), first):
                    if (column := find(line)) is not None:
                        left = max(0, column - _SHOWN_CHARS // 2) * (len(line) > _SHOWN_CHARS)
                        yield f":{number}:{line[left : left + _SHOWN_CHARS]}"
            first += block.count("\n")


def _files(root: Path, start: Path, patience: Patience) -> Iterator[str]:
    """Regular files in order of name, but for those that Git ignores. No link is followed."""
    if not start.is_dir():
        yield str(start)
        return
    above = [str(folder) for folder in start.parents if folder.is_relative_to(root)]
    stack = [(str(start), [each for folder in above for each in _ignores(folder)])]
    while stack:
        folder, inherited = stack.pop()
        ignores, below = _ignores(folder) + inherited, []
        entries = []
        with suppress(OSError):
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        for entry in entries:
            patience.check()
            if entry.name == ".git":
                continue
            if entry.is_dir(follow_symlinks=False) and not _ignored(entry.path + "/", ignores):
                below.append((entry.path, ignores))
            elif entry.is_file(follow_symlinks=False) and not _ignored(entry.path, ignores):
                yield entry.path
        stack += reversed(below)


def _ignores(folder: str) -> Ignores:
    file = Path(folder, ".gitignore")
    with suppress(Refused, OSError, ValueError, re2.error):
        if not file.is_symlink():
            with open_text(file, errors="replace") as stream:
                lines = stream.read(_BLOCK_CHARS).removeprefix(BOM).split("\n")
            return [(folder, Patterns(lines))]
    return []


def _ignored(path: str, ignores: Ignores) -> bool:
    # The nearest .gitignore that has a rule for the path decides.
    verdicts = (spec.verdict(_printable(path[len(top) + 1 :])) for top, spec in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
