"""The bits of a result: equal on all ranks and runs, rounded once, and torch's own on every vector path."""

import hashlib
import itertools
import math
import time

import pytest
import torch
import torch.distributed as dist

from shoal._collectives.plan import Builder, buffer
from shoal._core import engine
from tests.backend.calls import reduce_scatter_single
from tests.backend.tensors import (
    COMPLEX,
    FLOATS,
    REDUCTIONS,
    assert_same,
    bits,
    random_bits,
    reduce_op,
    reduced,
    values,
)
from tests.support.ranks import run_ranks

HALVES = [torch.float16, torch.bfloat16]


def noise(seed, count, dtype):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).to(dtype)


def special_values(dtype):
    info = torch.finfo(dtype)
    sizes = [0, 1, 1 + info.eps, info.max, info.tiny, info.tiny * info.eps, math.inf, math.nan]
    return torch.tensor([sign * size for size in sizes for sign in (1, -1)], dtype=dtype)


def digests_of_sums(rank, late):
    """With `late`, the ranks arrive in another order, and another thread does the work."""
    size, digests = dist.get_world_size(), []
    for count, dtype in itertools.product([5, 3001, 400_003], [torch.float32, torch.bfloat16]):
        x, part = noise(rank, count, dtype), torch.empty(count // size, dtype=dtype)
        time.sleep(0.002 * rank * late)
        works = [reduce_scatter_single(part, x[: len(part) * size].clone(), async_op=late)]
        works += [dist.reduce(at_root := x.clone(), 0, async_op=late), dist.all_reduce(x, async_op=late)]
        for work in filter(None, works):
            work.wait()
        digests.append([hashlib.sha1(bits(tensor)).hexdigest() for tensor in (x, part, at_root)])
    return digests


def test_every_rank_gets_the_same_bits_whoever_comes_first(every_layout):
    first = every_layout.run(lambda rank: digests_of_sums(rank, late=False))
    assert len({tuple(sums for sums, *_ in digests) for digests in first}) == 1
    assert every_layout.run(lambda rank: digests_of_sums(rank, late=True)) == first


def test_a_new_job_gets_the_same_bits(trio):
    def run(rank):
        return digests_of_sums(rank, late=False)

    assert run_ranks(3, run, backend="shoal") == trio.run(run)


@pytest.mark.parametrize("layout", ["3 local", "5 local"])
@pytest.mark.parametrize("dtype", HALVES)
def test_within_a_host_16_bit_floats_are_summed_in_float32_and_rounded_once(pool_of, layout, dtype):
    def run(rank):
        size = dist.get_world_size()
        for count, op in itertools.product([300, 150_000], ["SUM", "AVG"]):
            inputs = [noise(other, count, dtype) for other in range(size)]
            for x in inputs:
                x[0] = 60_000  # in float16 their sum overflows, and their average does not
            expected = reduced(op, inputs)
            assert op == "AVG" or not torch.equal(expected, sum(inputs)), "rounding each time must show"
            dist.all_reduce(x := inputs[rank].clone(), reduce_op(op))
            assert_same(x, expected)
            dist.reduce(x := inputs[rank].clone(), 1, reduce_op(op))
            assert_same(x, expected if rank == 1 else inputs[rank])
            reduce_scatter_single(x := torch.empty(count // size, dtype=dtype), inputs[rank], reduce_op(op))
            assert_same(x, expected.chunk(size)[rank])

    pool_of(layout).run(run)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_give_what_torchs_operators_give(trio, dtype):
    def run(rank):
        inputs = list(torch.cartesian_prod(*[special_values(dtype)] * 3).t().contiguous())
        for op in "SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX":
            dist.all_reduce(x := inputs[rank].clone(), reduce_op(op))
            assert_same(x, reduced(op, inputs))

    trio.run(run)


def test_a_thread_that_flushes_subnormals_gets_the_same_sum_as_the_others(pair):
    def run(rank):
        x = torch.tensor([3], dtype=torch.int32).view(torch.float32)
        torch.set_flush_denormal(rank == 0)
        dist.all_reduce(x)
        torch.set_flush_denormal(False)
        return x.view(torch.int32).item()

    assert pair.run(run) == [6, 6]


def test_premul_sum_takes_a_factor_from_each_rank_as_a_number_or_a_tensor(pair):
    def run(rank):
        for turn in range(1, 4):
            factor = torch.tensor([10.0 * turn]) if rank else float(turn)
            dist.all_reduce(x := torch.ones(2), reduce_op("PREMUL_SUM", factor))
            assert x.tolist() == [11 * turn] * 2

    pair.run(run)


@pytest.fixture(scope="module", params=engine.vector_paths())
def kernel(request):
    """Reduces tensors on one vector path, by a plan of one step."""
    core = engine.Engine()
    core.open_channel(1, [0])

    def reduce(op, inputs):
        output, builder, chunk = torch.empty_like(inputs[0]), Builder(), 1 << 16
        sources = [buffer(1 + n) for n in range(len(inputs))]
        builder.step(buffer(0), sources, output.nbytes, chunk, len(inputs) if op == "AVG" else 1)
        names = str(output.dtype).removeprefix("torch."), op.lower().replace("avg", "sum"), request.param
        plan = engine.Plan("", 0, [], builder.plan(chunk).body, chunk, 1, False, 0, names)
        assert core.run(1, plan, tuple(tensor.data_ptr() for tensor in (output, *inputs))) == 0
        return output

    yield reduce
    core.close()


def test_every_vector_path_gives_torchs_result_for_any_bits(kernel):
    for (op, dtype), sources, count in itertools.product(REDUCTIONS, [2, 3], [1, 63, 1500]):
        if op != "PREMUL_SUM":  # the caller multiplies
            make = values if dtype in COMPLEX else random_bits  # torch may fuse a complex product's steps
            inputs = [make(seed, (count + 1,), dtype)[1:] for seed in range(sources)]
            assert_same(kernel(op, inputs), reduced(op, inputs))


@pytest.mark.parametrize("dtype", HALVES)
def test_every_vector_path_rounds_every_16_bit_float_as_torch_does(kernel, dtype):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    others = [every.roll(1), every.roll(1500), *(x.repeat(len(every)) for x in special_values(dtype)[::2])]
    for op, other in itertools.product(["SUM", "AVG", "PRODUCT", "MIN", "MAX"], others):
        assert_same(kernel(op, [every, other]), reduced(op, [every, other]))


def test_every_vector_path_keeps_the_same_bits_of_a_float16_nan(kernel):
    nans = torch.arange(0x7C01, 0x8000).short()
    total = kernel("SUM", [nans.view(torch.float16), torch.ones(len(nans), dtype=torch.float16)])
    assert torch.equal(total.view(torch.int16), nans | 0x200)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_view_is_summed_by_its_values_after_a_plain_tensor_of_its_size(pair, dtype):
    def run(rank):
        group, sums = dist.group.WORLD, []
        opts = dist.AllreduceOptions()
        opts.asyncOp = False
        for view in torch.clone, torch.clone, torch._neg_view, torch.conj, lambda x: x.repeat(2)[::2]:
            inputs = [values(other, (6,), dtype) for other in range(2)]
            inputs[0] = view(inputs[0])
            expected = inputs[0] + inputs[1]
            group.allreduce([inputs[rank]], opts)
            sums.append(torch.equal(inputs[rank], expected))
        return sums

    assert pair.run(run) == [[True] * 5] * 2
