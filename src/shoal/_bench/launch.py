"""What a launcher adds to a script's run: `shoal run` beside torchrun, and beside no launcher at all."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from shoal._bench import Options, Row

# All processes of a host share the monotonic clock. One write, so that ranks cannot cut into each other.
_SCRIPT = "import os, time\nos.write(1, f'started {time.monotonic()}\\n'.encode())\n"


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(_SCRIPT)
        for ranks in (2,) if options.quick else (1, 4, 16):
            case = f"start {ranks} rank{'s' * (ranks > 1)}"
            if options.only in case:
                yield _measure(case, str(script), ranks, options.quick)


def _measure(case: str, script: str, ranks: int, quick: bool) -> Row:
    def median(commands: list[list[str]], repeats: int) -> float:
        return statistics.median(_until_all_started(commands, ranks) for _ in range(1 if quick else repeats))

    flags = ["--standalone", f"--nproc-per-node={ranks}", script]
    bare = median([[sys.executable, script]] * ranks, 9)
    ours = median([[sys.executable, "-m", "shoal", "run", *flags]], 9)
    torchrun = median([[sys.executable, "-m", "torch.distributed.run", *flags]], 3)
    note = f"adds {ours - bare:.3f} s to the {bare:.3f} s of no launcher"
    return Row(case, ours, {"torchrun": torchrun}, note=note)


def _until_all_started(commands: list[list[str]], ranks: int) -> float:
    """Seconds from the first command's start to the last rank's first line of Python."""
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    start = time.monotonic()
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=variables)
        for command in commands
    ]
    outputs = [process.communicate() for process in processes]
    times = [float(line.split()[-1]) for out, _ in outputs for line in out.splitlines() if "started" in line]
    if len(times) != ranks or any(process.returncode for process in processes):
        raise RuntimeError(f"{' '.join(commands[0])} started {len(times)} of {ranks} ranks:\n{outputs[0][1]}")
    return max(times) - start
