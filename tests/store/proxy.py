"""A TCP relay on loopback that cuts its connections."""

import contextlib
import random
import socket
import threading


class Proxy:
    """Cuts a connection with probability `cut_rate` at each piece that it relays."""

    def __init__(self, target_port, cut_rate=0.0, seed=0):
        self.cut_rate = cut_rate
        self.cuts = 0
        self.swallow_next_reply = False
        self._target_port = target_port
        self._random = random.Random(seed)
        self._sockets = set()
        self._closed = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut_all()

    def cut_all(self):
        self._cut(*self._sockets)

    def _cut(self, *ends):
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.socket() as server, contextlib.suppress(OSError):
            server.connect(("127.0.0.1", self._target_port))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {client, server}
            if self._closed:  # it was accepted just before the proxy closed, and missed the cut
                self._cut(client, server)
            replies = threading.Thread(target=self._relay, args=[server, client, True], daemon=True)
            replies.start()
            self._relay(client, server, False)
            replies.join()
            self._sockets -= {client, server}

    def _relay(self, source, sink, is_reply):
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 16):
                if is_reply and self.swallow_next_reply:
                    self.swallow_next_reply = False
                    self.cuts += 1
                    break
                if self._random.random() < self.cut_rate:
                    self.cuts += 1
                    sink.sendall(piece[: self._random.choice([0, len(piece) // 2, len(piece)])])
                    break
                sink.sendall(piece)
        self._cut(source, sink)
