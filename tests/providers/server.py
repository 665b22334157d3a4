"""A provider on loopback, which follows a script and refuses what a real one would."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from harness.agent import Text


class Say:
    """A streamed reply. After `keep` events come those of `extra`, and then it does `then`."""

    def __init__(self, *parts, stop="end", keep=None, extra=(), then="end"):
        self.parts = [Text(part) if isinstance(part, str) else part for part in parts]
        self.stop, self.keep, self.extra, self.then = stop, keep, list(extra), then


class Refuse(NamedTuple):
    """An answer that is no stream. `error` is an error object, or the whole body as text."""

    status: int
    error: dict | str = {"type": "some_error", "message": "no"}
    headers: dict = {}


class Raw(NamedTuple):
    """A successful answer, byte for byte."""

    data: str | bytes
    media: str = "text/event-stream"


class Provider(ThreadingHTTPServer):
    def __init__(self, dialect):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.dialect, self.url = dialect, f"http://127.0.0.1:{self.server_port}"
        self.script, self.bodies, self.headers, self.flaws = [], [], [], []
        self.clients, self.paths = [], []
        self.keeps_alive = False
        self.hung_up = threading.Event()

    def model(self, *script, **options):
        """An adapter that talks to this server, which will answer with `script`."""
        self.script += script
        return self.dialect.model(self.url, **options)


@contextmanager
def serving(dialect):
    with Provider(dialect) as provider:
        thread = threading.Thread(target=provider.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield provider
        finally:
            provider.shutdown()
            thread.join()
    assert not provider.flaws


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        """Stay quiet."""

    def do_POST(self):
        provider = self.server
        self.close_connection = not provider.keeps_alive
        provider.clients.append(self.client_address)
        provider.paths.append(self.path)
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        provider.bodies.append(body)
        provider.headers.append(str(self.headers))
        try:
            assert self.path.partition("?")[0] == provider.dialect.path
            provider.dialect.check(body)
            # A rule stays in the script, and says what to do with each request.
            step = (
                provider.script[0](body) if callable(provider.script[0]) else provider.script.pop(0)
            )
            if isinstance(step, Say):
                events = provider.dialect.events(body, step.parts, step.stop)
        except Exception as flaw:
            provider.flaws.append((flaw, body))
            step = Refuse(400, {"type": "invalid_request_error", "message": repr(flaw)})
        with suppress(ConnectionError):
            if isinstance(step, Say):
                self._stream(events[: step.keep] + step.extra, step.then)
            elif isinstance(step, Raw):
                data = step.data.encode() if isinstance(step.data, str) else step.data
                self._head(200, {"content-type": step.media, "content-length": len(data)})
                self.wfile.write(data)
            elif step is None:
                self.close_connection = True
            else:
                self._refuse(step)
        if isinstance(step, Say) and step.then == "hang":
            provider.hung_up.set()

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("connection", "close")
        self.end_headers()

    def _refuse(self, step):
        plain = isinstance(step.error, str)
        data = (step.error if plain else json.dumps({"error": step.error})).encode()
        media = "text/html" if plain else "application/json"
        self._head(step.status, {"content-type": media, "content-length": len(data)} | step.headers)
        self.wfile.write(data)

    def _stream(self, events, then):
        self._head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in events:
            name = event.get("type") if isinstance(event, dict) else event != "[DONE]" and "odd"
            text = event if isinstance(event, str) else json.dumps(event)
            data = ((f"event: {name}\n" if name else "") + f"data: {text}\n\n").encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if then == "end":
            self.wfile.write(b"0\r\n\r\n")
        elif then == "hang":
            self.rfile.read(1)
