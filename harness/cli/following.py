"""Shows work as it happens: a redrawn tree on a terminal, and a line for each event elsewhere."""

import time
from collections.abc import Callable, Iterator
from itertools import islice

from rich.console import Console
from rich.live import Live
from rich.text import Text

from harness.cli import terminal, views
from harness.cli.work import within
from harness.journal import Event, Reader

_PAUSE_SECONDS = 0.1


def cursor_of(reader: Reader) -> int:
    """The `seq` of the latest event."""
    return max((event.seq for event in reader.latest()), default=0)


def events(reader: Reader, after: int, id: str | None, over: Callable[[], bool]) -> Iterator[Event]:
    """The events at and below `id` as they are committed, until `over()` and none is left."""
    while True:
        last_round = over()
        page = reader.events(after)
        yield from (event for event in page if within(event.task, id))
        if page:
            after = page[-1].seq
        if last_round and (id is None or not any(within(event.task, id) for event in page)):
            return
        if not page:
            time.sleep(_PAUSE_SECONDS)


def redraw(
    console: Console, reader: Reader, id: str | None, limit: int | None, over: Callable[[], bool]
) -> None:
    """Keep the tree of `id`, or else the first screen, up to date until `over()`."""
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            began, last_round = time.monotonic(), over()
            with reader.snapshot():
                record = reader.record(id) if id else None
                if record is None:
                    lines = terminal.overview(views.overview(reader, limit))
                else:
                    lines = terminal.progress(views.detail(reader, limit, record))
            if last_round:
                break
            screen = Text("\n", no_wrap=True, overflow="ellipsis")
            live.update(screen.join(islice(lines, console.height + 1)), refresh=True)
            # A large tree gets fewer frames, and not more of the machine.
            time.sleep(max(_PAUSE_SECONDS, 4 * (time.monotonic() - began)))
    terminal.show(console, lines)
