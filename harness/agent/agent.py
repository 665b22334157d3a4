"""An agent: a model, its instructions and its tools, declared as one kind of task."""

import inspect
import logging
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, cast, overload

import msgspec

from harness.agent import offer, questions, restarts
from harness.agent.budget import Budget
from harness.agent.model import Content, Model, Text
from harness.agent.prices import require_price
from harness.agent.run import Run, WhenBusy, check_prompt, exclusive_key
from harness.agent.toolbox import Toolbox, names_of
from harness.define.context import Context
from harness.define.definition import Definition, Limits
from harness.define.errors import BadValue, DefinitionError
from harness.define.extension import Extension
from harness.define.policies import Retry
from harness.define.registry import Registry
from harness.define.task import Task, TaskDefinition
from harness.define.values import Codec

T = TypeVar("T")
Prompt = str | Content | Sequence[str | Content]
Models = Model | Sequence[Model]
OfContext = Callable[[Context], T | Awaitable[T]]
_TOOLBOXES_KEPT = 256


class AgentOptions(TypedDict, total=False):
    """The options of `Agent`."""

    instructions: str | OfContext[str]
    tools: Iterable[Any] | OfContext[Iterable[Any]]
    description: str
    budget: Budget | None
    turns_max: int
    retry: Retry
    compact_at_tokens: int | None
    result_chars_max: int
    on_restart: Literal["resume", "stop"]
    limit: Limits


