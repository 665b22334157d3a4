"""Pruning and backups."""

import shutil
import stat
from functools import partial

import pytest
import trio

from harness import (
    Context,
    Done,
    Failed,
    Handle,
    HarnessError,
    JournalError,
    Receive,
    Signal,
    Task,
    connect,
    open_harness,
    phase,
)
from harness.agent import Agent, list_conversations, read_conversation
from harness.journal import copy_journal, open_reader
from harness.testing import ScriptedModel

DAY = 86_400


class Go(Signal):
    about: str = ""


class Clock:
    seconds = 1_800_000_000.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def app(ext, log):
    @ext.tool
    async def echo(text: str) -> str:
        log.append(text)
        return text

    @ext.task
    class Waits(Task[str]):
        other: Handle[str] | None = None

        @phase
        async def start(self, ctx):
            await ctx.call(echo("child"))
            return Receive(Go, then=self.end)

        @phase
        async def end(self, ctx, go: Go):
            return Done(await self.other.result() if self.other else "alone")

    ext.echo, ext.Waits = echo, Waits
    return ext


def ids(h):
    return sorted(record.id for record in h.list(limit=10_000))


async def test_only_trees_that_ended_long_enough_ago_are_removed(opened, app, clock):
    async with opened(app, clock=clock) as h:
        await h.start_all({"old": app.Waits(), "late": app.Waits(), "old-live": app.Waits()})
        await h.send("old", Go(), key="k")
        await h.idle()
        clock.seconds += 10 * DAY
        await h.send("late", Go())
        await h.idle()
        assert await h.prune(DAY) == 2
        assert ids(h) == ["late", "late/1", "old-live", "old-live/1"]
        assert not {"old", "old/1"} & {event.task for event in h.journal.events()}
        assert h.journal.signals_to("old") == []


async def test_what_live_work_has_a_handle_to_is_kept_at_any_remove(opened, app):
    async with opened(app) as h:
        first = await h.start(app.echo("kept"), id='a "quoted"/id')
        second = await h.start(app.Waits(first), id="second")
        await h.send(second, Go())
        await h.start(app.Waits(second), id="live")
        await h.call(app.echo("x"), id="unneeded")
        await h.idle()
    async with opened(app) as h:
        assert await h.prune(0) == 1
        await h.send("live", Go())
        assert await (await h.handle("live")).result() == "kept"
        assert await h.prune(0) == 5


async def test_what_a_waiting_signal_names_is_kept(opened, app):
    class Later(Signal):
        about: str

    async with opened(app) as h:
        await h.call(app.echo("x"), id="old")
        await h.send(await h.start(app.Waits()), Later("old"))
        assert await h.prune(0) == 0


async def test_work_that_starts_during_a_prune_keeps_what_it_names(opened, app):
    async with opened(app) as h:
        oldest = await h.start(app.echo("kept"), id="oldest")
        await h.start_all([app.echo("x")] * 1000)
        await h.idle()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(h.prune, 0)
            while len(h.list(limit=1001)) == 1001:
                await trio.lowlevel.checkpoint()
            late = await h.start(app.Waits(oldest), id="late")
        await h.send(late, Go())
        assert await late.result() == "kept"
        assert ids(h) == ["late", "late/1", "oldest"]


async def test_a_finished_task_stays_while_its_background_work_goes_on(opened, app):
    @app.tool
    async def spawn(ctx: Context) -> None:
        ctx.start(app.Waits(), background=True)

    async with opened(app) as h:
        await h.call(spawn(), id="s")
        await h.idle()
        assert await h.prune(0) == 0
        await h.send("s/1", Go())
        await h.idle()
        assert await h.prune(0) == 3


async def test_retried_work_is_as_old_as_its_last_end(opened, app, clock, log):
    stage = "fails late"

    @app.tool(replay="safe")
    async def order(ctx: Context) -> None:
        assert stage != "fails early"
        await ctx.call(app.echo("charge"))
        assert stage != "fails late"

    async with opened(app, clock=clock) as h:
        with pytest.raises(Failed):
            await h.call(order(), id="o")
        clock.seconds += 10 * DAY
        stage = "fails early"
        await (await h.retry("o")).outcome()
        assert await h.prune(DAY) == 0
        stage = "mended"
        await (await h.retry("o")).result()
        assert await h.prune(0) == 2
    assert log == ["charge"]


