"""What other processes can ask of a runner, and what it replies."""

import msgspec
from msgspec import Raw, Struct

from harness.rules.records import NULL


class _Command(Struct, frozen=True, tag=str.lower, omit_defaults=True):
    uid: str  # Random. The reply is stored under it, so a command is never applied twice.


class Start(_Command, frozen=True):
    """Start a tool or task by its name. The result is the stored id."""

    id: str
    name: str
    input: Raw
    metadata: Raw = NULL


class Send(_Command, frozen=True):
    """Send a signal by the name of its class. The result is that of `Harness.send`."""

    id: str
    signal: str
    value: Raw
    key: str | None = None


class Answer(_Command, frozen=True):
    """Answer a question that isn't secret. The result is that of `Harness.answer`."""

    id: str
    value: Raw


class Abort(_Command, frozen=True):
    """Abort work. The result is "aborted", "closed" or "not_found"."""

    id: str


class Retry(_Command, frozen=True):
    """Run failed work again. The result is the stored id of the new run."""

    id: str
    new_id: str | None = None
    repeat_interrupted: bool = False
    repeat_compensated: bool | None = None


class Prune(_Command, frozen=True):
    """Remove old finished work. The result is how many records went."""

    older_than_seconds: float


Command = Start | Send | Answer | Abort | Retry | Prune


class Reply(Struct, frozen=True, omit_defaults=True):
    """A command's result or, if it was refused, the name of the error's class and its message."""

    result: str = ""
    error: str | None = None


REPLIES = "@command/"


def reply_stream(uid: str) -> str:
    """The stream whose one entry is the `Reply` to a command."""
    return REPLIES + uid


def encode_command(command: Command) -> str:
    """A command as an inbox holds it."""
    return msgspec.json.encode(command).decode()


decode_command = msgspec.json.Decoder(Command).decode
