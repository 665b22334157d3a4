"""The run that the SDK's callbacks belong to."""

from contextvars import ContextVar

from harness.agent import Budget
from harness_ext._frameworks.inputs import Given
from harness_ext._frameworks.run import Options, Owner, Run


class AgentRun(Run):
    """`turn` counts its requests, and `agent` follows its handoffs."""

    def __init__(
        self,
        owner: Owner,
        agent: str,
        given: Given,
        in_order: bool,
        budget: Budget | None = None,
        requests: Options | None = None,
    ) -> None:
        super().__init__(owner, agent, budget, given, in_order)
        self.requests, self.turn = requests, 0
        self.names: dict[str, str] = {}  # Of the tools in the last reply, by the calls' ids.


running = ContextVar[AgentRun | None]("the run that is in progress", default=None)


def current_run() -> AgentRun | None:
    """None outside a harness. An agent that the SDK runs as a tool gets a run in that call."""
    if (owner := Owner.current()) is None:
        return None
    if (run := running.get()) is not None and run.owner is owner:
        return run
    if AgentRun not in owner.runs:
        requests = run.requests if run else None
        owner.runs[AgentRun] = AgentRun(owner, owner.ctx.name, Given(), True, requests=requests)
    return owner.runs[AgentRun]  # type: ignore[no-any-return]
