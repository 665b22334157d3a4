"""How much is done in one turn of the event loop. Work of any size is cut to these measures."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from harness.journal import Wanted

T = TypeVar("T")
Sliced = Iterator[None]
"""Work that yields between its slices, and so not at all if it is small."""
Reading = Iterator[Wanted | None]
"""Such work that, after its first slice, may yield what the next will read."""

ITEMS_MAX = 200
"""Steps, records or callbacks in one slice."""
ROWS_MAX = 1000
"""Rows that are handed to the store at once."""
BATCH_MAX = 10_000
"""The changes in a commit, past which further steps wait for the next."""


def of(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Items, a slice at a time."""
    return (items[at : at + ITEMS_MAX] for at in range(0, len(items), ITEMS_MAX))


class Count:
    """Counts the items of work whose slices aren't known ahead."""

    def __init__(self) -> None:
        self._items = 0

    def is_full(self, more: int = 1) -> bool:
        """Whether a slice must end before these items, which are then the first of the next."""
        self._items += more
        if full := self._items > max(ITEMS_MAX, more):
            self._items = more
        return full


def all_at_once(work: Sliced) -> None:
    """Do every slice now."""
    for _ in work:
        pass


def letting_go(items: list[T]) -> Sliced:
    """Empty a list that will have the last references to its items, since freeing takes time."""
    while items:
        yield
        del items[-ITEMS_MAX:]
