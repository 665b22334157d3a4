"""Stored text and numbers, in a form that is safe and easy to read."""

import json
import re
from datetime import datetime
from typing import Any

import click

# Control characters, those that reorder or break a line, and halves of surrogate pairs.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PASSWORD = re.compile(r"(:/+[^:/\s]*:)\S*(?=@)|(password=)[^&\s]*")
_FLAGS = {
    "repeat_interrupted": "--repeat-interrupted",
    "repeat_compensated=True": "--repeat-compensated",
    "repeat_compensated=False": "--reuse-compensated",
    "ignore_unaccounted": "--ignore-unaccounted",
    "ignore_restore": "--ignore-restore",
}
_UNITS = (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000))


def inert(text: str) -> str:
    """`text` with each character that a terminal or a browser would act on spelled out."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def clip(text: str, chars_max: int | None) -> str:
    """`text`, or its head and tail if it is longer than `chars_max`."""
    if chars_max is None or len(text) <= chars_max:
        return text
    half = chars_max // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"


def one_line(text: str, chars_max: int = 200) -> str:
    """The start of `text`, with no line breaks."""
    return " ".join(text[:chars_max].split()) + ("..." if len(text) > chars_max else "")


def with_flags(message: str) -> str:
    """A message of the runner's, with the command line's flags in place of Python's keywords."""
    for keyword, flag in _FLAGS.items():
        message = message.replace(f"`{keyword}`", flag)
    return message


def error_line(message: str) -> str:
    """A message as one harmless line, without the password of any URL in it."""
    return inert(_PASSWORD.sub(r"\1\2***", " ".join(message.split())))


def say(message: str, *, aside: bool = False) -> None:
    """Print one line. An `aside` goes to standard error, so that a script can read the rest."""
    click.echo(inert(message), err=aside)


def as_json(value: Any, indent: int | None = None) -> str:
    """Plain data as JSON for a person to read."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def span(ms: float) -> str:
    """A duration in its two largest units, such as `3h05m`."""
    ms = max(0, round(ms))
    if ms < 60_000:
        return f"{ms}ms" if ms < 1000 else f"{ms // 100 / 10}s"
    at = next(n for n, (_, size) in enumerate(_UNITS) if ms >= size)
    (large, large_ms), (small, small_ms) = _UNITS[at : at + 2]
    return f"{ms // large_ms}{large}{ms % large_ms // small_ms:02}{small}"


def moment(at_ms: int) -> str:
    """A time in the local zone, to the millisecond."""
    return datetime.fromtimestamp(at_ms / 1000).isoformat(" ", "milliseconds")
