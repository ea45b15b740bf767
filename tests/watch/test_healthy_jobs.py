"""Jobs that work must go on working, and hear nothing. They run under `stop`, where a false alarm would end them."""

import gc
import os
import pickle
import socket
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal._watch import watcher
from tests.backend.calls import all_gather_single
from tests.faults.trials import hold_the_gil, join, waits
from tests.support.ranks import free_port, wait_until
from tests.watch.jobs import GLOO, Watched, await_watching, finish, on_each_backend


def run_quietly(on, main, **options):
    with Watched(on, main, "stop", **options) as job:
        results = job.results()
        assert job.warnings() == []
    return results


def train(model, on, rank, steps=3):
    for step in range(steps):
        model.zero_grad()
        model(on.ones() * (rank + step)).sum().backward()


@waits(4)
@on_each_backend
@pytest.mark.parametrize("env", [{}, {"TORCH_FR_BUFFER_SIZE": "0"}, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}], ids=str)
def test_calls_that_may_differ(on, env):
    def main(rank):
        size = on.size
        if rank:
            all_gather_single(on.ones(4 * size), on.ones())
        else:
            dist.all_gather([on.ones() for _ in range(size)], on.ones())
        dist.all_to_all_single(
            received := on.ones(sum(range(1, size + 1))),
            on.ones((rank + 1) * size),
            [*range(1, size + 1)],
            [rank + 1] * size,
        )
        if on is not GLOO:
            dist.all_gather([on.ones(other + 1) for other in range(size)], on.ones(rank + 1))
        dist.gather(on.ones(), [on.ones() for _ in range(size)] if rank == 0 else None)
        dist.scatter(on.ones(), [on.ones() for _ in range(size)] if rank == 0 else None)
        dist.all_gather_object([None] * size, "x" * 100 * rank)
        if rank < 2:
            operation = dist.P2POp(dist.irecv if rank else dist.isend, on.ones(), 1 - rank)
            for work in dist.batch_isend_irecv([operation] * 2):
                work.wait()
        if on is GLOO:
            dist.monitored_barrier()
            dist.all_reduce(torch.eye(3)[rank].to_sparse())
        if rank:
            dist.all_reduce(on.ones())
        else:
            functional.all_reduce(on.ones(), "sum", dist.group.WORLD).wait()
        dist.all_reduce(on.ones().view(2, 2) if rank and "TORCH_DISTRIBUTED_DEBUG" not in env else on.ones())
        time.sleep(1)
        return finish(received)

    def with_debug_level(rank):
        dist.set_debug_level_from_env()
        join(rank, on.size, backend=on.backend)
        await_watching()
        return main(rank) if "TORCH_DISTRIBUTED_DEBUG" not in env else dist.all_reduce(on.ones()) or 0

    results = run_quietly(on, with_debug_level, env=env, init=False, hasty=True)
    assert len(set(results)) == 1


@waits(4)
def test_a_call_that_gloo_records_under_another_name():
    def main(rank):
        output, whole = GLOO.ones(2), GLOO.ones(6)
        if rank:
            dist.reduce_scatter_tensor(output, whole)
        else:
            output = functional.reduce_scatter_tensor(whole, "sum", 0, dist.group.WORLD)
        return finish(output)

    assert run_quietly(GLOO, main) == [6] * 3


@waits(4)
def test_transfers_that_no_hook_sees_shift_no_comparison():
    def main(rank):
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        for step in range(1, 6):
            if rank < 2:
                (backend.recv if rank else backend.send)([GLOO.ones()], 1 - rank, 0).wait()
            dist.all_reduce(GLOO.ones(step))
            time.sleep(0.3)

    run_quietly(GLOO, main)


