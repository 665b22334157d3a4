"""A wrong definition is refused where it is declared, with the cause and the remedy."""

import sqlite3
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

import harness
from harness import (
    Bounds,
    Call,
    Context,
    DefinitionError,
    Done,
    Extension,
    Limit,
    Retry,
    Task,
    phase,
)


@pytest.fixture
def ext():
    return Extension("shop")


async def price(ctx: Context, sku: str, count: int = 1) -> int:
    """Look up a price in cents."""
    return 250 * count


class Order(Task[int]):
    @phase
    async def pay(self, ctx):
        return Done(1)


def test_calling_a_tool_describes_work_and_runs_nothing(ext):
    tool = ext.tool(price)
    assert tool("tea", count=2) == Call("price", {"sku": "tea", "count": 2})
    assert tool.fn is price
    assert tool.replay == "unsafe"
    with pytest.raises(TypeError, match=r"price\(sku, count\)"):
        tool("tea", 2, 3)
    with pytest.raises(TypeError, match="twice"):
        tool("tea", sku="jam")


def test_schema_and_description_come_from_the_signature_and_docstring(ext):
    class Gift(pydantic.BaseModel):
        note: str

    @ext.tool
    def order(
        ctx: Context,
        sku: Annotated[str, msgspec.Meta(description="What to buy")],
        gift: Gift,
        size: Literal["S", "L"] = "S",
        receipt: Path = Path("receipt.txt"),
    ) -> None:
        """Order something."""

    properties = order.schema["properties"]
    assert order.description == "Order something."
    assert (order.schema["type"], order.schema["required"]) == ("object", ["sku", "gift"])
    assert list(properties) == ["sku", "gift", "size", "receipt"]
    assert properties["sku"] == {"type": "string", "description": "What to buy"}
    assert properties["gift"]["properties"]["note"]["type"] == "string"
    assert (properties["size"]["type"], properties["size"]["default"]) == ("string", "S")


async def variadic(*skus: str) -> None: ...
async def context_last(sku: str, ctx: Context) -> None: ...
async def live_argument(db: sqlite3.Connection) -> None: ...
async def live_result() -> sqlite3.Connection: ...
async def unknown_type(sku: "Missing") -> None: ...  # noqa: F821
async def streaming():
    yield 1


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (variadic, {}, r"variadic.*\*skus.*named"),
        (context_last, {}, "context_last.*first parameter"),
        (live_argument, {}, "arguments of live_argument.*Connection.*deps"),
        (live_result, {}, "result of live_result.*Connection"),
        (unknown_type, {}, "unknown_type.*Missing"),
        (streaming, {}, r"streaming yields.*ctx\.output"),
        (Order, {}, r"@ext\.task"),
        (price, {"replay": "maybe"}, "price.*'safe' or 'unsafe'"),
        (price, {"retries": 3}, "price.*unknown option 'retries'"),
        (price, {"retry": 3}, r"price.*Retry\(attempts\)"),
        (price, {"retry": Retry(3)}, r"price is unsafe.*on="),
        (price, {"timeout": 0}, "price.*above zero"),
        (price, {"timeout": "5s"}, "price.*seconds"),
        (price, {"limit": 0}, "from 1"),
        (price, {"exclusive": "prod"}, "price.*function"),
        (price, {"callers": "me"}, "callers"),
        (price, {"approval": price}, "approval.*plain function"),
        (price, {"name": ""}, "name"),
    ],
    ids=lambda each: getattr(each, "__name__", None) or "".join(each)[:12],
)
def test_a_wrong_tool_is_refused(ext, fn, options, message):
    with pytest.raises(DefinitionError, match=message):
        ext.tool(**options)(fn)
    assert not ext.definitions


class NoPhase(Task[int]):
    async def pay(self, ctx): ...


class NoContext(Task[int]):
    @phase
    async def pay(self): ...


