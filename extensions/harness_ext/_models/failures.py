"""What a server's error says, and whether to retry, compact, set input aside or stop."""

import email.utils
import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import attrs

from harness.agent import ContextOverflow, InputRejected, ModelError
from harness.extend import storable

_RETRY_AFTER_SECONDS_MAX = 86_400
_MESSAGE_CHARS_MAX = 2000
_SEARCHED_CHARS_MAX = 16_000
# A server that wants no key is often given a word, which may be anywhere in a message.
_SECRET_CHARS_MIN = 8
# 424 is Bedrock's failed model, 498 Groq's lack of capacity, and 499 a request that Google dropped.
_PASSING_STATUSES = (408, 409, 424, 425, 429, 498, 499)


def any_of(*patterns: str) -> re.Pattern[str]:
    """A search for any of these, in either case."""
    return re.compile("|".join(patterns), re.IGNORECASE)


_OVERFLOW = any_of(
    r"(context|model|prompt)[ _](length|window|size|limit)[ _](has been |is |was )?exceed",
    r"max(imum)?[ _](allowed )?(context|model|prompt|input|sequence)[ _](length|window|size)",
    r"(exceed\w*|(greater|longer|larger) than|overflows)[ _][\w' ]{0,30}context",
    r"(prompt|input|request|conversation)( is| was)? too (long|large)|request_too_large",
    r"reduce the length of the (messages|prompt|input)|too many (input |total text )?(token|byte)",
    r"(input|prompt) (token count|tokens|length).{0,60}(exceed|longer than)|range of input length",
    r"exceed\w* (the )?(model|max\w*) (token limit|length)|token limit exceeded",
    r"context (the )?overflow|context length of only",
    r"`inputs` tokens \+|`inputs` must have less than|string_above_max_length|tokens_limit_reached",
)
# One request is larger than the allowance for a whole minute, so waiting can't help.
_OVER_A_MINUTE = any_of(r"request too large.{0,200}(per min|TPM)")
_RATE = any_of(r"rate[ _]?limit|too[ _]many[ _]requests|throttl|per[ _](minute|second|hour|day)")
# Not the word "quota" or "billing" alone, which Google and Cerebras use of a minute's limit.
_USED_UP = any_of(
    r"insufficient[ _](quota|balance|credits?|funds)|exceeded_current_quota|billing_",
    r"credit[ _]balance|(spend|spending|usage)[ _]limit|PerDay|limit: 0\b|credits are depleted",
)
_BAD_GENERATION = any_of(r"tool_use_failed|output_parse_failed|error parsing tool call")
_LASTING_KIND = any_of(
    r"invalid|bad_?request|validation|authenticat|permission|not_?found|billing|policy|denied"
)
_CONTENT = any_of(
    r"content[ _](management[ _])?(policy|filter|exists risk)|usage polic|moderation|flagged",
    r"invalid_prompt|inappropriate|data_?inspection|prohibited[ _]content|high risk",
    r"(sensitive|unsafe) content|(?<![a-z])(images?|vision|multi-?modal|pdf|documents?)(?![a-z])",
    r"file_data|invalid[ _]file|content(\[\d*\])?\.type",
    r"(unknown|unsupported) (content |part )+type",
)
_NOT_CONTENT = any_of(r"\btools[.\[]|schema|api[ _]key|model_not_found|does not exist")
_WAIT = re.compile(r'(?:"retryDelay": "|(?:try again|retry) in )(\d+(?:\.\d+)?)(ms|s)\b')


@attrs.define(auto_exc=True)
class Failure(Exception):
    """A request failed. `status` is None if no HTTP status says how.

    `verdict` is for an adapter that already knows what to make of it, and `body` is all that the
    server said. Once a reply has `begun`, it is billed.
    """

    message: str
    status: int | None = None
    kind: str = ""
    body: str = ""
    headers: Mapping[str, str] = attrs.field(factory=dict)
    verdict: type[ModelError] | None = None
    retryable: bool | None = None
    begun: bool = False

    @property
    def words(self) -> str:
        """What to search for a cause."""
        return f"{self.kind}: {self.message} {self.body}"[:_SEARCHED_CHARS_MAX]


def window_filled() -> Failure:
    """The failure of a reply that ran into the end of the context window."""
    return Failure("the reply filled the context window", verdict=ContextOverflow)


