"""Backs up or moves a journal, whole, between any two stores."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from msgspec import DecodeError
from msgspec.structs import replace

from harness.define.errors import JournalBusy, JournalError
from harness.journal.locations import Location, open_draft, open_reader, open_store, partitions_of
from harness.journal.reader import Move, Reader
from harness.journal.store import Batch, Store
from harness.rules.commands import decode_command, encode_command
from harness.rules.partitions import EVERYWHERE
from harness.rules.records import BACKUP, RATES, RESTORED, Event

_RECORDS_AT_ONCE = 2000


def next_entry(reader: Reader, stream: str, detail: str, floor: int = 0) -> Event:
    """An entry to follow all of a journal's events, for a writer that is not its runtime."""
    seq = max(floor, *reader.heads([None])[None]) + 1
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
            if len(source.partitions()) > 1:  # A commit may have posted one in between.
                commands = _commands(source)
            draft.add(Batch(events=[next_entry(source, RESTORED, BACKUP)]))
        draft.publish(commands, None)


def move_journal(journal: Location, to: Location) -> None:
    """Move a stopped journal to a place that has none. The source then refuses to run.

    The source is marked before the copy can be found, so the two can never both run. If this is
    cut off between those steps, calling it again finishes the move.
    """
    with ExitStack() as held:
        open_reader(journal).close()  # A mistyped path mustn't become a journal.
        owner, *_ = [held.enter_context(_stopped(each)) for each in partitions_of(journal)]
        source, target = owner.whole(), held.enter_context(open_reader(to, missing_ok=True))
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
                    owner.mark_moved(move)  # No command can come after this.
                    draft.publish(_commands(source), arrived)
            except JournalError as error:
                if not marked:
                    raise
                raise JournalError(f"{error}. Repeat the copy to finish the move") from error
        owner.mark_moved(replace(move, state="left"))


def _commands(whole: Reader) -> list[str]:
    """One for all partitions goes twice, since its reply from any of them would stop the first."""
    texts, is_divided = [], len(whole.partitions()) > 1
    for text in whole.pending_commands():
        texts.append(text)
        with suppress(DecodeError, RecursionError):
            if is_divided and (command := decode_command(text)).uid.endswith(EVERYWHERE):
                texts.append(encode_command(replace(command, uid=uuid.uuid4().hex + EVERYWHERE)))
    return texts


def _stopped(journal: Location) -> Store:
    with open_reader(journal) as reader:
        try:
            return open_store(journal, moved_ok=True)
        except JournalBusy as error:
            raise JournalBusy(
                f"a runner has {reader.name} open, so it can't be moved: stop it first, or use "
                "`harness backup`"
            ) from error


def _is_spent(event: Event) -> bool:
    """A rate counts the last entries, and one partition's old ones would hide another's new."""
    is_beginning = (event.stream or "").startswith(RATES) and event.detail.isdecimal()
    return is_beginning and event.at_ms + int(event.detail) < time.time() * 1000


def _contents(whole: Reader) -> Iterator[Batch]:
    shared: set[int] = set()  # When a partition is divided, both halves get some of its entries.
    for source in (parts := whole.partitions()):
        records = source.records()
        while page := list(itertools.islice(records, _RECORDS_AT_ONCE)):
            # They come newest first. Stored in that order, they would leave each page half empty.
            yield Batch({record.id: replace(record, apart=None) for record in reversed(page)})
        cursor = 0
        while events := source.events(cursor):
            kept = (event for event in events if len(parts) == 1 or not _is_spent(event))
            yield Batch(events=[event for event in kept if event.seq not in shared])
            cursor = events[-1].seq
            if len(parts) > 1:
                shared.update(event.seq for event in events if not event.task)
        yield Batch(signals=source.signals(pending=False))
