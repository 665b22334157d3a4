"""A task of a million phases, each with a call, should keep a flat file under `retain=1`."""

from pathlib import Path

import trio

from benchmarks.measure import number, parser_of, print_table, scaled, scratch, verdict
from benchmarks.size.retention import Watch, app
from harness import open_harness


async def _sizes(path: Path, phases: int) -> list[float]:
    """The file's largest size in MB during each quarter of the run."""
    sizes = [0.0] * 4
    async with open_harness(path, app, sync="normal", retain=1) as h:
        handle = await h.start(Watch(phases))
        while (done := (await handle.state()).done) < phases - 1:
            quarter = 4 * done // phases
            sizes[quarter] = max(sizes[quarter], path.stat().st_size / 2**20)
            with trio.move_on_after(0.05):
                assert await handle.result() == phases
                break
    return sizes


def main(scale: float) -> None:
    phases = scaled(1_000_000, scale)
    with scratch() as folder:
        sizes = trio.run(_sizes, folder / "journal.db", phases)
    row = [f"{phases:,}", *map(number, sizes), verdict(sizes[3] <= 1.5 * max(sizes[:2]))]
    print_table(__doc__, ["phases", "most MB, first quarter", "second", "third", "last", ""], [row])


if __name__ == "__main__":
    main(**vars(parser_of(__doc__, repeats=None).parse_args()))
