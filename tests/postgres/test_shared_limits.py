"""Limits, rates and exclusive keys between partitions that have different owners."""

# ruff: noqa: F401, F811
import time
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

from harness import Context, Done, Extension, JournalError, Limit, NoWait, Receive, Task, phase
from harness.journal import move_journal, open_inbox, open_store
from harness.journal.locations import partitions_of
from harness_ext.postgres import delete_journal, repartition
from tests.kernel.conftest import ext, log, open_harness, open_until_crash
from tests.postgres.market import Add, clerk, id_in, place, until, working
from tests.postgres.server import execute


def part(url, number):
    return f"{url}&partitions=4&partition={number}"


@asynccontextmanager
async def owners(url, *extensions, numbers=(0, 1)):
    with anyio.fail_after(30):
        async with AsyncExitStack() as stack:
            opened = (open_harness(part(url, number), *extensions) for number in numbers)
            yield [await stack.enter_async_context(each) for each in opened]


def start(h, work, name, **options):
    return h.start(work, id=id_in(h.journal.partition.number, stem=name), **options)


def rows(url, table):
    whole = f"(SELECT id FROM harness.journals WHERE name = '{url.partition('journal=')[2]}')"
    return execute(url, f"SELECT * FROM harness.limit_{table} WHERE whole = {whole}")


def stoppable(ext, log, name="job", **options):
    """A tool that runs until the log says `stop LABEL`."""

    async def run(label: str) -> None:
        log.append(label)
        await log.reaches(f"stop {label}")

    return ext.tool(name=name, replay="safe", **options)(run)


def parking(ext, log, **options):
    @ext.task(**options)
    class Deploy(Task[None]):
        label: str

        @phase
        async def begin(self, ctx):
            log.append(self.label)
            return Receive(Add, then=self.end)

        @phase
        async def end(self, ctx, signal: Add):
            return Done(None)

    return Deploy


HELD_WHILE_PARKED = [{"exclusive": lambda _: "é" * 3000}, {"limit": Limit(1, unfinished=True)}]


async def test_the_highest_priority_goes_first_and_then_the_oldest_wherever_it_is(url, ext, log):
    one = Limit(1)
    job, other = (stoppable(ext, log, name, limit=one) for name in ("job", "other"))
    async with owners(url, ext) as (a, b):
        handles = [await start(a, job("first"), "first")]
        for h, work, label, priority in [
            (b, other, "old", 0),
            (a, job, "newer", 0),
            (b, job, "newest", 0),
            (a, other, "urgent", 1),
        ]:
            now_ms = h.now_ms()
            await until(lambda: h.now_ms() > now_ms)  # noqa: B023
            handles.append(await start(h, work(label), label, priority=priority))
        for label in (order := ["first", "urgent", "old", "newer", "newest"]):
            await log.reaches(label)
            log.append(f"stop {label}")
        for handle in handles:
            await handle.result()
    assert log == [entry for label in order for entry in (label, f"stop {label}")]
    assert [rows(url, table) for table in ("asks", "holds", "counts")] == [[], [], []]


