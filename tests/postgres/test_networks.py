"""Stalled connections, a failover, TLS and a pooler."""

import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest
import trio

from benchmarks.fleet import wait_for
from harness import Context, Extension, JournalError, connect
from harness.blocking import open_harness
from harness.journal import Batch, Queued, open_inbox, open_reader, open_store
from harness_ext.postgres import commits, delete_journal, journals
from tests.journal_stores.test_conformance import commit, entry, ids, record
from tests.postgres import market
from tests.postgres.fixtures import require
from tests.postgres.server import Pooler, execute, find_pooler, replicated
from tests.postgres.test_ownership import write, written
from tests.postgres.test_workers import Go, Wait, shop, state_is, wait, whose, working

pytestmark = pytest.mark.timeout(90)


def test_a_commit_on_a_stalled_connection_is_sent_again_on_another(url, relay, caplog):
    with open_store(relay.through(f"{url}&lease=1")) as store, ThreadPoolExecutor() as thread:
        relay.stalls_on = b"harness.commit"
        writing = thread.submit(write, store, 1)
        while not relay.has_stalled:
            time.sleep(0.01)
        relay.stalls_on = None
        writing.result()
        assert written(store) == ["entry"] and "no answer in 1 s" in caplog.text


def test_an_owner_whose_commits_all_stall_loses_its_lease(url, relay):
    with open_store(relay.through(f"{url}&lease=0.5")) as old, ThreadPoolExecutor() as thread:
        relay.stalls_on = b"harness.commit"
        writing = thread.submit(write, old, 1, "old")
        with open_reader(url) as reader:
            while reader.has_runner():
                time.sleep(0.05)
        with open_store(url) as new:
            relay.stalls_on = None
            with pytest.raises(JournalError, match="no longer this runner's"):
                writing.result()
            assert written(new) == []


@pytest.mark.parametrize(
    ("patience", "timeout", "error"), [(600, 0.1, TimeoutError), (0.1, 600, JournalError)]
)
def test_a_client_waits_for_the_shorter_of_its_timeout_and_patience(
    url, relay, patience, timeout, error
):
    with connect(relay.through(f"{url}&patience={patience}")) as client:
        started = client.start(whose())
        relay.stalls_on = b"harness.events"
        with pytest.raises(error, match="no answer"):
            started.result(timeout)


@pytest.mark.parametrize("does", ["call", "result", "result of a stranger's work"])
def test_a_timeout_leaves_time_to_replace_a_dead_connection(url, relay, does):
    with open_harness(url, shop) as h, connect(relay.through(f"{url}&lease=60")) as client:
        expected = h.call(whose(), id="w")
        assert client.result("w") == expected
        if "stranger" not in does:
            assert client.call(whose(), id="w") == expected
        relay.forget_connections()
        if does == "call":
            assert client.call(whose(), timeout=4) == expected
        else:
            assert client.result("w", timeout=3) == expected


def test_a_read_that_is_cut_off_in_its_snapshot_starts_again(url, relay):
    with open_store(url) as store, open_reader(relay.through(url)) as reader:
        write(store, 1)
        relay.lose_reply_to = b"harness.events"
        assert reader.poll(written) == ["entry"] and relay.lose_reply_to is None


def test_each_outage_gets_its_own_patience(url, relay):
    with open_store(url), open_reader(relay.through(f"{url}&patience=0.3")) as reader:
        relay.is_cut = True
        with pytest.raises(JournalError, match="can't reach"):
            reader.latest()
        relay.is_cut, relay.lose_reply_to = False, b"harness.events"
        assert reader.latest() == []


def test_a_reader_follows_the_name_of_a_journal_that_is_deleted_and_made_again(url):
    with open_reader(url, missing_ok=True) as reader:
        for text in ("first", "second"):
            with open_store(url) as store:
                write(store, 1, text)
            assert reader.poll(written) == [text]
            delete_journal(url)
            assert reader.poll(written) is None


def test_a_commit_in_many_parts_is_stored_whole_and_once(url, relay, monkeypatch):
    monkeypatch.setattr(commits, "PART_BYTES_MAX", 500)
    records = [record(n, str(n)) for n in range(2, 20)]
    signals = [Queued(n, "2", "Go", None, "{}") for n in range(20)]
    with open_store(relay.through(url)) as store:
        commit(store, record(1, "2"), events=[entry(1)])
        relay.lose_reply_to = b"COMMIT\0"
        changes = {"forgotten": ["2"], "signals": signals, "consumed": list(range(19))}
        commit(store, *records, events=[entry(n) for n in range(2, 20)], **changes)
        assert relay.lose_reply_to is None and store.commits > 10
        assert (list(store.records()), store.signals()) == (records[::-1], signals[19:])
        store.stage(Batch(forgotten=["2"], events=[entry(n) for n in range(30, 18, -1)]))
        with pytest.raises(JournalError, match="duplicate key"):
            store.commit()
        assert len(store.events()) == 19 and "2" in ids(store.records())


