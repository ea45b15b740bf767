"""The examples of docs/errors.md give the messages that it shows, and gloo does what it says."""

import os
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.faults.trials import Trial, waits
from tests.support.docs import examples

PAGE = "docs/errors.md"
EXAMPLES = list(zip(examples(PAGE), examples(PAGE, "text"), strict=True))


@waits(7)
@pytest.mark.parametrize(("code", "shown"), EXAMPLES, ids=[shown.partition(":")[0] for _, shown in EXAMPLES])
def test_an_example_gives_the_message_that_is_shown(code, shown):
    def work(rank):
        names = {"rank": rank, "dist": dist, "torch": torch, "time": time, "timedelta": timedelta}
        exec(compile(code, "train.py", "exec"), names)

    def lines(text):
        text = re.sub(r"pid \d+ on [^)]+", "a process", text)
        return re.sub(r"rank [123] \(a process\) finished", "one of three finished", text).splitlines()

    with Trial(work) as trial:
        error = trial.outcomes([0])[0].error
    raised = lines(f"shoal.{type(error).__name__}: {error}")
    # A stack also has the frames of this test.
    assert [line for line in raised if not line.startswith("      ") or "train.py" in line] == lines(shown)


@waits(2)
def test_gloo_returns_wrong_sums_when_dtypes_or_operators_differ():
    def work(rank):
        url = f"file://{os.environ['TMPDIR']}/gloo"
        dist.init_process_group("gloo", init_method=url, rank=rank, world_size=4)
        ones, numbers = torch.ones(4, dtype=torch.int32 if rank == 3 else None), torch.full((4,), rank + 1.0)
        dist.all_reduce(ones)
        dist.all_reduce(numbers, dist.ReduceOp.MAX if rank == 3 else dist.ReduceOp.SUM)
        dist.barrier()
        return ones[0].item(), numbers.tolist()

    with Trial(work, env={"GLOO_SOCKET_IFNAME": "lo"}, init=False) as trial:
        sums, mixed = zip(*(outcome.value for outcome in trial.outcomes()), strict=True)
    assert sums == (3, 3, 3, 1077936128)
    assert mixed == ([10, 10, 9, 9],) * 4
