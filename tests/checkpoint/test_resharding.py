"""Saves on some ranks and loads on others. torch's own `full_tensor` is the reference."""

import itertools
import math

import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from shoal import checkpoint
from shoal.checkpoint import _boxes
from tests.checkpoint.support import (
    Model,
    assert_same,
    both_backends,
    contents,
    error_of,
    gathered,
    parallel,
    shards,
    train,
    trainer,
)
from tests.support.ranks import run_ranks


@both_backends
def test_a_model_and_a_fresh_optimizer_load_across_layouts_and_world_sizes(tmp_path, backend):
    def save(layouts):
        states = {layout: train(trainer(0, layout), 2) for layout in layouts}
        for layout, state in states.items():
            checkpoint.save(state, checkpoint_id=tmp_path / layout)
        return {layout: gathered(state) for layout, state in states.items()}

    def load(layouts):
        for layout, (name, expected) in itertools.product(layouts, saved.items()):
            state = trainer(1, layout)
            checkpoint.load(state, checkpoint_id=tmp_path / name)
            assert_same(gathered(state), expected, f"{name} into {layout}")
        after = gathered(train(state))
        reference = trainer(1)
        for part in reference:
            reference[part].load_state_dict(gathered(expected[part]))
        torch.testing.assert_close(after["model"], gathered(train(reference))["model"])

    saved = save(["plain"])
    saved |= run_ranks(4, lambda rank: save(["fsdp", "hsdp", "fsdp+tp"]), backend=backend)[0]
    saved |= run_ranks(2, lambda rank: save(["ddp", "tp"]), backend=backend)[0]
    load(["plain"])
    run_ranks(3, lambda rank: load(["ddp", "fsdp"]), backend=backend)
    run_ranks(4, lambda rank: load(["tp", "fsdp+tp"]), backend=backend)


def test_any_placement_loads_into_any_other(tmp_path):
    wholes = {str(shape): torch.randn(shape) for shape in [(8, 4), (5, 3), (1, 7), (0, 2)]}
    layouts = [*itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2)]
    layouts.append((_StridedShard(0, split_factor=2), Replicate()))  # each rank holds two separate stretches

    def rank_main(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        placed = [
            {key: distribute_tensor(whole, mesh, layout, src_data_rank=None) for key, whole in wholes.items()}
            for layout in layouts
        ]
        checkpoint.save(dict(enumerate(placed)), checkpoint_id=tmp_path)
        for expected in placed:
            state = {n: {key: torch.zeros_like(t) for key, t in expected.items()} for n in range(len(placed))}
            checkpoint.load(state, checkpoint_id=tmp_path)
            for part, key in itertools.product(state.values(), wholes):
                assert torch.equal(part[key].to_local(), expected[key].to_local())

    run_ranks(4, rank_main, backend="gloo")
    assert_same(contents(tmp_path), dict.fromkeys(range(len(layouts)), wholes))


def test_a_sharded_tensor_of_torchs_older_kind_loads_into_a_dtensor_and_back(tmp_path):
    whole = torch.randn(5, 3)

    def rank_main(rank):
        spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        old = sharded_tensor.zeros(spec, 5, 3)
        new = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(1)])
        checkpoint.save({"w": new}, checkpoint_id=tmp_path)
        checkpoint.load({"w": old}, checkpoint_id=tmp_path)
        assert torch.equal(old.local_tensor(), whole.chunk(2)[rank])
        checkpoint.async_save({"w": old}, checkpoint_id=tmp_path).result()

    run_ranks(2, rank_main, backend="gloo")
    assert torch.equal(contents(tmp_path)["w"], whole)


