"""What the workers of these tests call, and keep."""

import collections

import torch

from shoal import autograd, rpc

counts = collections.Counter()


class Counted(torch.autograd.Function):
    """The identity. Its backward counts itself under a name, and then calls `action`."""

    @staticmethod
    def forward(ctx, tensor, name, action=None):
        ctx.label, ctx.action = name, action
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        counts[ctx.label] += 1
        if ctx.action:
            ctx.action()
        return gradient, None, None


def counted(tensor, name, action=None):
    return Counted.apply(tensor, name, action)


def all_counts(size):
    return sum((rpc.rpc_sync(rank, _counts) for rank in range(size)), collections.Counter())


def _counts():
    return counts


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def seeded(seed, kind, *args, **kwargs):
    """A module whose weights depend on the seed alone, whatever other threads draw."""
    module, generator = kind(*args, **kwargs).double(), torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        torch.nn.init.uniform_(parameter, -0.5, 0.5, generator=generator)
    return module


def gradient_of(context_id, rref):
    """The gradient of an RRef's tensor, or None."""
    return rpc.rpc_sync(rref.owner(), _gradient_of, (context_id, rref))


def _gradient_of(context_id, rref):
    return autograd.get_gradients(context_id).get(rref.local_value())


def open_contexts(worker):
    return int(rpc.rpc_sync(worker, autograd._get_debug_info)["num_autograd_contexts"])


def running_passes(worker):
    return int(rpc.rpc_sync(worker, autograd._get_debug_info)["num_current_backward_passes"])


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)
