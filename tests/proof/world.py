"""A host that starts random programs and meddles with them, while its process keeps dying."""

import itertools
import logging
import random
from contextlib import asynccontextmanager, closing

import apsw
import trio

from harness import HarnessError, JournalError
from harness.testing import simulate
from tests.proof import cast
from tests.proof.cast import Ping, ledger, note
from tests.proof.oracle import Oracle, label_of, require
from tests.proof.programs import SECONDS, Author

STOPS = ("crash", "close", "power")
PARTS = {"tools": cast.tools, "tasks": cast.tasks}
ERRORS = {"full disk": apsw.FullError, "I/O error": apsw.IOError}


class Host:
    """What a program does with its harness. Whatever is acknowledged goes into the ledger."""

    def __init__(self, h):
        self.h = h
        self.numbers = (f"{ledger.life}.{n}" for n in itertools.count())

    def choose(self, which):
        live = [record for record in self.h.live() if record.has_code]
        return live[which % len(live)] if live else None

    async def start(self, node):
        await self.h.start(cast.work(node), id=node.label)
        note(node.label, "start stored")

    async def abort(self, which):
        if record := self.choose(which):
            note(label_of(record), "abort asked")
            if await self.h.abort(record.id):
                note(label_of(record), "abort stored")

    async def send(self, which):
        if record := self.choose(which):
            await self.ping(record.id)

    async def ping(self, id):
        key = f"ping {next(self.numbers)}"
        if await self.h.send(id, Ping(key), key=key) == "delivered":
            note("", "signal stored", id, key)
            again = await self.h.send(id, Ping(key), key=key)
            require(again != "delivered", "a repeated signal is dropped", id, key)

    async def answer(self, which):
        if questions := self.h.questions():
            question = questions[which % len(questions)]
            approval = question.schema.get("type") == "boolean"
            value = which % 5 != 4 if approval else f"answer {next(self.numbers)}"
            if await self.h.answer(question.id, value) == "answered":
                note("", "answer stored", question.id, value)

    async def hold(self, which):
        if record := self.choose(which):
            await self.h.hold(record.id)

    async def watch(self):
        latest = self.h.journal.latest()
        async for event in self.h.watch(after=latest[0].seq if latest else 0):
            note("", "event seen", event.seq, event.task, event.kind)

    async def unblock(self):
        """Give all waiting work what it waits for, and no more, so that a lost wake-up shows."""
        queued = {signal.task for signal in self.h.journal.signals()}
        for record in self.h.live():
            waiter = record.parent if record.kind == "receive" else record.id
            if record.held:
                await self.h.release(record.id)
            elif (record.kind == "receive" or hasattr(record.wait, "signal")) and (
                waiter not in queued
            ):
                await self.ping(waiter)
        for _ in self.h.questions():
            await self.answer(0)


