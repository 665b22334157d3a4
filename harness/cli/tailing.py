"""`harness tail`: prints a stream's entries."""

import json
from contextlib import suppress

import click

from harness.client import connect
from harness.define.values import storable
from harness.journal import open_reader


@click.command()
@click.argument("journal")
@click.argument("stream")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new entries.")
@click.option("--until", metavar="ID", help="Keep printing them until this work has ended.")
def tail(journal: str, stream: str, follow: bool, until: str | None) -> None:
    """Print a stream's entries, as a line of JSON each."""
    stream = storable(stream)
    with open_reader(journal) as reader, connect(journal) as client, suppress(KeyboardInterrupt):
        follows = follow or until is not None
        entries = client.watch(0, stream=stream, until=until) if follows else reader.entries(stream)
        for entry in entries:
            click.echo(json.dumps(json.loads(entry.detail)))  # ASCII, so no control character.
