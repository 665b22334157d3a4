"""Tasks, tools and hooks that act out a `Node` and note all that they do."""

import functools
import time
from collections.abc import Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import anyio
import msgspec

from harness import (
    Blocked,
    Context,
    Done,
    Extension,
    Failed,
    First,
    Handle,
    HarnessError,
    Join,
    Limit,
    Next,
    NoEffect,
    NoWait,
    Outcome,
    Query,
    Receive,
    Retry,
    Sleep,
    Step,
    Task,
    phase,
)
from harness.extend import current_context
from tests.crashes.errors import ODD, Boom, Flaky
from tests.crashes.ledger import ledger, note
from tests.crashes.programs import ATTEMPTS, GATES, SECONDS, TIMEOUT_SECONDS, Node

ENDLESS = "would never end"  # What the refusal of a wait that closes a cycle says.
hooks = Extension("hooks")


class Ping(Query[str]):
    number: str


def work(node):
    return declare(node.kind)[1](node)


def extension_of(kind):
    return declare(kind)[0]


def extensions_for(kinds, features):
    return [*map(extension_of, kinds), *[hooks] * ("hooks" in features)]


def saw(outcome, child):
    note(child.label, "outcome seen", outcome.status, outcome.code, outcome.value)


@contextmanager
def running(node, ctx, index):
    """Note the beginning and the end of a body or a phase."""
    # Safe code that asks for its key is treated as having an effect, so only some of it does.
    asks = sum(node.label.encode()) % 2
    key = ctx.idempotency_key if asks else ctx.node.record.idempotency_key(ctx.node.root)
    note(node.label, "began", index, ctx.attempt, key, ctx.restarted)
    try:
        yield
    except Flaky:
        note(node.label, "flaked")
        raise
    else:
        note(node.label, "returned", index)
    finally:
        note(node.label, "left")


def pool_of(node):
    """Something like a pool of connections, which its owner has sized to fit a limit."""
    if not node.pooled:
        return nullcontext()
    name, gate = min(node.limits().items())
    return ledger.pools.setdefault((ledger.life, name), anyio.Semaphore(gate.count))


def step(ctx, child, **options):
    async def closure(ctx, mark) -> str:
        return await tool(ctx, child, mark)

    of_code, of_work = options_of(child.kind)
    name, find = of_work.pop("name"), reconcile if child.has("find") else None
    options |= {"args": {"node": child, "mark": ""}, "reconcile": find}
    if "timeout" in of_code:  # A step has one timeout, which is stored.
        options["timeout"] = of_code.pop("timeout")
    return ctx.step(name, closure, **options, **of_code, **of_work)


async def call(ctx, child, careless, **options):
    try:
        if child.inline:
            value = await step(ctx, child, **options)
        else:
            value = await ctx.call(work(child), priority=child.priority, **options)
    except Failed as failed:
        saw(failed.outcome, child)
        if careless:
            raise
    else:
        saw(Outcome("completed", value), child)


async def call_later(ctx, child, seconds):
    await anyio.sleep(seconds)
    await call(ctx, child, False, key=child.label)


async def settle(handle, child, careless):
    outcome = await handle.outcome()
    saw(outcome, child)
    if careless:
        outcome.unwrap()


async def race(ctx, children, in_the_body):
    """The labels of those whose ends came before the first of them had cancelled the rest."""
    handles, ended = [ctx.start(work(each), key=each.label) for each in children], []

    async def rival(handle, child):
        await settle(handle, child, False)
        ended.append(child.label)
        nursery.cancel_scope.cancel()

    async with anyio.create_task_group() as nursery:
        rivals = [*zip(handles, children, strict=True)]
        for each in rivals[in_the_body:]:
            nursery.start_soon(rival, *each)
        if in_the_body:
            await rival(*rivals[0])
    return sorted(ended)


def act_plainly(ctx, node, op, site):
    """The lines that don't wait."""
    match op.do:
        case "boom" if op.careless:
            raise Boom
        case "odd" if op.careless:
            note(node.label, "raised oddly")
            raise ODD[op.variant % len(ODD)]()
        case "block" if op.careless:
            raise Blocked("Boom")
        case "flaky" if ctx.attempt <= 1 + op.variant % ATTEMPTS:
            raise Flaky
        case "output":
            ctx.output("text")
        case "append":
            ctx.append("entries", [node.label, site])
            note(node.label, "appended", site)
    note(node.label, "tick")


