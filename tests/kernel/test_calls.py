"""Calling work: results, failures, arguments, and what a body is given."""

import contextvars
import math
import threading
import uuid
from decimal import Decimal
from pathlib import Path

import anyio
import msgspec
import pytest

from harness import (
    BadValue,
    Call,
    Context,
    DefinitionError,
    Done,
    Extension,
    Failed,
    HarnessError,
    Next,
    Task,
    phase,
)
from tests.kernel.conftest import open_harness


class Line(msgspec.Struct):
    sku: str
    price: Decimal


class Declined(Exception):
    def __init__(self, card, *, why):
        super().__init__(f"{card} is {why}")


@pytest.fixture
def double(ext, log):
    @ext.tool
    async def double(number: int) -> int:
        log.append(number)
        return number * 2

    return double


async def test_work_is_called_by_value_or_by_name(opened, ext, double):
    @ext.task(name="quadruple")
    class Quadruple(Task[int]):
        number: int

        @phase
        async def run(self, ctx):
            twice = await ctx.call(double(self.number))
            return Done(await ctx.call(Call("double", {"number": twice})))

    async with opened(ext) as h:
        assert await h.call(Quadruple(1)) == 4
        assert await h.call(Call("quadruple", {"number": 2})) == 8
        handle = await h.start(double(3), id="d")
        outcome = await handle.outcome()
        assert (outcome.status, outcome.value, outcome.began) == ("completed", 6, True)
        assert await h.handle("d") == handle
        assert await h.handle("nobody") is None


async def test_a_start_and_a_result_are_durable_when_they_are_returned(opened, ext, log):
    @ext.tool(replay="safe")
    async def wait() -> None:
        await log.reaches("go")

    async with opened(ext) as h:
        handle = await h.start(wait(), id="w")
        assert h.journal.record("w") is not None
        log.append("go")
        await handle.result()
        assert h.journal.record("w").status == "completed"


async def test_an_unsafe_body_and_a_next_phase_begin_on_durable_ground(opened, ext):
    @ext.tool
    async def charge(ctx: Context) -> bool:
        return ctx.harness.journal.record(ctx.id).began_ms is not None

    @ext.task
    class Order(Task[str]):
        @phase
        async def pay(self, ctx):
            assert await ctx.call(charge())
            assert ctx.harness.journal.record("o/1").status == "completed"
            return Next(self.ship)

        @phase
        async def ship(self, ctx):
            return Done(ctx.harness.journal.record(ctx.id).phase)

    async with opened(ext) as h:
        assert await h.call(Order(), id="o") == "ship"


async def test_typed_values_are_the_same_live_and_after_a_restart(opened, ext):
    @ext.tool
    async def receipt(line: Line, folder: Path) -> tuple[Path, Line, bytes]:
        return folder / line.sku, line, b"\xff"

    line = Line("tea", Decimal("2.50"))
    for _ in range(2):
        async with opened(ext) as h:
            assert await h.call(receipt(line, Path("/r")), id="r") == (
                Path("/r/tea"),
                line,
                b"\xff",
            )


async def test_no_object_is_shared_between_a_caller_and_a_body(opened, ext):
    @ext.tool
    async def extend(items: list[int]) -> list[int]:
        items.append(2)
        return items

    async with opened(ext) as h:
        mine = [1]
        handle = await h.start(extend(mine))
        (await handle.result()).append(3)
        assert (mine, await handle.result()) == ([1], [1, 2])


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (Declined("4242", why="expired"), "Declined: 4242 is expired"),
        (ExceptionGroup("both", [KeyError("a"), OSError("b")]), "ExceptionGroup: both"),
        (SystemExit(3), "SystemExit: 3"),
        (ValueError("nul \0 and half \ud800"), r"ValueError: nul \x00 and half \ud800"),
    ],
    ids=["arguments", "group", "exit", "unstorable text"],
)
@pytest.mark.parametrize("in_thread", [False, True])
async def test_any_exception_fails_only_its_call_alike_live_and_on_replay(
    opened, ext, double, error, text, in_thread
):
    def raise_it() -> None:
        raise error

    async def raise_it_async() -> None:
        raise_it()

    explode = ext.tool(raise_it if in_thread else raise_it_async)
    outcomes = []
    for _ in range(2):
        async with opened(ext) as h:
            with pytest.raises(Failed) as caught:
                await h.call(explode(), id="x")
            outcomes.append(caught.value.outcome)
            assert await h.call(double(1)) == 2
    assert outcomes[0] == outcomes[1]
    assert (caught.value.status, caught.value.code, caught.value.began) == ("failed", "error", True)
    assert text in caught.value.message
    assert "in raise_it" in caught.value.traceback


