"""Backups and moves, between any two stores."""

import multiprocessing
import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from harness import JournalError, connect
from harness.journal import (
    NoJournal,
    Queued,
    copy_journal,
    copying,
    move_journal,
    open_inbox,
    open_reader,
    open_store,
    sqlite_draft,
)
from harness.journal.inbox import SqliteInbox
from harness.journal.sqlite import SqliteStore
from harness.journal.sqlite_file import beside
from harness_ext.postgres import delete_journal, journals
from harness_ext.postgres.draft import PostgresDraft
from harness_ext.postgres.store import PostgresStore
from tests.journal_stores.test_conformance import commit, entry, ids, record

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
processes = multiprocessing.get_context("fork")
WORK = [record(1, "a")], [entry(2)], [Queued(3, "a", "Go", None, "{}")], ["waiting"]


class Crash(BaseException):
    pass


@pytest.fixture(params=["to sqlite", "to postgres"])
def to(request, tmp_path):
    if request.param == "to sqlite":
        return tmp_path / "it's new.db"
    return f"{request.getfixturevalue('server').url('postgres')}?journal={uuid.uuid4().hex}"


def fill(location):
    with open_store(location, "normal") as store, closing(open_inbox(location)) as inbox:
        commit(store, *WORK[0], events=WORK[1], signals=WORK[2])
        inbox.put("waiting")


def contents(location):
    with open_reader(location) as reader:
        return [*reader.records()], reader.events(), reader.signals(), reader.pending_commands()


def can_run(location):
    try:
        open_reader(location).close()
        open_store(location, "normal").close()
    except JournalError as error:
        assert isinstance(error, NoJournal) or "moved to" in str(error)
        return False
    return True


def test_a_backup_is_marked_and_a_move_keeps_the_mark(location, to, tmp_path):
    fill(location)
    copy_journal(partial(open_reader, location), to)
    move_journal(to, last := tmp_path / "last.db")
    records, [first, mark], signals, commands = contents(last)
    assert (records, [first], signals, commands) == WORK == contents(location)
    assert (mark.seq, mark.stream, mark.detail) == (3, "@restored", '"backup"')
    assert can_run(location)


def test_a_moved_journal_refuses_runners_and_commands_and_says_where_it_went(location, to):
    fill(location)
    with closing(open_inbox(location)) as early, connect(location) as waiting:
        move_journal(location, to)
        with open_reader(to) as target:
            where = target.name
        for attempt in (
            partial(open_store, location),
            partial(early.put, "late"),
            partial(waiting.abort, "a"),
            partial(waiting.result, "a", 60),
            partial(move_journal, location, f"{to}2"),
        ):
            with pytest.raises(JournalError, match="was moved to") as raised:
                attempt()
            assert where in str(raised.value)
    assert contents(to) == contents(location) == WORK
    with open_store(to) as store:
        assert [command for _, command in store.commands()] == ["waiting"]
    assert contents(to) == WORK


def test_a_move_that_is_cut_off_at_any_step_leaves_one_runnable_or_can_be_finished(
    location, to, monkeypatch
):
    steps_left, states = -1, set()

    def step():
        nonlocal steps_left
        if not (steps_left := steps_left - 1):
            raise Crash

    def watch(kind, name):
        def method(*given, original=getattr(kind, name)):  # noqa: B008
            step(), original(*given), step()

        monkeypatch.setattr(kind, name, method)

    watch(SqliteInbox, "seal")
    for kind in (SqliteStore, PostgresStore):
        watch(kind, "mark_moved")
    for kind in (sqlite_draft._FileDraft, PostgresDraft):
        watch(kind, "publish")
    for point in range(1, 99):
        source, target = f"{location}{point}", f"{to}{point}"
        fill(source)
        steps_left = point
        try:
            move_journal(source, target)
            break
        except Crash:
            states.add((can_run(source), can_run(target)))
        try:
            move_journal(source, target)
        except JournalError as error:
            assert "was moved to" in str(error)
        assert (can_run(source), can_run(target), contents(target)) == (False, True, WORK)
    assert states == {(True, False), (False, False), (False, True)}


def test_a_move_that_is_refused_leaves_the_source_as_it_was(location, to):
    fill(location), fill(to)
    with pytest.raises(JournalError, match="copy to a new name"):
        move_journal(location, to)
    with pytest.raises(JournalError, match="copy to a new name"):
        move_journal(location, location)
    assert can_run(location)


