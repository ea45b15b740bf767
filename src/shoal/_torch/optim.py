"""The private torch names that the distributed optimizer needs.

torch wraps each optimizer's `step`, to call hooks and to show it to the profiler. With neither in use the
wrapper does nothing, and yet takes as long as the step of a small layer.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch.autograd import profiler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

F = TypeVar("F", bound=Callable[..., Any])

_WRAPPER_CODE = Optimizer.profile_hook_step(print).__code__


def take_step(optimizer: Any) -> None:
    """`optimizer.step()`, without the wrapper where that would do nothing."""
    step = optimizer.step
    if inspect.ismethod(step) and getattr(step, "__code__", None) is _WRAPPER_CODE and not _is_watched(step.__self__):
        step.__wrapped__(step.__self__)  # type: ignore[attr-defined]
    else:
        step()


def lean_step(step: F) -> F:
    """For the `step` of a class of our own: it has the wrapper only where that would do something."""
    wrapped = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def lean(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return (wrapped if _is_watched(self) else step)(self, *args, **kwargs)

    lean.hooked = True  # type: ignore[attr-defined]
    return lean  # type: ignore[return-value]


def _is_watched(optimizer: Any) -> bool:
    return bool(
        profiler._is_profiler_enabled
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


class OptimizerBase(Optimizer):
    """Runs the hooks that users register around `state_dict` and `load_state_dict`."""

    def collect_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def spread_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The state of all workers, as a local optimizer of the same parameters would give it."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state = self.collect_state()
        for after in self._optimizer_state_dict_post_hooks.values():
            state = after(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of a distributed or a local optimizer, wherever its parameters were."""
        state = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state = before(self, state) or state
        self.spread_state(state)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)
