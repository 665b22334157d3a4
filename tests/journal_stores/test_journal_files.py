"""A file that isn't a sound journal is refused with the cause, and left as it was."""

import os
import shutil
import sqlite3
import stat
import sys
from contextlib import closing

import pytest
import trio

from harness import Extension, JournalBusy, JournalError, open_harness
from harness.journal import FORMAT, open_reader

shop = Extension("shop")


@shop.tool
async def price(sku: str) -> int:
    return len(sku)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


async def use(path):
    async with open_harness(path, shop) as h:
        return await h.call(price("tea"), id="first")


@pytest.fixture
async def lone_copy(tmp_path):
    """A closed journal's main file, copied into a folder of its own."""
    await use(tmp_path / "shop.db")
    (tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "shop.db", tmp_path / "copy")
    return tmp_path / "copy" / "shop.db"


async def assert_refused_untouched(path, message):
    before = contents(path.parent)
    with pytest.raises(JournalError, match=f"{path.name}.*{message}"):
        await use(path)
    with pytest.raises(JournalError, match=f"{path.name}.*{message}"), open_reader(path) as reader:
        list(reader.records())
    assert contents(path.parent) == before


async def test_a_missing_folder_is_named_and_not_created(tmp_path):
    with pytest.raises(JournalError, match=r"folder .*nowhere doesn't exist"):
        await use(tmp_path / "nowhere" / "shop.db")
    with pytest.raises(JournalError, match="no journal at"):
        open_reader(tmp_path / "shop.db")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("location", "message"),
    [(".", "not a file"), ("", "path of a file"), (":memory:", "path"), ("ftp://x", "ftp://")],
)
async def test_a_place_that_cannot_hold_a_journal_is_refused(
    location, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(JournalError, match=message):
        await use(location)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["x", "sku,price\n", "sku,price\n" * 1000], ids=len)
async def test_a_text_file_is_refused_untouched(tmp_path, text):
    (tmp_path / "prices.csv").write_text(text)
    await assert_refused_untouched(tmp_path / "prices.csv", "not a journal")


@pytest.mark.parametrize("mode", ["delete", "wal"])
async def test_another_programs_database_is_refused_untouched(tmp_path, mode):
    (tmp_path / "copy").mkdir()
    with closing(sqlite3.connect(tmp_path / "app.db")) as other:
        other.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE tasks (title)")
        for path in tmp_path.glob("app.db*"):
            shutil.copy(path, tmp_path / "copy")  # As a crash of that program leaves them.
    await assert_refused_untouched(tmp_path / "copy" / "app.db", "another program's")


async def test_a_newer_format_is_refused_untouched(lone_copy):
    sql(lone_copy, f"PRAGMA user_version = {FORMAT + 1}")
    await assert_refused_untouched(lone_copy, f"format {FORMAT + 1}.*upgrade")


async def test_a_truncated_journal_is_refused_untouched(lone_copy):
    os.truncate(lone_copy, lone_copy.stat().st_size // 2)
    await assert_refused_untouched(lone_copy, "damaged")


async def test_a_journal_with_overwritten_pages_is_refused_as_damaged(lone_copy):
    data = lone_copy.read_bytes()
    damaged = data[:8192] + b"\xff" * (len(data) - 8192)
    lone_copy.write_bytes(damaged)
    with pytest.raises(JournalError, match=r"shop\.db is damaged.*backup"):
        await use(lone_copy)
    assert lone_copy.read_bytes() == damaged


async def test_an_unreadable_record_stops_the_open_and_releases_the_lock(lone_copy):
    sql(lone_copy, "UPDATE tasks SET status = 'unfinished', record = '{\"seq\": '")
    for _ in range(2):
        with pytest.raises(JournalError, match=r"shop\.db is damaged"):
            await use(lone_copy)
    assert sql(lone_copy, "SELECT record FROM tasks") == [('{"seq": ',)]


async def test_an_empty_file_becomes_a_journal(tmp_path):
    (tmp_path / "shop.db").touch()
    assert await use(tmp_path / "shop.db") == 3


async def test_a_path_with_spaces_and_uri_characters_works(tmp_path):
    path = tmp_path / "my shop?mode=ro#100%é.db"
    await use(path)
    with open_reader(path) as reader:
        assert reader.record("first").status == "completed"


async def test_plain_sqlite_reads_a_copy_of_the_one_file(lone_copy):
    assert sql(lone_copy, "PRAGMA journal_mode") == [("wal",)]
    assert sql(lone_copy, "PRAGMA application_id") == [(int.from_bytes(b"Hrns"),)]
    assert sql(lone_copy, "PRAGMA user_version") == [(FORMAT,)]
    query = "SELECT id, name, status, json_extract(record, '$.ending.value') FROM tasks"
    assert sql(lone_copy, query) == [("first", "price", "completed", 3)]


async def test_only_the_owner_can_read_a_journal_or_the_files_beside_it(tmp_path):
    async with open_harness(tmp_path / "shop.db", shop) as h:
        await h.call(price("tea"))
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


async def test_reading_changes_no_file(tmp_path, lone_copy):
    for path in (tmp_path / "shop.db", lone_copy):
        before = contents(path.parent)
        with open_reader(path) as reader:
            assert reader.record("first").status == "completed"
        assert contents(path.parent) == before


async def test_a_reader_in_mid_transaction_does_not_hold_up_the_runner(tmp_path):
    async with open_harness(tmp_path / "shop.db", shop) as h:
        with open_reader(tmp_path / "shop.db") as reader:
            with reader.snapshot():
                assert reader.record("late") is None
                await h.call(price("tea"), id="late")
                assert reader.record("late") is None
            assert reader.record("late").status == "completed"


async def test_a_second_runner_is_refused_by_any_path_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.db").symlink_to("shop.db")
    (tmp_path / "here").symlink_to(".")
    async with open_harness(tmp_path / "shop.db", shop) as h:
        os.link("shop.db", "hard.db")
        with pytest.raises(JournalBusy, match="hard link"):
            await use("hard.db")
        os.unlink("hard.db")
        before = h.journal.events()
        for path in ("shop.db", "link.db", "here/shop.db", tmp_path / "shop.db"):
            with pytest.raises(JournalBusy, match=r"another runner has .*shop\.db"):
                await use(path)
        assert h.journal.events() == before
        assert await h.call(price("jam")) == 3
    assert await use("link.db") == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the locks that this needs")
async def test_a_tool_that_reads_the_journals_folder_drops_no_lock(tmp_path):
    ext = Extension("app")

    @ext.tool
    def back_up() -> int:
        return sum(len(file.read_bytes()) for file in tmp_path.iterdir() if file.is_file())

    path = tmp_path / "shop.db"
    rival = "import sys, harness.journal as j; j.open_store(sys.argv[1])"
    shell = "import sys, sqlite3; c = sqlite3.connect(sys.argv[1]); "
    shell += "c.execute('SELECT * FROM tasks').fetchall(); c.close()"
    async with open_harness(path, ext) as h:
        await h.call(back_up())
        refused = await trio.run_process(
            [sys.executable, "-c", rival, path], check=False, capture_stderr=True
        )
        assert b"JournalBusy" in refused.stderr
        await trio.run_process([sys.executable, "-c", shell, path])
        await h.call(back_up(), id="after")
        assert (tmp_path / "shop.db-wal").stat().st_size
    with open_reader(path) as reader:
        assert reader.record("after").status == "completed"
