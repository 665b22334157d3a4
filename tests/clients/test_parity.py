"""A client has the operations of a host, and they mean the same."""

import inspect
from dataclasses import dataclass
from datetime import date

import pytest

from harness import (
    BadValue,
    Call,
    Context,
    Done,
    Extension,
    Failed,
    Handle,
    Harness,
    HarnessError,
    KeyConflict,
    Query,
    Receive,
    Signal,
    Task,
    phase,
)
from harness.agent import Conversation
from harness.client import AsyncClient, Client
from harness.client.conversations import AsyncConversation, ClientConversation
from tests.clients.doors import DOORS, door_to

RUNNERS_OWN = {
    "erased_up_to",
    "apply",
    "drain",
    "idle",
    "local",
    "next_due_ms",
    "now_ms",
    "restore",
    "resume",
}
CLIENTS_OWN = {"close", "conversation", "outcome", "result", "submit"}


def methods_of(cls):
    members = inspect.getmembers(cls, inspect.isfunction)
    return {name: fn for name, fn in members if not name.startswith("_")}


def parameters_of(fn):
    # A client may lack a signal's class, and so takes its name and `fields` too.
    parameters = inspect.signature(fn).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "fields"]


@pytest.mark.parametrize("client", [Client, AsyncClient])
def test_a_client_has_each_method_of_a_host_with_the_same_parameters(client):
    host, own = methods_of(Harness), methods_of(client)
    assert own.keys() - CLIENTS_OWN == host.keys() - RUNNERS_OWN
    assert own.keys() >= CLIENTS_OWN
    for name in own.keys() - CLIENTS_OWN:
        assert parameters_of(own[name]) == parameters_of(host[name]), name


def test_a_clients_conversation_has_the_parameters_of_a_hosts():
    host, own = methods_of(Conversation), methods_of(AsyncConversation)
    assert methods_of(ClientConversation).keys() == own.keys() == host.keys() - {"delete"}
    for name in own:
        assert parameters_of(own[name]) == parameters_of(host[name]), name


shop = Extension("shop")


@dataclass
class Parcel:
    sent: date


class Add(Signal):
    n: int


class Total(Query[Parcel]):
    pass


@shop.task
class Cart(Task[int]):
    total: int = 0

    @phase
    async def begin(self, ctx: Context):
        return Receive(Add | Total, then=self.take)

    @phase
    async def take(self, ctx: Context, signal: Add | Total):
        if isinstance(signal, Total):
            ctx.reply(Parcel(date(2030, 1, self.total)))
        elif not signal.n:
            return Done(self.total)
        else:
            self.total += signal.n
        return Receive(Add | Total, then=self.take)


@shop.tool(replay="safe")
async def ship(day: int) -> Parcel:
    return Parcel(date(2030, 1, day))


@shop.tool(replay="safe")
async def spawn(ctx: Context) -> list[Handle[Parcel]]:
    return [ctx.start(ship(3), background=True)]


@shop.tool(replay="safe")
async def follow(other: Handle[Parcel]) -> int:
    return (await other.result()).sent.day


@shop.tool(replay="safe")
async def ask_day(ctx: Context) -> date:
    return await ctx.ask(date, "When?")


@shop.tool
async def charge() -> Parcel:
    raise ConnectionError("the bank hung up")


@shop.tool(replay="safe")
async def order(ctx: Context) -> Parcel:
    return await ctx.call(charge(), key="charge")


@pytest.fixture(params=DOORS)
def through(request, location):
    return lambda h: door_to(request.param, h, location, shop)


async def test_work_is_started_found_and_refused_alike(opened, through):
    async with opened(shop) as h, through(h) as door:
        first = Parcel(date(2030, 1, 1))
        assert await door.call(ship(1), id="a/b", metadata={"user": "ann"}, priority=3) == first
        record = await door.record("a/b")
        assert (record.id, record.priority, record) == ("a%2Fb", 3, h.record("a/b"))
        found = await door.handle("a/b")
        assert await door.run(found.result) == first
        assert found.idempotency_key == (await h.handle("a/b")).idempotency_key
        assert (await door.handle("nobody"), await door.record("nobody")) == (None, None)
        assert await door.call(follow(found)) == 1
        [inner] = await door.call(spawn())
        assert (await door.run(inner.result)).sent.day == 3

        # A handle names its own work, even where its id as text would fit two.
        await door.start(ship(9), id="a%2Fb", at=3600)
        assert await door.abort(found) is False
        with pytest.raises(BadValue, match="fits two"):
            await door.abort("a%2Fb")

        with pytest.raises(KeyConflict):
            await door.start_all({"new": ship(2), "a/b": ship(2)})
        assert await door.record("new") is None
        both = await door.start_all([ship(4), ship(5)])
        assert [(await door.run(each.result)).sent.day for each in both] == [4, 5]
        assert await door.start_all([]) == []
        for wrong in (Call("ship", {"day": "one"}), ship("one")):
            with pytest.raises(Failed) as refusal:
                await door.start(wrong, id="wrong")
            assert (refusal.value.id, refusal.value.code) == ("wrong", "invalid_arguments")
        with pytest.raises(BadValue, match="priority"):
            await door.start(ship(1), priority=0.5)
        assert await door.list(name="ship", limit=3) == h.list(name="ship", limit=3)
        with pytest.raises(BadValue, match="not a status"):
            await door.list(status="done")
        assert await door.prune(0) == 6