class Agent(Generic[T]):
    """Add it to an extension with `ext.add`. Calling it describes one run, which is work.

    With `answer=`, a run's result is a value of that type, and not text. Of several models,
    each is the fallback for those before it.
    """

    @overload
    def __init__(
        self: "Agent[str]", name: str, *, model: Models, **options: Unpack[AgentOptions]
    ) -> None: ...
    @overload
    def __init__(
        self, name: str, *, model: Models, answer: type[T], **options: Unpack[AgentOptions]
    ) -> None: ...
    def __init__(
        self, name: str, *, model: Models, answer: Any = str, **options: Unpack[AgentOptions]
    ) -> None:
        if unknown := sorted(options.keys() - AgentOptions.__optional_keys__):
            known = ", ".join(AgentOptions.__annotations__)
            raise DefinitionError(f"{name} has the unknown option {unknown[0]!r}: use {known}")
        models = tuple(model) if isinstance(model, list | tuple) else (model,)
        if not models or not all(isinstance(each, Model) for each in models):
            raise DefinitionError(f"`model` of {name} must be a Model or a list, not {model!r}")
        self.name, self.answer = name, answer
        self.model: Model = models[0]
        self.fallbacks: tuple[Model, ...] = models[1:]
        self.description = options.get("description", "")
        self.instructions = options.get("instructions", "")
        tools = options.get("tools", ())
        chosen = callable(tools) and not isinstance(tools, Definition | Agent | type)
        self.choose_tools = tools if chosen else None
        """The function that gives its tools, if one does."""
        self.tools = () if chosen else names_of(tools, name)
        """The names of its tools, unless a function gives them."""
        self.budget = options.get("budget")
        self.turns_max = options.get("turns_max", 100)
        self.retry = options.get("retry", Retry(8, delay=1, delay_max=60))
        self.compact_at_tokens = options.get("compact_at_tokens")
        self.result_chars_max = options.get("result_chars_max", 100_000)
        self.on_restart = options.get("on_restart", "resume")
        self.limited = options.get("limit") is not None
        self._check()
        self.answer_codec: Codec | None = None
        if answer is not str:
            fields = msgspec.defstruct("Answer", [("answer", answer)], forbid_unknown_fields=True)
            self.answer_codec = Codec(fields, f"the answer of {name}")
        self._toolboxes: dict[tuple[tuple[str, ...], Codec | None], Toolbox] = {}
        self._run: Any = types.new_class("Run", (Run,), {}, lambda body: body.update(agent=self))
        self._definition = TaskDefinition(
            self._run,
            name=name,
            replay="safe" if self.on_restart == "resume" else "unsafe",
            exclusive=exclusive_key,
            limit=options.get("limit"),
        )
        self._definition.keeps_own_record = self._definition.limits_itself = True
        self._definition.after_approval = offer.check_still_allowed
        self._definition.on_change = self._change
        self._definition.description = self.description or f"Give a task to {name}."
        self._definition.result = Codec(answer | None, f"the answer of {name}")

    @property
    def models(self) -> tuple[Model, ...]:
        """Its model, and then the fallbacks."""
        return (self.model, *self.fallbacks)

    def _check(self) -> None:
        if not isinstance(self.instructions, str):
            _check_function(self.instructions, f"`instructions` of {self.name} must be text")
        if self.choose_tools is not None:
            _check_function(self.choose_tools, f"`tools` of {self.name} must be a list")
        if self.on_restart not in ("resume", "stop"):
            raise DefinitionError(f"`on_restart` of {self.name} must be 'resume' or 'stop'")
        if not isinstance(self.turns_max, int) or self.turns_max < 1:
            raise DefinitionError(f"`turns_max` of {self.name} must be a whole number from 1")
        self.check_budget(self.budget)

    def check_budget(self, budget: Budget | None) -> None:
        """Refuse a budget that couldn't be kept to with this agent's models."""
        if not isinstance(budget, Budget | None):
            raise DefinitionError(f"a budget is a `Budget(usd=, tokens=)`, not {budget!r}")
        if budget is not None and budget.usd is not None:
            for model in self.models:
                require_price(model)

    def declare(self, extension: Extension) -> None:
        """Called by `Extension.add`."""
        extension.add(self._definition)
        extension.on_question(questions.announce)
        extension.lifespan(self._after_recovery)

    async def _change(self, h: Any, conversation: str, change: msgspec.Raw) -> str | None:
        from harness.agent import changing  # It imports this file.

        return await changing.make(h, self, conversation, change)

    async def _after_recovery(self, h: Any) -> AsyncIterator[None]:
        await restarts.follow_up(h, self)
        yield

    def __call__(
        self, prompt: Prompt, *, conversation: str | None = None, when_busy: WhenBusy = "queue"
    ) -> Task[T]:
        """Describe a run. Without `conversation`, it has one of its own."""
        if not isinstance(prompt, str):
            parts = list(prompt) if isinstance(prompt, Sequence) else [prompt]
            prompt = [Text(part) if isinstance(part, str) else part for part in parts]
            if not all(isinstance(part, Content) for part in prompt):
                raise BadValue("a prompt is text, an Image, a Document, or a list of those")
        check_prompt(prompt)
        return cast("Task[T]", self._run(prompt, conversation, when_busy))

    def chore(self, conversation: str, action: str, keep: int = 0) -> Task[None]:
        """Describe a run that only compacts or resets a conversation, when its turn comes."""
        return cast("Task[None]", self._run(None, conversation, "queue", action, keep))

    def toolbox(self, names: tuple[str, ...], registry: Registry, answer: Codec | None) -> Toolbox:
        """The tools with these names, as they are installed now."""
        found = self._toolboxes.get((names, answer))
        if found is None or found.source is not registry.definitions:
            if len(self._toolboxes) >= _TOOLBOXES_KEPT:
                self._toolboxes.clear()
            found = Toolbox(names, registry.definitions, answer, handoffs=True)
            self._toolboxes[names, answer] = found
            if found.missing:
                logging.getLogger("harness").warning(
                    "%s lists tools that aren't installed, so its model isn't offered them: %s.%s",
                    *(self.name, ", ".join(found.missing), found.guesses()),
                )
        return found

    def __repr__(self) -> str:
        return f"<agent {self.name}>"


def _check_function(fn: Any, otherwise: str) -> None:
    try:
        inspect.signature(fn).bind("ctx")
    except (TypeError, ValueError):
        raise DefinitionError(f"{otherwise} or a function of (ctx), not {fn!r}") from None
