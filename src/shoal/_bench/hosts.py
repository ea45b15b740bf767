"""Hosts to measure and test between: network namespaces on a bridge of their own, with no route to anything else."""

import ctypes
import secrets
import shutil
import subprocess

from shoal._errors import Error

_CLONE_NEWNET = 0x40000000


class NoNamespaces(Error):
    pass


class Network:
    """Inside the `with` block, host `i` is the namespace `names[i]`, with `addresses[i]` on its eth0."""

    def __init__(self, count: int, ipv6: bool = False) -> None:
        tag = f"shoal-{secrets.token_hex(4)}"
        self.switch = f"{tag}-switch"
        self.names = [f"{tag}-{host}" for host in range(count)]
        self.addresses = [f"fd00:5::{host + 1:x}" if ipv6 else f"10.55.0.{host + 1}" for host in range(count)]

    def __enter__(self) -> "Network":
        if not shutil.which("ip"):
            raise NoNamespaces("network namespaces need the `ip` command of iproute2")
        try:
            ip("netns", "add", self.switch)
        except subprocess.CalledProcessError as error:
            raise NoNamespaces(f"cannot make a network namespace: {error.stderr.decode().strip()}") from None
        try:
            ip("-n", self.switch, "link", "add", "bridge0", "up", "type", "bridge", "mcast_snooping", "0")
            for host in range(len(self.names)):
                self._add(host)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in [*self.names, self.switch]:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def command(self, host: int, *words: object) -> list[str]:
        """The command line that runs `words` on a host."""
        return ["ip", "netns", "exec", self.names[host], *map(str, words)]

    def unplug(self, host: int) -> None:
        """Drops every packet to and from a host, and tells nobody."""
        ip("-n", self.switch, "link", "set", f"port{host}", "nomaster")

    def plug(self, host: int) -> None:
        ip("-n", self.switch, "link", "set", f"port{host}", "master", "bridge0")

    def shape(self, bits_per_second: int) -> None:
        """Limits every host's link, in both directions."""
        bucket = ["root", "tbf", "rate", str(bits_per_second), "burst", "256kb", "latency", "20ms"]
        for host, name in enumerate(self.names):
            for namespace, device in ((name, "eth0"), (self.switch, f"port{host}")):
                subprocess.run(["tc", "-n", namespace, "qdisc", "add", "dev", device, *bucket], check=True)

    def _add(self, host: int) -> None:
        name, address = self.names[host], self.addresses[host]
        ip("netns", "add", name)
        ip("-n", self.switch, "link", "add", f"port{host}", "up", "type", "veth", "peer", "eth0", "netns", name)
        self.plug(host)
        assignment = [f"{address}/64", "nodad"] if ":" in address else [f"{address}/24"]
        ip("-n", name, "address", "add", "dev", "eth0", *assignment)
        ip("-n", name, "link", "set", "eth0", "up")
        ip("-n", name, "link", "set", "lo", "up")


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True, capture_output=True)


def enter(namespace: str) -> None:
    """Moves this thread, and those that it starts, to a host."""
    with open(f"/run/netns/{namespace}") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {namespace}")
