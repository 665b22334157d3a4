"""The extension that traces a harness."""

import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from harness import Context, DefinitionError, Extension, Harness
from harness.agent import Exchange, ModelMessage, around_request
from harness.extend import needs_extra
from harness_ext.otel import conventions
from harness_ext.otel.logs import add_task_ids_to_logs
from harness_ext.otel.recorder import Recorder, harmless
from harness_ext.otel.traces import W3C

with needs_extra("otel"):
    import anyio
    from opentelemetry import context, trace
    from opentelemetry.sdk.trace import Tracer

log = logging.getLogger("harness.otel")


def trace_metadata() -> dict[str, str]:
    """The current span, as `metadata=` that makes new work's span its child."""
    metadata: dict[str, str] = {}
    W3C.inject(metadata)
    return metadata


class Telemetry(Extension):
    """Pass it to `open_harness`. Spans go to `provider`, which is by default the global one.

    Only with `content` do they hold arguments, results, messages and the text of errors.
    """

    def __init__(
        self, provider: trace.TracerProvider | None = None, *, content: bool = False
    ) -> None:
        super().__init__("otel")
        if not isinstance(provider, trace.TracerProvider | None):
            raise DefinitionError(f"Telemetry takes a TracerProvider, not {provider!r}")
        if not isinstance(content, bool):  # "false", from a setting, would turn it on.
            raise DefinitionError(f"`content` must be True or False, not {content!r}")
        self._provider, self._content = provider, content
        self._recorders: dict[Harness, Recorder] = {}
        add_task_ids_to_logs()
        self.lifespan(self._record)
        self.around(self._make_current)
        around_request(self)(self._trace_request)

    async def _record(self, h: Harness) -> AsyncIterator[None]:
        tracer = trace.get_tracer("harness", tracer_provider=self._provider)
        if not isinstance(tracer, Tracer):
            log.warning("nothing is traced: set the SDK's TracerProvider before `open_harness`")
            yield
            return
        recorder = self._recorders[h] = Recorder(h, tracer, self._content)
        try:
            with h.journal.reopen() as journal:
                async with anyio.create_task_group() as group:
                    group.start_soon(recorder.follow, journal)
                    yield
                    group.cancel_scope.cancel()
                with harmless():
                    await recorder.catch_up(journal)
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
            span.set_status(trace.StatusCode.ERROR, str(error) if self._content else None)
            raise
        finally:
            context.detach(token)
            if span.is_recording():
                with harmless():
                    span.update_name(f"chat {exchange.model.name}")  # A later hook may change it.
                    span.set_attributes(conventions.of_reply(exchange, reply, self._content))
                recorder.endings.append(functools.partial(span.end, ctx.harness.now_ms() * 10**6))
