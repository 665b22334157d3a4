"""Keeps the first run's verdict on a call's arguments, whatever parameters its tool has today."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from pydantic import ValidationError
from pydantic_ai import ModelRetry, ToolCallPart, ToolFailed

from harness_ext._frameworks.ledger import describe
from harness_ext.pydantic_ai._run import AgentRun


async def as_before(
    run: AgentRun, turn: int, call: ToolCallPart, validate: Callable[[], Awaitable[dict[str, Any]]]
) -> dict[str, Any]:
    """The arguments to go on with. Another verdict would have the call made twice."""
    id = call.tool_call_id
    run.called[id] = call.tool_name  # A wrapper may rename it on the way to its step.
    run.awaited.pop(id, None)  # A call in the background may begin turns later.
    was_asked = any(run.ahead(turn, id, each) for each in ("approve", "ask"))
    stored = run.ahead(turn, id, call.tool_name)
    try:
        args = await validate()
    except (ValidationError, ModelRetry, ToolFailed) as error:
        if stored is not None:
            run.check_ended(stored)
            return msgspec.json.decode(stored.input, type=dict[str, Any])
        if was_asked:
            return call.args_as_dict()  # If it is granted, they are validated again.
        await run.ctx.memo(await run.key(turn, id, "@invalid"), describe(error))
        raise
    if not (stored or was_asked) and run.ahead(turn, id, "@invalid"):
        raise ModelRetry(await run.ctx.memo(await run.key(turn, id, "@invalid"), ""))
    return args
