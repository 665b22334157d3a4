"""Input past a bound is refused, and below it the journal's work grows in proportion."""

import attrs
import pytest

from harness import (
    BadValue,
    Bounds,
    Context,
    Done,
    Extension,
    Failed,
    Join,
    Next,
    Task,
    phase,
)
from harness.journal import encode_record, open_store
from harness.runtime.io import slices
from tests.kernel.conftest import open_harness

app = Extension("app")


@app.tool(replay="safe")
async def repeat(text: str = "", times: int = 1) -> str:
    return text * times


@app.tool
async def effect() -> None: ...


@app.tool(replay="safe")
async def chain(ctx: Context, length: int) -> int:
    return await ctx.call(chain(length - 1)) + 1 if length > 1 else 1


@app.tool(replay="safe")
async def one_by_one(ctx: Context, count: int) -> None:
    for _ in range(count):
        await ctx.call(repeat())


@app.tool
async def effects(ctx: Context, count: int) -> None:
    for _ in range(count):
        await ctx.call(effect())


@app.tool
async def chatter(ctx: Context, count: int, piece: str = "x") -> None:
    ctx.output("first ")
    for _ in range(count):
        ctx.output(piece)
    ctx.output(" last")


@app.task
class Siblings(Task[int]):
    count: int

    @phase
    async def start(self, ctx):
        return Join([ctx.start(repeat()) for _ in range(self.count)], then=self.total)

    @phase
    async def total(self, ctx, outcomes):
        return Done(len(outcomes))


@app.task
class Countdown(Task[None]):
    count: int

    @phase
    async def tick(self, ctx):
        self.count -= 1
        return Next(self.tick) if self.count else Done()


@attrs.define
class Cost:
    commits: int = 0
    bytes: int = 0
    queries: int = 0


async def cost_of(work, path):
    """What running `work` asks of a store."""
    store, cost = open_store(path, "normal"), Cost()
    stage, rows = store.stage, store.rows

    def counted_stage(batch):
        records = [*batch.inserted.values(), *batch.updated.values()]
        cost.commits += 1
        cost.bytes += sum(len(encode_record(record)) for record in records)
        cost.bytes += sum(len(event.task) + len(event.detail) for event in batch.events)
        stage(batch)

    def counted_rows(*query):
        cost.queries += 1
        return rows(*query)

    async with open_harness(store, app) as h:
        store.stage, store.rows = counted_stage, counted_rows
        await h.call(work, id="w")
        return attrs.evolve(cost)


@pytest.mark.parametrize(
    "work", [Siblings, one_by_one, Countdown], ids=["siblings", "calls", "phases"]
)
async def test_ten_times_the_work_costs_ten_times_the_bytes(
    tmp_path, work, mock_clock, monkeypatch
):
    monkeypatch.setattr(slices, "BATCH_MAX", 100)  # Both overflow a commit, so both write twice.
    small = await cost_of(work(1000), tmp_path / "small.db")
    large = await cost_of(work(10_000), tmp_path / "large.db")
    assert 9 < large.bytes / small.bytes < 11
    assert large.queries <= 10 * small.queries


async def test_a_chain_at_the_depth_limit_costs_little_more_for_each_level(tmp_path, mock_clock):
    small = await cost_of(chain(10), tmp_path / "small.db")
    large = await cost_of(chain(100), tmp_path / "large.db")
    assert large.commits <= 11 * small.commits
    # An id spells out its path, which is the one part that grows with depth.
    assert large.bytes < 25 * small.bytes


@pytest.mark.parametrize(
    ("work", "commits"),
    [(Countdown(100), 100), (effects(100), 200), (one_by_one(100), 100), (Siblings(100), 3)],
    ids=["a checkpoint", "a call", "a safe call", "a fan-out"],
)
async def test_work_takes_no_more_commits_than_promised(location, work, commits, mock_clock):
    assert (await cost_of(work, location)).commits <= commits + 3


async def test_a_million_pieces_of_output_cost_a_bounded_number_of_bytes(location):
    assert (await cost_of(chatter(1_000_000), location)).bytes < 4 * Bounds().output_bytes_max


@pytest.mark.parametrize("piece", ["x", "€", "\N{PARTY POPPER}" * 999], ids=["ascii", "3", "4"])
async def test_long_output_keeps_its_head_and_tail_and_marks_the_cut(opened, piece):
    async with opened(app, bounds=Bounds(output_bytes_max=1000)) as h:
        output = (await (await h.start(chatter(2000, piece))).outcome()).output
    assert output.startswith("first " + piece[0] * 50)
    assert output.endswith(piece[0] * 50 + " last")
    assert "cut" in output
    assert "\N{REPLACEMENT CHARACTER}" not in output
    assert 900 < len(output.encode()) <= 1000


async def test_the_default_bounds_hold_at_their_edges(opened):
    async with opened(app) as h:
        assert await h.call(chain(100)) == 100
        with pytest.raises(Failed, match="depth_max"):
            await h.call(chain(102))
        await h.call(repeat(), id="/" * 4096)
        with pytest.raises(BadValue, match=r"4,097.*key_chars_max"):
            await h.call(repeat(), id="x" * 4097)
        with pytest.raises(Failed, match=r"result of repeat.*value_bytes_max.*16,777,216"):
            await h.call(repeat("x", 2**24))
        assert h.live() == []


async def test_bounds_are_adjustable(opened):
    async with opened(app, bounds=Bounds(value_bytes_max=100, depth_max=3, key_chars_max=5)) as h:
        assert len(await h.call(repeat("x", 98))) == 98
        for work in (repeat("x", 99), repeat("x" * 100)):
            with pytest.raises(Failed, match="value_bytes_max"):
                await h.call(work)
        with pytest.raises(Failed, match="depth_max"):
            await h.call(chain(5))
        with pytest.raises(BadValue, match="key_chars_max"):
            await h.call(repeat(), id="123456")
