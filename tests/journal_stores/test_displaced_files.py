"""A journal, or a file beside it, is moved, replaced or deleted under its runner."""

import os
import select
import sys
import time
from contextlib import closing

import pytest
from click.testing import CliRunner

from harness import Extension, JournalBusy, JournalError, open_harness
from harness.cli import main
from harness.journal import copy_journal, open_inbox, open_reader, open_store
from harness.journal.sqlite_file import beside
from tests.journal_stores.test_conformance import commit, ids, record

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs locks that follow a file")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "j.db"


@pytest.fixture
def store(path):
    with open_store(path) as opened:
        commit(opened, record(1, "acknowledged"))
        yield opened


def stored(path):
    with open_store(path) as store:
        return ids(store.records())[::-1]


def send(path, *commands):
    with closing(open_inbox(path)) as inbox:
        for command in commands:
            inbox.put(command)


def texts(commands):
    return [text for _, text in commands]


def assert_stopped(store, message):
    for attempt in (store.confirm, store.commands, lambda: commit(store, record(2, "refused"))):
        with pytest.raises(JournalError, match=message):
            attempt()
    store.close()


@linux_only
def test_a_moved_file_gets_no_second_runner_and_keeps_every_commit(store, path, tmp_path):
    path.rename(moved := tmp_path / "moved.db")
    with pytest.raises(JournalBusy):
        open_store(moved)
    assert_stopped(store, "was moved")
    assert stored(moved)[0] == "acknowledged"


def test_a_folder_that_is_moved_keeps_every_commit(tmp_path):
    (old := tmp_path / "old").mkdir()
    with open_store(old / "j.db") as store:
        commit(store, record(1, "acknowledged"))
        new = old.rename(tmp_path / "new")
        with pytest.raises(JournalBusy):
            open_store(new / "j.db")
        assert_stopped(store, "was moved")
    assert stored(new / "j.db")[0] == "acknowledged"


def test_a_file_that_was_moved_away_from_a_dead_runners_wal_is_refused(store, path, tmp_path):
    (crashed := tmp_path / "moved.db").write_bytes(path.read_bytes())
    wal = beside(path, "wal").read_bytes()
    store.close()
    path.unlink()
    beside(path, "wal").write_bytes(wal)
    with pytest.raises(JournalError, match=r"without .*j\.db-wal.*move that to .*moved\.db-wal"):
        open_store(crashed)
    beside(path, "wal").rename(beside(crashed, "wal"))
    assert stored(crashed) == ["acknowledged"]


@pytest.mark.parametrize("how", ["deleted", "all deleted", "replaced", "moved to another disk"])
def test_the_work_in_a_deleted_file_is_rescued(store, path, tmp_path, how):
    other = tmp_path / "other.db"
    if how == "replaced":
        with open_store(other) as second:
            commit(second, record(1, "other"))
        other.rename(path)
    elif how == "moved to another disk":
        other.write_bytes(path.read_bytes())
    for file in list(tmp_path.glob({"all deleted": "j.db*", "replaced": "no"}.get(how, "j.db"))):
        file.unlink()
    assert_stopped(store, r"was deleted or replaced.*j\.db-rescued-")
    [rescued] = tmp_path.glob("j.db-rescued-*")
    assert stored(rescued)[0] == "acknowledged" and rescued.stat().st_mode & 0o77 == 0
    if how == "replaced":
        assert stored(path) == ["other"]
    elif how == "moved to another disk":
        with pytest.raises(JournalError, match=f"{rescued.name} has later commits"):
            open_store(other)


def test_a_runner_that_lost_its_files_leaves_those_of_the_next_alone(store, path, tmp_path):
    for file in list(tmp_path.iterdir()):
        file.unlink()
    with open_store(path) as second:
        commit(second, record(1, "second"))
        assert_stopped(store, "was deleted")
        with open_reader(path) as reader:
            assert reader.has_runner() and ids(reader.records()) == ["second"]


@pytest.mark.parametrize("end", ["wal", "shm"])
def test_a_runner_stops_with_nothing_lost_if_sqlites_own_files_go(store, path, end):
    beside(path, end).unlink()
    with pytest.raises(JournalError, match=f"j.db-{end} was moved or deleted"):
        store.commands() if end == "shm" else store.confirm()
    store.close()
    assert stored(path)[0] == "acknowledged"


@linux_only
def test_a_deleted_lock_lets_no_second_runner_in(store, path):
    beside(path, "lock").unlink()
    with pytest.raises(JournalBusy):
        open_store(path)
    commit(store, record(2, "later"))
    with open_reader(path) as reader:
        assert reader.has_runner() and reader.record("later")


