"""Makes "gloo" and torch's RPC modules resolve to shoal. The launcher imports this, so torch comes late."""

import contextlib
import os
import sys
from types import ModuleType
from typing import Any

from shoal import _settings
from shoal._errors import Error

# The parts of torch that programs import the replaced classes from.
_REEXPORTERS = ("torch.distributed.optim", "torch.distributed.nn", "torch.distributed.nn.api")
_ANNOUNCED = "SHOAL_RUN_DROP_IN_ANNOUNCED"

_installed = False


def drop_in() -> None:
    """From now on gloo, `torch.distributed.rpc`, `torch.distributed.autograd`, `DistributedOptimizer` and
    `RemoteModule` are shoal's, in this process and in those that it starts. Calling it again is harmless."""
    _settings.drop_in()  # a bad value raises before anything has changed
    import torch  # noqa: F401 (in a process that has inherited drop-in, this installs it)

    if not _installed:
        from shoal._torch import drop_in as private

        if private.gloo_is_in_use() or private.rpc_is_in_use():
            raise Error(
                "shoal.drop_in() came too late: this process already runs on gloo or on torch's RPC. Call it "
                "before init_process_group and init_rpc."
            )
        install()
    _announce()  # the program may have changed its environment since


def pass_to_ranks(*, asked: bool) -> None:
    """For the launcher, which says it once for all ranks. `asked` is --drop-in; SHOAL_DROP_IN may be set as well."""
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
        if asked or _settings.drop_in():
            _announce()
    elif asked:
        raise ValueError(
            "--drop-in needs torch to load its plug-ins, which TORCH_DEVICE_BACKEND_AUTOLOAD has turned off. "
            "Unset that variable, or call shoal.drop_in() in the script."
        )
    elif _settings.drop_in():
        _say("SHOAL_DROP_IN has no effect unless the script imports shoal, as TORCH_DEVICE_BACKEND_AUTOLOAD is off")


def _announce() -> None:
    """Passes drop-in on to the processes that this one starts. Only the first in that line says so."""
    if not (_settings.drop_in() and os.environ.get(_ANNOUNCED)):
        os.environ.update({"SHOAL_DROP_IN": "1", _ANNOUNCED: "1"})
        _say("drop-in is on: gloo and torch's RPC now run on shoal")


def _say(text: str) -> None:
    """In one write, as many ranks may share the stream. A process may also have none."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"shoal: {text}\n")
        sys.stderr.flush()


def install() -> None:
    global _installed
    if _installed:
        return

    from shoal import autograd, nn, optim
    from shoal._torch import drop_in as private
    from shoal.rpc import _aliases

    # Their packages are slow to import and stay torch's: only the modules that define the classes give way.
    inner = {private.OPTIMIZER_MODULE: optim, private.REMOTE_MODULE_MODULE: nn}
    outer = {"torch.distributed.autograd": autograd}
    table = _aliases.module_table() | outer | inner
    replaced = [(sys.modules[name], ours) for name, ours in table.items() if sys.modules.get(name, ours) is not ours]
    _aliases.install(outer)
    sys.modules.update(inner)
    private.replace_gloo()
    _rebind(replaced)
    _installed = True
    _announce()


def _rebind(replaced: list[tuple[ModuleType, ModuleType]]) -> None:
    """Imports usually stand above the call to `drop_in`, so the names that they have bound must follow."""
    successors: dict[int, tuple[Any, Any]] = {}  # each keeps the old object alive, and so its id unique
    for theirs, ours in replaced:
        successors[id(theirs)] = theirs, ours
        for name, old in vars(theirs).items():
            home = str(getattr(old, "__module__", "")) if callable(old) else ""
            if home.startswith(("torch.distributed.", "torch._C._distributed")) and hasattr(ours, name):
                successors[id(old)] = old, getattr(ours, name)
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not _stays(name):
            namespace = object.__getattribute__(module, "__dict__")  # a lazy module is not made to load
            for key, value in list(namespace.items()):
                if id(value) in successors:
                    namespace[key] = successors[id(value)][1]


def _stays(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "shoal" or (package == "torch" and module not in _REEXPORTERS)
