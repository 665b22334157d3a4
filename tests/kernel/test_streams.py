"""Events, streams and progress reports."""

import json
from contextlib import aclosing

import anyio
import pytest

from harness import BadValue, Context, Done, Next, Retry, Task, phase


@pytest.fixture
def noop(ext):
    @ext.tool
    async def noop() -> None: ...

    return noop


async def until_end_of(id, watcher):
    seen = []
    async with aclosing(watcher):
        async for event in watcher:
            seen.append(event)
            if (event.task, event.kind) == (id, "ended"):
                return seen


def entries(h, stream):
    return [json.loads(event.detail) for event in h.journal.entries(stream)]


async def test_a_watcher_resumes_from_a_cursor_with_no_gap_and_no_repeat(ending, opened, ext, noop):
    async with ending(ext) as h:
        await h.call(noop(), id="a")
        await h.call(noop(), id="b")
        seen = await until_end_of("a", h.watch(after=0))
    async with opened(ext) as h:
        await h.start(noop(), id="c")
        seen += await until_end_of("c", h.watch(after=seen[-1].seq))
        assert seen == h.journal.events()
    lives = [(event.task, event.kind) for event in seen if event.kind in ("started", "ended")]
    assert lives == [(id, kind) for id in "abc" for kind in ("started", "ended")]


async def test_a_watcher_sees_only_what_is_committed_from_now_until_the_close(opened, ext, noop):
    seen = []

    async def watch(events):
        async for event in events:
            seen.append(event.task)

    async with anyio.create_task_group() as nursery, opened(ext) as h:
        await h.call(noop(), id="before")
        nursery.start_soon(watch, h.watch())
        async with aclosing(h.watch()) as events:
            await h.call(noop(), id="after")
            event = await anext(events)
            assert h.journal.events(event.seq - 1, 1) == [event]
    assert set(seen) - {""} == {"after"}


async def test_a_stalled_or_broken_watcher_holds_up_nothing_and_misses_nothing(opened, ext, noop):
    async with opened(ext) as h:
        stalled = h.watch(after=0)
        first = await anext(stalled)
        with pytest.raises(RuntimeError):
            async with aclosing(h.watch(after=0)) as broken:
                async for _ in broken:
                    raise RuntimeError
        await h.start_all([noop() for _ in range(1000)])
        await h.idle()
        await h.call(noop(), id="last")
        assert [first, *await until_end_of("last", stalled)] == h.journal.events(limit=10_000)


async def test_entries_commit_with_their_phase_and_only_if_it_succeeds(ending, opened, ext, log):
    @ext.task
    class Talk(Task[None]):
        @phase(retry=Retry(2, delay=0))
        async def greet(self, ctx):
            ctx.append("chat", {"attempt": ctx.attempt})
            if ctx.attempt == 1:
                raise OSError
            return Next(self.part)

        @phase
        async def part(self, ctx):
            ctx.append("chat", "bye")
            ctx.append("typing", "...", at_once=True)
            await ctx.flush()
            await log.stall_once("parting")
            return Done()

    async with ending(ext) as h:
        await h.start(Talk(), id="t")
        await log.reaches("parting")
        assert (entries(h, "chat"), entries(h, "typing")) == ([{"attempt": 2}], ["..."])
    async with opened(ext) as h:
        await h.call(Talk(), id="t")
        await h.append("chat", "from the host")
        assert entries(h, "chat") == [{"attempt": 2}, "bye", "from the host"]
        assert entries(h, "typing") == ["...", "..."]
        async with aclosing(h.watch(after=0, stream="typing")) as typing:
            assert [(await anext(typing)).detail for _ in range(2)] == ['"..."'] * 2


async def test_an_entry_that_cannot_be_stored_is_refused(opened):
    async with opened() as h:
        with pytest.raises(BadValue, match="score"):
            await h.append("scores", {"score": float("nan")})
        for name in ("@runs", "", "\ud800"):
            with pytest.raises(BadValue, match="stream"):
                await h.append(name, 1)
        await h.append("scores", 1)
        assert entries(h, "scores") == [1]


async def test_output_is_stored_while_the_body_still_runs(opened, ext, autojump_clock):
    @ext.tool
    async def build(ctx: Context) -> None:
        ctx.output("compiling\n")
        await anyio.sleep_forever()

    async with opened(ext) as h:
        await h.start(build(), id="b")
        await anyio.sleep(2)
        assert h.journal.record("b").output == "compiling\n"


async def test_broken_text_in_output_is_stored_and_split_characters_are_joined(opened, ext):
    @ext.tool
    async def noisy(ctx: Context) -> None:
        for piece in ("nul \0 half \ud800 ", b"bad \xff ", b"caf\xc3", b"\xa9"):
            ctx.output(piece)
            await ctx.details(len(piece))

    outcomes = []
    for _ in range(2):
        async with opened(ext) as h:
            outcomes.append(await (await h.start(noisy(), id="n")).outcome())
    assert outcomes[0] == outcomes[1]
    assert outcomes[0].details == 1
    assert outcomes[0].output.encode().startswith(rb"nul \x00 half \ud800 bad ")
    assert outcomes[0].output.endswith(" café")
