"""One turn: take in results and input, ask the model, and start the calls that it makes."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from harness.agent import calls, compaction
from harness.agent.entries import Ended, Steering, Summary, Why
from harness.agent.exchange import Line, Unanswered
from harness.agent.log import Log, note, user_message
from harness.agent.model import (
    Content,
    ContextOverflow,
    ModelError,
    ModelMessage,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from harness.agent.prices import context_tokens_of
from harness.agent.toolbox import ANSWER, agent_of
from harness.define.context import Context
from harness.define.errors import BadValue, DefinitionError, KeyConflict
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.steps import Done
from harness.define.values import storable

_COMPACT_AT_SHARE = 0.8
_OVERFLOWS_MAX = 3
_NO_ANSWER = object()


class _Input(msgspec.Struct):
    prompt: str | list[Content]


def _stop(reason: Why, message: str) -> Unanswered:
    return Unanswered(Ended("unanswered", reason, message))


class Turn:
    """It gives `Done`, the calls to wait for, or the seconds to pause before it is taken again."""

    def __init__(self, ctx: Context, log: Log, agent: Any) -> None:
        self.ctx, self.log, self.agent = ctx, log, agent
        settings, registry = log.settings, ctx.harness.registry
        speaker = agent_of(registry.definitions.get(settings.agent)) if settings.agent else agent
        if speaker is None:
            raise DefinitionError(f"{log.id} is set to {settings.agent}, which isn't installed")
        self.speaker = speaker
        names = speaker.tools if settings.tools is None else settings.tools
        self.toolbox = speaker.toolbox(names, registry, agent.answer_codec)
        given = settings.instructions
        self.instructions = speaker.instructions if given is None else given
        fixed_chars = len(self.instructions) + self.toolbox.chars
        self.line = Line(ctx, log, speaker.name, speaker.model, fixed_chars)
        self._may_have_asked = ctx.restarted

    async def take(self, outcomes: Sequence[Outcome[Any]]) -> Done[Any] | list[Handle[Any]] | float:
        """Go on from wherever the log stops."""
        log = self.log
        by_key = {outcome.id.rpartition("/")[2]: outcome for outcome in outcomes}
        for key, call in log.unanswered().items():
            if key in by_key:
                log.add(self.ctx, calls.result_of(call, by_key[key], self.agent.result_chars_max))
        while True:
            if handles := self._start_calls():
                return handles
            if (answer := await self._answer()) is not _NO_ANSWER:
                return await self._finish(answer)
            self._take_input()
            try:
                await self._ask()
            except ModelError as error:
                if pause := self._pause_after(error):
                    return pause

    async def tidy(self, run: Any) -> Done[Any] | float:
        """Reset the conversation, or compact all but its last messages."""
        log = self.log
        if run.action == "reset":
            log.add(self.ctx, Summary("", len(log.messages)))
        elif not log.summarized and (cut := compaction.cut_keeping(log.messages, run.keep)):
            self._note_lost_request()
            try:
                await compaction.compact(self.line, cut)
            except ModelError as error:
                if not (pause := self._pause_after(error)):
                    raise _stop("overflow", str(error)) from None
                return pause
        return await self._finish(None)

    def _start_calls(self) -> list[Handle[Any]]:
        handles = []
        for key, call in self.log.unanswered().items():
            if call.name in self.toolbox.definitions:
                work = self.toolbox.call_of(call.name, call.arguments)
                handles.append(self.ctx.start(work, key=key))
            elif call.name == ANSWER and self.agent.answer_codec:
                self.log.add(self.ctx, self._check_answer(call))
            else:
                offered = ", ".join(spec.name for spec in self.toolbox.specs) or "none"
                why = f"there is no tool named {call.name}. The tools are: {offered}"
                self.log.add(self.ctx, calls.refusal(call, "unknown_tool", why))
        return handles

    def _typed_answer(self, call: ToolCall) -> Any:
        arguments = msgspec.json.decode(call.arguments)
        return self.agent.answer_codec.convert(arguments, strict=False).answer

    def _check_answer(self, call: ToolCall) -> ToolResult:
        try:
            self._typed_answer(call)
        except BadValue as error:
            return calls.refusal(call, "invalid_arguments", str(error))
        return ToolResult((Text("Accepted."),), call.id, call.name)

    async def _answer(self) -> Any:
        """The run's result, if the last reply has given it."""
        log, reply = self.log, self.log.reply
        if reply is None:
            return _NO_ANSWER
        for call in (made := reply.calls):
            result = log.results[call.id]
            if result.error is None and call.name == ANSWER:
                return self._typed_answer(call)
            ends_run = getattr(self.toolbox.definitions.get(call.name), "ends_run", False)
            if result.error is None and ends_run:
                if self.agent.answer is str:
                    return result.text
                return await (await self.ctx.harness.handle(result.task)).result()
        if made:
            return _NO_ANSWER
        if reply.stop == "length":
            cut_off = Ended("unanswered", "length", "the reply reached the model's limit on output")
            raise Unanswered(self.line.over_budget() or cut_off)
        if reply.stop == "refusal":
            raise _stop("refusal", "the model refused to answer")
        if self.agent.answer is str:
            return reply.text
        log.add(self.ctx, note(f"To finish, call the tool {ANSWER}."))
        return _NO_ANSWER

    async def _finish(self, answer: Any) -> Done[Any]:
        ended = Ended("done")
        if stop := self.line.over_budget():
            await self.ctx.details(ended := replace(stop, status="done"))
        # With the result, or a rerun would take this run for one that has yet to begin.
        self.log.add(self.ctx, ended, at_once=False)
        return Done(answer)

    def _take_input(self) -> None:
        ctx, log = self.ctx, self.log
        for lost in [each for each in log.lost.values() if not each.told]:
            text = (
                f"[A restart ended the background work {lost.task} ({lost.name}), which "
                f"{lost.model} had started. Its effect is unknown, and it was not started again.]"
            )
            log.add(ctx, note(text))
            log.add(ctx, replace(lost, told=True))
        for submission in list(log.steering):
            record = ctx.harness.journal.record(submission)
            if record is not None and not record.stopping:
                log.add(ctx, user_message(msgspec.json.decode(record.input, type=_Input).prompt))
                log.add(ctx, Steering(submission, taken=True))

    def _note_lost_request(self) -> None:
        # The commit before a request is its only record, so a rerun must assume that it was sent.
        if self._may_have_asked and (self.log.requesting or not self.line.over_budget()):
            self.log.requesting = True
            self.line.close("cut_off", "a restart cut the request off")
        self._may_have_asked = False

    async def _ask(self) -> None:
        ctx, log, speaker = self.ctx, self.log, self.speaker
        self._note_lost_request()
        if self.toolbox.missing and not log.turns:
            raise DefinitionError(
                f"{speaker.name} lists {self.toolbox.missing[0]}, which isn't installed: pass its "
                "extension to `open_harness`"
            )
        if log.turns >= self.agent.turns_max:
            raise _stop("turn_limit", f"no answer came in `turns_max`, {log.turns}, turns")
        await self._make_room()
        request = Request(self.instructions, log.messages, self.toolbox.specs, turn=log.replies)
        reply, arguments = calls.mend(
            await self.line.ask(request), self.line.model.name, log.call_ids
        )
        log.add(ctx, reply)
        self._refuse_broken_calls(reply, arguments)

    def _refuse_broken_calls(self, reply: ModelMessage, arguments: dict[str, Any]) -> None:
        for call in reply.calls:
            if isinstance(why := arguments[call.id], str):
                self.log.add(self.ctx, calls.refusal(call, "invalid_arguments", why))

    async def _make_room(self) -> None:
        log, threshold = self.log, self.speaker.compact_at_tokens
        if threshold is None and (window := context_tokens_of(self.speaker.model)):
            threshold = window * _COMPACT_AT_SHARE
        if log.overflowed or (threshold is not None and log.size_tokens >= threshold):
            cut = compaction.usual_cut(log.messages)
            if cut > (0 if log.overflowed else 1):
                await compaction.compact(self.line, cut)
            elif log.overflowed:
                raise _stop("overflow", "the last message alone is too long for the model")

    def _pause_after(self, error: ModelError) -> float:
        """How long to wait before the next attempt, unless there is to be none."""
        log, retry = self.log, self.agent.retry
        if not self.line.reported(error):  # It came from a hook, or about a whole reply.
            log.requesting = True
            self.line.close("error", str(error), billed=False)
        if isinstance(error, ContextOverflow):
            if log.overflows > _OVERFLOWS_MAX or not log.overflowed:
                raise _stop("overflow", f"compacting didn't make the request fit: {error}")
            return 0
        if not error.retryable or log.errors >= retry.attempts:
            raise _stop("model_error", str(error))
        return float(max(error.retry_after_seconds or 0, retry.pause_seconds(log.errors), 0.001))


async def close_run(ctx: Context, log: Log, agent: Any, ended: Ended) -> None:
    """Leave the log valid after a run that stopped anywhere: every call gets its one result."""
    if log.requesting:
        tools = agent.toolbox(agent.tools, ctx.harness.registry, agent.answer_codec)
        line = Line(ctx, log, agent.name, agent.model, len(agent.instructions) + tools.chars)
        line.close("cut_off", "the run ended")
    for key, call in log.unanswered().items():
        handle = log.run and await ctx.harness.handle(f"{log.run}/{key}")
        if handle:
            try:
                log.add(ctx, calls.result_of(call, await handle.outcome(), agent.result_chars_max))
            except (BadValue, KeyConflict):  # Or every later run would stop here too.
                text = "Error: the call ended, and its result can't be shown."
                log.add(ctx, ToolResult((Text(text),), call.id, call.name, "error", handle.id))
        elif log.run:
            log.add(ctx, calls.refusal(call, "abandoned", "the run ended first"))
        else:
            text = "Error: the conversation was forked before this call's result was known."
            log.add(ctx, ToolResult((Text(text),), call.id, call.name, "interrupted"))
    if log.run is not None:
        log.add(ctx, replace(ended, message=storable(ended.message)))
