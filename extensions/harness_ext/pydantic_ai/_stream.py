"""What comes of one of Pydantic AI's streams: its pieces, its usage, and its end or failure."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from pydantic_ai import exceptions, models
from pydantic_ai import messages as theirs

from harness.agent import (
    ContextOverflow,
    Emit,
    InputRejected,
    Model,
    ModelError,
    Reasoning,
    Text,
    Usage,
)
from harness_ext._models import usage
from harness_ext._models.failures import Failure, failure_of
from harness_ext._models.finishes import Stop, stop_of

_STOPS: dict[str | None, Stop] = {
    "stop": "end",
    "tool_call": "end",
    "length": "length",
    "content_filter": "refusal",
}


class Listener:
    """Passes on what is new in a stream."""

    def __init__(self, model: Model, emit: Emit) -> None:
        self._model, self._emit = model, emit
        self._counts: dict[str, Any] = {}
        self._usage: Usage | None = None
        self.begun = False
        self.interruption: Exception | None = None

    def hear(self, event: theirs.ModelResponseStreamEvent, stream: models.StreamedResponse) -> None:
        self.count(stream)
        self.begun = True
        for piece in pieces_of(event):
            self._pass(piece)

    def count(self, stream: models.StreamedResponse, *, final: bool = False) -> None:
        counts = dict(vars(stream.usage))
        if counts == self._counts and not final:
            return
        self._counts = counts
        bill = stream.usage.cost or Decimal(0)  # What a gateway says that it charged.
        tier = usage.tier_of(stream.provider_details or {})
        found = usage.priced(self._model, counts, stream.model_name, tier, bill)
        if found and found != self._usage:
            self._usage, self.begun = found, True
            self._pass(found)

    def _pass(self, piece: Text | Reasoning | Usage) -> None:
        try:
            self._emit(piece)
        except Exception as error:
            self.interruption = error
            raise


def pieces_of(event: theirs.ModelResponseStreamEvent) -> Iterator[Text | Reasoning]:
    match event:
        case theirs.PartStartEvent(part=theirs.TextPart(content=text)) if text:
            yield Text(text)
        case theirs.PartDeltaEvent(delta=theirs.TextPartDelta(content_delta=text)) if text:
            yield Text(text)
        case theirs.PartStartEvent(part=theirs.ThinkingPart(content=text)) if text:
            yield Reasoning(text)
        case theirs.PartDeltaEvent(delta=theirs.ThinkingPartDelta(content_delta=str(text))) if text:
            yield Reasoning(text)


def ending_of(response: theirs.ModelResponse) -> Stop:
    stop = _STOPS.get(response.finish_reason)
    if stop == "refusal":
        return stop
    reason = (response.provider_details or {}).get("finish_reason")
    if response.state != "complete" or response.finish_reason == "error":
        raise Failure(f"the reply ended unfinished ({reason or response.state})", retryable=True)
    if reason:
        return stop_of(str(reason), stop)
    # Pydantic AI takes a Chat Completions stream that just ends for a whole one. Its models for
    # tests have no server, and for xAI it gives only its own word for the reason.
    if response.provider_url and not (stop and response.provider_name == "xai"):
        raise Failure("the stream ended before its final event", retryable=True)
    return stop or "end"


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, exceptions.ModelFeatureUnsupportedError):
        verdict = InputRejected if error.feature.endswith("_input") else ModelError
        return Failure(str(error), 400, error.feature, verdict=verdict)
    if isinstance(error, exceptions.ContentFilterError):
        return Failure(error.message, verdict=InputRejected)
    if not isinstance(error, exceptions.ModelAPIError):
        lasting = isinstance(error, exceptions.UserError | ImportError | NotImplementedError)
        return Failure(f"{type(error).__name__}: {error}", retryable=not lasting)
    headers = dict(getattr(error, "headers", None) or {})
    if error.retry_after is not None:
        headers.setdefault("retry-after", str(error.retry_after))
    status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else None
    failure = failure_of(error.body or error.message, status, headers)
    failure.kind = failure.kind or error.provider_error_code or error.provider_error_type or ""
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        failure.verdict = ContextOverflow
    elif isinstance(error, exceptions.ModelConnectionError | exceptions.ModelRequestTimeout):
        failure.retryable = True
    elif isinstance(error, exceptions.ModelQuotaExceededError) or (
        isinstance(error, exceptions.ModelRequestRejectedError) and failure.status is None
    ):
        failure.retryable = False
    return failure
