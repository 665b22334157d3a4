"""What other processes can ask of a runner, and what it replies."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, get_args

import msgspec
from msgspec import Raw, Struct

from harness.define import errors
from harness.define.errors import BadValue, HarnessError
from harness.define.outcome import Code, Failed, Outcome, Reason
from harness.define.schedule import Settings
from harness.rules import keys, partitions
from harness.rules.records import NULL, Record
from harness.rules.schedules import StoredWork


class _Command(Struct, frozen=True, tag=str.lower, omit_defaults=True):
    uid: str  # Unique. The reply is stored under it, so a command is never applied twice.


class _Aimed(_Command, frozen=True, kw_only=True):
    exact: bool = False  # Its `id` is a handle's, so it is a stored id and no other.
    twofold: bool = False  # Its `id` fits two pieces of work, which one partition may not see.


class About(_Aimed, frozen=True):
    """The base of commands about work that may exist."""

    id: str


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
    # From running code: what makes its idempotency keys, and whether that code is from a backup.
    seed: str | None = None
    suspect: bool = False


class StartAll(_Command, frozen=True):
    """Start all of these, or none."""

    starts: list[Start]


class Send(About, frozen=True):
    """Send a signal by the name of its class. `checked` says that the sender had that class.

    With `request`, the result is the id of the record that will hold the reply.
    """

    signal: str
    value: Raw
    key: str | None = None
    checked: bool = False
    start: Start | None = None
    request: bool = False
    sent_ms: int = 0
    sender: str | None = None  # The record of the `ctx.send`, in another partition, that posted it.


class Replied(_Command, frozen=True):
    """Tell the `sender` of the command `to` what came of it. This itself gets no reply."""

    id: str
    to: str
    reply: "Reply"


class Discard(About, frozen=True):
    """Drop the signal that blocks some work."""


class Answer(About, frozen=True):
    """Answer a question that isn't secret."""

    value: Raw
    sent_ms: int = 0


class Abort(About, frozen=True):
    """Abort work."""

    reason: Reason = "requested"
    force: bool = False


class Hold(About, frozen=True):
    """Keep work from beginning, or let it."""

    held: bool


class Settle(About, frozen=True):
    """Say what became of a call in doubt. `seen` is its `round` and `repeats` at the time."""

    no_effect: bool
    result: Raw = NULL
    seen: tuple[int, int] | None = None


class Retry(About, frozen=True):
    """Run failed work again. The result is its stored id."""

    repeat_interrupted: bool = False
    repeat_compensated: bool | None = None
    ignore_unaccounted: bool = False
    ignore_restore: bool = False


class Append(_Command, frozen=True):
    """Add an entry to a stream."""

    stream: str
    entry: Raw


class Change(_Command, frozen=True):
    """Have the code of the task `name` change something that it keeps, which `id` names."""

    id: str
    name: str
    change: Raw


class Prune(_Command, frozen=True):
    """Remove old finished work. The result is how many records went."""

    older_than_seconds: float
    streams: tuple[str, ...] = ()
    keys: bool = False


class Delete(About, frozen=True):
    """Erase one finished run. The result is whether there was one."""


class Erase(_Command, frozen=True):
    """Erase finished work, whole streams and single entries. The result is a count of records."""

    work: list[Delete]
    streams: tuple[str, ...]
    entries: tuple[int, ...]
    authored: bool = False


class AddSchedule(_Command, frozen=True):
    """Add a schedule, or change it. Here and in the next four, `id` is the schedule's name."""

    id: str
    settings: Settings
    work: StoredWork


class RemoveSchedule(_Command, frozen=True):
    """Forget a schedule."""

    id: str


class PauseSchedule(_Command, frozen=True):
    """Stop a schedule, or let it go on."""

    id: str
    paused: bool


class Trigger(_Command, frozen=True):
    """Have a schedule fire now. The result is the firing's stored id."""

    id: str


class Backfill(_Command, frozen=True):
    """Have a schedule fire for past times. The result is the firings' stored ids."""

    id: str
    since_ms: int
    until_ms: int
    repeat_pruned: bool = False


_AboutSchedule = AddSchedule | RemoveSchedule | PauseSchedule | Trigger | Backfill
Command = (
    _AboutSchedule
    | Start
    | StartAll
    | Send
    | Replied
    | Discard
    | Answer
    | Abort
    | Hold
    | Settle
    | Retry
    | Append
    | Change
    | Prune
    | Delete
    | Erase
)


