"""Typed state that belongs to a conversation, and that tools change along with their results."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar, cast

import msgspec

from harness.agent.entries import State, decode_entry
from harness.agent.log import Log, logs_of
from harness.agent.loops import on_a_loop
from harness.agent.transcript import conversation_of, runs_above
from harness.define.context import Context
from harness.define.errors import BadValue, DefinitionError, KeyConflict
from harness.define.values import codec_of
from harness.runtime.code.attempt import Attempt

S = TypeVar("S")


def read_state(ctx: Context, cls: type[S]) -> S:
    """A copy of the state of this class in the conversation that this code runs for."""
    log, attempt = _log_above(ctx), cast(Attempt, ctx)
    log.states.catch_up(ctx.harness.journal)
    # An `after_tool` hook has those of the call's body too.
    held = (decode_entry(json) for stream, json in attempt.entries or () if stream == log.stream)
    pending = {entry.name: entry.value for entry in held if isinstance(entry, State)}
    try:
        return value_of(log.states.values | pending, cls)
    except BadValue as error:
        if log.states.holder is ctx and not pending:  # Or `set_state` couldn't mend it.
            log.states.holder = None
        raise attempt.cannot_read(KeyConflict(str(error))) from None


@asynccontextmanager
async def change_state(ctx: Context, cls: type[S]) -> AsyncIterator[S]:
    """Give the state to change in place. It is stored with this call's result, or not at all.

    Until this call ends, other calls wait here, so that none overwrites a change that it missed.
    """
    log = _log_above(ctx)
    states = log.states
    if states.holder is not ctx:
        await wait_for_holder(ctx.harness, log, ctx.id)
        states.holder = ctx
        await ctx.flush()  # What the host, or an earlier phase, has just changed.
    # A run outlasts its calls, so what its hooks change is stored at once.
    at_once = ctx.id == log.run
    try:
        yield (value := read_state(ctx, cls))
        entry = entry_of(ctx.harness, value)
        states.expect_changes(ctx.harness.journal)
        ctx.append(log.stream, entry, at_once=at_once)
        if at_once:
            await ctx.flush()
    finally:
        if at_once and states.holder is ctx:
            states.holder = None


async def wait_for_holder(h: Any, log: Log, waiter: str = "") -> None:
    """Wait until no other work has a change that is yet to be committed."""
    states = log.states
    while (holder := states.holder) is not None and holder.id != waiter:
        if waiter.startswith(holder.id + "/") and not h.journal.record(waiter).background:
            raise DefinitionError(
                f"{waiter} can't change the state while {holder.id}, which started it, has changed "
                "it: make that change after the nested call, or in it"
            )
        if handle := await h.handle(holder.id):
            await handle.outcome()
        if states.holder is holder:
            states.holder = None


def value_of(values: dict[str, Any], cls: type[S]) -> S:
    """The state of a class among stored values. Until it is set, it has its defaults."""
    codec = codec_of(cls)
    if cls.__name__ in values:
        try:  # Code that dropped a field which it doesn't know would erase it at its next change.
            return cast(S, codec.decode_whole(msgspec.json.encode(values[cls.__name__])))
        except BadValue as error:
            remedy = "restore its class, or replace it with `set_state`"
            raise BadValue(f"the conversation's state no longer fits {error}: {remedy}") from None
    try:
        return cls()
    except (TypeError, ValueError) as error:
        raise DefinitionError(
            f"the conversation has no {cls.__name__} yet, and none can be made ({error}): give "
            "each field a default, or call `set_state` first"
        ) from None


def entry_of(h: Any, value: object) -> State:
    """The entry that stores a state."""
    data, _ = codec_of(type(value)).pack(value, h.bounds.value_bytes_max)
    return State(type(value).__name__, msgspec.json.decode(data))


def _log_above(ctx: Context) -> Log:
    h = ctx.harness
    if not on_a_loop():
        raise DefinitionError(f"{ctx.name} uses a conversation's state, so make it an `async def`")
    if Log not in ctx.scratch:  # Kept there, it also stays in memory until this change is in.
        above = (each.conversation for each in runs_above(h.journal, ctx.id))
        own = (record := h.journal.record(ctx.id)) and conversation_of(record)
        if not (id := own or next(above, None)):
            raise DefinitionError(f"{ctx.name} uses a conversation's state, so call it inside one")
        ctx.scratch[Log] = logs_of(h).load(h, id)
    log: Log = ctx.scratch[Log]
    return log
