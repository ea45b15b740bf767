import contextlib
import os
import random
import signal as signals
import threading
import time

import pytest
import torch

import shoal
from shoal import rpc
from tests.rpc.test_rrefs import forget, keep, read_kept
from tests.rpc.workers import Thing, count_living, echo, event, on_first, run_workers, signal, wait_for
from tests.support.ranks import wait_until


def kill(worker, number=signals.SIGKILL):
    os.kill(rpc.rpc_sync(worker, os.getpid), number)


def die_soon():
    time.sleep(0.05)
    os.kill(os.getpid(), signals.SIGKILL)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_every_wait_for_a_killed_worker_names_it_within_a_second(transport):
    def main():
        rref = rpc.remote("w1", wait_for, ("never",))
        futures = [rpc.rpc_async("w1", wait_for, ("never",)), rpc.rpc_async("w2", rref.to_here)]
        start = time.monotonic()
        for wait in (
            lambda: rpc.rpc_sync("w1", die_soon),
            futures[0].wait,
            futures[0].then(lambda future: future.wait()).wait,
            futures[1].wait,
            rref.to_here,
            lambda: rpc.rpc_sync("w1", int),
            lambda: rpc.rpc_async("w1", int).wait(),
            lambda: rpc.remote("w1", int).to_here(),
            lambda: rpc.api._all_gather(None),
        ):
            with pytest.raises(shoal.PeerLost, match=r'worker "w1" \(rank 1\) ') as caught:
                wait()
            assert caught.value.ranks == [1]
        return time.monotonic() - start, rpc.rpc_sync("w2", echo, (1,))

    seconds, answer = on_first(3, main, survivors=[0, 2], env={"SHOAL_TRANSPORT": transport})
    assert seconds < 1.05 and answer == 1


def test_a_frozen_worker_is_lost_after_the_peer_timeout():
    def main():
        kill("w1", signals.SIGSTOP)
        with pytest.raises(shoal.PeerLost, match=r"w1.*silent"):
            rpc.rpc_sync("w1", echo, (torch.ones(8 << 20),))

    on_first(2, main, survivors=[0], env={"SHOAL_PEER_TIMEOUT": "1"})


def hand_on_and_die():
    """It dies before its batch of notes tells the owner of the new reference."""
    rpc.rpc_sync("w2", keep, (rpc.remote("w0", Thing, (1,)),))
    rref = rpc.remote("w0", Thing, (2,))
    rref.to_here()
    rpc.rpc_sync("w2", keep, (rref,))
    os.kill(os.getpid(), signals.SIGKILL)


def test_a_death_releases_what_the_worker_held_and_nothing_that_it_handed_on():
    def main():
        rpc.rpc_sync("w1", keep, ([rpc.RRef(Thing()), rpc.remote("w2", Thing)],))
        with pytest.raises(shoal.PeerLost):
            rpc.rpc_sync("w1", hand_on_and_die)
        wait_until(lambda: rpc.rpc_sync("w2", count_living) == 0 and count_living() == 2)
        assert rpc.rpc_sync("w2", read_kept) == [1, 2]
        rpc.rpc_sync("w2", forget)
        wait_until(lambda: count_living() == 0)

    on_first(3, main, survivors=[0, 2])


@pytest.mark.parametrize("victim", [0, 2])
def test_shutdown_returns_when_a_worker_dies_instead_of_calling_it(victim):
    def main(rank):
        if rank == victim:
            die_soon()
        return rank

    survivors = [rank for rank in range(3) if rank != victim]
    assert run_workers(3, main, survivors=survivors) == survivors


def test_shutdown_does_not_wait_for_a_call_whose_caller_died():
    def main(rank):
        if rank == 0:
            rpc.rpc_async("w1", lambda: signal("started") or wait_for("never"))
            rpc.rpc_sync("w1", wait_for, ("started",))
            die_soon()
        return event("never").is_set()

    assert run_workers(2, main, survivors=[1]) == [False]


def test_a_forked_child_is_no_worker_and_releases_nothing():
    def main():
        rref = rpc.remote("w1", Thing, (1,))
        if not (child := os.fork()):
            del rref
            os._exit(int(rpc._is_current_rpc_agent_set()))
        return os.waitpid(child, 0)[1], rref.rpc_sync().get()

    assert on_first(2, main) == (0, 1)


def pass_around(rref, expected, seed, hops):
    rng = random.Random(seed)
    with contextlib.suppress(shoal.PeerLost):
        if hops:
            args = (rref, expected, rng.random(), hops - 1)
            del rref
            rpc.rpc_async(rng.randrange(5), pass_around, args).wait()
        else:
            assert rref.to_here(20).value == expected


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 20))])
def test_deaths_amid_traffic_leave_no_stale_reference_and_no_leak(seed):
    def main(rank):
        rng, futures = random.Random(seed * 5 + rank), []
        last = rng.randrange(10, 50) if rank > 2 else None
        for i in range(60):
            if i == last:
                os.kill(os.getpid(), signals.SIGKILL)
            args = (rpc.remote(rng.randrange(5), Thing, (i,)), i, rng.random(), 4)
            futures.append(rpc.rpc_async(rank, pass_around, args))
            del args
            if i % 8 == 0:
                futures[-1].wait()
        torch.futures.wait_all(futures)
        rpc.api._barrier(["w0", "w1", "w2"])
        wait_until(lambda: count_living() == 0 and rpc._get_debug_info()["num_owner_rrefs"] == "0")

    run_workers(5, main, survivors=[0, 1, 2])


def test_the_cause_of_a_stop_may_hold_a_lone_surrogate():
    def stop_soon():
        threading.Thread(target=rpc._get_current_rpc_agent().stop, args=("could not open caf\udce9",)).start()

    def main(rank):
        if rank:
            wait_until(lambda: not rpc._is_current_rpc_agent_set())
            os._exit(0)
        assert rpc.rpc_sync("w1", echo, ("\udce9",)) == "\udce9"
        rpc.rpc_async("w1", stop_soon)
        wait_until(lambda: rpc._get_current_rpc_agent().directory.find("w1").gone)
        with pytest.raises(shoal.PeerLost, match="could not open caf\udce9"):
            rpc.rpc_sync("w1", int)

    run_workers(2, main, survivors=[0])
