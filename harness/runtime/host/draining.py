"""Lets running code finish, and begins nothing that it doesn't need."""

from harness.rules.actions import Need
from harness.runtime.core.node import Node
from harness.runtime.host.assembly import Runner

_LOOK_AGAIN_SECONDS = 0.05


async def drain(runner: Runner, seconds: float) -> bool:
    """Whether all was finished in time."""
    loop, supervisor = runner.loop, runner.supervisor
    runner.life.move("draining")
    # What has yet to begin gives up its places now, or running code might come to need it.
    for node in [*runner.table.nodes.values()]:
        if node.claim is not None and node.record.unbegun:
            runner.agenda.advance(node)
    give_up_ms = loop.steady_ms() + round(seconds * 1000)
    while True:
        runner.life.check_alive()
        await runner.barrier.durable()
        if runner.life.stage == "running":  # It has been called off.
            return False
        nodes = [node for node in runner.table.nodes.values() if node.record.ended_ms is None]
        # An unsafe call that waits for other work would be interrupted by the close.
        unsafe = [node for node in nodes if node.record.replay == "unsafe"]
        _need(runner, unsafe, 2)
        _need(runner, [node for node in nodes if node.attempt is not None], 1)
        # Another partition may have been let go, so a late reply is waited for as other work is.
        unanswered = runner.elsewhere.unanswered() & {node.attempt for node in nodes}
        if supervisor.executing == sum(not each.idle for each in unanswered) and not unsafe:
            if not runner.writer.busy:
                return True
        elif (left_ms := give_up_ms - loop.steady_ms()) > 0:
            await loop.wait(supervisor.next_idle(), min(left_ms / 1000, _LOOK_AGAIN_SECONDS))
        else:
            return False


def call_off_drain(runner: Runner) -> None:
    """Let all begin that a drain has kept back."""
    runner.life.call_off_drain()
    for node in list(runner.table.nodes.values()):
        node.drain_need = 0
        runner.agenda.advance(node)


def _need(runner: Runner, found: list[Node], need: Need) -> None:
    """Let all that this work waits for begin, be it through a handle, a limit or a key."""
    found, seen = list(found), set(found)
    for node in found:
        for other in (each for way in [*runner.deadlocks.ways(node)] for each in way):
            if other in seen:
                continue
            seen.add(other)
            found.append(other)
            if other.drain_need < need:
                other.drain_need = need
                runner.agenda.advance(other)
