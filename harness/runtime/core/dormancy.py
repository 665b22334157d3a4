"""Parked work that is only a row: its timers, and whether today's code is known to read it."""

import functools

import msgspec

from harness.define.registry import Registry
from harness.journal import Store
from harness.journal.reader import Dormant
from harness.rules.fitting import Marks, fits, marks_of
from harness.rules.records import FITS, NEVER_MS
from harness.runtime.core.table import Table
from harness.runtime.io import slices
from harness.runtime.io.reads import Reads
from harness.runtime.io.timers import Timers
from harness.runtime.io.writer import Writer

_NEXT_PAGE = "\U0010ffff//"  # With a name, the key of a timer. It is no id, and sorts after them.


class Dormancy:
    """Of the rows that earlier runners left, only the next page of each name has timers.

    For each name with many rows, the journal has the marks of code that reads them all. They are
    changed in the commit in which other code first could write such a row.
    """

    def __init__(
        self,
        store: Store,
        reads: Reads,
        writer: Writer,
        timers: Timers,
        registry: Registry,
        table: Table,
    ) -> None:
        self._store, self._writer, self._timers = store, writer, timers
        self._reads, self._registry, self._table = reads, registry, table
        self._cursors: dict[str, Dormant] = {}
        self._marks: dict[str, Marks] = {}
        for entry in store.latest(stream=FITS):
            self._marks = store.decoded(entry, dict[str, Marks])
        self._unmarked: set[str] = set()  # Names whose code has read or written all their rows.
        table.on_let_go = self.note_many

    def is_known_to_fit(self, name: str) -> bool:
        """Whether the installed code can read all the dormant rows of a name."""
        return fits(self._marks.get(name), marks_of(self._registry.definitions.get(name)))

    def begin(self, checked: set[str], names: dict[str, bool]) -> None:
        """Take over from a recovery, which has `checked` the rows of some names against their code.

        `names` has those that have rows, and whether these are many.
        """
        many = [*self._marks, *(name for name, is_many in names.items() if is_many)]
        self._unmarked = checked.difference(many)
        self._store_marks({name: self._todays(name) for name in many if name in checked})
        for name in names:
            self._set_timers(name, None)

    def note_many(self, name: str) -> None:
        """Spare the next restart the reading of a name's rows."""
        if name in self._unmarked:
            self._unmarked.remove(name)
            self._store_marks(self._marks | {name: self._todays(name)})

    def on_new_code(self, changed: set[str]) -> None:
        """Vouch no longer for rows that were checked against code which is gone."""
        self._unmarked -= changed
        kept = [name for name in self._marks if name not in changed or self.is_known_to_fit(name)]
        self._store_marks({n: self._todays(n) if n in changed else self._marks[n] for n in kept})

    def _todays(self, name: str) -> Marks:
        return marks_of(self._registry.definitions.get(name))

    def _store_marks(self, marks: dict[str, Marks]) -> None:
        if marks != self._marks:
            self._marks = marks
            self._writer.entry(FITS, msgspec.json.encode(marks).decode())

    def turn_page(self, key: str | None) -> bool:
        """Set the next timers of a name, if this is the key of the timer that asks for them."""
        if key is None or not key.startswith(_NEXT_PAGE):
            return False
        self._timers.set(key, None)
        self._set_timers(name := key.removeprefix(_NEXT_PAGE), self._cursors.pop(name))
        return True

    def look_ahead(self) -> bool:
        """Turn a page whose timers have all been called off. False if there is none."""
        return self.turn_page(self._timers.next_key())

    def next_ms(self) -> int | None:
        """When the first timer of any work is due. A remote store may need `look_ahead` first."""
        while not self._reads.remote and self.look_ahead():
            pass
        return self._timers.next_ms()

    def _set_timers(self, name: str, after: Dormant | None) -> None:
        page = functools.partial(self._store.dormant, name, after, slices.ITEMS_MAX)
        self._reads.run_then(page, functools.partial(self._take_page, name))

    def _take_page(self, name: str, rows: list[Dormant]) -> None:
        for until_ms, _, id in rows:
            node = self._table.nodes.get(id)  # It may be ahead of its row.
            due_ms = until_ms if node is None else node.record.due_ms
            if due_ms is not None and due_ms < NEVER_MS and id not in self._timers:
                self._timers.set(id, due_ms)
        if len(rows) == slices.ITEMS_MAX and rows[-1][0] < NEVER_MS:
            self._cursors[name] = rows[-1]
            self._timers.set(_NEXT_PAGE + name, rows[-1][0])
