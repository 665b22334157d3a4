"""The extension that traces and measures a harness."""

import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing, nullcontext

from harness import Context, DefinitionError, Extension, Harness
from harness.agent import Exchange, ModelMessage, around_request
from harness.extend import needs_extra, redact
from harness_ext.otel import conventions
from harness_ext.otel.logs import add_task_ids_to_logs
from harness_ext.otel.metrics import Metrics, metrics_of
from harness_ext.otel.recorder import Recorder, harmless
from harness_ext.otel.traces import W3C

with needs_extra("otel"):
    import anyio
    from opentelemetry import context, metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.trace import Tracer

log = logging.getLogger("harness.otel")


def trace_metadata() -> dict[str, str]:
    """The current span, as `metadata=` that makes new work's span its child."""
    metadata: dict[str, str] = {}
    W3C.inject(metadata)
    return metadata


class Telemetry(Extension):
    """Pass it to `open_harness`. Spans go to `provider`, and metrics to `meter_provider`.

    Each is by default the global one. Only with `content` do spans hold arguments, results,
    messages and the text of errors.
    """

    def __init__(
        self,
        provider: trace.TracerProvider | None = None,
        *,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        super().__init__("otel")
        if not isinstance(provider, trace.TracerProvider | None):
            raise DefinitionError(f"Telemetry takes a TracerProvider, not {provider!r}")
        if not isinstance(meter_provider, metrics.MeterProvider | None):
            raise DefinitionError(f"`meter_provider` is a MeterProvider, not {meter_provider!r}")
        if not isinstance(content, bool):  # "false", from a setting, would turn it on.
            raise DefinitionError(f"`content` must be True or False, not {content!r}")
        self._provider, self._content = provider, content
        self._recorders: dict[Harness, Recorder] = {}
        self._meter_provider = meter_provider
        self._metrics: Metrics | None = None
        add_task_ids_to_logs()
        self.lifespan(self._record)
        self.around(self._make_current)
        around_request(self)(self._trace_request)
        around_request(self)(self._measure_request)

    async def _record(self, h: Harness) -> AsyncIterator[None]:
        tracer = trace.get_tracer("harness", tracer_provider=self._provider)
        meters = self._meter_provider or metrics.get_meter_provider()
        if self._meter_provider or isinstance(meters, MeterProvider):
            self._metrics = metrics_of(meters)
        elif not isinstance(tracer, Tracer):
            log.warning("nothing is traced: set the SDK's TracerProvider before `open_harness`")
        with self._metrics.watching(h) if self._metrics else nullcontext():
            async with self._tracing(h, tracer) if isinstance(tracer, Tracer) else nullcontext():
                yield

    @asynccontextmanager
    async def _tracing(self, h: Harness, tracer: Tracer) -> AsyncIterator[None]:
        recorder = self._recorders[h] = Recorder(h, tracer, self._content)
        try:
            with closing(recorder):
                async with anyio.create_task_group() as group:
                    group.start_soon(recorder.follow)
                    yield
                    group.cancel_scope.cancel()
                with harmless():
                    await recorder.catch_up()
        finally:
            del self._recorders[h]

    def _make_current(self, ctx: Context) -> Iterator[None]:
        if (recorder := self._recorders.get(ctx.harness)) is None:
            yield
            return
        token = context.attach(recorder.trace_of(ctx).inside(ctx.id))
        try:
            yield
        finally:
            context.detach(token)

    async def _measure_request(
        self, ctx: Context, exchange: Exchange, send: Callable[[], Awaitable[ModelMessage]]
    ) -> ModelMessage:
        began, failure = time.monotonic(), None
        try:
            return await send()
        except BaseException as error:
            failure = type(error).__name__
            raise
        finally:
            if self._metrics is not None:
                with harmless():
                    self._metrics.note_request(exchange, time.monotonic() - began, failure)

    async def _trace_request(
        self, ctx: Context, exchange: Exchange, send: Callable[[], Awaitable[ModelMessage]]
    ) -> ModelMessage:
        recorder, span, reply = self._recorders.get(ctx.harness), None, None
        if recorder is not None:
            with harmless():
                about = conventions.of_request(exchange) | {"harness.task.id": ctx.id}
                span = recorder.tracer.start_span(
                    f"chat {exchange.model.name}",
                    kind=trace.SpanKind.CLIENT,
                    attributes=about,
                    start_time=ctx.harness.now_ms() * 10**6,
                )
        if recorder is None or span is None:
            return await send()
        token = context.attach(trace.set_span_in_context(span))
        try:
            reply = await send()
            return reply
        except BaseException as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR, redact(str(error)) if self._content else None)
            raise
        finally:
            context.detach(token)
            if span.is_recording():
                with harmless():
                    span.update_name(f"chat {exchange.model.name}")  # A later hook may change it.
                    span.set_attributes(conventions.of_reply(exchange, reply, self._content))
                recorder.endings.append(functools.partial(span.end, ctx.harness.now_ms() * 10**6))
