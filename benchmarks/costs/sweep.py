"""`every_crash` on a task of 20 checkpoints, in its default modes, should take under a second."""

from benchmarks.drivers.work import Counter, bench
from benchmarks.measure import Stopwatch, number, parser_of, print_table, verdict
from harness.testing import every_crash


def main() -> None:
    trials = []

    @every_crash(bench)
    async def sweep(trial) -> None:
        trials.append((await trial.run(Counter(20))).unwrap())

    with Stopwatch() as watch:
        sweep()
    assert set(trials) == {20}
    row = [str(len(trials)), number(watch.seconds), verdict(watch.seconds < 1)]
    print_table(__doc__, ["trials", "seconds", ""], [row])


if __name__ == "__main__":
    parser_of(__doc__).parse_args()
    main()
