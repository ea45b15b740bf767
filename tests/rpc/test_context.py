"""The call context hooks for distributed autograd, driven by a layer that counts hops in the tensors."""

import dataclasses

import torch

from shoal import rpc
from shoal.rpc import _aliases, _call_context
from tests.rpc.workers import echo, on_first, signal, wait_for
from tests.support.ranks import run_ranks


@dataclasses.dataclass
class Marking:
    """Adds 1 to each tensor that it sends, and 10 to each that arrives."""

    name: str

    def sending(self, receiver, tensors, pickled, is_reply):
        tensors[:] = [tensor + 1 for tensor in tensors]
        return arrive, self.name.encode()

    def serve(self, function, args, kwargs):
        with torch.no_grad():
            return function(*args, **kwargs)


def arrive(sender, tensors, name):
    for tensor in tensors:
        tensor += 10
    return Marking(name.decode())


def context_name():
    context = _call_context.current.get()
    return context and context.name


@rpc.functions.async_execution
def later(tensor):
    return rpc.rpc_async("w2", echo, (tensor,)).then(lambda f: rpc.rpc_sync("w2", echo, (f.wait(),)))


async def awaiting(tensor):
    return await rpc.rpc_async("w2", echo, (tensor,))


def test_a_context_travels_with_every_kind_of_call_and_sees_the_tensors():
    def main():
        zero = torch.zeros(())
        token = _call_context.current.set(Marking("m"))
        slow = rpc.remote("w1", wait_for, ("go", zero))
        early = slow.rpc_async().clone()
        rpc.rpc_sync("w1", signal, ("go",))
        results = [
            rpc.rpc_sync("w1", echo, ({"k": [zero]},))["k"][0],
            rpc.rpc_async("w1", echo, (zero,)).wait(),
            slow.to_here(),
            early.wait(),
            rpc.rpc_sync("w1", lambda t: rpc.rpc_sync("w2", echo, (t,)), (zero,)),
            rpc.rpc_sync("w1", awaiting, (zero,)),
            rpc.rpc_sync("w1", later, (zero,)),
        ]
        inside = rpc.rpc_async("w1", context_name).then(lambda f: (f.wait(), context_name())).wait()
        assert not rpc.rpc_sync("w1", torch.is_grad_enabled)
        _call_context.current.reset(token)
        outside = rpc.rpc_sync("w1", context_name), rpc.rpc_sync("w1", echo, (zero,)).item()
        return [tensor.item() // 11 for tensor in results], inside, outside

    assert on_first(3, main, num_worker_threads=2) == ([2, 2, 2, 2, 4, 4, 6], ("m", "m"), (None, 0))


def test_a_worker_can_be_told_something_with_no_reply():
    def main():
        agent = rpc._get_current_rpc_agent()
        agent.client.call_one_way([agent.directory.find("w1")], signal, ("told",))
        assert not agent.client.pending
        return rpc.rpc_sync("w1", wait_for, ("told", 1))

    assert on_first(2, main) == 1


def test_backward_in_a_context_is_left_to_the_layer():
    def main():
        calls = []
        _call_context.backward = lambda rref, *rest: calls.append((rref.owner_name(), *rest))
        rpc.remote("w1", int).backward(7, retain_graph=True)
        return calls

    assert on_first(2, main) == [("w1", 7, True)]


def test_the_aliases_lead_every_form_of_import_to_shoal():
    def main(_):
        _aliases.install()
        _aliases.install()
        import torch.distributed.rpc.api as api
        from torch.distributed import rpc as aliased
        from torch.distributed.rpc.functions import async_execution
        from torch.distributed.rpc.internal import PythonUDF  # noqa: F401

        assert aliased is torch.distributed.rpc is rpc and api is rpc.api
        assert async_execution is rpc.functions.async_execution
        assert torch.nn.parallel.distributed.RRef is rpc.RRef

    run_ranks(1, main)
