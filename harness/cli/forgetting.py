"""The commands that prune a journal, and that delete a run from it."""

from collections.abc import Awaitable, Callable

import click
import trio

from harness.cli.acting import reply_to
from harness.cli.arguments import age_to_delete, seconds
from harness.cli.text import say
from harness.client import Client, Receipt, connect
from harness.define.errors import HarnessError, JournalBusy
from harness.journal import open_reader
from harness.journal.locations import Location, partitions_of
from harness.runtime.host.harness import Harness
from harness.runtime.host.opening import open_harness

_wait_option = click.option(
    "--wait", metavar="TIME", default="1h", callback=seconds, help="For a runner (1h)."
)


def _alone_or_by_runner(
    journal: str,
    alone: Callable[[Harness], Awaitable[int]],
    by_runner: Callable[[Client], Receipt[int]],
    wait: float,
) -> int | None:
    """How many went, or None if the journal's runner hasn't replied in time."""

    async def paused(partition: Location) -> int:
        async with open_harness(partition, paused=True) as h:  # So it needs no code, and runs none.
            return await alone(h)

    open_reader(journal).close()  # A mistyped path mustn't become a journal.
    count = 0
    try:
        for partition in partitions_of(journal):
            count += trio.run(paused, partition)
        return count
    except JournalBusy:
        with connect(journal) as client:
            reply: int | None = reply_to(by_runner(client), wait)
            return None if reply is None else count + reply


@click.command()
@click.argument("journal")
@click.option(
    "--older-than",
    required=True,
    metavar="AGE",
    callback=age_to_delete,
    help="How long ago the work must have ended, as in 30d.",
)
@click.option(
    "--stream",
    "streams",
    multiple=True,
    metavar="NAME",
    help="Delete this stream's old entries too. NAME can end with *.",
)
@click.option("--keys", is_flag=True, help="Forget the old keys of unfinished tasks too.")
@_wait_option
def prune(
    journal: str, older_than: float, streams: tuple[str, ...], keys: bool, wait: float
) -> None:
    """Delete old work and history that no live work needs, and free their space."""
    removed = _alone_or_by_runner(
        journal,
        lambda h: h.prune(older_than, streams=streams, keys=keys),
        lambda client: client.prune(older_than, streams=streams, keys=keys),
        wait,
    )
    if removed is not None:
        say(f"removed {removed:,} records")


@click.command()
@click.argument("journal")
@click.argument("id")
@_wait_option
def delete(journal: str, id: str, wait: float) -> None:
    """Erase the finished run ID, and all that it wrote, from the journal's files."""
    found = _alone_or_by_runner(journal, lambda h: h.delete(id), lambda c: c.delete(id), wait)
    if found == 0:
        raise HarnessError(f"there is no work {id!r}: `inspect` lists the ids")
    if found:
        say(f"deleted {id}")
