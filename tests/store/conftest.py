import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import shoal
from shoal._store.server import Server
from tests.store.etcd_cluster import EtcdCluster

KINDS = ["shoal", "file", "memory", "etcd"]


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SHOAL_", "SLURM_", "OMPI_COMM", "PMI_", "MASTER_")) or name in (
            "RANK",
            "WORLD_SIZE",
        ):
            monkeypatch.delenv(name)


@pytest.fixture(scope="package")
def etcd(tmp_path_factory):
    with EtcdCluster(tmp_path_factory.mktemp("etcd")) as cluster:
        cluster.leader()
        yield cluster


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def url(kind, request, tmp_path):
    """Of an empty store."""
    match kind:
        case "shoal":
            return f"shoal://127.0.0.1:{request.getfixturevalue('server').port}"
        case "file":
            return f"file://{tmp_path}/store"
        case "memory":
            return f"memory://{secrets.token_hex(4)}"
        case "etcd":
            return f"etcd://{request.getfixturevalue('etcd').address}/{secrets.token_hex(4)}?ttl=2"


@pytest.fixture
def connect(url):
    """Opens a new client of the test's store."""
    opened = []

    def new_client():
        opened.append(shoal.open_store(url, timedelta(seconds=30)))
        return opened[-1]

    yield new_client
    for client in opened:
        client.close()


@pytest.fixture
def store(connect):
    return connect()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as executor:
        yield executor
