"""Requests to an etcd cluster, sent to whichever member answers."""

import contextlib
import http.client
import json
import socket
import ssl
import time
from functools import partial
from typing import Any, cast

from shoal._lifecycle import forks
from shoal._net import addresses, names, sockets
from shoal._store import errors, process

Json = dict[str, Any]

_FIRST_TRY_S = 1.0  # a request that a dead leader swallowed gets no answer; each new try waits longer
_LONGEST_TRY_S = 10.0
_HEADERS = {"Content-Type": "application/json", "Grpc-Metadata-Hasleader": "true"}
_NOT_FOUND = 5
_TRANSIENT = {1, 2, 4, 10, 13, 14}  # gRPC's cancelled, unknown, deadline, aborted, internal and unavailable


class LeaseGone(errors.StoreError):
    pass


class ReplyTooLarge(errors.StoreError):
    """The gateway of some versions passes no reply over 4 MiB."""


class Cluster:
    """`tls` may name the files `cacert`, `cert` and `key`; with none of them the connection is plain."""

    def __init__(self, members: list[tuple[str, int]], tls: dict[str, str]) -> None:
        self.members = members
        self.current = 0
        self.name = ",".join(addresses.endpoint(*member) for member in members)
        self._context = _tls_context(tls)
        self._idle: list[tuple[int, http.client.HTTPConnection]] = []
        self.closed = False
        process.in_child(self._after_fork)

    def request(self, path: str, body: Json, timeout_s: float) -> Json:
        """Tries the members in turn, so the request must be safe to repeat."""
        deadline = time.monotonic() + max(timeout_s, _FIRST_TRY_S)
        payload = json.dumps(body).encode()
        try_s = _FIRST_TRY_S
        failures: dict[int, str] = {}
        while not self.closed:
            member, started = self.current, time.monotonic()
            try:
                return self._send(member, path, payload, max(min(try_s, deadline - started), 0.1))
            except (OSError, http.client.HTTPException) as error:
                if isinstance(error, OSError):
                    process.raise_if_from_signal_handler(error)
                failures[member] = getattr(error, "strerror", None) or str(error) or type(error).__name__
                if isinstance(error, TimeoutError):
                    try_s = min(try_s * 1.5, _LONGEST_TRY_S)
            if self.current == member:
                self.current = (member + 1) % len(self.members)
            if time.monotonic() >= deadline:
                reasons = "".join(f"\n  {addresses.endpoint(*self.members[m])}: {why}" for m, why in failures.items())
                raise errors.ConnectTimeout(
                    f"Timeout after {timeout_s:g} s: no member of etcd served this call.{reasons}\n"
                    "Check the addresses, and that most members run. "
                    "A change may or may not have been applied."
                )
            if len(failures) == len(self.members):
                time.sleep(0.05)
        raise errors.closed(f"etcd://{self.name}")

    def connect(self, member: int, timeout_s: float) -> socket.socket:
        host, port = self.members[member]
        candidates = names.resolve(host, timeout_s)
        for address in candidates:
            connection = forks.new_socket(addresses.family(address))
            try:
                connection.settimeout(timeout_s / len(candidates))
                connection.connect((address, port))
                connection.settimeout(timeout_s)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._context:
                    wrap = self._context.wrap_socket
                    connection = forks.close_at_fork(
                        partial(wrap, connection, server_hostname=host, do_handshake_on_connect=False)
                    )
                    cast(ssl.SSLSocket, connection).do_handshake()
                return connection
            except ssl.SSLCertVerificationError as error:
                connection.close()
                raise errors.Refused(
                    f"Cannot trust etcd at {addresses.endpoint(host, port)}: {error.verify_message}. Check `cacert`."
                ) from error
            except OSError as error:
                connection.close()
                process.raise_if_from_signal_handler(error)
                failure = error
        raise failure

    def close(self) -> None:
        self.closed = True
        while self._idle:
            self._idle.pop()[1].close()

    def _after_fork(self) -> None:
        self._idle = []

    def _send(self, member: int, path: str, payload: bytes, timeout_s: float) -> Json:
        with sockets.closed_on_error(self._borrow(member, timeout_s)) as connection:
            connection.request("POST", f"/v3/{path}", payload, _HEADERS)
            response = connection.getresponse()
            text = response.read()
            if not text:  # http.client takes a reply that was cut within its headers for an empty one
                raise ConnectionResetError(f"its reply is empty, with status {response.status}")
        if response.will_close or self.closed:
            connection.close()
        else:
            self._idle.append((member, connection))
        return self.decode(member, text)

    def _borrow(self, member: int, timeout_s: float) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            while True:
                owner, connection = self._idle.pop()
                if owner == member and not sockets.is_readable(connection.sock, 0):
                    connection.sock.settimeout(timeout_s)
                    return connection
                connection.close()
        connection = http.client.HTTPConnection(*self.members[member])
        connection.sock = self.connect(member, timeout_s)
        return connection

    def decode(self, member: int, text: bytes) -> Json:
        """A reply's content. Raises OSError for a failure that another try could cure."""
        where = addresses.endpoint(*self.members[member])
        try:
            reply = json.loads(text)
            reply = reply.get("result", reply)  # a streaming call wraps its replies
            if "header" in reply:
                return reply
            failure = reply["error"] if isinstance(reply.get("error"), dict) else reply
            code, message = failure.get("grpc_code") or failure["code"], failure["message"]
        except (ValueError, AttributeError, KeyError, TypeError):
            raise errors.Refused(
                f"{where} does not answer as etcd 3.4 or newer does with its gRPC gateway on: it said "
                f"{text[:80]!r}. Give etcd's client port, and `?cacert=` if it uses TLS."
            ) from None
        if code in _TRANSIENT or "too many requests" in message:
            raise OSError(message)
        kind = LeaseGone if code == _NOT_FOUND else errors.StoreError
        if "received message larger than max" in message:
            kind = ReplyTooLarge
        raise kind(f"etcd at {where} refused this call: {message}.")


