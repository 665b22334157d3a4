"""Prunes again and again, for `retain=`."""

from collections.abc import Collection
from contextlib import suppress

import attrs

from harness.define.errors import BadValue
from harness.define.policies import Bounds, Duration, seconds_of
from harness.journal import Wanted
from harness.rules import forgetting
from harness.rules.forgetting import CLOCK, Scope
from harness.rules.records import RUNS
from harness.runtime.host.assembly import Runner
from harness.runtime.host.pacing import Closing
from harness.runtime.host.pruning import Pruning

_PATIENCE_SECONDS = 1, 3600
_ROUNDS_PER_PATIENCE = 4
_WITNESSES = 50


@attrs.frozen
class Retain:
    """A value for `retain=` that also gives the other options of `prune`."""

    older_than: Duration
    streams: Collection[str] = attrs.field(default=(), kw_only=True)
    keys: bool = attrs.field(default=False, kw_only=True)

    @classmethod
    def of(cls, retain: "Duration | Retain", bounds: Bounds) -> "Retain":
        """Any value of `retain=`, checked."""
        retain = retain if isinstance(retain, Retain) else cls(retain)
        if not seconds_of(retain.older_than, "`retain`") or isinstance(retain.older_than, bool):
            raise BadValue(f"`retain` must be a time above zero, not {retain.older_than!r}")
        forgetting.scope_of(retain.streams, retain.keys, bounds.key_chars_max)
        return retain


class Retention:
    """The job that does what `retain=` asks for."""

    def __init__(self, retain: Retain) -> None:
        self._seconds = seconds_of(retain.older_than, "`retain`")
        self._scope = Scope((*retain.streams,), bool(retain.keys))
        least, most = _PATIENCE_SECONDS
        self._patience_ms = round(min(max(self._seconds, least), most) * 1000)

    async def run(self, runner: Runner, pruning: Pruning) -> None:
        """Prune whenever something may have grown old, until the runner closes."""
        loop, round_ms = runner.loop, self._patience_ms // _ROUNDS_PER_PATIENCE
        # A runner that lives for moments doesn't prune each time that it starts.
        with pruning.foreseen():
            await runner.reads.fetch(Wanted(streams={CLOCK: 1}))
        last = runner.store.latest(stream=CLOCK)
        due_ms = last[0].at_ms + round_ms if last else 0
        with suppress(Closing):
            while not runner.life.is_over:
                # A time that is further ahead than it could be is from a wrong clock.
                if not 0 < due_ms - runner.now_ms() <= max(1000 * self._seconds, round_ms):
                    with pruning.foreseen():  # Or a worker could let go while this reads.
                        due_ms = await self._prune(runner, pruning)
                await loop.wait(loop.flag(), round_ms / 1000)

    async def _prune(self, runner: Runner, pruning: Pruning) -> int:
        """Gives the time before which nothing more can be old."""
        await runner.reads.fetch(Wanted(streams={CLOCK: _WITNESSES, RUNS: _WITNESSES}))
        streams = (runner.store.latest(_WITNESSES, stream=each) for each in (CLOCK, RUNS))
        witnesses = sorted((entry.seq, entry.at_ms) for each in streams for entry in each)
        times_ms, now_ms = [at_ms for _, at_ms in witnesses], runner.now_ms()
        runner.writer.entry(CLOCK, "null")
        if (sure_ms := forgetting.trusted_ms(now_ms, times_ms, self._patience_ms)) is None:
            return now_ms
        _, young_ms = await pruning.prune(self._seconds, self._scope, now_ms=sure_ms)
        return (now_ms if young_ms is None else young_ms) + round(1000 * self._seconds)
