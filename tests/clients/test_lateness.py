"""A command that waited for a runner counts from when it was sent, and isn't refused in silence."""

import time

import pytest

from harness import Context, Done, Failed, Receive, Signal, Task, connect, phase


class Accept(Signal):
    pass


@pytest.fixture
def ago(monkeypatch):
    """Set every clock of this process back by some seconds."""
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() - seconds)


@pytest.mark.parametrize("way", ["parked", "in a body", "a question"])
@pytest.mark.parametrize("code_is_late", [False, True])
async def test_only_what_was_sent_in_time_beats_a_timeout(
    ending, opened, location, ext, ago, way, code_is_late
):
    @ext.task
    class Offer(Task[str]):
        @phase
        async def wait(self, ctx: Context):
            if way == "parked":
                return Receive(Accept, then=self.take, timeout=60, on_timeout=self.expire)
            try:
                if way == "in a body":
                    await ctx.receive(Accept, timeout=60)
                else:
                    await ctx.ask(bool, "Accept?", timeout=60)
            except Failed:
                return Done("expired")
            return Done("accepted")

        @phase
        async def take(self, ctx: Context, accept: Accept):
            return Done("accepted")

        @phase
        async def expire(self, ctx: Context):
            return Done("expired")

    ago(600)
    async with ending(ext, clock=lambda: time.time()) as h:
        await h.start_all({id: Offer() for id in ("early", "late", "both")})
        await h.idle()
    with connect(location) as client:
        for seconds, id in ((570, "early"), (570, "both"), (500, "late"), (500, "both")):
            ago(seconds)
            client.answer(f"{id}/1", True) if way == "a question" else client.send(id, Accept())
    ago(0)
    if code_is_late:
        async with ending() as h:
            await h.idle()
    async with opened(ext) as h:
        results = [await h.call(Offer(), id=id) for id in ("early", "late", "both")]
    assert results == ["accepted", "expired", "accepted"]


async def test_the_runner_logs_a_command_that_came_to_nothing(opened, location, ext, caplog):
    @ext.tool
    async def greet(name: str) -> None: ...

    with connect(location) as client:
        client.start(greet("ann"), id="greeting")
        refused = client.start(greet("a private name"), id="greeting")
        client.send("nobody", Accept())
    async with opened(ext) as h:
        conflict, missing = (each.getMessage() for each in caplog.records)
        (reply,) = h.journal.entries(conflict.rpartition(" ")[2])
    assert "start 'greeting'" in conflict and "KeyConflict" in conflict and refused.uid in conflict
    assert "private" not in conflict and "a private name" in reply.detail
    assert "send 'nobody' came to nothing (not_found)" in missing
