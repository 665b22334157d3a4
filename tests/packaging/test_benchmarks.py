"""The benchmark command works, and its shortcuts never flatter Harness."""

import importlib.util
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import page
from benchmarks.compare import launch
from benchmarks.compare.race import race
from benchmarks.compare.report import report
from benchmarks.compare.workloads import WORKLOADS, workload
from tests.docs.pages import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the drivers read memory from /proc")
def test_every_workload_runs_and_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_DIR", str(tmp_path))
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    names = ["orders-1", "orders-def-64", "[!o]*"]
    options = ["--peers", "--scale", "0.005", "--repeats", "1", "--workloads", *names]
    command = [sys.executable, "-m", "benchmarks", *options, "--json", results, "--chart", chart]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    races = json.loads(results.read_text())["races"]
    kinds = {each.name.partition("-")[0] for each in WORKLOADS}
    assert {each["name"].partition("-")[0] for each in races} == kinds
    assert "`orders`, 1 caller, through `connect`" in done.stdout
    assert "orders, 64 callers, def tools" in ElementTree.parse(chart).getroot().itertext()


def pretend(monkeypatch, rates, p99_ms=None):
    def run(driver, workload, n, sync):
        return {
            "n": n,
            "per_second": rates[driver],
            "p50_ms": 1,
            "p99_ms": (p99_ms or {}).get(driver, 9),
        }

    monkeypatch.setattr(launch, "run", run)


def row(result, label):
    line = next(line for line in report([result]).splitlines() if label in line)
    return " ".join(cell.strip() for cell in line.split("|")[2:] if cell.strip())


def test_close_peers_get_every_run_and_the_ratio_is_to_the_fastest(monkeypatch):
    rates = {"harness": 390, "restate": 80, "pi-durable": 50, "langgraph": 90, "dbos": 100}
    pretend(monkeypatch, rates)
    result = race(workload("fanout"), launch.PEERS, scale=1, repeats=5)
    counts = {driver: len(runs) for driver, runs in result.runs.items()}
    assert counts == {"harness": 5, "restate": 5, "pi-durable": 1, "langgraph": 5, "dbos": 5}
    assert row(result, "fanout") == "390 80.0 100 90.0 50.0* 3.90x 12x MISSED"


def test_only_a_peer_that_is_far_behind_stays_at_a_smaller_size(monkeypatch):
    rates = {"restate": 100, "pi-durable": 50, "langgraph": 34, "dbos": 33}
    pretend(monkeypatch, rates | {"harness": 1200, "asyncio": 600})
    result = race(workload("tasks"), launch.PEERS, scale=1, repeats=5)
    assert [result.runs[peer][0]["n"] for peer in ("langgraph", "dbos")] == [2000, 200]
    assert row(result, "tasks") == "1,200 100 33.0~ 34.0* 50.0* 12.00x 12x met"


def test_a_client_races_restate_and_orders_need_the_lower_p99(monkeypatch):
    rates = {"restate": 100, "pi-durable": 200, "langgraph": 1, "dbos": 1}
    pretend(monkeypatch, rates | {"harness": 500, "connect": 199, "connect_async": 200})
    result = race(workload("orders-64"), launch.PEERS, scale=1, repeats=3)
    assert row(result, "64 callers").endswith("2.50x 2x and a lower p99 MISSED")
    assert row(result, "`connect_async`") == "200 100 2.00x 2x met"
    assert row(result, "`connect`") == "199 100 1.99x 2x MISSED"


def test_a_table_of_the_page_is_what_its_command_prints(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_DIR", str(tmp_path))
    before = page.PAGE.read_text()
    for module in re.findall(r"<!-- python -m (\S+)", before):
        assert importlib.util.find_spec(module), module
    monkeypatch.setattr(page, "PAGE", copy := tmp_path / "page.md")
    copy.write_text(before)
    monkeypatch.setattr(sys, "argv", ["page", "--only", "costs.values", "--scale", "0.01"])

    page.main()

    head, _, rest = copy.read_text().partition("<!-- python -m benchmarks.costs.values")
    table, _, tail = rest.partition("<!-- end -->")
    assert re.search(r"call with text +\| +1 \|", table)
    assert before.startswith(head) and before.endswith(tail)
