"""The commands that back up, restore and move a journal, and withdraw what waits for it."""

from functools import partial

import click
import trio

from harness.cli.text import say
from harness.define.errors import HarnessError, JournalError
from harness.journal import (
    NoJournal,
    copy_journal,
    move_journal,
    open_reader,
    open_store,
    withdraw_command,
)
from harness.journal.locations import Location, partitions_of
from harness.rules.commands import headings
from harness.runtime.host.opening import open_harness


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
def restore(journal: str) -> None:
    """Let a backup run, since its original has stopped for good.

    Each unsafe call that the original may have gone on to make will be treated as in doubt.
    """

    async def confirm(partition: Location) -> bool:
        async with open_harness(partition, paused=True) as h:
            return await h.restore()

    try:
        with open_reader(journal) as reader:
            name, is_backup = reader.name, reader.awaits_restore()
            is_old = reader.stored_format() == 1
    except JournalError as error:
        if not isinstance(error, NoJournal):
            open_store(journal).close()  # It can tell damage from another journal's WAL.
        raise
    if is_old:
        raise HarnessError(
            f"{name} is from Harness 0.1, which didn't mark its backups. If it is one, running it "
            "repeats each unsafe call that its original went on to make: to have those held, copy "
            "it with this release's `harness backup`, and restore the copy"
        )
    if not (is_backup and sum(trio.run(confirm, each) for each in partitions_of(journal))):
        raise HarnessError(f"{name} is not a backup of this release, or has been restored")
    say(f"restored {name}: a runner can now start")


@click.command()
@click.argument("journal")
@click.argument("to")
def copy(journal: str, to: str) -> None:
    """Move a stopped journal to a new file or URL. The old one then refuses to run."""
    move_journal(journal, to)
    with open_reader(to) as made:
        say(f"copied to {made.name}")


@click.command()
@click.argument("journal")
@click.argument("uids", metavar="[UID]...", nargs=-1)
def withdraw(journal: str, uids: tuple[str, ...]) -> None:
    """Take back commands that wait for a runner. With no UID, list them."""
    for uid in uids:
        withdraw_command(journal, uid)
        say(f"withdrew {uid}")
    if not uids:
        with open_reader(journal) as reader:
            waiting = reader.pending_commands()
        for index, each in headings(enumerate(waiting)):
            say(f"{each.uid}  {each.type}  {each.id or '-'}  {len(waiting[index]):,} characters")
        if not waiting:
            say("no command is waiting", aside=True)
