"""The extension that traces and measures a harness."""

import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack

from harness import Context, DefinitionError, Extension, Harness
from harness.agent import Exchange, ModelMessage, around_request
from harness.extend import needs_extra, redact, root_of
from harness_ext.otel import conventions
from harness_ext.otel.content import cut
from harness_ext.otel.courier import Courier, harmless
from harness_ext.otel.logs import add_task_ids_to_logs
from harness_ext.otel.metrics import Metrics, metrics_of
from harness_ext.otel.recorder import Recorder
from harness_ext.otel.traces import W3C, Traces

with needs_extra("otel"):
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
        self._traces: Traces | None = None
        self._courier, self._has_warned = Courier(), False
        self._meter_provider = meter_provider
        self._metrics: Metrics | None = None
        add_task_ids_to_logs()
        self.lifespan(self._record)
        self.around(self._make_current)
        around_request(self, guards=False)(self._trace_request)
        around_request(self, guards=False)(self._measure_request)

    async def _record(self, h: Harness) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            with harmless():
                self._find_providers()
            if self._metrics is not None:
                with harmless():
                    held.enter_context(self._metrics.watching(h))
            if self._traces is not None:
                with harmless():
                    recorder = Recorder(h, self._traces, self._courier, self._content)
                    await held.enter_async_context(recorder.following(h))
                    self._recorders[h] = recorder
                    held.callback(self._recorders.pop, h)
            yield

    def _find_providers(self) -> None:
        if self._traces is None:
            tracer = trace.get_tracer("harness", tracer_provider=self._provider)
            self._traces = Traces(tracer) if isinstance(tracer, Tracer) else None
        meters = self._meter_provider or metrics.get_meter_provider()
        if self._meter_provider or isinstance(meters, MeterProvider):
            self._metrics = metrics_of(meters)
        elif self._traces is None and not self._has_warned:  # A worker opens many journals.
            self._has_warned = True
            log.warning("nothing is traced: set the SDK's TracerProvider before `open_harness`")

    def _make_current(self, ctx: Context) -> Iterator[None]:
        if (recorder := self._recorders.get(ctx.harness)) is None:
            yield
            return
        token = context.attach(recorder.traces.of(root_of(ctx)).inside(ctx.id))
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
                span = recorder.traces.tracer.start_span(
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
            why = cut(redact(str(error))) if self._content else None
            span.set_status(trace.StatusCode.ERROR, why)
            raise
        finally:
            context.detach(token)
            if span.is_recording():
                with harmless():
                    span.update_name(f"chat {exchange.model.name}")  # A later hook may change it.
                    span.set_attributes(conventions.of_reply(exchange, reply, self._content))
                recorder.endings.append(functools.partial(span.end, ctx.harness.now_ms() * 10**6))
