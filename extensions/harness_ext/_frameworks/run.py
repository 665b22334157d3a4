"""One run of a framework's agent, whose requests and calls are steps of the running code."""

import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from datetime import UTC, datetime
from typing import Any, cast

import anyio
import msgspec

from harness import Context, DefinitionError, Failed, HarnessError, KeyConflict, Outcome
from harness.agent import Budget, Ended, Message, Model, ToolCall, ToolResult, result_of
from harness.extend import Duration, Keys, Record, StepOptions, current_context
from harness_ext._frameworks.changes import CHANGES, REFUSAL, Watch
from harness_ext._frameworks.edits import replay
from harness_ext._frameworks.errors import freeze_error, thaw_error
from harness_ext._frameworks.inputs import Given
from harness_ext._frameworks.ledger import Exchange, Ledger, describe, text
from harness_ext._frameworks.places import REWORDED, Places

REQUEST = "model_request"
Body = Callable[[Context, dict[str, Any]], Awaitable[Any]]
_RAISED = "@raised"
_NOTES = CHANGES, REFUSAL, _RAISED
_TOLD_CHARS_MAX = 10_000
_KEY_CHARS_MAX = 100
_UNFIT_FOR_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_above = ContextVar["Run | None"]("the run whose step this is", default=None)


class Options(StepOptions, total=False):
    """The options of `ctx.step`, for a tool's calls or a model's requests."""

    timeout: Duration | None


class ToolTimeout(HarnessError):
    """The framework's own timer cut an unsafe call off, which leaves it in doubt."""


def is_unsafe(options: Mapping[str, Any]) -> bool:
    """Whether a tool with these options is."""
    return bool(options.get("replay", "unsafe") == "unsafe")


def settles(options: Mapping[str, Any]) -> bool:
    """Whether a call with these options may get its result from `reconcile` or from a person."""
    return bool(options.get("reconcile")) or options.get("on_doubt") == "hold"


def storing(options: Mapping[str, Any], store: Callable[[Any], Any]) -> Mapping[str, Any]:
    """These options, with a `reconcile` whose result goes through `store`, as its tool's does."""
    find: Any = options.get("reconcile")
    if not any(map(inspect.iscoroutinefunction, (find, type(find).__call__))):
        return options

    async def reconcile(ctx: Context, call: Any) -> Any:
        return store(await find(ctx, call))

    return {**options, "reconcile": reconcile}


def _name_of(parts: Sequence[object]) -> str:
    name = ".".join([str(part) for part in parts if part is not None])
    if len(name) > _KEY_CHARS_MAX:
        return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return name


