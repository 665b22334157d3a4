"""Argument and result types flow through `call` and `start`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "checker", [("mypy", "--strict"), ("pyright", "--pythonpath", sys.executable)]
)
def test_results_are_inferred_and_wrong_arguments_rejected(checker):
    command = [sys.executable, "-m", *checker, HERE / "typed_app.py"]
    offline = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    checked = subprocess.run(
        command, cwd=HERE.parents[1], env=offline, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
