"""Makes each read and write of a session a step."""

import hashlib
import inspect
from typing import Any

import msgspec
from agents import RunContextWrapper, Session

from harness import Context
from harness_ext._frameworks.values import freeze, plain, thaw
from harness_ext.openai_agents._run import AgentRun

Wrapper = RunContextWrapper[Any] | None
_EVERY_ITEM = 2**31 - 1


def _digests(items: list[Any]) -> list[bytes]:
    return [hashlib.sha256(msgspec.json.encode(plain(i), order="sorted")).digest() for i in items]


def _digest(digests: list[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


class DurableSession:
    """A rerun reads the history that the first run read, and adds nothing twice."""

    def __init__(self, session: Session, run: AgentRun) -> None:
        self._session, self._run = session, run
        self.session_settings = getattr(session, "session_settings", None)
        if hasattr(session, "run_compaction"):
            self.run_compaction = self._compact

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return type(self._session)  # The SDK tidies the items of some classes of session.

    @property
    def session_id(self) -> str:
        return self._session.session_id

    async def _ask(self, method: str, wrapper: Wrapper, *args: Any) -> Any:
        call = getattr(self._session, method)
        takes_it = wrapper is not None and "wrapper" in inspect.signature(call).parameters
        return await (call(*args, wrapper=wrapper) if takes_it else call(*args))

    async def _once(self, method: str, wrapper: Wrapper, *args: Any, replay: str = "safe") -> Any:
        async def body(*_: object) -> Any:
            return freeze(await self._ask(method, wrapper, *args))

        key = await self._run.key(method)
        return thaw(await self._run.step(method, key, body, None, {"replay": replay}))

    async def get_items(self, limit: int | None = None, *, wrapper: Wrapper = None) -> list[Any]:
        items: list[Any] | None = None

        async def body(*_: object) -> Any:
            # Only where they are is stored, or each run would store the whole history again.
            nonlocal items
            items = await self._ask("get_items", wrapper, limit)
            return [len(digests := _digests(items)), _digest(digests[-1:]), _digest(digests)]

        count, last, whole = await self._run.step(
            "get_items", await self._run.key("get_items"), body
        )
        if items is not None or not count:
            return items or []
        now: list[Any] = await self._ask("get_items", wrapper, _EVERY_ITEM)
        digests = _digests(now)
        for end in range(len(now), count - 1, -1):
            if _digest([digests[end - 1]]) == last and _digest(digests[end - count : end]) == whole:
                return now[end - count : end]
        if not any(map(self._run.ahead, ("run_compaction", "pop_item"))):  # Its own rewriting.
            self._run.misfit = (
                f"the session {self.session_id!r} no longer has the {count} items that this run "
                "began with, so it would go on from another history: put them back, or abort it"
            )
        return await self._ask("get_items", wrapper, limit)  # type: ignore[no-any-return]

    async def add_items(self, items: list[Any], *, wrapper: Wrapper = None) -> None:
        async def body(step: Context, _: object) -> None:
            if step.restarted:
                newest = await self._ask("get_items", wrapper, len(items))
                if _digests(newest) == _digests(items):
                    return
            await step.flush()  # After a crash, it must be known that this has begun.
            await self._ask("add_items", wrapper, items)

        if items:
            await self._run.step("add_items", await self._run.key("add_items"), body)

    async def pop_item(self, *, wrapper: Wrapper = None) -> Any:
        return await self._once("pop_item", wrapper, replay="unsafe")

    async def clear_session(self, *, wrapper: Wrapper = None) -> None:
        await self._once("clear_session", wrapper)

    async def _compact(self, args: Any = None) -> None:
        await self._once("run_compaction", None, args)
