"""The client for code with no event loop: the methods of `AsyncClient`, with no `await`."""

from collections.abc import Iterable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Self,
    TypeVar,
    overload,
)

from harness.client import forms
from harness.client.asynchronous import AsyncClient
from harness.client.forms import ClientHandle, Receipt
from harness.client.link import Link
from harness.client.packing import Target
from harness.define.extension import Extension
from harness.define.policies import Bounds
from harness.define.signals import Query, Signal
from harness.define.tool import Work
from harness.journal import Location

if TYPE_CHECKING:
    from harness.agent import Agent
    from harness.client.conversations import ClientConversation

T = TypeVar("T")


def connect(
    location: Location,
    *extensions: Extension,
    bounds: Bounds = Bounds(),  # noqa: B008
) -> "Client":
    """A plain synchronous client of a journal. The journal's runner may start later.

    It runs none of the `extensions`, and reads results and tasks' fields as their types.
    """
    return Client(location, extensions, bounds)


class Client:
    """What `connect` gives. Threads can share one, and it can be made before a fork.

    A command returns once it is durable, and only its receipt waits for a runner. A read shows
    this client's earlier commands if a runner is up, and queued starts in any case.
    """

    def __init__(self, location: Location, extensions: Iterable[Extension], bounds: Bounds) -> None:
        self.bounds = bounds
        """The sizes past which input is refused."""
        self._async = AsyncClient(Link(location, blocks=True), extensions, bounds, ClientHandle)
        forms.finish(self._async.__aenter__())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def conversation(self, id: str, agent: "Agent[T] | str") -> "ClientConversation[T]":
        """The conversation with this id, new or not. `agent` answers what is submitted to it."""
        from harness.client.conversations import ClientConversation

        return ClientConversation(self._async.conversation(id, agent))

    abort = forms.commands(AsyncClient.abort)
    add_schedule = forms.commands(AsyncClient.add_schedule)
    answer = forms.commands(AsyncClient.answer)
    append = forms.commands(AsyncClient.append)
    backfill = forms.commands(AsyncClient.backfill)
    backup = forms.waits(AsyncClient.backup)
    call = forms.waits(AsyncClient.call)
    close = forms.waits(AsyncClient.close)
    delete = forms.commands(AsyncClient.delete)
    discard = forms.commands(AsyncClient.discard)
    erase = forms.commands(AsyncClient.erase)
    handle = forms.finds(AsyncClient.handle)
    hold = forms.commands(AsyncClient.hold)
    list = forms.waits(AsyncClient.list)
    live = forms.waits(AsyncClient.live)
    outcome = forms.waits(AsyncClient.outcome)
    pause_schedule = forms.commands(AsyncClient.pause_schedule)
    prune = forms.commands(AsyncClient.prune)
    questions = forms.waits(AsyncClient.questions)
    read = forms.waits(AsyncClient.read)
    record = forms.waits(AsyncClient.record)
    release = forms.commands(AsyncClient.release)
    remove_schedule = forms.commands(AsyncClient.remove_schedule)
    result = forms.waits(AsyncClient.result)
    resume_schedule = forms.commands(AsyncClient.resume_schedule)
    retry = forms.reopens(AsyncClient.retry)
    schedules = forms.waits(AsyncClient.schedules)
    send = forms.commands(AsyncClient.send)
    settle = forms.commands(AsyncClient.settle)
    start = forms.starts(AsyncClient.start)
    start_all = forms.starts_all(AsyncClient.start_all)
    submit = forms.starts(AsyncClient.submit)
    trigger = forms.reopens(AsyncClient.trigger)
    watch = forms.iterates(AsyncClient.watch)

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
        request = forms.commands(AsyncClient.request)
