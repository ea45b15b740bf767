"""The stored format, against its specification and its sample.

`version-1` is what `sample_state` saved on two ranks. `version-2` is what `second_state` saved on three.
They must stay as they are, and readable, for ever.
"""

import collections
import copy
import dataclasses
import enum
import fractions
import io
import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import shoal
from shoal import checkpoint
from shoal.checkpoint import _manifest, _values
from tests.checkpoint.support import MANIFEST, Scaled, assert_same, contents, shards
from tests.support.programs import ROOT
from tests.support.ranks import run_ranks

SAMPLE = pathlib.Path(__file__).with_name("version-1")
SECOND_SAMPLE = SAMPLE.with_name("version-2")


def sample_state(rank):
    tied = torch.tensor([1.5, -2.0], dtype=torch.bfloat16)
    return {
        "model": {"layer.weight": torch.arange(15.0).reshape(3, 5), "in": tied, "out": tied},
        "steps": {
            0: [torch.tensor(7), (torch.zeros(0, 2), np.arange(3))],
            0.5: torch.tensor([1 + 2j]).cdouble(),
        },
        "own": {"rng": torch.tensor([rank], dtype=torch.uint8), "at": rank},
        "plain": (
            [None, True, "é", 1, -0.0, -(2**53), float("nan"), 1j, range(3), b"a", bytearray(b"b"), {1}],
            [frozenset([2]), torch.Size([3]), collections.deque([4], 5), pathlib.Path("a/b"), torch.int8],
            [torch.device("cpu"), np.float32(6), np.array(["c"]), torch.eye(2).to_sparse()],
            ({"d": {}}, collections.OrderedDict(e=7), collections.Counter(f=8), fractions.Fraction(1, 3)),
        ),
        "io": io.BytesIO(b"g"),
    }


def save_sample(root):
    def rank_main(rank):
        state = sample_state(rank)
        mesh = init_device_mesh("cpu", (2,))
        state["model"]["layer.weight"] = distribute_tensor(state["model"]["layer.weight"], mesh, [Shard(1)])
        checkpoint.Manager(root, per_rank="own").save(12, state, metric=0.25)

    run_ranks(2, rank_main, backend="gloo")
    return root / "step-00000012"


def test_the_version_1_sample_loads():
    def rank_main(rank):
        loaded, expected = {}, sample_state(rank)
        checkpoint.load(loaded, checkpoint_id=SAMPLE, allow_pickle=True)
        assert loaded.pop("io").read() == expected.pop("io").read()
        assert_same(loaded, expected)

    run_ranks(2, rank_main, backend="gloo")


class Rounding(enum.Enum):
    NEAREST = 1


@dataclasses.dataclass(frozen=True)
class Recipe:
    rounding: Rounding


Point = collections.namedtuple("Point", "x y")


def second_state(rank):
    everyone, stages = init_device_mesh("cpu", (3,)), [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2])]
    codes = torch.tensor([[rank, 7]], dtype=torch.int8)
    local = Scaled(codes, torch.tensor([[0.5]]), Recipe(Rounding.NEAREST)) if rank else torch.ones(1, 2)
    return {
        "sharded": DTensor(local, distribute_tensor(torch.ones(3, 2), everyone, [Shard(0)])._spec, requires_grad=False),
        "stage": DTensor.from_local(torch.tensor([rank]), stages[rank // 2], [Shard(0)]),
        "ordered": collections.OrderedDict(w=torch.nn.Parameter(torch.ones(1))),
        "plain": [Point(1, 2), torch.per_tensor_affine, torch.eye(2).to_sparse_csr()],
        "quantized": torch.quantize_per_tensor(torch.tensor([1.0, 2.5]), 0.5, 3, torch.quint8),
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "lazy": torch.nn.UninitializedBuffer(),
    }


def test_the_version_2_sample_loads():
    def rank_main(rank):
        expected = second_state(rank)
        loaded = dict.fromkeys(expected) | {"stage": torch.zeros_like(expected["stage"])}
        checkpoint.load(loaded, checkpoint_id=SECOND_SAMPLE)
        assert_same(loaded.pop("nested").unbind(), expected.pop("nested").unbind())
        assert type(loaded.pop("lazy")) is type(expected.pop("lazy"))
        assert_same(loaded, expected | {"sharded": torch.tensor([[1, 1], [0.5, 3.5], [1, 3.5]])})
        state = {"sharded": second_state(rank)["sharded"]}
        if rank:
            state["sharded"]._local_tensor.codes.zero_()
            state["sharded"]._local_tensor.note = None
        checkpoint.load(state, checkpoint_id=SECOND_SAMPLE, only="sharded")
        assert_same(state["sharded"], expected["sharded"])

    run_ranks(3, rank_main, backend="gloo")


@pytest.mark.parametrize(
    ("value", "version"),
    [
        ([collections.OrderedDict(w=torch.nn.Parameter(torch.ones(1))), Point(torch.ones(1), 2), '{"instance":'], 1),
        (Point(1, 2), 1),
        ([Point(1, 2)], 2),
        ({Point(1, 2): 3}, 2),
        (Scaled.of(torch.ones(1, 1)), 2),
    ],
)
def test_version_2_is_written_only_for_a_state_that_needs_it(tmp_path, value, version):
    checkpoint.save({"value": value}, checkpoint_id=tmp_path)
    assert json.loads((tmp_path / MANIFEST).read_bytes())["version"] == version


def test_the_sample_and_the_specification_have_every_tag():
    specification, sample = (ROOT / "docs/checkpoint-format.md").read_text(), (SAMPLE / MANIFEST).read_text()
    for tag in [*_values._DECODERS, "pickle"]:
        assert f"`{tag}`" in specification and f'{{"{tag}":' in sample
    sample = (SECOND_SAMPLE / MANIFEST).read_text()
    for tag in [*_values._VERSION_2_DECODERS, "instance", "enum", "dataclass"]:
        assert f"`{tag}`" in specification and f'{{"{tag}":' in sample


@pytest.mark.parametrize("fresh", [False, True], ids=["sample", "fresh"])
def test_a_reader_that_knows_only_the_specification_gets_the_tensors(tmp_path, fresh):
    folder = save_sample(tmp_path) if fresh else SAMPLE
    content = (folder / MANIFEST).read_bytes()
    manifest = json.loads(content)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(b"".join(content.splitlines(keepends=True)[:-1]))
    assert [manifest[name] for name in ("version", "world_size", "step", "metric")] == [1, 2, 12, "0.25"]
    data = [(folder / shard["name"]).read_bytes() for shard in manifest["shards"]]
    for shard, stored in zip(manifest["shards"], data, strict=True):
        assert xxhash.xxh3_64_hexdigest(stored[: shard["header_size"]]) == shard["header_checksum"]
    tensors = {}
    for entry in (entry for entry in manifest["entries"] if entry["path"][0] == "model"):
        whole = tensors[entry["path"][1]] = torch.zeros(entry["shape"], dtype=getattr(torch, entry["dtype"]))
        for start, shape, shard, offset, checksum in entry["pieces"]:
            box = whole[tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))]
            stored = bytearray(data[shard][offset : offset + box.nbytes])
            assert xxhash.xxh3_64_hexdigest(stored) == checksum
            box.copy_(torch.frombuffer(stored, dtype=whole.dtype).view(shape))
    assert_same(tensors, sample_state(0)["model"])
    pieces = [safetensors.torch.load_file(path) for path in shards(folder)]
    assert torch.equal(pieces[1]["model.layer.weight[0:3,3:5]"], tensors["layer.weight"][:, 3:])


