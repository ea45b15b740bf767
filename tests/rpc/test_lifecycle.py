import os
import signal as signals
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal import rpc
from tests.rpc.test_rrefs import keep
from tests.rpc.workers import (
    Thing,
    count_living,
    echo,
    event,
    meeting_point,
    run_workers,
    signal,
    start,
    wait_for,
)
from tests.support.ranks import Job, free_port, run_ranks, wait_until


def names():
    return [info.name for info in rpc._get_current_rpc_agent().get_worker_infos()]


def relay(hops):
    """Nobody waits for these calls."""
    time.sleep(0.002)
    if hops:
        other = (rpc.get_worker_info().id + 1) % 3
        rpc.rpc_async(other, int).then(lambda _: rpc.remote(other, relay, (hops - 1,)))
    else:
        signal("arrived")


def test_a_graceful_shutdown_waits_for_calls_that_calls_started():
    def main(rank):
        start(rank, 3, url)
        if rank == 0:
            relay(30)
        rpc.shutdown()
        return event("arrived").is_set()

    with meeting_point() as url:
        assert run_ranks(3, main) == [True, False, False]


def test_a_graceful_shutdown_lets_a_call_that_timed_out_finish():
    def work():
        time.sleep(0.3)
        rpc.rpc_sync("w0", signal, ("finished",))

    def main(rank):
        start(rank, 2, url)
        if rank == 0:
            rpc.remote("w1", work, timeout=0.05)
        rpc.shutdown()
        return event("finished").is_set()

    with meeting_point() as url:
        assert run_ranks(2, main) == [True, False]


def test_a_shutdown_that_times_out_names_who_is_missing_and_stops():
    def main(rank):
        start(rank, 2, url)
        if rank == 0:
            with pytest.raises(shoal.Timeout, match=r'worker "w1".* to call shutdown') as caught:
                rpc.shutdown(timeout=0.1)
            return caught.value.ranks, rpc._is_current_rpc_agent_set()
        wait_until(lambda: names() == ["w1"])
        rpc.shutdown()

    with meeting_point() as url:
        assert run_ranks(2, main)[0] == ([1], False)


def test_an_abrupt_shutdown_fails_the_calls_on_both_sides():
    def main(rank):
        start(rank, 2, url)
        future = rpc.rpc_async(1 - rank, rpc.functions.async_execution(lambda: torch.futures.Future()))
        dist.barrier()
        if rank == 0:
            rpc.shutdown(graceful=False)
        with pytest.raises(shoal.Error, match="shut down") as caught:
            future.wait()
        if rank == 1:
            rpc.shutdown()
        return caught.type

    with meeting_point() as url:
        assert run_ranks(2, main, backend="gloo") == [shoal.Error, shoal.PeerLost]


@pytest.mark.parametrize("scheme", ["env", "file"])
def test_rpc_starts_again_after_shutdown_and_leaves_no_thread(scheme):
    def main(rank):
        old = None
        for round_ in range(4):
            if scheme == "env":
                rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
            else:
                start(rank, 2, url)
            with pytest.raises(shoal.Error, match="already initialized"):
                rpc.init_rpc("again")
            if old:
                for use in old.to_here, lambda old=old: rpc.rpc_sync(rank, echo, (old,)):
                    with pytest.raises(shoal.Error, match="ended with RPC's shutdown"):
                        use()
            old = rpc.remote(1 - rank, Thing, (round_,))
            assert old.rpc_sync().get() == round_
            rpc.shutdown()
            assert count_living() == 0
            with pytest.raises(shoal.Error, match="has not been initialized"):
                rpc.api._require_initialized(int)()
        return [thread.name for thread in threading.enumerate()]

    with meeting_point() as url:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        assert run_ranks(2, main, env=env) == [["MainThread"]] * 2


def test_rpc_runs_beside_a_process_group_with_other_ranks():
    def main(rank):
        for _ in range(2):
            start(1 - rank, 2, url)
            total = torch.tensor([rpc.rpc_sync(rank, dist.get_rank)])
            dist.all_reduce(total)
            rpc.shutdown()
            dist.all_reduce(total)
        return total.item()

    with meeting_point() as url:
        assert run_ranks(2, main, backend="gloo") == [2, 2]


