"""Takes back commands that no runner has applied."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

import msgspec

from harness.define.errors import HarnessError, JournalBusy
from harness.journal.copying import next_entry
from harness.journal.locations import Location, open_inbox, open_reader, open_store
from harness.journal.store import Batch
from harness.rules.commands import Reply, reply_stream

_WITHDRAWN = Reply("the command was withdrawn before any runner applied it", HarnessError.__name__)


class Heading(msgspec.Struct, frozen=True):
    """What tells one command from another, whichever release sent it."""

    uid: str
    type: str
    id: str | None = None


def headings(commands: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Heading]]:
    """The headings of numbered commands. One that has none is left out: a runner drops it."""
    for number, text in commands:
        with suppress(msgspec.DecodeError, RecursionError):
            yield number, msgspec.json.decode(text, type=Heading)


def withdraw_command(journal: Location, uid: str) -> None:
    """Remove a waiting command, and give its sender an error as the reply.

    This takes the runner's place for a moment, so the command can't also be applied.
    """
    with open_reader(journal) as reader:
        try:
            store = open_store(journal)
        except JournalBusy as error:
            raise JournalBusy(
                f"a runner has {reader.name} open, and may be applying the command: stop it "
                "first, or abort the work"
            ) from error
    with store, closing(open_inbox(journal)) as inbox:
        if store.latest(stream=reply_stream(uid)):
            raise HarnessError(f"the command {uid} has had its reply, so it can't be withdrawn")
        numbers = [number for number, each in headings(inbox.pending()) if each.uid == uid]
        if not numbers:
            raise HarnessError(f"no command {uid} is waiting: `harness withdraw` lists them")
        # The reply comes first. After a crash, the next runner drops a command that has one.
        reply = next_entry(store, reply_stream(uid), msgspec.json.encode(_WITHDRAWN).decode())
        store.stage(Batch(events=[reply]))
        store.commit()
        store.drop_commands(numbers)
