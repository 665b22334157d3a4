"""Workers share out the journals that they hold, and share their trips to the server."""

import uuid
from collections import Counter

import anyio
import pytest

from harness import Call, Extension, JournalError, Schedule, connect_async
from harness_ext.postgres import Worker, hosting
from harness_ext.postgres.balance import heirs_of
from harness_ext.postgres.wire import Wire
from tests.postgres.market import (
    Add,
    Close,
    Till,
    began,
    charge,
    gates,
    id_in,
    market,
    place,
    scripted,
    until,
    working,
)
from tests.postgres.server import execute

pytestmark = pytest.mark.timeout(90)


def owners(url):
    name = url.partition("journal=")[2].partition("&")[0]
    parts = "harness.parts_of((SELECT id FROM harness.journals WHERE name = %s))"
    return [owner for (owner,) in execute(url, f"SELECT owner FROM {parts} ORDER BY part", (name,))]


def test_all_workers_make_the_same_plan_and_fill_nobody_past_its_room():
    loads, most = {"a": 20, "b": 12}, {"a": 100, "b": 100, "c": 100, "d": 2}
    plans = {giver: Counter(heirs_of(giver, loads, most)) for giver in most}
    assert {giver: plan.total() for giver, plan in plans.items()} == {
        "a": 10,
        "b": 2,
        "c": 0,
        "d": 0,
    }
    assert sum(plans.values(), Counter()) == {"c": 10, "d": 2}
    assert heirs_of("a", {"a": 3, "b": 2}, {"a": 9, "b": 9}) == []


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_new_worker_gets_its_share_and_no_unsafe_call_is_interrupted(url, backend, monkeypatch):
    monkeypatch.setattr(hosting, "_HANDOVER_SECONDS_MIN", 0.2)
    monkeypatch.setattr(hosting, "_PAUSES_PER_TRY", 0)
    url, slow = url + "&partitions=4", [uuid.uuid4().hex for _ in range(2)]

    async def story():
        async with working(url, linger=60, grace=0.2 if backend == "trio" else 3) as client:
            calls = [await client.start(charge(slow[n % 2]), id=id_in(n)) for n in range(4)]
            await until(lambda: began.count(slow[0]) + began.count(slow[1]) == 4)
            [first] = set(owners(url))
            async with Worker(url, market, linger=60).running() as second:
                asked = "SELECT 1 FROM harness.journals WHERE heir = %s"
                await until(lambda: execute(url, asked, (second.name,)))
                # Every partition is kept by a call, and still takes new work.
                for number in range(4):
                    assert await client.call(place(), id=id_in(number, stem="new")) == number
                gates.add(slow[1])
                await until(lambda: owners(url) == [first, second.name] * 2)
                gates.add(slow[0])
                assert [await each.result() for each in calls] == slow * 2

    anyio.run(story, backend=backend)
    assert began.count(slow[0]) == began.count(slow[1]) == 2


def test_a_worker_in_a_block_says_why_it_cannot_start_and_drains_after_an_error(url):
    gate = uuid.uuid4().hex

    async def story():
        async with connect_async(url + "&partitions=2", market) as client:
            started = await client.start(charge(gate))
            with pytest.raises(JournalError, match="has 2 partitions"):
                async with Worker(url + "&partitions=4", market).running():
                    pass
            with pytest.raises(LookupError):
                async with Worker(url, market).running():
                    await until(lambda: gate in began)
                    gates.add(gate)
                    raise LookupError
            assert await started.result(0) == gate

    anyio.run(story)


@pytest.mark.parametrize("stored", [False, True])
def test_nothing_is_lost_or_repeated_when_rounds_fail(url, monkeypatch, stored):
    monkeypatch.setattr("harness_ext.postgres.rounds._REST_SECONDS", 0.01)
    call, sizes = Wire.call, []

    async def fail_some(wire, given):
        sizes.append(given[3].count(b",") + (given[3] != b"{}"))
        fails = len(sizes) % 3 == 0
        rows = await call(wire, given) if stored or not fails else []
        if fails:
            raise TimeoutError
        return rows

    monkeypatch.setattr(Wire, "call", fail_some)

    async def story():
        async def add(id):
            for _ in range(15):
                assert await (await client.send(id, Add(1), start=Till())).reply() == "delivered"
            totals.append(await (await client.request(id, Close())).reply())

        totals = []
        async with working(url + "&partitions=4") as client, anyio.create_task_group() as group:
            for number in range(4):
                group.start_soon(add, id_in(number))
        return totals

    assert anyio.run(story) == [15] * 4
    assert len(sizes) > 6
    assert max(sizes) > 1  # Partitions shared a commit.


def test_a_round_stores_nothing_for_a_former_owner(url):
    gate = uuid.uuid4().hex

    async def story():
        async with working(url, linger=60) as client:
            started = await client.start(charge(gate))
            await until(lambda: gate in began)
            [owner] = owners(url)
            taken = "epoch = epoch + 1, claimed = epoch + 1, lease_until = now()"
            execute(url, f"UPDATE harness.journals SET {taken} WHERE owner = %s", (owner,))
            gates.add(gate)
            assert (await started.outcome()).code == "interrupted"

    anyio.run(story)
    assert began.count(gate) == 1


def test_an_id_that_is_started_again_and_again_runs_once(url):
    gate = uuid.uuid4().hex
    gates.add(gate)

    async def story():
        async def insist():
            for n in range(30):
                await client.start(charge(gate), id=f"order-{n}")

        async with working(url) as client:
            async with anyio.create_task_group() as group:
                for _ in range(3):
                    group.start_soon(insist)
            await insist()
            for n in range(30):
                assert await client.result(f"order-{n}") == gate
            await client.live()

    anyio.run(story)
    assert began.count(gate) == 30


async def test_a_schedule_that_a_deploy_adds_fires_once_the_old_worker_lets_go(url):
    old, new, fired = Extension("app"), Extension("app"), []

    async def tick() -> None:
        fired.append(True)

    old.tool(tick)
    new.add(Schedule("often", new.tool(tick)(), every=1))
    first = Worker(url + "&partitions=2", old, linger=60)
    async with first.running(), connect_async(url) as client:
        for number in range(2):
            await client.call(Call("tick", {}), id=id_in(number))
        fired.clear()
        async with Worker(url, new).running() as second:
            await until(lambda: second.name in str(execute(url, "TABLE harness.workers")))
            first.drain()
            await until(lambda: fired)


@pytest.mark.parametrize("which", ["?journal=shop", ""])
async def test_partitions_that_await_others_leave_room_for_them(database, which):
    async def await_another(ctx):
        return await ctx.harness.call(place(), id=id_in(3))

    async with connect_async(database + "?journal=shop&partitions=4", market) as client:
        started = await client.start(scripted(await_another), id=id_in(0))
        async with Worker(database + which, market, journals=1).running():
            assert await started.result(30) == 3