@waits(4)
def test_a_thread_that_sends_beside_collectives():
    def main(rank):
        def transfer():
            for _ in range(300 * (rank < 2)):
                (dist.recv if rank else dist.send)(GLOO.ones(), 1 - rank)

        (thread := threading.Thread(target=transfer)).start()
        for step in range(300):
            dist.all_reduce(GLOO.ones(1 + step % 7))
        thread.join()

    run_quietly(GLOO, main)


@waits(4)
@on_each_backend
def test_ddp_with_uneven_inputs(on):
    def main(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4).to(on.device))
        with model.join():
            train(model, on, rank, 2 + 2 * rank)
        return finish(model.module.weight)

    assert len(set(run_quietly(on, main))) == 1


@waits(6)
@on_each_backend
@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard], ids=["DDP", "FSDP2"])
def test_training_gives_the_right_gradients(on, wrap):
    def main(rank):
        train(model := wrap(torch.nn.Linear(4, on.size, bias=False).to(on.device)), on, rank)
        gradient = next(model.parameters()).grad
        return (gradient.full_tensor() if wrap is fully_shard else gradient).mean().item()

    assert run_quietly(on, main) == pytest.approx([2 + on.odd / 2] * on.size)


@waits(15)
@on_each_backend
def test_compiled_code(on):
    def main(rank):
        def traced(tensor):
            dist.all_reduce(tensor := tensor + 1)
            return tensor * 2

        def with_breaks(tensor):
            work = dist.all_reduce(tensor := tensor + 1, async_op=True)
            work.wait()
            dist.all_reduce(tensor)
            return tensor * 2

        whole = torch.compile(traced, backend="eager", fullgraph=True)(on.ones(1))
        broken = torch.compile(with_breaks, backend="eager")(on.ones(1))
        return whole.item(), broken.item()

    assert run_quietly(on, main) == [(4 * on.size, 4 * on.size**2)] * on.size


@waits(4)
@on_each_backend
def test_forked_children_are_not_taken_for_the_rank(on):
    def main(rank):
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        if not (child := os.fork()):
            os._exit(3)
        os.waitpid(child, 0)
        batches = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        total = on.ones(1) * sum(map(int, batches))
        time.sleep(1)
        dist.all_reduce(total)
        return finish(total)

    assert run_quietly(on, main) == [6 * on.size] * on.size


@waits(8)
@on_each_backend
def test_many_groups_that_come_and_go(on):
    def main(rank):
        for number in range(40 if on is GLOO else 4):
            ranks = sorted({number % on.size, (number + 1) % on.size})
            group = dist.new_group(ranks)
            if rank in ranks:
                dist.all_reduce(on.ones(number + 1), group=group)
                if number % 2:
                    dist.destroy_process_group(group)
        dist.destroy_process_group()

    run_quietly(on, main)


@waits(6)
@on_each_backend
def test_init_again_on_the_same_port_frees_each_group_and_watches_the_next(on):
    ports = [free_port() for _ in range(4)]

    def main(rank):
        for number, port in enumerate(ports):
            url = f"tcp://127.0.0.1:{port}"
            dist.init_process_group(on.backend, init_method=url, rank=(rank + number) % on.size, world_size=on.size)
            world = weakref.ref(dist.group.WORLD)
            for _ in range(number + 1):
                dist.all_reduce(on.ones(number + 1))
            if port == ports[-1]:
                dist.all_reduce(on.ones(dtype=torch.int32 if dist.get_rank() == 0 else torch.float32))
            dist.barrier()
            dist.destroy_process_group()
            gc.collect()
            assert world() is None
            socket.create_server(("127.0.0.1", port)).close() if (rank + number) % on.size == 0 else None

    with Watched(on, main, init=False, hasty=True) as job:
        job.results()
        assert "disagree at collective 5\n" in job.message()


@waits(5)
@on_each_backend
@pytest.mark.parametrize(
    "end", [lambda: None, dist.destroy_process_group, lambda: os._exit(0)], ids=["exit", "destroy", "_exit"]
)
def test_a_rank_may_outlast_the_others(on, end):
    def main(rank):
        dist.all_reduce(tensor := on.ones())
        finish(tensor)
        time.sleep(2) if rank == 0 else end()

    with Watched(on, main, "stop") as job:
        assert set(job.exit_codes(range(on.size))) == {0}
        assert job.warnings() == []


