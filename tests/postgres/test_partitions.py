"""A journal with partitions, as its clients and its running code see it."""

import contextlib
import threading
import uuid

import anyio
import psycopg
import pytest

from harness import (
    BadValue,
    Call,
    Context,
    DefinitionError,
    Extension,
    Failed,
    HarnessError,
    JournalError,
    KeyConflict,
    Schedule,
    aio,
    connect,
    connect_async,
    open_harness,
)
from harness.agent import conversation, list_conversations
from harness.extend import escape
from harness.journal import move_journal, open_inbox, open_reader, partitions, withdraw_command
from harness.journal.locations import partitions_of
from harness_ext.postgres import Worker, delete_journal, journals
from harness_ext.postgres.store import PostgresStore
from harness_ext.postgres.tenure import Tenure
from tests.postgres.market import (
    Add,
    Close,
    Gather,
    Till,
    clerk,
    id_in,
    market,
    place,
    scripted,
    until,
    working,
)
from tests.postgres.server import execute

pytestmark = pytest.mark.timeout(90)
HERE, THERE, YONDER = id_in(0), id_in(1), id_in(2)


@pytest.fixture
def url(server):
    return f"{server.url('postgres')}?journal={uuid.uuid4().hex}&partitions=4"


def on(*backends):
    def as_test(story):
        @pytest.mark.parametrize("backend", backends)
        def test(backend, url):
            anyio.run(story, url, backend=backend)

        return test

    return as_test


async def take(events, count):
    async with contextlib.aclosing(events):
        return [await anext(events) for _ in range(count)]


def test_python_and_sql_give_an_id_the_same_place(url):
    open_inbox(url).close()
    stamp = "@2027-01-04T21:00:00Z"
    same = [
        "k",
        "k#1",
        "k#1/2",
        "k/#",
        "k" + stamp,
        "k@2027-01-04T21:00:00.250Z+3",
        "k" + 2 * stamp,
    ]
    others = ["", "#", "é😀", "a@b.c", "a@2027", escape("k/1"), escape("@k"), "k" + stamp + "x"]
    for id in same + others:
        assert execute(url, "SELECT harness.slot(%s)", (id,)) == [(partitions.slot_of(id),)]
    assert partitions.slot_of("k") == 0x8254C32  # Stored rows depend on it.
    assert {*map(partitions.key_of, same)} == {"k"}
    assert "k" not in map(partitions.key_of, others)


@on("asyncio")
async def test_an_id_that_fits_work_in_two_partitions_is_refused(url):
    def home(id):
        return partitions.slot_of(escape(id)) % 4

    id = next(id for n in range(99) if home(id := f"till/{n}") != home(escape(id)))
    async with working(url) as client:
        first, second = await client.start_all({id: Till(), escape(id): Till()})
        await first.reply(), await second.reply()
        with pytest.raises(BadValue, match="fits two"):
            await (await client.send(escape(id), Add(1))).reply()
        await client.send(second, Add(2))
        await client.send(id, Close()), await client.send(second, Close())
        assert [await first.result(), await second.result()] == [0, 2]


@on("trio", "asyncio")
async def test_work_is_spread_by_id_and_kept_together_by_key(url):
    async with working(url) as client:
        spread = await client.start_all({f"order/{n}": place() for n in range(20)})
        keyed = await client.start_all({f"ann#{n}": place() for n in range(5)})
        assert {await each.result() for each in spread} == {0, 1, 2, 3}
        assert len({await each.result() for each in keyed}) == 1
        assert await client.result("order/7") == await spread[7].result()
        records = await client.list()
        assert len({record.seq for record in records}) == 25
        assert [r.created_ms for r in records] == sorted(r.created_ms for r in records)[::-1]
        with pytest.raises(KeyConflict):
            await client.call(Till(), id="order/7")
        assert await (await client.delete("order/7")).reply()
        assert await (await client.erase(work=["order/1", "ann#1"], streams=["sales"])).reply() == 2
        assert await client.read(lambda reader: [*reader.entries("sales")]) == []
        assert await (await client.prune(0)).reply() == 22


