"""`harness worker`, as real processes."""

import signal
import subprocess
import sys
import time

import pytest

from benchmarks import _fleet_shop as shop
from benchmarks import fleet
from harness import Call, connect
from harness_ext.postgres import journals
from tests.postgres.fixtures import require
from tests.postgres.server import PASSWORD, find_pooler

APP = """
import os, pathlib, signal
import anyio
from harness import Context, Extension

app = Extension("app")

@app.tool(replay="safe")
async def job(ctx: Context, poison: bool) -> None:
    await ctx.flush()
    while not pathlib.Path("go").exists():
        pathlib.Path(f"began-{ctx.id}").touch()
        await anyio.sleep(0.01)
    if poison:
        os.kill(os.getpid(), signal.SIGKILL)
    await anyio.sleep(0.2)
"""


@pytest.fixture
def hire(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    workers = []

    def start(url, *options):
        command = [sys.executable, "-m", "harness", "worker", url, "app.py", *options]
        workers.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True))
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()
        worker.wait()
        worker.stderr.close()


def moved(found, tool, seconds):
    """As if one tool's bodies had all begun at once."""
    bodies = (body for body in found.bodies if found.calls[body.id].name == tool)
    return {"bodies": [body._replace(began=0, ended=seconds) for body in bodies]}


@pytest.mark.timeout(300)
def test_a_fleet_keeps_its_promises_through_every_fault_and_the_audit_can_tell(server, tmp_path):
    require(find_pooler(), "PgBouncer")
    faults = ["kill", "freeze", "stall", "restart", "silence", "failover", "terminate"]
    found, figures = fleet.trial(tmp_path, 70, 1, faults)
    assert shop.broken(shop.promises(found)) == []
    assert (figures["slots never given back"], figures["workers that never came back"]) == (0, 0)
    assert figures["journals taken over"] and PASSWORD not in (tmp_path / "log").read_text()
    done = next(body for body in found.bodies if found.calls[body.id].status == "completed")
    for promise, tampered in [
        ("orders lost or unfinished", {"results": found.results | {"order-0": b""}}),
        ("signals lost or delivered twice", {"paid": found.paid[1:]}),
        ("signals lost or delivered twice", {"paid": [*found.paid, "order-0"]}),
        ("unsafe bodies begun twice", {"bodies": [*found.bodies, done]}),
        ("begun with no record", {"bodies": [*found.bodies, done._replace(id="other")]}),
        ("completed but never begun", {"bodies": [it for it in found.bodies if it != done]}),
        ("most charges at once", moved(found, "charge", 1)),
        ("most orders under way", moved(found, "charge", 1)),
        ("most orders with one key", moved(found, "charge", 1)),
        ("most letters in a period", moved(found, "letter", 0.001)),
    ]:
        assert promise in shop.broken(shop.promises(found._replace(**tampered)))


@pytest.mark.parametrize("loop", [[], ["--asyncio"]])
def test_a_second_signal_does_not_wait_for_bodies_and_still_hands_over(
    database, hire, tmp_path, loop
):
    with connect(database) as client:
        client.start(Call("job", {"poison": False}), id="a")
    worker = hire(f"{database}?lease=600", "--grace", "600", *loop)
    fleet.wait_for((tmp_path / "began-a").exists, "the body")
    worker.send_signal(signal.SIGTERM)
    assert any("draining" in line for line in worker.stderr)
    worker.send_signal(signal.SIGINT)
    assert (worker.wait(30), worker.stderr.read()) == (0, "")
    assert journals(database)[0]["state"] == "due"


def test_a_closed_terminal_lets_bodies_finish(database, hire, tmp_path):
    with connect(database) as client:
        job = client.start(Call("job", {"poison": False}), id="a")
        usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under `nohup`.
        worker = hire(database, "--grace", "600")
        signal.signal(signal.SIGHUP, usual)
        fleet.wait_for((tmp_path / "began-a").exists, "the body")
        worker.send_signal(signal.SIGHUP)
        assert any("draining" in line for line in worker.stderr)
        worker.send_signal(signal.SIGHUP)
        (tmp_path / "go").touch()
        assert (worker.wait(30), job.outcome(0).status) == (0, "completed")


def test_work_that_kills_its_worker_is_ended_and_other_journals_are_spared(
    database, hire, tmp_path
):
    url = f"{database}?lease=0.5"
    clients = {name: connect(f"{url}&journal={name}") for name in ("a", "poison", "z")}
    for name, client in clients.items():
        client.start(Call("job", {"poison": name == "poison"}), id=name)
    worker = hire(url, "--restart-limit", "2")
    fleet.wait_for(lambda: len(list(tmp_path.glob("began-*"))) == 3, "the bodies")
    (tmp_path / "go").touch()
    while any(journal["unfinished"] for journal in journals(url)):
        if worker.poll() is not None:
            time.sleep(0.5)  # The next worker then claims all the journals together.
            worker = hire(url, "--restart-limit", "2")
        time.sleep(0.05)
    codes = [client.outcome(name).code for name, client in clients.items()]
    assert codes == [None, "restart_limit", None]
    for client in clients.values():
        client.close()
