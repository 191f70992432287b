"""From a run of a tensor's memory to the rectangular parts of that tensor that it holds."""

import math
from collections.abc import Iterator, Sequence
from operator import add
from typing import NamedTuple

from torch import Tensor

from distopt.runtime.core.tensors import with_own_storage


class Box(NamedTuple):
    """A rectangular part of a tensor, by the index of its first element."""

    offsets: tuple[int, ...]
    values: Tensor

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.values.shape, strict=True))

    def moved(self, origin: Sequence[int]) -> "Box":
        return Box(tuple(map(add, self.offsets, origin)), self.values)


def boxes(flat: Tensor, start: int, like: Tensor, limit: float = math.inf) -> Iterator[Box]:
    """Views of at most `limit` elements that tile `flat`, which is the memory of `like` from `start` on."""
    for position, offsets, sizes in tiles(start, start + len(flat), like, limit):
        yield Box(offsets, with_own_storage(flat[position - start :].as_strided(sizes, like.stride())))


def tiles(
    start: int, stop: int, like: Tensor, limit: float = math.inf
) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    """Where each of those begins in memory, and its offsets and sizes."""
    shape, strides = like.shape, like.stride()
    outermost_first = sorted(
        (dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -strides[dim]
    )
    position = start
    while position < stop:
        room = min(stop - position, limit)
        offsets = tuple(position // strides[dim] % size if size > 1 else 0 for dim, size in enumerate(shape))
        sizes = list(shape)
        for dim in outermost_first:
            sizes[dim] = 1
            if position % strides[dim] == 0 and strides[dim] <= room:
                sizes[dim] = min(int(room // strides[dim]), shape[dim] - offsets[dim])
                break
        yield position, offsets, tuple(sizes)
        position += math.prod(sizes)
