import pytest

from harness import Extension, Failed, open_harness
from harness_ext.coding import Workspace
from tests.process.host import running


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


def opened(tmp_path, *spaces):
    ext = Extension("coder")
    for space in spaces:
        ext.add(space)
    return open_harness(tmp_path / "j.db", ext, sync="normal")


async def first_line(h, space, id):
    while "\n" not in (shown := await h.call(space.read_shell(id, wait=0.02))):
        pass
    assert shown.endswith("[Still running]")
    return shown.split("\n")[0]


async def test_a_command_gives_its_output_in_order_and_its_exit_code(tmp_path, space):
    async with opened(tmp_path, space) as h:
        shown = await h.call(space.shell("pwd; echo oops >&2; echo bye; exit 2"))
        assert shown == f"{space.root}\noops\nbye\n[Exit code 2]"
        shown = await h.call(space.shell("seq 100000"))
        assert shown.startswith("1\n") and "characters cut]" in shown and len(shown) < 31_000
        shown = await h.call(space.shell("echo begun; sleep 30", timeout=0.2))
        assert shown.startswith("begun\n[Timed out after")


async def test_a_script_too_long_for_an_argument_runs_like_any_other(tmp_path, space):
    rows = "é\\ $x\n" * 20_000
    script = f"cat > rows <<'END'\n{rows}END\ncat; [ -p /dev/stdin ] || echo no input; exit 3"
    async with opened(tmp_path, space) as h:
        assert await h.call(space.shell(script)) == "no input\n[Exit code 3]"
    assert (tmp_path / "rows").read_text() == rows


async def test_a_command_that_cannot_start_is_not_in_doubt(tmp_path, space):
    other = Workspace(tmp_path, prefix="other_", grant=["NO_SUCH_TOKEN"])
    async with opened(tmp_path, space, other) as h:
        for work in (other.shell("true"), space.shell("echo \0")):
            outcome = await (await h.start(work)).outcome()
            assert (outcome.status, outcome.in_doubt) == ("failed", False)


async def test_a_foreground_command_leaves_nothing_running(tmp_path, space):
    async with opened(tmp_path, space) as h:
        shown = await h.call(space.shell("set -m; nohup sleep 30 &>/dev/null & echo $!"))
        assert not running(shown.split()[0])


async def test_a_background_command_is_read_while_it_runs_and_after(tmp_path, space):
    command = "echo up; until [ -e go ]; do sleep 0.01; done; echo down"
    async with opened(tmp_path, space) as h:
        id = await h.call(space.shell(command, background=True))
        assert await first_line(h, space, id) == "up"
        await h.call(space.write("go", ""))
        assert await h.call(space.read_shell(id, wait=20)) == "up\ndown\n[Exit code 0]"
    async with opened(tmp_path, space) as h:
        assert await h.call(space.stop_shell(id)) == "up\ndown\n[Exit code 0]"


async def test_a_background_command_can_be_stopped(tmp_path, space):
    async with opened(tmp_path, space) as h:
        id = await h.call(space.shell("sleep 30 & echo $!; wait", background=True))
        pid = await first_line(h, space, id)
        assert (await h.call(space.stop_shell(id))).startswith(f"{pid}\n[Ended (aborted)")
        assert not running(pid)


async def test_a_restart_ends_a_background_command_and_keeps_its_output(tmp_path, space):
    async with opened(tmp_path, space) as h:
        id = await h.call(space.shell("echo $$; exec sleep 30", background=True))
        pid = await first_line(h, space, id)
    assert not running(pid)
    async with opened(tmp_path, space) as h:
        shown = await h.call(space.read_shell(id, wait=20))
        assert shown.startswith(f"{pid}\n[Ended (interrupted)")


async def test_only_this_workspaces_commands_can_be_read_or_stopped(tmp_path, space):
    other = Workspace(tmp_path, prefix="other_")
    async with opened(tmp_path, space, other) as h:
        theirs = await h.call(other.shell("sleep 30", background=True), id="theirs")
        for id in (theirs, "theirs", "nothing"):
            with pytest.raises(Failed, match="not a background command"):
                await h.call(space.stop_shell(id))


async def test_a_command_waits_for_approval_and_gets_only_granted_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "granted-token")
    monkeypatch.setenv("OPENAI_API_KEY", "withheld-key")
    space = Workspace(tmp_path, grant=["GH_TOKEN"], approval=True)
    async with opened(tmp_path, space) as h:
        handle = await h.start(space.shell("touch ran; echo $GH_TOKEN,$OPENAI_API_KEY"))
        await h.idle()
        assert not (tmp_path / "ran").exists()
        await h.answer(h.questions()[0].id, True)
        assert await handle.result() == "[REDACTED],\n[Exit code 0]"
