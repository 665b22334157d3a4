"""The tables of a journal file: making them, migrating them, and writing a batch to them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import apsw
import msgspec
from msgspec.structs import astuple

from harness.journal.apart import Apart
from harness.journal.formats import FORMAT, damaged, upgraded_rows
from harness.journal.queries import Queries
from harness.journal.reader import Move, Reader
from harness.journal.sqlite_file import APPLICATION_ID
from harness.journal.store import Batch
from harness.rules.records import Record

ALL_COMMANDS = "SELECT command FROM commands ORDER BY number"
# A commit writes and checksums whole pages, and most change a few hundred bytes of each.
_PAGE_BYTES = 2048
_ROWS_AT_ONCE = 200
_SET_RECORD = "UPDATE tasks SET record = CAST(? AS TEXT)"
_MOVE = f"{_SET_RECORD} WHERE seq = ? AND dormant_until_ms IS NULL"
_WAKE = f"{_SET_RECORD}, dormant_until_ms = NULL WHERE seq = ? AND dormant_until_ms IS NOT NULL"
_TURN = f"{_SET_RECORD}, status = ?, name = ?, dormant_until_ms = ? WHERE seq = ?"

# What makes each format out of the one before. A new file takes every step.
_STEPS = {
    # `status` changes once in a row's life, so a plain checkpoint touches no index.
    1: f"""
PRAGMA application_id = {APPLICATION_ID};
CREATE TABLE tasks (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, depth INTEGER NOT NULL, name TEXT NOT NULL,
    status TEXT NOT NULL, created_ms INTEGER NOT NULL, record TEXT NOT NULL
);
CREATE INDEX tasks_not_completed ON tasks (status) WHERE status != 'completed';
CREATE INDEX tasks_roots ON tasks (seq) WHERE depth = 0;
CREATE TABLE events (
    seq INTEGER PRIMARY KEY, at_ms INTEGER NOT NULL, task TEXT NOT NULL, kind TEXT NOT NULL,
    detail TEXT NOT NULL, previous INTEGER NOT NULL, stream TEXT
);
CREATE INDEX events_streams ON events (stream) WHERE stream IS NOT NULL;
CREATE TABLE signals (
    seq INTEGER PRIMARY KEY, task TEXT NOT NULL, name TEXT NOT NULL, key TEXT,
    value TEXT NOT NULL, pending INTEGER NOT NULL
);
CREATE INDEX signals_keys ON signals (task, key);
CREATE INDEX signals_pending ON signals (seq) WHERE pending;
""",
    # `commands` has those that came with a copy, until its first runner puts them in the inbox.
    2: """
CREATE TABLE place (path TEXT, move TEXT);
INSERT INTO place VALUES (NULL, NULL);
CREATE TABLE commands (number INTEGER PRIMARY KEY, command TEXT NOT NULL);
ALTER TABLE signals ADD sent_ms INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD dormant_until_ms INTEGER;
DROP INDEX tasks_not_completed;
CREATE INDEX tasks_not_completed ON tasks (status, dormant_until_ms IS NULL)
    WHERE status != 'completed';
CREATE INDEX tasks_dormant ON tasks (name, dormant_until_ms) WHERE dormant_until_ms IS NOT NULL;
CREATE TABLE large_values (
    seq INTEGER NOT NULL, field TEXT NOT NULL, value TEXT NOT NULL, UNIQUE (seq, field)
);
CREATE TRIGGER tasks_deleted AFTER DELETE ON tasks BEGIN
    DELETE FROM large_values WHERE seq = old.seq;
END;
""",
}


def prepare_empty(connection: apsw.Connection) -> None:
    """Choose what can only be chosen ahead of a file's first table."""
    connection.pragma("page_size", _PAGE_BYTES)
    connection.pragma("auto_vacuum", "incremental")


def migrate(connection: apsw.Connection, path: Path, format: int) -> None:
    """Bring a file of any format, or of none (0), to today's. Call this inside a transaction."""
    if format == FORMAT:
        return
    for step in range(format + 1, FORMAT + 1):
        connection.execute(_STEPS[step])
    page = f"SELECT {Queries.RECORD} FROM tasks WHERE seq > ? ORDER BY seq LIMIT {_ROWS_AT_ONCE}"
    after = 0
    while rows := list(connection.execute(page, (after,))):
        changed = upgraded_rows(str(path), format, rows)
        sql = "UPDATE tasks SET record = ?2, dormant_until_ms = ?3 WHERE seq = ?1"
        connection.executemany(sql, changed)
        after = rows[-1][0]
    connection.pragma("user_version", FORMAT)


def read_move(reader: Reader) -> Move | None:
    """The last move of a file whose format is 2 or later."""
    try:
        [(stored,)] = reader.rows("SELECT move FROM place")
        return None if stored is None else msgspec.json.decode(stored, type=Move)
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise damaged(reader.name, f"the table `place` can't be read: {error}") from error


def write_move(connection: apsw.Connection, move: Move) -> None:
    """Record a move."""
    connection.execute("UPDATE place SET move = ?", (msgspec.json.encode(move).decode(),))


def write_batch(cursor: apsw.Cursor, batch: Batch, apart: Apart) -> None:
    """Make a batch's changes, inside a transaction."""
    many = cursor.executemany
    if batch.forgotten or batch.erased:
        trees = [(root, root + "/", root + "0") for root in batch.forgotten]
        many("DELETE FROM tasks WHERE id = ? OR (id > ? AND id < ?)", trees)
        many("DELETE FROM signals WHERE task = ? OR (task > ? AND task < ?)", trees)
        many("DELETE FROM events WHERE seq = ?", [(seq,) for seq in batch.erased])
    if batch.dropped:
        many("DELETE FROM tasks WHERE seq = ?", seqs := [(seq,) for seq in batch.dropped])
        many("DELETE FROM signals WHERE seq = ?", seqs)
    if batch.inserted:
        sql = "INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, CAST(? AS TEXT), ?)"
        many(sql, batch.inserted_rows(apart.encode))
    if batch.updated:
        _update(cursor, batch.updated.values(), apart.encode)
    if apart.gone:
        many("DELETE FROM large_values WHERE seq = ? AND field = ?", apart.gone)
        apart.gone.clear()
    if apart.written:
        many("INSERT OR REPLACE INTO large_values VALUES (?, ?, CAST(? AS TEXT))", apart.written)
        apart.written.clear()
    if batch.events:
        many("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", map(astuple, batch.events))
    if batch.signals:
        many("INSERT INTO signals VALUES (?, ?, ?, ?, ?, ?, ?)", map(astuple, batch.signals))
    if batch.consumed:
        many("UPDATE signals SET pending = 0 WHERE seq = ?", [(n,) for n in batch.consumed])


def _update(
    cursor: apsw.Cursor, records: Iterable[Record], encode: Callable[[Record], bytes]
) -> None:
    """To set a column is to rewrite its indexes, so a plain checkpoint sets only `record`."""
    moved, turned = [], list[tuple[Any, ...]]()
    for record in records:
        if record.ended_ms is not None:
            turned.append((encode(record), record.status, record.name, None, record.seq))
        elif (until_ms := record.wait and record.dormant_until_ms) is None and not record.round:
            moved.append((encode(record), record.seq))
        else:  # It is dormant, or has been reopened, perhaps as other work.
            turned.append((encode(record), "unfinished", record.name, until_ms, record.seq))
    if moved:
        changes = cursor.connection.total_changes
        before = changes()
        cursor.executemany(_MOVE, moved)
        if changes() - before < len(moved):
            cursor.executemany(_WAKE, moved)
    if turned:
        cursor.executemany(_TURN, turned)
