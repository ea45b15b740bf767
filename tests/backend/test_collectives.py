"""Every collective against one process: for any layout of ranks, shape, strides, dtype and operator."""

import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backend.calls import MOVING, REDUCING, Case, all_gather_single, reduce_scatter_single
from tests.backend.tensors import COMPLEX, DTYPES, REDUCTIONS, STRIDES, assert_same, reduced, values

# Empty, one element, small, just past what counts as small, and many chunks with a ragged end.
SHAPES = [(0,), (), (3, 0, 2), (7,), (32769,), (3, 100_003)]


def torch_refuses(kind, op, dtype):
    return kind.startswith("all_reduce") and op == "PRODUCT" and dtype in COMPLEX


def check(pool, cases):
    def run(rank):
        for case in cases:
            try:
                case.check()
            except BaseException as error:
                error.add_note(repr(case))
                raise

    pool.run(run)


@st.composite
def cases(draw):
    kind = draw(st.sampled_from(REDUCING + MOVING))
    if kind in REDUCING:
        op, dtype = draw(st.sampled_from([pair for pair in REDUCTIONS if not torch_refuses(kind, *pair)]))
    else:
        op, dtype = "SUM", draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(0, 6), max_size=3) | st.tuples(st.integers(1, 40_000), st.integers(1, 2)))
    strides = st.sampled_from(STRIDES)
    choices = draw(st.tuples(st.integers(0, 5), st.booleans(), strides, strides, st.booleans()))
    return Case(kind, tuple(shape), dtype, op, *choices)


@pytest.mark.parametrize("kind", REDUCING + MOVING)
def test_a_collective_is_right_at_every_size(every_layout, kind):
    check(every_layout, [Case(kind, shape, root=n, asynchronous=n % 2 == 0) for n, shape in enumerate(SHAPES)])


@settings(max_examples=40)
@given(case=cases())
def test_any_shape_strides_dtype_and_operator_give_what_one_process_gives(every_layout, case):
    check(every_layout, [case])


@pytest.mark.parametrize("kind", MOVING)
def test_every_dtype_travels_unchanged(trio, kind):
    check(trio, [Case(kind, (3, 5), dtype) for dtype in DTYPES])


@pytest.mark.parametrize("kind", REDUCING)
def test_every_operator_reduces_every_dtype_that_it_makes_sense_for(trio, kind):
    check(trio, [Case(kind, (67,), dtype, op) for op, dtype in REDUCTIONS if not torch_refuses(kind, op, dtype)])


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter", "all_to_all", "all_to_all_single"])
def test_ranks_may_give_blocks_of_different_sizes(every_layout, kind):
    check(every_layout, [Case(kind, shape, uneven=True) for shape in [(2, 3), (70_001,)]])


@pytest.mark.parametrize("kind", ["all_reduce", "reduce", "reduce_scatter"])
def test_an_average_is_divided_once_on_every_route(every_layout, kind):
    check(every_layout, [Case(kind, shape, op="AVG", root=1) for shape in [(3,), (70_001,)]])


def test_all_reduce_of_one_column_leaves_the_others_alone(pair):
    def run(rank):
        x = torch.arange(24.0).view(6, 4)
        dist.all_reduce(x[:, 1])
        assert_same(x, torch.arange(24.0).view(6, 4) * torch.tensor([1, 2, 1, 1]))

    pair.run(run)


def test_views_that_conjugate_or_negate_hold_the_right_values(pair):
    def run(rank):
        z = torch.tensor([1 + 2j, 3 - 4j])
        dist.reduce(z.conj(), 0)
        assert_same(z, torch.tensor([1 + 2j, 3 - 4j]) * (2 if rank == 0 else 1))
        negated = torch.tensor([complex(0, rank + 1)]).conj().imag
        assert negated.is_neg()
        dist.all_reduce(negated, dist.ReduceOp.MAX)
        assert negated.tolist() == [-1]

    pair.run(run)


