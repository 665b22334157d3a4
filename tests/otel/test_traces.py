"""Spans, as the SDK's own exporter gets them."""

import asyncio
import json
import logging
import threading

import pydantic
import pytest
import trio
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import (
    Decision,
    ParentBased,
    ParentBasedTraceIdRatio,
    SamplingResult,
    StaticSampler,
)
from opentelemetry.trace import SpanKind, StatusCode, TraceState

import harness.aio
from harness import (
    Context,
    Done,
    Extension,
    Failed,
    JournalError,
    Receive,
    Retry,
    Signal,
    Step,
    Task,
    open_harness,
    phase,
)
from harness.agent import Agent, Image, ModelError, Price, Usage
from harness.testing import ScriptedModel
from harness_ext.otel import Telemetry, recorder, trace_metadata

shop = Extension("shop")


class Packed(Signal):
    pass


@shop.tool(replay="safe")
def price(ctx: Context, sku: str) -> str:
    logging.getLogger("shop").warning("pricing")
    with ctx.deps.get_tracer("shop").start_as_current_span("query"):
        return f"{sku} is cheap"


@shop.tool(replay="safe", retry=Retry(2, delay=0))
async def refuse(card: str) -> None:
    raise ValueError(f"{card} is stolen")


@shop.tool
async def charge(ctx: Context) -> None:
    await ctx.details("begun")
    await trio.sleep_forever()


@shop.task
class Checkout(Task[str]):
    @phase
    async def pay(self, ctx: Context) -> Step[str]:
        await ctx.call(price("tea"))
        await ctx.start(charge()).outcome()
        return Receive(Packed, then=self.ship)

    @phase
    async def ship(self, ctx: Context, packed: Packed) -> Step[str]:
        return Done("shipped")


class Process:
    """One process's provider, and what it has exported."""

    def __init__(self, path, **options):
        self.path, self.exporter = path, InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def open(self, *extensions, opener=open_harness, **options):
        telemetry = Telemetry(self.provider, **options)
        return opener(self.path, shop, telemetry, *extensions, deps=self.provider)

    @property
    def spans(self):
        return list(self.exporter.get_finished_spans())

    def named(self, name):
        return [span for span in self.spans if span.name == name]


@pytest.fixture
def process(tmp_path):
    return Process(tmp_path / "j.db")


def tree(spans):
    """Each span's name with its parent's, for spans that must all be of one trace."""
    assert len({span.context.trace_id for span in spans}) == 1
    names = {span.context.span_id: span.name for span in spans}
    assert len(names) == len(spans)
    return sorted((span.name, span.parent and names[span.parent.span_id]) for span in spans)


async def test_work_that_a_restart_cuts_in_two_has_one_trace_and_one_span_each(process):
    async with process.open() as h:
        events = h.watch()
        await h.start(Checkout(), id="order")
        while (await anext(events)).kind != "details":
            pass
        await events.aclose()
    second = Process(process.path)
    async with second.open() as h:
        await h.send("order", Packed())
        await h.call(Checkout(), id="order")
        record = h.record("order")
    assert tree(process.spans + second.spans) == [
        ("execute_tool charge", "task Checkout"),
        ("execute_tool price", "task Checkout"),
        ("query", "execute_tool price"),
        ("task Checkout", None),
    ]
    (cut_off,), (order,) = second.named("execute_tool charge"), second.named("task Checkout")
    assert cut_off.attributes["error.type"] == "interrupted"
    assert cut_off.attributes["harness.task.in_doubt"]
    assert cut_off.status.status_code is StatusCode.ERROR
    assert (order.start_time, order.end_time) == (
        record.created_ms * 10**6,
        record.ended_ms * 10**6,
    )
    story = [(event.name, event.attributes.get("harness.detail")) for event in order.events]
    assert ("harness.recovered", "rerun") in story and ("harness.waiting", "ship") in story


@pytest.mark.parametrize("at_once", [False, True])
async def test_work_that_is_retried_in_place_never_has_one_span_id_twice(process, at_once):
    async with process.open() as h:
        await (await h.start(refuse("card"), id="r")).outcome()
        while not (at_once or process.spans):
            await trio.sleep(0.01)
        await (await h.retry("r")).outcome()
    first, *further = process.spans
    assert (first.parent, len(further)) == (None, 0 if at_once else 1)
    for span in further:
        assert span.parent.span_id == first.context.span_id != span.context.span_id
    assert "harness.reopened" in [event.name for event in process.spans[-1].events]


