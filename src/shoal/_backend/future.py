"""The future of a work, which has to suit both Python and torch's C++."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from shoal import _errors
from shoal._torch import process_group as private
from shoal._torch.futures import collect_own_futures

_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "broadcast")


class Future(torch.futures.Future):
    """A future whose `wait` helps the op along, ends on Ctrl-C, and raises shoal's own error."""

    def __init__(self, wait_for_work: Callable[[], object]) -> None:
        super().__init__()
        self._wait_for_work: Callable[[], object] | None = wait_for_work
        self._trigger: torch.futures.Future = torch.futures.Future()
        # Only a callback that raises puts a future in the failed state that C++ knows.
        self._native = self._trigger.then(_unwrap)

    def as_seen_by(self, caller: FrameType | None) -> torch.futures.Future:
        """C++ would take an exception set on this future for a result, so it gets a plain one that fails.

        torch does not say who calls `get_future`. C++ has no frame, or the frame of Python code that called
        something else, such as `backward`.
        """
        return self if caller is not None and "get_future" in caller.f_code.co_names else self._native

    def complete(self, outputs: Sequence[torch.Tensor], error: Exception | None) -> None:
        if not self.done():
            if error is None:
                self.set_result(list(outputs))
            else:
                self.set_exception(error)
        if not self._trigger.done():
            self._trigger.set_result((list(outputs), error))
        self._wait_for_work = None

    def wait(self) -> Any:
        if (wait_for_work := self._wait_for_work) is not None:
            wait_for_work()
        return super().wait()

    def then(self, callback: Callable[[Any], Any]) -> Any:
        """A DDP hook's callback that makes a collective runs here and now.

        Run later, it would race with the hook of the next bucket, and the ranks' calls would differ in order.
        """
        if _is_hook_with_collective(callback):
            with contextlib.suppress(RuntimeError):  # the callback will meet the error
                self.wait()
        return super().then(callback)


def _collect(futures: Sequence[Any]) -> Any:
    return torch.futures.collect_all([future._native if isinstance(future, Future) else future for future in futures])


def _is_hook_with_collective(callback: Callable[[Any], Any]) -> bool:
    code = getattr(callback, "__code__", None)
    if code is None or not any(name.startswith(_COLLECTIVES) for name in code.co_names):
        return False
    # A rank that has joined runs the hook outside backward.
    return private.is_in_backward() or callback.__module__.startswith("torch.distributed.algorithms")


def _unwrap(trigger: torch.futures.Future) -> list[torch.Tensor]:
    outputs, error = trigger.value()
    if error is not None:
        raise fresh(error)
    return outputs


def fresh(error: Exception) -> Exception:
    """Raising one exception in many places would pile their tracebacks up on it."""
    return copy.copy(error) if isinstance(error, _errors.Error) else error


collect_own_futures(Future, _collect)
