"""asyncio's ways to gather waits see stored results in the order in which they came."""

import asyncio

import pytest

from harness import Context, Failed


@pytest.mark.only_on("asyncio")
async def test_gather_and_as_completed_keep_their_order(ending, opened, ext, log):
    @ext.tool(replay="safe")
    async def check(name: str, after: str) -> None:
        await log.reaches(after)
        raise LookupError(name)

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> list[str]:
        works = {"stock": check("stock", "gathered"), "card": check("card", "begun")}
        waits = [asyncio.create_task(ctx.call(work, key=key)) for key, work in works.items()]
        in_turn, seen = asyncio.create_task(ends_of(waits)), []
        log.append("begun")
        try:
            await asyncio.gather(*waits)
        except Failed as failed:
            seen.append(failed.id)
        log.append("gathered")
        seen += await in_turn
        await log.stall_once("seen")
        return seen

    async def ends_of(waits):
        ends = []
        for wait in asyncio.as_completed(waits):
            with pytest.raises(Failed) as failure:
                await wait
            ends.append(failure.value.id)
        return ends

    async with ending(ext) as h:
        await h.start(order(), id="o")
        await log.reaches("seen")
    async with opened(ext) as h:
        assert await h.call(order(), id="o") == ["o/card", "o/card", "o/stock"]