class Owner:
    """What the runs in one attempt of a phase or a tool share."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self.keys, self.places = ctx, Keys(ctx), Places(ctx)
        above = _above.get()
        self.ledger: Ledger = Ledger(ctx, above.owner.ledger if above else None)
        self.runs: dict[object, Any] = {}  # For an adapter to find its own by.

    @classmethod
    def current(cls) -> "Owner | None":
        """That of the running code, if a harness is running it."""
        if (ctx := current_context()) is None:
            return None
        if not Keys(ctx).on_loop:
            raise DefinitionError(
                f"{ctx.name} runs an agent in a thread, as `run_sync` does in a plain `def`, where "
                "its work can't be stored: make it `async def`, and `await` the agent's `run`"
            )
        owner: Owner | None = ctx.scratch.get(cls)
        if owner is None or owner.ctx is not ctx:
            owner = ctx.scratch[cls] = cls(ctx)
        return owner


class Run:
    """A run is `in_order` if the code's own task makes it, and is otherwise concurrent."""

    def __init__(
        self, owner: Owner, agent: str, budget: Budget | None, given: Given, in_order: bool
    ) -> None:
        self.owner, self.ctx, self.agent = owner, owner.ctx, agent
        self._budget, self._place = budget, owner.places.claim(agent, given, in_order=in_order)
        self._stem, self._beginning = "", anyio.Lock(fast_acquire=True)
        self._uses: Counter[str] = Counter()
        self._calls: dict[str, tuple[str, str | None]] = {}  # Each one's step, and its error.
        self.awaited: dict[str, tuple[int, str]] = {}  # The turns and names of stored calls, by id.
        self.misfit: str | None = None  # Why it may replay, but make no new request or call.
        self._unanswered = self._has_run_a_step = False
        self.tokens = 0  # Of the last request and its reply.

    async def key(self, *parts: object) -> str:
        """The key of the next operation that these parts describe."""
        if not self._stem:
            await self._begin()
        self._uses[name := _name_of(parts)] += 1
        return f"{self._stem}.{name}.{self._uses[name]}"

    def ahead(self, *parts: object) -> Record | None:
        """What an earlier run of the code stored under the key that these parts would get next."""
        name = _name_of(parts)
        return self.owner.keys.record(f"{self._stem}.{name}.{self._uses[name] + 1}")

    def began(self) -> datetime | None:
        """When the run first began, if it has."""
        record = self.owner.keys.record(self._stem) if self._stem else None
        return datetime.fromtimestamp(record.created_ms / 1000, UTC) if record else None

    async def _begin(self) -> None:
        owner, (key, label, is_reworded) = self.owner, self._place
        async with self._beginning:
            if self._stem:
                return
            key = key or await owner.places.new_key(self.agent)
            if self._budget is not None:
                owner.ledger.cap(self._budget)
            if owner.keys.record(key) is None:
                owner.ledger.begin(self.agent)  # In the memo's commit, and so only once.
            await self.ctx.memo(key, label)
            if is_reworded and owner.keys.record(key + ".end.1") is None:
                await self.ctx.memo(key + REWORDED, True)  # Its steps may now be of both prompts.
            self._stem = key

    async def end(self) -> None:
        """Tell watchers that the run is done."""
        if self.owner.keys.record(key := await self.key("end")) is None:
            self.ctx.append(self.owner.ledger.stream, Ended("done"), at_once=True)
        await self.ctx.memo(key, "done")

    def fail(self, error: Exception) -> None:
        """Tell watchers of its error. This takes no key, since a retry may get further."""
        ledger, mine = self.owner.ledger, self.owner.keys.id(self._stem + ".")
        left_open = self._stem and (ledger.last_writer or "").startswith(mine)
        if (self._has_run_a_step or left_open) and not isinstance(error, KeyConflict):
            with suppress(HarnessError):  # The code is being stopped.
                ended = Ended("unanswered", "error", describe(error))
                self.ctx.append(ledger.stream, ended, at_once=True)

    async def step(
        self,
        name: str,
        key: str,
        body: Body,
        args: dict[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        deps: Any = None,
    ) -> Any:
        """Make a safe step, which in a rerun too changes `deps` and raises as its body did."""
        callers, raised, written = copy_context(), list[Exception](), list[dict[str, Any]]()
        name = _UNFIT_FOR_A_NAME.sub("_", name)[:64]
        terms: dict[str, Any] = {"replay": "safe", **(options or {}), "key": key, "result": Any}
        watch = Watch(deps, self.owner.keys.id(key), settles=settles(terms))

        async def run(**given: Any) -> Any:
            step, self._has_run_a_step = cast(Context, current_context()), True
            for variable, value in callers.items():  # Frameworks keep overrides and spans there.
                if value is not self.ctx:
                    variable.set(value)
            _above.set(self)
            notes: dict[str, Any] = {}
            try:
                return await body(step, given)
            except Exception as error:
                if not isinstance(error, Failed | ToolTimeout):
                    raised.append(error)
                    notes[_RAISED] = freeze_error(error)
                raise
            finally:
                written.append(notes | watch.notes(name))
                own, stale = self._details(key)
                if written[-1] or stale:
                    await step.details(own | written[-1] or None)

        try:
            with watch.under_way():
                result = await self._step(name, run, args, terms)
        except Failed as failed:
            notes = await self._restore(key, deps, written)
            if failed.code == "error" and _RAISED in notes:
                error = raised[-1] if raised else thaw_error(notes[_RAISED])
                raise error  # noqa: B904  It keeps its cause, and `failed` is its context.
            raise
        if deps is not None:
            await self._restore(key, deps, written)
        return result

    async def _step(
        self, name: str, run: Callable[..., Any], args: dict[str, Any] | None, terms: dict[str, Any]
    ) -> Any:
        try:
            return await self.ctx.step(name, run, args=args, by_model=bool(args), **terms)
        except KeyConflict:
            if not args or (stored := self.owner.keys.record(terms["key"])) is None:
                raise
            # Today's code fills the arguments in otherwise. It is still the same call.
            return await self.ctx.step(name, run, args=msgspec.json.decode(stored.input), **terms)

    def _details(self, key: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a step has reported itself, and the notes that are stored beside that."""
        record = self.owner.keys.record(key)
        own = msgspec.json.decode(record.details) if record else None
        if not isinstance(own, dict):
            return {} if own is None else {"details": own}, {}
        notes = {name: own.pop(name) for name in _NOTES if name in own}
        return own, notes

    async def _restore(self, key: str, deps: Any, written: list[dict[str, Any]]) -> dict[str, Any]:
        """The notes of a step that has ended. Unless it has just run, make its changes."""
        id, (_, notes) = self.owner.keys.id(key), self._details(key)
        latest = written[-1] if written else notes
        if REFUSAL in latest:
            await self._refuse(key + ".refusal", latest[REFUSAL])
        if CHANGES in latest and CHANGES not in notes:
            raise DefinitionError(
                f"a hook replaced the `details` of {id}, which held its changes to `deps` (or "
                "`context`): add to `outcome.details` instead"
            )
        if CHANGES in notes and not written:
            try:
                replay(deps, notes[CHANGES])
            except (LookupError, AttributeError, TypeError) as error:
                raise self.owner.keys.misfit(
                    f"the changes that {id} made don't fit today's `deps` (or `context`): restore "
                    f"its fields and classes ({describe(error)})"
                ) from error
        return notes

    async def _refuse(self, key: str, why: str) -> None:
        """Fail in a step of its own, which a retry reopens. The call before it stays made."""
        stored = self.owner.keys.record(key)
        is_retried = stored is not None and stored.redo is not None

        async def refuse() -> None:
            if not is_retried:
                raise DefinitionError(why)

        try:
            await self.ctx.step("refuse_change", refuse, key=key, replay="safe", read_only=True)
        except Failed as failed:
            raise DefinitionError(
                f"{why}. A retry goes on from the stored result, without that change"
            ) from failed

    def expect(self, turn: int, calls: Mapping[str, str]) -> None:
        """Note which calls of a reply, given as names by their ids, were made or asked about."""
        for id, name in calls.items():
            stored = filter(None, [self.ahead(turn, id, each) for each in (name, "approve", "ask")])
            if any(each.redo is None or each.effect != "none" for each in stored):
                self.awaited[id] = turn, name

    def check_reached(self, turn: int) -> None:
        """Block the work if the model is about to be told that such a call was never made."""
        for earlier, name in self.awaited.values():
            if earlier < turn:
                raise self.gone(name)

    def gone(self, name: str) -> KeyConflict:
        """The error that blocks the work when a stored reply calls what is no longer there."""
        return self.owner.keys.misfit(
            f"a stored reply in {self.owner.keys.id(self._stem)} calls {name}, and the agent "
            f"{self.agent!r} no longer offers {name} there: restore that tool or handoff, under "
            "that name"
        )

    def _check_fit(self, key: str) -> None:
        if self.misfit is not None:
            stored = self.owner.keys.record(key)
            if stored is None or stored.ending is None or stored.redo is not None:
                raise self.owner.keys.misfit(self.misfit)

    def check_ended(self, call: Record) -> None:
        """Block the work if a stored call, whose arguments its tool now refuses, has yet to run."""
        if call.ending is None or call.redo is not None:
            raise self.owner.keys.misfit(
                f"{call.id} is unfinished, and its arguments no longer fit {call.name}: restore "
                "its parameters, and give new ones a default"
            )

    async def request(
        self,
        key: str,
        model: Model,
        news: Callable[[], Sequence[Message]],
        messages: int,
        send: Callable[[Exchange], Awaitable[Any]],
        options: Options | None,
        deps: Any = None,
    ) -> Any:
        """Make a request. `news` gives its new messages, and `send` closes the exchange."""
        self._check_fit(key)
        repeated, self._unanswered = self._unanswered, True

        async def body(step: Context, _: object) -> Any:
            exchange = Exchange(self.owner.ledger, step, self.agent, model)
            exchange.open(() if repeated else news(), messages, self.tokens)
            try:
                return await send(exchange)
            except BaseException as error:
                exchange.fail(error if isinstance(error, Exception) else None)
                raise

        reply = await self.step(REQUEST, key, body, None, options, deps=deps)
        self._unanswered = False
        return reply

    async def call(
        self,
        name: str,
        id: str,
        key: str,
        body: Body,
        args: dict[str, Any],
        options: Mapping[str, Any],
        deps: Any,
    ) -> tuple[Any, str | None]:
        """Call a tool, as unsafe by default. Gives its result, or else what to tell the model."""
        self._check_fit(key)
        self.awaited.pop(id, None)
        self._calls[id] = self.owner.keys.id(key), None
        options = {"replay": "unsafe", **options}
        try:
            return await self.step(name, key, body, args, options, deps=deps), None
        except Failed as failed:
            return None, self.failure(id, name, failed.outcome)

    def failure(self, id: str, name: str, outcome: Outcome[Any]) -> str:
        """Note that a call has failed, and give what Harness's own agents would tell the model."""
        self._calls[id] = self._calls[id][0], outcome.code
        return result_of(ToolCall(id, name), outcome, _TOLD_CHARS_MAX).text

    def result(self, id: str, name: str, words: str, *, failed: bool = False) -> ToolResult:
        """What the model is told of a call, as the transcript has it."""
        task, error = self._calls.pop(id, (None, None))
        return ToolResult(text(words), id, name, error or ("error" if failed else None), task)
