"""Loading from safetensors files and Hugging Face folders, with the safetensors library and DCP as references."""

import json
import re
import struct
import tempfile
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shoal
from shoal import checkpoint
from shoal.checkpoint import _dcp_parts, _runs
from shoal.checkpoint._find import require
from shoal.checkpoint._open import open_source
from shoal.checkpoint._storage import open_folder
from tests.checkpoint.support import Model, assert_same, contents, files, flip, gathered, parallel, train, trainer
from tests.support.ranks import run_ranks

MODEL, INDEX = "model.safetensors", "model.safetensors.index.json"


def weights(seed=1):
    """Those of a `Model`, with the tied head left out."""
    return {name: tensor for name, tensor in gathered(Model(seed)).items() if name != "head.weight"}


def write_sharded(folder, tensors):
    weight_map = {key: f"model-{number % 2 + 1:05}-of-00002.safetensors" for number, key in enumerate(tensors)}
    for file in set(weight_map.values()):
        safetensors.torch.save_file({k: t for k, t in tensors.items() if weight_map[k] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return weight_map


def as_in_the_hubs_cache(folder):
    """Moves the files to blobs without names, and returns a folder of links to them."""
    names, snapshot = files(folder), folder / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (folder / "blobs").mkdir()
    for number, name in enumerate(names):
        (folder / name).rename(folder / "blobs" / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    return snapshot


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_folder_or_its_file_loads_however_it_is_named(tmp_path, sharded, linked):
    write_sharded(tmp_path, weights()) if sharded else safetensors.torch.save_file(weights(), tmp_path / MODEL)
    folder = as_in_the_hubs_cache(tmp_path) if linked else tmp_path
    for place in (folder, f"{folder}/", f"file://{folder}", folder / (INDEX if sharded else MODEL)):
        assert_same(contents(place), weights())
    for storage in (dcp.HuggingFaceStorageReader(str(folder)), dcp.HuggingFaceStorageWriter(str(folder))):
        assert_same(contents(None, storage_reader=storage), weights())


def test_a_store_with_no_folders_is_read_too(tmp_path):
    write_sharded(tmp_path, weights())
    url = f"memory://{tmp_path.name}"
    for name in files(tmp_path):
        fsspec.filesystem("memory").pipe_file(f"{url}/{name}", (tmp_path / name).read_bytes())
    assert_same(contents(url), weights())
    assert_same(contents(f"{url}/{INDEX}"), weights())


@pytest.mark.parametrize(("layout", "size"), [("ddp", 2), ("fsdp", 3), ("fsdp+tp", 4)])
def test_a_sharded_model_loads_with_its_tied_weight_held_once(tmp_path, layout, size):
    write_sharded(tmp_path, {name: tensor.bfloat16() for name, tensor in weights().items()})

    def rank_main(rank):
        first, second = (parallel(Model(seed), layout) for seed in (2, 3))
        checkpoint.load(first, checkpoint_id=tmp_path)
        checkpoint.load(getattr(second, "module", second).state_dict(), checkpoint_id=tmp_path)
        return gathered([first, second])

    for models in run_ranks(size, rank_main, backend="shoal"):
        assert_same(models, [gathered(Model(1).bfloat16().float())] * 2)


@pytest.mark.parametrize("dim", [0, 1])
def test_each_rank_reads_only_its_own_part(tmp_path, dim):
    tensor = torch.rand(1024, 1024)
    safetensors.torch.save_file({"w": tensor}, tmp_path / MODEL)

    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    def rank_main(rank):
        state = {"w": distribute_tensor(torch.zeros(1024, 1024), init_device_mesh("cpu", (2,)), [Shard(dim)])}
        checkpoint.load(state, checkpoint_id=tmp_path)  # imports what it needs
        before = bytes_read()
        checkpoint.load(state, checkpoint_id=tmp_path)
        return bytes_read() - before, state["w"].to_local()

    for rank, (count, local) in enumerate(run_ranks(2, rank_main, backend="shoal")):
        assert 0.5 <= count / tensor.nbytes < 0.51 and torch.equal(local, tensor.chunk(2, dim)[rank])


@pytest.mark.parametrize("kind", ["safetensors", "dcp"])
@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.data(), st.lists(st.integers(1, 6), max_size=4), st.integers(1, 40), st.integers(0, 12))
def test_any_box_reads_as_a_slice_would(kind, data, shape, read_elements, gap_elements):
    tensor = torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)
    tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))  # DCP stores the strides
    start = tuple(data.draw(st.integers(0, size - 1)) for size in tensor.shape)
    sizes = tuple(data.draw(st.integers(1, size - at)) for at, size in zip(start, tensor.shape, strict=True))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_runs, "_LOCAL_READ_BYTES", 4 * read_elements)
        patch.setattr(_runs, "_LOCAL_GAP_BYTES", 4 * gap_elements)
        patch.setattr(_dcp_parts, "_LARGE_BYTES", 0)
        if kind == "dcp":
            dcp.save({"w": tensor}, storage_writer=dcp.FileSystemWriter(folder, sync_files=False), no_dist=True)
        else:
            safetensors.torch.save_file({"w": tensor.contiguous()}, f"{folder}/{MODEL}")
        source = open_source(open_folder(folder), require(open_folder(folder)), allow_pickle=False)
        (entry,) = source.entries
        assert all(torch.Size(piece.box[1]).numel() <= read_elements for piece in source.pieces(entry, (start, sizes)))
        expected = tensor[tuple(slice(at, at + size) for at, size in zip(start, sizes, strict=True))]
        assert torch.equal(source.read(entry, (start, sizes)), expected)


