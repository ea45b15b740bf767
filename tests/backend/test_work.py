"""Work finishes exactly once, with a result or an error, and that wakes every waiter and callback."""

import contextlib
import ctypes
import gc
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shoal
from tests.support.ranks import Job, run_ranks, wait_until


def go_ahead(rank):
    """Rank 1 goes on when rank 0 has come here."""
    dist.send(torch.ones(1), 1, tag=99) if rank == 0 else dist.recv(torch.ones(1), 0, tag=99)


def test_a_work_tells_its_state_before_and_after(pair):
    def run(rank):
        x = torch.ones(3)
        if rank == 0:
            work = dist.all_reduce(x, async_op=True)
            assert (work.is_completed(), work.exception(), work.get_future().done()) == (False, None, False)
        go_ahead(rank)
        if rank == 1:
            work = dist.all_reduce(x, async_op=True)
        assert isinstance(work, dist.Work)
        assert work.wait() is work.wait() is True
        assert (work.is_completed(), work.is_success(), work.exception()) == (True, True, None)
        assert work.result()[0] is work.get_future().wait()[0] is x
        assert x.tolist() == [2] * 3

    pair.run(run)


def test_the_work_of_a_recv_names_its_source_and_no_other_work_does(pair):
    def run(rank):
        x = torch.ones(1)
        if rank == 0:
            return dist.irecv(x).source_rank()
        with pytest.raises(RuntimeError, match="only the work of a recv"):
            dist.isend(x, 0).source_rank()

    assert pair.run(run)[0] == 1


def test_a_wait_that_times_out_names_the_late_rank_and_may_be_repeated(pair, tmp_path):
    def run(rank):
        x = torch.ones(1)
        if rank == 0:
            work = dist.all_reduce(x, async_op=True)
            with pytest.raises(shoal.Timeout) as caught:
                work.wait(timedelta(milliseconds=50))
            assert (caught.value.ranks, work.is_completed()) == ([1], False)
            (tmp_path / "timed out").touch()
        wait_until((tmp_path / "timed out").exists)
        work.wait() if rank == 0 else dist.all_reduce(x)
        return x.item()

    assert pair.run(run) == [2, 2]


def test_a_timeout_in_the_options_of_a_blocking_call_is_honoured_however_often_the_call_has_worked():
    def run(rank):
        options = dist.AllreduceOptions()
        options.asyncOp, options.timeout = False, timedelta(seconds=0.5)
        for _ in range(3):
            dist.all_reduce(torch.ones(1))
        if rank == 1:
            time.sleep(60)
        dist.group.WORLD.allreduce([torch.ones(1)], options)

    with Job(2, run, backend="shoal") as job:
        assert isinstance(job.outcomes([0], timeout=20)[0].error, shoal.Timeout)


def test_a_monitored_barrier_with_no_time_at_all_times_out():
    def run(rank):
        time.sleep(60) if rank else dist.group.WORLD.monitored_barrier(timedelta(0))

    with Job(2, run, backend="shoal") as job:
        assert isinstance(job.outcomes([0], timeout=20)[0].error, shoal.Timeout)


@pytest.mark.parametrize("strided", [False, True])
def test_is_completed_turns_true_without_a_wait(every_pair, strided):
    def run(rank):
        x = torch.ones(500_000, 2)[:, 0] if strided else torch.ones(500_000)
        wait_until(dist.all_reduce(x, async_op=True).is_completed)
        assert x.eq(2).all()
        wait_until((dist.isend(x + 1, 1) if rank == 0 else dist.irecv(x, 0)).is_completed)
        assert x.eq(2 + rank).all()

    every_pair.run(run)


def test_a_dropped_work_completes_and_then_lets_go_of_its_tensors(every_pair):
    def run(rank):
        kept = torch.ones(300_000, 2)[:, 0]
        if rank == 0:
            dropped = torch.ones(300_000)
            dist.all_reduce(dropped, async_op=True).get_future()
            dist.all_reduce(kept, async_op=True)
            reference = weakref.ref(dropped)
            del dropped
            gc.collect()
            torch.full((300_000,), 7.0)  # it would get the memory, had that been freed
        go_ahead(rank)
        if rank == 1:
            dist.all_reduce(x := torch.ones(300_000))
            dist.all_reduce(kept)
            assert x.eq(2).all()
        else:
            wait_until(lambda: reference() is None)
        wait_until(lambda: kept.eq(2).all())

    every_pair.run(run)


