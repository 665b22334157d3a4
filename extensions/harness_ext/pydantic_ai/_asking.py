"""Turns what a run of Pydantic AI waits for into questions."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, cast

import anyio
from pydantic import JsonValue
from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ToolApproved,
    ToolDenied,
)
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_ai.messages import ToolCallPart

from harness import Failed
from harness.extend import ask_approval
from harness_ext._frameworks.run import Run
from harness_ext._frameworks.values import plain
from harness_ext.pydantic_ai._run import AgentRun


def defer_as_before(run: Run, turn: int, id: str) -> None:
    """Once a call has been asked about, the answer decides, whatever its tool says now."""
    if run.ahead(turn, id, "approve") or run.ahead(turn, "handled"):
        raise ApprovalRequired
    if run.ahead(turn, id, "ask"):
        raise CallDeferred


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
                id = call.tool_call_id
                step = run.ahead(turn, id, call.tool_name) if asker is approve else None
                if step and step.ending and not run.ahead(turn, id, "approve"):
                    approvals[id] = ToolApproved()  # It was made before its tool wanted approval.
                    continue
                key = await run.key(turn, id, asker.__name__)
                group.start_soon(asker, call, key)
    return requests.build_results(approvals=approvals, calls=results)


class Waiter(ExternalEventWaiter):
    """A resume token is the id of a question."""

    def __init__(self, running: Callable[[], AgentRun]) -> None:
        self._running = running

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        run = self._running()
        if name in run.handlers:
            await run.ctx.memo(await run.key(run.turn, "handled"), name)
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
