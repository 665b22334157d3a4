"""A real SIGINT closes the harness: it aborts nothing, and the next open goes on."""

import itertools
import signal

import pytest
import trio

from harness import Context, Done, Extension, Retry, Step, Task, open_harness, phase
from harness.testing import run_virtual, simulate
from tests.crashes.shop import check, effects, order, shop

chores = Extension("chores")
log = []


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def ctrl_c_is_not_ignored():
    # It is in a process that a shell has put in the background.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@chores.task
class Chore(Task[int]):
    trouble: str

    @phase(retry=Retry(2, delay=3600))
    async def work(self, ctx: Context) -> Step[int]:
        log.append(ctx.attempt)
        if log == [1]:
            if self.trouble == "computing":
                press_ctrl_c()
            elif self.trouble == "backing off":
                raise OSError
            await trio.sleep_forever()
        return Done(ctx.attempt)

    async def abort(self, ctx, reason):
        log.append(reason)


@pytest.mark.parametrize(
    ("trouble", "attempt"), [("computing", 1), ("awaiting", 1), ("backing off", 2)]
)
def test_ctrl_c_in_a_phase_or_a_back_off_marks_nothing(tmp_path, trouble, attempt):
    async def interrupted():
        async with open_harness(tmp_path / "j.db", chores) as h:
            await h.start(Chore(trouble), id="chore")
            await trio.sleep(1)
            trio.lowlevel.current_trio_token().run_sync_soon(press_ctrl_c)
            await trio.sleep_forever()

    async def again():
        async with open_harness(tmp_path / "j.db", chores) as h:
            found = h.record("chore")
            assert (found.abort_reason, found.ending, found.crashes) == (None, None, 0)
            return await h.call(Chore(trouble), id="chore")

    log.clear()
    with pytest.raises(KeyboardInterrupt):
        run_virtual(interrupted)
    assert log == [1]
    assert run_virtual(again) == attempt
    assert log == [1, attempt]


def test_ctrl_c_at_any_write_of_any_commit_is_a_clean_close():
    async def interrupt_at(point):
        effects.clear()
        writes = itertools.count(1)
        async with simulate() as simulation:

            async def main(h):
                simulation.disk.before_io = lambda _: next(writes) == point and press_ctrl_c()
                await order(h)
                simulation.disk.before_io = lambda _: None
                await trio.sleep(1)

            try:
                await simulation.live(main, [shop], {})
            except KeyboardInterrupt:
                assert not simulation.journal.left_open()
                await simulation.live(order, [shop], {})
                check(simulation.journal)
                return True
            assert next(writes) <= point, "Ctrl-C was swallowed"
            return False

    points = itertools.takewhile(lambda n: run_virtual(lambda: interrupt_at(n)), itertools.count(1))
    assert len(list(points)) > 30
