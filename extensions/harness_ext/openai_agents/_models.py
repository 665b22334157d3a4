"""Makes each request of a model a step."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Any, cast

import agents
from agents import Model, ModelProvider, ModelResponse
from openai.types import responses
from pydantic import TypeAdapter

from harness import HarnessError
from harness_ext._frameworks.ledger import Exchange, Listed
from harness_ext.openai_agents import _transcript
from harness_ext.openai_agents._run import AgentRun, current_run

Json = dict[str, Any]
_PARAMETERS = "system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs"
_OFFERED = "@offered"  # Which of the tools and handoffs that a reply calls were there to call.
_usage = TypeAdapter(agents.Usage)
_REPLY_FIELDS = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")
# The rest of a response only repeats the request, with its instructions and tools.
_RESPONSE_FIELDS = {"id", "model", "status", "error", "incomplete_details", "output", "usage"}
_LAST_EVENTS: dict[str, Any] = {
    "response.completed": responses.ResponseCompletedEvent,
    "response.incomplete": responses.ResponseIncompleteEvent,
    "response.failed": responses.ResponseFailedEvent,
    "error": responses.ResponseErrorEvent,
}
_ABANDONED = "abandoned"
_CANCEL_SECONDS_MAX = 60
_THINKING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class Provider(ModelProvider):
    """Gives another provider's models, made durable."""

    def __init__(self, provider: ModelProvider) -> None:
        self.provider = provider

    def get_model(self, model_name: str | None) -> Model:
        return durable_model(self.provider.get_model(model_name))

    async def aclose(self) -> None:
        await self.provider.aclose()


def durable_model(model: Model) -> Model:
    """A copy, since the SDK treats some classes of model specially. The original is still asked."""
    if "durable_original" in vars(model):
        return model

    async def get_response(*args: Any, **named: Any) -> ModelResponse:
        if (run := current_run()) is None:
            return await model.get_response(*args, **named)
        given = dict(zip(_PARAMETERS, args, strict=False)) | named
        return await _whole(run, model, given, lambda: model.get_response(*args, **named))

    def stream_response(*args: Any, **named: Any) -> AsyncIterator[Any]:
        if (run := current_run()) is None:
            return model.stream_response(*args, **named)
        given = dict(zip(_PARAMETERS, args, strict=False)) | named
        return _streamed(run, model, given, lambda: model.stream_response(*args, **named))

    stand_in = copy.copy(model)
    vars(stand_in).update(
        durable_original=model, get_response=get_response, stream_response=stream_response
    )
    return stand_in


async def _request(
    run: AgentRun, model: Model, given: Json, send: Callable[[Exchange], Awaitable[Any]]
) -> Any:
    input = given["input"]
    offered = {tool.name for tool in given["tools"]} | {h.tool_name for h in given["handoffs"]}

    async def send_and_note(exchange: Exchange) -> Any:
        sent = await send(exchange)
        called = sorted(offered.intersection(_names(sent).values()))
        return sent | {_OFFERED: called} if called else sent

    items = [{"role": "user", "content": input}] if isinstance(input, str) else input
    name = getattr(model, "model", None)
    listed = Listed(name, "openai") if isinstance(name, str) else Listed(type(model).__name__, None)
    key, run.turn = await run.key("request"), run.turn + 1
    run.check_reached(run.turn)
    data = await run.request(
        key, listed, lambda: _transcript.news(run, items), len(items), send_and_note, run.requests
    )
    reply = data.get("response", data)
    run.tokens = (reply.get("usage") or {}).get("total_tokens", 0)
    run.names = _names(data)
    run.expect(run.turn, run.names)
    made = [name for turn, name in run.awaited.values() if turn == run.turn]
    if gone := {*data.get(_OFFERED, ()), *made} - offered:
        raise run.gone(min(gone))
    return {name: value for name, value in data.items() if name != _OFFERED}


def _names(data: Json) -> dict[str, str]:
    output = data.get("response", data).get("output", ())
    return {item.get("call_id"): item.get("name") for item in output}


def _as_whole(run: AgentRun, data: Json) -> Json:
    """A stored reply as `run` stores it, though `run_streamed` may have."""
    if "type" not in data:
        return data
    if data["type"] == _ABANDONED:
        raise run.owner.keys.misfit("an earlier run cancelled this stream: restore `run_streamed`")
    if data["type"] != "response.completed":
        raise agents.ModelBehaviorError(f"the stored reply ended with `{data['type']}`")
    response = data["response"]
    used = {name: each for name, each in (response.get("usage") or {}).items() if each is not None}
    usage = {"requests": 1} | used
    return {"response_id": response.get("id"), "output": response["output"], "usage": usage}


