"""Commands that reach a runner together do what they would one by one."""

import pytest

from harness import Done, Receive, Task, connect_async, phase
from tests.clients.counting import Count


@pytest.mark.parametrize("starts_over", [False, True])
@pytest.mark.parametrize("together", [False, True])
async def test_a_signal_that_is_discarded_before_a_retry_is_not_delivered(
    opened, location, ext, log, starts_over, together
):
    @ext.task
    class Once(Task[int]):
        @phase
        async def begin(self, ctx):
            log.append("begin")
            if len(log) == 1:
                raise OSError
            return Receive(Count, then=self.end)

        @phase
        async def end(self, ctx, count: Count):
            return Done(count.n)

        async def abort(self, ctx, reason):
            pass

    async with opened(ext) as h:
        await (await h.start(Once(), id="t")).outcome()
        assert await h.send("t", Count(1)) == "kept"
    async with connect_async(location, ext) as client:
        await client.send("t", Count(2), key="second")
        discards = [await client.discard("t"), await client.discard("t")]
        if not together:
            async with opened(ext):
                await discards[-1].reply()
        await client.retry("t", repeat_compensated=starts_over)
        again = await client.send("t", Count(2), key="second")
        await client.send("t", Count(3))
        async with opened(ext):
            assert await client.result("t") == 3
            assert [await each.reply() for each in discards] == [True, False]
            assert await again.reply() == "duplicate"


@pytest.mark.parametrize("way", ["start", "start_all", "send"])
async def test_an_id_is_free_for_the_command_after_its_deletion(opened, location, ext, log, way):
    @ext.task
    class Job(Task[int]):
        @phase
        async def run(self, ctx):
            log.append("run")
            return Done(len(log))

    async with opened(ext) as h:
        await h.call(Job(), id="a/b")
    async with connect_async(location, ext) as client:
        deleted = await client.delete("a/b")
        if way == "start":
            receipt = await client.start(Job(), id="a/b")
        elif way == "start_all":
            _, receipt = await client.start_all({"a/b#1": Job(), "a/b": Job()})
        else:
            receipt = await client.send("a/b", Count(1), start=Job())
        async with opened(ext):
            assert await deleted.reply() is True
            await receipt.reply()
            assert await client.result("a/b") == len(log) > 1