def test_an_expanded_tensor_may_be_an_input(pair):
    def run(rank):
        output = torch.empty(6)
        all_gather_single(output, torch.tensor(rank + 1.0).expand(3))
        assert output.tolist() == [1, 1, 1, 2, 2, 2]

    pair.run(run)


@pytest.mark.parametrize("count", [4, 70_000])
@pytest.mark.parametrize("shift", [0, 1], ids=["its own slice", "another rank's slice"])
def test_an_input_may_be_a_slice_of_the_output_and_the_reverse(every_layout, count, shift):
    def run(rank):
        size = dist.get_world_size()
        whole = [values(other, (size, count), torch.float32) for other in range(size)]
        at = (rank + shift) % size
        gathered = torch.stack([whole[other][(other + shift) % size] for other in range(size)])
        total = reduced("SUM", whole)[rank]

        x = whole[rank].clone()
        all_gather_single(x, x[at])
        assert_same(x, gathered)
        x = whole[rank].clone()
        dist.all_gather(list(x), x[at])
        assert_same(x, gathered)
        x = whole[rank].clone()
        dist.gather(x[at], list(x) if rank == 0 else None, 0)
        assert_same(x, gathered if rank == 0 else whole[rank])
        x = whole[rank].clone()
        dist.scatter(x[at], list(x) if rank == 0 else None, 0)
        assert_same(x[at], whole[0][rank])
        x = whole[rank].clone()
        reduce_scatter_single(x[at], x)
        assert_same(x[at], total)
        x = whole[rank].clone()
        dist.reduce_scatter(x[at], list(x))
        assert_same(x[at], total)
        x = whole[rank].clone()
        dist.all_to_all_single(x, x)
        assert_same(x, torch.stack([other[rank] for other in whole]))

    every_layout.run(run)


@pytest.mark.parametrize("count", [4, 70_000])
def test_a_rank_that_gathers_everything_into_one_tensor_gets_the_last_block_and_harms_no_other(every_link, count):
    def run(rank):
        size = dist.get_world_size()
        outputs = [torch.empty(count)] * size if rank == 0 else list(torch.empty(size, count))
        dist.all_gather(outputs, torch.full((count,), float(rank)))
        assert [set(x.tolist()) for x in outputs] == [{size - 1 if rank == 0 else r} for r in range(size)]

    every_link.run(run)


def test_a_tensor_that_is_listed_twice_in_a_coalesced_all_reduce_is_summed_once(pair):
    def run(rank):
        x = torch.ones(4)
        dist.group.WORLD.allreduce_coalesced([x, x, x[1:]]).wait()
        assert x.tolist() == [2] * 4

    pair.run(run)


