"""As in a file, a large value has a row of its own, which is written only when it changes."""

import pytest
from msgspec import Raw
from msgspec.structs import replace

from harness import JournalError, connect_async, open_harness
from harness.journal import Batch, Record, open_reader, open_store
from harness.journal.outlines import Outlines
from harness_ext.postgres import Worker, commits, delete_journal, repartition
from tests.journal_stores.test_large_rows import TEXT, Carrier, app
from tests.postgres.market import id_in
from tests.postgres.server import execute

COUNT_WRITES = """CREATE TABLE written (field text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO written VALUES (new.field); RETURN new; END';
    CREATE TRIGGER noting AFTER INSERT OR UPDATE ON harness.large_values
        FOR EACH ROW EXECUTE FUNCTION note()"""


@pytest.mark.parametrize("way", ["alone", "in rounds", "in pieces"])
async def test_checkpoints_write_unchanged_fields_once(database, monkeypatch, way):
    open_store(database).close()
    execute(database, COUNT_WRITES)
    work = Carrier(TEXT, [*range(5000)], 20)
    if way == "in pieces":
        monkeypatch.setattr(commits, "PART_BYTES_MAX", 1000)
    if way == "in rounds":
        async with Worker(database, app).running(), connect_async(database, app) as client:
            assert await client.call(work) == TEXT.upper()
    else:
        async with open_harness(database, app) as h:
            assert await h.call(work) == TEXT.upper()
    fields = ["ending.value", "input", "large.rows", "large.text"]
    assert [field for (field,) in execute(database, "TABLE written ORDER BY field")] == fields
    assert execute(database, "SELECT length(record) < 600 FROM harness.tasks") == [(True,)]


async def test_they_follow_their_record_to_another_partition_and_go_with_it(database):
    async with open_harness(database, app) as h:
        for number in range(2):
            await h.call(Carrier(TEXT, [], 2), id=id_in(number))
        assert Outlines(h.journal).by_id([id_in(1)])[0].bytes > 3 * len(TEXT)
    repartition(database, 2)
    async with Worker(database, app).running(), connect_async(database, app) as client:
        assert await client.result(id_in(1)) == TEXT.upper()
        assert await (await client.delete(id_in(1))).reply()
    assert execute(database, "SELECT count(*) FROM harness.large_values") == [(3,)]
    delete_journal(database + "?journal=default")
    assert execute(database, "TABLE harness.large_values") == []


def test_a_value_that_shrinks_loses_its_row_and_a_missing_row_is_damage(database):
    large = Raw(b'"%s"' % ("é" * 5000).encode())
    with open_store(database) as store, open_reader(database) as reader:
        record = Record(1, "t", "task", "t", large, 0, details=large)
        store.stage(Batch({"t": record}))
        store.commit()
        store.stage(Batch(updated={"t": replace(record, details=Raw(b"1"))}))
        store.commit()
        assert (reader.record("t").input, reader.record("t").details) == (large, Raw(b"1"))
        assert execute(database, "DELETE FROM harness.large_values RETURNING field") == [("input",)]
        with pytest.raises(JournalError, match="its input"):
            reader.record("t")
