"""Keeps Python's garbage collector out of the bookkeeping of a save or load."""

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The many small records hold no cycles, yet set off full collections that cost more than the work.

    The switch is the whole process's, so a background thread leaves it alone.
    """
    pause = gc.isenabled() and threading.current_thread() is threading.main_thread()
    if pause:
        gc.disable()
    try:
        yield
    finally:
        if pause:
            gc.enable()
