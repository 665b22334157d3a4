"""The demo does real work, survives its SIGKILL, and tells the truth about it."""

import gzip
import hashlib
import os
import re
import subprocess
import sys

from tests.docs.pages import ROOT


def run_demo(tmp_path, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / "examples/demo.py", *arguments],
        env={**os.environ, "TMPDIR": str(tmp_path), "NO_COLOR": "1", "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )


def test_the_demo_shows_each_fate_and_leaves_a_whole_backup(tmp_path):
    files = {"a.txt": b"tea\n", "b [x].bin": bytes(range(256)), "c.txt": b""}
    (folder := tmp_path / "files").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)

    demo = run_demo(tmp_path, folder)

    assert demo.returncode == 0, demo.stderr
    _, killed, inspected, resumed, summary = re.split(r"(?m)^\d\. ", demo.stdout)
    assert "kill -9" in killed and "c.txt" not in killed
    assert "compress" in inspected and "completed" in inspected
    assert re.findall(r"compress +'(.*)'", resumed) == ["b [x].bin", "c.txt"]
    assert dict(re.findall(r"(?m)^   (\w+) +'(.*)'$", summary)) == {
        "reattached": "a.txt",
        "rerun": "b [x].bin",
        "interrupted": "backup/enter",
        "abandoned": "backup/enter/b [x].bin",
    }
    [vault] = tmp_path.glob("harness-demo-*")
    assert {gz.stem: gzip.decompress(gz.read_bytes()) for gz in vault.glob("*.gz")} == files
    sums = [f"{hashlib.sha256(content).hexdigest()}  {name}" for name, content in files.items()]
    ledger = (vault / "ledger.txt").read_text().splitlines()
    assert ledger == ["BEGIN", sums[0], "VOID", "BEGIN", *sums, "END"]


def test_the_demo_needs_no_arguments(tmp_path):
    demo = run_demo(tmp_path)
    assert demo.returncode == 0, demo.stderr
    assert "copies match their originals" in demo.stdout


def test_the_demo_refuses_a_missing_folder(tmp_path):
    demo = run_demo(tmp_path, tmp_path / "gone")
    assert demo.returncode == 1 and "is not a folder" in demo.stderr
