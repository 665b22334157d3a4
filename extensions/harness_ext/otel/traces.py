"""Spans whose ids follow from the journal, so that every process agrees on them.

Work can outlive many processes, and its span is made by the one that sees it end. By then others
have named that span as a parent.
"""

import copy
import hashlib
from contextvars import ContextVar
from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from harness.extend import needs_extra
from harness.journal import Event, Record
from harness_ext.otel import conventions

with needs_extra("otel"):
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.sdk.trace import Tracer
    from opentelemetry.sdk.trace.id_generator import IdGenerator
    from opentelemetry.sdk.trace.sampling import Decision
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_ROOTS_KEPT = 10_000
W3C = TraceContextTextMapPropagator()
_next_ids: ContextVar[trace.SpanContext] = ContextVar("next_ids")


def _number(text: str, size_bytes: int) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=size_bytes).digest()) or 1


@attrs.frozen
class Trace:
    """The trace of one root and all below it. `above` has the host's span, if it gave one."""

    root_key: str
    above: Context
    trace_id: int
    flags: trace.TraceFlags
    state: trace.TraceState | None

    def ids_of(self, id: str) -> trace.SpanContext:
        """What the span of some work is, or will be, known by."""
        span_id = _number(f"{self.root_key} {id}", 8)
        return trace.SpanContext(self.trace_id, span_id, False, self.flags, self.state)

    def inside(self, id: str, context: Context | None = None) -> Context:
        """A context in which new spans are children of some work's."""
        return trace.set_span_in_context(trace.NonRecordingSpan(self.ids_of(id)), context)


class _Ids(IdGenerator):
    def generate_span_id(self) -> int:
        return _next_ids.get().span_id

    def generate_trace_id(self) -> int:
        return _next_ids.get().trace_id

    def is_trace_id_random(self) -> bool:
        return True  # It is a hash of a random salt.


class Traces:
    """Finds the trace of some work, and starts the work's span in it."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        # The API can't choose a span's id. A copy leaves the application's provider as it is.
        self._tracer = copy.copy(tracer)
        self._tracer.id_generator = _Ids()
        self._recent: dict[tuple[str, str], Trace] = {}

    def of(self, root: Record) -> Trace:
        """The trace of a root. Any thread may call this."""
        if (found := self._recent.get(key := (root.salt, root.id))) is None:
            if len(self._recent) >= _ROOTS_KEPT:
                self._recent.clear()
            found = self._recent[key] = self._find(root)
        return found

    def _find(self, root: Record) -> Trace:
        # A retry that starts over gives the root a new key, and its trace must stay the same.
        key = replace(root, era=0).idempotency_key(root)
        metadata = msgspec.json.decode(root.metadata) or {}
        above = W3C.extract({k: v for k, v in metadata.items() if isinstance(v, str)}, Context())
        host = trace.get_current_span(above).get_span_context()
        trace_id = host.trace_id if host.is_valid else _number(key, 16)
        # As the SDK will ask about the root's own span, so that all below it get the same answer.
        name, about = conventions.of_start(root)
        answer = self.tracer.sampler.should_sample(
            above, trace_id, name, trace.SpanKind.INTERNAL, about, ()
        )
        flags = trace.TraceFlags.SAMPLED * (answer.decision is Decision.RECORD_AND_SAMPLE)
        if not host.is_valid or host.trace_flags.random_trace_id:
            flags |= trace.TraceFlags.RANDOM_TRACE_ID
        return Trace(key, above, trace_id, trace.TraceFlags(flags), answer.trace_state)

    def start(
        self, within: Trace, record: Record, name: str, about: dict[str, Any], again: Event | None
    ) -> trace.Span:
        """Start the span of some work at its start, or a further one where it was run `again`."""
        _next_ids.set(within.ids_of(record.id if again is None else f"{record.id} {again.seq}"))
        parent = within.above if record.parent is None else within.inside(record.parent, Context())
        if again is not None:  # Below its first, which is what all its children know.
            parent = within.inside(record.id, Context())
        start_ns = (record.created_ms if again is None else again.at_ms) * 10**6
        return self._tracer.start_span(name, parent, attributes=about, start_time=start_ns)
