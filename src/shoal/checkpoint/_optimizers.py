"""Matches an optimizer with its saved state. One that has not stepped has no tensors yet to load into."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.optim import Optimizer

from shoal._torch import checkpoint as internals
from shoal.checkpoint._boxes import whole
from shoal.checkpoint._casts import Casts
from shoal.checkpoint._manifest import Entry, Path, join, key_of
from shoal.checkpoint._reads import Reads
from shoal.checkpoint._saved import step_to
from shoal.checkpoint._tensors import dtype_of, local_of

# Options that torch added to its optimizers over time. One that an older checkpoint lacks keeps its present value.
_LATER_OPTIONS = {"maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}


def is_standard(state_dict: Any) -> bool:
    return isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()


def state_to_load(reads: Reads, optimizer: Optimizer, present: dict[str, Any], path: Path) -> dict[str, Any] | None:
    """The "state" and "param_groups" for `load_state_dict`, or None to leave the optimizer alone.

    Parameters pair up by their position in their group, as they do in torch.
    """
    saved, groups_path, state_path = reads.saved, (*path, "param_groups"), (*path, "state")
    groups_key, state_key = key_of(groups_path), key_of(state_path)
    saved.expand(key_of(path))
    saved.expand(state_key)
    group_entries, state_entries = saved.at(groups_path), saved.at(state_path)
    if not group_entries:
        reads.misfits.missing.append(groups_key)
        return None
    if not reads.use(group_entries + state_entries):
        return None
    groups = saved.rebuild(groups_key, group_entries, reads.fresh)
    counts, saved_counts = _counts(optimizer.param_groups), _counts(groups)
    if counts != saved_counts:
        reads.misfits.mismatched[groups_key] = f"saved with {saved_counts} parameters a group, but has {counts} here"
        return None
    loaded: dict[str, Any] = {"state": {}, "param_groups": []}
    paired = {state_key}
    for number, (ours, theirs) in enumerate(zip(present["param_groups"], groups, strict=True)):
        lacking = [name for name in optimizer.defaults if name in ours and name not in {*theirs, *_LATER_OPTIONS}]
        reads.misfits.missing += [f"{groups_key}.{number}.{name}" for name in lacking]
        loaded["param_groups"].append({**ours, **theirs, "params": ours["params"]})
        parameters = optimizer.param_groups[number]["params"]
        for parameter, our_id, their_id in zip(parameters, ours["params"], theirs["params"], strict=True):
            key, old = join(state_key, str(their_id)), present["state"].get(our_id)
            entries = saved.at((*state_path, step_to(their_id)))
            paired.update([entry.key for entry in entries])
            state = _state_of(reads, optimizer, parameter, key, entries, old) if entries else None
            if isinstance(old, Mapping) and not saved.selects_all(key):
                state = {**old, **(state or {})}
            if state is not None:
                loaded["state"][our_id] = state
    # Some optimizers keep state of their own beside that of the parameters, such as a global step.
    own = saved.rebuild(state_key, [entry for entry in state_entries if entry.key not in paired], reads.fresh)
    loaded["state"] |= {name: value for name, value in own.items() if type(name) is not int}
    return loaded


def load(optimizer: Optimizer, state_dict: dict[str, Any], key: str | None) -> None:
    """As `load_state_dict`, which casts each tensor to its parameter's dtype, with a warning if one overflows."""
    ids = [number for group in state_dict["param_groups"] for number in group["params"]]
    states = [state_dict["state"].get(number) for number in ids]
    optimizer.load_state_dict(state_dict)
    casts = Casts()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, parameter, state in zip(ids, parameters, states, strict=False):
        now: Any = optimizer.state.get(parameter)
        for name, tensor in state.items() if isinstance(state, Mapping) and isinstance(now, Mapping) else ():
            if type(local_of(tensor)) is torch.Tensor and isinstance(now.get(name), torch.Tensor):
                casts.check(join(key, f"state.{number}.{name}"), local_of(tensor), now[name].dtype)
    casts.warn()


def _counts(groups: Any) -> list[int] | None:
    try:
        return [len(group["params"]) for group in groups]
    except (TypeError, KeyError):
        return None


def _state_of(
    reads: Reads, optimizer: Optimizer, parameter: torch.Tensor, key: str, entries: list[Entry], present: Any
) -> Any:
    misfits = [e for e in entries if e.shape and e.shape != parameter.shape and _is_elementwise(type(optimizer))]
    for entry in misfits:
        reason = f"saved as {entry.summary()}, but its parameter has the shape {list(parameter.shape)}"
        reads.misfits.mismatched[entry.key] = reason
    if misfits:
        return present

    def leaf(entry: Entry, old: Any) -> Any:
        if not entry.dtype or entry.numpy:
            return reads.fresh(entry)
        fits = isinstance(old, torch.Tensor) and old.shape == entry.shape and not reads.is_filled_already(entry, old)
        if fits and internals.is_wrapper(local_of(old)):
            return reads.fill(entry, old)
        if reads.saved.is_wrapper(entry):
            return _wrapped_state(reads, entry, parameter)
        return reads.fill(entry, old if fits and old.dtype == dtype_of(entry.dtype) else _empty_state(entry, parameter))

    return reads.saved.rebuild(key, entries, leaf, present)


def _is_elementwise(kind: type) -> bool:
    """Whether all its tensors, scalars aside, are known to have the shape of their parameter."""
    return vars(torch.optim).get(kind.__name__) is kind and kind not in (torch.optim.Adafactor, torch.optim.LBFGS)


def _wrapped_state(reads: Reads, entry: Entry, parameter: torch.Tensor) -> torch.Tensor:
    """A parameter's state that was saved as a tensor subclass, such as an 8-bit one."""
    empty = _empty_state(entry, parameter)
    if not isinstance(empty, dtensor.DTensor):
        return reads.read_wrapper(entry, whole(entry.shape))
    parts = reads.locator.held(entry.key, empty).parts
    if len(parts) != 1:
        return reads.fill(entry, empty)
    local = reads.read_wrapper(entry, parts[0][0])
    return internals.with_local_tensor(empty, local if local.device == empty.device else local.to(empty.device))


def _empty_state(entry: Entry, parameter: torch.Tensor) -> torch.Tensor:
    """A plain tensor for a parameter's state, sharded as far as its shape follows the parameter's."""
    dtype = dtype_of(entry.dtype)
    is_plain = not internals.is_wrapper(local_of(parameter))
    if entry.shape == parameter.shape and is_plain and not entry.key.endswith(".step"):
        if type(parameter) is dtensor.DTensor and dtype is parameter.dtype:  # its own operator is slow for a new mesh
            return internals.with_local_tensor(parameter, torch.empty_like(local_of(parameter)))
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if not (isinstance(parameter, dtensor.DTensor) and entry.shape and len(entry.shape) == parameter.ndim):
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    reduced = [dim for dim, size in enumerate(entry.shape) if size != parameter.shape[dim]]
    placements = [dtensor.Replicate() if getattr(p, "dim", None) in reduced else p for p in parameter.placements]
    return dtensor.empty(entry.shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
