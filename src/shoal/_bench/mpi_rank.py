"""A rank under mpiexec, in which the MPI takes turns with shoal and gloo."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from mpi4py import MPI

from shoal._bench import Cell, contest, ranks
from shoal._bench.calls import ROOT, Call, Form, Operands
from shoal._errors import Error


def forms(operands: Operands) -> list[Form]:
    """Each natural way to make the call. Which is the fastest depends on the MPI and the size."""
    world, partner = MPI.COMM_WORLD, operands.partner
    source, target = _buffer(operands.input), _buffer(operands.output)
    calls: dict[str, list[Call]] = {
        "all_reduce": [partial(world.Allreduce, MPI.IN_PLACE, source)],
        "reduce_scatter": [
            partial(world.Reduce_scatter_block, source, target),
            partial(world.Reduce_scatter, source, target, [len(operands.output)] * world.size),
        ],
        "broadcast": [partial(world.Bcast, source, ROOT)],
        "all_gather": [partial(world.Allgather, source, target)],
        "all_to_all": [partial(world.Alltoall, source, target)],
        "ping-pong": [operands.ping_pong(partial(world.Send, source, partner), partial(world.Recv, target, partner))],
        "barrier": [world.Barrier],
        "reduce": [partial(world.Reduce, MPI.IN_PLACE if world.rank == ROOT else source, target, MPI.SUM, ROOT)],
        "gather": [partial(world.Gather, source, target, ROOT)],
        "scatter": [partial(world.Scatter, source, target, ROOT)],
    }
    found = [Form(operands, call) for call in calls[operands.call]]
    if reduce := {"all_reduce": world.Allreduce, "reduce": world.Reduce}.get(operands.call):  # its default root is 0
        apart = operands.out_of_place()
        found.append(Form(apart, partial(reduce, source, _buffer(apart.output))))
    return found


def _buffer(tensor: torch.Tensor) -> tuple[MPI.buffer, MPI.Datatype]:
    """The tensor's own memory, in the form that leaves mpi4py the least to work out in each call."""
    return MPI.buffer(tensor.numpy()), MPI.FLOAT


def main(folder: str) -> None:
    request = json.loads(Path(folder, "request").read_text())
    cells, world = [Cell(*cell) for cell in request["cells"]], MPI.COMM_WORLD
    vendor, (major, minor, _) = MPI.get_vendor()
    name = f"{vendor} {major}.{minor}"
    if world.size != cells[0].ranks:
        raise Error(f"mpi4py loaded {name}, which is not the MPI of this mpiexec. Give that one's folder to --mpis.")

    os.sched_setaffinity(0, request["cpus"])  # the launcher's binding would cramp the threads of gloo and shoal

    ranks.prepare_process()
    with ranks.default_group(world.rank, world.size, folder):
        times = contest.time_cells(cells, request["budget_s"], contest.Rival(name, forms))
    if world.rank == 0:
        Path(folder, "times").write_text(json.dumps(times))


if __name__ == "__main__":
    main(sys.argv[1])
