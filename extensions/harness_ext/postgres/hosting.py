"""Runs one journal for a worker, until it only waits or is wanted elsewhere."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import anyio
import anyio.to_thread
import attrs
import msgspec

from harness import BadValue, Harness
from harness.journal import Record, decode_command, names_needed
from harness_ext.postgres.balance import SETTLED_SECONDS, TICK_SECONDS
from harness_ext.postgres.tenure import Tenure

T = TypeVar("T")
log = logging.getLogger("harness.worker")
POLL_SECONDS = 0.25  # Timers and leases run out with no notification.
_TURN_SECONDS_MAX = 10  # How long a journal waits for its last try here before it is passed on.
_DUE_SECONDS_MAX = 1e9  # A later timer is found again then.
_HANDOVER_SECONDS_MIN = 2.0
_PAUSES_PER_TRY = 5  # New work waits during a try at a handover, so failed ones are far apart.
_OFFER_LEASES = 2, 4, 8, 16  # How long a busy journal with blocked work stays, after each offer.


class Parting(NamedTuple):
    """The arguments of `release_all`."""

    due_seconds: float | None = 0
    passed: bool = False


PASSED_ON = Parting(passed=True)


@attrs.define
class House:
    """What the journals of one worker have in common."""

    linger: float
    grace: float
    restart_limit: int
    is_draining: bool = False
    has_backlog: bool = False
    offers: dict[int, int] = attrs.field(factory=dict)
    """How often in a row each busy journal has been offered to other code."""
    last_try: anyio.Lock = attrs.field(factory=anyio.Lock)
    # Plain `def` tools may have all the loop's usual threads.
    threads: anyio.CapacityLimiter = attrs.field(factory=lambda: anyio.CapacityLimiter(math.inf))

    async def in_thread(self, fn: Callable[..., T], *arguments: object) -> T:
        """Call a function that blocks."""
        return await anyio.to_thread.run_sync(fn, *arguments, limiter=self.threads)


class Stay:
    """One journal's time with a worker."""

    def __init__(self, house: House, store: Tenure) -> None:
        self._house, self.store = house, store
        self._staying = anyio.CancelScope()
        self._settled_at = time.monotonic() + SETTLED_SECONDS
        self._kept_until = 0.0
        self.failed_handovers = 0
        self._lingering: tuple[int, float] | None = None  # After which commit, and since when.

    @property
    def is_kept(self) -> bool:
        """Whether a handover has just been found to cost too much."""
        return time.monotonic() < self._kept_until

    @property
    def is_spare(self) -> bool:
        """Whether it may be given to another worker."""
        return not self.is_kept and time.monotonic() >= self._settled_at

    def ask_to_leave(self) -> None:
        """Have it go: within the grace if the worker is draining, or else if that does no harm."""
        if self._house.is_draining or not self.is_kept:
            self._staying.cancel()

    async def run(self, h: Harness) -> Parting:
        """Take a paused harness to where it is to be closed."""
        house, store = self._house, self.store
        offers = house.offers.pop(store.id, 0)
        offers = min(offers, len(_OFFER_LEASES) - 1) if store.was_passed else 0
        # If nobody took it after this worker passed it on, what can run here had better run.
        if not store.was_passed and await self._lacks_code(h):
            log.warning("%s has work whose code isn't here: left for another worker", store.name)
            return PASSED_ON
        if not self._suspects(each.after for each in h.recovery.decisions.values()):
            if not house.is_draining:
                await h.resume()
        elif not await self._give_last_try(h):
            return Parting(passed=not house.is_draining)
        while not house.is_draining:
            with self._staying, anyio.move_on_after(_OFFER_LEASES[offers] * store.lease_seconds):
                return await self._until_only_waiting(h)
            if not self._staying.cancel_called and await self._try_offer(h):  # It is never quiet.
                house.offers[store.id] = offers + 1
                return PASSED_ON
            asked_to_leave = self._staying.cancel_called and not house.is_draining
            if asked_to_leave and await self._try_handover(h):
                return Parting()
            self._staying = anyio.CancelScope()
        await h.drain(house.grace)
        return Parting()

    async def _try_offer(self, h: Harness) -> bool:
        """Get ready to pass it on, if it has work that other code may be able to run."""
        stuck = [it for it in await self._live() if it.blocked and _other_code_may_help(h, it)]
        if not stuck or self.is_kept or self._house.is_draining:
            return False
        log.warning("%s has blocked work: %r", self.store.name, stuck[0].blocked)
        return await self._try_handover(h)

    async def _try_handover(self, h: Harness) -> bool:
        """Let running code finish. If that takes too long, go on as before, and interrupt none."""
        calls = [each for each in await self._live() if each.kind == "tool"]
        begun = [each.began_ms for each in calls if each.replay == "unsafe" and each.began_ms]
        age = (h.now_ms() - min(begun)) / 1000 if begun else 0
        seconds = max(2 * age, _HANDOVER_SECONDS_MIN * 2 ** min(self.failed_handovers, 10))
        seconds, pause = min(seconds, self._house.grace), 2 * TICK_SECONDS
        if age <= self._house.grace:
            if await h.drain(seconds):
                return True
            if self._house.is_draining:
                return False
            await h.resume()
            pause = max(pause, _PAUSES_PER_TRY * seconds)
        self.failed_handovers += 1
        self._kept_until = time.monotonic() + pause
        return False

    async def _live(self) -> list[Record]:
        if not self.store.may_be_awake:
            return []
        awake = self.store.records(status="unfinished", dormant=False)
        return await self._house.in_thread(list, awake)

    async def _lacks_code(self, h: Harness) -> bool:
        store, commands = self.store, []
        waiting = [*store.mail.waiting.items()]
        if store.lease.has_news:
            waiting = await self._house.in_thread(store.commands)
        for _, text in waiting:
            with suppress(msgspec.DecodeError):  # The runner refuses it, and says so.
                commands.append(decode_command(text))

        def lacks(find: Callable[[str], Record | None]) -> bool:
            for command in commands:
                with suppress(BadValue):
                    if not h.registry.definitions.keys() >= {*names_needed(command, find)}:
                        return True
            return False

        # Most commands name their code themselves, and need no read.
        named: list[str] = []
        if h.recovery.blocked or lacks(named.append):
            return True
        return bool(named) and await self._house.in_thread(lacks, store.resolve)

    def _suspects(self, records: Iterable[Record]) -> bool:
        """Whether any of this work is ended by one more crash."""
        last = max(1, self._house.restart_limit - 1)
        return any(record.crashes >= last and not record.blocked for record in records)

    async def _give_last_try(self, h: Harness) -> bool:
        """Resume a journal with work that may be crashing the process. False if it got no turn."""
        house = self._house
        # One at a time, or the innocent in other journals would be ended along with the culprit.
        with anyio.move_on_after(_TURN_SECONDS_MAX) as turn:
            async with house.last_try:
                turn.deadline = math.inf
                if house.is_draining or turn.cancel_called:
                    return False
                await h.resume()
                while not house.is_draining and self._suspects(await self._live()):
                    await anyio.sleep(0.05)
                return True
        return False

    async def _until_only_waiting(self, h: Harness) -> Parting:
        store = self.store
        while True:
            await h.idle()
            commits = store.commits
            linger = 0 if self._house.has_backlog else self._house.linger
            if self._lingering is None or self._lingering[0] != commits:
                self._lingering = commits, anyio.current_time()
            await anyio.sleep_until(self._lingering[1] + linger)
            self._lingering = None
            live = await self._live() if store.commits == commits else None
            # Nothing waits from here to the close, so no body can begin in between.
            await h.idle()
            if live is None or store.commits != commits:
                continue
            # A span and not a time, since the database's clock may differ from this machine's.
            due_ms = h.next_due_ms()
            due = None if due_ms is None else min((due_ms - h.now_ms()) / 1000, _DUE_SECONDS_MAX)
            soon = due is not None and due < max(linger, POLL_SECONDS)
            # A close gives up its places in the queues of shared limits.
            queued = store.limits and store.limits.waiting and not self._house.has_backlog
            if not (soon or queued or any(_needs_this_process(h, record) for record in live)):
                if blocked := [record for record in live if record.blocked]:
                    log.warning("%s has blocked work: %r", store.name, blocked[0].blocked)
                return Parting(due, passed=any(_other_code_may_help(h, it) for it in blocked))
            await anyio.sleep(POLL_SECONDS)


def _other_code_may_help(h: Harness, blocked: Record) -> bool:
    """A held call waits for a person, unless it began under code that can reconcile it."""
    if blocked.doubt is None or blocked.blocked_by != "doubt":
        return True
    tool: Any = h.registry.definitions.get(blocked.name)
    return not (blocked.doubt.by_hand or (tool and tool.settles))


def _needs_this_process(h: Harness, record: Record) -> bool:
    """Whether a close would interrupt work that is waiting, or stop the clock of its attempt."""
    if record.stopping or record.blocked or record.replay is None:
        return False
    code: Any = h.registry.definitions.get(record.name)
    if record.kind == "task" and code is not None:
        code = code.phases.get(record.phase)
    return record.replay == "unsafe" or getattr(code, "timeout", None) is not None
