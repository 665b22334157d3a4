"""A journal of format 2 opens whole, in each store, and its unfinished work finishes."""

import gzip
from contextlib import asynccontextmanager
from pathlib import Path
from typing import get_args

import msgspec
import pytest
import trio

from harness import connect_async, open_harness
from harness.rules.records import Kind
from harness_ext.postgres import Worker
from tests.journal_formats import app_2 as a
from tests.journal_formats.make_2 import JOURNALS, contents
from tests.postgres.server import execute


def kept(name):
    return gzip.decompress(Path(__file__).with_name(f"format-2.{name}.gz").read_bytes())


@pytest.fixture(params=["file", *JOURNALS])
def name(request):
    return request.param


@pytest.fixture
def location(request, name, tmp_path):
    if name == "file":
        (tmp_path / "j.db").write_bytes(kept("db"))
        (tmp_path / "j.db-inbox").write_bytes(kept("inbox"))
        return tmp_path / "j.db"
    execute(database := request.getfixturevalue("database"), kept("sql"))
    return database + JOURNALS[name]


@asynccontextmanager
async def running(location):
    if isinstance(location, Path):
        async with open_harness(location, a.app):
            yield
    else:
        async with trio.open_nursery() as nursery:
            nursery.start_soon((worker := Worker(location, a.app)).run)
            yield
            worker.drain()


async def test_it_opens_whole_and_its_work_finishes(location, name):
    parts = msgspec.json.decode(kept("json"))[name]
    assert contents(location) == parts
    records = {id: record for part in parts for id, record in part["records"].items()}
    assert {record["kind"] for record in records.values()} == set(get_args(Kind))
    assert sum(bool(part["records"]) for part in parts) == (4 if name == "partitioned" else 1)

    a.effects.clear()
    async with connect_async(location, a.app) as client:
        charge_key = (await client.handle("charge")).idempotency_key
        async with running(location):
            chat = client.conversation("chat", a.clerk)
            (approval,) = await chat.questions()
            await client.answer(approval.id, True)
            assert (
                await (await client.send("steps", a.Go("again"), key="once")).reply() == "duplicate"
            )
            assert await (await client.request("listening", a.Size(), key="size")).reply() == len(
                a.LARGE
            )
            for id in ("listening", "parked 0"):
                await client.send(id, a.Go("end"))
            await client.settle("timed out/second", result="found")
            for id in ("declined", "timed out"):
                await (await client.retry(id)).reply()
            expected = {
                "done": "first",
                "large": a.LARGE,
                "listening": ["from code", a.LARGE],
                "parked 0": [""],
                "charge": charge_key,
                "wire": "settled",
                "steps": [a.WRITING, a.WRITING, "delivered", "taken", "early", "ann"],
                "race": "queued",
                "declined": ["sent", "sent"],
                "timed out": ["sent", "found"],
                "by-command": "queued",
                "yearly@2025-01-01T00:00:00Z": "2025",
            }
            assert {id: await client.result(id, 60) for id in expected} == expected
            assert await chat.ask("Wipe it.", id="2") == "Bye."
            assert await (await (await client.trigger("added")).reply()).result() == "added"
        assert a.effects == ["declined/second"]
        assert ((await chat.read()).spent.tokens, await chat.state(a.Cart)) == (
            108,
            a.Cart(["tea"]),
        )
        waiting = {record.id: record.held for record in await client.live()}
        parked = {f"parked {n}": False for n in range(1, a.PARKED)}
        assert waiting == parked | {"asleep": False, "later": False, "held": True}
        schedules = {each.name: each.status for each in await client.schedules()}
        assert schedules == {"added": "active", "yearly": "paused"}
        for stream, entry in (("progress", '"half"'), ("notes", '"by a client"')):
            entries = await client.read(lambda reader, stream=stream: [*reader.entries(stream)])
            assert [each.detail for each in entries] == [entry]