@waits(6)
@on_each_backend
def test_a_rank_that_holds_the_gil(on):
    def main(rank):
        hold_the_gil(4 * (rank == on.odd))
        dist.barrier()

    run_quietly(on, main, env={"SHOAL_PEER_TIMEOUT": "3"})


@waits(3)
@on_each_backend
def test_a_group_of_shoals_beside_it(on):
    def main(rank):
        with shoal.cpu_group() as group:
            dist.all_reduce(total := torch.ones(1), group=group)
        dist.all_reduce(on.ones())
        dist.destroy_process_group()
        return total.item()

    assert run_quietly(on, main, hasty=True) == [on.size] * on.size


@waits(6)
def test_reading_the_recorder_frees_none_of_the_programs_older_garbage():
    def main(rank):
        class Garbage:
            def __del__(self):
                freed_on.append(threading.current_thread().name)

        freed_on, (log,) = [], watcher._watcher._logs
        for _ in range(2000):
            dist.all_reduce(GLOO.ones())
        gc.collect()
        gc.set_threshold(700, 10, 10)
        garbage = Garbage()
        garbage.cycle = garbage
        gc.collect(0)  # it is now in the middle generation, like a model that was made a moment ago
        del garbage
        reads = log.source.recorder.reads
        watcher._watcher._node.loop.call(log.read)
        assert (log.source.recorder.reads, gc.get_threshold()[0]) == (reads + 1, 700)
        return list(freed_on)

    assert run_quietly(GLOO._replace(size=1), main) == [[]]


@waits(2)
def test_hooks_change_nothing_else():
    def main(rank):
        class Subclass(dist.ProcessGroup):
            pass

        class Unfinished(dist.Work):
            pass

        Subclass(0, 1).shutdown()
        assert "allreduce" in dist.group.WORLD.allreduce.__doc__
        assert dist.ProcessGroup.allreduce.__name__ == "allreduce"
        with pytest.raises(RuntimeError, match="timed out"):
            Unfinished().wait(timedelta(milliseconds=1))
        with pytest.raises(TypeError, match="incompatible function arguments"):
            dist.group.WORLD.allreduce("text")
        with pytest.raises(RuntimeError, match="invalid root rank"):
            dist.group.WORLD.broadcast(GLOO.ones(), 7)
        dist.group.WORLD.allreduce(tensors=[tensor := GLOO.ones()]).wait()
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        dist.barrier()
        reference = weakref.ref(tensor)
        del tensor
        wait_until(lambda: reference() is None)

    run_quietly(GLOO, main)


@waits(2)
@pytest.mark.parametrize("mode", ["off", ""])
def test_off_does_nothing(mode):
    def main(rank):
        dist.all_reduce(GLOO.ones(dtype=torch.int32 if rank else torch.float32))
        return [thread.name for thread in threading.enumerate()], isinstance(dist.Work.wait.__self__, int)

    with Watched(GLOO, main, mode, hasty=True) as job:
        assert job.results() == [(["MainThread"], False)] * 3
        assert job.warnings() == []


@waits(2)
@pytest.mark.parametrize("env", [{"SHOAL_WATCH": "loud"}, {"SHOAL_INTERFACE": "absent0"}], ids=str)
def test_a_job_goes_on_if_watching_cannot_start(env):
    def main(rank):
        dist.all_reduce(total := GLOO.ones(1), group=dist.new_group())
        return total.item()

    with Watched(GLOO._replace(size=1), main, env=env, hasty=True) as job:
        assert job.results() == [1]
        (text,) = job.said()
    assert "the job goes on without it" in text
    assert next(iter(env)) in text


