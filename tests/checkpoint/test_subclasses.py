"""Tensor subclasses: wrappers of inner tensors, and tensors that lay out their own shards."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torchao import optim, quantization

import shoal
from shoal import checkpoint
from shoal.checkpoint import _manifest
from tests.checkpoint.support import MANIFEST, Scaled, assert_same, contents, error_of
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SAVES = {
    "save": lambda state, place: checkpoint.save(state, checkpoint_id=place),
    "async": lambda state, place: checkpoint.async_save(state, checkpoint_id=place).result(),
    "dcp": lambda state, place: dcp.save(state, checkpoint_id=place),
    "writer": lambda state, place: dcp.save(state, storage_writer=checkpoint.Writer(place)),
}


def low_bit(kind, steps, rows=64, mesh=None):
    """An optimizer of one weight. Its state does not depend on the sharding, as long as each shard is quantized."""
    torch.manual_seed(steps)

    def random():
        return distribute_tensor(torch.randn(rows, 256), mesh, [Shard(0)]) if mesh else torch.randn(rows, 256)

    weight = nn.Parameter(random())
    optimizer = getattr(optim, kind)([weight])
    with torch.compiler.set_stance("force_eager"):
        for _ in range(steps):
            weight.grad = random()
            optimizer.step()
    return optimizer


def state_of(optimizer):
    return optimizer.state_dict()["state"]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_a_low_bit_optimizer_comes_back_bit_for_bit(tmp_path, caplog, kind, save):
    SAVES[save]({"optim": (saved := low_bit(kind, 2))}, tmp_path)
    for steps in (0, 1):
        checkpoint.load({"optim": (loaded := low_bit(kind, steps))}, checkpoint_id=tmp_path)
        assert_same(state_of(loaded), state_of(saved))
    if save != "dcp":
        dcp.load({"optim": (loaded := low_bit(kind, 1))}, storage_reader=checkpoint.Reader(tmp_path))
        assert_same(state_of(loaded), state_of(saved))
    assert "converted" not in caplog.text


def test_a_sharded_low_bit_optimizer_is_resharded_bit_for_bit(tmp_path):
    def make(kind, steps, rows=128):
        size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 0
        return low_bit(kind, steps, rows, init_device_mesh("cpu", (size,)) if size else None)

    def save():
        for kind, name in cases:
            SAVES[name]({"optim": make(kind, 2)}, tmp_path / kind / name)

    def load():
        for kind, name in cases:
            for steps in (0, 1):
                checkpoint.load({"optim": (loaded := make(kind, steps))}, checkpoint_id=tmp_path / kind / name)
                assert_same(state_of(loaded), state_of(make(kind, 2)), f"{kind}, {name}, {steps}")

    cases = [("AdamW8bit", "save"), ("AdamW8bit", "dcp"), ("AdamW8bit", "writer"), ("AdamW4bit", "async")]
    run_ranks(2, lambda rank: (save(), load()), backend="gloo")
    load()
    run_ranks(4, lambda rank: load(), backend="gloo")


def test_shards_of_which_only_some_are_quantized(tmp_path):
    def rank_main(rank):
        mesh = init_device_mesh("cpu", (2,))
        saved, loaded = (low_bit("AdamW8bit", steps, 31, mesh) for steps in (2, 0))
        checkpoint.save({"optim": saved}, checkpoint_id=tmp_path)
        checkpoint.load({"optim": loaded}, checkpoint_id=tmp_path)
        assert_same(state_of(loaded), state_of(saved))
        local = state_of(saved)[0]["exp_avg"].to_local()
        return type(local).__name__, local.dequantize()

    kinds, parts = zip(*run_ranks(2, rank_main, backend="gloo"), strict=True)
    assert kinds == ("OptimState8bit", "Tensor")
    assert_same(contents(tmp_path)["optim"]["state"][0]["exp_avg"], torch.cat(parts))


def test_a_model_quantized_by_torchao_comes_back_with_no_pickle(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(32, 16))
        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
        return model

    saved, loaded = make(), make()
    checkpoint.save(saved, checkpoint_id=tmp_path)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert_same(dict(loaded.state_dict()), dict(saved.state_dict()))
    assert_same(contents(tmp_path), dict(saved.state_dict()))


@pytest.mark.parametrize("hooked", [False, True])
def test_a_parameter_is_not_quantized_again_though_its_class_would(tmp_path, hooked):
    def make(note):
        module = nn.ParameterList([nn.Parameter(Scaled.of(torch.randn(3, 4), note), requires_grad=False)])
        if hooked:
            module.register_load_state_dict_post_hook(lambda *_: None)
        return module

    saved, loaded = make("saved"), make("other")
    weight = loaded[0]
    checkpoint.save(saved, checkpoint_id=tmp_path)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    assert loaded[0] is weight and isinstance(weight, nn.Parameter)
    assert_same(weight, saved[0])


class Boxed(torch.Tensor):
    """A wrapper with no `__tensor_flatten__`, and no operators."""

    __slots__ = ["inner"]

    def __new__(cls, inner, factor):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, factor):
        self.inner, self.factor = inner, factor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def test_a_wrapper_of_a_wrapper_comes_back_by_its_attributes(tmp_path):
    saved, present = (Boxed(Scaled.of(torch.randn(2, 3)), factor) for factor in (2.5, 1))
    checkpoint.async_save({"w": saved}, checkpoint_id=tmp_path).result()
    checkpoint.load({"w": present}, checkpoint_id=tmp_path)
    for loaded in (present, contents(tmp_path)["w"]):
        assert_same((type(loaded), loaded.inner, loaded.factor), (Boxed, saved.inner, 2.5))


def test_a_wrapper_loads_into_a_plain_tensor_and_a_plain_one_into_a_wrapper_with_a_warning(tmp_path, caplog):
    wrapper, plain = Scaled.of(torch.randn(3, 4)), torch.randn(3, 4)
    checkpoint.save({"wrapper": wrapper, "plain": plain}, checkpoint_id=tmp_path)
    state = {"wrapper": torch.zeros(3, 4), "plain": Scaled.of(torch.ones(3, 4))}
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert torch.equal(state["wrapper"], wrapper.codes * wrapper.scale)
    torch.testing.assert_close(state["plain"] + 0, plain, atol=0.05, rtol=0)
    assert "plain (to Scaled)" in caplog.text and "wrapper (" not in caplog.text


@pytest.mark.parametrize("name", ["this:Zen", "os:system", "subprocess:Popen"])
def test_a_class_name_imports_nothing_and_finds_only_tensor_subclasses(tmp_path, capsys, name):
    checkpoint.save({"w": Scaled.of(torch.ones(1, 1))}, checkpoint_id=tmp_path)
    document = json.loads((tmp_path / MANIFEST).read_text().replace("tests.checkpoint.support:Scaled", name))
    del document["checksum"]
    (tmp_path / MANIFEST).write_bytes(_manifest.seal(document))
    with pytest.raises(shoal.Error, match=f"'w' needs the class '{name}'"):
        contents(tmp_path)
    assert not capsys.readouterr().out


def test_wrappers_that_differ_between_ranks_are_refused(tmp_path):
    def rank_main(rank):
        codes, scale = torch.ones(1, 1, dtype=torch.int8), torch.ones(1, 1)
        state = {
            "same": Scaled(codes, scale, 0),
            "note": Scaled(codes, scale, rank),
            "w": Scaled(codes * rank, scale, 0),
        }
        return error_of(checkpoint.save, state, checkpoint_id=tmp_path)

    for error in run_ranks(2, rank_main, backend="gloo"):
        assert [line.split(":")[0].strip() for line in str(error).splitlines()[1:-1]] == ["note", "w.codes"]


WHOLE = torch.arange(48).reshape(6, 8)


def column_blocks(values, starts):
    local = LocalShardsWrapper([values[:, at : at + 2].clone() for at in starts], [(0, at) for at in starts])
    mesh = init_device_mesh("cpu", (2,))
    return DTensor.from_local(local, mesh, [Shard(1)], shape=values.shape, stride=values.stride())


class Rows(torch.Tensor):
    """Some rows of a larger tensor, with no DTensor around them."""

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size([self.first, 0]), self.shape)]

    def __create_write_items__(self, key, _):
        (chunk,) = self.__create_chunk_list__()
        data = TensorWriteData(chunk, TensorProperties(self.dtype), WHOLE.shape)
        return [WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)]

    def __get_tensor_shard__(self, index):
        return self.as_subclass(torch.Tensor)


def rows(values, first, last):
    tensor = values[first:last].clone().as_subclass(Rows)
    tensor.first = first
    return tensor


def sharded(values, owners):
    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{owner}/cpu" for owner in owners])
    tensor = sharded_tensor.zeros(spec, *values.shape, dtype=values.dtype)
    for shard in tensor.local_shards():
        shard.tensor.copy_(values.narrow(0, shard.metadata.shard_offsets[0], len(shard.tensor)))
    return tensor


def test_tensors_with_their_own_layout_load_into_each_other(tmp_path):
    def layouts(values, rank):
        return [
            column_blocks(values, [2 * rank, 4 + 2 * rank]),
            column_blocks(values, [[6, 0, 2, 4], []][rank]),
            rows(values, *[(2, 6), (0, 2)][rank]),
            sharded(values, [1, 0, 1]),
            sharded(values, [0]),
        ]

    def local(tensor):
        if isinstance(tensor, DTensor):
            return tensor._local_tensor.local_shards()
        return [tensor] if isinstance(tensor, Rows) else [shard.tensor for shard in tensor.local_shards()]

    def rank_main(rank):
        for number, saved in enumerate(layouts(WHOLE, rank)):
            SAVES["async" if number % 2 else "save"]({"w": saved}, tmp_path)
            assert_same(contents(tmp_path), {"w": WHOLE})
            for loaded, expected in zip(layouts(WHOLE * 0, rank), layouts(WHOLE, rank), strict=True):
                checkpoint.load({"w": loaded}, checkpoint_id=tmp_path)
                assert_same(local(loaded), local(expected))

    run_ranks(2, rank_main, backend="gloo")
