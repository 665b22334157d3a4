"""Shows work as it happens: a redrawn tree on a terminal, and a line for each event elsewhere."""

import time
from collections.abc import Callable, Iterator
from itertools import islice

from rich.console import Console
from rich.live import Live
from rich.text import Text

from harness.cli import terminal, views
from harness.cli.attention import waiting_for_a_person
from harness.cli.work import Subject, within
from harness.journal import Event, Reader, Record
from harness.journal.cursors import Cursor

_PAUSE_SECONDS = 0.1


def cursor_of(reader: Reader) -> list[int]:
    """The `seq` of each partition's latest event."""
    return reader.heads([None])[None]


def events(
    reader: Reader, after: list[int], subject: Subject, over: Callable[[], bool]
) -> Iterator[Event]:
    """The subject's events as they are committed, up to the last one before `over()`."""
    cursor = Cursor(after)
    while not cursor.is_over:
        if over():
            cursor.end_here(reader)
        page, cursor.seqs = reader.read(lambda: cursor.peek(reader))
        yield from filter(subject.has, page)
        if not page and not cursor.is_over:
            time.sleep(_PAUSE_SECONDS)


def narrate(
    console: Console,
    reader: Reader,
    after: list[int],
    subject: Subject,
    over: Callable[[], bool],
    *,
    quiet: bool = False,
) -> None:
    """Print each event as it is committed, until `over()`. If `quiet`, only what needs a person."""
    for event in events(reader, after, subject, over):
        if not quiet:
            terminal.show(console, terminal.happening(event, reader))
        needy = event.kind == "blocked" or (event.kind, event.detail) == ("started", "question")
        if needy and (record := reader.record(event.task)):
            _ask_for_help(console, reader, [record])


def tell_needs(console: Console, reader: Reader, top: str, up_to: int) -> None:
    """Print what was already waiting for a person, at or below `top`, by the event `up_to`."""
    unfinished = reader.records(status="unfinished")
    earlier = [each for each in unfinished if within(each.id, top) and each.last_event <= up_to]
    _ask_for_help(console, reader, earlier)


def _ask_for_help(console: Console, reader: Reader, records: list[Record]) -> None:
    items = waiting_for_a_person(reader, records)
    terminal.show(console, terminal.attention(items, time.time_ns() // 10**6))


def redraw(
    console: Console, reader: Reader, subject: Subject, limit: int | None, over: Callable[[], bool]
) -> None:
    """Keep a view of the subject up to date until `over()`."""
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            began, last_round = time.monotonic(), over()
            with reader.snapshot():
                lines = _frame(reader, subject, limit, console.height)
            if last_round:
                break
            screen = Text("\n", no_wrap=True, overflow="ellipsis")
            live.update(screen.join(islice(lines, console.height + 1)), refresh=True)
            # A large tree gets fewer frames, and not more of the machine.
            time.sleep(max(_PAUSE_SECONDS, 4 * (time.monotonic() - began)))
    terminal.show(console, lines)


def _frame(reader: Reader, subject: Subject, limit: int | None, height: int) -> terminal.Lines:
    if subject.conversation is not None:
        lines = terminal.conversation(views.conversation(reader, limit, subject.conversation), 400)
        return iter(list(lines)[1 - height :])
    if subject.id is not None and (record := reader.record(subject.id)):
        return terminal.progress(views.detail(reader, limit, record))
    return terminal.overview(views.overview(reader, limit))
