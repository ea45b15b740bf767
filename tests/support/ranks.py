"""Runs a function in several real processes.

Ranks fork from a server that has imported torch once, so a fresh job costs milliseconds.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle

from shoal._bench.hosts import enter

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])
_PORTS = itertools.cycle(random.SystemRandom().sample(range(12_000, 29_000), 5000))  # below the ephemeral range


@dataclass
class Outcome:
    """How one rank ended. One that was killed has neither a value nor an error."""

    returned: bool = False
    value: object = None
    error: BaseException | None = None
    traceback: str = ""


class Job:
    """`size` processes that each run `function(rank)`. Leaving the block kills those that still live.

    With a `backend`, each joins a default process group first, whose timeout is `group_timeout` seconds.
    `hosts` gives a network namespace for each rank. `env` is a dict, or a function from rank to dict.
    """

    def __init__(self, size, function, *, backend=None, group_timeout=60, env=None, hosts=None):
        self._folder = tempfile.TemporaryDirectory(prefix="shoal-test-")
        self.processes = []
        self._pipes = []
        self._outcomes = {}
        payload = cloudpickle.dumps(function)
        group = backend and (backend, f"file://{self._folder.name}/store", group_timeout)
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe(duplex=False)
            variables = {**os.environ, **(env(rank) if callable(env) else env or {})}
            arguments = (theirs, payload, rank, size, group, variables, hosts and hosts[rank])
            process = _CONTEXT.Process(target=_main, args=arguments)
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()

    def signal(self, rank, number=signal.SIGKILL):
        os.kill(self.processes[rank].pid, number)

    def outcomes(self, ranks=None, timeout=90):
        """Waits for these ranks (all by default) to return, raise or die."""
        ranks = list(range(len(self.processes)) if ranks is None else ranks)
        deadline = time.monotonic() + timeout
        while waiting := {self._pipes[rank]: rank for rank in ranks if rank not in self._outcomes}:
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            if not ready:
                failed = "".join(f"\nrank {r}: {o.traceback}" for r, o in self._outcomes.items() if o.error)
                raise AssertionError(f"ranks {sorted(waiting.values())} still run after {timeout} s{failed}")
            for pipe in ready:
                try:
                    self._outcomes[waiting[pipe]] = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    self._outcomes[waiting[pipe]] = Outcome()
        return [self._outcomes[rank] for rank in ranks]

    def results(self, ranks=None, timeout=90):
        """The values of these ranks, which must return and then exit cleanly."""
        ranks = list(range(len(self.processes)) if ranks is None else ranks)
        outcomes = self.outcomes(ranks, timeout)
        failures = [
            f"rank {rank}: {outcome.traceback or 'died'}"
            for rank, outcome in zip(ranks, outcomes, strict=True)
            if not outcome.returned
        ]
        assert not failures, "\n".join(failures)
        for rank in ranks:
            self.processes[rank].join(30)
            assert self.processes[rank].exitcode == 0, f"rank {rank} exit code {self.processes[rank].exitcode}"
        return [outcome.value for outcome in outcomes]


def run_ranks(size, function, *, timeout=90, **options):
    """The value of `function(rank)` on each rank of a fresh Job."""
    with Job(size, function, **options) as job:
        return job.results(timeout=timeout)


def free_port():
    """One that is free on every address, and that the kernel will not give to some outgoing connection meanwhile."""
    both = socket.has_dualstack_ipv6()
    for port in itertools.islice(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.socket(socket.AF_INET6 if both else socket.AF_INET) as probe:
            if both:
                probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            probe.bind(("", port))
            return port
    raise OSError("no port is free")


def launched(size):
    """A Job's `env` that tells each rank what a launcher would, for `env://`."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    return lambda rank: {**job, "RANK": str(rank)}


def wait_until(condition, timeout=30):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.01)
    return value


def _main(pipe, payload, rank, size, group, variables, host):
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None  # so that it follows TMPDIR
    os.register_at_fork(after_in_child=pipe.close)  # or a rank's child would hide the rank's death
    try:
        if host:
            enter(host)
        if group:
            import torch.distributed as dist

            backend, url, seconds = group
            timeout = timedelta(seconds=seconds)
            dist.init_process_group(backend, init_method=url, rank=rank, world_size=size, timeout=timeout)
        pipe.send_bytes(cloudpickle.dumps(Outcome(True, cloudpickle.loads(payload)(rank))))
    except BaseException as error:
        report = Outcome(error=RuntimeError(repr(error)), traceback=traceback.format_exc())
        with contextlib.suppress(Exception):
            report.error = cloudpickle.loads(cloudpickle.dumps(error))
        pipe.send_bytes(cloudpickle.dumps(report))
        raise SystemExit(1) from error
