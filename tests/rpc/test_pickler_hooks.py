"""The ways to change RPC's pickling, each compared with torch's own RPC."""

import io
import pickle
import threading

import pytest
import torch
from torch.distributed.rpc import internal

import shoal
from tests.rpc.workers import Thing, echo, meeting_point, on_first
from tests.support.ranks import run_ranks


class Guarded:
    """It does not pickle without help."""

    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()


def reduce_guarded(guarded):
    return Guarded, (guarded.value,)


class Recording(internal._InternalRPCPickler):
    def __init__(self):
        super().__init__()
        self._register_reducer(Guarded, reduce_guarded)
        self.calls = []

    def serialize(self, udf):
        self.calls.append((udf.func, udf.kwargs))
        return super().serialize(udf)


class Shouting(pickle.Pickler):
    def reducer_override(self, obj):
        return (Thing, (obj.value.upper(),)) if type(obj) is Thing else NotImplemented


def total(guarded):
    tensor, rref = guarded.value
    return (tensor + rref.to_here()).tolist()


def dtype_name(tensor):
    return str(tensor.dtype)


def register_reducer(rpc):
    internal._internal_rpc_pickler._register_reducer(Guarded, reduce_guarded)
    there = rpc.rpc_sync("w0", total, (Guarded((torch.ones(2), rpc.RRef(2))),))
    return there, rpc.rpc_sync("w0", Guarded, ("back",)).value, rpc.remote("w0", Guarded, (3,)).to_here().value


def use_pickler(rpc):
    argument = Guarded((torch.ones(2), rpc.remote("w0", echo, (2,))))
    with rpc.api._use_rpc_pickler(pickler := Recording()):
        results = rpc.rpc_sync("w0", total, (argument,)), rpc.remote("w0", total, (argument,)).to_here()
    with pytest.raises(TypeError, match="cannot pickle"):
        rpc.rpc_sync("w0", echo, (Guarded(1),))
    return results, pickler.calls


def replace_pickle_class(rpc):
    internal._pickler = Shouting
    return rpc.rpc_sync("w0", getattr, (Thing("call"), "value")), rpc.rpc_sync("w0", Thing, ("reply",)).value


def reduce_tensors(rpc):
    stock = internal._internal_rpc_pickler
    stock._register_reducer(torch.Tensor, lambda tensor: stock._tensor_reducer(tensor.half()))
    return rpc.rpc_sync("w0", dtype_name, (torch.ones(2),))


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (register_reducer, ([3, 3], "back", 3)),
        (use_pickler, (([3, 3], [3, 3]), [(total, {})] * 2)),
        (replace_pickle_class, ("CALL", "REPLY")),
        (reduce_tensors, "torch.float16"),
    ],
)
def test_a_hook_has_the_effect_that_it_has_in_torch(program, expected):
    def main(case):
        if case == 1:
            shoal.drop_in()
        rpc = shoal.rpc if case == 2 else torch.distributed.rpc
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"{url}{case}", _transports=["uv"], _channels=["basic"])
        rpc.init_rpc("w0", rank=0, world_size=1, rpc_backend_options=options)
        try:
            return program(rpc)
        finally:
            rpc.shutdown()

    with meeting_point() as url:  # three jobs of one worker: torch's, drop-in, and shoal by name
        assert run_ranks(3, main, env={"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}) == [expected] * 3


def test_gradients_and_references_cross_workers_through_a_custom_pickler():
    def main():
        from shoal import autograd, nn, rpc

        x = torch.ones(2, requires_grad=True)
        with rpc.api._use_rpc_pickler(Recording()), autograd.context() as context:
            there = rpc.remote("w1", Thing, (5,))
            assert there.rpc_sync().add(1, times=2) == 7
            assert rpc.rpc_sync("w1", total, (Guarded((torch.ones(1), rpc.RRef(2))),)) == [3]
            module = rpc.rpc_sync("w1", echo, (nn.RemoteModule("w1/cpu", torch.nn.Identity),))
            autograd.backward(context, [module(rpc.rpc_sync("w1", torch.mul, (x, 3))).sum()])
            return autograd.get_gradients(context)[x].tolist()

    assert on_first(2, main) == [3, 3]


def test_a_pickler_that_fails_leaves_nothing_behind():
    def main():
        rpc = shoal.rpc
        with rpc.api._use_rpc_pickler(Recording()), pytest.raises(TypeError, match="cannot pickle"):
            rpc.rpc_sync("w0", echo, (threading.Lock(),))
        with pytest.raises(shoal.Error, match="Can not pickle rref"):
            pickle.dump(rpc.RRef(1), io.BytesIO())
        internal._internal_rpc_pickler._register_reducer(Guarded, reduce_guarded)
        return rpc.rpc_sync("w0", lambda guarded: guarded.value, (Guarded(4),))

    assert on_first(1, main) == 4
