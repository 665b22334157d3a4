"""A sweep on asyncio, in virtual time, of a tool that uses httpx and async SQLAlchemy."""

import functools
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import psycopg
import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from harness import Context, Extension
from harness.testing import every_crash
from tests.postgres.fixtures import database, server

__all__ = ["database", "server"]

shop = Extension("shop")


class Bank(BaseHTTPRequestHandler):
    """Charges once for each idempotency key."""

    def do_POST(self):
        self.server.charges.add(self.headers["Idempotency-Key"])
        self.send_response(204)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def bank():
    with ThreadingHTTPServer(("127.0.0.1", 0), Bank) as running:
        running.charges = set()
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def engine_for(url):
    connect = functools.partial(psycopg.AsyncConnection.connect, url)
    return create_async_engine("postgresql+psycopg://", async_creator=connect)


@shop.lifespan
async def connect(h):
    """Each simulated process has connections of its own."""
    h.deps.engine = engine_for(h.deps.url)
    try:
        async with httpx.AsyncClient(verify=False, trust_env=False) as h.deps.http:
            yield
    finally:
        await h.deps.engine.dispose()


@shop.tool(replay="safe", timeout=60)
async def charge(ctx: Context, careful: bool) -> None:
    key = ctx.idempotency_key if careful else str(uuid.uuid4())
    (await ctx.deps.http.post(ctx.deps.bank, headers={"Idempotency-Key": key})).raise_for_status()
    async with ctx.deps.engine.begin() as connection:
        insert = text("INSERT INTO payments VALUES (:key) ON CONFLICT DO NOTHING")
        await connection.execute(insert, {"key": key})


@shop.tool(replay="safe")
async def subscribe(ctx: Context, careful: bool) -> str:
    await ctx.sleep(30 * 86400)
    await ctx.call(charge(careful))
    return "paid"


def sweep(bank, url, careful):
    deps = SimpleNamespace(bank=f"http://127.0.0.1:{bank.server_port}", url=url)

    @every_crash(shop, event_loop="asyncio", deps=deps)
    async def charged_and_booked_once(trial):
        bank.charges.clear()
        engine = engine_for(url)
        try:
            async with engine.begin() as connection:
                await connection.execute(
                    text("CREATE TABLE IF NOT EXISTS payments (key text UNIQUE)")
                )
                await connection.execute(text("DELETE FROM payments"))
            assert (await trial.run(subscribe(careful))).unwrap() == "paid"
            async with engine.connect() as connection:
                booked = set(await connection.scalars(text("SELECT key FROM payments")))
        finally:
            await engine.dispose()
        assert len(bank.charges) == 1 and booked == bank.charges

    charged_and_booked_once()


def test_a_charge_with_its_idempotency_key_is_made_and_booked_once(bank, database):
    sweep(bank, database, careful=True)


def test_a_charge_with_a_new_key_each_time_is_caught(bank, database):
    with pytest.raises(AssertionError, match="after `charge` began, before its result was stored"):
        sweep(bank, database, careful=False)
