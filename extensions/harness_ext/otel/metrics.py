"""Gauges of the work that waits or needs a person, and measures of commits and model requests."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import attrs

from harness import Harness, JournalError
from harness.agent import Exchange
from harness.extend import needs_extra
from harness.journal import Reader
from harness_ext.otel import conventions

with needs_extra("otel"):
    from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

_STATUSES = ("pending", "held", "running", "waiting", "blocked", "ending")
# The SDK's own buckets are for milliseconds, and would put every commit in the first.
_COMMIT_BUCKETS_SECONDS = [0.0001 * 2**n for n in range(17)]
_REQUEST_BUCKETS_SECONDS = [0.01 * 2**n for n in range(14)]


@attrs.define
class _Census:
    """One journal's work, as of the event `seq`."""

    seq: int = -1
    counts: Counter[str] = attrs.field(factory=Counter)
    oldest_ms: dict[str, int] = attrs.field(factory=dict)

    def update(self, journal: Reader) -> None:
        """Count again, if anything has happened."""
        if (seq := max((event.seq for event in journal.latest()), default=0)) == self.seq:
            return
        counts, oldest_ms = Counter[str](), dict[str, int]()
        for record in journal.records(status=("unfinished", "failed", "aborted", "orphaned")):
            counts["in doubt"] += record.in_doubt
            if record.ended_ms is None and record.has_code:
                counts[status := record.status] += 1
                counts["unfinished"] += 1
                oldest_ms[status] = min(record.created_ms, oldest_ms.get(status, 2**62))
        self.seq, self.counts, self.oldest_ms = seq, counts, oldest_ms


class Metrics:
    """The instruments of one provider. Gauges cover all the harnesses that report to it."""

    def __init__(self, provider: MeterProvider) -> None:
        self._open: dict[Harness, _Census] = {}
        self._lock = threading.Lock()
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
        """Include a harness, while it is open."""
        note: Callable[[float], object] = self._commits.record
        self._open[h] = _Census()
        h.on_commit.append(note)
        try:
            yield
        finally:
            h.on_commit.remove(note)
            del self._open[h]

    def note_request(self, exchange: Exchange, seconds: float, error: str | None) -> None:
        """Count an attempt at a model request, and its tokens."""
        about = conventions.of_model(exchange)
        self._requests.record(seconds, about | ({"error.type": error} if error else {}))
        for name, count in conventions.tokens_of(exchange.usage).items():
            self._tokens[name].add(count, about | {"gen_ai.token.modality": "unknown"})

    def _censuses(self) -> Iterator[tuple[Harness, _Census]]:
        """On the thread that collects, with a reader of its own."""
        with self._lock:
            for h, census in self._open.copy().items():
                try:
                    with h.journal.reopen() as journal:
                        census.update(journal)
                except JournalError:
                    if h in self._open:  # No figure is better than one that hides a journal.
                        raise
                else:
                    yield h, census

    def _count(self, what: str, options: CallbackOptions) -> list[Observation]:
        counts = [census.counts[what] for _, census in self._censuses()]
        return [Observation(sum(counts))] if counts else []

    def _ages(self, options: CallbackOptions) -> list[Observation]:
        ages_ms = Counter[str]()
        for h, census in (found := [*self._censuses()]):
            ages_ms |= Counter({status: h.now_ms() - ms for status, ms in census.oldest_ms.items()})
        statuses = _STATUSES if found else ()
        return [
            Observation(ages_ms[each] / 1000, {"harness.task.status": each}) for each in statuses
        ]


_of_provider: WeakKeyDictionary[MeterProvider, Metrics] = WeakKeyDictionary()


def metrics_of(provider: MeterProvider) -> Metrics:
    """One for each provider, since the SDK ignores a second gauge of the same name."""
    if provider not in _of_provider:
        _of_provider[provider] = Metrics(provider)
    return _of_provider[provider]
