"""The changes that take a record from its start to its end.

`waits`, `doubt` and `retries` have the rest. docs/architecture.md draws them all.
"""

from msgspec import Raw
from msgspec.structs import replace

from harness.define.definition import Definition
from harness.define.large import Large
from harness.define.outcome import Code, Reason
from harness.define.task import TaskDefinition
from harness.rules.records import NULL, SEVERAL, Blocker, Effect, Ending, Record, Wait

_ABORT_MESSAGES: dict[Reason, str] = {
    "requested": "an abort was requested",
    "restart": "a restart ended the work that owned it",
    "timeout": "it ran out of time",
    "failed": "the work that owned it, or was joined with it, failed",
    "leftover": "its owner ended, or went on, without it",
    "budget": "its budget ran out",
}
_REQUEST_KEPT = ". A retry of its task may still receive it, so ask again only with the same key"
_PUBLISHED_NAMES_MAX = 16  # One would do for a rerun. The others are for `inspect`.
# All that `begin` and `claim` change.
_BEGUN = (
    *("kind", "began_ms", "replay", "handler", "phase", "effect", "settles", "reopened"),
    *("state", "exclusive", "holds", "compensated"),
)


def note(record: Record) -> Record:
    """No change but an event in its history."""
    return replace(record)


def hold(record: Record, held: bool) -> Record:
    """Keep work from beginning, or let it."""
    return replace(record, held=held)


def block(record: Record, blocker: Blocker, why: str) -> Record:
    """Say what keeps it from going on."""
    return replace(record, blocked=why, blocked_by=blocker, crashes=0)


def unblock(record: Record) -> Record:
    """What kept it from going on is gone, or is worth another try."""
    return replace(record, blocked=None, blocked_by=None)


def enter_hooks(record: Record) -> Record:
    """A call's hooks or approval are under way."""
    return replace(record, in_hooks=True)


def claim(
    record: Record, arguments: Raw | None, exclusive: str | None, holds: tuple[tuple[str, str], ...]
) -> Record:
    """What work brings to its first beginning: its arguments after hooks, and what it holds."""
    state = record.state if arguments is None else arguments
    return replace(record, state=state, exclusive=exclusive, holds=holds)


def begin(record: Record, definition: Definition, now_ms: int) -> Record:
    """The record that must be durable before a first phase or an attempt of a body.

    An unsafe body's effect is possible from here on, so whatever cuts it off leaves it in doubt.
    """
    return replace(
        record,
        kind=definition.kind,
        in_hooks=False,
        began_ms=now_ms if record.began_ms is None else record.began_ms,
        replay=definition.replay,
        handler=record.handler or definition.has_handler,
        phase=(record.phase or definition.first) if type(definition) is TaskDefinition else None,
        effect="possible" if definition.has_effect else "none",
        settles=definition.settles,
        state=NULL if record.is_vetted_anew else record.state,
        reopened=False,
        compensated=False,
    )


def gains_handler(record: Record, definition: Definition | None) -> bool:
    """Whether today's code has a handler for work that began without one, or before a retry."""
    if record.handler or definition is None or not definition.has_handler:
        return False
    was_handled = record.compensated or record.cleanup_error or definition.keeps_own_record
    return record.began_ms is not None and definition.kind == record.kind and not was_handled


def owe_handler(record: Record) -> Record:
    """From here on, its abort handler runs unless it succeeds."""
    return replace(record, handler=True, forced=False)


def claim_for_handler(record: Record, exclusive: str | None) -> Record:
    """Retried work that never began again holds its exclusive key, and nothing else."""
    return replace(record, exclusive=exclusive, holds=(), reopened=False)


def take_back(record: Record, before: Record) -> Record:
    """Undo `begin`, for code that was called off before its first line."""
    return replace(record, **{name: getattr(before, name) for name in _BEGUN})


def report(record: Record, output: str, details: Raw) -> Record:
    """Store what running code has reported."""
    return replace(record, output=output, details=details)


def own_stream(record: Record, stream: str) -> Record:
    """Note a stream that is to be pruned with this work."""
    return replace(record, streams=(*record.streams, stream))


def publish(record: Record, stream: str, code: str, seq: int) -> Record:
    """Note from where a rerun of some code must look for its live entries, if that is news."""
    own = [name for by, name, _ in record.published if by == code]
    if stream in own or len(own) >= _PUBLISHED_NAMES_MAX:
        return record
    return replace(record, published=(*record.published, (code, stream, seq)))


def count_mapped(record: Record, done: int) -> Record:
    """Store how far `ctx.map` has come."""
    return replace(record, mapped=done)


def hear(record: Record, id: str) -> Record:
    """Code may go on from the failure of this child, so a retry can't simply run them all again."""
    heard = SEVERAL if record.heard not in ("", id) else id
    return record if heard == record.heard else replace(record, heard=heard)


def use_key(record: Record, used: bool) -> Record:
    """Set whether safe code may have had an effect that only its idempotency key keeps single."""
    return replace(record, used_key=used)


