"""A network between a client and the test's server, which can lose a reply, stall or be cut."""

import select
import socket
import threading
from contextlib import suppress

SOCKET = ".s.PGSQL.5432"


class Relay:
    """Runs for the length of a `with`."""

    def __init__(self, server):
        self.server = server
        self.folder = server.folder / "relay"
        self.is_cut = False
        self.lose_reply_to = None
        """Bytes of a request. The server gets it and answers, and then the connection breaks."""
        self.requests = 0
        self.requests_max = float("inf")
        """It is cut once it has passed on this many."""
        self.stalls_on = None
        """Bytes of a request. A connection that carries it stays open, and passes nothing more."""
        self.has_stalled = False
        self.before_reply = lambda: None
        """It is called, on the relay's thread, before any of the server's bytes are passed on."""
        self._stopped = False

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.folder / SOCKET))
        self._listener.listen()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stopped = True
        self._thread.join()
        self._listener.close()
        (self.folder / SOCKET).unlink()

    def through(self, url):
        """The same URL, by way of this relay."""
        return url.replace(self.server.url(""), self.server.url("", self.folder))

    def _run(self):
        peers, clients, doomed, stalled = {}, set(), set(), set()

        def hang_up(end):
            other = peers.pop(end)
            del peers[other]
            end.close()
            other.close()

        while not self._stopped:
            for end in select.select([self._listener, *peers], [], [], 0.02)[0]:
                if end is self._listener:
                    client, upstream = end.accept()[0], socket.socket(socket.AF_UNIX)
                    upstream.connect(str(self.server.folder / SOCKET))
                    peers |= {client: upstream, upstream: client}
                    clients.add(client)
                elif end in peers:
                    with suppress(OSError):
                        data = end.recv(2**16)
                        if data and (end in stalled or (self.stalls_on and self.stalls_on in data)):
                            stalled.add(end)
                            self.has_stalled = True
                            continue
                        cut = self.is_cut or self.requests >= self.requests_max
                        if data and not cut and end not in doomed:
                            self.requests += end in clients
                            if end in clients and self.lose_reply_to and self.lose_reply_to in data:
                                self.lose_reply_to = None
                                doomed.add(peers[end])
                            if end not in clients:
                                self.before_reply()
                            peers[end].sendall(data)
                            continue
                    hang_up(end)
        while peers:
            hang_up(next(iter(peers)))