async def test_a_worker_whose_loop_is_stuck_loses_its_journal(url, caplog):
    ext, url, rivals = Extension("stuck"), f"{url}&lease=0.5", []

    @ext.tool
    async def block() -> None:
        with open_reader(url) as reader, ThreadPoolExecutor() as thread:
            while reader.has_runner():
                time.sleep(0.05)
            rivals.append(thread.submit(open_store, f"{url}&application_name=rival").result())
        rivals[0].close()

    with connect(url) as client:
        async with working(url, ext):
            assert (await wait(client.start(block()).outcome)).code == "interrupted"
    assert len(rivals) == 1 and "no longer this runner's" in caplog.text


async def test_a_worker_keeps_a_journal_that_is_busy_for_many_leases(url):
    ext, url = Extension("slow"), f"{url}&lease=0.5"

    @ext.tool
    async def slow() -> str:
        await trio.sleep(2.5)
        return "done"

    with connect(url) as client:
        async with working(url, ext):
            assert await wait(client.start(slow()).result) == "done"


def test_a_runner_and_a_client_find_the_new_primary_over_tls(server):
    with replicated() as (first, second):
        trusted = first.folder / "root.crt"

        def url_of(*servers):
            hosts = ",".join(f"127.0.0.1:{each.port}" for each in servers)
            return (
                f"postgresql://harness@{hosts}/postgres?sslmode=verify-full&sslrootcert={trusted}"
            )

        url = url_of(second, first)  # The standby comes first.
        with open_store(url) as store, closing(open_inbox(url)) as inbox:
            write(store, 1, "before")
            with open_reader(url_of(second), missing_ok=True) as replica:
                while replica.poll(written) != ["before"]:
                    time.sleep(0.02)
            with pytest.raises(JournalError, match="read-only"):
                open_store(url_of(second) + "&patience=0")
            first.stop()
            promote = second.url("postgres"), "SELECT pg_promote()"
            promotion = threading.Timer(0.2, execute, promote)
            promotion.start()
            write(store, 2, "during")
            promotion.join()
            inbox.put("after")
            assert select.select([store.doorbell], [], [], 30)[0]
            assert (written(store), store.commands()[0][1]) == (["before", "during"], "after")


def test_a_connection_that_no_longer_takes_writes_is_replaced(database):
    with open_store(database) as store:
        store._database.run(lambda each: each.execute("SET default_transaction_read_only = on"))
        write(store, 1)
        assert written(store) == ["entry"]


@pytest.fixture
def pooled(server, database):
    """The database's URL through PgBouncer, which forgets a session after each transaction."""
    require(find_pooler(), "PgBouncer")
    with Pooler(server) as pooler:
        yield pooler.url(database.rpartition("/")[2])


async def test_a_fleet_works_through_a_pooler_and_leaves_its_sessions_clean(pooled, database):
    name, url = database.rpartition("/")[2], f"{pooled}?journal=shop&lease=600"
    for setting in ("synchronous_commit = off", "default_transaction_isolation = serializable"):
        execute(database, f"ALTER DATABASE {name} SET {setting}")
    others = "SELECT pg_terminate_backend(pid, 9999) FROM pg_stat_activity WHERE datname = %s"
    execute(database, others + " AND pid != pg_backend_pid()", (name,))
    with connect(url) as client:
        order = client.start(Wait(), id="order")
        column = "synced text DEFAULT current_setting('synchronous_commit')"
        execute(database, f"ALTER TABLE harness.events ADD {column}")
        async with working(url, shop):
            await state_is(url, "waiting")
        async with working(url, shop, linger=600):
            # With so long a lease, it is no renewal that tells the owner of these.
            for _ in range(10):
                await wait(client.start(whose()).result)
            client.send("order", Go("packed"))
            assert await wait(order.result) == "packed"
    assert execute(database, "SELECT DISTINCT synced FROM harness.events") == [("on",)]
    left = """SELECT current_setting('enable_seqscan'), count(*),
        (SELECT count(*) FROM pg_prepared_statements) FROM pg_listening_channels()"""
    assert {execute(pooled, left)[0] for _ in range(3)} == {("on", 0, 0)}


@pytest.mark.parametrize("level", ["read committed", "serializable"])
async def test_partitions_share_limits_and_trips_through_a_pooler(server, database, level, caplog):
    require(find_pooler(), "PgBouncer")
    ext, inside, most, name = Extension("app"), set(), [], database.rpartition("/")[2]
    execute(database, f"ALTER DATABASE {name} SET default_transaction_isolation = '{level}'")
    caplog.set_level("DEBUG", "harness.worker")

    @ext.tool(limit=2)
    async def job(ctx: Context) -> None:
        inside.add(ctx.id)
        most.append(len(inside))
        await market.until(lambda: max(most) == 2)
        await ctx.send("till", market.Add(1), start=market.Till())
        inside.remove(ctx.id)

    with Pooler(server) as pooler:
        url = f"{pooler.url(name)}?journal=shop&partitions=4&lease=600"
        async with market.working(url, ext) as client, market.working(url, ext):
            for handle in await client.start_all({f"job {n}": job() for n in range(12)}):
                await handle.result()
            assert await (await client.request("till", market.Close())).reply() == 12
    assert (max(most), len(most)) == (2, 12)
    assert level == "serializable" or "round" not in caplog.text


