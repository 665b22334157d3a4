"""Each framework's own client talks to a server on loopback, and its process is really killed."""

import pytest

from harness.agent import ToolCall
from tests.frameworks.killing import kill_and_resume
from tests.frameworks.stories import UNKNOWN
from tests.providers.dialects import Compatible, Responses
from tests.providers.server import Say, serving


class Stored(Responses):
    """Unlike our own adapter, the SDK leaves most options to the server."""

    def check(self, body):
        assert body["input"]


@pytest.fixture(params=[("pydantic-ai", Compatible), ("responses", Stored)], ids=lambda p: p[0])
def provider(request):
    with serving(request.param[1]()) as provider:
        provider.kind = request.param[0]
        yield provider


def test_a_call_that_a_kill_cuts_off_is_reported_to_the_model_and_not_rerun(provider, tmp_path):
    provider.script += Say(ToolCall("c1", "get_weather", '{"city": "Oslo"}')), Say("No idea.")
    outcome, chat, calls = kill_and_resume(
        provider.kind, provider.url, "m", tmp_path, "Weather?", in_tool=True
    )
    assert (outcome.unwrap(), calls, len(provider.bodies)) == ("No idea.", 1, 2)
    assert UNKNOWN in str(provider.bodies[1])
    assert (chat.spent.tokens, chat.spent.usage.cache_read_tokens) == (240, 120)


def test_a_reply_that_a_kill_cuts_off_is_kept_and_asked_for_again(provider, tmp_path):
    provider.script += Say("It rains", keep=2, then="hang"), Say("It snows.")
    outcome, chat, _ = kill_and_resume(
        provider.kind, provider.url, "m", tmp_path, "Weather?", in_tool=False
    )
    _, fragment, reply = chat.messages
    assert (fragment.stop, fragment.text[:4], reply.text) == ("cut_off", "It r", "It snows.")
    assert outcome.unwrap() == "It snows." and chat.spent.requests == 2
