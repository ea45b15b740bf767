"""Ranks that seem to be on one host, but cannot use each other's unix sockets."""

import ctypes
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shoal import _host, rpc
from shoal._mesh.node import Node
from tests.faults.trials import Trial, join, mark, marked, waits

CLONE_NEWUSER = 0x10000000


def clone():
    """As in VMs that were restored from one snapshot."""
    _host.identity = lambda: "one boot/one namespace/0"


def hosts_seen(rank, size):
    """Which ranks this one takes for one host, after a sum to check the links."""
    join(rank, size, 30)
    dist.all_reduce(tensor := torch.full((100_000,), rank))
    assert tensor.unique().tolist() == [sum(range(size))]
    hosts = {peer.rank: peer.info.host for peer in Node.acquire().peers}
    return sorted({tuple(r for r in range(size) if hosts[r] == host) for host in hosts.values()})


@waits(1)
def test_cloned_hosts_use_tcp_between_them_and_shared_memory_within():
    with Trial(lambda rank: clone() or hosts_seen(rank, 6), "hosts", 6, init=False) as trial:
        assert trial.results() == [[(0, 1), (2, 3), (4, 5)]] * 6


@waits(2)
def test_rpc_workers_that_come_and_go_reach_each_other_on_cloned_hosts():
    def work(rank):
        clone()
        if rank:
            marked("started")
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.environ['TMPDIR']}/store")
        rpc.init_rpc(f"worker{rank}", rank=rank, rpc_backend_options=options)
        mark("started")
        pid = rpc.rpc_sync("worker0", os.getpid)
        mark("done") if rank else marked("done")
        rpc.shutdown()
        return pid

    with Trial(work, "hosts", 2, env={"SHOAL_INTERFACE": "eth0"}, init=False) as trial:
        assert trial.results() == [trial.processes[0].pid] * 2


@waits(1)
@pytest.mark.parametrize("secret", ["", "trial"])
def test_different_users_who_are_each_root_in_a_user_namespace_use_tcp(secret):
    users = [0, 100_001, 0, 100_001, 100_002]

    def work(rank):
        if users[rank]:
            assert ctypes.CDLL(None).unshare(CLONE_NEWUSER) == 0
            mark(f"unshared-{rank}")
            marked("mapped")
            os.setgid(0), os.setuid(0)
        return hosts_seen(rank, 5)

    with Trial(work, "apart", 5, env={"SHOAL_SECRET": secret}, init=False) as trial:
        for rank in filter(users.__getitem__, range(5)):
            trial.marked(f"unshared-{rank}")
            for name in ("uid_map", "gid_map"):  # with the real root too, so that its files stay readable
                Path(f"/proc/{trial.processes[rank].pid}/{name}").write_text(f"0 {users[rank]} 1\n1 0 1\n")
        trial.mark("mapped")
        assert trial.results() == [[(0, 2), (1, 3), (4,)]] * 5
