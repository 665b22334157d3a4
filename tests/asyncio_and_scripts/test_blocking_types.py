"""A script's harness is typed, and offers all that `Harness` does."""

import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Harness, blocking, open_harness

HERE = Path(__file__).parent
CHECKERS = {"mypy": ["--strict"], "pyright": ["--pythonpath", sys.executable]}


@pytest.mark.parametrize("checker", CHECKERS)
def test_results_are_inferred_and_mistakes_rejected(checker):
    checked = subprocess.run(
        [sys.executable, "-m", checker, *CHECKERS[checker], *sorted(HERE.glob("typed_*.py"))],
        cwd=HERE.parents[1],
        env=os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},  # Or it looks for a new version.
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


async def test_each_member_of_harness_is_declared_for_type_checkers(tmp_path):
    declared = set()
    for node in ast.walk(ast.parse(inspect.getsource(blocking.BlockingHarness))):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name(form), [ast.Attribute(_, method)])):
                assert method == name
                assert form != "_same" or not inspect.iscoroutinefunction(getattr(Harness, name))
                declared.add(name)
            case ast.AnnAssign(ast.Name(name)) | ast.FunctionDef(name):
                declared.add(name)
    async with open_harness(tmp_path / "j.db") as h:
        members = {name for name in dir(h) if not name.startswith("_")}
    assert members - declared == set(), "add a line for each to `BlockingHarness`"
