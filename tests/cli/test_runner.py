"""The event loop that a runner takes, its stop, and what is said of its queues."""

import signal
from pathlib import Path

from harness import Extension, blocking
from tests.cli.conftest import read_until

APP = """
import threading
import sniffio
from harness import Extension

app = Extension("app")

@app.tool(replay="safe")
async def loop(number: int) -> str:
    return sniffio.current_async_library()

@app.tool(replay="safe")
def stuck() -> None:
    print("stuck", flush=True)
    threading.Event().wait()
"""


def test_a_runner_keeps_to_the_event_loop_of_the_last(cli):
    Path("looping.py").write_text(APP)
    loops = [
        cli("run", "shop.db", "looping:loop", f'{{"number": {number}}}', *flags).strip('"\n')
        for number, flags in enumerate([[], ["--asyncio"], [], ["--trio"], []])
    ]
    assert loops == ["trio", "asyncio", "asyncio", "trio", "trio"]


def test_a_thread_that_never_returns_doesnt_keep_a_runner_alive(cli, spawn):
    Path("sticking.py").write_text(APP)
    runner = spawn("run", "shop.db", "sticking:stuck", "--id", "s", "--grace", "0")
    read_until(runner.stderr, "stuck\n")
    runner.terminate()
    assert runner.wait(60) == 128 + signal.SIGTERM
    assert cli.json("s")["work"]["status"] == "running"


def test_inspect_says_who_holds_a_key_and_that_others_wait(cli):
    ext = Extension("app")

    @ext.tool(on_doubt="hold", exclusive=lambda call: "ann")
    async def wire() -> None:
        raise ConnectionError

    with blocking.open_harness("shop.db", ext) as h:
        h.start_all({"first": wire(), "second": wire()})
        h.idle()
    assert cli.json("first")["work"]["reason"].endswith("it holds the exclusive key ann")
    assert "an exclusive key" in cli.json("second")["work"]["reason"]
