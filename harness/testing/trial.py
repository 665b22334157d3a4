"""One run of a test, in which the process is stopped at chosen moments."""

import functools
import os
import signal
import textwrap
import threading
import traceback
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

import anyio
import attrs
import msgspec

from harness import Extension, Failed, Harness, Outcome
from harness.define.tool import Work
from harness.journal import Reader, Record
from harness.rules.recovery import Recovery
from harness.testing import loops, report, verdict
from harness.testing.life import Life, Mode, Moment
from harness.testing.patience import out_of_patience
from harness.testing.settings import EventLoop
from harness.testing.simulation import Simulation, simulate

T = TypeVar("T")
Main = Callable[[Harness], Awaitable[T]]
_NAMES = {"crash": "A crash", "close": "A clean close", "power": "A power cut", "kill": "A SIGKILL"}


@attrs.frozen
class Setup:
    """What all the trials of one test share."""

    extensions: Sequence[Extension]
    options: dict[str, Any]
    downtime: float
    patience: float
    real_time: bool
    seed: int
    event_loop: EventLoop | None
    upgrade_to: Sequence[Extension] | None

    def run(self, main: Callable[[], Awaitable[T]]) -> T:
        """Run `main` in a new event loop."""
        __tracebackhide__ = True
        return loops.run_virtual(
            main, event_loop=self.event_loop, seed=self.seed, real_time=self.real_time
        )


