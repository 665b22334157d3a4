"""What a program does with its harness, in its own process or through a client."""

import itertools
from contextlib import contextmanager, suppress

import anyio

from harness import Call, Extension, Failed, HarnessError, connect
from harness.rules.doubt import KEY_IN_DOUBT
from tests.crashes import cast
from tests.crashes.cast import Ping
from tests.crashes.history import label_of
from tests.crashes.ledger import Broken, ledger, note, require
from tests.crashes.programs import Kind, Node, Phase
from tests.crashes.timetables import PERIOD_MS, moment

# Neither of these is ever to be stored or run. The oracle looks for the word in them.
STRAY = Node("refused", Kind(), [Phase([])])
STRAY_PING = Ping("refused")
# Operations that must raise and change nothing. Each takes the harness and a live root's id.
REFUSALS = (
    lambda h, id: h.start(cast.work(STRAY), id=id),
    lambda h, id: h.start(cast.work(STRAY), id="refused", timeout="soon"),
    lambda h, id: h.start(cast.work(STRAY), id="refused", metadata={"a": object()}),
    lambda h, id: h.start(Call(STRAY.kind.name, {"node": 7}), id="refused"),
    lambda h, id: h.start_all({"refused": cast.work(STRAY), "refused too": Call("nothing", {})}),
    lambda h, id: h.start_all({"refused": cast.work(STRAY), id: cast.work(STRAY)}),
    lambda h, id: h.send(id, Ping(7), key="refused"),
    lambda h, id: h.send(id, STRAY_PING, key="refused" * 1000),
    lambda h, id: h.abort(id, reason="refused"),
    lambda h, id: h.append("@runs", "refused"),
    lambda h, id: h.retry("refused"),
    lambda h, id: h.settle(id, result="refused", no_effect=True),
    lambda h, id: h.drain("30s"),
    lambda h, id: h.prune("30d"),
    lambda h, id: h.registry.uninstall("nothing"),
    lambda h, id: h.registry.install(rival()),
)


@contextmanager
def suppress_refusal(*reasons):
    """What the host has read may be out of date, or may call for more than it will say."""
    try:
        yield
    except HarnessError as error:
        if not any(reason in str(error) for reason in (*reasons, "only work that has failed")):
            raise


def rival():
    """An extension that defines a name which is taken."""
    extension = Extension("rival")
    extension.tool(name=STRAY.kind.name)(cast.bare)
    return extension


class ThroughClient:
    """Stands in for a `Harness`, and sends each operation as another process would."""

    def __init__(self, location, alive):
        self.location, self.alive = location, alive

    async def start(self, work, id, priority):
        with connect(self.location) as client:
            client.start(work, id=id, priority=priority)

    def __getattr__(self, operation):
        async def send(*arguments, **options):
            with connect(self.location) as client:
                receipt = getattr(client, operation)(*arguments, **options)
                while self.alive():
                    try:
                        return receipt.reply(timeout=0)
                    except TimeoutError:
                        await anyio.sleep(0.001)
            return None  # The next runner applies it.

        return send


