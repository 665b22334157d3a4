"""What other processes can ask of a runner, and what it replies."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from harness.define.errors import BadValue
from harness.define.outcome import Reason
from harness.rules.records import NULL


class _Command(Struct, frozen=True, tag=str.lower, omit_defaults=True):
    uid: str  # Random. The reply is stored under it, so a command is never applied twice.


class Start(_Command, frozen=True):
    """Start a tool or task by its name. The result is the stored id.

    `version` is that of the sender's own code, if that has checked `input`. Such work is stored as
    it is, and waits for code that can read it. `sent_ms` is when its timeout began to count.
    """

    id: str
    name: str
    input: Raw
    metadata: Raw = NULL
    version: int = 0
    timeout_ms: int | None = None
    sent_ms: int = 0
    priority: int | None = None
    at_ms: int | None = None


class StartAll(_Command, frozen=True):
    """Start all of these, or none. The result is their stored ids."""

    starts: list[Start]


class Send(_Command, frozen=True):
    """Send a signal by the name of its class. `checked` says that the sender had that class.

    With `request`, the result is the id of the record that will hold the reply.
    """

    id: str
    signal: str
    value: Raw
    key: str | None = None
    checked: bool = False
    start: Start | None = None
    request: bool = False


class Discard(_Command, frozen=True):
    """Drop the signal that blocks some work."""

    id: str


class Answer(_Command, frozen=True):
    """Answer a question that isn't secret."""

    id: str
    value: Raw


class Abort(_Command, frozen=True):
    """Abort work."""

    id: str
    reason: Reason = "requested"


class Hold(_Command, frozen=True):
    """Keep work from beginning, or let it."""

    id: str
    held: bool


class Settle(_Command, frozen=True):
    """Say what became of a call in doubt."""

    id: str
    no_effect: bool
    result: Raw = NULL


class Retry(_Command, frozen=True):
    """Run failed work again. The result is its stored id."""

    id: str
    repeat_interrupted: bool = False
    repeat_compensated: bool | None = None
    ignore_unaccounted: bool = False


class Append(_Command, frozen=True):
    """Add an entry to a stream."""

    stream: str
    entry: Raw


class Prune(_Command, frozen=True):
    """Remove old finished work. The result is how many records went."""

    older_than_seconds: float


Command = (
    Start | StartAll | Send | Discard | Answer | Abort | Hold | Settle | Retry | Append | Prune
)


class Reply(Struct, frozen=True, omit_defaults=True):
    """What the method of `Harness` gives or, if it raises, the error's message and class."""

    result: Any = ""
    error: str | None = None


NOT_GIVEN: Any = object()


def check_settlement(result: Any, no_effect: bool) -> None:
    """Refuse options of `settle` that say both things, or neither."""
    if (result is NOT_GIVEN) != bool(no_effect):
        raise BadValue("`settle` takes either `result=`, which may be None, or `no_effect=True`")


REPLIES = "@command/"


def reply_stream(uid: str) -> str:
    """The stream whose one entry is the `Reply` to a command."""
    return REPLIES + uid


def encode_command(command: Command) -> str:
    """A command as an inbox holds it."""
    return msgspec.json.encode(command).decode()


decode_command = msgspec.json.Decoder(Command).decode
