import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shoal
from shoal import checkpoint
from shoal.checkpoint import Manager
from tests.checkpoint.support import (
    MANIFEST,
    assert_same,
    both_backends,
    error_of,
    files,
    flip,
    gathered,
    parallel,
    shards,
)
from tests.support.ranks import run_ranks


def state_at(step):
    return {"w": torch.full((4,), step)}


def steps_in(root):
    return [int(name.removeprefix("step-")) for name in files(root) if name.startswith("step-")]


def folder(root, step):
    return root / f"step-{step:08}"


def restored(manager, **options):
    state = state_at(-1)
    step = manager.restore(state, **options)
    assert_same(state, state_at(-1 if step is None else step))
    return step


def filled(root, metrics, **options):
    manager = Manager(root, **options)
    for step, metric in enumerate(metrics):
        manager.save(step, state_at(step), metric=metric)
    return manager


def test_a_first_run_restores_nothing_and_step_zero_is_a_step(tmp_path):
    manager = Manager(tmp_path / "new")
    assert restored(manager) is None and restored(manager, best=True) is None
    manager.save(0, state_at(0))
    assert restored(manager) == 0


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([None, math.nan, 0.0, -1.0, 2.0, math.inf]), min_size=1, max_size=6),
    st.integers(1, 2),
    st.integers(0, 2),
    st.sampled_from(["min", "max"]),
)
def test_the_last_and_the_best_are_kept(tmp_path_factory, metrics, last, best, mode):
    root = tmp_path_factory.mktemp("kept")
    manager = filled(root, metrics, keep_last=last, keep_best=best, mode=mode)
    steps = range(len(metrics))
    scored = [step for step in reversed(steps) if metrics[step] is not None and not math.isnan(metrics[step])]
    ranking = sorted(scored, key=metrics.__getitem__, reverse=mode == "max")
    assert steps_in(root) == sorted({*steps[-last:], *ranking[:best]})
    assert restored(manager) == steps[-1]
    if best and ranking:
        assert restored(Manager(root, mode=mode), best=True) == ranking[0]


def test_zero_is_a_metric_and_nan_is_not(tmp_path):
    assert restored(filled(tmp_path / "a", [1.0, torch.tensor(0.0), math.nan, None]), best=True) == 1
    with pytest.raises(ValueError, match="has a metric"):
        restored(filled(tmp_path / "b", [math.nan, None]), best=True)


def test_restore_warns_and_falls_back_past_damage_until_nothing_is_left(tmp_path, caplog):
    manager = filled(tmp_path, [3, 2, 1])
    flip(shards(folder(tmp_path, 2))[0])
    flip(folder(tmp_path, 1) / MANIFEST, 50)
    assert restored(manager) == restored(manager, best=True) == 0
    assert "damaged checkpoint of step 2" in caplog.text and "damaged checkpoint of step 1" in caplog.text
    shards(folder(tmp_path, 0))[0].unlink()
    with pytest.raises(shoal.CorruptCheckpoint, match="no checkpoint in .* can be restored"):
        restored(manager)


def test_a_lenient_restore_keeps_nothing_of_the_damaged_checkpoint(tmp_path):
    manager = filled(tmp_path, [None])
    manager.save(1, {"new": torch.ones(2), **state_at(1)})
    flip(shards(folder(tmp_path, 1))[0])
    state = {"new": torch.zeros(2), **state_at(-1)}
    assert manager.restore(state, strict=False) == 0
    assert_same(state, {"new": torch.zeros(2), **state_at(0)})


def test_an_evaluator_follows_a_job_that_deletes_the_step_which_it_is_restoring(tmp_path):
    job = filled(tmp_path, [None], keep_last=1)

    class Overtaken:
        def state_dict(self):  # called once the manifest has been read
            if steps_in(tmp_path) == [0]:
                job.save(1, state_at(1))
            return state_at(-1)

        def load_state_dict(self, state):
            self.state = state

    evaluated = Overtaken()
    assert Manager(tmp_path).restore(evaluated) == 1
    assert_same(evaluated.state, state_at(1))


