"""The kinds of argument that several commands take."""

import functools
import json
import re
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar, cast

import click

from harness.define.errors import BadValue
from harness.runtime.host.retaining import Retain

F = TypeVar("F", bound=Callable[..., Any])
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"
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
    """A callback that reads a duration: plain seconds, or such as `90s` or `1h30m`."""
    if text is None:
        return None
    if re.fullmatch(_NUMBER, text):
        return float(text)
    part = f"({_NUMBER})([smhdw])"
    if not re.fullmatch(f"({part})+", text):
        raise BadValue(
            f"{option.opts[0]} takes a duration such as 90, 90s, 2h or 30d, not {text!r}"
        )
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text))


def age_to_delete(ctx: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """As `seconds`, with a unit: whoever means days by `30` would lose a month of work."""
    if (age := seconds(ctx, option, text)) and re.fullmatch(_NUMBER, text or ""):
        raise BadValue(f"{option.opts[0]} deletes work, so it needs a unit: {text}d, or {text}s")
    return age


def when(ctx: click.Context, option: click.Parameter, text: str | None) -> float | datetime | None:
    """A callback that reads a delay, or a time in ISO 8601."""
    if text is None or "-" not in text:
        return seconds(ctx, option, text)
    try:
        if (time := datetime.fromisoformat(text)).tzinfo:
            return time
    except ValueError:
        pass
    raise BadValue(
        f"{option.opts[0]} takes a delay such as 2h, or a time with its offset such as "
        f"2030-01-31T09:00+01:00, not {text!r}"
    )


def runner_options(command: F) -> F:
    """Add the options that every command which runs work has, named as in Python."""

    @functools.wraps(command)
    def with_retain(
        *given: Any, retain: Any, retain_stream: tuple[str, ...], retain_keys: bool, **options: Any
    ) -> Any:
        if retain_stream or retain_keys:
            if retain is None:
                raise BadValue("--retain-stream and --retain-keys need an age: add --retain 30d")
            retain = Retain(retain, streams=retain_stream, keys=retain_keys)
        return command(*given, retain=retain, **options)

    for option in (
        click.option(
            "--asyncio/--trio",
            default=None,
            help="The event loop. By default it is that of the journal's last runner, or trio.",
        ),
        click.option("--deps", metavar="MODULE:NAME", help="The object that is `ctx.deps`."),
        click.option(
            "--sync",
            type=click.Choice(["full", "normal"]),
            default="full",
            help="`normal` is faster, and a power loss may undo its last commits.",
        ),
        click.option(
            "--retain",
            metavar="AGE",
            callback=age_to_delete,
            help="Keep pruning what is older than this, as in 30d.",
        ),
        click.option(
            "--retain-stream",
            multiple=True,
            metavar="NAME",
            help="Have --retain delete this stream's old entries too. NAME can end with *.",
        ),
        click.option(
            "--retain-keys",
            is_flag=True,
            help="Have --retain forget the old keys of unfinished tasks too.",
        ),
        click.option(
            "--restart-limit",
            type=click.IntRange(1),
            default=5,
            help="Crashes in a row after which work is ended (5).",
        ),
        click.option(
            "--grace",
            metavar="TIME",
            default="25s",
            callback=seconds,
            help="How long running code has to finish at the end (25s).",
        ),
    ):
        option(with_retain)
    return cast(F, with_retain)
