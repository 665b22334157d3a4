"""Cuts long upkeep into steps of a few milliseconds, between which all other work goes on."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from harness.define.errors import HarnessError
from harness.journal import Batch, Record, Wanted
from harness.journal.outlines import Outline, Outlines
from harness.rules.forgetting import PRUNED
from harness.runtime.host.assembly import Runner
from harness.runtime.io.loop import Flag

# Costs are counted and not timed, so that a test's run repeats. One unit is about 5 µs.
STEP = 1000
RECORD, EVENT, GLANCE = 8, 2, 1
_BYTES_PER_UNIT = 512
_BREATH_SECONDS = 0.01


class Closing(HarnessError):
    """The harness began to close during a prune or a deletion."""


def cost_of(row: Outline, base: int) -> int:
    """What it takes to read or delete the whole of a row."""
    return base + row.bytes // _BYTES_PER_UNIT


class Pace:
    """One job's way to read and delete. Each step is at most one commit."""

    def __init__(
        self, runner: Runner, breathe: Callable[[], Awaitable[object]] | None = None
    ) -> None:
        self._runner, self._writer, self._breathe = runner, runner.writer, breathe
        self.outlines, self.read = Outlines(runner.store), runner.reads.run
        self.query = 80 if runner.store.remote else 4
        """What a query costs that finds little."""
        self._spent, self._wrote = 0, False
        self._marker: tuple[Batch | None, int] = None, 0

    def fits(self, cost: int) -> bool:
        """Whether one step can take this much."""
        return cost <= STEP

    async def spend(self, cost: int) -> None:
        """Make room in this step for what is about to be done, or begin the next."""
        if self._spent and self._spent + cost > STEP:
            await self.rest(durably=self._wrote)
        self._spent += cost

    async def rest(self, *, durably: bool = True) -> None:
        """End this step. Raises `Closing`."""
        runner, self._spent, self._wrote = self._runner, 0, False
        if durably:
            await runner.barrier.durable()
        await runner.loop.pause()
        if self._breathe is not None:
            await self._breathe()
        self._writer.check()
        if runner.life.is_over:
            raise Closing("the harness was closed during a prune, which lost nothing by it")

    async def until(self, flag: Flag) -> None:
        """Wait for another job."""
        while self._breathe is not None and not flag.is_set():
            await self._runner.loop.wait(flag, _BREATH_SECONDS)
            await self.rest()
        await flag.wait()
        await self.rest()

    async def chunks(
        self, pages: Iterable[list[Outline]], base: int
    ) -> AsyncIterator[list[Outline]]:
        """Rows, as many at a time as one step can take. With `GLANCE`, their size is no matter."""
        await self.spend(self.query)
        unread = iter(pages)
        while (page := await self.read(lambda: next(unread, None))) is not None:
            chunk: list[Outline] = []
            total = 0
            for row in page:
                cost = base if base == GLANCE else cost_of(row, base)
                if chunk and total + cost > STEP:
                    await self.spend(total)
                    yield chunk
                    chunk, total = [], 0
                chunk.append(row)
                total += cost
            await self.spend(total or STEP // 2)
            if chunk:
                yield chunk

    async def records(self, pages: Iterable[list[Outline]]) -> AsyncIterator[tuple[Record, int]]:
        """The latest form of each record that is still there, with its cost."""
        async for chunk in self.chunks(pages, RECORD):
            await self.fetch(row.id for row in chunk)
            found = self._runner.table.records([row.id for row in chunk])
            for row in chunk:
                if (record := found.get(row.id)) is not None:
                    yield record, cost_of(row, RECORD)

    async def fetch(self, ids: Iterable[str]) -> None:
        """Have a remote store fetch records that are about to be read."""
        if self._runner.reads.remote:
            await self._runner.reads.fetch(Wanted(ids))

    def deleting(self) -> Batch:
        """The open batch, with an event that keeps the latest `seq` from being given out again."""
        batch, (marked, seq) = self._writer.touch(), self._marker
        if marked is not batch:
            batch.erased += [seq] if seq else []
            self._marker = batch, self._writer.entry(PRUNED, "null")
        self._wrote = True
        return batch

    async def between_commits(self, method: Callable[[], bool]) -> bool:
        """What a method of the store gives, at the one moment when a busy writer is free."""
        answer = []
        self._writer.touch()
        self._writer.after(lambda: answer.append(method()))
        await self.rest()
        return answer[0]
