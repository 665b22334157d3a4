"""What tasks and tools have in common."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Raw

from harness.define.errors import DefinitionError
from harness.define.policies import Limit
from harness.define.values import Codec

if TYPE_CHECKING:
    from harness.define.handle import Host
    from harness.define.tool import Call

Replay = Literal["safe", "unsafe"]
Limits = int | Limit | Sequence[int | Limit] | None
Exclusive = Callable[[Any], str | None] | None


class Definition:
    """A named kind of work. `input` is the codec of a task's fields or a tool's arguments."""

    kind: Literal["task", "tool"]
    input: Codec
    result: Codec
    description: str
    version = 1
    in_thread = False
    needs_no_record = False
    """Whether it may begin before its record is durable, since a crash leaves nothing to do."""
    settles = False
    """Whether a call that is in doubt stays unfinished, to be reconciled or held."""
    inline = False
    """Whether it is the closure of one `ctx.step`."""
    read_only = False
    keeps_own_record = False
    """Whether its code stores all that it does as it goes, as an agent's run does.

    Then it is never in doubt, its handler undoes nothing, and a retry repeats none of its calls.
    """
    limits_itself = False
    """Whether its limits apply inside `ctx.limited`, and not to whole phases."""
    after_approval: "Callable[[Any], Awaitable[None]] | None" = None
    """Gets the context of its model's call once a person has granted it, and may block it."""
    on_change: "Callable[[Any, str, Raw], Awaitable[Any]] | None" = None
    """Gets the harness, and the `id` and `change` of a client's command. No other is applied
    meanwhile, and a crash can make it run again.
    """

    def __init__(self, name: str, replay: Replay, limit: Limits, exclusive: Exclusive) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise DefinitionError(f"a {self.kind}'s name must be printable text, not {name!r}")
        if replay not in ("safe", "unsafe"):
            raise DefinitionError(f"`replay` of {name} must be 'safe' or 'unsafe', not {replay!r}")
        if exclusive is not None and not callable(exclusive):
            raise DefinitionError(
                f"`exclusive` of {name} takes a function of the arguments that returns a key"
            )
        given = () if limit is None else limit if isinstance(limit, Sequence) else (limit,)
        self.name = name
        self.replay = replay
        self.exclusive = exclusive
        self.limits = tuple(each if isinstance(each, Limit) else Limit(each) for each in given)
        self.gated = bool(self.limits or exclusive)
        """Whether it may have to queue before it begins."""

    @property
    def has_handler(self) -> bool:
        """Whether there is an abort handler."""
        raise NotImplementedError

    @property
    def place(self) -> str:
        """What its limits are known by."""
        return self.name

    @property
    def has_effect(self) -> bool:
        """Whether running its code twice could do something twice."""
        return self.replay == "unsafe" and not self.keeps_own_record

    def expects(self, signal: str) -> bool:
        """Whether its code could ever take a signal of this name."""
        raise NotImplementedError

    def seal_call(self, call: "Call[Any]", bytes_max: int, host: "Host | None") -> tuple[Raw, Any]:
        """A call's checked arguments, as `Codec.seal` gives them."""
        return self.input.seal_named(
            call.args, bytes_max, host, strict=not call.by_model, typed=call.tool is self
        )

    def pack_call(self, call: "Call[Any]", bytes_max: int, host: "Host | None") -> tuple[Raw, Any]:
        """A call's checked arguments, as JSON and as the body gets them."""
        return self.input.opened(self.seal_call(call, bytes_max, host), host)

    def declare(self, extension: Any) -> None:
        """Called by `Extension.add`."""
        if self.name in extension.definitions:
            raise DefinitionError(
                f"extension {extension.name!r} already has a {self.name!r}: pass another `name=`"
            )
        extension.definitions[self.name] = self

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"
