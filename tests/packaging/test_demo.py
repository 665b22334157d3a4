"""The demo survives its SIGKILL, and tells the truth about it."""

import os
import re
import subprocess
import sys

from tests.docs.pages import ROOT


def test_the_demo_charges_each_order_exactly_once(tmp_path):
    demo = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"],
        env={**os.environ, "TMPDIR": str(tmp_path), "NO_COLOR": "1", "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )

    assert demo.returncode == 0, demo.stderr
    _, killed, inspected, resumed, audited = re.split(r"(?m)^\d\. ", demo.stdout)
    assert "kill -9" in killed
    assert sorted(re.findall(r"cents from (\w+)", killed)) == ["ann", "bo", "di"]
    assert "harness retry shop.db di" in inspected and "bo/charge" in inspected
    assert re.search(r"finds ch_\d for bo", resumed) and "finds nothing for cy" in resumed
    assert re.findall(r"cents from (\w+)", resumed) == ["cy"]
    [ledger] = tmp_path.glob("harness-demo-*/ledger.txt")
    paid = [tuple(line.split()[1::-1]) for line in ledger.read_text().splitlines()]
    assert sorted(paid) == sorted(re.findall(r"(\w+) completed: (ch_\d)", resumed))
    assert len(paid) == 4 and "exactly once" in audited
