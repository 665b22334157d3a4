"""Deletes what a host has named, and trees that are too large for one commit."""

import functools
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.define.errors import BadValue, HarnessError
from harness.define.handle import Handle
from harness.journal import Event, Record
from harness.journal.outlines import Outline
from harness.rules import commands, forgetting, keys
from harness.rules.commands import REPLIES, Reply
from harness.rules.forgetting import CONVERSATIONS, ERASING, LISTINGS, SPARED, Erasure
from harness.rules.records import RATES, Forgot
from harness.runtime.host.assembly import Runner
from harness.runtime.host.pacing import EVENT, GLANCE, RECORD, Closing, Pace, cost_of
from harness.runtime.io.loop import Flag, protected

log = logging.getLogger("harness")
_RETRY_SECONDS = 0.02
_TRIES_MAX = 3000
_ROOTS_COMPARED_MAX = 20
_DELETED = Reply("the work that this command was about has been deleted", HarnessError.__name__)
_STILL_READ = (
    "it is deleted, but another program has been reading the journal for a minute, so its text may "
    "still be in the -wal file: end that read, and delete it again"
)


class Ticket(Struct, eq=False):
    """An erasure that is under way. `seq` is that of the entry which stores it."""

    erasure: Erasure
    seq: int
    deleted: Flag
    done: Flag
    count: int = 0
    error: HarnessError | None = None


