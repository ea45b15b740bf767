"""A real etcd cluster on loopback."""

import json
import subprocess

from tests.support.programs import program
from tests.support.ranks import free_port, wait_until


class EtcdCluster:
    def __init__(self, folder, size=3, flags=(), scheme="http"):
        ports = set()
        while len(ports) < 2 * size:
            ports.add(free_port())
        self.ports, self._peer_ports = sorted(ports)[:size], sorted(ports)[size:]
        self.folder, self._flags, self._scheme = folder, flags, scheme
        self.processes = {}
        self.address = ",".join(f"127.0.0.1:{port}" for port in self.ports)

    def __enter__(self):
        for member in range(len(self.ports)):
            self.start(member)
        return self

    def __exit__(self, *_):
        for member in list(self.processes):
            self.kill(member)

    def start(self, member):
        peers = [f"http://127.0.0.1:{port}" for port in self._peer_ports]
        clients = f"{self._scheme}://127.0.0.1:{self.ports[member]}"
        command = [
            program("etcd"),
            f"--name=m{member}",
            f"--data-dir={self.folder}/m{member}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers[member]}",
            f"--initial-advertise-peer-urls={peers[member]}",
            "--initial-cluster=" + ",".join(f"m{index}={peer}" for index, peer in enumerate(peers)),
            "--heartbeat-interval=50",
            "--election-timeout=500",
            *self._flags,
        ]
        with open(self.folder / f"m{member}.log", "ab") as log:
            self.processes[member] = subprocess.Popen(command, stdout=log, stderr=log)

    def kill(self, member):
        process = self.processes.pop(member)
        process.kill()
        process.wait()

    def etcdctl(self, *words):
        living = ",".join(f"{self._scheme}://127.0.0.1:{self.ports[member]}" for member in self.processes)
        command = [program("etcdctl"), f"--endpoints={living}", *words]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def leader(self):
        def leaders():
            statuses = json.loads(self.etcdctl("endpoint", "status", "--write-out=json") or "[]") or []
            return [s for s in statuses if s["Status"]["header"]["member_id"] == s["Status"].get("leader")]

        return self.ports.index(int(wait_until(leaders)[0]["Endpoint"].rpartition(":")[2]))
