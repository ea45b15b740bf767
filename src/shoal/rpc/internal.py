"""Stands for `torch.distributed.rpc.internal` itself: shoal follows the hooks that are set there."""

import sys

from shoal._torch import rpc_pickler

sys.modules[__name__] = rpc_pickler.internal
