"""An optimizer for parameters on many workers, with the API of `torch.distributed.optim`."""

from shoal.optim._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
