"""What a runner is about to read, so that a remote store can fetch it first."""

from collections.abc import Iterable
from typing import Self

import attrs

from harness.define.handle import Handle
from harness.rules import keys
from harness.rules.forgetting import ERASING
from harness.rules.records import FITS, LOOPS, RESTORED, RUNS
from harness.rules.schedules import SCHEDULES

ALL = 2**62


def _set_of(ids: Iterable[str]) -> set[str]:
    return {*ids}


@attrs.define
class Wanted:
    """Ids and keys are as they are stored."""

    ids: set[str] = attrs.field(factory=set, converter=_set_of)
    """These records, and those above them."""
    below: set[str] = attrs.field(factory=set, converter=_set_of)
    """These too, with all that they started and all the signals to any of it."""
    keys: set[tuple[str, str]] = attrs.field(factory=set)
    """Whether a task was sent a signal with a key."""
    streams: dict[str, int] = attrs.field(factory=dict)
    """How many of the last entries of each."""

    @classmethod
    def about(cls, targets: Iterable[object], key: str | None = None, deep: bool = False) -> Self:
        """The work that a caller may mean by each handle or id, and a signal's key to it."""
        ids = []
        for target in targets:
            if isinstance(target, Handle):
                ids.append(target.id)
            elif isinstance(target, str):  # Anything else is about to be refused.
                ids += keys.meanings(target)
        wanted = cls(below=ids) if deep else cls(ids)
        if key is not None:
            wanted.keys.update((id, key) for id in ids)
            wanted.ids.update(keys.request_id(id, key) for id in ids)
        return wanted

    @classmethod
    def at_opening(cls) -> Self:
        """What every runner reads first."""
        return cls(streams={RUNS: 1, RESTORED: 1, FITS: 1, LOOPS: 2, ERASING: ALL, SCHEDULES: ALL})

    def add(self, other: "Wanted") -> None:
        """Want that too."""
        self.ids |= other.ids
        self.below |= other.below
        self.keys |= other.keys
        for name, count in other.streams.items():
            self.streams[name] = max(count, self.streams.get(name, 0))
