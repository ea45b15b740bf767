"""Many clients of one store, from a few processes that import no torch."""

import resource
import subprocess
import sys
import threading

from shoal._store.client import Client

_PER_PROCESS = 1000


def pass_barrier(port: int, clients: int) -> None:
    """Returns when that many new clients of a store on this host have passed the barrier "crowd"."""
    shares = [min(_PER_PROCESS, clients - start) for start in range(0, clients, _PER_PROCESS)]
    command = [sys.executable, "-m", __name__, str(port), str(clients)]
    processes = [subprocess.Popen([*command, str(share)]) for share in shares]
    try:
        if any(process.wait() for process in processes):
            raise RuntimeError(f"Not all of {clients:,} clients passed. Is `ulimit -Hn` above that number?")
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _main(port: int, clients: int, share: int) -> int:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    threading.stack_size(256 << 10)
    counts = []

    def attend(client: Client) -> None:
        client.barrier("crowd", clients)
        counts.append(int(client.get("crowd")))

    threads = [threading.Thread(target=attend, args=[Client("127.0.0.1", port, 120)]) for _ in range(share)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return counts != [clients] * share


if __name__ == "__main__":
    sys.exit(_main(*map(int, sys.argv[1:])))
