"""A real PostgreSQL server in a temporary folder, reached only through a socket there."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psycopg

PASSWORD = "hunter2-s3cret"


def find_programs() -> Path | None:
    """The folder with `initdb` and `postgres`, if PostgreSQL is installed."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    return Path(found).resolve().parent if found else None


class Server:
    """Runs for the length of a `with`. Without `durable`, it never waits for the disk."""

    def __init__(self, *, durable: bool = False) -> None:
        programs = find_programs()
        if programs is None:
            raise SystemExit("PostgreSQL isn't installed: install it, and put initdb on the PATH")
        self.programs = programs
        self.durable = durable

    def __enter__(self) -> "Server":
        # A socket's path must be short, and PostgreSQL refuses to run as root.
        parent = "/var/tmp" if self.durable else "/tmp"  # /tmp is often in memory.
        self.folder = Path(tempfile.mkdtemp(prefix="harness-pg-", dir=parent))
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)
        initdb = self._spawn("initdb", "-U", "harness", "-E", "UTF8", "--no-locale", "--no-sync")
        if initdb.wait():
            raise RuntimeError((self.folder / "log").read_text())
        (self.folder / "data/pg_hba.conf").write_text(
            "local all harness trust\nlocal all all scram-sha-256\n"
        )
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("a") as log:
            command = [str(self.programs / program), "-D", "data", *arguments]
            return subprocess.Popen(
                command, cwd=self.folder, user=self._user, stdout=log, stderr=log
            )

    def start(self) -> None:
        """Start it, and wait until it takes connections."""
        fsync = [] if self.durable else ["-F"]
        self._process = self._spawn("postgres", "-k", str(self.folder), "-h", "", *fsync)
        while self._process.poll() is None:
            with suppress(psycopg.OperationalError):
                psycopg.connect(self.url("postgres")).close()
                return
            time.sleep(0.02)
        raise RuntimeError((self.folder / "log").read_text())

    def stop(self) -> None:
        """Stop it as a crash would: with no checkpoint, and in the middle of any transaction."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def url(self, database: str, folder: Path | None = None) -> str:
        """A database's URL, with a password that no output may show."""
        return f"postgresql://harness:{PASSWORD}@{quote(str(folder or self.folder), '')}/{database}"

    def create_database(self, options: str = "") -> str:
        """Make an empty database, and give its URL."""
        name = f"db_{uuid.uuid4().hex[:12]}"
        execute(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)


def execute(url: str, sql: str, parameters: tuple[object, ...] | None = None) -> list[tuple]:
    """Run a statement on a connection of its own."""
    with psycopg.connect(url.partition("?")[0], autocommit=True) as connection:
        cursor = connection.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else []
