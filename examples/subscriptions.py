"""A subscription service behind FastAPI, with one task for each customer.

Usage: uvicorn subscriptions:app, and then try it at /docs.

A customer signs up and pays for the first month at the bank, whose webhook may come first. The
service charges each later month itself, and writes a report every night. Kill it at any point: no
month is charged twice, and no payment is lost. The bank is a file, and it declines anyone whose
name starts with "broke". Nobody is authenticated, so add that, and check the webhook's signature.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from pydantic import BaseModel, Field

from harness import (
    Call,
    Context,
    Extension,
    Failed,
    Handle,
    Harness,
    KeyConflict,
    Limit,
    Next,
    NoEffect,
    Query,
    Receive,
    Schedule,
    Signal,
    Step,
    Task,
    aio,
    phase,
)

MONTH, GRACE = timedelta(days=30), timedelta(days=7)
CENTS = {"basic": 500, "pro": 1500}
Plan = Literal["basic", "pro"]


class Charge(BaseModel):
    key: str
    customer: str
    cents: int
    day: date


class Declined(NoEffect):
    """The bank took no money."""


class Bank:
    """Stands in for a payment provider. It would take the same charge twice."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def charge(self, charge: Charge) -> None:
        if charge.customer.startswith("broke"):
            raise Declined(f"the card of {charge.customer} was declined")
        with self.path.open("a") as file:
            file.write(charge.model_dump_json() + "\n")

    def charges(self) -> list[Charge]:
        return [Charge.model_validate_json(line) for line in self.path.read_text().splitlines()]


class Account(BaseModel):
    """What a customer sees of a subscription."""

    customer: str
    plan: Plan
    status: Literal["unpaid", "active", "past_due", "lapsed", "cancelled"] = "unpaid"
    paid_until: datetime | None = None


class Paid(Signal):
    """The customer has paid for a month at the bank."""


class Cancel(Query[Account]):
    """Stop renewing. What has been paid for still counts."""


billing = Extension("billing")
bank_lines = Limit(4)


def now(ctx: Context) -> datetime:
    return datetime.fromtimestamp(ctx.harness.now_ms() / 1000, UTC)


@billing.tool(limit=bank_lines, on_doubt="hold")
async def charge(ctx: Context, customer: str, cents: int) -> None:
    key, day = ctx.idempotency_key, now(ctx).date()
    ctx.deps.charge(Charge(key=key, customer=customer, cents=cents, day=day))


@charge.reconcile(after=0)  # This bank is a file, so no charge can still be on its way.
async def find_charge(ctx: Context, call: Call[None]) -> None:
    """After a crash in mid-charge, ask the bank. If it has none, the call is made again."""
    if all(each.key != ctx.idempotency_key for each in ctx.deps.charges()):
        raise NoEffect


@billing.tool(replay="safe", limit=bank_lines)
async def takings(ctx: Context, day: date) -> int:
    cents = sum(each.cents for each in ctx.deps.charges() if each.day == day)
    ctx.append("takings", {"day": day.isoformat(), "cents": cents})
    return cents


# Every day gets its report, even after downtime. At the bank, renewals go first.
billing.add(
    Schedule(
        "takings",
        lambda at: takings(at.date() - timedelta(days=1)),
        cron="30 2 * * *",
        zone="Europe/Berlin",
        overlap="queue",
        catch_up=30,
        priority=-1,
    )
)


@billing.task
class Subscription(Task[None]):
    """It never ends, so a payment that comes after a cancellation or a lapse still counts."""

    account: Account

    @phase
    async def wait(self, ctx: Context) -> Step[None]:
        status, paid_until = self.account.status, self.account.paid_until
        if paid_until and status == "active":
            return Receive(Paid | Cancel, self.hear, timeout=paid_until, on_timeout=self.renew)
        if paid_until and status == "past_due":
            return Receive(Paid | Cancel, self.hear, paid_until + GRACE, on_timeout=self.lapse)
        return Receive(Paid | Cancel, self.hear)

    @phase
    async def hear(self, ctx: Context, signal: Paid | Cancel) -> Step[None]:
        if isinstance(signal, Paid):
            self.add_month(ctx)
        else:
            self.account.status = "cancelled"
            ctx.reply(self.account)
        return Next(self.wait)

    @phase
    async def renew(self, ctx: Context) -> Step[None]:
        try:
            await ctx.call(charge(self.account.customer, CENTS[self.account.plan]))
        except Failed:  # A charge in doubt is held, so this one is known to have taken nothing.
            self.account.status = "past_due"
        else:
            self.add_month(ctx)
        return Next(self.wait)

    @phase
    async def lapse(self, ctx: Context) -> Step[None]:
        self.account.status = "lapsed"
        return Next(self.wait)

    def add_month(self, ctx: Context) -> None:
        self.account.paid_until = max(now(ctx), self.account.paid_until or now(ctx)) + MONTH
        self.account.status = "active"


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    bank, retain = Bank(Path("bank.jsonl")), timedelta(days=90)
    async with aio.open_harness("subscriptions.db", billing, deps=bank, retain=retain) as h:
        yield {"h": h}
        await h.drain(10)


async def running(request: Request) -> Harness:
    return request.state.h


app = FastAPI(lifespan=lifespan)
Running = Annotated[Harness, Depends(running)]


class Order(BaseModel):
    customer: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]
    plan: Plan

    def subscription(self) -> Subscription:
        return Subscription(Account(customer=self.customer, plan=self.plan))


class Payment(Order):
    event: Annotated[str, Field(min_length=1, max_length=100)]


def id_of(customer: str) -> str:
    return f"subscription-{customer}"


@app.post("/subscriptions")
async def sign_up(h: Running, order: Order) -> Account:
    try:
        await h.start(order.subscription(), id=id_of(order.customer))
    except KeyConflict:
        raise HTTPException(409, "this customer has another plan") from None
    return await account(h, order.customer)


@app.post("/webhooks/paid")
async def paid(h: Running, payment: Payment) -> str:
    """The bank sends an event until it hears back, and its id makes the repeats harmless."""
    id, key = id_of(payment.customer), f"paid-{payment.event}"
    return await h.send(id, Paid(), key=key, start=payment.subscription())


@app.get("/subscriptions/{customer}")
async def account(h: Running, customer: str) -> Account:
    return (await (await find(h, customer)).state()).account


@app.delete("/subscriptions/{customer}")
async def cancel(
    h: Running, customer: str, idempotency_key: Annotated[str, Header(max_length=100)] = ""
) -> Account:
    key = f"cancel-{idempotency_key}" if idempotency_key else None
    return await h.request(await find(h, customer), Cancel(), key=key)


@app.get("/takings")
async def reports(h: Running) -> list[Any]:
    return [json.loads(entry.detail) for entry in h.journal.latest(30, stream="takings")]


async def find(h: Harness, customer: str) -> Handle[None]:
    if (handle := await h.handle(id_of(customer))) is None:
        raise HTTPException(404, "no such subscription")
    return handle
