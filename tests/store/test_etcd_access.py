"""etcd:// with users and passwords, and with TLS."""

import ssl
import subprocess
import sys
import time
import traceback
from urllib.parse import quote

import pytest
import torch.distributed as dist

import shoal
from tests.store.etcd_cluster import EtcdCluster
from tests.support.programs import program, run_shoal
from tests.support.ranks import wait_until

PASSWORD = "hunter2 @/?#,:%41é"
ROOT = "--user=root:root"
BRIEF_TOKENS = ["--auth-token-ttl=1", "--bcrypt-cost=4"]


def turn_authentication_on(cluster, *flags):
    def etcdctl(line, *more):
        return cluster.etcdctl(*flags, *line.split(), *more)

    wait_until(lambda: "created" in etcdctl("user add root:root"), 90)
    etcdctl("user add trainer --new-user-password", PASSWORD)
    etcdctl("role add jobs")
    etcdctl("role grant-permission jobs --prefix readwrite /shoal/v1/job//")
    etcdctl("user grant-role trainer jobs")
    assert "Enabled" in etcdctl("auth enable")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with EtcdCluster(tmp_path_factory.mktemp("guarded"), 1, BRIEF_TOKENS) as cluster:
        turn_authentication_on(cluster)
        yield cluster


def url_of(cluster, password=PASSWORD, name="job"):
    return f"etcd://trainer:{quote(password, safe='')}@{cluster.address}/{name}"


@pytest.mark.parametrize("tokens", ["simple", "jwt,sign-method=HS256,priv-key=KEY,ttl=2s"], ids=["simple", "jwt"])
def test_a_user_stays_logged_in_through_expiry_a_change_of_roles_and_a_restart(tmp_path, tokens):
    def expire():
        def has_new_token():
            time.sleep(2.2)  # each use prolongs a simple token
            assert store.check(["alive"])
            return store._store._cluster.headers != first

        first = store._store._cluster.headers
        wait_until(has_new_token)

    def restart():
        cluster.kill(0)
        cluster.start(0)

    def change_roles():
        assert "updated" in cluster.etcdctl(ROOT, "role", "grant-permission", "jobs", "read", "other")

    (tmp_path / "key").write_text("for the tests")
    flags = [*BRIEF_TOKENS, f"--auth-token={tokens.replace('KEY', str(tmp_path / 'key'))}"]
    with EtcdCluster(tmp_path, 1, flags) as cluster:
        turn_authentication_on(cluster)
        with shoal.open_store(url_of(cluster) + "?ttl=60", 60) as store, store.watch("n", timeout=60) as watch:
            store.set("alive", "", ephemeral=True)
            for count, event in enumerate((expire, change_roles, restart), 1):
                event()
                assert store.add("n", 1) == count
                assert next(watch) == ("n", b"%d" % count)
            store.queue_push("queue", "item")
            assert (store.queue_pop("queue"), store.list_keys()) == (b"item", ["alive", "n"])
        assert cluster.etcdctl(ROOT, "get", "--prefix", "--keys-only", "/").split() == ["/shoal/v1/job//keys/n"]


def test_a_watch_that_reconnects_logs_in_again_by_itself(guarded):
    with shoal.open_store(url_of(guarded), 60) as store, store.watch("later", timeout=60) as watch:
        guarded.kill(0)
        guarded.start(0)
        wait_until(lambda: guarded.etcdctl(ROOT, "put", "/shoal/v1/job//keys/later", "yes"), 60)
        time.sleep(2.5)  # the token that the restart brought back expires
        assert next(watch) == ("later", b"yes")
        assert store.delete_key("later")


def test_the_password_may_come_from_the_environment_for_the_command_and_for_an_init_method(guarded, monkeypatch):
    monkeypatch.setenv("SHOAL_ETCD_PASSWORD", PASSWORD + "\n")
    url = f"etcd://trainer@{guarded.address}/job"
    for init_method in (url, url_of(guarded)):
        store, _, _ = next(dist.rendezvous(init_method, 0, 1))
        store.set("met", "")
        store.underlying_store.close()
    assert run_shoal("store", "ls", url, "job-", "--timeout=60").stdout.count("/met\n") == 2
    guarded.etcdctl(ROOT, "del", "--prefix", "/shoal/")


