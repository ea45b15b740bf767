"""Watched jobs on gloo, and on NCCL where there is a GPU."""

import ctypes
import resource
import time
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from shoal._watch import watcher
from tests.faults.trials import Trial, mark, marked
from tests.support.devices import sharing_one_gpu
from tests.support.ranks import wait_until


class Setup(NamedTuple):
    backend: str
    device: str
    size: int

    @property
    def odd(self):
        """The rank that tests put at fault."""
        return self.size - 1

    @property
    def others(self):
        return list(range(self.odd))

    def ones(self, count=4, dtype=torch.float32):
        return torch.ones(count, dtype=dtype, device=self.device)


GLOO = Setup("gloo", "cpu", 3)
NCCL = Setup("nccl", "cuda", 2)
on_each_backend = pytest.mark.parametrize(
    "on", [pytest.param(GLOO, id="gloo"), pytest.param(NCCL, id="nccl", marks=pytest.mark.gpu)]
)


class Watched(Trial):
    """`function(rank)` runs once all ranks are being watched, unless the job is `hasty`."""

    def __init__(self, on, function, mode="warn", *, links="shared", env=None, hasty=False, **options):
        def variables(rank):
            own = sharing_one_gpu(rank) if on.backend == "nccl" else {}
            interface = "eth0" if links == "hosts" else "lo"
            return {"SHOAL_WATCH": mode, "GLOO_SOCKET_IFNAME": interface, **own, **(env or {})}

        def main(rank):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if not hasty:
                await_watching()
                if on.backend == "nccl":
                    dist.all_reduce(on.ones())  # the first call connects, which takes seconds
                    torch.cuda.synchronize()
                mark(f"watched-{rank}")
                for other in range(on.size):
                    marked(f"watched-{other}")
            return function(rank)

        super().__init__(main, links, on.size, env=variables, backend=on.backend, **options)

    def said(self):
        """All messages but the trace's path."""
        return [text for text in self.warnings() if "last operations are in" not in text]

    def message(self, timeout=30):
        """Waits for the first message, and checks that no other follows at once."""
        wait_until(self.said, timeout)
        self.said_at = time.monotonic()
        time.sleep(1.5)
        (text,) = self.said()
        return text


def await_watching():
    wait_until(watcher.is_watching)


def finish(tensor):
    """Blocks until the collectives on this tensor have ended, which on a GPU their calls do not."""
    return tensor.sum().item()


def stay():
    time.sleep(600)


def crash():
    ctypes.string_at(0)