def wait_concurrently(record: Record) -> Record:
    """Its code waits in several tasks, so a rerun must see their ends in the same order."""
    return replace(record, concurrent=True)


def lose_waits(record: Record, lost: tuple[tuple[str, str], ...]) -> Record:
    """Set the waits that its code has called off, so that they lose the race in a rerun too."""
    return replace(record, lost=lost)


def count_crashes(record: Record, crashes: int) -> Record:
    """Set how many crashes in a row have cut it off."""
    return replace(record, crashes=crashes)


def keep_large(record: Record, large: Large | None) -> Record:
    """Set the fields that the next checkpoint's `state` will lack."""
    return replace(record, large=large or None)


def checkpoint(
    record: Record, state: Raw, version: int, phase: str, wait: Wait | None, position: int
) -> Record:
    """The end of a phase."""
    if (
        record.delivery is not NULL
        or record.lost
        or record.concurrent
        or record.published
        or record.mapped
        or record.heard
    ):
        record = replace(record, lost=(), concurrent=False, published=(), mapped=0, heard="")
        record = replace(record, delivery=NULL, delivered=None, delivered_key=None, joined=None)
    if record.attempt > 1 or record.crashes or record.rerun:
        record = replace(record, attempt=1, crashes=0, rerun=False)
    visit = record.visit + 1
    return replace(
        record, state=state, version=version, phase=phase, wait=wait, visit=visit, position=position
    )


def back_off(record: Record, until_ms: int) -> Record:
    """The pause before a retry. No body is in flight, so a restart doesn't interrupt a call."""
    record = replace(record, wait=Wait(until_ms), attempt=record.attempt + 1, crashes=0)
    return record if record.kind == "task" else replace(record, replay=None, effect="none")


def conclude(record: Record, ending: Ending, effect: Effect | None = None) -> Record:
    """Store the result, and what it tells of the effect. From here on there is only cleanup."""
    completed = ending.status == "completed"
    if effect is None:
        effect = "certain" if completed and record.effect == "possible" else record.effect
    return replace(
        record,
        wait=None if completed or record.doubt else record.wait,
        handler=record.handler and not completed,
        crashes=0,
        blocked=None,
        blocked_by=None,
        effect=effect,
        settles=False,
        doubt=None,
        ending=ending,
    )


def mark(record: Record, reason: Reason, *, swept: bool = False, force: bool = False) -> Record:
    """Store an abort. An earlier reason stands, and so does a stored result.

    Only `force` gives up on a handler that can't run, or a rollback would lose refunds.
    """
    if not record.stopping:
        record = replace(unblock(record), abort_reason=reason, swept=swept, crashes=0)
    if (force or (reason == "requested" and not record.handler)) and not record.forced:
        record = replace(unblock(record) if record.blocked_by == "rerun" else record, forced=True)
    return record


def reason_below(record: Record) -> Reason | None:
    """Why what this record owns is aborted, which is also what its own handler is told."""
    ending = record.doubt.ending if record.doubt else record.ending
    if record.abort_reason is not None or ending is None:
        return record.abort_reason
    if ending.status == "completed":
        return "leftover"
    if ending.code in ("interrupted", "restart_limit"):
        return "restart"
    return "timeout" if ending.code == "timeout" else "failed"


def handled(record: Record, error: str | None, *, compensated: bool) -> Record:
    """Its abort handler is no longer owed. `error` is what went wrong with it."""
    record = unblock(record)
    return replace(record, handler=False, compensated=compensated, cleanup_error=error, crashes=0)


def orphan(record: Record) -> Record:
    """Give up on the code that it is blocked on, after a requested abort."""
    obstacle = record.blocked or ""
    if record.ending is None:
        record = conclude(record, Ending("orphaned", NULL, "missing_task", obstacle))
    return forgo_handler(record, obstacle) if record.handler else record


def forgo_handler(record: Record, obstacle: str) -> Record:
    """Give up on a handler that can't run."""
    return handled(record, f"its handler never ran: {obstacle}", compensated=False)


def final_ending(record: Record) -> Ending:
    """The result of work that is stopping: its own, or that of its abort."""
    if record.ending is not None:
        return record.ending
    reason = record.abort_reason or "requested"
    code: Code = "timeout" if reason == "timeout" else "aborted"
    if reason == "restart":
        code = "abandoned" if record.began_ms is None else "interrupted"
    kept = (
        _REQUEST_KEPT if record.kind == "request" and record.swept and reason != "leftover" else ""
    )
    return Ending("aborted", NULL, code, _ABORT_MESSAGES[reason] + kept)


def finish(record: Record, now_ms: int) -> Record:
    """The last change: nothing of it is left to run."""
    return replace(
        record,
        in_hooks=False,
        replay=None,
        handler=False,
        blocked=None,
        blocked_by=None,
        ending=record.ending or final_ending(record),
        ended_ms=now_ms,
    )


def replace_value(record: Record, value: Raw) -> Record:
    """Another result for a step whose owner can't read it, or a `ctx.send` that has its reply."""
    return replace(record, ending=Ending("completed", value))
