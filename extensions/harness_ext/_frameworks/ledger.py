"""Writes what a framework's agents say and spend as a conversation, for `inspect` and watchers."""

import functools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from harness import Context, DefinitionError, Handle, Harness, HarnessError
from harness.agent import (
    INDEX,
    Began,
    Budget,
    Delta,
    Emit,
    Ended,
    Item,
    Message,
    Model,
    ModelMessage,
    Request,
    Sent,
    Setback,
    Spend,
    Spent,
    Text,
    Transcript,
    Usage,
    announce,
    cost_of,
    item_of,
    read_conversation,
    stream_of,
)
from harness.extend import Record, Registry, escape, redact, storable
from harness_ext._models.usage import provider_named

_SHOWN_CHARS_MAX = 20_000
_CHARS_PER_TOKEN = 4
_DELTA_MS = 50

# These agents are in no extension, and a question can end while their code isn't running.
Registry.common_question_hooks.append(announce)


class BudgetReached(HarnessError):
    """The agents of one tool or task have spent their `Budget`, so no request was made."""


def text(words: str) -> tuple[Text]:
    """Words as the transcript shows them. The model gets all of them."""
    more = f"\n[{len(words):,} characters in all]" * (len(words) > _SHOWN_CHARS_MAX)
    return (Text(storable(words[:_SHOWN_CHARS_MAX]) + more),)


async def watch(
    h: Harness, work: Handle[object] | str, after: int = 0
) -> AsyncGenerator[Item, None]:
    """What the agents in a tool or task say, from after the item with this `cursor` to its end."""

    async def find(id: str) -> Record | None:
        return await h.read(lambda _: h.record(id))

    id = work.id if isinstance(work, Handle) else getattr(await find(work), "id", escape(work))
    async with aclosing(h.watch()) as events:
        if await find(id) is None:  # It is yet to be started.
            async for event in events:
                if event.task == id:
                    break
            else:
                return
    async with aclosing(h.watch(after, stream=stream_of("@" + id), until=id)) as events:
        async for event in events:
            yield item_of(event)
    record = await find(id)
    if record and record.ending and record.last_event > after and await _lacks_an_end(h, record):
        # No code of the adapter's runs when work is aborted while it is parked, or is given up.
        status, why = record.ending.status, record.abort_reason
        reason: Any = (
            "restart" if why == "restart" else "error" if status == "failed" else "aborted"
        )
        ended = Ended("unanswered", reason, record.ending.message)
        yield Item(record.last_event, record.ended_ms or 0, id, ended)


async def _lacks_an_end(h: Harness, work: Record) -> bool:
    """Whether a run was left open, or the work was stopped before any."""
    found = await h.read(lambda journal: read_conversation(journal.whole(), "@" + work.id))
    items = found.items if found else ()
    kinds = [type(item.entry) for item in items if type(item.entry) in (Began, Sent, Ended)]
    if not kinds:
        return work.status != "completed"
    return kinds[-1] is not Ended or kinds.count(Began) > kinds.count(Ended)


@functools.lru_cache(maxsize=256)
class Listed(Model):
    """A framework's model, as far as its price goes."""

    def __init__(self, name: str, provider: str | None) -> None:
        self.name, self.provider = name, provider and provider_named(provider)

    async def respond(self, request: Request, emit: Emit) -> ModelMessage:
        raise NotImplementedError("the framework makes its own requests")


