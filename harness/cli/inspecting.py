"""`harness inspect`: picks a view and a format."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import click
import msgspec

from harness.cli import terminal, views
from harness.cli.arguments import seconds
from harness.cli.loading import load_extensions
from harness.cli.work import find
from harness.define.definition import Definition
from harness.define.errors import HarnessError
from harness.define.registry import Registry
from harness.journal import Reader, open_reader
from harness.journal.locations import backend_of


@click.command(short_help="Show what is stuck, why, and what a restart would do.")
@click.argument("journal")
@click.argument("id", required=False)
@click.option("--status", multiple=True, help="List work with a status, unfinished or interrupted.")
@click.option("--name", help="List the work of one task or tool.")
@click.option("--newer-than", metavar="AGE", callback=seconds, help="List work this new, as in 2h.")
@click.option("--older-than", metavar="AGE", callback=seconds, help="List work this old, as in 7d.")
@click.option("--if-restarted", is_flag=True, help="Show what a restart would do, and why.")
@click.option("--app", multiple=True, metavar="MODULE", help="Plan that restart on this code.")
@click.option("--restart-limit", type=click.IntRange(1), default=5, help="The runner's, if not 5.")
@click.option("--follow", "-f", is_flag=True, help="Keep showing changes, until ID ends.")
@click.option("--html", type=click.Path(path_type=Path), help="Write a page with a timeline.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--limit", type=click.IntRange(1, 10**9), default=20, help="Rows in a list (20).")
@click.option("--all", "everything", is_flag=True, help="Leave nothing out.")
def inspect(
    journal: str,
    id: str | None,
    if_restarted: bool,
    app: tuple[str, ...],
    restart_limit: int,
    follow: bool,
    html: Path | None,
    as_json: bool,
    limit: int | None,
    everything: bool,
    **filters: Any,
) -> None:
    """Show what needs attention and what is under way, or all about one ID.

    This changes nothing, is safe beside a runner, and needs none of the application's code.
    """
    filtered = any(value not in (None, ()) for value in filters.values())
    modes = [filtered, if_restarted or bool(app), follow, html is not None].count(True)
    if modes > 1 or (html and as_json):
        raise HarnessError("use only one of the filters, --if-restarted, --follow and --html")
    backend = backend_of(journal)
    if backend and not (modes or id or "journal" in parse_qs(journal.partition("?")[2])):
        rows = backend.journals(journal)  # type: ignore[attr-defined]
        _print({"view": "journals", "journals": rows}, None if as_json else terminal.journals(rows))
        return
    limit = None if everything else limit
    definitions = Registry(load_extensions(app, installed=True)).definitions if app else None
    with open_reader(journal) as reader:
        if html:
            from harness.cli.page import write_page

            write_page(reader, id, limit, html)
        elif follow:
            _follow(reader, id, limit, as_json)
        elif if_restarted or app:
            _preview(reader, id, limit, as_json, definitions, restart_limit)
        elif filtered:
            _list(reader, id, limit, as_json, **filters)
        else:
            _show(reader, id, limit, as_json)


def _print(view: Any, lines: terminal.Lines | None) -> None:
    if lines is None:
        click.echo(json.dumps(msgspec.to_builtins(view)))  # ASCII, so no control character.
    else:
        terminal.show(terminal.open_console(), lines)


def _stored(reader: Reader, id: str | None) -> str | None:
    return None if id is None else find(reader, id).id


def _show(reader: Reader, id: str | None, limit: int | None, as_json: bool) -> None:
    view: views.View
    with reader.snapshot():
        if id is None:
            view = views.overview(reader, limit)
            lines = terminal.overview(view)
        else:
            view = views.detail(reader, limit, find(reader, id))
            lines = terminal.detail(view, limit and terminal.VALUE_CHARS_MAX)
    _print(view, None if as_json else lines)


def _list(
    reader: Reader,
    id: str | None,
    limit: int | None,
    as_json: bool,
    status: tuple[str, ...],
    name: str | None,
    newer_than: float | None,
    older_than: float | None,
) -> None:
    since, until = (
        None if age is None else max(0, round((time.time() - age) * 1000))
        for age in (newer_than, older_than)
    )
    top = _stored(reader, id)
    view = views.listing(reader, limit, top, status, name=name, since_ms=since, until_ms=until)
    _print(view, None if as_json else terminal.listing(view))


def _preview(
    reader: Reader,
    id: str | None,
    limit: int | None,
    as_json: bool,
    definitions: Mapping[str, Definition] | None,
    restart_limit: int,
) -> None:
    with reader.snapshot():
        view = views.restart(reader, _stored(reader, id), definitions, restart_limit)
    _print(view, None if as_json else terminal.restart(view, limit))
    blocked = sum(fate.blocked is not None for fate in view.decisions)
    if blocked and definitions is not None:
        raise HarnessError(f"this code would leave {blocked:,} blocked: see the reasons above")


def _follow(reader: Reader, id: str | None, limit: int | None, as_json: bool) -> None:
    from harness.cli import following

    top, console = _stored(reader, id), terminal.open_console()

    def over() -> bool:
        record = reader.record(top) if top else None
        return top is not None and (record is None or record.ended_ms is not None)

    try:
        if console.is_interactive and not as_json:
            following.redraw(console, reader, top, limit, over)
            return
        after = following.cursor_of(reader)
        _show(reader, id, limit, as_json)
        for event in following.events(reader, after, top, over):
            _print(event, None if as_json else terminal.happening(event))
    except KeyboardInterrupt:
        pass  # The usual way to stop following.
