"""Applies the commands that other processes leave, each exactly once."""

import functools
import logging
from typing import TYPE_CHECKING

import msgspec

from harness.define.errors import BadValue, HarnessError, JournalError
from harness.define.tool import Call
from harness.define.values import storable
from harness.rules import commands, keys
from harness.rules.commands import Command, Reply
from harness.runtime import failures, inheritance, pruning, starting

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

log = logging.getLogger("harness")
_POLL_SECONDS = 0.025  # Only for a store with no doorbell.


async def listen(k: "Scheduler") -> None:
    """Apply commands as they come, until this is cancelled."""
    while not k.closing:
        if prunes := await apply_all(k):
            await _prune(k, *prunes[0])
        elif k.store.doorbell is None:
            await k.loop.wait(k.loop.flag(), _POLL_SECONDS)
        else:
            await k.loop.wait_readable(k.store.doorbell)


async def apply_all(k: "Scheduler") -> list[tuple[int, commands.Prune]]:
    """Apply the commands that are waiting now, except the prunes, which are slow. Gives those."""
    while not k.closing:
        prunes, done, applied = [], [], set()
        for number, text in k.store.commands():
            try:
                command = commands.decode_command(text)
            except (msgspec.DecodeError, RecursionError) as error:
                log.error("dropped a command that this release can't read: %s", error)
                done.append(number)
                continue
            # Its reply commits with its effect, so one that a crash left here is not applied again.
            if command.uid in applied or k.store.latest(stream=commands.reply_stream(command.uid)):
                done.append(number)
            elif isinstance(command, commands.Prune):
                prunes.append((number, command))
            else:
                _store_reply(k, command, _reply_to(k, command))
                applied.add(command.uid)
                done.append(number)
        if not done:
            return prunes
        await _drop(k, done)
    return []


async def _prune(k: "Scheduler", number: int, command: commands.Prune) -> None:
    count = await pruning.prune(k, command.older_than_seconds, functools.partial(apply_all, k))
    _store_reply(k, command, Reply(str(count)))
    await _drop(k, [number])


async def _drop(k: "Scheduler", numbers: list[int]) -> None:
    await k.barrier.durable()
    await k.loop.in_thread(functools.partial(k.store.drop_commands, numbers))


def _store_reply(k: "Scheduler", command: Command, reply: Reply) -> None:
    stream = commands.reply_stream(command.uid)
    k.writer.event("", "entry", msgspec.json.encode(reply).decode(), 0, stream)


def _reply_to(k: "Scheduler", command: Command) -> Reply:
    try:
        return Reply(_apply(k, command))
    except JournalError:
        raise
    except HarnessError as error:
        return Reply(storable(str(error)), type(error).__name__)
    except Exception as error:
        # Such as a validator's own. If it stopped the runner, it would stop every later one too.
        return Reply(failures.describe(error), BadValue.__name__)


def _apply(k: "Scheduler", command: Command) -> str:
    match command:
        case commands.Start():
            return _start(k, command)
        case commands.Send():
            record, key = k.table.resolve(command.id), command.key
            k.mail.check_signal(record, command.signal, command.value)
            key = None if key is None else keys.checked(key, "a key", k.bounds.key_chars_max)
            return k.mail.send(record, command.signal, command.value, key)
        case commands.Answer():
            value = msgspec.json.decode(command.value)
            return k.mail.answer(k.table.resolve(command.id), value, stored=True)
        case commands.Abort():
            record = k.table.resolve(command.id)
            return "aborted" if k.request_abort(record) else "closed" if record else "not_found"
        case commands.Retry() if record := k.table.resolve(command.id):
            told = command.repeat_interrupted, command.repeat_compensated
            return inheritance.retry(k, record, command.new_id, *told).id
    raise HarnessError("there is no such work to retry")


def _start(k: "Scheduler", command: commands.Start) -> str:
    id = keys.checked(command.id, "an id", k.bounds.key_chars_max)
    call: Call[object] = Call(command.name, msgspec.json.decode(command.input))
    order = starting.describe(call, k.registry.definitions, k.bounds.value_bytes_max, k.waits)
    if (existing := k.table.record(id)) is not None:
        starting.check_same(existing, order, k.waits)
        return id
    if order.refusal is not None and order.refusal.code != "unknown_tool":
        raise BadValue(order.refusal.message)
    # The client may be ahead of a deploy, so work with an unknown name waits for its code.
    order.refusal = None
    return starting.start_root(k, id, order, command.metadata).id
