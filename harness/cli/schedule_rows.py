"""Schedules as `inspect` and `harness schedule list` show them."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from harness.cli.text import span
from harness.define.schedule import Schedule
from harness.journal import Reader, browsing
from harness.rules import schedules
from harness.rules.schedules import ScheduleState, stamp


class ScheduleRow(Struct):
    """One schedule. `work` is None if code declares it, and `last_status` if that was pruned."""

    name: str
    status: str
    cron: str | None
    zone: str
    every_ms: int | None
    work: str | None
    overlap: str
    catch_up: int
    next_ms: int | None
    last: str | None
    last_status: str | None
    waiting: int
    skipped: int


class ScheduleFate(Struct):
    """A schedule as a restart would leave it, and the firings that it would start in turn."""

    schedule: ScheduleRow
    firings: list[str]


def schedule_rows(reader: Reader) -> list[ScheduleRow]:
    """Every schedule, by name."""
    return _rows(reader, browsing.schedules(reader))


def schedule_fates(
    reader: Reader, declared: Mapping[str, Schedule] | None, going_on: Collection[str], now_ms: int
) -> list[ScheduleFate]:
    """What a restart does with each, on code that declares these, or else on the last runner's."""
    stored, states = {state.name: state for state in browsing.schedules(reader)}, []
    for name in sorted({*stored, *(declared or ())}):
        if declared is not None and name in declared:
            settings = declared[name].settings
            new = schedules.first(name, settings, None, "", 0, now_ms)
            state = schedules.change(stored.get(name, new), settings, None, now_ms)
        elif declared is not None and stored[name].work is None:
            state = schedules.undeclare(stored[name])
        else:
            state = stored[name]
        if not state.undeclared and schedules.needs_look(state, now_ms):
            state = schedules.look(state, state.last in going_on, now_ms)
        states.append(state)
    return [
        ScheduleFate(
            row, [schedules.firing_id(row.name, at) for at in schedules.in_turn(state, now_ms)]
        )
        for state, row in zip(states, _rows(reader, states), strict=True)
    ]


def _rows(reader: Reader, states: list[ScheduleState]) -> list[ScheduleRow]:
    lasts = reader.records_by_id([state.last for state in states if state.last])
    statuses = {id: record.status for id, record in lasts.items()}
    return [_row(state, statuses.get(state.last or "")) for state in states]


def _row(state: ScheduleState, last_status: str | None) -> ScheduleRow:
    settings, timetable = state.settings, state.settings.timetable
    return ScheduleRow(
        state.name,
        state.status,
        timetable.cron or None,
        timetable.zone,
        timetable.every_ms or None,
        state.work.name if state.work else None,
        settings.overlap,
        settings.catch_up,
        None if state.undeclared else state.next_ms,
        state.last,
        last_status,
        len(state.owed) + len(state.ordered),
        state.skipped,
    )


def summary(row: ScheduleRow) -> str:
    """All but a schedule's name and status, in a few words."""
    notes = [
        f"every {span(row.every_ms)}" if row.every_ms else f"{row.cron} in {row.zone}",
        row.work and f"starts {row.work}",
        row.status == "undeclared" and "the last runner's code didn't declare it",
        row.next_ms and f"next at {stamp(row.next_ms)}",
        row.last and f"last {row.last} ({row.last_status or 'pruned'})",
        row.waiting and f"{row.waiting:,} waiting their turn",
        row.skipped and f"{row.skipped:,} skipped for overlap",
    ]
    return "; ".join(str(note) for note in notes if note)