async def test_an_exception_that_cannot_be_printed_still_fails_only_its_call(opened, ext):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    @ext.tool
    async def explode() -> None:
        raise Unprintable

    async with opened(ext) as h:
        with pytest.raises(Failed, match="Unprintable"):
            await h.call(explode())


WRONG_CALLS = [
    (Call("triple", {"number": 1}), "unknown_tool", "triple"),
    (Call("double", {}), "invalid_arguments", "number"),
    (Call("double", {"number": "three"}), "invalid_arguments", "number"),
    (Call("double", {"number": 1, "loudly": True}), "invalid_arguments", "loudly"),
    (Call("double", {"number": object()}), "invalid_arguments", "number"),
]


@pytest.mark.parametrize(("call", "code", "named"), WRONG_CALLS)
async def test_a_wrong_call_from_the_host_is_refused_and_leaves_its_id_free(
    opened, ext, double, call, code, named
):
    async with opened(ext) as h:
        with pytest.raises(Failed, match=named) as caught:
            await h.call(call, id="d")
        assert (caught.value.code, caught.value.began) == (code, False)
        assert await h.call(double(1), id="d") == 2


@pytest.mark.parametrize(("call", "code", "named"), WRONG_CALLS)
async def test_a_wrong_nested_call_is_a_failed_child_also_on_replay(
    crashing, opened, ext, log, double, call, code, named
):
    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> tuple[str, str]:
        outcome = await ctx.start(call).outcome()
        await log.stall_once("outer")
        return outcome.code, outcome.message

    async with crashing(ext) as h:
        await h.start(outer(), id="c1")
        await log.reaches("outer")
    async with opened(ext) as h:
        seen_code, message = await h.call(outer(), id="c1")
    assert (seen_code, log) == (code, ["outer", "outer"])
    assert named in message


async def test_only_a_models_arguments_are_read_loosely(opened, ext, double):
    async with opened(ext) as h:
        assert await h.call(Call("double", {"number": "3"}, by_model=True)) == 6
        with pytest.raises(Failed, match="number"):
            await h.call(double("3"))


@pytest.mark.parametrize(("callers", "by_model"), [("code", True), ("model", False)])
async def test_a_tool_can_be_kept_for_models_or_for_code(opened, ext, callers, by_model):
    @ext.tool(callers=callers)
    async def reserved() -> str:
        return "ran"

    async with opened(ext) as h:
        assert await h.call(Call("reserved", by_model=not by_model)) == "ran"
        with pytest.raises(Failed, match="reserved"):
            await h.call(Call("reserved", by_model=by_model))


async def test_what_is_not_work_is_refused_by_name(opened, ext, double):
    class Undeclared(Task[None]):
        @phase
        async def run(self, ctx): ...

    async with opened(ext) as h:
        with pytest.raises(DefinitionError, match=r"Undeclared.*@ext\.task"):
            await h.call(Undeclared())
        with pytest.raises(HarnessError, match="double"):
            await h.call(double)
        assert h.list() == []


async def test_a_tool_whose_extension_is_not_installed_does_not_run(opened, double, log):
    async with opened(Extension("other")) as h:
        with pytest.raises(Failed, match="double") as caught:
            await h.call(double(1))
    assert (caught.value.code, log) == ("unknown_tool", [])


async def test_a_result_that_cannot_be_stored_fails_only_its_call(opened, ext):
    @ext.tool
    async def score(sound: bool) -> dict[str, float]:
        return {"mean": 1.0 if sound else math.nan}

    async with opened(ext) as h:
        bad, good = await h.start_all([score(False), score(True)])
        with pytest.raises(Failed, match=r"result of score.*mean.*nan") as caught:
            await bad.result()
        assert caught.value.began
        assert await good.result() == {"mean": 1.0}


