"""Decorators for the targets of calls."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from shoal._torch.rpc import ASYNC_MARK

__all__ = ["async_execution"]

P = ParamSpec("P")
R = TypeVar("R")


def async_execution(fn: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that returns a future: its caller gets the future's value, and no thread waits for it.

    Put `@staticmethod` or `@classmethod` above this decorator.
    """

    @functools.wraps(fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        return fn(*args, **kwargs)

    setattr(marked, ASYNC_MARK, fn)
    return marked
