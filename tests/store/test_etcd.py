"""What is particular to etcd://. Its leader's death is in test_linearizability.py."""

import subprocess

import pytest
import torch.distributed as dist

import shoal
from tests.store.etcd_cluster import EtcdCluster
from tests.support.programs import program
from tests.support.ranks import free_port


def test_keys_lie_in_version_1_of_the_layout_and_outlive_their_clients(etcd):
    with shoal.open_store(f"etcd://{etcd.address}/layout") as store:
        store.set("written", "by shoal")
    assert etcd.etcdctl("get", "--prefix", "/shoal/v1/layout/") == "/shoal/v1/layout//keys/written\nby shoal\n"
    etcd.etcdctl("put", "/shoal/v1/layout//keys/read", "from etcdctl")
    with shoal.open_store(f"etcd://{etcd.address}/layout") as store:
        assert store.multi_get(["written", "read"]) == [b"by shoal", b"from etcdctl"]


def test_stores_with_different_names_share_no_keys(etcd):
    for name in ("a/keys", "a", "ab"):
        with shoal.open_store(f"etcd://{etcd.address}/{name}") as store:
            store.set(name, "")
            assert store.list_keys() == [name]


def test_a_dead_member_is_passed_over_and_a_dead_cluster_is_a_timeout_that_names_each(etcd):
    dead = f"127.0.0.1:{free_port()}"
    with shoal.open_store(f"etcd://{dead},{etcd.address}/dead") as store:
        assert (store.add("n", 1), store.host, store.port) == (1, "127.0.0.1", etcd.ports[0])
    with pytest.raises(dist.DistNetworkError, match=f"{dead}: Connection refused"):
        shoal.open_store(f"etcd://{dead}", 0.1)


def test_more_than_fits_in_one_of_etcds_messages_arrives_whole(etcd):
    keys, values = list("abcde"), [bytes([index]) * (1 << 20) for index in range(5)]
    with shoal.open_store(f"etcd://{etcd.address}/large") as store:
        behind = store.watch(timeout=20)
        store.multi_set(keys, values)
        assert store.multi_get(keys) == values
        for watch in (behind, store.watch(timeout=20)):
            assert [next(watch) for _ in keys] == list(zip(keys, values, strict=True))


def test_it_speaks_tls_with_a_client_certificate(tmp_path):
    def certificate(name):
        files = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        options = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", f"/O={name}"]
        options += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
        subprocess.run([program("openssl"), "req", "-x509", *options], check=True, capture_output=True)
        return files

    (cert, key), (other, _) = certificate("ours"), certificate("other")
    flags = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth"]
    with EtcdCluster(tmp_path, 1, flags, "https") as cluster:
        with shoal.open_store(f"etcd://{cluster.address}?cacert={cert}&cert={cert}&key={key}", 30) as store:
            watch = store.watch(timeout=20)
            for value in (b"first", bytes(100_000)):
                store.set("k", value)
                assert next(watch) == ("k", value)
        with pytest.raises(dist.DistNetworkError, match="Cannot trust etcd"):
            shoal.open_store(f"etcd://{cluster.address}?cacert={other}", 5)
