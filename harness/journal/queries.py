"""The text of each query that a `Reader` makes."""

from typing import ClassVar

import attrs


@attrs.frozen(kw_only=True)
class Queries:
    """One store's SQL. Each query selects these columns, and takes the parameters named here."""

    RECORD: ClassVar = "seq, id, record"
    EVENT: ClassVar = "seq, at_ms, task, kind, detail, previous, stream"
    SIGNAL: ClassVar = "seq, task, name, key, value, pending, sent_ms"
    EVENT_OUTLINE: ClassVar = "seq, task, octet_length(detail), false, at_ms, stream"
    SIGNAL_OUTLINE: ClassVar = "seq, task, octet_length(value), pending, 0, key"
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
    signals: str
    pending_signals: str
    signals_to: str
    """task"""
    signalled: str
    """task, key. Gives any row."""
    signals_between: str
    """The first `seq`, the last"""
    unfinished_between: str
    """Two ids that are themselves left out. Gives `id`."""
    dormant_name: str
    """A name to start after. Gives the next `name` of a row with a `dormant_until_ms`."""
    dormant: str
    """name, a `dormant_until_ms` and a `seq` to start after, limit. Gives those two and `id`."""
    awake: str
    """The test for `FILTERS` that leaves out dormant rows."""
    awake_or_not: str = ""
    """What a test of `status` needs beside it otherwise, for its index to give rows by `seq`."""
    outline_records: str
    """A `seq` to stay under, limit. `FILTERS` stands for more tests."""
    outline_by_id: str
    """A JSON list of ids"""
    outline_down: str
    """An id to start after, one to stay under, limit"""
    outline_up: str
    """An id to start under, one to stay over, limit"""
    outline_events: str
    """A `seq` to start after, limit"""
    outline_entries: str
    """A `seq` to start after, stream, limit"""
    outline_signals: str
    """A `seq` to start after, limit"""
    outline_signals_within: str
    """A task, two more that are themselves left out, limit"""


_LARGE = "FROM large_values WHERE large_values.seq = tasks.seq"
# Such a record ends in `"apart":{"input":null}}`, and of two equal keys the later one holds.
_WITH_LARGE = f"""substr(record, 1, length(record) - 2)
    || (SELECT group_concat(',' || json_quote(field) || ':' || value, '') {_LARGE}) || '}}}}'"""
_RECORDS = f"SELECT seq, id, iif(EXISTS (SELECT 1 {_LARGE}), {_WITH_LARGE}, record) FROM tasks"
_NO_LARGE_VALUES = "WITH large_values (seq, field, value) AS (SELECT 0, '', '' WHERE false) "
_EVENTS = f"SELECT {Queries.EVENT} FROM events"
_SIGNALS = f"SELECT {Queries.SIGNAL} FROM signals"
_RECORD_OUTLINES = f"""SELECT seq, id,
    octet_length(record) + (SELECT coalesce(sum(octet_length(value)), 0) {_LARGE}),
    status = 'unfinished', 0, NULL FROM tasks"""
_EVENT_OUTLINES = f"SELECT {Queries.EVENT_OUTLINE} FROM events"
_SIGNAL_OUTLINES = f"SELECT {Queries.SIGNAL_OUTLINE} FROM signals"
_DORMANT = "SELECT dormant_until_ms, seq, id FROM tasks WHERE name = ?1"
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
    signals=f"{_SIGNALS} ORDER BY seq",
    pending_signals=f"{_SIGNALS} WHERE pending ORDER BY seq",
    signals_to=f"{_SIGNALS} WHERE task = ? ORDER BY seq",
    signalled="SELECT 1 FROM signals WHERE task = ? AND key = ?",
    signals_between=f"{_SIGNALS} WHERE seq BETWEEN ? AND ? ORDER BY seq",
    unfinished_between="SELECT id FROM tasks WHERE id > ? AND id < ? AND status = 'unfinished'",
    dormant_name="""SELECT name FROM tasks WHERE dormant_until_ms IS NOT NULL AND name > ?
        ORDER BY name LIMIT 1""",
    # SQLite wouldn't seek to the `seq` in a comparison of pairs.
    dormant=f"""{_DORMANT} AND dormant_until_ms = ?2 AND seq > ?3
        UNION ALL {_DORMANT} AND dormant_until_ms > ?2 ORDER BY 1, 2 LIMIT ?4""",
    awake="AND (dormant_until_ms IS NULL) = 1",
    awake_or_not="AND (dormant_until_ms IS NULL) IN (0, 1)",
    outline_records=f"{_RECORD_OUTLINES} WHERE seq < ? {Queries.FILTERS} ORDER BY seq DESC LIMIT ?",
    outline_by_id=f"{_RECORD_OUTLINES} WHERE id IN (SELECT value FROM json_each(?))",
    outline_down=f"{_RECORD_OUTLINES} WHERE id > ? AND id < ? ORDER BY id LIMIT ?",
    outline_up=f"{_RECORD_OUTLINES} WHERE id < ? AND id > ? ORDER BY id DESC LIMIT ?",
    outline_events=f"{_EVENT_OUTLINES} WHERE seq > ? ORDER BY seq LIMIT ?",
    outline_entries=f"{_EVENT_OUTLINES} WHERE seq > ? AND stream = ? ORDER BY seq LIMIT ?",
    outline_signals=f"{_SIGNAL_OUTLINES} WHERE seq > ? ORDER BY seq LIMIT ?",
    outline_signals_within=f"""{_SIGNAL_OUTLINES}
        WHERE task = ? OR (task > ? AND task < ?) LIMIT ?""",
)


def in_format_1(sql: str) -> str:
    """One of `SQLITE`, for tables that keep no value apart, and no signal's time."""
    return _NO_LARGE_VALUES + sql if "large_values" in sql else sql.replace("sent_ms", "0")
