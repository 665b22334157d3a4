"""The methods of `Harness` that are about schedules."""

import abc
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from harness.define.handle import Handle
from harness.define.schedule import Schedule
from harness.journal import browsing
from harness.rules import schedules
from harness.rules.schedules import ScheduleState
from harness.runtime.host.assembly import Runner
from harness.runtime.host.operations import Operations
from harness.runtime.io.loop import protected

T = TypeVar("T")


@protected
class Scheduling(abc.ABC):
    """A schedule is known by its name, whether code declares it or a host has added it."""

    _runner: Runner
    _do: Operations

    @abc.abstractmethod
    async def _acknowledged(self, operation: Callable[..., T], *arguments: Any) -> T: ...

    def schedules(self) -> list[ScheduleState]:
        """The committed schedules, by name."""
        return browsing.schedules(self._runner.store.whole())

    async def add_schedule(self, schedule: Schedule) -> None:
        """Store a schedule, in place of any that was added under its name. A pause is kept."""
        order = self._runner.services.describe(schedules.work_to_store(schedule))
        work = schedules.stored_work(schedule.name, order)
        await self._acknowledged(self._do.schedules.add, schedule.name, schedule.settings, work)

    async def remove_schedule(self, name: str) -> bool:
        """Forget a schedule that no installed code declares. False if there is none."""
        return await self._acknowledged(self._do.schedules.remove, name)

    async def pause_schedule(self, name: str) -> bool:
        """Stop a schedule, and drop the firings that wait their turn. False if it was stopped."""
        return await self._acknowledged(self._do.schedules.pause, name, True)

    async def resume_schedule(self, name: str) -> bool:
        """Let a schedule fire again, from now on. False if it wasn't paused."""
        return await self._acknowledged(self._do.schedules.pause, name, False)

    async def trigger(self, name: str) -> Handle[Any]:
        """Have a schedule fire now, even if it is paused. Its own times stay as they are."""
        return await self._acknowledged(self._do.schedules.trigger, name)

    async def backfill(
        self, name: str, since: datetime, until: datetime, *, repeat_pruned: bool = False
    ) -> list[str]:
        """Have a schedule fire for each of its times in a past span that it hasn't fired for.

        Both ends count. It gives the ids of those firings, which are started in turn.
        """
        span, reads = schedules.span_of(since, until), self._runner.reads
        if reads.remote:
            await reads.fetch(self._do.schedules.wanted_by_backfill(name, *span))
        return await self._acknowledged(self._do.schedules.backfill, name, *span, repeat_pruned)
