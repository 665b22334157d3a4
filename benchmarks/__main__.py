"""Run Harness, Restate, DBOS, LangGraph and pi-durable side by side, and print the ratios."""

import argparse
import fnmatch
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
from benchmarks.compare.report import report
from benchmarks.compare.workloads import WORKLOADS, workload
from benchmarks.measure import HERE, Stopwatch, parser_of


def parse() -> argparse.Namespace:
    parser = parser_of(__doc__, repeats=3)
    add, runs = parser.add_argument, HERE / ".runs"
    add("--workloads", nargs="+", default=["*"], metavar="NAME", help="such as steps, or 'orders*'")
    add("--peers", nargs="*", choices=launch.PEERS, default=list(launch.PEERS), help="or none")
    add("--thorough", action="store_true", help="give slow peers every run, at the full size")
    add("--json", type=Path, default=runs / "results.json", help="where every run's figures go")
    add("--chart", type=Path, default=runs / "chart.svg", help="where the chart goes")
    add("--load", nargs="+", type=Path, metavar="JSON", help="show stored results, and run nothing")
    options = parser.parse_args()
    if not options.load and sys.platform != "linux":
        parser.error("the drivers read memory from /proc, so they need Linux")
    names = [*dict.fromkeys(each.name for each in WORKLOADS)]
    patterns, options.workloads = options.workloads, []
    for pattern in patterns:
        if not (found := fnmatch.filter(names, pattern)):
            parser.error(f"no workload is called {pattern}: choose from {', '.join(names)}")
        options.workloads += found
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
        for each in (each for each in WORKLOADS if each.name in options.workloads):
            done = race(each, options.peers, **effort)
            fields = {"name": each.name, "sync": each.sync, "n": done.n, "runs": done.runs}
            results["races"].append(fields)
            # Written as it goes, so that a run that is stopped still leaves its figures.
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"That took {watch.seconds:.0f} s. The figures are in {options.json}", file=sys.stderr)


def main() -> None:
    options = parse()
    for output in (options.json, options.chart):
        output.parent.mkdir(parents=True, exist_ok=True)
    if not options.load:
        measure(options)
    files = [json.loads(path.read_text()) for path in options.load or [options.json]]
    # A workload that was run again counts as it is in the last file.
    latest = {(each["name"], each["sync"]): each for file in files for each in file["races"]}
    races = [Race(workload(*key), each["n"], each["runs"]) for key, each in latest.items()]
    print(f"\nMedians of {files[0]['repeats']} runs on {files[0]['machine']}.\n\n{report(races)}")
    options.chart.write_text(chart(races))
    print(f"\nThe chart is in {options.chart}", file=sys.stderr)


if __name__ == "__main__":
    main()
