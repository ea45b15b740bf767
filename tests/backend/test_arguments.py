"""A wrong argument is a clear error before anything is sent.

Only rank 0 makes the mistake, so whatever it did send would put the group out of step.
"""

import pytest
import torch
import torch.distributed as dist
from torch import ones
from torch.distributed import ReduceOp

from tests.backend.calls import all_gather_single, reduce_scatter_single


def freed():
    x = ones(4)
    x.untyped_storage().resize_(0)
    return x


def world():
    return dist.group.WORLD


MISTAKES = {
    "BAND with float32. Use one of SUM": lambda: dist.all_reduce(ones(2), ReduceOp.BAND),
    "AVG with int64": lambda: dist.all_reduce(ones(2).long(), ReduceOp.AVG, async_op=True),
    "MAX with complex64": lambda: dist.reduce(ones(2).cfloat(), 0, ReduceOp.MAX),
    "SUM with float8_e5m2. Convert": lambda: dist.all_reduce(ones(2).to(torch.float8_e5m2)),
    "not an operator": lambda: world().allreduce([ones(2)], "sum"),
    "needs one factor": lambda: world().allreduce([ones(2)], ReduceOp.RedOpType.PREMUL_SUM),
    "BXOR with float32": lambda: world().allreduce_coalesced([ones(2).int(), ones(2)], ReduceOp.BXOR),
    "one tensor from each rank, and got 2": lambda: world().reduce([ones(2), ones(2)]),
    "invalid root rank 2": lambda: dist.broadcast(ones(2), group_src=2),
    "invalid root rank -1": lambda: dist.reduce(ones(2), group_dst=-1),
    "invalid destination rank 5": lambda: dist.isend(ones(2), group_dst=5),
    "invalid source rank -1": lambda: dist.irecv(ones(2), group_src=-1),
    "a tag must be an integer": lambda: dist.isend(ones(2), 1, tag="first"),
    "of 64 bits, and this one is 18446744073709551616": lambda: dist.irecv(ones(2), 1, tag=1 << 64),
    "list of 2 tensors, one for each rank, and got 3": lambda: dist.all_gather(list(ones(3, 2)), ones(2)),
    "entry in the output of all_gather must have 2": lambda: dist.all_gather(list(ones(2, 3)), ones(2)),
    "output of all_gather must have 4 elements": lambda: all_gather_single(ones(5), ones(2)),
    "float32 and float64": lambda: all_gather_single(ones(4).double(), ones(2)),
    "needs 2 output lists": lambda: world().allgather_coalesced([[ones(1)]], [ones(1)]),
    "input of reduce_scatter must have 4": lambda: reduce_scatter_single(ones(2), ones(3)),
    "entry in the input of reduce_scatter": lambda: dist.reduce_scatter(ones(2), [ones(1), ones(2)]),
    "list of gather must have 2": lambda: dist.gather(ones(2), [ones(2), ones(3)], 0),
    "scatter needs a list of 2": lambda: dist.scatter(ones(2), [ones(2)], 0),
    "only the root": lambda: world().gather([[ones(1), ones(1)]], [ones(1)], 1),
    "3 rows, which 2 ranks cannot share": lambda: dist.all_to_all_single(ones(3), ones(3)),
    "add up to its 4 rows": lambda: dist.all_to_all_single(ones(4), ones(4), [2, 2], [1, 2]),
    r"splits \[5, -1\]": lambda: dist.all_to_all_single(ones(4), ones(4), [5, -1], [5, -1]),
    "sends itself 1 elements": lambda: dist.all_to_all([ones(2), ones(2)], [ones(1), ones(2)]),
    "expanded tensor": lambda: dist.all_reduce(ones(1).expand(3)),
    "on meta has no memory": lambda: dist.all_reduce(ones(2, device="meta")),
    "storage has been freed": lambda: dist.all_reduce(freed()),
    "dense tensors, and got a torch.sparse_coo": lambda: dist.broadcast(ones(2).to_sparse(), 0),
    "takes SUM or AVG": lambda: dist.all_reduce(ones(2).to_sparse(), ReduceOp.MAX),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_argument_is_a_clear_error_and_leaves_the_group_usable(pair, message):
    def run(rank):
        dist.all_reduce(ones(4))  # a call that has worked before gets no less of a check
        if rank == 0:
            with pytest.raises((ValueError, TypeError), match=message):
                MISTAKES[message]()
        dist.all_reduce(x := ones(4))
        assert x.tolist() == [2] * 4

    pair.run(run)
