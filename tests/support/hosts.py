"""Test hosts: network namespaces on a bridge of their own, with no route to anything else."""

import contextlib
import secrets
import shutil
import subprocess

import pytest


class Network:
    """Host `i` is the namespace `names[i]`, with `addresses[i]` on its eth0."""

    def __init__(self, count, ipv6):
        tag = f"shoal-{secrets.token_hex(4)}"
        self.switch = f"{tag}-switch"
        self.names = [f"{tag}-{host}" for host in range(count)]
        self.addresses = [f"fd00:5::{host + 1:x}" if ipv6 else f"10.55.0.{host + 1}" for host in range(count)]

    def command(self, host, *words):
        """The command line that runs `words` on a host."""
        return ["ip", "netns", "exec", self.names[host], *map(str, words)]

    def unplug(self, host):
        """Drops every packet to and from a host, and tells nobody."""
        ip("-n", self.switch, "link", "set", f"port{host}", "nomaster")

    def plug(self, host):
        ip("-n", self.switch, "link", "set", f"port{host}", "master", "bridge0")


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextlib.contextmanager
def network(count, *, ipv6=False):
    """A Network of `count` hosts. Skips the test where namespaces cannot be made."""
    net = Network(count, ipv6)
    if not shutil.which("ip"):
        pytest.skip("test hosts need the `ip` command of iproute2")
    try:
        ip("netns", "add", net.switch)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot make a network namespace: {error.stderr.decode().strip()}")
    try:
        ip("-n", net.switch, "link", "add", "bridge0", "up", "type", "bridge", "mcast_snooping", "0")
        for host, (name, address) in enumerate(zip(net.names, net.addresses, strict=True)):
            ip("netns", "add", name)
            ip(
                "-n",
                net.switch,
                "link",
                "add",
                f"port{host}",
                "up",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                name,
            )
            net.plug(host)
            assignment = [f"{address}/64", "nodad"] if ipv6 else [f"{address}/24"]
            ip("-n", name, "address", "add", "dev", "eth0", *assignment)
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield net
    finally:
        for name in [*net.names, net.switch]:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
