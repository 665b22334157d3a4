"""What becomes of an unsafe call that began and didn't complete."""

import re
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Raw
from msgspec.structs import replace

from harness.define.definition import Definition
from harness.define.policies import Retry, until_ms_of
from harness.rules import transitions
from harness.rules.failures import failure
from harness.rules.records import NULL, Doubt, Ending, Record, Wait

INTERRUPTED = failure(
    "interrupted",
    "a restart cut it off after it had begun, so its effect may or may not have happened",
)
WRONG_LOOP = failure("interrupted", "it had begun, and was cut off by the wrong event loop")
_RESTORED = failure(
    "interrupted",
    "this journal is a restored backup, and the original may have gone on to make this call",
)
_RETRIED = failure(
    "interrupted",
    "its run is a retry that Harness 0.1 began, and the run before it may have made this call",
)
KEY_IN_DOUBT = (
    "this journal is a restored backup, and the work has no `key=` all the way up, so the original "
    "may have done other work under its idempotency key"
)
_POSITION = re.compile(r"[/.]\d+$")
_TIMEOUTS_MAX = 3
IN_FLIGHT_SECONDS = 30  # How long a request may still be on its way, if its tool doesn't say.
RECONCILE_FAILED = "(and `reconcile` failed with"
_NO_MORE_TRIES = 2**30
Sequel = Literal["fail", "retry", "repeat"]


def cut_off(record: Record, definition: Definition | None) -> bool:
    """Whether code that was in flight at a restart must never run again."""
    if record.replay is None or record.stopping:
        return False
    return record.replay == "unsafe" or (definition is not None and definition.replay == "unsafe")


def interrupt(record: Record, definition: Definition | None) -> Record:
    """End code that is `cut_off`."""
    if record.kind == "task":
        return transitions.mark(record, "restart")
    if record.settles or (definition is not None and definition.settles):
        return arise(record, INTERRUPTED)
    return transitions.conclude(record, INTERRUPTED, "possible")


def is_suspect(record: Record, restored_seq: int) -> bool:
    """Whether a call with an effect must be put in doubt before it begins."""
    return record.vouched < restored_seq and not 0 < record.suspected == restored_seq


def suspect(record: Record, definition: Definition, now_ms: int, restored_seq: int) -> Record:
    """Put a call in doubt without running it, since it may have been made elsewhere."""
    record = transitions.begin(record, definition, now_ms)
    if record.vouched < 0:  # Its idempotency key may be a new one, so `reconcile` can't tell.
        record = arise(vouch(record, restored_seq), _RETRIED)
        return replace(record, doubt=Doubt(_RETRIED, by_hand=True))
    record = replace(record, suspected=restored_seq)
    # A failure would have its caller take another branch, or a handler undo sound work.
    if definition.settles or record.parent is not None or record.handler:
        return arise(record, _RESTORED)
    return transitions.conclude(record, _RESTORED)


def is_suspicion(doubt: Doubt) -> bool:
    """Whether `suspect` raised this doubt."""
    return is_of_restore(doubt) or doubt.ending.message == _RETRIED.message


def is_of_restore(doubt: Doubt) -> bool:
    """Whether the call hasn't been made here, and may have been by the original of this backup."""
    return doubt.ending.message.startswith(_RESTORED.message)


def is_known_by_key(line: Iterable[Record], restored_seq: int) -> bool:
    """Whether what the original did under a call's key was this call, given it and those above.

    A position that was taken since the restore may have gone to other work in the original.
    """
    return not any(
        each.seq > restored_seq and each.parent and _POSITION.search(each.id) for each in line
    )


def may_use_key(line: Collection[Record], restored_seq: int) -> bool:
    """Whether safe code may have its idempotency key, given its record and those above."""
    trusted = any(each.replay == "safe" and each.suspected == restored_seq for each in line)
    return trusted or is_known_by_key(line, restored_seq)


def trust_keys(record: Record, restored_seq: int) -> Record:
    """An operator says that the original did no other work under the keys of this safe code."""
    return replace(record, suspected=restored_seq if record.replay == "safe" else record.suspected)


def hand_over(record: Record, found: str | None) -> Record:
    """Leave it to a person, with what `reconcile` found of the original's call, if anything."""
    why = (
        "`reconcile` found no effect, but the original may have failed here, and then have done "
        "the same under another key"
        if found is None
        else f"`reconcile` found {found}, but the call has no `key=` all the way up, so that may "
        "be the result of another call in the same position"
    )
    ending = replace(_RESTORED, message=f"{_RESTORED.message}; {why}")
    return replace(record, doubt=Doubt(ending, by_hand=True), wait=None, crashes=0)


