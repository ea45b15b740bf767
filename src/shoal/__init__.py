"""A drop-in runtime for PyTorch distributed.

Importing shoal does not import torch: each name that needs it is loaded on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shoal import _autoload
from shoal._errors import CorruptCheckpoint, Deadlock, Error, Mismatch, PeerLost, Timeout
from shoal._version import __version__

if TYPE_CHECKING:
    from shoal import autograd, checkpoint, nn, optim, rpc
    from shoal._backend.cpu_group import cpu_group
    from shoal._drop_in import drop_in
    from shoal._regroup import regroup
    from shoal._store.torch_store import TCPStore, open_store

__all__ = [
    "CorruptCheckpoint",
    "Deadlock",
    "Error",
    "Mismatch",
    "PeerLost",
    "TCPStore",
    "Timeout",
    "__version__",
    "autograd",
    "checkpoint",
    "cpu_group",
    "drop_in",
    "nn",
    "open_store",
    "optim",
    "regroup",
    "rpc",
]

_SUBMODULES = ("autograd", "checkpoint", "nn", "optim", "rpc")
_HOMES = {
    "TCPStore": "shoal._store.torch_store",
    "cpu_group": "shoal._backend.cpu_group",
    "drop_in": "shoal._drop_in",
    "open_store": "shoal._store.torch_store",
    "regroup": "shoal._regroup",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"shoal.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'shoal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


_autoload.on_shoal_import()
