"""For a mismatch or a deadlock, the launcher prints one stack for each side, the odd one first."""

import re

import pytest

SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("shoal")
def usual(): {usual}
def odd(): {odd}
(odd if rank == 2 else usual)()
"""


@pytest.mark.parametrize(
    ("kind", "usual", "odd"),
    [
        ("Mismatch", "dist.all_reduce(torch.ones(2))", "dist.barrier()"),
        ("Deadlock", "dist.barrier()", "dist.recv(torch.ones(1), 2)"),
    ],
)
def test_each_side_has_one_stack_and_the_odd_one_comes_first(launchers, kind, usual, odd):
    launcher = launchers.run("--nproc-per-node 3", SCRIPT.format(usual=usual, odd=odd))
    assert launcher.code == 1
    assert re.findall(r'script.*", line \d+, in (odd|usual)', launcher.err) == ["odd", "usual"]
    assert re.search(rf"rank 2 \(pid \d+\) failed: it raised shoal.{kind}", launcher.err)
    assert f"ranks 0-1 raised shoal.{kind} too, at:" in launcher.err
