"""One worker's share of a distributed optimizer."""

import copy
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Parameter

from shoal._torch.optim import take_step
from shoal.autograd import _contexts
from shoal.rpc import RRef, get_worker_info

Group = dict[str, Any]

# The optimizers of several trainers may share parameters, so a worker's steps run one at a time.
_step_lock = threading.RLock()


class Shard:
    """A local optimizer over *aliases* of the parameters: tensors with the same memory, and their own `.grad`
    and version. A step then disturbs neither the parameter's `.grad` nor another trainer's backward pass."""

    def __init__(self, kind: Callable[..., Any], groups: list[Group], args: Any, kwargs: Any) -> None:
        self._aliases: dict[Tensor, Tensor] = {}
        local = [self._localize(group) for group in groups]
        plain = len(local) == 1 and len(local[0]) == 1
        self._optimizer = kind(local[0]["params"] if plain else local, *args, **kwargs)

    def describe(self) -> tuple[Group, list[Group]]:
        """The optimizer's defaults, and each group's options."""
        return getattr(self._optimizer, "defaults", {}), [options_of(group) for group in self._groups()]

    def add_group(self, group: Group) -> Group:
        with _step_lock:
            self._optimizer.add_param_group(self._localize(group))
            return options_of(self._groups()[-1])

    def step(self, context_id: int, changes: list[Group]) -> None:
        gradients = _gradients(context_id)
        with _step_lock:
            self._apply(changes)
            stepped = []
            try:
                for parameter, alias in self._aliases.items():
                    stepped.append((parameter, alias, _refresh(alias, parameter)))
                    alias.grad = gradients.get(parameter)
                take_step(self._optimizer)
            finally:
                for parameter, alias, address in stepped:
                    alias.grad = None
                    if address is None or alias.data_ptr() != address:  # the optimizer assigned to `.data`
                        parameter.data = alias.data
        # With nobody else training, autograd should notice a backward through values that have changed.
        _contexts.if_alone(context_id, increment_version, [p for p, _, _ in stepped if p in gradients])

    def norms(self, context_id: int, norm_type: float) -> list[float]:
        """The norm of each gradient."""
        gradients = self._own_gradients(context_id)
        dense = [(g.coalesce() if g.is_sparse else g) for g in gradients]
        values = [g if g.layout is torch.strided else g.values() for g in dense]
        return [torch.linalg.vector_norm(value, norm_type).item() for value in values if value.numel()]

    def scale(self, context_id: int, factor: float) -> None:
        for gradient in self._own_gradients(context_id):
            gradient.mul_(factor)

    def state_dict(self, changes: list[Group]) -> dict[str, Any]:
        with _step_lock:
            self._apply(changes)
            return copy.deepcopy(self._optimizer.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with _step_lock:
            self._optimizer.load_state_dict(copy.deepcopy(state))

    def _groups(self) -> list[Group]:
        return getattr(self._optimizer, "param_groups", [])

    def _apply(self, changes: list[Group]) -> None:
        for group, changed in zip(self._groups(), changes, strict=False):
            group.update(changed)

    def _own_gradients(self, context_id: int) -> list[Tensor]:
        gradients = _gradients(context_id)
        return [gradients[parameter] for parameter in self._aliases if parameter in gradients]

    def _localize(self, group: Group) -> Group:
        return {**group, "params": [self._alias(rref) for rref in group["params"]]}

    def _alias(self, rref: RRef[Any]) -> Tensor:
        parameter = rref.local_value()
        if not isinstance(parameter, Tensor):
            raise TypeError(
                f"An optimizer can only optimize tensors, and an RRef on {get_worker_info().name} holds a "
                f"{type(parameter).__name__}. For a module, pass an RRef to each of its parameters."
            )
        if not parameter.is_leaf:
            raise ValueError(f"An RRef on {get_worker_info().name} holds a non-leaf tensor: it cannot be optimized.")
        if parameter not in self._aliases:
            alias = self._aliases[parameter] = Parameter(parameter.data, parameter.requires_grad)
            vars(alias).update(vars(parameter))
        return self._aliases[parameter]


class ShardRef(NamedTuple):
    rref: RRef[Shard]  # keeps the shard alive
    key: int  # finds it, at less cost than sending the RRef with every step


_shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()


def make_shard(*args: Any) -> tuple[ShardRef, Group, list[Group]]:
    shard = Shard(*args)
    _shards[id(shard)] = shard
    return ShardRef(RRef(shard), id(shard)), *shard.describe()


def call(key: int, method: str, *args: Any) -> Any:
    return getattr(_shards[key], method)(*args)


def options_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key != "params"}


def _gradients(context_id: int) -> dict[Tensor, Tensor]:
    """A worker that the context never reached has none."""
    context = _contexts.get(context_id)
    return context.gradients if context else {}


def _refresh(alias: Tensor, parameter: Tensor) -> int | None:
    """Catches up with a parameter that was moved, converted or frozen. Returns a dense one's address."""
    address = parameter.data_ptr() if parameter.layout is torch.strided else None
    if address is None or alias.data_ptr() != address:
        alias.data = parameter.data
    if alias.requires_grad != parameter.requires_grad:
        alias.requires_grad_(parameter.requires_grad)
    return address
