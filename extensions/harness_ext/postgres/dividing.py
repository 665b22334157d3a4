"""Raises a journal's count of partitions, by moving rows in one transaction.

The new count is a multiple of the old, so a partition takes all its rows from one other. They keep
their `seq`, and with it their order and every cursor.
"""

from collections.abc import Iterator

import msgspec

from harness import JournalError
from harness.extend import escape
from harness.journal import FORMAT, REPLIES, RESTORED, partitions, read_records
from harness_ext.postgres.connection import Connection
from harness_ext.postgres.inbox import route
from harness_ext.postgres.queries import RECORD
from harness_ext.postgres.schema import SEQ_BITS

SECONDS_MAX = 3600
_OURS = "journal = ANY ({0}::bigint[])"
_ADD = """INSERT INTO harness.journals (whole, part, format)
    SELECT id, number, format FROM harness.journals, generate_series(parts, {1} - 1) number
    WHERE id = {0};
    SELECT array_agg(id ORDER BY part)::text FROM harness.parts_of({0})"""
_RENUMBER = f"""UPDATE harness.journals SET parts = cardinality({{0}}::bigint[]), due_at = now(),
    seq_floor = (1 + part + (SELECT max(greatest(seq_floor, (
        SELECT max(seq) FROM harness.events WHERE journal = j.id
    ))) >> {SEQ_BITS} FROM harness.journals j WHERE id = ANY ({{0}}::bigint[]))) << {SEQ_BITS}
    WHERE id = ANY ({{0}}::bigint[])"""
_MOVE = f"""UPDATE harness.TABLE SET journal = harness.home({{0}}, harness.slot(ID))
    WHERE {_OURS} AND journal != harness.home({{0}}, harness.slot(ID)) """
# The rest of the entries go by their streams or by what they say.
_TAGGED = f"stream ~ '^{REPLIES}.*-[0-9a-f]{{{{7}}}}$'"
_BY_TASK = f"AND task != '' AND (stream IS NULL OR NOT (stream ~ '^chat(/|s$|s/)' OR {_TAGGED}))"
_STREAMS = f"""SELECT DISTINCT stream FROM harness.events
    WHERE {_OURS} AND stream IS NOT NULL AND (starts_with(stream, 'chat/')
        OR (task = '' AND NOT starts_with(stream, '@')))"""
_MOVE_STREAMS = f"""UPDATE harness.events e SET journal = harness.home({{0}}, slot::integer)
    FROM json_each_text({{1}}) given (name, slot)
    WHERE {_OURS} AND stream = name AND harness.head(stream) = harness.head(name)
        AND hashtext(stream) = hashtext(name) AND (task = '' OR starts_with(name, 'chat/'))
        AND journal != harness.home({{0}}, slot::integer)"""
_MOVE_REPLIES = f"""UPDATE harness.events
    SET journal = harness.home({{0}}, ('x' || right(stream, 7))::bit(28)::integer)
    WHERE {_OURS} AND {_TAGGED}"""
_ENTRIES = f"""SELECT journal, seq, detail FROM harness.events
    WHERE {_OURS} AND stream = {{1}} AND harness.head(stream) = {{1}}"""
_MOVE_ENTRIES = """UPDATE harness.events SET journal = harness.home({0}, (given ->> 2)::integer)
    FROM json_array_elements({1}) given
    WHERE journal = (given ->> 0)::bigint AND seq = (given ->> 1)::bigint"""
# What each half needs: a restore, erasures under way, tools' descriptions, and the replies that
# keep a command which is sent again from being applied again.
_SHARE = f"""INSERT INTO harness.events
    SELECT new, seq, at_ms, task, kind, detail, previous, stream
    FROM unnest({{0}}::bigint[]) WITH ORDINALITY parts (new, number) JOIN harness.events
        ON journal = ({{0}}::bigint[])[(number - 1) % {{1}} + 1] AND journal != new
    WHERE stream IN ('{RESTORED}', '@erasing', '@loops') OR starts_with(stream, 'chats/')
        OR (starts_with(stream, '{REPLIES}') AND NOT {_TAGGED} AND task = ''
            AND at_ms > extract(epoch FROM now() - interval '1 hour') * 1000)
    ON CONFLICT DO NOTHING"""
_TAKE_COMMANDS = f"""WITH taken AS (DELETE FROM harness.commands WHERE {_OURS} RETURNING *)
    SELECT command FROM taken ORDER BY number"""
_DROP_APPLIED = f"""DELETE FROM harness.commands c WHERE {_OURS} AND EXISTS (
    SELECT FROM harness.events, LATERAL (
        SELECT '{REPLIES}' || substring(command FROM '"uid":"([^"]*)"') AS name) reply
    WHERE journal = c.journal AND stream = name AND harness.head(stream) = harness.head(name)
        AND hashtext(stream) = hashtext(name))"""
