"""Greedy generation under tensor parallelism: each layer's heads and hidden units are split over the ranks."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn import functional

from shoal._bench import gpt
from shoal._errors import Error

MODEL = "distilbert/distilgpt2"
PROMPT = "A school of fish moves as one because"  # each word is one token
_SPACE = "\u0120"  # in GPT-2's vocabulary

# GPT-2's names for the parts of a `gpt.Block`.
_BLOCK_PARTS = {
    "ln_1": "attention_norm",
    "attn.c_attn": "attention_in",
    "attn.c_proj": "attention_out",
    "ln_2": "mlp.0",
    "mlp.c_fc": "mlp.1",
    "mlp.c_proj": "mlp.3",
}


class Model(NamedTuple):
    weights: dict[str, torch.Tensor]  # with GPT-2's names and layout
    layers: int
    head_width: int
    gelu: str  # its approximation


@dataclass(frozen=True)
class Workload:
    """A step generates a token, which must be the one that a single process gives."""

    load: Callable[[], Model]
    prompt: list[int]
    expected: list[int]

    def __call__(self, group: dist.ProcessGroup) -> Callable[[int], float]:
        generator = Generator(self.load(), self.prompt, group)

        def step(number: int) -> float:
            if (token := generator.next_token()) != self.expected[number]:
                raise Error(f"token {number} is {token}, but one process generates {self.expected[number]}")
            return token

        return step


def with_distilgpt2(tokens: int) -> Workload:
    """Downloads the model."""
    from huggingface_hub import hf_hub_download

    load = partial(_load_distilgpt2, hf_hub_download(MODEL, "model.safetensors"))
    vocabulary = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_bytes())
    prompt = [vocabulary[f"{_SPACE}{word}"] for word in PROMPT.split()]
    alone = Generator(load(), prompt, None)
    return Workload(load, prompt, [alone.next_token() for _ in range(tokens)])


@torch.no_grad()
def with_gpt(model: gpt.GPT, prompt: bytes, most_tokens: int) -> Workload:
    """Stops at the end of the model's context. The tokens to match come from its own `forward`."""
    tokens = list(prompt)
    while len(tokens) < min(len(prompt) + most_tokens, gpt.CONTEXT):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    return Workload(partial(_convert, model), list(prompt), tokens[len(prompt) :])


def _load_distilgpt2(path: str) -> Model:
    from safetensors.torch import load_file

    weights = {name.removeprefix("transformer."): value for name, value in load_file(path).items()}
    weights |= {"lm_head.weight": weights["wte.weight"], "lm_head.bias": torch.zeros(len(weights["wte.weight"]))}
    return Model(weights, layers=6, head_width=64, gelu="tanh")


def _convert(model: gpt.GPT) -> Model:
    state, layers = model.state_dict(), len(model.blocks)
    weights = {"wte.weight": state["tokens.weight"], "wpe.weight": state["positions"]}
    for kind in ("weight", "bias"):
        weights |= {f"ln_f.{kind}": state[f"head.0.{kind}"], f"lm_head.{kind}": state[f"head.1.{kind}"]}
        for layer in range(layers):
            for theirs, ours in _BLOCK_PARTS.items():
                weights[f"h.{layer}.{theirs}.{kind}"] = state[f"blocks.{layer}.{ours}.{kind}"].t().contiguous()
    return Model(weights, layers, head_width=model.tokens.embedding_dim // gpt.HEADS, gelu="none")


class Generator:
    def __init__(self, model: Model, prompt: list[int], group: dist.ProcessGroup | None) -> None:
        self._model, self._group = model, group
        self._rank, self._size = (group.rank(), group.size()) if group else (0, 1)
        self._weights = model.weights
        for layer in range(model.layers):
            self._shard(f"h.{layer}.")
        self._pending = prompt
        self._position = 0
        self._caches: dict[int, torch.Tensor] = {}  # each layer's keys and values

    @torch.no_grad()
    def next_token(self) -> int:
        end = self._position + len(self._pending)
        x = self._weights["wte.weight"][self._pending] + self._weights["wpe.weight"][self._position : end]
        for layer in range(self._model.layers):
            at = f"h.{layer}."
            x = x + self._join(at + "attn.c_proj", self._attend(layer, self._split(at + "attn.c_attn", at + "ln_1", x)))
            hidden = functional.gelu(self._split(at + "mlp.c_fc", at + "ln_2", x), approximate=self._model.gelu)
            x = x + self._join(at + "mlp.c_proj", hidden)
        self._pending, self._position = [self._choose(self._norm("ln_f", x[-1]))], end
        return self._pending[0]

    def _shard(self, at: str) -> None:
        weights = self._weights
        for name, parts in (("attn.c_attn", 3), ("mlp.c_fc", 1)):
            for key in (f"{at}{name}.weight", f"{at}{name}.bias"):
                own = weights[key].unflatten(-1, (parts, self._size, -1))[..., self._rank, :]
                weights[key] = own.flatten(-2).contiguous()
        for key in (f"{at}attn.c_proj.weight", f"{at}mlp.c_proj.weight"):
            weights[key] = weights[key].chunk(self._size)[self._rank]

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _split(self, name: str, norm: str, x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self._weights[f"{name}.bias"], self._norm(norm, x), self._weights[f"{name}.weight"])

    def _join(self, name: str, x: torch.Tensor) -> torch.Tensor:
        share = x @ self._weights[f"{name}.weight"]
        if self._group:
            dist.all_reduce(share, group=self._group)
        return share + self._weights[f"{name}.bias"]

    def _attend(self, layer: int, projected: torch.Tensor) -> torch.Tensor:
        heads = projected.unflatten(-1, (3, -1, self._model.head_width)).permute(1, 2, 0, 3)
        first = layer not in self._caches
        cache = self._caches[layer] = heads[1:] if first else torch.cat([self._caches[layer], heads[1:]], 2)
        attended = functional.scaled_dot_product_attention(heads[0], cache[0], cache[1], is_causal=first)
        return attended.transpose(0, 1).flatten(1)

    def _choose(self, x: torch.Tensor) -> int:
        """Each rank scores its share of the vocabulary, and the best of their best wins."""
        shares, biases = (self._weights[f"lm_head.{kind}"].chunk(self._size) for kind in ("weight", "bias"))
        score, token = (shares[self._rank] @ x + biases[self._rank]).max(0)
        best = torch.zeros(self._size, 2)
        best[self._rank] = torch.stack([score, token + self._rank * len(shares[0])])
        if self._group:
            dist.all_reduce(best, group=self._group)
        return int(best[best[:, 0].argmax(), 1])
