"""The order of the samples, and each rank's share of a step's batch."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Order:
    """The global batches of a run. They depend on nothing but these fields."""

    samples: int
    batch_size: int
    epochs: int
    seed: int
    shuffle: bool
    drop_last: bool

    def __post_init__(self) -> None:
        for name, least in (("samples", 1), ("batch_size", 1), ("epochs", 0), ("seed", 0)):
            value = getattr(self, name)
            if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value < 1 << 64:
                given = value if isinstance(value, int | float | str) else f"a {type(value).__name__}"
                raise ValueError(f"{name} must be a whole number, {least} or more, not {given!r}")
            object.__setattr__(self, name, operator.index(value))
        if not self.steps_per_epoch:
            raise ValueError(f"drop_last leaves no batch of {self.batch_size} in {self.samples} samples")

    @property
    def steps_per_epoch(self) -> int:
        return self.samples // self.batch_size if self.drop_last else -(-self.samples // self.batch_size)

    def size_at(self, step: int) -> int:
        return min(self.batch_size, self.samples - step % self.steps_per_epoch * self.batch_size)

    def batches_from(self, step: int) -> Iterator[np.ndarray]:
        first_epoch, skipped = divmod(step, self.steps_per_epoch)
        for epoch in range(first_epoch, self.epochs):
            indices = np.arange(self.samples)
            if self.shuffle:  # NumPy keeps this generator's stream the same in all its versions
                np.random.RandomState([*divmod(self.seed, 1 << 32), epoch]).shuffle(indices)
            for number in range(skipped if epoch == first_epoch else 0, self.steps_per_epoch):
                yield indices[number * self.batch_size : (number + 1) * self.batch_size]


class Batches:
    """A batch sampler. It keeps no position, so it does not matter how far ahead a loader reads."""

    def __init__(self, order: Order, rank: int, size: int, begin: Callable[["Batches"], int]) -> None:
        """`begin` is told of each iteration, and returns the step at which it starts."""
        self.order = order
        self._rank, self._size = rank, size
        self._begin = begin

    def __len__(self) -> int:
        """The steps of the whole run, wherever it is resumed, so that a schedule can be built on it."""
        return self.order.steps_per_epoch * self.order.epochs

    def __iter__(self) -> Iterator[list[int]]:
        # A rank that has no sample must still take part in the step. It repeats one, with the weight 0.
        batches = self.order.batches_from(self._begin(self))
        return (batch[self._rank :: self._size].tolist() or [int(batch[0])] for batch in batches)

    def weight(self, step: int) -> float:
        total = self.order.size_at(step)
        return len(range(self._rank, total, self._size)) * self._size / total
