"""`harness inspect`."""

import json
import time

import click
import msgspec

from harness.cli import terminal, views
from harness.cli.work import find
from harness.journal import open_reader


@click.command()
@click.argument("journal")
@click.argument("id", required=False)
@click.option("--json", "as_json", is_flag=True)
def inspect(journal: str, id: str | None, as_json: bool) -> None:
    """Show what needs attention and what is under way, or all about one ID."""
    now_ms = time.time_ns() // 10**6
    with open_reader(journal) as reader, reader.snapshot():
        view = (
            views.detail(reader, now_ms, 10, find(reader, id))
            if id
            else views.overview(reader, now_ms, 10)
        )
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(view)))
    else:
        lines = (
            terminal.overview(view)
            if isinstance(view, views.Overview)
            else terminal.detail(view, 4000)
        )
        terminal.show(terminal.open_console(), lines)
