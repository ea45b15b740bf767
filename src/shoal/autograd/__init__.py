"""Backward passes across RPC, with the API of `torch.distributed.autograd`."""

from shoal.autograd._api import backward, context, get_gradients, is_available

__all__ = ["backward", "context", "get_gradients", "is_available"]
