"""Whatever a damaged file holds, reading it works or raises `JournalError`."""

import random
from collections import Counter
from contextlib import closing

import apsw
import pytest

from harness import JournalError
from harness.blocking import open_harness
from harness.journal import Event, Queued, open_reader, open_store
from tests.journal_formats.conftest import kept
from tests.journal_stores.test_conformance import commit, entry, record


def read_all(reader):
    for each in reader.records():
        reader.history(each)
    reader.record("a"), list(reader.below("both")), reader.events(), reader.signals()
    reader.last_move(), reader.pending_commands()


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE tasks SET id = 'b'",
        "UPDATE tasks SET seq = 9",
        "UPDATE tasks SET record = x'ff'",
        "UPDATE tasks SET record = CAST(x'22ff22' AS TEXT)",
        "UPDATE events SET at_ms = 'noon'",
        "UPDATE events SET kind = 'entrx'",
        "UPDATE signals SET value = x'00'",
        "UPDATE place SET move = '{}'",
        "DELETE FROM place",
        "DROP TABLE signals",
    ],
)
def test_a_row_that_no_runner_wrote_is_reported_as_damage(tmp_path, damage):
    with open_store(path := tmp_path / "j.db", "normal") as store:
        commit(store, record(1, "a"), events=[entry(2)], signals=[Queued(3, "a", "Go", None, "1")])
    with closing(apsw.Connection(str(path))) as connection:
        connection.execute(damage)
    for opener in (open_reader, open_store):
        with pytest.raises(JournalError, match=r"j\.db is damaged"), opener(path) as reader:
            read_all(reader)


@pytest.mark.parametrize("stream", ["@restored", "@erasing", "@schedules", "@fits"])
@pytest.mark.parametrize("detail", ["[1", "7"])
def test_so_is_an_entry_of_the_runners_own(tmp_path, stream, detail):
    with open_store(path := tmp_path / "j.db", "normal") as store:
        commit(store, events=[Event(1, 0, "", "entry", detail, 0, stream)])
    with pytest.raises(JournalError, match=r"j\.db is damaged"), open_harness(path):
        pass


def test_a_changed_byte_gives_no_other_error(tmp_path):
    whole, chance, results = kept("format-1.db"), random.Random(1), Counter()
    for _ in range(150):
        data = bytearray(whole)
        page = chance.randrange(len(data) // 2048) * 2048
        data[page + chance.randrange(chance.choice([30, 2048]))] = chance.randrange(256)
        (path := tmp_path / "j.db").write_bytes(data)
        try:
            with open_reader(path) as reader, reader.snapshot():
                read_all(reader)
            results["read"] += 1
        except JournalError:
            results["refused"] += 1
    assert min(results["read"], results["refused"]) > 20
