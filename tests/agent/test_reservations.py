"""A request's cost is set aside before it is sent, on either event loop."""

import asyncio

import anyio
import pytest
import trio
import trio.testing

from harness import Extension, aio, open_harness
from harness.agent import (
    Agent,
    Budget,
    Model,
    ModelMessage,
    Price,
    Text,
    Unanswered,
    Usage,
    conversation,
)
from harness.testing import ScriptedModel, every_crash
from tests.agent.cast import answer_to, clerk_of


class Wordy(Model):
    """Writes as much as it is allowed, up to `words`, and reports its usage only at the end."""

    name, price = "wordy", Price(1, 5)

    def __init__(self, words):
        self.words, self.in_flight, self.most_in_flight = words, 0, 0

    async def respond(self, request, emit):
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await anyio.sleep(0.01)
        finally:
            self.in_flight -= 1
        output = min(self.words, request.output_tokens_max)
        emit(Usage(len(request.messages[0].text) // 4, output))
        return ModelMessage((Text("Done."),), "end" if output == self.words else "length")


def team_of(budget, words, count=8):
    ext = Extension("team")
    worker = ext.add(Agent("worker", model=Wordy(words)))
    calls = [*(worker("x" * 400) for _ in range(count)), Usage(100, 10)]
    model = ScriptedModel(calls, ["ok", Usage(100, 1)], price=Price(0, 0))
    return ext, worker.model, ext.add(Agent("lead", model=model, tools=[worker], budget=budget))


def on_both_loops(tmp_path, ext, main):
    async def run(opener, name):
        async with opener(tmp_path / name, ext) as h:
            return await main(h)

    return [trio.run(run, open_harness, "trio.db"), asyncio.run(run(aio.open_harness, "aio.db"))]


@pytest.mark.parametrize("budget", [Budget(tokens=2000), Budget(usd=0.008)], ids=["tokens", "usd"])
def test_parallel_requests_cannot_pass_a_cap(tmp_path, budget):
    ext, _, lead = team_of(budget, 400)

    async def main(h):
        chat = await conversation(h, "c", lead)
        await answer_to(chat, "go")
        return chat.read().spent

    for spent in on_both_loops(tmp_path, ext, main):
        assert 1700 < spent.tokens <= 2000 if budget.tokens else 0.007 < spent.usd <= 0.008


@pytest.mark.parametrize(("words", "requests"), [(400, 8), (80_000, 4)])
async def test_requests_share_a_large_budget_and_a_long_reply_is_not_cut_short(
    opened, autojump_clock, words, requests
):
    count = 8 if words == 400 else 2
    ext, model, lead = team_of(Budget(tokens=500_000), words, count)
    async with opened(ext) as h:
        chat = await conversation(h, "c", lead)
        await chat.ask("go")
        read = chat.read()
    assert [each.text for each in read.messages[2:-1]] == ["Done."] * count
    assert (model.most_in_flight, read.by_agent["worker"].requests) == (count, requests)


crew, _, foreman = team_of(Budget(tokens=1500), 400, count=3)


@every_crash(crew, modes=["crash"], may_fail=[Unanswered])
async def test_parallel_requests_keep_to_a_cap_through_every_crash(trial):
    async def main(h):
        chat = await conversation(h, "c", foreman)
        await answer_to(chat, "go", id="q")
        return chat.read().spent

    assert 1200 < (await trial.drive(main)).tokens <= 1500


async def test_a_request_that_only_waited_is_not_charged_after_a_restart(ending, opened, ext, log):
    async def reply(request):
        await log.stall_once("asked")
        return ["Done.", Usage(5, 5)]

    worker = clerk_of(ext, reply, name="worker")
    calls = [worker("a"), worker("b"), worker("c")]
    lead = clerk_of(ext, calls, "ok", tools=[worker], budget=Budget(tokens=1000))
    async with ending(ext) as h:
        await (await conversation(h, "c", lead)).submit("go", id="q")
        await log.reaches("asked")
        await trio.testing.wait_all_tasks_blocked()
    async with opened(ext) as h:
        chat = await conversation(h, "c", lead)
        await chat.ask("go", id="q")
        assert chat.read().by_agent["worker"].requests == len(log) == 4


async def test_input_that_the_budget_cannot_pay_for_is_not_sent(opened, ext):
    clerk = clerk_of(ext, "ok", budget=Budget(tokens=1000))
    async with opened(ext) as h:
        answer = await answer_to(await conversation(h, "c", clerk), "x" * 8000)
    assert (answer.reason, clerk.model.requests) == ("budget_reached", [])


def test_a_silent_stream_is_interrupted_when_its_usage_reaches_the_cap(tmp_path):
    class Thinking(Model):
        name = "thinking"

        async def respond(self, request, emit):
            emit(Usage(60, 40))
            await anyio.sleep_forever()

    ext = Extension("app")
    clerk = ext.add(Agent("clerk", model=Thinking(), budget=Budget(tokens=100)))

    async def main(h):
        chat = await conversation(h, "c", clerk)
        return (await answer_to(chat, "go")).reason, chat.read().spent.tokens

    assert on_both_loops(tmp_path, ext, main) == [("budget_reached", 100)] * 2
