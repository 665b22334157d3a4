"""Run the commands that docs/benchmarks.md names, and put what each prints into the page."""

import argparse
import re
import shlex
import subprocess
import sys

from benchmarks.measure import HERE, Stopwatch

PAGE = HERE.parent / "docs/benchmarks.md"
_BLOCK = re.compile(r"<!-- python -m (benchmarks\S*)(.*?) -->\n.*?<!-- end -->", re.DOTALL)


def name_of(block: re.Match[str]) -> str:
    """A module's name inside this package, or "race" for the package itself."""
    return block[1].partition(".")[2] or "race"


def refresh(block: re.Match[str], more: list[str]) -> None:
    """Run one block's command, with more options, and replace the block."""
    command = [sys.executable, "-m", block[1], *shlex.split(block[2]), *more]
    with Stopwatch() as watch:
        done = subprocess.run(command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True)
    print(f"{done.stdout}\n{name_of(block)} took {watch.seconds:.0f} s.\n", flush=True)
    if done.returncode:
        sys.exit(f"{name_of(block)} failed, so its part of the page is as it was")
    heading = block[0].partition("\n")[0]
    new = f"{heading}\n\n{done.stdout.strip()}\n\n<!-- end -->"
    PAGE.write_text(PAGE.read_text().replace(block[0], new))


def main() -> None:
    blocks = [*_BLOCK.finditer(PAGE.read_text())]
    names = [*dict.fromkeys(map(name_of, blocks))]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are passed on.")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    options, more = parser.parse_known_args()
    for block in blocks:
        if name_of(block) in options.only:
            refresh(block, more)


if __name__ == "__main__":
    main()
