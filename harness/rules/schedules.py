"""What is stored of a schedule, and every change to that.

The clock can be wrong in either direction, so no single time says how far a schedule has come:

- `fired` has the stretches of time whose firings have been started. None of those starts again.
- `looks` has the last few times at which it was up to date. Only the firings after the latest look
  that isn't in the future count as missed.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, islice, pairwise, takewhile
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from harness.define.errors import BadValue, DefinitionError
from harness.define.policies import until_ms_of
from harness.define.schedule import FIRINGS_WAITING_MAX, Schedule, Settings
from harness.define.task import Task
from harness.define.timetable import Timetable
from harness.define.tool import Call, Work
from harness.rules import keys
from harness.rules.orders import Order
from harness.rules.records import Record

# Its entries are the schedules: each change replaces one. A removal leaves a null.
SCHEDULES = "@schedules"
LATE_MS_MAX = 60_000  # A firing that is later than this was missed.
_LOOKS_KEPT = 4
_STRETCHES_KEPT = 16
_AWAITS_CODE_MS_MAX = 40 * 86_400_000
_UTC = Timetable()
Stretch = tuple[int, int]


class StoredWork(Struct, frozen=True, omit_defaults=True):
    """The work of a schedule that a host added. Version 0 says that no code has checked `input`."""

    name: str
    input: Raw
    version: int = 0


class ScheduleState(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """One schedule. docs/reference/schedules.md describes the fields that are for hosts."""

    name: str
    settings: Settings
    salt: str  # Random, and so its firings' idempotency keys are unique across journals.
    work: StoredWork | None = None  # None if code declares it.
    undeclared: bool = False  # The last runner's code didn't.
    paused: bool = False
    next_ms: int | None = None
    last: str | None = None  # The id of the latest firing.
    by_hand: bool = False  # Whether a host ordered that.
    owed: tuple[int, ...] = ()  # The times that wait for it to end...
    ordered: tuple[int, ...] = ()  # ...and after them, those of backfills.
    zones: dict[int, str] = {}  # Of those that have waited since before a change of the zone.
    skipped: int = 0
    triggers: int = 0
    looks: tuple[int, ...] = ()
    fired: tuple[Stretch, ...] = ()
    restored: int = 0  # The latest restore of a backup that it knows of...
    restored_ms: int | None = None  # ...and when that was.

    @property
    def status(self) -> str:
        """The one word for where it stands: `active`, `paused` or `undeclared`."""
        return "undeclared" if self.undeclared else "paused" if self.paused else "active"


def work_to_store(schedule: Schedule) -> Work[Any]:
    """The work of a schedule that a host adds."""
    if not isinstance(schedule, Schedule):
        raise BadValue(f"expected a Schedule, not {schedule!r:.100}")
    if not isinstance(schedule.work, Call | Task):
        raise BadValue(
            f"the work of the schedule {schedule.name!r} is a function, which can't be stored: "
            "declare it with `ext.add`, or have the work read `ctx.metadata['scheduled_for']`"
        )
    return schedule.work


def stored_work(name: str, order: Order) -> StoredWork:
    """What is stored of that work, unless it could never be started."""
    if order.ending is not None:
        raise BadValue(f"the schedule {name!r}: {order.ending.message}")
    return StoredWork(order.name, order.input, order.version)


def span_of(since: datetime, until: datetime) -> Stretch:
    """The ends of a backfill."""
    if not isinstance(since, datetime) or not isinstance(until, datetime):
        raise BadValue(f"a backfill takes two datetimes, not {since!r:.100} and {until!r:.100}")
    return max(0, until_ms_of(since, 0)), max(0, until_ms_of(until, 0))


def stamp(at_ms: int) -> str:
    """A time as ids have it."""
    exact = _UTC.moment(at_ms).isoformat(timespec="milliseconds" if at_ms % 1000 else "seconds")
    return exact.replace("+00:00", "Z")


def firing_id(name: str, at_ms: int, trigger: int = 0) -> str:
    """The stored id of the root that a schedule starts for a time, or for a numbered trigger."""
    return keys.escape(f"{name}@{stamp(at_ms)}" + (f"+{trigger}" if trigger else ""))


def firing_of(record: Record) -> tuple[str, int] | None:
    """The schedule that started a root, and the time that it was for."""
    match msgspec.json.decode(record.metadata):
        case {"schedule": str(name), "scheduled_for": str(time)}:
            if record.id.startswith(keys.escape(f"{name}@{time}")):
                return name, until_ms_of(datetime.fromisoformat(time), 0)
    return None


def first(
    name: str, settings: Settings, work: StoredWork | None, salt: str, restored: int, now_ms: int
) -> ScheduleState:
    """A new schedule, which has missed nothing."""
    return _from(ScheduleState(name, settings, salt, work, restored=restored), now_ms)


def change(
    state: ScheduleState, settings: Settings, work: StoredWork | None, now_ms: int
) -> ScheduleState:
    """It is declared or added again. The old times hold until now, and new ones from now."""
    changed = replace(state, settings=settings, work=work, undeclared=False)
    if settings.timetable == state.settings.timetable:
        return changed
    if needs_look(state, now_ms):
        until_now = replace(changed, settings=replace(settings, timetable=state.settings.timetable))
        with suppress(DefinitionError):  # The change may be from a zone that this machine lacks.
            changed = replace(changed, owed=look(until_now, False, now_ms).owed)
    old, new = state.settings.timetable, settings.timetable
    waiting = (*changed.owed, *changed.ordered) if old.zone != new.zone or state.zones else ()
    changed = replace(changed, zones={at: state.zones.get(at, old.zone) for at in waiting})
    # If only the zone has changed, each local time fires once, as when the clocks change.
    lag_ms = 0 if state.paused else new.lag_behind(old, now_ms)
    for at_ms in new.between(now_ms, now_ms + lag_ms):
        if not _stretch_of(changed, at_ms):
            changed = replace(changed, fired=_with_fired(changed, at_ms, now_ms))
    return _from(changed, now_ms + min(0, lag_ms))


def undeclare(state: ScheduleState) -> ScheduleState:
    """Its code is gone. All else is kept, for a rollback."""
    return replace(state, undeclared=True)


def pause(state: ScheduleState, paused: bool, now_ms: int) -> ScheduleState:
    """Stop its firings, with those that wait their turn, or go on from now."""
    return _from(
        replace(state, paused=paused, owed=(), ordered=() if paused else state.ordered), now_ms
    )


def _from(state: ScheduleState, at_ms: int) -> ScheduleState:
    return _planned(replace(state, looks=(at_ms,)))


def _planned(state: ScheduleState) -> ScheduleState:
    """With `next_ms`: the first time after its latest look that it hasn't fired for."""
    after_ms = state.looks[-1]
    while not state.paused and (at_ms := next(state.settings.timetable.after(after_ms), None)):
        if (stretch := _stretch_of(state, at_ms)) is None:
            return replace(state, next_ms=at_ms)
        after_ms = stretch[1]
    return replace(state, next_ms=None)