def test_async_work_advances_while_python_holds_the_gil(every_pair, tmp_path):
    def run(rank):
        x, libc, finished = torch.ones(4_000_000), ctypes.PyDLL(None), tmp_path / "finished"
        if rank == 1:
            dist.all_reduce(x)
            return finished.touch()
        work, interval = dist.all_reduce(x, async_op=True), sys.getswitchinterval()
        path, deadline = bytes(finished), time.monotonic() + 20
        sys.setswitchinterval(1000)
        while (missing := libc.access(path, 0)) and time.monotonic() < deadline:
            libc.usleep(1000)
        sys.setswitchinterval(interval)
        assert not missing
        work.wait()

    every_pair.run(run)


def test_the_future_is_done_as_soon_as_wait_returns(pair):
    def run(rank):
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-6)
        for turn in range(1500):
            work = dist.all_reduce(torch.ones(2, 2)[:, 0], async_op=True)
            future = work.get_future()
            if turn % 2 == rank:
                time.sleep(0)
            while turn % 3 == 0 and not work.is_completed():
                pass
            work.wait()
            assert future.value()[0].tolist() == [2, 2]
        sys.setswitchinterval(interval)

    pair.run(run)


@pytest.mark.parametrize("ending", ["result", "death", "abort"])
def test_the_end_of_a_work_wakes_every_waiter_and_calls_each_callback_once(ending):
    def run(rank):
        if rank == 1:
            go_ahead(rank)
            if ending == "death":
                ctypes.CDLL(None)._exit(1)
            return dist.all_reduce(torch.ones(1)) if ending == "result" else time.sleep(60)
        work, calls = dist.all_reduce(torch.ones(1), async_op=True), []
        future = work.get_future()
        future.add_done_callback(lambda _: calls.append("added"))
        chained = future.then(lambda done: (calls.append("chained"), done.value()))
        with ThreadPoolExecutor(5) as threads:
            waiters = [threads.submit(wait) for wait in (work.wait, work.wait, work.result, future.wait, chained.wait)]
            wait_until(lambda: all(waiter.running() for waiter in waiters))
            dist.group.WORLD.abort() if ending == "abort" else go_ahead(rank)
        work.get_future().add_done_callback(lambda _: calls.append("late"))
        assert sorted(calls) == ["added", "chained", "late"]
        assert (work.is_completed(), work.is_success()) == (True, ending == "result")
        errors = [work.exception(), *(waiter.exception() for waiter in waiters)]
        return [type(error) for error in errors[:-1]], str(errors[-1])

    with Job(2, run, backend="shoal") as job:
        kinds, chained = job.results([0])[0]
    assert set(kinds) == {{"result": type(None), "death": shoal.PeerLost, "abort": shoal.Error}[ending]}
    assert {"result": "None", "death": "rank 1", "abort": "aborted"}[ending] in chained


def test_wait_all_raises_when_a_work_has_failed():
    def start():
        return [dist.irecv(torch.ones(1), 0).get_future()]

    def run(rank):
        futures = start()
        dist.group.WORLD.abort()
        with pytest.raises(RuntimeError, match="aborted"):
            torch.futures.wait_all(futures)

    run_ranks(1, run, backend="shoal")


def test_a_callback_may_make_a_call_wait_for_it_and_raise(pair):
    def run(rank):
        def again(done):
            work.wait()
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0].item()

        work = dist.all_reduce(torch.ones(1), async_op=True)
        broken = work.get_future().then(lambda _: 1 / 0)
        assert work.get_future().then(again).wait() == 4
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            broken.wait()
        assert work.is_success()

    pair.run(run)


