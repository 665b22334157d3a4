"""Runs the examples as real processes, which tests kill."""

import os
import subprocess
import sys
import time

import pytest

from tests.docs.pages import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def launch(tmp_path):
    """Start `python ARGUMENTS` in the test's folder. Whatever is left is killed afterwards."""
    processes = []

    def launch(*arguments, **options):
        words = [EXAMPLES / each if str(each).endswith(".py") else str(each) for each in arguments]
        env = {**os.environ, "PYTHONPATH": str(EXAMPLES), "MODEL": ""}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(
            subprocess.Popen([sys.executable, *words], cwd=tmp_path, env=env, **pipes, **options)
        )
        return processes[-1]

    yield launch
    for process in processes:
        with process:
            process.kill()


def kill(process):
    process.kill()
    process.wait()


def until(query, errors=()):
    """Poll for the first true value."""
    give_up = time.monotonic() + 60
    while True:
        try:
            if found := query():
                return found
        except errors:
            pass
        assert time.monotonic() < give_up, "it never came about"
        time.sleep(0.01)
