"""The client for code with no event loop: the methods of `AsyncClient`, with no `await`."""

import builtins
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from harness.client.asynchronous import AsyncClient
from harness.client.link import Link
from harness.client.packing import Target
from harness.client.receipts import AsyncHandle, AsyncReceipt, AsyncStarted
from harness.define.extension import Extension
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.policies import Bounds, Duration
from harness.define.signals import Query, Signal
from harness.define.tool import Work
from harness.journal import Location

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


def connect(
    location: Location,
    *extensions: Extension,
    bounds: Bounds = Bounds(),  # noqa: B008
) -> "Client":
    """A plain synchronous client of a journal. The journal's runner may start later.

    It runs none of the `extensions`, and reads results and tasks' fields as their types.
    """
    return Client(location, extensions, bounds)


def _finish(waits: Awaitable[T]) -> T:
    """Run a coroutine whose link blocks. It has nothing to yield, so one step ends it."""
    try:
        waits.__await__().send(None)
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
        case builtins.list([AsyncStarted(), *_]):
            return [Started(each) for each in value]
        case AsyncGenerator():
            return _each_of(value)
    return value


def _each_of(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield _finish(anext(items))
    except StopAsyncIteration:
        return
    finally:
        _finish(items.aclose())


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
        reply: T_co = _plain(_finish(self._receipt.reply(timeout)))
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
        return _finish(self._handle.outcome(timeout))

    def result(self, timeout: Duration | None = None) -> T_co:  # type: ignore[override]
        """Wait for the work's value, and raise `Failed` if it ends without one."""
        return self.outcome(timeout).unwrap()

    def state(self) -> Any:
        return _finish(self._handle.state())

    def abort(self) -> bool:  # type: ignore[override]
        return _finish(self._handle.abort())


class Started(ClientHandle[T_co], Receipt[ClientHandle[T_co]]):
    """The receipt for work that is to be started, and its handle."""

    def __init__(self, started: AsyncStarted[T_co]) -> None:
        ClientHandle.__init__(self, started)
        Receipt.__init__(self, started)


if TYPE_CHECKING:
    # Each turns the type of an async method into that of its synchronous form.
    _Async: TypeAlias = Callable[Concatenate[Any, P], Awaitable[T]]
    _Sync: TypeAlias = Callable[Concatenate[Any, P], T]

    def _waits(method: _Async[P, T]) -> _Sync[P, T]: ...
    def _commands(method: _Async[P, AsyncReceipt[T]]) -> _Sync[P, Receipt[T]]: ...
    def _starts(method: _Async[P, AsyncStarted[T]]) -> _Sync[P, Started[T]]: ...
    def _starts_all(method: _Async[P, list[AsyncStarted[T]]]) -> _Sync[P, list[Started[T]]]: ...
    def _finds(method: _Async[P, AsyncHandle[T] | None]) -> _Sync[P, ClientHandle[T] | None]: ...
    def _reopens(
        method: _Async[P, AsyncReceipt[AsyncHandle[T]]],
    ) -> _Sync[P, Receipt[ClientHandle[T]]]: ...
    def _iterates(
        method: _Sync[P, AsyncGenerator[T, None]],
    ) -> _Sync[P, Generator[T, None, None]]: ...
else:

    def _waits(method):
        @functools.wraps(method)
        def call(self, *args, **kwargs):
            own = [each._handle if isinstance(each, ClientHandle) else each for each in args]
            given = method(self._async, *own, **kwargs)
            return _plain(given if isinstance(given, AsyncGenerator) else _finish(given))

        return call

    _commands = _starts = _starts_all = _finds = _reopens = _iterates = _waits


class Client:
    """What `connect` gives. Threads can share one, and it can be made before a fork.

    A command returns once it is durable, and only its receipt waits for a runner. A read shows
    this client's earlier commands if a runner is up, and queued starts in any case.
    """

    def __init__(self, location: Location, extensions: Iterable[Extension], bounds: Bounds) -> None:
        self.bounds = bounds
        """The sizes past which input is refused."""
        self._async = AsyncClient(Link(location, blocks=True), extensions, bounds, ClientHandle)
        _finish(self._async.__aenter__())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    abort = _commands(AsyncClient.abort)
    answer = _commands(AsyncClient.answer)
    append = _commands(AsyncClient.append)
    backup = _waits(AsyncClient.backup)
    call = _waits(AsyncClient.call)
    close = _waits(AsyncClient.close)
    delete = _commands(AsyncClient.delete)
    erase = _commands(AsyncClient.erase)
    discard = _commands(AsyncClient.discard)
    handle = _finds(AsyncClient.handle)
    hold = _commands(AsyncClient.hold)
    list = _waits(AsyncClient.list)
    live = _waits(AsyncClient.live)
    outcome = _waits(AsyncClient.outcome)
    prune = _commands(AsyncClient.prune)
    questions = _waits(AsyncClient.questions)
    read = _waits(AsyncClient.read)
    record = _waits(AsyncClient.record)
    release = _commands(AsyncClient.release)
    result = _waits(AsyncClient.result)
    retry = _reopens(AsyncClient.retry)
    send = _commands(AsyncClient.send)
    settle = _commands(AsyncClient.settle)
    start = _starts(AsyncClient.start)
    start_all = _starts_all(AsyncClient.start_all)
    submit = _starts(AsyncClient.submit)
    watch = _iterates(AsyncClient.watch)

    if TYPE_CHECKING:  # Overloads don't pass through a function's type.

        @overload
        def request(
            self,
            id: Target,
            signal: Query[T],
            *,
            key: str | None = None,
            start: Work[Any] | None = None,
            metadata: Mapping[str, Any] | None = None,
        ) -> Receipt[T]: ...
        @overload
        def request(
            self,
            id: Target,
            signal: Signal | str,
            fields: Any = None,
            *,
            key: str | None = None,
            start: Work[Any] | None = None,
            metadata: Mapping[str, Any] | None = None,
        ) -> Receipt[Any]: ...
        def request(self, *args: Any, **kwargs: Any) -> Receipt[Any]: ...
    else:
        request = _commands(AsyncClient.request)