def test_a_callback_on_shoals_thread_may_block_on_a_chained_future_of_its_own(pair):
    def run(rank):
        def again(_):
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda done: done.value())
            go_ahead(rank)
            return future.wait()[0].item()

        if rank == 1:
            for _ in range(2):
                go_ahead(rank)
                dist.all_reduce(torch.ones(1))
            return 2
        chained = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        go_ahead(rank)
        return chained.wait()

    assert pair.run(run) == [2, 2]


def test_wait_returns_only_after_the_callbacks(pair):
    def run(rank):
        if rank == 1:
            go_ahead(rank)
            return dist.all_reduce(torch.ones(1))
        work, stages = dist.all_reduce(torch.ones(1), async_op=True), []
        work.get_future().then(lambda _: (stages.append("begun"), time.sleep(0.1), stages.append("ended")))
        go_ahead(rank)
        wait_until(lambda: stages)
        work.wait()
        assert stages == ["begun", "ended"]

    pair.run(run)


def signal_on_entering(function, handler):
    """Sends this thread a real signal when it next enters a function of this name."""

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name == function:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, lambda *_: handler())
    sys.setprofile(watch)


@pytest.mark.parametrize("call", ["irecv", "isend", "all_reduce"])
def test_a_signal_handler_that_raises_as_an_op_starts_leaves_no_op_running_on_freed_memory(call):
    def run(rank):
        if rank == 1:
            time.sleep(60)
        x = torch.ones(100_000, 2)[:, 0]  # no handler runs inside the native entry
        signal_on_entering("_track", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dist.all_reduce(x, async_op=True) if call == "all_reduce" else getattr(dist, call)(x, 1)
        return len(dist.group.WORLD.impl.node.engine.pending())

    with Job(2, run, backend="shoal") as job:
        assert job.results([0]) == [0]


@pytest.mark.parametrize("action", ["destroy", "exit"])
def test_a_signal_handler_that_runs_during_the_copy_back_neither_hangs_nor_loses_the_result(action):
    def run(rank):
        x = torch.zeros(2, 2)[:, 0]
        if rank == 1:
            wait_until(lambda: dist.group.WORLD.get_group_store().check(["waiting"]))
            return dist.send(torch.ones(2), 0)
        work = dist.irecv(x, 1)
        chained = work.get_future().then(lambda done: done.value()[0].tolist())
        engine, store = dist.group.WORLD.impl.node.engine, dist.group.WORLD.get_group_store()
        threading.Thread(
            target=lambda: (wait_until(lambda: engine.pending()[0].waiters), store.set("waiting", ""))
        ).start()
        signal_on_entering("finish", dist.destroy_process_group if action == "destroy" else sys.exit)
        with pytest.raises(SystemExit) if action == "exit" else contextlib.nullcontext():
            work.wait()
        assert (chained.wait(), dist.is_initialized()) == ([1, 1], action == "exit")

    run_ranks(2, run, backend="shoal")


def test_works_may_be_awaited_in_any_order(every_link):
    def run(rank):
        tensors = [torch.full((count,), float(n)) for n, count in enumerate([1, 300_000, 70, 50_000] * 5)]
        works = [dist.all_reduce(x, async_op=True) for x in tensors]
        dist.barrier() if rank % 2 else dist.barrier(async_op=True).wait()
        for n, work in list(enumerate(works))[:: 1 if rank else -1]:
            assert work.result()[0].eq(n * dist.get_world_size()).all()

    every_link.run(run)


def test_destroying_a_group_fails_the_recv_that_another_thread_waits_in():
    def run(rank):
        work = dist.irecv(torch.ones(1), 0)
        threading.Timer(0.05, dist.destroy_process_group).start()
        with pytest.raises(shoal.Error, match="has been destroyed"):
            work.wait()

    run_ranks(1, run, backend="shoal")


def test_calls_show_in_torchs_profiler():
    def run(rank):
        x = torch.ones(2)
        dist.all_reduce(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            dist.all_reduce(x)
            dist.broadcast(x, 0, async_op=True).wait()
        return sorted((e.name, e.input_shapes, e.is_async) for e in profile.events() if "shoal" in e.name)

    assert (
        run_ranks(2, run, backend="shoal")
        == [[("shoal:all_reduce", [[2]], True), ("shoal:broadcast", [[2]], True)]] * 2
    )
