"""Workers on several hosts, and connections that do not belong to the job."""

import contextlib
import os
import pickle
import socket

import pytest
import torch

import shoal
from shoal import rpc
from tests.rpc.workers import echo, meeting_point, on_first, signal, start, wait_for
from tests.support.hosts import ip, network
from tests.support.ranks import Job, run_ranks, wait_until


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def names():
    return [info.name for info in rpc._get_current_rpc_agent().get_worker_infos()]


@pytest.mark.parametrize("size", [3, None])
def test_workers_on_two_hosts_call_each_other_and_share_references(size):
    def main(rank):
        start(rank, size, url)
        wait_until(lambda: len(names()) == 3)
        rref = rpc.remote((rank + 1) % 3, torch.full, ((300_000,), rank))
        total = rpc.rpc_sync((rank + 2) % 3, rref.to_here).sum().item()
        rpc.api._barrier(["w0", "w1", "w2"])
        rpc.shutdown()
        return total

    with network(2) as net:
        url, hosts = f"tcp://{net.addresses[0]}:29500", [net.names[0], net.names[1], net.names[1]]
        assert run_ranks(3, main, hosts=hosts, env={"SHOAL_SECRET": "s"}) == [0, 300_000, 600_000]


def test_nothing_is_unpickled_from_a_connection_that_has_not_proved_the_secret(tmp_path):
    def main():
        worker = rpc._get_current_rpc_agent().directory.find("w1")
        address, trap = worker.peer.info, pickle.dumps(Trap(tmp_path / "stranger"))
        for data in trap, len(trap).to_bytes(4, "big") + trap, bytes(64) + trap * 50:
            stranger = socket.create_connection((address.addresses[0], address.port), 20)
            with stranger, contextlib.suppress(OSError):
                stranger.sendall(data)
                stranger.shutdown(socket.SHUT_WR)
                while stranger.recv(4096):  # until the worker hangs up
                    pass
        rpc.rpc_sync("w1", echo, (Trap(tmp_path / "member"),))

    on_first(2, main, env={"SHOAL_TRANSPORT": "tcp"})
    assert os.listdir(tmp_path) == ["member"]


def test_a_newcomer_with_the_wrong_secret_is_told_so(tmp_path):
    def main(rank):
        if rank == 0:
            start(0, None, url)
            (tmp_path / "started").touch()
            wait_until((tmp_path / "refused").exists)
            present = names()
            rpc.shutdown()
            return present
        wait_until((tmp_path / "started").exists)
        with pytest.raises(shoal.PeerLost, match=r"could not join.*w0.*SHOAL_SECRET"):
            start(1, None, url)
        (tmp_path / "refused").touch()

    with meeting_point() as url:
        present, _ = run_ranks(2, main, env=lambda rank: {"SHOAL_TRANSPORT": "tcp", "SHOAL_SECRET": f"s{rank}"})
    assert present == ["w0"]


def test_a_newcomer_that_cannot_reach_one_member_evicts_nobody(tmp_path):
    def member(rank):
        start(rank, None, url)
        wait_until(lambda: len(names()) == 2)
        (tmp_path / str(rank)).touch()
        if rank == 0:
            wait_until((tmp_path / "refused").exists)
            rpc.rpc_sync("w1", signal, ("done",))
        else:
            wait_for("done")
        rpc.shutdown()

    def newcomer(_):
        with pytest.raises(shoal.PeerLost, match=r"could not join.*w1.*cannot be reached"):
            start(2, None, url)
        (tmp_path / "refused").touch()

    env = {"SHOAL_SECRET": "s", "SHOAL_PEER_TIMEOUT": "2"}
    with network(3) as net:
        url = f"tcp://{net.addresses[0]}:29500"
        ip("-n", net.names[2], "route", "add", "unreachable", net.addresses[1])
        with Job(2, member, hosts=net.names, env=env) as job:
            wait_until(lambda: len(os.listdir(tmp_path)) == 2)
            run_ranks(1, newcomer, hosts=net.names[2:], env=env)
            job.results()
