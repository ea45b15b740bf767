"""Flattens a state at each step, as a checkpoint does, without the cost of doing all of it anew.

The tensors of a plain module or optimizer at the top of the state are *steady*: they are flattened again only when one
is added or replaced. All else is *changing*, and is flattened each time. The *bulk* is those steady tensors that an
optimizer updates, which a step leaves alone until then.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal._torch import checkpoint as internals
from shoal._torch import elastic as private
from shoal.checkpoint._flatten import flatten
from shoal.checkpoint._pieces import cut
from shoal.checkpoint._plan import Holdings
from shoal.checkpoint._stateful import is_stateful, unwrap
from shoal.checkpoint._tensors import bytes_of, is_dense_in_memory, is_storable, local_of

_PLAIN = (torch.Tensor, nn.Parameter)
_SAMPLE_BYTES = 64
_SMALL_BYTES = 16 << 10  # a generator's state is smaller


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
        self._keys = set(self._top())
        self._modules: dict[Any, nn.Module] = {}
        self._optimizers: dict[Any, Optimizer] = {}
        self._hook = register_optimizer_step_pre_hook(self._on_update)  # of all: one may be nested, or wrap another
        self._has_other_optimizer = False  # than those, such as a nested one
        self._parameters: set[int] = set()  # the ids of the plain optimizers'
        self._watch: _Watch | None = None
        self._packed: dict[Any, list[list[int]]] = {}  # for each optimizer, the numbers of its groups' parameters
        self._outline: object = None
        self._has_stepped = False
        self._updates = 0  # of the bulk
        self._updates_at_start = -1
        self._collectives_at_update = 0
        self._bulk_tensors: list[torch.Tensor] = []
        self._samples: list[memoryview] = []

    def look(self) -> bool:
        """Returns whether keys, shapes or dtypes differ from those of the last look."""
        if not (self._watch and self._watch.finds_no_change(self._top())):
            self._split()
        self.changing = self._section(self._changing_state(), len(self.steady.tensors))
        items = self.changing.holdings.items
        paths = (item[1] for item in items)
        self._has_other_optimizer = any("param_groups" in path and path[0] not in self._optimizers for path in paths)
        outline = self.steady.holdings, [(*item[:7], item[3] and item[7], item[8].mesh) for item in items]
        changed, self._outline = outline != self._outline, outline
        return changed

    def with_checksums(self) -> Holdings:
        flat = flatten(self.state, self._per_rank)
        return Holdings(cut(flat, compare=True)[0], flat.container_keys, {})

    def digest(self) -> int:
        """Of the plain values and small changing tensors that all ranks should agree on. It is cheap, and not exact."""
        digest, first = xxhash.xxh32(), len(self.steady.tensors)
        for _, _, per_rank, dtype, _, _, stale, content, _ in self.changing.holdings.items:
            if per_rank or stale:
                continue
            if not dtype:
                digest.update(repr(content).encode())
            elif len(content) == 1 and (tensor := self.changing.tensors[content[0][1] - first]).nbytes < _SMALL_BYTES:
                digest.update(bytes_of(tensor))
        return digest.intdigest()

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether a changing tensor has these same bytes."""
        return any(own.nbytes == tensor.nbytes and bytes_of(own) == bytes_of(tensor) for own in self.changing.tensors)

    def begin_step(self) -> None:
        self._updates_at_start, self._has_stepped = self._updates, False

    def end_step(self) -> bool:
        """Returns False if the state has optimizers and none has stepped, as while gradients accumulate."""
        if self._updates == self._updates_at_start:
            return self._has_stepped if self._has_other_optimizer else not self._optimizers
        if private.collective_count() > self._collectives_at_update:
            self.communicates_late = True
        return True

    def bulk_version(self) -> object:
        """Differs once the bulk has been written to. The first bytes of each parameter show writes through `.data`."""
        return self._updates, private.write_count(self._bulk_tensors), b"".join(self._samples)

    def close(self) -> None:
        self._hook.remove()

    def _on_update(self, optimizer: Optimizer, *_: object) -> None:
        self._has_stepped = True
        if self._parameters.isdisjoint(map(id, _parameters_of([optimizer]))):
            return
        if self._updates == self._updates_at_start:
            self._collectives_at_update = private.collective_count()
        self._updates += 1

    def _top(self) -> Mapping[Any, Any]:
        return {} if is_stateful(self.state) else self.state

    def _split(self) -> None:
        top = self._top()
        if self._keys and (odd := self._keys ^ set(top)):
            raise ValueError(
                f"the keys {sorted(map(str, odd))} came or went after job.restore, so a fault would find no place for "
                "them. Give the state all its keys before that, with None where there is no value yet."
            )
        self._modules = {key: value for key, value in top.items() if _is_plain_module(value)}
        self._optimizers = {key: value for key, value in top.items() if _is_plain_optimizer(value)}
        saved = {key: optimizer.state_dict() for key, optimizer in self._optimizers.items()}
        self._packed = {key: [group["params"] for group in each["param_groups"]] for key, each in saved.items()}
        holdings, tensors = self._section(self._modules | {key: {"state": saved[key]["state"]} for key in saved}, 0)
        self.steady = Section(holdings, [tensor.detach() for tensor in tensors])
        self._watch = _Watch(top, self._modules.values(), self._optimizers.values())  # after FSDP2 has resharded
        self._find_bulk()

    def _find_bulk(self) -> None:
        optimizers = self._optimizers.values()
        self._parameters = set(map(id, _parameters_of(optimizers)))
        parameters = set(map(_storage, _parameters_of(optimizers)))
        states = {_storage(t) for each in optimizers for state in each.state.values() for t in state.values()}
        storages = [_storage(tensor) for tensor in self.steady.tensors]
        self.bulk = {number for number, storage in enumerate(storages) if storage in parameters or storage in states}
        self._bulk_tensors = [self.steady.tensors[number] for number in self.bulk]
        self._samples = [
            bytes_of(tensor)[:_SAMPLE_BYTES]
            for tensor, storage in zip(self.steady.tensors, storages, strict=True)
            if storage in parameters and is_dense_in_memory(tensor)
        ]

    def _changing_state(self) -> Any:
        if not self._top():
            return self.state
        state = {key: value for key, value in self.state.items() if key not in self._modules}
        for key, optimizer in self._optimizers.items():
            pairs = zip(optimizer.param_groups, self._packed[key], strict=True)
            state[key] = {"param_groups": [{**group, "params": numbers} for group, numbers in pairs]}
        return state

    def _section(self, state: Any, first_number: int) -> Section:
        flat = flatten(state, self._per_rank)
        items, pieces = cut(flat, compare=False, first_number=first_number)
        return Section(Holdings(items, flat.container_keys, {}), [piece.tensor for piece in pieces])


