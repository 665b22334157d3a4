"""A few of the soak's kills, and a batch of charges through SIGTERM."""

import re
import signal
import subprocess
import sys
import time

import pytest

from harness import Call, connect
from harness.journal import open_reader
from tests.docs.pages import ROOT
from tests.exactly_once.bank import Bank

APP = """
from pathlib import Path
from tests.exactly_once.bank import Bank
from tests.exactly_once.shop import payments
ext, bank = payments(find_charges=False, pause=0.01, limit=4), Bank(Path({ledger!r}))
"""


def test_the_soak(tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.exactly_once.soak",
        "--kills",
        "12",
        "--folder",
        tmp_path,
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\b12 kills", done.stdout) and "interrupted at a restart" in done.stdout


@pytest.mark.parametrize("loop", [[], ["--asyncio"]])
def test_sigterm_interrupts_no_charge_of_a_batch_that_outlasts_it(journal, ledger, tmp_path, loop):
    (app := tmp_path / "batch.py").write_text(APP.format(ledger=str(ledger)))
    verb = "worker" if "://" in journal else "serve"
    command = [sys.executable, "-m", "harness", verb, journal, app, "--deps", f"{app}:bank"]
    bank, items = Bank(ledger), [str(n) for n in range(2000)]
    with connect(journal) as client:
        client.start(Call("pay_for", {"order": "o", "items": items}), id="batch")
    with subprocess.Popen([*command, "--grace", "600", *loop], cwd=ROOT) as runner:
        try:
            while ledger.read_text().count("\n") < 10:
                assert runner.poll() is None
                time.sleep(0.01)
            runner.send_signal(signal.SIGTERM)
            assert runner.wait() == 0
        finally:
            runner.kill()
    with open_reader(journal) as reader:
        calls = list(reader.below("batch"))
    begun = [call for call in calls if call.began_ms is not None]
    assert {call.status for call in begun} == {"completed"}
    assert 10 <= len(bank.charges()) == len(begun) < len(items)
