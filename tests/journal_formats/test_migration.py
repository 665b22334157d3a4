"""A runner migrates a journal whole or not at all, and nobody else changes it."""

import itertools
import random
from contextlib import closing, suppress
from functools import partial

import apsw
import psycopg
import pytest
from msgspec.structs import replace

from harness import JournalBusy, JournalError, connect, open_harness
from harness.journal import FORMAT, copy_journal, formats, locking, open_reader, open_store
from harness.journal.sqlite import SqliteStore
from harness.rules.upgrades import upgrade_record
from harness.testing.disk import Disk
from harness_ext.postgres import Worker, journals
from tests.journal_formats.app import WRITTEN_AT, app, price
from tests.journal_formats.conftest import kept
from tests.postgres.server import execute
from tests.postgres.test_workers import until

# All that a worker of format 1 changes in a claim.
OLD_CLAIM = """UPDATE harness.journals SET owner = 'old', epoch = epoch + 1, commits = 0,
    lease_until = now() + interval '1 h' WHERE name = %s RETURNING id, epoch"""
OLD_COMMIT = "SELECT harness.commit(%s, %s, 1, 3600, true, null, null, null, null, null, null)"


@pytest.fixture
def counted(monkeypatch):
    """Makes each upgrade leave a mark, so that one which is missed or repeated shows."""

    def upgrade(data):
        record = upgrade_record(data)
        return replace(record, name=record.name + "+")

    monkeypatch.setitem(formats._DECODERS, 1, upgrade)


def contents(location):
    with open_reader(location) as reader:
        rows = [*reader.records()], reader.events(0, 9999), reader.signals(pending=False)
        return *rows, reader.pending_commands()


def format_of(location):
    with open_reader(location) as reader:
        return reader.stored_format()


def test_a_migration_keeps_everything_and_an_open_reader_follows_it(old, counted):
    before = contents(old)
    assert all(before) and all(record.name.count("+") == 1 for record in before[0])
    with open_reader(old) as reader:
        assert reader.stored_format() == 1
        for _ in range(2):
            open_store(old).close()
        assert (reader.stored_format(), list(reader.records())) == (FORMAT, before[0])
    assert contents(old) == before


def test_readers_clients_and_backups_leave_the_format_as_it_is(old, tmp_path):
    before = contents(old)
    copy_journal(partial(open_reader, old), copy := tmp_path / "copy.db")
    with connect(old) as client:
        assert client.result("done", 0) == 1
        client.start(price("new"))
    assert (format_of(old), format_of(copy)) == (1, FORMAT)
    assert contents(copy)[0] == before[0] and contents(copy)[3] == before[3]
    if isinstance(old, str):
        assert journals(old)[0]["commands"] == 3
        assert execute(old, "TABLE harness.format") == [(1,)]
    else:
        assert old.read_bytes() == kept("format-1.db")


async def test_the_commands_that_were_waiting_are_applied(old):
    async with open_harness(old, app, clock=lambda: WRITTEN_AT) as h:
        assert await (await h.handle("by-command")).result() == len("queued")
        assert await (await h.handle("receiving")).result() == "queued 9"


def test_a_record_that_cannot_be_read_stops_the_migration_and_is_named(old):
    spoil = "UPDATE {}tasks SET record = '[' WHERE id = 'late'"
    if isinstance(old, str):
        execute(old, spoil.format("harness."))
    else:
        with closing(apsw.Connection(str(old))) as connection:
            connection.execute(spoil.format(""))
    for _ in range(2):
        with pytest.raises(JournalError, match=r"damaged.*'late'"):
            open_store(old)
    assert format_of(old) == 1


def test_a_file_is_not_migrated_under_a_runner_of_format_1(old_file):
    with locking.sole_runner(old_file), pytest.raises(JournalBusy):
        open_store(old_file)
    assert old_file.read_bytes() == kept("format-1.db")


def test_the_power_can_fail_at_any_write_of_a_files_migration(old_file, counted):
    before, seen = contents(old_file), set()
    for point in itertools.count(1):
        for end in ("wal", "shm"):
            old_file.with_name(f"j.db-{end}").unlink(missing_ok=True)
        old_file.write_bytes(kept("format-1.db"))
        disk, writes, chance = Disk(), itertools.count(1), random.Random(point)

        def before_io(operation, writes=writes, point=point):
            if next(writes) >= point:
                raise apsw.IOError("the power is off")

        disk.before_io = before_io
        disk.survives = lambda chance=chance, odds=point % 3 / 2: chance.random() < odds
        with suppress(JournalError):
            SqliteStore(old_file, vfs=disk.name).close()
        disk.lose_unsynced()
        disk.unregister()
        old_file.with_name("j.db-shm").unlink(missing_ok=True)
        seen.add(format_of(old_file))
        assert contents(old_file) == before
        open_store(old_file, "normal").close()
        assert (format_of(old_file), contents(old_file)) == (FORMAT, before)
        if next(writes) <= point:
            break
    assert point > 30 and seen == {1, FORMAT}


def test_the_connection_can_break_at_any_request_of_a_migration(old_database, relay, counted):
    before, seen, dump = contents(old_database), set(), kept("format-1.sql")
    free = "UPDATE harness.journals SET owner = NULL, lease_until = NULL"
    with psycopg.connect(old_database, autocommit=True) as direct:
        for point in itertools.count(1):
            relay.requests_max = relay.requests + point
            with suppress(JournalError):
                open_store(relay.through(f"{old_database}?patience=0")).close()
            if relay.requests < relay.requests_max:
                break
            tables = direct.execute("TABLE harness.format").fetchone()[0]
            seen.add((tables, format_of(old_database)))
            assert contents(old_database) == before
            if tables == FORMAT:
                direct.execute(free)
                open_store(f"{old_database}?application_name=next").close()
                assert (format_of(old_database), contents(old_database)) == (FORMAT, before)
                direct.execute(b"DROP SCHEMA harness CASCADE;" + dump)
    assert seen == {(1, 1), (FORMAT, 1), (FORMAT, FORMAT)}


def test_a_worker_of_format_1_finishes_what_it_holds_and_can_claim_nothing_migrated(old_database):
    execute(old_database, "INSERT INTO harness.journals (name) VALUES ('held')")
    [held] = execute(old_database, OLD_CLAIM, ("held",))
    [former] = execute(old_database, OLD_CLAIM, ("default",))
    execute(old_database, "UPDATE harness.journals SET lease_until = now() WHERE name = 'default'")
    open_store(old_database).close()
    assert execute(old_database, OLD_COMMIT, held) == [(True,)]
    assert execute(old_database, OLD_COMMIT, former) == [(False,)]
    with pytest.raises(psycopg.IntegrityError, match="upgrade Harness"):
        execute(old_database, OLD_CLAIM, ("default",))


async def test_a_worker_migrates_the_journals_that_it_claims(old_database, nursery):
    nursery.start_soon((worker := Worker(old_database, app, grace=0)).run)
    await until(lambda: format_of(old_database) == FORMAT)
    worker.drain()
