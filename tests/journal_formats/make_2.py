"""Makes the journals of format 2: a file, and a database with a plain and a partitioned journal.

    python -m tests.journal_formats.make_2

Run it once, on the commit that is released. Each journal's runner is killed in mid-work, and then
some commands are queued.
"""

import gzip
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import apsw
import msgspec

from harness import Schedule, connect
from harness.journal import FORMAT, encode_record, open_reader
from tests.docs.pages import ROOT
from tests.journal_formats import app_2 as a
from tests.postgres.server import Server, execute

STALLED = msgspec.Raw(b'"stalled"')
JOURNALS = {"plain": "?journal=plain", "partitioned": "?journal=partitioned&partitions=4"}


def contents(location):
    """All that a journal holds, as plain data."""
    with open_reader(location) as whole:
        return [
            {
                "records": {r.id: msgspec.json.decode(encode_record(r)) for r in part.records()},
                "events": msgspec.json.decode(msgspec.json.encode(part.events(0, 9999))),
                "signals": msgspec.json.decode(msgspec.json.encode(part.signals(pending=False))),
                "commands": part.pending_commands(),
            }
            for part in whole.partitions()
        ]


def until(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up, "the runner didn't get there"
        time.sleep(0.02)


def leave_work(client):
    """Leave every kind of record, finished and not."""
    client.pause_schedule("yearly").reply(60)
    client.backfill("yearly", a.NEW_YEAR, a.NEW_YEAR).reply(60)
    client.add_schedule(Schedule("added", a.echo("added"), every=10**10))
    client.start_all({f"parked {n}": a.Listen() for n in range(a.PARKED)})
    client.call(a.echo(a.LARGE), id="large")
    client.start(a.Listen(a.LARGE), id="listening")
    client.request("listening", a.Size(), key="size").reply(60)
    works = {"charge": a.charge(), "wire": a.wire(), "steps": a.steps(), "race": a.Race()}
    works |= {"declined": a.order("no effect"), "timed out": a.order("in doubt")}
    client.start_all(works | {"asleep": a.Asleep()}, metadata={"customer": "ann"})
    client.start(a.echo("later"), id="later", at=a.FAR)
    client.start(a.echo("held"), id="held", at=a.FAR)
    client.hold("held").reply(60)
    client.send("steps", a.Go("taken"))
    client.send("steps", a.Go("early"), key="once")
    client.append("notes", "by a client")
    chat = client.conversation("chat", a.clerk)
    chat.ask("Tea, please.", id="1")
    chat.submit("Wipe it.", id="2")
    for id in ("declined", "timed out", "yearly@2025-01-01T00:00:00Z"):
        client.outcome(id, 60)
    until(lambda: all(client.record(id).details == STALLED for id in ("charge", "steps")))
    until(lambda: chat.questions() and client.record("wire").blocked_by == "doubt")
    until(lambda: client.handle("listening").state().words and client.record("race").wait)


def write(location, verb):
    module = a.__name__
    command = [sys.executable, "-m", "harness", verb, location, module, f"--deps={module}:WRITING"]
    with connect(location, a.app) as client:
        client.start(a.echo("first"), id="done")  # A worker takes up only a journal that has work.
        with subprocess.Popen(command, cwd=ROOT) as runner:
            try:
                client.result("done", 60)
                leave_work(client)
            finally:
                runner.kill()
        client.start(a.echo("queued"), id="by-command")
        client.send("race", a.Go("queued"))
        client.settle("wire", result="settled")


def make(folder, server):
    """Write the files into a folder."""
    assert FORMAT == 2, "only the release that wrote format 2 can make its journals"
    files = {}
    with tempfile.TemporaryDirectory() as scratch:
        write(path := f"{scratch}/j.db", "serve")
        held = {"file": contents(path)}
        for end, name in (("", "db"), ("-inbox", "inbox")):
            with closing(apsw.Connection(path + end)) as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            files[name] = Path(path + end).read_bytes()
    database = server.create_database()
    for name, query in JOURNALS.items():
        write(database + query, "worker")
        held[name] = contents(database + query)
    # The dead workers' leases have run out, whatever the clock of the machine that reads this says.
    execute(database, "UPDATE harness.journals SET lease_until = 'epoch' WHERE owner IS NOT NULL")
    dump = [server.programs / "pg_dump", "--inserts", "--no-owner", "--schema=harness", database]
    lines = subprocess.check_output(dump).splitlines(keepends=True)
    files["sql"] = b"".join(line for line in lines if not line.startswith(b"\\"))  # psql's own.
    files["json"] = msgspec.json.encode(held)
    for name, data in files.items():
        (folder / f"format-2.{name}.gz").write_bytes(gzip.compress(data, mtime=0))


if __name__ == "__main__":
    if Path(__file__).with_name("format-2.db.gz").exists():
        raise SystemExit("the journals of format 2 are here, and must never be made again")
    with Server() as running:
        make(Path(__file__).parent, running)
