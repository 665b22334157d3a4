"""The synchronous form of each async method, and of what it gives."""

import builtins
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    TypeAlias,
    TypeVar,
)

from harness.client.receipts import AsyncHandle, AsyncReceipt, AsyncStarted
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.policies import Duration

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


def finish(coroutine: Awaitable[T]) -> T:
    """Run a coroutine whose link blocks. It has nothing to yield, so one step ends it."""
    try:
        coroutine.__await__().send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    raise RuntimeError("a synchronous client waited on an event loop")


def _plain(value: Any) -> Any:
    """The synchronous form of what an operation gives."""
    match value:
        case AsyncStarted():
            return Started(value)
        case AsyncHandle():
            return ClientHandle(value)
        case AsyncReceipt():
            return Receipt(value)
        case builtins.list([AsyncHandle(), *_]):
            return [_plain(each) for each in value]
        case AsyncGenerator():
            return _each_of(value)
    return value


def _each_of(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield finish(anext(items))
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())


class Receipt(Generic[T_co]):
    """A command that is durable. A runner applies it once, now or when one next starts."""

    def __init__(self, receipt: AsyncReceipt[Any]) -> None:
        self._receipt = receipt
        self.uid = receipt.uid
        """What `harness withdraw` calls the command."""

    def reply(self, timeout: Duration | None = None) -> T_co:
        """Wait for what the method of `Harness` gives, or raise what that raises.

        A `TimeoutError` only stops the waiting.
        """
        reply: T_co = _plain(finish(self._receipt.reply(timeout)))
        return reply

    def __repr__(self) -> str:
        return f"Receipt(uid={self.uid!r})"


class ClientHandle(Handle[T_co]):
    """A `Handle` whose methods block. It is still one, so that it can be an argument or a field."""

    def __init__(self, handle: AsyncHandle[T_co]) -> None:
        super().__init__(handle.id, handle._host, handle.definition)
        self._handle = handle

    @property
    def idempotency_key(self) -> str:
        return self._handle.idempotency_key

    def outcome(self, timeout: Duration | None = None) -> Outcome[T_co]:  # type: ignore[override]
        """Wait for the work to end. A `TimeoutError` only stops the waiting."""
        return finish(self._handle.outcome(timeout))

    def result(self, timeout: Duration | None = None) -> T_co:  # type: ignore[override]
        """Wait for the work's value, and raise `Failed` if it ends without one."""
        return self.outcome(timeout).unwrap()

    def state(self) -> Any:
        return finish(self._handle.state())

    def abort(self) -> bool:  # type: ignore[override]
        return finish(self._handle.abort())


class Started(ClientHandle[T_co], Receipt[ClientHandle[T_co]]):
    """The receipt for work that is to be started, and its handle."""

    def __init__(self, started: AsyncStarted[T_co]) -> None:
        ClientHandle.__init__(self, started)
        Receipt.__init__(self, started)


if TYPE_CHECKING:
    # Each turns the type of an async method into that of its synchronous form.
    _Async: TypeAlias = Callable[Concatenate[Any, P], Awaitable[T]]
    _Sync: TypeAlias = Callable[Concatenate[Any, P], T]

    def waits(method: _Async[P, T]) -> _Sync[P, T]: ...
    def commands(method: _Async[P, AsyncReceipt[T]]) -> _Sync[P, Receipt[T]]: ...
    def starts(method: _Async[P, AsyncStarted[T]]) -> _Sync[P, Started[T]]: ...
    def starts_all(method: _Async[P, list[AsyncStarted[T]]]) -> _Sync[P, list[Started[T]]]: ...
    def finds(method: _Async[P, AsyncHandle[T] | None]) -> _Sync[P, ClientHandle[T] | None]: ...
    def reopens(
        method: _Async[P, AsyncReceipt[AsyncHandle[T]]],
    ) -> _Sync[P, Receipt[ClientHandle[T]]]: ...
    def iterates(
        method: _Sync[P, AsyncGenerator[T, None]],
    ) -> _Sync[P, Generator[T, None, None]]: ...
else:

    def waits(method):
        @functools.wraps(method)
        def call(self, *args, **kwargs):
            own = [each._handle if isinstance(each, ClientHandle) else each for each in args]
            given = method(self._async, *own, **kwargs)
            return _plain(given if isinstance(given, AsyncGenerator) else finish(given))

        return call

    commands = starts = starts_all = finds = reopens = iterates = waits