def test_a_chunk_of_dcps_that_is_read_in_parts_is_checked_all_the_same(tmp_path):
    state = {"w": torch.rand(3, 1 << 20), "conjugate": torch.rand(1 << 20, dtype=torch.complex64).conj()}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    assert_same(contents(tmp_path), state)
    flip(tmp_path / "__0_0.distcp", 1 << 20)
    with pytest.raises(shoal.CorruptCheckpoint, match="checksum"):
        contents(tmp_path)


@pytest.mark.parametrize("consolidated", [False, True])
def test_what_dcps_writer_wrote_from_several_ranks_loads(tmp_path, consolidated):
    def rank_main(rank):
        state = parallel(Model(1), "fsdp").state_dict()
        del state["gain"], state["head.weight"]  # DCP takes neither a rank with no rows nor tied weights
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True, enable_consolidation=consolidated)
        dcp.save(state, storage_writer=writer)
        return gathered(state)

    expected = run_ranks(2, rank_main, backend="gloo")[0]
    assert_same(contents(tmp_path), expected)
    if not consolidated:
        (tmp_path / files(tmp_path)[0]).unlink()
        with pytest.raises(shoal.CorruptCheckpoint, match="do not hold each element"):
            contents(tmp_path)


@pytest.mark.parametrize("how", ["save", "async_save"])
def test_a_save_through_dcps_writer_makes_a_hugging_face_folder(tmp_path, how):
    def rank_main(rank):
        state = trainer(0, "fsdp")
        for options in ({}, {"save_distributed": True, "enable_consolidation": True}):
            writer = dcp.HuggingFaceStorageWriter(str(tmp_path), **options)
            if future := getattr(checkpoint, how)(train(state)["model"].state_dict(), storage_writer=writer):
                future.result()
        return gathered(state["model"])

    expected = run_ranks(2, rank_main, backend="shoal")[0]
    del expected["head.weight"]
    assert files(tmp_path) == [MODEL, INDEX]
    assert_same(safetensors.torch.load_file(tmp_path / MODEL), expected)


def test_a_whole_training_state_comes_back_from_a_save_through_dcps_writer(tmp_path):
    state, fresh = train(trainer(0)) | {"notes": {"a": [{"b": 1}]}}, trainer(1) | {"notes": {}}
    checkpoint.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    checkpoint.load(fresh, checkpoint_id=tmp_path)
    assert_same(gathered(fresh), gathered(state))


def test_a_checkpoint_beside_the_weights_counts_unless_dcps_reader_is_given(tmp_path):
    safetensors.torch.save_file(weights(1), tmp_path / MODEL)
    checkpoint.save(weights(2), checkpoint_id=tmp_path)
    assert_same(contents(tmp_path), weights(2))
    assert_same(contents(None, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path))), weights(1))
    with pytest.raises(shoal.Error, match="its own folder"):
        checkpoint.save(weights(3), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))


def test_a_model_file_counts_before_an_index_as_in_from_pretrained(tmp_path):
    write_sharded(tmp_path, weights(1))
    safetensors.torch.save_file(weights(2), tmp_path / MODEL)
    assert_same(contents(tmp_path), weights(2))