def _stretch_of(state: ScheduleState, at_ms: int) -> Stretch | None:
    return next((each for each in state.fired if each[0] <= at_ms <= each[1]), None)


def needs_look(state: ScheduleState, now_ms: int) -> bool:
    """Whether a firing is due, or the clock has been set back since that was worked out."""
    return state.next_ms is not None and not state.looks[-1] <= now_ms < state.next_ms


def look(state: ScheduleState, busy: bool, now_ms: int) -> ScheduleState:
    """Bring it up to date, with the firings that are due as `owed`.

    It is `busy` while its last firing is unfinished.
    """
    settings, most = state.settings, max(1, state.settings.catch_up)
    before_ms = max((at_ms for at_ms in state.looks if at_ms <= now_ms), default=now_ms)
    come = settings.timetable.latest(most, before_ms, now_ms)
    due = [*takewhile(lambda at_ms: not _stretch_of(state, at_ms), reversed(come))][::-1]
    on_time = bool(due) and now_ms - due[-1] <= LATE_MS_MAX
    owed = [at_ms for at_ms in state.owed if at_ms <= now_ms]
    later = [at_ms for at_ms in state.owed if at_ms > now_ms]  # Either time may be the wrong one.
    in_the_way = busy and settings.overlap == "skip" and not (owed or state.by_hand)
    if skips := on_time and in_the_way:
        due.pop()
    elif not on_time and not settings.catch_up:
        due = []
    # After a leap the look before it is kept, since the clock may come back.
    steady = come == [state.next_ms] and on_time and before_ms == state.looks[-1]
    looks = state.looks[:-1] if steady else state.looks[1 - _LOOKS_KEPT :]
    return _planned(
        replace(
            state,
            owed=(*sorted({*owed, *due})[-most:], *later[:most]),
            skipped=state.skipped + skips,
            looks=(*looks, now_ms),
        )
    )


def in_turn(state: ScheduleState, now_ms: int) -> Iterator[int]:
    """The times of the firings that wait to be started, in their order."""
    waiting = () if state.undeclared else (*state.owed, *state.ordered)
    return (at_ms for at_ms in waiting if at_ms <= now_ms)


