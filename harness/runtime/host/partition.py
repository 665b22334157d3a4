"""The `Harness` of one partition, as running code and lifespans get it."""

import builtins
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from harness.define.handle import Handle
from harness.define.questions import Question
from harness.define.schedule import Schedule
from harness.journal import Event, browsing
from harness.rules import keys
from harness.runtime.code.handles import current
from harness.runtime.host.harness import Harness
from harness.runtime.host.operations import Target


def _at_home(method: Callable[..., Awaitable[Any]], *, by_name: bool = False) -> Any:
    """An operation, done by the partition that has the work or the schedule which it names."""

    @functools.wraps(method)
    async def routed(self: "PartitionHarness", *given: Any, **options: Any) -> Any:
        target = given[0] if given else options[method.__code__.co_varnames[1]]
        target = target.name if isinstance(target, Schedule) else target
        target = Handle(keys.escape(target), self._host) if by_name else target
        # Whoever opens one partition as paused, to tidy it, opens each in turn.
        if self.paused or await self._elsewhere.away(target) is None:
            return await method(self, *given, **options)
        return await self._ask(method.__name__, *given, **options)

    return routed


class PartitionHarness(Harness):
    """What is about another partition goes through a client, and waits for that one's reply."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._host, self._elsewhere = self._runner.handles, self._runner.elsewhere
        self._elsewhere.abort = self.abort

    @functools.cached_property
    def _client(self) -> Any:
        return self._runner.store.connect(self.bounds)

    async def _put(self, operation: str, *given: Any, **options: Any) -> Any:
        self._life.check_open()
        await self._durable()  # As on one partition, nothing is stored ahead of what came before.
        return await getattr(self._client, operation)(*given, **options)

    async def _ask(self, operation: str, *given: Any, **options: Any) -> Any:
        return await self._reply(await self._put(operation, *given, **options))

    async def _reply(self, receipt: Any) -> Any:
        # No partition takes commands until its lifespans are ready, so they can't wait for replies.
        unheard = self._life.stage == "starting" and isinstance(receipt, Handle)
        with self._elsewhere.asking(code.node if (code := current.get()) else None):
            result = receipt if unheard else await receipt.reply()
        if isinstance(result, Handle):
            return Handle(result.id, self._host, result.definition)
        return result

    send = _at_home(Harness.send)
    request = _at_home(Harness.request)
    discard = _at_home(Harness.discard)
    abort = _at_home(Harness.abort)
    hold = _at_home(Harness.hold)
    release = _at_home(Harness.release)
    answer = _at_home(Harness.answer)
    settle = _at_home(Harness.settle)
    retry = _at_home(Harness.retry)
    delete = _at_home(Harness.delete)
    add_schedule = _at_home(Harness.add_schedule, by_name=True)
    remove_schedule = _at_home(Harness.remove_schedule, by_name=True)
    pause_schedule = _at_home(Harness.pause_schedule, by_name=True)
    resume_schedule = _at_home(Harness.resume_schedule, by_name=True)
    trigger = _at_home(Harness.trigger, by_name=True)
    backfill = _at_home(Harness.backfill, by_name=True)

    async def call(self, work: Any, **options: Any) -> Any:
        return await (await self.start(work, **options)).result()

    async def start(self, work: Any, *, id: str | None = None, **options: Any) -> Handle[Any]:
        chars_max = self.bounds.key_chars_max
        if id is not None and self._elsewhere.partition.has(keys.checked(id, "an id", chars_max)):
            return await super().start(work, id=id, **options)
        return await self._ask("start", work, id=id, **options)  # type: ignore[no-any-return]

    async def start_all(self, works: Any, **options: Any) -> builtins.list[Handle[Any]]:
        return [await self._reply(each) for each in await self._put("start_all", works, **options)]

    async def handle(self, id: str) -> Handle[Any] | None:
        if (away := await self._elsewhere.away(id)) is None:
            return await super().handle(id)
        return Handle(away, self._host) if await self._elsewhere.find(away) else None

    async def prune(self, older_than: Any, **options: Any) -> int:
        if self.paused:
            return await super().prune(older_than, **options)
        return await self._ask("prune", older_than, **options)  # type: ignore[no-any-return]

    async def erase(self, **what: Any) -> int:
        return await self._ask("erase", **what)  # type: ignore[no-any-return]

    def watch(
        self, after: int | None = None, *, stream: str | None = None, until: Target | None = None
    ) -> AsyncGenerator[Event, None]:
        return self._client.watch(after, stream=stream, until=until)  # type: ignore[no-any-return]

    def questions(self) -> builtins.list[Question]:
        return browsing.questions(self.journal.whole())

    def next_due_ms(self) -> int | None:
        # Only a runner that keeps looking hears of an end in another partition.
        return self.now_ms() if self._elsewhere.followed else super().next_due_ms()
