"""Matches an optimizer with its saved state. One that has not stepped has no tensors yet to load into."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import tensor as dtensor
from torch.optim import Optimizer

from shoal.checkpoint._manifest import Entry, join
from shoal.checkpoint._tensors import dtype_of

if TYPE_CHECKING:
    from shoal.checkpoint._match import Match


def is_standard(state_dict: Any) -> bool:
    return isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()


def state_to_load(
    match: "Match", optimizer: Optimizer, present: dict[str, Any], key: str | None
) -> dict[str, Any] | None:
    """The argument for `load_state_dict`, or None to leave the optimizer alone.

    Parameters pair up by their position in their group, as they do in torch.
    """
    groups_key, state_key = join(key, "param_groups"), join(key, "state")
    group_entries, state_entries = match.saved.at(groups_key), match.saved.at(state_key)
    if not group_entries:
        match.misfits.missing.append(groups_key)
        return None
    if not match.use(group_entries + state_entries):
        return None
    groups = match.saved.rebuild(groups_key, group_entries, match.fresh)
    counts, saved_counts = _counts(optimizer.param_groups), _counts(groups)
    if counts != saved_counts:
        match.misfits.mismatched[groups_key] = f"saved with {saved_counts} parameters a group, but has {counts} here"
        return None
    loaded: dict[str, Any] = {"state": {}, "param_groups": []}
    for number, (ours, theirs) in enumerate(zip(present["param_groups"], groups, strict=True)):
        lacking = [name for name in optimizer.defaults if name in ours and name not in theirs]
        match.misfits.missing += [f"{groups_key}.{number}.{name}" for name in lacking]
        loaded["param_groups"].append({**ours, **theirs, "params": ours["params"]})
        parameters = optimizer.param_groups[number]["params"]
        for parameter, our_id, their_id in zip(parameters, ours["params"], theirs["params"], strict=True):
            own_key, old = f"{state_key}.{their_id}", present["state"].get(our_id)
            state = _state_of(match, optimizer, parameter, own_key, old)
            if isinstance(old, Mapping) and match.takes_part_of(own_key):
                state = {**old, **(state or {})}
            if state is not None:
                loaded["state"][our_id] = state
    others = {name: value for name, value in present.items() if name not in loaded}
    return loaded | {name: match.visit(value, join(key, name)) for name, value in others.items()}


def _counts(groups: Any) -> list[int] | None:
    try:
        return [len(group["params"]) for group in groups]
    except (TypeError, KeyError):
        return None


def _state_of(match: "Match", optimizer: Optimizer, parameter: torch.Tensor, key: str, present: Any) -> Any:
    entries = match.saved.at(key)
    if not entries:
        return None
    misfits = [e for e in entries if e.shape and e.shape != parameter.shape and _is_elementwise(type(optimizer))]
    for entry in misfits:
        reason = f"saved as {entry.summary()}, but its parameter has the shape {list(parameter.shape)}"
        match.misfits.mismatched[entry.key] = reason
    if misfits:
        return present

    def leaf(entry: Entry) -> Any:
        if not entry.dtype or entry.numpy:
            return match.fresh(entry)
        old = present.get(entry.key[len(key) + 1 :]) if isinstance(present, Mapping) else None
        if isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (entry.shape, dtype_of(entry.dtype)):
            return match.fill(entry, old)
        return match.fill(entry, _empty_state(entry, parameter))

    return match.saved.rebuild(key, entries, leaf)


def _is_elementwise(kind: type) -> bool:
    """Whether all its tensors, scalars aside, are known to have the shape of their parameter."""
    return kind.__module__.startswith("torch.optim") and kind not in (torch.optim.Adafactor, torch.optim.LBFGS)


def _empty_state(entry: Entry, parameter: torch.Tensor) -> torch.Tensor:
    """A tensor for a parameter's state, spread over the ranks as far as its shape follows the parameter's."""
    dtype = dtype_of(entry.dtype)
    if entry.shape == parameter.shape and not entry.key.endswith(".step"):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if not (isinstance(parameter, dtensor.DTensor) and entry.shape and len(entry.shape) == parameter.ndim):
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    reduced = [dim for dim, size in enumerate(entry.shape) if size != parameter.shape[dim]]
    placements = [dtensor.Replicate() if getattr(p, "dim", None) in reduced else p for p in parameter.placements]
    return dtensor.empty(entry.shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
