"""Takes an agent through a case, in a harness of its own that the case can restart."""

from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, cast

import anyio
import trio

import harness.aio
from harness import Call, Context, DefinitionError, Extension, Failed, Harness, Outcome
from harness.agent import (
    Agent,
    Conversation,
    Ended,
    Exchange,
    ModelMessage,
    Send,
    Setback,
    Spend,
    Transcript,
    around_request,
    conversation,
    list_conversations,
    read_conversation,
)
from harness.journal import open_reader
from harness_ext.evals.calls import chosen_calls
from harness_ext.evals.cases import REPLY, Candidate, Case, Steer
from harness_ext.evals.results import Outage, Spending, Trace
from harness_ext.evals.suite import Suite
from harness_ext.evals.survivors import flagged

CONVERSATION = "case"
_ABORT_SECONDS = 10


def opener() -> Callable[..., Any]:
    """The `open_harness` of the event loop that is running."""
    return harness.open_harness if trio.lowlevel.in_trio_task() else harness.aio.open_harness


class AgentPlayer:
    """One attempt. It fills in `trace`, and keeps the spend so far as the details of `ctx`."""

    def __init__(
        self, ctx: Context, suite: Suite, case: Case, candidate: Candidate, trace: Trace
    ) -> None:
        self._ctx, self._suite, self._case, self._trace = ctx, suite, case, trace
        self._agent, self._budget = cast("Agent[Any]", candidate.subject), candidate.budget
        self._candidate = candidate
        self._turn = self._steers = 0
        self._due = deque(case.turns[0].interruptions)
        self._restarting = False
        self._one_at_a_time = anyio.Lock()
        self._trouble: Exception | None = None
        self._chat: Conversation[Any]
        self._life: anyio.CancelScope

    async def play(self) -> Suite:
        """Go through the steps, with a new life of the harness after each restart.

        It gives the suite with the tools that lifespans have installed.
        """
        trace, hooks = self._trace, Extension("harness_ext.evals")
        hooks.after_tool(self._after_tool)
        around_request(hooks, guards=False)(self._around_request)
        trace.journal = trace.folder / "journal.db"
        deadline = anyio.current_time() + self._case.timeout
        try:
            while self._turn < len(self._case.turns) and not (trace.stop or self._trouble):
                self._restarting = False
                extensions = (*self._suite.extensions, hooks)
                # An attempt that loses power begins afresh, so it needn't wait for the disk.
                settings = {"deps": trace.deps, "sync": "normal", "paused": True}
                with flagged(trace.journal):
                    async with opener()(trace.journal, *extensions, **settings) as h:
                        await self._live(h, deadline)
        finally:
            if trace.journal.exists():
                self._read()
        if self._trouble:
            raise self._trouble
        return self._suite

    async def _live(self, h: Harness, deadline: float) -> None:
        self._chat, self._life = (
            await conversation(h, CONVERSATION, self._agent),
            anyio.CancelScope(),
        )
        await h.resume()  # Lifespans begin here.
        self._suite = self._suite.with_installed(h.registry.definitions)
        try:
            self._suite.check_names([self._case], [self._candidate])
        except DefinitionError as error:  # Raised here, lifespans would wrap it in groups.
            self._trouble = error
            return
        if self._chat.read().budget is None:
            await self._chat.set_budget(self._budget)
        with anyio.CancelScope(deadline=deadline) as timer, self._life:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._guarded, self._keep_count, h)
                tasks.start_soon(self._guarded, self._answer_questions, h)
                await self._guarded(self._take_turns, h)
                tasks.cancel_scope.cancel()
        self._suite = self._suite.with_installed(h.registry.definitions)
        if timer.cancel_called and self._turn < len(self._case.turns) and not self._trace.stop:
            self._stop("timeout", f"it took more than {self._case.timeout:g} s")
            for id in list_conversations(h.journal, 2**31):
                last = (found := read_conversation(h.journal, id)) and found.items[-1].entry
                if isinstance(last, Setback) and last.kind == "error":
                    self._trouble = Outage(f"time ran out while a model was down: {last.message}")
        if self._trace.stop or self._trouble:
            with anyio.move_on_after(_ABORT_SECONDS):
                await self._chat.abort()

    async def _guarded(self, work: Callable[[Harness], Any], h: Harness) -> None:
        try:
            await work(h)
        except Exception as error:  # Or it would come out of the task group in a wrapper.
            self._trouble = self._trouble or error
            self._life.cancel()

    def _stop(self, reason: str, message: str) -> None:
        self._trace.stop, self._trace.stop_message = reason, message

    async def _take_turns(self, h: Harness) -> None:
        turns = self._case.turns
        while True:
            prompt, id = turns[self._turn].prompt, f"turn-{self._turn + 1}"
            await self._chat.submit(prompt, id=id, metadata=self._case.metadata)
            await self._settle(h)
            await self._note_answer(h)
            self._trace.steps_missed += map(repr, self._due)
            self._turn += 1
            if self._trace.stop or self._turn == len(turns):
                return
            self._due = deque(turns[self._turn].interruptions)
            if turns[self._turn].restart_first:
                return

    async def _settle(self, h: Harness) -> None:
        """Wait for every run, since a subagent in the background reports in a run of its own."""
        while True:
            runs = [r for r in h.live() if self._suite.delegate_of(r.name)]
            if not runs:
                return
            if handle := await h.handle(runs[0].id):
                await handle.outcome()

    async def _note_answer(self, h: Harness) -> None:
        items, answer = self._chat.read().items, []
        first = next((i.cursor for i in items if i.task.endswith(f"#turn-{self._turn + 1}")), None)
        if first is None:
            raise Outage("the agent's run never began: see its journal")
        for item in items:
            if item.cursor < first or not isinstance(ended := item.entry, Ended):
                continue
            if ended.reason and not self._trace.stop:
                self._stop(ended.reason, ended.message)
            if ended.status == "done" and (handle := await h.handle(item.task)):
                with suppress(Failed):
                    answer = [await handle.result()]
        self._trace.answers += answer

    async def _after_tool(self, ctx: Context, call: Call[Any], outcome: Outcome[Any]) -> None:
        await self._reach(call.name)

    async def _around_request(self, ctx: Context, exchange: Exchange, send: Send) -> ModelMessage:
        reply = await send()
        if exchange.request.turn is not None:
            await self._reach(REPLY)
        return reply

    async def _reach(self, moment: str) -> None:
        """Hold the agent at a moment until what the case has for it is done."""
        if not (self._due and self._due[0].during == moment):
            return
        async with self._one_at_a_time:
            while self._due and self._due[0].during == moment and not self._restarting:
                if isinstance(step := self._due.popleft(), Steer):
                    await self._steer(step)
                else:
                    self._restarting = True
                    self._life.cancel()
                    await anyio.sleep_forever()

    async def _steer(self, step: Steer) -> None:
        self._steers += 1
        async with aclosing(self._chat.watch()) as items:
            id = f"steer-{self._steers}"
            submission = await self._chat.submit(
                step.text, id=id, when_busy="steer", metadata=self._case.metadata
            )
            async for item in items:
                if item.task.startswith(submission.id):
                    return

    async def _keep_count(self, h: Harness) -> None:
        """A kill ends the attempt, and this is then all that the run knows of its cost."""
        total = _spending(seen := self._chat.read())
        async with aclosing(self._chat.watch(seen.cursor)) as items:
            async for item in items:
                if isinstance(item.entry, Spend):
                    total += Spending(item.entry.usage.tokens, item.entry.nanodollars)
                    await self._ctx.details(total)

    async def _answer_questions(self, h: Harness) -> None:
        async with aclosing(h.watch()) as events:
            while True:
                for question in h.questions():
                    if self._case.answer is None:
                        self._stop("question", f"the case has no `answer` for: {question.prompt}")
                        self._life.cancel()
                        return
                    await h.answer(question.id, self._case.answer(question))
                if await anext(events, None) is None:
                    return

    def _read(self) -> None:
        transcripts = []
        with open_reader(self._trace.folder / "journal.db") as reader:
            for id in list_conversations(reader, 2**31):
                if transcript := read_conversation(reader, id):
                    transcripts.append(transcript)
                    self._trace.usage_missing |= _lacks_usage(transcript)
                    self._trouble = self._trouble or _outage(transcript)
                    if id == CONVERSATION:
                        self._trace.spent = _spending(transcript)
            self._trace.calls = chosen_calls(reader, transcripts)


def _outage(transcript: Transcript) -> Outage | None:
    """A subagent's counts too, although its caller sees only a failed call and goes on."""
    for item in transcript.items:
        if isinstance(ended := item.entry, Ended) and ended.reason in ("model_error", "error"):
            return Outage(ended.message)
    return None


def _spending(transcript: Transcript) -> Spending:
    spent = transcript.spent
    return Spending(spent.tokens, None if spent.unpriced else spent.nanodollars)


def _lacks_usage(transcript: Transcript) -> bool:
    """Whether a whole reply came without its usage. One that was cut off is always estimated."""
    estimated = False
    for item in transcript.items:
        match item.entry:
            case Spend(tool=None) as line:
                estimated = line.estimated
            case Setback():
                estimated = False
            case ModelMessage(stop=stop) if estimated and stop != "cut_off":
                return True
    return False
