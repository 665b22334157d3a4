"""Metrics, as the SDK's own reader collects them."""

import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from harness import Context, Extension, open_harness
from harness.agent import Agent, Usage
from harness.testing import ScriptedModel
from harness_ext.otel import Telemetry, census

shop, old = Extension("shop"), Extension("old")


@shop.tool(limit=1)
async def charge(ctx: Context) -> None:
    await ctx.details("begun")
    await trio.sleep_forever()


@old.tool(replay="safe")
async def forgotten() -> None:
    await trio.sleep_forever()


class Meters:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def open(self, path, *extensions, **options):
        return open_harness(path, *extensions, Telemetry(meter_provider=self.provider), **options)

    def points(self, name):
        (resource,) = self.reader.get_metrics_data().resource_metrics
        found = [each for scope in resource.scope_metrics for each in scope.metrics]
        return [point for each in found if each.name == name for point in each.data.data_points]

    def values(self, *names):
        return [point.value for name in names for point in self.points(f"harness.{name}")]


@pytest.fixture
def meters():
    return Meters()


async def begun(h, id):
    await h.start(charge(), id=id)
    while bytes(h.record(id).details) == b"null":
        await trio.sleep(0.005)


async def test_gauges_show_the_queue_its_age_blocked_work_and_doubt(tmp_path, meters):
    now = [1000.0]
    async with open_harness(tmp_path / "j.db", shop, old, clock=lambda: now[0]) as h:
        await h.start(forgotten())
        await begun(h, "cut off")
    now[0] += 60
    async with meters.open(tmp_path / "j.db", shop, clock=lambda: now[0]) as h:
        await begun(h, "running")
        await h.start_all([charge()] * 3)
        now[0] += 5
        names = "queue.depth", "work.blocked", "calls.in_doubt", "work.unfinished"
        assert meters.values(*names) == [3, 1, 1, 5]
        ages = meters.points("harness.work.oldest_age")
        ages = {each.attributes["harness.task.status"]: each.value for each in ages if each.value}
        assert ages == {"blocked": 65, "running": 5, "pending": 5}

        async with meters.open(tmp_path / "other.db", shop) as other:
            await begun(other, "first")
            await other.start(charge())
            assert meters.values("queue.depth") == [4]
        assert meters.values("queue.depth") == [3]
    assert meters.values(*names) == []


async def test_a_collection_counts_a_busy_journal_once(tmp_path, meters, monkeypatch):
    count, counted = census.Figures.of, []

    def count_while_work_comes(partition):
        counted.append(figures := count(partition))
        trio.from_thread.run(h.start, charge())
        return figures

    monkeypatch.setattr(census.Figures, "of", count_while_work_comes)
    async with meters.open(tmp_path / "j.db", shop) as h:
        for expected in range(3):
            found = await trio.to_thread.run_sync(meters.values, "work.unfinished")
            assert (found, len(counted)) == ([expected], expected + 1)


async def test_commits_and_model_requests_are_measured(tmp_path, meters):
    app = Extension("app")
    clerk = app.add(Agent("clerk", model=ScriptedModel([Usage(100, 20), "Hello."])))
    async with meters.open(tmp_path / "j.db", app) as h:
        commits = []
        h.on_commit.append(commits.append)
        await h.call(clerk("Hi"))
        (timed,) = meters.points("harness.commit.duration")
        assert timed.count >= len(commits) > 0 and timed.sum >= sum(commits) > 0
    (request,) = meters.points("gen_ai.client.inference.duration")
    assert (request.count, request.attributes["gen_ai.request.model"]) == (1, "scripted")
    assert meters.points("gen_ai.client.inference.usage.input_tokens")[0].value == 100
