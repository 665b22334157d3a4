"""Runs random programs through many simulated crashes and real SIGKILLs.

python -m tests.proof.soak --crashes 100000 --kills 1000
"""

import argparse
import asyncio
import functools
import itertools
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import anyio
import msgspec
import trio

import harness.aio
from harness.testing import run_virtual
from tests.proof import cast
from tests.proof.cast import Note, ledger, note
from tests.proof.oracle import require
from tests.proof.programs import Author
from tests.proof.world import Host, live_a_random_life, open_world

KILLS_PER_JOURNAL = 10
LIVE_RECORDS = 60


def program(label):
    return Author(random.Random(label), label).node()


async def keep_busy(open_harness, folder, seed, opened):
    """Start programs and meddle with them as fast as they go, until the process is killed."""
    rng = random.Random(f"{seed} {ledger.life}")
    extensions = cast.tools, cast.tasks, cast.hooks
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
                group.start_soon(host.start, program(label))
            verb = rng.choices((host.abort, host.send, host.answer), (1, 5, 5))[0]
            group.start_soon(verb, rng.randrange(1000))
            await anyio.sleep(0.001)


def serve(folder, seed, life, opened):
    """The body of a process that is about to be killed. One `write` for each note outlives it."""
    effects = os.open(folder / "effects", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    ledger.reset(lambda note: os.write(effects, msgspec.json.encode(note) + b"\n"))
    ledger.life = life
    logging.basicConfig(filename=folder / "errors", level=logging.ERROR, force=True)
    if seed % 2:
        asyncio.run(keep_busy(harness.aio.open_harness, folder, seed, opened))
    else:
        trio.run(keep_busy, harness.open_harness, folder, seed, opened)


def kill_again_and_again(seed, kills=KILLS_PER_JOURNAL):
    """Kill the busy runners of one journal at random times, then finish its work and check it."""
    rng, processes = random.Random(seed), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for life in range(kills):
            opened = processes.Event()
            runner = processes.Process(target=serve, args=(folder, seed, life, opened))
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
        # A kill can cut short a write that spans two pages. The effect after that note never came.
        lines = (folder / "effects").read_bytes().splitlines()
        notes = [each for line in lines for each in whole_note(line)]

        async def finish():
            async with open_world(folder / "journal.db") as world:
                ledger.notes += notes
                ledger.life = kills
                world.roots += [program(each.label) for each in notes if each.what == "written"]
                await world.finish()

        run_virtual(finish)
    began = sum(each.what == "began" for each in notes)
    return Counter(
        kills=kills, journals=1, programs=sum(n.what == "written" for n in notes), bodies=began
    )


def whole_note(line):
    try:
        return [msgspec.json.decode(line, type=Note)]
    except msgspec.DecodeError:
        return []


def crash_again_and_again(seed):
    world = run_virtual(functools.partial(live_a_random_life, seed), seed=seed)
    began = sum(each.what == "began" for each in ledger.notes)
    return Counter(crashes=world.crashes, journals=1, programs=len(world.roots), bodies=began)


def soak(one_journal, unit, wanted, first_seed):
    counts, failures, reported = Counter(), [], time.monotonic()
    for seed in itertools.count(first_seed):
        if counts[unit] >= wanted or len(failures) == 10:
            break
        try:
            counts += one_journal(seed)
        except Exception as error:
            failures.append(seed)
            print(f"{unit}: seed {seed} failed: {error!r}"[:2000], flush=True)
        if time.monotonic() > reported + 30:
            reported = time.monotonic()
            print(f"so far: {dict(counts)}, failed seeds: {failures}", flush=True)
    print(f"done: {dict(counts)}, failed seeds: {failures}", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--crashes", type=int, default=100_000, help="simulated crashes")
    parser.add_argument("--kills", type=int, default=1000, help="real SIGKILLs")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    failures = soak(kill_again_and_again, "kills", options.kills, options.seed)
    failures += soak(crash_again_and_again, "crashes", options.crashes, options.seed)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
