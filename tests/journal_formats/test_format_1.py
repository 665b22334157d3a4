"""A journal of format 1 opens whole, and its unfinished work finishes."""

import gzip
from pathlib import Path
from typing import get_args

import apsw
import msgspec
import pytest

from harness import open_harness
from harness.agent import conversation
from harness.journal import encode_record, open_reader
from harness.rules.records import Kind
from tests.journal_formats.app import HOUR, WRITTEN_AT, Go, app, clerk


@pytest.fixture(params=[1])
def journal(request, tmp_path):
    kept = Path(__file__).with_name(f"format-{request.param}.db.gz")
    (path := tmp_path / "j.db").write_bytes(gzip.decompress(kept.read_bytes()))
    return path


def test_every_stored_field_is_still_read(journal):
    with open_reader(journal) as reader:
        records = {record.id: record for record in reader.records()}
    assert {record.kind for record in records.values()} == set(get_args(Kind)) - {"send", "request"}
    statuses = {record.status for record in records.values()}
    assert statuses >= {"pending", "held", "running", "waiting", "blocked", "ending", "failed"}
    connection = apsw.Connection(str(journal))
    for id, stored in connection.execute("SELECT id, record FROM tasks").fetchall():
        old, new = msgspec.json.decode(stored), msgspec.json.decode(encode_record(records[id]))
        if wait := old.get("wait"):
            signals = {"signals": [wait.pop("signal")]} if wait.pop("type") == "receiving" else {}
            wait |= signals
        if "@approval." in id:
            about = {name: new["input"].pop(name) for name in ("tool", "arguments")}
            assert about["tool"] == "wipe" and isinstance(about["arguments"], dict)
        assert old.pop("in_doubt", False) <= (new.get("effect") in ("possible", "unrecorded"))
        assert {name: new.get(name) for name in old} == old
    connection.close()


async def test_its_unfinished_work_finishes(journal):
    now = WRITTEN_AT + 2 * HOUR
    async with open_harness(journal, app, clock=lambda: now) as h:
        assert (h.recovery.interrupted, h.recovery.abandoned, h.recovery.blocked) == (1, 1, 1)
        assert await h.send("waits", Go("again"), key="once") == "duplicate"
        for id in ("receiving", "queued", "held", "waits"):
            await h.send(id, Go("late"))
        for question in h.questions():
            await h.answer(question.id, True if "wipe" in question.prompt else "Ann")
        await h.release("held"), await h.abort("blocked")
        chat = await conversation(h, "chat", clerk)
        assert await chat.ask("More", id="2") == "Bye."
        for id in ("asleep", "queued", "held"):
            await h.idle()
            now += 2 * HOUR
            await (await h.handle(id)).outcome()
        outcomes = {r.id: await (await h.handle(r.id)).outcome() for r in h.list(limit=999)}
        assert (chat.read().spent.tokens, chat.read().budget.usd) == (1577, 2)
        assert len((await conversation(h, "fork", clerk)).transcript()) == 2
    expected = {
        "done": 1,
        "failed": "error",
        "failed+retry": "error",
        "charge": "interrupted",
        "charge/@abort.1": len("restart"),
        "wipe": "wiped",
        "asleep": "early 9",
        "queued": "late 9",
        "held": "late 9",
        "receiving": "late 9",
        "shipping": "early 9",
        "ending": "aborted",
        "both": [3, 2],
        "both/aside": "5b879bde-a925-53e6-865f-ce5eebefc729",  # Its first idempotency key.
        "waits": ["writing", "early", "Ann", "late", "ann"],
        "late": "timeout",
        "blocked": "missing_task",
    }
    assert {id: outcomes[id].code or outcomes[id].value for id in expected} == expected


@pytest.mark.parametrize("word", ["settle", "ignore_unaccounted"])
async def test_an_unfinished_retry_holds_its_next_unsafe_call(journal, word):
    connection = apsw.Connection(str(journal))
    stored = connection.execute("SELECT record FROM tasks WHERE id = 'charge'").get
    old = msgspec.json.decode(stored) | {"retry_of": "failed"}
    unbegun = {name: old[name] for name in old if name not in ("began_ms", "replay", "handler")}
    rewritten = msgspec.json.encode(unbegun).decode()
    connection.execute("UPDATE tasks SET record = ? WHERE id = 'charge'", (rewritten,))
    connection.close()
    async with open_harness(journal, app, clock=lambda: WRITTEN_AT) as h:
        await h.idle()
        assert "the run before it may have made this call" in h.record("charge").blocked
        await h.retry("charge", ignore_restore=True)
        assert h.record("charge").blocked_by == "doubt"
        if word == "settle":
            await h.settle("charge", no_effect=True)
        else:
            await h.retry("charge", ignore_unaccounted=True)
        assert h.record("charge").blocked is None and h.record("charge").repeats == 1
