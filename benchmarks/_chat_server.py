"""A model for `streamed`, which speaks Chat Completions on loopback and does no thinking.

It prints its port. Each reply is a few sentences and a call of `order`, a token to an event and an
event to a write, until the request has one of the numbers of results that are its arguments.
"""

import json
import sys
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SPEECH = (
    "The last order went through, and the warehouse has confirmed all of its lines. "
    "That leaves the next customer on the list, who asked for the same three things as last month. "
    "I will place that order now."
)
ORDER = {
    "customer": {"name": "A customer", "city": "Lisbon", "express": False},
    "lines": [{"sku": f"SKU-{n}", "count": n, "price": n + 0.5} for n in (1, 2, 3)],
}
_ARGUMENTS = json.dumps({"order": ORDER})
_TOKEN_CHARS = 5


def _tokens(text: str) -> list[str]:
    return [text[at : at + _TOKEN_CHARS] for at in range(0, len(text), _TOKEN_CHARS)]


def _event(**fields: object) -> bytes:
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1}
    head |= {"model": "gpt-4.1-2025-04-14", "service_tier": "default"}
    return _chunk(json.dumps(head | fields))


def _chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def _delta(finish_reason: str | None = None, **delta: object) -> bytes:
    return _event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


_SAID = [_delta(role="assistant"), *(_delta(content=token) for token in _tokens(SPEECH))]
_CALLED = [
    _delta(tool_calls=[{"index": 0, "function": {"arguments": token}}])
    for token in _tokens(_ARGUMENTS)
]


def _reply(results: int, input_tokens: int, *, last: bool) -> Iterator[bytes]:
    yield from _SAID
    if not last:
        call = {"index": 0, "id": f"call_{results}", "type": "function"}
        yield _delta(tool_calls=[call | {"function": {"name": "order", "arguments": ""}}])
        yield from _CALLED
    yield _delta("stop" if last else "tool_calls")
    usage = {"prompt_tokens": input_tokens, "completion_tokens": 90}
    yield _event(choices=[], usage=usage | {"total_tokens": sum(usage.values())})
    yield _chunk("[DONE]") + b"0\r\n\r\n"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        results = body.count(b'"tool_call_id"')
        self.send_response_only(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in _reply(results, len(body) // 4, last=str(results) in sys.argv[1:]):
            self.wfile.write(chunk)


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