def test_a_collective_writes_parameters_and_inference_tensors_and_bumps_no_version(pair):
    def run(rank):
        weight = torch.nn.Parameter(torch.ones(2, 3).t())
        loss = (weight * weight).sum()
        dist.all_reduce(weight)
        loss.backward()  # it would refuse a weight with a new version
        with torch.inference_mode():
            frozen = torch.ones(2, 3).t()
        dist.all_reduce(frozen, async_op=True).wait()
        assert weight.tolist() == frozen.tolist() == [[2, 2]] * 3

    pair.run(run)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_the_coalescing_manager_batches_each_kind_of_call(pair, asynchronous, device):
    def batch(call, pairs):
        with dist._coalescing_manager(device=device, async_ops=asynchronous) as manager:
            for arguments in pairs:
                call(*arguments)
        manager.wait()
        return [arguments[0].tolist() for arguments in pairs]

    def run(rank):
        mine = [torch.full((2 * n,), rank + 1.0) for n in (1, 2)]
        assert batch(all_gather_single, [(torch.empty(2 * len(x)), x) for x in mine]) == [
            [1, 1, 2, 2],
            [1] * 4 + [2] * 4,
        ]
        assert batch(reduce_scatter_single, [(torch.empty(len(x) // 2), x) for x in mine]) == [[3], [3, 3]]
        assert batch(dist.all_reduce, [(x,) for x in mine]) == [[3] * 2, [3] * 4]

    pair.run(run)


def test_objects_travel_by_every_call_that_takes_them(every_link):
    def run(rank):
        size = dist.get_world_size()
        objects = [{"rank": other, "text": "x" * 70_000 * other} for other in range(size)]
        gathered, at_root, one = [None] * size, [None] * size, [None]
        dist.all_gather_object(gathered, objects[rank])
        dist.gather_object(objects[rank], at_root if rank == 1 else None, dst=1)
        dist.scatter_object_list(one, objects, src=2)
        assert (gathered, one) == (objects, [objects[rank]])
        assert at_root == (objects if rank == 1 else [None] * size)
        shared = list(objects) if rank == 1 else [None] * size
        dist.broadcast_object_list(shared, src=1)
        assert shared == objects
        if rank == 0:
            dist.send_object_list([objects[2]], dst=2)
        elif rank == 2:
            one = [None]
            assert dist.recv_object_list(one, src=0) == 0
            assert one == [objects[2]]

    every_link.run(run)


@pytest.mark.parametrize("monitored", [False, True])
def test_no_rank_leaves_a_barrier_before_the_last_has_entered(every_layout, monitored, tmp_path):
    def run(rank):
        for turn in range(dist.get_world_size()):
            if rank == turn:
                time.sleep(0.02)
                (tmp_path / str(turn)).touch()
            dist.group.WORLD.monitored_barrier() if monitored else dist.barrier()
            assert (tmp_path / str(turn)).exists()

    every_layout.run(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64])
@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_a_sparse_all_reduce_sums_like_a_dense_one(every_link, dtype, sparse_dim):
    def dense(rank):  # rank 1 has no entries at all
        return values(rank, (6, 3), dtype) * (torch.arange(6)[:, None] % (rank + 2) == 0) * (rank != 1)

    def run(rank):
        for asynchronous in False, True:
            tensor = dense(rank).to_sparse(sparse_dim)
            work = dist.group.WORLD.allreduce([tensor]) if asynchronous or dtype in COMPLEX else dist.all_reduce(tensor)
            if work:
                assert work.get_future().wait()[0] is tensor
            assert tensor.is_coalesced()
            assert_same(tensor.to_dense(), reduced("SUM", [dense(other) for other in range(dist.get_world_size())]))

    every_link.run(run)


def test_a_sparse_all_reduce_takes_repeated_indices_and_averages(pair):
    def run(rank):
        tensor = torch.sparse_coo_tensor([[rank, 2, 2]], [2.0, 1.0, 3.0], (4,), check_invariants=True)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        assert tensor.to_dense().tolist() == [1, 1, 4, 0]

    pair.run(run)


def test_the_groups_own_short_forms_work_as_on_gloo(pair):
    def run(rank):
        group, x = dist.group.WORLD, torch.tensor([rank + 1.0])
        group.allreduce(x, op=dist.ReduceOp.MAX).wait()
        group.allreduce([x], dist.ReduceOp.PRODUCT).wait()
        group.reduce(x, 1).wait()
        group.reduce(x, root=0, op=dist.ReduceOp.MIN).wait()
        assert x.item() == (4, 8)[rank]
        group.broadcast(x, root=1).wait()
        group.allgather(both := list(torch.empty(2, 1)), x + rank).wait()
        group.scatter(x, both if rank == 0 else [], 0).wait()
        group.gather(both if rank == 1 else [], 2 * x, 1).wait()
        assert [y.item() for y in both] == ([8, 9], [16, 18])[rank]
        group.reduce_scatter(x, both).wait()
        assert x.item() == (24, 27)[rank]

    pair.run(run)


@pytest.mark.gpu
def test_cuda_tensors_go_through_host_memory(pair):
    def run(rank):
        x = torch.full((300, 1000), rank + 1.0, device="cuda")
        dist.all_reduce(x[:, 1], async_op=True).wait()
        assert x[7, :3].tolist() == [rank + 1, 3, rank + 1]
        all_gather_single(both := torch.empty(2, device="cuda"), x[0, :1])
        assert both.tolist() == [1, 2]
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        assert x[7, :3].tolist() == [1, 3, 1]

    pair.run(run)