async def test_a_retry_that_starts_over_stays_in_its_trace(process):
    app = Extension("app")

    @app.tool
    async def refund() -> None:
        pass

    @app.task
    class Sale(Task[None]):
        @phase
        async def sell(self, ctx: Context) -> Step[None]:
            keys.add(ctx.idempotency_key)
            await ctx.call(price("tea"))
            raise ValueError("sold out")

        async def abort(self, ctx: Context, reason: str) -> None:
            await ctx.call(refund())

    keys = set()
    async with process.open(app) as h:
        await (await h.start(Sale(), id="sale")).outcome()
    async with process.open(app) as h:
        await (await h.retry("sale", repeat_compensated=True)).outcome()
    assert len(keys) == 2
    first, further = process.named("task Sale")
    assert further.parent.span_id == first.context.span_id
    assert {span.context.trace_id for span in process.spans} == {first.context.trace_id}


async def chat(process, **options):
    app = Extension("app")
    calls = [price("secret tea"), refuse("secret card")]
    lines = [Usage(100, 20, cache_read_tokens=60, cache_write_tokens=5), *calls], "A secret answer."
    model = ScriptedModel(*lines, price=Price(input=1, output=5))
    model.provider = "aws"
    clerk = app.add(Agent("clerk", model=model, instructions="Be secret.", tools=[price, refuse]))
    async with process.open(app, **options) as h:
        await h.call(clerk("A secret question?", conversation="chat-1"))


async def test_an_agent_follows_the_genai_conventions_and_shows_no_content(process):
    await chat(process)
    assert tree(process.spans) == [
        *[("chat scripted", "invoke_agent clerk")] * 2,
        ("execute_tool price", "invoke_agent clerk"),
        ("execute_tool refuse", "invoke_agent clerk"),
        ("invoke_agent clerk", None),
        ("query", "execute_tool price"),
    ]
    request = process.named("chat scripted")[0]
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "scripted",
        "gen_ai.conversation.id": "chat-1",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_write.input_tokens": 5,
        "gen_ai.provider.name": "aws.bedrock",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "harness.cost.usd": 0.0002,
    }
    assert request.kind is SpanKind.CLIENT and expected.items() <= request.attributes.items()
    (refused,) = process.named("execute_tool refuse")
    assert refused.attributes["harness.task.attempts"] == 2
    assert [event.name for event in refused.events] == ["harness.retry"]
    assert not any("secret" in span.to_json() for span in process.spans)


async def test_content_is_there_when_it_is_asked_for(process):
    await chat(process, content=True)
    call, last = process.named("execute_tool price")[0], process.named("chat scripted")[1]
    assert call.attributes["gen_ai.tool.call.arguments"] == '{"sku":"secret tea"}'
    assert call.attributes["gen_ai.tool.call.result"] == '"secret tea is cheap"'
    assert "is stolen" in process.named("execute_tool refuse")[0].status.description
    asked = json.loads(last.attributes["gen_ai.input.messages"])
    assert [message["role"] for message in asked] == ["user", "assistant", "tool", "tool"]
    assert asked[1]["parts"][0]["arguments"] == {"sku": "secret tea"}
    (answer,) = json.loads(last.attributes["gen_ai.output.messages"])
    assert answer["parts"] == [{"type": "text", "content": "A secret answer."}]


class Account(pydantic.BaseModel):
    name: str
    pin: str = pydantic.Field(exclude=True)


async def test_content_has_no_pictures_or_excluded_fields_and_is_bounded(process):
    app, picture = Extension("app"), Image(b"secret", "image/png")

    @app.tool
    async def look(account: Account) -> Image:
        return picture

    @app.tool
    async def dump() -> list[str]:
        return ["x" * 50_000] * 20

    clerk = app.add(Agent("clerk", model=ScriptedModel(*[dump()] * 6, "Seen."), tools=[dump]))
    async with process.open(app, content=True) as h:
        await h.call(look(Account(name="Ann", pin="secret")))
        await h.call(clerk([picture]))
    said = [str(value) for span in process.spans for value in span.attributes.values()]
    assert not any("secret" in each or "c2VjcmV0" in each for each in said)
    assert '{"account":{"name":"Ann"}}' in said and max(map(len, said)) < 70_000
    last = json.loads(process.named("chat scripted")[-1].attributes["gen_ai.input.messages"])
    assert last[-1]["parts"][0]["response"].endswith("more characters]")


