"""The kinds of argument that several commands take."""

import json
import re
import sys
from typing import Any

import click

from harness.define.errors import BadValue

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_json(text: str) -> Any:
    """The value of a JSON argument. `-` stands for standard input."""
    try:
        return json.loads(sys.stdin.buffer.read() if text == "-" else text)
    except (ValueError, RecursionError) as error:
        raise BadValue(
            f'that isn\'t JSON ({error}): quote it for the shell, as in \'{{"sku": "tea"}}\' or '
            "'\"text\"'"
        ) from None


def parse_fields(text: str) -> dict[str, Any]:
    """The arguments or fields that a JSON object gives by name."""
    fields = parse_json(text)
    if not isinstance(fields, dict):
        raise BadValue('expected a JSON object of names and values, such as \'{"sku": "tea"}\'')
    return fields


def seconds(ctx: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """A callback that reads a duration such as `90s` or `1h30m`."""
    if text is None:
        return None
    part = r"([0-9]{1,9}(?:\.[0-9]+)?)([smhdw])"
    # A bare number is refused: `--older-than 30` is as likely to mean days as seconds.
    if not re.fullmatch(f"0|({part})+", text):
        raise BadValue(f"{option.opts[0]} takes a duration such as 90s, 2h or 30d, not {text!r}")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text))