def vouch(record: Record, restored_seq: int) -> Record:
    """Nothing that it does from here on can have been done before that restore."""
    return replace(record, vouched=restored_seq)


def arise(record: Record, ending: Ending) -> Record:
    """The body is over, and the call stays unfinished. `ending` is how it would have ended."""
    record = transitions.unblock(record)
    return replace(record, doubt=Doubt(ending), effect="possible", replay=None, crashes=0)


def delay(record: Record, doubt: Doubt, after_seconds: float | None, now_ms: int) -> Record:
    """Set the pause before `reconcile` looks, if there is one."""
    seconds = IN_FLIGHT_SECONDS if after_seconds is None and doubt.absent else after_seconds
    wait = Wait(until_ms_of(seconds, now_ms)) if seconds else None
    return replace(transitions.unblock(record), doubt=replace(doubt, delayed=True), wait=wait)


def is_too_soon(doubt: Doubt, after_seconds: float | None) -> bool:
    """Whether a look that has found no effect may have overtaken the call's request."""
    return after_seconds is None and not doubt.absent


def look_later(record: Record, doubt: Doubt) -> Record:
    """Have `reconcile` look once more, after a pause. That doesn't use up one of its tries."""
    return tried(record, replace(doubt, absent=True, delayed=False))


def tried(
    record: Record, doubt: Doubt, problem: str = "", until_ms: int | None = None, again: bool = True
) -> Record:
    """`reconcile` has run. If it failed, it runs again at `until_ms`, or never `again`."""
    doubt = replace(doubt, tries=doubt.tries + 1 if again else _NO_MORE_TRIES, problem=problem)
    return replace(
        record, doubt=doubt, wait=None if until_ms is None else Wait(until_ms), crashes=0
    )


def look_again(record: Record, doubt: Doubt) -> Record:
    """Give the `reconcile` of a held call all its tries again."""
    doubt = replace(doubt, tries=int(doubt.absent), problem="")
    return replace(transitions.unblock(record), doubt=doubt, round=record.round + 1)


def why_held(doubt: Doubt) -> str:
    """What a held call is blocked with."""
    problem = doubt.problem and f"; its `reconcile` failed with {doubt.problem}"
    return f"it is in doubt ({doubt.ending.message}{problem}): find out, and `settle` it"


def unsettled(doubt: Doubt) -> Ending:
    """The ending of a call whose effect stays unknown."""
    problem = doubt.problem and f" {RECONCILE_FAILED} {doubt.problem})"
    return replace(doubt.ending, message=doubt.ending.message + problem)


def without_effect(doubt: Doubt) -> Ending:
    """The ending of a call that is known to have had no effect, and doesn't begin again."""
    if doubt.ending.code != "interrupted":
        return doubt.ending
    return failure("restart_limit", "restarts kept cutting it off, each time before its effect")


def sequel(record: Record, doubt: Doubt, retry: Retry | None, restart_limit: int) -> Sequel:
    """What follows once it is known that a call which wasn't aborted had no effect."""
    if doubt.ending.code == "error":
        return "retry" if retry is not None and record.attempt < retry.attempts else "fail"
    beginnings_max = _TIMEOUTS_MAX if doubt.ending.code == "timeout" else restart_limit
    return "repeat" if record.repeats + 1 < beginnings_max or is_suspicion(doubt) else "fail"


def begin_again(record: Record) -> Record:
    """No effect was found, so the body is to run again, with the same idempotency key."""
    return replace(
        transitions.unblock(record),
        doubt=None,
        wait=None,
        effect="none",
        lost=(),
        repeats=record.repeats + 1,
        round=record.round + 1,
        rerun=True,
    )


def close(record: Record, effect: Literal["none", "possible", "certain"], found: Raw) -> Record:
    """Store what is known of an aborted call, for its handler and its owner's to see."""
    record = transitions.unblock(record)
    return replace(record, doubt=None, wait=None, settles=False, effect=effect, found=found)


def settle_late(record: Record, result: Raw | None) -> Record:
    """Store what became of work that has ended in doubt: its result, or None for no effect."""
    effect: Literal["none", "certain"] = "none" if result is None else "certain"
    found = NULL if result is None else result
    return replace(record, effect=effect, found=found, settled=record.last_event)


def spread(owner: Record) -> Record:
    """A call that was aborted with this work has ended in doubt."""
    return replace(owner, doubt_below=True)
