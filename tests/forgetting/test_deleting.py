"""`delete` and `erase`: what is gone is in no file, and all else is as it was."""

import gzip
import itertools
import random
from contextlib import closing, suppress
from functools import partial

import anyio
import anyio.to_thread
import apsw
import pytest

from harness import (
    BadValue,
    Context,
    Done,
    Failed,
    HarnessError,
    Limit,
    Receive,
    Signal,
    Task,
    connect,
    phase,
)
from harness.journal import copy_journal, open_reader
from harness.runtime.host import erasing, pacing
from harness.testing import simulate
from tests.docs.pages import ROOT
from tests.forgetting.traces import ids, traces

SECRET = "078-05-1120"


class Note(Signal):
    text: str


@pytest.fixture
def app(ext, log):
    @ext.tool(limit=Limit(10_000, every=60))
    async def echo(ctx: Context, text: str) -> str:
        log.append(text)
        ctx.output(text)
        ctx.append("audit", text)
        ctx.append(f"notes/@{ctx.id}", text)
        return text

    @ext.task
    class Case(Task[str]):
        text: str
        calls: int = 1

        @phase
        async def start(self, ctx):
            await ctx.map([echo(self.text)] * self.calls)
            return Receive(Note, then=self.end)

        @phase
        async def end(self, ctx, note: Note):
            assert note.text != "fail"
            return Done(self.text + note.text)

    async def run(h, id, text, calls=1):
        handle = await h.start(Case(text, calls), id=id, metadata={"who": text})
        await h.send(handle, Note(text), key=text[:100])
        await handle.result()

    ext.echo, ext.Case, ext.run = echo, Case, run
    return ext


async def test_a_deleted_run_is_in_no_file_and_the_others_are_whole(opened, app, location):
    async with opened(app) as h:
        await app.run(h, "ann", "kept")
        await app.run(h, f"bob/{SECRET}", SECRET * 1000)
        await app.run(h, "bob", "kept too")
        assert traces(location, SECRET)
        assert await h.delete(f"bob/{SECRET}") is True
        assert traces(location, SECRET) == []
        assert ids(h) == ["ann", "ann/1", "bob", "bob/1"]
        assert [entry.detail for entry in h.journal.entries("audit")] == ['"kept"', '"kept too"']
        assert h.journal.history(h.record("ann"))[0].kind == "started"
        assert await h.delete(f"bob/{SECRET}") is False


async def test_no_old_copy_survives_among_rows_that_moved(opened, app, file):
    chance = random.Random(1)
    texts = {f"c{n}": f"<text {n}>" * chance.choice((1, 5, 40, 400)) for n in range(120)}
    async with opened(app, sync="normal") as h:
        await h.start_all({id: app.Case(text) for id, text in texts.items()})
        for id in chance.sample([*texts], len(texts)):
            await h.send(id, Note(texts[id].replace("text", "note")))
        await h.idle()
        async with anyio.create_task_group() as group:
            for n in range(7, 120, 10):
                group.start_soon(h.delete, f"c{n}")
        assert not any(
            traces(file, f"<{word} {n}>") for n in range(7, 120, 10) for word in ("text", "note")
        )
        assert traces(file, "<text 8>")


async def test_a_clients_commands_and_their_replies_go_too(opened, app, location):
    async with opened(app):
        with connect(location) as client:

            def talk():
                started = client.start(app.Case(SECRET), id=SECRET)
                with pytest.raises(HarnessError):
                    client.start(app.echo(SECRET), id=SECRET).reply(30)
                with pytest.raises(HarnessError, match="only finished work"):
                    client.delete(SECRET).reply(30)
                client.send(SECRET, Note(SECRET))
                started.result(30)
                assert client.delete(SECRET).reply(30) is True
                assert traces(location, SECRET) == []
                assert client.delete("nobody").reply(30) is False
                client.append("mine", SECRET)
                assert client.erase(streams=["mine"]).reply(30) == 0
                assert traces(location, SECRET) == []

            await anyio.to_thread.run_sync(talk)


async def test_unfinished_work_is_refused_and_nothing_is_deleted(opened, app):
    @app.tool
    async def spawn(ctx: Context) -> None:
        ctx.start(app.Case("below"), background=True)

    async with opened(app) as h:
        await h.call(app.echo("x"), id="done")
        await h.call(spawn(), id="s")
        await h.idle()
    async with opened(app) as h:
        with pytest.raises(HarnessError, match="s/1 is waiting, and only finished work"):
            await h.erase(work=["done", "s"], streams=["audit"])
        assert ids(h) == ["done", "s", "s/1", "s/1/1"]
        assert len([*h.journal.entries("audit")]) == 2


async def test_erase_takes_streams_entries_and_nested_work(opened, app):
    async with opened(app) as h:
        await h.start(app.Case("a"), id="live")
        await h.idle()
        for stream, entry in ("one", 1), ("two", 2), ("two", 3):
            await h.append(stream, entry)
        first, _ = h.journal.entries("two")
        assert await h.erase(work=["live/1", "nobody"], streams=["one"], entries=[first.seq]) == 1
        left = {name: len([*h.journal.entries(name)]) for name in ("one", "two", "audit")}
        assert (ids(h), left) == (["live"], {"one": 0, "two": 1, "audit": 1})
        await h.send("live", Note("b"))
        assert await (await h.handle("live")).result() == "ab"


