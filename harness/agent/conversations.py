"""What a host does with a conversation."""

import uuid
from collections.abc import AsyncGenerator, Awaitable, Iterable, Mapping
from contextlib import aclosing
from typing import Any, Generic, Literal, TypeVar, overload

import attrs
from msgspec import UNSET, UnsetType

from harness.agent import deleting, importing
from harness.agent.agent import Agent, Prompt
from harness.agent.budget import Budget
from harness.agent.entries import (
    INDEX,
    Added,
    Delta,
    Forked,
    Item,
    Offer,
    Settings,
    Why,
    item_of,
    stream_of,
)
from harness.agent.log import Log, fetch_stream, logs_of
from harness.agent.model import Message
from harness.agent.offer import withdraw_calls
from harness.agent.questions import ChatQuestion, open_questions
from harness.agent.run import WhenBusy, ended_of
from harness.agent.state import entry_of, value_of, wait_for_holder
from harness.agent.submitting import check_conversation_id, describe_submission
from harness.agent.toolbox import Toolbox, agent_of, names_of
from harness.agent.transcript import (
    Transcript,
    read_conversation,
    submissions_among,
    unfinished_runs,
)
from harness.define.errors import BadValue, DefinitionError, KeyConflict
from harness.define.handle import Handle
from harness.extend import current_context
from harness.journal.wanted import ALL
from harness.rules import keys
from harness.runtime.host.harness import Harness

T = TypeVar("T")
S = TypeVar("S")


@attrs.frozen
class Answer(Generic[T]):
    """How a submission ended. One that is `done` has a `reason` if it used up a budget."""

    status: Literal["done", "unanswered"]
    value: T | None
    reason: Why | None
    message: str


class Submission(Generic[T]):
    """One input and the run that answers it. `id` is the run's."""

    def __init__(self, h: Harness, handle: Handle[T]) -> None:
        self._h, self.handle, self.id = h, handle, handle.id

    @property
    def held(self) -> bool:
        """Whether it waits for `release` or `abort`, after a restart."""
        record = self._h.journal.record(self.handle.id)
        return record is not None and record.held and not record.stopping

    async def wait(self) -> Answer[T]:
        """Wait for it to end, with or without an answer."""
        outcome = await self.handle.outcome()
        ended = ended_of(outcome)
        return Answer(ended.status, outcome.value, ended.reason, ended.message)

    async def result(self) -> T:
        """Wait for the answer, and raise `Failed` if there is none."""
        return await self.handle.result()

    async def release(self) -> bool:
        """Let a held submission take its turn. False if it wasn't held."""
        return await self._h.release(self.handle)

    async def abort(self) -> bool:
        """Stop its run, or withdraw it if it is waiting. False if it had ended."""
        return await self.handle.abort()


