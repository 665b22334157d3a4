"""Tasks, tools and hooks with every policy, which act out a `Node` and note all that they do."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import contextmanager, suppress

import anyio
from msgspec import Struct

from harness import (
    Blocked,
    Context,
    Done,
    Extension,
    Failed,
    Handle,
    Join,
    Limit,
    Next,
    NoWait,
    Outcome,
    Receive,
    Retry,
    Signal,
    Sleep,
    Step,
    Task,
    phase,
)
from tests.proof.programs import ATTEMPTS, POLICIES, TIMEOUT_SECONDS, Node, name_of

tools, tasks, hooks = Extension("tools"), Extension("tasks"), Extension("hooks")
WORK = {}


class Note(Struct, array_like=True):
    life: int
    label: str
    what: str
    detail: list


class Ledger:
    """The record of effects, which owes nothing to the journal."""

    def __init__(self):
        self.reset()

    def reset(self, write=None):
        self.notes = []
        self.write = write or self.notes.append
        self.life = 0
        self.busy = Counter()

    def note(self, label, what, *detail):
        self.write(Note(self.life, label, what, list(detail)))


ledger = Ledger()
note = ledger.note


class Ping(Signal):
    number: str


class Flaky(Exception):
    """Says that nothing has happened, so even an unsafe tool may be tried again."""


class Boom(Exception):
    pass


def work(node):
    return WORK[node.name](node)


def saw(outcome, child):
    note(child.label, "outcome seen", outcome.status, outcome.code, outcome.value)


@contextmanager
def running(node, ctx, index):
    """Note the beginning and the end of a body or a phase."""
    note(node.label, "began", index, ctx and ctx.attempt, ctx and ctx.idempotency_key)
    try:
        yield
    except Flaky:
        note(node.label, "flaked")
        raise
    note(node.label, "returned", index)


async def busy(node, seconds, counted):
    key = ledger.life, node.name
    ledger.busy[key] += counted
    if counted and node.policy == "limit" and ledger.busy[key] > 1:
        note(node.label, "broke its limit")
    try:
        await anyio.sleep(seconds or 0)
    finally:
        ledger.busy[key] -= counted


async def settle(handle, child, careless):
    outcome = await handle.outcome()
    saw(outcome, child)
    if careless:
        outcome.unwrap()


def act_plainly(ctx, node, op, site):
    """The lines that don't wait."""
    match op.do:
        case "boom" if op.careless:
            raise Boom
        case "block" if op.careless:
            raise Blocked("Boom")
        case "flaky" if ctx.attempt <= 1 + op.keyed + op.careless:
            raise Flaky
        case "output":
            ctx.output("text")
        case "append":
            ctx.append("entries", [node.label, site])
            note(node.label, "appended", site)
    note(node.label, "tick")


async def act(ctx, node, ops, place):
    """Run the lines of one phase, body, hook or handler. Gives the children that it started."""
    started = []
    for number, op in enumerate(ops):
        site = f"{place}.{number}"
        key = site if op.keyed else None
        child = op.nodes[0] if op.nodes else None
        match op.do:
            case "busy":
                await busy(node, op.seconds, counted=isinstance(place, int))
            case "stubborn":
                with suppress(anyio.get_cancelled_exc_class()):
                    await anyio.sleep(op.seconds or 0)
            case "call":
                try:
                    value = await ctx.call(work(child), key=key, timeout=op.seconds)
                except Failed as failed:
                    saw(failed.outcome, child)
                    if op.careless:
                        raise
                else:
                    saw(Outcome("completed", value), child)
            case "start":
                started.append((ctx.start(work(child), key=key, timeout=op.seconds), child))
            case "background":
                ctx.start(work(child), key=key, background=True)
            case "wait":
                for handle, each in started:
                    await settle(handle, each, op.careless)
            case "abort" if started:
                note(started[0][1].label, "abort asked")
                if await started[0][0].abort():
                    note(started[0][1].label, "abort stored")
            case "gather":
                async with anyio.create_task_group() as nursery:
                    for each in op.nodes:
                        handle = ctx.start(work(each), key=each.label)
                        nursery.start_soon(settle, handle, each, False)
            case "map":
                outcomes = []
                await ctx.map(map(work, op.nodes), window=2, each=outcomes.append, key=key)
                for outcome, each in zip(outcomes, op.nodes, strict=True):
                    saw(outcome, each)
            case "peek":
                if handle := await ctx.child(1):
                    await handle.outcome()
            case "sleep":
                await ctx.sleep(op.seconds or 0, key=key)
            case "memo":
                note(node.label, "got", site, await ctx.memo(site, ledger.life))
            case "receive" | "ask":
                try:
                    if op.do == "ask":
                        got = await ctx.ask(str, node.label, key=key, timeout=op.seconds)
                    else:
                        got = (await ctx.receive(Ping, key=key, timeout=op.seconds)).number
                except Failed as failed:
                    got = failed.code
                note(node.label, "got", site, got)
            case "details":
                await ctx.details(site)
        act_plainly(ctx, node, op, site)
    return started


