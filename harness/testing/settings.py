"""What the kit shares with its pytest plugin, which loads nothing else until a test needs it."""

from typing import Literal, cast, get_args

from harness import HarnessError

EventLoop = Literal["trio", "asyncio"]

event_loop: EventLoop = "trio"
"""The loop of a test that names none."""
points_tried = 0
"""How often sweeps have stopped a process since the plugin last looked."""


def chosen(name: str | None, subject: str = "`event_loop`") -> EventLoop:
    """The loop of this name, or the default one."""
    if name is not None and name not in get_args(EventLoop):
        raise HarnessError(f"{subject} must be 'trio' or 'asyncio', not {name!r}")
    return cast(EventLoop, name or event_loop)
