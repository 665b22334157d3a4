"""Keeps the event loop from waiting for a store that is across a network.

The runner's decisions read without waiting. So whoever is about to set one off first has the store
fetch, on a thread, what it will read. A read that nobody foresaw is still right, and only blocks.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

from harness.define.errors import JournalError
from harness.journal import Store, Wanted
from harness.runtime.io.loop import Flag, Job, Loop, protected

T = TypeVar("T")


class _Fetch(Job):
    """All that is wanted while one fetch is under way goes into the next."""

    def __init__(self, reads: "Reads", done: Flag) -> None:
        super().__init__()
        self.reads, self.done, self.wanted = reads, done, Wanted()
        self.queries: list[Callable[[], object]] = []
        self.then: list[Callable[[], object]] = []
        self.error: JournalError | None = None

    async def run(self) -> None:
        await self.reads.carry_out(self)


@protected
class Reads:
    """Unless the store is `remote`, nothing here waits, and there is no need to call it."""

    def __init__(self, store: Store, loop: Loop) -> None:
        self._store, self._loop = store, loop
        self.remote = store.remote
        self._under_way: _Fetch | None = None
        self._next: _Fetch | None = None

    def pending(self) -> Flag | None:
        """A flag for the end of the last fetch, if there is any."""
        return last.done if (last := self._next or self._under_way) else None

    async def run(self, query: Callable[[], T]) -> T:
        """What a function gives that only reads the store."""
        return await self._loop.in_thread(query) if self.remote else query()

    async def fetch(self, wanted: Wanted) -> None:
        """Wait until these reads won't block."""
        if self._store.lacks(wanted):
            await (fetch := self._join(wanted)).done.wait()
            if fetch.error is not None:
                raise fetch.error

    def put_off(self, wanted: Wanted, then: Callable[[], object]) -> bool:
        """False if these reads won't block. Otherwise, `then` is called once they won't."""
        if lacking := self._store.lacks(wanted):
            self._join(wanted).then.append(then)
        return lacking

    def run_then(self, query: Callable[[], T], then: Callable[[T], object]) -> None:
        """As `run`, for one who can't wait."""
        if not self.remote:
            then(query())
            return
        fetch, answer = self._join(Wanted()), list[T]()
        fetch.queries.append(lambda: answer.append(query()))
        fetch.then.append(lambda: then(answer[0]))

    def _join(self, wanted: Wanted) -> _Fetch:
        if (fetch := self._next) is None:
            fetch = self._next = _Fetch(self, self._loop.flag())
            if self._under_way is None:
                self._loop.submit(fetch)
        fetch.wanted.add(wanted)
        return fetch

    async def carry_out(self, fetch: _Fetch) -> None:
        """Be the job of the next fetch."""
        self._under_way, self._next = fetch, None
        try:
            if not fetch.is_cancelled:
                queries = *fetch.queries, lambda: self._store.fetch(fetch.wanted)
                await self._loop.in_thread(lambda: _call_each(queries))
                _call_each(fetch.then)
        except JournalError as error:
            fetch.error = error
            if fetch.then:  # The work that was put off would never go on.
                raise
        finally:
            self._under_way = None
            self._loop.wake(fetch.done)
            if self._next is not None:
                self._loop.submit(self._next)


def _call_each(functions: Iterable[Callable[[], object]]) -> None:
    for function in functions:
        function()