async def handle_abort(ctx, node, reason):
    note(node.label, "handler began", reason)
    try:
        await act(ctx, node, node.handler, "handler")
    except (Boom, Failed):
        note(node.label, "handler ended")
        raise
    note(node.label, "handler ended")


@hooks.before_tool
async def before(ctx, call):
    node = call.args["node"]
    await act(ctx, node, node.before, "before")
    return call.replace(mark="rewritten") if rewrites(node) else None


@hooks.after_tool
async def after(ctx, call, outcome):
    node = call.args["node"]
    await act(ctx, node, node.after, "after")


def rewrites(node):
    return any(op.do == "rewrite" for op in node.before)


async def tool(ctx: Context, node: Node, mark: str = "") -> str:
    with running(node, ctx, 0):
        assert mark == "rewritten" * rewrites(node)
        await act(ctx, node, node.phases[0].ops, 0)
    return node.label


async def bare(node: Node, mark: str = "") -> str:
    with running(node, None, 0):
        assert mark == "rewritten" * rewrites(node)
        await act(None, node, node.phases[0].ops, 0)
    return node.label


def thread(ctx: Context, node: Node, mark: str = "") -> str:
    with running(node, ctx, 0):
        for number, op in enumerate(node.phases[0].ops):
            if op.do == "busy":
                time.sleep(0.0005)
            elif op.do == "call":
                with suppress(Failed):
                    saw(Outcome("completed", ctx.call_blocking(work(op.nodes[0]))), op.nodes[0])
            act_plainly(ctx, node, op, f"0.{number}")
    return node.label


async def tool_handler(ctx, call, reason):
    await handle_abort(ctx, call.args["node"], reason)


def task_class(has_handler, **options):
    class Acting(Task[str]):
        node: Node
        index: int = 0
        joined: list[tuple[Handle[str], Node]] = []

        @phase(**options)
        async def go(self, ctx: Context) -> Step[str]:
            if self.index == len(self.node.phases):
                with running(self.node, ctx, self.index):
                    return Done(self.node.label)
            plan = self.node.phases[self.index]
            with running(self.node, ctx, self.index):
                self.index += 1  # A rerun that saw this change would skip a phase.
                self.joined = await act(ctx, self.node, plan.ops, self.index - 1)
            if plan.step == "sleep":
                return Sleep(plan.seconds or 0, then=self.go)
            if plan.step == "receive":
                return Receive(Ping, then=self.pinged, timeout=plan.seconds, on_timeout=self.late)
            if plan.step != "next" and self.joined:
                return Join([handle for handle, _ in self.joined], self.gathered, plan.step)
            return Next(self.go) if self.index < len(self.node.phases) else Done(self.node.label)

        @phase
        async def pinged(self, ctx: Context, ping: Ping) -> Step[str]:
            note(self.node.label, "got", f"step {self.index}", ping.number)
            return Next(self.go)

        @phase
        async def late(self, ctx: Context) -> Step[str]:
            note(self.node.label, "got", f"step {self.index}", "timeout")
            return Next(self.go)

        @phase
        async def gathered(self, ctx: Context, outcomes: Sequence[Outcome[str]]) -> Step[str]:
            for outcome, (_, child) in zip(outcomes, self.joined, strict=True):
                saw(outcome, child)
            return Next(self.go)

        if has_handler:

            async def abort(self, ctx, reason):
                await handle_abort(ctx, self.node, reason)

    return Acting


def lock_of(args):
    return NoWait("a") if args.node.lock == "a, or fail" else args.node.lock


OPTIONS = {
    "plain": {},
    "retry": {"retry": Retry(ATTEMPTS, delay=0.005, on=Flaky)},
    "timeout": {"timeout": TIMEOUT_SECONDS},
    "limit": {"limit": 1},
    "rate": {"limit": Limit(1, every=0.005)},
    "exclusive": {"exclusive": lock_of},
    "approval": {"approval": True},
}

for replay, policy, has_handler in itertools.product(("safe", "unsafe"), POLICIES, (False, True)):
    options = OPTIONS[policy]
    for fn in tool, bare, thread:
        name = name_of(fn.__name__, replay, policy, has_handler)
        WORK[name] = tools.tool(name=name, replay=replay, **options)(fn)
        if has_handler:
            WORK[name].on_abort(tool_handler)
    if policy != "approval":
        of_phase, of_task = (options, {}) if policy in ("retry", "timeout") else ({}, options)
        name = name_of("task", replay, policy, has_handler)
        declare = tasks.task(name=name, replay=replay, **of_task)
        WORK[name] = declare(task_class(has_handler, **of_phase))
