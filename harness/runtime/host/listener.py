"""Applies the commands that other processes leave, each exactly once."""

import functools
import logging
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, assert_never

import msgspec

from harness.define.errors import BadValue, DefinitionError, HarnessError, JournalError
from harness.define.handle import Handle
from harness.define.outcome import Failed
from harness.define.tool import Call
from harness.define.values import storable
from harness.journal import Wanted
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
_IN_VAIN = "not_found", "closed", "expired", "cancelled"
_BELL_PATIENCE_SECONDS = 1  # A doorbell can be deleted, and a notification lost.
_BURST_SECONDS = 0.1  # How long applied commands may stay, so that many are dropped at once.


class Listener:
    """A command's reply commits with its effect."""

    def __init__(self, runner: Runner, operations: Operations, pruning: Pruning) -> None:
        self._runner, self._operations, self._store = runner, operations, runner.store
        self._pruning, self._eraser = pruning, pruning.eraser
        self._applied: list[int] = []  # The numbers of the commands that are to be dropped.
        self._took_all = False  # Whether the last lot was all that waited.

    async def listen(self) -> None:
        """Apply commands as they come, until this is cancelled."""
        runner, loop = self._runner, self._runner.loop
        while not runner.life.is_over:
            if prunes := await self._apply_all(lingers=not loop.virtual):
                number, command = prunes[0]
                with suppress(Closing):  # The next runner goes on with it.
                    self._reply(command, await self._reply_to(command))
                    self._applied.append(number)
                    await self.drop_applied()
            elif self._store.doorbell is None:
                await loop.wait(loop.flag(), _POLL_SECONDS)
            else:
                patience = math.inf if loop.virtual else _BELL_PATIENCE_SECONDS
                await loop.wait_readable(self._store.doorbell, patience)

    async def apply_backlog(self) -> None:
        """Apply the commands that are waiting now, however many more keep coming."""
        await self._apply_all(only_backlog=True)

    async def _apply_all(
        self, *, lingers: bool = False, only_backlog: bool = False
    ) -> list[tuple[int, commands.Prune]]:
        """Apply commands until there are none, except the slow prunes, which it gives.

        With `lingers`, it also waits a moment for more.
        """
        while not self._runner.life.is_over:
            with self._eraser.applying_commands():
                prunes = await self._apply_burst(time.monotonic() + _BURST_SECONDS * lingers)
                if self._runner.life.is_over:
                    break
                if prunes is not None and not self._applied:
                    return prunes
                await self.drop_applied()
            if prunes is None:  # Outside the block, whose end an earlier deletion may wait for.
                await self._eraser.catch_up()
                await self._runner.barrier.durable()
            elif only_backlog and self._took_all:
                break
        return []

    async def _apply_burst(self, until: float) -> list[tuple[int, commands.Prune]] | None:
        """Apply the oldest commands, and those that follow until then. It gives the prunes.

        None says that it has come to a command which must wait for a deletion.
        """
        store, loop = self._store, self._runner.loop
        seen, prunes = set[str | None](), []
        waiting = await loop.answer(store.fetch_commands) if store.remote else store.commands()
        if waiting is None:
            lot = await loop.in_thread(lambda: self._sort(store.commands(), seen))
        else:
            lot = await self._sorted(waiting, seen)
        while lot:
            if store.remote:
                wanted = _wanted_by((each for _, each in lot), self._operations)
                await self._runner.reads.fetch(wanted)
            for number, command in lot:
                if self._runner.life.is_over:
                    return []
                if isinstance(command, commands.Prune | commands.Delete | commands.Erase):
                    until = 0  # It waits for the drop.
                if isinstance(command, commands.Prune):
                    prunes.append((number, command))
                    continue
                if command is not None:
                    if self._needs_a_deleted_id(command):
                        return None
                    reply = await self._reply_to(command)
                    if reply.error is not None and self._runner.life.is_over:
                        return []  # The close may be the cause, so it stays for the next runner.
                    self._reply(command, reply)
                self._applied.append(number)
            lot = await self._sorted(await self._commands_after(number, until), seen)
        return prunes

    def _needs_a_deleted_id(self, command: Command) -> bool:
        """Whether it would find work that an earlier command has deleted, and be lost with that."""
        if self._eraser.under_way() is None:
            return False
        ids = [keys.escape(start.id) for start in commands.starts_of(command)]
        ids += commands.places_of(command) if isinstance(command, commands.Send) else []
        return any(map(self._eraser.is_going, ids))

    async def _sorted(
        self, waiting: list[tuple[int, str]], seen: set[str | None]
    ) -> list[tuple[int, Command | None]]:
        if waiting and self._store.remote and not self._store.knows_unanswered(waiting):
            return await self._runner.loop.in_thread(lambda: self._sort(waiting, seen))
        return self._sort(waiting, seen)

    async def _commands_after(self, number: int, until: float) -> list[tuple[int, str]]:
        """The next commands, or none if it is time to drop the earlier ones."""
        store = self._store
        if store.remote and not store.drops_later:
            return []
        if store.doorbell is None or len(self._applied) >= store.COMMANDS_AT_ONCE:
            return []
        while (seconds := until - time.monotonic()) > 0:
            await self._runner.loop.wait_readable(store.doorbell, seconds)
            if (later := store.commands_after(number)) != []:
                return later or []
        return []

    def _sort(
        self, waiting: list[tuple[int, str]], seen: set[str | None]
    ) -> list[tuple[int, Command | None]]:
        """Each command, or None for one that is just to be dropped. `seen` has replies' streams."""
        store, bytes_max = self._store, 4 * sum(len(text) for _, text in waiting)
        self._took_all = (
            len(waiting) < store.COMMANDS_AT_ONCE and bytes_max < store.COMMAND_BYTES_AT_ONCE
        )
        firsts: dict[str | None, tuple[int, Command]] = {}
        for number, text in waiting:
            try:
                command = commands.decode_command(text)
            except (msgspec.DecodeError, RecursionError) as error:
                name = self._store.name
                log.error("%s: dropped a command that this release can't read: %s", name, error)
                continue
            if (stream := commands.reply_stream(command.uid)) not in seen:
                seen.add(stream)
                firsts[stream] = number, command
        # One that a crash left here has its reply, and is not applied again.
        for replied in self._store.latest_of([*filter(None, firsts)]) if firsts else ():
            del firsts[replied]
        new = dict(firsts.values())
        return [(number, new.get(number)) for number, _ in waiting]

    async def drop_applied(self) -> None:
        """Remove the commands that have been applied, once their replies are durable."""
        if self._applied:
            await self._runner.barrier.durable()
            numbers, self._applied = self._applied, []
            drop = functools.partial(self._store.drop_commands, numbers)
            drop() if self._store.drops_later else await self._runner.loop.in_thread(drop)

    def _reply(self, command: Command, reply: Reply) -> None:
        if reply.result is _LATER or isinstance(command, commands.Replied):
            return
        if isinstance(command, commands.Send):
            self._runner.elsewhere.tell_sender(command, reply)
        stream = commands.reply_stream(command.uid)
        if reply.error is not None or reply.result in _IN_VAIN:  # Its sender may not be waiting.
            kind, why = type(command).__name__.lower(), reply.error or reply.result
            id = getattr(command, "id", "")
            facts = self._store.name, kind, id, why, stream
            log.warning("%s: a client's %s %r came to nothing (%s): see %s", *facts)
        # One that can quote some work's id or text names it, so as to be erased with it.
        quotes = isinstance(command, commands.Start | commands.Send) or reply.error is not None
        about = keys.escape(getattr(command, "id", "")) if quotes else ""
        self._runner.writer.entry(stream, msgspec.json.encode(reply).decode(), about)

    async def _reply_to(self, command: Command) -> Reply:
        try:
            return Reply(await self._apply(command))
        except (JournalError, Closing):
            raise
        except Failed as failed:
            return Reply(failed.message, Failed.__name__, failed.code, failed.id)
        except HarnessError as error:
            return Reply(storable(str(error)), type(error).__name__)
        except Exception as error:
            # Such as a validator's own. If it stopped the runner, it would stop each later one.
            return Reply(failures.describe(error), BadValue.__name__)

    async def _retry(self, command: commands.Retry) -> str:
        do, target = self._operations, self._target(command)
        told = retries.Consent(
            command.repeat_interrupted,
            command.repeat_compensated,
            command.ignore_unaccounted,
            command.ignore_restore,
        )
        # A prune that is under way may be waiting for this very command.
        return do.retry(target, told, await do.prepare_retry(target, told, after_prunes=False)).id

    async def _prune(self, command: commands.Prune) -> int:
        chars_max = self._runner.bounds.key_chars_max
        scope = forgetting.scope_of(command.streams, command.keys, chars_max)
        seconds = command.older_than_seconds
        return (await self._pruning.prune(seconds, scope, breathe=self.apply_backlog)).records

    async def _change(self, command: commands.Change) -> Any:
        definition = self._runner.registry.definitions.get(command.name)
        if definition is None or definition.on_change is None:
            raise DefinitionError(
                f"the runner has no {command.name!r} that can change {command.id}: check the "
                "name, or deploy its code"
            )
        return await definition.on_change(self._runner.harness, command.id, command.change)

    def _erase(self, command: commands.Delete | commands.Erase) -> object:
        if self._eraser.has_command(command.uid):  # A crash left it here.
            return _LATER
        if isinstance(command, commands.Delete):
            self._eraser.begin([self._target(command)], alone=True, command=command.uid)
        else:
            work = [self._target(each) for each in command.work]
            entries = command.entries
            if self._store.partition.of > 1:  # Each partition gets them all.
                entries = tuple(seq for seq in entries if seq <= self._runner.writer.durable_seq)
            self._eraser.begin(
                work, command.streams, entries, command.authored, command=command.uid
            )
        return _LATER

    async def _apply(self, command: Command) -> Any:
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
            case commands.Replied():
                return self._runner.elsewhere.take(command)
            case commands.Discard():
                return do.discard(self._target(command))
            case commands.Answer():
                value = msgspec.json.decode(command.value)
                return do.answer(command.id, value, stored=True, sent_ms=self._sent_ms(command))
            case commands.Abort():
                return do.abort(self._target(command), command.reason, command.force)
            case commands.Hold():
                return do.hold(self._target(command), command.held)
            case commands.Settle():
                await self._pruning.until_let_in()
                result = None if command.no_effect else command.result
                return do.settle(self._target(command), result, command.seen)
            case commands.Append():
                return do.append(command.stream, command.entry)
            case commands.Delete() | commands.Erase():
                await self._pruning.until_let_in()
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
            case commands.Retry():
                return await self._retry(command)
            case commands.Prune():
                return await self._prune(command)
            case commands.Change():
                return await self._change(command)
            case _:
                assert_never(command)

    def _target(self, command: commands.About) -> Target:
        if command.twofold:
            raise keys.ambiguity(command.id)
        return Handle(command.id, self._runner.handles) if command.exact else command.id

    def _sent_ms(self, command: commands.Send | commands.Answer) -> int:
        """When it was sent, or 0 if the runner has a clock of its own, as in a simulation."""
        now_ms = self._runner.now_ms()
        return min(command.sent_ms, now_ms) if abs(now_ms - time.time() * 1000) < 1000 else 0

    def _send(self, command: commands.Send) -> str:
        key, chars_max = command.key, self._runner.bounds.key_chars_max
        key = None if key is None else keys.checked(key, "a key", chars_max)
        message = Message(
            command.signal, command.value, key, command.checked, self._sent_ms(command)
        )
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
            order = runner.services.describe(Call(start.name, msgspec.json.decode(start.input)))
        timeout_ms = start.timeout_ms
        if timeout_ms is not None:
            timeout_ms -= max(0, round(time.time() * 1000) - max(start.sent_ms, start.at_ms or 0))
        terms = Terms(timeout_ms, start.priority, start.at_ms)
        return NewWork(start.id, order, start.metadata, terms, uid, start.seed, start.suspect)


def _wanted_by(lot: Iterable[Command | None], do: Operations) -> Wanted:
    """What applying some commands will read."""
    wanted = Wanted()
    for command in lot:
        match command:
            case commands.Start() | commands.Answer() | commands.Hold() | commands.Replied():
                wanted.ids.update(commands.places_of(command))
            case commands.StartAll():
                wanted.add(Wanted.about(start.id for start in command.starts))
            case commands.Send():
                wanted.add(Wanted.about([command.id], command.key and keys.escape(command.key)))
            case commands.About():
                wanted.below.update(commands.places_of(command))
            case commands.Backfill(id=name, since_ms=since_ms, until_ms=until_ms):
                wanted.add(do.schedules.wanted_by_backfill(name, since_ms, until_ms))
            case commands.Erase():
                wanted.below.update(id for each in command.work for id in commands.places_of(each))
    return wanted