def test_a_password_does_no_harm_where_none_is_needed(etcd):
    with shoal.open_store(url_of(etcd)) as store:
        assert store.add("n", 1) == 1


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("etcd://HOST/job", "has authentication on. Name a user"),
        ("etcd://trainer@HOST/job", "set SHOAL_ETCD_PASSWORD"),
        ("etcd://trainer:hunter2@HOST/job", "has no user 'trainer' with this password"),
        ("etcd://trainer:hunter2@hunter2,x@HOST/job", "has no user 'trainer' with this password"),
        ("etcd://trainer:RIGHT@HOST/other", "denies this call to 'trainer'"),
        ("etcd://trainer:hunter2/hunter2@HOST/job", "write / as %2F"),
        ("etcd://trainer:hunter2?hunter2=hunter2@HOST/job", "write / as %2F"),
        ("etcd://trainer:hunter2@HOST:port/job", "needs a host and a port"),
        ("etcd://trainer:hunter2@HOST/job?ttl=0", "ttl must be a whole number"),
        ("etcd://HOST/job?user=trainer&password=hunter2", "has the option 'user'"),
        ("etcd://:hunter2@HOST/job", "needs a user"),
        ("shoal://trainer:hunter2@HOST", "needs a host and a port"),
    ],
)
def test_an_error_names_the_cause_and_never_the_password(guarded, url, complaint):
    url = url.replace("HOST", guarded.address).replace("RIGHT", quote(PASSWORD, safe=""))
    for attempt in (lambda: shoal.open_store(url, 60), lambda: next(dist.rendezvous(url, 0, 1))):
        with pytest.raises((ValueError, dist.DistNetworkError)) as caught:
            attempt()
        assert complaint in str(caught.value)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("start", ["https://me:", "me:", "etcd:/me:", "etcd://me:hunter2#"])
def test_nor_does_the_command_show_the_password_of_a_url_that_it_cannot_read(start):
    done = run_shoal("store", "ls", f"{start}hunter2@127.0.0.1:port")
    assert done.returncode == 1 and "***@127.0.0.1" in done.stderr and "hunter2" not in done.stderr


def certify(folder, name, *extensions, by=None, subject=None, days=1):
    """Makes NAME.pem and NAME.key, with just these extensions."""

    def openssl(line):
        subprocess.run([program("openssl"), *line.split()], cwd=folder, check=True, capture_output=True)

    (folder / "extensions").write_text("\n".join(extensions))
    key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
    openssl(f"req -new {key} -subj {subject or f'/O={name}'} -out request")
    signer = f"-CA {by}.pem -CAkey {by}.key -set_serial 2" if by else f"-signkey {name}.key"
    openssl(f"x509 -req -in request {signer} -days {days} -extfile extensions -out {name}.pem")


# What the error for a strict Python asks for.
AUTHORITY = ("basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign", "subjectKeyIdentifier=hash")
MEMBER = ("subjectAltName=IP:127.0.0.1", "authorityKeyIdentifier=keyid")


def with_tls(folder, name):
    flags = [f"--cert-file={folder}/{name}.pem", f"--key-file={folder}/{name}.key", "--bcrypt-cost=4"]
    (folder / name).mkdir()
    return EtcdCluster(folder / name, 1, [*flags, f"--trusted-ca-file={folder}/ca.pem", "--client-cert-auth"], "https")


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    certify(folder, "ca", *AUTHORITY)
    certify(folder, "stranger", *AUTHORITY)
    certify(folder, "member", *MEMBER, by="ca")
    certify(folder, "named", *MEMBER, by="ca", subject="/CN=trainer")
    certify(folder, "expired", *MEMBER, by="ca", days=0)
    lock = ["pkey", "-in", "member.key", "-aes128", "-passout", "pass:words", "-out", "locked.key"]
    subprocess.run([program("openssl"), *lock], cwd=folder, check=True)
    with with_tls(folder, "member") as cluster:
        files = {"cacert": "ca.pem", "cert": "member.pem", "key": "member.key"}
        turn_authentication_on(cluster, *(f"--{flag}={folder / name}" for flag, name in files.items()))
        yield cluster