class Reply(Struct, frozen=True, omit_defaults=True):
    """What the method of `Harness` gives or, if it raises, the error's message and class.

    `code` and `id` are those of a `Failed`.
    """

    result: Any = ""
    error: str | None = None
    code: Code | None = None
    id: str = ""

    def unwrap(self) -> Any:
        """The result, or else raise the error."""
        if self.error is None:
            return self.result
        if self.error == Failed.__name__:
            raise Failed(Outcome("failed", code=self.code, message=self.result, id=self.id))
        raise getattr(errors, self.error, HarnessError)(self.result)

    def as_stored(self) -> Raw:
        """What the record of a `ctx.send` holds: the delivery, or else the whole refusal."""
        return Raw(msgspec.json.encode(self.result if self.error is None else self))


class Awaited(Struct, frozen=True):
    """What the record of a `ctx.send` holds until another partition has replied to a command."""

    awaits: str


def state_of_send(record: Record) -> str | Reply | Awaited | None:
    """What the record of a `ctx.send` holds. None for any other."""
    if record.kind != "send" or record.ending is None:
        return None
    if not isinstance(value := msgspec.json.decode(record.ending.value), dict):
        return value if isinstance(value, str) else None
    return Awaited(**value) if "awaits" in value else Reply(**value)


def replied(command: Command, reply: Reply) -> Replied | None:
    """What takes a reply back to the partition that posted a command, if one did."""
    if not isinstance(command, Send) or command.sender is None:
        return None
    return Replied(command.uid + "-reply", command.sender, command.uid, reply)


def places_of(command: Command) -> list[str]:
    """The stored ids that say which partition applies a command: the one that has a record, or
    else the last. There are none if every partition does.
    """
    match command:
        case Prune() | Erase():
            return []
        case StartAll():
            return [keys.escape(start.id) for start in command.starts[:1]] or [""]
        case Append():
            return [keys.escape(command.stream)]
        case Replied() | About(exact=True):
            return [command.id]
        case About():
            return keys.meanings(command.id)[::-1]
    return [keys.escape(command.id)]


def is_scattered(command: Command) -> bool:
    """Whether a journal with partitions takes each start of this command by itself."""
    starts = command.starts if isinstance(command, StartAll) else ()
    return len({partitions.key_of(keys.escape(start.id)) for start in starts}) > 1


NOT_GIVEN: Any = object()


def check_settlement(result: Any, no_effect: bool) -> None:
    """Refuse options of `settle` that say both things, or neither."""
    if (result is NOT_GIVEN) != bool(no_effect):
        raise BadValue("`settle` takes either `result=`, which may be None, or `no_effect=True`")


def check_reason(reason: Reason) -> None:
    """Refuse a `reason` of `abort` that is none."""
    if reason not in get_args(Reason):
        raise BadValue(f"`reason` must be one of {get_args(Reason)}, not {reason!r}")


def starts_of(command: Command) -> list[Start]:
    """The work that a command starts, unless that is there already."""
    match command:
        case (Start() as start) | Send(start=Start() as start):
            return [start]
        case StartAll():
            return command.starts
    return []


def names_needed(command: Command, find: Callable[[str], Record | None]) -> list[str]:
    """The tools and tasks whose code a runner should have, if it is to apply a command."""
    if isinstance(command, Retry | Settle) and (record := find(command.id)):
        return [record.name]
    if isinstance(command, Change):
        return [command.name]
    return [start.name for start in starts_of(command)]


REPLIES = "@command/"


def reply_stream(uid: str) -> str:
    """The stream whose one entry is the `Reply` to a command."""
    return REPLIES + uid


def encode_command(command: Command) -> str:
    """A command as an inbox holds it."""
    return msgspec.json.encode(command).decode()


class Heading(Struct, frozen=True):
    """What tells one command from another, whichever release sent it."""

    uid: str
    type: str
    id: str | None = None
    sender: str | None = None


def headings(commands: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Heading]]:
    """The headings of numbered commands. One that has none is left out: a runner drops it."""
    for number, text in commands:
        with suppress(msgspec.DecodeError, RecursionError):
            yield number, msgspec.json.decode(text, type=Heading)


decode_reply = msgspec.json.Decoder(Reply).decode
decode_command = msgspec.json.Decoder(Command).decode
