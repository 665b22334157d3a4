"""What a prune does about the inbox, and about work whose cleanup failed."""

from contextlib import suppress

import anyio
import pytest

from harness import Extension, HarnessError, JournalError, Task, connect_async, phase
from harness.journal import open_store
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


@pytest.mark.parametrize("step", ["release_space", "wipe"])
async def test_a_disk_that_fails_between_commits_leaves_nobody_waiting(file, step):
    store, waited = open_store(file), []

    def fail():
        raise JournalError("the disk is full")

    async def keep_writing():
        with anyio.move_on_after(5, shield=True) as patience, suppress(HarnessError):
            while True:
                await h.append("notes", 1)
        waited.append(patience.cancelled_caught)

    setattr(store, step, fail)
    with pytest.raises(JournalError, match="the disk is full"):
        async with open_harness(store) as h, anyio.create_task_group() as group:
            await h.append("old", 1)
            for _ in range(2):
                group.start_soon(keep_writing)
            with suppress(HarnessError):
                await (h.erase(streams=["old"]) if step == "wipe" else h.prune(0))
    assert waited == [False, False]