async def test_work_is_held_and_aborted_alike(opened, through):
    async with opened(shop) as h, through(h) as door:
        later = await door.start(ship(1), id="later", at=3600)
        assert [record.id for record in await door.live()] == ["later"]
        assert await door.hold(later) is True
        await h.idle()  # A client can see a commit on a server before the runner hears of it.
        assert h.record(later).held is True
        assert (await door.release("later"), await door.release("later")) == (True, False)
        assert await door.discard("later") is False
        with pytest.raises(BadValue, match="reason"):
            await door.abort("later", reason="whim")
        assert await door.abort("later", reason="budget") is True
        assert (await door.run(later.outcome)).abort_reason == "budget"
        assert (await door.abort("later"), await door.run(later.abort)) == (False, False)
        with pytest.raises(Failed) as late:
            await door.call(Cart(), timeout=0.01)
        assert late.value.code == "timeout"


async def test_signals_questions_and_entries_go_alike(opened, through):
    async with opened(shop) as h, through(h) as door:
        assert await door.send("cart", Add(2)) == "not_found"
        assert (
            await door.send("cart", Add(2), key="k", start=Cart(), metadata={"a": 1}) == "delivered"
        )
        assert await door.send("cart", Add(2), key="k", start=Cart()) == "duplicate"
        assert await door.request("cart", Total()) == Parcel(date(2030, 1, 2))
        cart = await door.handle("cart")
        assert await door.run(cart.state) == Cart(total=2)
        await door.send(cart, Add(0))
        assert await door.run(cart.result) == 2
        with pytest.raises(HarnessError, match="has ended"):
            await door.request("cart", Total())

        asker = await door.start(ask_day())
        await h.idle()
        [question] = await door.questions()
        assert [question] == h.questions()
        with pytest.raises(BadValue):
            await door.answer(question.id, "soon")
        assert await door.answer(question.id, date(2030, 5, 5)) == "answered"
        assert await door.answer(question.id, date(2030, 6, 6)) == "duplicate"
        assert (await door.run(asker.result), await door.questions()) == (date(2030, 5, 5), [])

        await door.append("notes", "before")
        notes, everything = await door.watch(stream="notes"), await door.watch(0)
        assert await door.append("notes", Parcel(date(2030, 1, 1))) is None
        assert (await door.next(notes)).detail == '{"sent":"2030-01-01"}'
        assert await door.next(everything) == h.journal.events(0, 1)[0]
        for each in (notes, everything):
            await door.run(getattr(each, "aclose", None) or each.close)
        with pytest.raises(BadValue, match="runner's own"):
            await door.append("@runs", 1)


async def test_a_cursor_that_no_event_had_is_refused_alike(opened, through):
    async with opened(shop) as h, through(h) as door:
        await door.append("notes", "first")
        for after in ("", "undefined", "0", -1, 1.5, 10**9, 10**30):
            with pytest.raises(BadValue, match="`after` is"):
                await door.next(await door.watch(after, stream="notes"))


async def test_doubt_is_settled_and_work_retried_alike(opened, through):
    async with opened(shop) as h, through(h) as door:
        with pytest.raises(Failed) as failure:
            await door.call(order(), id="o")
        assert failure.value.in_doubt
        with pytest.raises(BadValue, match="either"):
            await door.settle("o/charge")
        with pytest.raises(BadValue):
            await door.settle("o/charge", result="paid")
        with pytest.raises(HarnessError, match="no work"):
            await door.settle("o/refund", no_effect=True)
        assert await door.settle("o/charge", result=Parcel(date(2030, 1, 7))) is None
        again = await door.retry("o")
        assert (again.id, await door.run(again.result)) == ("o", Parcel(date(2030, 1, 7)))
