"""Geometry. A *box* is a rectangular part of a tensor: where it starts, and its shape."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]

_MOST_CUT_DIMENSIONS = 16  # checking a box costs 2 ** this


def whole(shape: Shape) -> Box:
    return (0,) * len(shape), shape


def overlap(first: Box, second: Box) -> Box | None:
    start = tuple(map(max, first[0], second[0]))
    shape = tuple(min(a + m, b + n) - s for a, m, b, n, s in zip(*first, *second, start, strict=True))
    return (start, shape) if all(size > 0 for size in shape) else None


def slices(inner: Box, outer: Box) -> tuple[slice, ...]:
    """The index that takes `inner` out of a tensor that holds `outer`."""
    return tuple(slice(s - o, s - o + size) for s, size, o in zip(*inner, outer[0], strict=True))


def split(box: Box, most_elements: int) -> Iterator[Box]:
    """Cuts a box into boxes of bounded size, which follow each other in its row-major order."""
    start, shape = box
    if math.prod(shape) <= most_elements:
        yield box
        return
    cut = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) <= most_elements)
    step = most_elements // math.prod(shape[cut + 1 :])
    for outer in itertools.product(*(range(start[d], start[d] + shape[d]) for d in range(cut))):
        for at in range(0, shape[cut], step):
            yield (
                (*outer, start[cut] + at, *start[cut + 1 :]),
                (*(1,) * cut, min(step, shape[cut] - at), *shape[cut + 1 :]),
            )


@functools.lru_cache(maxsize=256)
def tile(boxes: tuple[Box, ...], shape: Shape) -> bool:
    """Whether the boxes hold each element of a tensor exactly once.

    A box is a signed sum of the orthants that start at its corners. So boxes tile the tensor exactly when all
    their corners inside it cancel, save one at the origin. That takes linear time.
    """
    corners: collections.Counter[Shape] = collections.Counter()
    for start, sizes in boxes:
        if not len(start) == len(sizes) == len(shape):
            return False
        edges = []
        for at, size, limit in zip(start, sizes, shape, strict=True):
            if at < 0 or size <= 0 or at + size > limit:
                return False
            edges.append([(at, 1), (at + size, -1)] if at + size < limit else [(at, 1)])
        if sum(len(edge) - 1 for edge in edges) > _MOST_CUT_DIMENSIONS:
            return False
        for corner in itertools.product(*edges):
            corners[tuple(at for at, _ in corner)] += math.prod(sign for _, sign in corner)
    left = {corner: count for corner, count in corners.items() if count}
    return left == ({} if 0 in shape else {whole(shape)[0]: 1})
