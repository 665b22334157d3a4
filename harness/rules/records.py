"""What a journal stores. docs/reference/file-format.md describes each field."""

import uuid
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from harness.define.definition import Replay
from harness.define.large import Large, joined
from harness.define.outcome import Code, FinalStatus, Reason
from harness.define.steps import JoinPolicy

NULL = Raw(b"null")
NEVER_MS = 2**62
SEVERAL = "*"

# Only the first two have code of their own. Being records gives the rest keys, replay and abort.
Kind = Literal["task", "tool", "sleep", "receive", "question", "memo", "send", "request"]
# Which code of its parent started it. What the last two start isn't aborted with the parent.
Space = Literal["body", "hook", "abort", "reconcile"]
Status = Literal["pending", "held", "running", "waiting", "blocked", "ending"] | FinalStatus
# What is known of an unsafe body's effect. It is "waived" once an operator has ordered a repeat,
# and "unrecorded" for work that ended in format 1, which didn't say whether it was unsafe.
Effect = Literal["none", "possible", "certain", "waived", "unrecorded"]
# Work is blocked by missing or unfit code, by a rerun that doesn't match what is stored, by a
# signal that can't be read, by its own doubt, or by an effect that a retry hasn't accounted for.
Blocker = Literal["code", "rerun", "signal", "doubt", "effect"]
# What has been pruned or deleted of the work that a record started: some that had no effect, some
# that had, or some that a rerun would ask for.
Forgot = Literal["nothing", "work", "effects", "needed"]
WaitPolicy = JoinPolicy | Literal["first"]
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
    "doubt",
    "settled",
    "reopened",
    "result",
    "output",
    "details",
    "ended",
    "entry",
]


class Wait(Struct, frozen=True, omit_defaults=True, gc=False):
    """What work waits for. It ends with the first of a time, a signal, or the end of `ids`."""

    until_ms: int | None = None
    signals: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    policy: WaitPolicy | None = None  # When `ids` count as ended. None if it waits for no work.
    on_timeout: str | None = None
    span_ms: int = 0  # The length of a timeout, which a retry gives it again.

    @property
    def is_pause(self) -> bool:
        """Whether it waits for nothing but its time."""
        return not self.signals and self.policy is None


class Asked(Struct, frozen=True, omit_defaults=True):
    """The input of a record of kind `question`. An approval names its call."""

    prompt: str
    schema: dict[str, object]
    secret: bool = False
    tool: str | None = None
    arguments: dict[str, Any] | None = None


