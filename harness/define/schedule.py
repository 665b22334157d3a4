"""Work that is started again and again, by the clock."""

import inspect
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta, timezone
from typing import Any, Literal, get_args
from zoneinfo import ZoneInfo

from msgspec import Raw, Struct

from harness.define.errors import BadValue, DefinitionError
from harness.define.policies import Duration, priority_of, timeout_of
from harness.define.task import Task, definition_of
from harness.define.timetable import Timetable, timetable_of
from harness.define.tool import Call, Tool, Work
from harness.define.values import codec_of

Overlap = Literal["skip", "queue", "replace", "allow"]
FIRINGS_WAITING_MAX = 1000
_NAME_CHARS_MAX = 200
_UNBOUNDED = 2**62  # The runner, which knows its bounds, checks the sizes.


class Settings(Struct, frozen=True, omit_defaults=True):
    """All that a `Schedule` says apart from its name and its work, as it is stored."""

    timetable: Timetable
    overlap: Overlap = "skip"
    catch_up: int = 1
    timeout_ms: int | None = None
    priority: int | None = None
    metadata: Raw = Raw(b"{}")


class Schedule:
    """Starts `work` at the times of a `cron` line in a `zone`, or `every` so often.

    `work` can be a function that takes the firing's time and gives the work. `overlap` says what
    becomes of a firing while the one before it is unfinished, and `catch_up` how many of the latest
    missed firings are made up for. `timeout`, `priority` and `metadata` are those of `start`.
    """

    def __init__(
        self,
        name: str,
        work: Work[Any] | Callable[[datetime], Work[Any]],
        *,
        cron: str | None = None,
        zone: str | ZoneInfo | None = None,
        every: Duration | None = None,
        overlap: Overlap = "skip",
        catch_up: int = 1,
        timeout: Duration | None = None,
        priority: int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.work = checked_name(name), work
        try:
            _check_work(work)
            _check_policies(overlap, catch_up)
            if not isinstance(metadata, Mapping | None):
                raise BadValue(f"`metadata` must be a dict, not {metadata!r}")
            seconds = timeout_of(timeout, "its firings")
            self.settings = Settings(
                timetable_of(cron, zone, every),
                overlap,
                catch_up,
                None if seconds is None else round(seconds * 1000),
                priority_of(priority),
                codec_of(Any).dump(dict(metadata or {}), _UNBOUNDED),
            )
        except (BadValue, DefinitionError) as error:
            raise DefinitionError(f"the schedule {name!r}: {error}") from None

    def work_at(self, at_ms: int, zone: str | None = None) -> Work[Any]:
        """The work of the firing at this time, which was due in `zone` if not in its own."""
        work = self.work
        if isinstance(work, Call | Task):
            return work
        at = Timetable(zone=zone or self.settings.timetable.zone).moment(at_ms)
        # A time in a named zone can't be stored, so it couldn't be the work's argument.
        return work(at.astimezone(timezone(at.utcoffset() or timedelta())))

    def declare(self, extension: Any) -> None:
        """Called by `Extension.add`."""
        if extension.schedules.setdefault(self.name, self) is not self:
            raise DefinitionError(
                f"extension {extension.name!r} already has a schedule {self.name!r}: rename one"
            )

    def __repr__(self) -> str:
        return f"<schedule {self.name}>"


def checked_name(name: object) -> str:
    """`name`, if a schedule can have it."""
    if not isinstance(name, str) or not 0 < len(name) <= _NAME_CHARS_MAX or not name.isprintable():
        raise DefinitionError(
            f"a schedule's name must be printable text of up to {_NAME_CHARS_MAX} characters, not "
            f"{name!r:.100}"
        )
    return name


def _check_policies(overlap: object, catch_up: object) -> None:
    if overlap not in get_args(Overlap):
        raise DefinitionError(f"`overlap` must be one of {get_args(Overlap)}, not {overlap!r}")
    if type(catch_up) is not int or not 0 <= catch_up <= FIRINGS_WAITING_MAX:
        raise DefinitionError(
            f"`catch_up` must be a whole number from 0 to {FIRINGS_WAITING_MAX:,}, not {catch_up!r}"
        )


def _check_work(work: Any) -> None:
    if isinstance(work, Task):
        definition_of(work).input.dump(work, _UNBOUNDED)
    elif isinstance(work, Call):
        if work.tool is not None:
            work.tool.pack_call(work, _UNBOUNDED, None)
    elif isinstance(work, Tool | type) or not _takes_a_time(work):
        raise DefinitionError(
            f"{work!r:.100} is not work: call the tool, make an instance of the task, or give a "
            "plain function of the firing's time, such as `lambda at: report(at.date())`"
        )


def _takes_a_time(fn: Any) -> bool:
    try:
        inspect.signature(fn).bind(datetime.min.replace(tzinfo=UTC))
    except (TypeError, ValueError):
        return False
    return not inspect.iscoroutinefunction(fn)
