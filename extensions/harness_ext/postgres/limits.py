"""One partition's side of `harness.exchange`, which keeps limits across partitions."""

import heapq
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from harness.journal import Ask, News, Place, Stalls
from harness_ext.postgres.cycles import Report, awaited_by, condensed, victims

# Other partitions wait while an exchange runs, so a burst goes in several, the most urgent first.
_ASKS_AT_ONCE = 250


class _Limit(msgspec.Struct, frozen=True):
    name: str
    queue_name: str
    period_ms: int


class _Reply(msgspec.Struct):
    answers: list[tuple[int, str | None]] | None = None
    again_ms: int | None = None
    reports: list[tuple[int, str, set[int], set[int]]] | None = None


class PostgresLimits:
    """A `SharedLimits`. Its store sends `sealed` with each commit, and has it `hear` the reply."""

    def __init__(self, whole_id: int, journal_id: int, *, is_used: bool) -> None:
        """`is_used` says whether an earlier owner may have left something in the queues."""
        self.whole_id, self._journal_id, self._is_used = whole_id, journal_id, is_used
        self.sealed: str | None = None
        """What this commit must tell `harness.exchange`, if it need call that at all."""
        self._on_news: Callable[[], object] | None = None
        self._now_ms: Callable[[], int] | None = None
        self._held: dict[int, tuple[str, Place]] = {}
        self._unsent: dict[int, Ask] = {}
        self._order: list[tuple[tuple[int, int, int], int]] = []
        self._sent: dict[int, Ask] = {}
        self._told: dict[str, Any] = {}
        self._limits: dict[str, _Limit] = {}
        self._stalls = Stalls()
        self._is_due = False
        self._replies: list[_Reply] = []
        self._awaited: list[str] | None = None
        self._doomed: list[tuple[int, str]] = []

    @property
    def waiting(self) -> bool:
        """Whether some of its work is in a queue."""
        return bool(self._sent or self._unsent)

    def begin(self, on_news: Callable[[], object], now_ms: Callable[[], int] | None) -> None:
        self._on_news, self._now_ms = on_news, now_ms

    def poll(self) -> None:
        self._is_due = self._is_used

    def ring(self) -> None:
        """Say, from any thread, that another partition has answered one of this one's asks."""
        if self._on_news is not None and self._sent:
            with suppress(RuntimeError):  # Its event loop has ended.
                self._on_news()

    def hold(self, place: Place, work: str) -> None:
        self._held[place.number] = work, place

    def ask(self, ask: Ask) -> None:
        self._unsent[number := ask.places[0].number] = ask
        heapq.heappush(self._order, (ask.rank, number))

    def free(self, number: int, *, spent: bool = False) -> None:
        if not (self._unsent.pop(number, None) or self._held.pop(number, None)):
            self._sent.pop(number, None)
            self._told.setdefault("spent" if spent else "freed", []).append(number)

    def report(self, stalls: Stalls, *, look: bool) -> None:
        if (stalls := condensed(stalls)) != self._stalls:
            self._stalls = stalls
            asks = (each.ask.places[0] for each in stalls.work.values() if each.ask)
            places = itertools.chain(asks, (place for place, _ in stalls.slots))
            self._told["stalls"] = msgspec.json.encode(stalls).decode() if stalls.work else None
            self._told["stalled"] = [place.number for place in places]
        if look:
            self._told["look"] = True

    def seal(self) -> None:
        self.sealed = None if self._on_news is None else self._take_told()

    def _take_told(self) -> str | None:
        asks: list[Ask] = []
        while self._order and len(asks) < _ASKS_AT_ONCE:
            if ask := self._unsent.pop(number := heapq.heappop(self._order)[1], None):
                self._sent[number] = ask
                asks.append(ask)
        places = (place for ask in asks for place in ask.places)
        limits = {n: _Limit(n, p.sharers[0], p.period_ms) for p in places for n in p.sharers}
        changed = [limit for name, limit in limits.items() if self._limits.get(name) != limit]
        self._limits |= limits
        more = {"asks": asks, "held": [*self._held.values()], "limits": changed}
        told = self._told | {key: value for key, value in more.items() if value}
        if not told and not self._is_due:
            return None
        self._told, self._held, self._is_due, self._is_used = {}, {}, False, True
        if self._now_ms is not None:
            told["now_ms"] = self._now_ms()
        return msgspec.json.encode(told).decode()

    def hear(self, json: str) -> None:
        """Take the reply to an exchange that is now durable."""
        self._replies.append(reply := msgspec.json.decode(json, type=_Reply))
        reports = [
            Report(journal, msgspec.json.decode(stalls, type=Stalls), waiting, held)
            for journal, stalls, waiting, held in reply.reports or ()
        ]
        self._doomed += victims(reports, self._journal_id)
        if reply.reports is not None:
            self._awaited = awaited_by([r for r in reports if r.journal != self._journal_id])

    def news(self) -> News:
        news, self._doomed = News(refused=self._doomed, awaited=self._awaited), []
        while self._replies:
            reply = self._replies.pop(0)
            news.again_ms = reply.again_ms
            for number, holder in reply.answers or ():
                if (ask := self._sent.pop(number, None)) and holder is None:
                    news.granted.append(number)
                elif ask:
                    why = f"the exclusive key {ask.places[0].key!r} is held by {holder}"
                    news.refused.append((number, why))
                self._is_due |= holder is not None  # The stored reply names it, until the next.
        if self._unsent or self._is_due:
            news.again_ms = 0
        return news