class Ending(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """A stored result. Cleanup may still follow, and never changes it."""

    status: FinalStatus
    value: Raw = NULL
    code: Code | None = None
    message: str = ""
    traceback: str = ""
    exception: str | None = None
    causes: tuple[str, ...] = ()  # The other work whose `Failed` it ended with.
    doubt_below: bool = False  # Whether any of that was in doubt.


class Doubt(Struct, frozen=True, omit_defaults=True, gc=False):
    """An unsafe body is over, and its call stays unfinished until its effect is known."""

    ending: Ending  # How the call fails if that is never known.
    delayed: bool = False  # Whether the pause before the first `reconcile` has been set.
    absent: bool = False  # A first look has found no effect, and a second is to confirm that.
    tries: int = 0
    problem: str = ""  # What went wrong with the last try.
    by_hand: bool = False  # Only a person can tell, so it is held whatever its tool says.

    @property
    def failures(self) -> int:
        """The tries of `reconcile` that have given no answer."""
        return self.tries - self.absent


class Record(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """One task, call or keyed wait. Only `rules` changes one, and `invariants` says what holds."""

    # Fixed when it is started.
    seq: int
    id: str
    kind: Kind
    name: str
    input: Raw
    created_ms: int
    input_version: int = 1
    last_event: int = 0
    owner_visit: int = 0
    priority: int = 0
    unhooked: bool = False
    vouched: int = 0  # The latest restore of a backup that can't have made it repeat anything.
    salt: str = ""  # These two are set on a root, and read from there by all work below it.
    metadata: Raw = NULL
    space: Space = "body"
    by_model: bool = False
    inline: bool = False  # It is a `ctx.step`, whose code comes from its owner's.
    background: bool = False
    timeout_ms: int | None = None
    deadline_ms: int | None = None

    # How far it has come.
    held: bool = False
    in_hooks: bool = False
    began_ms: int | None = None
    replay: Replay | None = None  # The policy of the code in flight; None between attempts.
    handler: bool = False  # Whether an abort handler is still owed if it doesn't succeed.
    exclusive: str | None = None
    holds: tuple[tuple[str, str], ...] = ()  # Its places under limits on unfinished work.
    version: int = 1
    state: Raw = NULL  # What has replaced `input`: a task's fields, or arguments after hooks.
    large: Large | None = None  # A task's large fields, which `state` lacks.
    phase: str | None = None
    wait: Wait | None = None  # It is kept through a failure, for a retry.
    delivery: Raw = NULL  # What ended its last wait: a signal, or the ids of other work.
    delivered: str | None = None  # The name of that signal...
    delivered_key: str | None = None
    joined: WaitPolicy | None = None  # ...or the policy of the wait for that work.
    # The waits that its code has called off in races, each with the last failure that it had seen.
    lost: tuple[tuple[str, str], ...] = ()
    concurrent: bool = False  # Whether a wait has ended in another task than its code's own.
    visit: int = 0
    position: int = 0
    attempt: int = 1
    crashes: int = 0
    blocked: str | None = None
    blocked_by: Blocker | None = None
    output: str = ""
    details: Raw = NULL
    streams: tuple[str, ...] = ()  # The streams that are pruned with it.
    # For the first streams with live entries: the code's key space, the name, the `seq` before.
    published: tuple[tuple[str, str, int], ...] = ()
    heard: str = ""  # The child of this visit whose failure some code has read, or `SEVERAL`.
    mapped: int = 0  # How many works of `ctx.map` its latest code has seen end.

    # What is known of its effect.
    effect: Effect = "none"
    used_key: bool = False  # Safe code has read its idempotency key, and may have acted under it.
    settles: bool = False  # Whether it began as a tool that reconciles or holds.
    doubt: Doubt | None = None
    repeats: int = 0  # How often it has begun again because no effect was found.
    found: Raw = NULL  # Its result, if that came too late to be its ending.
    settled: int = 0  # If it ended in doubt and that was settled afterwards, the event of its end.
    doubt_below: bool = False  # A call that was aborted with it ended in doubt.
    suspected: int = 0  # The restore for which it, though not its calls, has been put in doubt.

    # How it ends.
    abort_reason: Reason | None = None
    swept: bool = False  # It was aborted because its owner was ending.
    forced: bool = False  # A requested abort has given up on any code that it lacks.
    ending: Ending | None = None
    compensated: bool = False  # Its abort handler has run, and may have undone what it did.
    cleanup_error: str | None = None
    ended_ms: int | None = None

    # How it is run again. `retries` explains these.
    redo: Literal["same", "any"] | None = None
    undone: bool = False
    reopens: tuple[str, ...] = ()
    unaccounted: bool = False
    accounting: bool = False
    round: int = 0
    era: int = 0
    reopened: bool = False
    rerun: bool = False
    forgot: Forgot = "nothing"
    # Only in work that was retried in format 1, where a retry was a new run.
    retry_of: str | None = None
    retried_as: str | None = None
    place: str = ""
    # The values that a store has written outside its row. A query adds to it, so it comes last.
    apart: Large | None = None

    @property
    def whole_state(self) -> Raw:
        """`state`, with the large fields."""
        return joined(self.state, self.large) if self.large else self.state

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
    def is_cleanup(self) -> bool:
        """Whether its parent's abort handler or `reconcile` started it."""
        return self.space == "abort" or self.space == "reconcile"

    @property
    def unbegun(self) -> bool:
        """Whether its hooks and its exclusive key are still ahead of it."""
        return self.began_ms is None or self.reopened

    @property
    def is_vetted_anew(self) -> bool:
        """Whether it is a retried call that is to begin from the arguments before its hooks."""
        return self.reopened and self.kind == "tool" and not self.stopping

    @property
    def awaits_key(self) -> bool:
        """Whether its handler is due, and it hasn't taken its exclusive key since its retry."""
        unclaimed = self.reopened or (self.round > 0 and self.exclusive is None and not self.holds)
        return self.handler and self.stopping and unclaimed

    @property
    def in_doubt(self) -> bool:
        """Whether an unsafe body is over with no result, and may have had its effect."""
        if self.effect != "possible" or (self.ending and self.ending.status == "completed"):
            return False
        return self.doubt is not None or self.stopping

    @property
    def end_seq(self) -> int:
        """Where its end stands among all events."""
        return self.settled or self.last_event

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
        return "pending" if self.unbegun else "running"

    @property
    def due_ms(self) -> int | None:
        """When the clock next matters to it."""
        until = None if self.wait is None else self.wait.until_ms
        if self.stopping:
            return None if self.doubt is None else until
        if until is None or self.deadline_ms is None:
            return self.deadline_ms if until is None else until
        return min(until, self.deadline_ms)

    @property
    def only_waits(self) -> bool:
        """Whether its record is all there is to it, until its time or a signal comes."""
        wait = self.wait
        if wait is None or wait.policy is not None or not self.has_code or self.stopping:
            return False
        if self.exclusive is not None or self.holds or self.replay == "unsafe":
            return False
        return not (self.blocked or self.doubt or self.accounting or self.reopened or self.crashes)

    @property
    def dormant_until_ms(self) -> int | None:
        """If a restart can leave it unread, then until when. That may be `NEVER_MS`."""
        if not self.only_waits or self.owner is not None:
            return None
        return NEVER_MS if (due_ms := self.due_ms) is None else min(due_ms, NEVER_MS)

    def idempotency_key(self, root: "Record") -> str:
        """A UUID from the tree's random salt and this record's place in the tree."""
        place = self.place or self.id.partition("/")[2]
        era = f"/@{self.era}" if self.era else ""
        return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{self.salt or root.salt}/{place}{era}"))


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
    sent_ms: int = 0  # It is 0 if it counts as in time for any wait.


# The stream that says when runners came and went, with these entries.
RUNS = "@runs"
OPENED = '"opened"'
CLOSED = '"closed"'
# An entry, "trio" or "asyncio", each time that a runner has another event loop than the last.
LOOPS = "@loops"
# The start of each stream that has an entry for every beginning under a rate limit.
RATES = "@rate/"
# The stream that says that a journal is a backup, and then that an operator has let it run.
RESTORED = "@restored"
BACKUP = '"backup"'
# The stream whose last entry says, by name, what code is known to read all dormant records.
FITS = "@fits"
# The end of the event of a signal that its task's code could never receive.
UNEXPECTED = " (unexpected)"

encode_record = msgspec.json.Encoder().encode
