"""A client that says whatever it is told to, written from the description in csrc/store/wire.h."""

import hmac
import os
import socket
import struct

from shoal._store import wire

SECRET = b"a secret longer than one block of the hash, which the server must then shorten first" * 2


def greeted(port):
    connection = socket.create_connection(("127.0.0.1", port), timeout=20)
    return connection, wire.GREETING.unpack(connection.recv(wire.GREETING.size, socket.MSG_WAITALL))


def hello(greeting, secret=SECRET, lane=None):
    body = wire.HELLO.pack(lane or os.urandom(16), os.urandom(16), os.urandom(16), True)
    return body + hmac.digest(secret, b"store client" + greeting[2] + greeting[3] + body, "sha256")


def admitted(port, secret=SECRET, lane=None):
    connection, greeting = greeted(port)
    connection.sendall(hello(greeting, secret, lane))
    assert any(connection.recv(wire.PROOF_BYTES))
    return connection


def request(op, *parts, sequence=1, number=0, timeout_ms=0):
    head = wire.REQUEST.pack(op, len(parts), sequence, number, timeout_ms)
    return head + b"".join(struct.pack("<I", len(part)) + part for part in parts)


def rest(connection):
    """All that the server sends before it hangs up."""
    data = b""
    try:
        while piece := connection.recv(1 << 16):
            data += piece
    except ConnectionResetError:
        pass
    return data
