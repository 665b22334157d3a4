"""What is left of a conversation after a deletion or a prune, in the journal and in memory."""

import pytest
import trio

from harness import BadValue, Context, Extension
from harness.agent import UserMessage, conversation, list_conversations, stream_of
from tests.agent.cast import clerk_of, texts

office = Extension("office")


@office.tool(replay="safe")
async def audit(ctx: Context, text: str) -> None:
    ctx.append("audit", text, live=True)


def calling(tool):
    def line(request):
        last = request.messages[-1]
        return tool(last.text) if isinstance(last, UserMessage) else last.text

    return line


parrot = clerk_of(office, lambda request: "|".join(texts(request.messages)), name="parrot")
boss = clerk_of(office, calling(parrot), name="boss", tools=[parrot])
auditor = clerk_of(office, calling(audit), name="auditor", tools=[audit])


def files_with(location, text):
    return [f.name for f in location.parent.iterdir() if f.is_file() and text in f.read_bytes()]


@pytest.mark.parametrize("agent", [parrot, boss], ids=lambda agent: agent.name)
@pytest.mark.parametrize("how", ["delete", "erase", "prune"])
async def test_work_under_a_freed_id_starts_afresh(opened, agent, how):
    async with opened(office) as h:
        await h.call(agent("ann's secret"), id="job")
        if how == "prune":
            await h.prune(older_than=0)
        else:
            await (h.delete("job") if how == "delete" else h.erase(work=["job"]))
        assert list_conversations(h.journal) == []
        assert await h.call(agent("bob here"), id="job") == "bob here"


@pytest.mark.parametrize("pruned", [False, True])
async def test_a_deleted_conversation_leaves_nothing_of_its_subagents(opened, location, pruned):
    async with opened(office) as h:
        chat = await conversation(h, "ann-SSN", boss)
        await chat.ask("my SSN", id="1")
        if pruned:
            await h.prune(older_than=0)
            assert list_conversations(h.journal) == ["ann-SSN"]
        await chat.delete()
        assert (list_conversations(h.journal), files_with(location, b"SSN")) == ([], [])
        assert await chat.ask("hello", id="1") == "hello"


@pytest.mark.parametrize("when_busy", ["queue", "steer"])
@pytest.mark.parametrize("pruned", [False, True])
async def test_deleting_takes_what_its_tools_added_to_streams(opened, location, pruned, when_busy):
    async with opened(office) as h:
        chat = await conversation(h, "ann/SSN", auditor)
        await chat.ask("my SSN", id="1", when_busy=when_busy)
        await (await conversation(h, "bo", auditor)).ask("bo's")
        if pruned:
            await h.prune(older_than=0)
        await chat.delete()
        assert [entry.detail for entry in h.journal.entries("audit")] == ['"bo\'s"']
        assert files_with(location, b"SSN") == []


async def test_a_conversation_whose_stream_is_being_erased_starts_afresh(opened):
    async with opened(office) as h:
        chat = await conversation(h, "c", parrot)
        await chat.ask("secret")
        with pytest.raises(BadValue, match="goes whole"):
            await h.erase(entries=[chat.read().cursor])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: h.erase(streams=[stream_of("c")]))
            while not h.erased_up_to(stream_of("c")):
                await trio.lowlevel.checkpoint()
            assert await chat.ask("hello") == "hello"
        assert texts(chat.transcript()) == ["hello", "hello"]
        assert h.erased_up_to(stream_of("c")) == 0


async def test_steering_under_a_pruned_id_is_heard(opened, ext):
    @ext.tool(approval=True)
    async def pause(text: str) -> None:
        pass

    def line(request):
        last = request.messages[-1].text
        return pause(last) if last == "go" else f"heard {last}"

    clerk = clerk_of(ext, line, tools=[pause])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        for words in ("left", "right"):
            await chat.submit("go", id="1")
            await h.idle()
            steering = await chat.submit(words, id="2", when_busy="steer")
            await h.idle()
            await h.answer(h.questions()[0].id, True)
            assert await steering.result() == f"heard {words}"
            await h.prune(older_than=0)
