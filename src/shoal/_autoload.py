"""Tells torch about shoal, whichever of the two is imported first.

This runs inside every `import torch` of the environment, so it imports little and never raises.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from shoal import _settings
from shoal._errors import Error

_ACCELERATE = "accelerate.state"

_Load = Callable[[ModuleType], None]

_registered = False
_can_watch = True
_imports_under_way = 0  # drop-in imports much of shoal, so it waits while a part of shoal is importing torch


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
            from shoal._torch.watch import on_new_group

            on_new_group(_watch_group)
            register_backend(_create_group)
            schemes.register()
            if _ACCELERATE in sys.modules:
                _adapt_accelerate()
            else:
                sys.meta_path.insert(0, _Finder(_ACCELERATE.__eq__, _load_accelerate))
            if port := _settings.run_port():
                from shoal._torch.agent_client import skip_name_lookup

                skip_name_lookup(port)
            if _settings.membership_file():
                from shoal._mesh.membership_file import place_of_replacement
                from shoal._torch.regroup import bypass_init_methods, intercept_new_groups

                bypass_init_methods(place_of_replacement)
                intercept_new_groups(_make_elastic_group)
    except Exception as error:
        import logging  # not `warnings`, which -W error turns into an exception

        logging.getLogger("shoal").warning("shoal could not register with torch.distributed: %r", error)
    _drop_in_if_asked()


def on_shoal_import() -> None:
    """Does the same for users who have turned torch's loading of entry points off."""
    if "torch" in sys.modules:
        on_torch_import()
    else:
        sys.meta_path.insert(0, _Finder(_may_bring_torch, _load_and_register))


def _drop_in_if_asked() -> None:
    if _imports_under_way or "torch" not in sys.modules:
        return
    try:
        if _settings.drop_in():
            importlib.import_module("shoal._drop_in").install()
    except Exception as error:
        _refuse_torchs_own(error)


def _refuse_torchs_own(cause: Exception) -> None:
    """Puts the error off until the program would start gloo or torch's RPC.

    Raised now, it would break every `import torch`, and torch would advise turning its plug-ins off, which means gloo.
    """
    from shoal._torch.refusal import before_gloo_or_rpc

    def refuse() -> NoReturn:
        _settings.drop_in()  # raises if the value is the cause
        raise Error(
            f"SHOAL_DROP_IN asks for drop-in, which failed to install: {cause!r}. Run `shoal doctor`, or unset "
            "SHOAL_DROP_IN to use gloo and torch's own RPC."
        ) from cause

    before_gloo_or_rpc(refuse)


def _create_group(options: Any, backend_options: Any) -> Any:
    from shoal._backend.create import create_group

    return create_group(options)


def _make_elastic_group(request: Any) -> Any:
    from shoal._regroup.worlds import make_group

    return make_group(request)


def _watch_group(name: str, group: Any) -> None:
    global _can_watch
    try:
        from shoal._torch.watch import foreign_backends

        if _can_watch and (mode := _settings.watch()) != "off" and (backends := foreign_backends(group)):
            from shoal._watch.watcher import watch

            watch(name, group, backends, stops=mode == "stop")
    except Exception as error:
        import logging

        _can_watch = False
        logging.getLogger("shoal").warning("shoal: watching cannot start, and the job goes on without it: %s", error)


def _may_bring_torch(name: str) -> bool:
    return name == "torch" or (name.startswith("shoal.") and "torch" not in sys.modules)


def _load_and_register(name: str, load: _Load, module: ModuleType) -> None:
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


def _load_accelerate(name: str, load: _Load, module: ModuleType) -> None:
    load(module)
    if module.__name__ == name:
        _adapt_accelerate()


def _adapt_accelerate() -> None:
    from shoal._accelerate import accept_backend

    accept_backend(sys.modules[_ACCELERATE])


class _Finder:
    """An import finder that lets the others find a wanted module, and then loads it through `wrapper`.

    A loader may serve other modules too, so `wrapper` also gets the name of the wanted one.
    """

    def __init__(self, is_wanted: Callable[[str], bool], wrapper: Callable[[str, _Load, ModuleType], None]) -> None:
        self._is_wanted, self._wrapper = is_wanted, wrapper
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self._is_wanted(name) or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            load = functools.partial(self._wrapper, name, spec.loader.exec_module)
            spec.loader.exec_module = load  # type: ignore[method-assign]
        return spec
