"""Threads for calls into gloo that may never return. Python waits at exit for those of its own pool."""

import functools
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from shoal._lifecycle import forks

T = TypeVar("T")
_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]

_idle: deque[_Inbox] = deque()
forks.in_child(_idle.clear)


def submit(function: Callable[[], T]) -> Future[T]:
    """Starts it at once."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=[inbox], name="shoal-waiter", daemon=True).start()
    future: Future[T] = Future()
    inbox.put((function, future))
    return future


def _serve(inbox: _Inbox) -> None:
    while True:
        function, future = inbox.get()
        try:
            deliver = functools.partial(future.set_result, function())
        except BaseException as error:
            deliver = functools.partial(future.set_exception, error)
        del function  # its tensors and backends are not to be freed here later, when the process may be exiting
        _idle.append(inbox)
        deliver()
        del deliver, future
