"""Large values are kept apart from the rest of a record, and come back as any others do."""

from typing import Annotated

import msgspec
import pytest

from harness import Bounds, Context, Done, Failed, Next, Receive, Signal, Task, phase

TEXT = 'ü"\\' * 3000
ROWS = list(range(3000))


class Note(Signal):
    text: str


@pytest.mark.parametrize(
    "options", [{}, {"rename": "upper"}, {"omit_defaults": True}, {"array_like": True}]
)
async def test_large_fields_that_stay_change_grow_and_shrink_survive_restarts(
    ending, opened, ext, log, options
):
    @ext.task
    class Carrier(Task[list[int]], **options):
        rows: list[int]
        kept: str = ""
        data: bytes = b""
        swapped: str | None = None
        step: int = 0

        @phase
        async def work(self, ctx):
            log.append((self.step, self.kept, self.data, self.swapped, len(self.rows)))
            self.step += 1
            if self.step == 2:
                self.rows.append(0)
                self.swapped = TEXT + "2"
            if self.step == 4:
                self.swapped = TEXT + "4"
            if self.step == 6:
                self.data, self.swapped = b"", None
            return Next(self.work) if self.step % 3 else Receive(Note, then=self.noted)

        @phase
        async def noted(self, ctx, note: Note):
            assert note.text == TEXT
            return Done(self.rows) if self.step == 9 else Next(self.work)

    data = bytes(range(256)) * 20
    for step in (3, 6, 9):
        async with ending(ext) as h:
            handle = await h.start(Carrier(ROWS, TEXT, data), id="c")
            if step > 3:
                await h.send("c", Note(TEXT))
            await h.idle()
            assert (await handle.state()).step == step
    async with opened(ext) as h:
        await h.send("c", Note(TEXT))
        assert await h.call(Carrier(ROWS, TEXT, data), id="c") == [*ROWS, 0]
    swapped = [None, None, TEXT + "2", TEXT + "2", TEXT + "4", TEXT + "4", None, None, None]
    assert log == [(n, TEXT, data * (n < 6), swapped[n], 3000 + (n > 1)) for n in range(9)]


async def test_a_retry_goes_on_with_the_large_fields_of_its_last_checkpoint(opened, ext, log):
    @ext.task
    class Flaky(Task[str]):
        text: str = ""

        @phase
        async def fill(self, ctx):
            self.text = TEXT
            return Next(self.use)

        @phase
        async def use(self, ctx):
            log.append("use")
            assert len(log) > 1
            return Done(self.text)

    async with opened(ext) as h:
        with pytest.raises(Failed, match="AssertionError"):
            await h.call(Flaky(), id="f")
    async with opened(ext) as h:
        assert await (await h.retry("f")).result() == TEXT


async def test_an_unchanged_text_still_meets_its_checks_and_counts_towards_the_bound(opened, ext):
    @ext.task
    class Checked(Task[int]):
        text: Annotated[str, msgspec.Meta(min_length=5000)]
        left: int = 3

        @phase
        async def count(self, ctx):
            self.left -= 1
            return Next(self.count) if self.left else Done(len(self.text))

    @ext.task
    class Growing(Task[None]):
        text: str
        more: str = ""

        @phase
        async def grow(self, ctx):
            self.more += "x" * 1000
            return Next(self.grow)

    async with opened(ext, bounds=Bounds(value_bytes_max=13_000)) as h:
        assert await h.call(Checked("x" * 5000)) == 5000
        with pytest.raises(Failed, match=r"takes 13,0\d\d bytes"):
            await h.call(Growing("x" * 10_000))


async def test_a_large_text_that_a_migration_has_changed_is_stored_again(opened, ext, log):
    def declare(**options):
        @ext.task(**options)
        class Letter(Task[str]):
            text: str

            @phase
            async def wait(self, ctx):
                return Receive(Note, then=self.read)

            @phase
            async def read(self, ctx, note: Note):
                return Done(self.text) if note.text else Receive(Note, then=self.read)

        return Letter

    first = declare()
    async with opened(ext) as h:
        await h.start(first("a" * 5000), id="l")
        await h.idle()
    ext = type(ext)("app")
    declare(version=2, migrate=lambda old, version: {"text": old["text"].upper()})
    async with opened(ext) as h:
        await h.send("l", Note(""))
        await h.idle()
    async with opened(ext) as h:
        await h.send("l", Note("end"))
        assert await (await h.handle("l")).result() == "A" * 5000


async def test_a_rerun_finds_the_large_arguments_and_results_of_its_calls(ending, opened, ext, log):
    @ext.tool
    async def double(text: str) -> str:
        log.append("double")
        return text * 2

    @ext.tool(replay="safe")
    async def outer(ctx: Context, text: str) -> str:
        text = await ctx.call(double(text))
        await log.stall_once("between")
        return await ctx.call(double(text))

    async with ending(ext) as h:
        await h.start(outer(TEXT), id="o", metadata={"text": TEXT})
        await log.reaches("between")
    async with opened(ext) as h:
        assert await h.call(outer(TEXT), id="o", metadata={"text": TEXT}) == TEXT * 4
    assert log.count("double") == 2
