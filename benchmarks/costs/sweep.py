"""`every_crash` on a run of 20 commits, in its default modes, should take under half a second."""

from benchmarks.drivers.work import Counter, bench
from benchmarks.measure import Stopwatch, number, parser_of, print_table, verdict
from harness.testing import every_crash

CHECKPOINTS = 16  # The open, the start, the end and the close make it 20 commits.


def main() -> None:
    trials = []

    @every_crash(bench)
    async def sweep(trial) -> None:
        trials.append((await trial.run(Counter(CHECKPOINTS))).unwrap())

    with Stopwatch() as watch:
        sweep()
    assert set(trials) == {CHECKPOINTS}
    row = [str(len(trials)), number(watch.seconds), verdict(watch.seconds < 0.5)]
    print_table(__doc__, ["trials", "seconds", ""], [row])


if __name__ == "__main__":
    parser_of(__doc__).parse_args()
    main()