def failure_of(
    body: Any, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Failure:
    """Read an error, in any of the shapes that servers give it."""
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    error = body[0] if isinstance(body, list) and body else body  # Google sends a list of one.
    if not isinstance(error, dict):
        return Failure(str(error or "it gave no reason"), status, headers=headers or {})
    inner = error.get("error") or error.get("Error")
    error = inner if isinstance(inner, dict) else error | {"message": inner} if inner else error
    error = {str(name).lower(): value for name, value in error.items()}
    labels = [error.get(name) for name in ("code", "type", "status")]
    if status is None:
        codes = [int(str(each)) for each in labels if re.fullmatch(r"[45]\d\d", str(each))]
        status = next(iter(codes), None)
    kind = next((each for each in labels if isinstance(each, str) and not each.isdigit()), "")
    said = error.get("message") or error.get("detail") or error
    message = said if isinstance(said, str) else json.dumps(said, default=str)
    if isinstance(more := error.get("metadata"), dict) and more.get("raw"):
        message += f" ({more['raw']})"  # OpenRouter's own message only says that another failed.
    # A rejected generation is the model's text, and says nothing of the cause.
    rest = {name: error[name] for name in error.keys() - {"message", "failed_generation"}}
    return Failure(message, status, kind, json.dumps(rest, default=str), headers or {})


def is_refusal(failure: Failure) -> bool:
    """Whether the server may have turned the request down for what it holds."""
    if failure.begun or failure.retryable:
        return False
    if _OVER_A_MINUTE.search(failure.words):
        return True
    # llama.cpp and Ollama answer 500 to a request that they can't convert.
    return failure.status in (None, 400, 404, 413, 422, 500) and not _RATE.search(failure.words)


def error_of(failure: Failure, model: str, host: str, secrets: Iterable[str]) -> ModelError:
    """The error for the agent, in the server's own words."""
    label = f"{failure.status or ''} {failure.kind}".strip()
    text = f"{label}: {failure.message}" if label else failure.message
    for secret in secrets:
        if len(secret := secret.removeprefix("Bearer ")) >= _SECRET_CHARS_MIN:
            text = text.replace(secret, "[REDACTED]")
    text = storable(f"{model} at {host}: {text[:_MESSAGE_CHARS_MAX]}")
    if (verdict := failure.verdict or _verdict(failure, model)) is not ModelError:
        error = verdict(text)
    elif _may_pass(failure):
        error = ModelError(text, retryable=True, retry_after_seconds=_retry_after_seconds(failure))
    else:
        wrong_place = failure.status in (404, *range(300, 400))
        error = ModelError(text + " (check the model's name and `base_url`)" * wrong_place)
    error.billed = failure.begun
    return error


def _verdict(failure: Failure, model: str) -> type[ModelError]:
    # A model may have "vision" or "image" in its name.
    words = re.sub(rf"(?<!\w){re.escape(model)}(?!\w)", "", failure.words)
    status = failure.status
    if _OVER_A_MINUTE.search(words):
        return ContextOverflow
    if failure.retryable or status in (401, 402, 429) or _RATE.search(words):
        return ModelError
    if status == 413 or _OVERFLOW.search(words):
        return ContextOverflow
    # A server's own fault may mention a picture too.
    blames = status in (400, 403, 422, 451) or (status is None and not _may_pass(failure))
    blames |= status in (None, 404, 500) and bool(re.search("support|missing data", words))
    if blames and _CONTENT.search(words) and not _NOT_CONTENT.search(words):
        return ModelError if _BAD_GENERATION.search(words) else InputRejected
    return ModelError


def _may_pass(failure: Failure) -> bool:
    if failure.retryable is not None:
        return failure.retryable
    if (told := failure.headers.get("x-should-retry")) in ("true", "false"):
        return told == "true"
    if _USED_UP.search(failure.words):
        return False
    if _BAD_GENERATION.search(failure.words):
        return True
    if failure.status is None:
        return bool(_RATE.search(failure.kind)) or not _LASTING_KIND.search(failure.kind)
    if failure.status == 413:  # Groq's status for a minute's tokens.
        return True
    return failure.status in _PASSING_STATUSES or failure.status >= 500


def _retry_after_seconds(failure: Failure) -> float | None:
    seconds, headers = math.nan, failure.headers
    if said := _WAIT.search(failure.words):
        seconds = float(said[1]) / (1000 if said[2] == "ms" else 1)
    with suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(headers.get("retry-after", ""))
        seconds = date.timestamp() - time.time()
    for name, per_second in (("retry-after", 1), ("retry-after-ms", 1000)):
        with suppress(ValueError):
            seconds = float(headers.get(name, "")) / per_second
    return min(max(0, seconds), _RETRY_AFTER_SECONDS_MAX) if math.isfinite(seconds) else None