class Stream:
    """The replies to one streaming request. With http.client, a timeout would end the stream."""

    def __init__(self, cluster: Cluster, path: str, body: Json) -> None:
        self.member = cluster.current
        self._cluster = cluster
        self._raw = bytearray()
        self._text = bytearray()
        self._in_body = False
        payload = json.dumps(body).encode()
        fields = {
            "Host": addresses.endpoint(*cluster.members[self.member]),
            "Content-Length": len(payload),
            **_HEADERS,
        }
        head = f"POST /v3/{path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.socket = cluster.connect(self.member, 3 * _FIRST_TRY_S)
        with sockets.closed_on_error(self.socket):
            self.socket.sendall(f"{head}\r\n".encode() + payload)

    def next(self, timeout_s: float) -> Json | None:
        """Raises OSError when the stream ends."""
        while (end := self._text.find(b"\n")) < 0:
            if not sockets.is_readable(self.socket, timeout_s):
                return None
            if not (data := self.socket.recv(1 << 20)):
                raise ConnectionResetError("etcd closed the stream")
            self._raw += data
            self._unchunk()
        line = bytes(self._text[:end])
        del self._text[: end + 1]
        return self._cluster.decode(self.member, line)

    def _unchunk(self) -> None:
        if not self._in_body:
            if (end := self._raw.find(b"\r\n\r\n")) < 0:
                return
            if b"chunked" not in self._raw[:end].lower():
                raise ConnectionResetError("etcd did not open the stream")
            del self._raw[: end + 4]
            self._in_body = True
        while (end := self._raw.find(b"\r\n")) >= 0:
            size = int(self._raw[:end].partition(b";")[0], 16)
            if size == 0:
                if b"\n" in self._text:
                    sockets.hang_up(self.socket)  # the next read ends it, after the replies that came
                    return
                raise ConnectionResetError("etcd ended the stream")
            if len(self._raw) < end + size + 4:
                return
            self._text += self._raw[end + 2 : end + 2 + size]
            del self._raw[: end + size + 4]


def _tls_context(files: dict[str, str]) -> ssl.SSLContext | None:
    if not files.keys() & {"cacert", "cert", "key"}:
        return None
    try:
        context = ssl.create_default_context(cafile=files.get("cacert") or None)
        if "cert" in files or "key" in files:
            context.load_cert_chain(files.get("cert", ""), files.get("key"))
    except OSError as error:
        raise ValueError(f"Cannot load the TLS files for etcd, {files}: {error}") from error
    return context
