"""What a journal may forget, and what it must keep. docs/reference/forgetting.md says why."""

import re
from collections.abc import Collection, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.define.definition import Definition
from harness.define.errors import BadValue, HarnessError
from harness.define.mentions import ANY_LOOKUP, Lookups
from harness.define.task import TaskDefinition
from harness.rules import keys
from harness.rules.records import Forgot, Record, encode_record

# An entry of this stream is added with each deletion, so that the last `seq` is never given again.
PRUNED = "@pruned"
# Each entry is an `Erasure` that is still to be finished.
ERASING = "@erasing"
# An entry for each time that `retain=` has pruned, as a witness of what the clock said.
CLOCK = "@clock"
CONVERSATIONS = "chat/"  # The start of the name of each one's stream.
# Of its entries, one that lists the own conversation of some work goes with that work.
LISTINGS = "chats"
# What is written to these belongs to a conversation, which would be unreadable without a part.
SPARED = (CONVERSATIONS, LISTINGS)
# The value of a signal of which only the key is kept.
PRUNED_VALUE = "null"

_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')
_DEFAULT_KEY = re.compile(r"(?:@again\.\d+\.)?(?:@era\.\d+\.)?(.*)", re.DOTALL)
_LIKELY_LOOKUPS = Lookups(frozenset(range(1, 21)), any_name=True)
_FORGOT: tuple[Forgot, ...] = ("nothing", "work", "effects", "needed")


class Scope(Struct, frozen=True):
    """What a prune takes that it would otherwise keep."""

    streams: tuple[str, ...] = ()
    keys: bool = False

    def has_stream(self, name: str) -> bool:
        """Whether the old entries of a stream go."""
        if name in self.streams:
            return True
        prefixes = tuple(each[:-1] for each in self.streams if each.endswith("*"))
        return name.startswith(prefixes) and not name.startswith(("@", *SPARED))


def scope_of(streams: Collection[str], forget_keys: bool, chars_max: int) -> Scope:
    """The options of a prune, checked."""
    if isinstance(streams, str) or not isinstance(streams, Collection):
        raise BadValue(f"`streams` must be a list of names, as in ['audit'], not {streams!r:.100}")
    for name in streams:
        keys.check_stream(name, chars_max)
        if name.startswith(CONVERSATIONS):
            raise BadValue(f"{name!r} is a conversation, which goes whole: use `chat.delete()`")
    return Scope(tuple(streams), bool(forget_keys))


def check_erasure(
    work: Collection[object], streams: Collection[str], entries: Collection[int], chars_max: int
) -> None:
    """Refuse arguments of `erase` that name nothing which could be erased."""
    for name, given in {"work": work, "streams": streams, "entries": entries}.items():
        if isinstance(given, str) or not isinstance(given, Collection):
            raise BadValue(f"`{name}` must be a list, not {given!r:.100}")
    for stream in streams:
        keys.check_stream(stream, chars_max)
    for seq in entries:
        if type(seq) is not int or not 0 < seq < 2**62:
            raise BadValue(f"`entries` takes the `seq` of each, not {seq!r:.100}")


class Erasure(Struct, frozen=True, omit_defaults=True):
    """A deletion that takes several commits. It is stored first, so a crash can't leave half."""

    work: dict[str, int] = {}  # Each id, with the `seq` of its record, or 0 if it has none.
    streams: tuple[str, ...] = ()
    entries: tuple[int, ...] = ()
    thorough: bool = False  # Whether it must be in no file afterwards.
    authored: bool = False  # Whether the entries that the work added to any stream go too.
    command: str | None = None  # The `uid` of the command that waits for the reply...
    found: bool = False  # ...which is this.
    losses: dict[str, Forgot] = {}  # What the owner of each piece of nested work must remember.
    alone: bool = False  # Whether it is a `delete`, which leaves no text in a conversation.
    refusal: str = ""  # Why nothing was deleted after all.


def why_shared(stream: str | None, work: Collection[str]) -> str:
    """Why work that wrote to this stream can't be deleted by itself, if it can't."""
    if stream is None or not stream.startswith(CONVERSATIONS):
        return ""
    name = stream.removeprefix(CONVERSATIONS)
    if name.startswith("@") and any(id in work for id in (name[1:], *keys.above(name[1:]))):
        return ""
    return (
        f"it took part in the conversation {name!r}, which has its text and goes only whole: "
        "delete that first, with `chat.delete()`"
    )


def names_in(json: bytes) -> Iterator[str]:
    """A stored handle is just an id, so any text may be one."""
    for text in _JSON_STRING.findall(json):
        if b"\\" not in text:
            yield text[1:-1].decode()
        elif "\0" not in (name := msgspec.json.decode(text)):
            yield name


