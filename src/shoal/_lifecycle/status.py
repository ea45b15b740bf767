"""Failures that no caller has seen, which keep the process from exiting with 0. Any other status stands."""

import multiprocessing
import os
import threading
from typing import NoReturn

from shoal._lifecycle import forks

_failures: dict[object, str] = {}
_lock = threading.RLock()
_plain_exit = os._exit


def add_failure(key: object, description: str) -> None:
    with _lock:
        _failures[key] = description
        if multiprocessing.parent_process():  # if it was forked it ends in `os._exit`, which runs no C exit handler
            os._exit = _exit_child
        _update()


def remove_failure(key: object) -> None:
    with _lock:
        if _failures.pop(key, None) is not None:
            _update()


def _message() -> bytes:
    lines = [f"shoal: exiting with status 1, because {description}\n" for description in list(_failures.values())]
    return "".join(lines).encode(errors="backslashreplace")


def _update() -> None:
    from shoal._core import exit_status  # it installs an exit handler, which few processes need

    exit_status.set_failure(_message())


def _exit_child(status: int) -> NoReturn:
    try:
        if status == 0 and _failures:
            status = 1
            os.write(2, _message())
    finally:
        _plain_exit(status)


@forks.in_child
def _forget_parents_failures() -> None:
    global _lock
    _lock = threading.RLock()
    if _failures:
        _failures.clear()
        _update()
