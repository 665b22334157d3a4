"""A real PostgreSQL server in a temporary folder, reached through a socket there or on loopback."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psycopg

PASSWORD = "hunter2-s3cret"


def find_programs() -> Path | None:
    """The folder with `initdb` and `postgres`, if PostgreSQL is installed."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    return Path(found).resolve().parent if found else None


def find_pooler() -> str | None:
    """PgBouncer, if it is installed."""
    return shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")


def free_port() -> int:
    """A loopback port that nothing is listening on."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


class Server:
    """Runs for the length of a `with`. Without `durable`, it never waits for the disk.

    With `tls`, it also has a loopback `port` that only takes TLS. With `standby_of`, it follows
    that server.
    """

    def __init__(
        self, *, durable: bool = False, tls: bool = False, standby_of: "Server | None" = None
    ) -> None:
        programs = find_programs()
        if programs is None:
            raise SystemExit("PostgreSQL isn't installed: install it, and put initdb on the PATH")
        self.programs = programs
        self.durable = durable
        self.port = free_port() if tls else 5432
        self._tls, self._primary = tls, standby_of

    def __enter__(self) -> "Server":
        # A socket's path must be short, and PostgreSQL refuses to run as root.
        parent = "/var/tmp" if self.durable else "/tmp"  # /tmp is often in memory.
        self.folder = Path(tempfile.mkdtemp(prefix="harness-pg-", dir=parent))
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)
        if self._primary:
            source = "-d", self._primary.url("postgres")
            self._do("pg_basebackup", *source, "--write-recovery-conf", "-c", "fast", "--no-sync")
        else:
            self._do("initdb", "-U", "harness", "-E", "UTF8", "--no-locale", "--no-sync")
        (self.folder / "data/pg_hba.conf").write_text(
            "local all,replication harness trust\nlocal all all scram-sha-256\n"
            "hostssl all harness 127.0.0.1/32 trust\n"
        )
        if self._tls:
            self._make_certificate()
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def _do(self, program: str, *arguments: str) -> None:
        if self._spawn(program, *arguments).wait():
            raise RuntimeError((self.folder / "log").read_text())

    def _make_certificate(self) -> None:
        command = (
            "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=db"
            " -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt"
        )
        data = self.folder / "data"
        subprocess.run(command.split(), cwd=data, user=self._user, check=True, capture_output=True)

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("a") as log:
            command = [str(self.programs / program), "-D", "data", *arguments]
            return subprocess.Popen(
                command, cwd=self.folder, user=self._user, stdout=log, stderr=log
            )

    def start(self) -> None:
        """Start it, and wait until it takes connections."""
        options = ["-k", str(self.folder), "-p", str(self.port)]
        options += ["-h", "127.0.0.1", "-l"] if self._tls else ["-h", ""]
        self._process = self._spawn("postgres", *options, *([] if self.durable else ["-F"]))
        while self._process.poll() is None:
            with suppress(psycopg.OperationalError):
                psycopg.connect(self.url("postgres")).close()
                return
            time.sleep(0.02)
        raise RuntimeError((self.folder / "log").read_text())

    @property
    def pid(self) -> int:
        """That of its first process, whose children the others are."""
        return self._process.pid

    def stop(self) -> None:
        """Stop it as a crash would: with no checkpoint, and in the middle of any transaction."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def url(self, database: str, folder: Path | None = None) -> str:
        """A database's URL, with a password that no output may show."""
        host = quote(str(folder or self.folder), "") + (f":{self.port}" if self._tls else "")
        return f"postgresql://harness:{PASSWORD}@{host}/{database}"

    def create_database(self, options: str = "") -> str:
        """Make an empty database, and give its URL."""
        name = f"db_{uuid.uuid4().hex[:12]}"
        execute(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)


@contextmanager
def replicated(*, durable: bool = False) -> Iterator[tuple[Server, Server]]:
    """A primary and its synchronous standby, with TLS. `root.crt` by the first trusts both."""
    with (
        Server(durable=durable, tls=True) as first,
        Server(durable=durable, tls=True, standby_of=first) as second,
    ):
        roots = [(each.folder / "data/server.crt").read_text() for each in (first, second)]
        (first.folder / "root.crt").write_text("".join(roots))
        for server, setting in [
            (first, "synchronous_standby_names = '*'"),
            (second, "wal_retrieve_retry_interval = 100"),
        ]:
            execute(server.url("postgres"), f"ALTER SYSTEM SET {setting}")
            execute(server.url("postgres"), "SELECT pg_reload_conf()")
        in_step = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        while not execute(first.url("postgres"), in_step):
            time.sleep(0.02)
        yield first, second


class Pooler:
    """PgBouncer in transaction mode, at a loopback `port` without TLS."""

    def __init__(self, server: Server) -> None:
        self._server, self.port = server, free_port()

    def __enter__(self) -> "Pooler":
        server, user = self._server, "nobody" if os.geteuid() == 0 else None
        self.folder = Path(tempfile.mkdtemp(dir=server.folder))
        if user:
            shutil.chown(self.folder, user)
        (self.folder / "pooler.ini").write_text(
            f"[databases]\n* = host={server.folder} port={server.port} user=harness\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\nserver_login_retry = 1\n"
        )
        command = [find_pooler() or "pgbouncer", "-q", "pooler.ini"]
        self._process = subprocess.Popen(command, cwd=self.folder, user=user)
        while self._process.poll() is None:
            with suppress(psycopg.OperationalError):
                execute(self.url("postgres"), "SELECT 1")
                return self
            time.sleep(0.02)
        raise RuntimeError("PgBouncer didn't start")

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.wait()

    def url(self, database: str) -> str:
        """A database's URL."""
        return f"postgresql://harness:{PASSWORD}@127.0.0.1:{self.port}/{database}"


def execute(url: str, sql: str, parameters: tuple[object, ...] | None = None) -> list[tuple]:
    """Run a statement on a connection of its own."""
    with psycopg.connect(url.partition("?")[0], autocommit=True) as connection:
        cursor = connection.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else []