async def test_a_burst_never_exceeds_either_of_two_limits(url, ext):
    inside, most = {"all": 0, "0": 0, "1": 0, "2": 0}, {}

    @ext.tool(replay="safe", limit=[Limit(30, per=lambda args: args.host), Limit(70)])
    async def fetch(host: str) -> None:
        for key in ("all", host):
            inside[key] += 1
            most[key] = max(most.get(key, 0), inside[key])
        await until(lambda: most["all"] == 70)
        for key in ("all", host):
            inside[key] -= 1

    @ext.tool(replay="safe")
    async def crawl(ctx: Context) -> None:
        await ctx.map([fetch(str(n // 100)) for n in range(300)], window=300)

    async with owners(url, ext) as (a, b):
        for handle in [await start(h, crawl(), "crawl") for h in (a, b)]:
            await handle.result()
    assert (most.pop("all"), max(most.values())) == (70, 30)


async def test_a_rate_counts_the_beginnings_of_all(url, ext):
    @ext.tool(replay="safe", limit=Limit(2, every=0.2))
    async def ping() -> float:
        return time.monotonic()

    async with owners(url, ext) as (a, b):
        handles = [await start(h, ping(), f"ping{n}") for n in range(3) for h in (a, b)]
        times = sorted([await handle.result() for handle in handles])
    # A body begins a moment after its period does, and a loaded machine can stretch that.
    assert min(later - first for first, later in zip(times, times[2:], strict=False)) > 0.1


@pytest.mark.parametrize("options", HELD_WHILE_PARKED)
async def test_a_parked_task_keeps_its_place_through_a_close_and_a_crash(url, ext, log, options):
    deploy = parking(ext, log, **options)
    async with owners(url, ext, numbers=[1]) as (b,):
        async with open_harness(part(url, 0), ext) as a:
            first = await start(a, deploy("first"), "first")
            await a.idle()
        await start(b, deploy("second"), "second")
        async with open_until_crash(part(url, 0), ext):
            pass
        async with open_harness(part(url, 0), ext) as a:
            await b.idle()
            assert (log, len(rows(url, "asks"))) == (["first"], 1)
            await a.send(first.id, Add(1))
            await log.reaches("second")


@pytest.mark.parametrize("options", HELD_WHILE_PARKED)
@pytest.mark.parametrize("how", ["repartition", "copy"])
async def test_and_when_its_journal_is_divided(url, tmp_path, ext, log, options, how):
    deploy = parking(ext, log, **options)
    async with open_harness(source := url if how == "repartition" else tmp_path / "j.db", ext) as h:
        await h.start(deploy("first\0"), id=id_in(2))
        await h.idle()
    repartition(url, 4) if source == url else move_journal(source, f"{url}&partitions=4")
    async with owners(url, ext, numbers=[1]) as (b,):
        await start(b, deploy("second"), "second")
        await b.idle()
        assert log == ["first\0"]
        async with open_harness(part(url, 2), ext) as c:
            await c.send(id_in(2), Add(1))
            await log.reaches("second")


async def test_the_slot_of_an_owner_that_was_fenced_off_comes_free(url, ext, log):
    job = stoppable(ext, log, limit=1)
    async with owners(url, ext, numbers=[1]) as (b,):
        async with open_until_crash(part(url, 0), ext) as a:
            await start(a, job("first"), "first")
            await log.reaches("first")
        await start(b, job("second"), "second", priority=1)
        assert "second" not in log
        async with open_harness(part(url, 0), ext) as a:
            await log.reaches("second")
            await a.append("test", "a commit, whose answer would have let the first begin")
            assert log.count("first") == 1
            log.append("stop second")
            await log.reaches("first", 2)


async def test_a_former_owner_takes_no_slot(url, ext, log):
    job = stoppable(ext, log, limit=1)
    with pytest.raises(JournalError, match="no longer this runner's"):
        async with open_harness(store := open_store(part(url, 0)), ext) as a:
            execute(url, f"SELECT harness.release({store.id}, {store.lease.epoch}, 5, 0, false)")
            await start(a, job("late"), "late")
    assert (log, rows(url, "holds")) == ([], [])


async def test_an_exchange_whose_reply_is_lost_is_made_once(url, relay, ext, log):
    job = stoppable(ext, log, limit=2)
    async with owners(relay.through(url), ext, numbers=[0]) as (a,):
        relay.lose_reply_to = b'"asks"'
        await start(a, job("first"), "first")
        await log.reaches("first")
        assert (relay.lose_reply_to, len(rows(url, "holds"))) == (None, 1)


async def test_work_that_will_not_wait_is_refused_only_while_the_key_is_held(url, ext, log):
    job = stoppable(ext, log, exclusive=lambda _: NoWait("prod"))
    async with owners(url, ext) as (a, b):
        first = await start(a, job("first"), "first")
        refused = await (await start(b, job("second"), "second")).outcome()
        assert refused.code == "blocked"
        assert refused.message == f"the exclusive key 'prod' is held by {first.id}"
        log.append("stop first")
        await first.result()
        await start(b, job("third"), "third")
        await log.reaches("third")


async def test_a_raised_limit_applies_at_once(url, ext, log):
    job = stoppable(ext, log, limit=1)
    stoppable(wider := Extension("app"), log, limit=2)
    async with owners(url, ext) as (a, b):
        await start(a, job("first"), "first")
        await start(b, job("second"), "second")
        b.registry.install(wider)
        await log.reaches("second")


@pytest.mark.parametrize("gate", ["exclusive", "limit"])
async def test_a_cycle_through_two_partitions_fails_one_call(url, ext, log, gate):
    def account(args):
        return args.account

    options = {gate: account if gate == "exclusive" else Limit(1, per=account)}

    @ext.tool(replay="safe", **options)
    async def credit(account: str) -> None: ...

    @ext.tool(replay="safe", **options)
    async def transfer(ctx: Context, account: str, to: str) -> None:
        log.append("holding")
        await log.reaches("holding", 2)
        await ctx.map([credit(to)] * 3)

    async with owners(url, ext) as (a, b):
        handles = [await start(a, transfer("A", "B"), "t"), await start(b, transfer("B", "A"), "t")]
        messages = sorted([(await handle.outcome()).message for handle in handles])
    assert messages[0] == ""
    assert "(blocked): this wait would never end" in messages[1]


async def test_so_does_one_through_a_handle_to_another_partition(url, ext):
    @ext.tool(replay="safe", limit=1)
    async def relay(ctx: Context, to: str | None) -> None:
        if to is not None:
            await ctx.harness.call(relay(None), id=to)

    async with owners(url, ext) as (a, _):
        outcome = await (await start(a, relay(id_in(1)), "first")).outcome()
    assert "(blocked): this wait would never end" in outcome.message


async def test_and_one_through_a_partition_that_has_no_limits(url, ext):
    @ext.tool(replay="safe", limit=1)
    async def held(ctx: Context, onward: bool) -> None:
        if onward:
            await ctx.harness.call(between(), id=id_in(1))

    @ext.tool(replay="safe")
    async def between(ctx: Context) -> None:
        await ctx.harness.call(held(False), id=id_in(2))

    async with owners(url, ext, numbers=(0, 1, 2)) as (a, _, _):
        outcome = await (await start(a, held(True), "first")).outcome()
    assert "(blocked): this wait would never end" in outcome.message


async def test_a_holder_that_only_waits_its_turn_is_in_no_cycle(url, ext, log):
    slow = stoppable(ext, log, limit=1)

    @ext.tool(replay="safe", exclusive=lambda _: "key")
    async def locked(ctx: Context, label: str) -> None:
        await ctx.call(slow(label))

    async with owners(url, ext) as (a, b):
        await start(a, slow("first"), "first")
        handles = [await start(h, locked("rest"), "locked") for h in (b, a)]
        await until(lambda: any(stalls for *_, stalls, _ in rows(url, "users")))
        commits = b.journal.commits
        await until(lambda: b.journal.commits > commits)
        log.extend(["stop rest"])
        log.append("stop first")
        assert [(await handle.outcome()).status for handle in handles] == ["completed"] * 2


async def test_work_without_limits_and_conversations_never_call_on_the_queues(url, relay):
    relay.lose_reply_to = b"harness.exchange($"
    open_store(part(url, 0)).close()
    async with working(f"{relay.through(url)}&partitions=4") as client:
        assert await client.conversation(id_in(0), clerk).ask("Hello") == "Noted."
        assert await client.call(place(), id=id_in(1)) == 1
    assert (relay.lose_reply_to, rows(url, "users")) == (b"harness.exchange($", [])


@pytest.mark.parametrize("way", ["repartition", "file > 2", "4 > 2", "4 > file"])
async def test_no_move_refills_a_rate(url, tmp_path, ext, log, way):
    @ext.tool(limit=Limit(2, every=3600, per=lambda args: args.to))
    async def text(to: str) -> None:
        log.append(to)

    async def send(journal, stem, *addresses):
        async with open_harness(partitions_of(journal)[-1], ext) as h:
            number, count = h.journal.partition.number, h.journal.partition.of
            for n, to in enumerate(addresses):
                await h.start(text(to), id=id_in(number, count, f"{stem}{n}"))
            await h.idle()

    places = {"file": tmp_path / "j.db", "4": f"{url}&partitions=4", "2": f"{url}2&partitions=2"}
    source, target = (url, url) if way == "repartition" else map(places.get, way.split(" > "))
    open_inbox(source).close()
    await send(source, "before", "a/0/b", "a/0/b", "c")
    repartition(url, 4) if way == "repartition" else move_journal(source, target)
    await send(target, "after", "a/0/b", "c", "c")
    assert sorted(log) == ["a/0/b", "a/0/b", "c", "c"]


async def test_a_limit_of_any_size_is_kept(url, ext):
    @ext.tool(limit=[Limit(10**20), Limit(10**20, every=10**9)])
    async def job() -> int:
        return 1

    async with owners(url, ext, numbers=[0]) as (a,):
        assert [await a.call(job(), id=id_in(0, stem=stem)) for stem in "ab"] == [1, 1]


@pytest.mark.parametrize("ending", ["ends", "closes"])
async def test_the_queues_keep_no_id_or_key_of_work_that_has_left_them(url, ext, log, ending):
    job = stoppable(
        ext, log, exclusive=lambda it: NoWait("secret") if it.label == "no" else "secret"
    )

    @ext.tool(replay="safe", limit=1)
    async def outer(ctx: Context) -> None:
        await ctx.call(job("first"))

    def kept():
        return "secret" in str([rows(url, table) for table in ("users", "asks")])

    async with owners(url, ext, numbers=(0, 1, 2)) as (a, b, c):
        await start(a, job("first"), "secret")
        waiting = await start(b, outer(), "secret")
        assert (await (await start(c, job("no"), "secret")).outcome()).code == "blocked"
        await until(lambda: any(stalls for *_, stalls, _ in rows(url, "users")))
        if ending == "ends":
            log.append("stop first")
            await waiting.result()
            await until(lambda: not kept())
    assert not kept()


async def test_deleting_a_journal_deletes_what_it_held(database, ext, log):
    deploy, url = parking(ext, log, exclusive=lambda _: "prod"), f"{database}?journal=j"
    async with owners(url, ext, numbers=[1]) as (b,):
        await start(b, deploy("first"), "first")
    delete_journal(url)
    for table in ("users", "asks", "holds", "counts", "sharers"):
        assert execute(url, f"SELECT * FROM harness.limit_{table}") == []
