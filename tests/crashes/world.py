"""A journal of random programs, and all that can happen to it while its process keeps dying."""

import itertools
import logging
import random
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from unittest import mock

import anyio
import anyio.lowlevel
import apsw

from harness import HarnessError, JournalError
from harness.define import large
from harness.runtime.host import pacing
from harness.testing import simulate
from tests.crashes import cast, oracle_upkeep
from tests.crashes.history import Stored, label_of
from tests.crashes.host import Host, ThroughClient
from tests.crashes.ledger import ledger, note, require
from tests.crashes.oracle import Oracle
from tests.crashes.oracle_restores import RestoredOracle
from tests.crashes.small_slices import small_slices
from tests.crashes.timetables import PERIOD_MS, Timetables

ERRORS = {"full disk": apsw.FullError, "I/O error": apsw.IOError}
DAY_SECONDS = 86_400
EPOCH = 4_000_000_000  # Far from the real time, which must not come into a run.


@contextmanager
def promptly(what):
    with anyio.move_on_after(60) as scope:
        yield
    require(not scope.cancelled_caught, "nothing hangs", what)


def sized(features):
    """With "large_values", nearly every value is stored apart from its record."""
    least = 5 if "large_values" in features else large.LARGE_BYTES
    return mock.patch.object(large, "LARGE_BYTES", least)