async def test_erase_refuses_what_is_not_the_hosts(opened, app):
    async with opened(app) as h:
        await h.call(app.echo("x"), id="x")
        history = h.record("x").seq
        for wrong in (
            {"work": "x"},
            {"streams": ["@runs"]},
            *({"entries": [n]} for n in (0, "1", history, 10**9)),
        ):
            with pytest.raises(BadValue):
                await h.erase(**wrong)


async def test_a_call_that_a_rerun_or_a_retry_would_repeat_is_guarded(opened, app, log):
    @app.tool(replay="safe")
    async def order(ctx: Context) -> None:
        await ctx.call(app.echo("charge"))
        await ctx.receive(Note)
        raise ValueError("late")

    async with opened(app) as h:
        handle = await h.start(order(), id="o")
        await h.idle()
        with pytest.raises(HarnessError, match="can still ask for o/1"):
            await h.delete("o/1")
        await h.send("o", Note(""))
        with pytest.raises(Failed):
            await handle.result()
        assert await h.delete("o/1")
        with pytest.raises(HarnessError, match="has been deleted, and a retry would run it again"):
            await h.retry("o")
    assert log == ["charge"]


async def test_what_a_pruned_run_wrote_can_still_be_deleted(opened, app, location):
    async with opened(app) as h:
        await app.run(h, "r", SECRET)
        await h.prune(0)
        assert traces(location, SECRET)
        assert not await h.delete("r")
        assert traces(location, SECRET) == []


async def test_deleting_runs_does_not_refill_a_rate_limit(opened, ext):
    @ext.tool(limit=Limit(1, every=3600))
    async def ping() -> None: ...

    async with opened(ext) as h:
        await h.call(ping(), id="first")
        await h.delete("first")
    async with opened(ext) as h:
        await h.start(ping(), id="second")
        await h.idle()
        assert h.record("second").status == "pending"


async def test_a_cancelled_delete_is_finished_all_the_same(opened, app, location):
    async with opened(app) as h:
        await app.run(h, "r", SECRET, calls=150)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await h.delete("r")
        await h.erase()
        assert traces(location, SECRET) == []


async def test_a_lifespan_can_delete_before_any_work_runs(opened, app, location):
    async with opened(app) as h:
        await app.run(h, "r", SECRET)

    @app.lifespan
    async def tidy(h):
        await h.delete("r")
        yield

    async with opened(app):
        assert traces(location, SECRET) == []


@pytest.mark.only_on("trio")
async def test_old_copies_in_a_journal_from_the_first_release_do_not_survive(opened, file):
    file.write_bytes(gzip.decompress((ROOT / "tests/journal_formats/format-1.db.gz").read_bytes()))
    with closing(apsw.Connection(str(file))) as old:  # What a change of that release left behind.
        old.execute("INSERT INTO events VALUES (-1, 0, '', 'entry', ?, 0, 's')", (SECRET * 900,))
        old.execute("DELETE FROM events WHERE seq = -1")
    assert traces(file, SECRET)
    async with opened(paused=True) as h:
        await h.erase()
        assert traces(file, SECRET) == []


async def test_a_long_read_holds_a_delete_up_but_no_work(opened, app, file, monkeypatch):
    monkeypatch.setattr(erasing, "_TRIES_MAX", 3)
    async with opened(app) as h:
        await app.run(h, "r", SECRET)
        with open_reader(file) as reader, reader.snapshot():
            with pytest.raises(HarnessError, match="another program has been reading"):
                await h.delete("r")
            assert await h.call(app.echo("goes on")) == "goes on"
        await h.delete("r")
        assert traces(file, SECRET) == []


async def test_a_run_is_erased_from_a_copy_too(opened, app, file, tmp_path):
    async with opened(app) as h:
        await app.run(h, "r", SECRET, calls=50)
    copy_journal(partial(open_reader, file), copy := tmp_path / "copy.db")
    async with opened.func(copy, paused=True) as h:
        await h.delete("r")
        assert traces(copy, SECRET) == []


@pytest.mark.parametrize("mode", ["crash", "power", "close"])
@pytest.mark.only_on("trio")
async def test_a_delete_that_is_cut_off_is_all_or_nothing(app, tmp_path, monkeypatch, mode):
    monkeypatch.setattr(pacing, "STEP", 40)
    for point in itertools.count(1):
        async with simulate(file := tmp_path / f"{point}.db") as sim:
            h = await sim.open(app)
            await app.run(h, "r", SECRET, calls=3)
            (last,), moments, life = h.journal.latest(), itertools.count(1), sim.life
            sim.at_moment = lambda _: next(moments) == point and life.stop(mode)  # noqa: B023
            with suppress(HarnessError):
                await h.delete("r")
            sim.at_moment = lambda _: None
            if not life.stopped_by:
                break
            await sim.until(lambda: sim.life is None)
            h = await sim.open(app)
            gone = point > 1 or mode == "close"  # Once its first commit is made.
            assert ids(h) == ([] if gone else ["r", "r/1", "r/2", "r/3"])
            assert h.journal.latest()[0].seq > last.seq
            await sim.until(lambda: not sim.journal.latest(stream="@erasing"))
            assert bool(traces(file, SECRET)) != gone
    assert point > 8