def test_a_pooler_whose_server_has_gone_is_passed_over(server, tmp_path):
    require(find_pooler(), "PgBouncer")
    with replicated() as (first, second), Pooler(first) as old, Pooler(second) as new:
        hosts = f"127.0.0.1:{old.port},127.0.0.1:{new.port}"
        with open_store(f"postgresql://harness@{hosts}/postgres?lease=1") as store:
            write(store, 1, "before")
            first.stop()
            execute(second.url("postgres"), "SELECT pg_promote()")
            write(store, 2, "after")
            assert written(store) == ["before", "after"] and f"@{hosts}/" in store.name


@pytest.mark.parametrize("route", ["direct", "pooled", "raised later"])
def test_a_command_that_meets_a_release_wakes_its_journal_at_any_isolation(server, database, route):
    name = database.rpartition("/")[2]
    raise_it = f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'"
    store = open_store(database)
    with ExitStack() as held:
        held.callback(store.close)
        if route != "raised later":
            execute(database, raise_it)
        url = f"{database}?application_name=sender"
        if route != "direct":
            require(find_pooler(), "PgBouncer")
            url = f"{held.enter_context(Pooler(server)).url(name)}?application_name=sender"
        inbox = held.enter_context(closing(open_inbox(url)))
        if route == "raised later":
            execute(database, raise_it)
            end = "SELECT pg_terminate_backend(pid, 9999) FROM pg_stat_activity"
            execute(database, f"{end} WHERE application_name = 'sender'")
        thread = held.enter_context(ThreadPoolExecutor())
        with psycopg.connect(database) as owner:
            owner.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            owner.execute(
                f"SELECT harness.release({store.id}, {store.lease.epoch}, 5, NULL, false)"
            )
            sending = thread.submit(inbox.put, "command")
            wait_for(lambda: waiting_for_locks(database), "the sender")
        sending.result()
        assert journals(database)[0]["state"] == "due"


def waiting_for_locks(database):
    sql = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    return execute(database, f"{sql} AND wait_event_type = 'Lock'")


def test_a_try_that_is_given_up_leaves_no_session_waiting_for_a_lock(database):
    with open_store(f"{database}?patience=0") as store, psycopg.connect(database) as vacuum:
        vacuum.execute("LOCK harness.events")
        with pytest.raises(JournalError, match="can't reach"):
            store.events()
        wait_for(lambda: not waiting_for_locks(database), "the session to end", 20)


def test_a_reader_that_has_seen_the_primary_never_goes_back_to_a_standby(server):
    with replicated() as (first, second):
        execute(second.url("postgres"), "SELECT pg_wal_replay_pause()")
        hosts = f"127.0.0.1:{first.port},127.0.0.1:{second.port}"
        url = f"postgresql://harness@{hosts}/postgres?patience=0"
        with open_store(url) as store:
            write(store, 1)
        with open_reader(url) as reader:
            first.stop()
            for _ in range(2):  # On its old connection, and on a new one.
                with pytest.raises(JournalError, match="can't reach"):
                    reader.poll(written)
            first.start()
            assert reader.poll(written) == ["entry"]


def test_a_worker_that_reads_no_more_of_a_long_answer_loses_its_locks(database, relay):
    url, mine = f"{database}?lease=0.5", "ARRAY[{0}::bigint], ARRAY[{1}::bigint]"
    commit_and_mail = f"""SELECT * FROM harness.round(0, true, NULL, {mine}, '{{{{1}}}}',
        NULL, NULL, NULL, NULL, {mine}, '{{{{}}}}', NULL, NULL)"""
    stuck = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'ClientWrite' AND backend_xid != '0'"
    with (
        open_store(relay.through(f"{database}?lease=600")) as old,
        closing(open_inbox(url)) as inbox,
    ):
        inbox.put("x" * 5_000_000)
        execute(database, "UPDATE harness.journals SET lease_until = now()")
        relay.clogs_on = b"harness.round"
        with (
            pytest.raises(JournalError, match="no answer"),
            old._database.connection(0.2) as clogged,
        ):
            clogged.read(commit_and_mail, old.id, old.lease.epoch)
        wait_for(lambda: execute(database, stuck), "the server to wait with its locks")
        with open_store(url) as new:
            assert len(new.commands()[0][1]) == 5_000_000
