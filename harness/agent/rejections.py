"""Keeps input that a provider or a guard won't take from failing every later turn."""

from collections.abc import Iterator

import attrs

from harness.agent.entries import SetAside, Why
from harness.agent.history import FROM_HOST, has_files, is_input
from harness.agent.ledger import Unanswered, stop
from harness.agent.line import Line
from harness.agent.log import Log
from harness.agent.model import (
    ContextOverflow,
    InputRejected,
    Message,
    ModelError,
    ModelMessage,
    Request,
    ToolResult,
)


def give_up(line: Line, why: Why, message: str, *, only_input: bool = False) -> Unanswered:
    """Set aside what has come since the model's last reply, and give the run's end.

    Any of it may be the cause, unless `only_input` narrows that to this run's input.
    """
    log, unanswered = line.log, stop(why, message)
    if only_input:
        tail = log.history.tail()
        positions = tuple(at for at, each, run in tail if run == log.run and is_input(each))
    else:
        new = log.history.new()
        positions = tuple(at for at, each in new.items() if not _stays(each))
    log.add(line.ctx, SetAside(why, positions, ends=unanswered.ended))
    return unanswered


def _stays(message: Message) -> bool:
    return getattr(message, "note", False) or _has_calls(message)


def _has_calls(message: Message) -> bool:
    """A retried run's calls are new again, and without them its model would repeat them."""
    return isinstance(message, ModelMessage) and bool(message.calls)


async def ask_leaving_out(line: Line, request: Request) -> ModelMessage:
    """Ask. If the provider won't take the request, look for something that it takes it without.

    Nothing is set aside until a request without it has had a reply, so a wrong key costs no input.
    """
    log = line.log
    try:
        return await line.ask(request, [*log.history.new().values()])
    except ModelError as error:
        if not _may_be_about_input(line, error):
            raise
        failure = error
    rejected = isinstance(failure, InputRejected)
    for edit in dict.fromkeys(edit for edit in _suspects(log, rejected) if edit.positions):
        messages, new = log.history.preview(edit)
        if not messages or isinstance(messages[-1], ModelMessage):
            continue
        try:
            reply = await line.ask(attrs.evolve(request, messages=messages), new)
        except ModelError as error:
            if not _may_be_about_input(line, error):
                raise
        else:
            log.add(line.ctx, edit)
            return reply
    raise give_up(line, "rejected", str(failure), only_input=True) if rejected else failure


def _may_be_about_input(line: Line, error: ModelError) -> bool:
    if error.retryable or isinstance(error, ContextOverflow) or not line.from_model(error):
        return False
    return isinstance(error, InputRejected) or not error.billed


def _suspects(log: Log, rejected: bool) -> Iterator[SetAside]:
    """What to try a request without, the smallest losses first. The run's own input stays."""
    messages, tail = log.history.messages, list(log.history.tail())
    own = {at for at, each, run in tail if run == log.run and is_input(each)}
    files = tuple(at for at, each in enumerate(messages) if has_files(each) and at not in own)
    earlier = [(at, each) for at, each, run in tail if run not in (log.run, FROM_HOST)]
    yield SetAside("rejected", tuple(at for at, each in earlier if is_input(each)))
    yield SetAside("rejected", tuple(at for at in files if at >= log.history.tail_start), True)
    yield SetAside("rejected", files, only_files=True)
    yield SetAside("rejected", tuple(at for at, _ in earlier))
    if rejected:
        yield SetAside("rejected", tuple(at for at, m, _ in tail if isinstance(m, ToolResult)))
    if rejected or any(run == FROM_HOST for _, _, run in tail):
        own |= {at for at, each, run in tail if run == log.run and _has_calls(each)}
        yield SetAside("rejected", tuple(at for at, _, _ in tail if at not in own))
