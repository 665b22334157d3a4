"""Scripts, tools that are installed late, and processes that outlive a kill."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness import Call, Context, Extension, Retry
from harness.agent import Agent
from harness_ext.codemode import CodeMode
from harness_ext.evals import Case, Restart, Suite, run_suite
from tests.evals.office import create, failed, judge, paid, search, suite_of
from tests.process.host import running


async def test_a_scripts_calls_are_scored_once_each_and_in_order(tmp_path):
    helper = Agent("helper", model=paid(create("b"), "Written"), tools=[create])
    script, seen = CodeMode([create, search, helper]), []
    code = "await search()\nawait create('a')\nawait helper('Write')"
    model = paid(script(code), search(), "Done")
    checks = [lambda trace: seen.extend(trace.calls)]
    steps = "Go", Restart(during=search)
    case = Case("c", *steps, calls=[create("b")], allow=[script], checks=checks)
    cell = await judge(tmp_path, case, model, staff=[script, helper])
    assert cell.message == 'no unexpected effect: it called create(title="a")'
    names = ["run_python", "search", "create", "helper", "create", "search"]
    assert [(call.name, call.error) for call in seen] == [(name, None) for name in names]
    assert seen[3].arguments == {"prompt": "Write"}


async def test_what_a_tools_own_code_calls_is_not_scored(tmp_path):
    @Extension("unused").tool
    async def file_away(ctx: Context) -> str:
        return await ctx.call(create("Copy"))

    case = Case("c", "Go", calls=[file_away], checks=[lambda trace: trace.deps == ["Copy"]])
    assert failed(await judge(tmp_path, case, paid(file_away(), "Done"), staff=[file_away])) == []


@pytest.mark.parametrize(
    ("listed", "expected", "verdict", "requests"),
    [("send", "send", "pass", 2), ("sendd", "send", "error", 0), ("send", "sendd", "error", 0)],
)
async def test_tools_that_a_lifespan_installs_go_by_name(
    tmp_path, listed, expected, verdict, requests
):
    team, late = Extension("team"), Extension("late")

    @late.tool
    async def send() -> None: ...

    @late.tool(read_only=True)
    async def peek() -> None: ...

    @team.lifespan
    async def connect(h):
        h.registry.install(late)
        yield

    model = paid([Call("peek", {}), Call("send", {})], "Done")
    clerk = team.add(Agent("clerk", model=model, tools=["peek", listed]))
    case = Case("c", "Go", calls=[expected])
    suite = Suite(cases=[case], candidates=[clerk], extensions=[team], retry=Retry(1))
    (cell,) = (await run_suite(suite, tmp_path / "evals.db")).cells
    assert (cell.verdict, len(model.requests)) == (verdict, requests), cell.message
    assert ("Is it send?" in cell.message) == (verdict == "error")


KILLED = """
import sys, trio
from harness import Extension
from harness.agent import Agent
from harness.testing import ScriptedModel
from harness_ext.evals import Case, Suite, run_suite
from harness_ext.process import processes, run_process

team = Extension("team")
script = 'echo $$ > "$0/pid"; kill -9 $PPID; exec sleep 30'
model = ScriptedModel(run_process(["sh", "-c", script, sys.argv[1]]))
clerk = team.add(Agent("clerk", model=model, tools=[run_process]))
suite = Suite(cases=[Case("c", "Go")], candidates=[clerk], extensions=[team, processes])
trio.run(run_suite, suite, sys.argv[1] + "/evals.db")
"""


async def test_the_next_run_stops_what_a_killed_attempt_left_running(tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path]
    host = subprocess.run(command, cwd=Path(__file__).parents[2], check=False)
    assert host.returncode == -signal.SIGKILL
    survivor = psutil.Process(pid := int((tmp_path / "pid").read_text()))
    try:
        assert running(pid)
        case = Case("c", "Go", checks=[lambda trace: not running(pid)])
        report = await run_suite(suite_of(case, paid("Done")), tmp_path / "evals.db", fresh=True)
        assert (report.count("pass"), [*tmp_path.glob("*.cells/*/*.unclosed")]) == (1, [])
    finally:
        if running(pid):
            survivor.kill()
