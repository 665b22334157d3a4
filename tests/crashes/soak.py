"""Runs random programs through many simulated crashes and real SIGKILLs.

python -m tests.crashes.soak --crashes 100000 --kills 1000 --jobs 2

Even seeds run on trio, and odd ones on asyncio. To see one fail again, with its traceback and its
ledger, pass `--replay SEED`. To find what a failure needs, switch features off with `--without`.
To look harder at some features, give them to every journal with `--always`. A seed repeats exactly,
unless its journal has real threads, which `threads`, `client` and `restores` bring.
"""

import argparse
import asyncio
import faulthandler
import functools
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import anyio
import msgspec
import trio

import harness.aio
from harness.testing import run_virtual
from tests.crashes import cast
from tests.crashes.happenings import FEATURES, draw_features, live_a_random_life
from tests.crashes.host import Host
from tests.crashes.ledger import Broken, Note, ledger, note, require
from tests.crashes.programs import Author, draw_kinds
from tests.crashes.world import open_world, sized

LOOPS = ("trio", "asyncio")
ONLY_SIMULATED = ("retirements", "schedules", "retention")
KILLS_PER_JOURNAL = 10
LIVE_RECORDS = 60
PATIENCE_SECONDS = 60
FAILURES_AT_MOST = 10


class Repertoire:
    """The programs of one real journal. Each comes from its label, so any process can write it."""

    def __init__(self, seed, without, always):
        rng = random.Random(seed)
        self.features = draw_features(rng, {*ONLY_SIMULATED, *without}, always)
        self.kinds = draw_kinds(rng, self.features)

    def program(self, label):
        return Author(random.Random(label), label, self.kinds, self.features).node()


async def keep_busy(open_harness, folder, seed, repertoire, opened):
    """Start programs and meddle with them as fast as they go, until the process is killed."""
    rng = random.Random(f"{seed} {ledger.life}")
    extensions = cast.extensions_for(repertoire.kinds, repertoire.features)
    async with (
        open_harness(folder / "journal.db", *extensions, restart_limit=1000) as h,
        anyio.create_task_group() as group,
    ):
        opened.set()
        host = Host(h)
        group.start_soon(host.watch)
        for number in itertools.count():
            if len(h.live()) < LIVE_RECORDS:
                note(label := f"s{seed}l{ledger.life}r{number}", "written")
                group.start_soon(host.start, repertoire.program(label))
            verb = rng.choices((host.abort, host.send, host.answer), (1, 5, 5))[0]
            group.start_soon(verb, rng.randrange(1000))
            await anyio.sleep(0.001)


