"""Kills a shop again and again, amid retries and deploys, and then audits the bank.

    python -m tests.exactly_once.soak --kills 1000

Each runner is a forked process, on either event loop and either release. This process plays the
customers and the operator, through a client, and never settles a call or orders a repeat.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import select
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio

import harness
from harness import aio
from harness.journal import open_reader
from tests.exactly_once.bank import Bank
from tests.exactly_once.shop import Packed, due, order, release

BACKLOG = 12  # How many orders are kept unfinished.
FAULT_SHARE = 0.15
QUIET_SECONDS = 0.3  # A runner that does nothing for this long is stopped anyway.
STALL_SECONDS = 60


def serve(journal, ledger, code, loop, ticks):
    """Run until SIGTERM, and write a byte to `ticks` at each commit and each use of the bank."""
    stopping = []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def tick(*_):
        os.write(ticks, b".")

    async def main():
        opener = harness.open_harness if loop == "trio" else aio.open_harness
        bank = Bank(ledger, FAULT_SHARE, tick)
        async with opener(journal, *code, deps=bank, paused=True) as h:
            h.on_commit.append(tick)
            await h.resume()
            while not stopping:
                await anyio.sleep(0.005)
            assert await h.drain(STALL_SECONDS), "the drain never ended"
            assert not [each.id for each in h.live() if each.replay == "unsafe"]

    asyncio.run(main()) if loop == "asyncio" else anyio.run(main, backend="trio")


class Soak:
    def __init__(self, folder, seed):
        self.journal, self.ledger = folder / "shop.db", folder / "ledger"
        self.rng, self.counts = random.Random(seed), Counter()
        self.releases = {number: release(number, pause=0.002) for number in (1, 2)}
        self.client, self.bank = harness.connect(self.journal), Bank(self.ledger)
        self.due, self.open, self.receipts, self.retried = set(), set(), {}, {}

    def take_orders(self):
        while len(self.open) < BACKLOG:
            self.counts["orders"] += 1
            name, items = f"o{self.counts['orders']}", "abc"[: self.rng.randint(1, 3)]
            self.client.start(order(name, items, abroad=self.rng.random() < 0.3), id=name)
            self.client.send(name, Packed())
            self.due |= due(name, items)
            self.open.add(name)

    def look_after_orders(self):
        """Collect the receipts of completed orders, and retry those that have failed."""
        with open_reader(self.journal, missing_ok=True) as reader:
            records = reader.poll(lambda it: it.records_by_id(sorted(self.open))) or {}
        for id, record in records.items():
            if record.status == "completed":
                self.receipts |= self.client.result(id)
                self.open.remove(id)
            elif record.ended_ms is not None and not self.is_retried(id, record.round):
                self.retried[id, record.round] = self.client.retry(id)
                self.counts["retries"] += 1

    def is_retried(self, id, round):
        """Release 1 refuses to reopen an order of release 2. Any other refusal is a fault."""
        if (receipt := self.retried.get((id, round))) is None:
            return False
        try:
            with suppress(TimeoutError):  # It is still queued.
                receipt.reply(0)
        except harness.BadValue as refusal:
            assert "install the newer code" in str(refusal), refusal
            self.counts["retries that the older release refused"] += 1
            return False
        return True

    def live(self, number, stop, ticks_max):
        """Start a runner, and send it `stop` after that many commits and uses of the bank."""
        reading, writing = os.pipe()
        loop = self.rng.choice(["trio", "asyncio"])
        given = self.journal, self.ledger, self.releases[number], loop, writing
        runner = multiprocessing.get_context("fork").Process(target=serve, args=given)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Until it has its handler.
        runner.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        os.close(writing)
        try:
            for seen in range(ticks_max):
                patience = QUIET_SECONDS if seen else STALL_SECONDS
                if not select.select([reading], [], [], patience)[0] or not os.read(reading, 1):
                    break
            time.sleep(self.rng.uniform(0, 0.003 if ticks_max else 0.03))
            os.kill(runner.pid, stop)
            runner.join(2 * STALL_SECONDS)
            expected = -stop if stop == signal.SIGKILL else 0
            assert runner.exitcode == expected, f"a runner ended with {runner.exitcode}"
        finally:
            runner.kill()
            os.close(reading)

    def run(self, kills):
        number = 1
        while self.counts["kills"] < kills:
            self.take_orders()
            stop = signal.SIGKILL
            if deploying := self.rng.random() < 0.2:
                stop = self.rng.choice([signal.SIGKILL, signal.SIGTERM])
            # The short lives end while it opens the journal, recovers, or reconciles.
            self.live(number, stop, self.rng.randrange(self.rng.choice([6, 60])))
            self.counts["kills" if stop == signal.SIGKILL else "drains"] += 1
            if deploying:
                number = 3 - number
                self.counts["deploys" if number == 2 else "rollbacks"] += 1
            self.look_after_orders()
        give_up = time.monotonic() + STALL_SECONDS
        while self.open:
            assert time.monotonic() < give_up, f"these never completed: {sorted(self.open)}"
            self.live(2, signal.SIGTERM, 10_000)
            self.look_after_orders()

    def audit(self):
        assert self.receipts.keys() == self.due
        self.bank.audit(self.receipts)
        self.counts["charges"] = len(self.bank.charges())
        with open_reader(self.journal) as reader:
            for event in reader.events(0, 2**31):
                if event.kind == "settled":
                    self.counts[f"calls in doubt found to have had {event.detail}"] += 1
                elif event.kind == "recovered" and event.detail.startswith(("interrupt", "block")):
                    self.counts[f"{event.detail.partition(':')[0]}ed at a restart"] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="Timing varies, whatever the seed.")
    parser.add_argument("--folder", type=Path, help="An empty folder for the journal and ledger.")
    options, began = parser.parse_args(), time.monotonic()
    folder = options.folder or Path(tempfile.mkdtemp(prefix="harness-bank-"))
    print(f"The journal and the ledger are in {folder}", flush=True)
    soak = Soak(folder, options.seed)
    soak.run(options.kills)
    soak.audit()
    for what, count in sorted(soak.counts.items()):
        print(f"{count:8,} {what}")
    print(
        f"Every order completed, and every charge was made once ({time.monotonic() - began:.0f} s)"
    )


if __name__ == "__main__":
    main()
