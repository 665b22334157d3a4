"""The benchmark command works, and its shortcuts never flatter Harness."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.compare import launch
from benchmarks.compare.race import race
from benchmarks.compare.report import print_report
from benchmarks.compare.workloads import WORKLOADS
from tests.docs.pages import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the drivers read memory from /proc")
def test_every_workload_runs_and_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_DIR", str(tmp_path))
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    options = ["--peers", "--scale", "0.005", "--repeats", "1", "--sync", "full"]
    command = [sys.executable, "-m", "benchmarks", *options, "--json", results, "--chart", chart]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    races = json.loads(results.read_text())["races"]
    assert [each["workload"] for each in races] == [each.name for each in WORKLOADS.values()]
    assert "bare SQLite" in done.stdout and "harness.aio" in done.stdout
    assert "fanout 10" in ElementTree.parse(chart).getroot().itertext()


def pretend(monkeypatch, rates, too_slow=()):
    def run(driver, workload, n, sync, timeout=None):
        if driver in too_slow and timeout is not None:
            raise subprocess.TimeoutExpired(driver, timeout)
        return {"n": n, "per_second": rates[driver], "seconds": n / rates[driver]}

    monkeypatch.setattr(launch, "run", run)


def test_close_peers_get_every_run_and_the_ratio_is_to_the_fastest(monkeypatch, capsys):
    pretend(monkeypatch, {"harness": 390, "pi-durable": 50, "langgraph": 90, "dbos": 100})
    result = race(WORKLOADS["fanout"], "full", launch.PEERS, scale=1, repeats=5)
    counts = {driver: len(runs) for driver, runs in result.runs.items()}
    assert counts == {"harness": 5, "pi-durable": 1, "langgraph": 5, "dbos": 5}
    print_report([result], footprint=False)
    row = next(line for line in capsys.readouterr().out.splitlines() if "fanout" in line)
    assert " ".join(row.replace("|", "").split()[3:]) == "390 50.0* 100 90.0 3.90x 4x MISSED"


def test_a_run_at_a_smaller_size_never_enters_a_ratio(monkeypatch):
    rates = {"harness": 400, "pi-durable": 100, "langgraph": 999, "dbos": 10}
    pretend(monkeypatch, rates, too_slow={"langgraph"})
    result = race(WORKLOADS["fanout"], "full", launch.PEERS, scale=1, repeats=5)
    assert result.runs["langgraph"][0]["n"] == 200
    assert result.ratio() == 4
