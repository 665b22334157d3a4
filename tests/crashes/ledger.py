"""The record of effects, which owes nothing to the journal, and how a promise is required."""

from msgspec import Struct


class Broken(AssertionError):
    """A promise that wasn't kept."""


def require(held, promise, *evidence):
    if not held:
        raise Broken(f"{promise}: {', '.join(map(str, evidence))}")


class Note(Struct, array_like=True):
    life: int
    ms: int | None  # Virtual time, which no setting of the clock moves. A real process has none.
    label: str
    what: str
    detail: list


class Ledger:
    def __init__(self):
        self.reset()

    def reset(self, write=None):
        self.notes = []
        self.write = write or self.notes.append
        self.life = 0
        self.now_ms = lambda: None
        self.pools = {}
        self.effects = set()  # The labels of the unsafe calls that have had theirs.

    def note(self, label, what, *detail):
        if what == "effect":
            self.effects.add(label)
        self.write(Note(self.life, self.now_ms(), label, what, list(detail)))

    def recall(self, notes):
        """Know the effects of earlier processes."""
        self.effects |= {note.label for note in notes if note.what == "effect"}


ledger = Ledger()
note = ledger.note
