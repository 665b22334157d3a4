"""Reading and editing one text file."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import BadValue
from harness_ext.coding.root import Patience, open_text

REPLY_CHARS_MAX = 50_000
EDIT_BYTES_MAX = 8 * 2**20
_LINE_CHARS_MAX = 2000
_LINE_END = re.compile(r"\r\n|\r|\n")
BOM = "\ufeff"


@contextmanager
def _strictly(file: Path, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
    try:
        with open_text(file, newline=newline) as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise BadValue(
            f"{file} is not {error.encoding.upper()} text: convert it first, with `iconv` say"
        ) from None


def read_lines(file: Path, offset: int, limit: int, patience: Patience) -> str:
    """Some lines with their numbers, and where to go on if there are more."""
    shown: list[str] = []
    chars = number = 0
    with _strictly(file) as stream:
        for number, line in enumerate(_lines(stream, patience), 1):
            if len(shown) == limit or chars > REPLY_CHARS_MAX:
                return "\n".join([*shown, f"[More follows: read on with offset={number}.]"])
            if number >= offset:
                shown.append(f"{number}\t{line.removeprefix(BOM) if number == 1 else line}")
                chars += len(shown[-1])
    return "\n".join(shown) or f"[The file has {number} lines.]"


def _lines(stream: io.TextIOWrapper, patience: Patience) -> Iterator[str]:
    while line := stream.readline(_LINE_CHARS_MAX):
        patience.check()
        rest, chars_cut = line, 0
        while not rest.endswith("\n") and (rest := stream.readline(2**16)):
            patience.check()
            chars_cut += len(rest.removesuffix("\n"))
        yield line.removesuffix("\n") + (f" [{chars_cut:,} more characters]" if chars_cut else "")


def edited(file: Path, old: str, new: str, replace_all: bool) -> tuple[bytes, int]:
    """A file's bytes after an edit, and the count of replacements. Any line end matches any."""
    with _strictly(file, newline="") as stream:
        _check_size(file, file.stat().st_size)
        text = stream.read()
    old, new = _LINE_END.sub("\n", old), _LINE_END.sub("\n", new)
    plain = text.replace("\r\n", "\n").replace("\r", "\n")
    count = plain.count(old)
    if not count:
        raise BadValue(f"`old` is not in {file}: read the file, and copy its text exactly")
    if not replace_all and plain.find(old, plain.find(old) + 1) >= 0:
        raise BadValue(
            f"`old` is in {file} more than once: include more of the text around it, or set "
            "`replace_all`"
        )
    ends = _LINE_END.findall(text)
    usual = Counter(ends).most_common(1)[0][0] if ends else "\n"
    new, lines_replaced = new.replace("\n", usual), old.count("\n")
    _check_size(file, len(text) + count * (len(new) - len(old)))
    # Lines that aren't touched keep their own ends, even in a file that mixes them.
    unused, result = iter(ends), io.StringIO(newline="")
    for index, kept in enumerate(plain.split(old)):
        if index:
            result.write(new)
            next(itertools.islice(unused, lines_replaced, lines_replaced), None)
        result.write(re.sub("\n", lambda _: next(unused), kept))
    return result.getvalue().encode(stream.encoding), count


def _check_size(file: Path, size: int) -> None:
    if size > EDIT_BYTES_MAX:
        raise BadValue(f"{file} is, or would be, over {EDIT_BYTES_MAX:,} bytes: use the shell")
