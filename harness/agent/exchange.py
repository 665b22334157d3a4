"""Hooks around a model's requests, and a request as they see it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import attrs

from harness.agent.model import Message, Model, ModelMessage, Request, Usage
from harness.define.context import Context
from harness.define.extension import Extension
from harness.define.registry import Registry
from harness.define.tool import check_async


@attrs.define
class Exchange:
    """A request as hooks see it. They may replace `request` or `model` before they send it.

    `new` has what a guard should check: the input and results that no model has replied to yet.
    With `stream` set to False, no text is stored or shown until the hooks have returned the reply.
    `usage` and `nanodollars` are those of the last sending, as far as it got.
    """

    conversation: str
    agent: str
    model: Model
    request: Request
    usage: Usage = attrs.field(factory=Usage)
    nanodollars: int | None = None
    new: Sequence[Message] = ()
    stream: bool = True


Send = Callable[[], Awaitable[ModelMessage]]
RequestHook = Callable[[Context, Exchange, Send], Awaitable[ModelMessage]]
Hook = TypeVar("Hook", bound=RequestHook)


class _Hooks(list[RequestHook]):
    """Those of one extension."""


class _Guards(list[RequestHook]):
    """Those of them that may object to a reply."""


def around_request(extension: Extension, *, guards: bool = True) -> Callable[[Hook], Hook]:
    """Declare `async def hook(ctx, exchange, send)`, which returns `await send()` or a stand-in.

    While the extension is installed, it wraps each attempt at a request, by any agent. If it
    raises `Blocked`, the run ends and its new input is set aside. Unless it says that it
    never `guards` replies, text that is cut off before it could see that is retracted.
    """

    def declare(hook: Hook) -> Hook:
        check_async(hook, "an `around_request` hook", "ctx, exchange, send")
        extension.local(_Hooks).append(hook)
        if guards:
            extension.local(_Guards).append(hook)
        return hook

    return declare


def is_guarded(registry: Registry) -> bool:
    """Whether some installed hook may object to a reply."""
    return any(extension.local(_Guards) for extension in registry.extensions.values())


def hooks_of(registry: Registry) -> list[RequestHook]:
    """The installed hooks, outermost first."""
    hooks: list[RequestHook] = []
    for extension in registry.extensions.values():
        hooks += extension.local(_Hooks)
    return hooks
