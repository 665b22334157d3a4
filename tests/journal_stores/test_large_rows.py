"""In a SQLite file, a large value has a row of its own, which is written only when it changes."""

from contextlib import closing

import apsw
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from harness import Done, Extension, JournalError, Next, Task, open_harness, phase
from harness.journal import Batch, Record, copy_journal, open_reader, open_store

app = Extension("app")
TEXT = "the secret " * 20_000


@app.task
class Carrier(Task[str]):
    text: str
    rows: list[int]
    left: int

    @phase
    async def count(self, ctx):
        self.left -= 1
        return Next(self.count) if self.left else Done(self.text.upper())


def sql(path, query):
    with closing(apsw.Connection(str(path))) as connection:
        return connection.execute(query).fetchall()


async def test_checkpoints_write_unchanged_fields_once(tmp_path):
    store, written = open_store(tmp_path / "j.db"), []
    store._writer.set_update_hook(lambda kind, database, table, row: written.append(table))
    async with open_harness(store, app) as h:
        assert await h.call(Carrier(TEXT, [*range(5000)], 50)) == TEXT.upper()
    assert written.count("large_values") == 4
    assert sql(tmp_path / "j.db", "SELECT field FROM large_values ORDER BY field") == [
        ("ending.value",),
        ("input",),
        ("large.rows",),
        ("large.text",),
    ]
    assert sql(tmp_path / "j.db", "SELECT length(record) < 600 FROM tasks") == [(1,)]


async def test_a_backup_has_them_and_a_deletion_leaves_none(tmp_path):
    async with open_harness(tmp_path / "j.db", app) as h:
        await h.call(Carrier(TEXT, [], 2), id="c")
        copy_journal(lambda: open_reader(tmp_path / "j.db"), tmp_path / "backup")
        await h.delete("c")
    for file in filter(lambda path: path.is_file(), tmp_path.glob("j.db*")):
        assert b"the secret" not in file.read_bytes().lower()
    query = "SELECT value ->> '$' FROM large_values WHERE field = 'ending.value'"
    assert sql(tmp_path / "backup", query) == [(TEXT.upper(),)]


@pytest.mark.parametrize("which", ["field = 'input'", "true"])
async def test_a_missing_row_is_damage_and_never_a_null(tmp_path, which):
    async with open_harness(tmp_path / "j.db", app) as h:
        await h.call(Carrier(TEXT, [], 2), id="c")
    sql(tmp_path / "j.db", f"DELETE FROM large_values WHERE {which}")
    with open_reader(tmp_path / "j.db") as reader, pytest.raises(JournalError, match="its input"):
        reader.record("c")


VALUES = st.sampled_from([Raw(b"1"), *(Raw(b'"%s"' % (c * 5000)) for c in (b"a", b"b"))])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(VALUES, VALUES, st.booleans()), min_size=2, max_size=6))
def test_a_record_may_be_made_before_the_last_one_is_staged(tmp_path_factory, changes):
    def values(record):
        return record.details, record.large

    with open_store(tmp_path_factory.mktemp("rows") / "j.db", "normal") as store:
        record = Record(1, "t", "task", "t", Raw(b"{}"), 0)
        batch = Batch(inserted={"t": record})
        for details, field, early in changes:
            changed = {"details": details, "large": {"f": field} if len(field) > 1 else None}
            made_early = replace(record, **changed)
            store.stage(batch)
            store.commit()
            assert values(store.record("t")) == values(record)
            record = made_early if early else replace(record, **changed)
            batch = Batch(updated={"t": record})