@waits(5)
def test_a_job_goes_on_if_only_some_ranks_watch():
    def main(rank):
        os.environ["SHOAL_WATCH"] = "stop" if rank < 2 else "off"
        join(rank, 3, backend="gloo")
        dist.all_reduce(total := GLOO.ones(1))
        dist.destroy_process_group()
        return total.item()

    with Watched(GLOO, main, init=False, hasty=True) as job:
        assert job.results() == [3] * 3


@waits(4)
def test_a_job_goes_on_if_watching_fails_later():
    def main(rank):
        if rank == 1:
            torch._C._distributed_c10d._dump_fr_trace = lambda *_: b"a format from the future"
        for _ in range(8):
            dist.barrier()
            time.sleep(0.2)
        time.sleep(rank / 2)

    with Watched(GLOO, main, "stop") as job:
        job.results()
        (text,) = job.warnings()
    assert text.startswith("watching has stopped, and the job goes on without it: UnpicklingError")


@waits(4)
@on_each_backend
def test_all_ranks_may_destroy_their_group_while_they_handle_an_error(on):
    def main(rank):
        try:
            dist.all_reduce(tensor := on.ones())
            finish(tensor)
            time.sleep(rank / 2)
            raise RuntimeError("out of memory")
        except RuntimeError:
            dist.destroy_process_group()
        time.sleep(1)

    run_quietly(on, main)


@waits(10)
@on_each_backend
def test_a_ring_whose_first_batch_waits_for_a_slow_rank(on):
    def main(rank):
        group = dist.new_group()
        time.sleep(8 * (rank == on.odd))
        send = dist.P2POp(dist.isend, on.ones(), (rank + 1) % on.size, group)
        recv = dist.P2POp(dist.irecv, received := on.ones() * 0, (rank - 1) % on.size, group)
        for work in dist.batch_isend_irecv([send, recv]):
            work.wait()
        return finish(received)

    assert run_quietly(on, main) == [4] * on.size


@waits(3)
def test_an_error_of_one_of_shoals_groups_is_not_told_again():
    def main(rank):
        dist.all_reduce(torch.ones(2 if rank == 2 else 1), group=dist.new_group(backend="shoal"))

    with Watched(GLOO, main) as job:
        job.errors(shoal.Mismatch, [2])
        assert job.said() == []


@waits(3)
def test_a_program_may_join_all_threads_and_pickle_os_exit():
    def main(rank):
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join() if thread.name.startswith("shoal") else None
        return pickle.loads(pickle.dumps(os._exit)) is os._exit

    assert run_quietly(GLOO, main) == [True] * 3


@waits(16)
def test_a_group_that_is_built_by_hand_is_not_taken_for_the_first_ranks_of_the_world():
    """Trainers reach an inference server so. Here rank 2 plays the server, and rank 1 has no part."""

    def main(rank):
        if rank != 1:
            store = dist.PrefixStore("side", dist.FileStore(f"{os.environ['TMPDIR']}/side", 2))
            c10d, timeout = dist.distributed_c10d, timedelta(seconds=60)
            side, _ = c10d._new_process_group_helper(
                2, rank // 2, [], dist.Backend("gloo"), store, "side", timeout=timeout
            )
            c10d._world.pg_group_ranks[side] = {0: 0, 1: 1}
            time.sleep(13 * (rank == 2))
            dist.broadcast(torch.ones(4), 0, group=side)
        dist.barrier()

    run_quietly(GLOO, main)


@waits(6)
def test_dynamo_compiles_none_of_watchings_functions():
    def main(rank):
        def step(x):
            dist.barrier()
            return x + 1

        torch.compile(step, backend="eager")(torch.ones(1))
        return [code.co_name for code in (ref() for ref in torch._dynamo.convert_frame.input_codes.seen) if code]

    for compiled in run_quietly(GLOO, main):
        assert "step" in compiled and not {"is_users", "of_caller", "_package"} & set(compiled)