async def test_a_named_conversation_outlives_its_runs_and_an_unnamed_one_does_not(opened, ext):
    clerk = ext.add(Agent("clerk", model=ScriptedModel("One.", "Two.")))
    async with opened(ext) as h:
        await h.call(clerk("Hello", conversation="chat"))
        await h.call(clerk("Hello"), id="once")
        await h.prune(0)
    async with opened(ext) as h:
        assert read_conversation(h.journal, "@once") is None
        assert await h.call(clerk("Again", conversation="chat")) == "Two."
        assert "chat" in list_conversations(h.journal)


async def test_the_file_shrinks(opened, app, location):
    async with opened(app) as h:
        await h.start_all([app.echo(f"{n} {'x' * 20_000}") for n in range(300)])
        await h.idle()
    full = location.stat().st_size
    async with opened(paused=True) as h:
        await h.prune(0)
    assert location.stat().st_size < full / 50


async def test_a_cursor_is_never_given_out_twice(crashing, opened, app):
    async with opened(app) as h:
        await h.call(app.echo("x"))
        (last,) = h.journal.latest()
        await h.prune(0)
        assert h.journal.latest()[0].seq > last.seq


async def test_two_prunes_at_once_count_each_record_once(opened, app):
    counts = []

    async def prune():
        counts.append(await h.prune(0))

    async with opened(app) as h:
        await h.start_all([app.echo("x")] * 500)
        await h.idle()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(prune)
            nursery.start_soon(prune)
    assert sum(counts) == 500


async def test_a_client_is_answered_during_a_prune_that_it_asked_for(opened, app, location):
    async with opened(app) as h:
        await h.start_all([app.echo("x")] * 500)
        await h.idle()
    with connect(location) as client:
        gone = client.start(app.echo("gone"))
        async with opened(app):
            await trio.to_thread.run_sync(gone.result)
        pruned, started = client.prune(0), client.start(app.Waits(), id="new")
        async with opened(app) as h:
            assert await trio.to_thread.run_sync(pruned.reply) == 501
            assert started.reply(0).id == "new"
        with pytest.raises(HarnessError, match="pruned"):
            gone.result()


async def test_a_backup_of_a_busy_journal_is_one_moment_and_can_run(opened, app, tmp_path):
    async def keep_busy():
        while True:
            await h.start_all([app.Waits()] * 5)
            await h.idle()

    copy = tmp_path / "copy.db"
    async with opened(app, sync="normal") as h, trio.open_nursery() as nursery:
        await h.start(app.Waits(), id="w")
        await h.idle()
        nursery.start_soon(keep_busy)
        await h.backup(copy)
        nursery.cancel_scope.cancel()
    assert [file.name for file in tmp_path.glob("copy*")] == ["copy.db"]
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    async with open_harness(copy, app, paused=True) as h:
        started = {e.task for e in h.journal.events(0, 10**6) if e.kind == "started"}
        assert started == {record.id for record in h.journal.records()}
        assert await h.restore()
        await h.resume()
        await h.send("w", Go())
        assert await (await h.handle("w")).result() == "alone"


async def test_a_copy_has_the_signals_and_commands_that_wait(opened, app, location, tmp_path):
    async with opened(app) as h:
        await h.start(app.Waits(), id="w")
        await h.idle()
    async with opened() as h:  # With no code, the signal stays queued.
        await h.send("w", Go(), key="once")
    with connect(location) as client:
        client.start(app.echo("queued"), id="q")
    copy_journal(partial(open_reader, location), tmp_path / "copy.db")
    async with open_harness(tmp_path / "copy.db", app, paused=True) as h:
        await h.restore()
        await h.resume()
        assert (await (await h.handle("q")).outcome()).in_doubt  # The original may have run it.
        await h.settle("q", no_effect=True)
        assert await (await h.retry("q")).result() == "queued"
        assert await (await h.handle("w")).result() == "alone"
        assert await h.send("w", Go(), key="once") == "duplicate"


async def test_a_backup_overwrites_nothing(opened, app, location, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    async with opened(app) as h:
        for to in (location, tmp_path / "notes.txt", tmp_path, tmp_path / "no" / "x.db"):
            with pytest.raises(JournalError, match=r"exist|not a file"):
                await h.backup(to)
    assert (tmp_path / "notes.txt").read_text() == "mine"


async def test_a_copy_that_fails_leaves_nothing(opened, app, location, tmp_path):
    async with opened(app) as h:
        await h.start_all([app.echo("x" * 500)] * 500)
        await h.idle()
    shutil.copy(location, torn := tmp_path / "torn.db")
    with torn.open("r+b") as file:
        file.seek(torn.stat().st_size // 2)
        file.write(b"\xff" * 50_000)
    with pytest.raises(JournalError, match="damaged"):
        copy_journal(partial(open_reader, torn), tmp_path / "copy.db")
    assert not list(tmp_path.glob("copy*"))
