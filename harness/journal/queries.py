"""The text of each query that a `Reader` makes."""

from typing import ClassVar

import attrs


@attrs.frozen(kw_only=True)
class Queries:
    """One store's SQL. Each query selects these columns, and takes the parameters named here."""

    RECORD: ClassVar = "seq, id, record"
    EVENT: ClassVar = "seq, at_ms, task, kind, detail, previous, stream"
    SIGNAL: ClassVar = "seq, task, name, key, value, pending"
    FILTERS: ClassVar = "/* filters */"

    record: str
    """id"""
    records_by_id: str
    """A JSON list of ids"""
    unfinished_among: str
    """A JSON list of ids. Gives `id`."""
    records: str
    """A `seq` to stay under, name or null, since, until, limit. `FILTERS` stands for more tests."""
    records_between: str
    """Two ids that are themselves left out, limit"""
    event: str
    """seq"""
    events: str
    """A `seq` to start after, limit"""
    entries: str
    """stream, a `seq` to start after, limit"""
    last_events: str
    """limit"""
    last_entries: str
    """stream, limit"""
    last_entry_of_each: str
    """A JSON list of streams"""
    old_entries: str
    """The first stream, the stream past the last, a time to stay under, limit. Gives `seq`."""
    signals: str
    pending_signals: str
    signals_to: str
    """task"""
    signalled: str
    """task, key. Gives any row."""


_RECORDS = f"SELECT {Queries.RECORD} FROM tasks"
_EVENTS = f"SELECT {Queries.EVENT} FROM events"
_SIGNALS = f"SELECT {Queries.SIGNAL} FROM signals"
SQLITE = Queries(
    record=f"{_RECORDS} WHERE id = ?",
    records_by_id=f"{_RECORDS} WHERE id IN (SELECT value FROM json_each(?))",
    unfinished_among="""SELECT id FROM tasks
        WHERE id IN (SELECT value FROM json_each(?)) AND +status = 'unfinished'""",
    records=f"""{_RECORDS} WHERE seq < ? AND name = coalesce(?, name)
        AND created_ms >= ? AND created_ms < ? {Queries.FILTERS} ORDER BY seq DESC LIMIT ?""",
    records_between=f"{_RECORDS} WHERE id > ? AND id < ? ORDER BY id LIMIT ?",
    event=f"{_EVENTS} WHERE seq = ?",
    events=f"{_EVENTS} WHERE seq > ? ORDER BY seq LIMIT ?",
    entries=f"{_EVENTS} WHERE stream = ? AND seq > ? ORDER BY seq LIMIT ?",
    last_events=f"{_EVENTS} ORDER BY seq DESC LIMIT ?",
    last_entries=f"{_EVENTS} WHERE stream = ? ORDER BY seq DESC LIMIT ?",
    last_entry_of_each=f"""{_EVENTS} WHERE seq IN (
        SELECT (SELECT max(seq) FROM events WHERE stream = value) FROM json_each(?))""",
    old_entries="SELECT seq FROM events WHERE stream >= ? AND stream < ? AND at_ms < ? LIMIT ?",
    signals=f"{_SIGNALS} ORDER BY seq",
    pending_signals=f"{_SIGNALS} WHERE pending ORDER BY seq",
    signals_to=f"{_SIGNALS} WHERE task = ? ORDER BY seq",
    signalled="SELECT 1 FROM signals WHERE task = ? AND key = ?",
)
