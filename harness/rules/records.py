"""What a journal stores. docs/file-format.md describes each field for readers of the file."""

import uuid
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from harness.define.definition import Replay
from harness.define.outcome import Code, FinalStatus, Reason
from harness.define.steps import JoinPolicy

NULL = Raw(b"null")

# The last four have no code of their own. Being records gives them keys, replay and abort.
Kind = Literal["task", "tool", "sleep", "receive", "question", "memo"]
Space = Literal["body", "hook", "abort"]
Status = Literal["pending", "held", "running", "waiting", "blocked", "ending"] | FinalStatus
EventKind = Literal[
    "started",
    "began",
    "phase",
    "waiting",
    "retry",
    "signal",
    "rejected",
    "abort",
    "held",
    "blocked",
    "recovered",
    "result",
    "output",
    "details",
    "ended",
    "entry",
]


class Asleep(Struct, frozen=True, tag="asleep", gc=False):
    """Parked by `Sleep`, or pausing before a retry."""

    until_ms: int


class Receiving(Struct, frozen=True, tag="receiving", omit_defaults=True, gc=False):
    """Parked by `Receive`."""

    signal: str
    until_ms: int | None = None
    on_timeout: str | None = None


class Joining(Struct, frozen=True, tag="joining", gc=False):
    """Parked by `Join`."""

    ids: list[str]
    policy: JoinPolicy


Wait = Asleep | Receiving | Joining


class Asked(Struct, frozen=True, omit_defaults=True):
    """The input of a record of kind `question`."""

    prompt: str
    schema: dict[str, object]
    secret: bool = False


class Ending(Struct, frozen=True, omit_defaults=True, gc=False):
    """A stored result. Cleanup may still follow, and never changes it."""

    status: FinalStatus
    value: Raw = NULL
    code: Code | None = None
    message: str = ""
    traceback: str = ""


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    """One task, call or keyed wait."""

    # Fixed when it is started.
    seq: int
    id: str
    kind: Kind
    name: str
    input: Raw
    created_ms: int
    input_version: int = 1
    deadline_ms: int | None = None
    background: bool = False
    space: Space = "body"
    unhooked: bool = False
    owner_visit: int = 0
    # Set on a root, and read from there by all work below it.
    salt: str = ""
    metadata: Raw = NULL
    repeats: bool = False  # Whether this retry may repeat interrupted unsafe calls.
    repeat_compensated: bool | None = None  # What it was told of calls that a handler ran over.
    retried_as: str | None = None
    # Set by a retry: the record that this follows, and where its idempotency key is from.
    retry_of: str | None = None
    place: str = ""

    # How far it has come.
    held: bool = False
    in_hooks: bool = False
    began_ms: int | None = None
    replay: Replay | None = None  # The policy of the code in flight; None between attempts.
    handler: bool = False  # Whether an abort handler is still owed if it doesn't succeed.
    exclusive: str | None = None
    version: int = 1
    state: Raw = NULL  # What has replaced `input`: a task's fields, or arguments after hooks.
    phase: str | None = None
    delivery: Raw = NULL  # The third argument of `phase`: a signal, or the ids of a Join.
    delivered: str | None = None  # The name of that signal.
    wait: Wait | None = None
    visit: int = 0
    position: int = 0
    attempt: int = 1
    crashes: int = 0
    blocked: str | None = None
    output: str = ""
    details: Raw = NULL

    # How it ends.
    abort_reason: Reason | None = None
    forced: bool = False  # A requested abort has reached it, so it won't wait for missing code.
    ending: Ending | None = None
    in_doubt: bool = False  # It failed, and yet may have had its effect.
    compensated: bool = False  # Its abort handler has run.
    cleanup_error: str | None = None
    ended_ms: int | None = None
    last_event: int = 0

    @property
    def parent(self) -> str | None:
        """The id of the work that started this, if the host didn't."""
        return self.id.rpartition("/")[0] or None

    @property
    def owner(self) -> str | None:
        """The parent, unless this is background work."""
        return None if self.background else self.parent

    @property
    def root(self) -> str:
        """The id of the work at the top of this tree."""
        return self.id.partition("/")[0]

    @property
    def has_code(self) -> bool:
        """Whether this is a task or a call, and not just a keyed wait or value."""
        return self.kind == "task" or self.kind == "tool"

    @property
    def stopping(self) -> bool:
        """Whether its own code is over, or was told to stop."""
        return self.ending is not None or self.abort_reason is not None

    @property
    def status(self) -> Status:
        """The one word for where it stands."""
        if self.ended_ms is not None and self.ending is not None:
            return self.ending.status
        if self.blocked is not None:
            return "blocked"
        if self.stopping:
            return "ending"
        if self.wait is not None or not self.has_code:
            return "waiting"
        if self.held:
            return "held"
        return "pending" if self.began_ms is None else "running"

    @property
    def due_ms(self) -> int | None:
        """When the clock next matters to it."""
        until = None if self.wait is None or isinstance(self.wait, Joining) else self.wait.until_ms
        if until is None or self.deadline_ms is None:
            return self.deadline_ms if until is None else until
        return min(until, self.deadline_ms)

    def idempotency_key(self, root: "Record") -> str:
        """A UUID from the tree's random salt and this record's place in the tree."""
        place = self.place or self.id.partition("/")[2]
        return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{self.salt or root.salt}/{place}"))


class Event(Struct, frozen=True, gc=False):
    """One thing that happened. `seq` orders all of a journal's events, and serves as a cursor.

    An `entry` belongs to `stream`, and its `detail` is JSON. Any other event links to the one
    before it in its task's history through `previous`.
    """

    seq: int
    at_ms: int
    task: str
    kind: EventKind
    detail: str
    previous: int = 0
    stream: str | None = None


class Queued(Struct, frozen=True, gc=False):
    """A signal that was sent to a task."""

    seq: int
    task: str
    name: str
    key: str | None
    value: str
    pending: bool = True


# The stream that says when runners came and went, with these entries.
RUNS = "@runs"
OPENED = '"opened"'
CLOSED = '"closed"'
# The start of each stream that has an entry for every beginning under a rate limit.
RATES = "@rate/"

encode_record = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(Record).decode
