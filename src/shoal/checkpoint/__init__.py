"""Sharded checkpoints that are whole or absent, and load on any number of ranks.

Each name is loaded on first use, so that `shoal ckpt` can read the format without importing torch.
"""

from typing import TYPE_CHECKING

from shoal import _lazy
from shoal._lifecycle import signals

if TYPE_CHECKING:
    from shoal.checkpoint._dcp_plugins import Reader, Writer
    from shoal.checkpoint._load import load
    from shoal.checkpoint._manager import Manager
    from shoal.checkpoint._save import async_save, save

__all__ = ["Manager", "Reader", "Writer", "async_save", "load", "save"]

_HOMES = {
    "Manager": "_manager",
    "Reader": "_dcp_plugins",
    "Writer": "_dcp_plugins",
    "async_save": "_save",
    "load": "_load",
    "save": "_save",
}
# The first save begins with a long import, in the middle of which a signal handler could not save.
__getattr__ = signals.deferred()(_lazy.importer(__name__, _HOMES))


def __dir__() -> list[str]:
    return __all__
