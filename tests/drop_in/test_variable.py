"""SHOAL_DROP_IN is read inside `import torch`, so each case needs a fresh interpreter."""

import pytest

from tests.drop_in.test_drop_in import LINE, LOOPBACK, python

# It prints the outcome of each way to start what drop-in replaces.
PROGRAM = """
FIRST
import tempfile
import torch.distributed as dist
from torch._C._distributed_rpc import _is_current_rpc_agent_set
from torch.distributed import rpc

def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD.name()

def worker():
    with tempfile.TemporaryDirectory() as folder:
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store")
        rpc.init_rpc("solo", rank=0, world_size=1, rpc_backend_options=options)
        assert _is_current_rpc_agent_set()
        rpc.shutdown()
    return rpc.__name__

for start in group, worker:
    try:
        print(start())
    except Exception as error:
        print(error)
"""


def outcomes(value, first=""):
    done = python("-c", PROGRAM.replace("FIRST", first), SHOAL_DROP_IN=value, TP_SOCKET_IFNAME="lo", **LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(LINE) == ("shoal.rpc" in done.stdout.splitlines())
    return done.stdout.splitlines()


@pytest.mark.parametrize("first", ["", "from shoal import TCPStore"], ids=["torch first", "shoal imports torch"])
def test_a_word_turns_it_on(first):
    assert outcomes(" True ", first) == ["shoal", "shoal.rpc"]


def test_with_a_bad_value_torch_imports_but_neither_gloo_nor_its_rpc_starts():
    group, worker = outcomes("ture")
    assert group == worker and group.startswith("SHOAL_DROP_IN is 'ture'. Set it to")


def test_nor_do_they_start_when_drop_in_fails_to_install():
    group, worker = outcomes("1", "import sys; sys.modules['cloudpickle'] = None")
    assert group == worker and "failed to install" in group and "cloudpickle" in group
