"""One turn: take in results and input, ask the model, and start the calls that it makes."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from harness.agent import calls, compaction, offer
from harness.agent.calls import ANSWER
from harness.agent.entries import Ended, Sent, Settings, Steering, Summary, Taken
from harness.agent.history import note, user_message
from harness.agent.ledger import Unanswered, stop
from harness.agent.line import Line
from harness.agent.log import Log
from harness.agent.model import (
    Content,
    ContextOverflow,
    ModelError,
    ModelMessage,
    Request,
    ToolCall,
    ToolResult,
)
from harness.agent.recalling import recall
from harness.agent.rejections import ask_leaving_out, give_up
from harness.agent.toolbox import Toolbox, handoff_to, work_of
from harness.define.context import Context
from harness.define.errors import BadValue, Blocked
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.steps import Done
from harness.define.values import codec_of
from harness.rules.orders import is_same_metadata
from harness.rules.records import Record

_TRIES_TO_ANSWER = 4
_NO_ANSWER = object()


class _Input(msgspec.Struct):
    prompt: str | list[Content]


def input_of(run: Record) -> Any:
    """The message that a run was submitted with."""
    return user_message(msgspec.json.decode(run.input, type=_Input).prompt)


def take_news(ctx: Context, log: Log, *, losses: bool = True) -> None:
    """Let the model see what the host has added, and which background work a restart ended."""
    if log.untaken:
        log.add(ctx, Taken(tuple(log.untaken)))
    if not (losses and log.lost):
        return
    for lost in [each for each in log.lost.values() if not each.told]:
        given = f" Its arguments were {lost.arguments}." if lost.arguments not in "{}" else ""
        text = (
            f"[A restart ended the background work {lost.task} ({lost.name}), which {lost.model} "
            f"had started.{given} Its effect is unknown, and it was not started again.]"
        )
        log.add(ctx, note(text))
        log.add(ctx, replace(lost, told=True))


class Turn:
    """It gives `Done`, the calls to wait for, or the seconds to pause before it is taken again."""

    def __init__(self, ctx: Context, log: Log, run: Any, *, may_have_asked: bool) -> None:
        self.ctx, self.log, self.agent = ctx, log, run.agent
        self.line = Line(ctx, log, run.agent, run if run.agent.limited else None)
        self.h = self.line.h
        self._may_have_asked = may_have_asked

    async def take(self, outcomes: Sequence[Outcome[Any]]) -> Done[Any] | list[Handle[Any]] | float:
        """Go on from wherever the log stops."""
        log = self.log
        if log.ending is not None:
            raise Unanswered(log.ending)
        for outcome in outcomes:
            call = log.open.get(outcome.id.rpartition("/")[2])
            if call is not None and call.id not in log.results:
                tool = self.h.registry.definitions.get(call.name)
                log.add(self.ctx, calls.result_of(call, outcome, self.agent.result_chars_max, tool))
        while True:
            if log.open and (handles := await self._start_calls()):
                return handles
            if (answer := await self._answer()) is not _NO_ANSWER:
                return await self._finish(answer)
            self._take_input()
            try:
                await self._ask()
            except ContextOverflow:
                pass  # The log says so, and the next attempt makes room.
            except ModelError as error:
                return self._pause_after(error)
            except Blocked as error:
                # Results that the model has read were not what a guard of its output objects to.
                read = self.line.reply is not None
                self.line.close("cut_off", "a hook blocked its reply")
                why = str(error) or "a hook blocked it"
                raise give_up(self.line, "blocked", why, only_input=read) from None

    async def tidy(self, run: Any) -> Done[Any] | float:
        """Reset the conversation, or compact all but its last messages."""
        log, messages = self.log, self.log.history.messages
        if run.action == "reset":
            log.add(self.ctx, Summary("", len(messages)))
        elif not log.summaries and (cut := compaction.cut_keeping(log.history, run.keep)):
            self.line.agent = offer.speaker_of(self.h.registry, log, self.agent)
            self._note_lost_request(Request("", messages[:cut], turn=None))
            try:
                if not await compaction.compact(self.line, cut):
                    raise stop("model_error", "no whole summary came, so the history is kept")
            except ModelError as error:
                return self._pause_after(error)
        return await self._finish(None)

    async def _start_calls(self) -> list[Handle[Any]]:
        """Start the last reply's calls. A handoff or an answer waits for the others' results."""
        ctx, log, handles = self.ctx, self.log, []
        for key, call in (unanswered := log.unanswered()).items():
            if call.name == ANSWER:
                continue
            if definition := self.h.registry.definitions.get(call.name):
                handles.append(ctx.start(work_of(definition, call.arguments), key=key))
            elif ctx.restarted and (begun := await ctx.child(key)):  # Its code has gone since.
                handles.append(begun)
        if not handles:
            for call in unanswered.values():
                typed = call.name == ANSWER and self.agent.answer_codec
                log.add(ctx, self._check_answer(call) if typed else await self._hand_off(call))
        return handles

    async def _hand_off(self, call: ToolCall) -> ToolResult:
        log, target = self.log, handoff_to(call.name, self.h.registry.definitions)
        handed = (r for r in log.results.values() if r.task is None and r.error is None)
        if any(result.name != ANSWER for result in handed):
            return calls.refusal(call, "blocked", "another of these calls handed off first")
        if target is None or call.name not in (await self._toolbox()).names:
            return calls.refusal(call, "unknown_tool", f"{call.name} is no longer offered")
        change = Settings(target.name, cleared=("instructions", "tools"), by_model=True)
        log.add(self.ctx, change)
        return calls.plain_result(
            call, f"The conversation is handed to {target.name}: that is you."
        )

    def _typed_answer(self, call: ToolCall) -> Any:
        arguments = msgspec.json.decode(call.arguments)
        if arguments and "answer" not in arguments:  # Models often leave out the wrapper.
            fields = codec_of(self.agent.answer).schema.get("properties", ())
            arguments = {"answer": arguments} if arguments.keys() <= {*fields} else arguments
        return self.agent.answer_codec.convert(arguments, strict=False).answer

    def _ends_run(self, call: ToolCall) -> bool:
        """Whether a call asks for the run to end, and hasn't failed."""
        if (result := self.log.results.get(call.id)) and result.error is not None:
            return False
        definition = self.h.registry.definitions.get(call.name)
        return call.name == ANSWER or getattr(definition, "ends_run", False)

    def _check_answer(self, call: ToolCall) -> ToolResult:
        try:
            for each in self.log.open.values():
                if each.name == ANSWER:
                    self._typed_answer(each)
        except BadValue as error:
            return calls.refusal(call, "invalid_arguments", str(error))
        if not all(map(self._ends_run, self.log.open.values())):
            why = "it came with other calls. Read their results, and then give your answer alone"
            return calls.refusal(call, "blocked", why)
        return calls.plain_result(call, "Accepted.")

    async def _answer(self) -> Any:
        """The run's result, if the last reply has given it."""
        log, reply = self.log, self.log.reply
        if reply is None:
            return _NO_ANSWER
        if (made := log.calls) and all(map(self._ends_run, made)):
            return await self._result_of(next((c for c in made if c.name == ANSWER), made[0]))
        if not made and reply.stop == "length":
            cut_off = Ended("unanswered", "length", "the reply reached the model's limit on output")
            raise Unanswered(self.line.ledger.over_budget() or cut_off)
        if not made and reply.stop == "refusal":
            raise give_up(self.line, "refusal", "the model refused to answer")
        typed = self.agent.answer_codec is not None
        if not made and not typed and reply.text:
            return reply.text
        if log.misses >= _TRIES_TO_ANSWER:
            what = "answer of the right type" if typed else "answer that wasn't empty"
            raise stop("no_answer", f"the model gave no {what} in {log.misses} tries")
        if not made:
            empty = "Your reply was empty. Go on, or give your answer."
            log.add(self.ctx, note(f"To finish, call the tool {ANSWER}." if typed else empty))
        return _NO_ANSWER

    async def _result_of(self, call: ToolCall) -> Any:
        if call.name == ANSWER:
            return self._typed_answer(call)
        outcome = await (await self.h.handle(self.log.results[call.id].task)).outcome()
        if self.agent.answer is not str:
            return outcome.value
        # What the model would be told of changed arguments is no part of the answer.
        return calls.result_of(call, outcome.replace(arguments=None), 2**62).text

    async def _finish(self, answer: Any) -> Done[Any]:
        ended = Ended("done")
        if over := self.line.ledger.over_budget():
            await self.ctx.details(ended := replace(over, status="done"))
        # With the result, or a rerun would take this run for one that has yet to begin.
        self.log.add(self.ctx, ended, at_once=False)
        return Done(answer)

    def _take_input(self) -> None:
        ctx, log = self.ctx, self.log
        take_news(ctx, log)
        for submission in list(log.steering):
            record = self.h.journal.record(submission)
            # Somebody else's input waits for a run of its own, or it would act with these rights.
            if record is not None and not record.stopping and self._has_same_metadata(submission):
                log.add(ctx, input_of(record))
                log.add(ctx, Steering(submission, taken=True))
        if isinstance(log.history.messages[-1], ModelMessage):
            log.add(ctx, note("[Go on.]"))

    def _has_same_metadata(self, submission: str) -> bool:
        return is_same_metadata(self.ctx.metadata, offer.metadata_of(self.h, submission))

    def _note_lost_request(self, request: Request) -> None:
        """A request may have been sent ahead of its record, and then a rerun assumes it was."""
        if self._may_have_asked:
            log, line, self._may_have_asked = self.log, self.line, False
            if not (log.requesting or log.records_first or line.ledger.over_budget()):
                size = len(request.messages), line.input_tokens(request)[0], request.turn is None
                log.add(self.ctx, Sent(line.agent.name, line.agent.model.name, *size))
            line.close("cut_off", "a restart cut the request off")

    async def _toolbox(self, speaker: Any = None) -> Toolbox:
        """The tools that are allowed now, of the agent whose turn it is now."""
        speaker = speaker or offer.speaker_of(self.h.registry, self.log, self.agent)
        names = await offer.tool_names(self.ctx, self.log, speaker)
        return speaker.toolbox(names, self.h.registry, self.agent.answer_codec)  # type: ignore[no-any-return]

    async def _request(self) -> Request:
        ctx, log, line = self.ctx, self.log, self.line
        settings = None
        while settings is not log.settings:  # They can change while a function is awaited.
            settings = log.settings
            line.agent = offer.speaker_of(self.h.registry, log, self.agent)
            line.toolbox = toolbox = await self._toolbox(line.agent)
            instructions = await offer.instructions_of(ctx, log, line.agent)
        request = Request(instructions, log.history.messages, toolbox.specs, turn=log.replies)
        if self.agent.answer_codec and (log.misses or len(toolbox.specs) == 1):
            request.force_tool = ANSWER
        return request

    async def _ask(self) -> None:
        ctx, log, line = self.ctx, self.log, self.line
        line.reply = None
        request, revision = await self._request(), log.revision
        self._note_lost_request(request)
        if log.turns >= self.agent.turns_max:
            raise stop("turn_limit", f"no answer came in `turns_max`, {log.turns}, turns")
        overflow = log.overflow
        if not await compaction.make_room(line):
            raise give_up(line, "overflow", f"the request can't be made short enough: {overflow}")
        if log.began and log.began.resumes and not log.turns:
            await recall(ctx, log)  # After making room, which may have hidden its calls too.
        request.messages = log.history.messages
        reply, arguments = calls.mend(
            await ask_leaving_out(line, request), line.model.name, log.call_ids
        )
        allowed: list[str] = []
        if arguments:
            still = (await self._toolbox()).names
            allowed = [spec.name for spec in line.offered if spec.name in still]
        # From here until the calls have started nothing waits, so one commit has all of it.
        log.add(ctx, reply)
        if log.revision != revision:
            log.offered.answered_at = -1
        for call in log.calls:
            if isinstance(why := arguments[call.id], str):
                log.add(ctx, calls.refusal(call, "invalid_arguments", why))
            elif call.name not in allowed:
                offered = ", ".join(allowed) or "none"
                why = f"there is no tool named {call.name}. The tools are: {offered}"
                log.add(ctx, calls.refusal(call, "unknown_tool", why))

    def _pause_after(self, error: ModelError) -> float:
        """How long to wait before the next attempt, unless there is to be none."""
        retry = self.agent.retry
        rounds = -(-self.log.errors // len(self.line.agent.models))
        if not error.retryable or rounds >= retry.attempts:
            raise stop("model_error", str(error))
        return float(max(error.retry_after_seconds or 0, retry.pause_seconds(rounds), 0.001))
