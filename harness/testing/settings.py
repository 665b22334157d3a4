"""Which event loop the kit uses where a test doesn't say. The pytest plugin sets it."""

from typing import Literal, cast, get_args

from harness import HarnessError

EventLoop = Literal["trio", "asyncio"]

event_loop: EventLoop = "trio"


def chosen(name: str | None, subject: str = "`event_loop`") -> EventLoop:
    """The loop of this name, or the default one."""
    if name is not None and name not in get_args(EventLoop):
        raise HarnessError(f"{subject} must be 'trio' or 'asyncio', not {name!r}")
    return cast(EventLoop, name or event_loop)
