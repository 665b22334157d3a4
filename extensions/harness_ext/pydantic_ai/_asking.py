"""Turns what a run of Pydantic AI waits for into questions."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, cast

import anyio
from pydantic import JsonValue
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolApproved, ToolDenied
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_ai.messages import ToolCallPart

from harness import Failed
from harness.extend import ask_approval
from harness_ext._frameworks.run import Run
from harness_ext._frameworks.values import plain


async def resolve(run: Run, turn: int, requests: DeferredToolRequests) -> DeferredToolResults:
    """Ask about every deferred call at once."""
    approvals: dict[str, ToolApproved | ToolDenied] = {}
    results: dict[str, Any] = {}

    async def approve(call: ToolCallPart, key: str) -> None:
        arguments = plain(call.args_as_dict())
        answer = await ask_approval(run.ctx, call.tool_name, arguments, key=key)
        approvals[call.tool_call_id] = (
            ToolApproved(override_args=answer.arguments and arguments | answer.arguments)
            if answer.granted
            else ToolDenied("The approval was refused" + (answer.reason and f": {answer.reason}"))
        )

    async def ask(call: ToolCallPart, key: str) -> None:
        prompt = f"What is the result of {call.tool_name}({call.args_as_json_str()})?"
        results[call.tool_call_id] = await run.ctx.ask(Any, prompt, key=key)

    async with anyio.create_task_group() as group:
        for calls, asker in (requests.approvals, approve), (requests.calls, ask):
            for call in calls:
                key = await run.key(turn, call.tool_call_id, asker.__name__)
                group.start_soon(asker, call, key)
    return requests.build_results(approvals=approvals, calls=results)


class Waiter(ExternalEventWaiter):
    """A resume token is the id of a question."""

    def __init__(self, running: Callable[[], Run]) -> None:
        self._running = running

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        run = self._running()
        key = await run.key("wait", name)
        token = run.owner.keys.id(key)
        answer: JsonValue = await run.step("send_token", key + ".token", lambda *_: ask(token))
        if answer is not None:
            return answer
        try:
            given: Any = await run.ctx.ask(Any, name, key=key, timeout=timeout)
        except Failed as failed:
            raise ExternalEventError(f"No answer came: {failed.message}") from failed
        return cast(JsonValue, given)
