"""A network between a client and the test's server, which can lose a reply, stall or be cut."""

import select
import socket
import threading
from contextlib import suppress

SOCKET = ".s.PGSQL.5432"


class Relay:
    """Runs for the length of a `with`. With `tcp`, both its ends are loopback ports."""

    def __init__(self, server, *, tcp=False):
        self.server, self._tcp = server, tcp
        self.folder = server.folder / "relay"
        self.is_cut = False
        self.is_silent = False
        """Nothing passes, and all that was sent meanwhile arrives when this is over."""
        self.clogs_on = None
        """Bytes of a request. The server gets it, and its answer is never read."""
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
        self._peers, self._unread = {}, set()

    def __enter__(self):
        if self._tcp:
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.port = self._listener.getsockname()[1]
        else:
            self.folder.mkdir(exist_ok=True)
            self._listener = socket.create_server(str(self.folder / SOCKET), family=socket.AF_UNIX)
        self._thread = threading.Thread(target=self._run)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stopped = True
        self._thread.join()
        self._listener.close()
        if not self._tcp:
            (self.folder / SOCKET).unlink()

    def through(self, url):
        """The same URL, by way of this relay."""
        return url.replace(self.server.url(""), self.server.url("", self.folder))

    def forget_connections(self):
        """As a NAT may: the open ones pass nothing more, not even a hang-up. New ones work."""
        self._unread.update(self._peers.copy())

    def _accept(self):
        client = self._listener.accept()[0]
        upstream = socket.socket(client.family)
        try:
            if self._tcp:
                upstream.connect(("127.0.0.1", self.server.port))
                for end in (client, upstream):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            else:
                upstream.connect(str(self.server.folder / SOCKET))
        except OSError:  # The server is down.
            client.close()
            upstream.close()
        else:
            self._peers |= {client: upstream, upstream: client}
        return client

    def _run(self):
        peers, clients, doomed, stalled = self._peers, set(), set(), set()

        def hang_up(end):
            other = peers.pop(end)
            del peers[other]
            end.close()
            other.close()

        while not self._stopped:
            ends = [self._listener, *(end for end in peers if end not in self._unread)]
            for end in select.select([] if self.is_silent else ends, [], [], 0.02)[0]:
                if end is self._listener:
                    clients.add(self._accept())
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
                            if end in clients and self.clogs_on and self.clogs_on in data:
                                self._unread.update((end, peers[end]))
                                self.has_stalled = True
                            if end not in clients:
                                self.before_reply()
                            peers[end].sendall(data)
                            continue
                    hang_up(end)
        while peers:
            hang_up(next(iter(peers)))