async def test_deps_reach_bodies_and_are_never_stored(opened, ext, tmp_path):
    @ext.tool
    async def key_length(ctx: Context) -> int:
        return len(ctx.deps["key"])

    async with opened(ext, deps={"key": "sk-very-secret", "lock": threading.Lock()}) as h:
        assert await h.call(key_length()) == 14
    assert not any(b"sk-very-secret" in path.read_bytes() for path in tmp_path.iterdir())


async def test_metadata_is_stored_and_inherited_by_all_work_below(ending, opened, ext, log):
    @ext.tool(replay="safe")
    async def customer(ctx: Context) -> str:
        await log.reaches("go")
        return ctx.metadata["customer"]

    @ext.tool
    async def outer(ctx: Context) -> None:
        ctx.start(customer(), key="later", background=True)

    async with ending(ext) as h:
        await h.call(outer(), id="c1", metadata={"customer": "ann"})
        with pytest.raises(BadValue, match="since"):
            await h.start(outer(), metadata={"since": object()})
    log.append("go")
    async with opened(ext) as h:
        assert await (await h.handle("c1/later")).result() == "ann"


async def test_a_body_never_sees_context_variables_that_a_replay_would_not(opened, ext):
    user = contextvars.ContextVar("user", default="nobody")

    @ext.tool
    async def whoami() -> str:
        return user.get()

    async with opened(ext) as h:
        user.set("ann")
        assert await h.call(whoami()) == "nobody"


async def test_idempotency_keys_differ_between_calls_and_between_journals(ext, tmp_path):
    @ext.tool
    async def inner(ctx: Context) -> str:
        return ctx.idempotency_key

    @ext.tool
    async def outer(ctx: Context) -> list[str]:
        child = ctx.start(inner())
        assert await child.result() == child.idempotency_key
        return [ctx.idempotency_key, child.idempotency_key, await ctx.call(inner())]

    keys = []
    for name in ("a.db", "b.db"):
        async with open_harness(tmp_path / name, ext) as h:
            keys += await h.call(outer(), id="c1")
            assert (await h.handle("c1/1")).idempotency_key == keys[-2]
    assert len({uuid.UUID(key) for key in keys}) == 6


async def test_a_plain_function_runs_in_a_thread_and_can_make_calls(opened, ext, double):
    @ext.tool(replay="safe")
    def blocking(ctx: Context) -> tuple[bool, int]:
        ctx.output("from a thread")
        return threading.current_thread() is threading.main_thread(), ctx.call_blocking(double(2))

    async with opened(ext) as h:
        outcome = await (await h.start(blocking())).outcome()
    assert (outcome.value, outcome.output) == ((False, 4), "from a thread")


async def test_cancelling_a_wait_only_stops_the_waiting(opened, ext, log):
    @ext.tool
    async def slow() -> str:
        log.append("began")
        await log.reaches("go")
        return "done"

    async with opened(ext) as h:
        async with anyio.create_task_group() as nursery:
            nursery.start_soon(lambda: h.call(slow(), id="s"))
            await log.reaches("began")
            nursery.cancel_scope.cancel()
        log.append("go")
        assert await h.call(slow(), id="s") == "done"
    assert log == ["began", "go"]


async def test_a_context_is_useless_once_its_code_has_ended(opened, ext, log, double):
    @ext.tool
    async def leak(ctx: Context) -> None:
        log.append(ctx)

    async with opened(ext) as h:
        await h.call(leak(), id="c1")
        with pytest.raises(HarnessError, match="c1"):
            log[0].start(double(1), key="late")
        assert h.live() == []


async def test_start_all_takes_works_or_ids_and_stores_all_or_nothing(opened, ext, double):
    async with opened(ext) as h:
        with pytest.raises(Failed, match="number"):
            await h.start_all({"a": double(1), "b": double(None)})
        assert await h.handle("a") is None
        handles = await h.start_all({"a": double(1), "b": double(2)})
        handles += await h.start_all([double(3), double(3)])
        assert [await each.result() for each in handles] == [2, 4, 6, 6]
        assert [each.id for each in handles[:2]] == ["a", "b"]
        assert len(set(handles)) == 4
        assert await h.start_all([]) == []
