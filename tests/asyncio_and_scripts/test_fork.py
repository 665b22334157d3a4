"""A forked child can't use its parent's harness, and does it no harm."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, sys
from harness import Context, Extension, HarnessError, aio, blocking

app = Extension("app")

@app.tool
def one() -> int:
    return 1

def in_a_child(use, leave):
    if not (child := os.fork()):
        try:
            use()
        except HarnessError as error:
            print("refused" if "fork" in str(error) else error, flush=True)
        leave(0)
    print("exit", os.waitpid(child, 0)[1], flush=True)

@app.tool
def forks(ctx: Context) -> None:
    in_a_child(lambda: ctx.call_blocking(one()), os._exit)

with blocking.open_harness(sys.argv[1], app) as h:
    in_a_child(lambda: None, sys.exit)
    in_a_child(lambda: h.call(one()), sys.exit)
    h.call(forks())
    h.call(one(), id="after")

async def main():
    async with aio.open_harness(sys.argv[1], app) as h:
        in_a_child(lambda: h.call(one()).send(None), os._exit)
        print(h.record("after").status, await h.call(one()))

asyncio.run(main())
"""


def test_a_child_is_refused_and_exits_while_the_parent_goes_on(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "j.db"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    expected = ["exit 0", *["refused", "exit 0"] * 3, "completed 1"]
    assert ran.stdout.splitlines() == expected, ran.stderr
