"""A reference to started work."""

from typing import Any, Generic, Protocol, TypeVar

from harness.define.outcome import Outcome

T_co = TypeVar("T_co", covariant=True)


class Host(Protocol):
    """What a handle needs from the harness that it belongs to."""

    def handle_for(self, id: str) -> "Handle[Any]": ...
    async def outcome_of(self, handle: "Handle[Any]") -> Outcome[Any]: ...
    def read(self, record: Any, handle: "Handle[Any]") -> Outcome[Any]: ...
    async def abort_id(self, id: str) -> bool: ...
    async def state_of(self, handle: "Handle[Any]") -> Any: ...
    def idempotency_key_of(self, id: str) -> str: ...


class Handle(Generic[T_co]):
    """Started work. A handle can be kept in a task's fields, or passed as an argument."""

    __slots__ = ("_host", "definition", "ended", "id")

    def __init__(self, id: str, host: Host, definition: Any = None) -> None:
        self.id = id
        self.definition = definition  # What reads its result, if the starter knew.
        self._host = host
        # The runtime leaves the record of completed work here, which saves reading it back.
        self.ended: Any = None

    @property
    def idempotency_key(self) -> str:
        """What the work sees as `ctx.idempotency_key`."""
        return self._host.idempotency_key_of(self.id)

    async def outcome(self) -> Outcome[T_co]:
        """Wait for the work to end. Cancelling this only stops the waiting."""
        return await self._host.outcome_of(self)

    async def result(self) -> T_co:
        """Wait for the work's value, and raise `Failed` if it ends without one."""
        outcome: Outcome[T_co] = await self._host.outcome_of(self)
        return outcome.unwrap()

    async def state(self) -> Any:
        """A task's fields as of its last checkpoint, as an instance of its own class."""
        return await self._host.state_of(self)

    async def abort(self) -> bool:
        """Store a request to abort. False means that the work had already ended."""
        return await self._host.abort_id(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"