def heard(ctx, winner):
    if isinstance(winner, Outcome):
        return winner.id
    ctx.reply(winner.number)
    return winner.number


def have_effect(node):
    """An unsafe body's last line but for its `sequel`, so that `Flaky` tells the truth."""
    if node.replay == "unsafe":
        note(node.label, "effect")
    if node.sequel == "boom":
        raise Boom


async def reconcile(ctx, call):
    await anyio.sleep(SECONDS[0])
    return look_up(ctx, call)


def look_up(ctx, call):
    node = given(call)
    if node.label not in ledger.effects:
        note(node.label, "cleared")
        raise NoEffect
    note(node.label, "found")
    return node.label


async def act(ctx, node, ops, place):
    """Run the lines of one phase, body, hook or handler. Gives the children that it started."""
    started = []
    if isinstance(place, str) and ctx.node.record.round:
        ops = []  # A hook or handler has new keys now, and a label stands for one record.
    for number, op in enumerate(ops):
        site = f"{place}.{number}"
        key = site if op.keyed else None
        child = op.nodes[0] if op.nodes else None
        match op.do:
            case "busy":
                await anyio.sleep(op.seconds or 0)
            case "stubborn":
                with suppress(anyio.get_cancelled_exc_class()):
                    await anyio.sleep(op.seconds or 0)
            case "call":
                await call(ctx, child, op.careless, key=key, timeout=op.seconds)
            case "start":
                terms = {"timeout": op.seconds, "priority": child.priority, "at": child.delay}
                started.append((ctx.start(work(child), key=key, **terms), child))
            case "background":
                ctx.start(work(child), key=key, background=True)
            case "detach":
                started.append((ctx.start(work(child), key=key, background=True), child))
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
            case "race":
                ended = await race(ctx, op.nodes, op.careless)
                await ctx.memo(f"{site} run", True)
                note(node.label, "got", site, ended)
            case "stagger":
                async with anyio.create_task_group() as nursery:
                    for turn, each in enumerate(op.nodes):
                        nursery.start_soon(call_later, ctx, each, turn * (op.seconds or 0))
            case "map":
                outcomes, labels = [], (each.label for each in op.nodes)
                if key and number % 2:
                    key = partial(next, labels)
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
            case "receive" | "ask" | "first":
                options = {"key": key, "timeout": op.seconds}
                try:
                    if op.do == "ask":
                        got = await ctx.ask(str, node.label, **options)
                    elif op.do == "receive":
                        got = heard(ctx, await ctx.receive(Ping, **options))
                    else:
                        rivals = [Ping, *(handle for handle, _ in started)]
                        got = heard(ctx, await ctx.first(rivals, **options))
                except Failed as failed:
                    got = failed.code
                note(node.label, "got", site, got)
            case "send":
                number = f"ping from {node.label} at {site}"
                said = await ctx.send(ctx.id.partition("/")[0], Ping(number), key=key)
                note(node.label, "sent", number, said)
            case "details":
                await ctx.details(site)
        act_plainly(ctx, node, op, site)
    return started


async def handle_abort(ctx, node, reason):
    note(node.label, "handler began", reason)
    try:
        await act(ctx, node, node.handler, "handler")
    except Exception as error:
        # Any other error of the harness says that the process is stopping.
        if (
            not isinstance(error, HarnessError)
            or isinstance(error, Failed)
            or ENDLESS in str(error)
        ):
            note(node.label, "handler ended")
        raise
    note(node.label, "handler ended")


def node_in(args):
    """The node in a call's arguments, which for a step are plain data."""
    node = args["node"] if isinstance(args, dict) else args.node
    return msgspec.convert(node, Node)


def given(call):
    note((node := node_in(call.args)).label, "given", call.args.get("mark", ""))
    return node


@hooks.before_tool
async def before(ctx, call):
    node = node_in(call.args)
    await act(ctx, node, node.before, "before")
    note(node.label, "passed its hook")
    return call.replace(mark=node.mark) if node.mark else None


@hooks.after_tool
async def after(ctx, call, outcome):
    node = given(call)
    await act(ctx, node, node.after, "after")


