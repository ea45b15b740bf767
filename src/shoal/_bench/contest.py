"""What the ranks of the collectives, sweep and network suites run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shoal._bench import MIB, WRAPPER, Cell
from shoal._bench.calls import Form, Operands
from shoal._bench.ranks import peak_growth_mib
from shoal._bench.stopwatch import COLLECTIVES
from shoal._bench.turns import Contender, Meeting, take_turns
from shoal._torch.process_group import PythonGroup

_NET_BELOW = MIB
_GLOO_TURN_S = 0.06  # its first few calls after a pause stall for milliseconds, and must not decide its median


def _nothing(*args: object, **named: object) -> None:
    pass


class IdleGroup(PythonGroup):
    """Does as little as torch allows: a blocking collective needs no work, and a send or recv is its own."""

    def __init__(self, options: Any, _: object) -> None:
        super().__init__(options.store, options.group_rank, options.group_size, "idle", options.group_id)

    def send(self, *args: object) -> Any:
        return self

    recv = send  # type: ignore[assignment]
    wait = _nothing


for _name in COLLECTIVES:
    setattr(IdleGroup, _name, _nothing)


class Rival(NamedTuple):
    """An MPI."""

    name: str
    forms: Callable[[Operands], list[Form]]


def time_cells(cells: Sequence[Cell], budget_s: float, mpi: Rival | None = None) -> list[dict[str, float]]:
    """The seconds of shoal and gloo in each cell. With an MPI, also its own and those of torch's wrapper."""
    dist.Backend.register_backend("idle", IdleGroup, extended_api=True, devices=["cpu"])
    groups = {backend: dist.new_group(backend=backend) for backend in ("shoal", "gloo", "idle")}
    meeting = Meeting()
    return [_time_cell(cell, groups, mpi, meeting, budget_s) for cell in cells]


def _time_cell(
    cell: Cell, groups: dict[str, dist.ProcessGroup], mpi: Rival | None, meeting: Meeting, budget_s: float
) -> dict[str, float]:
    operands = Operands(cell.call, cell.nbytes)
    forms = {backend: Form(operands, operands.through_torch(groups[backend])) for backend in ("shoal", "gloo")}
    of_mpi = {f"{mpi.name}, form {number}": form for number, form in enumerate(mpi.forms(operands))} if mpi else {}
    forms |= of_mpi
    calls = {name: form.call for name, form in forms.items()}
    if is_net := mpi and cell.nbytes < _NET_BELOW:
        empty = operands.ping_pong(_nothing, _nothing) if cell.call == "ping-pong" else _nothing
        calls |= {"idle": operands.through_torch(groups["idle"]), "empty": empty}

    # Open MPI and Intel MPI bind their ranks by default, so shoal is bound beside an MPI. That would slow gloo down.
    contenders = {name: Contender(call, operands.rewrite, is_bound=bool(mpi)) for name, call in calls.items()}
    contenders["gloo"] = Contender(calls["gloo"], operands.rewrite, turn_s=_GLOO_TURN_S)
    seconds = take_turns(contenders, meeting, budget_s)
    for name, form in forms.items():
        form.check(f"{name} ({cell.name})")

    result = {backend: seconds[backend] for backend in ("shoal", "gloo")}
    if mpi:
        result[mpi.name] = min(seconds[name] for name in of_mpi)
    # The clock, and the idle group's own Python frame, are not the wrapper's. Noise can drown a short run.
    if is_net and 0 < (wrapper := seconds["idle"] - seconds["empty"]) < seconds["shoal"]:
        result[WRAPPER] = wrapper
    return result


def time_bfloat16(nbytes: int, budget_s: float) -> dict[str, float]:
    group, dtypes = dist.new_group(), {"bfloat16": torch.bfloat16, "float32": torch.float32}
    operands = {name: Operands("all_reduce", nbytes, dtype) for name, dtype in dtypes.items()}
    contenders = {name: Contender(each.through_torch(group), each.rewrite) for name, each in operands.items()}
    seconds = take_turns(contenders, Meeting(), budget_s)
    for name, contender in contenders.items():
        Form(operands[name], contender.call).check(f"shoal (all_reduce of {name})")
    return seconds


def buffer_mib(nbytes: int, groups: int) -> float:
    """How far a rank's peak memory grows while collectives run on tensors of `nbytes`, and many groups reduce."""
    world, block = dist.new_group(), nbytes // dist.get_world_size()
    sizes = {
        "all_reduce": nbytes,
        "broadcast": nbytes,
        "all_gather": block,
        "reduce_scatter": block,
        "all_to_all": block,
    }
    calls = [Operands(call, size).through_torch(world) for call, size in sizes.items()]
    tensors = {dist.new_group(): torch.ones(nbytes // 16) for _ in range(groups)}

    def work() -> None:
        for call in calls:
            call()
        for pending in [dist.all_reduce(tensor, group=group, async_op=True) for group, tensor in tensors.items()]:
            pending.wait()

    return peak_growth_mib(work)
