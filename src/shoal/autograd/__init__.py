"""Backward passes across RPC, with the API of `torch.distributed.autograd`."""

from shoal.autograd._api import backward, context, get_gradients, is_available
from shoal.autograd._contexts import debug_info as _get_debug_info  # noqa: F401

__all__ = ["backward", "context", "get_gradients", "is_available"]
