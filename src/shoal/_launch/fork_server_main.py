"""The fork server: imports torch once, and then forks a replacement each time that the launcher asks.

The launcher runs this file by its path, as `fork_server_main.py SOCKET script args`. A request holds a rank's own
variables and CPUs, and its stdout, stderr, kill pipe and the two descriptors of rank_main.py. The answer is a pid.
"""

import json
import os
import socket
import sys

_MAX_REQUEST_BYTES = 1 << 16


def _serve(launcher: socket.socket) -> tuple[dict[str, str], list[int]]:
    """Returns only in a replacement. A double fork orphans it, so that the launcher adopts it."""
    launcher.send(b"ready")
    while True:
        request, fds, _, _ = socket.recv_fds(launcher, _MAX_REQUEST_BYTES, 5)
        if not request:
            os._exit(0)
        if (parent := os.fork()) == 0:
            if (pid := os.fork()) == 0:
                variables, cpus = json.loads(request)
                if cpus:
                    os.sched_setaffinity(0, cpus)
                return variables, fds
            os.setpgid(pid, pid)
            launcher.send(str(pid).encode())
            os._exit(0)
        os.waitpid(parent, 0)
        for fd in fds:
            os.close(fd)


def _main() -> None:
    own_folder = [] if sys.flags.safe_path else [sys.path.pop(0)]
    import numpy.random
    import torch

    import shoal.elastic  # noqa: F401
    from shoal._launch import rank_main
    from shoal._torch.preload import preload

    preload()
    with socket.socket(fileno=int(sys.argv[1])) as launcher:
        variables, (out, err, _, events, terminal) = _serve(launcher)
    os.environ.update(variables)
    for fd, stream in ((out, 1), (err, 2)):
        os.dup2(fd, stream)
        os.close(fd)
    numpy.random.seed()  # as in a fresh process; `random` reseeds itself at a fork
    torch.seed()
    sys.path[:0] = own_folder
    sys.argv[1:2] = [str(events), str(terminal)]
    rank_main.main()


if __name__ == "__main__":
    _main()
