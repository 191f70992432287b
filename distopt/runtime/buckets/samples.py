"""A few elements of every weight, and checksums, which show a change without reading the whole model."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, groupby
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.core.tensors import Readback, as_integers

Sample = Callable[[], bytes | None]
"""Gives None until the bytes have reached the host. It never waits."""
_ELEMENTS = 4


def _spread(integers: Tensor, start: int, stop: int) -> Tensor:
    """Always as many, since the ranks' parts of a split tensor may differ in size."""
    stride = max(0, stop - start - 1) // (_ELEMENTS - 1)
    return integers[min(start, len(integers) - 1) :].as_strided((_ELEMENTS,), (stride,))


def _positions(flat: Tensor, views: list[Tensor]) -> np.ndarray:
    origin = flat.storage_offset()
    found = (
        view.storage_offset() - origin + view.stride(0) * index
        for view in views
        for index in range(len(view))
    )
    return np.fromiter(found, np.int64)


class Sampler:
    """It always takes the same elements of a parameter, spread evenly over it."""

    def __init__(self, buckets: Sequence[FlatParams], device: torch.device) -> None:
        self._buckets = buckets = [bucket for bucket in buckets if bucket.plan.size]
        flats = [as_integers(bucket.flat) for bucket in buckets]
        pairs = zip(flats, buckets, strict=True)
        views = [[_spread(flat, *slot[1:]) for slot in bucket.plan.slots] for flat, bucket in pairs]
        self._views = list(chain.from_iterable(views))
        self._names = [name for bucket in buckets for name in bucket.names]
        self._ends = list(accumulate(view.nbytes for view in self._views))
        self._arrays = None
        if device.type == "cpu":  # There, NumPy's calls cost a fraction of torch's.
            self._arrays = list(map(Tensor.numpy, flats)), list(map(_positions, flats, views))

    def wholes(self) -> list[Tensor]:
        """Each parameter as integers, for `take`."""
        return [as_integers(b.flat[slot.start : slot.stop]) for b in self._buckets for slot in b.plan.slots]

    def take(self, summed: Sequence[Tensor] = (), factors: Sequence[Tensor] = ()) -> Sample:
        """The samples, a checksum of each of the flat integers in `summed`, and a device's `factors`."""
        if self._arrays is not None:
            sums = (np.add.reduce(array, dtype=array.dtype) for array in map(Tensor.numpy, summed))
            data = b"".join([*map(np.ndarray.take, *self._arrays), *map(np.generic.tobytes, sums)])  # type: ignore[list-item,arg-type]
            return lambda: data
        parts = [*self._views, *(integers.sum(0, keepdim=True, dtype=integers.dtype) for integers in summed)]
        parts += [one.view(1).view(parts[-1].dtype if parts else torch.uint8) for one in factors]
        runs = [torch.cat(list(run)).view(torch.uint8) for _, run in groupby(parts, attrgetter("dtype"))]
        copy = Readback(runs[0] if len(runs) == 1 else torch.cat(runs or [torch.empty(0)]))
        return lambda: copy.to_bytes() if copy.arrived() else None

    def first_change(self, before: bytes, after: bytes, wholes: bool = False) -> str | None:
        """The first parameter whose samples differ, or its checksum if those of the `wholes` were taken."""
        (changed,) = np.nonzero(np.frombuffer(before, np.uint8) != np.frombuffer(after, np.uint8))
        if len(changed) and wholes and changed[0] >= self._ends[-1]:
            return self._names[bisect_right(self._ends, (changed[0] - self._ends[-1]) * _ELEMENTS)]
        index = bisect_right(self._ends, changed[0]) if len(changed) else len(self._names)
        return self._names[index] if index < len(self._names) else None
