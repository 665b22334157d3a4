"""What a runner of format 1 makes of today's commands, and how its replies are read."""

from msgspec.structs import fields, replace

from harness.rules.commands import Abort, Answer, Command, Prune, Reply, Retry, Send, Start

# All that Harness 0.1 reads. It drops any other command, and ignores any other field.
_READ: dict[type, set[str]] = {
    Start: {"id", "name", "input", "metadata"},
    Send: {"id", "signal", "value", "key"},
    Answer: {"id", "value"},
    Abort: {"id"},
    Retry: {"id", "repeat_interrupted", "repeat_compensated"},
    Prune: {"older_than_seconds"},
}
# What a client adds unasked. Without these, a command does what it did in that release.
_UNASKED = {"uid", "exact", "version", "checked", "sent_ms", "seed"}


def lacking_in_format_1(command: Command) -> str | None:
    """The part of a command that a runner of format 1 would pass over, in words for an error."""
    if (read := _READ.get(type(command))) is None:
        return "this command"
    for field in fields(command):
        known = field.name in read or field.name in _UNASKED
        if not known and getattr(command, field.name) != field.default:
            return f"`{field.name.removesuffix('_ms')}`"
    return None


def upgrade_reply(kind: type | None, reply: Reply) -> Reply:
    """Today's reply to a command of some class. In format 1, every result was a string."""
    if reply.error is None and isinstance(reply.result, str):
        if kind is Abort:
            return replace(reply, result=reply.result == "aborted")
        if kind is Prune:
            return replace(reply, result=int(reply.result))
    return reply