async def tool(ctx: Context, node: Node, mark: str = "") -> str:
    note(node.label, "given", mark)
    with running(node, ctx, 0):
        async with pool_of(node):
            await act(ctx, node, node.phases[0].ops, 0)
        have_effect(node)
        if node.sequel == "linger":
            await anyio.sleep(SECONDS[1])
    return node.label


async def bare(node: Node, mark: str = "") -> str:
    return await tool(current_context(), node, mark)


def thread(ctx: Context, node: Node, mark: str = "") -> str:
    note(node.label, "given", mark)
    with running(node, ctx, 0):
        for number, op in enumerate(node.phases[0].ops):
            if op.do == "busy":
                time.sleep(0.0005)
            elif op.do == "call":
                with suppress(Failed):
                    saw(Outcome("completed", ctx.call_blocking(work(op.nodes[0]))), op.nodes[0])
            act_plainly(ctx, node, op, f"0.{number}")
        have_effect(node)
    return node.label


async def tool_handler(ctx, call, reason):
    await handle_abort(ctx, given(call), reason)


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
                async with pool_of(self.node):
                    self.joined = await act(ctx, self.node, plan.ops, self.index - 1)
            if plan.step == "sleep":
                return Sleep(plan.seconds or 0, then=self.go)
            if plan.step == "receive":
                return Receive(Ping, then=self.pinged, timeout=plan.seconds, on_timeout=self.late)
            if plan.step == "first":
                rivals = [Ping, *(handle for handle, _ in self.joined)]
                return First(rivals, then=self.pinged, timeout=plan.seconds, on_timeout=self.late)
            if plan.step != "next" and self.joined:
                return Join([handle for handle, _ in self.joined], self.gathered, plan.step)
            return Next(self.go) if self.index < len(self.node.phases) else Done(self.node.label)

        @phase
        async def pinged(self, ctx: Context, winner: Ping | Outcome[str]) -> Step[str]:
            note(self.node.label, "got", f"step {self.index}", heard(ctx, winner))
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


def key_for(args, key):
    """A key that is another one if it is made from the arguments as they were before the hooks."""
    mark = args["mark"] if isinstance(args, dict) else getattr(args, "mark", "")
    return key if mark == node_in(args).mark else f"unedited {key}"


def lock_of(args):
    key = key_for(args, (node := node_in(args)).lock)
    return NoWait(key) if node.impatient else key


def limit_of(gate):
    per = (lambda args: key_for(args, node_in(args).host)) if gate.per else None
    return Limit(
        gate.count, per=per, every=gate.every_ms / 1000 or None, unfinished=gate.unfinished
    )


SHARED = {option: limit_of(gate) for option, gate in GATES.items() if gate.shared}
BODIES = {"tool": tool, "bare": bare, "thread": thread}
# The options that go on a task's phase, and those that go on the task. A tool takes both.
OF_CODE = {"retry": Retry(ATTEMPTS, delay=0.005, on=Flaky), "timeout": TIMEOUT_SECONDS}
OF_WORK = {"exclusive": lock_of, "approval": True}


def options_of(kind):
    options = kind.options
    of_code = {option: OF_CODE[option] for option in options if option in OF_CODE}
    of_work = {option: OF_WORK[option] for option in options if option in OF_WORK}
    limits = [SHARED.get(each) or limit_of(GATES[each]) for each in options if each in GATES]
    of_work |= {"name": kind.name, "replay": kind.replay, "limit": limits or None}
    return of_code, of_work | ({"on_doubt": "hold"} if "keep" in options else {})


@functools.lru_cache(256)
def declare(kind):
    """An extension with the one definition of this kind, and what describes work for it."""
    extension, options = Extension(kind.name), kind.options
    of_code, of_work = options_of(kind)
    if kind.form == "task":
        describe = extension.task(**of_work)(task_class("handler" in options, **of_code))
    else:
        describe = extension.tool(**of_work, **of_code)(BODIES[kind.form])
        if "handler" in options:
            describe.on_abort(tool_handler)
        if "find" in options:
            find = look_up if describe.in_thread else reconcile
            describe.reconcile(after=(0, SECONDS[0], None)[len(options) % 3])(find)
    if "lifespan" in options:

        @extension.lifespan
        async def connect(h):
            await anyio.sleep(SECONDS[len(options) % 2])
            note(kind.name, "connected")
            try:
                yield
            finally:
                note(kind.name, "disconnected")

    return extension, describe
