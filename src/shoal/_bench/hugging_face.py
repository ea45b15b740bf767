"""The contenders of the checkpoint suite's Hugging Face cases. The model is random, so nothing is downloaded."""

import os
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from shoal import checkpoint
from shoal.checkpoint import _export
from shoal.checkpoint._find import require
from shoal.checkpoint._hugging_face import MODEL
from shoal.checkpoint._open import open_source
from shoal.checkpoint._storage import open_folder

_WIDTH, _KEY_WIDTH, _MLP_WIDTH = 576, 192, 1536
_TIED = "lm_head.weight"


def model_like_smollm2(tiny: bool) -> nn.Module:
    """Unless it is tiny, it has the tensors of SmolLM2-135M. It is the same on every rank."""
    layers, vocabulary = (1, 64) if tiny else (30, 49152)

    def layer() -> nn.Module:
        shapes = [(_WIDTH, _WIDTH), (_WIDTH, _KEY_WIDTH), (_WIDTH, _MLP_WIDTH)] * 2 + [(_MLP_WIDTH, _WIDTH)]
        linears = [nn.Linear(*shape, bias=False) for shape in shapes]
        return nn.Sequential(*linears, nn.RMSNorm(_WIDTH), nn.RMSNorm(_WIDTH))

    torch.manual_seed(0)
    model = nn.Module()
    model.embed_tokens = nn.Embedding(vocabulary, _WIDTH)
    model.layers = nn.Sequential(*(layer() for _ in range(layers)))
    model.norm = nn.RMSNorm(_WIDTH)
    model.lm_head = nn.Linear(_WIDTH, vocabulary, bias=False)
    model.lm_head.weight = model.embed_tokens.weight
    return model.bfloat16()


def sharded(model: nn.Module, dtype: torch.dtype, mesh: DeviceMesh) -> nn.Module:
    model.to(dtype)
    for module in (*model.get_submodule("layers").children(), model):
        fully_shard(module, mesh=mesh)
    return model


class Load:
    """From a Hugging Face folder in bfloat16, into a model under FSDP2."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, mesh: DeviceMesh, folder: Path) -> None:
        if dist.get_rank() == 0:
            folder.mkdir(exist_ok=True)
            safetensors.torch.save_file({k: t for k, t in model.state_dict().items() if k != _TIED}, folder / MODEL)
            os.sync()
        dist.barrier()
        self._folder = folder
        self._model = sharded(model, dtype, mesh)
        self._locals = [weight.detach().to_local() for weight in self._model.parameters()]  # type: ignore[attr-defined]
        self._expected = [local.clone() for local in self._locals]
        self.check_and_clear()

    def with_shoal(self, _: object) -> None:
        checkpoint.load(self._model, checkpoint_id=self._folder)

    def with_dcp(self, _: object) -> None:
        state = self._model.state_dict()
        del state[_TIED]  # DCP would miss it in the file
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(self._folder)))

    def check_and_clear(self) -> None:
        for local, expected in zip(self._locals, self._expected, strict=True):
            if not torch.equal(local, expected):
                raise AssertionError("a weight was loaded wrongly")
            local.zero_()


class Export:
    """From a checkpoint to a Hugging Face folder in bfloat16. Only rank 0 works, as only one process would."""

    def __init__(self, state: object, source: Path) -> None:
        checkpoint.save(state, checkpoint_id=source)
        self._source = source

    def with_shoal(self, to: Path) -> None:
        if dist.get_rank() == 0:
            folder = open_folder(self._source)
            source = open_source(folder, require(folder), allow_pickle=False)
            entries = _export.as_one_model(_export.select(source, None))
            _export.Export(source, entries, "bfloat16").to_folder(open_folder(to))

    def in_memory(self, to: Path) -> None:
        if dist.get_rank() == 0:
            to.mkdir()
            safetensors.torch.save_file(self._converted(), to / MODEL)
            with open(to / MODEL, "rb") as file:
                os.fsync(file.fileno())

    def check(self, exported: Path) -> None:
        if dist.get_rank() == 0:
            torch.testing.assert_close(safetensors.torch.load_file(exported / MODEL), self._converted(), rtol=0, atol=0)

    def _converted(self) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = {}
        checkpoint.load(state, checkpoint_id=self._source, no_dist=True)
        return {key: tensor.bfloat16() for key, tensor in state.items() if key != _TIED}
