"""Values that differ between ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shoal
from shoal import checkpoint
from tests.checkpoint.support import assert_same, both_backends, contents, error_of, gathered, parallel
from tests.support.ranks import run_ranks


@both_backends
def test_a_save_names_each_key_that_differs_and_the_rank(tmp_path, backend):
    def rank_main(rank):
        odd = rank == 2
        state = {
            "same": torch.ones(2),
            "same nan": float("nan"),
            "tensor": torch.tensor([1, odd]),
            "shape": torch.ones(1 + odd),
            "value": {"at": int(odd)},
            "type": 1.0 if odd else 1,
            "kind": torch.ones(1) if odd else None,
            "keys": {"b" if odd else "a": 1},
            "length": [{"loss": 1}] * (1 + odd),
            "nest": None if odd else {"w": torch.ones(1)},
        }
        return error_of(checkpoint.save, state, checkpoint_id=tmp_path / "new")

    for error in run_ranks(3, rank_main, backend=backend):
        assert isinstance(error, shoal.Mismatch) and error.ranks == [2] and "per_rank=" in str(error)
        listed = {line.split(":")[0].strip() for line in str(error).splitlines()[1:-1]}
        assert listed == {"tensor", "shape", "value.at", "type", "kind", "keys", "length", "nest"}
    assert not (tmp_path / "new").exists()


def own_state(number):
    return {"w": torch.ones(2), "rng": torch.full((3,), number), "loader": {"seen": [{"n": number}] * number}}


@pytest.fixture(scope="module")
def saved_by_two(tmp_path_factory):
    path = tmp_path_factory.mktemp("per-rank")
    run_ranks(
        2,
        lambda rank: checkpoint.save(own_state(rank + 1), checkpoint_id=path, per_rank=["r?g", "loader"]),
        backend="gloo",
    )
    return path


def loaded(path, **options):
    state = own_state(0) | {"w": torch.zeros(2)}
    return state, checkpoint.load(state, checkpoint_id=path, **options)


def test_each_rank_gets_its_own_value_back(saved_by_two):
    for rank, (state, _) in enumerate(run_ranks(2, lambda rank: loaded(saved_by_two), backend="gloo")):
        assert_same(state, own_state(rank + 1))


def test_on_another_world_size_a_per_rank_value_is_an_error_or_is_kept(saved_by_two, caplog):
    with pytest.raises(ValueError, match="rng: saved per rank by 2 ranks, and loaded by 1.*on_resize"):
        loaded(saved_by_two)
    state, rest = loaded(saved_by_two, strict=False)
    assert_same(state, own_state(0))
    assert "rng" in rest.mismatched
    assert_same(loaded(saved_by_two, on_resize="keep")[0], own_state(0))
    assert list(contents(saved_by_two, on_resize="keep")) == ["w"]
    assert "keep their present values" in caplog.text and "rng" in caplog.text


def test_wrap_gives_each_rank_the_value_of_a_saved_rank(saved_by_two):
    results = run_ranks(3, lambda rank: loaded(saved_by_two, on_resize="wrap")[0], backend="gloo")
    assert_same(results, [own_state(1), own_state(2), own_state(1)])


def batch_normed(rank, layout):
    torch.manual_seed(0)
    model = parallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), layout)
    model(torch.randn(4, 2) + rank).sum().backward()
    return model


def test_ddp_saves_the_buffers_that_its_next_step_would_use(tmp_path):
    def rank_main(rank):
        model = batch_normed(rank, "ddp")
        checkpoint.save(model, checkpoint_id=tmp_path)
        assert "1.running_mean" in str(error_of(checkpoint.save, model.module, checkpoint_id=tmp_path))
        return gathered(model)

    states = run_ranks(2, rank_main, backend="gloo")
    assert_same(contents(tmp_path), states[0])


def test_per_rank_on_a_sharded_model_keeps_its_buffers_apart_and_its_weights_whole(tmp_path):
    def rank_main(rank):
        saved, restored = batch_normed(rank, "fsdp"), batch_normed(9, "fsdp")
        checkpoint.save({"model": saved}, checkpoint_id=tmp_path, per_rank="model")
        checkpoint.load({"model": restored}, checkpoint_id=tmp_path)
        assert_same(gathered(restored), gathered(saved))
        return gathered(saved)

    states = run_ranks(2, rank_main, backend="gloo")
    assert_same(contents(tmp_path, on_resize="wrap")["model"], states[0])


def stage(mesh, steps):
    """The stages have the same names but other shapes, and only the second trains its bias."""
    number = mesh["pp"].get_local_rank()
    torch.manual_seed(10 * steps + number)
    model = nn.ModuleDict({"layer": nn.Linear(4, 4 + number), f"only{number}": nn.Linear(4, 2)})
    model["layer"].bias.requires_grad = number == 1
    for part in model.values():
        fully_shard(part, mesh=mesh["dp"])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + number + steps)
    for _ in range(steps):
        sum(part(torch.ones(4)).square().sum() for part in model.values()).backward()
        optimizer.step()
    return {"model": model, "optim": optimizer}


def test_pipeline_stages_under_fsdp_each_keep_their_own_model_and_optimizer(tmp_path):
    def rank_main(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        saved = stage(mesh, 2)
        assert "per_rank=" in str(error_of(checkpoint.save, saved, checkpoint_id=tmp_path))
        checkpoint.async_save(saved, checkpoint_id=tmp_path, per_rank=["model", "optim"]).result()
        for steps in (0, 1):
            checkpoint.load(loaded := stage(mesh, steps), checkpoint_id=tmp_path)
            assert_same(gathered(loaded), gathered(saved))
        return gathered(saved["model"])

    models = run_ranks(4, rank_main, backend="gloo")
    kept = contents(tmp_path, only="model", on_resize="keep")["model"]  # what only one stage has loads anywhere
    assert_same(kept, {key: value for model in models for key, value in model.items() if key.startswith("only")})
