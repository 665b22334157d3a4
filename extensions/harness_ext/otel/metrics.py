"""Gauges of the work that waits or needs a person, and measures of commits and model requests."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from harness import Harness
from harness.agent import Exchange
from harness.extend import needs_extra
from harness_ext.otel import conventions
from harness_ext.otel.census import Census

with needs_extra("otel"):
    from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

_STATUSES = ("pending", "held", "running", "waiting", "blocked", "ending")
# The SDK's own buckets are for milliseconds, and would put every commit in the first.
_COMMIT_BUCKETS_SECONDS = [0.0001 * 2**n for n in range(17)]
_REQUEST_BUCKETS_SECONDS = [0.01 * 2**n for n in range(14)]


class Metrics:
    """The instruments of one provider. Gauges cover all the journals that report to it."""

    def __init__(self, provider: MeterProvider) -> None:
        self._census = Census()
        self._taken: tuple[Counter[str], Counter[str]] | None = None
        self._served: set[str] = set()
        meter = provider.get_meter("harness")
        for name, what, unit, about in (
            ("harness.queue.depth", "pending", "{work}", "Tasks and calls that wait to begin"),
            (
                "harness.work.unfinished",
                "unfinished",
                "{work}",
                "Tasks and calls that haven't ended",
            ),
            ("harness.work.blocked", "blocked", "{work}", "Work that needs its code, or a person"),
            ("harness.calls.in_doubt", "in doubt", "{call}", "Calls whose effect is unknown"),
        ):
            count = functools.partial(self._count, what)
            meter.create_observable_gauge(name, [count], unit, about)
        about = "The time since the oldest unfinished work of each status was started"
        meter.create_observable_gauge("harness.work.oldest_age", [self._ages], "s", about)
        self._commits = meter.create_histogram(
            "harness.commit.duration",
            "s",
            "The time to make one commit durable",
            explicit_bucket_boundaries_advisory=_COMMIT_BUCKETS_SECONDS,
        )
        self._requests = meter.create_histogram(
            "gen_ai.client.inference.duration",
            "s",
            "The time of one attempt at a model request",
            explicit_bucket_boundaries_advisory=_REQUEST_BUCKETS_SECONDS,
        )
        self._tokens = {
            name: meter.create_counter(f"gen_ai.client.inference.usage.{name}", "{token}")
            for name in conventions.TOKENS
        }

    @contextmanager
    def watching(self, h: Harness) -> Iterator[None]:
        """Include a harness that is open for the length of the block."""
        note: Callable[[float], object] = self._commits.record
        with self._census.including(h):
            h.on_commit.append(note)
            try:
                yield
            finally:
                h.on_commit.remove(note)

    def note_request(self, exchange: Exchange, seconds: float, error: str | None) -> None:
        """Count an attempt at a model request, and its tokens."""
        about = conventions.of_model(exchange)
        self._requests.record(seconds, about | ({"error.type": error} if error else {}))
        for name, count in conventions.tokens_of(exchange.usage).items():
            self._tokens[name].add(count, about | {"gen_ai.token.modality": "unknown"})

    def _figures(self, gauge: str) -> tuple[Counter[str], Counter[str]] | None:
        """The gauges of one collection share a census. One that asks again begins the next."""
        if gauge in self._served or not self._served:
            self._served, self._taken = {gauge}, None
            self._taken = self._census.take()
        self._served.add(gauge)
        return self._taken

    def _count(self, what: str, options: CallbackOptions) -> list[Observation]:
        return [Observation(taken[0][what])] if (taken := self._figures(what)) else []

    def _ages(self, options: CallbackOptions) -> list[Observation]:
        if (taken := self._figures("ages")) is None:
            return []
        return [Observation(taken[1][it] / 1000, {"harness.task.status": it}) for it in _STATUSES]


_of_provider: WeakKeyDictionary[MeterProvider, Metrics] = WeakKeyDictionary()


def metrics_of(provider: MeterProvider) -> Metrics:
    """One for each provider, since the SDK ignores a second gauge of the same name."""
    if provider not in _of_provider:
        _of_provider[provider] = Metrics(provider)
    return _of_provider[provider]
