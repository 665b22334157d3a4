"""The times of a schedule: a cron line in a zone, or a fixed period."""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import count, takewhile
from zoneinfo import ZoneInfo

from msgspec import Struct

from harness.define.errors import DefinitionError
from harness.define.policies import Duration, seconds_of

_EPOCH = datetime.fromtimestamp(0, UTC)
_PERIOD_MS_MIN = 10


class Timetable(Struct, frozen=True, omit_defaults=True, gc=False):
    """Has `cron` or `every_ms`. Every time here is in milliseconds since the epoch."""

    cron: str = ""
    zone: str = "UTC"
    every_ms: int = 0

    def moment(self, at_ms: int) -> datetime:
        """A time, in this timetable's zone."""
        return (_EPOCH + timedelta(milliseconds=at_ms)).astimezone(_zone(self.zone))

    def lag_behind(self, old: "Timetable", at_ms: int) -> int:
        """How far its clock is behind that of one with the same fixed times of day, or else 0."""
        if self.cron != old.cron or any(each[0] == "*" for each in self.cron.split()[:2]):
            return 0
        try:
            then, now = (each.moment(at_ms).replace(tzinfo=None) for each in (old, self))
        except DefinitionError:  # The change may be from a zone that this machine lacks.
            return 0
        return (then - now) // timedelta(milliseconds=1)

    def after(self, at_ms: int) -> Iterator[int]:
        """Its times that are later than this one, in order."""
        if self.every_ms:
            yield from count((at_ms // self.every_ms + 1) * self.every_ms, self.every_ms)
            return
        import cronsim  # Most programs have no cron line, and needn't load this.

        try:
            moments = cronsim.CronSim(self.cron, self.moment(at_ms))
        except cronsim.CronSimError as error:
            why = str(error).lower()
            raise DefinitionError(f"the cron line {self.cron!r:.100} has a {why} field") from None
        for moment in moments:
            # cronsim goes by the wall clock, so around a change of offset it can step back.
            if (found_ms := round(moment.timestamp() * 1000)) > at_ms:
                yield (at_ms := found_ms)

    def between(self, after_ms: int, until_ms: int) -> Iterator[int]:
        """Its times after the first of these, up to and including the second."""
        return takewhile(lambda at_ms: at_ms <= until_ms, self.after(after_ms))

    def latest(self, most: int, after_ms: int, until_ms: int) -> list[int]:
        """The last few of `between`, found without going through all that came before them."""
        window_ms = most * (self.every_ms or 60_000)
        while True:
            from_ms = max(after_ms, until_ms - window_ms)
            found = deque(self.between(from_ms, until_ms), most)
            if len(found) == most or from_ms == after_ms:
                return [*found]
            window_ms *= 8


def timetable_of(
    cron: str | None, zone: str | ZoneInfo | None, every: Duration | None
) -> Timetable:
    """The checked options of a `Schedule`."""
    if (cron is None) == (every is None):
        raise DefinitionError("it takes either `cron=` or `every=`")
    if every is not None:
        if zone is not None:
            raise DefinitionError("`every` counts in UTC, so it takes no `zone`: use `cron=`")
        if (every_ms := round(seconds_of(every, "`every`") * 1000)) < _PERIOD_MS_MIN:
            raise DefinitionError(f"`every` must be at least {_PERIOD_MS_MIN} ms, not {every!r}")
        return Timetable(every_ms=every_ms)
    # With a field for seconds, cronsim fires twice in the hour that repeats.
    if not isinstance(cron, str) or len(cron.split()) != 5:
        raise DefinitionError(
            f"the cron line {cron!r:.100} must have five fields (minute, hour, day of the month, "
            "month and day of the week), as in '30 2 * * *': for seconds, use `every=`"
        )
    key = "UTC" if zone is None else zone.key if isinstance(zone, ZoneInfo) else zone
    timetable = Timetable(" ".join(cron.split()), key)
    if next(timetable.after(0), None) is None:
        raise DefinitionError(f"no date fits the cron line {cron!r:.100}")
    return timetable


def _zone(key: str) -> tzinfo:
    try:
        return UTC if key == "UTC" else ZoneInfo(key)
    except (KeyError, OSError, TypeError, ValueError):
        raise DefinitionError(
            f"there is no time zone {key!r:.100}: use an IANA name, such as 'Europe/Berlin'"
        ) from None
