"""The operators under `torch.ops.c10d`, and the dispatch modes and tracers that see a call through them."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import shoal
from tests.backend.calls import MOVING, REDUCING, Case
from tests.backend.models import assert_trained_alike, make_model, train
from tests.backend.test_sharding import native_collectives
from tests.support.ranks import run_ranks, wait_until

NOT_ON_GLOO = ["all_to_all", "reduce", "all_gather_single", "reduce_scatter_single"]  # in the forms that `Case` uses


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.operators.append(str(operator))
        return operator(*args, **kwargs or {})


def operators():
    return torch.ops.c10d


def default_operator():
    return torch.classes.c10d.ReduceOp()


def step(x):
    dist.all_reduce(y := x * 2, dist.ReduceOp.MAX)
    return y + 1


def test_a_dispatch_mode_sees_each_call_as_it_does_on_gloo():
    def run(rank):
        seen = {}
        for backend in "shoal", "gloo":
            group = dist.new_group(backend=backend)
            Case("all_reduce").check(group)  # a call that has been made before takes no shortcut past the mode
            with Seen() as mode:
                for kind in REDUCING + MOVING:
                    if kind not in NOT_ON_GLOO:
                        Case(kind, (1,), torch.int64, root=1, asynchronous=True).check(group)
                dist.barrier(group)
            seen[backend] = mode.operators
        assert seen["shoal"] == seen["gloo"] and len(seen["shoal"]) >= 12

    run_ranks(2, run, backend="shoal", env={"GLOO_SOCKET_IFNAME": "lo"})


def test_calls_under_a_dispatch_mode_keep_their_values_works_and_errors(pair):
    def run(rank):
        with Seen() as mode:
            for kind in REDUCING + MOVING:
                Case(kind, (3, 2), op="MAX", root=1, output_strides="transposed").check()
            Case("all_reduce", op="PREMUL_SUM").check()
            dist.all_reduce(sparse := torch.eye(2).to_sparse())
            assert sparse.to_dense().tolist() == [[2, 0], [0, 2]]
            assert (dist.send(torch.ones(1), 0) if rank else dist.recv(torch.ones(1))) == (None if rank else 1)
            dist.group.WORLD.monitored_barrier()
            with pytest.raises(shoal.Mismatch):
                dist.all_reduce(torch.ones(1 + rank), group=dist.new_group())
            mode.operators.clear()
            model = train(DistributedDataParallel(make_model()), [rank])
        assert_trained_alike(model, train(make_model(), range(2)))
        assert "c10d.allreduce_.default" in mode.operators

    pair.run(run)


def test_a_traced_graph_holds_the_collective_and_runs_it(pair):
    def run(rank):
        class Step(torch.nn.Module):
            def forward(self, x):
                return step(x)

        graphs = [make_fx(step, tracing_mode=mode)(torch.ones(2)) for mode in ("real", "fake", "symbolic")]
        graphs += [
            make_fx(step, pre_dispatch=True)(torch.ones(2)),
            torch.export.export(Step(), (torch.ones(2),)).module(),
        ]
        return [graph(torch.full((2,), rank + 1.0)).tolist() for graph in graphs]

    assert pair.run(run) == [[[5, 5]] * 5] * 2


def test_the_operators_can_be_called_directly(pair):
    def run(rank):
        group, c10d = dist.group.WORLD.boxed(), operators()
        (x,), work = c10d.allreduce_([torch.tensor([rank + 1])], group, default_operator(), None)
        dist.Work.unbox(work).wait()
        gathered, _ = c10d._allgather_base_(torch.zeros(2), torch.tensor([rank + 5.0]), group, False)
        y = torch.tensor([rank])
        dist.Work.unbox((c10d.recv_ if rank == 0 else c10d.send)([y], group, 1 - rank, 3)).wait()
        return x.item(), gathered.tolist(), y.item()

    assert pair.run(run) == [(3, [5, 6], 1)] * 2


def test_a_groups_hooks_see_each_call_from_torch_2_14_on(pair):
    def run(rank):
        group, seen = dist.new_group(), []
        dist.all_reduce(x := torch.ones(1), group=group)
        if torch.__version__ < "2.14":
            with pytest.raises(RuntimeError, match="needs torch 2.14"):
                group.register_pre_hook(1, print)
            return
        group.register_pre_hook(1, lambda _: seen.append("before"))
        group.register_post_hook(1, lambda _: seen.append("after"))
        dist.all_reduce(x, group=group)
        group.unregister_pre_hook(1)
        dist.barrier(group)
        group.unregister_post_hook(1)
        dist.all_reduce(x, group=group)
        assert (seen, x.item()) == (["before", "after", "after"], 8)

    pair.run(run)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_functional_operators_that_ask_for_a_backend_reach_shoal(pair, device):
    def run(rank):
        functional, out = native_collectives(), torch.zeros(2, device=device)
        own = torch.tensor([rank + 1.0], device=device)
        functional.wait_tensor(functional.all_gather_into_tensor_out(own, 2, dist.group.WORLD.group_name, out=out))
        return out.tolist()

    assert pair.run(run) == [[1, 2]] * 2


def test_other_threads_run_while_a_gloo_call_passes_through_shoals_kernels(tmp_path):
    """gloo's own threads too need the GIL, and hold the lock of its queue meanwhile."""

    def run(rank):
        dist.group.WORLD.boxed()
        gloo = dist.new_group(backend="gloo")
        if rank == 0:
            threading.Timer(0.5, (tmp_path / "ran").touch).start()
        else:
            wait_until((tmp_path / "ran").exists, 10)
        dist.monitored_barrier(gloo)

    run_ranks(2, run, backend="shoal", env={"GLOO_SOCKET_IFNAME": "lo"})
