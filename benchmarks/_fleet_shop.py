"""What the fleet runs, and how its marks outside the database are compared with its journals."""

import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from benchmarks.measure import Figures
from harness import Context, Done, Extension, Limit, Receive, Signal, Sleep, Step, Task, phase
from harness.journal import Reader, Record, open_reader

CHARGES_AT_ONCE, ORDERS_AT_ONCE = 5, 12
LETTERS, PERIOD_SECONDS = 10, 1.2
_LATE_SECONDS = 0.3  # A body's first line comes a moment after its period has begun.
shop = Extension("shop")


async def leave_marks(ctx: Context, order: str, seconds: float) -> None:
    def mark(what: str) -> None:
        with open(os.environ["FLEET_MARKS"], "a") as marks:
            marks.write(f"{what} {order} {ctx.id} {os.getpid()} {time.time()}\n")

    mark("began")
    try:
        await anyio.sleep(seconds)
    finally:
        mark("ended")


@shop.tool(limit=CHARGES_AT_ONCE)
async def charge(ctx: Context, order: str) -> None:
    """Take long enough to be cut off."""
    await leave_marks(ctx, order, 0.15)


@shop.tool(limit=Limit(LETTERS, every=PERIOD_SECONDS))
async def letter(ctx: Context, order: str) -> None:
    """Write to the customer."""
    await leave_marks(ctx, order, 0)


class Packed(Signal):
    parcel: str


class Paid(Signal):
    order: str


@shop.task
class Ledger(Task[None]):
    """One for each journal, so most orders reach it from another partition."""

    @phase
    async def open(self, ctx: Context) -> Step[None]:
        return Receive(Paid, then=self.note)

    @phase
    async def note(self, ctx: Context, paid: Paid) -> Step[None]:
        ctx.append("paid", paid.order)
        return Receive(Paid, then=self.note)


