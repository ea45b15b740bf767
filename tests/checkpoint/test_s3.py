"""Checkpoints in a real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch

import shoal
from shoal import _cli, checkpoint
from tests.checkpoint.support import assert_same, contents, error_of, gathered, train, trainer
from tests.support.programs import program
from tests.support.ranks import free_port, run_ranks, wait_until

KEY, SECRET = "test-key", "test-secret"


class Server:
    def __init__(self, folder):
        self._folder = folder
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = set()
        while len(ports) < len(names):
            ports.add(free_port())
        self._ports = dict(zip(names, ports, strict=True))
        identity = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.options = {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": f"http://127.0.0.1:{self._ports['s3.port']}",
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
        }
        self.system = fsspec.filesystem("s3", **self.options, skip_instance_cache=True, use_listings_cache=False)
        self.system.retries = 1

    def start(self):
        command = [
            program("weed"),
            "server",
            "-s3",
            "-dir=.",
            "-s3.config=s3.json",
            "-master.telemetry=false",
        ]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.max=100"]
        command += [
            "-master.volumeSizeLimitMB=256",
            "-master.electionTimeout=200ms",
            "-master.heartbeatInterval=50ms",
        ]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        environment = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with open(self._folder / "log", "ab") as log:
            self.process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        self._wait_for(lambda: self.system.call_s3("list_buckets"))

    def create_bucket(self):
        self.system.mkdir("bucket")
        self._wait_for(lambda: self.system.pipe_file("bucket/probe", b"x"))
        self._wait_for(lambda: self.system.pipe_file("bucket/probe", b"x"))  # for 15 s it takes only one write

    def wait_until_readable(self):
        self._wait_for(lambda: self.system.cat_file("bucket/probe"))

    def _wait_for(self, request):
        def succeeds():
            assert self.process.poll() is None, (self._folder / "log").read_text()[-3000:]
            with contextlib.suppress(Exception):
                request()
                return True

        wait_until(succeeds, timeout=60)

    def kill(self):
        self.process.kill()
        self.process.wait()
        for name, port in self._ports.items():  # it puts these outside its folder, whatever it is told
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        running = Server(tmp_path_factory.mktemp("s3"))
        try:
            running.start()
            running.create_bucket()
            yield running
        finally:
            if hasattr(running, "process"):
                running.kill()


def test_a_manager_saves_prunes_reshards_and_falls_back_in_s3(server):
    options = server.options

    def rank_main(rank):
        manager = checkpoint.Manager("s3://bucket/run", keep_last=2, storage_options=options)
        state, history = trainer(0, "fsdp"), []
        assert manager.restore(state) is None
        for step in range(3):
            (manager.async_save if step == 2 else manager.save)(step, train(state))  # exit waits for the last
            history.append(gathered(state))
        return history

    history = run_ranks(2, rank_main, backend="gloo")[0]
    assert [name.split("/")[2] for name in server.system.find("bucket/run")] == 3 * ["step-00000001"] + 3 * [
        "step-00000002"
    ]
    manager, state = checkpoint.Manager("s3://bucket/run", storage_options=options), trainer(1)
    assert manager.restore(state) == 2
    assert_same(gathered(state), history[2])
    server.system.rm_file(server.system.find("bucket/run/step-00000002")[0])
    assert manager.restore(state) == 1
    assert_same(gathered(state), history[1])


def test_wrong_credentials_are_not_taken_for_a_first_run(server):
    with pytest.raises(PermissionError):
        checkpoint.Manager("s3://bucket/run", storage_options=server.options | {"secret": "wrong"}).restore({})


def test_a_hugging_face_folder_is_written_replaced_and_loaded_in_s3(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", server.options)
    for size, count in (("1KB", 2), ("1GB", 1)):
        state = {"a": torch.rand(300), "b": torch.rand(5, 1 << 20)}
        checkpoint.save(state, checkpoint_id="s3://bucket/trained")
        words = ["--format", "hf", "--max-shard-size", size, "--force"]
        assert _cli.main(["ckpt", "export", "s3://bucket/trained", "s3://bucket/hf", *words]) == 0
        assert len(server.system.find("bucket/hf")) == count + 1
        assert_same(contents("s3://bucket/hf"), state)
    assert _cli.main(["ckpt", "export", "s3://bucket/hf", "s3://bucket/one.safetensors"]) == 0
    assert_same(contents("s3://bucket/one.safetensors"), state)
    assert _cli.main(["ckpt", "verify", "s3://bucket/hf"]) == 0


def test_losing_the_server_in_mid_save_fails_on_all_ranks_and_keeps_the_old_checkpoint(server):
    """This comes last, as the restarted server may fail writes for a while."""
    url, options, pid = "s3://bucket/lost", server.options, server.process.pid
    old = {"w0": torch.rand(5 << 20), "w1": torch.rand(9)}  # large enough for an upload in parts
    checkpoint.save(old, checkpoint_id=url, storage_options=options)

    def kill_server_after_first_part(frame, event, _):
        if event == "return" and frame.f_code.co_name == "_upload_chunk":
            sys.setprofile(None)
            os.kill(pid, signal.SIGKILL)

    def rank_main(rank):
        fsspec.get_filesystem_class("s3").retries = 1
        state = {f"w{rank}": torch.zeros(9 << 20 if rank else 9)}
        if rank == 1:
            sys.setprofile(kill_server_after_first_part)
        lost = error_of(checkpoint.save, state, checkpoint_id=url, storage_options=options)
        return lost, error_of(checkpoint.Manager(url, storage_options=options).restore, state)

    for lost, unreachable in run_ranks(2, rank_main, backend="gloo"):
        assert isinstance(lost, shoal.Error) and "rank" in str(lost) and "bucket/lost" in str(lost)
        assert isinstance(unreachable, shoal.Error) and not isinstance(unreachable, shoal.CorruptCheckpoint)
    assert server.process.wait(10) == -signal.SIGKILL
    server.start()
    server.wait_until_readable()
    assert_same(contents(url, storage_options=options), old)
