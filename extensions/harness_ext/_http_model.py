"""What the adapters share: their options, one streamed request, and what its failures mean."""

import abc
import base64
import email.utils
import functools
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, TypedDict, Unpack
from urllib.parse import unquote, urlsplit

import anyio
import httpx2

from harness import DefinitionError
from harness.agent import (
    Content,
    ContextOverflow,
    Document,
    Emit,
    Image,
    Model,
    ModelError,
    ModelMessage,
    Part,
    Price,
    Reasoning,
    Request,
    Text,
    Usage,
)
from harness.extend import Duration, seconds_of

Json = dict[str, Any]
Piece = Text | Reasoning | Usage

_OUTPUT_TOKENS_MAX = 16_384
_CONNECT_SECONDS = 10
_RETRY_AFTER_SECONDS_MAX = 86_400
_ERROR_CHARS_MAX = 2000
_EVENT_BYTES_MAX = 64 * 2**20
# A server that wants no key is often given a word, which may be anywhere in a message.
_SECRET_CHARS_MIN = 8
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_OWN_FIELDS = {"model", "stream", "messages", "input", "system", "instructions", "tools", "n"}
_OWN_FIELDS |= {"max_tokens", "max_completion_tokens", "max_output_tokens"}
_OVERFLOW = re.compile(
    r"context_length_exceeded|prompt is too long|maximum context length|maximum model length"
    r"|exceeds?[ _](the )?(available )?context[ _](size|window|limit|length)",
    re.IGNORECASE,
)
_LASTING = re.compile(r"invalid_|authentication|permission|not_found|billing|quota|policy|image")


class ModelOptions(TypedDict, total=False):
    """The options of both adapters."""

    base_url: str | None
    api_key: str | None
    output_tokens_max: int
    options: Mapping[str, Any]
    headers: Mapping[str, str]
    timeout: Duration
    provider: str | None
    price: Price | None
    context_tokens: int | None


class StreamError(Exception):
    """An event said that the request failed. Its argument is the provider's error object."""


class Reply(abc.ABC):
    """Puts one reply together from a protocol's events."""

    begun = False
    over: ModelMessage | None = None
    """Set by an event that gives the reply and that nothing follows."""

    @abc.abstractmethod
    def take(self, event: Json) -> Iterator[Piece]:
        """What is new in this event."""

    def whole(self) -> ModelMessage | None:
        """The reply, or None if its final event hasn't come."""
        return self.over


