"""The calls that the collectives suite times, each with a check of its result. This runs on the ranks."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from shoal._bench import Options
from shoal._bench.ranks import largest, peak_growth_mib
from shoal._bench.timing import TimedCall, measure
from shoal._errors import Error


class CheckedCall(NamedTuple):
    timed: TimedCall
    is_right: Callable[[], bool]  # after `rewrite` and one call


def make(kind: str, nbytes: int, group: dist.ProcessGroup, dtype: torch.dtype = torch.float32) -> CheckedCall:
    """`nbytes` is the size of the call's largest tensor. Rank r's input holds r + 1."""
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = torch.zeros(nbytes // dtype.itemsize, dtype=dtype)
    part = torch.zeros(len(whole) // size, dtype=dtype)
    other = torch.zeros(len(whole) if kind == "all_to_all" else 0, dtype=dtype)
    total, in_rank_order = size * (size + 1) // 2, torch.arange(1, size + 1)[:, None]
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

    def ping_pong() -> None:
        first, second = (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send)
        first(whole, 1 - rank, group)
        second(whole, 1 - rank, group)

    calls: dict[str, tuple[Callable[[], object], torch.Tensor, Callable[[], torch.Tensor]]] = {
        "all_reduce": (lambda: dist.all_reduce(whole, group=group), whole, lambda: whole == total),
        "barrier": (lambda: dist.barrier(group), whole, lambda: whole == whole),
        "ping-pong": (ping_pong, whole, lambda: whole == 1),
        "broadcast": (lambda: dist.broadcast(whole, 0, group), whole, lambda: whole == 1),
        "all_gather": (
            lambda: all_gather(whole, part, group),
            part,
            lambda: whole.view(size, -1) == in_rank_order,
        ),
        "reduce_scatter": (lambda: reduce_scatter(part, whole, group=group), whole, lambda: part == total),
        "all_to_all": (
            lambda: dist.all_to_all_single(other, whole, group=group),
            whole,
            lambda: other.view(size, -1) == in_rank_order,
        ),
    }
    call, source, matches = calls[kind]
    return CheckedCall(TimedCall(call, lambda: source.fill_(rank + 1)), lambda: bool(matches().all()))


def compare(contenders: dict[str, CheckedCall], options: Options) -> dict[str, float]:
    for checked in contenders.values():
        checked.timed.rewrite()
    seconds = measure({name: checked.timed for name, checked in contenders.items()}, largest, options)
    for name, checked in contenders.items():
        checked.timed.rewrite()
        checked.timed.call()
        if not checked.is_right():
            raise Error(f"{name} gave a wrong result")
    return seconds


def time_beside_gloo(
    cases: list[tuple[str, int]], options: Options, others: Callable[[str, int], dict[str, CheckedCall]] = lambda *_: {}
) -> list[dict[str, float]]:
    """Each case is a kind and a size, for which `others` may give more contenders."""
    shoal, gloo = (dist.new_group(backend=backend) for backend in ("shoal", "gloo"))
    return [
        compare({"shoal": make(*case, shoal), **others(*case), "gloo": make(*case, gloo)}, options) for case in cases
    ]


def time_bfloat16(nbytes: int, options: Options) -> dict[str, float]:
    group, dtypes = dist.new_group(), {"shoal": torch.bfloat16, "float32": torch.float32}
    return compare({name: make("all_reduce", nbytes, group, dtype) for name, dtype in dtypes.items()}, options)


def buffer_mib(nbytes: int, groups: int) -> float:
    """How far a rank's peak memory grows while every collective runs, and many groups reduce at once."""
    world = dist.new_group()
    kinds = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
    calls = [make(kind, nbytes, world) for kind in kinds]
    tensors = {dist.new_group(): torch.ones(nbytes // 16) for _ in range(groups)}

    def work() -> None:
        for checked in calls:
            checked.timed.call()
        for pending in [dist.all_reduce(tensor, group=group, async_op=True) for group, tensor in tensors.items()]:
            pending.wait()

    return peak_growth_mib(work)
