"""Short ways to make one request."""

import json

import pytest

from harness.agent import ModelError, Request, Text, UserMessage
from tests.providers.server import Raw

HELLO = [UserMessage((Text("Hello"),))]


def only(*dialects):
    return pytest.mark.parametrize("provider", dialects, indirect=True)


async def ask(model, emit=lambda piece: None, messages=HELLO, **fields):
    return await model.respond(Request("Be brief.", messages, **fields), emit)


async def failure(model, **fields) -> ModelError:
    with pytest.raises(ModelError) as caught:
        await ask(model, **fields)
    return caught.value


def stream(*events, media="text/event-stream"):
    return Raw("".join(f"data: {json.dumps(event)}\n\n" for event in events), media)


def chunks(*deltas, finish="stop", **last):
    """A Chat Completions stream with no more in it than the deltas."""
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    ending = {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], **last}
    return stream(*(head | {"choices": [{"index": 0, "delta": d}]} for d in deltas), head | ending)
