"""Run Harness, pi-durable, DBOS and LangGraph side by side, and print the ratios."""

import argparse
import dataclasses
import json
import os
import platform
import re
import sys
from pathlib import Path

import apsw

from benchmarks.compare import launch
from benchmarks.compare.chart import chart
from benchmarks.compare.race import Race, race
from benchmarks.compare.report import print_report
from benchmarks.compare.workloads import WORKLOADS
from benchmarks.measure import HERE, Stopwatch, parser_of


def parse() -> argparse.Namespace:
    parser = parser_of(__doc__)
    add, levels, runs = parser.add_argument, ["full", "normal"], HERE / ".runs"
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--peers", nargs="*", choices=launch.PEERS, default=list(launch.PEERS), help="or none")
    add("--sync", nargs="+", choices=levels, default=levels)
    add("--thorough", action="store_true", help="give slow peers every run, at the full size")
    add("--json", type=Path, default=runs / "results.json", help="where every run's figures go")
    add("--chart", type=Path, default=runs / "chart.svg", help="where the chart goes")
    add("--load", type=Path, metavar="JSON", help="show stored results, and run nothing")
    options = parser.parse_args()
    if not options.load and sys.platform != "linux":
        parser.error("the drivers read memory from /proc, so they need Linux")
    if not any(
        sync in WORKLOADS[name].targets for name in options.workloads for sync in options.sync
    ):
        parser.error("these workloads are run only with --sync full")
    return options


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"{memory_gib:.0f} GiB, Linux {platform.release()}, Python {platform.python_version()}, "
        f"SQLite {apsw.sqlite_lib_version()}"
    )


def measure(options: argparse.Namespace) -> None:
    launch.install(options.peers)
    results = {"machine": describe_machine(), "repeats": options.repeats, "races": []}
    effort = {"scale": options.scale, "repeats": options.repeats, "thorough": options.thorough}
    with Stopwatch() as watch:
        for workload in (WORKLOADS[name] for name in options.workloads):
            for sync in (sync for sync in workload.targets if sync in options.sync):
                done = race(workload, sync, options.peers, **effort)
                results["races"].append(dataclasses.asdict(done))
                # Written as it goes, so that a run that is stopped still leaves its figures.
                options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"That took {watch.seconds:.0f} s. The figures are in {options.json}", file=sys.stderr)


def main() -> None:
    options = parse()
    for output in (options.json, options.chart):
        output.parent.mkdir(parents=True, exist_ok=True)
    if not options.load:
        measure(options)
    results = json.loads((options.load or options.json).read_text())
    races = [Race(**fields) for fields in results["races"]]
    print(f"\nMedians of {results['repeats']} on {results['machine']}.")
    print_report(races)
    options.chart.write_text(chart(races))
    print(f"\nThe chart is in {options.chart}", file=sys.stderr)


if __name__ == "__main__":
    main()
