"""Checkpoints that DCP wrote, and shoal's format under DCP."""

import fractions
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shoal
from shoal import checkpoint
from tests.checkpoint.support import (
    assert_same,
    both_backends,
    contents,
    flip,
    gathered,
    train,
    trainer,
)
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")


def by_name(state):
    return dict(zip(state, get_state_dict(state["model"], state["optim"]), strict=True))


@pytest.mark.parametrize(("layout", "form"), [("fsdp", by_name), ("ddp", dict)])
def test_load_reads_what_dcp_wrote_into_a_fresh_optimizer_on_other_ranks(tmp_path, layout, form):
    def save(rank):
        state = train(trainer(0, layout), 2)
        dcp.save(form(state), checkpoint_id=tmp_path)
        return gathered(state)

    def load(layout):
        state = trainer(1, layout)
        checkpoint.load(state, checkpoint_id=tmp_path)
        return gathered(state)

    saved = run_ranks(3, save, backend="gloo")[0]
    assert_same(load("plain"), saved)
    assert_same(run_ranks(2, lambda rank: load("fsdp"), backend="gloo")[0], saved)


def test_keys_that_dcp_turned_into_text_get_their_types_back(tmp_path):
    def make(seed):
        state = trainer(seed)
        return state | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optim"], [30])}

    saved, loaded = train(make(0)), make(1)
    dcp.save(saved | {"pair": (torch.ones(1), 2)}, checkpoint_id=tmp_path)
    state = loaded | {"optim": loaded["optim"].state_dict(), "pair": (torch.zeros(1), 0)}
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert_same(gathered(state), gathered(saved) | {"pair": (torch.ones(1), 2)})


@both_backends
def test_writer_and_reader_plug_into_dcp(tmp_path, backend):
    def save(rank):
        state, writer = train(trainer(0, "fsdp")), checkpoint.Writer(tmp_path)
        dcp.save(by_name(state), storage_writer=writer)
        dcp.async_save(by_name(train(state)), storage_writer=writer).result()
        return gathered(state)

    def load(rank):
        state = trainer(1, "tp")
        named = by_name(state)
        dcp.load(named, storage_reader=checkpoint.Reader(tmp_path))
        set_state_dict(*state.values(), model_state_dict=named["model"], optim_state_dict=named["optim"])
        return gathered(state)

    saved = run_ranks(3, save, backend=backend)[0]
    assert len(os.listdir(tmp_path)) == 4
    assert_same(run_ranks(2, load, backend=backend)[0], saved)
    direct = trainer(1)
    checkpoint.load(direct, checkpoint_id=tmp_path)
    assert_same(gathered(direct), saved)


def test_reader_serves_what_save_wrote_and_checks_it(tmp_path):
    saved = gathered(train(trainer(0))) | {"pair": (torch.ones(1), 2)}
    checkpoint.save(saved, storage_writer=checkpoint.Writer(tmp_path))
    state = {"model": trainer(1)["model"], "pair": None, "optim": {"param_groups": [{"lr": 0}]}}
    dcp.load(state, storage_reader=checkpoint.Reader(), checkpoint_id=tmp_path)
    assert_same(gathered(state), saved | {"optim": {"param_groups": [{"lr": 0.01}]}})
    flip(next(tmp_path.glob("*.safetensors")))
    with pytest.raises(dcp.CheckpointException, match="fails its checksum"):
        dcp.load(state, storage_reader=checkpoint.Reader(tmp_path))


def test_writer_never_reuses_a_cached_plans_file_name(tmp_path):
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def rank_main(rank):  # in a process of its own, since DCP's cache is global
        dcp.save({"w": torch.ones(1)}, storage_writer=checkpoint.Writer(tmp_path), planner=planner)
        with pytest.raises(dcp.CheckpointException, match="enable_plan_caching"):
            dcp.save({"w": torch.zeros(1)}, storage_writer=checkpoint.Writer(tmp_path), planner=planner)

    run_ranks(1, rank_main)
    assert contents(tmp_path)["w"] == 1


def test_whichever_of_the_two_saved_to_a_folder_last_is_loaded(tmp_path):
    for number, save in enumerate([dcp.save, checkpoint.save, dcp.save, checkpoint.save]):
        save({"n": number}, checkpoint_id=tmp_path)
        assert contents(tmp_path) == {"n": number}


def test_damage_to_dcps_files_is_corrupt_with_the_file_and_key(tmp_path):
    data = tmp_path / "__0_0.distcp"
    for damage in (lambda path: flip(path, 20_000), lambda path: os.truncate(path, 20_000), os.remove):
        dcp.save({"w": torch.ones(10_000)}, checkpoint_id=tmp_path)
        damage(data)
        with pytest.raises(shoal.CorruptCheckpoint, match=r"__0_0.distcp .* key 'w'"):
            contents(tmp_path)
    os.truncate(tmp_path / ".metadata", 100)
    with pytest.raises(shoal.CorruptCheckpoint, match=".metadata is damaged"):
        contents(tmp_path)


def test_dcps_pickles_run_no_code_unless_allowed(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dcp.save({"ratio": fractions.Fraction(1, 3)}, checkpoint_id=tmp_path)
    with pytest.raises(shoal.Error, match="'ratio'.*allow_pickle=True"):
        contents(tmp_path)
    assert contents(tmp_path, allow_pickle=True) == {"ratio": fractions.Fraction(1, 3)}
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(shoal.Error, match="posix.mkdir"):
        contents(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_dcps_metadata_cannot_point_outside_its_folder(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / "inner")
    metadata = dcp.FileSystemReader(tmp_path / "inner").read_metadata()
    (tmp_path / "inner" / "__0_0.distcp").rename(tmp_path / "outside")
    next(iter(metadata.storage_data.values())).relative_path = "../outside"
    (tmp_path / "inner" / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(shoal.CorruptCheckpoint, match="not in its own folder"):
        contents(tmp_path / "inner")


def save_as_older_torch(state, folder, version):
    """Before 2.4, DCP stored a dict without tensors as one value. Optimizers and schedulers had other fields too."""
    state = gathered(state)
    for group in state["optim"]["param_groups"]:
        del group["decoupled_weight_decay"]
    del state["scheduler"]["_is_initial"]
    state["scheduler"]["verbose"] = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dcp._version, "_derived_version", version)
        dcp.save(state, checkpoint_id=folder)


@pytest.mark.parametrize("version", ["2_3", None])
@pytest.mark.parametrize("steps", [0, 2])
def test_the_checkpoint_of_an_older_torch_loads(tmp_path, version, steps):
    def make(seed, steps):
        state = train(trainer(seed), steps)
        scheduler = torch.optim.lr_scheduler.StepLR(state["optim"], 5 + seed)
        return state | {"scheduler": scheduler, "progress": {"epoch": seed, "best": {"loss": seed / 2}}}

    save_as_older_torch(saved := make(3, steps), tmp_path, version)
    for earlier_steps in (0, 1):
        checkpoint.load(loaded := make(0, earlier_steps), checkpoint_id=tmp_path)
        del loaded["scheduler"].verbose
        assert_same(gathered(loaded), gathered(saved))
    checkpoint.load(loaded := make(0, 0), checkpoint_id=tmp_path, only="progress.best.loss")
    assert loaded["progress"] == {"epoch": 0, "best": {"loss": 1.5}}
