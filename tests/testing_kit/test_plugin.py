"""The kit in a user's own pytest project, under each plugin for async tests."""

import subprocess
import sys

import pytest

TESTS = """
import anyio, pytest, sniffio
from harness import Extension
from harness.testing import every_crash

app = Extension("app")
{header}

@app.tool(replay="safe")
async def nap() -> str:
    await anyio.sleep(86400)
    return sniffio.current_async_library()

@every_crash(app, modes=["crash"])
async def test_sweep(trial):
    assert (await trial.run(nap())).value == {loop!r}

{mark}
async def test_steps(harness_sim):
    await (await harness_sim.open(app)).start(nap(), id="n")
    await harness_sim.stop(when=lambda: harness_sim.journal.record("n").began_ms)
    assert await (await harness_sim.open(app)).call(nap(), id="n") == {loop!r}
"""
WITH_A_FIXTURE = """
{fixture}
async def h(harness_sim):
    yield (h := await harness_sim.open(app))
    await h.append("test", "it is still open")

{mark}
async def test_fixture(h):
    assert await h.call(nap()) == {loop!r}
"""
ANYIO = "pytestmark = pytest.mark.anyio\n@pytest.fixture\ndef anyio_backend(): return {!r}"
SETTING = "harness_event_loop = asyncio"
PLAIN = "@pytest.fixture"
PROJECTS = {
    "trio": {"loop": "trio", "fixture": PLAIN},
    "the setting alone": {
        "loop": "asyncio",
        "settings": f"{SETTING}\ntrio_mode = true",
        "without": "asyncio",
    },
    "pytest-asyncio, auto": {
        "loop": "asyncio",
        "settings": f"{SETTING}\nasyncio_mode = auto",
        "fixture": PLAIN,
        "without": "trio",
    },
    "pytest-asyncio, a loop for the module": {
        "loop": "asyncio",
        "settings": SETTING,
        "header": "import pytest_asyncio",
        "mark": "@pytest.mark.asyncio(loop_scope='module')",
        "fixture": "@pytest_asyncio.fixture(loop_scope='module')",
    },
    "anyio on asyncio": {"loop": "asyncio", "header": ANYIO.format("asyncio"), "fixture": PLAIN},
    "anyio on trio": {"loop": "trio", "header": ANYIO.format("trio"), "fixture": PLAIN},
}


@pytest.mark.parametrize("name", PROJECTS)
def test_sweeps_and_simulations_run_on_the_projects_loop_in_virtual_time(tmp_path, name):
    project = {"header": "", "mark": "", "settings": "", "without": ""} | PROJECTS[name]
    source = TESTS + WITH_A_FIXTURE * ("fixture" in project)
    (tmp_path / "test_app.py").write_text(source.format(**project))
    (tmp_path / "pytest.ini").write_text(f"[pytest]\n{project['settings']}")
    plugins = [f"-pno:{each}" for each in ("hypothesispytest", project["without"]) if each]
    command = [sys.executable, "-m", "pytest", "-v", *plugins]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert f" {2 + ('fixture' in project)} passed" in ran.stdout and not ran.returncode, ran.stdout
    # Either side of four commits: the open, the start, the result and the close.
    assert "every_crash tried 8 points in 1 test\n      8 test_app.py::test_sweep" in ran.stdout
