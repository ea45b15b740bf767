"""A module that lives on another worker, with the API of `torch.distributed.nn`."""

from shoal.nn._remote_module import RemoteModule

__all__ = ["RemoteModule"]