def test_all_gather_and_barrier_serve_everyone_or_a_subset():
    def main(rank):
        pair = {f"w{rank}", f"w{rank ^ 1}"}
        rpc.api._barrier(pair)
        with pytest.raises(ValueError, match="not among"):
            rpc.api._all_gather(0, {f"w{rank ^ 1}"})
        return rpc.api._all_gather(rank), rpc.api._all_gather(rpc.RRef(rank), pair)[f"w{rank ^ 1}"].to_here()

    everyone = {f"w{rank}": rank for rank in range(4)}
    assert run_workers(4, main) == [(everyone, rank ^ 1) for rank in range(4)]


def test_64_workers_run_on_one_host():
    def main(rank):
        return sum(torch.futures.wait_all([rpc.rpc_async(other, echo, (other,)) for other in range(64)]))

    assert run_workers(64, main) == [sum(range(64))] * 64


@pytest.mark.parametrize("size", [2, None])
def test_two_workers_cannot_share_a_name(size):
    def main(rank):
        wait_until(lambda: size or rank == 0 or Path(f"{url[7:]}.0").exists())
        try:
            options = rpc.RpcBackendOptions(init_method=url)
            rpc.init_rpc("twin", rank=rank, world_size=size, rpc_backend_options=options)
        except shoal.Error as error:
            return str(error)
        finally:
            Path(f"{url[7:]}.{rank}").touch()
        wait_until(Path(f"{url[7:]}.1").exists)
        rpc.shutdown()

    with meeting_point() as url:
        first, second = run_ranks(2, main)
    assert '"twin" is not unique: ranks 0 and 1' in second and first == (second if size else None)


def test_workers_join_together_and_leave_together():
    def main(rank):
        start(rank, None, url)
        wait_until(lambda: len(names()) == 6)
        results = [rpc.remote(other, echo, (other,)).to_here() for other in range(6)]
        dist.barrier()
        rpc.shutdown()
        return results

    with meeting_point() as url:
        assert run_ranks(6, main, backend="gloo") == [list(range(6))] * 6


@pytest.mark.parametrize("store", ["file", "tcp"])
def test_a_name_comes_back_after_its_worker_left_or_died(store):
    def server(_):
        start(0, None, url)
        wait_for("done")
        rpc.shutdown()

    def visitor(_):
        for _ in range(2):
            start(1, None, url)
            assert names() == ["w0", "w1"]
            wait_until(lambda: rpc.rpc_sync("w0", count_living) == 0)
            keep(rpc.remote("w0", Thing))
            assert rpc.rpc_sync("w0", lambda: rpc.rpc_sync("w1", os.getpid)) == os.getpid()
            rpc.shutdown()

    def victim(_):
        start(1, None, url)
        keep(rpc.rpc_sync("w0", lambda: rpc.RRef(Thing())))
        os.kill(os.getpid(), signals.SIGKILL)

    def last(_):
        start(2, None, url)
        with pytest.raises(shoal.PeerLost, match="w1"):
            rpc.rpc_sync("w0", lambda: rpc.rpc_sync("w1", int))
        rpc.rpc_sync("w0", signal, ("done",))
        rpc.shutdown()

    with meeting_point() as url:
        url = url if store == "file" else f"tcp://127.0.0.1:{free_port()}"
        with Job(1, server) as job:
            with Job(1, lambda _: (start(3, None, url), wait_until(lambda: "w0" in names()), rpc.shutdown())) as j:
                j.results()
            run_ranks(1, visitor)
            with Job(1, victim) as dying:
                assert not dying.outcomes()[0].returned
            run_ranks(1, visitor)
            run_ranks(1, last)
            job.results()


def test_a_worker_that_leaves_first_answers_what_it_was_asked():
    def main(rank):
        start(rank, None, url)
        if rank == 1:
            wait_for("leave")
            return rpc.shutdown()
        wait_until(lambda: "w1" in names())
        slow = rpc.rpc_async("w1", lambda: (signal("leave"), time.sleep(0.3), rpc.rpc_sync("w0", echo, (5,)))[2])
        wait_until(lambda: names() == ["w0"])
        with pytest.raises(shoal.PeerLost, match="w1"):
            rpc.rpc_sync("w1", int)
        result = slow.wait()
        rpc.shutdown()
        return result

    with meeting_point() as url:
        assert run_ranks(2, main)[0] == 5