class Host:
    """Whatever is acknowledged goes into the ledger. It reads `h`, and acts through `door`."""

    numbers = itertools.count()

    def __init__(self, h, door=None):
        self.h, self.door = h, door or h

    def unique(self, word):
        return f"{word} {ledger.life}.{next(self.numbers)}"

    def choose(self, which):
        live = [record for record in self.h.live() if record.has_code]
        return live[which % len(live)] if live else None

    async def start(self, node):
        note(node.label, "start asked")
        await self.door.start(cast.work(node), id=node.label, priority=node.priority)
        note(node.label, "start stored")

    async def abort(self, which):
        if record := self.choose(which):
            await self._abort(label_of(record), record.id)

    async def abort_root(self, label):
        if self.h.record(label):
            await self._abort(label, label)

    async def _abort(self, label, id):
        note(label, "abort asked")
        if await self.door.abort(id):
            note(label, "abort stored")

    async def send(self, which):
        if record := self.choose(which):
            await self.ping(record.id)

    async def ping(self, id):
        key = self.unique("ping")
        if await self.door.send(id, Ping(key), key=key) in ("delivered", "unexpected", "kept"):
            note("", "signal stored", id, key)
            again = await self.door.send(id, Ping(key), key=key)
            require(again in ("duplicate", None), "a repeated signal is dropped", id, key)

    async def answer(self, which):
        if questions := self.h.questions():
            question = questions[which % len(questions)]
            approval = question.schema.get("type") == "boolean"
            value = which % 5 != 4 if approval else self.unique("answer")
            if await self.door.answer(question.id, value) == "answered":
                note("", "answer stored", question.id, value)

    async def hold(self, which):
        if record := self.choose(which):
            note(label_of(record), "hold asked")
            await self.door.hold(record.id)

    async def request(self, which):
        """Wait a moment for a reply. Giving up takes nothing back."""
        if (record := self.choose(which)) and record.kind == "task" and not record.stopping:
            key = self.unique("ping")
            with anyio.move_on_after(0.02), suppress_refusal("reply"), suppress(Failed):
                reply = await self.h.request(record.id, Ping(key), key=key)
                require(reply == key, "a reply is to its own request", key, reply)

    async def retry(self, which):
        """Retry a root, and tell the truth: no handler here undoes anything."""
        failed = [r for r in self.h.list(status=("failed", "aborted"), roots=True) if r.round < 2]
        if failed:
            record = failed[which % len(failed)]
            note(label_of(record), "retry asked")
            with suppress_refusal("is in doubt", "not installed", "has been pruned", "no work"):
                await self.door.retry(record.id, repeat_compensated=False)

    async def settle(self, which):
        if doubts := [record for record in self.h.list(limit=200) if record.in_doubt]:
            await self.tell_the_truth(doubts[which % len(doubts)])

    async def tell_the_truth(self, record):
        label = label_of(record)
        if record.ended_ms is None and record.doubt is None:  # Its body may still be running.
            return
        with suppress_refusal("not in doubt", "settled before", "still", "not installed", "pruned"):
            if label in ledger.effects:
                note(label, "found")
                await self.door.settle(record.id, result=label)
            else:
                note(label, "cleared")
                await self.h.settle(record.id, no_effect=True)

    async def prune(self, seconds):
        await self.door.prune(seconds)

    async def delete(self, id):
        """True once it is acknowledged."""
        note("", "delete asked", id)
        with suppress_refusal("only finished work"):
            return await self.door.delete(id)

    async def back_up(self, to):
        await self.h.backup(to)
        return True

    async def pause_schedule(self, name):
        await self.h.pause_schedule(name)
        note("", "pause stored", name)
        return True

    async def resume_schedule(self, name):
        note("", "firings asked", name)
        await self.door.resume_schedule(name)

    async def backfill(self, name):
        note("", "firings asked", name)
        now_ms = self.h.now_ms()
        with suppress_refusal("have been pruned"):
            await self.h.backfill(name, moment(now_ms - 2 * PERIOD_MS), moment(now_ms))

    async def drain(self, seconds):
        note("", "drain asked")
        if await self.h.drain(seconds):
            note("", "drained")

    async def misuse(self, which):
        """Ask for something that must be refused."""
        if record := self.choose(which):
            try:
                await REFUSALS[which % len(REFUSALS)](self.h, record.root)
            except HarnessError:
                return
            raise Broken(f"bad input is refused: number {which % len(REFUSALS)}")

    async def answer_badly(self, which):
        if questions := self.h.questions():
            try:
                reply = await self.door.answer(questions[which % len(questions)].id, ["refused"])
            except HarnessError:
                return
            require(reply != "answered", "bad input is refused", questions)

    async def watch(self):
        latest = self.h.journal.latest()
        async for event in self.h.watch(after=latest[0].seq if latest else 0):
            note("", "event seen", event.seq, event.task, event.kind)

    async def unblock(self, which):
        """Give all waiting work what it waits for, and no more, so that a lost wake-up shows."""
        queued = {signal.task for signal in self.h.journal.signals()}
        for record in self.h.live():
            waiter = record.parent if record.kind == "receive" else record.id
            parked = record.phase == "pinged" and record.status == "waiting"
            if record.held:
                await self.h.release(record.id)
            elif record.blocked_by == "doubt":
                await self.tell_the_truth(record)
            elif record.blocked_by == "effect" and record.accounting and which > 20:
                await self.h.retry(record.id, ignore_unaccounted=True)  # The code hasn't changed.
            elif KEY_IN_DOUBT in (record.blocked or ""):
                if self.h.record(record.id).blocked:  # An earlier step may have ended it.
                    await self.h.retry(record.id, ignore_unaccounted=True)
            elif (record.kind == "receive" or parked) and waiter not in queued:
                await self.ping(waiter)
        for _ in self.h.questions():
            await self.answer(which)