class Ledger:
    """The conversation of one tool or task. `above` is that of the agent whose tool this is."""

    def __init__(self, ctx: Context, above: "Ledger | None") -> None:
        self._ctx, self._above, self.id = ctx, above, "@" + ctx.id
        self.stream = stream_of(self.id)
        self.budget: Budget | None = None
        self.spent = Spent()  # It has what earlier attempts spent only once there is a budget.
        latest = ctx.harness.journal.latest(stream=self.stream)
        self.last_writer: str | None = latest[0].task if latest else None

    def cap(self, budget: Budget) -> None:
        """Set the budget, against all that has been spent."""
        if self.budget is None:
            self.spent = self.read().spent
        self.budget = budget

    def read(self) -> Transcript:
        """What is stored so far."""
        return read_conversation(self._ctx.harness.journal, self.id) or Transcript(self.id)

    def begin(self, agent: str) -> None:
        """Note a run. Since the owner writes this, the stream is pruned with it."""
        if self.last_writer is None:
            self._ctx.append(INDEX, self.id, at_once=True)
            self.last_writer = self._ctx.id
        self._ctx.append(self.stream, Began(agent, self.budget), at_once=True)

    def check_budgets(self, model: Model) -> None:
        """Refuse a request once a cap here or above is reached."""
        if (budget := self.budget) is not None:
            if budget.usd is not None and cost_of(model, Usage()) is None:
                raise DefinitionError(
                    f"a budget in dollars needs the price of {model.name}, which isn't known: "
                    "cap `tokens`"
                )
            caps = (budget.tokens, self.spent.tokens), (budget.usd, self.spent.usd)
            if any(cap is not None and spent >= cap for cap, spent in caps):
                raise BudgetReached(
                    f"the agents of {self._ctx.id} have spent {self.spent.tokens:,} tokens and "
                    f"${self.spent.usd:.4f}, which reaches {budget}"
                )
        if self._above is not None:
            self._above.check_budgets(model)

    def charge(self, step: Context, line: Spend, *, at_once: bool) -> None:
        """Add a line here, and to every ledger above."""
        step.append(self.stream, line, at_once=at_once)
        self.spent.add(line)
        if self._above is not None:
            self._above.charge(step, replace(line, tool=self._ctx.name), at_once=at_once)


class Exchange:
    """The entries of one attempt at a request, which is running as `step`."""

    def __init__(self, ledger: Ledger, step: Context, agent: str, model: Model) -> None:
        self._ledger, self._step, self._agent, self._model = ledger, step, agent, model
        self._said: list[str] = []
        self._held: list[Delta] = []
        self._stored_ms = self._input_tokens = 0

    def _add(self, entry: object) -> None:
        self._step.append(self._ledger.stream, entry, at_once=True)

    def open(self, news: Sequence[Message], messages: int, tokens_before: int) -> None:
        """Note the request and the messages that are new in it, after any that a crash cut off."""
        step, chars = self._step, sum(len(message.text) for message in news)
        self._input_tokens = tokens_before + chars // _CHARS_PER_TOKEN
        again = step.restarted or step.attempt > 1
        items = self._ledger.read().items if again else ()
        if own := [item.entry for item in items if item.task == step.id]:
            news = ()
            if isinstance(own[-1], Sent | Delta):
                self._said = [e.text for e in own if isinstance(e, Delta) and not e.reasoning]
                self.fail(None)
        for message in news:
            self._add(message)
        self._ledger.check_budgets(self._model)
        self._add(Sent(self._agent, self._model.name, messages, self._input_tokens))

    def hear(self, piece: str, *, reasoning: bool = False) -> None:
        """Take a piece of the reply. Those that come close together are stored as one."""
        if self._held and self._held[0].reasoning != reasoning:
            self._flush()
        self._held.append(Delta(piece, reasoning))
        if abs(self._step.harness.now_ms() - self._stored_ms) >= _DELTA_MS:
            self._flush()

    def _flush(self) -> None:
        if words := storable("".join(delta.text for delta in self._held)):
            self._add(delta := replace(self._held[0], text=words))
            self._said += [] if delta.reasoning else [words]
            self._stored_ms = self._step.harness.now_ms()
        self._held = []

    def fail(self, error: BaseException | None) -> None:
        """Close a request that has no reply. It is taken as billed unless it was refused."""
        self._flush()
        said, self._said, model = "".join(self._said), [], self._model
        if said or error is None:
            usage = Usage(self._input_tokens, len(said) // _CHARS_PER_TOKEN)
            line = Spend(self._agent, model.name, usage, cost_of(model, usage), 1, estimated=True)
            self._ledger.charge(self._step, line, at_once=True)
            self._add(ModelMessage(text(said) if said else (), "cut_off", model.name))
        if error is None:
            self._add(Setback("cut_off", "the reply was cut off"))
        else:
            self._add(Setback("error", describe(error)))

    def close(self, reply: ModelMessage, usage: Usage, model: Model | None = None) -> None:
        """Add the reply and its cost to the commit that stores the step's result."""
        self._flush()
        model = model or self._model
        line = Spend(self._agent, model.name, usage, cost_of(model, usage), 1)
        self._ledger.charge(self._step, line, at_once=False)
        self._step.append(self._ledger.stream, replace(reply, model=model.name))


def describe(error: BaseException) -> str:
    """An error as the transcript shows it."""
    return redact(text(f"{type(error).__name__}: {error}")[0].text)