@on("asyncio")
async def test_a_read_shows_the_clients_earlier_commands_to_every_partition(url):
    async with working(url) as client:
        for id in (HERE, THERE, YONDER):
            await client.send(id, Add(1), start=Till())
        assert len(await client.read(lambda reader: reader.signals(pending=False))) == 3


@on("asyncio")
async def test_a_child_is_found_by_its_stored_id(url):
    async def parent(ctx):
        return await ctx.call(Till(), key="till")

    async with working(url) as client:
        started = [await client.start(scripted(parent), id=id) for id in (HERE, THERE, YONDER)]
        with open_reader(url) as reader:
            for each in started:
                await until(lambda each=each: reader.record(each.id + "/till"))
                await client.send(each.id + "/till", Add(2))
                await client.send(each.id + "/till", Close())
                assert await each.result() == 2


@on("trio", "asyncio")
async def test_running_code_sends_to_and_starts_work_in_other_partitions(url):
    async def sender(ctx):
        return [
            await ctx.send(THERE, Add(1)),
            await ctx.send(THERE, Add(2), start=Till()),
            await ctx.send(await ctx.harness.handle(THERE), Add(3)),
            await ctx.harness.request(THERE, Close()),
            await ctx.send(THERE, Add(4)),
        ]

    async with working(url) as client:
        replies = await client.call(scripted(sender), id=HERE, metadata={"shop": 7})
        assert replies == ["not_found", "delivered", "delivered", 5, "closed"]
        assert bytes((await client.record(THERE)).metadata) == b'{"shop":7}'


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("cut", ["post", "reply", "replied"])
def test_a_send_to_another_partition_happens_once_whichever_commit_is_cut_off(
    url, monkeypatch, cut, stored
):
    async def sender(ctx):
        return [await ctx.send(THERE, Add(n), start=Till()) for n in (1, 10)]

    cuts, stage, commit = [], PostgresStore.stage, PostgresStore.commit

    def note(store, batch):
        posts = "".join(text for _, text in batch.posted)
        store.doomed = (
            not cuts
            and {
                "post": '"send"' in posts,
                "reply": '"replied"' in posts,
                "replied": any(record.kind == "send" for record in batch.updated.values()),
            }[cut]
        )
        stage(store, batch)

    def crash(store):
        if stored or not store.doomed:
            commit(store)
        if store.doomed:
            cuts.append(store.partition.number)
            raise JournalError("cut off")

    monkeypatch.setattr(Tenure, "share_commit", lambda store, done: done(False))
    monkeypatch.setattr(PostgresStore, "stage", note)
    monkeypatch.setattr(PostgresStore, "commit", crash)

    async def story():
        async with working(url + "&lease=0.5") as client:
            assert await client.call(scripted(sender), id=HERE) == ["delivered"] * 2
            assert await (await client.request(THERE, Close())).reply() == 11

    anyio.run(story)
    assert cuts == [1 if cut == "reply" else 0]


@on("asyncio")
async def test_a_sender_hears_that_its_send_was_withdrawn(url):
    async def sender(ctx):
        return await ctx.send(THERE, Add(1), start=Till())

    async with connect_async(url) as client:
        started = await client.start(scripted(sender), id=HERE)
        async with aio.open_harness(url + "&partition=0", market) as h:
            await until(lambda: [c for c in h.journal.whole().pending_commands() if "sender" in c])
            [(uid,)] = execute(
                url, "SELECT command::json ->> 'uid' FROM harness.commands WHERE command ~ 'sender'"
            )
            await anyio.to_thread.run_sync(withdraw_command, url, uid)
            assert "withdrawn" in (await started.outcome()).message


@on("trio", "asyncio")
async def test_running_code_starts_awaits_and_aborts_roots_elsewhere(url):
    async def boss(ctx):
        h = ctx.harness
        till, doomed = await h.start(Till(5), id=THERE), await h.start(Till(), id=YONDER)
        places = [await each.result() for each in await h.start_all([place()] * 16)]
        assert (await till.state()).total == 5
        assert till.idempotency_key != doomed.idempotency_key
        assert {record.id for record in h.live()} == {HERE, THERE, YONDER}
        assert await doomed.abort()
        assert (await doomed.outcome()).status == "aborted"
        assert await h.delete(YONDER)
        assert (await h.handle(YONDER), h.record(YONDER)) == (None, None)
        ctx.append("boss", "waiting", live=True)
        return [len(set(places)) > 1, await till.result()]

    async with working(url, linger=0) as client:
        started = await client.start(scripted(boss), id=HERE)
        await take(client.watch(0, stream="boss", until=started), 1)
        await client.send(THERE, Close())
        assert await started.result() == [True, 5]


