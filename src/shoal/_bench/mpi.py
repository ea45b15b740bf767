"""Open MPI's all_reduce, through mpi4py. `all_reduce` starts this module under mpirun."""

import dataclasses
import importlib.util
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence

from shoal._bench import Options
from shoal._bench.timing import Timed, measure
from shoal._errors import Error


def all_reduce(sizes: Sequence[int], options: Options) -> dict[int, float]:
    """Seconds on two ranks for each size in bytes. Empty where mpi4py or mpirun is missing."""
    if not (sizes and importlib.util.find_spec("mpi4py") and shutil.which("mpirun")):
        return {}
    request = json.dumps([sizes, dataclasses.asdict(options)])
    # Open MPI makes its ranks yield if it is told that they outnumber its slots, so give it two.
    mpirun = ["mpirun", "--allow-run-as-root", "--host", "localhost:2", "-n", "2"]
    done = subprocess.run([*mpirun, sys.executable, "-m", __name__, request], capture_output=True, text=True)
    if done.returncode:
        raise Error(f"Open MPI failed: {done.stderr.strip()}")
    return dict(zip(sizes, json.loads(done.stdout.splitlines()[-1]), strict=True))


def _time(nbytes: int, options: Options) -> float:
    import numpy
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    data = numpy.empty(nbytes // 4, numpy.float32)
    timed = Timed(lambda: world.Allreduce(MPI.IN_PLACE, data), lambda: data.fill(world.rank + 1))
    timed.rewrite()
    seconds = measure({"": timed}, lambda own: world.allreduce(own, MPI.MAX), options)[""]
    timed.rewrite()
    timed.call()
    if not (data == 3).all():
        raise Error("Open MPI gave a wrong sum")
    return seconds


if __name__ == "__main__":
    _sizes, _options = json.loads(sys.argv[1])
    _seconds = [_time(nbytes, Options(**_options)) for nbytes in _sizes]
    if sys.modules["mpi4py.MPI"].COMM_WORLD.rank == 0:
        print(json.dumps(_seconds))
