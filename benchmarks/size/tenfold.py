"""Each workload at ten times its size should keep 80% of its rate."""

import statistics

from benchmarks.compare import launch
from benchmarks.compare.workloads import workload as named
from benchmarks.measure import number, parser_of, print_table, scaled, verdict


def main(scale: float, repeats: int) -> None:
    rows = []
    for workload in map(
        named, ("orders-64", "steps", "tasks", "fanout", "nested", "turns", "chats")
    ):
        n = scaled(workload.n, scale)
        rounds = [
            [launch.run("harness", workload.name, size, "full") for size in (n, 10 * n)]
            for _ in range(repeats)
        ]
        small, large = (
            statistics.median(run["per_second"] for run in runs)
            for runs in zip(*rounds, strict=True)
        )
        kept, growth = large / small, rounds[0][1]["db_bytes"] / rounds[0][0]["db_bytes"]
        figures = [number(small), number(large), f"{growth:.1f}x", f"{kept:.0%}"]
        rows.append([workload.name, f"{n:,}", *figures, verdict(kept >= 0.8)])
    head = ["workload", "n", "a second at n", "at 10 n", "file grows", "rate kept", ""]
    print_table(__doc__, head, rows)


if __name__ == "__main__":
    main(**vars(parser_of(__doc__, repeats=3).parse_args()))