DOCUMENT = json.loads((SAMPLE / MANIFEST).read_bytes()) if SAMPLE.exists() else {}


def edited(folder, path, value):
    """A copy of the sample with one field of its manifest changed, under a valid checksum."""
    document = node = copy.deepcopy(DOCUMENT)
    del document["checksum"]
    for step in path[:-1]:
        node = node[step]
    node[path[-1]] = value
    shutil.copytree(SAMPLE, folder, dirs_exist_ok=True)
    (folder / MANIFEST).write_bytes(_manifest.seal(document))
    return folder


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "file://{}/outside", "a/../../outside"])
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, name):
    shutil.copy(shards(SAMPLE)[0], tmp_path / "outside")
    with pytest.raises(shoal.CorruptCheckpoint, match="not a shard in its own folder"):
        contents(edited(tmp_path / "inner", ["shards", 0, "name"], name.format(tmp_path)))


def test_a_newer_version_is_refused_and_is_not_taken_for_damage(tmp_path):
    edited(tmp_path / "step-00000012", ["version"], 3)
    manager = checkpoint.Manager(tmp_path, keep_last=1)
    with pytest.raises(shoal.Error, match="format version 3.*Upgrade shoal") as caught:
        manager.restore({})
    assert not isinstance(caught.value, shoal.CorruptCheckpoint)
    manager.save(13, {})
    assert len(shards(tmp_path / "step-00000012")) == 2


def test_a_field_that_this_version_does_not_know_is_ignored(tmp_path):
    loaded = contents(edited(tmp_path, ["entries", 0, "later"], 1), only="model")
    assert_same(loaded["model"], sample_state(0)["model"])


def fields(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [found for step, child in children for found in [(*path, step), *fields(child, (*path, step))]]


@settings(max_examples=400)
@given(
    st.sampled_from([path for path in fields(DOCUMENT) if path != ("checksum",)] or [0]),
    st.sampled_from([None, -1, 0, 1, 2**62, 1.5, True, "", "x", [], [[]], {}]),
)
def test_a_wrong_field_is_an_error_of_shoals_own_or_leaves_the_weights_right(tmp_path_factory, path, value):
    folder = edited(tmp_path_factory.getbasetemp() / "wrong-field", path, value)
    state = {"model": {"layer.weight": torch.zeros(3, 5)}, "steps": None, "plain": None}
    try:
        rest = checkpoint.load(state, checkpoint_id=folder, strict=False, allow_pickle=True)
    except shoal.Error as error:
        assert isinstance(error, shoal.CorruptCheckpoint) or "Upgrade" in str(error) or "unpickle" in str(error)
    else:
        skipped = "model.layer.weight" in rest.missing + rest.mismatched
        assert skipped or torch.equal(state["model"]["layer.weight"], torch.arange(15.0).reshape(3, 5))