class Factored(torch.optim.SGD):
    """Keeps a sum for each row and each column, as factored optimizers do."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.ndim == 2:
                state, grad = self.state[parameter], parameter.grad
                columns = grad.sum(0, keepdim=True).redistribute(placements=[Replicate()])
                state["rows"] = state.get("rows", 0) + grad.sum(1, keepdim=True)
                state["columns"] = state.get("columns", 0) + columns


def test_optimizer_state_of_another_shape_than_its_parameter_resumes_under_fsdp(tmp_path):
    def rank_main(rank):
        saved = train(trainer(0, "fsdp", Factored), 2)
        checkpoint.save(saved, checkpoint_id=tmp_path)
        loaded = trainer(1, "fsdp", Factored)
        checkpoint.load(loaded, checkpoint_id=tmp_path)
        assert_same(gathered(loaded), gathered(saved))
        assert_same(gathered(train(loaded)), gathered(train(saved)))

    run_ranks(2, rank_main, backend="gloo")


def test_replicas_are_written_once_and_the_work_is_shared(tmp_path):
    def rank_main(rank):
        torch.manual_seed(0)
        state = {"one large": torch.randn(9 << 20), **{f"w{n}": torch.randn(1 << 18) for n in range(12)}}
        checkpoint.save(state, checkpoint_id=tmp_path)

    run_ranks(3, rank_main, backend="gloo")
    assert [round(shard.stat().st_size / 2**20) for shard in shards(tmp_path)] == [16, 16, 16]


def test_pipeline_stages_save_and_load_their_own_keys(tmp_path):
    def rank_main(rank):
        on_last = distribute_tensor(torch.arange(3.0), DeviceMesh("cpu", [1]), [Shard(0)])
        checkpoint.save({"model": {f"stage{rank}": torch.tensor(rank + 1), "d": on_last}}, checkpoint_id=tmp_path)
        state = {"model": {f"stage{1 - rank}": torch.tensor(0), "d": on_last}}
        checkpoint.load(state, checkpoint_id=tmp_path)
        return state["model"][f"stage{1 - rank}"].item()

    assert run_ranks(2, rank_main, backend="gloo") == [2, 1]
    assert contents(tmp_path)["model"]["d"].tolist() == [0, 1, 2]


def test_tensors_that_cannot_be_placed_are_refused(tmp_path):
    def rank_main(rank):
        mesh, alone = init_device_mesh("cpu", (2,)), dist.new_subgroups(1)[0]
        state = train(trainer(0, "fsdp"))
        checkpoint.save(state, checkpoint_id=tmp_path / "good")
        bare = {"model": state["model"], "optim": trainer(1, "fsdp")["optim"].state_dict()}
        partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
        lying = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
        return [
            error_of(checkpoint.save, {"w": partial}, checkpoint_id=tmp_path),
            error_of(checkpoint.save, {"w": lying}, checkpoint_id=tmp_path),
            error_of(checkpoint.save, state, checkpoint_id=tmp_path, process_group=alone),
            error_of(checkpoint.load, bare, checkpoint_id=tmp_path / "good"),
        ]

    causes = ["Redistribute", "local shape", "covers its device mesh", "the optimizer itself"]
    for errors in run_ranks(2, rank_main, backend="gloo"):
        for error, cause in zip(errors, causes, strict=True):
            assert isinstance(error, ValueError) and cause in str(error)


@given(st.lists(st.integers(1, 5), max_size=4).map(tuple), st.integers(1, 40))
def test_the_parts_of_a_split_box_are_bounded_and_in_order(shape, most):
    numbers, box = torch.arange(math.prod(shape)).reshape(shape), ((3,) * len(shape), shape)
    parts = [numbers[_boxes.slices(part, box)].flatten() for part in _boxes.split(box, most)]
    assert max(map(len, parts)) <= most and torch.equal(torch.cat(parts), numbers.flatten())


spans = st.sampled_from([(0, 1), (1, 1), (0, 2)])


@given(st.lists(st.tuples(spans, spans).map(lambda pair: tuple(zip(*pair, strict=True))), max_size=4))
def test_boxes_tile_exactly_when_they_hold_each_element_once(boxes):
    counts = torch.zeros(2, 2)
    for box in boxes:
        counts[_boxes.slices(box, _boxes.whole((2, 2)))] += 1
    assert _boxes.tile(tuple(boxes), (2, 2)) == bool((counts == 1).all())


def test_a_tied_weight_that_was_saved_under_one_name_loads_under_both(tmp_path):
    saved = gathered(Model(0))
    checkpoint.save({name: saved[name] for name in saved if name != "head.weight"}, checkpoint_id=tmp_path)

    def load(layout):
        model = parallel(Model(1), layout)
        assert not any(checkpoint.load(model, checkpoint_id=tmp_path))
        untied = Model(1)
        untied.head.weight = torch.nn.Parameter(torch.zeros(7, 6))
        assert "head.weight: missing" in str(
            error_of(checkpoint.load, parallel(untied, layout), checkpoint_id=tmp_path)
        )
        return gathered(model)

    assert_same(load("plain"), saved)
    assert_same(run_ranks(5, lambda rank: load("fsdp"), backend="gloo")[0], saved)  # the last rank holds no row
