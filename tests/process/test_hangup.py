"""The terminal of `harness run` closes while a command runs."""

import os
import pty
import signal
import subprocess
import sys
import time

from harness.journal import open_reader
from tests.process.host import running

JOB = """
from harness import Context, Extension
from harness_ext.process import processes, stream_process
app = Extension("job")

@app.tool
async def build(ctx: Context) -> None:
    script = "echo $$ > p; mv p pid; until [ -e go ]; do sleep 0.01; done"
    await stream_process(ctx, ["sh", "-c", script])
    print("built", flush=True)
"""


def hang_up(folder, grace):
    (folder / "job.py").write_text(JOB)
    window, terminal = pty.openpty()
    host = subprocess.Popen(
        [sys.executable, "-m", "harness", "run", "j.db", "job.py:build", "--id=b", "-q", grace],
        cwd=folder,
        stderr=terminal,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    os.close(terminal)
    while not (folder / "pid").exists():
        assert host.poll() is None
        time.sleep(0.01)
    os.close(window)
    host.send_signal(signal.SIGHUP)
    return host


def test_a_command_that_outlasts_the_grace_is_stopped(tmp_path):
    assert hang_up(tmp_path, "--grace=0").wait() == 128 + signal.SIGHUP
    assert not running((tmp_path / "pid").read_text())


def test_work_drains_through_repeated_hang_ups_and_can_still_print(tmp_path):
    host = hang_up(tmp_path, "--grace=1h")
    for _ in range(3):
        time.sleep(0.03)
        host.send_signal(signal.SIGHUP)
    (tmp_path / "go").touch()
    assert host.wait() == 0
    with open_reader(tmp_path / "j.db") as journal:
        assert journal.record("b").status == "completed"