def _as_streamed(data: Json) -> Json:
    """A stored reply as `run_streamed` stores it, though `run` may have."""
    if "type" in data:
        return data
    response = {"id": data.get("response_id"), "output": data["output"], "usage": data["usage"]}
    response["status"] = "completed"
    return {"type": "response.completed", "sequence_number": 0, "response": response}


def _dumped(model: Any, **options: Any) -> dict[str, Any]:
    data = model.model_dump(
        mode="json", by_alias=True, exclude_unset=True, warnings=False, **options
    )
    return cast(dict[str, Any], data)


async def _whole(
    run: AgentRun, model: Model, given: Json, ask: Callable[[], Awaitable[ModelResponse]]
) -> ModelResponse:
    reply, sent = None, None

    async def send(exchange: Exchange) -> Any:
        nonlocal reply, sent
        reply = await ask()
        sent = {
            name: getattr(reply, name) for name in _REPLY_FIELDS if getattr(reply, name) is not None
        }
        sent["output"] = [_dumped(item) for item in reply.output]
        sent["usage"] = _usage.dump_python(reply.usage, mode="json")
        _transcript.close(exchange, sent)
        return sent

    data = _as_whole(run, await _request(run, model, given, send))
    if reply is not None and data == sent:
        return reply
    fields = {name: data.get(name) for name in _REPLY_FIELDS}
    stored = ModelResponse([], _usage.validate_python(data["usage"]), **fields)
    stored.output = responses.Response.construct(output=data["output"]).output
    return stored


async def _streamed(
    run: AgentRun, model: Model, given: Json, ask: Callable[[], AsyncIterator[Any]]
) -> AsyncIterator[Any]:
    """Passes events on as they come, and the last one once it is stored."""
    queue: asyncio.Queue[Any] = asyncio.Queue()
    last, sent, abandoned = None, None, False

    async def send(exchange: Exchange) -> Any:
        nonlocal last, sent
        done, said = [], list[str]()
        async with aclosing(cast(Any, ask())) as events:
            async for event in events:
                if abandoned:
                    exchange.fail(None)
                    return {"type": _ABANDONED, "text": "".join(said)}
                if event.type in _LAST_EVENTS:
                    last = event
                    continue
                if event.type == "response.output_item.done":
                    done.append(_dumped(event.item))
                elif event.type == "response.output_text.delta" or event.type in _THINKING:
                    exchange.hear(event.delta, reasoning=event.type in _THINKING)
                    said += [] if event.type in _THINKING else [event.delta]
                queue.put_nowait(event)
        if last is None:
            raise agents.ModelBehaviorError("the stream ended before its final event")
        sent = _dumped(last, exclude={"response"})
        if (response := getattr(last, "response", None)) is not None:
            sent["response"] = _dumped(response, include=_RESPONSE_FIELDS)
            sent["response"]["output"] = sent["response"].get("output") or done
        sent["type"] = last.type
        _transcript.close(exchange, sent.get("response", {}))
        return sent

    def end(step: asyncio.Future[Any]) -> None:
        queue.put_nowait(None)
        if not step.cancelled():
            step.exception()  # Or asyncio would log it, if the reader has gone.

    # Never cancelled, since a rerun would wait for that to happen again.
    step = asyncio.ensure_future(_request(run, model, given, send))
    step.add_done_callback(end)
    try:
        while (event := await queue.get()) is not None:
            yield event
    finally:
        abandoned = True
    data = _as_streamed(step.result())
    if data["type"] == _ABANDONED:  # The reader gets what made it cancel, and time to do so again.
        yield _delta(data["text"], item_id="", output_index=0, content_index=0)
        await asyncio.sleep(_CANCEL_SECONDS_MAX)
        raise HarnessError("an earlier run cancelled this stream, and this one hasn't")
    stored = last if data == sent else _LAST_EVENTS[data["type"]].construct(**data)
    for event in _again(stored) if last is None else ():
        yield event
    yield stored


def _delta(text: str, **place: Any) -> responses.ResponseTextDeltaEvent:
    return responses.ResponseTextDeltaEvent(
        type="response.output_text.delta", delta=text, logprobs=[], sequence_number=0, **place
    )


def _again(last: Any) -> Iterator[Any]:
    """The events of a stored reply, with each text in one piece."""
    for index, item in enumerate(last.response.output if last.type != "error" else ()):
        at: dict[str, Any] = {"output_index": index, "sequence_number": 0}
        yield responses.ResponseOutputItemAddedEvent.construct(
            type="response.output_item.added", item=item, **at
        )
        for number, part in enumerate(item.content if item.type == "message" else ()):
            if part.type == "output_text":
                yield _delta(part.text, item_id=item.id, output_index=index, content_index=number)
        yield responses.ResponseOutputItemDoneEvent.construct(
            type="response.output_item.done", item=item, **at
        )
