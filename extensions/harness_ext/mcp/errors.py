"""How a call to a server can fail, and what that says about its effect."""

from harness import HarnessError, NoEffect


class CallRefused(NoEffect):
    """The server's tool never ran, or is known to have done nothing."""


class ServerUnavailable(CallRefused):
    """The server can't be started or reached, or takes no calls just now."""


class ConnectionLost(HarnessError):
    """The server, or a gateway before it, failed during a call, which may have had its effect."""


class ToolError(Exception):
    """The server says that the call failed."""
