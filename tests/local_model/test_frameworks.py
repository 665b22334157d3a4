"""Agents of other frameworks, killed as they talk to llama.cpp's server. See README.md."""

import os

import pytest

from harness.agent import ModelMessage, ToolResult
from harness.journal import open_reader
from tests.frameworks.offline import OFFLINE
from tests.local_model.weather import PROMPTS

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("HARNESS_LOCAL_MODEL"), reason="HARNESS_LOCAL_MODEL is not set"
    ),
    pytest.mark.parametrize("kind", ["pydantic-ai", "chat", "responses"]),
]
# The model may ramble or loop. What matters is that the server took every request.
RAMBLING = (None, "MaxTurnsExceeded", "UsageLimitExceeded", "ModelBehaviorError")


@pytest.fixture
def kill(kind, tmp_path, monkeypatch):
    from tests.frameworks.killing import kill_and_resume

    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    url = os.environ["HARNESS_LOCAL_MODEL"]
    return lambda moment: kill_and_resume(
        kind, url, "smol", tmp_path, PROMPTS[moment], in_tool=moment == "tool"
    )


def test_a_call_that_a_kill_cuts_off_is_reported_to_the_model_and_not_rerun(kill, tmp_path):
    outcome, chat, calls = kill("tool")
    first, *later = [each for each in chat.messages if isinstance(each, ModelMessage)]
    cut = [
        m.call_id for m in chat.messages if isinstance(m, ToolResult) and m.error == "interrupted"
    ]
    assert later and cut and cut == [call.id for call in first.calls]  # It may ask twice at once.
    with open_reader(tmp_path / "desk.db") as journal:
        steps = [each for each in journal.below("job") if each.name == "get_weather"]
    assert calls == 1 + sum(step.status == "completed" for step in steps)
    assert outcome.exception in RAMBLING and chat.spent.tokens > 100 and not chat.spent.estimated


def test_a_reply_that_a_kill_cuts_off_is_kept_and_asked_for_again(kill):
    outcome, chat, _ = kill("stream")
    _, fragment, reply = chat.messages
    assert fragment.stop == "cut_off" and 0 < len(fragment.text) < len(reply.text)
    assert outcome.exception in RAMBLING and chat.spent.requests == 2
