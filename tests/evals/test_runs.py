"""Whole runs: refusals, kills, the command and pytest."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import attrs
import pytest
import trio
from click.testing import CliRunner

from harness import Call, DefinitionError, Extension, HarnessError, open_harness
from harness.agent import Agent, Budget
from harness.cli import main
from harness.testing import ScriptedModel
from harness_ext.evals import Candidate, Case, Command, Restart, Steer, Suite, as_test, run_suite
from harness_ext.openai import OpenAI
from tests.evals.office import USED, create, office, paid, search, suite_of

SUITE = """
import os, signal
from harness import Extension, Retry
from harness.agent import Agent, ModelError, Usage
from harness.testing import ScriptedModel
from harness_ext.evals import Case, Suite, as_test

def reply(request):
    prompt = request.messages[0].text
    with open("paid.txt", "a") as file:
        print(prompt, file=file)
    if prompt == os.environ.get("DIE_AT"):
        os.kill(os.getpid(), int(os.environ["DIE_OF"]))
    return ModelError("down") if prompt == "broken" else [prompt + "\\x1b[2J<&>", Usage(8, 2)]

app = Extension("app")
echo = app.add(Agent("echo", model=ScriptedModel(reply)))
cases = [Case(name, name, text=name) for name in ("a", "b", "c", "d")]
cases += [Case("[bold]wrong", "wrong", text="right"), Case("broken", "broken")]
suite = Suite(cases=cases, candidates=[echo], extensions=[app], concurrency=1, retry=Retry(1))
test_suite = as_test(suite)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("echoes.py").write_text(SUITE)
    yield tmp_path
    sys.modules.pop("echoes", None)


def harness(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def evaluate(*arguments):
    return harness("eval", "evals.db", "echoes.py", *arguments)


def die_at(prompt, of=signal.SIGKILL):
    command = [sys.executable, "-m", "harness", "eval", "evals.db", "echoes.py"]
    env = os.environ | {"DIE_AT": prompt, "DIE_OF": str(int(of))}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def paid_for():
    return Path("paid.txt").read_text().split()


def test_the_command_shows_progress_a_table_and_writes_both_reports(folder):
    result = evaluate("--json", "out.json", "--junit", "out.xml")
    assert result.exit_code == 3 and "[6/6]" in result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    for row in (["run-1", "echo"], ["[bold]wrong", "fail"], ["broken", "error"], ["passed", "4/6"]):
        assert row in rows
    assert "\x1b" not in result.output
    cells = json.loads(Path("out.json").read_text())["cells"]
    assert [cell["verdict"] for cell in cells] == ["pass"] * 4 + ["fail", "error"]
    assert "wrong" in harness("inspect", *cells[4]["inspect"]).stdout
    xml = ElementTree.parse("out.xml").getroot()
    assert [xml.get(name) for name in ("tests", "failures", "errors")] == ["6", "1", "1"]
    assert xml.find(".//failure").text.endswith("wrong\\x1b[2J<&>")


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--case", "a", "--repetitions", "2"], 0, "pass (2/2)"),
        (["--case", "a", "--case", "[bold]wrong"], 1, "1 passed, 1 failed"),
        (["--candidate", "nobody"], 2, "isn't among the candidates"),
        (["--json", "missing/out.json"], 2, "make its folder"),
        (["--junit", "evals.db"], 2, "different files"),
        (["--id", "a/b"], 2, "letters, digits"),
    ],
)
def test_the_exit_status_tells_the_classes_and_a_refusal_apart(folder, arguments, status, said):
    result = evaluate(*arguments)
    assert (result.exit_code, said in result.output) == (status, True)
    assert Path("paid.txt").exists() == (status != 2)


def test_a_module_that_cannot_be_loaded_is_not_a_failure_of_a_candidate(folder):
    assert harness("eval", "evals.db", "echoes:app").exit_code == 2
    Path("faulty.py").write_text("1 / 0")
    result = harness("eval", "evals.db", "faulty.py")
    assert result.exit_code == 2 and "ZeroDivisionError" in result.stderr


def test_a_killed_run_repeats_no_finished_cell(folder):
    assert die_at("c").returncode == -signal.SIGKILL
    assert paid_for() == ["a", "b", "c"]
    changed = evaluate("--case", "a")
    assert changed.exit_code == 2 and "--fresh" in changed.stderr
    assert "[6/6]" in evaluate("--json", "out.json").stderr
    assert sorted(paid_for()) == ["a", "b", "broken", "c", "c", "d", "wrong"]
    report = json.loads(Path("out.json").read_text())
    assert (report["id"], [cell["attempts"] for cell in report["cells"][:3]]) == (
        "run-1",
        [1, 1, 2],
    )


def test_after_ctrl_c_a_fresh_run_pays_for_nothing_more_of_the_old_one(folder):
    stopped = die_at("b", signal.SIGINT)
    assert stopped.returncode == 130 and "Traceback" not in stopped.stderr
    before = paid_for()
    assert "run-2" in evaluate("--fresh", "--case", "a").stdout
    assert paid_for() == [*before, "a"]


