"""The small GPT that the benchmarks and the demo train, its text, and one step of training it."""

import functools
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 128  # a token is an ASCII character
CONTEXT = 64
SEQUENCES = 4  # for each rank and step
_LAYERS = HEADS = 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(_LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        scores = self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))
        return scores.clone()  # FSDP2 wants no view


@functools.cache
def corpus() -> torch.Tensor:
    """Real text that needs no download: the topics of Python's built-in help."""
    return torch.tensor(list("\n".join(topics.values()).encode("ascii", "replace")))


def batch(step: int, rank: int, sequences: int = SEQUENCES) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and targets. They depend on the step and rank alone, so a resumed run sees the same ones."""
    generator = torch.Generator().manual_seed(step * 4096 + rank)
    starts = torch.randint(len(corpus()) - CONTEXT, (sequences, 1), generator=generator)
    tokens = corpus()[starts + torch.arange(CONTEXT + 1)]
    return tokens[:, :-1], tokens[:, 1:]


def new_model(width: int = 192) -> GPT:
    """The same weights every time."""
    torch.manual_seed(0)
    return GPT(width)


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def loss_of(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int, rank: int) -> float:
    """Returns this rank's loss."""
    inputs, targets = batch(step, rank)
    optimizer.zero_grad()
    loss = loss_of(model, inputs, targets)
    loss.backward()
    optimizer.step()
    return loss.item()