@pytest.fixture
def strict(monkeypatch):
    """Judges certificates as Python does from 3.13 on."""
    usual = ssl.create_default_context

    def stricter(**options):
        context = usual(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    if sys.version_info < (3, 13):
        monkeypatch.setattr(ssl, "create_default_context", stricter)


OWN = "cert=member.pem&key=member.key"


def test_it_speaks_tls_with_a_client_certificate_and_a_password(secure, strict, monkeypatch):
    monkeypatch.chdir(secure.folder.parent)
    with shoal.open_store(f"{url_of(secure)}?cacert=ca.pem&{OWN}", 60) as store:
        watch = store.watch(timeout=60)
        for value in (b"first", bytes(100_000)):
            store.set("k", value)
            assert next(watch) == ("k", value)
    with pytest.raises(dist.DistNetworkError, match="has authentication on"):
        shoal.open_store(f"etcd://{secure.address}/job?cacert=ca.pem&{OWN}", 60)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (f"cacert=stranger.pem&{OWN}", "No authority in `cacert` signed its certificate"),
        ("cacert=ca.pem", "wants a client certificate"),
        ("cacert=ca.pem&cert=stranger.pem&key=stranger.key", "wants a client certificate"),
        ("cacert=ca.pem&cert=expired.pem&key=expired.key", "wants a client certificate"),
        ("cacert=ca.pem&cert=named.pem&key=named.key", "refuses a client certificate that has a common name"),
        ("cacert=missing.pem", "Cannot read etcd's `cacert` file missing.pem: No such file"),
        ("cacert=ca.key", "ca.key holds no certificate"),
        ("cacert=ca.pem&key=member.key", "needs a `cert` file"),
        ("cacert=ca.pem&cert=member.pem", "member.pem its private key"),
        ("cacert=ca.pem&cert=member.pem&key=ca.key", "The key in ca.key is not the key of the certificate"),
        ("cacert=ca.pem&cert=member.pem&key=locked.key", "locked.key has a passphrase"),
    ],
)
def test_a_file_that_does_not_do_is_explained_without_waiting(secure, monkeypatch, options, complaint):
    monkeypatch.chdir(secure.folder.parent)
    with pytest.raises((ValueError, dist.DistNetworkError), match=complaint) as caught:
        shoal.open_store(f"{url_of(secure)}?{options}", 30)
    assert not isinstance(caught.value, shoal.Timeout)


def test_tls_on_one_side_alone_and_a_name_that_the_certificate_lacks_are_explained(secure, guarded, monkeypatch):
    monkeypatch.chdir(secure.folder.parent)
    for url in (url_of(secure), f"{url_of(guarded)}?cacert=ca.pem"):
        with pytest.raises(dist.DistNetworkError, match=r"`\??cacert"):
            shoal.open_store(url, 0.1)
    with pytest.raises(dist.DistNetworkError, match=r"not valid for 'localhost'\. Use a name .* subjectAltName"):
        shoal.open_store(f"etcd://localhost:{secure.ports[0]}?cacert=ca.pem&{OWN}", 30)


@pytest.mark.parametrize(
    ("authority", "days", "complaint"),
    [
        (AUTHORITY[::2], 1, "does not include key usage extension. .* from 3.13 on"),
        (("basicConstraints=CA:TRUE", *AUTHORITY[1:]), 1, "not marked critical. .* from 3.13 on"),
        (AUTHORITY, 0, "has expired. Check this host's clock"),
    ],
)
def test_a_fault_in_etcds_own_certificates_is_named(tmp_path, strict, authority, days, complaint):
    certify(tmp_path, "ca", *authority)
    certify(tmp_path, "member", *MEMBER, by="ca", days=days)
    with with_tls(tmp_path, "member") as cluster, pytest.raises(dist.DistNetworkError, match=complaint):
        shoal.open_store(f"etcd://{cluster.address}?cacert={tmp_path}/ca.pem", 60)
