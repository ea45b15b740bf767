"""Ranks that stay in one shoal group and run function after function, so that a sweep pays for one start."""

import contextlib
import tempfile
import traceback
from multiprocessing.connection import Client, Listener, wait

import cloudpickle

from tests.support.ranks import Job


class Pool:
    """It starts on first use, and again after a failure. The options are those of a Job."""

    def __init__(self, size, backend="shoal", **options):
        self.size = size
        self._options = {"backend": backend, **options}
        self._running = contextlib.ExitStack()
        self._pipes = []

    def run(self, function, timeout=90):
        """The value of `function(rank)` on each rank."""
        if not self._pipes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps(function))
            values = {}
            while waiting := [pipe for pipe in self._pipes if pipe not in values]:
                ready = wait(waiting, timeout)
                assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} still run"
                failure, values[ready[0]] = cloudpickle.loads(ready[0].recv_bytes())
                assert not failure, f"rank {self._pipes.index(ready[0])}: {failure}"
            return [values[pipe] for pipe in self._pipes]
        except BaseException:
            self.close()
            raise

    def close(self):
        self._pipes = []
        self._running.close()

    def _start(self):
        folder = self._running.enter_context(tempfile.TemporaryDirectory())
        listeners = [self._running.enter_context(Listener(f"{folder}/{rank}")) for rank in range(self.size)]
        self._running.enter_context(Job(self.size, lambda rank: _serve(folder, rank), **self._options))
        self._pipes = [self._running.enter_context(listener.accept()) for listener in listeners]


def _serve(folder, rank):
    with Client(f"{folder}/{rank}") as pipe:
        while True:
            function = pipe.recv_bytes()
            try:
                answer = None, cloudpickle.loads(function)(rank)
            except BaseException:
                answer = traceback.format_exc(), None
            pipe.send_bytes(cloudpickle.dumps(answer))
