"""Test hosts."""

import contextlib
import ctypes
import socket

import pytest

from shoal._bench.hosts import Network, NoNamespaces, enter, ip

__all__ = ["Network", "inside", "ip", "loopback_only", "network"]


@contextlib.contextmanager
def network(count, *, ipv6=False):
    """A Network of `count` hosts. Skips the test where namespaces cannot be made."""
    with contextlib.ExitStack() as stack:
        try:
            net = stack.enter_context(Network(count, ipv6))
        except NoNamespaces as error:
            pytest.skip(str(error))
        yield net


@contextlib.contextmanager
def loopback_only():
    """A Network of one host that has no interface but loopback, for outside programs that may call home."""
    with network(1) as net:
        ip("-n", net.names[0], "link", "delete", "eth0")
        with inside(net):
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
        yield net


@contextlib.contextmanager
def inside(net):
    """The sockets and processes that this thread makes meanwhile belong to the network's first host."""
    with open("/proc/thread-self/ns/net") as home:
        enter(net.names[0])
        try:
            yield
        finally:
            assert ctypes.CDLL(None).setns(home.fileno(), 0) == 0
