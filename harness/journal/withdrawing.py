"""Takes back commands that no runner has applied."""

from contextlib import closing

import msgspec

from harness.define.errors import HarnessError, JournalBusy
from harness.journal.copying import next_entry
from harness.journal.locations import Location, open_inbox, open_reader, open_store, partitions_of
from harness.journal.store import Batch
from harness.rules.commands import (
    Reply,
    decode_command,
    encode_command,
    headings,
    replied,
    reply_stream,
)

_WITHDRAWN = Reply("the command was withdrawn before any runner applied it", HarnessError.__name__)


def withdraw_command(journal: Location, uid: str) -> None:
    """Remove a waiting command, and give its sender an error as the reply.

    This takes the runner's place for a moment, so the command can't also be applied.
    """
    with open_reader(journal) as reader:
        name, holders = reader.name, []
        for place in (places := partitions_of(journal)):
            with closing(open_inbox(place)) as inbox:
                holders += [place] * any(each.uid == uid for _, each in headings(inbox.pending()))
        if len(places) > 1 and reader.latest(stream=reply_stream(uid)):
            raise _replied(uid)
    for place in holders or places[:1]:
        _withdraw(place, name, uid)


def _replied(uid: str) -> HarnessError:
    return HarnessError(f"the command {uid} has had its reply, so it can't be withdrawn")


def _withdraw(partition: Location, name: str, uid: str) -> None:
    try:
        store = open_store(partition)
    except JournalBusy as error:
        raise JournalBusy(
            f"a runner has {name} open, and may be applying the command: stop it first, or abort "
            "the work"
        ) from error
    with store, closing(open_inbox(partition)) as inbox:
        if store.latest(stream=reply_stream(uid)):
            raise _replied(uid)
        waiting = dict(inbox.pending())
        found = {number: each for number, each in headings(waiting.items()) if each.uid == uid}
        if not found:
            raise HarnessError(f"no command {uid} is waiting: `harness withdraw` lists them")
        number, heading = next(iter(found.items()))
        if heading.type == "replied":
            raise HarnessError(f"{uid} is a reply that {heading.id} waits for: abort its work")
        # The reply comes first. After a crash, the next runner drops a command that has one.
        reply = msgspec.json.encode(_WITHDRAWN).decode()
        batch = Batch(events=[next_entry(store, reply_stream(uid), reply, store.seq_floor)])
        back = heading.sender and replied(decode_command(waiting[number]), _WITHDRAWN)
        store.stage(batch)
        store.commit()
        if back:
            inbox.put(encode_command(back))
        store.drop_commands([*found])