def test_a_finished_run_is_repeated_unless_it_is_asked_for_by_id(folder):
    for arguments in ([], [], ["--id", "run-1"]):
        assert evaluate("--case", "a", *arguments).exit_code == 0
    assert paid_for() == ["a", "a"]
    assert evaluate("--case", "b", "--id", "run-1").exit_code == 2


async def test_what_an_interrupted_attempt_spent_stays_on_record(tmp_path):
    async def stall_once(request):
        if scope.cancel_called:
            return ["Done", USED]
        await trio.testing.wait_all_tasks_blocked(0.05)
        scope.cancel()
        await trio.sleep_forever()

    suite = suite_of(Case("c", "Go"), ScriptedModel([search(), USED], stall_once), attempts=1)
    with trio.CancelScope() as scope:
        await run_suite(suite, tmp_path / "evals.db")
    (cell,) = (await run_suite(suite, tmp_path / "evals.db")).cells
    assert (cell.verdict, cell.spent.tokens, cell.wasted.tokens) == ("pass", 20, 10)


async def test_a_run_keeps_to_its_concurrency(tmp_path):
    running, peaks, full = set(), [], trio.Event()

    async def reply(request):
        running.add(me := object())
        peaks.append(len(running))
        if len(running) == 3:
            full.set()
        await full.wait()
        running.remove(me)
        return ["Yes", USED]

    suite = suite_of(Case("c", "Go"), ScriptedModel(reply))
    report = await run_suite(attrs.evolve(suite, repetitions=9, concurrency=3), tmp_path / "e.db")
    assert [cell.repetition for cell in report.cells] == list(range(1, 10))
    assert (report.count("pass"), max(peaks)) == (9, 3)


test_a_case_runs_as_a_test = as_test(
    suite_of(Case("files", "Go", calls=[create("a")]), paid(create("a"), "Done"))
)


def test_under_pytest_a_cell_that_does_not_pass_fails_with_its_reason(folder):
    command = [sys.executable, "-m", "pytest", "-q", "echoes.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert "2 failed, 4 passed" in output
    assert "FAIL [bold]wrong / echo" in output and "ERROR broken / echo" in output


async def test_a_missing_credential_or_program_is_refused_before_anything_runs(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    monkeypatch.setenv("BLANK_KEY", "")
    case, below = Case("c", "Go"), Agent("helper", model=OpenAI("m"))
    for suite, missing in [
        (suite_of(case, paid("Yes"), credentials=["BLANK_KEY"]), "BLANK_KEY"),
        (suite_of(case, paid("Yes"), staff=[below]), "OPENAI_API_KEY"),
        (suite_of(case, Command([tmp_path / "absent"])), "isn't found"),
    ]:
        with pytest.raises(DefinitionError, match=missing):
            await run_suite(suite, tmp_path / "evals.db")
    assert not list(tmp_path.iterdir())


async def test_an_applications_journal_is_left_alone(tmp_path):
    async with open_harness(tmp_path / "app.db", office) as h:
        await h.call(search())
    with pytest.raises(HarnessError, match="other work"):
        await run_suite(suite_of(Case("c", "Go"), paid("Yes")), tmp_path / "app.db")


def checked(*steps, **options):
    return suite_of(Case("c", *steps, **options), paid("Yes"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: checked("Go", calls=["craete"]), "no candidate has. Is it create?"),
        (lambda: checked("Go", allow=["burn"]), "no candidate has"),
        (lambda: checked("Go", Restart(during="burn")), "no candidate has"),
        (lambda: checked("Go", Restart(during="clerk")), "name a tool"),
        (lambda: checked("Go", calls=[Call("create", {"name": "a"})]), "`name`, which it lacks"),
        (lambda: checked("Go", calls="create"), "takes a list"),
        (lambda: checked("Go", text=[7]), "compiled patterns"),
        (lambda: checked("Go", checks=[True]), "take functions"),
        (lambda: checked(), "needs a prompt"),
        (lambda: checked(" "), "none blank"),
        (lambda: checked("Go", Restart()), "needs a prompt"),
        (lambda: checked(Steer("Now", during=search), "Go"), "needs a prompt before"),
        (lambda: Case("a\nb", "Go"), "one line"),
        (lambda: Candidate("c", paid("Yes")), "an Agent or a Command"),
        (lambda: Command("agent --json"), "takes a list"),
        (lambda: suite_of(Case("c", "Go"), paid("Yes"), budget=Budget(usd=1)), "price"),
        (lambda: attrs.evolve(checked("Go"), cases=[Case("c", "Go")] * 2), "rename one"),
        (lambda: attrs.evolve(checked("Go"), extensions=[Extension("e")]), "add the extension"),
        (lambda: attrs.evolve(checked("Go"), concurrency=0), "from 1"),
        (lambda: Suite(cases=[], candidates=[]), "at least one"),
    ],
)
def test_a_suite_that_cannot_work_is_refused_when_it_is_declared(make, message):
    with pytest.raises(DefinitionError, match=message):
        make()


async def test_a_run_outlasts_a_progress_callback_that_raises(tmp_path, caplog):
    report = await run_suite(checked("Go"), tmp_path / "evals.db", on_cell=lambda cell: 1 / 0)
    assert report.count("pass") == 1 and "ZeroDivisionError" in caplog.text
