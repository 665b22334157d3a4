"""Reads a streamed reply from an HTTP response."""

import abc
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import anyio
import httpx2
import msgspec

from harness.agent import Emit, ModelMessage, Part, Reasoning, Text, Usage
from harness_ext._models.failures import Failure, failure_of

Json = dict[str, Any]
Piece = Text | Reasoning | Usage

_EVENT_BYTES_MAX = 64 * 2**20
_ERROR_BYTES_MAX = 2**20
# How long the end of the response may follow the final event, for its connection to be reused.
_DRAIN_SECONDS = 0.25


class Reply(abc.ABC):
    """Puts one reply together from a protocol's events."""

    begun = False
    over: ModelMessage | None = None
    """Set by an event that gives the reply and that nothing follows."""

    @abc.abstractmethod
    def take(self, event: Json) -> Iterator[Piece]:
        """What is new in this event."""

    @abc.abstractmethod
    def events_of(self, whole: Json) -> list[Json]:
        """The events for a reply that a server sent in one piece."""

    def whole(self) -> ModelMessage | None:
        """The reply, or None if its final event hasn't come."""
        return self.over


async def read(response: httpx2.Response, reply: Reply, emit: Emit) -> ModelMessage:
    """The whole reply, with its pieces passed to `emit` as they come."""
    media = response.headers.get("content-type", "untyped")
    if not response.is_success:
        text = await _text(response, _ERROR_BYTES_MAX)
        raise failure_of(text, response.status_code, response.headers)
    if media.startswith("application/json"):
        text = await _text(response, _EVENT_BYTES_MAX)
        for piece in _pieces(text, "", reply, is_whole=True):
            emit(piece)
    else:
        response.headers["content-type"] = "text/event-stream"  # Proxies lose or change it.
        await _follow(response, reply, emit)
    if whole := reply.whole():
        return whole
    if "event-stream" not in media and not reply.begun:
        raise Failure(f"its answer is {media}, not a stream: check `base_url`", retryable=False)
    raise Failure("the stream ended before its final event", retryable=True)


async def _text(response: httpx2.Response, bytes_max: int) -> str:
    data, chunks = bytearray(), response.aiter_bytes()
    try:
        async for chunk in chunks:
            data += chunk
            if len(data) > bytes_max:
                break
    finally:
        await _leave(chunks, 0)
    return data.decode(errors="replace")


async def _follow(response: httpx2.Response, reply: Reply, emit: Emit) -> None:
    events, patience = aiter(httpx2.EventSource(response, _EVENT_BYTES_MAX)), 0.0
    try:
        async for event in events:
            if (data := event.data.strip()) == "[DONE]":
                break
            if data and event.event not in ("ping", "keepalive"):
                for piece in _pieces(event.data, event.event, reply):
                    emit(piece)
            if reply.over:
                break
        patience = _DRAIN_SECONDS
    finally:
        await _leave(events, patience)


async def _leave(rest: Any, patience_seconds: float) -> None:
    # Only an end or an exception from inside unwinds the HTTP library's nested generators.
    with anyio.move_on_after(patience_seconds), suppress(httpx2.HTTPError):
        async for _ in rest:
            pass


def _pieces(data: str, name: str, reply: Reply, *, is_whole: bool = False) -> Iterator[Piece]:
    if name == "error":
        raise failure_of(data)
    try:
        if (event := decoded(data)) is None:
            return
        if event.get("error") or "error" in (event.get("type"), event.get("object")):
            if event.get("usage"):
                yield from reply.take({"type": "", "usage": event["usage"]})
            raise failure_of(event)
        for each in reply.events_of(event) if is_whole else [{"type": name} | event]:
            reply.begun = True
            yield from reply.take(each)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        why = f"{type(error).__name__}: {error}"
        raise Failure(f"it sent an event that can't be read ({why})", retryable=True) from None


def decoded(text: str) -> Any:
    """JSON, even with the lone surrogates or the NaN that only the slower parser takes."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(text)


def text_of(value: object) -> str:
    """A field of an event that holds text, if it holds anything."""
    if value is not None and not isinstance(value, str):
        raise TypeError(f"text was expected, not {type(value).__name__}")
    return value or ""


def arguments_of(value: object) -> str:
    """A call's arguments as text, which some servers send as an object."""
    return json.dumps(value) if isinstance(value, (dict, list)) else text_of(value)


def other_fields(item: Json, *known: str) -> Json:
    """What a server added of its own, and may need back."""
    return {name: value for name, value in item.items() if value and name not in known}


def data_of(part: Part, origin: str | None) -> Json:
    """What a part holds for the server, if that server gave it."""
    return part.data if origin and part.data and part.data.get("origin") == origin else {}


def said(message: ModelMessage) -> list[Part]:
    """A reply's parts, without reasoning that nothing follows, which providers refuse."""
    parts = list(message.parts)
    while parts and isinstance(parts[-1], Reasoning):
        parts.pop()
    return parts
