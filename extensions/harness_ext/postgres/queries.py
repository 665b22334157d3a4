"""The queries of a `Reader`, for the journal `{0}`.

An index entry is too short for some ids, so the indexes hold an id's head and its hash. Each test
of an id is therefore made on those too.
"""

import functools

from harness.journal import Queries

RECORD = "harness.record(journal, seq, record)"
_BYTES = "harness.bytes(journal, seq, record)"
_RECORDS = f"SELECT seq, id, {RECORD} FROM harness.tasks WHERE journal = {{0}}"
_EVENTS = f"SELECT {Queries.EVENT} FROM harness.events WHERE journal = {{0}}"
_SIGNALS = f"SELECT {Queries.SIGNAL} FROM harness.signals WHERE journal = {{0}}"
_RECORD_OUTLINES = f"""SELECT seq, id, {_BYTES}, status = 'unfinished', 0, NULL
    FROM harness.tasks WHERE journal = {{0}}"""
_EVENT_OUTLINES = f"SELECT {Queries.EVENT_OUTLINE} FROM harness.events WHERE journal = {{0}}"
_SIGNAL_OUTLINES = f"SELECT {Queries.SIGNAL_OUTLINE} FROM harness.signals WHERE journal = {{0}}"
_TO_TASK = "task = {1} AND harness.head(task) = harness.head({1})"


def _is(column: str, value: str) -> str:
    return (
        f"{column} = {value} AND harness.head({column}) = harness.head({value}) "
        f"AND hashtext({column}) = hashtext({value})"
    )


def _near(column: str, low: int = 1, high: int = 2) -> str:
    return f"harness.head({column}) BETWEEN harness.head({{{low}}}) AND harness.head({{{high}}})"


_ENTRIES = f"{_EVENTS} AND {_is('stream', '{1}')}"

POSTGRES = Queries(
    record=f"{_RECORDS} AND {_is('id', '{1}')}",
    # OFFSET keeps it one look-up for each id, and not a join over the whole journal.
    records_by_id=f"""SELECT found.* FROM json_array_elements_text({{1}}) given,
        LATERAL ({_RECORDS} AND {_is("id", "given")} OFFSET 0) found""",
    unfinished_among=f"""SELECT given FROM json_array_elements_text({{1}}) given, LATERAL (
        SELECT status FROM harness.tasks WHERE journal = {{0}} AND {_is("id", "given")} OFFSET 0
    ) found WHERE status = 'unfinished'""",
    records=f"""{_RECORDS} AND seq < {{1}} AND ({{2}}::text IS NULL OR name = {{2}})
        AND created_ms >= {{3}} AND created_ms < {{4}} {Queries.FILTERS}
        ORDER BY seq DESC LIMIT {{5}}""",
    records_between=f"""{_RECORDS} AND id > {{1}} AND id < {{2}} AND {_near("id")}
        ORDER BY harness.head(id), id LIMIT {{3}}""",
    event=_EVENTS + " AND seq = {1}",
    events=_EVENTS + " AND seq > {1} ORDER BY seq LIMIT {2}",
    entries=_ENTRIES + " AND seq > {2} ORDER BY seq LIMIT {3}",
    last_events=_EVENTS + " ORDER BY seq DESC LIMIT {1}",
    last_entries=_ENTRIES + " ORDER BY seq DESC LIMIT {2}",
    last_entry_of_each=f"""SELECT found.* FROM json_array_elements_text({{1}}) given,
        LATERAL ({_EVENTS} AND {_is("stream", "given")} ORDER BY seq DESC LIMIT 1) found""",
    signals=f"{_SIGNALS} ORDER BY seq",
    pending_signals=f"{_SIGNALS} AND pending ORDER BY seq",
    signals_to=f"{_SIGNALS} AND {_TO_TASK} ORDER BY seq",
    signalled=f"""SELECT 1 FROM harness.signals WHERE journal = {{0}} AND {_TO_TASK}
        AND key = {{2}} AND hashtext(key) = hashtext({{2}})""",
    signals_between=_SIGNALS + " AND seq BETWEEN {1} AND {2} ORDER BY seq",
    unfinished_between=f"""SELECT id FROM harness.tasks WHERE journal = {{0}} AND id > {{1}}
        AND id < {{2}} AND {_near("id")} AND status || '' = 'unfinished'""",
    dormant_name="""SELECT name FROM harness.tasks WHERE journal = {0}
        AND dormant_until_ms IS NOT NULL AND name > {1} ORDER BY name LIMIT 1""",
    dormant="""SELECT dormant_until_ms, seq, id FROM harness.tasks WHERE journal = {0}
        AND name = {1} AND dormant_until_ms IS NOT NULL AND (dormant_until_ms, seq) > ({2}, {3})
        ORDER BY dormant_until_ms, seq LIMIT {4}""",
    awake="AND dormant_until_ms IS NULL",
    outline_records=f"""{_RECORD_OUTLINES} AND seq < {{1}} {Queries.FILTERS}
        ORDER BY seq DESC LIMIT {{2}}""",
    outline_by_id=f"""SELECT found.* FROM json_array_elements_text({{1}}) given,
        LATERAL ({_RECORD_OUTLINES} AND {_is("id", "given")} OFFSET 0) found""",
    outline_down=f"""{_RECORD_OUTLINES} AND id > {{1}} AND id < {{2}} AND {_near("id")}
        ORDER BY harness.head(id), id LIMIT {{3}}""",
    outline_up=f"""{_RECORD_OUTLINES} AND id < {{1}} AND id > {{2}} AND {_near("id", 2, 1)}
        ORDER BY harness.head(id) DESC, id DESC LIMIT {{3}}""",
    outline_events=_EVENT_OUTLINES + " AND seq > {1} ORDER BY seq LIMIT {2}",
    outline_entries=f"""{_EVENT_OUTLINES} AND seq > {{1}} AND {_is("stream", "{2}")}
        ORDER BY seq LIMIT {{3}}""",
    outline_signals=_SIGNAL_OUTLINES + " AND seq > {1} ORDER BY seq LIMIT {2}",
    outline_signals_within=f"""{_SIGNAL_OUTLINES} AND {_TO_TASK} UNION ALL {_SIGNAL_OUTLINES}
        AND task > {{2}} AND task < {{3}} AND {_near("task", 2, 3)} LIMIT {{4}}""",
)


# The queries that say which partition to look in, by the id that they are about.
_ABOUT = {
    POSTGRES.record: "{1}",
    POSTGRES.records_by_id: "given",
    POSTGRES.unfinished_among: "given",
    POSTGRES.records_between: "{1}",
    POSTGRES.signals_to: "{1}",
    POSTGRES.signalled: "{1}",
    POSTGRES.unfinished_between: "{1}",
}


def in_format_1(sql: str) -> str:
    """A query, for tables that keep no value apart, and no signal's time."""
    sql = sql.replace("sent_ms", "0")
    return sql.replace(RECORD, "record").replace(_BYTES, "octet_length(record)")


@functools.lru_cache(100)
def in_all_partitions(sql: str) -> str:
    """A query, for the ids `{0}` of a journal's partitions. Its rows come from each in turn."""
    if sql in _ABOUT:
        return sql.replace("{0}", f"harness.home({{0}}, harness.slot({_ABOUT[sql]}))")
    one = sql.replace("{0}", "part_id")
    return f"""SELECT rows.* FROM unnest({{0}}::bigint[]) part_id,
        LATERAL (SELECT * FROM ({one}) one OFFSET 0) rows"""
