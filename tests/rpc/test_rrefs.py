import copy
import gc
import pickle
import random
import threading

import pytest
import torch

import shoal
from shoal import rpc
from tests.rpc.workers import Thing, count_living, echo, fail, on_first, run_workers, signal, wait_for
from tests.support.ranks import wait_until

kept = []


class Box:
    def __init__(self, content):
        self.content = content


def keep(value):
    kept.append(value)


def forget():
    kept.clear()


def read_kept():
    return [rref.to_here().value for rref in kept]


def living_on(worker):
    return rpc.rpc_sync(worker, count_living)


def test_an_rref_knows_its_owner_and_only_the_owner_has_the_value_itself():
    def main():
        value = [1]
        local, far = rpc.RRef(value), rpc.remote("w1", echo, (value,))
        assert (local.is_owner(), local.owner_name(), local.confirmed_by_owner()) == (True, "w0", True)
        assert local.local_value() is local.to_here() is value
        assert rpc.rpc_sync("w1", echo, (local,)).local_value() is value
        assert (far.is_owner(), far.owner(), far.to_here()) == (False, rpc.WorkerInfo("w1", 1), value)
        assert rpc.rpc_sync("w1", lambda rref: rref.is_owner() and rref.local_value(), (far,)) == value
        with pytest.raises(shoal.Error, match="to_here"):
            far.local_value()
        with pytest.raises(shoal.Error, match="Can not pickle rref"):
            pickle.dumps(far)
        assert copy.deepcopy([far])[0] is far and rpc.RRef[int](3).to_here() == 3
        slow = rpc.remote("w1", wait_for, ("go",))
        assert not slow.confirmed_by_owner()
        rpc.rpc_sync("w1", signal, ("go",))
        wait_until(slow.confirmed_by_owner)

    on_first(2, main)


def test_proxies_call_methods_on_the_owner_and_wait_for_the_value_without_threads():
    def main():
        rref = rpc.remote("w1", lambda: wait_for("go", Thing(0)))
        early = [rref.rpc_async().get() for _ in range(300)]
        assert rpc.rpc_sync("w1", threading.active_count) < 30
        rpc.rpc_sync("w1", signal, ("go",))
        assert torch.futures.wait_all(early) == [0] * 300
        assert rref.rpc_sync().add(1, times=2) == 2
        assert rref.remote().add(3).to_here() == 5
        assert rpc.remote("w1", dict).rpc_sync().update(name=1, timeout=2, self=3) is None
        for proxy in rref.rpc_sync(), rref.remote():
            with pytest.raises(AttributeError, match="missing"):
                proxy.missing()

    on_first(2, main)


def test_an_rref_travels_inside_anything_before_its_value_exists():
    def main():
        rref = rpc.remote("w1", wait_for, ("go", 5))
        futures = [
            rpc.rpc_async("w2", lambda box: box.content["k"][0].to_here(), (Box({"k": [rref]}),)),
            rpc.rpc_async("w1", lambda keys: next(iter(keys)).local_value(), ({rref: None},)),
            rpc.rpc_async("w2", lambda: rpc.rpc_sync("w0", rref.to_here)),
        ]
        wrapped = rpc.remote("w2", echo, (rref,)).to_here()
        rpc.rpc_sync("w1", signal, ("go",))
        return [*torch.futures.wait_all(futures), wrapped.to_here()]

    assert on_first(3, main) == [5] * 4


def test_the_value_lives_while_any_reference_does_and_goes_without_the_collector():
    def main(rank):
        gc.disable()
        if rank:
            return
        for make in (
            lambda: rpc.remote("w1", Thing, (4,)),
            lambda: rpc.rpc_sync("w1", lambda: rpc.RRef(Thing(4))),
        ):
            rpc.rpc_sync("w2", keep, (make(),))
            rpc.rpc_sync("w2", lambda: rpc.rpc_sync("w3", keep, (kept_one(),)))
            wait_until(lambda: rpc.rpc_sync("w1", rpc._get_debug_info)["num_forks"] == "1")
            assert rpc.rpc_sync("w3", read_kept) == [4]
            rpc.rpc_sync("w3", forget)
            wait_until(lambda: living_on("w1") == 0)

        rpc.RRef(Thing())
        assert count_living() == 0
        rpc.remote("w0", Thing).to_here()
        rpc.remote("w1", Thing)
        for _ in range(3):
            try:
                rpc.rpc_async("w2", lambda rref: fail(ValueError()), (rpc.remote("w1", Thing),)).wait()
            except ValueError:
                continue
        wait_until(lambda: not rpc._get_current_rpc_agent().client.pending)
        wait_until(lambda: living_on("w1") == count_living() == 0)

    run_workers(4, main)


def kept_one():
    return kept.pop()


def hop(rref, expected, seed, hops):
    rng = random.Random(seed)
    if hops == 0 or rng.random() < 0.2:
        assert rref.to_here().value == expected
    if hops:
        to, args = rng.randrange(4), (rref, expected, rng.random(), hops - 1)
        del rref
        return rpc.remote(to, hop, args).to_here() if rng.random() < 0.5 else rpc.rpc_sync(to, hop, args)
    return expected


def test_references_passed_at_random_are_never_stale_and_never_leak():
    def main(rank):
        rng = random.Random(rank)
        futures = [
            rpc.rpc_async(rng.randrange(4), hop, (rpc.remote(rng.randrange(4), Thing, (i,)), i, rng.random(), 6))
            for i in range(100)
        ]
        assert torch.futures.wait_all(futures) == list(range(100))
        rpc.api._wait_all_workers()
        wait_until(lambda: count_living() == 0 and rpc._get_debug_info()["num_owner_rrefs"] == "0")

    run_workers(4, main)


def test_a_remote_call_that_times_out_spoils_its_rref():
    def main():
        rref = rpc.remote("w1", wait_for, ("go",), timeout=0.02)
        with pytest.raises(shoal.Timeout):
            rref._get_future().wait()
        with pytest.raises(shoal.Timeout, match="RRef creation"):
            rref.to_here()
        rpc.rpc_sync("w1", signal, ("go",))

    on_first(2, main)


def test_backward_without_a_context_is_local():
    def main():
        leaf = torch.ones(2, requires_grad=True)
        rpc.RRef((leaf * 3).sum()).backward()
        with pytest.raises(shoal.Error, match="dist_autograd_ctx_id"):
            rpc.remote("w1", torch.ones, (1,)).backward()
        return leaf.grad.tolist()

    assert on_first(2, main) == [3, 3]