async def test_tracing_goes_on_after_a_failed_read(process, monkeypatch):
    record_page = recorder.Recorder._record_page

    def fail_once(self, journal, page):
        monkeypatch.setattr(recorder.Recorder, "_record_page", record_page)
        raise JournalError("the connection dropped")

    monkeypatch.setattr(recorder.Recorder, "_record_page", fail_once)
    monkeypatch.setattr(recorder, "_PAUSE_SECONDS", 0)
    async with process.open() as h:
        await h.call(price("tea"))
        while not process.named("execute_tool price"):
            await trio.sleep(0.01)
    assert len(process.named("execute_tool price")) == 1


async def test_each_failed_attempt_at_a_request_has_a_span(process):
    app = Extension("app")
    model = ScriptedModel(ModelError("secret overload", retryable=True))
    clerk = app.add(Agent("clerk", model=model, retry=Retry(2, delay=0)))
    async with process.open(app) as h:
        with pytest.raises(Failed):
            await h.call(clerk("Hello"))
    assert [s.attributes["error.type"] for s in process.named("chat scripted")] == [
        "ModelError"
    ] * 2
    assert not any("secret" in span.to_json() for span in process.spans)


def test_work_joins_the_trace_of_the_request_that_started_it_on_asyncio_too(process):
    async def main():
        async with process.open(opener=harness.aio.open_harness) as h:
            with process.provider.get_tracer("web").start_as_current_span("POST /price"):
                await h.call(price("tea"), metadata=trace_metadata() | {"customer": 7})

    asyncio.run(main())
    assert tree(process.spans) == [
        ("POST /price", None),
        ("execute_tool price", "POST /price"),
        ("query", "execute_tool price"),
    ]


async def test_a_sampler_keeps_or_drops_whole_traces(tmp_path):
    process = Process(tmp_path / "j.db", sampler=ParentBasedTraceIdRatio(0.5))
    async with process.open() as h:
        await h.start_all([price("tea")] * 60, metadata={"traceparent": "nonsense"})
        await h.idle()
    calls, queries = process.named("execute_tool price"), process.named("query")
    assert 0 < len(calls) < 60
    assert {span.context.span_id for span in calls} == {span.parent.span_id for span in queries}


async def test_all_of_a_trace_gets_what_the_sampler_says_of_its_roots_span(tmp_path):
    class NoPrices(StaticSampler):
        def should_sample(self, name, attributes, **others):
            if name == "execute_tool price" and attributes["gen_ai.tool.name"] == "price":
                return SamplingResult(Decision.DROP)
            return SamplingResult(Decision.RECORD_AND_SAMPLE, None, TraceState([("ot", "th:8")]))

    app = Extension("app")

    @app.tool
    async def headers() -> dict[str, str]:
        return trace_metadata()

    process = Process(tmp_path / "j.db", sampler=ParentBased(NoPrices(Decision.DROP)))
    async with process.open(app) as h:
        await h.call(price("tea"))
        sent = await h.call(headers())
    (span,) = process.spans
    assert sent["tracestate"] == "ot=th:8" == span.context.trace_state.to_header()
    assert sent["traceparent"].endswith("-03") and span.context.trace_flags == 3


async def test_the_error_of_a_request_is_cut_like_any_text(process):
    app = Extension("app")
    clerk = app.add(Agent("clerk", model=ScriptedModel(ModelError("x" * 100_000))))
    async with process.open(app, content=True) as h:
        await (await h.start(clerk("Hello"))).outcome()
    (request,) = process.named("chat scripted")
    assert request.status.description.endswith("x[83,616 more characters]")


async def test_an_exporter_that_hangs_and_then_raises_holds_up_no_work(process, caplog):
    stuck, released = threading.Event(), threading.Event()

    class Broken(SpanProcessor):
        def on_end(self, span):
            if span.name != "query":
                stuck.set()
                released.wait()
                raise OSError("the collector is down")

    process.provider.add_span_processor(Broken())
    async with process.open() as h:
        for _ in range(3):
            await h.call(price("tea"))
            await trio.to_thread.run_sync(stuck.wait)
        released.set()
    assert len(process.named("execute_tool price")) == 3
    assert "the collector is down" in caplog.text


async def test_a_missing_provider_is_mentioned_once(tmp_path, caplog):
    telemetry = Telemetry()
    for name in "ab":
        async with open_harness(tmp_path / name, telemetry):
            pass
    assert caplog.text.count("nothing is traced") == 1


async def test_log_records_carry_the_task_id_even_with_no_provider(process, caplog):
    async with open_harness(process.path, shop, Telemetry(), deps=process.provider) as h:
        await h.call(price("tea"), id="quote-1")
    ids = {record.message.partition(":")[0]: record.harness_task_id for record in caplog.records}
    assert ids == {"nothing is traced": "-", "pricing": "quote-1"}
