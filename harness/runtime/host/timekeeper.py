"""Keeps a journal's schedules, and starts their firings.

A firing's root and the change to its schedule go into one commit, so it happens once.
"""

import bisect
import functools
import logging
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from harness.define.errors import DefinitionError, HarnessError, JournalError
from harness.define.handle import Handle
from harness.define.schedule import Settings, checked_name
from harness.define.tool import Call
from harness.journal import Wanted
from harness.rules import failures, keys, orders, schedules
from harness.rules.orders import Order, Terms
from harness.rules.records import NULL, Record
from harness.rules.schedules import SCHEDULES, ScheduleState, StoredWork
from harness.runtime.core.waiters import Waiter
from harness.runtime.host.assembly import Runner
from harness.runtime.io.loop import protected
from harness.runtime.io.timers import Timers

log = logging.getLogger("harness")
_CLOCK_CHECK_MS = 1000


@protected
class Timekeeper:
    """Its operations are as those of `Operations`: each checks, changes, and never waits."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._states: dict[str, ScheduleState] = {}
        self._entries: dict[str | None, int] = {}  # The `seq` of each, and of the last removal.
        self._awaited: set[tuple[str, str]] = set()
        self._firing = False
        self._latest_look_ms = 0
        self._timers = Timers(runner.loop, runner.now_ms, self._attend)
        self._clock_check = Timers(runner.loop, runner.loop.steady_ms, self._check_clock)

    def load(self) -> None:
        """Read the stored schedules, and bring them into line with the code. None fires yet."""
        restoration = self._runner.restoration
        for entry in [*self._runner.store.entries(SCHEDULES)]:
            state = self._runner.store.decoded(entry, ScheduleState | None)
            self._entries[state.name if state else None] = entry.seq
            if state is not None:
                self._states[state.name] = state
                if state.restored < restoration.seq:
                    self._save(schedules.restore(state, restoration.seq, restoration.at_ms))
        self.on_new_code()

    def begin(self) -> None:
        """Start what is due, and from now on fire on time."""
        self._firing = True
        for name in [*self._states]:
            self._attend(name)

    def on_new_code(self) -> None:
        """Take in the schedules that the installed code declares, and stop the others."""
        declared = self._runner.registry.schedules
        for name, schedule in declared.items():
            if self._runner.store.partition.has(keys.escape(name)):
                self._put(name, schedule.settings, None)
        for name, state in [*self._states.items()]:
            if state.work is None and name not in declared:
                self._update(schedules.undeclare(state))

    def next_ms(self) -> int | None:
        """When a schedule next needs a runner."""
        now_ms = self._runner.now_ms()
        undeclared = (state for state in self._states.values() if state.undeclared)
        tries = (schedules.next_try_ms(state, now_ms) for state in undeclared)
        return min(filter(None, (self._timers.next_ms(), *tries)), default=None)

    def add(self, name: str, settings: Settings, work: StoredWork) -> None:
        """Add a schedule, or change the one of this name."""
        self._refuse_declared(name, "change its declaration, or use another name")
        bytes_max = self._runner.bounds.value_bytes_max
        orders.pack_metadata(msgspec.json.decode(settings.metadata), bytes_max)
        if not work.version:
            call = Call[Any](work.name, msgspec.json.decode(work.input))
            work = schedules.stored_work(name, self._runner.services.describe(call))
        next(settings.timetable.after(0))  # Its sender's machine may know zones that this doesn't.
        self._put(name, settings, work)

    def remove(self, name: str) -> bool:
        """Forget a schedule. False if there is none."""
        self._refuse_declared(name, "pause it, or delete its declaration first")
        if self._states.pop(name, None) is None:
            return False
        self._erase(name)
        self._write(None, "null")  # Or the journal could give out its latest `seq` again.
        self._timers.set(name, None)
        return True

    def pause(self, name: str, paused: bool) -> bool:
        """Stop a schedule, or let it go on. False if that changes nothing."""
        state = self._existing(name)
        if state.paused == paused and not (paused and state.ordered):
            return False
        self._update(schedules.pause(state, paused, self._runner.now_ms()))
        return True

    def trigger(self, name: str, command: str | None = None) -> Handle[Any]:
        """Fire now. `command` is the `uid` of the command that asks for it."""
        runner, state = self._runner, self._with_code(name)
        if self._is_held_up(state):
            raise HarnessError(
                f"{state.last} is unfinished, and firings of {name!r} don't overlap: wait for it, "
                "or abort it"
            )
        state = schedules.trigger(state, now_ms := runner.now_ms())
        vouched = runner.restoration.vouching_for(command)
        handle = self._start(state, str(state.last), now_ms, vouched, command)
        self._update(state)
        return handle

    def backfill(
        self,
        name: str,
        since_ms: int,
        until_ms: int,
        repeat_pruned: bool,
        command: str | None = None,
    ) -> list[str]:
        """Order the firings of a past span that haven't been started, and give their ids."""
        runner, state = self._runner, self._with_code(name)
        times = schedules.times_to_backfill(state, since_ms, until_ms, runner.now_ms())
        ids = {schedules.firing_id(name, at_ms): at_ms for at_ms in times}
        for id in runner.table.records([*ids]):
            del ids[id]
        state = schedules.backfill(state, [*ids.values()], repeat_pruned)
        if runner.restoration.vouching_for(command) < runner.restoration.seq:
            state = schedules.restore(state, runner.restoration.seq, runner.restoration.at_ms)
        self._update(state)
        return [*ids]

    def wanted_by_backfill(self, name: str, since_ms: int, until_ms: int) -> Wanted:
        """What `backfill` will read, unless it is refused."""
        with suppress(HarnessError):
            state, now_ms = self._existing(name), self._runner.now_ms()
            times = schedules.times_to_backfill(state, since_ms, until_ms, now_ms)
            ids = (schedules.firing_id(name, at_ms) for at_ms in times)
            return Wanted([*ids, *self._ids_ahead(state)])
        return Wanted()

    def with_work(self, record: Record) -> Record:
        """A record to be retried. A firing that had no work gets what today's code gives."""
        unstartable = record.ending and record.ending.code in ("invalid_arguments", "unknown_tool")
        if record.began_ms is not None or not (unstartable or record.input == NULL):
            return record
        if (firing := schedules.firing_of(record)) is None:
            return record
        order = self._order(self._with_code(firing[0]), firing[1])
        if order.ending is not None:
            raise HarnessError(
                f"the schedule {firing[0]!r} still gives no work for {record.id}: "
                f"{order.ending.message}"
            )
        return orders.with_work(record, order)

    def _existing(self, name: str) -> ScheduleState:
        if (state := self._states.get(checked_name(name))) is None:
            raise HarnessError(f"there is no schedule {name!r}: `inspect` lists them")
        return state

    def _with_code(self, name: str) -> ScheduleState:
        if (state := self._existing(name)).undeclared:
            raise HarnessError(f"no installed code declares the schedule {name!r}: install it")
        return state

    def _refuse_declared(self, name: str, remedy: str) -> None:
        if checked_name(name) in self._runner.registry.schedules:
            raise HarnessError(f"the installed code declares the schedule {name!r}: {remedy}")

    def _put(self, name: str, settings: Settings, work: StoredWork | None) -> None:
        now_ms, restored = self._runner.now_ms(), self._runner.restoration.seq
        if (state := self._states.get(name)) is not None:
            self._update(schedules.change(state, settings, work, now_ms))
        else:
            salt = secrets.token_hex(12)
            self._update(schedules.first(name, settings, work, salt, restored, now_ms))

    def _update(self, state: ScheduleState) -> None:
        self._save(state)
        self._attend(state.name)

    def _attend(self, name: str, fetched: bool = False) -> None:
        """Do what is due for a schedule, and see to it that this is called when more is."""
        runner, state = self._runner, self._states.get(name)
        # During a drain, a firing is left to the next runner, which may have other code.
        if state is None or not self._firing or runner.life.stage not in ("starting", "running"):
            return
        if state.undeclared:
            self._timers.set(name, None)
            return
        try:
            if runner.reads.remote and not fetched:
                then = functools.partial(self._attend, name, fetched=True)
                if runner.reads.put_off(Wanted(self._ids_ahead(state)), then):
                    return
            if schedules.needs_look(state, now_ms := runner.now_ms()):
                state = self._look(state, now_ms)
            state = self._take_turns(state, now_ms)
        except DefinitionError as error:  # Its zone was known to the machine that stored it.
            log.error("%s: the schedule %r can't fire here: %s", runner.store.name, name, error)
            return
        self._save(state)
        if state.next_ms is not None:
            self._latest_look_ms = max(self._latest_look_ms, state.looks[-1])
        self._timers.set(name, state.next_ms)
        self._check_clock_soon()

    def _ids_ahead(self, state: ScheduleState) -> Iterator[str]:
        """Those of the last firing, and of the firings that may be started now."""
        yield from filter(None, [state.last])
        if schedules.needs_look(state, now_ms := self._runner.now_ms()):
            state = schedules.look(state, False, now_ms)
        while (at_ms := schedules.next_in_turn(state, now_ms)) is not None:
            yield str((state := schedules.fire(state, at_ms, now_ms)).last)
            if state.settings.overlap != "allow":
                return

    def _look(self, state: ScheduleState, now_ms: int) -> ScheduleState:
        after = schedules.look(state, self._is_held_up(state), now_ms)
        if after.skipped > state.skipped:
            facts = self._runner.store.name, state.name, state.last
            log.warning("%s: skipped a firing of %r, since %r is unfinished", *facts)
        replaces = after.settings.overlap == "replace" and not after.by_hand
        if replaces and after.last and schedules.next_in_turn(after, now_ms) in after.owed:
            self._runner.endings.request_abort(self._runner.table.record(after.last), "leftover")
        return after

    def _take_turns(self, state: ScheduleState, now_ms: int) -> ScheduleState:
        while (at_ms := schedules.next_in_turn(state, now_ms)) is not None:
            if self._is_held_up(state):
                self._await_end(state.name, str(state.last))
                break
            vouched = 0 if schedules.is_suspect(state, at_ms) else self._runner.restoration.seq
            before, state = state, schedules.fire(state, at_ms, now_ms)
            self._start(before, str(state.last), at_ms, vouched)
        return state

    def _is_held_up(self, state: ScheduleState) -> bool:
        if state.last is None or state.settings.overlap == "allow":
            return False
        record = self._runner.table.record(state.last)
        return record is not None and record.ended_ms is None

    def _await_end(self, name: str, id: str) -> None:
        if (name, id) not in self._awaited:
            self._awaited.add((name, id))
            ended = functools.partial(self._on_end, name)
            self._runner.waiters.add(id, Waiter(self._runner.loop.flag(), None, ended))

    def _on_end(self, name: str, id: str) -> None:
        self._awaited.remove((name, id))
        self._attend(name)

    def _start(
        self, state: ScheduleState, id: str, at_ms: int, vouched: int, seed: str | None = None
    ) -> Handle[Any]:
        runner, settings = self._runner, state.settings
        if runner.table.record(id) is not None:  # A host has started work under this very id.
            return Handle(id, runner.handles)
        facts = {"schedule": state.name, "scheduled_for": schedules.stamp(at_ms)}
        metadata = Raw(msgspec.json.encode(msgspec.json.decode(settings.metadata) | facts))
        terms, seed = Terms(settings.timeout_ms, settings.priority), seed or f"{state.salt}/{id}"
        return runner.starter.root(id, self._order(state, at_ms), metadata, terms, vouched, seed)

    def _order(self, state: ScheduleState, at_ms: int) -> Order:
        """A firing's work. If there is none, the firing fails, where `inspect` shows it."""
        registry = self._runner.registry
        if (work := state.work) is not None:
            return orders.as_stored(work.name, work.input, work.version, registry.definitions)
        try:
            work_now = registry.schedules[state.name].work_at(at_ms, state.zones.get(at_ms))
            return self._runner.services.describe(work_now)
        except JournalError:
            raise
        except Exception as error:
            return Order("tool", state.name, NULL, ending=failures.ending_of(error))

    def _check_clock_soon(self) -> None:
        """A timer that was set while the clock was a year ahead would wait for a year."""
        runner, due_ms = self._runner, self._timers.next_ms()
        if due_ms is not None:
            span_ms = max(1, due_ms - runner.now_ms()) if runner.loop.virtual else _CLOCK_CHECK_MS
            at_ms = runner.loop.steady_ms() + span_ms
            self._clock_check.set("", min(at_ms, self._clock_check.next_ms() or at_ms))

    def _check_clock(self, _: str) -> None:
        if self._runner.now_ms() < self._latest_look_ms:
            self._latest_look_ms = 0
            self.begin()
        self._check_clock_soon()

    def _save(self, state: ScheduleState) -> None:
        if self._states.get(state.name) != state:
            self._states[state.name] = state
            self._write(state.name, msgspec.json.encode(state).decode())

    def _write(self, name: str | None, entry: str) -> None:
        self._erase(name)
        self._entries[name] = self._runner.writer.entry(SCHEDULES, entry)

    def _erase(self, name: str | None) -> None:
        if (seq := self._entries.pop(name, None)) is None:
            return
        batch = self._runner.writer.touch()
        if batch.events and batch.events[0].seq <= seq:  # A commit deletes before it inserts.
            del batch.events[bisect.bisect_left(batch.events, seq, key=lambda event: event.seq)]
        else:
            batch.erased.append(seq)