class World:
    """One journal. Each method is one thing that can happen to it."""

    def __init__(self, simulation, *, hooks, threads, restart_limit):
        self.simulation = simulation
        self.style = {"hooks": hooks, "threads": threads}
        self.restart_limit = restart_limit
        self.installed = dict(PARTS)
        self.uninstalled = self.faulty = False
        self.roots = []
        self.host = None
        self.crashes = 0

    async def process(self, ready):
        async def main(h):
            self.host = Host(h)
            ready.set()
            await self.host.watch()

        ledger.life += 1
        extensions = [*self.installed.values(), *[cast.hooks] * self.style["hooks"]]
        try:
            await self.simulation.live(main, extensions, {"restart_limit": self.restart_limit})
        except JournalError:
            if not self.faulty:
                raise
        self.host = None
        ready.set()
        self.gone.set()

    async def up(self):
        """Restart until a process has got through its recovery."""
        while self.host is None or not self.alive():
            if self.host is not None:
                await self.gone.wait()
            self.gone, ready = trio.Event(), trio.Event()
            self.simulation.nursery.start_soon(self.process, ready)
            await ready.wait()
        return self.host

    def alive(self):
        return self.simulation.life is not None and not self.simulation.life.stopped_by

    async def ask(self, verb, *arguments):
        """Have the host do something, which its process may not live to acknowledge."""
        host = await self.up()
        life = self.simulation.life
        try:
            with trio.fail_after(60):
                await getattr(host, verb)(*arguments)
        except HarnessError as error:
            missing = self.uninstalled and getattr(error, "code", "") == "unknown_tool"
            if not (life.stopped_by or self.faulty or missing):
                raise

    async def start(self, root):
        self.roots.append(root)
        await self.ask("start", root)

    async def run(self, ticks, seconds):
        await self.up()
        if seconds:
            await trio.sleep(seconds)
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()

    async def jump(self, seconds):
        self.simulation.jump(seconds)

    async def toggle(self, name):
        """Uninstall an extension, or install it again, in the running harness if there is one."""
        self.uninstalled = True
        removing = self.installed.pop(name, None)
        if not removing:
            self.installed[name] = PARTS[name]
        if self.host and self.alive():
            registry = self.host.h.registry
            (registry.uninstall if removing else registry.install)(PARTS[name])

    def halt(self, mode):
        if self.alive():
            self.crashes += mode != "close"
            self.simulation.life.stop(mode)

    async def stop(self, mode):
        await self.up()
        self.halt(mode)

    async def stop_at_commits(self, mode, gaps):
        """Stop after so many sides of commits, and so on for each gap, so in recoveries too."""
        moments, points = itertools.count(1), set(itertools.accumulate(gaps))
        self.simulation.at_moment = lambda _: next(moments) in points and self.halt(mode)

    async def cut_power_at_write(self, point, seed):
        """Lose power inside a commit or a checkpoint, and keep a random part of what it wrote."""
        writes, rng = itertools.count(1), random.Random(seed)
        self.simulation.disk.survives = lambda: rng.random() < 0.8
        self.simulation.disk.before_io = lambda _: next(writes) == point and self.halt("power")

    async def fail_writes(self, point, count, error):
        writes = itertools.count(1)

        def before_io(operation):
            if point <= next(writes) < point + count:
                self.faulty = True
                raise ERRORS[error](error)

        self.simulation.disk.before_io = before_io

    async def finish(self):
        """Mend everything, let all work end, and check the promises."""
        self.simulation.at_moment = self.simulation.disk.before_io = lambda _: None
        await self.run(0, 0.001)
        for name in PARTS.keys() - self.installed.keys():
            await self.toggle(name)
        for round in range(200):
            if not (await self.up()).h.live():
                break
            await self.ask("unblock")
            await trio.sleep(0.1 if round < 100 else 100)
        await self.stop("close")
        await self.gone.wait()
        Oracle(
            self.roots,
            ledger.notes,
            self.simulation.journal,
            uninstalls=self.uninstalled,
            retirements=self.restart_limit < 100,
        ).check()
        with closing(apsw.Connection(str(self.simulation.location))) as connection:
            verdict = connection.pragma("integrity_check")
        require(verdict == "ok", "the file is sound", verdict)


@asynccontextmanager
async def open_world(location=None, *, hooks=True, threads=True, restart_limit=1000):
    """A `World`, in which anything that the kernel logs as an error is a broken promise too."""
    ledger.reset()
    logged = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda entry: logged.append(handler.format(entry))
    logging.getLogger().addHandler(handler)
    try:
        async with simulate(location) as simulation:
            yield World(simulation, hooks=hooks, threads=threads, restart_limit=restart_limit)
    finally:
        logging.getLogger().removeHandler(handler)
    require(not logged, "nothing is logged as an error", *logged)


async def live_a_random_life(seed, *, threads=True):
    """One world whose every choice comes from `seed`."""
    rng = random.Random(seed)
    pick = rng.choice
    style = {"hooks": pick((False, True)), "restart_limit": pick((1000, 1000, 3))}
    async with open_world(threads=threads and rng.random() < 0.3, **style) as world:
        happenings = {
            lambda: world.start(Author(rng, f"r{len(world.roots)}", **world.style).node()): 6,
            lambda: world.run(rng.randrange(12), pick((0, 0, *SECONDS))): 10,
            lambda: world.stop(pick(STOPS)): 3,
            lambda: world.stop_at_commits(pick(STOPS), rng.choices(range(1, 9), k=4)): 4,
            lambda: world.cut_power_at_write(rng.randrange(1, 40), rng.random()): 1,
            lambda: world.fail_writes(rng.randrange(1, 40), pick((1, 5)), pick([*ERRORS])): 0.3,
            lambda: world.ask("abort", rng.randrange(50)): 2,
            lambda: world.ask(pick(("send", "answer")), rng.randrange(50)): 5,
            lambda: world.ask("hold", rng.randrange(50)): 0.5,
            lambda: world.jump(pick((-100, -0.02, 0.02, 100))): 1,
            lambda: world.toggle(pick([*PARTS])): pick((0, 0, 1.5)),
        }
        for happen in rng.choices(list(happenings), list(happenings.values()), k=50):
            await happen()
        await world.finish()
    return world
