"""The commands that prune and copy a journal."""

from functools import partial

import click
import trio

from harness.cli.acting import reply_to
from harness.cli.arguments import seconds
from harness.cli.text import say
from harness.client import connect
from harness.define.errors import HarnessError, JournalBusy
from harness.journal import copy_journal, open_reader
from harness.runtime.opening import open_harness


@click.command()
@click.argument("journal")
@click.option(
    "--older-than",
    required=True,
    metavar="AGE",
    callback=seconds,
    help="How long ago the work must have ended, as in 30d.",
)
@click.option("--wait", metavar="TIME", default="1h", callback=seconds, help="For a runner (1h).")
def prune(journal: str, older_than: float, wait: float) -> None:
    """Delete old finished work that no live work needs, and free its space."""

    async def alone() -> int:
        async with open_harness(journal, paused=True) as h:  # So it needs no code, and runs none.
            return await h.prune(older_than)

    open_reader(journal).close()  # A mistyped path mustn't become a journal.
    try:
        removed = trio.run(alone)
    except JournalBusy:
        with connect(journal) as client:
            if (reply := reply_to(client.prune(older_than), wait)) is None:
                return
        removed = int(reply)
    say(f"removed {removed:,} records")


@click.command()
@click.argument("journal")
@click.argument("to")
def backup(journal: str, to: str) -> None:
    """Copy one moment of a journal, even a live one, to a new file or URL."""
    copy_journal(partial(open_reader, journal), to)
    with open_reader(to) as made:
        say(f"copied to {made.name}")


@click.command()
@click.argument("journal")
@click.argument("to")
@click.pass_context
def copy(ctx: click.Context, journal: str, to: str) -> None:
    """Copy a stopped journal to a new file or URL, to run it from there."""
    with open_reader(journal) as reader:
        if reader.has_runner():
            raise HarnessError(
                f"a runner has {reader.name} open, so the copy would repeat what that does next: "
                "stop it first, or use `harness backup`"
            )
    ctx.forward(backup)