def next_in_turn(state: ScheduleState, now_ms: int) -> int | None:
    """The first of those, if there is any."""
    return next(in_turn(state, now_ms), None)


def fire(state: ScheduleState, at_ms: int, now_ms: int) -> ScheduleState:
    """The firing for this time has been started."""
    return replace(
        state,
        last=firing_id(state.name, at_ms),
        by_hand=at_ms not in state.owed,
        owed=tuple(each for each in state.owed if each != at_ms),
        ordered=tuple(each for each in state.ordered if each != at_ms),
        zones={each: zone for each, zone in state.zones.items() if each != at_ms},
        fired=state.fired if _stretch_of(state, at_ms) else _with_fired(state, at_ms, now_ms),
    )


def _with_fired(state: ScheduleState, at_ms: int, now_ms: int) -> tuple[Stretch, ...]:
    after, stretches = state.settings.timetable.after, sorted([*state.fired, (at_ms, at_ms)])
    gaps = [(earlier[1], later[0]) for earlier, later in pairwise(stretches)]
    gaps = [gap for gap in gaps if at_ms not in gap or next(after(gap[0]), None) != gap[1]]
    if len(gaps) >= _STRETCHES_KEPT:
        # The shortest gap goes. Those at the present stay, in case the clock is wrong now.
        others = (gap for gap in gaps if at_ms not in gap and not gap[0] <= now_ms <= gap[1])
        gaps.remove(min(others, key=lambda gap: gap[1] - gap[0]))
    ends = [stretches[0][0], *chain(*gaps), stretches[-1][1]]
    return tuple(zip(ends[::2], ends[1::2], strict=True))


def trigger(state: ScheduleState, now_ms: int) -> ScheduleState:
    """A host has had it fire, apart from its timetable."""
    number = state.triggers + 1
    return replace(state, triggers=number, last=firing_id(state.name, now_ms, number), by_hand=True)


def times_to_backfill(state: ScheduleState, since_ms: int, until_ms: int, now_ms: int) -> list[int]:
    """Its times from the first of these to the second, or to now if that is sooner."""
    if since_ms > min(until_ms, now_ms):
        raise BadValue(
            f"a backfill goes from a past time to a later one, not from {stamp(since_ms)} to "
            f"{stamp(until_ms)}: it is now {stamp(now_ms)}"
        )
    between = state.settings.timetable.between(since_ms - 1, min(until_ms, now_ms))
    times = [*islice(between, FIRINGS_WAITING_MAX + 1)]
    if len({*times, *state.ordered}) > FIRINGS_WAITING_MAX:
        raise BadValue(
            f"more than {FIRINGS_WAITING_MAX:,} firings of {state.name!r} would wait their turn: "
            "backfill a shorter span, and the rest once that is done"
        )
    return times


def backfill(state: ScheduleState, times: list[int], repeat_pruned: bool) -> ScheduleState:
    """Order the firings for these times, of which the journal has no record."""
    pruned = [] if repeat_pruned else [at_ms for at_ms in times if _stretch_of(state, at_ms)]
    if pruned:
        raise BadValue(
            f"{state.name!r} may have fired for {len(pruned):,} of these times, from "
            f"{stamp(pruned[0])} to {stamp(pruned[-1])}, whose records have been pruned or are "
            "from an earlier timetable: leave those out, or order them again with `repeat_pruned`"
        )
    return replace(state, ordered=tuple(sorted({*state.ordered, *times})))


def restore(state: ScheduleState, restored: int, restored_ms: int) -> ScheduleState:
    """Note until when the original of this backup may have gone on."""
    until_ms = max(restored_ms, state.restored_ms or restored_ms)
    return replace(state, restored=restored, restored_ms=until_ms)


def is_suspect(state: ScheduleState, at_ms: int) -> bool:
    """Whether the original of this backup may have fired for this time, if only in a backfill."""
    return state.restored_ms is not None and at_ms <= state.restored_ms


def next_try_ms(state: ScheduleState, now_ms: int) -> int | None:
    """When a runner should next look at an undeclared schedule, in case it has the code.

    During a deploy, a worker with the old code mustn't put the journal to sleep for ever.
    """
    if state.next_ms is None or state.next_ms > now_ms:
        return state.next_ms
    overdue_ms = now_ms - state.next_ms
    return now_ms + max(overdue_ms, LATE_MS_MAX // 4) if overdue_ms < _AWAITS_CODE_MS_MAX else None
