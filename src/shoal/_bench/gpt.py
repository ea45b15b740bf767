"""The small GPT that the benchmarks and the demo train, and one step of training it."""

import torch
from torch import nn
from torch.nn import functional

from shoal._bench import text

CONTEXT = 64
SEQUENCES = 4  # for each rank and step


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int = 192, layers: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(text.VOCABULARY, width)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, text.VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        scores = self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))
        return scores.clone()  # FSDP2 wants no view


def new_model(width: int = 192, layers: int = 4) -> GPT:
    """The same weights every time."""
    torch.manual_seed(0)
    return GPT(width, layers)


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int, rank: int) -> float:
    """Returns this rank's loss."""
    inputs, targets = text.batch(step, rank, SEQUENCES, CONTEXT)
    optimizer.zero_grad()
    loss = functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    loss.backward()
    optimizer.step()
    return loss.item()
