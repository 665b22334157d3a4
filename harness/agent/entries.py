"""What a conversation's stream holds beside its messages."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from harness.agent.budget import Budget
from harness.agent.model import Message, Usage
from harness.define.codec.exactness import NESTING_MAX, nests_too_deeply
from harness.define.errors import JournalError
from harness.define.values import Packed
from harness.rules.records import Event

Why = Literal[
    "aborted",
    "restart",
    "busy",
    "budget_reached",
    "budget_exceeded",
    "turn_limit",
    "length",
    "refusal",
    "blocked",
    "rejected",
    "no_answer",
    "overflow",
    "model_error",
    "error",
]
SetbackKind = Literal["error", "overflow", "cut_off", "no_summary"]
Setting = Literal["agent", "instructions", "tools", "budget"]


class _Entry(Struct, frozen=True, omit_defaults=True, tag=str.lower):
    pass


class Began(_Entry, frozen=True):
    """A run began. `above` is each conversation that pays for it, and the tool that one called.

    With `records_first`, none of its requests is sent before its `Sent` entry is durable. With
    `resumes`, it is a retry that goes on from its earlier turns.
    """

    agent: str
    budget: Budget | None = None
    above: tuple[tuple[str, str], ...] = ()
    records_first: bool = False
    resumes: bool = False


class Ended(_Entry, frozen=True):
    """A run ended. One that is `done` has a reason if its last request used up a budget."""

    status: Literal["done", "unanswered"]
    reason: Why | None = None
    message: str = ""


class Delta(_Entry, frozen=True, gc=False):
    """The next piece of a reply that is streaming. The whole of it follows as a `ModelMessage`."""

    text: str
    reasoning: bool = False
    request: int = 0


class Retracted(_Entry, frozen=True):
    """A hook replaced, blocked or never saw the reply that was streaming: stop showing it."""

    request: int


class Offer(_Entry, frozen=True):
    """What is new, beside the conversation's messages, in the next request. None is no change.

    `tools` has the digest of each tool's stored description. `written` is what a function gave as
    the instructions, if a hook changed that, and `added` has the messages that hooks put in.
    """

    instructions: str | None = None
    written: str | None = None
    tools: dict[str, str] | None = None
    added: tuple[str, ...] = ()


class Sent(_Entry, frozen=True, gc=False):
    """A request was sent, with this many messages and an estimated `input_tokens`."""

    agent: str
    model: str
    messages: int
    input_tokens: int
    for_summary: bool = False


class Spend(_Entry, frozen=True):
    """A line of the ledger. The first line of each request has `requests=1`.

    `tool` is set for a subagent's spend, to the tool that this conversation called.
    """

    agent: str
    model: str
    usage: Usage
    nanodollars: int | None = None
    requests: int = 0
    estimated: bool = False
    tool: str | None = None


class Setback(_Entry, frozen=True):
    """A request ended without a reply that counts."""

    kind: SetbackKind
    message: str


class Summary(_Entry, frozen=True):
    """From here on, the model sees `text` in place of the first `replaces` messages."""

    text: str
    replaces: int


class SetAside(_Entry, frozen=True):
    """The model no longer sees the messages at `positions`, or with `only_files` their files.

    With `ends`, nothing is left for the run to answer, and it ends that way.
    """

    why: Why
    positions: tuple[int, ...]
    only_files: bool = False
    ends: Ended | None = None


class Shortened(_Entry, frozen=True):
    """The model sees only the head and tail of the results at `positions`."""

    positions: tuple[int, ...]
    chars_max: int


class Added(_Entry, frozen=True):
    """The host added messages without a turn."""

    id: str
    messages: tuple[Message, ...]


class Taken(_Entry, frozen=True):
    """From here on, the model sees the `Added` messages with these ids."""

    ids: tuple[str, ...]


class Recalled(_Entry, frozen=True):
    """The model sees again a call or a result of the run that is being retried."""

    message: Message


class State(_Entry, frozen=True):
    """The conversation's new state of the class with this name, as plain data."""

    name: str
    value: Any


class Settings(_Entry, frozen=True):
    """Changes that win over the agent's code: the host's, or with `by_model` a model's handoff.

    None leaves a setting as it is, unless it is among those that are `cleared`.
    """

    agent: str | None = None
    instructions: str | None = None
    tools: tuple[str, ...] | None = None
    budget: Budget | None = None
    cleared: tuple[Setting, ...] = ()
    by_model: bool = False


class Steering(_Entry, frozen=True):
    """A submission asked to join the current run or, if `taken`, has joined it."""

    submission: str
    taken: bool = False


class Lost(_Entry, frozen=True):
    """A restart ended background work. The model has been told of it once `told` is set."""

    task: str
    name: str
    model: str
    told: bool = False
    arguments: str = ""


class Asked(_Entry, frozen=True):
    """Work below a run asks a person. An approval has its `tool` and that call's `arguments`."""

    question: str
    prompt: str
    schema: dict[str, Any]
    secret: bool = False
    tool: str | None = None
    arguments: dict[str, Any] | None = None


class Answered(_Entry, frozen=True):
    """The question with this id is no longer open. It is `closed` if it got no answer."""

    question: str
    status: Literal["granted", "refused", "answered", "closed"]


class Forked(_Entry, frozen=True):
    """The first entry of a fork, which shares the history of `source` up to the cursor `at`."""

    source: str
    at: int


_OfRequests = Offer | Sent | Delta | Retracted | Spend | Setback
_OfHistory = Summary | SetAside | Shortened | Added | Taken | Recalled
_OfRuns = Began | Ended | Steering | Lost | Asked | Answered
Entry = Message | _OfRuns | _OfRequests | _OfHistory | State | Settings
decode_entry = msgspec.json.Decoder(Entry | Forked).decode
_encode = msgspec.json.Encoder().encode

# The stream that names each conversation, in the order of their first runs.
INDEX = "chats"


def stream_of(conversation: str) -> str:
    """The name of a conversation's stream."""
    return "chat/" + conversation


def stream_of_tool(digest: str) -> str:
    """The name of the stream that holds a tool's description, once for all conversations."""
    return "chats/tool/" + digest


def packed(entry: Entry, bytes_max: int) -> Packed | Entry:
    """An entry's JSON, if that reads back equal. Any other is left for the journal to explain."""
    try:
        size = len(data := _encode(entry))
        fits = size <= bytes_max and (size <= NESTING_MAX or not nests_too_deeply(data))
        return Packed(data) if fits and decode_entry(data) == entry else entry
    except Exception:  # A model's `data` can hold anything.
        return entry


class Item(Struct, frozen=True):
    """A stored entry. `cursor` is for `watch` and `fork`, and `task` is the work that added it."""

    cursor: int
    at_ms: int
    task: str
    entry: Entry | Forked


def item_of(event: Event) -> Item:
    """Decode an event of a conversation's stream."""
    try:
        return Item(event.seq, event.at_ms, event.task, decode_entry(event.detail))
    except msgspec.DecodeError as error:
        raise JournalError(
            f"entry {event.seq} of {event.stream} can't be read ({error}): upgrade Harness, or "
            "restore the journal from a backup"
        ) from None