class HttpModel(Model):
    """A model behind an official SDK. Its key is in no attribute that is stored or shown."""

    sdk: ClassVar[Any]
    maker: ClassVar[str]
    home_url: ClassVar[str]

    def __init__(self, model: str, **given: Unpack[ModelOptions]) -> None:
        if not isinstance(model, str) or not model:
            raise DefinitionError(f"{type(self).__name__} needs the name of a model, as text")
        self.name = model
        if unknown := sorted(given.keys() - ModelOptions.__optional_keys__):
            raise DefinitionError(
                f"{self!r} has the unknown option {unknown[0]!r}: use one of "
                f"{', '.join(ModelOptions.__annotations__)}; a request's fields go in `options`"
            )
        self.options = dict(given.get("options", {}))
        if own := sorted(self.options.keys() & _OWN_FIELDS):
            raise DefinitionError(
                f"`options` of {self!r} can't set {own[0]!r}: that comes from the agent, or from "
                "`output_tokens_max`"
            )
        self._key, self._headers = given.get("api_key"), dict(given.get("headers", {}))
        prefix, url = self.maker.upper(), given.get("base_url")
        self.credentials = (f"{prefix}_API_KEY",) if url is None and self._key is None else ()
        """The variables that it reads. The maker's key isn't sent to a `base_url` unasked."""
        url = (os.environ.get(f"{prefix}_BASE_URL") or self.home_url) if url is None else url
        self._url, self.host = url, self._host_of(url)
        self.at_home = self.host == self._host_of(self.home_url)
        self.provider = given.get("provider", self.maker if self.at_home else None)
        self.price, self.context_tokens = given.get("price"), given.get("context_tokens")
        room = max(1, self.context_tokens // 5) if self.context_tokens else _OUTPUT_TOKENS_MAX
        self.output_tokens_max = given.get("output_tokens_max", min(room, _OUTPUT_TOKENS_MAX))
        self._timeout = seconds_of(given.get("timeout", 600), f"`timeout` of {self!r}")
        if type(self.output_tokens_max) is not int or self.output_tokens_max < 1:
            raise DefinitionError(f"`output_tokens_max` of {self!r} must be a whole number from 1")
        if not self._timeout:
            raise DefinitionError(f"`timeout` of {self!r} must be above zero")

    def _host_of(self, url: str) -> str:
        with suppress(ValueError, httpx2.InvalidURL, TypeError):
            if (parsed := httpx2.URL(url)).scheme in ("http", "https") and parsed.host:
                return parsed.netloc.decode()
        raise DefinitionError(f"`base_url` of {self!r} must be a URL such as {self.home_url}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @abc.abstractmethod
    def _client(self, **settings: Any) -> Any:
        """The SDK's async client."""

    @abc.abstractmethod
    def _prepare(self, request: Request, tokens_max: int) -> tuple[str, Json, Reply]:
        """The path and the body of a request, and what reads its events."""

    async def respond(self, request: Request, emit: Emit) -> ModelMessage:
        key = self._api_key()
        tokens_max = min(self.output_tokens_max, request.output_tokens_max or 2**31)
        path, body, reply = self._prepare(request, tokens_max)
        # One client a request: a pool would be tied to one event loop, and nobody would close it.
        # A redirect isn't followed, since the key would go along.
        http = httpx2.AsyncClient(verify=_tls(), follow_redirects=False)
        try:
            client = self._client(
                api_key=key or "none",
                base_url=self._url,
                default_headers=self._headers,
                timeout=httpx2.Timeout(self._timeout, connect=_CONNECT_SECONDS),
                max_retries=0,
                http_client=http,
            )
            # The SDKs' own streams leave generators unclosed, which warn on trio, and their typed
            # events assume fields that compatible servers leave out.
            body = {"model": self.name, "stream": True, **body}
            response = await client.post(path, body=body, cast_to=httpx2.Response, stream=True)
            return await _read(response, reply, emit)
        except (self.sdk.APIError, httpx2.HTTPError, StreamError, _Unusable) as error:
            failure = self._failure(error, key)
            failure.billed = reply.begun
        finally:
            with anyio.CancelScope(shield=True):
                await http.aclose()
        raise failure  # Out here it has no context, in which a traceback could show the key.

    def _api_key(self) -> str:
        key = (os.environ.get(self.credentials[0]) if self.credentials else self._key) or ""
        if not (key := key.strip()) and self.at_home:
            raise ModelError(
                f"{self!r} has no key: set {self.maker.upper()}_API_KEY, or pass `api_key=`"
            )
        # The HTTP library would refuse these too, but would quote them.
        if not all(
            text.isascii() and text.isprintable() for text in (key, *self._headers.values())
        ):
            raise ModelError(f"the key or a header of {self!r} isn't one line of ASCII: mend it")
        return key

    def _failure(self, error: Exception, key: str) -> ModelError:
        text, retryable, after = str(error), True, None
        response = getattr(error, "response", None)
        status = response.status_code if response is not None else 200
        if isinstance(error, _Unusable):
            retryable = error.retryable
        elif isinstance(error, self.sdk.APITimeoutError | httpx2.TimeoutException):
            text = "it took too long to connect, or was silent for longer than `timeout`"
        elif isinstance(error, self.sdk.APIConnectionError | httpx2.HTTPError):
            text = f"the connection failed ({error.__cause__ or error!r})"
        else:
            body = error.args[0] if isinstance(error, StreamError) else getattr(error, "body", "")
            kind, text = _described(body or text)
            retryable = not _LASTING.search(kind)
            if response is not None and status != 200:
                retryable = (status in (408, 409, 429) or status >= 500) and "quota" not in kind
                told = response.headers.get("x-should-retry")
                retryable = {"true": True, "false": False}.get(told, retryable)
                after = _retry_after_seconds(response.headers) if retryable else None
                kind = f"{status} {kind}".strip()
            text = f"{kind}: {text}" if kind else text
        overflow = status == 413 or (status != 429 and _OVERFLOW.search(text))
        password = urlsplit(self._url).password or ""
        for secret in (key, password, unquote(password), *self._headers.values()):
            if len(secret := secret.removeprefix("Bearer ")) >= _SECRET_CHARS_MIN:
                text = text.replace(secret, "[REDACTED]")
        text = f"{self.name} at {self.host}: {text[:_ERROR_CHARS_MAX]}"
        if status == 401:
            text += " (check the key)" if key else " (no key was sent: pass `api_key=`)"
        elif status == 404 or 300 <= status < 400:
            text += " (check the model's name and `base_url`)"
        if overflow:
            return ContextOverflow(text)
        return ModelError(text, retryable=retryable, retry_after_seconds=after)


class _Unusable(Exception):
    def __init__(self, message: str, *, retryable: bool = True) -> None:
        super().__init__(message)
        self.retryable = retryable


async def _read(response: httpx2.Response, reply: Reply, emit: Emit) -> ModelMessage:
    if "event-stream" not in (media := response.headers.get("content-type", "untyped")):
        raise _Unusable(f"its answer is {media}, not a stream: check `base_url`", retryable=False)
    events = aiter(httpx2.EventSource(response, _EVENT_BYTES_MAX))
    try:
        async for event in events:
            if event.data == "[DONE]":
                break
            for piece in _pieces(event.data, reply):
                emit(piece)
            reply.begun = True
            if reply.over:
                break
    finally:
        # Only an exception from inside unwinds the HTTP library's nested generators.
        with anyio.CancelScope() as scope, suppress(httpx2.HTTPError):
            scope.cancel()
            async for _ in events:
                pass
    if whole := reply.whole():
        return whole
    raise _Unusable("the stream ended before its final event")


def _pieces(data: str, reply: Reply) -> Iterator[Piece]:
    try:
        if not data:
            return
        event = json.loads(data)
        if event.get("error") or event.get("type") == "error":
            raise StreamError(event)
        yield from reply.take(event)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        why = f"{type(error).__name__}: {error}"
        raise _Unusable(f"it sent an event that can't be read ({why})") from None


_tls = functools.cache(httpx2.create_ssl_context)  # Loading the certificates is slow.


def _described(body: Any) -> tuple[str, str]:
    """The kind and the message of an error, in any of the shapes that servers give it."""
    if isinstance(body, dict):
        body = body.get("error") or body
    if not isinstance(body, dict):
        return "", str(body)
    kinds = [each for each in (body.get("code"), body.get("type")) if isinstance(each, str)]
    return next(iter(kinds), ""), str(body.get("message") or body)


def _retry_after_seconds(headers: httpx2.Headers) -> float | None:
    seconds = math.nan
    with suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(headers.get("retry-after", ""))
        seconds = date.timestamp() - time.time()
    for name, per_second in (("retry-after", 1), ("retry-after-ms", 1000)):
        with suppress(ValueError):
            seconds = float(headers.get(name, "")) / per_second
    return min(max(0, seconds), _RETRY_AFTER_SECONDS_MAX) if math.isfinite(seconds) else None


def count(counts: Json | None, *path: str) -> int:
    """A number from a report of usage, of which any part may be missing."""
    found: Any = counts
    for name in path:
        found = (found or {}).get(name)
    return max(0, int(found or 0))


def text_of(value: object) -> str:
    """A field of an event that holds text, if it holds anything."""
    if not isinstance(value, str | None):
        raise TypeError(f"text was expected, not {type(value).__name__}")
    return value or ""


def sendable(parts: Sequence[Content]) -> list[Text | Image]:
    """Without pictures that no provider takes, since one would fail every later request too."""
    return [
        Text(f"[A picture of the type {part.media_type}, which can't be shown.]")
        if isinstance(part, Image) and part.media_type not in _IMAGE_TYPES
        else Text(f"[A document of the type {part.media_type}, which can't be shown.]")
        if isinstance(part, Document)
        else part
        for part in parts
    ]


def said(message: ModelMessage) -> list[Part]:
    """A reply's parts, without reasoning that nothing follows, which providers refuse."""
    parts = list(message.parts)
    while parts and isinstance(parts[-1], Reasoning):
        parts.pop()
    return parts


def base64_of(image: Image) -> str:
    """A picture's bytes as text."""
    return base64.b64encode(image.data).decode()


def url_of(image: Image) -> str:
    """A picture as a `data:` URL."""
    return f"data:{image.media_type};base64,{base64_of(image)}"
