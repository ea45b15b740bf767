"""Real text that needs no download: the topics of Python's built-in help."""

import functools
from pydoc_data.topics import topics

import torch

VOCABULARY = 128  # a token is an ASCII character


@functools.cache
def corpus() -> torch.Tensor:
    return torch.tensor(list("\n".join(topics.values()).encode("ascii", "replace")))


def batch(step: int, rank: int, sequences: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and targets. They depend on the step and rank alone, so a resumed run sees the same ones."""
    generator = torch.Generator().manual_seed(step * 4096 + rank)
    starts = torch.randint(len(corpus()) - length, (sequences, 1), generator=generator)
    tokens = corpus()[starts + torch.arange(length + 1)]
    return tokens[:, :-1], tokens[:, 1:]
