"""A server that is busy when its host is killed doesn't go on beside the next host."""

import subprocess
import sys

import psutil

SERVER = """
import json, os, signal, sys, time
replies = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                   "serverInfo": {"name": "bank", "version": "1"}},
    "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
}
for request in (each for each in map(json.loads, sys.stdin) if "id" in each):
    if request["method"] == "tools/call":
        open("pid", "w").write(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)
    result = replies.get(request["method"])
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
HOST = """
import sys
from harness import blocking
from harness_ext.mcp import McpServer
bank = McpServer("bank", command=[sys.executable, "server.py"])
with blocking.open_harness("j.db", bank) as h:
    print(h.start(bank.call("pay"), id="p").outcome().code, h.recovery.processes_stopped)
"""


def test_it_is_stopped_at_the_next_open(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    host = [sys.executable, "-c", HOST]
    assert subprocess.run(host, cwd=tmp_path, stderr=subprocess.DEVNULL).returncode == -9
    server = psutil.Process(int((tmp_path / "pid").read_text()))
    assert subprocess.check_output(host, cwd=tmp_path, text=True) == "interrupted 1\n"
    assert not server.is_running() or server.status() == psutil.STATUS_ZOMBIE
