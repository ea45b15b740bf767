"""Models, training steps and comparisons that the checkpoint tests share."""

import collections
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shoal import checkpoint

MANIFEST = "shoal-manifest.json"
both_backends = pytest.mark.parametrize("backend", ["gloo", "shoal"])


class Model(nn.Module):
    """7 rows split unevenly, `gain` leaves ranks with nothing, and the head is tied to the embedding."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 6)
        self.up = nn.Linear(6, 8)
        self.down = nn.Linear(8, 6)
        self.gain = nn.Parameter(torch.rand(1))
        self.head = nn.Linear(6, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).relu()) * self.gain)


class Holder:
    """An object that takes whatever `load_state_dict` is given."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Scaled(torch.Tensor):
    """A wrapper subclass of int8 codes and a scale for each row. Its `copy_` always quantizes again, with noise."""

    def __new__(cls, codes, scale, note):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale, note):
        self.codes, self.scale, self.note = codes, scale, note

    @classmethod
    def of(cls, values, note="note"):
        scale = values.abs().amax(1, keepdim=True) / 100 + torch.rand(len(values), 1) / 1e4
        return cls((values / scale).round().to(torch.int8), scale, note)

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.note

    @staticmethod
    def __tensor_unflatten__(inner, note, shape, stride):
        return Scaled(inner["codes"], inner["scale"], note)

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scale}, {self.note!r})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments, options=None):
        first, aten = arguments[0], torch.ops.aten
        if operator in (aten.detach.default, aten.clone.default):
            return cls(first.codes.clone(), first.scale.clone(), first.note)
        values = [each.codes * each.scale if isinstance(each, cls) else each for each in arguments]
        if operator is aten.copy_.default and isinstance(first, cls):
            again = cls.of(values[1])
            first.codes.copy_(again.codes), first.scale.copy_(again.scale)
            return first
        return operator(*values, **options or {})


def parallel(model, layout):
    size = dist.get_world_size() if dist.is_initialized() else 1
    tensor_plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    if layout == "tp":
        return parallelize_module(model, init_device_mesh("cpu", (size,)), tensor_plan)
    if layout in ("hsdp", "fsdp+tp"):
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
        if layout == "hsdp":
            return fully_shard(model, mesh=mesh)
        return fully_shard(parallelize_module(model, mesh["inner"], tensor_plan), mesh=mesh["outer"])
    assert layout == "plain"
    return model


def trainer(seed, layout="plain", optimizer=torch.optim.AdamW):
    model = parallel(Model(seed), layout)
    return {"model": model, "optim": optimizer(model.parameters(), lr=0.01 * (seed + 1), foreach=False)}


def train(state, steps=1):
    tokens = torch.arange(7)
    for _ in range(steps):
        state["optim"].zero_grad()
        nn.functional.cross_entropy(state["model"](tokens), tokens.roll(1)).backward()
        state["optim"].step()
    return state


def gathered(node):
    """A copy of a state with whole, plain tensors, made by torch alone."""
    if isinstance(node, nn.parallel.DistributedDataParallel):
        node = node.module
    if hasattr(node, "state_dict"):
        node = node.state_dict()
    if isinstance(node, dict):
        return {key: gathered(value) for key, value in node.items()}
    if isinstance(node, list):
        return [gathered(value) for value in node]
    if isinstance(node, DTensor):
        node = node.full_tensor()
    return node.detach().clone() if isinstance(node, torch.Tensor) else node


def assert_same(actual, expected, where="state"):
    """The same types, structure and bits."""
    assert type(actual) is type(expected), f"{where}: {actual!r} is not {expected!r}"
    if isinstance(expected, Mapping):
        assert {(type(key), key) for key in actual} == {(type(key), key) for key in expected}, where
        assert type(expected) is not collections.defaultdict or actual.default_factory == expected.default_factory
        assert not isinstance(expected, collections.OrderedDict) or list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, DTensor):
        assert (actual.shape, actual.placements) == (expected.shape, expected.placements), where
        assert_same(actual._local_tensor, expected._local_tensor, where)
    elif isinstance(expected, torch.Tensor) and hasattr(expected, "__tensor_flatten__"):
        assert (actual.shape, actual.__tensor_flatten__()) == (expected.shape, expected.__tensor_flatten__()), where
        for name in expected.__tensor_flatten__()[0]:
            assert_same(getattr(actual, name), getattr(expected, name), f"{where}.{name}")
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}.{index}")
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert _bits(actual) == _bits(expected), where
    else:
        assert actual == expected or repr(actual) == repr(expected), where


def _bits(value):
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if value.is_quantized:
        return _bits(value.dequantize())
    dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach().to_dense())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def contents(path, **options):
    """All that a checkpoint holds."""
    state = {}
    checkpoint.load(state, checkpoint_id=path, no_dist=True, **options)
    return state


def shards(path):
    return sorted(Path(path).glob("*.safetensors"))


def files(path):
    return sorted(os.listdir(path))


def flip(path, offset=-1):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def error_of(call, *arguments, **options):
    """What a call on a rank raises, for the test's own process to look at."""
    with pytest.raises(Exception) as caught:
        call(*arguments, **options)
    return caught.value


class NoCpuGroup(dist.ProcessGroup):
    """As NCCL's groups do, it carries no CPU tensor. With no GPU here, it carries nothing at all."""

    @property
    def _device_types(self):
        return [torch.device("cuda")]

    def _get_backend(self, device):
        return self

    def getBackendName(self):
        return "nocpu"

    def setGroupName(self, name):
        self.name_given = name

    def getGroupName(self):
        return self.name_given


def join_without_cpu(folder, rank, size):
    dist.Backend.register_backend("nocpu", lambda _, rank, size, timeout: NoCpuGroup(rank, size), devices=["cuda"])
    dist.init_process_group("nocpu", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1))
