"""From a Hugging Face folder, through training under FSDP2, and back to `from_pretrained`."""

import os
import shlex

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from shoal import _cli, checkpoint
from tests.checkpoint.support import shards
from tests.support.docs import examples
from tests.support.ranks import run_ranks


def logits(model, tokens):
    with torch.no_grad():
        return model.eval()(tokens).logits


def round_trip(pretrained, folder, shard_size):
    import transformers

    models = transformers.AutoModelForCausalLM
    tokens = torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(0))

    def rank_main(rank):
        import transformers

        config = transformers.AutoConfig.from_pretrained(pretrained)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        checkpoint.load(model, checkpoint_id=pretrained)
        before = logits(model, tokens)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        own = tokens[rank : rank + 1]
        for _ in range(3):
            optimizer.zero_grad()
            model.train()(own, labels=own).loss.backward()
            optimizer.step()
        checkpoint.save({"model": model, "optim": optimizer}, checkpoint_id=folder / "ckpt")
        if rank == 0:
            config.save_pretrained(folder / "ckpt")
        return before, logits(model, tokens)

    before, after = run_ranks(2, rank_main, backend="shoal", timeout=600, group_timeout=600)[0]
    assert (before - after).abs().max() > 0.01
    torch.testing.assert_close(before, logits(models.from_pretrained(pretrained, dtype=torch.float32), tokens))
    for dtype in ("float32", "bfloat16"):
        words = ["--only", "model", "--format", "hf", "--max-shard-size", shard_size, "--dtype", dtype]
        assert _cli.main(["ckpt", "export", str(folder / "ckpt"), str(folder / dtype), *words]) == 0
    assert len(shards(folder / "float32")) > 1
    exported, report = models.from_pretrained(folder / "float32", dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()) and exported.lm_head.weight is exported.model.embed_tokens.weight
    torch.testing.assert_close(after, logits(exported, tokens))
    narrow = models.from_pretrained(folder / "bfloat16", dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(narrow, exported.bfloat16().state_dict(), rtol=0, atol=0)


@pytest.fixture
def one_thread():
    """As the ranks have, so that sums are taken in the same order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, tie_word_embeddings=True, **sizes))
    folder = tmp_path_factory.mktemp("pretrained")
    model.bfloat16().save_pretrained(folder, max_shard_size="20KB")
    return folder


def test_a_tiny_llama_gives_the_same_logits_after_the_round_trip(tiny_llama, tmp_path, one_thread):
    round_trip(tiny_llama, tmp_path, "30KB")


def test_the_manuals_examples_run_with_a_tiny_llama_for_the_download(tiny_llama, tmp_path, monkeypatch):
    import transformers

    page = "docs/checkpoint-tools.md"
    load, reload, save = examples(page)

    def rank_main(rank):
        import huggingface_hub

        os.chdir(tmp_path)
        huggingface_hub.snapshot_download = lambda *_, **__: str(tiny_llama)
        exec(load + save, {})

    run_ranks(2, rank_main, backend="shoal")
    monkeypatch.chdir(tmp_path)
    for line in "".join(examples(page, "sh")).splitlines():
        assert _cli.main(shlex.split(line, comments=True)[1:]) == 0, line
    exec(reload, names := {"AutoModelForCausalLM": transformers.AutoModelForCausalLM})
    original = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    torch.testing.assert_close(names["tuned"].state_dict(), original.state_dict(), rtol=0, atol=0, check_dtype=False)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_smollm2_gives_the_same_logits_after_the_round_trip(tmp_path, one_thread):
    from huggingface_hub import snapshot_download

    pretrained = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["config.json", "*.safetensors"])
    round_trip(pretrained, tmp_path, "200MB")
