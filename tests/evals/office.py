"""Tools, and short ways to evaluate a scripted agent or a small program that has them."""

import sys
import textwrap
from contextlib import asynccontextmanager

from harness import Context, Extension, Retry
from harness.agent import Agent, Budget, Price, Usage
from harness.testing import ScriptedModel
from harness_ext.evals import Candidate, Command, Suite, run_suite

SECRET = "sk-test-0123456789abcdef"
CAPS = Budget(tokens=100, usd=0.01)
PRICE = Price(input=100, output=100)  # So 100 tokens cost $0.01.
USED = Usage(8, 2)
office = Extension("office")


@office.tool(read_only=True, replay="safe")
async def search(query: str = "") -> str:
    return "found"


@office.tool(read_only=True, replay="safe")
async def read(page: int, style: str = "plain") -> str:
    return "a page"


@office.tool
async def create(ctx: Context, title: str) -> str:
    ctx.deps.append(title)
    return "created"


@office.tool
async def finish() -> str:
    return "finished"


@office.tool(approval=True)
async def shred() -> str:
    return "shredded"


@asynccontextmanager
async def desk(case):
    yield []


def paid(*lines):
    """A model whose every line reports its usage."""
    return ScriptedModel(*([*x, USED] if isinstance(x, list) else [x, USED] for x in lines))


def suite_of(case, subject, *, staff=(), answer=str, attempts=2, **options):
    team = Extension("team")
    if not isinstance(subject, Command):
        tools = [search, read, create, finish, shred, *map(team.add, staff)]
        subject = Agent("clerk", model=subject, tools=tools, answer=answer, retry=Retry(1))
        team.add(subject)
    candidate = Candidate("it", subject, **{"setup": desk} | options)
    retry = Retry(attempts, delay=0)
    return Suite(cases=[case], candidates=[candidate], extensions=[office, team], retry=retry)


async def judge(folder, case, subject, **options):
    (cell,) = (await run_suite(suite_of(case, subject, **options), folder / "evals.db")).cells
    return cell


def failed(cell):
    return [check.name for check in cell.checks if not check.passed]


def program(body, **options):
    """A command whose body has `request`, `say(type, **fields)` and `used(tokens, **fields)`."""
    head = """
        import json, os, signal, sys
        request = json.loads(sys.stdin.readline())
        def say(type, **fields): print(json.dumps({"type": type, **fields}), flush=True)
        def used(n, **fields): say("usage", input_tokens=n, output_tokens=0, **fields)
    """
    source = textwrap.dedent(head) + textwrap.dedent(body)
    return Command([sys.executable, "-S", "-c", source], **options)
