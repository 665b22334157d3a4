"""Applies the commands that other processes leave, each exactly once."""

import functools
import logging
import math
import time
from contextlib import suppress
from typing import Any, assert_never

import msgspec

from harness.define.errors import BadValue, HarnessError, JournalError
from harness.define.handle import Handle
from harness.define.outcome import Failed
from harness.define.tool import Call
from harness.define.values import storable
from harness.rules import commands, failures, forgetting, keys, orders, retries
from harness.rules.commands import Command, Reply
from harness.rules.orders import Terms
from harness.runtime.core.sending import Message
from harness.runtime.host.assembly import Runner
from harness.runtime.host.operations import NewWork, Operations, Target
from harness.runtime.host.pacing import Closing
from harness.runtime.host.pruning import Pruning

log = logging.getLogger("harness")
_POLL_SECONDS = 0.025  # For a store with no doorbell.
_LATER = object()  # The eraser stores the command, and replies when it has finished.
_BELL_PATIENCE_SECONDS = 1  # A doorbell can be deleted, and a notification lost.


class Listener:
    """A command's reply commits with its effect."""

    def __init__(self, runner: Runner, operations: Operations, pruning: Pruning) -> None:
        self._runner, self._operations, self._store = runner, operations, runner.store
        self._pruning, self._eraser = pruning, pruning.eraser

    async def listen(self) -> None:
        """Apply commands as they come, until this is cancelled."""
        runner, loop = self._runner, self._runner.loop
        while not runner.life.is_over:
            if prunes := await self.apply_all():
                number, command = prunes[0]
                with suppress(Closing):  # The next runner goes on with it.
                    self._reply(command, await self._reply_to(command))
                    await self._drop([number])
            elif self._store.doorbell is None:
                await loop.wait(loop.flag(), _POLL_SECONDS)
            else:
                patience = math.inf if loop.virtual else _BELL_PATIENCE_SECONDS
                await loop.wait_readable(self._store.doorbell, patience)

    async def apply_all(self) -> list[tuple[int, commands.Prune]]:
        """Apply the commands that are waiting now, except the slow prunes, which it gives."""
        while not self._runner.life.is_over:
            with self._eraser.applying_commands():
                if self._store.remote:
                    new, done = await self._runner.loop.in_thread(self._read_lot)
                else:
                    new, done = self._read_lot()
                prunes = []
                for number, command in new:
                    if self._runner.life.is_over:
                        return []
                    if isinstance(command, commands.Prune):
                        prunes.append((number, command))
                    else:
                        self._reply(command, await self._reply_to(command))
                        done.append(number)
                if not done:
                    return prunes
                await self._drop(done)
        return []

    def _read_lot(self) -> tuple[list[tuple[int, Command]], list[int]]:
        """The oldest commands: those to be applied, and the numbers of those to be just dropped."""
        firsts: dict[str | None, tuple[int, Command]] = {}
        numbers = []
        for number, text in self._store.commands():
            numbers.append(number)
            try:
                command = commands.decode_command(text)
                firsts.setdefault(commands.reply_stream(command.uid), (number, command))
            except (msgspec.DecodeError, RecursionError) as error:
                log.error("dropped a command that this release can't read: %s", error)
        # One that a crash left here has its reply, and is not applied again.
        for stream in self._store.latest_of([*filter(None, firsts)]):
            del firsts[stream]
        new = {number for number, _ in firsts.values()}
        return [*firsts.values()], [number for number in numbers if number not in new]

    async def _drop(self, numbers: list[int]) -> None:
        await self._runner.barrier.durable()
        await self._runner.loop.in_thread(functools.partial(self._store.drop_commands, numbers))

    def _reply(self, command: Command, reply: Reply) -> None:
        if reply.result is _LATER:
            return
        stream = commands.reply_stream(command.uid)
        # One that can quote some work's id or text names it, so as to be erased with it.
        quotes = isinstance(command, commands.Start | commands.Send) or reply.error is not None
        about = keys.escape(getattr(command, "id", "")) if quotes else ""
        self._runner.writer.entry(stream, msgspec.json.encode(reply).decode(), about)

    async def _reply_to(self, command: Command) -> Reply:
        try:
            if isinstance(command, commands.Retry):
                await self._operations.until_end_is_durable(self._target(command))
            if isinstance(command, commands.Prune):
                return Reply(await self._prune(command))
            return Reply(self._apply(command))
        except (JournalError, Closing):
            raise
        except Failed as failed:
            return Reply(failed.message, Failed.__name__, failed.code, failed.id)
        except HarnessError as error:
            return Reply(storable(str(error)), type(error).__name__)
        except Exception as error:
            # Such as a validator's own. If it stopped the runner, it would stop each later one.
            return Reply(failures.describe(error), BadValue.__name__)

    async def _prune(self, command: commands.Prune) -> int:
        chars_max = self._runner.bounds.key_chars_max
        scope = forgetting.scope_of(command.streams, command.keys, chars_max)
        seconds = command.older_than_seconds
        return (await self._pruning.prune(seconds, scope, breathe=self.apply_all)).records

    def _erase(self, command: commands.Delete | commands.Erase) -> object:
        if self._eraser.has_command(command.uid):  # A crash left it here.
            return _LATER
        if isinstance(command, commands.Delete):
            self._eraser.begin([self._target(command)], authored=True, command=command.uid)
        else:
            work = [self._target(each) for each in command.work]
            self._eraser.begin(work, command.streams, command.entries, command=command.uid)
        return _LATER

    def _apply(self, command: Command) -> Any:
        do = self._operations
        self._runner.restoration.check_command(command)
        match command:
            case commands.Start():
                return do.start([self._new_work(command, command.uid)])[0].id
            case commands.StartAll():
                do.start([self._new_work(start, command.uid) for start in command.starts])
                return None
            case commands.Send():
                return self._send(command)
            case commands.Discard():
                return do.discard(self._target(command))
            case commands.Answer():
                return do.answer(command.id, msgspec.json.decode(command.value), stored=True)
            case commands.Abort():
                return do.abort(self._target(command), command.reason)
            case commands.Hold():
                return do.hold(self._target(command), command.held)
            case commands.Settle():
                result = None if command.no_effect else command.result
                return do.settle(self._target(command), result, command.seen)
            case commands.Retry():
                told = retries.Consent(
                    command.repeat_interrupted,
                    command.repeat_compensated,
                    command.ignore_unaccounted,
                    command.ignore_restore,
                )
                return do.retry(self._target(command), told).id
            case commands.Append():
                return do.append(command.stream, command.entry)
            case commands.Delete() | commands.Erase():
                return self._erase(command)
            case commands.AddSchedule():
                return do.schedules.add(command.id, command.settings, command.work)
            case commands.RemoveSchedule():
                return do.schedules.remove(command.id)
            case commands.PauseSchedule():
                return do.schedules.pause(command.id, command.paused)
            case commands.Trigger():
                return do.schedules.trigger(command.id, command.uid).id
            case commands.Backfill():
                span = command.since_ms, command.until_ms
                return do.schedules.backfill(command.id, *span, command.repeat_pruned, command.uid)
            case commands.Prune():
                raise HarnessError("a prune is applied in steps")
            case _:
                assert_never(command)

    def _target(self, command: commands.About) -> Target:
        return Handle(command.id, self._runner.handles) if command.exact else command.id

    def _send(self, command: commands.Send) -> str:
        key, chars_max = command.key, self._runner.bounds.key_chars_max
        key = None if key is None else keys.checked(key, "a key", chars_max)
        message = Message(command.signal, command.value, key, command.checked)
        start = self._new_work(command.start, command.uid) if command.start else None
        if command.request:
            return self._operations.request(self._target(command), message, start).id
        return self._operations.send(self._target(command), message, start)

    def _new_work(self, start: commands.Start, uid: str) -> NewWork:
        runner = self._runner
        definitions = runner.registry.definitions
        if start.name not in definitions or start.version:  # The client may be ahead of a deploy.
            order = orders.as_stored(start.name, start.input, start.version, definitions)
        else:
            call: Call[object] = Call(start.name, msgspec.json.decode(start.input))
            order = orders.describe(
                call, definitions, runner.bounds.value_bytes_max, runner.handles
            )
        timeout_ms = start.timeout_ms
        if timeout_ms is not None:
            timeout_ms -= max(0, round(time.time() * 1000) - max(start.sent_ms, start.at_ms or 0))
        terms = Terms(timeout_ms, start.priority, start.at_ms)
        return NewWork(start.id, order, start.metadata, terms, uid)