class Conversation(Generic[T]):
    """What `conversation` gives. It holds no state, so there can be many for one id."""

    def __init__(self, h: Harness, id: str, agent: Agent[T]) -> None:
        self._h, self.id, self.agent = h, id, agent

    async def ask(
        self,
        prompt: Prompt,
        *,
        id: str | None = None,
        when_busy: WhenBusy = "queue",
        metadata: Mapping[str, Any] | None = None,
    ) -> T:
        """Submit input and wait for the answer. Raises `Failed` if there is none."""
        work, id = describe_submission(self.id, self.agent, prompt, when_busy=when_busy, id=id)
        return await self._h.call(work, id=id, metadata=metadata)

    async def submit(
        self,
        prompt: Prompt,
        *,
        id: str | None = None,
        when_busy: WhenBusy = "queue",
        metadata: Mapping[str, Any] | None = None,
    ) -> Submission[T]:
        """Store input. The same `id` again gives the same submission."""
        work, id = describe_submission(self.id, self.agent, prompt, when_busy=when_busy, id=id)
        handle = await self._h.start(work, id=id, metadata=metadata)
        return Submission(self._h, handle)

    async def submissions(self) -> list[Submission[T]]:
        """Those that haven't ended, oldest first."""
        runs = await self._h.read(lambda journal: [*unfinished_runs(journal, self.id)])
        handles = [await self._h.handle(id) for id in submissions_among(runs, self.id)]
        return [Submission(self._h, handle) for handle in handles if handle]

    def questions(self) -> list[ChatQuestion]:
        """Its open questions and approvals, and its subagents', oldest first."""
        return open_questions(self._h, self.id)

    async def delete(self) -> None:
        """Abort its work, and erase its entries, its runs and all that they started."""
        await deleting.delete(self._h, self.id)

    async def abort(self) -> int:
        """Abort every unfinished submission, wait for them to end, and say how many there were."""
        submissions = await self.submissions()
        for submission in reversed(submissions):  # Or the next in the queue would begin.
            await submission.abort()
        for submission in submissions:
            await submission.wait()
        return len(submissions)

    async def add(self, *messages: str | Message, id: str | None = None) -> None:
        """Add history or notes without a turn. The model sees them from its next request on.

        Text is a note. The same `id` again adds nothing.
        """
        h, log = self._h, await self._log()
        added = Added(uuid.uuid4().hex if id is None else id, importing.checked(messages))
        keys.checked(added.id, "the id of added messages", h.bounds.key_chars_max)
        if log.began is None and not log.added:
            await h.append(INDEX, self.id)
        if added.id not in log.added:
            await log.add_from_host(h, added)

    async def compact(self, keep: int = 0, *, metadata: Mapping[str, Any] | None = None) -> None:
        """In its turn, have the model sum up all but the last `keep` messages."""
        await self._h.call(self.agent.chore(self.id, "compact", keep), metadata=metadata)

    async def reset(self) -> None:
        """In its turn, make the model start afresh. The transcript, state and spend are kept."""
        await self._h.call(self.agent.chore(self.id, "reset"))

    async def configure(
        self,
        *,
        agent: Agent[Any] | str | UnsetType | None = UNSET,
        instructions: str | UnsetType | None = UNSET,
        tools: Iterable[Any] | UnsetType | None = UNSET,
        budget: Budget | UnsetType | None = UNSET,
    ) -> None:
        """Override what the agent's code says, from the next request on. None clears an override.

        `agent` hands the conversation to that agent, with its model, instructions and tools.
        """
        h, given = self._h, dict[str, Any]()
        if agent is not UNSET:
            if agent is not None:
                agent = _installed_agent(h, agent)
                agent.check_budget((await self._log()).budget if budget is UNSET else budget)
            given = {"agent": agent and agent.name, "instructions": None, "tools": None}
        if instructions is not UNSET:
            if not isinstance(instructions, str | None):
                raise DefinitionError("`instructions` are stored, so give a function to `Agent`")
            given["instructions"] = instructions
        if tools is not UNSET:
            given["tools"] = None if tools is None else self._installed(tools)
        if budget is not UNSET:
            self.agent.check_budget(budget)
            given["budget"] = budget
        cleared: Any = tuple(name for name, value in given.items() if value is None)
        await (log := await self._log()).add_from_host(h, Settings(**given, cleared=cleared))
        if "tools" in given:
            await withdraw_calls(h, log, reruns=False)

    def _installed(self, tools: Iterable[Any]) -> tuple[str, ...]:
        names, definitions = names_of(tools, self.id), self._h.registry.definitions
        toolbox = Toolbox(names, definitions, None, handoffs=True)
        if missing := ", ".join(toolbox.missing):
            raise DefinitionError(
                f"{self.id} can't be given {missing}, which isn't installed.{toolbox.guesses()}"
            )
        return names_of([toolbox.definitions.get(name, name) for name in names], self.id)

    async def set_budget(self, budget: Budget | None) -> None:
        """Replace the caps, or lift them with None. What has been spent still counts."""
        await self.configure(budget=Budget() if budget is None else budget)

    def state(self, cls: type[S]) -> S:
        """A copy of the conversation's state of this class."""
        (states := logs_of(self._h).load(self._h, self.id).states).catch_up(self._h.journal)
        return value_of(states.values, cls)

    async def set_state(self, value: object) -> None:
        """Replace the state of this value's class, once no call is changing the state."""
        h, log = self._h, await self._log()
        entry = entry_of(h, value)
        await wait_for_holder(h, log)
        log.states.expect_changes(h.journal)
        await h.append(log.stream, entry)

    async def _log(self) -> Log:
        return await logs_of(self._h).fetch(self._h, self.id)

    async def fork(self, id: str, *, at: int | None = None) -> "Conversation[T]":
        """A new conversation that shares this one's history up to the cursor `at`, or all of it."""
        check_conversation_id(id)
        pair = keys.escape(id), [keys.escape(self.id)]
        self._h.journal.partition.check_together(*pair, "be a fork of", "call it `KEY#...`")
        h, fork = self._h, await _find(self._h, id, self.agent)
        await fetch_stream(h, stream_of(self.id), 1)
        await fetch_stream(h, stream_of(id), ALL)
        if first := h.journal.events(0, 1, stream=stream_of(id)):
            entry = item_of(first[0]).entry
            if (
                not isinstance(entry, Forked)
                or entry.source != self.id
                or at not in (None, entry.at)
            ):
                raise KeyConflict(f"the conversation {id} exists: fork to another id")
            return fork
        last = max((event.seq for event in h.journal.latest(stream=stream_of(self.id))), default=0)
        if id == self.id or not (at is None or 0 <= at <= last):
            raise BadValue(f"a fork needs a new id, and a cursor of {self.id} up to {last}")
        await h.append(INDEX, id)  # First, so that `delete` can find every fork.
        await h.append(stream_of(id), Forked(self.id, last if at is None else at))
        logs_of(h).loaded.pop(id, None)
        return fork

    def read(self) -> Transcript:
        """All that is stored: entries with their cursors, the open reply, and the spend."""
        return read_conversation(self._h.journal, self.id) or Transcript(self.id)

    def transcript(self) -> list[Message]:
        """Every stored message."""
        return self.read().messages

    def watch(self, after: int | None = None) -> AsyncGenerator[Item, None]:
        """Entries as they are committed, after a cursor or from now, until the harness closes."""
        events = self._h.watch(after, stream=stream_of(self.id))

        async def items() -> AsyncGenerator[Item, None]:
            async with aclosing(events):
                async for event in events:
                    if isinstance(entry := (item := item_of(event)).entry, Delta):
                        log = await self._log()  # Kept, so that it is read only once.
                        if entry.request in log.retracted:
                            continue
                    # Watchers are often browsers, which have no business with the instructions.
                    if not isinstance(entry, Offer):
                        yield item

        return items()


