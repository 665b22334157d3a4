"""Outside programs as candidates."""

import json
from pathlib import Path

import pytest

from harness.journal import open_reader
from harness_ext.evals import REPLY, Case, Restart, Spending, Steer
from tests.evals.office import CAPS, SECRET, failed, judge, program


async def test_a_command_is_scored_by_its_lines_and_its_transcript_is_kept(tmp_path):
    body = """
        print("starting up"); say("log"); print("[1]")
        for name in ("look", "finish", "create"): say("call", name=name, arguments={"n": 1})
        used(7, usd=0.001); say("answer", text=request["prompt"].upper())
    """
    command = program(body, tools=["finish", "create"], read_only=["look"])
    cell = await judge(tmp_path, Case("c", "Go", calls=["finish"], text="GO"), command)
    assert (failed(cell), cell.spent) == (["no unexpected effect"], Spending(7, 10**6))
    assert [call.name for call in cell.calls] == ["finish", "create"]
    with open_reader(cell.inspect[0]) as journal:
        output = journal.record(cell.inspect[1]).output
    assert '"prompt": "Go"' in output and "starting up" in output


async def test_a_command_gets_only_the_credentials_that_it_declares(tmp_path, monkeypatch):
    host = {"OPENAI_API_KEY": SECRET, "ANTHROPIC_API_KEY": "other-key", "GITHUB_TOKEN": "a-token"}
    for name, value in (host | {"REGION": "north"}).items():
        monkeypatch.setenv(name, value)
    body = f"""
        seen = {{name: os.environ.get(name) for name in {[*host, "REGION"]}}}
        with open(os.environ["HARNESS_EVAL_TRACE"], "w") as file: json.dump(seen, file)
        used(1); say("answer", text=seen["OPENAI_API_KEY"])
    """
    cell = await judge(tmp_path, Case("c", "Go"), program(body), credentials=["OPENAI_API_KEY"])
    (trace,) = Path(f"{tmp_path}/evals.db.cells").glob("*/trace")
    seen = {name: value for name, value in json.loads(trace.read_text()).items() if value}
    assert seen == {"OPENAI_API_KEY": SECRET, "REGION": "north"}
    assert cell.answers == ["[REDACTED]"]


@pytest.mark.parametrize(
    ("body", "wrong", "tokens"),
    [
        ("used(130, usd=0.02)", ["tokens", "cost", "text 'Yes'"], 130),
        ("used(100, usd=0.01); say('call', name='pay')", ["text 'Yes'"], 100),
        ("for n in (60, 60, 100, 100): used(n, usd=0, request='a')", ["text 'Yes'"], 100),
        ("say('answer', text='Yes'); used(100, usd=0.01)", [], 100),
    ],
)
async def test_a_command_is_stopped_at_its_budget(tmp_path, body, wrong, tokens):
    command = program(body + "\nsignal.pause()")
    cell = await judge(tmp_path, Case("c", "Go", text="Yes"), command, budget=CAPS)
    assert (cell.verdict, cell.attempts, cell.spent.tokens) == ("fail", 1, tokens)
    assert failed(cell) == ["budget stop", *wrong]


async def test_a_command_is_steered_and_restarted_and_told_what_is_left(tmp_path):
    body = """
        used(10, usd=0, request=1)
        if request["turn"] == 1 and not request["resumed"]:
            say("call", name="pay"); signal.pause()
        say("answer", text=f"{request['tokens_left']} {[s['text'] for s in request['steer']]}")
    """
    case = Case("c", "One", Restart(during="pay"), "Two", Steer("Now", during=REPLY), calls=["pay"])
    cell = await judge(tmp_path, case, program(body, tools=["pay"]), budget=CAPS)
    assert (cell.message, cell.answers, cell.spent.tokens) == ("", ["90 []", "80 ['Now']"], 30)


@pytest.mark.parametrize(
    ("body", "verdict", "message"),
    [
        ("sys.exit('out of ideas')", "fail", "status 1 with no answer. out of ideas"),
        ("used(1)", "fail", "status 0 with no answer"),
        ("used(1); say('answer', text='Yes'); sys.exit(4)", "fail", "status 4 after its answer"),
        ("say('error', message='provider is down'); signal.pause()", "error", "provider is down"),
        ("used(-5)", "error", "usage line breaks the protocol"),
        ("say('answer', text='Yes')", "error", "usage wasn't reported"),
    ],
)
async def test_what_goes_wrong_with_a_command_is_classed(tmp_path, body, verdict, message):
    cell = await judge(tmp_path, Case("c", "Go"), program(body))
    assert (cell.verdict, cell.attempts) == (verdict, 1 if verdict == "fail" else 2)
    assert message in cell.message


async def test_a_cap_in_dollars_needs_the_command_to_report_dollars(tmp_path):
    command = program("used(1); say('answer', text='Yes')")
    assert (await judge(tmp_path, Case("c", "Go"), command, budget=CAPS)).verdict == "error"


async def test_a_command_that_hangs_fails(tmp_path):
    cell = await judge(tmp_path, Case("c", "Go", timeout=0.1), program("signal.pause()"))
    assert cell.verdict == "fail" and "timeout" in cell.message
