"""A drop-in runtime for PyTorch distributed.

Importing shoal does not import torch: each name that needs it is loaded on first use.
"""

from typing import TYPE_CHECKING

from shoal import _autoload, _lazy
from shoal._errors import CorruptCheckpoint, Deadlock, Error, Mismatch, PeerLost, Timeout
from shoal._version import __version__

if TYPE_CHECKING:
    from shoal import autograd, checkpoint, elastic, nn, optim, rpc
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
    "elastic",
    "nn",
    "open_store",
    "optim",
    "regroup",
    "rpc",
]

_HOMES = {
    "TCPStore": "_store.torch_store",
    "autograd": "autograd",
    "checkpoint": "checkpoint",
    "cpu_group": "_backend.cpu_group",
    "drop_in": "_drop_in",
    "elastic": "elastic",
    "nn": "nn",
    "open_store": "_store.torch_store",
    "optim": "optim",
    "regroup": "_regroup",
    "rpc": "rpc",
}
__getattr__ = _lazy.importer(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__


_autoload.on_shoal_import()
