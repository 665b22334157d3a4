"""What a conversation's stream holds beside its messages."""

from typing import Literal

import msgspec
from msgspec import Struct

from harness.agent.budget import Budget
from harness.agent.model import Message, Usage
from harness.define.errors import JournalError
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
    "overflow",
    "model_error",
    "error",
]


class _Entry(Struct, frozen=True, omit_defaults=True, tag=str.lower):
    pass


class Began(_Entry, frozen=True):
    """A run began. `above` is each conversation that pays for it, and the tool that one called."""

    agent: str
    budget: Budget | None = None
    above: tuple[tuple[str, str], ...] = ()


class Ended(_Entry, frozen=True):
    """A run ended. One that is `done` has a reason if its last request used up a budget."""

    status: Literal["done", "unanswered"]
    reason: Why | None = None
    message: str = ""


class Delta(_Entry, frozen=True, gc=False):
    """The next piece of a reply that is streaming. The whole of it follows as a `ModelMessage`."""

    text: str
    reasoning: bool = False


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

    kind: Literal["error", "overflow", "cut_off"]
    message: str


class Summary(_Entry, frozen=True):
    """From here on, the model sees `text` in place of the first `replaces` messages."""

    text: str
    replaces: int


class Settings(_Entry, frozen=True):
    """Changes by the host, which win over the agent's code. None leaves a setting as it is."""

    agent: str | None = None
    instructions: str | None = None
    tools: tuple[str, ...] | None = None
    budget: Budget | None = None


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


class Forked(_Entry, frozen=True):
    """The first entry of a fork, which shares the history of `source` up to the cursor `at`."""

    source: str
    at: int


Entry = Message | Began | Ended | Delta | Spend | Setback | Summary | Settings | Steering | Lost
_decode = msgspec.json.Decoder(Entry | Forked).decode

# The stream that names each conversation, in the order of their first runs.
INDEX = "chats"


def stream_of(conversation: str) -> str:
    """The name of a conversation's stream."""
    return "chat/" + conversation


class Item(Struct, frozen=True):
    """A stored entry. `cursor` is for `watch` and `fork`, and `task` is the work that added it."""

    cursor: int
    at_ms: int
    task: str
    entry: Entry | Forked


def item_of(event: Event) -> Item:
    """Decode an event of a conversation's stream."""
    try:
        return Item(event.seq, event.at_ms, event.task, _decode(event.detail))
    except msgspec.DecodeError as error:
        raise JournalError(
            f"entry {event.seq} of {event.stream} can't be read ({error}): upgrade Harness, or "
            "restore the journal from a backup"
        ) from None