_PUT_COMMANDS = """INSERT INTO harness.commands (journal, command)
    SELECT harness.home({0}, (letter ->> 0)::integer), letter ->> 1
    FROM json_array_elements({1}) WITH ORDINALITY letters (letter, n) ORDER BY n"""
_UNFINISHED = f"""SELECT seq, id, {RECORD} FROM harness.tasks WHERE journal = {{0}} AND seq > {{1}}
    AND status = 'unfinished' AND status != 'completed' ORDER BY seq LIMIT 500"""
_FORKS = """SELECT stream, detail FROM harness.events WHERE journal = {0} AND task = ''
    AND starts_with(stream, 'chat/') AND starts_with(detail, '{{"type":"forked"')"""
_AT_ONCE = 500


def divide(connection: Connection, whole: int, journal: str, before: int, count: int) -> None:
    """Spread the rows of the first `before` partitions over `count`. The caller has them all."""
    connection.silence_seconds = SECONDS_MAX
    connection.rows("SET LOCAL statement_timeout = 0")
    if before == 1:
        for first, how, second in _ties(connection, whole, journal):
            if partitions.key_of(first) != partitions.key_of(second):
                raise JournalError(
                    f"{first} {how} {second}, and with different keys they can't be put into "
                    "partitions: let it end, or delete it, and try again. Nothing was changed"
                )
    [(ids,)] = connection.rows(_ADD, whole, count)
    connection.rows(_RENUMBER, ids)
    connection.rows(_DROP_APPLIED, ids)
    for table, id, more in (
        ("tasks", "id", ""),
        ("signals", "task", ""),
        ("events", "task", _BY_TASK),
    ):
        connection.rows(_MOVE.replace("TABLE", table).replace("ID", id) + more, ids)
    _move_entries(connection, ids)
    connection.rows(_SHARE, ids, before)
    connection.rows("SELECT harness.limits_after_split({0})", whole)
    # Last, since clients wait from here on. One that was for every partition is here for each.
    connection.rows("SELECT harness.close_inbox({0})", whole)
    commands = dict.fromkeys(text for (text,) in connection.rows(_TAKE_COMMANDS, ids))
    letters = [(number, text) for number, text, _ in route(connection, journal, count, commands)]
    for start in range(0, len(letters), _AT_ONCE):
        connection.rows(_PUT_COMMANDS, ids, _json(letters[start : start + _AT_ONCE]))


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _slot_of_conversation(id: str) -> int:
    return partitions.slot_of(partitions.owner_of_conversation(id))


def _move_entries(connection: Connection, ids: str) -> None:
    connection.rows(_MOVE_REPLIES, ids)
    slots = [
        (stream, _slot_of_conversation(stream.removeprefix("chat/")))
        if stream.startswith("chat/")
        else (stream, partitions.slot_of(escape(stream)))
        for (stream,) in connection.rows(_STREAMS, ids)
        if stream != "chats" and not stream.startswith("chats/")
    ]
    for start in range(0, len(slots), _AT_ONCE):
        connection.rows(_MOVE_STREAMS, ids, _json(dict(slots[start : start + _AT_ONCE])))
    entries = [
        (journal, seq, _slot_of_conversation(msgspec.json.decode(detail)))
        for journal, seq, detail in connection.rows(_ENTRIES, ids, "chats")
    ] + [
        (journal, seq, partitions.slot_of(escape(state["name"])))
        for journal, seq, detail in connection.rows(_ENTRIES, ids, "@schedules")
        if (state := msgspec.json.decode(detail))
    ]
    connection.rows(_MOVE_ENTRIES, ids, _json(entries))


def _ties(connection: Connection, id: int, journal: str) -> Iterator[tuple[str, str, str]]:
    """The pairs that must stay together in a journal which has never had to check their keys."""
    from harness.agent import conversation_of  # Slow to import, and seldom needed.

    after = 0
    while rows := connection.rows(_UNFINISHED, id, after):
        after = rows[-1][0]
        for record in read_records(journal, FORMAT, rows):
            yield from (
                ((record.id, "waits for", it) for it in record.wait.ids) if record.wait else ()
            )
            if (conversation := conversation_of(record)) is not None:
                yield record.id, "runs in", partitions.owner_of_conversation(conversation)
    for stream, detail in connection.rows(_FORKS, id):
        source = msgspec.json.decode(detail)["source"]
        yield escape(stream.removeprefix("chat/")), "is a fork of", escape(source)
