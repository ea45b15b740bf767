"""Makes the names of torch's RPC modules lead to shoal's, for `shoal.drop_in()` and for torch's own tests."""

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType

from shoal import rpc
from shoal._torch import rpc as torch_rpc

_ROOT = "torch.distributed.rpc"


def module_table() -> dict[str, ModuleType]:
    """shoal's module for each of torch's."""
    submodules = (rpc.api, rpc.backend_registry, rpc.constants, rpc.functions, rpc.options)
    return {_ROOT: rpc} | {f"{_ROOT}.{module.__name__.rpartition('.')[2]}": module for module in submodules}


def install(more: Mapping[str, ModuleType] | None = None) -> None:
    """From now on, importing a name in the table, or in `more`, gives shoal's module.

    Names that were imported earlier keep what they had. Calling it again is harmless.
    """
    theirs = importlib.import_module(_ROOT)
    if theirs is not rpc:
        torch_rpc.redirect(theirs, rpc)
    for name, module in {**module_table(), **(more or {})}.items():
        parent, _, child = name.rpartition(".")
        setattr(importlib.import_module(parent), child, module)
        sys.modules[name] = module