async def test_no_unsafe_body_begins_once_the_file_has_gone(path, tmp_path):
    ext, begun = Extension("app"), []

    @ext.tool
    async def charge(n: int) -> None:
        begun.append(n)
        path.rename(tmp_path / "moved.db")

    with pytest.raises(JournalError, match="was moved"):
        async with open_harness(path, ext) as h:
            await h.start_all([charge(1), charge(2)])
            await h.idle()
    assert begun == [1]


@pytest.mark.parametrize("replacement", [None, "text"])
def test_a_bell_is_hung_again(store, path, replacement):
    (bell := beside(path, "bell")).unlink()
    if replacement:
        bell.write_text(replacement)
    send(path, "unheard")
    assert texts(store.commands()) == ["unheard"]
    send(path, "heard")
    assert select.select([store.doorbell], [], [], 0)[0] and not os.get_inheritable(store.doorbell)


@pytest.mark.parametrize("lost", ["j.db-inbox*", "j.db-inbox"])
def test_commands_keep_their_order_through_the_loss_of_the_inbox(store, path, tmp_path, lost):
    with closing(open_inbox(path)) as old_client:
        old_client.put("slow")
        [(slow, _)] = store.commands()
        old_client.put("unseen")
        for file in list(tmp_path.glob(lost)):
            file.unlink()
        send(path, "from a new client")
        old_client.put("from the old client")
    expected = ["slow", "unseen", "from a new client", "from the old client"]
    assert texts(store.commands()) == expected
    store.drop_commands([slow])  # Its number may be another command's by now.
    waiting = store.commands()
    assert texts(waiting) == expected
    store.drop_commands([number for number, _ in waiting])
    assert store.commands() == []


@pytest.mark.parametrize("end", ["inbox-wal", "inbox-shm"])
def test_commands_outlast_the_loss_of_a_part_of_the_inbox(store, path, end):
    send(path, "first")
    assert texts(store.commands()) == ["first"]
    beside(path, end).unlink()
    assert set(texts(store.commands())) == {"first"}
    send(path, "second")
    assert texts(store.commands())[-1] == "second"


def test_a_close_saves_the_commands_of_a_deleted_inbox(store, path):
    send(path, "first")
    store.commands()
    beside(path, "inbox").unlink()
    store.close()
    with open_store(path) as second:
        assert texts(second.commands()) == ["first"]


def test_a_backup_is_not_opened_under_the_wal_of_the_journal_that_it_replaced(tmp_path):
    path, backup, wal = tmp_path / "shop.db", tmp_path / "backup.db", tmp_path / "shop.db-wal"
    with closing(open_store(path)) as store:
        commit(store, record(1, "a"))
        copy_journal(lambda: open_reader(path), backup)
        commit(store, *[record(seq, f"later-{seq}") for seq in range(2, 500)])
        left_by_a_crash = wal.read_bytes()
    wal.write_bytes(left_by_a_crash)
    whole = backup.read_bytes()
    backup.rename(path)
    with pytest.raises(JournalError, match=r"shop\.db-wal is left from the journal"):
        open_store(path)
    assert "is left from" in CliRunner().invoke(main, ["restore", str(path)]).output
    assert path.read_bytes() == whole
    wal.unlink()
    with closing(open_store(path)) as store:
        assert ids(store.records()) == ["a"]
        commit(store, record(9, "b"))
        its_own = path.read_bytes(), wal.read_bytes()
    path.write_bytes(its_own[0])
    wal.write_bytes(its_own[1])
    with closing(open_store(path)) as store:
        assert sorted(ids(store.records())) == ["a", "b"]


def test_a_runner_stops_if_a_backup_is_written_over_its_file(store, path, tmp_path):
    copy_journal(store.reopen, backup := tmp_path / "backup.db")
    commit(store, record(5, "later"))
    path.write_bytes(backup.read_bytes())
    assert_stopped(store, "was written over")
    assert path.read_bytes() == backup.read_bytes()
    for end in ("wal", "shm"):
        beside(path, end).unlink()
    assert stored(path) == ["acknowledged"]


@pytest.mark.parametrize("name", ["j.db", "j.db-wal", "."])
def test_a_move_is_noticed_at_once_in_a_folder_that_has_been_still(tmp_path, name):
    (folder := tmp_path / "data").mkdir()
    with open_store(folder / "j.db") as store:
        time.sleep(0.05)
        commit(store, record(1, "acknowledged"))
        commit(store, record(3, "acknowledged too"))
        (folder / name).rename(tmp_path / "moved")
        folder.mkdir(exist_ok=True)
        assert_stopped(store, "was moved")
