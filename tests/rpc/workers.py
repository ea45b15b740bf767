"""Starts RPC workers named w0, w1 and so on, and offers them small things to call."""

import contextlib
import tempfile
import threading
import weakref

from shoal import rpc
from tests.support.ranks import Job

events = {}
living = weakref.WeakSet()


@contextlib.contextmanager
def meeting_point():
    with tempfile.TemporaryDirectory(prefix="shoal-rpc-") as folder:
        yield f"file://{folder}/store"


def start(rank, size, url, **options):
    options = rpc.TensorPipeRpcBackendOptions(init_method=url, **options)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=options)


def run_workers(size, function, *, survivors=None, env=None, hosts=None, patience_s=60, **options):
    """The value of `function(rank)` on each survivor (all by default), between init_rpc and shutdown."""
    with meeting_point() as url:

        def main(rank):
            start(rank, size, url, **options)
            try:
                return function(rank)
            finally:
                rpc.shutdown(timeout=patience_s)

        with Job(size, main, env=env, hosts=hosts) as job:
            return job.results(survivors, patience_s + 30)


def on_first(size, function, **options):
    """The value of `function()` on w0, while the others serve."""
    return run_workers(size, lambda rank: None if rank else function(), **options)[0]


class Thing:
    """Counted in `living` until it is freed."""

    def __init__(self, value=None):
        self.value = value
        living.add(self)

    def get(self):
        return self.value

    def add(self, amount, times=1):
        self.value += amount * times
        return self.value


def count_living():
    return len(living)


def echo(value):
    return value


def fail(error):
    raise error


def event(name):
    return events.setdefault(name, threading.Event())


def wait_for(name, value=None):
    assert event(name).wait(60)
    return value


def signal(name):
    event(name).set()
