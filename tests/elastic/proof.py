"""FSDP2 on two hosts of three ranks, under `shoal run --min-ranks`, with kills at random moments.

`python -m tests.elastic.proof BACKEND` is what the ranks run, in the folder in which `prove` leaves its orders.
"""

import collections
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch.distributed as dist

from shoal.checkpoint import Manager
from shoal.elastic import _copies, _recall, _run
from tests.elastic.training import Training, die_in
from tests.launch.launchers import Launchers, is_alive
from tests.support.hosts import network
from tests.support.programs import ROOT
from tests.support.ranks import wait_until

TRAINING = Training("fsdp", epochs=2000)
IN_A_COPY = [
    (_copies.Copier, "prepare", 1, True),
    (_copies.Copier, "take", 1, False),
    (_copies.Copier, "take", 1, True),
]
IN_A_RECOVERY = [
    (_run._Run, "_regroup", 1, False),
    (_run._Run, "_call_the_roll", 1, True),
    (_recall, "_offer", 1, False),
    (_recall._Memory, "_read", 3, True),
    (_copies.Copier, "survey", 1, True),
    (_copies.Copier, "confirm", 1, False),
]
MOMENTS = IN_A_COPY + IN_A_RECOVERY
_PATIENCE_S = 600


def prove(folder, kills, seed, backend="shoal", hosts=2, ranks_on_each=3):
    """Asserts that all ranks end with the weights of one undisturbed process. Returns what happened."""
    chance, counts, size = random.Random(seed), collections.Counter(), hosts * ranks_on_each
    launchers, victims = Launchers(folder), set()

    def until(condition):
        def holds():
            assert all(each.process.poll() is None for each in started), "\n".join(each.err for each in started)
            time.sleep(0.05)
            return condition()

        return wait_until(holds, _PATIENCE_S)

    def newest():
        """The step of each rank, by its pid, once all train in a full world."""
        lines = (folder / "steps").read_text().split("\n")[-3 * size : -1] if (folder / "steps").exists() else []
        steps = {pid: step for pid, step, world in map(json.loads, lines) if world == size}
        return len(steps) == size and victims.isdisjoint(steps) and steps

    def doom(pid, moments):
        _write(folder / f"doom-{pid}", MOMENTS.index(chance.choice(moments)))
        until(lambda: not (folder / f"doom-{pid}").exists())

    with network(hosts) as net:
        try:
            flags = f"-n {ranks_on_each} --nnodes {hosts} --master-addr {net.addresses[0]} --min-ranks {size - 2}"
            variables = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
            started = [
                launchers.shoal(
                    *f"run {flags} --node-rank {host} -m {__name__} {backend}".split(),
                    under=net.command(host),
                    env=variables,
                )
                for host in range(hosts)
            ]
            kinds = ["in a recovery", "in a copy", "at a random moment"]
            while len(victims) < kills:
                goal = max(until(newest).values()) + chance.randrange(12)
                until(lambda: max((newest() or {0: 0}).values()) >= goal)  # noqa: B023
                first, second = chance.sample(sorted(until(newest)), 2)
                kinds.append(kind := kinds.pop(0))
                if kind == "in a copy":
                    doom(first, IN_A_COPY)
                    counts[kind] += 1
                else:
                    if kind == "in a recovery" and len(victims) + 1 < kills:
                        doom(second, IN_A_RECOVERY)
                        victims.add(second)
                        counts[kind] += 1
                    time.sleep(chance.uniform(0, 0.3))
                    os.kill(first, signal.SIGKILL)
                    counts["at a random moment"] += 1
                victims.add(first)
                until(lambda: not any(map(is_alive, victims)))
            _write(folder / "last", last := max(until(newest).values()) + 30)
            assert [each.process.wait(_PATIENCE_S) for each in started] == [0] * hosts, started[0].err
        finally:
            launchers.close()
    results = [result for each in started for result in each.values().values()]
    assert len(results) == size and all(np.array(result) == TRAINING.undisturbed(last) for result in results)
    from_disk = sum(each.err.count("from a checkpoint") for each in started)
    return {"kills": dict(counts), "steps": last, "returns to a checkpoint": from_disk}


def _write(path, number):
    path.with_suffix(".draft").write_text(str(number))
    path.with_suffix(".draft").rename(path)


def _train(backend):
    doom, last = Path(f"doom-{os.getpid()}"), Path("last")

    def at(step, moment):
        if moment == "start":
            with open("steps", "a") as log:
                log.write(json.dumps([os.getpid(), step, dist.get_world_size()]) + "\n")
            if doom.exists():
                die_in(*MOMENTS[int(doom.read_text())])
                doom.unlink()
            time.sleep(0.02)

    dist.init_process_group(backend)
    manager = Manager("checkpoints", keep_last=2)
    result = TRAINING.run(at, lambda: int(last.read_text()) if last.exists() else None, manager=manager, save_every=10)
    print(json.dumps(result.tolist()))


if __name__ == "__main__":
    _train(sys.argv[1])
