"""The methods of `AsyncClient` that are about schedules."""

import abc
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, TypeVar

from harness.client.packing import Packing, new_uid
from harness.client.receipts import AsyncHandle, AsyncReceipt, Remote
from harness.define.schedule import Schedule, checked_name
from harness.journal import Reader, browsing
from harness.rules import commands, schedules
from harness.rules.schedules import ScheduleState, StoredWork

T = TypeVar("T")


class Scheduling(abc.ABC):
    """The methods of `Harness` say what each means."""

    _pack: Packing
    _remote: Remote

    @abc.abstractmethod
    async def _put(
        self,
        command: commands.Command,
        finish: Callable[[Any, float], Awaitable[Any]] | None = None,
    ) -> AsyncReceipt[Any]: ...

    @abc.abstractmethod
    async def read(self, query: Callable[[Reader], T]) -> T | None: ...

    async def schedules(self) -> list[ScheduleState]:
        """The schedules, by name."""
        return await self.read(browsing.schedules) or []

    async def add_schedule(self, schedule: Schedule) -> AsyncReceipt[None]:
        """Store a schedule, in place of any that was added under its name."""
        start = self._pack.start(schedules.work_to_store(schedule), schedule.name, None)
        work = StoredWork(start.name, start.input, start.version)
        return await self._put(commands.AddSchedule(start.uid, start.id, schedule.settings, work))

    async def remove_schedule(self, name: str) -> AsyncReceipt[bool]:
        """Forget a schedule that the runner's code doesn't declare."""
        return await self._put(commands.RemoveSchedule(new_uid(), checked_name(name)))

    async def pause_schedule(self, name: str) -> AsyncReceipt[bool]:
        """Stop a schedule, and drop the firings that wait their turn."""
        return await self._put(commands.PauseSchedule(new_uid(), checked_name(name), True))

    async def resume_schedule(self, name: str) -> AsyncReceipt[bool]:
        """Let a schedule fire again."""
        return await self._put(commands.PauseSchedule(new_uid(), checked_name(name), False))

    async def trigger(self, name: str) -> AsyncReceipt[AsyncHandle[Any]]:
        """Have a schedule fire as soon as a runner hears of this."""

        async def handle(stored_id: str, deadline: float) -> AsyncHandle[Any]:
            return AsyncHandle(stored_id, self._remote)

        return await self._put(commands.Trigger(new_uid(), checked_name(name)), handle)

    async def backfill(
        self, name: str, since: datetime, until: datetime, *, repeat_pruned: bool = False
    ) -> AsyncReceipt[list[str]]:
        """Have a schedule fire for each of its times in a past span that it hasn't fired for."""
        span, repeat = schedules.span_of(since, until), bool(repeat_pruned)
        return await self._put(commands.Backfill(new_uid(), checked_name(name), *span, repeat))
