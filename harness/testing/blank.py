"""An empty journal for each trial of a sweep."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.journal import open_store


@contextmanager
def blank_journals() -> Iterator[Callable[[], Path]]:
    """A function that makes one journal empty again, which is quicker than creating another."""
    with tempfile.TemporaryDirectory(prefix="harness-") as name:
        folder = Path(name)
        open_store(path := folder / "journal.db", "normal").close()
        blank = {file: file.read_bytes() for file in folder.iterdir()}

        def emptied() -> Path:
            for file in folder.iterdir():
                file.unlink()
            for file, content in blank.items():
                file.write_bytes(content)
            return path

        yield emptied
