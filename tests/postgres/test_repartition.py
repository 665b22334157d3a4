"""Raising a journal's count of partitions, and the commands that see them all as one journal."""

import json
import uuid

import anyio
import anyio.to_thread
import pytest

from harness import BadValue, Call, JournalBusy, JournalError, Schedule, aio, connect, connect_async
from harness.agent import conversation
from harness.journal import move_journal, open_reader, partitions
from harness_ext.postgres import partitions_of, repartition
from tests.postgres.market import (
    Add,
    Close,
    Gather,
    Till,
    began,
    charge,
    clerk,
    gates,
    id_in,
    market,
    place,
    scripted,
    until,
    working,
)
from tests.postgres.test_commands import harness

pytestmark = pytest.mark.timeout(90)
IDS = [id_in(number, 8) for number in range(8)]


def contents(location):
    with open_reader(location) as reader:
        parts = reader.partitions()
        events = {event for part in parts for event in part.events(0, 10**6) if event.task}
        signals = {signal for part in parts for signal in part.signals(pending=False)}
        return {record.id: record for record in reader.records()}, events, signals


def assert_all_at_home(url, count):
    with open_reader(url) as reader:
        assert len(reader.partitions()) == count
        for part in reader.partitions():
            assert all(part.partition.has(record.id) for record in part.records())


async def fill(url):
    async with working(url) as client:
        for id in IDS:
            await client.send(id, Add(1), start=Till(), key="first")
            await client.conversation("chat " + id, clerk).ask("Hello")
            await client.add_schedule(Schedule("new year " + id, place(), cron="0 0 1 1 *"))
        await client.append("notes", "one")
        await client.live()
    async with connect_async(url) as client:
        for id in IDS:
            await client.send(id, Add(10))  # These wait for a runner.


async def go_on(url):
    async with working(url) as client:
        for id in IDS:
            assert await (await client.send(id, Add(1), key="first")).reply() == "duplicate"
            assert await (await client.request(id, Close())).reply() == 11
            await (chat := client.conversation("chat " + id, clerk)).ask("Again")
            assert len(await chat.transcript()) == 4
            assert await (await client.remove_schedule("new year " + id)).reply()
        await client.append("notes", "two")
        [first, second] = await client.read(lambda reader: [*reader.entries("notes")])
        assert await client.read(lambda reader: reader.events(first.seq, stream="notes")) == [
            second
        ]
        seqs = [record.seq for record in await client.list(limit=1000)]
        assert len(set(seqs)) == len(seqs)


def test_the_count_is_raised_twice_with_work_stopped(url):
    anyio.run(fill, url)
    before = contents(url)
    for count in (2, 8):
        assert f"partitions={count}" in harness("repartition", url, count)
        assert contents(url) == before
        assert_all_at_home(url, count)
    for count in (4, 12, 512):
        with pytest.raises(BadValue, match="multiple"):
            repartition(url, count)
    anyio.run(go_on, url + "&partitions=8")


def test_the_count_is_raised_under_a_worker_a_client_and_a_watcher(url):
    async def pay(ctx):
        for id in IDS:
            await ctx.send(id, Add(1), start=Till())
        return await ctx.call(charge("slow"))

    async def story():
        async with working(url + "&partitions=2") as client, anyio.create_task_group() as group:
            sales = client.watch(stream="sales")
            payer = await client.start(scripted(pay))
            await until(lambda: began.count("slow"))
            await client.call(place(), id="early")
            group.start_soon(anyio.to_thread.run_sync, repartition, url, 8)
            with open_reader(url) as reader:
                sent = 0
                while len(reader.partitions()) == 2:
                    await client.send(IDS[sent % 8], Add(1))
                    if (sent := sent + 1) == 40:
                        gates.add("slow")
                    await anyio.sleep(0.01)
            assert await payer.result() == "slow"
            assert [await client.call(place(), id=id + "#late") for id in IDS] == [*range(8)]
            seen = [(await anext(sales)).task for _ in range(9)]
            assert sorted(seen) == sorted(["early", *(id + "#late" for id in IDS)])
            await sales.aclose()
            totals = [await (await client.request(id, Close())).reply() for id in IDS]
            assert sum(totals) == 8 + sent

    anyio.run(story)
    assert began.count("slow") == 1


