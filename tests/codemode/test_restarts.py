"""A script that is cut off repeats none of its calls."""

import json
import subprocess
import sys

import trio

from harness import Extension
from harness.testing import every_crash
from harness_ext.codemode import CodeMode

post = Extension("post")
sent = []


@post.tool(replay="safe")
async def draft(name: str, seconds: int) -> str:
    await trio.sleep(seconds)
    return name.upper()


@post.tool
async def send(text: str, stamp: float) -> None:
    sent.append((text, stamp))


run = post.add(CodeMode([draft, send]))

RACE = """
import asyncio, random, time
order = []
async def one(name, seconds):
    text = await draft(name, seconds)
    await asyncio.sleep(1)
    order.append(text)
    stamp = time.time() + random.random()
    print(text)
    try:
        await send(text, stamp)
    except RuntimeError as error:
        assert "interrupted" in str(error)
    return [text, stamp]
[await asyncio.gather(one("slow", 30), one("quick", 0)), order]
"""


@every_crash(post, downtime=100)
async def test_racing_branches_that_use_the_clock_and_dice_repeat_nothing(trial):
    sent.clear()
    outcome = await trial.run(run(RACE))
    stamps, order = outcome.unwrap().value
    assert len(sent) == len(dict(sent)) >= 2 - len(trial.stops)
    assert dict(sent).items() <= dict(stamps).items()
    assert outcome.output == outcome.value.printed == "".join(f"{text}\n" for text in order)


HOST = '''
import json, os, signal, trio
from harness import Extension, open_harness
from harness_ext.codemode import CodeMode

post = Extension("post")

@post.tool
async def send(number: int, stamp: str, tags: list[str]) -> None:
    with open("sent", "a") as file:
        print(stamp, file=file)
    if number == 49:
        os.kill(os.getpid(), signal.SIGKILL)

run = post.add(CodeMode([send]))
SCRIPT = """
import datetime, random
stamps = []
for number in range(100):
    stamps.append(f"{number} {datetime.datetime.now()} {random.random()}")
    try:
        await send(number, stamps[-1], set("abcdefgh"))
    except RuntimeError:
        print(number, "was cut off")
stamps
"""

async def main():
    async with open_harness("post.db", post) as h:
        result = await h.call(run(SCRIPT), id="mailing")
        print(json.dumps([result.value, result.printed]))

trio.run(main)
'''


def test_a_script_killed_after_50_of_100_calls_repeats_none_of_them(tmp_path):
    def live():
        return subprocess.run([sys.executable, "-c", HOST], cwd=tmp_path, stdout=subprocess.PIPE)

    assert live().returncode == -9
    assert len((tmp_path / "sent").read_text().splitlines()) == 50
    stamps, printed = json.loads(live().stdout)
    assert (tmp_path / "sent").read_text().splitlines() == stamps and len(stamps) == 100
    assert printed == "49 was cut off\n"
