"""What one file shows, and its bytes after a write or an edit."""

import difflib
import io
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.agent import Document, Image
from harness_ext.coding.root import Patience, Refused, open_file, open_text

REPLY_CHARS_MAX = 50_000
EDIT_BYTES_MAX = 8 * 2**20
_MEDIA_BYTES_MAX = 10 * 2**20  # As Base64, it must fit a stored value.
_PIECE_CHARS = 2**16
_LINE_END = re.compile(r"\r\n|\r|\n")
_LINE = re.compile(r"([^\r\n]*)(\r\n|\r|\n)")
BOM = "\ufeff"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "application/pdf": rb"%PDF-\d",
}


@contextmanager
def _strictly(file: Path, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
    try:
        with open_text(file, newline=newline) as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise Refused(
            f"{file} is not {error.encoding.upper()} text: convert it first, with `iconv` say"
        ) from None


def media_in(file: Path) -> Image | Document | None:
    """The picture or the PDF that a file holds, going by its first bytes and not by its name."""
    with open_file(file) as stream:
        head = stream.peek()
        kinds = (kind for kind, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
        if (kind := next(kinds, None)) is None:
            return None
        if file.stat().st_size > _MEDIA_BYTES_MAX:
            raise Refused(f"{file} is over {_MEDIA_BYTES_MAX:,} bytes: make a smaller copy to read")
        data = stream.read()
    return Image(data, kind) if kind.startswith("image/") else Document(data, kind, file.name)


def read_lines(file: Path, offset: int, column: int, limit: int, patience: Patience) -> str:
    """Some lines with their numbers, and where to go on if there are more."""
    shown: list[str] = []
    room, number = REPLY_CHARS_MAX, 0
    with _strictly(file) as stream:
        if stream.read(1) != BOM:
            stream.seek(0)
        while True:
            number += 1
            skipped = sys.maxsize if number < offset else column - 1 if number == offset else 0
            if (line := _next_line(stream, skipped, patience)) is None:
                return "\n".join(shown) or f"[The file has {number - 1} lines.]"
            if number < offset:
                continue
            if shown and (len(shown) == limit or len(line) > room):
                return "\n".join([*shown, f"[More follows: read on with offset={number}.]"])
            if len(line) > room:
                return (
                    f"{number}\t{line[:room]}\n[The line goes on: read on with offset={number} and "
                    f"column={column + room}, or skip the rest with offset={number + 1}.]"
                )
            shown.append(f"{number}\t{line}")
            room -= len(shown[-1])


def _next_line(stream: io.TextIOWrapper, skipped: int, patience: Patience) -> str | None:
    """A line without its first characters, and with no more than overfills a reply."""
    piece = None
    while skipped and (more := stream.readline(min(skipped, _PIECE_CHARS))):
        patience.check()
        skipped, piece = skipped - len(more), ""
        if more.endswith("\n"):
            return ""
    line = stream.readline(REPLY_CHARS_MAX + 1)
    return line.removesuffix("\n") if line else piece


def rewritten(file: Path, content: str) -> bytes:
    """`content`, with the encoding, byte-order mark and line ends of the text that it replaces."""
    try:
        with open_text(file, errors="replace", newline="") as stream:
            old = stream.read(EDIT_BYTES_MAX)
    except Refused:
        return content.encode()
    # Only a writer who knows about line ends gives any but the plain one.
    if "\r" in old and "\r" not in content:
        content = _with_ends(content.removeprefix(BOM), old.removeprefix(BOM))
    if old.startswith(BOM):
        content = BOM + content.removeprefix(BOM)
    return content.encode(stream.encoding)


def _with_ends(content: str, old: str) -> str:
    """A line that the old text has keeps its end there, and the others get the usual one."""
    usual, kinds = _usual_end(all_ends := _LINE_END.findall(old)), set(all_ends)
    if len(kinds) == 1:
        return content.replace("\n", usual)
    before = _LINE.findall(old[: max(old.rfind("\r"), old.rfind("\n")) + 1])
    *lines, last = content.split("\n")
    # Equal lines, such as blank ones, are paired from the nearer end of the file.
    tail = []
    while before and lines and before[-1][0] == lines[-1]:
        tail.append(lines.pop() + before.pop()[1])
    ends = defaultdict[str, deque[str]](deque)
    for line, end in before:
        ends[line].append(end)
    head = [line + (ends[line].popleft() if ends.get(line) else usual) for line in lines]
    return "".join([*head, *reversed(tail), last])


def _usual_end(ends: list[str]) -> str:
    return Counter(ends).most_common(1)[0][0] if ends else "\n"


def edited(file: Path, old: str, new: str, replace_all: bool) -> tuple[bytes, int]:
    """A file's bytes after an edit, and the count of replacements. Any line end matches any."""
    with _strictly(file, newline="") as stream:
        _check_size(file, file.stat().st_size)
        text = stream.read()
    old, new = _LINE_END.sub("\n", old), _LINE_END.sub("\n", new)
    if old == new:
        raise Refused(
            "`old` and `new` are the same, so nothing would change: put the changed text in `new`. "
            "To change only line ends, use `write`"
        )
    plain = text.replace("\r\n", "\n").replace("\r", "\n")
    count = plain.count(old)
    if not count:
        raise Refused(f"`old` is not in {file}: read the file, and copy its text exactly")
    if not replace_all and plain.find(old, plain.find(old) + 1) >= 0:
        raise Refused(
            f"`old` is in {file} more than once: include more of the text around it, or set "
            "`replace_all`"
        )
    ends = _LINE_END.findall(text)
    usual = _usual_end(ends)
    _check_size(file, len(text) + count * (len(new.replace("\n", usual)) - len(old)))
    # Each line keeps its own end, even in a file that mixes them, and even if `old` quotes it.
    origins = _origins(old, new) if len(set(ends)) > 1 else {}
    ends.append(usual)  # For the last line, which has none.
    added, removed = range(new.count("\n")), old.count("\n")
    first, *others = plain.split(old)
    line = first.count("\n")
    result = io.StringIO(newline="")
    result.write(_ended(first, iter(ends)))
    for kept in others:
        result.write(
            _ended(new, (ends[line + origins[n]] if n in origins else usual for n in added))
        )
        start = line + removed
        line = start + kept.count("\n")
        result.write(_ended(kept, iter(ends[start:line])))
    return result.getvalue().encode(stream.encoding), count


def _origins(old: str, new: str) -> dict[int, int]:
    """For each line of `new` that repeats or rewrites a line of `old`, that line's index."""
    old_lines, new_lines = (text.removesuffix("\n").split("\n") for text in (old, new))
    blocks = difflib.SequenceMatcher(None, old_lines, new_lines).get_opcodes()
    return {
        after: before
        for _, old_start, old_end, new_start, new_end in blocks
        for before, after in zip(range(old_start, old_end), range(new_start, new_end), strict=False)
    }


def _ended(text: str, ends: Iterator[str]) -> str:
    return re.sub("\n", lambda _: next(ends), text)


def _check_size(file: Path, size: int) -> None:
    if size > EDIT_BYTES_MAX:
        raise Refused(f"{file} is, or would be, over {EDIT_BYTES_MAX:,} bytes: use the shell")
