"""How the code in one partition reaches work in another: by a command, or by reading its record."""

import functools
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from harness.define.handle import Handle
from harness.journal import Reader, Wanted
from harness.rules import commands, keys, partitions, transitions
from harness.rules.commands import Awaited, Reply
from harness.rules.records import Record
from harness.runtime.core.node import Attempt, Node
from harness.runtime.core.table import Table
from harness.runtime.core.waiters import Waiters
from harness.runtime.io.loop import Flag, Loop, protected
from harness.runtime.io.reads import Reads
from harness.runtime.io.writer import Writer

# The least and the most seconds between looks at awaited work. A long look lengthens the pause.
_PAUSES = 0.005, 0.2
_PROMPT_REPLY_MS = 500  # A partition that is running replies well within this.


@protected
class Elsewhere:
    """A command goes out in the commit that records it, and so does its reply: each just once."""

    abort: Callable[[Handle[Any]], Awaitable[bool]]

    def __init__(
        self,
        partition: partitions.Partition,
        whole: Reader,
        loop: Loop,
        reads: Reads,
        writer: Writer,
        table: Table,
        waiters: Waiters,
    ) -> None:
        self.partition, self._whole, self.reads = partition, whole, reads
        self._loop, self._writer, self._table, self._waiters = loop, writer, table, waiters
        self._replies: dict[str, Flag] = {}
        self._asking: dict[object, tuple[Attempt | None, int]] = {}
        self.followed: set[str] = set()
        """The ids of work elsewhere whose end is awaited, which no command will tell of."""
        self.on_follow: Callable[[], None] = lambda: None
        self._pause = _PAUSES[0]
        self._more_followed: Flag | None = None  # None while nothing is followed.

    def record(self, id: str) -> Record | None:
        """The latest record with this stored id, wherever it is."""
        return self._table.record(id) if self.partition.has(id) else self._whole.record(id)

    def existing(self, id: str) -> Record:
        """As `record`, for an id that a handle holds."""
        return self.record(id) or self._table.existing(id)

    async def find(self, id: str) -> Record | None:
        """As `record`, without blocking the event loop."""
        if not self.partition.has(id):
            return await self.reads.run(functools.partial(self._whole.record, id))
        if self.reads.remote and id not in self._table.nodes:
            await self.reads.fetch(Wanted([id]))
        return self._table.record(id)

    async def away(self, target: str | Handle[Any]) -> str | None:
        """The stored id of the work that a caller means, if its place is another partition."""
        if self.partition.of == 1:
            return None
        if isinstance(target, Handle):
            id = target.id
        else:
            id = keys.checked(target, "an id", 2**31)
            if len(keys.meanings(target)) > 1:
                found = keys.either(target, await self.find(id), await self.find(target))
                id = found.id if found else id
        return None if self.partition.has(id) else id

    def post(self, to: str, sender: str, command: commands.Send) -> Raw:
        """Add a command to the next commit. The sender's record holds what this gives for now."""
        command = replace(
            command, uid=uuid.uuid4().hex, sender=sender, sent_ms=round(time.time() * 1000)
        )
        self._post(to, command)
        return Raw(msgspec.json.encode(Awaited(command.uid)))

    def _post(self, to: str, command: commands.Command) -> None:
        self._writer.touch().posted.append((to, commands.encode_command(command)))

    def tell_sender(self, command: commands.Send, reply: Reply) -> None:
        """Pass on the reply to a command that was posted."""
        if (replied := commands.replied(command, reply)) is None:
            return
        if self.partition.has(replied.id):  # The partitions have been copied into one since.
            self.take(replied)
        else:
            self._post(replied.id, replied)

    def take(self, replied: commands.Replied) -> None:
        """Store a reply in its sender's record, unless that is gone or awaits another."""
        record = self._table.record(replied.id)
        if record is not None and commands.state_of_send(record) == Awaited(replied.to):
            self._table.amend(transitions.replace_value(record, replied.reply.as_stored()))
            if (flag := self._replies.pop(record.id, None)) is not None:
                self._writer.after(functools.partial(self._loop.wake, flag))

    async def delivery(self, record: Record) -> Any:
        """What came of a `ctx.send` whose record has ended."""
        if isinstance(commands.state_of_send(record), Awaited):
            if isinstance(commands.state_of_send(self._table.existing(record.id)), Awaited):
                await self._replies.setdefault(record.id, self._loop.flag()).wait()
            record = self._table.existing(record.id)
        state = commands.state_of_send(record)
        return state.unwrap() if isinstance(state, Reply) else state

    @contextmanager
    def asking(self, node: Node | None) -> Iterator[None]:
        """Around a wait for another partition's reply, by the code of this work if any."""
        self._asking[wait := object()] = node.attempt if node else None, self._loop.steady_ms()
        try:
            yield
        finally:
            del self._asking[wait]

    def unanswered(self) -> set[Attempt]:
        """The code that waits for a reply which is overdue, and so may be long in coming."""
        before_ms = self._loop.steady_ms() - _PROMPT_REPLY_MS
        return {attempt for attempt, ms in self._asking.values() if attempt and ms <= before_ms}

    def follow(self, id: str) -> None:
        """Have the waiters of some work elsewhere told of its end."""
        self.followed.add(id)
        self.on_follow()
        self._pause = _PAUSES[0]
        if self._more_followed is None:
            self._more_followed = self._loop.flag()
            self._looking = self._loop.start(self._look_until_all_ended)
        else:
            self._loop.wake(self._more_followed)

    async def _look_until_all_ended(self) -> None:
        while self.followed and self._more_followed is not None:
            await self._loop.wait(self._more_followed, self._pause)
            self._more_followed, began = self._loop.flag(), time.monotonic()
            self.followed = {id for id in self.followed if self._waiters.has(id)}
            over = await self._loop.in_thread(functools.partial(self._over, [*self.followed]))
            for id, record in over.items():
                self.followed.discard(id)
                if record is None:
                    self._waiters.give_up(id, f"{id} was deleted before its end was seen from here")
                else:
                    self._waiters.publish(Node(record, record))
            self._pause = max(min(self._pause * 1.5, _PAUSES[1]), 5 * (time.monotonic() - began))
        self._more_followed = None

    def _over(self, ids: list[str]) -> dict[str, Record | None]:
        def look() -> dict[str, Record | None]:
            over = set(ids) - self._whole.unfinished_among(ids)
            return dict.fromkeys(over) | self._whole.records_by_id([*over])

        return self._whole.read(look) if ids else {}

    def stop(self) -> None:
        """Follow nothing any longer, since the runner is closing."""
        if self._more_followed is not None:
            self._looking.cancel()
