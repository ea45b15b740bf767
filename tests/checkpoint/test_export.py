"""`shoal ckpt export` to Hugging Face folders, and the other commands on them."""

import itertools
import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.testing._internal.two_tensor import TwoTensor

from shoal import _cli, checkpoint
from shoal._bench.ranks import peak_growth_mib
from tests.checkpoint.support import assert_same, contents, files, flip, gathered, shards, train, trainer
from tests.checkpoint.test_command import ckpt  # noqa: F401
from tests.checkpoint.test_safetensors import INDEX, MODEL, as_in_the_hubs_cache, weights, write_sharded
from tests.support.ranks import run_ranks

# ruff: noqa: F811

HF = "--format", "hf"


def as_from_pretrained_reads(folder):
    """None if it would find no model."""
    if (folder / MODEL).exists():
        names = [MODEL]
    elif (folder / INDEX).exists():
        names = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    else:
        return None
    return {key: tensor for name in names for key, tensor in safetensors.torch.load_file(folder / name).items()}


@pytest.mark.parametrize("how", ["save", "async_save"])
def test_a_sharded_state_becomes_shards_and_an_index_with_tied_weights_once(tmp_path, ckpt, how):
    def rank_main(rank):
        state = train(trainer(0, "fsdp"))
        state["model"].register_buffer("twin", torch.ones(2))
        state["model"].register_buffer("equal_but_not_tied", torch.ones(2))
        if future := getattr(checkpoint, how)(state, checkpoint_id=tmp_path / "ckpt"):
            future.result()
        return gathered(state["model"])

    expected, out = run_ranks(2, rank_main, backend="shoal")[0], tmp_path / "out"
    del expected["head.weight"]
    code, output = ckpt("export", tmp_path / "ckpt", out, "--only", "model", *HF, "--max-shard-size", "190")
    assert code == 0 and "config.json" in output
    assert_same(as_from_pretrained_reads(out), expected)
    index, count = json.loads((out / INDEX).read_text()), len(shards(out))
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    assert count > 2 and files(out) == [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] + [INDEX]
    for file in shards(out):
        held = safetensors.torch.load_file(file)
        assert held.keys() == {key for key, name in index["weight_map"].items() if name == file.name}
        assert len(held) == 1 or sum(tensor.nbytes for tensor in held.values()) <= 190
    assert "--only model" in ckpt("export", tmp_path / "ckpt", tmp_path / "all", *HF)[1]


def test_of_a_per_rank_key_a_model_gets_the_first_ranks_copy(tmp_path, ckpt, caplog):
    def rank_main(rank):
        checkpoint.save({"mean": torch.full((2,), rank + 1)}, checkpoint_id=tmp_path / "ckpt", per_rank="mean")

    run_ranks(2, rank_main, backend="shoal")
    assert ckpt("export", tmp_path / "ckpt", tmp_path / "out", *HF)[0] == 0 and "['mean']" in caplog.text
    assert_same(as_from_pretrained_reads(tmp_path / "out"), {"mean": torch.full((2,), 1)})


