"""The most that `steps` could do: N commits in WAL mode that each update one small row.

Usage: python -m benchmarks.drivers.bare_sqlite steps N SYNC DIR
"""

import json
import sys
from pathlib import Path

import apsw

from benchmarks.measure import Stopwatch, memory_kb


def main(workload: str, size: str, sync: str, folder: str) -> None:
    n, path = int(size), Path(folder, "journal.sqlite")
    assert workload == "steps" and not path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    connection = apsw.Connection(str(path))
    assert connection.pragma("journal_mode", "wal") == "wal"
    connection.pragma("synchronous", sync)
    connection.execute("CREATE TABLE counter (count INTEGER); INSERT INTO counter VALUES (0)")
    cursor = connection.cursor()
    with Stopwatch() as watch:
        for _ in range(n):
            cursor.execute("UPDATE counter SET count = count + 1")
    assert connection.execute("SELECT count FROM counter").fetchall() == [(n,)]
    assert connection.pragma("synchronous") == {"normal": 1, "full": 2}[sync]
    line = {"peer": "sqlite", "workload": workload, "n": n, "sync": sync}
    line |= {
        "seconds": watch.seconds,
        "per_second": n / watch.seconds,
        "peak_rss_mb": memory_kb("VmHWM") / 1024,
        "db_bytes": connection.pragma("page_count") * connection.pragma("page_size"),
    }
    print(json.dumps(line))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