def names_of(record: Record) -> Iterator[str]:
    """The work that a record may need, with its own id."""
    return names_in(encode_record(record))


def lookups_of(owner: Record, definition: Definition | None) -> Lookups:
    """What the code of a task may yet ask of `ctx.child`."""
    if isinstance(definition, TaskDefinition):
        return definition.lookups
    return ANY_LOOKUP if owner.handler else _LIKELY_LOOKUPS


def may_leave(child: Record, owner: Record, lookups: Lookups, scope: Scope) -> bool:
    """Whether an unfinished owner can do without a child, unless some record names that."""
    if owner.kind != "task" or owner.stopping or child.space != "body" or child.ended_ms is None:
        return False
    part = child.id.rpartition("/")[2]
    if child.kind == "request":
        return scope.keys or keys.is_random(part.removeprefix(keys.REQUEST))
    if child.owner_visit >= owner.visit:  # A rerun of this phase asks for it.
        return False
    key = _DEFAULT_KEY.sub(r"\1", part, count=1)
    if key.isascii() and key.isdigit():
        return not lookups.any_position and int(key) not in lookups.keys
    names = (keys.named_key(each, 2**31) for each in lookups.keys if each and isinstance(each, str))
    return scope.keys and not lookups.any_name and key not in names


def is_open_matter(record: Record) -> bool:
    """Whether finished work below a live task still waits for a person, or for a retry."""
    awaits_person = record.in_doubt or record.cleanup_error is not None
    return awaits_person or record.unaccounted or record.redo is not None


def is_failed_run(record: Record) -> bool:
    """Whether some work has failed with no owner to handle that: a root, or background work."""
    return record.owner is None and record.status != "completed"


def holds_back(record: Record, failed_runs: Collection[str]) -> bool:
    """Whether a record keeps its finished tree, as the only trace of what a failure may have done.

    Without it, whoever saw the run fail could start it again, and so repeat the call unawares.
    And what a handler has failed to undo, such as a charge, is still owed.
    """
    if record.in_doubt and any(id in failed_runs for id in (record.id, *keys.above(record.id))):
        return True
    return record.cleanup_error is not None


def loss_of(record: Record) -> Forgot:
    """What its owner must remember of a record that goes, so that a retry stays as careful."""
    if record.effect != "none" or record.used_key or record.forgot in ("effects", "needed"):
        return "effects"
    return "work"


def worse(one: Forgot, other: Forgot) -> Forgot:
    """The greater of two losses."""
    return max(one, other, key=_FORGOT.index)


def forget(owner: Record, loss: Forgot) -> Record:
    """Some of the work that it started is gone."""
    return replace(owner, forgot=worse(owner.forgot, loss))


def loss_by_erasing(child: Record, owner: Record) -> Forgot:
    """What an owner must remember of a child that is erased. Raises if it can't go on without."""
    rerun_asks = child.owner_visit >= owner.visit or child.redo is not None or child.space != "body"
    named = any(child.id == name for name in names_of(owner))
    if (owner.ended_ms is None or owner.redo is not None) and (rerun_asks or named):
        raise HarnessError(
            f"{owner.id} can still ask for {child.id}, and would then run it again: delete it once "
            f"{owner.id} has ended"
        )
    return "needed" if rerun_asks or named else "effects"


class Horizon(Struct):
    """Finds the `seq` up to which all is old, from a journal's events in their order.

    An event's own time may be from a wrong clock, so it counts only if it fits those before it.
    """

    cutoff_ms: int
    seq: int = 0
    young_ms: int | None = None  # The time of the first young event that isn't upkeep's own.
    _latest_ms: int | None = None
    _undated: bool = False  # Whether some event is as old as the next that fits.

    def see(self, seq: int, at_ms: int, stream: str | None, now_ms: int) -> None:
        """Take the next event."""
        if at_ms > now_ms or (self._latest_ms is not None and at_ms < self._latest_ms):
            self._undated = True
            return
        self._latest_ms = at_ms
        if at_ms <= self.cutoff_ms:
            self.seq, self._undated = seq, False
        elif self.young_ms is None and (self._undated or stream not in (PRUNED, CLOCK)):
            self.young_ms = at_ms


def trusted_ms(now_ms: int, witnesses_ms: list[int], patience_ms: int) -> int | None:
    """A time that has surely come, given what the clock said before, oldest first.

    It is the last one that is `patience_ms` past. A clock that has leapt ahead is thus believed
    only once it has stayed there for that long.
    """
    return next((at for at in reversed(witnesses_ms) if at <= now_ms - patience_ms), None)