class StartsWithSignal(Task[int]):
    @phase
    async def ship(self, ctx, packed): ...


class PlainHandler(Order):
    def abort(self, ctx, reason): ...


class NoReason(Order):
    async def abort(self, ctx): ...


class Shadowed(Task[int]):
    pay: bool

    @phase
    async def pay(self, ctx): ...


class LiveField(Order):
    db: sqlite3.Connection


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (price, {}, r"subclass Task.*@ext\.tool"),
        (NoPhase, {}, "NoPhase has no phase.*@phase"),
        (NoContext, {}, r"NoContext\.pay.*\(self, ctx\)"),
        (StartsWithSignal, {}, "first phase, ship"),
        (PlainHandler, {}, r"async def abort\(self, ctx, reason\)"),
        (NoReason, {}, r"async def abort\(self, ctx, reason\)"),
        (LiveField, {}, "fields of LiveField.*Connection.*deps"),
        (Shadowed, {}, r"Shadowed\.pay is a field and a phase"),
        (Order, {"version": 0}, "version.*Order"),
        (Order, {"migrate": {"old": "new"}}, "migrate.*Order"),
        (Order, {"timeout": 5}, "Order.*timeout"),
    ],
    ids=lambda each: getattr(each, "__name__", None) or "".join(each)[:12],
)
def test_a_wrong_task_is_refused(ext, cls, options, message):
    with pytest.raises(DefinitionError, match=message):
        ext.task(**options)(cls)
    assert not ext.definitions


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda ext: phase(lambda self, ctx: None), "async def"),
        (lambda ext: phase(retry=3)(price), "Retry"),
        (lambda ext: ext.before_tool(lambda ctx, call: None), r"async def.*\(ctx, call\)"),
        (lambda ext: ext.after_tool(context_last), r"\(ctx, call, outcome\)"),
        (lambda ext: ext.tool(price).on_abort(context_last), r"price.*\(ctx, call, reason\)"),
        (lambda ext: ext.add(price), r"ext\.tool"),
        (lambda ext: (ext.tool(price), ext.tool(price)), "'shop' already has a 'price'.*name="),
        (lambda ext: Extension(""), "name"),
        (lambda ext: Retry(0), "attempts"),
        (lambda ext: Retry(2, on=[OSError]), "tuple of exceptions"),
        (lambda ext: Retry(2, factor=0.5), "factor"),
        (lambda ext: Retry(2, delay=float("nan")), "delay"),
        (lambda ext: Limit(2, per="host"), "per.*function"),
        (lambda ext: Limit(2, every=0), "every"),
        (lambda ext: Bounds(depth_max=0), "depth_max"),
    ],
)
def test_a_wrong_hook_handler_or_policy_is_refused(ext, declare, message):
    with pytest.raises(DefinitionError, match=message):
        declare(ext)


def test_pauses_grow_by_the_factor_up_to_a_cap_and_never_overflow():
    retry = Retry(10**6, delay=2, factor=3, delay_max=60)
    assert [retry.pause_seconds(n) for n in (1, 2, 3, 4, 5, 10**6)] == [2, 6, 18, 54, 60, 60]


def test_every_error_is_a_harness_error():
    exported = [getattr(harness, name) for name in harness.__all__]
    errors = {cls for cls in exported if isinstance(cls, type) and issubclass(cls, Exception)}
    promised = {
        "Failed",
        "KeyConflict",
        "JournalBusy",
        "JournalError",
        "DefinitionError",
        "Blocked",
    }
    assert promised <= {cls.__name__ for cls in errors}
    assert all(issubclass(cls, harness.HarnessError) for cls in errors)


def test_importing_harness_loads_only_the_kernel():
    script = "import sys, harness; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "harness.runtime" in loaded
    assert not loaded & {"harness.agent", "harness.cli", "harness.testing", "harness_ext"}
    assert not loaded & {"click", "rich", "pydantic", "pytest", "anyio"}
