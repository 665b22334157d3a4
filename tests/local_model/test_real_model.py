"""The adapters against llama.cpp's server. See README.md."""

import io
import os
import signal
import subprocess
import sys

import PIL.Image
import pytest

from harness import open_harness
from harness.agent import (
    ContextOverflow,
    Image,
    InputRejected,
    ModelMessage,
    Request,
    Text,
    ToolResult,
    ToolSpec,
    UserMessage,
    conversation,
)
from tests.local_model import weather

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("HARNESS_LOCAL_MODEL"), reason="HARNESS_LOCAL_MODEL is not set"
    ),
    pytest.mark.parametrize("protocol", ["messages", "chat", "responses", "pydantic-ai"]),
]


async def kill_and_resume(protocol, folder, moment):
    child = subprocess.run([sys.executable, weather.__file__, protocol, folder, moment])
    assert child.returncode == -signal.SIGKILL
    app, agent = weather.build(protocol, folder, moment)
    async with open_harness(folder / "chat.db", app) as h:
        chat = await conversation(h, "chat", agent)
        answer = await (await chat.submit(weather.PROMPTS[moment], id="1")).wait()
        # The model may ramble or loop. What matters is that the server took every request.
        assert answer.reason in (None, "length", "turn_limit"), answer.message
        return chat.read()


async def test_a_call_that_a_kill_cuts_off_is_reported_to_the_model_and_not_rerun(
    protocol, tmp_path
):
    transcript = await kill_and_resume(protocol, tmp_path, "tool")
    first, *later = [each for each in transcript.messages if isinstance(each, ToolResult)]
    assert first.error == "interrupted"
    calls = (tmp_path / "calls.txt").read_text().splitlines()
    assert len(calls) == 1 + sum(result.error is None for result in later)
    assert sum(isinstance(each, ModelMessage) for each in transcript.messages) >= 2
    assert transcript.spent.tokens > 100 and not transcript.spent.estimated


async def test_a_reply_that_a_kill_cuts_off_is_kept_and_asked_for_again(protocol, tmp_path):
    transcript = await kill_and_resume(protocol, tmp_path, "stream")
    _, fragment, reply = transcript.messages
    assert fragment.stop == "cut_off" and fragment.text
    assert reply.stop != "cut_off" and len(reply.text) > len(fragment.text)
    assert transcript.spent.requests == 2


async def test_a_request_longer_than_the_context_is_an_overflow(protocol):
    request = Request("", [UserMessage((Text("tea " * 5000),))])
    with pytest.raises(ContextOverflow):
        await weather.model_of(protocol).respond(request, lambda piece: None)


async def test_a_tool_whose_schema_the_server_cant_convert_fails_no_request(protocol):
    odd = {"id": {"type": "string", "pattern": "(?=a)\\d+"}, "rows": {"type": "array"}, "any": True}
    tools = [ToolSpec("find", "Find a row.", {"properties": odd, "anyOf": [{"required": ["id"]}]})]
    request = Request("", [UserMessage((Text("Call find."),))], tools)
    assert (await weather.model_of(protocol).respond(request, lambda piece: None)).parts


async def test_a_picture_for_a_model_without_eyes_is_rejected_input(protocol):
    PIL.Image.new("RGB", (8, 8)).save(out := io.BytesIO(), "PNG")
    request = Request("", [UserMessage((Text("Look."), Image(out.getvalue(), "image/png")))])
    with pytest.raises(InputRejected):
        await weather.model_of(protocol).respond(request, lambda piece: None)
