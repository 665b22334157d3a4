"""Ways to look for what should be gone."""

import subprocess

from harness.journal import open_reader


def traces(location, text):
    """The files of a journal that hold some text or, on a server, the rows."""
    if isinstance(location, str):
        with open_reader(location) as reader:
            rows = [*reader.records(), *reader.events(0, 10**6), *reader.signals(pending=False)]
            rows += [bytes(record.input) for record in reader.records()]
            return [row for row in rows + reader.pending_commands() if text in repr(row)]
    # Another process reads them, since closing a file here would drop SQLite's locks on it.
    files = [file for file in location.parent.glob(location.name + "*") if file.is_file()]
    return subprocess.run(["grep", "-lF", text, *files], capture_output=True).stdout.split()


def ids(h):
    return sorted(record.id for record in h.list(limit=100_000))
