"""What a client does with a conversation."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from harness.agent import importing
from harness.agent.agent import Agent, Prompt
from harness.agent.budget import Budget
from harness.agent.changing import Change, Fork
from harness.agent.entries import (
    Added,
    Delta,
    Item,
    Offer,
    Retracted,
    Settings,
    State,
    item_of,
    stream_of,
)
from harness.agent.model import Message
from harness.agent.questions import ChatQuestion, tied_to_conversations
from harness.agent.run import WhenBusy
from harness.agent.state import value_of
from harness.agent.submitting import check_conversation_id
from harness.agent.toolbox import names_of
from harness.agent.transcript import (
    Transcript,
    read_conversation,
    submissions_among,
    unfinished_runs,
)
from harness.client import forms
from harness.client.packing import new_uid
from harness.client.receipts import AsyncHandle, AsyncStarted
from harness.define.errors import DefinitionError
from harness.define.tool import Call
from harness.journal import Event, Reader, browsing
from harness.rules import commands, keys

if TYPE_CHECKING:
    from harness.client.asynchronous import AsyncClient

T = TypeVar("T")
S = TypeVar("S")


class AsyncConversation(Generic[T]):
    """What an async client's `conversation` gives. Its methods are those of `Conversation`."""

    def __init__(self, client: "AsyncClient", id: str, agent: Agent[T] | str) -> None:
        check_conversation_id(id)
        keys.checked(id, "a conversation's id", client.bounds.key_chars_max)
        keys.check_stream(stream_of(id), client.bounds.key_chars_max)
        self._client, self.id, self.agent = client, id, agent

    async def ask(
        self,
        prompt: Prompt,
        *,
        id: str | None = None,
        when_busy: WhenBusy = "queue",
        metadata: Mapping[str, Any] | None = None,
    ) -> T:
        """Submit input and wait for the answer. Raises `Failed` if there is none."""
        started = await self.submit(prompt, id=id, when_busy=when_busy, metadata=metadata)
        return await started.result()

    async def submit(
        self,
        prompt: Prompt,
        *,
        id: str | None = None,
        when_busy: WhenBusy = "queue",
        metadata: Mapping[str, Any] | None = None,
    ) -> AsyncStarted[T]:
        """Store input. The same `id` again gives the same submission."""
        return await self._client.submit(
            self.id, self.agent, prompt, id=id, when_busy=when_busy, metadata=metadata
        )

    async def submissions(self) -> list[AsyncHandle[T]]:
        """Those that haven't ended, oldest first."""
        await self._client._link.catch_up()
        coming = await self._client._remote.coming(lambda record: True, self.id)
        runs = await self._client.read(lambda reader: unfinished_runs(reader, self.id)) or []
        ids = submissions_among([*runs, *(each.record for each in coming)], self.id)
        return [handle for id in ids if (handle := await self._client.handle(id))]

    async def abort(self) -> int:
        """Abort every unfinished submission, wait for them to end, and say how many there were."""
        submissions = await self.submissions()
        for submission in reversed(submissions):  # Or the next in the queue would begin.
            await self._client.abort(submission)
        for submission in submissions:
            await submission.outcome()
        return len(submissions)

    async def add(self, *messages: str | Message, id: str | None = None) -> None:
        """Add history or notes without a turn. The same `id` again adds nothing."""
        id = new_uid() if id is None else self._client._pack.text(id, "the id of added messages")
        await self._change(Added(id, importing.checked(messages)))

    async def compact(self, keep: int = 0, *, metadata: Mapping[str, Any] | None = None) -> None:
        """In its turn, have the model sum up all but the last `keep` messages."""
        await self._client.call(self._chore("compact", keep), metadata=metadata)

    async def reset(self) -> None:
        """In its turn, make the model start afresh. The transcript, state and spend are kept."""
        await self._client.call(self._chore("reset", 0))

    def _chore(self, action: str, keep: int) -> Any:
        if isinstance(self.agent, str):
            fields = {"prompt": None, "conversation": self.id, "action": action, "keep": keep}
            return Call(self.agent, fields)
        return self.agent.chore(self.id, action, keep)

    async def configure(
        self,
        *,
        agent: Agent[Any] | str | UnsetType | None = UNSET,
        instructions: str | UnsetType | None = UNSET,
        tools: Iterable[Any] | UnsetType | None = UNSET,
        budget: Budget | UnsetType | None = UNSET,
    ) -> None:
        """Override what the agent's code says, from the next request on. None clears it."""
        if not isinstance(instructions, str | UnsetType | None):
            raise DefinitionError("`instructions` are stored, so give a function to `Agent`")
        given: dict[str, Any] = {
            "agent": agent.name if isinstance(agent, Agent) else agent,
            "instructions": instructions,
            "tools": tools if tools is None or tools is UNSET else names_of(tools, self.id),
            "budget": budget,
        }
        given = {name: value for name, value in given.items() if value is not UNSET}
        cleared: Any = tuple(name for name, value in given.items() if value is None)
        await self._change(Settings(**given, cleared=cleared))

    async def set_budget(self, budget: Budget | None) -> None:
        """Replace the caps, or lift them with None. What has been spent still counts."""
        await self.configure(budget=Budget() if budget is None else budget)

    async def set_state(self, value: object) -> None:
        """Replace the state of this value's class, once no call is changing the state."""
        data = msgspec.json.decode(self._client._pack.value(value, type(value)))
        while (holder := await self._change(State(type(value).__name__, data))) is not None:
            await self._client.outcome(AsyncHandle(holder, self._client._remote))

    async def fork(self, id: str, *, at: int | None = None) -> "AsyncConversation[T]":
        """A new conversation that shares this one's history up to the cursor `at`, or all of it."""
        fork = AsyncConversation(self._client, id, self.agent)
        await self._change(Fork(id, at))
        return fork

    async def _change(self, change: Change) -> Any:
        name = self.agent if isinstance(self.agent, str) else self.agent.name
        data = self._client._pack.value(change, type(change))
        receipt = await self._client._put(commands.Change(new_uid(), self.id, name, data))
        return await receipt.reply()

    async def questions(self) -> list[ChatQuestion]:
        """Its open questions and approvals, and its subagents', oldest first."""

        def mine(reader: Reader) -> list[ChatQuestion]:
            return tied_to_conversations(reader, browsing.questions(reader), self.id)

        return await self._client.read(mine) or []

    async def read(self) -> Transcript:
        """All that is stored: entries with their cursors, the open reply, and the spend."""
        found = await self._client.read(lambda reader: read_conversation(reader, self.id))
        return found or Transcript(self.id)

    async def transcript(self) -> list[Message]:
        """Every stored message."""
        return (await self.read()).messages

    async def state(self, cls: type[S]) -> S:
        """A copy of the conversation's state of this class."""
        entries = (item.entry for item in (await self.read()).items)
        return value_of({each.name: each.value for each in entries if isinstance(each, State)}, cls)

    def watch(self, after: int | None = None) -> AsyncGenerator[Item, None]:
        """Entries as they are committed, after a cursor or from now."""
        return self._items(self._client.watch(after, stream=stream_of(self.id)))

    async def _items(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Item, None]:
        retracted: set[int] = set()
        checked_to = 0
        async with aclosing(events):
            async for event in events:
                if isinstance(entry := (item := item_of(event)).entry, Delta):
                    if item.cursor > checked_to:
                        later = await self._after(item.cursor)
                        retracted |= {
                            each.entry.request
                            for each in later
                            if isinstance(each.entry, Retracted)
                        }
                        checked_to = (later or [item])[-1].cursor
                    if entry.request in retracted:
                        continue
                # Watchers are often browsers, which have no business with the instructions.
                if not isinstance(entry, Offer):
                    yield item

    async def _after(self, cursor: int) -> list[Item]:
        def entries(reader: Reader) -> list[Item]:
            return [*map(item_of, reader.entries(stream_of(self.id), cursor))]

        return await self._client._link.read(entries) or []