@overload
def conversation(h: Harness, id: str, agent: Agent[T]) -> Awaitable[Conversation[T]]: ...
@overload
def conversation(h: Harness, id: str, agent: str) -> Awaitable[Conversation[Any]]: ...
def conversation(h: Harness, id: str, agent: Agent[T] | str) -> Awaitable[Conversation[T]]:
    """The conversation with this id, new or not. `agent` answers what is submitted through it."""
    return h.apply(_find, id, agent)


async def _find(h: Harness, id: str, agent: Agent[T] | str) -> Conversation[T]:
    keys.checked(id, "a conversation's id", h.bounds.key_chars_max)
    keys.check_stream(stream_of(id), h.bounds.key_chars_max)
    check_conversation_id(id)
    agent = _installed_agent(h, agent)
    remedy = "use a client's `conversation`, or do this in work with an id `KEY#...`"
    if ctx := current_context():
        h.journal.partition.check_together(ctx.id, [keys.escape(id)], "open", remedy)
    elif not h.journal.partition.has(keys.escape(id)):
        raise DefinitionError(f"{id} is in another partition: use a client's `conversation`")
    return Conversation(h, id, agent)


def _installed_agent(h: Harness, agent: Agent[T] | str) -> Agent[T]:
    name = agent if isinstance(agent, str) else getattr(agent, "name", "")
    installed: Agent[T] | None = agent_of(h.registry.definitions.get(name))
    if installed is None:
        raise DefinitionError(f"{agent!r} isn't installed: `ext.add` it, and open the extension")
    return installed if isinstance(agent, str) else agent
