"""Lets one test run on the CPU, and on a GPU where there is one."""

import pytest

# gloo on the CPU comes first: where there is no GPU, it shows that the test itself is sound.
BACKENDS_AND_DEVICES = [
    ("gloo", "cpu"),
    pytest.param("nccl", "cuda", marks=pytest.mark.gpu),
    pytest.param("shoal", "cuda", marks=pytest.mark.gpu),
]


def sharing_one_gpu(rank):
    """A rank's variables. NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    return {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "LOCAL_RANK": "0"}
