"""The client for trio and asyncio."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import aclosing
from dataclasses import dataclass

import anyio
import httpx
import pytest

from harness import Call, JournalError, aio, blocking, connect, connect_async
from harness.agent import Agent, Delta, Offer, Retracted, conversation
from harness.agent.entries import stream_of
from harness.client import link
from harness.journal.inbox import SqliteInbox
from harness.journal.sqlite_reader import SqliteReader
from harness.testing import ScriptedModel
from tests.clients.counting import Count, Tally, app, double
from tests.docs.pages import ROOT


@pytest.fixture
def slow_disk(monkeypatch, log):
    """Holds each commit of an inbox until the event is set, and logs its number of commands."""
    put, go_on = SqliteInbox.put, threading.Event()

    def held(self, *commands, seconds=None):
        log.append(len(commands))
        go_on.wait()
        put(self, *commands, seconds=seconds)

    monkeypatch.setattr(SqliteInbox, "put", held)
    yield go_on
    go_on.set()


async def test_commands_that_come_during_a_commit_share_the_next(location, slow_disk, log):
    async def start(n):
        await client.start(double(n), id=str(n))
        log.append("durable")

    async with aio.connect(location) as client:
        async with anyio.create_task_group() as group:
            group.start_soon(start, 0)
            await log.reaches(1)
            for n in range(1, 31):
                group.start_soon(start, n)
            await anyio.wait_all_tasks_blocked()
            with anyio.move_on_after(0):
                await start(99)
            assert log == [1]
            slow_disk.set()
        assert [each for each in log if each != "durable"] == [1, 30]
        assert sorted(int(record.id) for record in await client.live()) == [*range(31)]


async def test_a_commit_that_fails_fails_all_its_commands_and_no_later_one(location, monkeypatch):
    def full(self, *commands, seconds):
        raise JournalError("the disk is full")

    async def refused(n):
        with pytest.raises(JournalError, match="full"):
            await client.start(double(n))

    async with connect_async(location) as client:
        with monkeypatch.context() as broken:
            broken.setattr(SqliteInbox, "put", full)
            async with anyio.create_task_group() as group:
                for n in range(5):
                    group.start_soon(refused, n)
        await client.start(double(1), id="d")
        assert [record.id for record in await client.live()] == ["d"]


async def test_no_file_is_read_or_written_on_the_event_loop(location, monkeypatch, tmp_path):
    threads = set()

    def noting(method):
        def noted(*arguments, **options):
            threads.add(threading.get_ident())
            return method(*arguments, **options)

        return noted

    for name in ("snapshot", "has_runner", "pending_commands"):
        monkeypatch.setattr(SqliteReader, name, noting(getattr(SqliteReader, name)))
    for name in ("__init__", "put", "close"):
        monkeypatch.setattr(SqliteInbox, name, noting(getattr(SqliteInbox, name)))
    with blocking.open_harness(location, app):
        async with connect_async(location) as client, aclosing(client.watch()) as events:
            tally = await client.start(Tally(), id="t")
            await anext(events), await client.live(), await client.questions(), await tally.state()
            await client.handle("nobody"), await client.answer("nobody", 1)
            await (await client.send(tally, Count(-1))).reply()
            await client.backup(tmp_path / "backup.db")
            assert await tally.result() == []
    assert threads and threading.get_ident() not in threads


async def test_a_cancelled_wait_leaves_the_work_and_the_other_waiters(location, opened):
    async with opened(app), connect_async(location) as client:
        tally = await client.start(Tally())
        with anyio.move_on_after(0.01) as scope:
            await tally.result()
        with pytest.raises(TimeoutError, match="nothing is lost"):
            await tally.result(0)
        await client.send(tally, Count(-1))
        assert (scope.cancelled_caught, await tally.result()) == (True, [])


async def test_a_client_is_closed_although_its_block_is_cancelled(location, monkeypatch, log):
    close, busy = SqliteInbox.close, threading.Event()
    monkeypatch.setattr(SqliteInbox, "close", lambda self: (close(self), log.append("closed")))
    monkeypatch.setattr(link, "_READING_THREADS_MAX", 1)
    with anyio.CancelScope() as scope:
        async with connect_async(location) as client:
            await client.abort("nobody")
            client._link._threads.submit(busy.wait)
            scope.cancel()
    busy.set()
    await log.reaches("closed")
    assert scope.cancelled_caught


async def test_a_wrong_path_is_refused_on_entry_or_at_first_use(tmp_path):
    client = connect_async(tmp_path / "no" / "j.db")
    for use in (
        client.__aenter__,
        client.live,
        lambda: client.result("d"),
        lambda: client.abort("d"),
    ):
        with pytest.raises(JournalError, match="doesn't exist"):
            await use()


async def test_a_watcher_goes_on_through_a_restart(location, opened):
    async with connect_async(location) as client, aclosing(client.watch(stream="s")) as entries:
        for n in range(2):
            await client.append("s", n)
            async with opened():
                assert (await anext(entries)).detail == str(n)


@dataclass
class Basket:
    items: int = 0


async def test_a_conversation_is_held_as_on_a_host(location, opened, ext):
    @ext.tool(approval=True)
    async def refund() -> None: ...

    model = ScriptedModel("One.", Call("refund"))
    clerk = ext.add(Agent("clerk", model=model, instructions="Be brief.", tools=[refund]))
    async with opened(ext) as h, connect_async(location) as client:
        chat, hosts = client.conversation("c", clerk), await conversation(h, "c", clerk)
        assert (await chat.transcript(), await chat.state(Basket)) == ([], Basket())
        assert await chat.ask("Hello", id="s1") == await hosts.ask("Hello", id="s1") == "One."
        await hosts.set_state(Basket(2))
        assert (await chat.read(), await chat.state(Basket)) == (hosts.read(), Basket(2))

        started = await chat.submit("Refund me")
        assert await chat.submissions() == [started]
        await h.idle()
        assert await chat.questions() == hosts.questions() != []
        assert await chat.abort() == 1
        assert (await started.outcome()).status == "aborted"

        for entry in (Delta("a secret", request=77), Retracted(77)):
            await h.append(stream_of("c"), entry)
        seen = []
        async with aclosing(chat.watch(0)) as items:
            while not isinstance(entry := (await anext(items)).entry, Retracted):
                seen.append(entry)
        assert not any(isinstance(each, Offer) for each in seen)
        assert "".join(each.text for each in seen if isinstance(each, Delta)) == "One."


def test_a_synchronous_client_holds_a_conversation_too(location, ext):
    ext.add(Agent("clerk", model=ScriptedModel("One.")))
    with connect(location) as client:
        chat = client.conversation("c", "clerk")
        items, started = chat.watch(), chat.submit("Hello")
        with blocking.open_harness(location, ext):
            assert (started.result(), chat.submissions()) == ("One.", [])
        assert next(items) == chat.read().items[0]


def test_several_uvicorn_workers_need_nothing_else(location):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = "tests.clients.web:app", "--workers", "2", "--fd", str(listener.fileno())
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", *words, "--log-level", "error"],
            cwd=ROOT,
            env=os.environ | {"JOURNAL": str(location)},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    site = httpx.Client(base_url=url, headers={"connection": "close"}, timeout=60, trust_env=False)
    try:
        # With no runner yet, until one worker has found what the other accepted.
        n = 0
        while site.put(f"/{n}").json()["worker"] == site.get(f"/{n}").json()["worker"]:
            n += 1
        with blocking.open_harness(location, app):
            assert site.get(f"/{n}?wait").json()["result"] == 2 * n
    finally:
        site.close()
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_client_that_is_busy_at_a_fork_works_on_both_sides(location):
    program = f"""
import asyncio, os, threading
from harness import Call, aio

client = aio.connect({str(location)!r})

async def work():
    calls = [client.call(Call("double", {{"n": n}})) for n in range(10)]
    assert await asyncio.gather(*calls) == list(range(0, 20, 2))
    assert await client.list(limit=1)

threading.Thread(target=asyncio.run, args=[client.result("never")], daemon=True).start()
asyncio.run(work())
child = os.fork()
asyncio.run(work())
assert not child or os.wait()[1] == 0
"""
    with blocking.open_harness(location, app) as h:
        subprocess.run([sys.executable, "-c", program], check=True)
        assert len(h.list(status="completed")) == 30
