"""A program for tests to kill: `python mortal.py STORY`, in a folder of its own."""

import os
import signal
import sys
from collections import Counter
from pathlib import Path

import trio

from harness import Context, Done, Extension, JournalBusy, Task, open_harness, phase

app = Extension("app")
EFFECTS = Path("effects.txt")


def effect(text):
    """Leave a trace outside the journal, and say how many like it there are."""
    with EFFECTS.open("a") as file:
        print(text, file=file)
    return EFFECTS.read_text().splitlines().count(text)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def charge(ctx: Context) -> str:
    if effect(ctx.idempotency_key) == 1:
        die()
    return "charged"


unsafe_charge = app.tool(name="unsafe")(charge)
safe_charge = app.tool(name="safe", replay="safe")(charge)


@app.tool(replay="safe")
async def spare() -> None:
    await trio.sleep_forever()


@spare.on_abort
async def tidy(ctx, call, reason):
    if effect(reason) == 1:
        die()


@app.task
class Hedge(Task[str]):
    @phase
    async def run(self, ctx):
        ctx.start(spare())
        await ctx.sleep(0.01)
        effect("phase")
        return Done("kept")

    async def abort(self, ctx, reason):
        effect("compensated")


@app.tool(replay="safe")
async def job(ctx: Context, poison: bool) -> None:
    await ctx.flush()
    if poison:
        die()
    await trio.sleep(0.01)


@app.tool(replay="safe")
async def interrupted_by_keyboard(ctx: Context) -> str:
    await ctx.flush()
    if effect("body") == 1:
        signal.raise_signal(signal.SIGINT)
    return "done"


@interrupted_by_keyboard.on_abort
async def undo(ctx, call, reason):
    effect("handler")


async def forks(h):
    if effect("forked") == 1:
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        die()


async def contends(h):
    print("running", flush=True)
    sys.stdin.read()


async def poisoned(h):
    handles = await h.start_all({str(n): job(poison=n == 25) for n in range(51)})
    codes = [(await handle.outcome()).code for handle in handles]
    print(codes[25], Counter(codes)[None])


async def main(story):
    works = {
        "unsafe": unsafe_charge(),
        "safe": safe_charge(),
        "hedge": Hedge(),
        "keyboard": interrupted_by_keyboard(),
    }
    async with open_harness("journal.db", app, restart_limit=3) as h:
        if story in works:
            outcome = await (await h.start(works[story], id="it")).outcome()
            print(outcome.code or outcome.value)
        else:
            await globals()[story](h)


if __name__ == "__main__":
    if sys.argv[1] == "contends":
        print("ready", flush=True)
        os.read(0, 1)
    try:
        trio.run(main, sys.argv[1])
    except JournalBusy:
        print("busy")
