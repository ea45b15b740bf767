"""What an open store does when its process forks, exits or gets a signal. No hook keeps its object alive."""

import weakref
from collections.abc import Callable
from typing import Any

from shoal._lifecycle import exits, forks

is_exiting = False

_Hooks = weakref.WeakKeyDictionary[Any, Callable[[Any], None]]
_fork_hooks, _exit_hooks = _Hooks(), _Hooks()


def in_child(method: Any) -> None:
    """Has a forked child call this bound method, to drop what belongs to the parent."""
    _fork_hooks[method.__self__] = method.__func__


def at_exit(method: Any) -> None:
    _exit_hooks[method.__self__] = method.__func__
    exits.at_exit(exits.Stage.STORES, _on_exit)


def raise_if_from_signal_handler(error: OSError) -> None:
    """A TimeoutError from the user's signal handler must end the call, and not be retried as a network error."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals.get("__name__", "") if trace else "socket"
    if module not in ("socket", "ssl", "http.client") and not module.startswith(("shoal._store.", "shoal._net.")):
        raise error


def _run(hooks: _Hooks) -> None:
    for owner, hook in list(hooks.items()):
        hook(owner)


def _on_exit() -> None:
    global is_exiting
    is_exiting = True
    _run(_exit_hooks)


forks.in_child(lambda: _run(_fork_hooks))
