"""Servers of 2025 with no SDK, whose replies a test writes. As a program it serves on stdio."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "scripted", "version": "1"},
}
TOOLS = [
    {"name": name, "inputSchema": {"type": "object"}}
    | ({"outputSchema": {"type": "object", "properties": fields}} if fields else {})
    for name, fields in {
        "say": None,
        "safely": None,
        "typed": {"n": {}},
        "wrapped": {"result": {}},
    }.items()
]


def reply_to(request):
    """A call's argument `result` is its result. `raw` is all its reply, with ID for its id."""
    arguments = request.get("params", {}).get("arguments", {})
    if "raw" in arguments:
        return arguments["raw"].replace("ID", str(request["id"])).encode("latin-1")
    result = {
        "initialize": HELLO,
        "tools/list": {"tools": TOOLS},
        "tools/call": arguments.get("result", {"content": [{"type": "text", "text": "fine"}]}),
    }.get(request["method"])
    body = {"error": {"code": -32601, "message": "no"}} if result is None else {"result": result}
    return json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **body}).encode() + b"\n"


@contextmanager
def on_http(override=lambda request, headers: None):
    """Its URL, and the methods that it is sent. `override` can give (status, body, headers)."""
    methods = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def respond(self, status, body=b"", headers=()):
            self.send_response(status)
            for name, value in ({"content-type": "application/json"} | dict(headers)).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def do_GET(self):
            self.respond(405)

        do_DELETE = do_GET

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            methods.append(request["method"])
            if "id" not in request:
                return self.respond(202)
            session = {"mcp-session-id": str(methods.count("initialize"))}
            self.respond(*override(request, self.headers) or (200, reply_to(request), session))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/mcp", methods
        finally:
            server.shutdown()


if __name__ == "__main__":
    # Like many, it answers notifications too. It passes on answers to its own questions.
    for request in map(json.loads, sys.stdin):
        if "method" not in request:
            text = json.dumps(request.get("result") or request["error"])
            request = {"id": request["id"], "method": "tools/call", "params": {"arguments": {}}}
            request["params"]["arguments"]["result"] = {"content": text}
        sys.stdout.buffer.write(reply_to(request))
        sys.stdout.buffer.flush()