def test_a_state_that_does_not_fit_is_an_error_and_no_reason_to_fall_back(tmp_path):
    manager = filled(tmp_path, [None])
    manager.save(1, {"other": 1})
    with pytest.raises(ValueError, match="w: missing"):
        restored(manager)


def test_a_damaged_checkpoint_does_not_push_out_a_sound_one(tmp_path):
    filled(tmp_path, [None, None])
    flip(shards(folder(tmp_path, 1))[0])
    manager = Manager(tmp_path, keep_last=2)
    assert restored(manager) == 0
    manager.save(2, state_at(2))
    assert steps_in(tmp_path) == [0, 2]


def test_a_failed_save_deletes_nothing(tmp_path):
    manager = filled(tmp_path, [None], keep_last=1)
    with pytest.raises(ValueError, match="cannot be saved"):
        manager.save(1, {"f": lambda: 1})
    assert restored(manager) == 0


def test_a_new_run_in_an_old_root_warns_and_deletes_no_later_step(tmp_path, caplog):
    Manager(tmp_path).save(100, state_at(100))
    filled(tmp_path, [None, None], keep_last=1)
    assert steps_in(tmp_path) == [1, 100] and "has step 100" in caplog.text


def test_what_the_manager_did_not_write_is_never_deleted(tmp_path):
    manager = filled(tmp_path, [None], keep_last=1)
    checkpoint.save(state_at(1), checkpoint_id=folder(tmp_path, 1))
    folder(tmp_path, 2).mkdir()
    theirs = [tmp_path / "notes", folder(tmp_path, 0) / "plot.png", folder(tmp_path, 2) / "model.safetensors"]
    theirs.append(folder(tmp_path, 3))
    for path in theirs:
        path.write_text("mine")
    theirs += folder(tmp_path, 1).iterdir()
    with pytest.raises(FileExistsError, match="no Manager wrote"):
        manager.save(1, state_at(1))
    Manager(tmp_path, keep_last=1).save(9, state_at(9))
    assert all(map(os.path.exists, theirs)) and files(folder(tmp_path, 0)) == ["plot.png"]


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"keep_best": -1}, {"keep_last": 1.5}, {"mode": "low"}])
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Manager(tmp_path, **options)


def test_ranks_must_agree_on_the_step_and_the_metric(tmp_path):
    def rank_main(rank):
        manager = Manager(tmp_path)
        manager.save(0, state_at(0), metric=0.5 if rank else None)
        return error_of(manager.save, 1 + rank, state_at(1)), error_of(manager.save, 1, state_at(1), metric=rank)

    for step, metric in run_ranks(2, rank_main, backend="gloo"):
        assert "rank 1 has the step 2" in str(step) and "rank 1 has the metric 1.0" in str(metric)
    assert steps_in(tmp_path) == [restored(Manager(tmp_path), best=True)]


@both_backends
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_training_that_is_stopped_and_resumed_gives_the_same_bits(tmp_path, backend, layout):
    def run(rank, root, last_step):
        torch.manual_seed(0)
        layers = nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 1)
        model = parallel(nn.Sequential(*layers), layout)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        state = {"model": model, "optim": optimizer, "scheduler": scheduler, "rng": torch.manual_seed(rank)}
        per_rank = ["rng", "model.*.running_*"] if layout == "fsdp" else "rng"
        manager = Manager(root, keep_last=1, per_rank=per_rank)
        first = (manager.restore(state) or 0) + 1
        for step in range(first, last_step + 1):
            optimizer.zero_grad()
            model(torch.randn(4, 5)).square().mean().backward()
            optimizer.step()
            scheduler.step()
            (manager.save if step % 2 else manager.async_save)(step, state)
        return first, gathered(state | {"rng": torch.get_rng_state()})

    straight = run_ranks(2, lambda rank: run(rank, tmp_path / "a", 7), backend=backend)
    run_ranks(2, lambda rank: run(rank, tmp_path / "b", 4), backend=backend)
    resumed = run_ranks(2, lambda rank: run(rank, tmp_path / "b", 7), backend=backend)
    assert_same(resumed, [(5, state) for _, state in straight])