class Trial:
    """What a test under `every_crash` is given.

    `mode` is how this trial stops the process, or None in the trial that doesn't. `stops` describes
    each stop so far, and `recoveries` has the `Recovery` of each process that came to run.
    """

    def __init__(
        self,
        simulation: Simulation,
        setup: Setup,
        mode: Mode | None,
        points: Sequence[int],
        pretend: Outcome[Any] | None = None,
    ) -> None:
        self.mode = mode
        self.stops: list[str] = []
        self.recoveries: list[Recovery] = []
        self.moments = 0
        self.records: dict[str, Record] = {}
        """All work, as the last process that wasn't stopped left it."""
        self.ran_work = False
        """Whether any work began or ended, even if it has been erased since."""
        self.raised = False
        """Whether `drive` raised `Failed`, which the test then had to catch."""
        self.covers_next_point = False
        self._pretend = pretend
        self._blocked: list[Record] = []
        self._give_up: Callable[[], None] = lambda: None
        self._simulation, self._setup, self._points = simulation, setup, points
        self._runs = 0
        self._last_words = -1
        simulation.at_moment = self._at_moment

    @property
    def journal(self) -> Reader:
        """Queries on what is stored."""
        return self._simulation.journal

    @property
    def upgraded(self) -> bool:
        """Whether the code of `upgrade_to` has taken over."""
        return self._setup.upgrade_to is not None and bool(self.stops)

    async def run(
        self, work: Work[T], *, id: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Outcome[T]:
        """Start work, attach to it again after each restart, and give its final outcome."""
        __tracebackhide__ = True
        self._runs += 1
        id = id or f"run-{self._runs}"

        async def main(h: Harness) -> Outcome[T]:
            handle = await h.handle(id) if self.upgraded else None
            handle = handle or await h.start(work, id=id, metadata=metadata)
            return await handle.outcome()

        return await self.drive(main)

    async def drive(self, main: Main[T], *extensions: Extension, **options: Any) -> T:
        """Run `main(h)` from its top after each restart, and give what it returns in the end.

        Extensions and options of `open_harness` take the place of the decorator's, for this call.
        """
        __tracebackhide__ = True
        options = self._setup.options | options
        results: list[Any] = []

        async def host(h: Harness) -> None:
            __tracebackhide__ = True
            self.recoveries.append(h.recovery)
            if self.upgraded:
                verdict.check_unblocked(h.live(), "upgrade")
            try:
                results.append(await main(h))
            except Failed:
                self.raised = True
                raise
            finally:
                if len(self.stops) == stops:
                    self.records |= {record.id: record for record in h.journal.records()}

        while True:
            stops = len(self.stops)
            usual = self._setup.upgrade_to if self.upgraded else self._setup.extensions
            opening = extensions or usual or (), options
            if self.mode == "kill" and self._last_words < 0 and self._next_point():
                self._live_in_a_child(functools.partial(self._live, main, *opening))
            if len(self.stops) == stops:
                await self._live(host, *opening)
            if len(self.stops) == stops:
                break
            self._simulation.jump(self._setup.downtime)
        verdict.check_loop(self.records.values())
        result = results[-1]
        failed = isinstance(result, Outcome) and result.status != "completed"
        return cast(T, self._pretend if failed and self._pretend else result)

    async def _live(
        self, main: Main[object], extensions: Sequence[Extension], options: dict[str, Any]
    ) -> None:
        __tracebackhide__ = True
        setup, simulation = self._setup, self._simulation

        def give_up() -> None:
            scope.cancel()
            if simulation.life is not None:
                simulation.life.stop("crash")

        self._give_up = give_up
        with anyio.CancelScope() as scope, out_of_patience(setup.patience, give_up):
            await simulation.live(main, extensions, options)
        verdict.check_unblocked(self._blocked, "upgrade" if self.upgraded else "rerun")
        if scope.cancel_called:
            raise AssertionError(
                f"this was still waiting after {setup.patience} real seconds: send what it waits "
                "for through `trial.drive`, or raise `patience=`"
            )

    def _next_point(self) -> int | None:
        return self._points[len(self.stops)] if len(self.stops) < len(self._points) else None

    def _at_moment(self, moment: Moment) -> None:
        life, point = self._simulation.life, self._next_point()
        if life is None or life.stopped_by:
            return
        if moment.side == "after" and not isinstance(moment.of, str):
            # Fields that the new code can't read show only when their work is next due.
            written = (moment.of.inserted | moment.of.updated).values()
            self.ran_work |= any(each.began_ms is not None or each.ending for each in written)
            self._blocked = [
                each
                for each in written
                if each.blocked_by == "rerun" or (self.upgraded and each.blocked)
            ]
            if self._blocked:
                life.on_loop(self._give_up)
                return
        if self.mode == "kill" and self._last_words < 0 and point:
            return  # The child that went this way has counted these.
        self.moments += 1
        if self.moments == point:
            self._stop(life, report.describe(moment))
            # A close lets a commit finish, so it is the same on either side of one.
            ahead_of_commit = moment.side == "before" and not isinstance(moment.of, str)
            self.covers_next_point = self.mode == "close" and ahead_of_commit
        elif self.mode == "close" and self.moments + 1 == point:
            # A close can't get in ahead of a commit that is under way, so it comes in the lull.
            life.on_loop(
                lambda: self._simulation.nursery.start_soon(self._close_in_lull, life, moment)
            )

    async def _close_in_lull(self, life: Life, last: Moment) -> None:
        await loops.all_waiting()
        if self._simulation.life is life and not life.stopped_by:
            self.moments += 1
            where = report.describe(attrs.evolve(last, side="after"))
            self._stop(life, f"once all was waiting, {where}")

    def _stop(self, life: Life, where: str) -> None:
        assert self.mode is not None
        self.covers_next_point = False
        stored = textwrap.indent(report.tree(life), "    ")
        self.stops.append(f"{_NAMES[self.mode]} {where}.\n  Stored by then:\n{stored}")
        if self.mode == "kill":
            self._tell_parent()
            os.kill(os.getpid(), signal.SIGKILL)
        life.stop(self.mode)

    def _live_in_a_child(self, life: Callable[[], Awaitable[None]]) -> None:
        """Run one life in a forked process, which kills itself if it comes to the point."""
        __tracebackhide__ = True
        reading, writing = os.pipe()
        children: list[int] = []

        def fork() -> None:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                children.append(os.fork())
            if children == [0]:
                self._be_the_child(life, writing)

        # On a new thread, since this one's event loop would be the child's too.
        (forker := threading.Thread(target=fork)).start()
        forker.join()
        os.close(writing)
        with open(reading, "rb") as pipe:
            words = pipe.readline()
        _, status = os.waitpid(children[0], 0)
        if not words:
            raise AssertionError(
                f"the process ended by itself, with code {os.waitstatus_to_exitcode(status)}"
            )
        self.moments, self.stops, now, error = msgspec.json.decode(words)
        self._simulation.jump(now - self._simulation.now())
        if error:
            raise AssertionError(f"the process failed before it was killed:\n{error}")

    def _be_the_child(self, life: Callable[[], Awaitable[None]], pipe: int) -> NoReturn:
        async def live() -> None:
            now = self._simulation.now()
            async with simulate(self._simulation.location) as self._simulation:
                self._simulation.jump(now - self._simulation.now())
                self._simulation.at_moment = self._at_moment
                await life()

        self._last_words = pipe
        try:
            signal.set_wakeup_fd(-1)
            self._setup.run(live)
            self._tell_parent()
        except BaseException:
            self._tell_parent(traceback.format_exc())
        finally:
            os._exit(0)

    def _tell_parent(self, error: str = "") -> None:
        with open(self._last_words, "wb") as pipe:
            words = [self.moments, self.stops, self._simulation.now(), error]
            pipe.write(msgspec.json.encode(words) + b"\n")
