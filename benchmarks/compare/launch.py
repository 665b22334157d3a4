"""Installing the peers, and running one driver once."""

import functools
import json
import shutil
import subprocess
import sys
from collections.abc import Iterable
from os import environ, pathsep
from pathlib import Path

from benchmarks.measure import HERE, Figures, scratch

PEERS = {"restate": "Restate", "dbos": "DBOS", "langgraph": "LangGraph", "pi-durable": "pi-durable"}
SOURCES = HERE / "peers"
INSTALLED = HERE / ".peers"
_PYTHON = INSTALLED / "venv/bin/python"
_NODE_MIN = (22, 19)
_ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]


@functools.cache
def node() -> Path:
    """A Node that is new enough: the one on PATH, or else one from conda-forge."""
    if found := shutil.which("node"):
        version = subprocess.check_output([found, "-p", "process.versions.node"], text=True)
        if tuple(map(int, version.split(".")[:2])) >= _NODE_MIN:
            return Path(found)
    own = INSTALLED / "node/bin/node"
    if not own.exists():
        if not shutil.which("micromamba"):
            sys.exit(
                "pi-durable and Restate need Node 22.19 or later: put that or micromamba on PATH, "
                "or leave them out with --peers dbos langgraph"
            )
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", INSTALLED / "node"]
        subprocess.run([*create, "--channel", "conda-forge", "nodejs>=22.19,<23"], check=True)
    return own


def install(peers: Iterable[str]) -> None:
    """Install what these peers need, unless it is there at the pinned versions."""
    peers = set(peers)
    INSTALLED.mkdir(exist_ok=True)
    if "restate" in peers and subprocess.run([*_ALONE, "true"]).returncode:
        sys.exit(
            "Restate is run in namespaces, which this user can't make: leave it out of --peers"
        )
    if peers & {"pi-durable", "restate"}:
        # Node looks for packages beside the script.
        shutil.copy(SOURCES / "pi_durable.mjs", INSTALLED)
        # The install script of Restate's package reports to a third party.
        npm = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"]
        _install_once("package.json", npm, node().parent)
        for server in INSTALLED.glob("node_modules/@restatedev/restate-server-*/bin/*"):
            server.chmod(0o755)
    if peers - {"pi-durable"}:
        if not _PYTHON.exists():
            subprocess.run([sys.executable, "-m", "venv", INSTALLED / "venv"], check=True)
        pip = ["python", "-m", "pip", "install", "--quiet", "--requirement", "requirements.txt"]
        _install_once("requirements.txt", pip, _PYTHON.parent)


def _install_once(pins: str, command: list[str], programs: Path) -> None:
    wanted, stamp = (SOURCES / pins).read_bytes(), INSTALLED / f"{pins}.installed"
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Installing {pins} in {INSTALLED}", file=sys.stderr)
        (INSTALLED / pins).write_bytes(wanted)
        path = f"{programs}{pathsep}{environ['PATH']}"
        subprocess.run(command, cwd=INSTALLED, env={**environ, "PATH": path}, check=True)
        stamp.write_bytes(wanted)


def run(driver: str, workload: str, n: int, sync: str) -> Figures:
    """One run in a new process, on a new journal."""
    with scratch() as folder:
        done = subprocess.run(
            _command(driver, workload, str(n), sync, str(folder)),
            cwd=HERE.parent,
            # The drivers check their results with `assert`, and are timed with bytecode cached.
            env={**environ, "PYTHONOPTIMIZE": "", "PYTHONDONTWRITEBYTECODE": ""},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"{driver} failed on {workload} {n} {sync}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def _command(driver: str, workload: str, *job: str) -> list[str | Path]:
    def ours(module: str, *arguments: str) -> list[str | Path]:
        return [sys.executable, "-m", f"benchmarks.drivers.{module}", *arguments]

    match driver:
        case "harness":
            return ours("orders" if workload.startswith("orders") else "ours", workload, *job)
        case "connect" | "connect_async":
            return ours("orders", workload, *job, driver)
        case "asyncio":
            return ours("ours", workload, *job, "aio")
        case "default tools":
            return ours("ours", f"{workload}-default", *job, "aio")
        case "sqlite":
            return ours("bare_sqlite", workload, *job)
        case "pi-durable":
            return [node(), INSTALLED / "pi_durable.mjs", workload, *job]
    peer = [_PYTHON, "-m", f"benchmarks.peers.{driver}_peer", workload, *job]
    return [*_ALONE, *peer] if driver == "restate" else peer