class _Watch:
    """Notices when an item of these modules or optimizers is added, removed or replaced, or a tensor moves.

    It holds on to all that it has seen, as the steady section does to their memory, so no id or address is used again.
    Its loops all run in C, as the interpreter is out of the CPU's cache after a step.
    """

    def __init__(self, top: Mapping[Any, Any], modules: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> None:
        self._optimizers = list(optimizers)
        self._tables: list[dict[Any, Any]] = []
        self._by_names_alone: list[dict[Any, Any]] = []
        for saved, unsaved in map(private.tables_of, modules):
            self._tables += saved
            self._by_names_alone += unsaved
        for optimizer in self._optimizers:
            self._tables += optimizer.state, *optimizer.state.values()
        self._seen = self._items(top)
        tensors = [item for item in self._seen if _is_plain(item)]
        self._plain = [tensor for tensor in tensors if type(tensor) is not DTensor]
        self._distributed = [tensor for tensor in tensors if type(tensor) is DTensor]
        self._marks = self._marks_of(top, self._seen)

    def finds_no_change(self, top: Mapping[Any, Any]) -> bool:
        return self._marks_of(top, self._items(top)) == self._marks

    def _items(self, top: Mapping[Any, Any]) -> list[Any]:
        items: list[Any] = [value for value in top.values() if isinstance(value, nn.Module | Optimizer)]
        for optimizer in self._optimizers:
            items.append(optimizer.state)
            for group in optimizer.param_groups:
                items += None, *group["params"]
        return [*items, *chain.from_iterable(map(dict.values, self._tables))]

    def _marks_of(self, top: Mapping[Any, Any], items: list[Any]) -> object:
        names = [*top, *map(len, self._tables), *chain.from_iterable(self._by_names_alone)]
        tensors = chain(self._plain, map(internals.local_tensor, self._distributed))
        return names, list(map(id, items)), list(map(torch.Tensor.data_ptr, tensors))


def _parameters_of(optimizers: Iterable[Optimizer]) -> Iterable[torch.Tensor]:
    return (parameter for each in optimizers for group in each.param_groups for parameter in group["params"])


def _is_plain_module(value: Any) -> bool:
    if not isinstance(value, nn.Module) or not internals.loads_by_copy_alone(unwrap(value)[0]):
        return False
    is_scripted = any(type(table) not in (dict, OrderedDict) for table in private.tables_of(value)[0])
    return not is_scripted and all(map(_is_plain, chain(value.parameters(), value.buffers())))


def _is_plain_optimizer(value: Any) -> bool:
    if not isinstance(value, Optimizer) or not private.saves_own_state(value) or not isinstance(value.state, dict):
        return False
    states = value.state.values()
    return all(type(state) is dict and all(_is_plain(v) for v in state.values() if v is not None) for state in states)


def _is_plain(value: Any) -> bool:
    return type(local := local_of(value)) in _PLAIN and is_storable(local)


def _storage(value: Any) -> int | None:
    return local_of(value).untyped_storage().data_ptr() if _is_plain(value) else None