def test_an_unfinished_move_goes_nowhere_else_but_can_be_backed_up(location, tmp_path, monkeypatch):
    def fail(*given):
        raise JournalError("the disk is gone")

    fill(location)
    with monkeypatch.context() as patch, pytest.raises(JournalError, match="Repeat the copy"):
        patch.setattr(sqlite_draft._FileDraft, "publish", fail)
        move_journal(location, tmp_path / "first.db")
    with pytest.raises(JournalError, match=r"being moved to .*first\.db.*run it again"):
        move_journal(location, tmp_path / "second.db")
    copy_journal(partial(open_reader, location), tmp_path / "second.db")
    assert can_run(tmp_path / "second.db")


def test_the_place_of_a_moved_file_can_be_used_again(tmp_path):
    fill(path := tmp_path / "j.db")
    move_journal(path, tmp_path / "new.db")
    path.unlink()
    with open_store(path) as store, closing(open_inbox(path)) as inbox:
        inbox.put("fresh")
        assert [command for _, command in store.commands()] == ["fresh"]


def test_a_moved_file_refuses_commands_without_its_inbox_too(tmp_path):
    fill(path := tmp_path / "j.db")
    move_journal(path, tmp_path / "new.db")
    beside(path, "inbox").unlink()
    with pytest.raises(JournalError, match="was moved to"):
        open_inbox(path)


def test_a_moved_journal_is_listed_as_such_and_can_be_deleted(url, tmp_path):
    def states():
        return [row["state"] for row in journals(url) if url.endswith(f"={row['name']}")]

    fill(url)
    move_journal(url, tmp_path / "new.db")
    assert states() == ["moved"]
    delete_journal(url)
    assert states() == []


@pytest.mark.parametrize("nameless", [True, False])
def test_a_backup_that_is_killed_leaves_nothing_in_the_way(tmp_path, monkeypatch, nameless):
    def back_up_and_die():
        copying.next_entry = lambda *given: os.kill(os.getpid(), signal.SIGKILL)
        back_up()

    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    elif not hasattr(os, "O_TMPFILE"):
        pytest.skip("this system has no nameless files")
    fill(path := tmp_path / "j.db")
    (folder := tmp_path / "backups").mkdir()
    back_up = partial(copy_journal, partial(open_reader, path), folder / "b.db")
    (child := processes.Process(target=back_up_and_die)).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert os.listdir(folder) == ([] if nameless else ["b.db-partial"])
    back_up()
    assert os.listdir(folder) == ["b.db"] and contents(folder / "b.db")[0] == WORK[0]


@pytest.mark.timeout(60)
def test_a_backup_holds_up_no_reader_no_other_runner_and_no_forked_child(tmp_path, monkeypatch):
    def use_both():
        open_store(other).close()
        assert contents(path) == contents(other) == WORK

    def in_mid_backup(*given, original=copying.next_entry):
        with ThreadPoolExecutor() as thread:
            thread.submit(use_both).result()
        child = processes.Process(target=use_both)
        (forker := threading.Thread(target=child.start)).start()
        forker.join(), child.join()
        assert child.exitcode == 0
        return original(*given)

    fill(path := tmp_path / "j.db"), fill(other := tmp_path / "other.db")
    monkeypatch.setattr(copying, "next_entry", in_mid_backup)
    copy_journal(partial(open_reader, path), tmp_path / "b.db")
    assert contents(tmp_path / "b.db")[1][-1].stream == "@restored"


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="only Linux has the locks that this needs")
def test_a_runner_can_come_and_go_while_a_file_with_no_wal_is_being_read(tmp_path):
    def run():
        go.wait()
        with open_store(copy, "normal") as store:
            commit(store, *(record(n, f"new-{n}", output="x" * 5000) for n in range(9, 999)))

    fill(tmp_path / "j.db")
    copy_journal(partial(open_reader, tmp_path / "j.db"), copy := tmp_path / "copy.db")
    go, before = processes.Event(), copy.read_bytes()
    (runner := processes.Process(target=run)).start()
    with open_reader(copy) as reader:
        with reader.snapshot():
            go.set()
            runner.join()
            assert ids(reader.records()) == ["a"]
        assert (runner.exitcode, copy.read_bytes()) == (0, before)
        assert len(ids(reader.records())) == 991
    open_store(copy).close()
    assert copy.stat().st_size > 5000 * 990
