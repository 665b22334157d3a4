"""Makes a database's tables, and migrates them and each journal's records."""

from importlib.resources import files

import msgspec

from harness import JournalError
from harness.journal import FORMAT, Queries, check_format, upgraded_rows
from harness_ext.postgres.address import Place
from harness_ext.postgres.connection import Connection
from harness_ext.postgres.database import Database

_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'harness'"
SEQ_BITS = 43
"""Each partition gives out `seq` from a range of this size."""
# Looking first spares an id, and doesn't wait for an owner that has the row locked.
_CREATE_IN_FORMAT_1 = """INSERT INTO harness.journals (name) SELECT {0}
    WHERE NOT EXISTS (SELECT FROM harness.journals WHERE name = {0}) ON CONFLICT DO NOTHING"""
_CREATE = f"""WITH first AS (
    INSERT INTO harness.journals (name, parts, format) SELECT {{0}}, {{1}}, {{2}}
    WHERE NOT EXISTS (SELECT FROM harness.journals WHERE name = {{0}}) ON CONFLICT DO NOTHING
    RETURNING id
) INSERT INTO harness.journals (whole, part, parts, format, seq_floor)
SELECT id, part, {{1}}, {{2}}, part::bigint << {SEQ_BITS}
FROM first, generate_series(1, {{1}} - 1) part;
SELECT parts FROM harness.journals WHERE name = {{0}}"""
_PAGE = f"""SELECT {Queries.RECORD} FROM harness.tasks WHERE journal = {{0}} AND seq > {{1}}
    ORDER BY seq LIMIT 200"""
_REWRITE = """UPDATE harness.tasks SET record = new ->> 1, dormant_until_ms = (new ->> 2)::bigint
    FROM json_array_elements($2::json) new WHERE journal = $1 AND seq = (new ->> 0)::bigint"""
_MIGRATION_SECONDS_MAX = 3600
_REWRITE_BYTES_MAX = 32 * 2**20


def format_of(database: Database, connection: Connection) -> int:
    """The format of the tables, or 0 if there are none. An unknown one is refused."""
    if database.format != FORMAT and ("format",) in connection.rows(_TABLES):
        [(found,)] = connection.rows("SELECT max(number) FROM harness.format")
        database.format = check_format(database.server.name, found)
    return database.format


def prepare(database: Database, *, migrate: bool) -> None:
    """Make the tables if there are none. Only a runner may `migrate` those of an older format."""

    def is_ready(connection: Connection) -> bool:
        return format_of(database, connection) >= (FORMAT if migrate else 1)

    def take_steps(connection: Connection) -> None:
        if is_ready(connection):
            return
        with connection.writing():
            # Workers that start together all get here. All else queues behind an ALTER TABLE
            # that waits for a long read, so that gives up soon and is tried again.
            connection.rows("SELECT pg_advisory_xact_lock(hashtext('harness'))")
            connection.rows("SET LOCAL lock_timeout = '500ms'")
            if not is_ready(connection):
                connection.silence_seconds = _MIGRATION_SECONDS_MAX  # It indexes all the rows.
                connection.rows("SET LOCAL statement_timeout = 0")
                if not (found := database.format):
                    _make_room(connection, database.server.name)
                steps = [f"format-{step}.sql" for step in range(found + 1, FORMAT + 1)]
                for script in (*steps, "functions.sql", "rounds.sql", "limits.sql", "fetch.sql"):
                    connection.execute(files(__package__).joinpath(script).read_bytes())

    if database.format != FORMAT:
        database.run(take_steps)


def create_journal(database: Database, place: Place) -> int:
    """Make a journal unless it exists, and give its count of partitions. The URL must agree."""
    name, count = database.server.name_of(place.journal), place.count or 1
    if database.run(lambda connection: format_of(database, connection)) == 1:
        if count > 1:
            raise JournalError(f"{name} can't have partitions yet: start a worker of this release")
        database.write(_CREATE_IN_FORMAT_1, place.journal)
        return 1
    # A worker of format 1 may still run a journal that has one partition and no work.
    while not (found := database.write(_CREATE, place.journal, count, FORMAT if count > 1 else 1)):
        pass  # It was deleted just then.
    place.check_count(name, found[0][0])
    return int(found[0][0])


def _make_room(connection: Connection, name: str) -> None:
    if connection.rows("SHOW server_encoding") != [("UTF8",)]:
        raise JournalError(f"{name} can't hold all text: use a UTF8 database")
    if connection.rows(_TABLES):
        raise JournalError(
            f"the schema `harness` in {name} is another program's: use a new database"
        )
    # IF NOT EXISTS would ask for a right that a role which was given the schema doesn't need.
    if not connection.rows("SELECT FROM pg_namespace WHERE nspname = 'harness'"):
        connection.rows("CREATE SCHEMA harness")


def migrate_journal(
    connection: Connection, name: str, id: int, epoch: int, lost: JournalError
) -> None:
    """Rewrite a journal's records in one transaction, or raise `lost` if it has another owner."""
    mine = "WHERE id = {0} AND epoch = {1}"
    with connection.writing():
        if not (found := connection.rows(f"SELECT format FROM harness.journals {mine}", id, epoch)):
            raise lost
        if (format := check_format(name, found[0][0])) == FORMAT:
            return  # An earlier try got through.
        after = 0
        while rows := connection.rows(_PAGE, id, after):
            changed, after = upgraded_rows(name, format, rows), rows[-1][0]
            large = sum(len(record) for _, record, _ in changed) > _REWRITE_BYTES_MAX
            for part in [[row] for row in changed] if large else filter(None, [changed]):
                connection.execute(_REWRITE, (id, msgspec.json.encode(part).decode()))
        # Last, so that the row isn't locked meanwhile and its lease is renewed.
        done = f"UPDATE harness.journals SET format = {FORMAT} {mine} RETURNING true"
        if not connection.rows(done, id, epoch):
            raise lost
