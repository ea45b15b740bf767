"""Tells torch about shoal, whichever of the two is imported first.

This runs inside every `import torch` of the environment, so it imports little and never raises.
"""

import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from shoal import _settings

# Drop-in imports these, so it has to wait while one of them is importing torch.
_REPLACEMENTS = ("shoal.rpc", "shoal.autograd", "shoal.optim", "shoal.nn")

_registered = False
_imports_under_way = 0


def on_torch_import() -> None:
    """The `torch.backends` entry point."""
    global _registered
    if _registered:
        return
    _registered = True
    try:
        import torch.distributed as dist

        if dist.is_available():
            from shoal._store import schemes
            from shoal._torch.registration import register_backend

            register_backend(_create_group)
            schemes.register()
            if port := _settings.run_port():
                from shoal._torch.agent_client import skip_name_lookup

                skip_name_lookup(port)
            if _settings.membership_file():
                from shoal._mesh.membership_file import place_of_replacement
                from shoal._torch.regroup import bypass_init_methods

                bypass_init_methods(place_of_replacement)
    except Exception as error:
        warnings.warn(f"shoal could not register with torch.distributed: {error!r}", stacklevel=1)
    _drop_in_if_asked()


def on_shoal_import() -> None:
    """Does the same for users who have turned torch's loading of entry points off."""
    if "torch" in sys.modules:
        on_torch_import()
    else:
        sys.meta_path.insert(0, _AfterTorch())


def _drop_in_if_asked() -> None:
    try:
        if not _imports_under_way and _settings.drop_in():
            importlib.import_module("shoal._drop_in").install()
    except Exception as error:
        warnings.warn(f"shoal could not drop in, so this process runs on torch's own: {error!r}", stacklevel=1)


def _create_group(options: Any, backend_options: Any) -> Any:
    from shoal._backend.create import create_group

    return create_group(options)


class _AfterTorch:
    """An import finder that lets the others find torch, and registers shoal once torch has loaded."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        brings_torch = name == "torch" or (name in _REPLACEMENTS and "torch" not in sys.modules)
        if not brings_torch or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_register(module: ModuleType) -> None:
            global _imports_under_way
            _imports_under_way += 1
            try:
                load(module)
                if module.__name__ == "torch":
                    on_torch_import()
            finally:
                _imports_under_way -= 1
            if module.__name__ == name:
                _drop_in_if_asked()

        spec.loader.exec_module = load_and_register  # type: ignore[method-assign]
        return spec
