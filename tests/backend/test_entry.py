"""The native entry serves the usual calls, and nothing shows a difference from the general path but the time."""

import contextlib
import gc
import math
import os
import random
import signal
import sys
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal._backend.forms import FORMS
from shoal._backend.native_work import NativeWork
from tests.backend.calls import MOVING, REDUCING, Case
from tests.backend.test_sharding import native_collectives
from tests.backend.test_work import go_ahead
from tests.support.ranks import Job, run_ranks, wait_until

CALLS = [form for form in FORMS if form.name != "monitored_barrier"]
DTYPES = [torch.float32, torch.float32, torch.int32, torch.bfloat16, torch.uint8, torch.complex64]
SHAPES = [(2,), (2,), (1, 2), (2, 2), (4,), ()]
ARENA_BYTES = 4096


class Subclass(torch.Tensor):
    pass


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.clone()


def with_cut_storage(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(max(tensor.nbytes - 1, 0))
    return tensor


# Each makes a tensor with the same dtype and shape, and so with the key of a plain one if it were taken for that.
VARIANTS = [
    lambda tensor: torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point()),
    lambda tensor: tensor.as_subclass(Subclass),
    lambda tensor: tensor.conj(),
    lambda tensor: tensor._neg_view(),
    lambda tensor: tensor.as_strided(tensor.shape, [2 * step for step in tensor.stride()]),
    lambda tensor: tensor.mT if tensor.shape == (2, 2) else tensor,
    lambda tensor: tensor.clone()._lazy_clone(),
    in_inference_mode,
]
# These may be refused on some ranks only.
BAD_VARIANTS = [
    with_cut_storage,
    lambda tensor: tensor.as_strided(tensor.shape, [0] * tensor.dim()),
    lambda tensor: tensor.to("meta"),
    lambda tensor: tensor.view(torch.uint4) if tensor.dtype is torch.uint8 else tensor.real.double(),
    lambda tensor: tensor.new_zeros(3),
    lambda tensor: tensor.new_zeros(0),
    lambda tensor: torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype),
]


