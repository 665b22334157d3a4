"""The tutorial works as it is typed: its files are saved, and its commands run, in order."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import ROOT, blocks_of, check_output, commands_of


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=os.environ | {"PATH": path, "COLUMNS": "200"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def test_the_tutorial(tmp_path):
    for words, _, text in blocks_of(ROOT / "docs/tutorial.md"):
        if words[0] == "python":
            with (tmp_path / words[1].removeprefix("file=")).open("a") as file:
                file.write(text)
        elif words == ["console", "run"]:
            for command, shown in commands_of(text):
                status, output = shell(command, tmp_path)
                if shown == ["Killed"]:
                    assert status in (-signal.SIGKILL, 128 + signal.SIGKILL), output
                else:
                    assert status == 0, output
                    check_output(command, shown, output)

    # Its last paragraph: the test catches a charge that is wrongly marked safe.
    code = (tmp_path / "shop.py").read_text().partition("@charge.reconcile")[0]
    (tmp_path / "shop.py").write_text(code.replace("@shop.tool ", '@shop.tool(replay="safe") '))
    status, output = shell("pytest -q", tmp_path)
    assert status == 1 and "after `charge` began, before its result was stored" in output


def test_output_that_is_shown_and_not_printed_is_reported():
    check_output("ls", ["a…", "c"], "ab\nb\nc")
    with pytest.raises(AssertionError, match="didn't print 'a…'"):
        check_output("ls", ["c", "a…"], "ab\nb\nc")
