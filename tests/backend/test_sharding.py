"""FSDP2, DTensor, tensor parallel, pipelining, functional collectives and DCP, against one process."""

import itertools
import time

import pytest
import torch
import torch.distributed as dist

from tests.backend.models import assert_trained_alike, batch, loss_of, make_model, train, weights
from tests.support.ranks import run_ranks


def mesh_of(*shape, names=None):
    return dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)


def native_collectives():
    return torch.ops._c10d_functional


def sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_fsdp2_trains_as_one_process_does(every_link):
    def run(rank):
        size = dist.get_world_size()
        assert_trained_alike(train(sharded(make_model(), mesh_of(size)), [rank]), train(make_model(), range(size)))

    every_link.run(run)


def test_fsdp2_shards_within_hosts_and_replicates_between_them(pool_of):
    def run(rank):
        model = sharded(make_model(), mesh_of(2, 2, names=("replicate", "shard")))
        assert_trained_alike(train(model, [rank]), train(make_model(), range(4)))

    pool_of("2 hosts x 2").run(run)


def test_tensor_parallel_trains_as_one_process_does(every_pair):
    def run(rank):
        assert_trained_alike(train(split(make_model(), mesh_of(2)), [0]), train(make_model(), [0]))

    every_pair.run(run)


def test_tensor_parallel_and_fsdp2_work_together(pool_of):
    def run(rank):
        mesh = mesh_of(2, 2, names=("data", "tensor"))
        model = sharded(split(make_model(), mesh["tensor"]), mesh["data"])
        assert_trained_alike(train(model, [rank // 2]), train(make_model(), range(2)))

    pool_of("2 hosts x 2").run(run)


def test_a_dtensor_keeps_its_values_through_every_redistribution(trio):
    def run(rank):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh, whole = mesh_of(3), torch.arange(35.0).view(7, 5)
        placements = [Replicate(), Shard(0), Shard(1)]
        for first, second in itertools.product(placements, repeat=2):
            tensor = distribute_tensor(whole * (rank == 0), mesh, [first]).redistribute(mesh, [second])
            assert torch.equal(tensor.full_tensor(), whole)
        partial = distribute_tensor(whole, mesh, [Shard(1)]) @ distribute_tensor(whole.t(), mesh, [Shard(0)])
        for placement in placements:
            assert torch.equal(partial.redistribute(mesh, [placement]).full_tensor(), whole @ whole.t())
        with pytest.raises(ValueError, match="to_local"):
            dist.group.WORLD.broadcast([partial], 0)

    trio.run(run)


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_a_pipeline_gives_the_gradients_of_one_process(trio, schedule):
    def run(rank):
        from torch.distributed import pipelining

        part, reference = make_model(3)[2 * rank : 2 * rank + 2], make_model(3)
        stage = pipelining.PipelineStage(part, rank, 3, torch.device("cpu"))
        steps = getattr(pipelining, schedule)(stage, 4, torch.nn.functional.mse_loss)
        inputs, targets = batch(0, range(2))
        steps.step(*[inputs][: rank == 0], target=targets if rank == 2 else None)
        loss_of(reference, 0, range(2)).backward()
        torch.testing.assert_close(part[0].weight.grad, reference[2 * rank].weight.grad)

    trio.run(run)


@pytest.mark.parametrize("compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_functional_collectives_give_what_one_process_gives(pair, compiler):
    def run(rank):
        from torch.distributed import _functional_collectives as functional

        def calls(x):
            return [
                functional.all_reduce(x * 2, "sum", group) + 1,
                functional.all_gather_tensor(x, 0, group) + 1,
                functional.reduce_scatter_tensor(x, "avg", 0, group) + 1,
                functional.all_to_all_single(x, None, None, group) + 1,
                functional.broadcast(x, 1, group) + 1,
                functional.all_reduce_coalesced([x, -x], "max", group)[1] + 1,
            ]

        group, (a, b) = dist.group.WORLD, torch.arange(8.0).view(2, 4)
        expected = [2 * (a + b), torch.cat([a, b]), ((a + b) / 2).chunk(2)[rank]]
        expected += [torch.cat([a.chunk(2)[rank], b.chunk(2)[rank]]), b, -a]
        function = torch.compile(calls, backend=compiler, fullgraph=True) if compiler else calls
        torch.testing.assert_close(function((a, b)[rank]), [x + 1 for x in expected])

    pair.run(run, timeout=170)


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_the_collectives_that_the_compiler_puts_in_place_work_also_on_gloo_beside_shoal(backend):
    def run(rank):
        operators, name = native_collectives(), dist.new_group(backend=backend).group_name
        x, whole, part = torch.full((2,), rank + 1.0), torch.empty(4), torch.empty(1)
        operators.wait_tensor(operators.all_gather_into_tensor_out(x, 2, name, out=whole))
        operators.wait_tensor(operators.reduce_scatter_tensor_out(x, "sum", 2, name, out=part))
        operators.wait_tensor(operators.all_reduce_(x, "sum", name))
        return whole.tolist(), part.tolist(), x.tolist()

    results = run_ranks(2, run, backend="shoal", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert results == [([1, 1, 2, 2], [3], [3, 3])] * 2


def test_a_graph_may_batch_sends_and_recvs(pair):
    def run(rank):
        operators, tensors = native_collectives(), [torch.full((2,), rank), torch.full((2,), -1)]
        if not hasattr(operators, "batch_p2p_ops"):  # older torch
            return
        name = dist.group.WORLD.group_name
        for result in operators.batch_p2p_ops(["isend", "irecv"], [1 - rank] * 2, [0, 0], tensors, name):
            operators.wait_tensor(result)
        assert tensors[1].tolist() == [1 - rank] * 2

    pair.run(run)


def test_a_graph_may_wait_for_a_call_that_was_started_outside_it(pair):
    def run(rank):
        from torch.distributed import _functional_collectives as functional

        before = torch._C._distributed_c10d._get_work_registry_size()
        time.sleep(0.1 * rank)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(x := torch.ones(2), async_op=True)
            assert functional.wait_tensor(x).tolist() == [2, 2]
            dist.all_reduce(x, async_op=True).wait()
        assert torch._C._distributed_c10d._get_work_registry_size() == before

    pair.run(run)


def test_autograd_flows_through_collectives(pair):
    def run(rank):
        from torch.distributed.nn import functional

        x = torch.full((2,), rank + 1.0, requires_grad=True)
        (functional.all_reduce(x).sum() + functional.all_gather(x)[0].square().sum()).backward()
        return x.grad.tolist()

    assert pair.run(run) == [[6, 6], [2, 2]]


def test_dcp_saves_in_the_background_while_training_goes_on_and_one_process_loads_it(tmp_path):
    def run(rank):
        from torch.distributed import checkpoint

        model = train(sharded(make_model(), mesh_of(2)), [rank])
        saved = weights(model)
        saving = checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path, process_group=dist.new_group())
        train(model, [rank])
        saving.result()
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(weights(model), saved, rtol=0, atol=0)
        checkpoint.load((whole := make_model()).state_dict(), checkpoint_id=tmp_path, no_dist=True)
        assert_trained_alike(whole, train(make_model(), range(2)))

    run_ranks(2, run, backend="shoal")