@on("asyncio")
async def test_a_stored_wait_needs_one_key_even_within_one_partition(url):
    async with working(url) as client:
        tills = await client.start_all({"ann#1": Till(1), "ann#2": Till(2)})
        neighbour = id_in(partitions.slot_of("ann") % 4)
        with pytest.raises(Failed, match=r"keys differ.*`ann#\.\.\.`"):
            await client.call(Gather([await till.reply() for till in tills]), id=neighbour)
        gathered = await client.start(Gather([await till.reply() for till in tills]), id="ann#all")
        for till in tills:
            await client.send(till, Close())
        assert await gathered.result() == [1, 2]


@on("asyncio")
async def test_each_schedule_is_kept_once_and_fires_in_the_partition_of_its_name(url):
    clock = Extension("clock")
    clock.add(Schedule(THERE, Till(), every=0.05))

    async def pause(ctx):
        return await ctx.harness.pause_schedule(THERE)

    async with working(url, clock) as client:
        await client.add_schedule(Schedule(YONDER, place(), cron="0 0 1 1 *"))
        assert await (await (await client.trigger(YONDER)).reply()).result() == 2
        while not (await client.schedules())[0 if THERE < YONDER else -1].skipped:
            await anyio.sleep(0.02)
        assert await client.call(scripted(pause), id=HERE)
        assert len(await client.live()) == 1  # The others overlapped it.
        entries = await client.read(lambda reader: reader.heads(["@schedules"])["@schedules"])
        assert [*map(bool, entries)] == [False, True, True, False]


@on("asyncio")
async def test_a_conversation_has_one_partition_and_so_must_its_forks_and_runs(url):
    async def fork(ctx):
        chat = await conversation(ctx.harness, THERE, clerk)
        with pytest.raises(DefinitionError, match="can't be a fork"):
            await chat.fork(HERE)
        with pytest.raises(DefinitionError, match="can't open"):
            await conversation(ctx.harness, HERE, clerk)
        return (await chat.fork(THERE + "#copy")).id

    async with working(url) as client:
        for id in (HERE, THERE, THERE, THERE):
            assert await client.conversation(id, clerk).ask("Hello") == "Noted."
        copy = client.conversation(await client.call(scripted(fork), id=THERE + "#fork"), "clerk")
        await copy.ask("Again", id="1")
        assert len(await copy.transcript()) == 8
        assert {*await client.read(list_conversations)} == {HERE, THERE, copy.id}
        with pytest.raises(Failed, match="can't run in"):
            await client.call(clerk("Hello", conversation=THERE), id=HERE)
        first, second = await take(client.conversation(THERE, clerk).watch(0), 2)
        assert await take(client.conversation(THERE, clerk).watch(first.cursor), 1) == [second]

        await (second_copy := await copy.fork(THERE + "#second")).add("A note.")
        assert len(await second_copy.transcript()) == 9
        with pytest.raises(DefinitionError, match="can't be a fork"):
            await copy.fork(HERE)
        later = await client.start(clerk("Later", conversation=THERE), at=3600)
        assert await client.conversation(THERE, clerk).submissions() == [later]


@on("asyncio")
async def test_a_watch_misses_nothing_and_refuses_a_cursor_that_cannot_say_enough(url):
    async with working(url) as client:
        await client.call(place(), id="before")
        sales, everything = client.watch(stream="sales"), client.watch()
        for id in (YONDER, HERE, THERE):  # Each has lower numbers than one before it.
            await client.call(place(), id=id)
            assert (await anext(sales)).task == id
        started = [event.task for event in await take(everything, 12) if event.kind == "started"]
        assert started[0] == YONDER
        assert len(await take(client.watch(0, stream="sales"), 4)) == 4
        events = [event async for event in client.watch(0, until=HERE)]
        assert [event.kind for event in events if event.task == HERE][-1] == "ended"
        for stream in ("sales", None):
            with pytest.raises(BadValue, match="several partitions"):
                await anext(client.watch(events[0].seq, stream=stream))
            with pytest.raises(BadValue, match="several partitions"):
                await client.read(lambda reader, it=stream: reader.events(1, stream=it))
        await sales.aclose()


