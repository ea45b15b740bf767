"""Greedy generation with distilgpt2, with each layer's heads and hidden units split over the ranks."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

from shoal._errors import Error

MODEL = "distilbert/distilgpt2"
PROMPT = "A school of fish moves as one because"  # each word is one token
_SPACE = "\u0120"  # in GPT-2's vocabulary
_LAYERS, _HEAD_WIDTH = 6, 64


class Workload:
    """Downloads the model, and generates in one process the tokens that the ranks must then match."""

    def __init__(self, tokens: int) -> None:
        from huggingface_hub import hf_hub_download

        self._path = hf_hub_download(MODEL, "model.safetensors")
        vocabulary = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_bytes())
        self._prompt = [vocabulary[f"{_SPACE}{word}"] for word in PROMPT.split()]
        alone = Generator(self._path, self._prompt, None)
        self.expected = [alone.next_token() for _ in range(tokens)]

    def __call__(self, group: dist.ProcessGroup) -> Callable[[int], float]:
        generator = Generator(self._path, self._prompt, group)

        def step(number: int) -> float:
            if (token := generator.next_token()) != self.expected[number]:
                raise Error(f"token {number} is {token}, but one process generates {self.expected[number]}")
            return token

        return step


class Generator:
    def __init__(self, path: str, prompt: list[int], group: dist.ProcessGroup | None) -> None:
        from safetensors.torch import load_file

        self._group = group
        self._rank, self._size = (group.rank(), group.size()) if group else (0, 1)
        self._weights = {name.removeprefix("transformer."): value for name, value in load_file(path).items()}
        for layer in range(_LAYERS):
            self._shard(f"h.{layer}.")
        self._pending = prompt
        self._position = 0
        self._caches: dict[int, torch.Tensor] = {}  # each layer's keys and values

    @torch.no_grad()
    def next_token(self) -> int:
        end = self._position + len(self._pending)
        x = self._weights["wte.weight"][self._pending] + self._weights["wpe.weight"][self._position : end]
        for layer in range(_LAYERS):
            at = f"h.{layer}."
            x = x + self._join(at + "attn.c_proj", self._attend(layer, self._split(at + "attn.c_attn", at + "ln_1", x)))
            hidden = functional.gelu(self._split(at + "mlp.c_fc", at + "ln_2", x), approximate="tanh")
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
        partial = x @ self._weights[f"{name}.weight"]
        if self._group:
            dist.all_reduce(partial, group=self._group)
        return partial + self._weights[f"{name}.bias"]

    def _attend(self, layer: int, projected: torch.Tensor) -> torch.Tensor:
        heads = projected.unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(1, 2, 0, 3)
        first = layer not in self._caches
        cache = self._caches[layer] = heads[1:] if first else torch.cat([self._caches[layer], heads[1:]], 2)
        attended = functional.scaled_dot_product_attention(heads[0], cache[0], cache[1], is_causal=first)
        return attended.transpose(0, 1).flatten(1)

    def _choose(self, x: torch.Tensor) -> int:
        """Each rank scores its share of the vocabulary, and the best of their best wins."""
        shares = self._weights["wte.weight"].chunk(self._size)
        score, token = (shares[self._rank] @ x).max(0)
        best = torch.zeros(self._size, 2)
        best[self._rank] = torch.stack([score, token + self._rank * len(shares[0])])
        if self._group:
            dist.all_reduce(best, group=self._group)
        return int(best[best[:, 0].argmax(), 1])
