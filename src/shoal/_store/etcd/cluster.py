"""Requests to an etcd cluster, sent to whichever member answers."""

import contextlib
import http.client
import json
import socket
import ssl
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from shoal._lifecycle import forks
from shoal._net import addresses, names, sockets
from shoal._store import errors, process
from shoal._store.etcd import tls

Json = dict[str, Any]

_FIRST_TRY_S = 1.0  # a request that a dead leader swallowed gets no answer; each new try waits longer
_LONGEST_TRY_S = 10.0
_HEADERS = {"Content-Type": "application/json", "Grpc-Metadata-Hasleader": "true"}
_NOT_FOUND, _PERMISSION_DENIED = 5, 7
_TOKEN_WORDS = (
    "user name is empty",
    "invalid auth token",
    "revision of auth store is old",
    "revision in header is old",
)
_TRANSIENT = {1, 2, 4, 10, 13, 14}  # gRPC's cancelled, unknown, deadline, aborted, internal and unavailable


class LeaseGone(errors.StoreError):
    pass


class ReplyTooLarge(errors.StoreError):
    """The gateway of some versions passes no reply over 4 MiB."""


class Compacted(errors.StoreError):
    """etcd has dropped its history before `revision`, which is 0 if it did not say."""

    revision = 0


class _NeedsToken(OSError):
    """A token expires, and etcd also voids it when a user or a role changes, or a member restarts."""


class _NoAuthentication(errors.StoreError):
    pass


@dataclass
class Login:
    user: str
    password: str = field(repr=False)


class Cluster:
    """`files` may name `cacert`, `cert` and `key` for TLS; with none of them the connection is plain."""

    def __init__(self, members: list[tuple[str, int]], files: dict[str, str], login: Login | None) -> None:
        self.members = members
        self.current = 0
        self.name = ",".join(addresses.endpoint(*member) for member in members)
        self.headers = _HEADERS  # with the token, once there is one
        self._login = login
        self._has_logged_in = False
        self._context = tls.context(files)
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
                return self._send_as_user(member, path, payload, max(min(try_s, deadline - started), 0.1))
            except (OSError, http.client.HTTPException) as error:
                if isinstance(error, OSError):
                    process.raise_if_from_signal_handler(error)
                tls.raise_if_lasting(error, addresses.endpoint(*self.members[member]))
                failures[member] = getattr(error, "strerror", None) or str(error) or type(error).__name__
                if isinstance(error, TimeoutError):
                    try_s = min(try_s * 1.5, _LONGEST_TRY_S)
            if self.current == member:
                self.current = (member + 1) % len(self.members)
            if time.monotonic() >= deadline:
                reasons = "".join(f"\n  {addresses.endpoint(*self.members[m])}: {why}" for m, why in failures.items())
                raise errors.ConnectTimeout(
                    f"Timeout after {timeout_s:g} s: no member of etcd served this call.{reasons}\n"
                    "Check the addresses, that most members run, and that the URL has `cacert` if and only if etcd "
                    "uses TLS. "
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
            except OSError as error:
                connection.close()
                process.raise_if_from_signal_handler(error)
                tls.raise_if_lasting(error, addresses.endpoint(host, port))
                failure = error
        raise failure

    def close(self) -> None:
        self.closed = True
        while self._idle:
            self._idle.pop()[1].close()

    def _after_fork(self) -> None:
        self._idle = []

    def _send_as_user(self, member: int, path: str, payload: bytes, timeout_s: float) -> Json:
        """Logs in at first, and whenever etcd asks for it, so a cluster may turn authentication on at any time."""
        if self._has_logged_in or self._login is None:
            with contextlib.suppress(_NeedsToken):
                return self._send(member, path, payload, self.headers, timeout_s)
        if self._login is None:
            raise errors.Refused(
                f"etcd at {addresses.endpoint(*self.members[member])} has authentication on. Name a user, as in "
                f"etcd://USER@{self.name}, and put the password in SHOAL_ETCD_PASSWORD."
            )
        login = json.dumps({"name": self._login.user, "password": self._login.password}).encode()
        try:
            token = self._send(member, "auth/authenticate", login, _HEADERS, timeout_s)["token"]
            self.headers = {**_HEADERS, "Authorization": token}
        except _NoAuthentication:
            self.headers = _HEADERS
        self._has_logged_in = True
        return self._send(member, path, payload, self.headers, timeout_s)

    def _send(self, member: int, path: str, payload: bytes, headers: dict[str, str], timeout_s: float) -> Json:
        with sockets.closed_on_error(self._borrow(member, timeout_s)) as connection:
            connection.request("POST", f"/v3/{path}", payload, headers)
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
            if b"CommonName" in text:
                raise errors.Refused(
                    f"etcd at {where} has authentication on, and its JSON gateway then refuses a client certificate "
                    "that has a common name (CN). Use one without, and log in with a user and a password."
                ) from None
            raise errors.Refused(
                f"{where} does not answer as etcd 3.4 or newer does with its gRPC gateway on: it said "
                f"{text[:80]!r}. Give etcd's client port, and `?cacert=` if it uses TLS."
            ) from None
        raise self._error(where, code, message)

    def _error(self, where: str, code: int, message: str) -> Exception:
        """etcd's versions differ in the codes of these errors, and not in their words."""
        user = repr(self._login and self._login.user)
        refusal = f"etcd at {where} refused this call: {message}."
        # Where clients need certificates, a call with no token counts as the gateway's own, and is merely denied.
        is_anonymous = code == _PERMISSION_DENIED and "Authorization" not in self.headers
        if is_anonymous or any(words in message for words in _TOKEN_WORDS):
            return _NeedsToken(message)
        if "authentication is not enabled" in message:
            return _NoAuthentication(refusal)
        if "authentication failed" in message:
            return errors.Refused(f"etcd at {where} has no user {user} with this password. Check both.")
        if code == _PERMISSION_DENIED:
            return errors.Refused(
                f"etcd at {where} denies this call to {user}. Give one of its roles the store's keys: "
                "`etcdctl role grant-permission ROLE --prefix readwrite /shoal/v1/NAME//`."
            )
        if code in _TRANSIENT or "too many requests" in message:
            return OSError(message)
        if "has been compacted" in message:
            return Compacted(refusal)
        if "received message larger than max" in message:
            return ReplyTooLarge(refusal)
        return LeaseGone(refusal) if code == _NOT_FOUND else errors.StoreError(refusal)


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
            **cluster.headers,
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
