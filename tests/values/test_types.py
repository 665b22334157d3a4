"""Argument and result types flow through `call` and `start`."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_mypy_strict_infers_results_and_rejects_wrong_arguments():
    command = [sys.executable, "-m", "mypy", "--strict", HERE / "typed_app.py"]
    checked = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
