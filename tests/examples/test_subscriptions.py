"""The subscription service: over HTTP, and through a crash at every point."""

import asyncio
from datetime import date, timedelta

import pytest
from fastapi.testclient import TestClient

from examples import subscriptions as service
from examples.subscriptions import Bank, Order, Payment, billing
from harness.testing import effect, every_crash

DAY = 86_400


class FragileBank(Bank):
    charge = effect(Bank.charge)


@pytest.fixture
def bank(tmp_path):
    return FragileBank(tmp_path / "bank.jsonl")


async def until_day(h, customer, days):
    """Sleep until so many days after a customer's first request, through any restarts."""
    began_ms = h.record(service.id_of(customer)).created_ms
    await asyncio.sleep(max(0, (began_ms - h.now_ms()) / 1000 + days * DAY))
    await h.idle()


@pytest.fixture(autouse=True)
def short_months(monkeypatch):
    """Each night is two more commits to crash at."""
    monkeypatch.setattr(service, "MONTH", timedelta(days=1))
    monkeypatch.setattr(service, "GRACE", timedelta(days=0.5))


@every_crash(billing, event_loop="asyncio", modes=["crash"])
async def test_each_month_is_charged_once_and_each_day_reported_once(trial, bank):
    bank.path.write_text("")

    async def main(h):
        await service.paid(h, Payment(customer="ann", plan="pro", event="1"))
        await service.sign_up(h, Order(customer="ann", plan="pro"))
        await until_day(h, "ann", 1.5)
        cancelled = await service.cancel(h, "ann", "first")
        await until_day(h, "ann", 3)
        assert await service.account(h, "ann") == cancelled
        return cancelled, await service.reports(h)

    account, reports = await trial.drive(main, deps=bank)
    (charge,) = bank.charges()
    assert (account.status, charge.cents) == ("cancelled", 1500)
    assert account.paid_until.date() == charge.day + timedelta(days=1)
    days = [date.fromisoformat(report["day"]) for report in reports]
    assert days == [days[0] + timedelta(days=n) for n in range(3)]
    assert sum(report["cents"] for report in reports) == 1500


@every_crash(billing, event_loop="asyncio", modes=["close"])
async def test_a_declined_card_lapses_and_a_late_payment_brings_it_back(trial, bank):
    statuses = {}

    async def main(h):
        await service.paid(h, Payment(customer="broke", plan="basic", event="1"))
        for days in (0.1, 1.1, 1.6):
            await until_day(h, "broke", days)
            statuses.setdefault(days, (await service.account(h, "broke")).status)
        await service.paid(h, Payment(customer="broke", plan="basic", event="2"))
        await h.idle()
        return await service.account(h, "broke")

    assert (await trial.drive(main, deps=bank)).status == "active"
    assert ([*statuses.values()], bank.charges()) == (["active", "past_due", "lapsed"], [])


def test_over_http_a_webhook_can_come_first_and_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    order, key = {"customer": "ann", "plan": "pro"}, {"Idempotency-Key": "k"}
    payment = order | {"event": "1"}
    with TestClient(service.app) as http:
        assert http.post("/webhooks/paid", json=payment).json() == "delivered"
        assert http.post("/subscriptions", json=order).status_code == 200
        assert http.post("/subscriptions", json=order | {"plan": "basic"}).status_code == 409
        assert http.post("/subscriptions", json=order | {"plan": "gold"}).status_code == 422
        assert http.delete("/subscriptions/bob").status_code == 404
        cancelled = http.delete("/subscriptions/ann", headers=key).json()
        assert cancelled["status"] == "cancelled" and cancelled["paid_until"]
    with TestClient(service.app) as http:
        assert http.post("/webhooks/paid", json=payment).json() == "duplicate"
        assert http.delete("/subscriptions/ann", headers=key).json() == cancelled
        assert http.get("/subscriptions/ann").json() == cancelled
