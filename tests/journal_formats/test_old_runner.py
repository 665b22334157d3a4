"""Today's client and CLI, on a journal that a runner of format 1 may still have."""

from contextlib import closing

import apsw
import msgspec
import psycopg
import pytest
from click.testing import CliRunner

from harness import HarnessError, connect
from harness.cli import advice, upkeep
from harness.journal import open_reader, open_store
from harness.rules.commands import Abort, Prune, Reply, Send, reply_stream
from harness.rules.old_commands import upgrade_reply
from tests.journal_formats.app import Go, price
from tests.journal_formats.test_migration import OLD_CLAIM
from tests.postgres.server import execute

NEW = [
    ("`at`", lambda c: c.start(price("a"), at=60)),
    ("`timeout`", lambda c: c.call(price("a"), timeout=5)),
    ("`priority`", lambda c: c.start(price("a"), priority=0)),
    ("`start`", lambda c: c.send("a", Go("a"), start=price("a"))),
    ("`request`", lambda c: c.request("waits", Go("a"))),
    ("`force`", lambda c: c.abort("waits", force=True)),
    ("`ignore_restore`", lambda c: c.retry("failed", ignore_restore=True)),
    ("`keys`", lambda c: c.prune(0, keys=True)),
    ("this command", lambda c: c.hold("waits")),
    ("this command", lambda c: c.start_all([price("a")])),
    ("this command", lambda c: c.pause_schedule("a")),
]


def queued(location):
    with open_reader(location) as reader:
        return len(reader.pending_commands())


def test_only_what_that_runner_acts_on_is_stored_until_the_migration(old):
    with connect(old) as client:
        for lacking, send in NEW:
            with pytest.raises(HarnessError, match=f"ignore {lacking}.*upgrade the runner first"):
                send(client)
        assert queued(old) == 2
        started = client.start(price("a"), id="a", metadata={"user": 1})
        client.send("waits", Go("a"), key="k"), client.abort(started), client.prune(0)
        client.retry("failed", repeat_interrupted=True, repeat_compensated=False)
        assert queued(old) == 7
        open_store(old).close()
        client.hold("a")
        assert queued(old) == 8


def test_a_new_command_keeps_old_workers_from_an_empty_journal_unless_one_has_it(old_database):
    execute(old_database, "INSERT INTO harness.journals (name) VALUES ('held')")
    execute(old_database, OLD_CLAIM, ("held",))
    open_store(old_database).close()
    refused = pytest.raises(HarnessError, match="upgrade the runner first")
    with connect(f"{old_database}?journal=held") as client, refused:
        client.hold("a")
    with connect(f"{old_database}?journal=free") as client:
        client.hold("a")
    with pytest.raises(psycopg.IntegrityError, match="upgrade Harness"):
        execute(old_database, OLD_CLAIM, ("free",))


@pytest.mark.parametrize(
    ("kind", "stored", "result"),
    [
        (Abort, "aborted", True),
        (Abort, "closed", False),
        (Prune, "3", 3),
        (Send, "closed", "closed"),
    ],
)
def test_its_results_are_read_as_todays(kind, stored, result):
    assert upgrade_reply(kind, Reply(stored)) == Reply(result)


def test_its_reply_to_an_abort_of_no_work_is_false(old_file):
    with connect(old_file) as client, closing(apsw.Connection(str(old_file))) as runner:
        receipt = client.abort("nope")
        runner.execute(
            "UPDATE events SET stream = ?, detail = ? WHERE seq = (SELECT max(seq) FROM events)",
            (reply_stream(receipt.uid), msgspec.json.encode(Reply("not_found")).decode()),
        )
        assert receipt.reply(1) is False


def test_restore_says_that_its_backups_have_no_mark(old_file):
    refusal = CliRunner().invoke(upkeep.restore, [str(old_file)]).exception
    assert "repeats each unsafe call" in str(refusal)


def test_the_advice_for_a_call_that_raised_leads_to_settle(old_file):
    with open_reader(old_file) as reader:
        done = next(r for r in reader.records() if r.kind == "tool" and r.id == "done")
        failed = msgspec.structs.replace(done, ending=reader.record("failed").ending)
        commands = [step.command for step in advice.for_failure(reader, failed) if step.command]
    assert [command.split()[1] for command in commands] == ["settle", "settle", "retry"]