class ClientConversation(Generic[T]):
    """What a synchronous client's `conversation` gives. Its methods are those of `Conversation`."""

    def __init__(self, conversation: AsyncConversation[T]) -> None:
        self._async, self.id, self.agent = conversation, conversation.id, conversation.agent

    def fork(self, id: str, *, at: int | None = None) -> "ClientConversation[T]":
        """A new conversation that shares this one's history up to the cursor `at`, or all of it."""
        return ClientConversation(forms.finish(self._async.fork(id, at=at)))

    abort = forms.waits(AsyncConversation.abort)
    add = forms.waits(AsyncConversation.add)
    compact = forms.waits(AsyncConversation.compact)
    configure = forms.waits(AsyncConversation.configure)
    questions = forms.waits(AsyncConversation.questions)
    read = forms.waits(AsyncConversation.read)
    reset = forms.waits(AsyncConversation.reset)
    set_budget = forms.waits(AsyncConversation.set_budget)
    set_state = forms.waits(AsyncConversation.set_state)
    state = forms.waits(AsyncConversation.state)
    transcript = forms.waits(AsyncConversation.transcript)
    watch = forms.iterates(AsyncConversation.watch)

    if TYPE_CHECKING:  # A class's own type variable doesn't pass through a function's type.

        def ask(
            self,
            prompt: Prompt,
            *,
            id: str | None = None,
            when_busy: WhenBusy = "queue",
            metadata: Mapping[str, Any] | None = None,
        ) -> T: ...
        def submit(
            self,
            prompt: Prompt,
            *,
            id: str | None = None,
            when_busy: WhenBusy = "queue",
            metadata: Mapping[str, Any] | None = None,
        ) -> forms.Started[T]: ...
        def submissions(self) -> list[forms.ClientHandle[T]]: ...
    else:
        ask = forms.waits(AsyncConversation.ask)
        submit = forms.starts(AsyncConversation.submit)
        submissions = forms.waits(AsyncConversation.submissions)
