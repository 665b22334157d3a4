"""The commands that rounds have fetched for one journal, and those that they are yet to drop."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from harness.journal import Batch, Store
from harness_ext.postgres.leases import Lease
from harness_ext.postgres.memory import Memory

Commands = list[tuple[int, str]]
_LOT, _LOT_BYTES = 250, 10**6  # Where `harness.mail` stops.


class Mailbox:
    """With each command comes whether it has a reply and whether its id is free."""

    def __init__(self, lease: Lease, memory: Memory, ask_for_round: Callable[[], bool]) -> None:
        """`ask_for_round` gives False if there will be none."""
        self._lease, self._memory, self._ask_for_round = lease, memory, ask_for_round
        self.waiting: dict[int, str] = {}
        """By number: those that were fetched, and that the runner hasn't dropped."""
        self.unanswered: set[str] = set()
        """Streams of their replies that are surely empty."""
        self._streams: dict[int, str | None] = {}
        self.being_dropped: list[int] = []
        self.is_open = False
        """Whether a runner listens."""
        self._to_drop: deque[int] = deque()
        self._fresh: Commands = []
        self._is_doubted = False  # The journal seems to have another owner.
        self._fetching = ExitStack()
        self._missed: list[Batch] | None = None  # The commits since a fetch began.
        self._told: Callable[[Commands | None], object] | None = None

    def give(self, done: Callable[[Commands | None], object]) -> None:
        """Give `done` the oldest commands as soon as they are here, or None if no round will."""
        self._lease.bell.quieten()
        wants = self._lease.has_news or self._missed is not None
        if self._is_doubted or (wants and not self._ask_for_round()):
            done(None)
        elif wants and not self.waiting:
            self._told = done
        else:
            self._fresh = []
            done([*self.waiting.items()])

    def take_fresh(self) -> Commands | None:
        """Those that have come since any were last given, or None if no round will bring more."""
        self._lease.bell.quieten()
        if self._is_doubted or (self._lease.has_news and not self._ask_for_round()):
            return None
        fresh, self._fresh = self._fresh, []
        return fresh

    def is_unanswered(self, number: int) -> bool:
        """Whether a command surely has no reply."""
        return self._streams.get(number) in self.unanswered

    def drop(self, numbers: list[int]) -> None:
        """Have commands removed, no later than by the next commit."""
        self._to_drop.extend(numbers)
        for number in numbers:
            self.waiting.pop(number, None)
            self.unanswered.discard(self._streams.pop(number, None) or "")
        self._ask_for_round()

    def take_drops(self) -> list[int]:
        """The commands that are to be removed. Any thread may call this."""
        numbers = []
        while self._to_drop:
            with suppress(IndexError):
                numbers.append(self._to_drop.popleft())
        return numbers

    def note(self, batches: Iterable[Batch]) -> None:
        """Note what is stored, or is about to be."""
        for batch in batches if self.unanswered else ():
            self.unanswered.difference_update([event.stream for event in batch.events])

    def begin_round(self) -> bool:
        """Take the commands that are to be dropped, and say whether to fetch more."""
        self.being_dropped = self.take_drops()
        if self._lease.has_news and not self._is_full():
            self._lease.has_news = False
            self._missed = self._fetching.enter_context(self._memory.fetching())
        return self._missed is not None

    def _is_full(self) -> bool:
        size = sum(map(len, self.waiting.values()))
        return len(self.waiting) >= Store.COMMANDS_AT_ONCE or size >= Store.COMMAND_BYTES_AT_ONCE

    def end_round(self, rows: list[tuple[Any, ...]] | None, staged: list[Batch]) -> None:
        """Take the rows of `harness.mail`, or None if the round has failed."""
        if rows == [] and self._missed is None and self._told is None:  # It only made a commit.
            self.being_dropped = []
            return
        if rows is None:
            self._to_drop.extend(self.being_dropped)
            self._lease.has_news = True
        elif any(number is None for number, *_ in rows):
            self._is_doubted = self._lease.has_news = True
        elif rows and self._missed is not None:
            self._take_in(rows, self._missed, staged)
        self._fetching.close()
        self.being_dropped, self._missed = [], None
        if (done := self._told) is not None:
            self._told = None
            self.give(done)
        elif self.is_open and rows != []:
            self._lease.bell.ring()

    def _take_in(self, rows: list[Any], missed: list[Batch], staged: list[Batch]) -> None:
        lot = [(number, command) for number, command, _, _ in rows]
        self.waiting.update(lot)
        self._fresh += lot
        if len(lot) >= _LOT or sum(len(command.encode()) for _, command in lot) >= _LOT_BYTES:
            self._lease.has_news = True
        self._streams.update((number, stream) for number, _, stream, _ in rows)
        self.unanswered.update(stream for _, _, stream, _ in rows if stream)
        with (memory := self._memory).lock:
            self.note([*missed, *staged])
            free = (id for *_, id in rows if id and "/" not in id)
            memory.take_in(missed, [*map(memory.put_free, free)])