class RandomCall:
    """All ranks draw the same call. Its tensors lie in one arena, often over each other, where each rank chooses."""

    def __init__(self, seed, group):
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.arena = torch.frombuffer(bytearray(self.own.randbytes(ARENA_BYTES)), dtype=torch.uint8) % 63 + 1
        self.tensors, self.places = [], []
        self.form = CALLS[seed % len(CALLS)]
        self.dtype, self.shape = self.common.choice(DTYPES), self.common.choice(SHAPES)
        self.root = self.common.randrange(self.size)

    def tensor(self, *outer):
        shape = (*outer, *self.shape)
        nbytes = math.prod(shape) * self.dtype.itemsize
        at = self.own.randrange(0, ARENA_BYTES // 2, 8)
        if self.places and self.own.random() < 0.3:
            at = self.own.choice(self.places) + self.own.randrange(self.size + 1) * self.own.choice([8, nbytes])
        self.places.append(at := at % (ARENA_BYTES // 2) // 8 * 8 if at % self.dtype.itemsize else at)
        tensor = self.arena[at : at + nbytes].view(self.dtype).view(shape)
        if self.own.random() < 0.15:
            tensor = self.own.choice(VARIANTS + BAD_VARIANTS * (self.size == 1))(tensor)
        self.tensors.append(tensor)
        return tensor

    def each(self, count=None):
        return [self.tensor() for _ in range(count or self.size)]

    def data(self):
        one, each, size, is_root = self.tensor, self.each, self.size, self.rank == self.root
        match self.form.name:
            case "allreduce" | "broadcast" | "reduce":
                return [each(1)]
            case "allreduce_coalesced":
                return [each(2)]
            case "allgather":
                return [each()], each(1)
            case "allgather_coalesced":
                return [each(2) for _ in range(size)], each(2)
            case "all_gather_single" | "gather_single":
                return one(size), one()
            case "all_gather_single_coalesced":
                return [one(size), one(size)], each(2)
            case "reduce_scatter":
                return each(1), [each()]
            case "reduce_scatter_single":
                return one(), one(size)
            case "reduce_scatter_single_coalesced":
                return each(2), [one(size), one(size)]
            case "gather":
                return [each()] if is_root else [], each(1)
            case "scatter":
                return each(1), [each()] if is_root else []
            case "alltoall":
                return each(), each()
            case "all_to_all_single":
                rows = [[self.common.randrange(3) for _ in range(size)] for _ in range(size)]
                sent, received = rows[self.rank], [row[self.rank] for row in rows]
                uneven = self.common.random() < 0.5
                return (
                    (one(sum(received)), one(sum(sent)), received, sent) if uneven else (one(size), one(size), [], [])
                )
        return ()

    def start(self):
        if self.form.options is int:
            return self.start_transfer()
        options = self.form.options()
        options.asyncOp = self.common.random() < 0.5
        if hasattr(options, "rootRank"):
            options.rootRank = self.root
        if hasattr(options, "reduceOp"):
            options.reduceOp = self.common.choice([*[dist.ReduceOp.SUM] * 3, dist.ReduceOp.MAX, dist.ReduceOp.AVG])
        method, data = getattr(self.group, self.form.name), self.data()
        return [method(*data, opts=options) if self.own.random() < 0.3 else method(*data, options)]

    def start_transfer(self):
        """Around the ring of ranks. The other half of each pair is plain."""
        tag, tensor = self.common.choice([0, 5, 1 << 40]), self.tensor()
        other = self.arena[-64:].view(tensor.dtype)[: tensor.numel()]
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        if self.form.name == "send":
            return [self.group.send([tensor], after, tag), self.group.recv([other], before, tag)]
        source = [before] if self.form.name == "recv" else []
        return [getattr(self.group, self.form.name)([tensor], *source, tag), self.group.send([other], after, tag)]

    def observe(self):
        """Whether the call took the native entry, and all that it has done."""
        log, engine = self.group.impl.log, self.group.impl.node.engine
        before, is_native = engine.ops_started(), False
        try:
            works = self.start()
            is_native = type(works[0]) is NativeWork
            assert all(work.wait() for work in works)
            numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}
            outcome = [numbers[id(tensor)] for tensor in works[0].result()]
        except (ValueError, TypeError, RuntimeError) as error:
            assert not isinstance(error, shoal.Error)
            outcome = type(error), str(error)
        ops = [(op.signature, op.site, op.peer, op.tag) for op in log.recent(engine.ops_started() - before)]
        return is_native, (outcome, ops, self.arena.numpy().tobytes(), list(map(state_of, self.tensors)))


def state_of(tensor):
    is_readable = (
        tensor.is_cpu and tensor.dtype is not torch.uint4 and tensor.untyped_storage().nbytes() >= tensor.nbytes
    )
    has_values = is_readable and not tensor._is_zerotensor()
    return tensor.is_inference() or tensor._version, has_values and str(tensor.tolist())


@contextlib.contextmanager
def general_path_only(group):
    entry, group.entry = group.entry, None
    try:
        yield
    finally:
        group.entry = entry


@pytest.mark.parametrize(("layout", "calls"), [("1 local", 2000), ("3 local", 500)])
def test_the_native_entry_and_the_general_path_agree(pool_of, layout, calls):
    def run(rank):
        group, native, general = dist.group.WORLD, Counter(), Counter()
        for seed in range(calls):
            seen = []
            for path in (contextlib.nullcontext(), general_path_only(group)):
                with path:
                    seen.append((call := RandomCall(seed, group)).observe())
            assert seen[0][1] == seen[1][1], f"seed {seed}: {call.form.name}"
            assert not seen[1][0]
            (native if seen[0][0] else general)[call.form.name] += 1
        assert sorted(native) == sorted(form.name for form in CALLS)
        assert general.total() > calls / 10

    pool_of(layout).run(run)


def test_no_python_of_shoals_runs_in_a_usual_call(pair):
    def run(rank):
        def calls():
            for kind in REDUCING + MOVING:
                if "coalesced" not in kind:  # torch asks those for a future
                    Case(kind).check()
                    Case(kind, asynchronous=True).check()
            dist.barrier()
            dist.all_reduce(torch.nn.Parameter(torch.ones(3)))
            total = functional.all_reduce(torch.ones(2), "sum", name)  # torch's C++ calls the entry, and its work
            assert functional.wait_tensor(total).tolist() == [2, 2]

        files, functional, name = set(), native_collectives(), dist.group.WORLD.group_name
        for profile in (None, lambda frame, *_: files.add((frame.f_code.co_filename, frame.f_code.co_name))):
            sys.setprofile(profile)
            calls()
            sys.setprofile(None)
        assert "all_reduce" in {name for _, name in files}
        return {name for file, name in files if file.startswith(os.path.dirname(shoal.__file__))}

    assert pair.run(run) == [{"rank", "size"}] * 2  # which torch's wrappers ask for


def test_the_backend_leads_to_the_entry_too(pair):
    def run(rank):
        work = dist.group.WORLD.backend.allreduce([torch.ones(1)])
        return type(work) is NativeWork, work.result()[0].item()

    assert pair.run(run) == [(True, 2)] * 2


def test_a_lazy_clone_is_written_and_its_original_is_not(pair):
    def run(rank):
        dist.all_reduce(original := torch.ones(4))
        dist.all_reduce(clone := original._lazy_clone())
        return original.tolist(), clone.tolist()

    assert pair.run(run) == [([2] * 4, [4] * 4)] * 2


def test_a_work_that_is_reused_keeps_nothing_of_its_last_call(pair):
    def run(rank):
        for _ in range(3):
            output, tensor = torch.zeros(2), torch.ones(1)
            work = dist.group.WORLD.all_gather_single(output, tensor)
            assert type(work) is NativeWork
            references = [weakref.ref(each) for each in (tensor, output, work)]
            del tensor, output
            work.wait()
            assert [reference() is None for reference in references] == [True, False, False]
            del work
            assert [reference() for reference in references] == [None] * 3
        works = [dist.all_reduce(torch.tensor([n]), async_op=True) for n in range(200)]  # more than are kept
        assert [work.result()[0].item() for work in works] == list(range(0, 400, 2))

    pair.run(run)


def test_a_work_that_its_own_tensor_refers_to_is_collected(pair):
    def run(rank):
        tensor = torch.ones(1)
        tensor.work = dist.all_reduce(tensor, async_op=True)
        tensor.work.wait()
        reference = weakref.ref(tensor)
        del tensor
        gc.collect()
        assert reference() is None

    pair.run(run)


@pytest.mark.parametrize("count", [1, 10_000_000])
def test_a_dropped_work_keeps_its_tensor_until_it_has_ended_and_no_longer(pair, count):
    def run(rank):
        if rank == 0:
            reference = weakref.ref(tensor := torch.ones(count))
            dist.all_reduce(tensor, async_op=True)
            del tensor
            assert reference() is not None
        go_ahead(rank)
        wait_until(lambda: reference() is None) if rank == 0 else dist.all_reduce(torch.ones(count))

    pair.run(run)


def test_a_call_that_goes_through_a_copy_sees_the_result_of_an_earlier_native_one(pair):
    def run(rank):
        tensor = torch.ones(2, 2)
        if rank == 1:
            go_ahead(rank)
        works = [dist.all_reduce(view, async_op=True) for view in (tensor, tensor[:, 0], tensor)]
        assert type(works[0]) is NativeWork
        if rank == 0:
            go_ahead(rank)
        works[-1].wait()
        return tensor.tolist()

    assert pair.run(run) == [[[8, 4]] * 2] * 2


def test_a_native_wait_may_race_with_the_general_work_that_takes_over(pair):
    def run(rank):
        interval, calls = sys.getswitchinterval(), []
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(2) as threads:
            for turn in range(300):
                work = dist.all_reduce(torch.tensor([turn]), async_op=True)
                waits = [threads.submit(work.wait) for _ in range(2)]
                time.sleep(turn % 3 * 1e-5)
                chained = work.get_future().then(lambda done: calls.append(done.value()[0].item()))
                assert all(wait.result() for wait in waits)
                chained.wait()
        sys.setswitchinterval(interval)
        assert calls == list(range(0, 600, 2))
        wait_until(lambda: not dist.group.WORLD.impl.log.unsettled)

    pair.run(run)


def test_a_line_that_always_waited_at_once_still_advances_when_it_does_not(pair):
    def run(rank):
        tensor = torch.ones(300_000)
        for waits in [*[True] * 20, False]:
            work = dist.all_reduce(tensor.fill_(1), async_op=True)
            work.wait() if waits else wait_until(lambda: tensor.eq(2).all())

    pair.run(run)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_signal_handler_that_raises_ends_a_blocking_call_and_only_the_wait_of_another(asynchronous):
    def run(rank):
        if rank == 1:
            time.sleep(60)
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        engine = dist.group.WORLD.impl.node.engine

        def interrupt():
            wait_until(lambda: any(op.waiters for op in engine.pending()))
            signal.raise_signal(signal.SIGALRM)

        threading.Thread(target=interrupt).start()
        with pytest.raises(ZeroDivisionError):
            dist.all_reduce(torch.ones(1), async_op=asynchronous).wait()
        pending = [op.waiters for op in engine.pending()]
        dist.group.WORLD.abort()
        return pending

    with Job(2, run, backend="shoal") as job:
        assert job.results([0]) == [[[]] * asynchronous]


def test_the_layouts_are_measured_whatever_modes_are_active():
    def run(rank):
        with torch.device("meta"), torch.inference_mode(), torch._subclasses.FakeTensorMode():
            dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
        return type(dist.all_reduce(torch.ones(1), async_op=True)) is NativeWork

    assert run_ranks(1, run) == [True]


def test_without_dlpacks_exchange_api_the_general_path_serves():
    def run(rank):
        torch.Tensor.__dlpack_c_exchange_api__ = None
        dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
        Case("all_gather").check()
        return type(dist.all_reduce(torch.ones(1), async_op=True)) is NativeWork

    assert run_ranks(1, run) == [False]


def test_splits_and_ranks_that_are_given_as_tensors_are_read_in_every_call():
    def run(rank):
        seen = []
        for wrap in torch.tensor, lambda counts: list(torch.tensor(counts)):
            for own in 1, 3:
                splits, output = [own, 4 - own][:: -1 if rank else 1], torch.zeros(4, dtype=torch.int64)
                dist.all_to_all_single(output, torch.arange(4) + 10 * rank, wrap(splits), wrap(splits))
                seen.append(output.tolist())
        sends = [dist.isend(other + 100, other) for other in torch.tensor([1, 0])] if rank == 0 else []
        dist.irecv(received := torch.tensor(0), 0).wait()
        return seen, int(received), all(send.wait() for send in sends)

    assert run_ranks(2, run, backend="shoal") == [
        ([[0, 10, 11, 12], [0, 1, 2, 10]] * 2, 100, True),
        ([[1, 2, 3, 13], [3, 11, 12, 13]] * 2, 101, True),
    ]
