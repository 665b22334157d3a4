"""Schedules whose every firing is a random program of its own."""

import random
from datetime import UTC, datetime

from harness import Extension, Schedule
from tests.crashes import cast
from tests.crashes.ledger import note
from tests.crashes.programs import Author

PERIOD_MS = 125  # It divides a second, at whose start every world begins.
OVERLAPS = ("allow", "skip", "queue", "replace")


def moment(at_ms):
    return datetime.fromtimestamp(at_ms / 1000, UTC)


class Timetables:
    """A schedule's name is its policy for overlap. `programs` has each firing's, by its label."""

    def __init__(self, rng, kinds, features, epoch_ms):
        self.kinds, self.features, self.epoch_ms = kinds, features, epoch_ms
        self.extension, self.programs, self.seed = Extension("timetables"), {}, rng.random()
        names = dict.fromkeys(rng.choices(OVERLAPS, (3, 1, 1, 1), k=2))
        self.catch_up = {name: rng.choice((1, 0, 3)) for name in names if "schedules" in features}
        for name, catch_up in self.catch_up.items():
            options = {"every": PERIOD_MS / 1000, "overlap": name, "catch_up": catch_up}
            self.extension.add(Schedule(name, self.work_of(name), **options))

    def choose(self, which):
        return [*self.catch_up][which % len(self.catch_up)]

    def label(self, name, at_ms):
        return f"{name}{(at_ms - self.epoch_ms) // PERIOD_MS:+}"

    def work_of(self, name):
        def work(at):
            label = self.label(name, at_ms := round(at.timestamp() * 1000))
            rng = random.Random(f"{self.seed} {label}")
            node = Author(rng, label, self.kinds, self.features, size=3).node()
            self.programs[node.label] = node
            note(node.label, "scheduled", name, at_ms)
            return cast.work(node)

        return work
