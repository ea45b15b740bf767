"""Finds a process's rank, and the job's size, in the variables that its launcher set."""

import os
from typing import NamedTuple


class _Launcher(NamedTuple):
    rank: str
    size: str
    hosts: str = ""  # the number of hosts, or
    local_size: str = ""  # the number of ranks on this one


# The innermost comes first: torchrun may run under mpirun, and either within a Slurm job.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", local_size="LOCAL_WORLD_SIZE"),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", local_size="OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", local_size="MV2_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("PMI_RANK", "PMI_SIZE", local_size="MPI_LOCALNRANKS"),
    # A step may be smaller than its job.
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", hosts="SLURM_STEP_NUM_NODES"),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", hosts="SLURM_NNODES"),
)


class Placement(NamedTuple):
    rank: int
    size: int
    on_one_host: bool  # if the launcher says so


def find(rank: int | None, size: int | None) -> Placement:
    """What the caller gives has precedence. A size of -1 is torch's for an RPC group of no fixed size."""
    on_one_host = False
    for launcher in _LAUNCHERS:
        its_rank, its_size = _number(launcher.rank), _number(launcher.size)
        if (its_rank is None and rank is None) or (its_size is None and size is None):
            continue
        if its_rank is not None or its_size is not None:
            rank = its_rank if rank is None else rank
            size = its_size if size is None else size
            on_one_host = size == its_size and (_number(launcher.hosts) == 1 or _number(launcher.local_size) == size)
            break
    if rank is None or size is None:
        raise ValueError(
            "Cannot tell this process's rank and the job's size. Pass rank= and world_size=, or start it "
            "with `shoal run`, torchrun, srun or mpirun."
        )
    if rank < 0 or (rank >= size and size != -1):
        raise ValueError(f"This process has rank {rank} in a job of {size}. Ranks go from 0 to the size less one.")
    return Placement(rank, size, on_one_host)


def _number(name: str) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} is {text!r}. Set it to a whole number.") from None
