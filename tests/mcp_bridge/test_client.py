"""A server's tools as durable tools, against real server processes."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import aclosing, contextmanager
from pathlib import Path

import anyio
import pytest

import harness.aio
from harness import Failed, open_harness
from harness.agent import Agent, Image, Text
from harness.testing import ScriptedModel
from harness_ext.mcp import McpServer

SERVER = [sys.executable, Path(__file__).with_name("servers.py")]
SAFE = ["die_once_safely", "stall_once_safely"]


def calls_in(folder):
    return (folder / "calls").read_text().split()


async def until(condition):
    while not condition():
        await anyio.sleep(0.01)


async def half_way(h, work, id):
    async with aclosing(h.watch()) as events:
        handle = await h.start(work, id=id)
        while (await anext(events)).kind != "details":
            pass
    return handle


async def test_an_agent_commits_to_a_real_repository_through_mcp_server_git(tmp_path):
    repo = str(tmp_path / "repo")

    def run_git(*args):
        return subprocess.check_output(["git", "-C", repo, *args], text=True)

    os.mkdir(repo)
    run_git("init", "-q")
    run_git("config", "user.name", "Test")
    run_git("config", "user.email", "test@example.com")
    Path(repo, "tea.txt").write_text("green")
    command = [sys.executable, "-m", "mcp_server_git", "--repository", repo]
    git = McpServer("git", command=command, prefix="", trust_hints=True)
    model = ScriptedModel(
        git.call("git_add", repo_path=repo, files=["tea.txt"]),
        git.call("git_commit", repo_path=repo, message="Add tea"),
        git.call("git_reset", repo_path=repo),
        "Done.",
    )
    clerk = git.add(Agent("clerk", model=model, tools=["git_add", "git_commit"]))
    async with open_harness(tmp_path / "j.db", git) as h:
        assert "tea.txt" in await h.call(git.call("git_status", repo_path=repo))
        assert await h.call(clerk("Commit it.")) == "Done."
        replays = [h.registry.definitions[f"git_{n}"].replay for n in ("status", "add", "commit")]
        assert replays == ["safe", "safe", "unsafe"]
        assert h.list(name="git_reset") == []
    assert run_git("log", "--format=%s") == "Add tea\n"


async def cross_the_bridge(opened, desk, folder):
    async with opened(folder / "j.db", desk) as h:
        assert await h.call(desk.call("photo")) == [Text("Look:"), Image(b"\x89PNG", "image/png")]
        with pytest.raises(Failed, match=r"ToolError: .*not today"):
            await h.call(desk.call("refuse"))

        handle = await half_way(h, desk.call("stall_once"), "stall")
        await handle.abort()
        assert (await handle.outcome()).details == {
            "progress": 1,
            "total": 2,
            "message": "half way",
        }
        await until(lambda: calls_in(folder) == [handle.idempotency_key, "cancelled"])

        await h.call(desk.call("learn"))
        await until(lambda: "desk_trick" in h.registry.definitions)
        assert await h.call(desk.call("trick")) == "new"


async def test_results_progress_cancellation_the_key_and_new_tools_cross(tmp_path):
    await cross_the_bridge(open_harness, McpServer("desk", command=[*SERVER, tmp_path]), tmp_path)


def test_they_cross_on_asyncio_too(tmp_path):
    desk = McpServer("desk", command=[*SERVER, tmp_path])
    asyncio.run(cross_the_bridge(harness.aio.open_harness, desk, tmp_path))


async def test_a_server_that_dies_is_started_again_and_only_safe_calls_are_repeated(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setenv("HOST_TOKEN", "private")
    desk = McpServer("desk", command=[*SERVER, tmp_path], env={"GIVEN": "yes"}, safe=SAFE)
    async with open_harness(tmp_path / "j.db", desk) as h:
        os.kill(await h.call(desk.call("pid")), signal.SIGKILL)
        await until(lambda: "lost the MCP server desk" in caplog.text)

        unsafe = await h.start(desk.call("die_once"))
        assert "its effect is unknown" in (await unsafe.outcome()).message
        safe = await h.start(desk.call("die_once_safely"))
        assert await safe.result() == "survived"
        assert calls_in(tmp_path) == [unsafe.idempotency_key, *[safe.idempotency_key] * 2]

        assert await h.call(desk.call("variable", name="GIVEN")) == "yes"
        assert await h.call(desk.call("variable", name="HOST_TOKEN")) is None
        pid = await h.call(desk.call("pid"))
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_a_restart_sends_again_only_what_was_safe_then_and_is_safe_now(tmp_path):
    desk = McpServer("desk", command=[*SERVER, tmp_path], safe=["stall_once_safely"])
    by_name = desk.on_demand[1]("desk_stall_once_safely")
    async with open_harness(tmp_path / "j.db", desk) as h:
        unsafe = await half_way(h, desk.call("stall_once"), "unsafe")
        safe = await half_way(h, desk.call("stall_once_safely"), "safe")
        await half_way(h, by_name, "by-name")
        keys = unsafe.idempotency_key, safe.idempotency_key
    async with open_harness(tmp_path / "j.db", desk) as h:
        assert (await (await h.handle("unsafe")).outcome()).code == "interrupted"
        assert await h.call(desk.call("stall_once_safely"), id="safe") == "through"
        assert await h.call(by_name, id="by-name") == "through"
        demoted = (await half_way(h, desk.call("stall_once_safely"), "demoted")).idempotency_key
    async with open_harness(tmp_path / "j.db", McpServer("desk", command=[*SERVER, tmp_path])) as h:
        assert (await (await h.handle("demoted")).outcome()).code == "interrupted"
    assert [calls_in(tmp_path).count(key) for key in (*keys, demoted)] == [1, 2, 1]


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        yield listening


@contextmanager
def serving(listener, folder, *flags):
    command = [*SERVER, folder, str(listener.fileno()), *flags]
    with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_they_cross_http_and_a_call_that_a_death_cuts_off_is_not_repeated(tmp_path, listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    desk = McpServer("desk", url=url, headers={"x-team": "tea"})
    with serving(listener, tmp_path) as first:
        await cross_the_bridge(open_harness, desk, tmp_path)
        async with open_harness(tmp_path / "j.db", desk) as h:
            cut_off = await h.start(desk.call("die_once"))
            assert "its effect is unknown" in (await cut_off.outcome()).message
            first.wait()
            with serving(listener, tmp_path):
                assert await h.call(desk.call("header", name="x-team")) == "tea"
            assert calls_in(tmp_path).count(cut_off.idempotency_key) == 1

            # With nobody listening the call can't have been sent, so even an unsafe one is retried.
            listener.close()
            async with aclosing(h.watch()) as events:
                await h.start(desk.call("pid"))
                while (event := await anext(events)).kind not in ("retry", "ended"):
                    pass
            assert event.kind == "retry" and "ServerUnavailable" in event.detail


async def test_a_lost_session_is_renewed_and_a_failed_resumption_repeats_nothing(
    tmp_path, listener
):
    desk = McpServer("desk", url=f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")
    with serving(listener, tmp_path, "legacy") as first:
        async with open_harness(tmp_path / "j.db", desk) as h:
            first.kill()
            first.wait()
            with serving(listener, tmp_path, "legacy") as second:
                listener.close()
                assert await h.call(desk.call("pid"), id="renewed") == second.pid
                assert h.record("renewed").attempt > 1
                handle = await half_way(h, desk.call("stall_once"), "stall")
            assert "its effect is unknown" in (await handle.outcome()).message
            assert h.record("stall").attempt == 1
