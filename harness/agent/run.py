"""A run: the task that takes one submission through its turns."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import msgspec

from harness.agent.closing import close_run
from harness.agent.entries import INDEX, Began, Ended, Steering
from harness.agent.history import is_input, note, user_message
from harness.agent.ledger import Unanswered
from harness.agent.log import Log, logs_of
from harness.agent.model import Content
from harness.agent.transcript import RUN_TAG, runs_above
from harness.agent.turn import Turn, input_of, take_news
from harness.define.context import Context
from harness.define.errors import BadValue
from harness.define.outcome import Outcome
from harness.define.policies import NoWait
from harness.define.steps import Done, Join, Sleep, Step
from harness.define.task import Task, phase
from harness.rules.partitions import owner_of_conversation

WhenBusy = Literal["queue", "steer", "reject"]


def exclusive_key(run: "Run") -> str | None:
    """A conversation has one run at a time. One that steers only talks to that run."""
    if run.conversation is None or run.when_busy == "steer":
        return None
    key = f"conversation {run.conversation}"
    return NoWait(key) if run.when_busy == "reject" else key


def check_prompt(prompt: str | Sequence[Content] | None) -> None:
    """Refuse input that has nothing in it."""
    if prompt is not None and not user_message(prompt).parts:
        raise BadValue("the prompt is blank, and no model takes that")


def ended_of(outcome: Outcome[Any]) -> Ended:
    """How a run ended, in a conversation's terms."""
    if outcome.details is not None:
        ended = msgspec.convert(outcome.details, Ended)
        if (ended.status == "done") == (outcome.status == "completed"):
            return ended
    if outcome.status == "completed":
        return Ended("done")
    if outcome.abort_reason == "restart":
        return Ended("unanswered", "restart", "a restart stopped the run")
    if outcome.code == "blocked":
        return Ended("unanswered", "busy", "the conversation is busy with another submission")
    return Ended("unanswered", "aborted" if outcome.abort_reason else "error", outcome.message)