def record(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def raw(header, data=b"1234"):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


BAD_FILES = {
    "empty": (b"", "no header"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "endless header": (b"\xff" * 64, "the file has 64"),
    "not json": (raw(b"{"), "Expecting"),
    "not utf-8": (raw(b'{"\xff": 1}'), "utf-8"),
    "deep": (raw(b"[" * 100_000), "while decoding a JSON array"),
    "a list": (raw([]), "Expected `object`"),
    "twice": (raw(b'{"w": 1, "w": 2}'), "'w' twice"),
    "cut": (raw({"w": record()}, b"12"), "its header describes"),
    "padded": (raw({"w": record()}, b"123456"), "its header describes"),
    "overlap": (raw({"v": record(), "w": record()}), "'w' overlaps"),
    "negative": (raw({"w": record(shape=(-2, -2))}), "'w' is described wrongly"),
    "many dimensions": (raw({"w": record(shape=[1 << 62] * 100_000)}), "'w' is described wrongly"),
    "vast": (raw({"w": record(shape=(1 << 40,))}), "do not fit"),
    "vast and empty": (raw({"w": record(shape=(1 << 62, 1 << 62, 0), offsets=(0, 0))}, b""), "do not fit"),
    "unknown dtype": (raw({"w": record("F6_E2M3")}), "'F6_E2M3'"),
    "odd float4": (raw({"w": record("F4", (8, 1))}), "in pairs"),
    "metadata": (raw({"__metadata__": {"a": 1}, "w": record()}), "Expected `str`"),
    "path": (raw({"__metadata__": {"path:w": "[[]]"}, "w": record()}), "damaged metadata"),
    "offsets": (raw({"__metadata__": {"DCP_SHARDING_INFO": "[]"}, "w": record()}), "damaged metadata"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named_with_the_reason(tmp_path, case):
    content, reason = BAD_FILES[case]
    (tmp_path / MODEL).write_bytes(content)
    for place in (tmp_path, tmp_path / MODEL):
        with pytest.raises(shoal.Error, match=f"{MODEL}.*{re.escape(reason)}"):
            contents(place)


def test_a_header_past_the_formats_limit_is_not_read(tmp_path):
    with open(tmp_path / MODEL, "wb") as file:
        file.write(struct.pack("<Q", 1 << 36))
        file.truncate(1 << 37)
    with pytest.raises(shoal.CorruptCheckpoint, match="the format allows 100000000"):
        contents(tmp_path)


@pytest.mark.parametrize(
    ("weight_map", "reason"),
    [
        (None, "Expected `object`"),
        ({}, "length >= 1"),
        ({"gain": 1}, "Expected `str`"),
        ({"gain": "../outside.safetensors"}, "not in its own folder"),
        ({"gain": "a/../../outside.safetensors"}, "not in its own folder"),
        ({"gain": "/outside.safetensors"}, "not in its own folder"),
        ({"gain": ""}, "not in its own folder"),
        ({"gain": "a\0"}, "not in its own folder"),
        ({"gain": "absent.safetensors"}, "absent.safetensors is missing"),
        ({"gain": "inside.safetensors/a"}, "inside.safetensors/a is missing"),
        ({"absent": "inside.safetensors"}, "lacks the tensor 'absent'"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, weight_map, reason):
    (folder := tmp_path / "model").mkdir()
    for file in (tmp_path / "outside.safetensors", folder / "inside.safetensors"):
        safetensors.torch.save_file(weights(), file)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(shoal.CorruptCheckpoint, match=reason):
        contents(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_again_loads(tmp_path, encoding):
    weight_map = {key: f"./{file}" for key, file in write_sharded(tmp_path, weights()).items()}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=1), encoding, newline="\r\n")
    assert_same(contents(tmp_path), weights())


@pytest.mark.parametrize("lost", [0, 2])
def test_a_link_to_a_lost_blob_is_damage(tmp_path, lost):
    write_sharded(tmp_path, weights())
    snapshot = as_in_the_hubs_cache(tmp_path)
    (tmp_path / "blobs" / str(lost)).unlink()
    with pytest.raises(shoal.CorruptCheckpoint, match=f"{files(snapshot)[lost]}.* missing"):
        contents(snapshot)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("adapter_model.safetensors", "Name the file"),
        ("model-00001-of-00002.safetensors", "no index"),
        ("pytorch_model.bin", "save_pretrained"),
        ("snapshots", "hub's cache"),
    ],
)
def test_a_folder_with_no_model_says_what_it_holds(tmp_path, name, advice):
    (tmp_path / name).touch()
    with pytest.raises(FileNotFoundError, match=advice):
        contents(tmp_path)


def test_a_model_under_fsdp2_computes_with_the_loaded_weights_and_its_own_hooks_run(tmp_path):
    write_sharded(tmp_path, weights())
    tokens = torch.arange(7)

    def rank_main(rank):
        with torch.device("meta"):
            unused = parallel(Model(2), "fsdp")
        trained, unsharded, hooked = (train(trainer(2, "fsdp"))["model"] for _ in range(3))
        unsharded.unshard()
        calls = []
        hooked.up.register_load_state_dict_post_hook(lambda *_: calls.append(rank))
        models = [unused.to_empty(device="cpu"), trained, unsharded, hooked]
        for model in models:
            checkpoint.load(model, checkpoint_id=tmp_path)
        return [model(tokens).detach() for model in models], calls

    for rank, (outputs, calls) in enumerate(run_ranks(2, rank_main, backend="shoal")):
        torch.testing.assert_close(outputs, [Model(1)(tokens)] * 4)
        assert calls == [rank]
