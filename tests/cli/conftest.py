import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import trio
from click.testing import CliRunner

from harness import Call, open_harness
from harness.cli import main
from tests.cli import shop as app
from tests.kernel.conftest import open_until_crash

HOSTILE = "\x1b]0;x\x07\x1b[31m[bold red]:smile:\x9b\u202e</dd><script>alert(1)</script><img src=x>"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)


class Cli:
    """The command, run in this process."""

    def __call__(self, *args, status=0, **options):
        result = CliRunner().invoke(main, args, catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout

    def json(self, *args):
        return json.loads(self("inspect", "shop.db", *args, "--json"))


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture
def spawn():
    """The command, as a process of its own that is gone by the end of the test."""
    with ExitStack() as stack:

        def start(*args, **options):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = subprocess.Popen([sys.executable, "-m", "harness", *args], **pipes | options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def read_until(stream, text):
    for line in stream:
        if text in line:
            return line
    raise AssertionError(f"it ended without saying {text!r}")


async def charging(h, id):
    async for event in h.watch(0):
        if (event.task, event.kind) == (f"{id}/charge", "details"):
            return


@pytest.fixture
def night():
    """shop.db after two crashes, with one of each kind of trouble."""

    async def story():
        Path("slow").touch()
        async with open_until_crash("shop.db", app.shop) as h:
            await h.start(app.Checkout("tea"), id="cut-off")
            await charging(h, "cut-off")
        Path("slow").unlink()
        async with open_until_crash("shop.db", app.shop) as h:
            await h.call(app.Checkout("tea"), id="fine", metadata={"user": "ann"})
            await h.call(app.clerk("What is tea?", conversation="chat"), id="asked")
            Path("bug").touch()
            await h.start_all({"buggy": app.Checkout("tea"), "parcel": app.Ship()})
            await h.start(app.refund(450), id="refund")
            await h.idle()
            Path("bug").unlink()
            Path("slow").touch()
            await h.start(app.Checkout("jam"), id="paying")
            await charging(h, "paying")
        Path("slow").unlink()

    trio.run(story)


@pytest.fixture
def hostile():
    """shop.db, with active text in every place that a user's text can reach."""

    async def story():
        async with open_harness("shop.db", app.shop) as h:
            await h.start(app.shout(HOSTILE), id=HOSTILE, metadata={HOSTILE: HOSTILE})
            await h.start(app.clerk(HOSTILE, conversation="c" + HOSTILE), id="asked")
            await h.start(app.Ship(), id="parcel")
            await h.start(Call("refund", {"cents": 1}), id="it's; rm -rf")
            await h.idle()

    trio.run(story)
