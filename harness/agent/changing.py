"""Makes the changes to a conversation that clients ask for. One that is made again does no harm."""

from typing import Any, assert_never, get_args

import msgspec

from harness.agent.agent import Agent
from harness.agent.conversations import conversation
from harness.agent.entries import Added, Setting, Settings, State
from harness.agent.log import logs_of
from harness.agent.toolbox import agent_of
from harness.define.errors import DefinitionError
from harness.runtime.host.harness import Harness


class Fork(msgspec.Struct, frozen=True, tag="fork"):
    """Fork the conversation to this id."""

    id: str
    at: int | None


Change = Added | Settings | State | Fork
_decode = msgspec.json.Decoder(Change).decode


async def make(h: Harness, agent: Agent[Any], id: str, data: msgspec.Raw) -> str | None:
    """Make a change, or else give the id of the work whose end it has to wait for."""
    chat = await conversation(h, id, agent)
    match change := _decode(data):
        case Added():
            await chat.add(*change.messages, id=change.id)
        case Settings():
            await chat.configure(**_overrides(h, change))
        case State():
            return await _set_state(h, id, change)
        case Fork():
            await chat.fork(change.id, at=change.at)
        case _:
            assert_never(change)
    return None


def _overrides(h: Harness, settings: Settings) -> dict[str, Any]:
    given = {
        name: value
        for name in get_args(Setting)
        if (value := getattr(settings, name)) is not None or name in settings.cleared
    }
    if settings.agent is not None:
        given["agent"] = agent_of(h.registry.definitions.get(settings.agent))
        if given["agent"] is None:
            raise DefinitionError(f"{settings.agent!r} isn't an agent that the runner has")
    return given


async def _set_state(h: Harness, id: str, entry: State) -> str | None:
    log = await logs_of(h).fetch(h, id)
    # To wait here would hold up every other command, and the holder may be waiting for one.
    while (holder := log.states.holder) is not None:
        handle = await h.handle(holder.id)
        if handle and (record := h.journal.record(handle.id)) and record.ended_ms is None:
            return handle.id
        if log.states.holder is holder:
            log.states.holder = None
    log.states.expect_changes(h.journal)
    await h.append(log.stream, entry)
    return None