class World:
    """One journal. Each public method is one thing that can happen to it."""

    def __init__(self, simulation, group, kinds, features, rng):
        self.simulation, self.group = simulation, group
        self.kinds, self.features = kinds, features
        self.is_file = "://" not in str(simulation.location)
        self.roots, self.missing, self.stored = [], [], Stored()
        self.h = self.gone = None
        self.faulty = self.restored = False
        self.backup = self.deleting = None
        self.retain = rng.choice((0.01, 0.01, 1.5)) if "retention" in features else None
        self.timetables = Timetables(rng, kinds, features, self._now_ms())
        self.crashes = self.skew_ms = 0
        self.at_moment = lambda: None
        simulation.at_moment = self._reach
        ledger.now_ms = lambda: round(simulation.now() * 1000) - self.skew_ms

    def _now_ms(self):
        return round(self.simulation.now() * 1000)

    def _reach(self, moment):
        if moment.side == "before" and (moment.of.forgotten or moment.of.dropped):
            self.stored.read(self.simulation.journal, self._now_ms())
        elif moment.side == "before" and moment.of.erased:
            self.stored.read_events(self.simulation.journal)
        self.at_moment()

    async def _process(self, ready):
        async def main(h):
            if h.paused:
                await h.restore()
                await h.resume()
            if self.deleting and self._is_alive():
                oracle_upkeep.a_deletion_leaves_no_half(h.journal, *self.deleting)
                self.deleting = None
            self.h = h
            ready.set()
            await Host(h).watch()

        ledger.life += 1
        installed = [kind for kind in self.kinds if kind not in self.missing]
        extensions = [*cast.extensions_for(installed, self.features), self.timetables.extension]
        options = {"restart_limit": 3 if "retirements" in self.features else 1000}
        options |= {"retain": self.retain, "paused": self.restored}
        try:
            await self.simulation.live(main, extensions, options)
        except JournalError:
            if not self.faulty:
                raise
        self.h = None
        ready.set()
        self.gone.set()

    async def _up(self):
        """Restart until a process has got through its recovery."""
        while not self._is_open():
            with promptly("a restart"):
                if self.gone is not None:
                    await self.gone.wait()
                self.gone, ready = anyio.Event(), anyio.Event()
                self.group.start_soon(self._process, ready)
                await ready.wait()
        return self.h

    def _is_alive(self):
        return self.simulation.life is not None and not self.simulation.life.stopped_by

    def _is_open(self):
        return self.h is not None and self._is_alive()

    def _halt(self, mode):
        if self._is_alive():
            self.crashes += mode != "close"
            self.simulation.life.stop("crash" if mode == "power" and not self.is_file else mode)

    async def undergo(self, happening, *arguments):
        note("", happening, *(getattr(each, "label", each) for each in arguments))
        await getattr(self, happening)(*arguments)

    async def ask(self, verb, argument, client=False):
        """Have the host do something, which its process may not live to acknowledge."""
        h = await self._up()
        life = self.simulation.life
        door = ThroughClient(self.simulation.location, self._is_open) if client else h
        try:
            with promptly(verb):
                return await getattr(Host(h, door), verb)(argument)
        except HarnessError as error:
            missing = self.missing and getattr(error, "code", "") == "unknown_tool"
            if not (life.stopped_by or self.faulty or missing):
                raise

    async def start(self, client, *roots):
        for root in roots:
            self.roots.append(root)
            await self.ask("start", root, client)

    async def run(self, ticks, seconds):
        await self._up()
        if seconds:
            await anyio.sleep(seconds)
        for _ in range(ticks):
            await anyio.lowlevel.checkpoint()

    async def prune(self, seconds, client):
        await self.ask("prune", seconds, client)

    async def grow_old(self, mode, task, aborts):
        """Let `retain=` note the time, believe it a while later, and prune what then runs again."""
        await self.start(False, task)
        for _ in range(2):
            await self.run(0, 0.25)
            await self.jump(1.1)
        await self.run(0, 0.25)
        await self.stop(mode)
        if aborts:
            await self.ask("abort_root", task.label)

    async def delete(self, which, client):
        h = await self._up()
        if not (roots := h.list(status=("completed", "failed", "aborted"), roots=True)):
            return
        root = roots[which % len(roots)]
        if not client:  # A command that is still queued at a restart is deleted beside other work.
            pruned = not self.features.isdisjoint(("prunes", "retention", "client"))
            self.deleting = root.id, oracle_upkeep.rows_of(h.journal, root.id), pruned
        if await self.ask("delete", root.id, client) and self._is_open():
            place = Path(self.simulation.location)
            files = place.parent.glob(f"{place.name}*") if self.is_file else ()
            files = filter(Path.is_file, files)
            oracle_upkeep.a_deleted_run_is_nowhere(h.journal, root.id, label_of(root), files)
        if self._is_open():
            self.deleting = None

    async def back_up(self):
        if self.is_file:
            at = len(ledger.notes)
            if await self.ask(
                "back_up", to := self.simulation.location.with_name(f"backup-{at}.db")
            ):
                self.backup = to, at

    async def restore(self, mode):
        """Lose the journal for good, and go on from its last backup."""
        if self.backup is None:
            return
        await self.stop(mode)
        with promptly("the stop"):
            await self.gone.wait()
        (self.simulation.location, taken_at), self.stored = self.backup, Stored()
        self.backup, self.deleting, self.restored = None, None, True
        note("", "restored", taken_at)

    async def restore_a_stale_backup(self, mode, seconds, *roots):
        """The backup has this work near its start, and the original goes on with it."""
        await self.start(False, *roots)
        await self.back_up()
        await (self.settle() if seconds is None else self.run(0, seconds))
        await self.restore(mode)

    async def see_to_schedule(self, verb, which, client):
        await self.ask(verb, self.timetables.choose(which), client)

    async def pass_a_firing(self, mode, periods):
        """Let the next times of the schedules go by, with the process up or stopped."""
        states, began_ms, life = (await self._up()).schedules(), self._now_ms(), ledger.life
        if mode:
            self._halt(mode)
        await anyio.sleep(periods * PERIOD_MS / 1000)
        await self.run(0, 0.001)
        await self._up()
        for state in states:
            if state.name == "allow" and 0 < (state.next_ms or 0) - began_ms <= PERIOD_MS:
                times = range(state.next_ms, self._now_ms() + 1, PERIOD_MS)
                kept = len(times) if life == ledger.life else max(1, state.settings.catch_up)
                for at_ms in times[-kept:]:
                    # With the clock set back, it can be from before the schedule began or resumed.
                    passed = any(at_ms <= look <= self._now_ms() for look in state.looks)
                    if at_ms < self._now_ms() and not passed:
                        note("", "firing due", state.name, at_ms)

    async def drain_and_close(self, seconds):
        await self.ask("drain", seconds)
        self._halt("close")

    async def jump(self, seconds):
        self.skew_ms += round(seconds * 1000)
        self.simulation.jump(seconds)
        note("", "clock set", seconds)

    async def show_a_wrong_time(self, seconds, lasting):
        await self.jump(seconds)
        await self.run(0, lasting)
        await self.jump(-seconds)

    async def uninstall(self, which):
        """Take away some definitions, in the running harness if there is one."""
        for kind in self.kinds[1:][which % len(self.kinds) :]:
            if kind not in self.missing:
                self.missing.append(kind)
                note("", "uninstalled", kind.name)
                if self._is_open():
                    self.h.registry.uninstall(cast.extension_of(kind))

    async def install(self):
        """Bring all of them back, one straight after another."""
        while self.missing:
            kind = self.missing.pop()
            if self._is_open():
                self.h.registry.install(cast.extension_of(kind))

    async def stop(self, mode):
        await self._up()
        self._halt(mode)

    async def stop_at_commits(self, mode, gaps):
        """Stop after so many sides of commits, and so on for each gap, so in recoveries too."""
        moments, points = itertools.count(1), set(itertools.accumulate(gaps))
        self.at_moment = lambda: next(moments) in points and self._halt(mode)

    async def cut_power_at_write(self, point, seed):
        """Lose power inside a commit or a checkpoint, and keep a random part of what it wrote."""
        writes, rng = itertools.count(1), random.Random(seed)
        self.simulation.disk.survives = lambda: rng.random() < 0.8
        self.simulation.disk.before_io = lambda _: next(writes) == point and self._halt("power")

    async def fail_writes(self, point, count, error):
        writes = itertools.count(1)

        def before_io(operation):
            if point <= next(writes) < point + count:
                self.faulty = True
                raise ERRORS[error](error)

        self.simulation.disk.before_io = before_io

    async def settle(self):
        """Mend everything, and see all work end with no restart to shake it loose."""
        self.at_moment, self.simulation.disk.before_io = lambda: None, lambda _: None
        await self.run(0, 0.001)
        await self.install()
        for name in self.timetables.catch_up:
            while not await self.ask("pause_schedule", name):
                await anyio.sleep(0.01)  # After a failed commit, a close may wait for a thread.
        for round in range(200):
            h = await self._up()
            if not (live := h.live()):
                return
            await self.ask("unblock", round)
            # A time that was stored while the clock was wrong stands.
            last_ms = max((getattr(each.wait, "until_ms", 0) or 0 for each in live), default=0)
            if (seconds := (last_ms - h.now_ms()) // 1000) > DAY_SECONDS:
                await self.jump(seconds)
            await anyio.sleep(0.1 if round < 100 else 100)
        stuck = [(label_of(each), each.name, each.status) for each in live if each.has_code]
        require(False, "nothing hangs", *stuck)

    async def finish(self):
        """Let all work end, and check the promises."""
        await self.settle()
        await self.stop("close")
        with promptly("the close"):
            await self.gone.wait()
        self.stored.read(self.simulation.journal, self._now_ms())
        traits = {name: name in self.features for name in ("hooks", "retirements")}
        roots = [*self.roots, *self.timetables.programs.values()]
        oracle = (RestoredOracle if self.restored else Oracle)(
            roots, ledger.notes, self.stored, **traits
        )
        oracle.check()
        if self.retain:
            oracle_upkeep.retention_takes_nothing_young(oracle, self.retain * 1000)
        if self.is_file:
            with closing(apsw.Connection(str(self.simulation.location))) as connection:
                verdict = connection.pragma("integrity_check")
            require(verdict == "ok", "the file is sound", verdict)


@asynccontextmanager
async def open_world(kinds, features, rng, location=None):
    """A `World`, in which anything that is logged as an error is a broken promise too."""
    ledger.reset()
    logged = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda entry: logged.append(handler.format(entry))
    logging.getLogger().addHandler(handler)
    sizes = ExitStack()
    if "small_slices" in features:
        sizes.enter_context(small_slices(items=max(1, len(features) % 3)))
    try:
        async with simulate(location) as simulation, anyio.create_task_group() as group:
            if location is None:
                simulation.jump(EPOCH - simulation.now())
            # With short steps, a crash can come in the middle of pruning or deleting a small run.
            with mock.patch.object(pacing, "STEP", rng.choice((pacing.STEP, 24))), sized(features):
                yield World(simulation, group, kinds, features, rng)
        # On asyncio a stray cancellation ends a task group quietly, with nothing checked.
        require(not group.cancel_scope.cancel_called, "no cancellation leaks out of a harness")
    finally:
        sizes.close()
        logging.getLogger().removeHandler(handler)
    require(not logged, "nothing is logged as an error", *logged)