def test_a_script_that_never_calls_shutdown_exits_cleanly():
    script = """
import torch
from shoal import rpc
rpc.init_rpc("alone", rank=0, world_size=1, rpc_backend_options=rpc.RpcBackendOptions(init_method=URL))
def square(x): return x * x
kept = rpc.remote("alone", square, (torch.tensor(3),))
futures = [rpc.rpc_async("alone", square, (i,)).then(lambda f: f.wait()) for i in range(500)]
print(kept.to_here().item())
"""
    with meeting_point() as url:
        done = subprocess.run([sys.executable, "-c", f"URL = {url!r}{script}"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "9\n", "")


def test_torchs_own_options_backend_and_worker_info_are_accepted():
    def main(rank):
        theirs = torch.distributed.rpc
        options = theirs.TensorPipeRpcBackendOptions(
            init_method=url, rpc_timeout=7, num_worker_threads=3, _transports=["uv"], _channels=["basic"]
        )
        options.set_device_map("w0", {"cpu": "cpu"})
        rpc.init_rpc("w0", theirs.BackendType.TENSORPIPE, 0, 1, options)
        answer = rpc.rpc_sync(theirs.WorkerInfo("w0", 0), echo, (torch.ones(1),)).item()
        facts = answer, rpc.get_rpc_timeout(), rpc._get_debug_info()["agent.thread_pool_size"]
        rpc.shutdown()
        return facts

    with meeting_point() as url:
        assert run_ranks(1, main) == [(1, 7, "3")]


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("rpc_timeout", timedelta(seconds=1), TypeError),
        ("rpc_timeout", -1, ValueError),
        ("rpc_timeout", float("nan"), ValueError),
        ("init_method", None, TypeError),
        ("init_method", "localhost:29500", ValueError),
        ("num_worker_threads", 2.0, TypeError),
        ("num_worker_threads", 0, ValueError),
        ("device_maps", [], TypeError),
        ("device_maps", {"w1": {0: 1, 1: 1}}, ValueError),
        ("device_maps", {"w1": {"gpu": 1}}, ValueError),
        ("devices", "cuda:0", TypeError),
        ("devices", ["cpu"], ValueError),
        ("_transports", "uv", TypeError),
        ("_channels", [1], TypeError),
    ],
)
def test_a_wrong_option_is_an_error_that_names_it(option, value, error):
    with pytest.raises(error, match=option):
        rpc.TensorPipeRpcBackendOptions(**{option: value})
    with pytest.raises(error, match=option):
        setattr(rpc.TensorPipeRpcBackendOptions(), option, value)


def test_device_maps_add_up_and_are_checked_against_the_workers():
    options = rpc.TensorPipeRpcBackendOptions(device_maps={"w1": {0: 1}})
    options.set_device_map("w1", {"cuda:1": torch.device("cuda", 0)})
    assert {source.index: target.index for source, target in options.device_maps["w1"].items()} == {
        0: 1,
        1: 0,
    }
    with pytest.raises(ValueError, match="already maps"):
        options.set_device_map("w1", {0: 2})

    def main(rank):
        for bad, problem in [
            ({"device_maps": {"w9": {"cpu": "cpu"}}}, "'w9', which is not a worker"),
            ({"device_maps": {"w1": {"cpu": 99}}}, "cuda:99 of w1"),
            ({"devices": [99]}, "devices names"),
        ]:
            with pytest.raises(ValueError, match=problem):
                start(rank, 2, url, **bad)
            assert not rpc._is_current_rpc_agent_set()

    with meeting_point() as url:
        run_ranks(2, main)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"name": "a b"}, "must match"),
        ({"name": 3}, "name must be a string"),
        ({"name": "a", "rank": "0"}, "rank must be an integer"),
        ({"name": "a", "rank": 2, "world_size": 2}, "less than world_size"),
        ({"name": "a", "backend": "TENSORPIPE"}, "BackendType"),
        ({"name": "a", "rpc_backend_options": {}}, "rpc_backend_options"),
    ],
)
def test_a_wrong_argument_of_init_rpc_is_refused_before_any_wait(arguments, problem):
    with pytest.raises((TypeError, ValueError, shoal.Error), match=problem):
        rpc.init_rpc(**arguments)
