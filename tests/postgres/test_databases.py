"""URLs, and the databases that they name."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import quote

import msgspec
import psycopg
import pytest
from msgspec import Raw

from harness import JournalBusy, JournalError
from harness.journal import Batch, Event, Queued, Record, open_inbox, open_reader, open_store
from harness.journal.outlines import Outlines
from harness_ext.postgres import delete_journal, journals
from harness_ext.postgres.memory import Memory
from tests.journal_stores.test_conformance import commit, ended, record
from tests.postgres.server import PASSWORD, execute


def fill(store, *ids):
    numbered = list(enumerate(ids, 1))
    records = {id: Record(seq, id, "tool", "work", Raw(b"{}"), 0) for seq, id in numbered}
    events = [Event(seq, 0, id, "entry", "1", 0, id) for seq, id in numbered]
    signals = [Queued(seq, id, "Go", id, "{}") for seq, id in numbered]
    store.stage(Batch(records, events=events, signals=signals))
    store.commit()


def test_journals_of_one_database_are_apart_whatever_their_names(database):
    names = ["a", "A", "a b+c&d=e?", "ann@example.com", "'; DROP SCHEMA harness; --", "🫖" * 256]
    with ExitStack() as stack:
        stores = [stack.enter_context(open_store(f"{database}?journal={quote(n)}")) for n in names]
        for n, store in enumerate(stores):
            fill(store, "same", f"only-{n}")
        stores[0].stage(Batch(forgotten=["same"], erased=[1], consumed=[2]))
        stores[0].commit()
        for n, store in list(enumerate(stores))[1:]:
            assert [each.id for each in store.records()] == [f"only-{n}", "same"]
            assert len(store.events()) == len(store.signals()) == 2
    assert [journal["name"] for journal in journals(database)] == sorted(names)


def test_a_url_that_names_no_journal_means_the_default_one(database):
    assert journals(database) == []
    with open_store(database.replace("postgresql:", "postgres:")) as store:
        fill(store, "a")
        [listed] = journals(database)
    assert (listed["name"], listed["state"], listed["unfinished"]) == ("default", "running", 1)
    assert listed["owner"] and journals(database)[0]["owner"] is None


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ("harness:{pw}@{pw}@{host}/postgres", "percent-encode"),
        ("harness:{pw}/{pw}@{host}/postgres", "percent-encode"),
        ("harness:{pw}?{pw}@{host}/postgres?journal=a", "percent-encode"),
        ("harness:{pw}", "percent-encode"),
        ("harness:{pw}%zz@{host}/postgres", "percent-encode"),
        ("harness:{pw}@{host}/postgres?jurnal=a", "names of any other options"),
        ("harness:{pw}@{host}/postgres?journal=a%00", "percent-encode"),
        ("harness:{pw}@{host}/postgres?journal=", "needs a name"),
        ("harness:{pw}@{host}/postgres?journal=" + "n" * 257, "1 to 256"),
        ("harness:{pw}@{host}/postgres?lease=soon", "`lease=` in the URL must be a number"),
        ("harness:{pw}@{host}/postgres?connections=0", "`connections=`"),
        ("harness:{pw}@{host}/nowhere", '"nowhere" does not exist'),
        ("harness:{pw}@{host}%2Fnothing/postgres", "Is the server running"),
        ("stranger:{pw}@{host}/postgres", "password authentication failed"),
        ("stranger@{host}/postgres?password={pw}", "password authentication failed"),
    ],
)
def test_a_wrong_url_is_explained_in_one_line_without_its_password(server, written, complaint):
    url = "postgresql://" + written.format(pw=PASSWORD, host=quote(str(server.folder), ""))
    for opener in (open_store, open_reader, open_inbox, journals):
        with pytest.raises(JournalError, match=complaint) as raised:
            opener(url)
        assert "\n" not in str(raised.value)
        assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_runners_that_start_together_on_an_empty_database_all_get_going(database):
    def run(n):  # Other options give each a pool of its own, as in separate processes.
        with open_store(f"{database}?journal={n}&application_name={n}") as store:
            fill(store, "a")

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(run, range(6)))
    assert len(journals(database)) == 6


def test_a_database_that_is_not_ours_to_use_is_refused_untouched(server, database):
    execute(database, "CREATE SCHEMA harness; CREATE TABLE harness.horses ()")
    with pytest.raises(JournalError, match="another program's"):
        open_store(database)
    execute(database, "CREATE TABLE harness.format AS SELECT 99 AS number")
    with pytest.raises(JournalError, match=r"format 99.*upgrade"):
        open_store(database)
    assert len(execute(database, "SELECT 1 FROM pg_tables WHERE schemaname = 'harness'")) == 2
    with pytest.raises(JournalError, match="UTF8"):
        open_store(server.create_database("ENCODING LATIN1 TEMPLATE template0"))


def test_a_role_needs_only_a_schema_to_run_and_only_select_to_read(database):
    execute(
        database,
        f"""CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'; CREATE SCHEMA harness AUTHORIZATION app;
        CREATE ROLE auditor LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data""",
    )
    with open_store(database.replace("//harness:", "//app:")) as store:
        fill(store, "a")
    with open_reader(database.replace("//harness:", "//auditor:")) as reader:
        assert reader.record("a")
    with pytest.raises(JournalError, match="permission denied"):
        open_store(database.replace("//harness:", "//auditor:"))


def test_every_table_can_be_changed_under_a_publication_of_them_all(database):
    execute(database, "CREATE PUBLICATION changes FOR ALL TABLES")
    open_store(database).close()
    tables = execute(database, "SELECT tablename FROM pg_publication_tables")
    assert ("limit_holds",) in tables
    for (table,) in tables:
        execute(database, f"DELETE FROM harness.{table}")  # Refused if its rows have no identity.


@pytest.mark.parametrize(("sync", "setting"), [("full", "on"), ("normal", "off")])
def test_sync_decides_how_durable_a_commit_is_whatever_the_servers_default(database, sync, setting):
    execute(database, f"ALTER DATABASE {database.rpartition('/')[2]} SET synchronous_commit = off")
    with open_store(database, sync) as store:
        column = "synced text DEFAULT current_setting('synchronous_commit')"
        execute(database, f"ALTER TABLE harness.events ADD {column}")
        fill(store, "a")
    assert execute(database, "SELECT synced FROM harness.events") == [(setting,)]


def test_an_ended_record_can_be_reopened_under_another_name(url):
    with open_store(url) as store:
        commit(store, ended(record(1, "a", "first"), "failed"))
        commit(store, updated=[second := record(1, "a", "second")])
        assert list(store.records(status="unfinished", name="second")) == [second]


def test_a_journal_is_deleted_whole_unless_it_is_open(database):
    for name in ("old", "kept"):
        with open_store(f"{database}?journal={name}") as store:
            fill(store, name)
            with closing(open_inbox(f"{database}?journal={name}")) as inbox:
                inbox.put("command")
            with pytest.raises(JournalBusy):
                delete_journal(f"{database}?journal={name}")
    with pytest.raises(JournalError, match="name the journal"):
        delete_journal(database)
    delete_journal(f"{database}?journal=old")
    for table in ("journals", "tasks", "events", "signals", "commands"):
        assert execute(database, f"SELECT count(*) FROM harness.{table}") == [(1,)]
    assert journals(database)[0]["name"] == "kept"


@pytest.mark.parametrize("analysed", ["never", "while it was short", "lately"])
def test_a_look_up_reads_a_few_pages_however_long_the_journal_is(database, analysed):
    with open_store(database) as store:
        if analysed == "while it was short":
            for n in range(20):
                with open_store(f"{database}?journal={n}") as other:
                    fill(other, "a", "b")
            execute(database, "ANALYZE")
        fill(store, *(f"{n}/child" for n in range(10_000)))
        if analysed == "lately":
            execute(database, "ANALYZE")
        pages = []

        def explain(sql, parameters):
            sql = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {sql}"
            plan = store._database.read(sql, store.id, *parameters)[0][0][0]["Plan"]
            pages.append(plan["Shared Hit Blocks"] + plan["Shared Read Blocks"])
            return []

        store._query, store._memory = explain, Memory()
        store.record("77/child")
        list(store.below("77"))
        store.events(stream="77/child")
        store.latest(stream="77/child")
        store.latest()
        store.events(limit=5)
        store.records_by_id(["77/child", "nobody"])
        store.signals_to("77/child")
        store.signals_between(1, 2)
        store.signalled("77/child", "77/child")
        list(store.records(roots=True))
        list(store.records(status="failed"))
        outlines = Outlines(store)
        list(outlines.below("77"))
        list(outlines.from_below("77"))
        list(outlines.entries("77/child"))
        outlines.by_id(["77/child", "nobody"])
        outlines.some_signals_within("77")
        store.unfinished_below("77")
    assert len(pages) == 18 and max(pages) < 15, pages


def test_long_texts_of_any_script_are_stored_as_they_are(url):
    texts = ["é" * 20_000 + '"\\', "@1 5", "🙂" * 30_000]
    with open_store(url) as store, closing(open_inbox(url)) as inbox:
        inbox.put(*texts)
        assert [text for _, text in inbox.pending()] == texts
        values = [msgspec.json.encode(text) for text in texts]
        records = [Record(n, str(n), "tool", "t", Raw(v), 0) for n, v in enumerate(values, 1)]
        signals = [Queued(n, "1", "S", None, v.decode()) for n, v in enumerate(values, 4)]
        store.stage(Batch({record.id: record for record in records}, signals=signals))
        store.commit()
        assert ([*store.records()][::-1], store.signals()) == (records, signals)


@pytest.mark.parametrize("loss", ["commits = commits - 1", "epoch = 0, claimed = 0"])
def test_a_command_is_kept_if_the_server_has_lost_the_commit_that_applied_it(database, loss):
    with open_store(database) as store, closing(open_inbox(database)) as inbox:
        inbox.put("first", "second")
        [(first, _), (second, _)] = inbox.pending()
        fill(store, "applied")
        store.drop_commands([first])
        execute(database, f"UPDATE harness.journals SET {loss}")
        store.drop_commands([second])
        assert inbox.pending() == [(second, "second")]


def test_a_command_to_a_journal_that_is_due_locks_no_row_and_still_notifies(database):
    with closing(open_inbox(database)) as inbox, psycopg.connect(database) as other:
        inbox.put("first")
        other.execute("LISTEN harness; COMMIT; BEGIN; SELECT FROM harness.journals FOR UPDATE")
        inbox.put("second", seconds=1)
        other.rollback()
        assert [note.payload for note in other.notifies(timeout=30, stop_after=2)] == ["", "1"]
