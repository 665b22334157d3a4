"""The everyday workload, for every Python system: an order goes through three steps with effects.

A workload's name gives its shape, as in `orders-64`, `orders-def-1` or `orders-struct-100kb-8`.
"""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from pydantic import BaseModel

from benchmarks.measure import Figures, Stopwatch

STEPS = ("reserved", "charged", "shipped")
_WARMING_SHARE = 0.1


class Line(BaseModel):
    sku: str
    title: str
    count: int
    cents: int


class Order(BaseModel):
    id: str
    customer: str
    lines: list[Line]
    notes: list[str] = []


@dataclasses.dataclass
class PlainLine:
    sku: str
    title: str
    count: int
    cents: int


@dataclasses.dataclass
class PlainOrder:
    id: str
    customer: str
    lines: list[PlainLine]
    notes: list[str] = dataclasses.field(default_factory=list)


class StructLine(msgspec.Struct):
    sku: str
    title: str
    count: int
    cents: int


class StructOrder(msgspec.Struct):
    id: str
    customer: str
    lines: list[StructLine]
    notes: list[str] = []


# The order's class, its lines' class, and what copies an order with some fields changed.
_CLASSES: dict[str, tuple[Any, Any, Callable[..., Any]]] = {
    "pydantic": (Order, Line, lambda order, **changes: order.model_copy(update=changes)),
    "dataclass": (PlainOrder, PlainLine, dataclasses.replace),
    "struct": (StructOrder, StructLine, msgspec.structs.replace),
}


class Shop:
    """Makes the orders of one workload, and times a system on them."""

    def __init__(self, workload: str) -> None:
        _, *words, callers = workload.split("-")
        assert {*words} <= {"def", "100kb", *_CLASSES}, f"{workload} is no workload"
        self.callers, self.has_plain_steps = int(callers), "def" in words
        self._lines = 1150 if "100kb" in words else 20
        kind = next((word for word in words if word in _CLASSES), "pydantic")
        self.order_class, self._line_class, self._replace = _CLASSES[kind]
        self._latencies: list[float] = []

    def stamp(self, order: Any, note: str) -> Any:
        """The body of a step."""
        return self._replace(order, notes=[*order.notes, note])

    def time_tasks(self, fulfil: Callable[[Any], Awaitable[Any]], n: int) -> Awaitable[Figures]:
        """Each caller is an asyncio task that starts an order and waits, again and again."""

        async def caller(numbers: Iterable[int]) -> None:
            for i in numbers:
                began = time.perf_counter()
                self._check(await fulfil(self._order(i)), i, began)

        async def callers(numbers: range) -> None:
            shared = iter(numbers)
            await asyncio.gather(*(caller(shared) for _ in range(self.callers)))

        async def measure() -> Figures:
            await callers(warming(n))
            with Stopwatch() as watch:
                await callers(range(n))
            return self._figures(n, watch)

        return measure()

    def time_threads(self, fulfil: Callable[[Any], Any], n: int) -> Figures:
        """The same, with a thread for each caller."""

        def caller(numbers: Iterable[int]) -> None:
            for i in numbers:
                began = time.perf_counter()
                self._check(fulfil(self._order(i)), i, began)

        with ThreadPoolExecutor(self.callers) as pool:
            list(pool.map(caller, [iter(warming(n))] * self.callers))
            with Stopwatch() as watch:
                list(pool.map(caller, [iter(range(n))] * self.callers))
        return self._figures(n, watch)

    def _order(self, i: int) -> Any:
        title = "A tin of loose black tea, 250 g"
        lines = [
            self._line_class(sku=f"sku-{i}-{k}", title=title, count=k + 1, cents=450 + k)
            for k in range(self._lines)
        ]
        return self.order_class(id=f"o-{i}", customer=f"c-{i % 97}", lines=lines)

    def _check(self, order: Any, i: int, began: float) -> None:
        assert (order.id, order.notes, len(order.lines)) == (f"o-{i}", [*STEPS], self._lines)
        assert isinstance(order.lines[-1], self._line_class)
        self._latencies.append(time.perf_counter() - began)

    def _figures(self, n: int, watch: Stopwatch) -> Figures:
        ms = sorted(seconds * 1000 for seconds in self._latencies[-n:])
        return {
            "n": n,
            "seconds": watch.seconds,
            "per_second": n / watch.seconds,
            "p50_ms": ms[n // 2],
            "p99_ms": ms[n * 99 // 100],
            "caller_cpu_ms": watch.cpu_seconds * 1000 / n,
        }


def warming(n: int) -> range:
    """The numbers of the orders that are made ahead of `n` timed ones."""
    return range(n, n + 1 + int(n * _WARMING_SHARE))
