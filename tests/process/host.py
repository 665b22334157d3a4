"""A host for tests to kill: `host.py FOLDER SCRIPT [MODE]` runs a shell script as a safe tool."""

import os
import signal
import sys
from pathlib import Path

import psutil
import trio

from harness import Context, Extension, Harness, open_harness
from harness_ext.process import processes, run_process, stream_process

ext = Extension("host")


def running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@ext.tool(replay="safe")
async def build(ctx: Context, folder: str, script: str) -> list[str]:
    """Run the script, which lists its pids in a file. A rerun gives those that are left."""
    if ctx.restarted:
        return [pid for pid in Path(folder, "pids").read_text().split() if running(pid)]
    await stream_process(ctx, ["sh", "-c", script], cwd=folder, on_meaningful=ctx.deps)
    return []


def die_before_a_pid_is_recorded():
    append = Harness.append

    async def dying(h, stream, entry):
        if psutil.Process().children():
            os.kill(os.getpid(), signal.SIGKILL)
        await append(h, stream, entry)

    Harness.append = dying


async def main(folder, script, mode=""):
    if mode == "early":
        die_before_a_pid_is_recorded()
    spoke = trio.Event()
    path = Path(folder, "j.db")
    async with open_harness(path, processes, ext, sync="normal", deps=lambda _: spoke.set()) as h:
        await h.start(build(folder, script), id="build")
        await spoke.wait()
        for _ in range(150 if mode == "busy" else 1):
            await h.call(run_process(["true"]))
        if mode == "busy":
            await h.prune(0)
        print("ready", flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