def customer_of(order: str) -> str:
    """Orders that are placed one after another share a key, so that they do contend for it."""
    number = order.rpartition("-")[2]
    return str(int(number) // 4) if number.isdecimal() else order


@shop.task(
    exclusive=lambda task: customer_of(task.order), limit=Limit(ORDERS_AT_ONCE, unfinished=True)
)
class Order(Task[str]):
    order: str

    @phase
    async def deposit(self, ctx: Context) -> Step[str]:
        await ctx.start(charge(self.order)).outcome()
        return Sleep(0.3, then=self.pack)

    @phase
    async def pack(self, ctx: Context) -> Step[str]:
        return Receive(Packed, then=self.balance)

    @phase
    async def balance(self, ctx: Context, packed: Packed) -> Step[str]:
        await ctx.start(charge(self.order)).outcome()
        await ctx.send("ledger", Paid(self.order), start=Ledger())
        await ctx.start(letter(self.order)).outcome()
        return Done(packed.parcel)


class Body(NamedTuple):
    """One real run of an unsafe tool."""

    order: str
    id: str
    began: float
    ended: float


class Evidence(NamedTuple):
    """What was ordered, what really happened, and what the journals say."""

    journals: Mapping[str, str]
    """By order."""
    bodies: list[Body]
    results: dict[str, bytes]
    calls: dict[str, Record]
    paid: list[str]


def gather(
    url: str, journals: Mapping[str, str], marks: Path, deaths: Mapping[int, float]
) -> Evidence:
    """`deaths` has the time at which each worker was killed."""
    lines = [line.split() for line in marks.read_text().splitlines()]
    ends = {(id, pid): float(at) for what, _, id, pid, at in lines if what == "ended"}
    bodies = [
        Body(order, id, float(at), ends.get((id, pid)) or deaths[int(pid)])
        for what, order, id, pid, at in lines
        if what == "began"
    ]
    found = Evidence(journals, bodies, {}, {}, [])
    for journal in set(journals.values()):
        with open_reader(f"{url}&journal={journal}") as reader:
            for record in reader.records():
                if record.name in ("charge", "letter"):
                    found.calls[record.id] = _ended_at_recovery(reader, record)
                elif record.name == "Order" and record.status == "completed":
                    found.results[record.id] = bytes(record.ending.value)
            found.paid.extend(entry.detail.strip('"') for entry in reader.entries("paid"))
    return found


def _ended_at_recovery(reader: Reader, call: Record) -> Record:
    """A recovery's commit reports a call and frees its slot. `ended_ms` is from a later one."""
    if not (call.ending and call.ending.code == "interrupted"):
        return call
    times = [event.at_ms for event in reader.history(call) if event.kind == "recovered"]
    return replace(call, ended_ms=max(times, default=call.ended_ms))


def most_at_once(spans: Iterable[tuple[object, float, float]]) -> int:
    """The most spans with one key that overlap."""
    steps = defaultdict(list)
    for key, began, ended in spans:
        steps[key] += [(began, 1), (ended, -1)]
    counts = (itertools.accumulate(step for _, step in sorted(each)) for each in steps.values())
    return max(itertools.chain(*counts), default=0)


def peaks(found: Evidence) -> dict[str, tuple[int, int]]:
    """For each limit, the most that was seen in any journal, and the most that it allows."""
    charges, letters, orders = [], [], dict[str, tuple[float, float]]()
    for order, id, began, ended in found.bodies:
        call, journal = found.calls.get(id), found.journals[order]
        # Fencing can't stop the code of a frozen worker, which has no slot once it is reported.
        if call and call.ending and call.ending.code == "interrupted":
            ended = min(ended, (call.ended_ms + 1) / 1000)
        if call and began < ended:
            first, last = orders.get(order, (began, ended))
            orders[order] = min(first, began), max(last, ended)
            if call.name == "charge":
                charges.append((journal, began, ended))
            else:
                letters.append((journal, began, began + PERIOD_SECONDS - _LATE_SECONDS))
    keyed = [(found.journals[order], customer_of(order), *span) for order, span in orders.items()]
    return {
        "most charges at once": (most_at_once(charges), CHARGES_AT_ONCE),
        "most letters in a period": (most_at_once(letters), LETTERS),
        "most orders under way": (most_at_once((it[0], *it[2:]) for it in keyed), ORDERS_AT_ONCE),
        "most orders with one key": (most_at_once((it[:2], *it[2:]) for it in keyed), 1),
    }


def promises(found: Evidence) -> dict[str, tuple[int, int]]:
    """Each figure that has a bound, with that bound."""
    begun, paid, calls = Counter(body.id for body in found.bodies), Counter(found.paid), found.calls
    wrong = {
        "orders lost or unfinished": sum(
            found.results.get(order) != f'"parcel of {order}"'.encode() for order in found.journals
        ),
        "signals lost or delivered twice": sum(paid[order] != 1 for order in found.journals),
        "unsafe bodies begun twice": sum(times > 1 for times in begun.values()),
        "begun with no record": sum(id not in calls or calls[id].began_ms is None for id in begun),
        "completed but never begun": sum(
            call.status == "completed" and id not in begun for id, call in calls.items()
        ),
    }
    return {name: (count, 0) for name, count in wrong.items()} | peaks(found)


def counts(found: Evidence) -> Figures:
    """The figures that only show how hard the run was."""
    ended = {id: call for id, call in found.calls.items() if call.ending}
    return {
        "orders": len(found.journals),
        "journals": len(set(found.journals.values())),
        "unsafe bodies begun": len(found.bodies),
        "interrupted": sum(call.ending.code == "interrupted" for call in ended.values()),
        "begun on waking from a freeze": sum(
            id in ended and began * 1000 > ended[id].ended_ms + 1
            for _, id, began, _ in found.bodies
        ),
    }


def broken(bounded: Mapping[str, tuple[float, float]]) -> list[str]:
    """The names of the figures that are past their bounds."""
    return [name for name, (seen, most) in bounded.items() if seen > most]
