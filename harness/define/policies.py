"""The options that say when, how often and for how long work runs."""

import math
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import attrs

from harness.define.errors import BadValue, DefinitionError

Duration = float | timedelta
_SECONDS_MAX = 1000 * 365 * 86400
_PRIORITY_MAX = 2**31


def seconds_of(duration: Duration, subject: str) -> float:
    """A duration as seconds. One that is negative has simply run out."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or math.isnan(seconds):
        raise DefinitionError(f"{subject} must be seconds or a timedelta, not {duration!r}")
    return max(0, min(seconds, _SECONDS_MAX))


def until_ms_of(when: Duration | datetime, now_ms: int) -> int:
    """The end of a wait that begins now."""
    if not isinstance(when, datetime):
        return now_ms + round(seconds_of(when, "the time to wait") * 1000)
    if when.utcoffset() is None:
        raise DefinitionError(f"{when} has no time zone, so it could mean any of several times")
    return round(when.timestamp() * 1000)


def timeout_of(timeout: Duration | None, subject: str) -> float | None:
    """The seconds that one attempt of `subject` may take, if there is a limit."""
    seconds = None if timeout is None else seconds_of(timeout, f"the timeout of {subject}")
    if seconds == 0:
        raise DefinitionError(f"the timeout of {subject} must be above zero, not {timeout!r}")
    return seconds


def priority_of(priority: int | None) -> int | None:
    """A checked `priority=`."""
    if priority is not None and (type(priority) is not int or abs(priority) >= _PRIORITY_MAX):
        raise BadValue(f"`priority` must be a whole number of up to nine digits, not {priority!r}")
    return priority


def _at_least_one(owner: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise DefinitionError(
            f"`{field.name}` of {type(owner).__name__} must be a whole number from 1, not {value!r}"
        )


@attrs.frozen
class Retry:
    """Try up to `attempts` times in all, pausing `delay` and then `factor` times longer each time.

    `on` names the exceptions that are worth another try. An unsafe tool must name them, and
    thereby says that nothing has happened when one is raised.
    """

    attempts: int = attrs.field(validator=_at_least_one)
    delay: Duration = 1.0
    factor: float = 2.0
    on: type[BaseException] | tuple[type[BaseException], ...] = ()
    delay_max: Duration = 86400.0

    def __attrs_post_init__(self) -> None:
        classes = self.on if isinstance(self.on, tuple) else (self.on,)
        if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
            raise DefinitionError(f"`on` of Retry takes a tuple of exceptions, not {self.on!r}")
        if not self.factor >= 1:
            raise DefinitionError(f"`factor` of Retry must be 1 or more, not {self.factor!r}")
        self.pause_seconds(1)

    def pause_seconds(self, attempt: int) -> float:
        """How long to wait after the failure of `attempt`, which counts from 1."""
        growth = self.factor ** min(attempt - 1, 64 / math.log10(self.factor + 1))
        pause: float = seconds_of(self.delay, "`delay` of Retry") * growth
        return min(pause, seconds_of(self.delay_max, "`delay_max` of Retry"))


@attrs.frozen
class Limit:
    """At most `count` bodies at once. The definitions that are given one object share its limit.

    With `every`, it is `count` beginnings in any such period. With `unfinished`, work counts from
    its beginning to its end, parked or not. `per` is a function of the arguments, which it gets as
    attributes of one object, and each of its values has a limit of its own:
    `Limit(2, per=lambda args: args.host)`.
    """

    count: int = attrs.field(validator=_at_least_one)
    per: Callable[[Any], object] | None = attrs.field(default=None, kw_only=True)
    every: Duration | None = attrs.field(default=None, kw_only=True)
    unfinished: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.per is not None and not callable(self.per):
            raise DefinitionError("`per` of Limit takes a function, such as `lambda a: a.host`")
        if self.every is not None and seconds_of(self.every, "`every` of Limit") == 0:
            raise DefinitionError("`every` of Limit must be above zero")
        if self.every is not None and self.unfinished:
            raise DefinitionError("a Limit has `every` or `unfinished`: for both, list two limits")

    @property
    def period_ms(self) -> int:
        """The period of a rate, and otherwise 0."""
        return 0 if self.every is None else max(1, round(seconds_of(self.every, "`every`") * 1000))


class NoWait(str):
    """An `exclusive=` key for work that should fail as `blocked`, not queue, if the key is held."""

    __slots__ = ()


@attrs.frozen
class Bounds:
    """The sizes past which input is refused, or output is cut."""

    value_bytes_max: int = attrs.field(default=16 * 2**20, validator=_at_least_one)
    depth_max: int = attrs.field(default=100, validator=_at_least_one)
    key_chars_max: int = attrs.field(default=4096, validator=_at_least_one)
    output_bytes_max: int = attrs.field(default=64 * 2**10, validator=_at_least_one)
