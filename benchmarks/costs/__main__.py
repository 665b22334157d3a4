"""Run every benchmark in this folder."""

from benchmarks.measure import run_each

if __name__ == "__main__":
    run_each("costs", __doc__)
