"""`harness inspect`: picks a view and a format."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import click
import msgspec

from harness.agent.entries import stream_of
from harness.cli import terminal, views
from harness.cli.arguments import seconds
from harness.cli.loading import load_extensions
from harness.cli.withdrawals import WITHDRAW
from harness.cli.work import Subject, find, stored
from harness.define.errors import HarnessError
from harness.define.registry import Registry
from harness.define.values import storable
from harness.journal import Reader, open_reader
from harness.journal.locations import backend_of


@click.command(short_help="Show what is stuck, why, and what a restart would do.")
@click.argument("journal")
@click.argument("id", required=False)
@click.option(
    "--conversation", "-c", is_flag=True, help="ID is a conversation, even if work has it."
)
@click.option("--status", multiple=True, help="A status, or unfinished, in_doubt or interrupted.")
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
    conversation: bool,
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
    code = Registry(load_extensions(app, installed=True)) if app else None
    with open_reader(journal) as reader:
        subject = _subject(reader, id, conversation)
        if subject.conversation is not None and (filtered or if_restarted or app):
            raise HarnessError(
                f"{id} is a conversation: the filters and --if-restarted are for work"
            )
        if html:
            from harness.cli.page import write_page

            write_page(reader, subject, limit, html)
        elif follow:
            _follow(reader, subject, limit, as_json)
        elif if_restarted or app:
            _preview(reader, subject.id, limit, as_json, code, restart_limit)
        elif filtered:
            _list(reader, subject.id, limit, as_json, **filters)
        else:
            _show(reader, subject, limit, as_json)


def _print(view: Any, lines: terminal.Lines | None) -> None:
    if lines is None:
        click.echo(json.dumps(msgspec.to_builtins(view)))  # ASCII, so no control character.
    else:
        terminal.show(terminal.open_console(), lines)


def _subject(reader: Reader, id: str | None, conversation: bool) -> Subject:
    if id is None:
        return Subject()
    if conversation or (not reader.resolve(id) and reader.latest(stream=stream_of(storable(id)))):
        return Subject(conversation=storable(id))
    return Subject(find(reader, id).id)


def _show(reader: Reader, subject: Subject, limit: int | None, as_json: bool) -> None:
    view: views.View
    chars_max = limit and terminal.VALUE_CHARS_MAX
    with reader.snapshot():
        if subject.conversation is not None:
            view = views.conversation(reader, limit, subject.conversation)
            lines = terminal.conversation(view, chars_max)
        elif subject.id is not None:
            view = views.detail(reader, limit, stored(reader, subject.id))
            lines = terminal.detail(view, chars_max)
        else:
            view = views.overview(reader, limit)
            lines = terminal.overview(view)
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
    view = views.listing(
        reader, limit, id, status, name=name and storable(name), since_ms=since, until_ms=until
    )
    _print(view, None if as_json else terminal.listing(view))


def _preview(
    reader: Reader,
    id: str | None,
    limit: int | None,
    as_json: bool,
    code: Registry | None,
    restart_limit: int,
) -> None:
    with reader.snapshot():
        view = views.restart(reader, id, code, restart_limit)
    _print(view, None if as_json else terminal.restart(view, limit))
    blocked = sum(fate.blocked_by == "code" for fate in view.decisions)
    if blocked and code is not None:
        raise HarnessError(f"this code would leave {blocked:,} blocked: see the reasons above")
    if withdrawn := view.counts.get(WITHDRAW):
        raise HarnessError(f"this code would abort {withdrawn:,} of models' calls: see above")


def _follow(reader: Reader, subject: Subject, limit: int | None, as_json: bool) -> None:
    from harness.cli import following

    console = terminal.open_console()

    def over() -> bool:
        record = reader.record(subject.id) if subject.id else None
        return subject.id is not None and (record is None or record.ended_ms is not None)

    with suppress(KeyboardInterrupt):  # The usual way to stop following.
        if console.is_interactive and not as_json:
            following.redraw(console, reader, subject, limit, over)
            return
        after = following.cursor_of(reader)
        _show(reader, subject, limit, as_json)
        if as_json:
            for event in following.events(reader, after, subject, over):
                _print(event, None)
        else:
            following.narrate(console, reader, after, subject, over)
