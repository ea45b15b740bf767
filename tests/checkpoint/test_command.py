"""`shoal ckpt`."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import tqdm

from shoal import _cli, checkpoint
from tests.checkpoint.support import (
    MANIFEST,
    assert_same,
    contents,
    files,
    flip,
    gathered,
    shards,
    train,
    trainer,
)
from tests.support.ranks import run_ranks


@pytest.fixture
def ckpt(capsys):
    def run(*words):
        code = _cli.main(["ckpt", *map(str, words)])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One sharded state, in shoal's format and in DCP's."""
    root = tmp_path_factory.mktemp("saved")

    def rank_main(rank):
        state = train(trainer(0, "fsdp"))
        checkpoint.save(state, checkpoint_id=root / "ours")
        dcp.save(state, checkpoint_id=root / "dcp")
        return gathered(state)

    return root, run_ranks(2, rank_main, backend="gloo")[0]


def test_ls_shows_the_state_and_metric_of_each_step(tmp_path, ckpt):
    for step in range(4):
        checkpoint.Manager(tmp_path).save(step, {"w": torch.ones(512)}, metric=0.0)
    shards(tmp_path / "step-00000001")[0].unlink()
    flip(tmp_path / "step-00000002" / MANIFEST)
    (tmp_path / "step-00000003" / MANIFEST).unlink()
    (tmp_path / "logs").mkdir()
    code, output = ckpt("ls", tmp_path)
    rows = [line.split() for line in output.splitlines()[1:]]
    assert code == 0 and [row[1] for row in rows] == ["whole", "damaged", "damaged", "unfinished"]
    assert rows[0][3:] == ["1", "1", "2.1", "KiB", "0"]
    assert ckpt("ls", tmp_path / "logs")[0] == 1
    assert "name a step" in ckpt("show", tmp_path)[1]


@pytest.mark.parametrize("kind", ["ours", "dcp"])
def test_show_lists_each_key(saved, ckpt, kind):
    code, output = ckpt("show", saved[0] / kind)
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in output.splitlines()}
    assert code == 0 and rows["model.up.weight"] == "float32[8, 6] 192 B 2"
    assert rows["optim.param_groups.0.lr"] == ("= 0.01" if kind == "ours" else "a plain value")


def test_a_key_cannot_drive_the_terminal(tmp_path, ckpt):
    checkpoint.save({"\x1b[2J": "\x1b[2J"}, checkpoint_id=tmp_path)
    assert "\x1b" not in ckpt("show", tmp_path)[1]
    assert "\x1b" not in ckpt("export", tmp_path, tmp_path / "out", "--only", "absent")[1]


def test_verify_lists_all_damage(saved, tmp_path, ckpt):
    assert ckpt("verify", saved[0]) == (0, f"{saved[0]}/dcp: ok\n{saved[0]}/ours: ok\n")
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    first, second = shards(tmp_path / "ours")
    flip(first)
    second.unlink()
    (tmp_path / "dcp" / "__1_0.distcp").write_bytes(b"")
    code, output = ckpt("verify", tmp_path)
    assert code == 1 and f"{first} fails its checksum" in output and "__1_0.distcp is cut short" in output
    assert f"{second} is missing, so key 'model.up.weight' cannot be read" in output


def test_diff_ignores_sharding_and_format_and_lists_what_differs(saved, tmp_path, ckpt):
    root, state = saved[0], gathered(saved[1])
    checkpoint.save(state, checkpoint_id=tmp_path)
    assert ckpt("diff", root / "ours", tmp_path)[0] == ckpt("diff", root / "dcp", tmp_path)[0] == 0
    state["model"]["up.bias"][:2] += 0.5
    state["model"]["gain"] = torch.ones(2)
    state["optim"]["param_groups"][0]["lr"] = 1
    state["new"] = state["model"].pop("down.bias")
    checkpoint.save(state, checkpoint_id=tmp_path)
    code, output = ckpt("diff", root / "ours", tmp_path)
    assert code == 1 and output.splitlines() == [
        "model.gain: float32[1] against float32[2]",
        "model.up.bias: 2 of 8 elements differ, by up to 0.5",
        f"model.down.bias: only in {root / 'ours'}",
        "optim.param_groups.0.lr: 0.01 against 1",
        f"new: only in {tmp_path}",
    ]


