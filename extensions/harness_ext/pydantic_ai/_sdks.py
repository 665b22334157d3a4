"""What Pydantic AI leaves undone in the providers' SDKs."""

import contextvars
import operator
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import anyio
from pydantic_ai.exceptions import UserError

from harness_ext._models import usage

# These call asyncio: Google's does to refresh a token, and xAI's through gRPC.
ASYNCIO_ONLY = ("cohere", "google", "huggingface", "mistral", "xai")
_KEYS = ("api_key", "_api_client.api_key", "sdk_configuration.security.api_key")
# Set during our requests alone, since a program may use the same client for its own.
_responses: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar(
    "responses", default=None
)


def keys_of(model: Any) -> Iterator[object]:
    """Whatever its client holds as a key."""
    for path in _KEYS:
        with suppress(AttributeError):
            yield operator.attrgetter(f"provider.client.{path}")(model)


def stray_key(model: Any) -> tuple[str, str] | None:
    """A variable whose key this model would send to a server that isn't that key's, and the server.

    Pydantic AI takes a provider's key from the environment even if it is given another `base_url`.
    """
    if inner := getattr(model, "models", None) or [
        *filter(None, [getattr(model, "wrapped", None)])
    ]:
        return next(filter(None, map(stray_key, inner)), None)
    provider, keys = getattr(model, "provider", None), [*filter(None, keys_of(model))]
    for variable in getattr(provider, "credential_env_vars", ()):
        if os.environ.get(variable) in keys and not _is_its_own(type(provider), model):
            return variable, host_of(model.base_url)
    return None


def _is_its_own(provider: Any, model: Any) -> bool:
    """Whether a model's server is its provider's, or the one that the environment names."""
    if usage.provider_at(model.base_url or "") == usage.provider_named(model.system):
        return True
    try:
        return host_of(provider().base_url) == host_of(model.base_url)
    except (TypeError, UserError):  # It has no server of its own.
        return True


def host_of(url: str | None) -> str:
    """The host and port of a URL, without its password."""
    return urlsplit(url or "").netloc.rpartition("@")[2]


@asynccontextmanager
async def one_attempt(model: Any) -> AsyncIterator[None]:
    """Around a request: it isn't retried, and its connection doesn't outlast it."""
    with suppress(AttributeError):  # `max_retries` doesn't reach boto3.
        events = model.provider.client.meta.events
        events.register_first("needs-retry.bedrock-runtime", _no_retry, unique_id=__name__)
    # Google's SDK leaves an unfinished response to the garbage collector, and the model goes on.
    with suppress(AttributeError):
        hooks = model.provider.client._api_client._async_httpx_client.event_hooks["response"]
        if _note_response not in hooks:
            hooks.append(_note_response)
    opened: list[Any] = []
    token = _responses.set(opened)
    try:
        yield
    finally:
        _responses.reset(token)
        with anyio.CancelScope(shield=True):
            for response in opened:
                await response.aclose()


def _no_retry(**_: object) -> bool | None:
    return None if _responses.get() is None else False


async def _note_response(response: object) -> None:
    if (opened := _responses.get()) is not None:
        opened.append(response)