@pytest.mark.parametrize("words", [(), HF])
def test_every_dtype_that_safetensors_knows_keeps_its_name(tmp_path, ckpt, words):
    state = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        try:
            tensor = torch.randint(2, (2, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)
            if dtype in safetensors.torch._SIZE:
                state[str(dtype).removeprefix("torch.")] = tensor
        except RuntimeError:
            continue
    assert {"float4_e2m1fn_x2", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "uint64"} < state.keys()
    checkpoint.save(state, checkpoint_id=tmp_path / "ckpt")
    assert ckpt("export", tmp_path / "ckpt", tmp_path / "out", *words)[0] == 0
    assert_same(safetensors.torch.load_file(tmp_path / "out" / MODEL if words else tmp_path / "out"), state)
    safetensors.torch.save_file(state, tmp_path / MODEL)
    assert_same(contents(tmp_path / MODEL), state)


def test_a_dtype_that_safetensors_lacks_is_exported_as_bytes_with_a_warning(tmp_path, ckpt, caplog):
    tensor = torch.rand(3, dtype=torch.complex128)
    checkpoint.save({"w": tensor}, checkpoint_id=tmp_path)
    assert ckpt("export", tmp_path, tmp_path / "out")[0] == 0 and "as bytes: ['w']" in caplog.text
    assert torch.equal(safetensors.torch.load_file(tmp_path / "out")["w"].view(torch.complex128)[:, 0], tensor)


@pytest.mark.parametrize(
    ("word", "dtype"), [("bfloat16", torch.bfloat16), ("FP16", torch.float16), ("torch.float64", torch.float64)]
)
def test_dtype_converts_the_floats_and_warns_of_overflow(tmp_path, ckpt, caplog, word, dtype):
    floats = {"big": torch.tensor([torch.nan, 1e6]), "mask": torch.tensor(-torch.inf), "w": torch.rand(700, 700)}
    others = {"count": torch.arange(3), "quantized": torch.ones(3).to(torch.float8_e4m3fn)}
    checkpoint.save(floats | others, checkpoint_id=tmp_path / "ckpt")
    assert ckpt("export", tmp_path / "ckpt", tmp_path / "out", *HF, "--dtype", word)[0] == 0
    assert_same(as_from_pretrained_reads(tmp_path / "out"), {k: t.to(dtype) for k, t in floats.items()} | others)
    warned = [record.getMessage().split(": ")[1] for record in caplog.records]
    assert warned == (["big (torch.float32 to torch.float16)"] if dtype is torch.float16 else [])


@pytest.mark.parametrize(("size", "count"), [("2KB", 4), ("2 KiB", 2), ("3.1kb", 2), ("4096", 1), ("5G", 1)])
def test_a_shard_size_is_read_as_people_write_it(tmp_path, ckpt, size, count):
    checkpoint.save({name: torch.ones(256) for name in "abcd"}, checkpoint_id=tmp_path / "ckpt")
    assert ckpt("export", tmp_path / "ckpt", tmp_path / "out", *HF, "--max-shard-size", size)[0] == 0
    assert len(shards(tmp_path / "out")) == count


def test_mistaken_options_are_refused(tmp_path, ckpt, capsys):
    source, out = tmp_path / "ckpt", tmp_path / "out"
    checkpoint.save({"w": torch.ones(1), "epoch": 1, "\udc80": {"a": torch.ones(1)}}, checkpoint_id=source)
    (source / "empty").mkdir()
    for option, word in (("--max-shard-size", "0"), ("--max-shard-size", "5,5GB"), ("--dtype", "int8")):
        with pytest.raises(SystemExit):
            ckpt("export", source, out, *HF, option, word)
        assert repr(word) in capsys.readouterr().err
    for words, cure in [
        ((out, "--max-shard-size", "1GB"), "needs --format hf"),
        ((source / "empty",), "pass --format hf"),
        ((out,), "cannot hold the name"),
        ((out, *HF, "--only", "epoch"), "no tensor"),
        ((source, *HF, "--only", "w"), "its own folder"),
        ((shards(source)[0], *HF, "--only", "w"), "is a file"),
    ]:
        code, output = ckpt("export", source, *words)
        assert code == 1 and cure in output and files(tmp_path) == ["ckpt"]


@pytest.mark.parametrize("words", [(), HF])
def test_a_header_past_the_formats_limit_is_refused(tmp_path, ckpt, words):
    checkpoint.save({"w": torch.ones(1), "log": "x" * 10**8}, checkpoint_id=tmp_path / "ckpt")
    code, output = ckpt("export", tmp_path / "ckpt", tmp_path / "out", *words)
    assert code == 1 and "allows 100000000" in output and "'log'" in output and files(tmp_path) == ["ckpt"]


@pytest.mark.parametrize(("old_size", "new_size"), [("300", "300"), ("200", "300"), ("1GB", "300"), ("300", "1GB")])
def test_an_export_that_dies_at_any_step_leaves_the_old_model_the_new_or_none(tmp_path, ckpt, old_size, new_size):
    out = tmp_path / "out"
    for name, seed in (("old", 1), ("new", 2)):
        checkpoint.save(weights(seed), checkpoint_id=tmp_path / name)

    def export(name, size):
        return _cli.main(["ckpt", "export", str(tmp_path / name), str(out), *HF, "--max-shard-size", size, "--force"])

    def die_at_each_step(rank):
        states = []
        for fatal in itertools.count():
            assert export("old", old_size) == 0
            assert not [name for name in files(out) if name.startswith(".model")]
            if (child := os.fork()) == 0:
                steps = itertools.count()
                changes = ("os.remove", "os.rename")
                sys.addaudithook(lambda event, _: event in changes and next(steps) == fatal and os._exit(9))  # noqa: B023
                os._exit(export("new", new_size))
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            states.append(theirs := as_from_pretrained_reads(out))
            if theirs is None:
                with pytest.raises(FileNotFoundError):
                    contents(out)
            else:
                assert_same(contents(out), theirs)
            if code != 9:
                return states

    ages = []
    for state in run_ranks(1, die_at_each_step)[0]:
        ages.append(state and (1 if torch.equal(state["gain"], weights(1)["gain"]) else 2))
        assert_same(state, ages[-1] and weights(ages[-1]))
    assert [age for age, _ in itertools.groupby(ages)] == [1, None, 2]
    assert {file.name for file in shards(out)} == set(json.loads((out / INDEX).read_text())["weight_map"].values())


def test_a_failed_export_leaves_the_old_model_and_a_good_one_leaves_other_files(tmp_path, ckpt):
    source, out = tmp_path / "ckpt", tmp_path / "out"
    out.mkdir()
    write_sharded(out, weights(1))
    (out / "adapter_model.safetensors").touch()
    checkpoint.save(weights(2), checkpoint_id=source)
    before = files(out)
    assert "--force" in ckpt("export", source, out, *HF)[1]
    flip(shards(source)[0])
    assert "checksum" in ckpt("export", source, out, *HF, "--force", "--max-shard-size", "200")[1]
    assert files(out) == before
    assert_same(contents(out), weights(1))
    flip(shards(source)[0])
    assert ckpt("export", source, out, *HF, "--force")[0] == 0
    assert files(out) == ["adapter_model.safetensors", MODEL, INDEX]
    assert_same(as_from_pretrained_reads(out), weights(2))


@pytest.mark.parametrize("kind", ["shoal", "dcp", "safetensors"])
def test_export_never_holds_a_large_tensor_whole(tmp_path, kind):
    def rank_main(rank):
        state, source = {"w": torch.ones(300, 1 << 18)}, tmp_path / "ckpt"
        if kind == "safetensors":
            safetensors.torch.save_file(state, source)
        else:
            (checkpoint if kind == "shoal" else dcp).save(state, checkpoint_id=source)
        codes, words = [], ["ckpt", "export", str(source), str(tmp_path / "out"), *HF, "--dtype", "bf16"]
        return peak_growth_mib(lambda: codes.append(_cli.main(words))), codes

    ((peak, codes),) = run_ranks(1, rank_main, backend="gloo")
    assert codes == [0] and peak < 192


def test_every_command_takes_a_folder_of_the_hubs_cache_or_a_file(tmp_path, ckpt):
    (cache := tmp_path / "cache").mkdir()
    write_sharded(cache, weights())
    (cache / "config.json").write_text("{}")
    folder, file = as_in_the_hubs_cache(cache), tmp_path / "one.safetensors"
    safetensors.torch.save_file(weights(), file)
    for place in (folder, folder.parent, file):
        assert [line.split()[1:3] for line in ckpt("ls", place)[1].splitlines()[1:]] == [["safetensors", "6"]]
        code, output = ckpt("verify", place)
        assert code == 0 and ": ok" in output and "no checksums" in output
    for number, place in enumerate((folder, file)):
        assert "up.weight float32[8, 6] 192 B" in " ".join(ckpt("show", place)[1].split())
        assert ckpt("import", place, tmp_path / f"in{number}")[0] == 0
        assert_same(contents(tmp_path / f"in{number}"), weights())
        assert ckpt("export", place, tmp_path / f"out{number}", *HF)[0] == 0
        assert_same(as_from_pretrained_reads(tmp_path / f"out{number}"), weights())
    assert (tmp_path / "out0" / "config.json").read_text() == "{}"
    assert ckpt("diff", folder, file)[0] == ckpt("diff", file, tmp_path / "in0")[0] == 0
    safetensors.torch.save_file(weights() | {"gain": torch.tensor([5.0])}, file)
    assert ckpt("diff", folder, file)[1].startswith("gain: 1 of 1 elements differ")
    os.truncate(shards(folder)[0], shards(folder)[0].stat().st_size - 1)
    code, output = ckpt("verify", folder)
    assert code == 1 and f"{shards(folder)[0]} is damaged" in output


def test_an_export_of_a_whole_state_is_the_same_state(tmp_path, ckpt):
    state = gathered(train(trainer(0)))
    checkpoint.save(state, checkpoint_id=tmp_path)
    assert ckpt("export", tmp_path, tmp_path / "out")[0] == ckpt("diff", tmp_path, tmp_path / "out")[0] == 0
    assert_same(contents(tmp_path / "out"), state)


def test_a_model_in_a_runs_folder_does_not_hide_its_steps(tmp_path, ckpt):
    checkpoint.Manager(tmp_path).save(1, weights())
    assert ckpt("export", tmp_path / "step-00000001", tmp_path, *HF)[0] == 0
    assert [line.split()[1] for line in ckpt("ls", tmp_path)[1].splitlines()[1:]] == ["safetensors", "whole"]


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "utf-8"])
def test_every_command_shows_names_as_text_in_any_encoding(tmp_path, encoding):
    name = "é日\x1b[2J\x9b\n\u202e"
    first, second, damaged = (tmp_path / f"{name}\udcff{number}" for number in range(3))
    for place, fill in ((first, 1), (second, 2), (damaged, 3)):
        checkpoint.save({name: torch.full((2,), fill)}, checkpoint_id=place)
    flip(shards(damaged)[0])
    commands = [
        (0, "ls", tmp_path),
        (0, "show", first),
        (1, "verify", tmp_path),
        (1, "diff", first, second),
        (0, "export", first, tmp_path / name),
        (1, "export", first, tmp_path / name),
        (1, "export", damaged, first / "out"),
        (0, "import", tmp_path / name, second, "--force"),
        (1, "show", first / "absent"),
    ]
    script = (
        "from shoal._cli import main\n"
        f"for code, *words in {[[code, *map(str, words)] for code, *words in commands]!a}:\n"
        "    assert main(['ckpt', *words]) == code, words\n"
        "    print('<end>', flush=True)"
    )
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, stderr=subprocess.STDOUT)
    text, start = output.decode(encoding), "é日".encode(encoding, "backslashreplace").decode(encoding)
    assert text.replace("\n", "").isprintable()
    assert [f"{start}\\x1b[2J\\x9b\\n\\u202e" in part for part in text.split("<end>")[:-1]] == [True] * len(commands)


