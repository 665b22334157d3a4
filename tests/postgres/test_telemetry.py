"""Spans and metrics from workers, and from journals with partitions."""

import threading
import time

import anyio
import pytest
from opentelemetry.sdk.trace import SpanProcessor

from harness import open_harness
from harness_ext.otel import Telemetry, census, recorder, trace_metadata
from harness_ext.postgres import delete_journal, journals
from tests.otel.test_metrics import Meters
from tests.otel.test_traces import Process, tree
from tests.postgres.market import Close, Till, id_in, market, place, scripted, until, working


def is_let_go(database):
    return not any(each["owner"] or each["commands"] for each in journals(database))


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_trace_runs_from_a_client_through_partitions_that_stay_open(url, backend, caplog):
    process = Process(None)

    async def buy(ctx):
        await ctx.call(place())
        return await ctx.harness.call(place(), id=id_in(1), metadata=trace_metadata())

    async def main():
        async with working(
            url + "&partitions=4", Telemetry(process.provider), linger=600
        ) as client:
            with process.provider.get_tracer("web").start_as_current_span("POST /buy"):
                await client.call(scripted(buy), id=id_in(0), metadata=trace_metadata())
            await until(lambda: len(process.spans) == 4)

    anyio.run(main, backend=backend)
    assert tree(process.spans) == [
        ("POST /buy", None),
        *[("execute_tool place", "execute_tool script")] * 2,
        ("execute_tool script", "POST /buy"),
    ]
    assert not [each for each in caplog.records if each.name == "harness.otel"]


async def test_a_hung_exporter_keeps_no_journal_from_its_next_owner(database, monkeypatch):
    process, released, url = Process(None), threading.Event(), database + "?journal=a"

    class Hung(SpanProcessor):
        def on_start(self, span, parent_context):
            released.wait()

    monkeypatch.setattr(recorder, "_HANDOVER_SECONDS_MAX", 0.01)
    process.provider.add_span_processor(Hung())
    try:
        async with working(url, Telemetry(process.provider), linger=0) as client:
            for id in "abc":
                await client.call(place(), id=id)
                await until(lambda: is_let_go(database))
        async with open_harness(url, market) as h:
            await h.call(place(), id="another runner's")
    finally:
        released.set()
    await until(lambda: "harness otel" not in [each.name for each in threading.enumerate()])
    assert sorted(span.attributes["harness.task.id"] for span in process.spans) == [*"abc"]


async def test_work_whose_end_is_still_on_its_way_at_a_close_has_its_span(url, monkeypatch):
    process, ending = Process(None), threading.Event()
    async with open_harness(url, market, Telemetry(process.provider)) as h:
        commit = h.journal.commit

        def slowly():
            if any(event.kind == "ended" for part in h.journal._staged for event in part.events):
                ending.set()
                time.sleep(0.3)
            commit()

        async def nap(ctx):
            await anyio.sleep(0.05)

        monkeypatch.setattr(h.journal, "commit", slowly)
        await h.start(scripted(nap))
        await until(ending.is_set)
    assert [span.name for span in process.spans] == ["execute_tool script"]


async def test_gauges_show_the_whole_journal_after_a_worker_has_let_go(database):
    meters, url = Meters(), database + "?journal=a&partitions=4"
    names = "work.unfinished", "work.blocked"
    async with working(url + "&lease=600", linger=0) as client:
        await (await client.start(Till(), id=id_in(0))).reply()
        await until(lambda: is_let_go(database))
    async with working(url, Telemetry(meter_provider=meters.provider), linger=0) as client:
        for number in (1, 2):
            await (await client.start(Till(), id=id_in(number))).reply()
        await until(lambda: is_let_go(database))
        assert meters.values(*names) == [3, 0]
        await client.send(id_in(1), Close())
        await client.result(id_in(1))
        assert meters.values(*names) == [2, 0]
    delete_journal(url)
    assert meters.values(*names) == []


async def test_only_the_last_journals_that_were_let_go_are_counted(database, monkeypatch):
    monkeypatch.setattr(census, "_LET_GO_KEPT", 2)
    meters = Meters()
    for name in "abc":
        telemetry = Telemetry(meter_provider=meters.provider)
        async with working(f"{database}?journal={name}", telemetry) as client:
            await (await client.start(Till())).reply()
    assert meters.values("work.unfinished") == [2]


async def test_a_server_that_is_away_holds_up_no_other_metric(url, relay):
    meters = Meters()
    async with meters.open(relay.through(url) + "&patience=600", market) as h:
        await h.start(Till())
        await h.idle()
        relay.is_cut = True
        with anyio.fail_after(30):
            found = await anyio.to_thread.run_sync(
                meters.values, "work.unfinished", abandon_on_cancel=True
            )
        relay.is_cut = False
        assert (found, meters.values("work.unfinished")) == ([], [1])
