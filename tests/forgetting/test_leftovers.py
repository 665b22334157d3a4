"""What a prune does about the inbox, and about work whose cleanup failed."""

from harness import Extension, Task, connect_async, phase
from tests.kernel.conftest import open_harness


async def test_a_prune_gives_back_the_space_of_commands(tmp_path):
    ext, path = Extension("app"), tmp_path / "j.db"

    @ext.tool(replay="safe")
    async def size(text: str) -> int:
        return len(text)

    async with open_harness(path, ext) as h, connect_async(path) as client:
        for text in ("y" * 3_000_000, "", ""):
            await (await client.start(size(text))).result(60)
        await h.prune(0)
        assert sum(file.stat().st_size for file in tmp_path.glob("j.db-inbox*")) < 500_000
        assert await (await client.start(size("more"))).result(60) == 4


async def test_a_prune_keeps_work_whose_handler_failed(tmp_path):
    ext = Extension("app")

    @ext.task
    class Order(Task[None]):
        refundable: bool

        @phase
        async def ship(self, ctx):
            raise OSError

        async def abort(self, ctx, reason):
            assert self.refundable

    async with open_harness(tmp_path / "j.db", ext) as h:
        for handle in await h.start_all({"refunded": Order(True), "owed": Order(False)}):
            await handle.outcome()
        await h.prune(0)
        assert [each.id for each in h.list()] == ["owed"]
