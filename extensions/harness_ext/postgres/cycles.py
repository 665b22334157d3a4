"""Finds cycles of waits that run through several partitions, from what each has reported."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from harness.extend import Search
from harness.journal import Ask, Stall, Stalls


class Report(NamedTuple):
    """A partition's stalls. It may be old, so only the numbers in `waiting` and `held` count."""

    journal: int
    stalls: Stalls
    waiting: set[int]
    held: set[int]


class _Gate(NamedTuple):
    sharers: tuple[str, ...]
    key: str
    most: int


def condensed(stalls: Stalls) -> Stalls:
    """The same graph, where only the newest stands for all the work that just waits at one gate."""
    holders = {id for _, ids in stalls.slots for id in ids}

    def likeness(id: str) -> object:
        stall = stalls.work.get(id)
        if stall is None or stall.ask is None or id in holders:
            return id
        return repr((stall.ways, [(place.name, place.key) for place in stall.ask.places]))

    def rank(id: str) -> tuple[int, ...]:
        return stall.ask.rank[1:] if (stall := stalls.work.get(id)) and stall.ask else ()

    def without_likes(way: list[str]) -> list[str]:
        return [*{likeness(id): id for id in sorted(way, key=rank)}.values()]

    ways = {id: [*map(without_likes, stall.ways)] for id, stall in stalls.work.items()}
    named = {id for stall in stalls.work.values() for way in stall.ways for id in way}
    unnamed = named - holders - {id for options in ways.values() for way in options for id in way}
    work = {id: replace(stalls.work[id], ways=ways[id]) for id in ways if id not in unnamed}
    return Stalls(work, stalls.slots)


def awaited_by(reports: list[Report]) -> list[str]:
    """The work in other partitions that these wait for."""
    return [
        id
        for report in reports
        for stall in report.stalls.work.values()
        for way in stall.ways
        for id in way
        if id not in report.stalls.work
    ]


def victims(reports: list[Report], journal: int) -> Iterator[tuple[int, str]]:
    """The asks of one partition that must be refused, by number, and why.

    Every partition finds the same cycles in the same reports, so each loses just one member.
    """
    work: dict[str, Stall] = {}
    asks: dict[str, tuple[int, Ask]] = {}
    slots: defaultdict[tuple[str, str], list[list[str]]] = defaultdict(list)
    for report in reports:
        for id, stall in report.stalls.work.items():
            if stall.ask is None:
                work[id] = stall
            elif stall.ask.places[0].number in report.waiting:
                work[id], asks[id] = stall, (report.journal, stall.ask)
        for place, holders in report.stalls.slots:
            if place.number in report.held:
                slots[place.name, place.key].append(holders)

    def ways(node: str | _Gate) -> list[list[str | _Gate]]:
        if isinstance(node, _Gate):
            stalled = [holders for name in node.sharers for holders in slots[name, node.key]]
            return [[*holders] for holders in stalled] if len(stalled) >= node.most else [[]]
        if (stall := work.get(node)) is None:
            return [[]]
        found: list[list[str | _Gate]] = [[*way] for way in stall.ways]
        if stall.ask is not None:
            places = (place for place in stall.ask.places if not place.period_ms)
            found.insert(0, [_Gate(tuple(p.sharers), p.key, p.most) for p in places])
        return found

    (search := Search[str | _Gate](sorted(asks), ways)).go_on()
    for cycle in search.cycles():
        ids = [node for node in cycle if isinstance(node, str)]
        # The newest that hasn't begun loses least. One with no ask isn't a cycle of limits.
        queued = [(not work[id].begun, asks[id][1].rank[1:], id) for id in ids if id in asks]
        if queued and (victim := asks[max(queued)[-1]])[0] == journal:
            path = " waits for ".join([*ids, ids[0]])
            remedy = "Take exclusive keys and limits in one order"
            yield victim[1].places[0].number, f"this wait would never end: {path}. {remedy}"
