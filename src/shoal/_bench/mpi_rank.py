"""A rank under mpiexec, in which the MPI takes turns with shoal and gloo."""

import json
import os
import sys
from functools import partial
from pathlib import Path

from mpi4py import MPI

from shoal._bench import Cell, contest, ranks
from shoal._bench.calls import ROOT, Call, Operands
from shoal._errors import Error


def through_mpi(operands: Operands) -> Call:
    """On the tensors' own memory. The buffers and their type are worked out here, and not in each call."""
    world, partner = MPI.COMM_WORLD, operands.partner
    source, target = ((MPI.buffer(tensor.numpy()), MPI.FLOAT) for tensor in (operands.input, operands.output))
    calls: dict[str, Call] = {
        "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, source),
        "reduce_scatter": partial(world.Reduce_scatter_block, source, target),
        "broadcast": partial(world.Bcast, source, ROOT),
        "all_gather": partial(world.Allgather, source, target),
        "all_to_all": partial(world.Alltoall, source, target),
        "ping-pong": operands.ping_pong(partial(world.Send, source, partner), partial(world.Recv, target, partner)),
        "barrier": world.Barrier,
        "reduce": partial(world.Reduce, MPI.IN_PLACE if world.rank == ROOT else source, target, MPI.SUM, ROOT),
        "gather": partial(world.Gather, source, target, ROOT),
        "scatter": partial(world.Scatter, source, target, ROOT),
    }
    return calls[operands.call]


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
        times = contest.time_cells(cells, request["budget_s"], lambda operands: {name: through_mpi(operands)})
    if world.rank == 0:
        Path(folder, "times").write_text(json.dumps(times))


if __name__ == "__main__":
    main(sys.argv[1])
