"""What an agent needs from a model, in terms that are no one provider's."""

import abc
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal

import attrs
from msgspec import Struct

from harness.define.errors import HarnessError


class Text(Struct, frozen=True, tag="text", omit_defaults=True, gc=False):
    """Words. In a request they are never blank. In a reply, `data` is as in `Reasoning`."""

    text: str
    data: dict[str, Any] | None = None


class Image(Struct, frozen=True, tag="image", gc=False):
    """A picture's bytes, with a type such as `image/png`."""

    data: bytes
    media_type: str


class Document(Struct, frozen=True, tag="document", omit_defaults=True, gc=False):
    """A file's bytes, with a type such as `application/pdf`, and a name for the model to see."""

    data: bytes
    media_type: str
    name: str = ""


class Reasoning(Struct, frozen=True, tag="reasoning", omit_defaults=True):
    """A model's thinking. `data` is whatever its adapter must send back, such as a signature."""

    text: str = ""
    data: dict[str, Any] | None = None


class ToolCall(Struct, frozen=True, tag="call", omit_defaults=True, gc=False):
    """A call that a model asks for.

    An adapter passes on the id and the JSON text as they came, however wrong. In a request, the id
    is unique and fits every provider, and `arguments` is a JSON object. If the id had to be
    replaced, `given_id` is the one that came, which the same model may need back. `data` is as in
    `Reasoning`.
    """

    id: str
    name: str
    arguments: str = "{}"
    data: dict[str, Any] | None = None
    given_id: str = ""


Content = Text | Image | Document
Part = Text | Reasoning | ToolCall
Stop = Literal["end", "length", "refusal", "cut_off"]


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """Token counts. Input includes what was cached, and output includes reasoning.

    An adapter sets `nanodollars_min` to the request's cost if that is more than these counts come
    to at the model's price, as with a longer-lived cache, a search, or the server's own bill.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    nanodollars_min: int = 0

    @property
    def tokens(self) -> int:
        """The total, with each token counted once."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.nanodollars_min + other.nanodollars_min,
        )


class _Message(Struct, frozen=True, omit_defaults=True):
    parts: tuple[Any, ...]

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return "".join([part.text for part in self.parts if isinstance(part, Text)])


class UserMessage(_Message, frozen=True, tag="user"):
    """Input. A `note` comes from the harness, and not from a person."""

    parts: tuple[Content, ...]
    note: bool = False


class ModelMessage(_Message, frozen=True, tag="model"):
    """A reply. `stop` is `length` at the limit on output, and `cut_off` for a partial answer.

    The agent fills in `model`, so that an adapter can leave out another model's reasoning.
    """

    parts: tuple[Part, ...]
    stop: Stop = "end"
    model: str = ""

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls among the parts."""
        return [part for part in self.parts if isinstance(part, ToolCall)]


class ToolResult(_Message, frozen=True, tag="result"):
    """What came of one call. `error` is a `Failed.code`, and `task` the id of the call's record."""

    parts: tuple[Content, ...]
    call_id: str
    name: str
    error: str | None = None
    task: str | None = None


Message = UserMessage | ModelMessage | ToolResult


@attrs.frozen
class ToolSpec:
    """A tool as a model sees it."""

    name: str
    description: str
    schema: dict[str, Any]


@attrs.define
class Request:
    """One request. A hook gets a copy, and a model the agent's own `messages`, which go on growing.

    It starts with a `UserMessage`, doesn't end with a `ModelMessage`, and has no empty message.
    Each call's one result follows its message, in order. Two messages in a row may be of one kind.
    `output_tokens_max` is what a budget has left, and only ever lowers the model's own limit.
    `turn` counts the conversation's replies so far, and is None in a request for a summary.
    `force_tool` asks for a call of the tool with that name or, if True, of any tool. An adapter
    leaves it out where the provider forbids it, so the reply may still be text.
    """

    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    output_tokens_max: int | None = None
    turn: int | None = 0
    force_tool: str | bool = False

    def replace(self, **changes: Any) -> "Request":
        """A copy with other values in some fields, for a hook to send in its place."""
        return attrs.evolve(self, **changes)


Emit = Callable[[Text | Reasoning | Usage], None]


@attrs.frozen
class Price:
    """Dollars for a million tokens. Cached tokens cost the same as input unless they are given."""

    input: float | Decimal
    output: float | Decimal
    cache_read: float | Decimal | None = None
    cache_write: float | Decimal | None = None


class Model(abc.ABC):
    """The base of an adapter. `name` and `provider` are as genai-prices knows them.

    Set `price` and `context_tokens` for a model that it doesn't know, or that has no `provider`.
    `tier` is what its requests ask for that changes the price, such as `{"speed": "fast"}`.
    """

    name: str
    provider: str | None = None
    price: Price | None = None
    context_tokens: int | None = None
    tier: Mapping[str, str] | None = None

    @abc.abstractmethod
    async def respond(self, request: Request, emit: Emit) -> ModelMessage:
        """Make one attempt at a request, and return the whole reply. The agent does the retrying.

        Pass `emit` each new piece of text or reasoning, and the request's `Usage` so far whenever
        it is reported. `emit` raises to interrupt the request: let that through. Raise `ModelError`
        for any failure, and a retryable one for a stream that ends without its final event.
        """


class ModelError(HarnessError):
    """A request failed. The message is stored, so it must hold no key."""

    billed = False
    """An adapter sets this if the reply had begun, even though it had emitted nothing yet."""

    def __init__(
        self, message: str, *, retryable: bool = False, retry_after_seconds: float | None = None
    ) -> None:
        super().__init__(message)
        self.retryable = retryable or retry_after_seconds is not None
        self.retry_after_seconds = retry_after_seconds


class ContextOverflow(ModelError):
    """The request is too long for the model. The agent compacts the conversation and goes on."""


class InputRejected(ModelError):
    """The provider will never take something in the messages, such as a picture or a phrase.

    The agent can go on without that input. A wrong key, model name or option is not this error.
    """
