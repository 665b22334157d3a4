"""Whose turn it is in a conversation, and the instructions and tools that its model is given."""

import logging
from inspect import isawaitable
from typing import Any

import msgspec

from harness.agent.log import Log, logs_of
from harness.agent.toolbox import agent_of, names_of
from harness.agent.transcript import conversation_of
from harness.define.context import Context
from harness.define.errors import Blocked, DefinitionError
from harness.define.handle import Handle
from harness.define.registry import Registry
from harness.define.values import storable
from harness.rules.records import Record


def speaker_of(registry: Registry, log: Log, agent: Any) -> Any:
    """The agent that answers: the one that was handed the conversation, or else the run's own."""
    if (name := log.settings.agent) is None:
        return agent
    speaker = agent_of(registry.definitions.get(name))
    # The host may have chosen that agent for what it can't do, so its choice isn't passed over.
    if speaker is None and not log.settings.by_model:
        raise DefinitionError(
            f"{log.id} is set to {name}, which isn't installed: install it, or clear the setting "
            "with `configure(agent=None)`"
        )
    return speaker or agent


def listed_tools(log: Log, speaker: Any) -> tuple[str, ...] | None:
    """The names of the tools that are allowed now, or None if a function gives them."""
    if log.settings.tools is not None:
        return log.settings.tools
    return speaker.tools if speaker.choose_tools is None else None


async def tool_names(ctx: Any, log: Log, speaker: Any) -> tuple[str, ...]:
    """The names of the tools that are allowed now."""
    if (listed := listed_tools(log, speaker)) is not None:
        return listed
    chosen = await made if isawaitable(made := speaker.choose_tools(ctx)) else made
    # Sorted, since the same tools in another order would miss the provider's cache.
    return tuple(sorted(names_of(chosen, speaker.name)))


async def instructions_of(ctx: Context, log: Log, speaker: Any) -> str:
    """A function's instructions last until a run, the state or a setting is new.

    So a clock in them doesn't spoil the provider's cache at each turn.
    """
    if log.settings.instructions is not None:
        return log.settings.instructions
    if isinstance(speaker.instructions, str):
        return speaker.instructions
    log.states.catch_up(ctx.harness.journal)
    if log.offered.answered_at == log.revision:
        return log.offered.written
    text = await made if isawaitable(made := speaker.instructions(ctx)) else made
    if not isinstance(text, str):
        raise DefinitionError(f"`instructions` of {speaker.name} gave {text!r:.100}: return text")
    return storable(text)


def metadata_of(h: Any, id: str) -> Any:
    """What the committed work with this id sees as `ctx.metadata`."""
    return msgspec.json.decode(h.journal.record(id.partition("/")[0]).metadata) or {}


class _NotRunning(Exception):
    pass


class _Parked:
    """What a `tools` function can read of a run's context while the run waits for its calls."""

    def __init__(self, h: Any, run: Record) -> None:
        self.harness, self.deps, self.id, self.name = h, h.deps, run.id, run.name
        self.metadata = metadata_of(h, run.id)
        self.scratch: dict[Any, Any] = {}
        self.entries = None

    def __getattr__(self, name: str) -> Any:
        raise _NotRunning(name)


def can_be_withdrawn(call: Record, registry: Registry, *, reruns: bool) -> bool:
    """Whether a call has yet to begin or, with `reruns`, would begin again.

    A task that has begun only goes on. A call that has begun and lost its code is blocked like any
    other work, since an abort would end it with nothing left to find out what it did.
    """
    again = reruns and call.kind == "tool" and call.name in registry.definitions
    return not call.stopping and (call.began_ms is None or again)


async def withdraw_calls(h: Any, log: Log, *, reruns: bool) -> None:
    """Abort the calls that can be withdrawn, if their tools are no longer allowed."""
    records = (h.journal.record(f"{log.run}/{key}") for key in log.unanswered())
    calls = [call for call in records if call and can_be_withdrawn(call, h.registry, reruns=reruns)]
    run = h.journal.record(log.run) if calls else None
    if run is not None and (allowed := await _allowed_while_parked(h, log, run)) is not None:
        for call in calls:
            if call.name not in allowed:
                await h.abort(Handle(call.id, h))


async def check_still_allowed(ctx: Any) -> None:
    """Block an approved call if its tool has been taken away while it waited for the person."""
    h = ctx.harness
    run = h.journal.record(ctx.caller.id)
    if run is not None and (id := conversation_of(run)):
        log = await logs_of(h).fetch(h, id)
        # A hook around a request can make calls too, and those aren't of the offer.
        if ctx.id.rpartition("/")[2] in log.open:
            allowed = await _allowed_while_parked(h, log, run)
            if allowed is not None and ctx.name not in allowed:
                raise Blocked(f"{ctx.name} is no longer offered")


async def _allowed_while_parked(h: Any, log: Log, run: Record) -> tuple[str, ...] | None:
    """The tools that a run may use now, or None if only its own code could tell."""
    if not (agent := agent_of(h.registry.definitions.get(run.name))):
        return None
    try:
        return await tool_names(_Parked(h, run), log, speaker_of(h.registry, log, agent))
    except _NotRunning:  # The function does durable work, so its last choice stands.
        return None
    except Exception:
        logging.getLogger("harness").exception("can't tell which tools %s may use", run.id)
        return ()
