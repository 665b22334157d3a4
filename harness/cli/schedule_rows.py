"""Schedules as `inspect` and `harness schedule list` show them."""

from msgspec import Struct

from harness.cli.text import span
from harness.journal import Reader, browsing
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


def schedule_rows(reader: Reader) -> list[ScheduleRow]:
    """Every schedule, by name."""
    states = browsing.schedules(reader)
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
