"""What the direct adapters share: their options, their keys, and one request over HTTP."""

import abc
import functools
import http.cookiejar
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, TypedDict, Unpack
from urllib.parse import quote

import anyio
import attrs
import httpx2
import msgspec

from harness import DefinitionError
from harness.agent import Emit, ModelError, ModelMessage, Price
from harness.extend import Duration, seconds_of
from harness_ext._models.adapter import Adapter, encoded
from harness_ext._models.events import Json, Reply, read
from harness_ext._models.failures import Failure
from harness_ext._models.kept import Kept
from harness_ext._models.usage import provider_at, tier_of

OUTPUT_TOKENS_MAX = 16_384
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 60
_IDLE_CONNECTIONS_MAX = 100
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OWN_FIELDS = {"model", "stream", "messages", "input", "system", "instructions", "tools", "n"}
_OWN_FIELDS |= {"max_tokens", "max_completion_tokens", "max_output_tokens"}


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


@attrs.frozen
class Post:
    """A request, and what reads its events."""

    path: str
    body: Json
    reply: Reply = attrs.field(eq=False)


class HttpModel(Adapter[Post]):
    """A model behind an HTTP API. Its key is in no attribute that is stored or shown."""

    maker: ClassVar[str]
    home_url: ClassVar[str]
    header_variables: ClassVar[Mapping[str, str]] = {}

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
        self._reads_environment = url is None
        self.credentials = (f"{prefix}_API_KEY",) if url is None and self._key is None else ()
        """The variables that it reads. The maker's key isn't sent to a `base_url` unasked."""
        url = (os.environ.get(f"{prefix}_BASE_URL") or self.home_url) if url is None else url
        self._url = self._parsed(url)
        self.host = self._url.netloc.decode()
        self.at_home = self._url.netloc == self._parsed(self.home_url).netloc
        self.provider = given.get("provider", self.maker if self.at_home else provider_at(url))
        self.price, self.context_tokens = given.get("price"), given.get("context_tokens")
        self.tier = tier_of(self.options)
        room = max(1, self.context_tokens // 5) if self.context_tokens else OUTPUT_TOKENS_MAX
        self._limit_output(given.get("output_tokens_max", min(room, OUTPUT_TOKENS_MAX)))
        self._timeout = seconds_of(given.get("timeout", 600), f"`timeout` of {self!r}")
        if not self._timeout:
            raise DefinitionError(f"`timeout` of {self!r} must be above zero")

    def _parsed(self, url: str) -> httpx2.URL:
        with suppress(ValueError, httpx2.InvalidURL, TypeError):
            if (parsed := httpx2.URL(url)).scheme in ("http", "https") and parsed.host:
                return parsed
        raise DefinitionError(f"`base_url` of {self!r} must be a URL such as {self.home_url}")

    @abc.abstractmethod
    def _protocol_headers(self, key: str) -> dict[str, str]:
        """The headers that the protocol calls for. The key may be empty."""

    def _api_key(self) -> str:
        return (
            (os.environ.get(self.credentials[0]) if self.credentials else self._key) or ""
        ).strip()

    def _extra_headers(self) -> list[tuple[str, str]]:
        """The user's, after those that the maker's own SDK would take from the environment."""
        found = []
        if self._reads_environment:
            lines = os.environ.get(f"{self.maker.upper()}_CUSTOM_HEADERS", "").splitlines()
            found = [(n, os.environ.get(v, "")) for n, v in self.header_variables.items()]
            found += [line.partition(":")[::2] for line in lines]
        found = [(name.strip(), value.strip()) for name, value in found if value.strip()]
        return [*found, *self._headers.items()]

    def _secrets(self) -> Iterable[str]:
        password = self._url.password
        in_url = [password, quote(password, safe=""), *self._url.params.values()]
        return [self._api_key(), *in_url, *(value for _, value in self._extra_headers())]

    def _all_headers(self) -> dict[str, str]:
        if not (key := self._api_key()) and self.at_home:
            raise ModelError(
                f"{self!r} has no key: set {self.maker.upper()}_API_KEY, or pass `api_key=`"
            )
        headers = {"content-type": "application/json", "user-agent": "durable-harness"}
        headers |= self._protocol_headers(key)
        headers |= {name.lower(): value.strip() for name, value in self._extra_headers()}
        # The HTTP library would refuse these too, but would quote them.
        if not all(text.isascii() and text.isprintable() for text in (*headers, *headers.values())):
            raise ModelError(f"the key or a header of {self!r} isn't one line of ASCII: mend it")
        return headers

    async def _send(self, composed: Post, emit: Emit) -> ModelMessage:
        reply = composed.reply
        try:
            response = await self._post(composed)
            try:
                return await read(response, reply, emit)
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
        except Failure as failure:
            failure.begun = reply.begun
            if failure.status == 401:
                hint = "check the key" if self._api_key() else "no key was sent: pass `api_key=`"
                failure.message += f" ({hint})"
            raise
        except httpx2.TimeoutException as error:
            why = "it took too long to connect, or was silent for longer than `timeout`"
            # A server that has the request and is silent is most likely working on it.
            begun = reply.begun or isinstance(error, httpx2.ReadTimeout)
            raise Failure(why, retryable=True, begun=begun) from None
        except (httpx2.HTTPError, OSError) as error:
            why = f"the connection failed ({error!r})"
            raise Failure(why, retryable=True, begun=reply.begun) from None

    async def _post(self, post: Post) -> httpx2.Response:
        headers, base = self._all_headers(), self._url
        proxied = base.host not in _LOOPBACK
        client = await _clients.get(proxied, functools.partial(_client, proxied))
        steps: list[str] = []

        async def trace(step: str, _: object) -> None:
            steps.append(step)

        request = client.build_request(
            "POST",
            base.copy_with(path=base.path.rstrip("/") + post.path, userinfo=b""),
            content=_body({"model": self.name, "stream": True, **post.body}),
            headers=headers,
            timeout=httpx2.Timeout(self._timeout, connect=_CONNECT_SECONDS),
            extensions={"trace": trace},
        )
        auth = (base.username, base.password) if base.userinfo else None
        try:
            return await client.send(request, auth=auth, stream=True)
        except (httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError):
            if any("connect_tcp" in step for step in steps):
                raise
        # The server closed an idle connection just as it was taken up again.
        return await client.send(request, auth=auth, stream=True)


def _body(fields: Json) -> bytes:
    try:
        return msgspec.json.encode(fields)
    except (UnicodeError, TypeError):  # A lone surrogate, or a subclass of `str` in `options`.
        return encoded(fields)


_clients: Kept[httpx2.AsyncClient] = Kept()
_tls = functools.cache(httpx2.create_ssl_context)  # Loading the certificates is slow.


async def _client(proxied: bool) -> httpx2.AsyncClient:
    # All models share it, so it keeps no cookies. A redirect would take the key along.
    return httpx2.AsyncClient(
        verify=_tls(),
        trust_env=proxied,
        follow_redirects=False,
        cookies=http.cookiejar.CookieJar(http.cookiejar.DefaultCookiePolicy(allowed_domains=())),
        limits=httpx2.Limits(
            max_connections=None,
            max_keepalive_connections=_IDLE_CONNECTIONS_MAX,
            keepalive_expiry=_IDLE_SECONDS,
        ),
    )