def test_diff_counts_differences_in_a_dtype_that_has_no_arithmetic(tmp_path, ckpt):
    for name, content in (("a", [0, 0]), ("b", [0, 1])):
        packed = torch.tensor(content, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        checkpoint.save({"w": packed}, checkpoint_id=tmp_path / name)
    assert ckpt("diff", tmp_path / "a", tmp_path / "b") == (1, "w: 1 of 2 elements differ\n")


@pytest.mark.parametrize("kind", ["ours", "dcp"])
def test_export_makes_one_file_that_safetensors_reads(saved, tmp_path, ckpt, kind):
    source, file = saved[0] / kind, tmp_path / "model.safetensors"
    assert ckpt("export", source, file, "--only", "model")[0] == 0
    assert_same(safetensors.torch.load_file(file), saved[1]["model"])
    assert "--force" in ckpt("export", source, file)[1]
    assert "has no key 'modle'" in ckpt("export", source, file, "--force", "--only", "modle")[1]
    assert ckpt("export", source, file, "--force")[0] == 0
    with safetensors.safe_open(file, "pt") as exported:
        assert torch.equal(exported.get_tensor("optim.state.1.exp_avg"), saved[1]["optim"]["state"][1]["exp_avg"])
        assert json.loads(exported.metadata()["value:optim.param_groups.0.lr"]) == 0.01


def test_export_streams_a_large_tensor_with_progress_and_leaves_no_file_after_damage(tmp_path, ckpt, monkeypatch):
    monkeypatch.setattr("shoal._cli.ckpt.tqdm", lambda **options: tqdm.tqdm(**options | {"delay": 0, "mininterval": 0}))
    state = {"w": torch.rand(3, 3 << 20)}
    checkpoint.save(state, checkpoint_id=tmp_path / "ckpt")
    assert "24.0M/36.0M" in ckpt("export", tmp_path / "ckpt", tmp_path / "out" / "good")[1]
    assert_same(safetensors.torch.load_file(tmp_path / "out" / "good"), state)
    flip(shards(tmp_path / "ckpt")[0])
    assert ckpt("export", tmp_path / "ckpt", tmp_path / "out" / "bad")[0] == 1
    assert files(tmp_path / "out") == ["good"]


def test_import_converts_dcp(saved, tmp_path, ckpt):
    assert ckpt("import", saved[0] / "dcp", tmp_path)[0] == 0
    assert (tmp_path / MANIFEST).exists()
    assert_same(contents(tmp_path), saved[1])
    assert "--force" in ckpt("import", saved[0] / "dcp", tmp_path)[1]
    assert "format already" in ckpt("import", saved[0] / "ours", tmp_path / "again")[1]


def test_ls_show_and_verify_do_not_import_torch(saved):
    script = (
        "import sys; from shoal._cli import main\n"
        "assert not any(main(['ckpt', action, sys.argv[1]]) for action in ('ls', 'show', 'verify'))\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, saved[0] / "ours"], check=True, capture_output=True)


def test_ls_shows_the_other_folders_beside_one_that_it_may_not_read():
    def run(rank):
        with tempfile.TemporaryDirectory(dir="/tmp") as root, contextlib.redirect_stdout(io.StringIO()) as printed:
            checkpoint.save({"a": 1}, checkpoint_id=f"{root}/step")
            _cli.main(["ckpt", "ls", root])  # imports what it needs, while it may
            os.chmod(root, 0o755)
            os.mkdir(f"{root}/lost+found", 0)
            os.seteuid(os.getuid() or 65534)
            code = _cli.main(["ckpt", "ls", root])
            os.seteuid(os.getuid())
        return code, [line.split()[1] for line in printed.getvalue().splitlines()[-2:]]

    assert run_ranks(1, run) == [(0, ["unreadable", "whole"])]