@protected
class Eraser:
    """Erasures are done in order by a job of its own, so cancelling a caller stops none."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._store, self._writer = runner, runner.store, runner.writer
        self._table, self._pace = runner.table, Pace(runner)
        self._tickets: deque[Ticket] = deque()
        self._going: dict[str, int] = {}
        self.streams_going: dict[str, int] = {}  # Each with the `seq` of its latest erasure.
        self.on_forget: list[Callable[[str], object]] = []
        self._working = False
        self.commands_dropped: Flag | None = None  # None until the listener first looks.
        for entry in self._store.entries(ERASING):
            self._take(self._store.decoded(entry, Erasure), entry.seq)

    def is_going(self, id: str) -> bool:
        """Whether some work that the store still has is being deleted, alone or with more."""
        return bool(self._going) and any(each in self._going for each in (id, *keys.above(id)))

    def takes_part_of(self, root: str) -> bool:
        """Whether some work in this run, but not all of it, is being deleted."""
        owners = (id for ticket in self._tickets for id in ticket.erasure.losses)
        return any(id.partition("/")[0] == root for id in owners)

    def has_command(self, uid: str) -> bool:
        """Whether this command's erasure is under way."""
        return any(ticket.erasure.command == uid for ticket in self._tickets)

    def under_way(self) -> Flag | None:
        """A flag for the end of the last erasure, if any is being done."""
        return self._tickets[-1].done if self._working and self._tickets else None

    def going_now(self, id: str) -> None:
        """Note work that the open batch deletes."""
        self._count_going([id], 1)
        self._writer.after(functools.partial(self._count_going, [id], -1))

    def announce(self, streams: Collection[str]) -> None:
        """Have whoever keeps a copy of these streams drop it, ahead of their deletion."""
        for stream in streams:
            for observer in self.on_forget:
                try:
                    observer(stream)
                except Exception:
                    log.exception("an observer of deletions failed")

    def mark_owner(self, owner: Record, loss: Forgot) -> None:
        """Store what an owner must remember of a child that goes."""
        table = self._table
        if (marked := forgetting.forget(owner, loss)).forgot == owner.forgot:
            return
        was_only_a_row = owner.id not in table.nodes and owner.ended_ms is None
        table.amend(marked)
        if was_only_a_row and self._runner.life.stage == "paused":  # Its recovery is still to come.
            self._writer.after(functools.partial(self._drop_if_stored, owner.id))
        elif was_only_a_row:
            table.park(table.nodes[owner.id])

    def _drop_if_stored(self, id: str) -> None:
        if id in self._writer.batch.updated:
            self._writer.after(functools.partial(self._drop_if_stored, id))
        elif (node := self._table.nodes.get(id)) is not None:
            self._table.drop(node)

    def begin(
        self,
        work: Collection[str | Handle[Any]] = (),
        streams: Collection[str] = (),
        entries: Collection[int] = (),
        authored: bool = False,
        *,
        alone: bool = False,
        command: str | None = None,
    ) -> Ticket:
        """Check what a host has named, and store that it is to be erased."""
        if self._runner.life.is_over:
            raise Closing("the harness is closing: delete it once it is open again")
        forgetting.check_erasure(work, streams, entries, self._runner.bounds.key_chars_max)
        for seq in entries:
            self._check_entry(seq)
        authored |= alone
        found = [(target, self._table.resolve(target)) for target in work]
        records = {record.id: record for _, record in found if record is not None}
        self._check_finished(records)
        losses: dict[str, Forgot] = {}
        for each in records.values():
            owner = self._table.record(each.parent) if each.parent else None
            if owner and not any(id in records for id in keys.above(each.id)):
                loss = forgetting.loss_by_erasing(each, owner)
                losses[owner.id] = forgetting.worse(losses.get(owner.id, "nothing"), loss)
        seqs = {id: record.seq for id, record in records.items()}
        for target, record in found:
            if record is None and authored:  # A prune may have left what it wrote.
                seqs[target.id if isinstance(target, Handle) else keys.escape(target)] = 0
        given = (*streams,), (*entries,), True, authored, command, bool(records), losses
        return self.store(Erasure(seqs, *given, alone))

    def _check_entry(self, seq: int) -> None:
        if seq > self._writer.durable_seq:
            raise BadValue(f"{seq} is not the `seq` of a stored entry")
        for event in self._store.events(seq - 1, 1):
            if event.seq == seq and (event.stream is None or event.stream.startswith("@")):
                raise BadValue(f"event {seq} is the runner's own, and not an entry of yours")
            if event.seq == seq and (event.stream or "").startswith(CONVERSATIONS):
                raise BadValue(f"event {seq} is of a conversation, which goes whole: delete that")

    def _check_finished(self, records: dict[str, Record]) -> None:
        if not records:
            return
        in_memory = (
            node.record
            for id, node in self._table.nodes.items()
            if node.record.ended_ms is None and any(each in records for each in keys.above(id))
        )
        stored = (
            self._table.existing(id) for top in records for id in self._store.unfinished_below(top)
        )
        for each in (*records.values(), *in_memory, *stored):
            if each.ended_ms is None:
                raise HarnessError(
                    f"{each.id} is {each.status}, and only finished work can be deleted: abort "
                    "it, wait for its end, and then delete it"
                )

    def store(self, erasure: Erasure) -> Ticket:
        """Store an erasure, and have it done."""
        ticket = self._take(erasure, self._entry(erasure))
        self._work_soon()
        return ticket

    def _entry(self, erasure: Erasure) -> int:
        return self._writer.entry(ERASING, msgspec.json.encode(erasure).decode())

    def _take(self, erasure: Erasure, seq: int) -> Ticket:
        loop = self._runner.loop
        self._tickets.append(ticket := Ticket(erasure, seq, loop.flag(), loop.flag()))
        self._count_going([id for id, seq in erasure.work.items() if seq], 1)
        self.streams_going |= dict.fromkeys(erasure.streams, seq)
        self.announce(erasure.streams)
        return ticket

    def _count_going(self, ids: Sequence[str], change: int) -> None:
        for id in ids:
            if count := self._going.pop(id, 0) + change:
                self._going[id] = count

    async def until_done(self, ticket: Ticket) -> int:
        """Wait for the end of an erasure, and give its count of records."""
        await ticket.done.wait()
        self._writer.check()
        if ticket.error is not None:
            raise ticket.error
        return ticket.count

    async def catch_up(self) -> None:
        """Finish deleting what an earlier runner had begun to."""
        if self._tickets:
            self._work_soon()
            await self._tickets[-1].deleted.wait()
            self._writer.check()

    def release(self) -> None:
        """End every wait, since the runner has stopped."""
        for ticket in self._tickets:
            ticket.error = Closing("the harness was closed: its next runner finishes the deletion")
            ticket.deleted.set()
            ticket.done.set()

    def _work_soon(self) -> None:
        if not self._working:
            self._working = True
            self._runner.loop.start(self._work)

    async def _work(self) -> None:
        with suppress(Closing):
            while tickets := [*self._tickets]:
                await self._pace.rest()
                for ticket in tickets:
                    await self._delete(ticket)
                # One wipe serves all that came together.
                thorough = any(ticket.erasure.thorough for ticket in tickets)
                wiped = not thorough or await self._wipe()
                for ticket in tickets:
                    self._conclude(ticket, wiped)
                await self._pace.rest()
                for _ in tickets:
                    self._tickets.popleft().done.set()
        self._working = False

    def _conclude(self, ticket: Ticket, wiped: bool) -> None:
        erasure = ticket.erasure
        reply = Reply(erasure.found if erasure.alone else ticket.count)
        error = erasure.refusal
        if wiped or not erasure.thorough:
            self._pace.deleting().erased.append(ticket.seq)
        else:  # Its entry stays, so the next runner tries again.
            log.warning("%s: %s", self._store.name, error := _STILL_READ)
        if error:
            ticket.error, reply = HarnessError(error), Reply(error, HarnessError.__name__)
        if erasure.command is not None:
            stream = commands.reply_stream(erasure.command)
            self._writer.entry(stream, msgspec.json.encode(reply).decode())

    async def _delete(self, ticket: Ticket) -> None:
        erasure, pace = ticket.erasure, self._pace
        # What it named is text too. All that is left to remember is the wipe.
        rest = replace(erasure, work={}, streams=(), entries=(), losses={})
        if refusal := await self._refusal(ticket):
            rest = replace(rest, thorough=False, refusal=refusal)
        else:
            await self._delete_named(ticket)
        if rest != erasure:
            pace.deleting().erased.append(seq := ticket.seq)
            ticket.erasure, ticket.seq = rest, self._entry(rest)
            await pace.rest()
            for stream in erasure.streams:
                if self.streams_going.get(stream) == seq:
                    del self.streams_going[stream]
            self._count_going([id for id, seq in erasure.work.items() if seq], -1)
        ticket.deleted.set()

    async def _refusal(self, ticket: Ticket) -> str:
        """Why some text of the work would be left, if any would."""
        shared = await self._pace.read(lambda: self._store.latest(stream=LISTINGS))
        if ticket.erasure.alone and shared:
            async for row in self._events_of(ticket):
                if why := forgetting.why_shared(row.label, ticket.erasure.work):
                    return why
        return ""

    async def _delete_named(self, ticket: Ticket) -> None:
        erasure, pace = ticket.erasure, self._pace
        await pace.fetch(erasure.losses)
        for id, loss in erasure.losses.items():
            if not self.is_going(id) and (owner := self._table.record(id)) is not None:
                self.mark_owner(owner, loss)
        for stream in erasure.streams:
            await self._delete_stream(stream, ticket.seq)
        for seq in erasure.entries:
            await pace.spend(RECORD)
            pace.deleting().erased.append(seq)
        if erasure.thorough:
            async for row in self._events_of(ticket):
                await pace.spend(cost_of(row, EVENT))
                self._delete_event(row, erasure.authored)
                await self.unlist([row])
        for id, seq in erasure.work.items():
            await pace.fetch([id])
            # After a crash it may be gone, and its id may be other work's.
            if (top := self._table.record(id)) is not None and top.seq == seq:
                ticket.count += await self._delete_tree(top)

    async def unlist(self, rows: Sequence[Outline]) -> None:
        """Of these events of work that goes, delete those that list its own conversations."""
        if seqs := {row.seq for row in rows if row.label == LISTINGS and row.id}:
            last = max(seqs)

            def own() -> list[int]:
                listed = self._store.entries(LISTINGS, min(seqs) - 1)
                span = takewhile(lambda event: event.seq <= last, listed)
                return [e.seq for e in span if e.seq in seqs and e.detail.startswith('"@')]

            await self._pace.spend(self._pace.query + EVENT * len(seqs))
            if found := await self._pace.read(own):
                self._pace.deleting().erased.extend(found)

    async def _delete_stream(self, stream: str, before_seq: int) -> None:
        pace = self._pace
        async for chunk in pace.chunks(pace.outlines.entries(stream), EVENT):
            pace.deleting().erased += [row.seq for row in chunk if row.seq < before_seq]
            if chunk[-1].seq >= before_seq:
                return

    async def _events_of(self, ticket: Ticket) -> AsyncIterator[Outline]:
        pace, work = self._pace, ticket.erasure.work
        if not work:
            return
        await pace.fetch(work)
        # Until its record goes, an id can't be other work's, so later events are its own too.
        tops = self._table.records([*work])
        held = {id for id, top in tops.items() if top.seq == work[id]}
        last_seq = self._writer.seq

        roots = tuple(id.partition("/")[0] for id in work)
        few = roots if len(roots) <= _ROOTS_COMPARED_MAX else ""

        def is_its(row: Outline) -> bool:
            if row.label is None and not row.id.startswith(few):  # As nearly all are.
                return False
            ids = [row.id, *keys.above(row.id)]
            if (row.label or "").startswith(REPLIES):  # A command's id can be a stored one.
                ids += [unquote(row.id), *keys.above(unquote(row.id))]
            return any(
                work[top] <= row.seq and (top in held or row.seq < ticket.seq)
                for top in ids
                if top in work
            )

        async for chunk in pace.chunks(pace.outlines.events(min(work.values()) - 1), GLANCE):
            for row in filter(is_its, chunk):
                yield row
            if chunk[-1].seq >= last_seq:
                return

    def _delete_event(self, row: Outline, authored: bool) -> None:
        stream, is_reply = row.label, (row.label or "").startswith(REPLIES)
        if stream is None or (authored and not stream.startswith(("@", *SPARED))):
            self._pace.deleting().erased.append(row.seq)
        elif stream.startswith((REPLIES, RATES)):
            # These keep a command from being applied twice, and a rate limit from refilling.
            detail = msgspec.json.encode(_DELETED).decode() if is_reply else "null"
            (batch := self._pace.deleting()).erased.append(row.seq)
            batch.events.append(Event(row.seq, row.at_ms, "", "entry", detail, 0, stream))

    async def _delete_tree(self, top: Record) -> int:
        """From the bottom up, so that no reader finds a record without its owner."""
        pace, count = self._pace, 1
        while signals := await pace.read(lambda: pace.outlines.some_signals_within(top.id)):
            async for chunk in pace.chunks([signals], EVENT):
                pace.deleting().dropped += [row.seq for row in chunk]
            await pace.rest()
        async for record, cost in pace.records(pace.outlines.from_below(top.id)):
            await self._delete_record(record, cost)
            count += 1
        await self._delete_record(top, RECORD)
        return count

    async def _delete_record(self, record: Record, cost: int) -> None:
        self.announce(record.streams)
        for stream in record.streams:
            await self._delete_stream(stream, self._writer.seq + 1)
        await self._pace.spend(cost)
        self._pace.deleting().dropped.append(record.seq)

    async def _wipe(self) -> bool:
        """Clear the files of all that is deleted. False if some reader never let that happen."""
        loop = self._runner.loop
        # A command holds its text until it is dropped, which follows the commit of its effect.
        if self.commands_dropped is None:
            await self._pace.read(self._drop_applied_commands)
        else:
            await self._pace.until(self.commands_dropped)
        for _ in range(_TRIES_MAX):
            if await self._pace.between_commits(self._store.wipe):
                return True
            await loop.wait(loop.flag(), _RETRY_SECONDS)
            await self._pace.rest()
        return False

    @contextmanager
    def applying_commands(self) -> Iterator[None]:
        """A block in which commands are read, applied and dropped."""
        self.commands_dropped = dropped = self._runner.loop.flag()
        try:
            yield
        finally:
            dropped.set()

    def _drop_applied_commands(self) -> None:
        """Those that a crash has left, since nobody listens yet."""
        applied = [
            number
            for number, each in commands.headings(self._store.commands())
            if self.has_command(each.uid)
            or self._store.latest(stream=commands.reply_stream(each.uid))
        ]
        if applied:
            self._store.drop_commands(applied)
