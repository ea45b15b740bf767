import contextlib

import pytest
import torch

from tests.backend.pool import Pool
from tests.support.hosts import network

collect_ignore = [] if torch.__version__ >= "2.14" else ["test_shared_groups.py"]

# The host of each rank. On uneven hosts, neighbouring ranks are not even on the same one.
HOSTS = {"2 hosts x 2": [0, 0, 1, 1], "uneven hosts": [0, 1, 0, 2, 1, 0]}
LAYOUTS = ["1 local", "2 local", "3 local", "5 local", "2 tcp", "3 tcp", *HOSTS]


@pytest.fixture(scope="package")
def pool_of():
    """Gives the pool for a layout, such as "2 local"."""
    pools = {}

    def find(layout):
        if layout not in pools:
            if layout in HOSTS:
                net = running.enter_context(network(max(HOSTS[layout]) + 1))
                hosts = [net.names[host] for host in HOSTS[layout]]
                pools[layout] = Pool(len(hosts), hosts=hosts, env={"SHOAL_SECRET": "of the tests"})
            else:
                size, kind = layout.split()
                pools[layout] = Pool(int(size), env={"SHOAL_TRANSPORT": "tcp" if kind == "tcp" else "auto"})
            running.callback(pools[layout].close)
        return pools[layout]

    with contextlib.ExitStack() as running:
        yield find


@pytest.fixture(scope="package", params=LAYOUTS)
def every_layout(request, pool_of):
    return pool_of(request.param)


@pytest.fixture(scope="package", params=["3 local", "3 tcp", "2 hosts x 2"])
def every_link(request, pool_of):
    return pool_of(request.param)


@pytest.fixture(scope="package", params=["2 local", "2 tcp"])
def every_pair(request, pool_of):
    return pool_of(request.param)


@pytest.fixture(scope="package")
def pair(pool_of):
    return pool_of("2 local")


@pytest.fixture(scope="package")
def trio(pool_of):
    return pool_of("3 local")
