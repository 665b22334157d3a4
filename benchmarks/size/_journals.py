"""New journals for a benchmark, in files or on a PostgreSQL server of its own."""

import argparse
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import scratch


def add_store_option(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--postgres", action="store_true", help="use PostgreSQL, not SQLite")
    return parser


@contextmanager
def journals(postgres: bool) -> Iterator[Callable[[], Path | str]]:
    if postgres:
        from tests.postgres.server import Server

        with Server(durable=True) as server:
            yield server.create_database
    else:
        with scratch() as folder:
            yield lambda: folder / f"{uuid.uuid4()}.db"
