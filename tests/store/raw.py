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


def hello(greeting, secret=SECRET, slot=None):
    fields = os.urandom(32) + (slot or os.urandom(16)) + os.urandom(16) + b"\1"
    return wire.MAGIC + fields + hmac.digest(secret, b"dialer" + wire.GREETING.pack(*greeting) + fields, "sha256")


def admitted(port, secret=SECRET, slot=None):
    connection, greeting = greeted(port)
    connection.sendall(hello(greeting, secret, slot))
    assert any(connection.recv(32))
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
