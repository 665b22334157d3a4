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

PEERS = {"pi-durable": "pi-durable", "dbos": "DBOS", "langgraph": "LangGraph"}
SOURCES = HERE / "peers"
INSTALLED = HERE / ".peers"
_PYTHON = INSTALLED / "venv/bin/python"
_NODE_MIN = (22, 19)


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
                "pi-durable needs Node 22.19 or later: put that or micromamba on PATH, or leave "
                "it out with --peers dbos langgraph"
            )
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", INSTALLED / "node"]
        subprocess.run([*create, "--channel", "conda-forge", "nodejs>=22.19,<23"], check=True)
    return own


def install(peers: Iterable[str]) -> None:
    """Install what these peers need, unless it is there at the pinned versions."""
    peers = set(peers)
    INSTALLED.mkdir(exist_ok=True)
    if "pi-durable" in peers:
        # Node looks for packages beside the script.
        shutil.copy(SOURCES / "pi_durable.mjs", INSTALLED)
        _install_once("package.json", ["npm", "install", "--no-audit", "--no-fund"], node().parent)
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


def run(driver: str, workload: str, n: int, sync: str, timeout: float | None = None) -> Figures:
    """One run in a new process, on a new journal. Raises `subprocess.TimeoutExpired`."""
    ours = [sys.executable, "-m", "benchmarks.drivers.ours"]
    with scratch() as folder:
        job = [workload, str(n), sync, str(folder)]
        match driver:
            case "harness":
                command = [*ours, *job]
            case "aio" | "blocking":
                command = [*ours, *job, driver]
            case "sqlite":
                command = [sys.executable, "-m", "benchmarks.drivers.bare_sqlite", *job]
            case "pi-durable":
                command = [str(node()), str(INSTALLED / "pi_durable.mjs"), *job]
            case _:
                command = [str(_PYTHON), str(SOURCES / f"{driver}_peer.py"), *job]
        done = subprocess.run(
            command,
            cwd=HERE.parent,
            # The drivers check their results with `assert`, and are timed with bytecode cached.
            env={**environ, "PYTHONOPTIMIZE": "", "PYTHONDONTWRITEBYTECODE": ""},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    if done.returncode:
        sys.exit(f"{driver} failed on {workload} {n} {sync}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