@pytest.mark.parametrize("tie", ["waits for", "runs in", "is a fork of"])
def test_a_journal_is_not_divided_while_that_would_part_what_belongs_together(url, tie):
    async def story():
        async with aio.open_harness(url, market) as h:
            with pytest.raises(JournalBusy, match="still has"):
                await anyio.to_thread.run_sync(lambda: repartition(url, 4, timeout=0))
            if tie == "waits for":
                await h.start(Gather([await h.start(Till(), id="a")]), id="b")
            elif tie == "runs in":
                await h.start(clerk("Later", conversation="a"), id="b", at=3600)
            else:
                await (await conversation(h, "a", clerk)).fork("b")
            await h.idle()

    anyio.run(story)
    with pytest.raises(JournalError, match=f"b {tie} a, and with different keys"):
        repartition(url, 4)
    assert_all_at_home(url, 1)


def test_a_journal_moves_from_partitions_to_a_file_and_into_other_partitions(url, tmp_path):
    anyio.run(fill, url + "&partitions=4")
    before, file, last = contents(url), tmp_path / "shop.db", f"{url}-2&partitions=3"
    harness("copy", url, file)
    with pytest.raises(JournalError, match="was moved"), connect(url) as client:
        client.send(IDS[3], Add(100))
    harness("copy", file, last)
    assert contents(file) == contents(last) == before
    assert_all_at_home(last, 3)
    anyio.run(go_on, last)


def test_a_backup_with_partitions_runs_nothing_until_restored_and_then_doubts_its_calls(url):
    async def pay(ctx):
        return await ctx.send(IDS[1], Add(1), start=charge(gate))

    gate, backup = uuid.uuid4().hex, f"{url}-backup&partitions=4"
    with connect(url + "&partitions=4") as client:
        client.start(charge(gate), id=IDS[2])
        client.start(scripted(pay), id=IDS[0])
    harness("backup", url, backup)
    assert "backup" in harness("inspect", backup)
    harness("restore", backup)
    harness("restore", backup, status=1)

    async def story():
        async with working(backup) as client:
            return [(await client.outcome(id)).code for id in IDS[1:3]]

    assert anyio.run(story) == ["interrupted"] * 2
    assert gate not in began


def test_the_commands_see_one_journal(url):
    async def story():
        async with working(url + "&partitions=4") as client:
            for id in IDS:
                await client.call(place(), id=id)
            await (await client.start(Till(), id="till")).reply()

    anyio.run(story)
    assert all(id in harness("inspect", url) for id in (*IDS, "till"))
    assert "completed" in harness("inspect", url, IDS[3])
    listed = json.loads(harness("inspect", url, "--status", "completed", "--json"))
    assert all(id in str(listed) for id in IDS)
    assert "till" in harness("inspect", url, "--if-restarted")
    assert "completed" in harness("inspect", url, IDS[5], "--follow")
    with connect(url) as client:
        uid = client.start(Call("place"), id=id_in(3, stem="queued")).uid
    assert partitions.slot_in(uid) % 4 == 3
    assert uid in harness("withdraw", url)
    harness("withdraw", url, uid)
    assert "no command" in harness("withdraw", url)
    harness("delete", url, IDS[3])
    harness("delete", url, IDS[3], status=1)
    assert "removed 7 records" in harness("prune", url, "--older-than", "0s")


def test_a_copy_finishes_an_erasure_that_only_some_partitions_have_applied(url):
    async def story():
        async with working(url + "&partitions=2") as client:
            for id in IDS[:2]:
                await client.call(place(), id=id)
        async with connect_async(url) as client:
            await client.erase(work=IDS[:2])
        async with aio.open_harness(partitions_of(url)[0], market) as h:
            await until(lambda: not h.journal.pending_commands())
            await h.idle()
        assert [*contents(url)[0]] == [IDS[1]]
        move_journal(url, copy := f"{url}-2&partitions=2")
        async with working(copy):
            await until(lambda: not contents(copy)[0])

    anyio.run(story)
