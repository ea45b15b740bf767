"""Flattens a state at each step, as a checkpoint does, without the cost of doing all of it anew.

The tensors of a plain module or optimizer at the top of the state are *steady*: they are flattened again only when one
is added or replaced. All else is *changing*, and is flattened each time. The *bulk* is those steady tensors that an
optimizer updates, which a step leaves alone until then.
"""

import ctypes
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal._torch import checkpoint as internals
from shoal._torch import elastic as private
from shoal.checkpoint._flatten import flatten
from shoal.checkpoint._pieces import cut
from shoal.checkpoint._plan import Holdings
from shoal.checkpoint._stateful import is_stateful, unwrap
from shoal.checkpoint._tensors import is_dense_in_memory, local_of

_PLAIN = (torch.Tensor, nn.Parameter)
_OTHER = -1  # in place of the address of anything but a plain tensor
_SAMPLE_BYTES = 64


class Section(NamedTuple):
    holdings: Holdings
    tensors: list[torch.Tensor]  # the pieces that `holdings` numbers. Those of the changing section follow the steady


class Tracker:
    """Call `look` at the end of a step, and then read `steady`, `changing` and `bulk`."""

    steady: Section
    changing: Section

    def __init__(self, state: Any, per_rank: list[str]) -> None:
        self.state = state
        self.bulk: set[int] = set()  # by the numbers of the pieces
        self.communicates_late = False  # whether any step has made a collective after it began to update the bulk
        self._per_rank = per_rank
        self._modules: dict[Any, nn.Module] = {}
        self._optimizers: dict[Any, Optimizer] = {}
        self._hooks: list[Any] = []
        self._marks: list[Any] | None = None
        self._outline: object = None
        self._updates = 0
        self._updates_at_start = -1
        self._collectives_at_update = 0
        self._bulk_tensors: list[torch.Tensor] = []
        self._samples: list[tuple[int, int]] = []

    def look(self) -> bool:
        """Returns whether keys, shapes or dtypes differ from those of the last look."""
        if self._marks != self._current_marks():
            self._split()
        self.changing = self._section(self._changing_state(), len(self.steady.tensors))
        items = self.changing.holdings.items
        outline = self.steady.holdings, [(*item[:7], item[3] and item[7], item[8].mesh) for item in items]
        changed, self._outline = outline != self._outline, outline
        return changed

    def with_checksums(self) -> Holdings:
        flat = flatten(self.state, self._per_rank)
        return Holdings(cut(flat, compare=True)[0], flat.container_keys, {})

    def begin_step(self) -> None:
        self._updates_at_start = self._updates

    def end_step(self) -> bool:
        """Returns False if the state has optimizers and none has stepped, as while gradients accumulate."""
        if self._updates == self._updates_at_start:
            return not self._optimizers
        if self._hooks and private.collective_count() > self._collectives_at_update > -1:
            self.communicates_late = True
        return True

    def bulk_version(self) -> object:
        """Differs once the bulk has been written to. The first bytes of each parameter show writes through `.data`."""
        samples = [ctypes.string_at(*sample) for sample in self._samples]
        return self._updates, private.write_count(self._bulk_tensors), samples

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_update(self, *_: object) -> None:
        if self._updates == self._updates_at_start:
            self._collectives_at_update = private.collective_count()
        self._updates += 1

    def _top(self) -> Mapping[Any, Any]:
        return {} if is_stateful(self.state) else self.state

    def _current_marks(self) -> list[Any]:
        """The steady section holds on to its tensors, so no new one can have the address of an old one."""
        objects = [(key, id(value)) for key, value in self._top().items() if isinstance(value, nn.Module | Optimizer)]
        return [objects, *map(_module_marks, self._modules.values()), *map(_optimizer_marks, self._optimizers.values())]

    def _split(self) -> None:
        top, known = self._top(), self._optimizers
        self._modules = {key: value for key, value in top.items() if _is_plain_module(value)}
        self._optimizers = {key: value for key, value in top.items() if _is_plain_optimizer(value)}
        states = {key: {"state": optimizer.state_dict()["state"]} for key, optimizer in self._optimizers.items()}
        holdings, tensors = self._section(self._modules | states, 0)
        self.steady = Section(holdings, [tensor.detach() for tensor in tensors])
        self._marks = self._current_marks()  # only now, as FSDP2's `state_dict` may have resharded
        self._find_bulk()
        self.close()
        self._hooks = [optimizer.register_step_pre_hook(self._on_update) for optimizer in self._optimizers.values()]
        if self._optimizers != known:  # a new one may have stepped unseen
            self._updates, self._collectives_at_update = self._updates + 1, -1

    def _find_bulk(self) -> None:
        optimizers = self._optimizers.values()
        parameters = {_storage(p) for each in optimizers for group in each.param_groups for p in group["params"]}
        states = {_storage(t) for each in optimizers for state in each.state.values() for t in state.values()}
        storages = [_storage(tensor) for tensor in self.steady.tensors]
        self.bulk = {number for number, storage in enumerate(storages) if storage in parameters or storage in states}
        self._bulk_tensors = [self.steady.tensors[number] for number in self.bulk]
        self._samples = [
            (tensor.data_ptr(), min(tensor.nbytes, _SAMPLE_BYTES))
            for tensor, storage in zip(self.steady.tensors, storages, strict=True)
            if storage in parameters and is_dense_in_memory(tensor)
        ]

    def _changing_state(self) -> Any:
        if not self._top():
            return self.state
        return {
            key: {"param_groups": value.state_dict()["param_groups"]} if key in self._optimizers else value
            for key, value in self.state.items()
            if key not in self._modules
        }

    def _section(self, state: Any, first_number: int) -> Section:
        flat = flatten(state, self._per_rank)
        items, pieces = cut(flat, compare=False, first_number=first_number)
        return Section(Holdings(items, flat.container_keys, {}), [piece.tensor for piece in pieces])


def _is_plain_module(value: Any) -> bool:
    if not isinstance(value, nn.Module) or not internals.loads_by_copy_alone(unwrap(value)[0]):
        return False
    return all(address != _OTHER for _, address in _module_marks(value))


def _is_plain_optimizer(value: Any) -> bool:
    if not isinstance(value, Optimizer) or not private.saves_own_state(value):
        return False
    return all(address != _OTHER for _, address in _optimizer_marks(value))


def _module_marks(module: nn.Module) -> list[tuple[Any, int]]:
    return [(name, _address(tensor)) for name, tensor in private.named_tensors(module)]


def _optimizer_marks(optimizer: Optimizer) -> list[tuple[Any, int]]:
    marks: list[tuple[Any, int]] = [(None, id(p)) for group in optimizer.param_groups for p in group["params"]]
    for state in optimizer.state.values():
        marks += [(name, _address(value)) for name, value in state.items()] if type(state) is dict else [(None, _OTHER)]
    return marks


def _address(value: Any) -> int:
    if type(value) is DTensor:
        value = internals.local_tensor(value)
    if type(value) not in _PLAIN:
        return 0 if value is None else _OTHER
    return value.data_ptr() if value.layout is torch.strided and not value.is_quantized else _OTHER


def _storage(value: Any) -> int | None:
    return local_of(value).untyped_storage().data_ptr() if _address(value) > 0 else None
