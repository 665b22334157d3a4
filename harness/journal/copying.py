"""Backs up or moves a journal, whole, between any two stores."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from harness.define.errors import JournalBusy, JournalError
from harness.journal.locations import Location, open_draft, open_reader, open_store
from harness.journal.reader import Move, Reader
from harness.journal.store import Batch, Store
from harness.rules.records import BACKUP, RESTORED, Event

_RECORDS_AT_ONCE = 2000


def next_entry(reader: Reader, stream: str, detail: str) -> Event:
    """An entry to follow all of a journal's events, for a writer that is not its runtime."""
    seq = max((event.seq for event in reader.latest()), default=0) + 1
    return Event(seq, round(time.time() * 1000), "", "entry", detail, 0, stream)


def copy_journal(open_source: Callable[[], Reader], to: Location) -> None:
    """Back up one moment of a journal, which may be in use, to a place that has none.

    The copy is marked as a backup. One that is cut off leaves nothing there.
    """
    with open_source() as source, open_draft(to) as draft:
        # Commands first: one that is applied meanwhile is then in the copy with its reply.
        commands = source.pending_commands()
        with source.snapshot():
            for batch in _contents(source):
                draft.add(batch)
            draft.add(Batch(events=[next_entry(source, RESTORED, BACKUP)]))
        draft.publish(commands, None)


def move_journal(journal: Location, to: Location) -> None:
    """Move a stopped journal to a place that has none. The source then refuses to run.

    The source is marked before the copy can be found, so the two can never both run. If this is
    cut off between those steps, calling it again finishes the move.
    """
    with _stopped(journal) as source, open_reader(to, missing_ok=True) as target:
        move = source.last_move()
        if move is None or move.state == "arrived":
            move = Move(uuid.uuid4().hex, target.name, "leaving")
        elif move.state == "left" or move.to != target.name:
            source.check_not_moved()
        arrived = replace(move, state="arrived")
        if move != source.last_move() or target.poll(lambda it: it.last_move()) != arrived:
            marked = False
            try:
                with open_draft(to) as draft:
                    for batch in _contents(source):
                        draft.add(batch)
                    marked = True
                    source.mark_moved(move)  # No command can come after this.
                    draft.publish(source.pending_commands(), arrived)
            except JournalError as error:
                if not marked:
                    raise
                raise JournalError(f"{error}. Repeat the copy to finish the move") from error
        source.mark_moved(replace(move, state="left"))


def _stopped(journal: Location) -> Store:
    with open_reader(journal) as reader:  # A mistyped path mustn't become a journal.
        try:
            return open_store(journal, moved_ok=True)
        except JournalBusy as error:
            raise JournalBusy(
                f"a runner has {reader.name} open, so it can't be moved: stop it first, or use "
                "`harness backup`"
            ) from error


def _contents(source: Reader) -> Iterator[Batch]:
    records = source.records()
    while page := list(itertools.islice(records, _RECORDS_AT_ONCE)):
        # They come newest first. Stored in that order, they would leave each page half empty.
        yield Batch({record.id: replace(record, apart=None) for record in reversed(page)})
    cursor = 0
    while events := source.events(cursor):
        yield Batch(events=events)
        cursor = events[-1].seq
    yield Batch(signals=source.signals(pending=False))
