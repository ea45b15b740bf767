"""Lets Open MPI take turns with the other backends: `time_beside_gloo` starts this module under mpirun."""

import dataclasses
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy

from shoal._bench import Options, calls, ranks
from shoal._bench.timing import TimedCall
from shoal._errors import Error


def is_installed() -> bool:
    return bool(importlib.util.find_spec("mpi4py") and shutil.which("mpirun"))


def time_beside_gloo(cases: list[tuple[str, int]], options: Options, env: dict[str, str]) -> list[dict[str, float]]:
    """As `calls.time_beside_gloo` on two ranks, with Open MPI's time for each all_reduce too."""
    # Open MPI makes its ranks yield if they outnumber its slots. Binding a rank to a core would cramp gloo's threads.
    mpirun = ["mpirun", "--allow-run-as-root", "--host", "localhost:2", "--bind-to", "none", "-n", "2"]
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
        request = json.dumps([folder, cases, dataclasses.asdict(options)])
        command = [*mpirun, sys.executable, "-m", __name__, request]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        if done.returncode:
            raise Error(f"the ranks under mpirun failed: {done.stderr.strip()}")
        return json.loads(Path(folder, "times").read_text())


def _main(folder: str, cases: list[tuple[str, int]], options: dict) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def contenders(kind: str, nbytes: int) -> dict[str, calls.CheckedCall]:
        if kind != "all_reduce":
            return {}
        data = numpy.empty(nbytes // 4, numpy.float32)
        timed = TimedCall(lambda: world.Allreduce(MPI.IN_PLACE, data), lambda: data.fill(world.rank + 1))
        return {"Open MPI": calls.CheckedCall(timed, lambda: bool((data == 3).all()))}

    ranks.prepare_process()
    with ranks.default_group(world.rank, world.size, folder):
        times = calls.time_beside_gloo(cases, Options(**options), contenders)
    if world.rank == 0:
        Path(folder, "times").write_text(json.dumps(times))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
