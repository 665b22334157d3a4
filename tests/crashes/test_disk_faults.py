"""Each write and sync fails in turn: in the file's creation, in a run, and in a recovery."""

import functools
import itertools
import random
from contextlib import suppress

import apsw
import pytest
import trio

from harness import JournalError
from harness.testing import run_virtual, simulate
from tests.crashes.shop import check, effects, order, shop


class Fault:
    """Fails the write or sync with this number and, if `persistent`, all after it."""

    def __init__(self, point, error, persistent):
        self.point, self.error, self.persistent = point, error, persistent
        self.count = 0

    @property
    def struck(self):
        return self.count >= self.point

    def __call__(self, operation):
        self.count += 1
        if self.count == self.point or (self.persistent and self.struck):
            raise self.error(f"{operation} {self.count}")


async def crash_in_the_charge(simulation):
    async def main(h):
        with trio.move_on_after(0.5):
            await order(h)
        simulation.life.stop("crash")

    await simulation.live(main, [shop], {})


async def survive(fault, recovering):
    effects.clear()
    async with simulate() as simulation:
        if recovering:
            await crash_in_the_charge(simulation)
        simulation.disk.before_io = fault
        finished = []

        async def main(h):
            await order(h)
            finished.append(not fault.struck)

        try:
            await simulation.live(main, [shop], {})
        except JournalError as error:
            assert fault.struck and str(simulation.location) in str(error)
        else:
            # Only the checkpoint at the very end may fail quietly, since the WAL has everything.
            assert finished == [True]
        if fault.persistent and fault.struck:
            before = effects.copy()
            with pytest.raises(JournalError):
                await simulation.live(order, [shop], {})
            assert effects == before
        simulation.disk.before_io = lambda operation: None
        if fault.point % 2:
            simulation.disk.lose_unsynced()
        await simulation.live(order, [shop], {})
        check(simulation.journal)


@pytest.mark.parametrize("recovering", [False, True], ids=["first run", "recovery"])
@pytest.mark.parametrize("persistent", [False, True], ids=["once", "persistently"])
@pytest.mark.parametrize("error", [apsw.FullError, apsw.IOError])
def test_a_failed_write_stops_the_harness_loudly_and_all_resumes(error, persistent, recovering):
    for point in itertools.count(1):
        fault = Fault(point, error, persistent)
        run_virtual(functools.partial(survive, fault, recovering))
        if not fault.struck:
            break
    assert point > 20


async def test_a_full_disk_is_named_with_its_remedy(harness_sim):
    async def main(h):
        harness_sim.disk.before_io = Fault(1, apsw.FullError, persistent=True)
        await order(h)

    effects.clear()
    with pytest.raises(JournalError, match="is full: make room"):
        await harness_sim.live(main, [shop], {})
    assert not effects


@pytest.mark.parametrize("kept", [0, 0.7])
def test_power_can_fail_at_any_write_and_keep_any_part_of_what_was_not_synced(kept):
    async def cut_at(point):
        effects.clear()
        async with simulate() as simulation:
            disk, writes, rng = simulation.disk, itertools.count(1), random.Random(point)
            disk.survives = lambda: rng.random() < kept

            def before_io(operation):
                if next(writes) >= point:
                    raise apsw.IOError("the power is off")

            disk.before_io = before_io
            with suppress(JournalError):
                await simulation.live(order, [shop], {})
            disk.lose_unsynced()
            disk.before_io = lambda operation: None
            await simulation.live(order, [shop], {})
            check(simulation.journal)
            return next(writes) > point

    points = itertools.takewhile(lambda n: run_virtual(lambda: cut_at(n)), itertools.count(1))
    assert len(list(points)) > 50