def test_a_tensor_subclass_is_shown_compared_and_exported_but_not_as_a_model(tmp_path, ckpt):
    for name, fill in (("a", 1.0), ("b", 2.0)):
        state = {"w": TwoTensor(torch.ones(2), torch.full((2,), fill))}
        checkpoint.save(state, checkpoint_id=tmp_path / name)
    assert "w.b float32[2]" in " ".join(ckpt("show", tmp_path / "a")[1].split())
    assert ckpt("diff", tmp_path / "a", tmp_path / "b") == (1, "w.b: 2 of 2 elements differ, by up to 1\n")
    code, output = ckpt("export", tmp_path / "b", tmp_path / "out", *HF)
    assert code == 1 and "'w' is a tensor subclass" in output
    assert ckpt("export", tmp_path / "b", tmp_path / "file")[0] == 0
    assert ckpt("import", tmp_path / "file", tmp_path / "c")[0] == 0
    for place in ("file", "c"):
        state = {"w": TwoTensor(torch.zeros(2), torch.zeros(2))}
        checkpoint.load(state, checkpoint_id=tmp_path / place)
        assert state["w"].a.tolist() == [1, 1] and state["w"].b.tolist() == [2, 2]


def test_a_model_is_exported_without_the_prefixes_of_torch_compile(tmp_path, ckpt):
    plain = torch.nn.Sequential(torch.nn.Linear(2, 2))
    compiled = torch.compile(torch.nn.Sequential(torch.compile(plain[0], backend="eager")), backend="eager")
    checkpoint.save({"model": compiled.state_dict()}, checkpoint_id=tmp_path / "ckpt")
    assert ckpt("export", tmp_path / "ckpt", tmp_path / "out", "--only", "model", *HF)[0] == 0
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), plain.state_dict())
