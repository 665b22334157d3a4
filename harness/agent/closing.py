"""Leaves a conversation valid after a run that stopped anywhere."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from harness.agent import calls
from harness.agent.entries import Ended, SetAside
from harness.agent.exchange import hooks_of
from harness.agent.history import is_input
from harness.agent.line import Line
from harness.agent.log import Log
from harness.agent.model import ToolCall, ToolResult
from harness.agent.offer import speaker_of
from harness.define.context import Context
from harness.define.errors import BadValue, DefinitionError, KeyConflict
from harness.define.values import storable


async def close_run(ctx: Context, log: Log, agent: Any, ended: Ended) -> None:
    """Put its open request on record, and give each of its calls its one result."""
    if log.requesting:
        line = Line(ctx, log, agent)
        with suppress(DefinitionError):
            line.agent = speaker_of(ctx.harness.registry, log, agent)
        line.close("cut_off", "the run ended")
    for key, call in log.unanswered().items():
        await _close_call(ctx, log, key, call, agent.result_chars_max)
    if log.run is not None:
        _set_aside_unvetted(ctx, log)
        log.add(ctx, replace(ended, message=storable(ended.message)))


async def _close_call(ctx: Context, log: Log, key: str, call: ToolCall, chars_max: int) -> None:
    result: ToolResult
    if log.run is None:
        text = "Error: the conversation was forked before this call's result was known."
        result = calls.plain_result(call, text, "interrupted")
    elif handle := await ctx.harness.handle(f"{log.run}/{key}"):
        try:
            tool = ctx.harness.registry.definitions.get(call.name)
            return log.add(ctx, calls.result_of(call, await handle.outcome(), chars_max, tool))
        except (BadValue, KeyConflict):  # Or every later run would stop here too.
            text = "Error: the call ended, and its result can't be shown."
            result = replace(calls.plain_result(call, text, "error"), task=handle.id)
    else:
        result = calls.refusal(call, "abandoned", "the run ended first")
    log.add(ctx, result)


def _set_aside_unvetted(ctx: Context, log: Log) -> None:
    """Input whose guard failed or was aborted must not ride in behind the next input."""
    history = log.history
    if history.unvetted and hooks_of(ctx.harness.registry):
        first = len(history.messages) - history.unvetted
        tail = history.tail()
        own = tuple(at for at, m, run in tail if at >= first and run == log.run and is_input(m))
        if own:
            log.add(ctx, SetAside("blocked", own))
