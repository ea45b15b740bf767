"""The trainer's side of a distributed optimizer."""

import collections
import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal import rpc
from shoal._errors import Error
from shoal._torch.optim import OptimizerBase, lean_step
from shoal.autograd._api import find
from shoal.optim._shard import Group, ShardRef, call, make_shard, options_of
from shoal.rpc import RRef, WorkerInfo, _call_context
from shoal.rpc._workers import Worker

RpcArgs = tuple[Worker, Callable[..., Any], tuple[Any, ...]]  # the arguments of `rpc_async`

_STANDARD_KEYS = ("state", "param_groups")
_EXTRAS = "workers"  # in a state dict: what else each worker's optimizer has put in its own


class DistributedOptimizer(OptimizerBase):
    """Runs `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of `params_rref`.

    `params_rref` holds RRefs to parameters, or groups: dicts with such RRefs as "params", and options.
    """

    __module__ = "shoal.optim"

    def __init__(
        self, optimizer_class: Callable[..., Any], params_rref: Iterable[Any], *args: Any, **kwargs: Any
    ) -> None:
        if not callable(optimizer_class):
            raise TypeError(f"optimizer_class must be a class such as torch.optim.SGD, not {optimizer_class!r}.")
        self._constructor = optimizer_class, args, kwargs
        self._shards: dict[WorkerInfo, ShardRef] = {}
        self._group_indices: dict[WorkerInfo, list[int]] = {}  # the groups that each worker has parameters of
        self._unchanged: list[Group] = []  # each group's options that the user has never set
        self.__setstate__({"defaults": {}, "state": collections.defaultdict(dict), "param_groups": []})
        given = _listed(params_rref)
        if not given:
            raise ValueError("The optimizer got an empty parameter list.")
        self._add(given if isinstance(given[0], dict) else [{"params": given}])

    @lean_step
    def step(self, context_id: int) -> None:  # type: ignore[override]
        """Applies the context's gradients, on all workers at once."""
        find(context_id)
        changes = self._changes()
        self._on_shards("step", lambda worker: (context_id, [changes[i] for i in self._group_indices[worker]]))

    def clip_grad_norm_(
        self, context_id: int, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_` over all the parameters. Returns the norm before clipping."""
        find(context_id)
        max_norm, norm_type = float(max_norm), float(norm_type)
        if not max_norm >= 0:
            raise ValueError(f"max_norm must not be negative, and is {max_norm}.")
        norms = [n for part in self._on_shards("norms", lambda _: (context_id, norm_type)) for n in part]
        total = torch.linalg.vector_norm(torch.tensor(norms or [0], dtype=torch.float64), norm_type).item()
        if error_if_nonfinite and not math.isfinite(total):
            raise Error(f"The total norm of the gradients is {total}: it is non-finite, and cannot be clipped.")
        factor = max_norm / (total + 1e-6)
        if not factor >= 1:
            self._on_shards("scale", lambda _: (context_id, factor))
        return torch.tensor(total)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing: each context starts with no gradients."""

    def add_param_group(self, param_group: Group) -> None:
        self._add([param_group])

    def collect_state(self) -> dict[str, Any]:
        changes = self._changes()
        parts = self._on_shards("state_dict", lambda worker: ([changes[i] for i in self._group_indices[worker]],))
        numbers = self._numbers()
        groups = [
            {**copy.deepcopy(options_of(group)), "params": list(members)}
            for group, members in zip(self.param_groups, numbers, strict=True)
        ]
        state, extras = {}, {}
        for worker, part in zip(self._shards, parts, strict=True):
            for index, local in zip(self._group_indices[worker], part["param_groups"], strict=True):
                groups[index].update(options_of(local))
                for theirs, ours in zip(local["params"], self._owned(worker, index, numbers), strict=True):
                    if theirs in part["state"]:
                        state[ours] = part["state"][theirs]
            if more := {key: value for key, value in part.items() if key not in _STANDARD_KEYS}:
                extras[worker.name] = more
        whole = {"state": dict(sorted(state.items())), "param_groups": groups}
        return {**whole, _EXTRAS: extras} if extras else whole

    def spread_state(self, state: dict[str, Any]) -> None:
        if missing := [key for key in _STANDARD_KEYS if key not in state]:
            raise ValueError(f"This is not the state dict of an optimizer: it has no {missing[0]!r}.")
        saved = state["param_groups"]
        numbers = [group["params"] for group in saved]
        theirs, ours = list(map(len, numbers)), list(map(len, self._numbers()))
        if theirs != ours:
            raise ValueError(f"The state dict has groups of {theirs} parameters, and this optimizer of {ours}.")

        def share(worker: WorkerInfo) -> tuple[dict[str, Any]]:
            held = self._group_indices[worker]
            groups = [{**saved[index], "params": self._owned(worker, index, numbers)} for index in held]
            values = {n: state["state"][n] for g in groups for n in g["params"] if n in state["state"]}
            extras = state.get(_EXTRAS, {}).get(worker.name, {})
            return ({**extras, "state": values, "param_groups": groups},)

        self._on_shards("load_state_dict", share)
        for index, (group, loaded) in enumerate(zip(self.param_groups, saved, strict=True)):
            group.update(copy.deepcopy(options_of(loaded)))
            self._unchanged[index] = options_of(group)

    def __getstate__(self) -> dict[str, Any]:
        """It can travel by RPC."""
        own = {name: vars(self)[name] for name in ("_constructor", "_shards", "_group_indices", "_unchanged")}
        return super().__getstate__() | own

    def _add(self, given: Sequence[Group]) -> None:
        groups = [_checked(group) for group in given]
        first = len(self.param_groups)
        shares: dict[WorkerInfo, dict[int, Group]] = {}
        for index, group in enumerate(groups):
            for rref in group["params"]:
                share = shares.setdefault(rref.owner(), {})
                share.setdefault(index, {**group, "params": []})["params"].append(rref)
        kind, args, kwargs = self._constructor
        calls: list[RpcArgs] = [
            _method_call(self._shards[worker], "add_group", share[0])
            if worker in self._shards
            else _constructor_call(kind, list(share.values()), args, kwargs)
            for worker, share in shares.items()
        ]
        for (worker, share), answer in zip(shares.items(), _call_all(calls), strict=True):
            if worker in self._shards:
                options = [answer]
            else:
                self._shards[worker], defaults, options = answer
                self.defaults = dict(defaults)
            self._group_indices.setdefault(worker, []).extend(first + index for index in share)
            for index, filled in zip(share, options, strict=False):
                groups[index].update(filled)
        for group in groups:
            self.param_groups.append(self.defaults | group)
            self._unchanged.append(options_of(self.param_groups[-1]))

    def _changes(self) -> list[Group]:
        """The options that the user or a scheduler has ever set. An optimizer may change the others."""
        changes = []
        for group, unchanged in zip(self.param_groups, self._unchanged, strict=True):
            changed = {
                key: value
                for key, value in group.items()
                if key != "params" and (unchanged.get(key, group) is not value or isinstance(value, Tensor))
            }
            for key in changed:
                unchanged.pop(key, None)
            changes.append(changed)
        return changes

    def _numbers(self) -> list[range]:
        """The numbers that a state dict gives to each group's parameters."""
        numbers, start = [], 0
        for group in self.param_groups:
            numbers.append(range(start, start := start + len(group["params"])))
        return numbers

    def _owned(self, worker: WorkerInfo, index: int, numbers: Sequence[Sequence[int]]) -> list[int]:
        members = zip(numbers[index], self.param_groups[index]["params"], strict=True)
        return [number for number, rref in members if rref.owner() == worker]

    def _on_shards(self, method: str, arguments: Callable[[WorkerInfo], Any]) -> list[Any]:
        return _call_all([_method_call(shard, method, *arguments(worker)) for worker, shard in self._shards.items()])


def _constructor_call(kind: Callable[..., Any], groups: list[Group], args: Any, kwargs: Any) -> RpcArgs:
    """The groups' parameters all have one owner."""
    return groups[0]["params"][0]._destination("an optimizer"), make_shard, (kind, groups, args, kwargs)


def _method_call(shard: ShardRef, method: str, *args: Any) -> RpcArgs:
    return shard.rref._destination(f"the optimizer's {method}()"), call, (shard.key, method, *args)


def _call_all(calls: list[RpcArgs]) -> list[Any]:
    """The results, from outside any context: an optimizer's calls are no part of a graph."""
    return _call_context.call_in(None, _call_together, calls) if calls else []


def _call_together(calls: list[RpcArgs]) -> list[Any]:
    """It raises only when all the calls have ended, so that no step is left running."""
    futures = []
    try:
        for each in calls[:-1]:
            futures.append(rpc.rpc_async(*each))
        last = rpc.rpc_sync(*calls[-1])  # which saves that reply a switch between threads
        return [*(future.wait() for future in futures), last]
    except Exception:
        for future in futures:
            with contextlib.suppress(Exception):
                future.wait()
        raise


def _listed(parameters: Any) -> list[Any]:
    if isinstance(parameters, set | Mapping | Tensor) or not isinstance(parameters, Iterable):
        raise TypeError(f"Parameters must be given as a list of RRefs, not as a {type(parameters).__name__}.")
    return list(parameters)


def _checked(group: Any) -> Group:
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError(f'A parameter group must be a dict with the key "params", not {group!r}.')
    members = [group["params"]] if isinstance(group["params"], RRef) else _listed(group["params"])
    for member in members:
        if not isinstance(member, RRef):
            raise TypeError(
                f"A DistributedOptimizer takes RRefs to parameters, not a {type(member).__name__}. "
                "Wrap a local parameter as RRef(parameter)."
            )
    return {**group, "params": members}
