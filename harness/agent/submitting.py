"""A submission as plain work with an id, which a harness or a client can start."""

from typing import Any, TypeVar, get_args

from harness.agent.agent import Agent, Prompt
from harness.agent.run import WhenBusy, check_prompt
from harness.define.errors import BadValue
from harness.define.tool import Call, Work

T = TypeVar("T")


def check_conversation_id(id: object) -> None:
    """Refuse what a host can't call a conversation."""
    if not isinstance(id, str) or not id:
        raise BadValue(f"a conversation's id must be text that isn't empty, not {id!r}")
    if id.startswith("@"):
        raise BadValue(f"ids that start with @ are those of subagents' conversations: not {id!r}")


def describe_submission(
    conversation: str,
    agent: Agent[T] | str,
    prompt: Prompt,
    *,
    when_busy: WhenBusy = "queue",
    id: str | None = None,
) -> tuple[Work[T], str | None]:
    """The work that gives a conversation input, and the id to start it with.

    `agent` is an `Agent`, or its name where its code isn't at hand and the prompt is text.
    """
    check_conversation_id(conversation)
    if when_busy not in get_args(WhenBusy):
        raise BadValue(f"`when_busy` must be 'queue', 'steer' or 'reject', not {when_busy!r}")
    if id is not None:
        if not isinstance(id, str) or not id:
            raise BadValue(f"a submission's id must be text that isn't empty, not {id!r}")
        # Escaped, so that no two pairs of a conversation and an id give the same run.
        id = f"{conversation}#{id.replace('%', '%25').replace('#', '%23')}"
    given: dict[str, Any] = {"conversation": conversation, "when_busy": when_busy}
    if isinstance(agent, str):
        check_prompt(prompt if isinstance(prompt, str) else None)
        return Call(agent, {"prompt": prompt, **given}), id
    return agent(prompt, **given), id