def test_the_count_is_stored_and_a_url_that_disagrees_is_refused(url):
    plain = url.removesuffix("&partitions=4")
    with connect(url) as client:
        client.start(Call("place"), id=THERE)
    wrong = plain + "&partitions=8"
    for use in (open_reader, open_inbox, lambda it: anyio.run(Worker(it).run)):
        with pytest.raises(JournalError, match=r"has 4 partitions.*harness repartition"):
            use(wrong)
    for count in ("0", "257", "two", "1.5"):
        with pytest.raises(JournalError, match="whole number from 1 to 256"):
            open_reader(f"{plain}&partitions={count}")
    with pytest.raises(JournalError, match="start a `Worker`"):
        anyio.run(open_harness(plain).__aenter__, backend="trio")
    with connect(plain) as client:
        assert client.record(THERE).seq == 0
    [row] = [row for row in journals(url) if row["name"] in url]
    assert (row["partitions"], row["state"], row["commands"]) == (4, "due", 1)
    rows = "SELECT count(*) FROM harness.journals"
    [(before,)] = execute(url, rows)
    delete_journal(plain)
    assert execute(url, rows) == [(before - 4,)]
    with pytest.raises(HarnessError, match="no journal"):
        open_reader(plain)


@pytest.mark.parametrize("odd", ["a\0b", "a\ud800b"])
async def test_a_name_that_no_store_holds_finds_nothing_and_fails_no_other_wait(url, odd):
    async with working(url + "&partitions=2") as client, anyio.create_task_group() as group:
        group.start_soon(client.watch(stream=odd).__anext__)
        await client.call(place(), id=id_in(0))
        assert await client.call(place(), id=id_in(1)) == 1
        assert await client.list(name=odd) == []
        group.cancel_scope.cancel()


@pytest.mark.parametrize("change", ["delete", "mark_moved"])
def test_a_change_to_all_partitions_reaches_those_whose_leases_are_being_renewed(
    database, monkeypatch, change
):
    url, unpatched = f"{database}?journal=j&partitions=4", getattr(PostgresStore, change)
    with connect(url) as client:
        client.start(Call("place"), id=THERE)

    def beside_a_renewal(*given):
        with psycopg.connect(database) as renewal:
            renewal.execute("UPDATE harness.journals SET lease_until = lease_until")
            (later := threading.Timer(0.2, renewal.commit)).start()
            unpatched(*given)
            later.join()

    monkeypatch.setattr(PostgresStore, change, beside_a_renewal)
    delete_journal(url) if change == "delete" else move_journal(url, f"{database}?journal=k")
    assert execute(url, "SELECT id FROM harness.journals WHERE id <= 4 AND move IS NULL") == []


@pytest.mark.parametrize("how", ["request", "abort", "ctx.send"])
async def test_a_drain_does_not_wait_for_a_partition_that_nobody_runs(url, how, monkeypatch):
    monkeypatch.setattr("harness.runtime.code.elsewhere._PROMPT_REPLY_MS", 20)
    asking, begun = Extension("asking"), anyio.Event()

    @asking.tool(replay="safe")
    async def ask(ctx: Context) -> None:
        begun.set()
        if how == "request":
            await ctx.harness.request(THERE, Add(1), key=ctx.id)
        elif how == "abort":
            await ctx.harness.abort(THERE)
        else:
            await ctx.send(THERE, Add(1))

    open_inbox(url).close()
    async with open_harness(partitions_of(url)[0], market, asking) as h:
        await h.start(ask(), id=HERE)
        await begun.wait()
        assert await h.drain(5)
    with open_reader(url) as reader:
        assert reader.record(HERE).ended_ms is None
