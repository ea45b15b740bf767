"""Test hosts."""

import contextlib

import pytest

from shoal._bench.hosts import Network, NoNamespaces, ip

__all__ = ["Network", "ip", "network"]


@contextlib.contextmanager
def network(count, *, ipv6=False):
    """A Network of `count` hosts. Skips the test where namespaces cannot be made."""
    with contextlib.ExitStack() as stack:
        try:
            net = stack.enter_context(Network(count, ipv6))
        except NoNamespaces as error:
            pytest.skip(str(error))
        yield net