class Run(Task[Any], tag_field="kind", tag=RUN_TAG, omit_defaults=True):
    """Each agent has a subclass. All that a run knows is in its conversation's `Log`."""

    agent: ClassVar[Any]
    prompt: str | list[Content] | None
    conversation: str | None = None
    when_busy: WhenBusy = "queue"
    action: Literal["ask", "compact", "reset"] = "ask"
    keep: int = 0

    async def _log(self, ctx: Context) -> Log:
        log: Log | None = ctx.scratch.get(Log)
        if log is None:
            id = self.conversation or "@" + ctx.id
            remedy = "submit to the conversation, or start the root with an id `KEY#...`"
            ours = ctx.harness.journal.partition
            ours.check_together(ctx.id, [owner_of_conversation(id)], "run in", remedy)
            logs = logs_of(h := ctx.harness)
            log = ctx.scratch[Log] = await logs.fetch(h, id)
            if log.began and log.began.above:  # Those that pay for it stay in memory with it.
                ctx.scratch[Began] = [await logs.fetch(h, id) for id, _ in log.began.above]
        return log

    @phase
    async def begin(self, ctx: Context) -> Step[Any]:
        check_prompt(self.prompt)  # It may have been started by name.
        log = await self._log(ctx)
        await logs_of(ctx.harness).trim(ctx)
        if self.when_busy == "steer" and self.conversation is not None:
            return await self._offer(ctx, log)
        if self.action == "ask" and self.prompt is None:
            raise BadValue("a run needs a `prompt`")
        return await self._go_on(ctx, ())

    async def _open(self, ctx: Context, log: Log) -> None:
        """Make this the conversation's run: for the first time, or again for a retry."""
        again = log.last_unanswered == ctx.id
        # The last run's handler does this, unless its code was missing, or this is a fork.
        await close_run(ctx, log, self.agent, Ended("unanswered", "aborted"))
        if log.began is None:
            ctx.append(INDEX, log.id, at_once=True)
        above = {each.conversation: each.tool for each in runs_above(ctx.harness.journal, ctx.id)}
        above.pop(log.id, None)
        payers = [(await logs_of(ctx.harness).fetch(ctx.harness, id)).budget for id in above]
        # A request that can be kept waiting or refused must not be charged for after a crash.
        held = any((self.agent.budget, self.agent.limited, log.settings.budget, *payers))
        resumes = self.action == "ask" and self.prompt is None
        log.add(ctx, Began(self.agent.name, self.agent.budget, tuple(above.items()), held, resumes))
        take_news(ctx, log, losses=self.action == "ask")  # Or a reset would drop that note.
        if self.prompt is not None:
            message = user_message(self.prompt)
            inputs = (each for each in reversed(log.history.messages) if is_input(each))
            if not again or next(inputs, None) != message:
                log.add(ctx, message)
        elif resumes and not again:  # Other runs have come between.
            asked = input_of(ctx.harness.journal.record(ctx.id)).text
            log.add(
                ctx, note(f"[Go on from where you stopped with this earlier request:]\n{asked}")
            )

    @phase
    async def turn(self, ctx: Context, outcomes: Sequence[Outcome[Any]]) -> Step[Any]:
        return await self._go_on(ctx, outcomes)

    @phase
    async def try_again(self, ctx: Context) -> Step[Any]:
        return await self._go_on(ctx, ())

    async def _go_on(self, ctx: Context, outcomes: Sequence[Outcome[Any]]) -> Step[Any]:
        log, may_have_asked = await self._log(ctx), ctx.restarted
        if log.run != ctx.id:
            # A run that is retried had closed its last request.
            may_have_asked = may_have_asked and not ctx.harness.journal.record(ctx.id).round
            await self._open(ctx, log)
        self.prompt = None
        try:
            turn = Turn(ctx, log, self, may_have_asked=may_have_asked)
            next = await (turn.take(outcomes) if self.action == "ask" else turn.tidy(self))
        except Unanswered as stop:
            await ctx.details(stop.ended)  # The handler and the submitter read it from there.
            raise
        if isinstance(next, list):
            return Join(next, then=self.turn)
        return next if isinstance(next, Done) else Sleep(next, then=self.try_again)

    async def _offer(self, ctx: Context, log: Log) -> Step[Any]:
        # On a first attempt, any that joined a run under this id is one that has been pruned.
        joined = log.steered.get(ctx.id) if ctx.restarted else None
        if (active := joined or log.run) is None:
            return await self.steered(ctx, ())
        handle = await ctx.harness.handle(active)
        if ctx.id not in log.steering and not joined:
            log.add(ctx, Steering(ctx.id))
        return Join([handle] if handle else [], then=self.steered)

    @phase
    async def steered(self, ctx: Context, outcomes: Sequence[Outcome[Any]]) -> Step[Any]:
        """If no run took this input in, it gets a run of its own."""
        if ctx.id not in (await self._log(ctx)).steered or not outcomes:
            own = ctx.start(type(self)(self.prompt, self.conversation), key="run")
            return Join([own], then=self.mirror)
        return await self.mirror(ctx, outcomes)

    @phase
    async def mirror(self, ctx: Context, outcomes: Sequence[Outcome[Any]]) -> Step[Any]:
        await ctx.details(ended := ended_of(outcomes[0]))
        if ended.status != "done":
            raise Unanswered(ended)
        return Done(outcomes[0].value)

    async def abort(self, ctx: Context, reason: str) -> None:
        log = await self._log(ctx)
        if log.run == ctx.id:
            record = ctx.harness.journal.record(ctx.id)
            outcome: Outcome[Any] = Outcome(
                "failed",
                message=record.ending.message if record.ending else f"it was aborted ({reason})",
                abort_reason=record.abort_reason,
                details=msgspec.json.decode(record.details),
            )
            await close_run(ctx, log, self.agent, ended_of(outcome))