def serve(folder, seed, repertoire, life, opened):
    """The body of a process that is about to be killed. One `write` for each note outlives it."""
    effects = os.open(folder / "effects", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    ledger.reset(lambda note: os.write(effects, msgspec.json.encode(note) + b"\n"))
    ledger.life = life
    ledger.recall(notes_in(folder))
    logging.basicConfig(filename=folder / "errors", level=logging.ERROR, force=True)
    with sized(repertoire.features):
        if seed % 2:
            asyncio.run(keep_busy(harness.aio.open_harness, folder, seed, repertoire, opened))
        else:
            trio.run(keep_busy, harness.open_harness, folder, seed, repertoire, opened)


def kill_again_and_again(seed, kills=KILLS_PER_JOURNAL, *, without=(), always=()):
    """Kill the busy runners of one journal at random times, then finish its work and check it."""
    rng, processes = random.Random(seed), multiprocessing.get_context("fork")
    repertoire = Repertoire(seed, without, always)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for life in range(kills):
            opened = processes.Event()
            runner = processes.Process(target=serve, args=(folder, seed, repertoire, life, opened))
            runner.start()
            try:
                # One kill in five is aimed at the opening and the recovery.
                if life % 5 == 4:
                    time.sleep(rng.uniform(0, 0.03))
                else:
                    require(opened.wait(60), "a journal opens after a kill", seed)
                    time.sleep(rng.uniform(0.01, 0.25))
            finally:
                runner.kill()
                runner.join()
            require(runner.exitcode == -signal.SIGKILL, "a runner lives until it is killed", seed)
        errors = (folder / "errors").read_text()
        require(not errors, "nothing is logged as an error", errors)
        notes = notes_in(folder)
        labels = [each.label for each in notes if each.what == "written"]

        async def finish():
            kinds, features = repertoire.kinds, repertoire.features
            async with open_world(kinds, features, rng, folder / "journal.db") as world:
                ledger.notes += notes
                ledger.recall(notes)
                ledger.life = kills
                world.roots += map(repertoire.program, labels)
                await world.finish()

        run_on_its_loop(finish, seed)
    return tally(seed, "kills", kills, labels, notes)


def notes_in(folder):
    # A kill can cut short a write that spans two pages. The effect after that note never came.
    lines = (folder / "effects").read_bytes().splitlines()
    return [each for line in lines for each in whole_note(line)]


def whole_note(line):
    try:
        return [msgspec.json.decode(line, type=Note)]
    except msgspec.DecodeError:
        return []


def crash_again_and_again(seed, **options):
    life = functools.partial(live_a_random_life, seed, **options)
    world = run_on_its_loop(life, seed)
    return tally(seed, "crashes", world.crashes, world.roots, ledger.notes)


def run_on_its_loop(main, seed):
    return run_virtual(main, seed=seed, event_loop=LOOPS[seed % 2])


def tally(seed, unit, count, programs, notes):
    stops = {unit: count, f"{unit} on {LOOPS[seed % 2]}": count}
    began = sum(each.what == "began" for each in notes)
    return Counter(stops, journals=1, programs=len(programs), bodies=began)


@contextmanager
def watchdog():
    """A close can't be cancelled, so only a signal gets the process out of one that hangs."""

    def ring(*_):
        if not rung:  # One with real threads may never hang again.
            rung.append(True)
            faulthandler.dump_traceback()
            print(*ledger.notes[-20:], sep="\n", file=sys.stderr)
        raise Broken(f"nothing hangs: no end after {PATIENCE_SECONDS} real seconds")

    rung = []
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, PATIENCE_SECONDS, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def attempt(one_journal, seed):
    """The counts of one journal, and what went wrong with it."""
    try:
        with watchdog():
            return one_journal(seed), None
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Broken):
            return Counter(), str(error)[:2000]
        return Counter(), "".join(traceback.format_exception(error, limit=-8))


def soak(one_journal, unit, options):
    counts, failures, reported = Counter(), [], time.monotonic()
    seeds, running = itertools.count(options.seed), {}
    with ProcessPoolExecutor(options.jobs) as pool:
        while True:
            wanted = counts[unit] < getattr(options, unit) and len(failures) < FAILURES_AT_MOST
            for seed in itertools.islice(seeds, 2 * options.jobs - len(running) if wanted else 0):
                running[pool.submit(attempt, one_journal, seed)] = seed
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                seed, (more, error) = running.pop(future), future.result()
                counts += more
                if error:
                    failures.append(seed)
                    print(f"{unit}: seed {seed} failed on {LOOPS[seed % 2]}: {error}", flush=True)
            if time.monotonic() > reported + 30:
                reported = time.monotonic()
                print(f"so far: {dict(counts)}, failed seeds: {failures}", flush=True)
    print(f"done: {dict(sorted(counts.items()))}, failed seeds: {failures}", flush=True)
    return failures


def replay(seed, **features):
    try:
        with watchdog():
            crash_again_and_again(seed, **features)
    finally:
        for each in ledger.notes:
            print(each.life, each.ms - ledger.notes[0].ms, each.label, each.what, *each.detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crashes", type=int, default=100_000, help="simulated crashes")
    parser.add_argument("--kills", type=int, default=1000, help="real SIGKILLs")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes to share the seeds among")
    for flag in "--without", "--always":
        parser.add_argument(flag, nargs="+", default=(), choices=FEATURES, metavar="FEATURE")
    parser.add_argument("--replay", type=int, metavar="SEED", help="one simulated journal, in full")
    options = parser.parse_args()
    features = {"without": options.without, "always": options.always}
    if options.replay is not None:
        return replay(options.replay, **features)
    failures = []
    for unit, one_journal in ("kills", kill_again_and_again), ("crashes", crash_again_and_again):
        failures += soak(functools.partial(one_journal, **features), unit, options)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
