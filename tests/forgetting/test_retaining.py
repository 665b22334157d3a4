"""`retain=`, in virtual time."""

import anyio
import pytest

from harness import HarnessError, Retain, Sleep, Task, phase
from harness.testing import simulate
from tests.forgetting.traces import ids

HOUR, DAY, YEAR = 3600, 86_400, 365 * 86_400
pytestmark = pytest.mark.only_on("trio")


@pytest.fixture
def app(ext):
    @ext.tool(replay="safe")
    async def poll() -> None: ...

    @ext.task
    class Watch(Task[None]):
        @phase
        async def look(self, ctx):
            await ctx.call(poll())
            ctx.append("seen", 1)
            return Sleep(600, then=self.look)

    ext.poll, ext.Watch = poll, Watch
    return ext


async def test_work_goes_by_itself_a_little_after_its_time(app):
    async with simulate() as sim:
        h = await sim.open(app, retain=DAY)
        await h.call(app.poll(), id="a")
        await anyio.sleep(DAY - 1)
        assert ids(h) == ["a"]
        await anyio.sleep(2 * HOUR)
        assert ids(h) == []


async def test_a_task_that_loops_stays_the_same_size(app):
    async with simulate() as sim:
        h, sizes = await sim.open(app, retain=Retain(HOUR, streams=["seen"])), []
        await h.start(app.Watch())
        for _ in range(4):
            await anyio.sleep(5 * HOUR)
            sizes.append(len(ids(h)) + len(h.journal.events(0, 10**6)))
        assert max(sizes) < 1.2 * sizes[0]


@pytest.mark.parametrize("leap", [YEAR, -YEAR])
@pytest.mark.parametrize("restarts", [0, 3])
async def test_a_clock_that_is_wrong_for_a_while_deletes_nothing_young(app, leap, restarts):
    async with simulate() as sim:
        h = await sim.open(app, retain=DAY)
        await h.call(app.poll(), id="before")
        await anyio.sleep(2 * HOUR)
        sim.jump(leap)
        await h.call(app.poll(), id="during")
        for _ in range(restarts):
            h = await sim.restart()
        await anyio.sleep(HOUR - 60)
        sim.jump(-leap)
        await anyio.sleep(3 * HOUR)
        assert ids(h) == ["before", "during"]
        await anyio.sleep(2 * DAY)
        assert ids(h) == []


async def test_a_journal_in_which_nothing_grows_old_is_left_alone(app):
    async with simulate() as sim:
        h, commits = await sim.open(app, retain=30 * DAY), []
        await h.call(app.poll())
        await anyio.sleep(DAY)
        h.on_commit.append(commits.append)
        await anyio.sleep(28 * DAY)
        assert commits == []


async def test_work_done_in_a_long_idle_journal_while_the_clock_was_behind_is_young(app):
    async with simulate() as sim:
        h = await sim.open(app, retain=DAY)
        await anyio.sleep(5.9 * DAY)
        sim.jump(-YEAR)
        await h.call(app.poll(), id="during")
        sim.jump(YEAR)
        await anyio.sleep(DAY - 1)
        assert ids(h) == ["during"]


async def test_runners_that_live_for_moments_prune_too(app):
    async with simulate() as sim:
        for day in range(4):
            h = await sim.open(app, retain=DAY)
            await h.call(app.poll(), id=f"day {day}")
            await h.idle()
            left = ids(h)
            await sim.stop("close")
            sim.jump(DAY + 1)
        assert left == ["day 2", "day 3"]


@pytest.mark.parametrize("wrong", [0, -1, True, "30d", Retain(DAY, streams="audit")])
async def test_a_retain_that_makes_no_sense_is_refused_before_any_file_is_made(opened, file, wrong):
    with pytest.raises(HarnessError, match=r"`retain`|`streams`"):
        async with opened(retain=wrong):
            pass
    assert not file.exists()
